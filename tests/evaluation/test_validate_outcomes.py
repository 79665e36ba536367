"""`validate` with formulas and with continuous and survival outcomes, and its fitted model."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss
from sklearn.tree import DecisionTreeRegressor
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.evaluation.resampling.survival_model import compute_c_index

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

OPTIONS = {"resamples": 10, "random_state": 1}
COX_FORMULA = "Surv(time, status == 2) ~ age + sex + log(bili) + copper"


def simulate_study(row_count, column_count=3, seed=0):
    x, rng = (
        make_correlated_table(row_count, column_count, seed=seed),
        np.random.default_rng(seed + 1),
    )
    time, censoring = rng.exponential(np.exp(-0.7 * x.x0)), rng.exponential(2, row_count)
    return mask_cells(x, 0.2, seed=seed, columns=["x0", "x1"]).assign(
        y=x.x0 + rng.normal(size=row_count),
        time=np.minimum(time, censoring),
        event=time < censoring,
    )


@pytest.fixture(scope="module")
def pbc():
    return pbi.load_dataset("survival::pbc")


@given(st.integers(0, 1000), st.integers(1, 40))
def test_compute_c_index_matches_definition(seed, row_count):
    time, event, risk = np.random.default_rng(seed).integers([[9], [2], [5]], size=(3, row_count))
    is_later = (time[:, None] < time) | ((time[:, None] == time) & (event == 0))
    scores = (np.sign(risk[:, None] - risk)[is_later & (event[:, None] == 1)] + 1) / 2
    expected = scores.mean() if len(scores) else np.nan
    assert_allclose(compute_c_index(np.column_stack([time, event]), risk), expected)


def test_validate_survival_matches_r(pbc):
    data = pbc.assign(time=pbc.time // 30)  # Months, which gives many ties.
    result = pbi.validate(data, COX_FORMULA, "mean", horizon=60, **OPTIONS)
    expected = pbi.run_r(
        f"""library(survival); data$copper[is.na(data$copper)] <- mean(data$copper, na.rm = TRUE)
        fit <- coxph({COX_FORMULA}, data, model = TRUE, ties = "breslow", eps = 1e-11)
        risk <- 1 - c(summary(survfit(fit, data), times = 60)$surv)
        observed <- 1 - summary(survfit(fit$y ~ 1), times = 60)$surv
        list(risk = risk, scores = c(concordance(fit)$concordance,
             brier(fit, 60)$brier, observed / mean(risk), 1))""",
        data=data,
    )
    assert_allclose(result.apparent, expected["scores"], rtol=1e-8)
    assert_allclose(result.model.predict(data), expected["risk"], rtol=1e-8)
    assert_allclose(
        result.model.predict_survival(data, [0, 60]).T, [[1] * 418, 1 - expected["risk"]], atol=1e-8
    )
    assert "C-index" in result.methods


def test_validate_continuous_matches_least_squares():
    data = simulate_study(200)
    result = pbi.validate(data, "y ~ x0 * x1 + I(x2^2)", "mean", **OPTIONS)
    fit = smf.ols("y ~ x0 * x1 + I(x2**2)", data.fillna(data.mean())).fit()
    assert_allclose(result.apparent, [fit.rsquared, fit.resid.std(ddof=0), 0, 1], atol=1e-10)
    assert_allclose(result.model.predict(data[["x2", "x1", "x0"]]), fit.fittedvalues)
    with pytest.raises(DataError, match="lack 'x2'"):
        result.model.predict(data[["x0", "x1"]])


@pytest.mark.simulation
@pytest.mark.parametrize(
    ("formula", "metric"),
    [("y ~ . - time - event", "r_squared"), ("Surv(time, event) ~ . - y", "c_index")],
)
def test_validate_corrected_score_estimates_score_on_new_rows(formula, metric):
    errors = []
    for seed in range(0, 16, 2):
        train, new = simulate_study(100, 12, seed), simulate_study(2000, 12, seed + 100)
        result = pbi.validate(train, formula, "mean", **OPTIONS)
        if metric == "r_squared":
            truth = result.model.score(new, new.y)
        else:
            truth = compute_c_index(
                new[["time", "event"]].to_numpy(float), result.model.predict(new)
            )
        errors.append(result.summary().loc[metric, ["apparent", "corrected"]] - truth)
    apparent_bias, corrected_bias = np.mean(errors, axis=0)
    assert abs(corrected_bias) < apparent_bias / 2


def test_validate_withholds_survival_outcome_from_imputer():
    seen = set()

    def fill_zeros(table):
        seen.update(table)
        return table.fillna(0)

    pbi.validate(simulate_study(40)[::-1], "Surv(time, event) ~ . - y", fill_zeros, **OPTIONS)
    assert seen == {"x0", "x1", "x2"}


def test_validate_uses_632_plus_for_memorising_regressor():
    data = simulate_study(200)[["x1", "x2"]].assign(y=np.random.default_rng(5).normal(size=200))
    result = pbi.validate(data, "y", "mean", regressor=DecisionTreeRegressor(), **OPTIONS)
    assert result.correction == ".632+"
    assert result.summary().corrected.r_squared < 0


def test_model_gives_the_apparent_score_and_pickles():
    data = simulate_study(200)[["x0", "x1", "x2", "event"]]
    result = pbi.validate(data, "event", engine="python", auxiliary="x2", **OPTIONS)
    risks = pickle.loads(pickle.dumps(result.model)).predict_proba(data.drop(columns="event"))
    assert_allclose(brier_score_loss(data.event, risks[:, 1]), result.apparent.brier, rtol=1e-6)
    with pytest.raises(DataError, match=r"Pickle result\.model itself"):
        _ = pickle.loads(pickle.dumps(result)).model


@pytest.mark.parametrize(
    ("formula", "phrase"),
    [("y ~ x0", "an R-squared of"), ("Surv(time, event) ~ x0", "a C-index of")],
)
def test_report_describes_outcome(formula, phrase, tmp_path):
    pbi.Report.of(pbi.validate(simulate_study(100), formula, "mean", **OPTIONS)).save(tmp_path)
    assert phrase in next(tmp_path.glob("*.html")).read_text()


@pytest.mark.parametrize(
    ("outcome", "options", "error", "message"),
    [
        ("Surv(time, status) ~ age", {}, DataError, "'status' must be coded 0/1"),
        ("Surv(age, time, status) ~ bili", {}, ParameterError, r"Surv\(time, event\)"),
        (COX_FORMULA, {"horizon": 1e6}, ParameterError, "horizon must be"),
        (COX_FORMULA, {"predictors": "age"}, ParameterError, "conflicts"),
        (COX_FORMULA, {"classifier": LogisticRegression()}, ParameterError, "survival outcome"),
        ("bili", {"positive": 1}, ParameterError, "requires a binary outcome"),
        ("bili ~ age + log(bili)", {}, ParameterError, "predict itself"),
        ("log(bili - 1) ~ age", {}, DataError, "not finite"),
        ("stage", {"categorical": "stage"}, DataError, "must have two values"),
        ("coded ~ age", {}, DataError, "'coded' holds -99"),
    ],
)
def test_validate_rejects_invalid_outcome(pbc, outcome, options, error, message):
    data = pbc.assign(coded=pbc.albumin.mask(pbc.id % 10 == 0, -99))
    with pytest.raises(error, match=message):
        pbi.validate(data, outcome, "mean", **options, **OPTIONS)


@pytest.mark.parametrize("model", ["lm", smf.ols])
def test_fits_predict_draws_missing_predictors(model):
    data = simulate_study(1000).assign(arm=[*"ab"] * 500)[["x0", "x2", "arm", "y"]]
    imputation = pbi.impute(data, engine="python", random_state=1)
    new = pd.DataFrame({"x0": [1, None, None, 1], "x2": [1, 1, 1.02, 1], "arm": [*"aaa", None]})
    fits = pbi.with_(imputation, "y ~ x0 + x2 + arm", model)
    actual = fits.predict(new)
    assert_allclose(actual[:1], fits.predict(new[:1]))
    # x0 given x2 has the mean 0.6 * x2 and the standard deviation 0.8.
    assert_allclose(actual.estimate, [1, 0.6, 0.6, 1], atol=0.2)
    assert actual.std_error_of_linear_predictor[1] == pytest.approx(0.8, abs=0.15)
    assert abs(actual.estimate[2] - actual.estimate[1]) < 0.04
    marginal = pbi.with_(imputation, "y ~ x0", model).predict(new[1:2])
    assert marginal.estimate.item() == pytest.approx(0, abs=0.25)


def test_fits_predict_averages_risks_over_missing_predictor():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 4000))
    data = pd.DataFrame({"x": x, "z": z, "y": rng.logistic(size=4000) < 3 * x + 2 * z})
    data.loc[:100, "x"] = np.nan
    imputation = pbi.impute(data, engine="python", random_state=1)
    # Each row draws from 100 donors, so the mean of several rows has less sampling error.
    new = pd.DataFrame({"x": np.nan, "z": np.linspace(0.5, 1.5, 11)})
    actual = pbi.with_(imputation, "y ~ x + z", family="binomial").predict(new)
    # The mean risk is 0.71, but that at the mean of x is 0.87.
    expected = np.mean(1 / (1 + np.exp(-3 * x - 2 * new[["z"]].to_numpy())))
    assert actual.estimate.mean() == pytest.approx(expected, abs=0.06)
