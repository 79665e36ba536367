from dataclasses import asdict
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError
from pybridge_impute.native.regression import RiskSets, fit_cox, fit_log_linear, fit_logistic
from pybridge_impute.testing import Design, assert_valid, list_designs


def test_list_designs_covers_every_pair_of_levels():
    table = pd.DataFrame(map(asdict, list_designs()))
    assert len(table.drop_duplicates()) == 150
    assert table.nunique().tolist() == [6, 5, 5, 2, 4, 4]
    for first, second in combinations(table, 2):
        assert pd.crosstab(table[first], table[second]).to_numpy().all(), (first, second)


@pytest.mark.parametrize("levels", [{"colum": "normal"}, {"column": "gamma"}, {"row_count": 7}])
def test_list_designs_refuses_unknown_levels(levels):
    with pytest.raises(ParameterError):
        list_designs(**levels)


@pytest.mark.parametrize("design", list_designs(predictors="categorical"), ids=str)
def test_design_has_its_true_value_and_missing_rate(design):
    design = Design(**asdict(design) | {"row_count": 20_000})
    sample = design.simulate(1)
    fit = design.fit_analysis(sample, sample.x)
    assert abs(fit.coefficients[-1] - design.true_value) < 4 * fit.covariance[-1, -1] ** 0.5
    assert sample.table.x.isna().mean() == pytest.approx(design.missing_rate, abs=0.02)


def test_regressions_equal_r():
    rng = np.random.default_rng(0)
    x, event = rng.normal(size=(200, 2)), 1.0 * (rng.random(200) < 0.6)
    time = rng.exponential(np.exp(x[:, 0] / 2)).round(1)
    expected = evaluate_rscript(
        """
        fits <- list(survival::coxph(survival::Surv(time, event) ~ x, ties = "breslow"),
                     glm(event ~ x, family = binomial))
        result <- lapply(fits, function(fit) c(coef(fit), sqrt(diag(vcov(fit)))))
        """,
        x=x,
        time=time,
        event=event,
    )
    design = np.column_stack([np.ones(200), x])
    fits = fit_cox(x, RiskSets(time, event), 0), fit_logistic(design, event, 0)
    for fit, values in zip(fits, expected, strict=True):
        np.testing.assert_allclose(
            [*fit.coefficients, *fit.covariance.diagonal() ** 0.5], values, 1e-4
        )
    binary = fit_log_linear(x, event.astype(int), np.arange(2.0), np.zeros(2), 1e-6)
    np.testing.assert_allclose(binary.coefficients[2:], expected[1][1:3], 1e-4)


@pytest.mark.simulation
@pytest.mark.parametrize(
    "design",
    [
        Design("normal", "categorical", "mean", "MCAR", 0.4, 1000),
        Design("skewed", "continuous", "cox", "MAR", 0.4, 300),
        Design("count", "derived", "slope", "MCAR", 0.4, 300),
        Design("binary", "wide", "logistic", "MAR", 0.25, 300),
        Design("nominal", "uncentred", "mean", "MAR", 0.6, 300),
        Design("ordinal", "continuous", "interaction", "MCAR", 0.6, 300),
    ],
    ids=str,
)
def test_default_mice_is_valid(design):
    result = assert_valid(pbi.Mice(engine="python"), [design], repeats=30)
    assert result["refused"].tolist() == [0]


@pytest.mark.parametrize(
    ("imputer", "design", "failure"),
    [
        ("mean", Design(analysis="mean"), "coverage"),
        (lambda table: table.fillna(table.mean()), Design(), "bias"),
        (lambda table: table, Design(), "refused"),
        (pbi.Mice(engine="python", verbatim=True), Design(analysis="interaction"), "bias"),
        (
            pbi.Mice(engine="python", verbatim=True),
            Design("normal", "categorical", "mean", row_count=1000),
            "std_error",
        ),
    ],
)
def test_assert_valid_fails_an_invalid_imputer(imputer, design, failure):
    with pytest.raises(AssertionError, match=f"(?m){failure}[a-z_, ]*$") as error:
        assert_valid(imputer, [design], repeats=30)
    assert failure in str(error.value).splitlines()[-1]


@pytest.mark.parametrize("designs", [[], ["normal"], 3])
def test_assert_valid_refuses_other_designs(designs):
    with pytest.raises(ParameterError, match="list of Design"):
        assert_valid("mice", designs)


def test_assert_valid_reports_the_cause_of_a_refusal():
    with pytest.raises(AssertionError, match="left missing values"):
        assert_valid(lambda table: [table], [Design()], repeats=20)
