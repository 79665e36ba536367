"""The model "mmrm" and least-squares means, against R's mmrm and emmeans."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript
from synthetic_trials import DESIGN, make_trial

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.imputers.reference_based.model import VisitModel

TRIAL = make_trial(90, arms=("a", "b", "c"))
FORMULA, MMRM = "y ~ sex + week * (arm + base)", {"model": "mmrm", "cluster": "id", "waves": "week"}
COLUMNS = ["estimate", "std_error", "df"]


@pytest.fixture(scope="module")
def expected():
    pbi.setup(["mmrm"])
    code = """
    trial[c("id", "week", "arm", "sex")] <- lapply(trial[c("id", "week", "arm", "sex")], factor)
    fit <- mmrm::mmrm(y ~ sex + week * (arm + base) + us(week | id), trial)
    grouped_formula <- y ~ sex + week * (arm + base) + us(week | arm / id)
    grouped <- mmrm::mmrm(grouped_formula, trial, optimizer = "nlminb")
    get_means <- function(...) emmeans::emmeans(fit, ~ arm | week, ...)
    to_matrix <- function(grid) unname(as.matrix(as.data.frame(grid)[3:5]))
    result <- list(
      coefficients = unname(coef(summary(fit))[, 1:3]),
      equal = to_matrix(get_means()), proportional = to_matrix(get_means(weights = "proportional")),
      differences = to_matrix(emmeans::contrast(get_means(), "trt.vs.ctrl", ref = 2)),
      covariances = unname(do.call(rbind, mmrm::VarCorr(grouped)))
    )
    """
    return evaluate_rscript(code, trial=TRIAL)


@pytest.fixture(scope="module")
def fits():
    return pbi.with_(TRIAL, FORMULA, **MMRM)


def test_mmrm_on_table_matches_r(fits, expected):
    np.testing.assert_allclose(pbi.pool(fits)[COLUMNS], expected["coefficients"], rtol=1e-6)


@pytest.mark.parametrize("weights", ["equal", "proportional"])
def test_estimate_means_matches_emmeans(fits, expected, weights):
    means = fits.estimate_means("arm", "week", weights=weights)
    np.testing.assert_allclose(means[COLUMNS], expected[weights], rtol=1e-6)
    assert means.index[1] == (2, "b")


def test_compare_means_matches_emmeans(fits, expected):
    differences = fits.compare_means("arm", "week", reference="b")
    np.testing.assert_allclose(differences[COLUMNS], expected["differences"], rtol=1e-6)
    assert differences.index[-1] == (12, "c - b")


def test_imputation_model_matches_mmrm_with_covariance_by_group(expected):
    subjects = TRIAL.groupby("id").first()
    arms = np.arange(90) % 3
    predictors = np.c_[np.ones(90), arms == 1, arms == 2, subjects["base"], subjects["sex"] == "m"]
    outcomes = TRIAL.pivot(index="id", columns="week", values="y").to_numpy()
    fit = VisitModel.from_arrays(predictors, outcomes, arms, 1).fit_reml()
    np.testing.assert_allclose(np.vstack(fit.covariances), expected["covariances"], atol=1e-3)


def test_mmrm_on_imputations_equals_ancova_at_last_visit():
    options = DESIGN | {"reference": "b", "m": 2, "random_state": 1}
    imputation = pbi.impute(TRIAL, "reference_based", strategy="JR", **options)
    by_visit = pbi.with_(imputation, "y ~ week * (arm + base)", **MMRM).compare_means("arm", "week")
    ancova = pbi.with_(imputation, "y ~ arm + base", subset="week == 12").compare_means("arm")
    pd.testing.assert_frame_equal(by_visit.loc[12][COLUMNS], ancova[COLUMNS], rtol=2e-3)


def test_mmrm_refuses_outcome_imputed_without_subjects():
    table = TRIAL.assign(y=TRIAL["y"].mask(TRIAL.index % 4 == 0))
    imputation = pbi.impute(table, "mice", m=2, maxit=1, engine="python", random_state=1)
    with pytest.raises(DataError, match="without regard to the clusters of 'id'"):
        pbi.with_(imputation, "y ~ week + arm", **MMRM)


def test_mmrm_names_invalid_input(fits):
    with pytest.raises(DataError, match="id 0 has several rows for week 2"):
        pbi.with_(pd.concat([TRIAL, TRIAL.head(1)]), FORMULA, **MMRM)
    with pytest.raises(ParameterError, match="needs waves="):
        pbi.with_(TRIAL, FORMULA, "mmrm", cluster="id")
    with pytest.raises(ParameterError, match="reference is 'd', which is not a value of 'arm'"):
        fits.compare_means("arm", reference="d")
    with pytest.raises(ParameterError, match="no predictor 'visit'"):
        fits.estimate_means("arm", "visit")


def test_with_refuses_table_and_names_complete_case_alternative():
    with pytest.raises(ParameterError, match=r"got DataFrame.*'mmrm'.*complete-case.*Report\.of"):
        pbi.with_(TRIAL, "y ~ arm")


def test_with_refuses_independent_rows_model_on_several_visits():
    design = DESIGN | {"reference": "a"}
    imputation = pbi.impute(TRIAL, "reference_based", m=2, random_state=1, **design)
    subject_count = TRIAL["id"].nunique()
    with pytest.raises(DataError, match=f"rows of {subject_count} subjects as independent"):
        pbi.with_(imputation, "y ~ arm + base")
    assert pbi.with_(imputation, "y ~ arm + base", subset="week == 12").rows == subject_count


def test_anova_on_mmrm_matches_car_on_gls(fits):
    code = """
    trial[c("id", "week")] <- lapply(trial[c("id", "week")], factor)
    fit <- nlme::gls(
      y ~ sex + week * (arm + base), trial, na.action = na.omit,
      nlme::corSymm(form = ~ as.integer(week) | id), nlme::varIdent(form = ~ 1 | week)
    )
    result <- with(car::Anova(fit), Chisq / Df)
    """
    expected = evaluate_rscript(code, trial=TRIAL)
    np.testing.assert_allclose(fits.anova()["statistic"], expected, rtol=1e-3)
