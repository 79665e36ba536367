"""The semantics of formula terms, in R's models and in statsmodels."""

import pickle
import re
from ast import literal_eval
from dataclasses import replace

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline
from statsmodels.othermod.betareg import BetaModel
from support import evaluate_rscript, make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.common.notes import capture_notes
from pybridge_impute.errors import DataError, ImputationWarning

BINOMIAL = {"model": smf.glm, "family": sm.families.Binomial()}
LINEAR = pytest.mark.parametrize("model", ["lm", smf.ols], ids=["R", "statsmodels"])


@pytest.fixture(scope="module")
def table():
    rng, frame = np.random.default_rng(0), make_correlated_table(150, 3).set_axis([*"yxz"], axis=1)
    frame["dose"] = np.array([0, 0.5, 4])[np.digitize(frame.y + rng.normal(size=150), [-1, 1])]
    frame["sex"] = np.where(frame.z + rng.logistic(size=150) > 0, "m", "f")
    return mask_cells(frame, 0.3, columns=["x"])


def impute(table, **options):
    return pbi.impute(table, **{"engine": "python", "random_state": 1, "m": 3} | options)


@pytest.fixture(scope="module")
def imputation(table):
    analysis = "y ~ x * z + (x + I(x^2)) * sex"
    return impute(table, method={"x": "norm"}, categorical=["dose"], analysis=analysis)


def fit_least_squares(imputation, columns):
    return [sm.OLS(d.y, sm.add_constant(columns(d))).fit().params for d in imputation]


def test_with_shares_r_basis_across_imputations(imputation):
    terms = ["ns(x, 3)", "bs(x, df = 4)", "poly(x, 2)", "I(scale(x)^2)", "I(x > median(x))"]
    expected = evaluate_rscript(
        """
        library(splines)
        all <- do.call(rbind, tables)
        number <- rep(1:3, each = 150)
        result <- lapply(terms, function(term) {
          design <- model.matrix(reformulate(term), all)
          if (grepl("poly", term)) design[, -1] <- design[, -1] * sqrt(3)
          t(sapply(1:3, function(i) lm.fit(design[number == i, ], all$y[number == i])$coefficients))
        })
        """,
        tables=list(imputation),
        terms=terms,
    )
    for term, values in zip(terms, expected, strict=True):
        fits = pbi.with_(imputation, f"y ~ {term}")
        assert fits.terms[1].startswith(term)
        assert_allclose(fits.estimates, values, rtol=1e-8)
    assert len(pbi.with_(imputation, "y ~ cut(x, 3)").terms) == 3


def test_with_basis_of_complete_column_matches_r(imputation):
    formula = "y ~ ns(z, 3) + poly(dose, 2) + I(scale(z)^4):sex"
    expected = evaluate_rscript(
        f"library(splines); result <- coef(lm({formula}, d))", d=imputation.complete()
    )
    assert_allclose(pbi.pool(pbi.with_(imputation, formula)).estimate, expected, rtol=1e-8)


def test_with_shares_patsy_basis_across_imputations(imputation):
    formula = "bs(x, df=4) + standardize(x):z"
    basis = patsy.dmatrix(formula, pd.concat(list(imputation))).design_info
    fits = pbi.with_(imputation, f"y ~ {formula}", smf.ols)
    expected = fit_least_squares(imputation, lambda d: patsy.dmatrix(basis, d))
    assert_allclose(fits.estimates, expected, rtol=1e-8)
    assert (fits.rows, fits.test("x").df1) == (150, 5)
    new = imputation.complete().head(2)
    assert_allclose(pickle.loads(pickle.dumps(fits)).predict(new), fits.predict(new))
    text = pbi.with_(imputation, "sex ~ standardize(x)", **BINOMIAL)
    assert (text.rows, text.event) == (150, "f")
    with pytest.raises(DataError, match="other knots in each imputation"):
        pbi.with_(imputation, lambda d: smf.ols(f"y ~ {formula}", d).fit())
    pbi.with_(imputation, lambda d: smf.ols("y ~ x + bs(z, df=4)", d).fit())


