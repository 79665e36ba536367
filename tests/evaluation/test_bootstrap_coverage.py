"""95% intervals cover the truth 93-97% of the time, on synthetic data that is missing at random.

With 1,000 intervals the standard error is 0.7 points, so a sound method passes for 99.6% of seeds,
and one that covers 91% or 98.5% for under 2%. A table holds 25 independent studies side by side,
to share the cost of a call.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pybridge_impute as pbi

TABLES, STUDIES, ROWS = 40, 25, 200
# The slope's variance is over 1, so each fit skips the slow check that it is not a p-value.
SLOPE, NOISE_SD = 50, 100


def simulate_table(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, STUDIES))
    y = SLOPE * x + rng.normal(0, NOISE_SD, x.shape)
    x[rng.random(x.shape) < expit(y / NOISE_SD - 1)] = np.nan
    return pd.DataFrame(np.hstack([x, y]))


def compute_slopes(table):
    x, y = np.hsplit(table.to_numpy() - table.to_numpy().mean(axis=0), 2)
    squares = (x**2).sum(axis=0)
    slope = (x * y).sum(axis=0) / squares
    return slope, ((y - slope * x) ** 2).sum(axis=0) / (ROWS - 2) / squares


def make_mice(m, seed):
    study_outcome = {j: [STUDIES + j] for j in range(STUDIES)}
    return pbi.Mice(
        m=m,
        method="norm",
        maxit=1,
        predictor_matrix=study_outcome,
        engine="python",
        random_state=seed,
    )


def compute_rubin_intervals(table, seed):
    return pbi.pool(pbi.with_(make_mice(10, seed).impute(table), compute_slopes), dfcom=ROWS - 2)


def compute_bootstrap_intervals(table, seed):
    return pbi.bootstrap(table, compute_slopes, make_mice(2, seed), resamples=20).summary()


def compute_coverage(method):
    intervals = pd.concat(method(simulate_table(seed), seed) for seed in range(TABLES))
    return ((intervals.conf_low < SLOPE) & (intervals.conf_high > SLOPE)).mean()


@pytest.mark.simulation
@pytest.mark.filterwarnings("ignore:.*resamples vary no more than their imputations")
@pytest.mark.parametrize("method", [compute_rubin_intervals, compute_bootstrap_intervals])
def test_intervals_cover_93_to_97_percent(method):
    assert 0.93 <= compute_coverage(method) <= 0.97


@pytest.mark.simulation
def test_simulation_detects_single_imputation_undercoverage():
    def fit_single_imputation(table, seed):
        return pbi.pool(
            [compute_slopes(make_mice(1, seed).impute(table).complete())] * 2, dfcom=ROWS - 2
        )

    assert compute_coverage(fit_single_imputation) < 0.9
