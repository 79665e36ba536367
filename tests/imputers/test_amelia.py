"""Amelia against a live Rscript, and its corrections."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import make_correlated_table, make_mixed_table, mask_cells, run_rscript

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.testing import Design

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

PANEL = {"ts": "year", "cs": "country"}


def run_method_script(script, method="amelia"):
    run_rscript(script, pbi.make_imputer(method).get_r_environment())


def get_codes(imputation):
    return {note.code for note in imputation.notes}


def test_amelia_imputes_only_observed_codes_of_two_valued_column():
    pbc = pbi.load_dataset("survival::pbc")[["age", "albumin", "trt"]]
    imputation = pbi.impute(pbc, "amelia", m=1, random_state=1)
    assert set(imputation.imputed("trt")[0]) == {1, 2}


@pytest.fixture(scope="module")
def freetrade():
    code = 'utils::data(freetrade, package = "Amelia"); freetrade'
    return pbi.run_r(code, r_environment=pbi.Amelia().get_r_environment())


@pytest.mark.parametrize(
    ("options", "r_options"),
    [
        ({}, ""),
        (
            {"polytime": 1, "intercs": True, "lags": ["tariff"], "logs": ["tariff"], "empri": 2},
            'polytime = 1, intercs = TRUE, lags = "tariff", logs = "tariff", empri = 2',
        ),
        (
            {"bounds": {"tariff": (7, 100)}, "priors": [(0, "tariff", 40, 3)], "sqrts": "fiveop"},
            'bounds = rbind(c(3, 7, 100)), priors = rbind(c(1, 3, 40, 3)), sqrts = "fiveop"',
        ),
    ],
)
def test_amelia_matches_rscript(freetrade, tmp_path, options, r_options):
    code = f"""data(freetrade, package = "Amelia"); set.seed(12345)
    freetrade$signed <- factor(freetrade$signed); freetrade$polity <- ordered(freetrade$polity)
    result <- Amelia::amelia(freetrade, m = 2, ts = "year", cs = "country", noms = "signed",
      ords = "polity", {r_options or "p2s = 1"})
    write.csv(do.call(rbind, result$imputations), "expected.csv")"""
    (tmp_path / "reference.R").write_text(code)
    run_method_script(tmp_path / "reference.R")
    data = freetrade.assign(polity=pd.Categorical(freetrade.polity, ordered=True))
    imputation = pbi.impute(
        data, "amelia", m=2, categorical="signed", verbatim=True, random_state=12345,
        **PANEL | options,
    )  # fmt: skip
    numbers = freetrade.columns.drop("country")
    expected = pd.read_csv(tmp_path / "expected.csv")[numbers]
    assert_allclose(imputation.long()[numbers].astype(float), expected, rtol=1e-12)


def test_amelia_reproduces_vignette(freetrade):
    imputation = pbi.impute(freetrade, "amelia", verbatim=True, random_state=12345, **PANEL)
    pooled = pbi.pool(pbi.with_(imputation, "tariff ~ polity + pop + gdp.pc + year + country"))
    actual = pooled.loc[["polity", "year"], ["estimate", "std_error"]]
    assert_allclose(actual, [[0.161, 0.329], [-1.30, 0.333]], rtol=0.004)
    assert "panel_columns_unused" in get_codes(imputation)
    assert len(imputation.details["iterations"]) == 5


def test_amelia_keeps_r_cells_of_numbers_and_corrects_log_offset():
    data = mask_cells(np.exp(make_correlated_table(80, 3)), columns=["x0", "x1"])
    corrected, verbatim = (
        pbi.impute(data, "amelia", logs="x0", verbatim=verbatim, random_state=1)
        for verbatim in (False, True)
    )
    assert_allclose(corrected.imputed("x0"), verbatim.imputed("x0") - 1, atol=1e-10)
    assert_allclose(corrected.imputed("x1"), verbatim.imputed("x1"), atol=1e-10)


def test_amelia_redraws_categories_without_attenuation():
    truth = make_correlated_table(3000, 2, correlation=0.7)
    stage = pd.qcut(truth.x0, 4, labels=list("abcd"))
    data = truth.assign(x0=stage.mask(truth.index % 2 == 0))

    def compute_error(**options):
        codes = pbi.impute(data, "amelia", m=1, random_state=1, **options).complete().x0.cat.codes
        return abs(codes.corr(truth.x1) - stage.cat.codes.corr(truth.x1))

    assert compute_error() < 0.03 < compute_error(verbatim=True)


def test_amelia_redraws_categories_with_panel_terms():
    index = np.arange(600)
    data = make_correlated_table(600, 2).assign(country=index // 30, year=index % 30)
    noise = np.random.default_rng(0).logistic(size=(2, 600))
    truth = pd.DataFrame(
        {
            "is_federal": 6 * (data.country % 2) - 3 + noise[0] > 0,
            "is_open": (data.year - 15) / 2 + noise[1] > 0,
        }
    )
    masked = mask_cells(truth.astype("boolean"), 0.3)
    options = {"m": 1, "polytime": 1, "intercs": True, "empri": 5, "random_state": 1}
    completed = pbi.impute(data.join(masked), "amelia", **PANEL | options).complete()
    for name in truth:
        assert (completed[name] == truth[name])[masked[name].isna()].mean() > 0.75


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.RWarning")
def test_amelia_adds_no_ridge_prior_for_many_categories():
    data = mask_cells(make_correlated_table(120, 2)).assign(site=list("abcdefghijkl") * 10)
    default, verbatim = (
        pbi.impute(data, "amelia", m=1, verbatim=verbatim, random_state=1)
        for verbatim in (False, True)
    )
    assert "ridge_prior" not in get_codes(default)
    assert default.complete().equals(verbatim.complete())


@pytest.mark.parametrize("method", ["amelia", "areg_impute"])
def test_to_r_script_repeats_corrections(method, tmp_path):
    data = mask_cells(make_mixed_table(90).assign(flat=0.1), 0.1).assign(
        twice=lambda t: 2 * t.weight
    )
    data = data.mask(np.broadcast_to(data.index.to_numpy()[:, None] == 3, data.shape))
    imputation = pbi.impute(data, method, m=2, random_state=1)
    run_method_script(imputation.to_r_script(tmp_path), method)
    actual, expected = pd.read_csv(tmp_path / "completed.csv"), imputation.long()
    assert_allclose(actual[["weight", "twice", "flat"]], expected[["weight", "twice", "flat"]])
    assert actual.region.tolist() == expected.region.tolist()
    assert {"constant_columns", "redrawn_categories"} <= get_codes(imputation)


@pytest.mark.parametrize("method", ["amelia", "areg_impute"])
def test_impute_corrects_mean_and_keeps_slope_of_skewed_column(method):
    design = Design("skewed", row_count=5000)
    sample = design.simulate(0)
    imputation = pbi.impute(sample.table, method, random_state=1)
    completed = imputation.long().x.to_numpy().reshape(5, -1)
    slopes = [design.fit_analysis(sample, x).coefficients[-1] for x in (sample.x, *completed)]
    assert_allclose(completed.mean(), sample.x.mean(), rtol=0.02)
    assert_allclose(completed.std(), sample.x.std(), rtol=0.08)
    assert_allclose(np.mean(slopes[1:]), slopes[0], rtol=0.1)
    assert completed.min() > 0
    assert "skewed_column" in get_codes(imputation)


@pytest.mark.parametrize("method", ["amelia", "areg_impute"])
def test_to_r_script_repeats_draws_of_skewed_and_linked_columns(method, tmp_path):
    data = Design("skewed").simulate(0).table.assign(total=lambda t: t.x + t.z1)
    imputation = pbi.impute(data, method, m=2, random_state=1)
    run_method_script(imputation.to_r_script(tmp_path), method)
    expected = imputation.long()[["x", "total", "z1"]]
    assert_allclose(pd.read_csv(tmp_path / "completed.csv")[expected.columns], expected)
    assert_allclose(expected.total, expected.x + expected.z1, atol=1e-8)
    assert expected.x.isin(data.x).all()


@pytest.mark.parametrize("method", ["amelia", "areg_impute"])
def test_impute_keeps_r_cells_of_skewed_column_missing_completely_at_random(method):
    data = Design("skewed", mechanism="MCAR").simulate(0).table
    default, verbatim = (
        pbi.impute(data, method, m=1, verbatim=verbatim, random_state=1).complete()
        for verbatim in (False, True)
    )
    assert default.equals(verbatim)


@pytest.mark.parametrize("method", ["amelia", "areg_impute"])
def test_impute_extrapolates_skewed_column_from_strong_predictor(method):
    sample = Design("skewed").simulate(0)
    data = sample.table.assign(baseline=sample.x + np.random.default_rng(0).normal(0, 0.2, 300))
    imputation = pbi.impute(data, method, m=1, random_state=1)
    assert "skewed_column" not in get_codes(imputation)
    assert not imputation.complete().x.isin(data.x).all()


def test_amelia_refuses_skewed_column_with_lags():
    data = Design("skewed").simulate(0).table.assign(year=np.arange(300))
    options = {"m": 1, "ts": "year", "lags": ["x"], "random_state": 1}
    with pytest.raises(DataError, match=r"'x' are skewed.*logs or sqrts"):
        pbi.impute(data, "amelia", **options)
    assert "skewed_column" not in get_codes(pbi.impute(data, "amelia", logs="x", **options))


def test_amelia_transform_uses_panel(freetrade):
    imputer = pbi.Amelia(m=1, polytime=1, intercs=True, random_state=1, **PANEL).fit(freetrade)
    rows = freetrade[freetrade.tariff.notna()].groupby("country").nth(3)
    assert imputer.transform(rows.assign(tariff=np.nan)).tariff.corr(rows.tariff) > 0.6


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"polytime": 1}, ParameterError, "polytime requires ts"),
        ({"intercs": True}, ParameterError, "requires cs"),
        ({"ts": "tariff"}, DataError, "'tariff' has missing values"),
        ({"logs": "country"}, ParameterError, "numeric columns; got 'country'"),
        ({"priors": {"tariff": 1}}, ParameterError, "priors must be a list"),
        ({"priors": [(0, "pop", 1, 1)]}, ParameterError, "row 0 of 'pop'"),
        ({"analysis": "Surv(pop, signed) ~ tariff"}, DataError, "hazard ratios would be biased"),
    ],
)
def test_amelia_rejects_invalid_options(freetrade, options, error, message):
    with pytest.raises(error, match=message):
        pbi.impute(freetrade, "amelia", **options)


@pytest.mark.parametrize("method", ["amelia", "areg_impute"])
def test_impute_refuses_too_many_predictors(method):
    with pytest.raises(DataError, match="30 coefficients"):
        pbi.impute(mask_cells(make_correlated_table(50, 30), columns=["x0"]), method)


@pytest.mark.parametrize("method", ["amelia", "areg_impute"])
def test_with_refuses_interaction_that_model_lacks(method):
    data = mask_cells(make_correlated_table(200, 3), 0.4, columns=["x0"])
    with pytest.raises(DataError, match="lacked the interaction"):
        pbi.with_(pbi.impute(data, method, m=2, random_state=1), "x2 ~ x0 * x1")
