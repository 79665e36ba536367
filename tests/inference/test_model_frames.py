"""Random-effect labels, and the order in which formulas and subsets are evaluated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import evaluate_rscript, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError
from pybridge_impute.formula.bases import compute_knots

STAGES = ["I", "II", "III", "IV"]
SUBSET_FORMULAS = [
    "y ~ as.numeric(stage)",
    "y ~ x + I(as.integer(stage)^2)",
    "y ~ as.numeric(factor(dose))",
    "y ~ relevel(stage, 'II')",
    "y ~ factor(dose, labels = c('a', 'b', 'c', 'd'))",
    "y ~ scale(as.numeric(stage)) + offset(as.numeric(stage) / 2)",
    "as.numeric(stage) ~ x",
]


def impute_table(table):
    return pbi.impute(table, m=2, maxit=2, engine="python", random_state=1)


@pytest.fixture(scope="module")
def imputation():
    rng = np.random.default_rng(0)
    codes, x = rng.integers(4, size=200), rng.normal(size=200)
    columns = {
        "stage": pd.Categorical.from_codes(codes, STAGES),
        "dose": 10 * 2**codes,
        "x": x,
        "y": codes + x + rng.normal(size=200),
        "time": rng.exponential(size=200),
        "status": np.where(codes == 0, 1, rng.integers(1, 3, 200)),
        "site": np.arange(200) % 50,
    }
    return impute_table(mask_cells(pd.DataFrame(columns), columns=["x"]))


def test_subset_applies_after_the_formula_is_evaluated(imputation):
    expected = evaluate_rscript(
        "result <- lapply(formulas, \\(f) unname(coef(lm(as.formula(f), d, stage != 'II'))))",
        d=imputation.complete(),
        formulas=SUBSET_FORMULAS,
    )
    for formula, coefficients in zip(SUBSET_FORMULAS, expected, strict=True):
        fits = pbi.with_(imputation, formula, subset="stage != 'II'")
        assert_allclose(fits.estimates.iloc[0], coefficients, rtol=1e-8, err_msg=formula)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("Surv(time, status) ~ {}", {}),
        ("Surv(time, status) ~ {}", {"model": "survreg"}),
        ("y ~ {} + (1 | site)", {}),
        ("y ~ {}", {"model": "geeglm", "cluster": "site"}),
        ("y ~ {}", {"model": "svyglm"}),
        ("round(abs(x)) ~ {}", {"model": "polr"}),
    ],
)
def test_zero_weights_keep_category_codes_in_every_model(imputation, formula, options):
    coded, numeric = (
        pbi.with_(imputation, formula.format(term), weights="1 * (stage != 'II')", **options)
        for term in ("as.numeric(stage)", "log2(dose / 5)")
    )
    assert "as.numeric(stage)" in coded.terms
    assert_allclose(coded.estimates, numeric.estimates, rtol=1e-6)


def test_predict_keeps_category_codes_under_a_subset(imputation):
    fits = pbi.with_(imputation, "y ~ as.numeric(stage)", subset="stage != 'II'")
    predicted = fits.predict(pd.DataFrame({"stage": ["IV"]})).estimate
    assert_allclose(predicted, fits.estimates.mean() @ [1, 4])


def test_category_codes_count_unused_categories(imputation):
    table = imputation.data[imputation.data.stage != "II"].drop(columns="dose")
    slope = pbi.with_(impute_table(table), "y ~ as.numeric(stage)").estimates.iloc[0, 1]
    assert_allclose(slope, np.polyfit(table.stage.cat.codes, table.y, 1)[0])


def test_subset_excludes_rows_outside_a_functions_domain_without_a_warning(imputation):
    fits = pbi.with_(imputation, "x ~ log(y)", subset="y > 0")
    assert fits.rows == (imputation.data.y > 0).sum()


@pytest.mark.parametrize("model", ["coxph", "survreg", "svycoxph"])
def test_survival_model_refuses_a_subset_without_events(imputation, model):
    with pytest.raises(DataError, match=r"Surv\(time, status\) has no events"):
        pbi.with_(imputation, "Surv(time, status) ~ x", model, subset="stage == 'I'")


@pytest.mark.parametrize("school_effect", ["1 + x", "1"])
def test_random_effects_do_not_depend_on_the_identifiers_dtype(school_effect):
    rng = np.random.default_rng(0)
    pupil, visit = np.divmod(np.arange(400), 5)
    school, x = pupil // 8, rng.normal(size=400)
    y = rng.normal(0, 2, 10)[school] + rng.normal(size=10)[school] * x + rng.normal(size=400)
    y += rng.normal(size=80)[pupil] + rng.normal(0, 0.5, 80)[pupil] * visit
    table = pd.DataFrame({"school": school, "pupil": pupil % 8, "visit": visit, "x": x, "y": y})
    table = mask_cells(table.assign(z=rng.normal(size=400)), columns=["z"])
    formula = f"y ~ x + visit + ({school_effect} | school) + (1 + visit | school:pupil)"
    integer, categorical = (
        pbi.with_(impute_table(table.astype({"school": dtype, "pupil": dtype})), formula)
        for dtype in (int, "category")
    )
    components = integer.variance_components()
    assert 0.3 < components.std_dev["school:pupil", "visit"] < 0.7
    pd.testing.assert_frame_equal(components, categorical.variance_components())
    pd.testing.assert_series_equal(integer.icc(), categorical.icc())
    assert_allclose(integer.degrees_of_freedom(), categorical.degrees_of_freedom())


def test_rcs_knots_match_between_imputation_and_analysis():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(4, 120))
    columns = [normal[0], normal[1].clip(0), normal[2].clip(-1, 1), normal[3].round()]
    for row_count in (40, 120):
        table = pd.DataFrame({f"x{j}": values for j, values in enumerate(columns)}).head(row_count)
        table = table.assign(y=rng.normal(size=row_count), z=[np.nan, *range(1, row_count)])
        for knot_count in (3, 4, 5):
            terms = " + ".join(f"rcs(x{j}, {knot_count})" for j in range(4))
            notes = pbi.with_(impute_table(table), f"y ~ {terms}").notes
            for j in range(4):
                knots = compute_knots(table[f"x{j}"].to_numpy(), knot_count)
                listed = ", ".join(f"{knot:z.6g}" for knot in knots)
                assert f"rcs(x{j}, {knot_count}) has its knots at {listed}." in notes


def test_imputation_formula_uses_fifth_values_as_outer_knots():
    x = np.arange(1.0, 41)
    table = mask_cells(pd.DataFrame({"x": x, "y": np.sin(x / 6)}), columns=["y"])
    default, explicit = (
        pbi.impute(table, method="norm", formulas={"y": f"rcs(x, {knots})"}, random_state=1)
        for knots in (4, "c(5, 14.65, 26.35, 36)")
    )
    assert_allclose(default.complete(), explicit.complete(), rtol=1e-6)


def test_compute_knots_moves_a_knot_off_a_point_mass():
    doses = np.r_[np.zeros(100), np.arange(1.0, 202)]
    assert_allclose(compute_knots(doses, 4), [1, 11.95, 101.5, 191.05])
