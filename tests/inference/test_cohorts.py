"""Pooled curves, Fine-Gray regression, proportional hazards, weights, and their plots."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pictures import assert_unclipped
from support import evaluate_rscript, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError, RError
from pybridge_impute.r.runtime import get_runtime
from pybridge_impute.r.session import install_optional_packages

DEATH = "Surv(t, cause > 0)"
COMPETING = "Surv(t, cause == 2, competing = cause == 1)"
TIMES = [0.3, 0.8]


@pytest.fixture(scope="module")
def imputation():
    """Synthetic: two causes of failure, tied times, and an incomplete group and covariate."""
    rng, n = np.random.default_rng(2), 160
    x, z = rng.normal(size=(2, n))
    columns = {
        "t": np.round(rng.exponential(np.exp(-x / 2)), 2) + 0.01,
        "cause": rng.integers(3, size=n),
        "arm": rng.choice(["a", "b"], n),
        "sex": rng.choice(["f", "m"], n),
        "w": rng.uniform(0.5, 3, n),
    }
    table = mask_cells(pd.DataFrame(columns | {"x": x, "z": z}), columns=["x", "arm"])
    return pbi.impute(table, "mice", m=3, engine="python", random_state=1)


@pytest.fixture(scope="module")
def r_reference(imputation):
    install_optional_packages(["miceadds"], get_runtime())
    code = """
    library(survival)
    pool_curve <- function(fit_curve) {
      each <- sapply(tables, \\(d) fit_curve(d[d$arm == "b", ]))
      t(sapply(1:2, function(j) {
        s <- each[j, ]
        pooled <- mice::pool.scalar(log(-log(s)), (each[j + 2, ] / s / log(s))^2)
        exp(-exp(with(pooled, qbar + c(0, 1, -1) * qt(0.975, df) * sqrt(t))))
      }))
    }
    get_survival <- \\(fit) with(summary(fit, times), c(surv, std.err))
    get_event_free <- \\(fit) with(summary(fit, times), c(1 - pstate[, 3], std.err[, 3]))
    fine_gray <- lapply(tables, function(d) {
      d$id <- seq_len(nrow(d))
      e <- finegray(Surv(t, factor(cause)) ~ ., d, etype = "2")
      coxph(Surv(fgstart, fgstop, fgstatus) ~ x + arm, e, weights = fgwt, cluster = id)
    })
    zph <- sapply(tables, \\(d) {
      cox.zph(coxph(Surv(t, cause > 0) ~ x + poly(z, 2) + strata(arm), d))$table[, "chisq"]
    })
    combine <- \\(j, df) miceadds::micombine.chisquare(zph[j, ], df, FALSE)[c(1, 3, 4, 2)]
    result <- list(
      survival = pool_curve(\\(d) get_survival(survfit(Surv(t, cause > 0) ~ 1, d))),
      weighted = pool_curve(\\(d) get_survival(survfit(Surv(t, cause > 0) ~ 1, d, w))),
      incidence = pool_curve(\\(d) get_event_free(survfit(Surv(t, factor(cause)) ~ 1, d))),
      overall = with(
        summary(survfit(Surv(t, cause > 0) ~ 1, tables[[1]], conf.type = "log-log"), times),
        cbind(surv, lower, upper, n.risk)
      ),
      fine_gray = mice::pool(mice::as.mira(fine_gray))$pooled[c("estimate", "t", "df")],
      zph = t(sapply(1:3, \\(j) combine(j, j)))
    )
    """
    return evaluate_rscript(code, tables=list(imputation), times=np.array(TIMES))


def test_pool_survival_matches_survfit(imputation, r_reference):
    for name, weights in (("survival", None), ("weighted", "w")):
        actual = pbi.pool_survival(imputation, f"{DEATH} ~ strata(arm)", TIMES, weights=weights)
        assert_allclose(actual.loc["b"].iloc[:, :3], r_reference[name], rtol=1e-8)
    overall = pbi.pool_survival(imputation, f"{DEATH} ~ 1", TIMES)
    assert_allclose(overall.iloc[:, [0, 1, 2, -1]], r_reference["overall"], rtol=1e-8)


def test_pool_incidence_matches_survfit(imputation, r_reference):
    actual = pbi.pool_incidence(imputation, f"{COMPETING} ~ arm", TIMES).loc["b"]
    expected = 1 - np.array(r_reference["incidence"])
    assert_allclose(actual[["incidence", "conf_high", "conf_low"]], expected, rtol=1e-8)


def test_pool_survival_spans_follow_up_and_ignores_weight_scale(imputation):
    curves = pbi.pool_survival(imputation, "Surv(t, cause >= 0) ~ sex + arm")
    for _, curve in curves.survival.groupby(["sex", "arm"]):
        assert (curve.iloc[0], curve.iloc[-1]) == (1, 0) and curve.notna().all()
    scaled = (
        pbi.pool_incidence(imputation, f"{outcome} ~ arm", TIMES, weights=f"{k} * ceiling(w)")
        for outcome in (DEATH, COMPETING)
        for k in (1, 1000)
    )
    for first, second in zip(scaled, scaled, strict=True):
        assert_allclose(first, second, rtol=1e-8)
    with pytest.warns(ImputationWarning, match="after the end of follow-up"):
        late = pbi.pool_survival(imputation, "Surv(t, t < 1) ~ 1", [0, 1000])
    assert_allclose(late.survival, [1, np.nan])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("t ~ arm", "must have the form"),
        (f"{DEATH} ~ I(x > 0)", "with assign"),
        (f"{DEATH} ~ x", "more than 50 curves"),
        (f"{COMPETING} ~ 1", "Use pool_incidence"),
        ("Surv(t, cause) ~ 1", "event code other than"),
        ("Surv(t, factor(cause)) ~ 1", "'multistate'"),
    ],
)
def test_pool_survival_rejects_invalid_formulas(imputation, formula, message):
    with pytest.raises((DataError, ParameterError), match=message):
        pbi.pool_survival(imputation, formula)


def test_fine_gray_matches_survival(imputation, r_reference):
    fits = pbi.with_(imputation, f"{COMPETING} ~ x + arm")
    expected = pd.DataFrame(r_reference["fine_gray"])
    assert_allclose(fits.rubin()[["estimate", "t", "df"]], expected, rtol=1e-8)
    assert fits.ratio == "subdistribution_hazard_ratio"
    assert_allclose(fits.contrast({"x": 1}, {"x": 0}).estimate, expected.estimate[0])


@pytest.mark.parametrize(
    ("formula", "model", "message"),
    [
        (f"{DEATH} ~ x", "finegray", "without competing"),
        (f"{COMPETING} ~ x", "coxph", "with competing"),
        ("Surv(t, cause > 0, competing = cause == 1) ~ x", None, "no row may have both"),
        (f"{DEATH} ~ 1", None, "pool_survival"),
        (f"{DEATH} ~ strata(sex)", None, "pool_survival"),
    ],
)
def test_with_names_the_remedy_for_survival_formulas(imputation, formula, model, message):
    with pytest.raises((DataError, ParameterError, RError), match=message):
        pbi.with_(imputation, formula, model)


def test_proportional_hazards_matches_cox_zph(imputation, r_reference):
    fits = pbi.with_(imputation, f"{DEATH} ~ x + poly(z, 2) + strata(arm)")
    actual = fits.test_proportional_hazards()
    assert list(actual.index) == ["x", "poly(z, 2)", "GLOBAL"]
    assert_allclose(actual.iloc[:, :4], r_reference["zph"], rtol=1e-8)
    with pytest.raises(ParameterError, match="no robust variance"):
        pbi.with_(imputation, f"{DEATH} ~ x", weights="w").test_proportional_hazards()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("I(cause > 0) ~ x", {"family": "binomial"}),
        ("cause ~ x", {"model": smf.glm, "family": sm.families.Poisson()}),
        ("cause ~ x", {"model": "polr"}),
        (f"{DEATH} ~ x", {}),
    ],
)
def test_with_refuses_sampling_weights_as_frequencies(imputation, formula, options):
    with pytest.raises(DataError, match="svyglm"):
        pbi.with_(imputation, formula, weights="round(10 * w)", **options)
    with pytest.warns(ImputationWarning, match="frequency_weights=True"):
        expected = pbi.with_(imputation, formula, weights="ceiling(w)", **options)
    actual = pbi.with_(imputation, formula, weights="ceiling(w)", frequency_weights=True, **options)
    assert_allclose(actual.variances, expected.variances)


def test_with_accepts_denominators_and_refuses_other_fractional_weights(imputation):
    trials = imputation.assign(n="~ 20 * ceiling(w)", p="~ cause / n")
    expected = pbi.with_(trials, "cbind(cause, n - cause) ~ z", family="binomial")
    for outcome in ("p", "I(cause / n)"):
        actual = pbi.with_(trials, f"{outcome} ~ z", family="binomial", weights="n")
        assert_allclose(actual.variances, expected.variances, rtol=1e-6)
    with pytest.raises(DataError, match="counts a row of weight w"):
        pbi.with_(imputation, "cause ~ z", family="poisson", weights="w")


def test_survival_plot_shows_numbers_at_risk(imputation):
    figure = pbi.plots.survival(pbi.pool_incidence(imputation, f"{COMPETING} ~ sex"))
    svg = pickle.loads(pickle.dumps(figure)).render("svg").decode()
    assert "sex=m" in svg and f"<!-- {(imputation.data.sex == 'm').sum()} -->" in svg
    assert_unclipped(figure)


def test_contrast_plots_show_each_subgroup(imputation):
    fits = pbi.with_(imputation, f"{DEATH} ~ z * sex")
    figure = pbi.plots.subgroups([pbi.with_(imputation, f"{DEATH} ~ z"), fits], {"z": 1}, {"z": 0})
    ratio = np.exp(fits.estimates[["z", "z:sex[m]"]].mean().sum())
    svg = figure.render("svg").decode()
    assert f"{ratio:.2f} (" in svg and f"{fits.test('z:sex').p_value:.3f}" in svg
    assert "Overall" in svg
    assert_unclipped(figure)
    curves = pbi.plots.spline(fits, "z", reference=0, at={"sex": ["f", "m"]})
    assert b"sex=m" in curves.render("svg") and "vs 0" in curves.title
    with pytest.raises(DataError, match="subgroups"):
        pbi.plots.subgroups(fits, {"sex": "m"}, {"sex": "f"})
    with pytest.raises(DataError, match="not a number"):
        pbi.plots.spline(fits, "sex")
