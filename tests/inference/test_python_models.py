"""Pooling statsmodels fits and plain numbers."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.miscmodels.ordinal_model import OrderedModel
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

FORMULA = "a + b + c"


@pytest.fixture(scope="module")
def imputation():
    rng, table = np.random.default_rng(1), make_correlated_table(150, 4).set_axis([*"yabc"], axis=1)
    table["event"] = (table.y + rng.logistic(size=150) > 0) * 1
    table["visits"] = rng.poisson(np.exp(table.y))
    table["time"] = rng.exponential(np.exp(-table.y))
    table["grade"] = np.digitize(table.y + rng.normal(size=150), [-0.5, 0.5]) + 7
    table["site"] = np.arange(150) % 10
    incomplete = mask_cells(table, columns=["a", "b"])
    return pbi.impute(incomplete, engine="python", random_state=1)


def fit_phreg(table):
    return smf.phreg(f"time ~ {FORMULA}", table, status=table.event.to_numpy(), ties="efron").fit()


# R stops iterating when its deviance settles, a little before its standard errors do.
@pytest.mark.parametrize(
    ("outcome", "in_r", "in_python", "tolerance"),
    [
        ("y", {}, {"model": smf.ols}, 1e-8),
        ("event", {"family": "binomial"}, {"model": smf.logit}, 1e-3),
        (
            "event",
            {"family": "binomial"},
            {"model": smf.glm, "family": sm.families.Binomial()},
            1e-3,
        ),
        ("visits", {"family": "poisson"}, {"model": smf.poisson}, 1e-3),
    ],
)
def test_statsmodels_matches_r(imputation, outcome, in_r, in_python, tolerance, capsys):
    formula, new = f"{outcome} ~ {FORMULA}", imputation.complete().head(3)
    actual = pbi.with_(imputation, formula, **in_python)
    reference = pbi.with_(imputation, formula, "glm" if in_r else "lm", **in_r)
    assert capsys.readouterr().out == ""
    assert (actual.ratio, actual.dfcom) == (reference.ratio, reference.dfcom)
    assert_allclose(actual.estimates, reference.estimates, rtol=1e-7)
    assert_allclose(pbi.pool(actual), pbi.pool(reference), rtol=tolerance, atol=1e-8)
    assert_allclose(actual.predict(new), reference.predict(new), rtol=tolerance)
    for method in ("D1", "D2"):
        expected = reference.test(["a", "b"], method)[1:]
        assert_allclose(actual.test(["a", "b"], method)[1:], expected, rtol=tolerance, atol=1e-8)
    if not in_r:
        assert_allclose(actual.r_squared(), reference.r_squared(), rtol=tolerance)


def test_statsmodels_cox_matches_r(imputation):
    reference = pbi.with_(imputation, f"Surv(time, event) ~ {FORMULA}", "coxph")
    actual, expected = (
        pbi.pool(f, exponentiate=True) for f in (pbi.with_(imputation, fit_phreg), reference)
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6)


def test_pool_of_fit_list_matches_with(imputation):
    fits = [smf.ols("y ~ a + np.exp(b)", table).fit() for table in imputation]
    assert pbi.pool(fits).equals(pbi.pool(pbi.with_(imputation, "y ~ a + np.exp(b)", smf.ols)))


@pytest.mark.parametrize(
    ("analysis", "terms", "ratio", "dfcom"),
    [
        (
            lambda t: smf.mnlogit("grade ~ a", t).fit(disp=False),
            ["8: Intercept", "8: a", "9: Intercept", "9: a"],
            "odds_ratio",
            146,
        ),
        (
            lambda t: OrderedModel(t.grade, t[["a"]], distr="logit").fit(method="bfgs", disp=False),
            ["a"],
            "odds_ratio",
            147,
        ),
        (
            lambda t: smf.negativebinomial("visits ~ a", t).fit(disp=False),
            ["Intercept", "a"],
            "rate_ratio",
            148,
        ),
        (lambda t: smf.mixedlm("y ~ a", t, groups="grade").fit(), ["Intercept", "a"], None, 3 - 1),
        (lambda t: smf.gee("y ~ a", "site", t).fit(), ["Intercept", "a"], None, 9),
        (
            lambda t: smf.ols("y ~ a", t).fit(cov_type="cluster", cov_kwds={"groups": t.site}),
            ["Intercept", "a"],
            None,
            9,
        ),
        (lambda t: sm.OLS(t.y.to_numpy(), t.a.to_numpy()).fit(), ["x1"], None, 149),
    ],
    ids=["multinomial", "ordinal", "negative binomial", "mixed", "GEE", "clustered", "arrays"],
)
def test_with_reads_other_statsmodels_classes(imputation, analysis, terms, ratio, dfcom):
    fits = pbi.with_(imputation, analysis)
    assert (fits.terms, fits.ratio, fits.dfcom) == (terms, ratio, dfcom)
    first = fits.analyses[0]
    assert_allclose(fits.estimates.iloc[0], np.ravel(first.params, "F")[: len(terms)])
    assert_allclose(fits.variances.iloc[0], np.ravel(first.bse, "F")[: len(terms)] ** 2)
    assert fits.test().df1 == sum("Intercept" not in term for term in terms)


def test_predict_matches_columns_by_name(imputation):
    new = imputation.complete().head(3).iloc[:, ::-1]
    fits = pbi.with_(imputation, lambda t: sm.OLS(t.y, sm.add_constant(t[["a", "b"]])).fit())
    assert_allclose(fits.predict(new), pbi.with_(imputation, "y ~ a + b", smf.ols).predict(new))
    with pytest.raises(DataError, match="lack 'b'"):
        fits.predict(new[["a"]])


def test_predict_rejects_exposure(imputation):
    new = imputation.complete().head(3)
    fits = pbi.with_(imputation, lambda t: smf.glm("y ~ a", t, offset=t.time).fit())
    with pytest.raises(ParameterError, match="offset"):
        fits.predict(new)


def test_wald_test_rejects_more_terms_than_clusters(imputation):
    def fit_clustered(table):
        groups = {"groups": table.site % 2}
        return smf.ols(f"y ~ {FORMULA}", table).fit(cov_type="cluster", cov_kwds=groups)

    with pytest.raises(DataError, match="singular"):
        pbi.with_(imputation, fit_clustered).test()


def test_pool_reproduces_mice_pool_scalar_example():
    row = pbi.pool([-1.5457, -1.428], [0.9723**2, 1.041**2], dfcom=25 - 2).iloc[0]
    assert round(row.estimate, 5) == -1.48685
    assert round(row.std_error**2, 6) == 1.024914
    assert (round(row.df, 5), round(row.fmi, 8)) == (20.97025, 0.09272831)


@given(st.integers(0, 1000), st.integers(2, 8), st.integers(-8, 8))
def test_pool_is_scale_equivariant_and_order_invariant(seed, m, power):
    rng, unit = np.random.default_rng(seed), 10.0**power
    estimates = pd.DataFrame(rng.normal(size=(m, 3)), columns=[*"abc"])
    variances = pd.DataFrame(rng.exponential(size=(m, 3)), columns=[*"abc"])
    expected = pbi.pool(estimates, variances, dfcom=30)
    pairs = [
        (dict(unit * estimates.iloc[i, rng.permutation(3)]), unit**2 * variances.iloc[i, ::-1])
        for i in rng.permutation(m)
    ]
    result = pbi.pool(pairs, dfcom=30).loc[[*"abc"]]
    result[["estimate", "std_error", "conf_low", "conf_high"]] /= unit
    assert_allclose(result, expected, rtol=1e-8)
    assert (expected.df < 30).all()
    assert (expected.std_error**2 > variances.mean()).all()


def test_pool_gives_zero_width_interval_for_zero_variance():
    table = pbi.pool([[1, 1], [1, 2]], [[0, 0], [0, 0]])
    assert table.loc[0, ["conf_low", "conf_high", "fmi"]].tolist() == [1, 1, 0]
    assert table.loc[1, ["df", "fmi"]].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "need variances"),
        (([1, 2], [1]), "variances for 1"),
        (([1, 2], [1, -1]), "negative variance"),
        (([1, np.nan], [1, 1]), "missing, infinite"),
        (([[1, 2], [1, 2]], [[1], [1]]), "shapes"),
        (([{"a": 1}, {"a": 2}], [{"b": 1}, {"b": 1}]), "different names"),
        (([{"a": 1}, {"b": 2}], [1, 1]), "not in every model"),
        ((["one", "two"], [1, 1]), "must be numbers"),
    ],
)
def test_pool_rejects_invalid_numbers(arguments, message):
    with pytest.raises(DataError, match=message):
        pbi.pool(*arguments)


def test_python_models_need_no_r(tmp_path):
    code = """
import numpy as np, psutil, statsmodels.formula.api as smf, pandas as pd, pybridge_impute as pbi
table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=[*"yab"])
imputation = pbi.impute(table.mask(table > 1.5), engine="python", random_state=1)
fits = pbi.with_(imputation, "y ~ a + b", smf.ols)
print(pbi.pool(fits).shape, fits.test().df1, len(fits.predict(table)), psutil.Process().children())
pbi.with_(imputation, "y ~ a + b", engine="r")
"""
    no_r = os.environ | {"PYBRIDGE_IMPUTE_R": str(tmp_path / "absent")}
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=no_r)
    assert process.stdout == "(3, 10) 2 30 []\n", process.stderr
    assert 'use engine="python"' in process.stderr
