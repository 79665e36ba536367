"""The boosted method: its error on real tables, and its speed beside the MissForest on PyPI.

The error of a table is the mean over its columns of the RMSE in standard deviations, or for
categories the fraction wrong. None of these tables was used to choose the method's settings.
"""

import time
from functools import partial

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from missforest import MissForest
from sklearn.datasets import load_breast_cancer

import pybridge_impute as pbi
from tests import support

from .measure import scale_count
from .page import format_comparison
from .tables import format_label

REAL = (
    "ggplot2::diamonds",
    "survival::rotterdam",
    "survival::flchain",
    "survival::lung",
    "datasets::penguins",
    "MASS::biopsy",
    "MASS::crabs",
    "carData::BEPS",
    "mice::brandsma",
    "VIM::diabetes",
    "VIM::pulplignin",
    "sklearn::breast_cancer",
)
IDENTIFIERS = ["pid", "ID", "sch", "pup", "Observation"]
MAX_ROWS = 1500


def _load_table(name):
    in_r = not name.startswith("sklearn")
    table = pbi.load_dataset(name) if in_r else load_breast_cancer(as_frame=True).data
    table = table.drop(columns=IDENTIFIERS, errors="ignore")
    table = table.sample(
        min(len(table), scale_count(MAX_ROWS, 200)), random_state=0, ignore_index=True
    )
    return table.astype(dict.fromkeys(table.select_dtypes("number"), float))


def _make_nonlinear_table(rows):
    """Twenty noisy curves and interactions of four hidden normal variables. Synthetic."""
    generator = np.random.default_rng(7)
    hidden, columns = generator.normal(size=(4, rows)), []
    for a, b in zip(hidden, np.roll(hidden, 1, axis=0), strict=True):
        columns += [a, a**2, np.tanh(2 * a) * b, np.cos(a + b), np.maximum(a, b)]
    return pd.DataFrame(np.transpose(columns) + generator.normal(0, 0.3, (rows, 20))).add_prefix(
        "x"
    )


def _compute_error(truth, table, filled):
    errors = []
    for name, column in truth.items():
        hidden = table[name].isna() & column.notna()
        imputed, expected = filled[name][hidden], column[hidden]
        if column.dtype == float:
            errors.append(np.sqrt(((imputed - expected) ** 2).mean()) / column.std())
        else:
            errors.append((imputed.astype(object) != expected.astype(object)).mean())
    return np.mean(errors)


def _impute_table(table, method="boosted", **parameters):
    return pbi.impute(table, method, random_state=1, real_values=True, **parameters).complete()


def _measure_accuracy():
    rows, ratios = [], []
    methods = _impute_table, partial(_impute_table, method="missforest", engine="python")
    for name in REAL[: scale_count(len(REAL), 2)]:
        truth = _load_table(name)
        # A short table is masked several times, as one mask leaves few cells to score.
        seeds = range(scale_count(max(1000 // len(truth), 1), 1))
        masked = [support.mask_cells(truth, 0.2, seed=seed) for seed in seeds]
        ours, theirs = (
            np.mean([_compute_error(truth, t, fill(t)) for t in masked]) for fill in methods
        )
        ratios.append(ours / theirs - 1)
        rows.append(
            (format_label(truth, name), f"{ours:.3f}", f"{theirs:.3f}", f"{ratios[-1]:+.1%}")
        )
    for name, summarize in {"Mean": np.mean, "Median": np.median, "Worst": max}.items():
        rows.append((name, "", "", f"{summarize(ratios):+.1%}"))
    headers = "Table", "Error of boosted", "Of missforest", "Difference"
    return [dict(zip(headers, row, strict=True)) for row in rows]


def _run_peer(table):
    # Its default model, which would otherwise take every core.
    regressor = LGBMRegressor(verbosity=-1, linear_tree=True, n_jobs=1)
    return MissForest(rgr=regressor, max_iter=scale_count(5, 1), verbose=0).fit_transform(table)


def _time_imputer(fill, truth, table):
    start = time.process_time()
    filled = fill(table)
    return time.process_time() - start, _compute_error(truth, table, filled)


def _measure_speed(kind, truth):
    table = support.mask_cells(truth, 0.15)
    (ours, error), (theirs, other) = (
        _time_imputer(fill, truth, table) for fill in (_impute_table, _run_peer)
    )
    errors = {"Our error": f"{error:.3f}", "Their error": f"{other:.3f}"}
    return (
        {"Table": format_label(table, kind)}
        | format_comparison("MissForest on PyPI", theirs, ours)
        | errors
    )


def run():
    accuracy, rows = (
        _measure_accuracy(),
        scale_count(10_000, 200),
    )  # The first also compiles the kernels.
    tables = {
        "normal": support.make_correlated_table(rows, 20),
        "curved": _make_nonlinear_table(rows),
    }
    return [accuracy, [_measure_speed(kind, truth) for kind, truth in tables.items()]]
