"""with_(engine="python") against the R backend and a plain Rscript, on synthetic data."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from support import evaluate_rscript, mask_cells

import pybridge_impute as pbi
from pybridge_impute.cli import main
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError, SetupError
from pybridge_impute.inference.analysis import fit_analysis, get_fitted_basis

ROW_COUNT = 240
BINOMIAL = {"family": "binomial"}
MODELS = [
    ("y ~ x * g + grade + flag", {}),
    ("y ~ 0 + x + g:flag + offset(z)", {"weights": "w"}),
    ("y ~ x + offset(z)", {"subset": "g != 'b' & x > -1", "weights": "1 / w"}),
    ("log(w) ~ ns(x, 3) + bs(z, df = 4) + poly(year, 2) + scale(y, scale = FALSE)", {}),
    ("y ~ rcs(x, 4) + poly(z, 2, raw = TRUE) + I(w > median(w)) + year + I(year^2 / 1e5)", {}),
    ("y ~ cut(x, 3) + cut(z, c(-Inf, 0, Inf), right = FALSE) + factor(year > 2000)", {}),
    ("y ~ relevel(g, ref = 'c') + as.numeric(grade) + log(dose) + factor(count * 1e5 > 0)", {}),
    ("y ~ ifelse(x > 0, 'Up', 'down') + I(grade >= 'mid') + factor(visits) + dose", {}),
    ("y ~ factor(g, levels = c('c', 'a', 'b'), labels = c('C', 'A', 'B')) - 1", {}),
    ("answer ~ x + g", BINOMIAL),
    (
        "flag ~ x + z",
        {"family": "binomial", "link": "cloglog", "weights": "w", "frequency_weights": True},
    ),
    ("flag ~ x + z", {"family": "quasibinomial", "link": "cauchit"}),
    ("cbind(count, visits / 1e5 - 1) ~ x", {"family": "binomial", "link": "probit"}),
    ("count ~ x + offset(log(w))", {"family": "poisson"}),
    ("count ~ x", {"family": "quasipoisson", "link": "sqrt"}),
    ("w ~ x + g", {"family": "Gamma"}),
    ("w ~ x", {"family": "inverse.gaussian"}),
    ("w ~ x", {"family": "gaussian", "link": "log"}),
]
COX_MODELS = [
    ("Surv(time, status) ~ x + g", {}),
    ("Surv(time + y^2, status) ~ x", {}),
    ("Surv(time, status + 1) ~ x + strata(g) + offset(z / 2)", {"weights": "count + 1"}),
    ("Surv(entry, time, status == 1) ~ x * flag + strata(g)", {"weights": "w"}),
    ("Surv(time, event = status) ~ x + z + cluster(year)", {}),
    ("Surv(time, status) ~ x + g + cluster(visits)", {"weights": "w"}),
]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, ROW_COUNT))
    time = np.ceil(rng.exponential(np.exp(-x / 2)) * 8)
    table = {
        "y": x + z + noise,
        "x": x,
        "z": z.astype(np.float32),
        "w": rng.uniform(1, 3, ROW_COUNT),
        "year": rng.integers(1960, 2025, ROW_COUNT),
        "visits": rng.integers(1, 6, ROW_COUNT) * 100_000,
        "count": rng.poisson(np.exp(1 + x / 4)),
        "g": rng.choice(["a", "b", "c"], ROW_COUNT),
        "grade": pd.Categorical(
            rng.choice(["low", "mid", "high"], ROW_COUNT), ["none", "low", "mid", "high"], True
        ),
        "dose": pd.Categorical(rng.choice([5, 10, 20], ROW_COUNT)),
        "flag": pd.array(x + rng.logistic(size=ROW_COUNT) > 0, dtype="boolean"),
        "answer": np.where(x + rng.logistic(size=ROW_COUNT) > 0, "yes", "no"),
        "entry": np.floor(time * rng.uniform(0, 0.7, ROW_COUNT)),
        "time": time,
        "status": rng.binomial(1, 0.7, ROW_COUNT),
    }
    return mask_cells(pd.DataFrame(table), 0.1, columns=["y", "x", "z", "g", "grade", "flag"])


@pytest.fixture(scope="module")
def imputation(data):
    with warnings.catch_warnings(action="ignore"):
        return pbi.impute(
            data, "mice", m=3, maxit=1, method="pmm", random_state=1, real_values=True
        )


def fit_model(imputation, formula, engine, **options):
    """Fit without the checks of the imputation model, which do not depend on the engine."""
    with warnings.catch_warnings(action="ignore"):
        return fit_analysis(
            imputation, formula, pooling=True, check_imputation=False, engine=engine, **options
        )


def fit_on_both_engines(imputation, formula, **options):
    return [fit_model(imputation, formula, engine, **options) for engine in ("python", "r")]


def assert_same_fits(actual, expected):
    assert (actual.provenance["engine"], expected.provenance["engine"]) == ("python", "r")
    for ours, theirs in zip(actual.results, expected.results, strict=True):
        for name in ("terms", "columns", "dfcom", "rows", "clusters", "event", "link", "ratio"):
            assert getattr(ours, name) == getattr(theirs, name), name
        assert ours.is_bias_corrected == theirs.is_bias_corrected
        errors = np.sqrt(theirs.variances)
        assert_allclose(ours.values / errors, theirs.values / errors, rtol=1e-8, atol=1e-9)
        scales = np.outer(errors, errors)
        assert_allclose(ours.covariance / scales, theirs.covariance / scales, atol=1e-8, rtol=0)
        assert_allclose(ours.r_squared or (), theirs.r_squared or (), rtol=1e-8)


@pytest.mark.parametrize(("formula", "options"), MODELS + COX_MODELS)
def test_native_fit_matches_r(imputation, formula, options):
    actual, expected = fit_on_both_engines(imputation, formula, **options)
    assert_same_fits(actual, expected)
    assert_frame_equal(pbi.pool(actual), pbi.pool(expected), rtol=1e-7, atol=1e-12)
    codes = [{note.code for note in fits.notes} for fits in (actual, expected)]
    assert ("fit_warning" in codes[0]) == ("r_warning" in codes[1])
    assert codes[0] - {"fit_warning"} == codes[1] - {"r_warning"}


def test_native_fit_matches_plain_rscript(imputation):
    table = imputation.complete()[["time", "status", "x", "w", "count"]]
    expected = evaluate_rscript(
        """
        summarize <- function(fit) unname(c(coef(fit), vcov(fit)))
        result <- list(
          glm = summarize(glm(count ~ x, poisson, table)),
          coxph = summarize(survival::coxph(survival::Surv(time, status) ~ x, table, weights = w))
        )
        """,
        table=table,
    )
    for name, fits in {
        "glm": fit_model(imputation, "count ~ x", "python", family="poisson"),
        "coxph": fit_model(imputation, "Surv(time, status) ~ x", "python", weights="w"),
    }.items():
        fit = fits.results[0]
        assert_allclose([*fit.values, *fit.covariance.flat], expected[name], rtol=1e-8)


_TERMS = st.recursive(
    st.sampled_from(["x", "g", "flag", "grade", "poly(w, 2)"]),
    lambda terms: st.builds("({} {} {})".format, terms, st.sampled_from("+*:/"), terms),
    max_leaves=4,
)


@settings(max_examples=20)
@given(_TERMS, st.sampled_from(["", " - 1", " + 0", " - x"]))
def test_native_fit_matches_r_for_any_terms(imputation, terms, suffix):
    formula = f"y ~ z + {terms}{suffix}"
    try:
        expected = fit_model(imputation, formula, "r")
    except DataError as error:
        with pytest.raises(DataError) as caught:
            fit_model(imputation, formula, "python")
        assert str(caught.value) == str(error)
    else:
        assert_same_fits(fit_model(imputation, formula, "python"), expected)


@pytest.mark.parametrize(("formula", "options"), COX_MODELS)
def test_native_survival_curves_match_r(imputation, formula, options):
    new = {"x": [-1, 1], "z": 0.5, "g": ["a", "c"], "flag": True}
    actual, expected = fit_on_both_engines(imputation, formula, **options)
    assert_frame_equal(actual.survival(new), expected.survival(new), rtol=1e-7)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ ns(x, 2) + g + offset(z)", {"weights": "w"}),
        ("answer ~ x * g + factor(visits)", BINOMIAL),
        ("w ~ x + g", {"family": "Gamma", "link": "log"}),
    ],
)
def test_native_post_estimation_matches_r(imputation, formula, options):
    actual, expected = fit_on_both_engines(imputation, formula, **options)
    actual = pickle.loads(pickle.dumps(actual))
    new = imputation.complete().head(3)
    assert_frame_equal(actual.predict(new), expected.predict(new), rtol=1e-7)
    assert_frame_equal(actual.marginal_effects(), expected.marginal_effects(), rtol=1e-5)
    assert_allclose(actual.test("g", "D3")[1:], expected.test("g", "D3")[1:], rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "transform"),
    [
        ("Surv(entry, time, status) ~ x * flag + strata(g)", "km"),
        ("Surv(time, status) ~ ns(year, 2) + g", "rank"),
        ("Surv(time, status) ~ x", "log"),
    ],
)
def test_native_proportional_hazards_test_matches_r(imputation, formula, transform):
    tables = [
        fits.test_proportional_hazards(transform)
        for fits in fit_on_both_engines(imputation, formula)
    ]
    assert_frame_equal(*tables, rtol=1e-6)


def test_native_refit_keeps_basis(imputation):
    formula, half = "y ~ ns(x, 3) + scale(z)", imputation.filter(np.arange(ROW_COUNT) % 2 == 0)
    bases = map(get_fitted_basis, fit_on_both_engines(imputation, formula))
    assert_same_fits(*(fit_model(half, formula, None, basis=basis) for basis in bases))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + I(2 * x) + z", {}, r"'I\(2 \* x\)' is determined"),
        ("flag ~ x + I(2 * x)", BINOMIAL, r"'I\(2 \* x\)' is determined"),
        ("Surv(time, status) ~ x + g + strata(g)", {}, r"'g\[b\]', 'g\[c\]' is determined"),
        ("I(x > 1 | z > 0) ~ I(x > 1) + y", BINOMIAL, "separates"),
        ("Surv(time, status) ~ x + status", {}, "'status' separates"),
        ("Surv(time, status) ~ x + cluster(answer)", {}, "from 2 clusters"),
        ("Surv(time, status * 0) ~ x", {}, "no events"),
        ("Surv(time, g) ~ x", {}, "has categories"),
        ("y ~ sqrt(x)", {}, "no value for the others"),
        ("g ~ x", BINOMIAL, "has the categories"),
    ],
)
def test_native_fit_raises_same_error_as_r(imputation, formula, options, message):
    for engine in ("r", "python"):
        with pytest.raises(DataError, match=message):
            fit_model(imputation, formula, engine, **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ log(count)", {}, r"infinite values in 'log\(count\)'"),
        ("y ~ g", {"subset": "g == 'a'"}, "only the category 'a'"),
        ("y ~ x", {"family": "poisson"}, "outcome of at least 0"),
        ("y ~ x", {"family": "gaussian", "link": "log"}, "Use link='identity'"),
    ],
)
def test_native_fit_rejects_invalid_data(imputation, formula, options, message):
    with pytest.raises(DataError, match=message):
        fit_model(imputation, formula, "python", **options)


def test_native_fit_suggests_a_link_that_fits():
    table = pd.DataFrame({"y": [0.1, 9, 0.2, 30, 0.1, 0.3, 50, 0.2], "x": range(8)})
    imputation = pbi.Imputation.from_tables(table, [table, table])
    with pytest.raises(DataError, match=r"link='1/mu\^2'.*Use link='log'"):
        fit_model(imputation, "y ~ x", "python", family="inverse.gaussian")
    assert fit_model(imputation, "y ~ x", "python", family="inverse.gaussian", link="log")


def test_native_fit_does_not_suggest_the_link_in_use():
    table = pd.DataFrame({"y": [0.1, 9, 0.2, 300, 0.1, 0.3, 5000, 0.02], "x": range(8)})
    imputation = pbi.Imputation.from_tables(table, [table, table])
    with pytest.raises(DataError, match="extreme values"):
        fit_model(imputation, "y ~ x", "python", family="Gamma", link="log")


@pytest.mark.parametrize("engine", ["r", "python"])
def test_with_reports_fractional_counts_once(imputation, engine):
    fits = fit_model(imputation, "I(count / w) ~ x", engine, family="poisson", weights="w")
    (note,) = [note for note in fits.notes if "non-integer" in note]
    assert "family='poisson' is for counts, but some are non-integer." in note


@pytest.mark.parametrize(
    ("formula", "options", "feature"),
    [
        ("Surv(time, status) ~ x", {"model": "survreg"}, "model='survreg'"),
        ("y ~ interaction(g, flag)", {}, r"interaction\(\)"),
        ("y ~ cbind(x, z)", {}, r"cbind\(\)"),
        ("Surv(time, status) ~ x:strata(g)", {}, r"strata\(\)"),
    ],
)
def test_unsupported_model_falls_back_to_r(imputation, formula, options, feature):
    assert fit_model(imputation, formula, "auto", **options).provenance["engine"] == "r"
    with pytest.raises(ParameterError, match=f"Python engine lacks.*{feature}"):
        fit_model(imputation, formula, "python", **options)


def test_with_follows_imputation_engine(data, imputation):
    in_python = pbi.impute(data[["y", "x"]], "mice", m=2, engine="python", random_state=1)
    imported = pbi.Imputation.from_tables(in_python.data, in_python)
    engines = [
        pbi.with_(i, "y ~ x").provenance["engine"] for i in (in_python, imputation, imported)
    ]
    assert engines == ["python", "r", "r"]
    assert pbi.with_(imputation, "y ~ x", engine="python").arguments["engine"] == "python"
    with pytest.raises(ParameterError, match="engine"):
        pbi.with_(imputation, "y ~ x", engine="numpy")
    with pytest.raises(ParameterError, match="Omit one"):
        pbi.with_(imputation, "y ~ x", engine="python", r_environment=["mice"])


def test_whole_study_runs_without_r(data, imputation, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_R", str(tmp_path / "absent"))
    table, formula = data[["time", "status", "x", "y"]], "Surv(time, status) ~ x + y"
    options = {"engine": "python", "random_state": 1}
    fits = pbi.with_(
        pbi.impute(table, "mice", analysis=formula, **options), formula, subset="y < 3"
    )
    assert pbi.pool(fits, exponentiate=True).conf_low["x"] > 1
    assert fits.test().p_value < 0.01
    pbi.Report.of(fits).save(tmp_path / "report")
    page = (tmp_path / "report" / "report.html").read_text("utf-8")
    assert "with coxph in Python" in page
    assert "is omitted" not in page

    table, formula, options = table[["x", "y"]], "y ~ scale(x)", options | {"n_jobs": 1}
    assert not pbi.bootstrap(table, formula, resamples=10, **options).failures
    assert "scale(x)" in repr(pbi.sensitivity(table, formula, delta={"y": [0, 1]}, m=2, **options))
    pbi.write_table(table, tmp_path / "table.csv")
    assert (
        main(["pool", str(tmp_path / "table.csv"), "--formula", formula, "--engine", "python"]) == 0
    )
    assert "scale(x)" in capsys.readouterr().out

    with pytest.warns(ImputationWarning, match="The Python engine ran"):
        assert pbi.with_(imputation, "y ~ x").provenance["engine"] == "python"
    with pytest.raises(SetupError, match='engine="python"'):
        pbi.with_(imputation, "y ~ x", engine="r")
