"""One row at a time through an unpickled imputer, after one warm-up call."""

import gc
import pickle
from functools import partial
from statistics import median

import miceforest
from sklearn.compose import make_column_transformer
from sklearn.impute import IterativeImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import pybridge_impute as pbi

from .measure import scale_count, time_once
from .page import format_duration, format_number
from .tables import format_label, make_normal_table, make_untuned_tables

ROWS = 100
OURS = {
    "mice": pbi.Mice(m=1, engine="python", random_state=1),
    "vim_knn": pbi.VimKNN(engine="python", random_state=1),
    "missforest": pbi.MissForest(maxiter=3, engine="python", random_state=1),
    "em": pbi.EM(),
}


def _measure_latencies(transform, rows):
    transform(rows[0])
    gc.collect()  # Otherwise one row would be charged for collecting all earlier garbage.
    return [time_once(partial(transform, row)) for row in rows]


def _fit_iterative(train):
    """IterativeImputer takes only numbers, so categories are encoded first."""
    categories = list(train.select_dtypes(exclude="number"))
    if not categories:
        return IterativeImputer().fit(train)
    encoder = make_column_transformer((OrdinalEncoder(), categories), remainder="passthrough")
    return make_pipeline(encoder, IterativeImputer()).fit(train)


def _measure_table(table, kind):
    # Types that all three libraries take.
    table = table.astype(dict.fromkeys(table.select_dtypes("number"), float))
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].astype(object).map(str, na_action="ignore").astype("category")
    half = len(table) // 2
    train, new = table[:half], table[half:][table[half:].isna().any(axis=1)]
    rows = [
        new[i : i + 1].reset_index(drop=True) for i in range(min(scale_count(ROWS, 5), len(new)))
    ]
    timed = {
        name: _measure_latencies(pickle.loads(pickle.dumps(imputer.fit(train))).transform, rows)
        for name, imputer in OURS.items()
    }
    timed["IterativeImputer"] = _measure_latencies(_fit_iterative(train).transform, rows)
    kernel = miceforest.ImputationKernel(train, random_state=1)
    kernel.mice(2)
    timed["miceforest"] = _measure_latencies(
        lambda r: kernel.impute_new_data(r).complete_data(), rows[:20]
    )
    for name, latencies in timed.items():
        ratio = median(latencies) / median(timed["IterativeImputer"])
        yield {
            "Table": format_label(train, kind),
            "Imputer": name,
            "Median": format_duration(median(latencies)),
            "Worst": format_duration(max(latencies)),
            "Time / IterativeImputer's": format_number(ratio),
        }


def run():
    return [
        [
            *_measure_table(make_normal_table(2000, 15), "normal"),
            *_measure_table(make_untuned_tables()["mixed"], "mixed"),
        ]
    ]
