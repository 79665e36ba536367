"""The report on a pooled model."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels
import statsmodels.formula.api as smf
from support import evaluate_rscript, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.inference.complete_cases import fit_complete_cases
from pybridge_impute.inference.term_names import build_effect_rows
from pybridge_impute.report.analysis import AnalysisReportBuilder
from pybridge_impute.report.methods_text import describe_imputation, describe_model

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    frame = make_mixed_table(200).assign(w=rng.uniform(1, 3, 200), died=rng.random(200) < 0.7)
    frame["time"] = rng.exponential(np.exp(-frame.weight / 20))
    columns = ["weight", "smoker", "region", "visits", "w"]
    return mask_cells(frame, 0.1, columns=columns)


def impute(data, **options):
    options = {"m": 3, "maxit": 2, "engine": "python", "random_state": 7} | options
    return pbi.impute(data, "mice", **options)


@pytest.fixture(scope="module")
def imp(data):
    return impute(data)


def get_page_text(report):
    return html.unescape(re.sub(r"<[^>]*>", "", report.html().partition("</style>")[2]))


def test_complete_cases_match_r(data, imp):
    expected = evaluate_rscript(
        """
        library(survival)
        result <- list(
          confint(lm(height ~ weight + region, d, weights = w, subset = visits > 3)),
          confint.default(glm(smoker ~ scale(weight) + sex, binomial, d)),
          confint(coxph(Surv(time, died) ~ weight + region, d))
        )
        """,
        d=data,
    )
    models = [
        pbi.with_(imp, "height ~ weight + region", weights="w", subset="visits > 3"),
        pbi.with_(imp, "smoker ~ scale(weight) + sex", family="binomial"),
        pbi.with_(imp, "Surv(time, died) ~ weight + region"),
    ]
    for fits, limits in zip(models, expected, strict=True):
        table = fit_complete_cases(fits, imp).table(0.95)
        np.testing.assert_allclose(table[["conf_low", "conf_high"]], limits, rtol=1e-8)


def test_report_shows_hazard_ratios_with_complete_cases(data, imp):
    fits = pbi.with_(imp, "Surv(time, died) ~ sex + I(weight / 10) + region")
    report = pbi.Report.of(fits)
    table, text = report.tables["estimates"], get_page_text(report)
    assert list(table.index) == [
        *[("sex", "female"), ("", "male"), ("weight", "per 10")],
        *[("region", "west"), ("", "East"), ("", "north")],
    ]
    pooled = pbi.pool(fits, exponentiate=True).loc["I(weight/10)"]
    cell = "{hazard_ratio:.2f} ({conf_low:.2f} to {conf_high:.2f})".format(**pooled)
    assert table["Imputed: HR (95% CI)"].tolist()[2:4] == [cell, "Reference"]
    complete = fit_complete_cases(fits, imp).table(0.95).loc["I(weight/10)", "estimate"]
    assert table["Complete cases: HR (95% CI)"].iloc[2].startswith(f"{np.exp(complete):.2f} (")
    assert f"{len(data.dropna(subset=['weight', 'region']))} complete cases" in text
    assert list(report.tables["characteristics"]) == ["Overall", "female", "male", "Missing"]
    assert (
        report.tables["missing"]["n_miss"].to_dict() == data.isna().sum()[lambda n: n > 0].to_dict()
    )
    for claim in ("3 times", "2 iterations", "Python engine", "seed 7", "Rubin's rules", "coxph"):
        assert claim in text
    assert "logistic regression for smoker" in text
    assert "omitted" not in text
    assert report.html().count("<img") == 2


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (
            "relevel(region, ref = 'north') + smoker",
            ["region (north)", "region (west)", "region (East)", "smoker (no)", "smoker (yes)"],
        ),
        ("log2(weight) + ns(visits, 2)", ["weight (per doubling)", "visits (spline, 2 df)"]),
        ("cut(weight, c(0, 70, 200))", ["weight (up to 70)", "weight ((70,200])"]),
        ("weight:sex", ["weight x sex (per unit x female)", "weight x sex (per unit x male)"]),
        ("0 + sex", ["sex (female)", "sex (male)"]),
    ],
)
def test_report_uses_readable_term_names(imp, formula, expected):
    assert [
        line.label for line in build_effect_rows(pbi.with_(imp, f"height ~ {formula}"), imp)
    ] == expected


def test_report_omits_complete_case_effect_without_reference_level(data):
    data = data[["height", "weight", "region"]].dropna(subset="region")
    imp = impute(data.assign(weight=data.weight.mask(data.region == "west")), maxit=1)
    table = pbi.Report.of(pbi.with_(imp, "height ~ weight + region")).tables["estimates"]
    cells = table["Complete cases: Difference (95% CI)"].tolist()
    assert cells[2:] == ["Not estimable"] * 2
    assert " to " in cells[0]


def test_methods_name_no_method_for_imported_tables(data, imp):
    imported = pbi.Imputation.from_tables(data, list(imp))
    report = pbi.Report.of(pbi.with_(imported, "height ~ C(sex) + weight", smf.ols))
    reference_fit = smf.ols("height ~ C(sex) + weight", data[["height", "sex", "weight"]]).fit()
    table, text = report.tables["estimates"], get_page_text(report)
    assert list(table.index) == [("sex", "female"), ("", "male"), ("weight", "per unit")]
    assert float(table.iloc[2, 2].split()[0]) == pytest.approx(
        reference_fit.params["weight"], abs=0.005
    )
    assert "made by other software" in text
    for claim in ("chained", "iteration", "missing at random", "Convergence", "Python engine"):
        assert claim not in text


def test_methods_describe_options_used(data):
    small = data[["height", "weight", "visits", "time"]]
    options = {
        "method": {"weight": "norm"},
        "predictor_matrix": {"weight": ["height"]},
        "donors": 3,
    }
    text, *_ = describe_imputation(impute(small, engine="r", **options))
    assert re.search(r"using R [\d.]+ and mice [\d.]+ \(seed 7\)", text)
    assert "Bayesian linear regression for weight; predictive mean matching for visits" in text
    assert "other than the defaults were donors = 3." in text
    assert "had 1 to 3 of these predictors" in text

    text, *_ = describe_imputation(pbi.run_r("mice::mice(d, m = 2, maxit = 3, seed = 4)", d=small))
    assert re.search(
        r"2 times by chained equations, with 3 iterations, using mice [\d.]+ \(seed 4", text
    )
    text, *_ = describe_imputation(
        pbi.Imputation.concat([impute(small), impute(small, random_state=8)])
    )
    assert "seed 7" in text
    assert "seed 8" in text
    assert "joined into 6 imputations" in text


@pytest.mark.parametrize(
    ("options", "phrase", "is_at_random"),
    [
        ({"bounds": {"weight": (0, 200)}}, "values of weight were kept within (0, 200)", True),
        ({"delta": {"weight": -5}}, "draws of weight were shifted by -5", False),
        ({"maxit": 0}, "starting values", False),
    ],
)
def test_methods_state_mar_only_if_assumed(data, options, phrase, is_at_random):
    text, *_ = describe_imputation(impute(data[["height", "weight"]], **options))
    assert phrase in text
    assert ("missing at random" in text) == is_at_random


def test_report_escapes_column_names(data, tmp_path):
    name, level = "=cmd|<b>: [x]", "@SUM(1)<script>"
    frame = data[["height", "weight"]].assign(**{name: data.sex.replace("male", level)})
    report = pbi.Report.of(pbi.with_(impute(frame, maxit=1), f"height ~ weight + `{name}`"))
    page = report.save(tmp_path).read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    for table in ("estimates", "characteristics"):
        cells = pd.read_csv(tmp_path / f"{table}.csv").iloc[:, :2].to_numpy().ravel().tolist()
        assert {f"'{name}", f"'{level}", "female"} <= set(cells)


@pytest.mark.parametrize(
    ("formula", "model", "phrase"),
    [
        ("height ~ died * weight", None, "died (yes vs no), where weight is 0, is"),
        ("height ~ weight * died", None, "weight (per unit), where died is no, is"),
        ("height ~ weight + I(weight**2)", smf.ols, "(per unit), apart from I(weight ** 2), is"),
        ("height ~ weight + visits * w", smf.ols, "weight (per unit) is"),
    ],
)
def test_finding_states_condition_of_conditional_effect(imp, formula, model, phrase):
    assert (
        phrase
        in AnalysisReportBuilder.from_fits(
            pbi.with_(imp, formula, model), 0.95
        )._format_effects_finding()
    )


def test_methods_name_cluster_and_random_effects(data):
    frame = data[["height", "weight", "time"]].assign(school=np.arange(200) % 20)
    matrix = {"weight": {"school": -2, "height": 1, "time": 2}}
    options = {"method": {"weight": "2l.pan"}, "predictor_matrix": matrix, "m": 2, "maxit": 1}
    text, *_ = describe_imputation(impute(frame, engine="r", **options))
    assert "took school as the cluster, and had a random intercept" in text
    assert "random slopes for time; fixed effects of height and time." in text
    assert "as predictors" not in text


def test_methods_state_corrections_without_advice(data):
    options = {"formulas": {"weight": "height"}, "post": {"weight": "weight * 3"}}
    imp = impute(data[["height", "weight"]], method="norm", **options)
    text = " ".join(describe_imputation(imp.assign(double=lambda d: 2 * d.weight)))
    assert "model of weight had the formula height" in text
    assert "draw of weight was replaced by weight * 3" in text
    assert "'double' was derived from 'weight'" in text
    assert "set bounds" in str(imp.notes)
    assert "set bounds" not in text


def test_methods_name_subset_and_library(data, imp):
    text = describe_model(pbi.with_(imp, "height ~ weight", smf.ols, subset=lambda d: d.died), 0.95)
    assert f"{data.died.sum()} of the 200 rows, those where died is True" in text
    assert f"statsmodels {statsmodels.__version__}" in text


def test_methods_describe_runs_with_different_methods(data):
    small = data[["height", "weight"]]
    both = pbi.Imputation.concat([impute(small), impute(small, method="norm", random_state=8)])
    assert "method = norm" in get_page_text(
        pbi.Report.of(pbi.with_(both, "height ~ weight", smf.ols))
    )


def test_report_finding_names_significant_spline(data):
    noise = np.random.default_rng(1).normal(size=len(data))
    curved = impute(data.assign(y=(data.height - data.height.mean()) ** 2 + noise))
    fits = pbi.with_(curved, "y ~ sex + rcs(height, 3)")
    assert fits.test("height").p_value < 0.05
    assert "The joint test has p < 0.05 for height" in str(pbi.Report.of(fits))
