"""New processes, from start to exit."""

import shutil
import sysconfig
import tempfile
from functools import partial
from statistics import median

from .measure import run_python, scale_count, time_median, time_once
from .page import format_duration

FIRST_CALL = """
import numpy as np, pybridge_impute as pbi
rng = np.random.default_rng(0)
values = rng.normal(size=(100, 1)) + rng.normal(size=(100, 5))
values[rng.random(values.shape) < 0.15] = np.nan
pbi.impute(values, %r, engine="python", random_state=1)
"""


# pip writes bytecode at install time. If another installer did not, let the first run do so.
python = partial(run_python, PYTHONDONTWRITEBYTECODE="")


def _format_row(name, first, later):
    return {
        "Process": name,
        "First, compiling": first,
        "Later": format_duration(later),
    }


def _measure_first_call(method):
    with tempfile.TemporaryDirectory() as cache:
        start = partial(python, "-c", FIRST_CALL % method, NUMBA_CACHE_DIR=cache)
        first, *later = (time_once(start) for _ in range(1 + scale_count(7, 1)))
    return _format_row(f"{method} on 100 x 5", format_duration(first), median(later))


def run():
    command = shutil.which("pybridge-impute", path=sysconfig.get_path("scripts"))
    help_seconds = time_median(partial(python, command, "--help"))
    python("-c", FIRST_CALL % "mice")  # so that the first row is not charged for bytecode
    rows = [_format_row("`pybridge-impute --help`", "", help_seconds)]
    return [rows + [_measure_first_call(method) for method in ("mice", "vim_knn", "missforest")]]
