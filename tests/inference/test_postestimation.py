"""Contrasts, marginal effects, survival curves and Monte Carlo errors, against other programs."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special
from support import evaluate_rscript, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

STATISTICS = ["estimate", "std_error"]
NEW = pd.DataFrame({"x": [-0.5, 1.0], "z": [0.3, 0.0], "arm": ["c", "a"], "stage": [3, 1]})
TIMES = [0.2, 0.5, 1.0]
CURVES = {
    "cox": (
        "rcs(x, c(-1, 0, 1)) + arm + offset(z / 4)",
        {"weights": "w", "frequency_weights": True},
    ),
    "strata": ("x * strata(arm) + relevel(factor(stage), '2')", {"subset": "z > -1.5"}),
    "weibull": ("x + z + strata(arm)", {"model": "survreg"}),
    "lognormal": ("x + arm", {"model": "survreg", "dist": "lognormal"}),
    "logistic": ("x + arm", {"model": "survreg", "dist": "logistic"}),
    "exponential": ("x + arm", {"model": "survreg", "dist": "exponential"}),
}


@pytest.fixture(scope="module")
def imp():
    """Synthetic, with x and arm partly missing."""
    rng, n = np.random.default_rng(5), 240
    x, z = rng.normal(size=(2, n))
    arm = rng.choice(list("abc"), n)
    eta = 0.6 * x - 0.4 * z + 0.5 * (arm == "b") * (1 + x)
    table = pd.DataFrame({"x": x, "z": z, "arm": arm, "stage": rng.integers(1, 4, n)}).assign(
        smoker=rng.random(n) < 0.4,
        w=rng.integers(1, 5, n),
        y=eta + rng.normal(size=n),
        ill=(rng.random(n) < special.expit(eta)).astype(int),
        t=np.ceil(20 * rng.exponential(np.exp(-eta))) / 20,
        dead=(rng.random(n) < 0.8).astype(int),
    )
    analysis = ["ill ~ (x + I(x^2)) * arm + z", "y ~ x * z"]
    incomplete = mask_cells(table, columns=["x", "arm"])
    return pbi.impute(incomplete, m=3, analysis=analysis, random_state=1)


@pytest.fixture(scope="module")
def r_reference(imp):
    """Each imputation's estimates and standard errors, from emmeans and survival."""
    code = """
    library(emmeans); library(survival); library(splines)
    figures <- function(found) unname(as.list(as.data.frame(summary(found))[c("estimate", "SE")]))
    cloglog <- function(fit) {
      each <- lapply(1:2, function(j) summary(survfit(fit, new)[j], times = times))
      surv <- unlist(lapply(each, `[[`, "surv"))
      list(log(-log(surv)), unlist(lapply(each, `[[`, "std.err")) / (surv * -log(surv)))
    }
    parametric <- function(fit, d) {
      x <- model.matrix(fit)[1:2, ]
      x[, "x"] <- new$x
      if ("z" %in% colnames(x)) x[, "z"] <- new$z else x[, 3:4] <- outer(new$arm, c("b", "c"), "==")
      k <- ncol(x)
      at <- function(p) unlist(lapply(1:2, function(j) {
        stratum <- if (length(p) > k + 1) match(new$arm[j], letters) else 1
        scale <- exp(c(p, 0)[k + stratum])
        log(-log1p(-psurvreg(times, sum(x[j, ] * p[1:k]), scale, fit$dist)))
      }))
      p <- unname(c(coef(fit), log(fit$scale)))[seq_len(nrow(fit$var))]
      slopes <- sapply(seq_along(p), function(j) {
        h <- 1e-5 * (seq_along(p) == j)
        (at(p + h) - at(p - h)) / 2e-5
      })
      list(at(p), sqrt(rowSums((slopes %*% fit$var) * slopes)))
    }
    bend <- function(x) pmax(x + 1, 0)^3 - 2 * pmax(x, 0)^3 + pmax(x - 1, 0)^3
    result <- list()
    for (d in tables) {
      d$arm <- factor(d$arm)
      curved <- glm(ill ~ ns(x, knots = 0, Boundary.knots = c(-2, 2)) * arm + z, binomial, d)
      grid <- emmeans(curved, ~ x | arm, at = list(x = c(-1, 1.5)), data = d)
      risks <- emmeans(ref_grid(curved, counterfactuals = "arm", data = d), "arm")
      means <- emmeans(lm(y ~ arm + x, d), "arm")
      part <- d[d$z > -1.5, ]
      result[[length(result) + 1]] <- list(
        values = figures(contrast(grid, "revpairwise")),
        terms = figures(contrast(means, list(c(-1, 0.5, 0.5), c(0, 1, -1)))),
        risks = figures(contrast(risks, "trt.vs.ctrl")),
        cox = cloglog(coxph(Surv(t, dead) ~ x + bend(x) + arm + offset(z / 4), d, w)),
        strata = cloglog(coxph(Surv(t, dead) ~ x * strata(arm) + factor(stage), part)),
        weibull = parametric(survreg(Surv(t, dead) ~ x + z + strata(arm), d)),
        lognormal = parametric(survreg(Surv(t, dead) ~ x + arm, d, dist = "lognormal")),
        logistic = parametric(survreg(Surv(t, dead) ~ x + arm, d, dist = "logistic")),
        exponential = parametric(survreg(Surv(t, dead) ~ x + arm, d, dist = "exponential"))
      )
    }
    """
    actual = evaluate_rscript(code, tables=list(imp), new=NEW, times=np.array(TIMES))
    return {name: pool_reference([fit[name] for fit in actual]) for name in actual[0]}


