"""The `compare` command on Howells' skulls, by default and with ``--engine r``."""

from functools import partial

from .measure import ROOT, run_python, time_once
from .page import format_comparison

FILE = ROOT.parent / "shared" / "data" / "howell.csv"
# One repeat of the default three, on one worker: R would take most of an hour for all.
COMMAND = ("-m", "pybridge_impute", "compare", "--seed", 1, "--repeats", 1, "--jobs", 1)


def run():
    if not FILE.exists():
        raise SystemExit("howell.csv is not distributed. Put it in ../shared/data to run this.")
    run_python(*COMMAND, "mice::boys")  # may compile
    ours = time_once(partial(run_python, *COMMAND, FILE))
    theirs = time_once(partial(run_python, *COMMAND, FILE, "--engine", "r"))
    return [[{"Table": "howell.csv"} | format_comparison("`--engine r`", theirs, ours)]]
