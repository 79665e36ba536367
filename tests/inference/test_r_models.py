"""with_ and pool through R, against a plain Rscript and against published tables."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import evaluate_rscript, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

SETS = {"air": "airquality", "nhanes": "mice::nhanes2", "lung": "survival::lung"}
MODELS = {
    "lm": ("air", "Ozone ~ Temp + Wind", {}),
    "lm, functions": ("air", "log(Ozone) ~ Temp * Wind + factor(Month) + I(Solar.R^2)", {}),
    "lm, factors": ("nhanes", "chl ~ age + bmi + hyp", {}),
    "lm, mean": ("air", "Ozone ~ 1", {}),
    "lm, complete": ("air", "Temp ~ Wind", {}),
    "logistic": ("air", "I(Ozone > 40) ~ Wind + Solar.R", {"family": "binomial"}),
    "probit": ("lung", "I(status == 2) ~ age + wt.loss", {"family": "binomial", "link": "probit"}),
    "counts": ("air", "cbind(Ozone, 200 - Ozone) ~ Wind + Temp", {"family": "binomial"}),
    "poisson": ("air", "Ozone ~ Wind + offset(log(Temp))", {"family": "quasipoisson"}),
    "gamma": ("air", "Ozone ~ Wind + Temp", {"family": "Gamma", "link": "log"}),
    "cox": ("lung", "Surv(time, status) ~ age + wt.loss", {}),
    "cox, ties": ("lung", "Surv(ceiling(time / 300), status) ~ sex + ph.ecog + meal.cal", {}),
    "cox, robust": (
        "lung",
        "Surv(time, status) ~ ph.ecog + strata(sex) + cluster(ceiling(time / 9))",
        {},
    ),
}
DFCOM = {"cox, robust": "length(unique(ceiling(lung$time / 9))) - 1"}
COLUMNS = {
    "estimate": "estimate",
    "std_error": "std.error",
    "statistic": "statistic",
    "df": "df",
    "p_value": "p.value",
    "conf_low": "conf.low",
    "conf_high": "conf.high",
    "riv": "riv",
    "lambda": "lambda",
    "fmi": "fmi",
}
TESTS = {
    "lm": ("air", "Ozone ~ Wind + Temp + Solar.R", "Ozone ~ Wind", {}),
    "lm, factor": ("nhanes", "chl ~ bmi + age", "chl ~ bmi", {}),
    "glm": ("lung", "dead ~ age + wt.loss + meal.cal", "dead ~ age", {"family": "binomial"}),
    "cox": (
        "lung",
        "Surv(time, status) ~ age + wt.loss + meal.cal",
        "Surv(time, status) ~ age",
        {},
    ),
}


def format_r_model(formula, options):
    return "glm" if options else "coxph" if "Surv" in formula else "lm"


def format_r_fit(data, formula, options):
    link = f"link = '{options['link']}'" if "link" in options else ""
    family = f", family = {options['family']}({link})" if options else ""
    return f"with(imps${data}, {format_r_model(formula, options)}({formula}{family}))"


@pytest.fixture(scope="module")
def r_reference():
    tables = [
        f"`{name}` = table_of({format_r_fit(*case)}, dfcom = {DFCOM.get(name, 'NULL')})"
        for name, case in MODELS.items()
    ]
    tests = [
        f"`{name} {method}` = {method}({format_r_fit(data, full, options)}, "
        f"{format_r_fit(data, null, options)})"
        "$result[1:5]"
        for name, (data, full, null, options) in TESTS.items()
        for method in ("D1", "D2", "D3")
        if method != "D3" or name == "glm"
    ]
    return evaluate_rscript(f"""
        library(mice); library(survival)
        sets <- list(air = airquality, nhanes = nhanes2, lung = lung)
        imps <- lapply(sets, mice, seed = 7, printFlag = FALSE)
        imps$lung <- cbind(imps$lung, dead = lung$status - 1)
        table_of <- function(fits, ..., level = 0.95, exponentiate = FALSE) {{
          as.list(summary(pool(fits, ...), "all", TRUE, level, exponentiate))
        }}
        linear <- {format_r_fit(*MODELS["lm"])}
        new <- data.frame(Temp = c(60, 90), Wind = c(12, 4), Solar.R = c(100, 250))
        each <- lapply({format_r_fit(*MODELS["logistic"])}$analyses, predict, new, se.fit = TRUE)
        result <- list(
          {", ".join(tables + tests)},
          dfcom = table_of(linear, dfcom = 20, level = 0.9),
          odds = table_of({format_r_fit(*MODELS["logistic"])}, exponentiate = TRUE),
          hazards = table_of({format_r_fit(*MODELS["cox"])}, exponentiate = TRUE),
          one_term = D1(linear, with(imps$air, lm(Ozone ~ Temp)))$result[1:5],
          r2 = pool.r.squared(linear)[1, ], adjusted = pool.r.squared(linear, TRUE)[1, ],
          linear = predict_mi(linear, new, se.fit = TRUE),
          risks = lapply(1:2, function(i) pool.scalar(
            sapply(each, function(p) p$fit[i]), sapply(each, function(p) p$se.fit[i]^2), 153, 3
          )[c("qbar", "t", "df")])
        )
    """)


@pytest.fixture(scope="module")
def fit():
    imputations = {
        name: pbi.impute(pbi.load_dataset(source), random_state=7) for name, source in SETS.items()
    }
    # with_ would refuse the interactions that plain R pools, unless the tables come from elsewhere.
    air = imputations["air"]
    imputations["air"] = pbi.Imputation.from_tables(air.data, list(air))

    def fit(data, formula, options):
        # mice's own D3 fails on a function of a column, so plain R has this one as a column.
        formula = formula.replace("dead", "I(status - 1)")
        return pbi.with_(imputations[data], formula, format_r_model(formula, options), **options)

    return fit


def assert_table(table, expected, names=COLUMNS):
    assert list(table.columns) == list(names)
    for actual, reference in names.items():
        assert_allclose(
            table[actual], np.atleast_1d(expected[reference]), rtol=1e-10, err_msg=actual
        )


@pytest.mark.parametrize("name", MODELS)
def test_pool_matches_r(fit, r_reference, name):
    fits = fit(*MODELS[name])
    assert_table(pbi.pool(fits), r_reference[name])
    assert_table(pbi.pool(fits.estimates, fits.variances, dfcom=fits.dfcom), r_reference[name])


def test_pool_applies_and_reports_dfcom_and_level(fit, r_reference):
    table = pbi.pool(fit(*MODELS["lm"]), dfcom=20, conf_level=0.9)
    assert_table(table, r_reference["dfcom"])
    assert (table.attrs["dfcom"], table.attrs["conf_level"], table.attrs["m"]) == (20, 0.9, 5)
    assert pbi.pool(fit(*MODELS["cox"])).attrs["dfcom"] == 165 - 2


@pytest.mark.parametrize(
    ("name", "key", "ratio"),
    [("logistic", "odds", "odds_ratio"), ("cox", "hazards", "hazard_ratio")],
)
def test_pool_exponentiate_matches_r_and_names_scale(fit, r_reference, name, key, ratio):
    renamed = {"estimate": ratio, "std_error": "std_error_of_log"}
    names = {renamed.get(actual, actual): reference for actual, reference in COLUMNS.items()}
    assert_table(pbi.pool(fit(*MODELS[name]), exponentiate=True), r_reference[key], names)


@pytest.mark.parametrize("name", TESTS)
def test_joint_tests_match_mice(fit, r_reference, name):
    data, full, null, options = TESTS[name]
    full, null = fit(data, full, options), fit(data, null, options)
    for method in ("D1", "D2", "D3") if name == "glm" else ("D1", "D2"):
        assert_allclose(full.test(null, method)[1:], r_reference[f"{name} {method}"], rtol=1e-8)


def test_joint_test_expands_column_to_its_terms(fit):
    fits = fit("air", "Ozone ~ factor(Month) * Wind", {})
    assert fits.test("Month") == fits.test(fit("air", "Ozone ~ Wind", {}))
    main = fits.test([f"factor(Month)[{month}]" for month in (6, 7, 8, 9)])
    assert main == fits.test("factor(Month)")
    assert fits.test("factor(Month):Wind") == fits.test(
        fit("air", "Ozone ~ factor(Month) + Wind", {})
    )
    assert fits.test().df1 == 9


def test_d1_of_single_term_matches_t_test_where_mice_has_no_df(fit, r_reference):
    fits = fit(*MODELS["lm"])
    test, row = fits.test("Wind"), pbi.pool(fits).loc["Wind"]
    assert_allclose([test.statistic, test.df2], [row.statistic**2, row.df])
    assert_allclose(test.p_value, row.p_value)
    assert_allclose(r_reference["one_term"][:3], [test.statistic, 1, 4])


def test_d3_takes_functions_of_columns(fit):
    # Shifting a predictor changes no likelihood.
    simple = fit("air", "Ozone ~ Wind + Temp + Solar.R", {}).test(["Temp", "Solar.R"], "D3")
    shifted = fit("air", "Ozone ~ I(Wind - 3) + Temp + Solar.R", {}).test(["Temp", "Solar.R"], "D3")
    assert_allclose(shifted[1:], simple[1:], rtol=1e-8)


@pytest.mark.parametrize(
    "case", [MODELS["cox"], MODELS["poisson"], ("lung", "dead ~ 0 + age", {"family": "binomial"})]
)
def test_d3_rejects_models_that_mice_would_change(fit, case):
    fits = fit(*case)
    with pytest.raises(ParameterError, match="D3 is for"):
        fits.test(fits.terms[-1], "D3")


def test_joint_test_rejects_non_nested_models(fit):
    full = fit(*MODELS["lm"])
    with pytest.raises(ParameterError, match=r"'Solar\.R', which this one lacks"):
        full.test(fit("air", "Ozone ~ Solar.R", {}))
    with pytest.raises(DataError, match="outcome"):
        full.test(fit("air", "Solar.R ~ Wind", {}))


def test_r_squared_equals_mice(fit, r_reference):
    fits = fit(*MODELS["lm"])
    assert_allclose(fits.r_squared(), r_reference["r2"], rtol=1e-8)
    assert_allclose(fits.r_squared(adjusted=True), r_reference["adjusted"], rtol=1e-8)
    weak = fit("air", "Ozone ~ Day", {}).r_squared()
    assert weak.conf_low == 0 < weak.estimate < weak.conf_high


NEW = pd.DataFrame({"Wind": [12, 4], "Temp": [60, 90], "Solar.R": [100, 250]}, ["a", "b"])


def test_predict_matches_mice(fit, r_reference):
    linear = fit(*MODELS["lm"]).predict(NEW)
    assert list(linear.index) == ["a", "b"]
    assert_allclose(linear.estimate, np.ravel(r_reference["linear"]["fit"]), rtol=1e-8)
    errors = linear.std_error_of_linear_predictor
    assert_allclose(errors, np.ravel(r_reference["linear"]["se.fit"]), rtol=1e-8)
    risks, expected = (
        fit(*MODELS["logistic"]).predict(NEW),
        pd.DataFrame(r_reference["risks"]).map(sum),
    )
    assert_allclose(risks.estimate, 1 / (1 + np.exp(-expected.qbar)), rtol=1e-8)
    assert_allclose(risks.std_error_of_linear_predictor**2, expected.t, rtol=1e-8)
    assert_allclose(risks.df, expected.df, rtol=1e-8)
    assert ((risks.conf_low > 0) & (risks.conf_low < risks.estimate) & (risks.conf_high < 1)).all()


def test_predict_rejects_undefined_rows(fit):
    with pytest.raises(DataError, match=r"never saw, in 'age'"):
        fit("nhanes", "chl ~ age", {}).predict(pd.DataFrame({"age": ["0-19"]}))
    with pytest.raises(DataError, match="new rows 'b'"):
        fit("air", "Ozone ~ cut(Temp, c(50, 75, 100))", {}).predict(NEW.assign(Temp=[60, 120]))


def test_pool_reproduces_mice_readme():
    imputation = pbi.impute(pbi.load_dataset("mice::nhanes"), maxit=2, m=2, random_state=1)
    table = pbi.pool(pbi.with_(imputation, "chl ~ age + bmi")).round(2)
    assert table.estimate.tolist() == [9.08, 35.23, 4.69]
    assert table.std_error.tolist() == [73.09, 17.46, 1.94]
    assert table.df.tolist() == [4.50, 1.36, 15.25]


def test_pool_reproduces_van_buuren_book():
    stream = pbi.RStream(1, sample_kind="rounding")
    imputation = pbi.impute(
        pbi.load_dataset("airquality"), m=20, use_matcher=True, random_state=stream
    )
    table = pbi.pool(pbi.with_(imputation, "Ozone ~ Wind + Temp + Solar.R")).round(4)
    assert table.estimate.tolist() == [-62.7055, -3.0839, 1.5988, 0.0573]
    assert table.std_error.tolist() == [21.1973, 0.6281, 0.2311, 0.0217]


def test_with_preserves_column_names_in_terms():
    table = mask_cells(make_mixed_table(120))
    odd = table.rename(columns={"weight": "ZMs-MO", "height": "Smokes (packs/year)"})
    odd["region"] = odd.region.cat.rename_categories(["w:1", 'stop("x")', "nörth"])
    table["region"] = odd.region

    def pool_formula(frame, formula):
        imputation = pbi.impute(frame, engine="python", analysis=formula, random_state=1)
        return pbi.pool(pbi.with_(imputation, formula))

    expected = pool_formula(table, "visits ~ weight * smoker + log(height) + region")
    for formula in (
        "visits ~ ZMs-MO * smoker + log(Smokes (packs/year)) + region",
        "visits ~ `ZMs-MO` * smoker + log(`Smokes (packs/year)`) + region",
    ):
        result = pool_formula(odd, formula)
        assert_allclose(result, expected)
        assert list(result.index) == [
            "(Intercept)",
            "ZMs-MO",
            "smoker[TRUE]",
            "log(Smokes (packs/year))",
            'region[stop("x")]',
            "region[nörth]",
            "ZMs-MO:smoker[TRUE]",
        ]


def test_with_reports_event_of_categorical_outcome(fit):
    fits = fit("nhanes", "hyp ~ bmi", {"family": "binomial"})
    assert "being 'yes' rather than 'no'" in " ".join(fits.notes)
    with pytest.raises(DataError, match="'age' has the categories"):
        fit("nhanes", "age ~ bmi", {"family": "binomial"})


def test_fits_survive_pickling(fit):
    fits = fit(*MODELS["lm"])
    copy = pickle.loads(pickle.dumps(fits))
    assert pbi.pool(copy).equals(pbi.pool(fits))
    assert copy.predict(NEW).equals(fits.predict(NEW))


def test_with_runs_in_fresh_r_session():
    code = """
import pybridge_impute as pbi
imputation = pbi.impute([[1, 2], [2, None], [3, 5], [4, 9], [5, 8], [6, 9]], "mean")
print(pbi.with_(imputation, "`1` ~ `0`").terms)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "['(Intercept)', '0']\n", process.stderr