def pool_reference(each):
    estimates, errors = np.array(each, dtype=float).transpose(1, 0, 2)
    total = (errors**2).mean(0) + (1 + 1 / len(each)) * estimates.var(0, ddof=1)
    return np.column_stack([estimates.mean(0), np.sqrt(total)])


@pytest.fixture(scope="module")
def curved(imp):
    formula = "ill ~ ns(x, knots = 0, Boundary.knots = c(-2, 2)) * arm + z"
    return pbi.with_(imp, formula, family="binomial")


@pytest.fixture(scope="module")
def linear(imp):
    return pbi.with_(imp, "y ~ arm + x")


def test_contrast_of_terms_matches_emmeans(imp, linear, r_reference):
    actual = linear.contrast(["(arm[b] + arm[c]) / 2", "arm[b]-`arm[c]`"])
    assert_allclose(actual[STATISTICS], r_reference["terms"], rtol=1e-8)
    ols = pbi.with_(imp, "y ~ arm + x", smf.ols)
    assert_allclose(ols.contrast("arm[T.b] - arm[T.c]"), actual.tail(1), rtol=1e-8)
    assert_allclose(ols.contrast({"arm": "b"}, {"arm": "c"}), actual.tail(1), rtol=1e-8)
    assert_allclose(linear.contrast(linear.terms), pbi.pool(linear), rtol=1e-8)


def test_covariance_gives_contrast_variance(linear, r_reference):
    weights = np.array([0, 1, -1, 0])
    assert_allclose(weights @ linear.covariance @ weights, r_reference["terms"][1, 1] ** 2)
    assert_allclose(np.diag(linear.covariance), pbi.pool(linear).std_error ** 2)


def test_contrast_of_values_matches_emmeans(curved, r_reference):
    values = {"what": {"x": 1.5}, "versus": {"x": -1}, "at": {"arm": list("abc")}}
    assert_allclose(curved.contrast(**values)[STATISTICS], r_reference["values"], rtol=1e-6)
    ratios = curved.contrast(**values, exponentiate=True).odds_ratio
    assert ratios["x=1.5 vs x=-1 at arm=b"] == pytest.approx(np.exp(r_reference["values"][1, 0]))


