"""Pooling the fits of lifelines, which .ci/run installs with --no-deps."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pybridge_impute as pbi
from pybridge_impute.errors import DataError

lifelines = pytest.importorskip("lifelines")


@pytest.fixture(scope="module")
def imputation():
    lung = pbi.load_dataset("survival::lung")
    table = lung[["time", "status", "age", "ph.ecog", "wt.loss"]].astype(float)
    return pbi.impute(table.assign(status=table.status - 1), engine="python", random_state=1)


def make_cox_analysis(**options):
    return lambda table: lifelines.CoxPHFitter().fit(
        table, "time", "status", fit_options={"precision": 1e-12, "r_precision": 1e-15}, **options
    )


def test_lifelines_cox_matches_r(imputation):
    actual = pbi.with_(imputation, make_cox_analysis())
    expected = pbi.with_(imputation, "Surv(time, status) ~ .", "coxph")
    tables = [pbi.pool(fits, exponentiate=True) for fits in (actual, expected)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-6)
    for method in ("D1", "D2"):
        assert_allclose(actual.test(None, method)[1:], expected.test(None, method)[1:], rtol=1e-6)


def test_lifelines_pools_robust_errors(imputation):
    fits = pbi.with_(imputation, make_cox_analysis(robust=True))
    assert_allclose(fits.variances.iloc[0], fits.analyses[0].summary["se(coef)"] ** 2)
    with pytest.raises(DataError, match="covariance matrix"):
        fits.test()


def test_lifelines_parametric_model_names_terms_without_ratio(imputation):
    fits = pbi.with_(imputation, lambda t: lifelines.WeibullAFTFitter().fit(t, "time", "status"))
    table = pbi.pool(fits, exponentiate=True)
    assert table.columns[0] == "exp_estimate"
    assert_allclose(fits.estimates["lambda_: age"][0], fits.analyses[0].params_["lambda_", "age"])
    assert fits.test().df1 == 3


@pytest.mark.filterwarnings("ignore")
def test_lifelines_rejects_group_without_events(imputation):
    def fit_with_group(table):
        return table.assign(spared=(table.status == 0) & (table.age > 65))

    with pytest.raises(DataError, match="'spared' separates"):
        pbi.with_(
            imputation, lambda t: lifelines.CoxPHFitter().fit(fit_with_group(t), "time", "status")
        )


def test_lifelines_rejects_status_codes_1_and_2_until_recoded():
    lung = pbi.load_dataset("survival::lung")[["time", "status", "sex", "wt.loss"]].convert_dtypes()
    imputation = pbi.impute(lung, engine="python", random_state=1)
    with pytest.raises(DataError, match="needs 1 for an event"):
        pbi.with_(imputation, make_cox_analysis())
    actual = pbi.with_(
        imputation, lambda t: make_cox_analysis(formula="sex")(t.assign(status=t.status == 2))
    )
    expected = pbi.with_(imputation, "Surv(time, status) ~ sex")
    assert_allclose(pbi.pool(actual), pbi.pool(expected), rtol=1e-6, atol=1e-12)


def test_lifelines_dfcom_uses_cluster_count(imputation):
    fits = pbi.with_(
        imputation,
        lambda t: make_cox_analysis(cluster_col="site")(t.assign(site=np.arange(len(t)) % 6)),
    )
    assert fits.dfcom == 5


def test_lifelines_manual_example_runs():
    page = Path(__file__).parents[2] / "docs" / "inference.md"
    (example,) = re.findall(r"^```py\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    exec(example, {"pbi": pbi})
