import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress

from pybridge_impute.studies import bootstrap_knn as study


def test_run_validates_without_imputing_outcomes_or_inapplicable_cells():
    report, pbc = study.run(repeats=1, resamples=20, n_jobs=1), study.load_substitute_data()
    missing, known = report.tables["gaps"], pbc.dropna(subset="cirrhosis")
    assert (len(pbc), len(known)) == (418, 412)
    assert missing.loc["over_50"].tolist() == [0, 0, (known.sex == "m").sum()]
    assert missing["n_miss"]["chol"] == known.chol.isna().sum()
    assert report.tables["cross_checks"]["verdict"].tolist() == ["identical"]
    assert " is omitted, " not in report.html()
    assert "substitute" in report.caution and "20 bootstrap resamples" in report.html()
    assert report.tables["claims"]["held"].iloc[-1] == "undecided"


@pytest.mark.simulation
def test_compute_intervals_gives_valid_methods_the_correct_width():
    coverage = study.simulate_coverage(8, seed=1, n_jobs=1, progress=False)
    right, uneven = (coverage.loc[scenario, "mean_width"] for scenario in study.SCENARIOS)
    assert right[study.VON_HIPPEL] == pytest.approx(right[study.RUBIN], rel=0.15)
    assert right[study.IMPUTE_ONCE] < 0.95 * right[study.RUBIN]
    assert right[study.BOOTSTRAP_RUBIN] > 1.2 * right[study.RUBIN]
    assert uneven[study.VON_HIPPEL] > 1.2 * uneven[study.RUBIN]


@pytest.mark.parametrize(
    ("limits", "held"),
    [((92, 97), [False, False, True, False]), ((70, 80), [True, True, False, True])],
)
def test_check_claims_follows_coverage(limits, held):
    index = pd.MultiIndex.from_product(
        [study.SCENARIOS, study.INTERVAL_METHODS], names=["scenario", "method"]
    )
    summary = {"coverage": np.mean(limits), "conf_low": limits[0], "conf_high": limits[1]}
    assert [claim.held for claim in study._check_claims(pd.DataFrame(summary, index))] == held


def test_fit_slope_equals_least_squares():
    rows = np.random.default_rng(0).normal(size=(30, 2))
    fit = linregress(*rows.T)
    assert study._fit_slope(rows) == pytest.approx((fit.slope, fit.stderr**2))