@pytest.mark.parametrize(
    ("model", "formula"),
    [
        ("coxph", "Surv(t, dead) ~ x + smoker + strata(arm) + cluster(w)"),
        ("survreg", "Surv(t, dead) ~ x + smoker"),
        ("polr", "stage ~ x + smoker"),
        ("lmer", "y ~ x + smoker + (1 | arm)"),
        ("lm", "I(y - x) ~ x + smoker"),
    ],
)
def test_contrast_cancels_other_predictors(imp, model, formula):
    fits = pbi.with_(imp, formula, model)
    actual = fits.contrast({"x": 3, "smoker": 1}, {"x": 1, "smoker": False})
    assert_allclose(actual, fits.contrast("2 * x + smoker[TRUE]"), rtol=1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["z + zz"], "no term 'zz'"),
        (["z * z"], "not a linear combination"),
        (["z + 1"], "not a linear combination"),
        (["z / 0"], "not a linear combination"),
        (["z - z"], "cancel out"),
        (["print('z')"], "no term"),
        ([{"z": 1}], "two sets of values"),
        ([{"x": 1}, {"x": 0}], "depends on 'arm'"),
        ([{"z": 1}, {"x": 0}], "both sets"),
        ([{"y": 1}, {"y": 0}], "no predictor 'y'"),
        ([{"z": "1"}, {"z": 0}], "is a number"),
        ([{"z": [1, 2]}, {"z": [1, 2, 3]}], "one value, or 3"),
        ([{"arm": "d", "x": 0}, {"arm": "a", "x": 0}], "never saw"),
    ],
)
def test_contrast_rejects_ambiguous_arguments(curved, arguments, message):
    with pytest.raises((ParameterError, DataError), match=message):
        curved.contrast(*arguments)


def test_marginal_effects_match_emmeans(curved, r_reference):
    actual = curved.marginal_effects("arm")
    assert list(actual.index) == [("arm", "b vs a"), ("arm", "c vs a")]
    assert_allclose(actual[STATISTICS], r_reference["risks"], rtol=1e-6)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_marginal_effects_match_statsmodels(imp, link):
    # Frequency weights are repeated rows.
    tables = [table.loc[table.index.repeat(table.w)].query("x > -1") for table in imp]
    each = [getattr(smf, link)("ill ~ smoker + x + z", t).fit(disp=False) for t in tables]
    effects = [fit.get_margeff(dummy=True) for fit in each]
    expected = pool_reference([(effect.margeff, effect.margeff_se) for effect in effects])
    options = {"weights": "w", "frequency_weights": True, "subset": "x > -1"}
    family = sm.families.Binomial(getattr(sm.families.links, link.title())())
    for model in ({"family": "binomial", "link": link}, {"model": smf.glm, "family": family}):
        fits = pbi.with_(imp, "ill ~ smoker + x + z", **model, **options)
        actual = fits.marginal_effects(["smoker", "x", "z"])
        assert_allclose(actual.estimate, expected[:, 0], atol=1e-6)
        # A probit's expected and observed information differ.
        assert_allclose(actual.std_error, expected[:, 1], rtol=1e-4 if link == "logit" else 0.05)


def test_marginal_effects_differentiate_every_term(imp):
    fits = pbi.with_(imp, "y ~ z * smoker + I(z^2) + log(t) + factor(stage)")
    z, smoker, t = (imp.data[name].to_numpy(float) for name in ("z", "smoker", "t"))
    sums = [
        f"z + {2 * z.mean()} * I(z^2) + {smoker.mean()} * z:smoker[TRUE]",
        f"smoker[TRUE] + {z.mean()} * z:smoker[TRUE]",
        f"{(1 / t).mean()} * log(t)",
        "factor(stage)[2]",
        "factor(stage)[3]",
    ]
    assert_allclose(fits.marginal_effects(), fits.contrast(sums), rtol=1e-6, atol=1e-12)


