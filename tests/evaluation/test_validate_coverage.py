"""`validate`'s corrections against a known truth, on synthetic tables of 100 rows by 10.

The resamples are scored by a plain loop, which test_validate.py shows to equal `validate`'s, so
that a few hundred studies take seconds.
"""

import numpy as np
import pandas as pd
import pytest

from pybridge_impute.evaluation.pipeline import compute_auc
from pybridge_impute.evaluation.resampling.risk_model import METRICS, fit_logistic
from pybridge_impute.evaluation.resampling.validation import SCORED_ON, Validation, is_memorising

ROWS, RESAMPLES = 100, 40
INDEX = pd.MultiIndex.from_product([range(RESAMPLES), SCORED_ON], names=["resample", "scored_on"])


def predict_logistic(x, y, new):
    return new @ fit_logistic(x, y * 1.0)[0]


def predict_nearest_neighbours(x, y, new):
    distances = (x**2).sum(axis=1) - 2 * new @ x.T
    return y[np.argpartition(distances, 3)[:, :3]].mean(axis=1)


def simulate_study(model, strength, seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=(ROWS + 2000, 10)), np.ones(ROWS + 2000)])
    y = rng.logistic(size=len(x)) < strength * x[:, :3].sum(axis=1)
    (x, new), (y, later) = np.split(x, [ROWS]), np.split(y, [ROWS])
    areas, everything = [], np.arange(ROWS)
    for drawn in rng.integers(ROWS, size=(RESAMPLES, ROWS)):
        risks = model(x[drawn], y[drawn], x)
        unseen = np.bincount(drawn, minlength=ROWS) == 0
        areas += [compute_auc(y[rows], risks[rows]) for rows in (drawn, everything, unseen)]
    table = pd.DataFrame(dict.fromkeys(METRICS, areas), INDEX)
    switched = is_memorising(table, None if model is predict_logistic else model)
    apparent, chance = pd.Series(compute_auc(y, model(x, y, x)), METRICS), pd.Series(0.5, METRICS)
    correction = ".632+" if switched else "optimism"
    row = Validation(apparent, table, None, chance, correction, {}, "", [], {}).summary().loc["auc"]
    in_bag, original, _ = np.reshape(areas, (-1, 3)).T
    low, high = np.quantile(row.apparent - (in_bag - original), [0.025, 0.975])
    truth = compute_auc(later, model(x, y, new))
    return {
        "switched": switched,
        "covers": row.corrected_low < truth < row.corrected_high,
        "percentiles_cover": low < truth < high,
        **(row[["corrected", "harrell"]] - truth),
    }


@pytest.mark.simulation
@pytest.mark.parametrize("strength", [0, 0.6])
def test_harrell_interval_covers_only_when_widened(strength):
    results = pd.DataFrame(simulate_study(predict_logistic, strength, seed) for seed in range(100))
    assert results.corrected.equals(results.harrell)
    # The standard error of a coverage near 95% is 2.2 points.
    assert results.covers.mean() >= 0.91
    assert results.percentiles_cover.mean() < results.covers.mean() - 0.05


def test_632_plus_has_lower_error_for_nearest_neighbours():
    results = pd.DataFrame(
        simulate_study(predict_nearest_neighbours, 0.6, seed) for seed in range(40)
    )
    assert results.switched.all()
    assert abs(results.corrected.mean()) < 0.03 < 0.06 < results.harrell.mean()
    assert results.covers.mean() >= 0.89
