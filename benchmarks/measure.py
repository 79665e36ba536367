"""Timers for Python, for R and for a new process."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import pybridge_impute as pbi

from . import THREAD_SETTINGS

ROOT = Path(__file__).parents[1]
MAX_SECONDS = 2.0  # seconds of timing, after which a job is not run again
MAX_RUNS = 25

quick = False

# The clock runs inside R, so R is charged neither for the crossing nor for loading its packages.
_TIMED_IN_R = """
for (name in c("mice", "VIM", "missForest", "ranger")) loadNamespace(name)
data[] <- lapply(data, function(x) if (is.character(x) || is.logical(x)) factor(x) else x)
start <- Sys.time()
%s
as.double(Sys.time() - start, units = "secs")
"""


def scale_count(count, minimum):
    """Return `count`, or a twentieth of it in a quick run."""
    return max(count // 20, min(count, minimum)) if quick else count


def time_once(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def time_once_in_r(code, data):
    return pbi.run_r(_TIMED_IN_R % code, data=data, random_state=1)


def measure_median(timer):
    """Return the median reading. The first run warms up, unless it alone takes long enough."""
    first, readings = timer(), []
    if first > MAX_SECONDS or quick:
        return first
    while sum(readings) < MAX_SECONDS and len(readings) < MAX_RUNS:
        readings.append(timer())
    return median(readings)


def time_median(job):
    return measure_median(partial(time_once, job))


def time_median_in_r(code, data):
    return measure_median(partial(time_once_in_r, code, data))


def time_python_engine(data, method, **params):
    job = partial(pbi.impute, data, method, engine="python", random_state=1, **params)
    job()  # may compile
    return time_median(job)


def run_python(*arguments, all_cores=False, **settings):
    """Run Python in a new process, and return what it prints."""
    unset = THREAD_SETTINGS if all_cores else ()
    environment = {name: text for name, text in os.environ.items() if name not in unset}
    return subprocess.check_output(
        [sys.executable, "-W", "ignore", *map(str, arguments)],
        cwd=ROOT,
        env=environment | settings,
        text=True,
    )