def test_rcs_matches_natural_spline_on_harrell_knots(imputation):
    knots = np.quantile(imputation.long().x, [0.05, 0.35, 0.65, 0.95])
    spline = CubicSpline(knots, np.eye(4), bc_type="natural")

    def evaluate_spline(x):
        inside = np.clip(x, knots[0], knots[-1])
        return spline(inside) + (x - inside)[:, None] * spline(inside, 1)

    fits, new = pbi.with_(imputation, "y ~ rcs(x, 4)"), np.array([-5, 0, 1, 5.0])
    coefficients = [
        np.linalg.lstsq(evaluate_spline(d.x.to_numpy()), d.y, rcond=None)[0] for d in imputation
    ]
    predicted = fits.predict(pd.DataFrame({"x": new})).estimate
    assert_allclose(predicted, evaluate_spline(new) @ np.mean(coefficients, axis=0), rtol=1e-8)
    curvature = fits.test(pbi.with_(imputation, "y ~ x"))
    assert curvature == fits.test(["rcs(x, 4)[2]", "rcs(x, 4)[3]"])
    assert pbi.with_(imputation, "y ~ rcs(x, 4) * sex + z").test("x").df1 == 6


def test_rcs_uses_fifth_extreme_values_as_outer_knots_under_100_rows(table):
    fits = pbi.with_(impute(table.head(60)), "y ~ rcs(z, 3)")
    z = np.sort(table.z[:60])
    assert f"knots at {z[4]:.6g}, {np.median(z):.6g}, {z[-5]:.6g}." in " ".join(fits.notes)


@pytest.mark.parametrize("declaration", ["role", "dtype"])
def test_with_treats_numeric_categories_as_numbers_in_expressions(imputation, table, declaration):
    if declaration == "dtype":
        imputation = impute(table.astype({"dose": "category"}))
    for in_r, in_python, columns in [
        ("as.numeric(dose)", "I(dose)", lambda d: d.dose.astype(float)),
        ("I(dose > 1)", "I(dose > 1)", lambda d: (d.dose.astype(float) > 1) * 1),
        ("dose", "dose", lambda d: pd.get_dummies(d.dose, drop_first=True, dtype=float)),
        ("dose:z + log1p(dose)", "dose:z + np.log1p(dose)", None),
    ]:
        r_fits = pbi.with_(imputation, f"y ~ {in_r}")
        python_fits = pbi.with_(imputation, f"y ~ {in_python}", smf.ols)
        assert_allclose(np.sort(r_fits.estimates), np.sort(python_fits.estimates), rtol=1e-8)
        if columns:
            assert_allclose(r_fits.estimates, fit_least_squares(imputation, columns), rtol=1e-8)
    assert r_fits.terms[1:3] == ["log1p(dose)", "dose[0]:z"]
    assert pbi.with_(imputation, "y ~ z", subset="dose >= 0.5").rows == (table.dose > 0).sum()


def test_with_reads_bar_in_comparison_or_call_as_logical_or(imputation):
    expected = fit_least_squares(imputation, lambda d: ((d.z > 1) | (d.sex == "m")) * 1)
    for term in ("(z > 1 | sex == 'm')", "I(z > 1 | sex == 'm')", "ifelse(z > 1, 'm', sex)"):
        assert_allclose(pbi.with_(imputation, f"y ~ {term}").estimates, expected, rtol=1e-8)


def test_pool_reports_event_category(imputation):
    in_r = pbi.pool(pbi.with_(imputation, "sex ~ z", family="binomial"))
    in_python = pbi.pool(pbi.with_(imputation, "sex ~ z", **BINOMIAL))
    assert (in_r.attrs["event"], in_python.attrs["event"]) == ("m", "f")
    assert "sex = m" in str(in_r)
    assert "sex = f" in str(in_python)
    assert_allclose(in_r.estimate, -in_python.estimate, rtol=1e-6)
    for options in (BINOMIAL, {"model": smf.logit}):
        boolean = pbi.pool(pbi.with_(imputation, "I(sex == 'm') ~ z", **options))
        assert_allclose(boolean.estimate, in_r.estimate, rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("analysis", "predictors"),
    [
        (lambda d: BetaModel.from_formula("share ~ x + z", d).fit(disp=False), ["x", "z"]),
        (lambda d: sm.ZeroInflatedPoisson.from_formula("n ~ x + z", d).fit(disp=False), ["x", "z"]),
        (lambda d: smf.ordinal_gee("grade ~ 0 + x + z", "site", d).fit(), ["x", "z"]),
        (lambda d: smf.nominal_gee("grade ~ x", "site", d).fit(), ["x[0.0]", "x[1.0]"]),
    ],
    ids=["beta", "zero-inflated", "ordinal GEE", "nominal GEE"],
)
def test_joint_test_defaults_to_predictor_terms(table, analysis, predictors):
    rng = np.random.default_rng(2)
    noise = table[["x", "z"]].assign(
        share=rng.beta(5, 5, 150),
        n=rng.poisson(3, 150) * (rng.random(150) < 0.8),
        grade=rng.choice(3, 150, p=[0.3, 0.3, 0.4]),
        site=np.arange(150) % 30,
    )
    fits = pbi.with_(impute(noise), analysis)
    assert fits.test() == fits.test(predictors)
    assert fits.rows == 150