def test_marginal_effects_of_spline_match_across_backends(imp):
    each = [pbi.with_(imp, "y ~ bs(x, df=3) + arm", model) for model in ("lm", smf.ols)]
    assert_allclose(*(fits.marginal_effects(["x", "arm"]) for fits in each), rtol=1e-3)


def test_marginal_effects_reject_slope_of_step_function(imp):
    fits = pbi.with_(imp, "y ~ x * I(z > 0) + sqrt(w - 1)")
    with pytest.raises(ParameterError, match=r"'z' .* no slope"):
        fits.marginal_effects("z")
    with pytest.raises(DataError, match="'w' is undefined"):
        fits.marginal_effects("w")
    steps = pbi.with_(imp, "y ~ x + I(z > 0)")
    with pytest.warns(ImputationWarning, match=r"'z' .* no slope"):
        assert list(steps.marginal_effects().index) == [("x", "per unit")]
    assert_allclose(steps.marginal_effects({"z": [-1, 1]}), pbi.pool(steps).tail(1), rtol=1e-8)


@pytest.mark.parametrize("name", CURVES)
def test_survival_matches_survival_package(imp, r_reference, name):
    terms, options = CURVES[name]
    fits = pbi.with_(imp, f"Surv(t, dead) ~ {terms}", **options)
    actual = fits.survival(NEW, TIMES)
    estimate, error = r_reference[name].T
    assert_allclose(actual.survival, np.exp(-np.exp(estimate)), rtol=1e-7)
    assert_allclose(actual.std_error_of_cloglog, error, rtol=1e-6)
    upper = estimate + special.stdtrit(actual.df, 0.975) * error
    assert_allclose(actual.conf_low, np.exp(-np.exp(upper)), rtol=1e-6)
    assert_allclose(fits.survival(NEW.tail(1), TIMES), actual.loc[1])


def test_survival_robust_variance_matches_cluster_influence(imp):
    rng = np.random.default_rng(0)
    entry, jitter, weight = rng.random((3, len(imp.data)))
    site = np.arange(len(entry)) % 50  # Fewer clusters would get the jackknife.
    more = imp.assign(site=site, w=50 * weight, entry=entry * imp.data.t / 2 * (site > 24))
    more = more.assign(exit=imp.data.t + jitter / 100)  # With no ties, Breslow's hazard is Efron's.
    more = pbi.Imputation.from_tables(more.data, list(more))
    code = """
    library(survival)
    result <- lapply(tables, function(d) {
      at <- function(site) {
        d$w <- d$w * (1 + 1e-5 * (d$site == site))
        fit <- coxph(Surv(entry, exit, dead) ~ x + z + strata(smoker), d, w, model = TRUE)
        log(summary(survfit(fit, data.frame(x = 1, z = -1, smoker = TRUE)), times = times)$cumhaz)
      }
      list(at(-1), sqrt(rowSums(((sapply(0:49, at) - at(-1)) / 1e-5)^2)))
    })
    """
    estimate, error = pool_reference(
        evaluate_rscript(code, tables=list(more), times=np.array(TIMES))
    ).T
    formula = "Surv(entry, exit, dead) ~ x + z + strata(smoker) + cluster(site)"
    actual = pbi.with_(more, formula, weights="w").survival(
        {"x": 1, "z": -1, "smoker": True}, TIMES
    )
    assert_allclose(actual.survival, np.exp(-np.exp(estimate)), rtol=1e-7)
    assert_allclose(actual.std_error_of_cloglog, error, rtol=1e-3)


def test_survival_is_invariant_to_weight_scale(imp):
    each = [pbi.with_(imp, "Surv(t, dead) ~ x", weights=f"w * {k}") for k in (0.37, 100.37)]
    assert_allclose(*(fits.survival(NEW, TIMES) for fits in each), rtol=1e-6)


