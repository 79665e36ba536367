"""GEE weights, robust variances from few clusters, and designs that determine no variance."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from support import evaluate_rscript, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

GEE = {"model": "geeglm", "cluster": "site"}
SITE_COUNT = 8


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    site, visit = np.divmod(np.arange(SITE_COUNT * 20), 20)
    x, z = rng.normal(size=(2, 160))
    mean = 0.5 * x + rng.normal(0, 0.5, SITE_COUNT)[site]
    trials = rng.integers(1, 6, 160)
    columns = {
        "y": mean + rng.normal(size=160),
        "successes": rng.binomial(trials, 1 / (1 + np.exp(-mean))),
        "time": rng.exponential(np.exp(-mean)),
        "event": rng.random(160) < 0.8,
        "w": rng.uniform(1, 5, 160),
    }
    design = {"x": x, "z": z, "trials": trials, "site": site, "visit": visit, "arm": site % 2}
    frame = pd.DataFrame(columns | design).sample(frac=1, random_state=0)
    return mask_cells(frame, columns=["z"])


def impute_table(table, **options):
    return pbi.impute(table, m=2, maxit=2, engine="python", random_state=1, **options)


@pytest.fixture(scope="module")
def imputation(table):
    return impute_table(table)


def test_geeglm_weights_a_cbind_outcome(imputation):
    formula, options = "cbind(successes, trials - successes) ~ x", {"family": "binomial"}
    gee = pbi.with_(imputation, formula, weights="w", **GEE, **options)
    survey = pbi.with_(imputation, formula, "svyglm", weights="w", cluster="site", **options)
    assert_allclose(gee.estimates, survey.estimates, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        GEE | {"corstr": "exchangeable"},
        GEE | {"corstr": "ar1", "waves": "visit"},
        {"model": partial(smf.gee, groups="site", cov_struct=sm.cov_struct.Exchangeable())},
    ],
)
def test_correlated_gee_rejects_weights_varying_within_cluster(imputation, options):
    with pytest.raises(DataError, match="weights varies within clusters"):
        pbi.with_(imputation, "y ~ x", weights="w", **options)
    assert pbi.with_(imputation, "y ~ x", weights="1 + site", **options).rows == 160


@pytest.mark.parametrize(("family", "link"), [("poisson", "sqrt"), ("binomial", "cauchit")])
def test_geeglm_refuses_a_link_that_geepack_lacks(imputation, family, link):
    with pytest.raises(ParameterError, match=f"does not implement link='{link}'"):
        pbi.with_(imputation, "event ~ x", family=family, link=link, **GEE)


def test_with_uses_jackknife_for_few_clusters(imputation):
    expected = evaluate_rscript(
        """
        library(survival)
        compute_variances <- function(fitter) {
          changes <- sapply(0:7, \\(k) coef(fitter(d[d$site != k, ])) - coef(fitter(d)))
          unname(rowSums(changes^2) * 7 / 8)
        }
        result <- lapply(
          list(
            gee = \\(d) lm(y ~ x + arm, d, weights = w),
            coxph = \\(d) coxph(Surv(time, event) ~ x + arm, d),
            survreg = \\(d) survreg(Surv(time, event) ~ x + arm, d)
          ),
          compute_variances
        )
        """,
        d=imputation.complete(),
    )
    gee = pbi.with_(imputation, "y ~ x + arm", weights="w", **GEE)
    assert_allclose(gee.variances.iloc[0], expected["gee"], rtol=1e-4)
    for model in ("coxph", "survreg"):  # One Newton step approximates each refit.
        fits = pbi.with_(imputation, "Surv(time, event) ~ x + arm + cluster(site)", model)
        assert_allclose(fits.variances.iloc[0, : len(expected[model])], expected[model], rtol=0.1)
        assert "few_clusters_corrected" in [note.code for note in fits.notes]


@pytest.mark.parametrize(
    ("corstr", "structure"),
    [("independence", sm.cov_struct.Independence), ("exchangeable", sm.cov_struct.Exchangeable)],
)
def test_gee_jackknife_equals_mancl_and_derouen(imputation, table, corstr, structure):
    fit = smf.gee(
        "successes ~ x + arm", "site", table, family=sm.families.Poisson(), cov_struct=structure()
    ).fit(cov_type="bias_reduced")
    fits = pbi.with_(imputation, "successes ~ x + arm", family="poisson", corstr=corstr, **GEE)
    assert_allclose(fits.variances.iloc[0], fit.bse**2 * (1 - 1 / SITE_COUNT), rtol=1e-2)


@pytest.mark.parametrize(
    ("corstr", "structure", "weights"),
    [
        ("independence", sm.cov_struct.Independence, "w"),
        ("exchangeable", sm.cov_struct.Exchangeable, None),
    ],
)
def test_statsmodels_gee_gets_the_same_jackknife(imputation, corstr, structure, weights):
    model = partial(smf.gee, groups="site", cov_struct=structure())
    python = pbi.with_(imputation, "y ~ x + arm", model, weights=weights)
    r = pbi.with_(imputation, "y ~ x + arm", weights=weights, corstr=corstr, **GEE)
    assert "few_clusters_corrected" in [note.code for note in python.notes]
    assert_allclose(python.variances, r.variances, rtol=0.03)


def test_survival_curves_use_the_jackknife_too(imputation):
    code = """
    library(survival)
    compute_hazard <- function(d) {
      fit <- coxph(Surv(time, event) ~ x + arm, d, model = TRUE)
      summary(survfit(fit, data.frame(x = 1, arm = 0)), times = c(0.2, 1))$cumhaz
    }
    ratios <- sapply(0:7, \\(k) compute_hazard(d[d$site != k, ]) / compute_hazard(d))
    result <- sqrt(rowSums((ratios - 1)^2) * 7 / 8)
    """
    fits = pbi.with_(imputation, "Surv(time, event) ~ x + arm + cluster(site)")
    errors = fits.survival({"x": 1, "arm": 0}, [0.2, 1]).std_error_of_cloglog
    assert_allclose(errors, evaluate_rscript(code, d=imputation.complete()), rtol=0.05)


def test_verbatim_keeps_the_sandwich_variance(table):
    with pytest.warns(ImputationWarning, match="verbatim=True"):
        fits = pbi.with_(impute_table(table, verbatim=True), "y ~ x", **GEE)
    assert_allclose(fits.variances.iloc[0], smf.gee("y ~ x", "site", table).fit().bse ** 2)


def test_jackknife_allows_terms_that_only_one_cluster_has(imputation):
    fits = pbi.with_(imputation, "y ~ x + factor(site)", **GEE)
    assert 0.03 < pbi.pool(fits).std_error["x"] < 0.2


@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ arm", GEE), ("Surv(time, event) ~ arm + cluster(site)", {})]
)
def test_with_rejects_single_cluster_per_arm(imputation, formula, options):
    with pytest.raises(DataError, match=r"variance of .*'arm' cannot be estimated from 2 clusters"):
        pbi.with_(imputation, formula, subset="site < 2", **options)


@pytest.mark.parametrize(("model", "outcome"), [("svyglm", "y"), ("svycoxph", "Surv(time, event)")])
def test_survey_model_rejects_zero_design_df(imputation, model, outcome):
    formula, design = f"{outcome} ~ x + z + w + trials", {"cluster": "site", "strata": "arm"}
    with pytest.raises(DataError, match=r"leaves -[12] degrees of freedom"):
        pbi.with_(imputation, formula, model, subset="site < 4", **design)


def test_mixed_model_rejects_degenerate_hessian(table):
    # Two copies of one effect leave a ridge in the likelihood. Rounding decides whether lme4 finds
    # its curvature to be negative, so there are many fits.
    sloped = table.assign(y=table.y + (table.site - 3.5) * (1 + table.x), ward=table.site)
    imputation = pbi.impute(sloped[["y", "x", "z", "site", "ward"]], m=12, random_state=1)
    with pytest.raises(DataError, match="degenerate Hessian"):
        pbi.with_(imputation, "y ~ x + z + (x | site) + (x | ward)")