def test_with_rejects_event_codes_1_and_2_in_phreg(table):
    imputation = impute(table.assign(status=np.arange(150) % 2 + 1, time=np.exp(table.y)))
    with pytest.raises(DataError, match="needs 1 for an event"):
        pbi.with_(imputation, lambda d: smf.phreg("time ~ x", d, status=d.status.to_numpy()).fit())


@LINEAR
def test_with_rejects_model_with_withheld_predictor(table, model):
    imputation = impute(table, method={"x": "norm"})  # Columns of analysis= are never rejected.
    y, x = 0, 1
    with_withheld = replace(imputation, withheld={x: frozenset([y])})
    for formula in ("y ~ x + z", "x ~ y"):
        with pytest.raises(DataError, match=r"kept 'y' from predicting 'x'.*analysis="):
            pbi.with_(with_withheld, formula, model)
    for formula in ("y ~ z", "z ~ x + y"):
        assert pbi.with_(with_withheld, formula, model).notes == imputation.notes


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@LINEAR
def test_with_accepts_model_after_suggested_analysis(model):
    wide = mask_cells(make_correlated_table(60, 36), 0.35, columns=["x0"])
    imputation = impute(wide, maxit=1)
    formula = f"x0 ~ x{min(imputation.withheld[0])}"
    with pytest.raises(DataError, match="analysis=") as caught:
        pbi.with_(imputation, formula, model)
    analysis = literal_eval(re.search("analysis=(.*), which keeps", str(caught.value))[1])
    reimputed = impute(wide, maxit=1, analysis=analysis)
    assert pbi.with_(reimputed, formula, model).notes == reimputed.notes


def test_with_only_notes_withheld_predictor_for_few_cells():
    table = make_correlated_table(60, 3)
    table.iloc[:2, 0] = np.nan
    with_withheld = replace(impute(table), withheld={0: frozenset([1])})
    with pytest.raises(DataError, match="analysis="):
        pbi.with_(with_withheld, "x0 ~ x1", smf.ols, subset=np.arange(60) < 15)
    fits = pbi.with_(with_withheld, "x0 ~ x1", smf.ols)
    assert "analysis=['x0', 'x1']" in fits.notes[-1]


@pytest.mark.parametrize(("missing_count", "is_warned"), [(7, False), (8, True)])
def test_with_warns_of_not_predictors_in_over_5_percent_of_rows(missing_count, is_warned):
    table = make_correlated_table(150, 3).set_axis([*"yxz"], axis=1)
    table.loc[: missing_count - 1, "x"] = np.nan
    with capture_notes() as notes:
        pbi.with_(impute(table, not_predictors=["y"]), "y ~ x")
    assert ("predictor_excluded" in [note.code for note in notes]) == is_warned


@LINEAR
@pytest.mark.parametrize("role", [["y"], {"y"}, pd.Index(["y"]), np.array(["y"])])
def test_with_warns_of_outcome_in_not_predictors(table, model, role):
    with pytest.warns(ImputationWarning, match="outcome 'y' was excluded"):
        pbi.with_(impute(table, not_predictors=role), "y ~ x", model)


def test_with_accepts_cumulative_hazard_instead_of_survival_time(table):
    rng = np.random.default_rng(1)
    survival = table.assign(time=rng.exponential(size=150), dead=rng.integers(2, size=150))
    survival = survival.sort_values("time")
    hazard = (survival.dead / np.arange(150, 0, -1)).cumsum()
    formula = "Surv(time, dead) ~ x"
    fits = pbi.with_(impute(survival.assign(hazard=hazard), not_predictors=["time"]), formula)
    assert "was excluded" not in " ".join(fits.notes)
    with pytest.warns(ImputationWarning, match="'time' was excluded"):
        pbi.with_(impute(survival, not_predictors=["time"]), formula)


@LINEAR
def test_with_rejects_unparsed_column_unless_categorical(table, model):
    unparsed = table.assign(lot=["<5", "7", "9"] * 50)
    unparsed.attrs["unparsed"] = {"lot": "'lot' has '<5' among numbers."}
    imputation = replace(impute(table.assign(lot=unparsed.lot)), data=unparsed)
    with pytest.raises(DataError, match="among numbers"):
        pbi.with_(imputation, "y ~ lot", model)
    assert len(pbi.with_(imputation, "y ~ z", model).terms) == 2
    declared = impute(unparsed, categorical=["lot"])
    assert len(pbi.with_(declared, "y ~ lot", model).terms) == 3
