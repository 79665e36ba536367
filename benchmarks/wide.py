"""Wide tables and long files, in processor time."""

import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

import pybridge_impute as pbi

from .alone import measure_in_subprocess
from .measure import scale_count
from .page import format_duration, format_number, format_ratio
from .scaling import time_case
from .scaling_cases import CASES, Case
from .tables import format_label, make_mixed_table, make_normal_table


def _time_fastest(job, run_count):
    readings = []
    for _ in range(run_count):
        start = time.process_time()
        job()
        readings.append(time.process_time() - start)
    return min(readings)


def _measure_reading(table, kind):
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(path := Path(directory) / "table.csv", index=False)
        ours, theirs = (_time_fastest(partial(f, path), 3) for f in (pbi.read_table, pd.read_csv))
    return {
        "File": format_label(table, kind),
        "`read_table`": format_duration(ours),
        "Multiple of pandas": format_ratio(ours / theirs),
    }


def _measure_growth(name, job, table):
    job(table.iloc[:, :5])  # may compile
    tenth = table.iloc[:, : table.shape[1] // 10]
    before, after = (_time_fastest(partial(job, part), 1) for part in (tenth, table))
    return {
        "Job": name,
        "Table": format_label(table),
        "Time": format_duration(after),
        "Multiple of a tenth of the columns": format_ratio(after / before),
    }


def _measure_job(name, case, table):
    """Time a case of `scaling` on `table`, after a run on a few columns has loaded its code."""
    with tempfile.TemporaryDirectory() as directory:
        for part in (table.iloc[:, :5], table):
            part.to_csv(csv := Path(directory) / "table.csv", index=False)
            inputs = SimpleNamespace(table=part, csv=csv, output_directory=csv.with_name("report"))
            seconds = time_case(case, inputs)
    return {"Job": name, "Table": format_label(table), "Time": format_duration(seconds)}


def _measure_mice_memory(column_count):
    result = measure_in_subprocess("mice", 100, column_count, all_cores=False, m=1, maxit=1)
    return {
        "mice, one sweep": result["table"],
        "Time": format_duration(result["seconds"]),
        "Peak": f"{format_number(result['peak'] / 1e9)} GB",
    }


def run():
    wide = make_normal_table(100, scale_count(5000, 500), rate=0.1)
    files = {
        "normal": wide,
        "counts": np.exp(wide + 2).round().astype("Int64"),
        "long": make_normal_table(100_000, 20),
        "mixed": make_mixed_table(100_000),
    }
    impute_knn, impute_em = pbi.VimKNN(engine="python").impute, pbi.EM(max_iter=20).impute
    em_table = wide.iloc[:, : wide.shape[1] // 5]
    em_case = Case(pbi.EM().impute, ("table",), 1, 3, em_table.shape)
    explored = [make_normal_table(1000, 12), make_normal_table(192, scale_count(107, 20))]
    return [
        [_measure_reading(table, kind) for kind, table in files.items()],
        [
            _measure_growth("`Mean().fit`", pbi.Mean().fit, wide),
            _measure_growth("vim_knn", impute_knn, wide),
            _measure_growth("em, 20 iterations", impute_em, em_table),
        ],
        [
            _measure_job("em, until convergence", em_case, em_table),
            *(
                _measure_job(name, CASES[name], table)
                for name in ("explore", "command: explore")
                for table in explored
            ),
        ],
        [_measure_mice_memory(wide.shape[1])],
    ]
