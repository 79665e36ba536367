"""Results and imputations that Rubin's rules do not apply to."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.weightstats import ztest

import pybridge_impute as pbi
from pybridge_impute.common.notes import Note
from pybridge_impute.errors import DataError, ImputationWarning


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z, w = rng.normal(size=(3, 120))
    frame = pd.DataFrame({"x": x, "z": z, "w": w, "y": x + z + rng.normal(size=120)})
    return frame.assign(x=frame.x.mask(frame.index < 45), w=frame.w.mask(frame.index > 90))


@pytest.fixture(scope="module")
def imputation(data):
    return impute(data)


def impute(data, **options):
    return pbi.impute(data, "mice", **{"engine": "python", "random_state": 1, "m": 3} | options)


TESTS = {
    "anova": lambda d: stats.f_oneway(d.x, d.z, d.w),
    "pearson": lambda d: stats.pearsonr(d.x, d.z),
    "t": lambda d: stats.ttest_ind(d.x, d.z),
    "chi-squared": lambda d: stats.kruskal(d.x, d.z),
    "z": lambda d: ztest(d.x, d.z),
    "one-sided z": lambda d: ztest(d.x, d.z, alternative="larger"),
}


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("name", TESTS)
def test_pooling_refuses_test_result(imputation, name, as_tuple):
    def run_test(table):
        result = TESTS[name](table)
        return tuple(result) if as_tuple else result

    with pytest.raises(DataError, match="test result"):
        pbi.with_(imputation, run_test)
    with pytest.raises(DataError, match="test result"):
        pbi.pool([run_test(table) for table in imputation])


def test_with_refuses_named_pair_of_limits(imputation):
    with pytest.raises(DataError, match="'low', 'high'"):
        pbi.with_(imputation, lambda d: stats.ttest_1samp(d.x, 0).confidence_interval())


@given(st.integers(0, 10_000), st.integers(2, 6))
def test_pool_accepts_variances_between_zero_and_one(seed, m):
    rng = np.random.default_rng(seed)
    estimates, variances = rng.normal(size=m), rng.random(m)
    assert pbi.pool(estimates, variances).estimate[0] == pytest.approx(estimates.mean())


def make_single_imputations(data):
    means = [pbi.impute(data, "mean") for _ in range(3)]
    code = "function(d) rep(list(replace(d, is.na(d), 0.5)), 5)"
    return {
        "R function": pbi.RImputer(code, m=5).impute(data),
        "joined means": pbi.Imputation.concat(means),
        "joined forests": pbi.Imputation.concat(
            [pbi.impute(data, "sklearn_forest", n_estimators=3, random_state=s) for s in (1, 2)]
        ),
        "equal tables": pbi.Imputation.from_tables(data, [means[0].complete()] * 3),
        "norm.predict": impute(data, method="norm.predict"),
    }


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
def test_pool_refuses_tables_without_random_draws(data):
    for imputation in make_single_imputations(data).values():
        fits = pbi.with_(imputation, "y ~ x + z", smf.ols)
        assert "not pooled" in repr(fits)
        for function in (pbi.pool, pbi.Fits.test, pbi.Fits.r_squared):
            with pytest.raises(DataError, match="count as one imputation"):
                function(fits)
        assert pbi.pool(pbi.with_(imputation, "y ~ z", smf.ols))["lambda"].max() < 1e-12


def test_pool_accepts_joined_random_draws(data):
    joined = pbi.Imputation.concat([impute(data, m=1, random_state=seed) for seed in (1, 2, 3)])
    assert pbi.pool(pbi.with_(joined, "y ~ x", smf.ols)).fmi["x"] > 0.01


@pytest.mark.filterwarnings("ignore:The completed tables are all the same")
def test_pool_accepts_donor_that_ties_by_chance(data):
    complete = data[["y"]].assign(flag=(data.z > -1).astype(float))
    imputation = pbi.Imputation.from_tables(
        complete.assign(flag=complete.flag.mask(complete.index == 0)), [complete] * 3
    )
    assert pbi.with_(imputation, "y ~ flag", smf.ols).is_poolable


def test_pool_notes_identical_fits(data):
    (note,) = pbi.pool([smf.ols("y ~ z", data).fit()] * 3).attrs["notes"]
    assert note.code == "identical_estimates"


@pytest.mark.parametrize(
    "make_value",
    [
        lambda y: y,
        lambda y: y.to_numpy(),
        lambda y: lambda d: y,
        lambda y: lambda d: y - d.z,
        lambda y: lambda d: d.key.map(y),
    ],
    ids=["series", "array", "closure", "change score", "lookup"],
)
def test_with_refuses_outcome_added_by_assign(data, make_value):
    with pytest.warns(ImputationWarning, match="beyond every donor"):  # x is missing by key.
        imputation = impute(data.drop(columns="y").assign(key=data.index))
    added = imputation.assign(y=make_value(data.y), doubled=lambda d: 2 * d.y)
    for outcome in ("y", "doubled"):
        with pytest.raises(DataError, match=f"'{outcome}' was added by assign.*predict 'x'"):
            pbi.with_(added, f"{outcome} ~ x", smf.ols)
    assert pbi.with_(added, "y ~ z", smf.ols).rows == len(data)


def test_with_refuses_term_added_by_assign_after_loading(data, tmp_path):
    impute(data.drop(columns="z")).assign(z=data.z).save(tmp_path / "imputation.pbi")
    with pytest.raises(DataError, match="'z' was added by assign"):
        pbi.with_(pbi.load(tmp_path / "imputation.pbi"), "x ~ z", smf.ols)


def test_with_refuses_outcome_replaced_by_assign(data):
    imputation = impute(data.assign(y=data.y.to_numpy()[::-1]), analysis="y ~ x")
    with pytest.raises(DataError, match="'y' was added by assign"):
        pbi.with_(imputation.assign(y=data.y), "y ~ x", smf.ols)


def test_with_accepts_values_computed_from_modelled_columns(data, imputation):
    for value in (np.exp(data.y), (data.y > 0) * 1, data.y - data.z, lambda d: d.y * d.z):
        assert pbi.with_(imputation.assign(y=value), "y ~ x", smf.ols).rows == len(data)


@pytest.mark.parametrize(
    ("invalid", "valid"),
    [
        (("y ~ x",), ("y ~ w",)),
        (("y ~ doubled", smf.ols), ("y ~ w", smf.ols)),
        ((lambda d: (d.x.mean(), 1),), (lambda d: (d.w.mean(), 1),)),
    ],
)
def test_with_refuses_only_columns_of_error_note(imputation, invalid, valid):
    note = Note("The chains of 'x' have not mixed.", "chains_not_mixed", "error", ["x"])
    flagged = replace(imputation, notes=[note]).assign(doubled=lambda d: 2 * d.x)
    with pytest.raises(DataError, match="have not mixed"):
        pbi.with_(flagged, *invalid)
    assert note in pbi.with_(flagged, *valid).notes
    assert note in pbi.with_(replace(flagged, verbatim=True), *invalid).notes


def test_r_squared_keeps_sign_when_adjusted_is_negative(data):
    noise = np.random.default_rng(1).normal(size=len(data))
    residuals = smf.ols("noise ~ z", data.assign(noise=noise)).fit().resid
    fits = pbi.with_(impute(data.assign(noise=residuals)), "noise ~ z", smf.ols)
    adjusted, unadjusted = fits.r_squared(adjusted=True), fits.r_squared()
    assert adjusted["estimate"] == pytest.approx(-1 / 118)
    assert adjusted["conf_low"] < adjusted["estimate"] < adjusted["conf_high"]
    assert unadjusted["conf_low"] == 0