def test_survival_cox_curve_spans_follow_up(imp):
    fits = pbi.with_(imp, "Surv(t, dead) ~ x + strata(arm)")
    with pytest.warns(ImputationWarning, match="NaN at 1000"):
        assert_allclose(fits.survival(NEW, [0, 1000]).survival, [1, np.nan, 1, np.nan])
    whole = fits.survival(NEW).survival
    assert whole[0].is_monotonic_decreasing and whole[0].iloc[-1] < 0.2
    statistic = pickle.loads(pickle.dumps(pbi.plots.survival(fits, NEW[["x", "arm"]])))
    assert b"x=-0.5, arm=c" in statistic.render("svg")
    with pytest.raises(ParameterError, match="own baseline"):
        fits.contrast({"arm": "a"}, {"arm": "b"})
    with pytest.raises(ParameterError, match="finite numbers"):
        fits.survival(NEW, ["1 year"])


def test_postestimation_rejects_unsupported_model(imp, linear):
    cox = pbi.with_(imp, "Surv(t, dead) ~ x + cluster(stage)")
    with pytest.raises(ParameterError, match="predict one mean"):
        cox.marginal_effects()
    with pytest.raises(ParameterError, match="whole columns"):
        pbi.with_(imp, "y ~ I((z - z.mean()) ** 2)", smf.ols).contrast({"z": 2}, {"z": 1})
    with pytest.raises(ParameterError, match="'coxph' and 'survreg'"):
        linear.survival(NEW, 1)
    with pytest.raises(ParameterError, match="within a cluster"):
        pbi.with_(imp, "ill ~ x + (1 | arm)", family="binomial").marginal_effects()
    means = pbi.with_(imp, lambda table: (table[["x", "z"]].mean(), table[["x", "z"]].sem() ** 2))
    assert_allclose(means.contrast(["2 * x", "z"]).std_error, pbi.pool(means).std_error * [2, 1])
    with pytest.raises(DataError, match="only variances"):
        means.contrast("x - z")


def simulate_fits(imp, m, runs, seed):
    """Fits whose terms are independent runs on the same data, with half the information missing."""
    draws = iter(np.random.default_rng(seed).normal(2, 1, (m, runs)))
    many = pbi.Imputation.from_tables(imp.data, [imp.complete(i % 3) for i in range(m)])
    return pbi.with_(many, lambda table: (next(draws), np.ones(runs)))


def test_monte_carlo_errors_match_between_run_deviation(imp):
    fits = simulate_fits(imp, 30, 1000, seed=0)
    errors = fits.monte_carlo_errors()
    assert_allclose(errors.estimate, fits.estimates.sem())
    assert_allclose(np.sqrt((errors**2).mean()), pbi.pool(fits)[errors.columns].std(), rtol=0.12)


def test_imputations_needed_follows_quadratic_rule(imp):
    pilot = simulate_fits(imp, 20, 2, seed=0)
    fmi = pbi.pool(pilot).fmi
    odds = fmi / (1 - fmi) * np.exp(1.96 * np.sqrt(2 / 20))
    expected = np.ceil(1 + 200 * (odds / (1 + odds)) ** 2)
    assert [pilot.imputations_needed(j) for j in (0, 1)] == list(expected)
    assert pilot.imputations_needed() == expected.max()
    errors = pbi.pool(simulate_fits(imp, pilot.imputations_needed(), 500, seed=1)).std_error
    assert 0.025 < errors.std() / errors.mean() < 0.05


def test_fits_repr_shows_pooled_table(imp, linear):
    error = f"{pbi.pool(linear).std_error['x']:.4g}"
    assert error in repr(linear) and f"<td>{error}</td>" in linear._repr_html_()
    bare = pbi.with_(imp, lambda table: {"<b>": table.z.max()})
    assert "not pooled" in repr(bare) and "&lt;b&gt;" in bare._repr_html_()
