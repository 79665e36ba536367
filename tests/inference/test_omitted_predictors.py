"""Imputation models that lack a column of the analysis, and formulas that Python misreads."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pybridge_impute as pbi
from pybridge_impute.errors import ImputationWarning, ParameterError

AIR = pbi.load_dataset("airquality")
HALF = AIR.assign(Temp=AIR.Temp.mask(AIR.index % 2 == 0))


def impute(data, **options):
    return pbi.impute(data, **{"engine": "python", "random_state": 1, "m": 2, "maxit": 2} | options)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"formulas": {"Temp": "Day"}, "analysis": "Ozone ~ Temp"}, "formulas"),
        ({"predictor_matrix": {"Temp": ["Day"]}}, "predictor_matrix"),
        ({"quickpred": {"mincor": 0.9}}, "quickpred"),
        ({"method": "sample"}, "'sample' uses no predictors"),
        ({"maxit": 0}, "Increase maxit"),
    ],
)
def test_with_warns_of_term_imputed_without_outcome(options, remedy):
    with pytest.warns(ImputationWarning, match=f"'Temp' was imputed without 'Ozone'.*{remedy}"):
        pbi.with_(impute(HALF, **options), "Ozone ~ Temp", smf.ols)


@pytest.mark.parametrize(
    ("data", "options", "formula"),
    [
        (AIR, {"quickpred": True}, "Ozone ~ Temp + Day"),
        (AIR, {"predictor_matrix": {"Solar.R": ["Day"]}}, "Temp ~ Q('Solar.R')"),
        (HALF.assign(sq=HALF.Temp**2), {"method": {"sq": "~ Temp^2"}}, "Ozone ~ Temp + sq"),
    ],
    ids=["weak", "few", "passive"],
)
@pytest.mark.filterwarnings("ignore:mice would predict")
def test_with_accepts_harmless_omissions(data, options, formula):
    assert "toward zero" not in str(pbi.with_(impute(data, **options), formula, smf.ols).notes)


def test_with_checks_source_of_derived_column():
    imp = impute(HALF, formulas={"Temp": "Day"}).assign(hot=lambda d: d.Temp > 80)
    with pytest.warns(ImputationWarning, match="'Temp' was imputed without 'Ozone'"):
        pbi.with_(imp, "Ozone ~ hot", smf.ols)


def test_with_accepts_cumulative_hazard_proxy_only_as_predictor():
    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    time = rng.exponential(np.exp(-x))
    hazard = np.cumsum(1 / np.arange(80, 0, -1))[time.argsort().argsort()]
    data = pd.DataFrame({"x": x, "time": time, "hazard": hazard, "z": rng.normal(size=80)})
    data.loc[::3, "x"] = np.nan
    pbi.with_(impute(data, predictor_matrix={"x": ["hazard"]}), "Surv(time) ~ x")
    with pytest.warns(ImputationWarning, match="'x' was imputed without 'time'"):
        pbi.with_(impute(data, predictor_matrix={"x": ["z"]}), "Surv(time) ~ x")


def test_python_formula_rejects_r_powers_and_backticks():
    formula = "Ozone ~ Day + I(Day^2)"
    imp = impute(AIR.rename(columns={"Wind": "m^2"}), analysis=formula)
    for arguments in [(formula, smf.ols), (lambda d: smf.ols(formula, d).fit(),)]:
        with pytest.raises(ParameterError, match=r"Write \*\*"):
            pbi.with_(imp, *arguments)
    with pytest.raises(ParameterError, match=r"Q\('Solar.R'\)"):
        pbi.with_(imp, "Ozone ~ `Solar.R`", smf.ols)
    assert len(pbi.with_(imp, "Ozone ~ Q('m^2') + I(Day**2)", smf.ols).terms) == 3
