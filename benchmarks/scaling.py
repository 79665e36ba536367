"""The growth in processor time of public functions, at ten times the rows or the columns."""

import gc
import os
import tempfile
import time
from fnmatch import fnmatchcase
from functools import cache, partial

import psutil
from numba.core import event

from .measure import scale_count
from .page import format_duration, format_ratio
from .scaling_cases import CASES
from .scaling_inputs import Inputs

_MAX_RUNS, _MAX_SECONDS = 3, 0.1  # A job is repeated until it reaches either.
_MIN_SECONDS = 1e-3  # The clock may not advance during a shorter job.


def _read_child_seconds():
    """Return the processor time of running and finished child processes, such as R, to 10 ms."""
    running = psutil.Process().children(recursive=True)
    return sum(os.times()[2:4]) + sum(sum(child.cpu_times()[:4]) for child in running)


def time_case(case, inputs):
    """Return the seconds of a run that compiles nothing."""
    while True:
        arguments = [getattr(inputs, name) for name in case.input_names]
        # As in timeit: a full collection takes longer than most jobs, whichever job triggers it.
        gc.disable()
        try:
            with event.install_recorder("numba:compile") as compilations:
                child_start, start = _read_child_seconds(), time.process_time()
                case.job(*arguments)
                seconds = time.process_time() - start + _read_child_seconds() - child_start
        finally:
            gc.enable()
        if not compilations.buffer:
            return max(seconds, _MIN_SECONDS)


def _time_fastest(case, inputs):
    readings = []
    while len(readings) < _MAX_RUNS and sum(readings) < _MAX_SECONDS:
        readings.append(time_case(case, inputs))
    return min(readings)


def _measure_case(name, case, get_inputs):
    rows, columns = scale_count(case.shape[0], 100), case.shape[1]
    shapes = (rows, columns), (10 * rows, columns), (rows, 10 * columns)
    time_case(case, get_inputs(shapes[0]))  # imports modules and loads R's packages
    usual, long, wide = (_time_fastest(case, get_inputs(shape)) for shape in shapes)
    return {
        "Function": name,
        "Table": f"{rows:,} x {columns}",
        "Time": format_duration(usual),
        "10x rows": format_ratio(long / usual),
        "Needed for rows": format_ratio(10**case.row_degree),
        "10x columns": format_ratio(wide / usual),
        "Needed for columns": format_ratio(10**case.column_degree),
    }


def select_names(patterns):
    """Return the names of the cases that match any of the shell-style `patterns`."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in CASES):
            raise SystemExit(f"No row of scaling matches the pattern {pattern!r}.")
    return [name for name in CASES if any(fnmatchcase(name, pattern) for pattern in patterns)]


def run(patterns=("*",)):
    with tempfile.TemporaryDirectory() as directory:
        get_inputs = cache(partial(Inputs, directory=directory))
        return [[_measure_case(name, CASES[name], get_inputs) for name in select_names(patterns)]]
