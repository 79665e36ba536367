"""Mixed, ordinal, multinomial, parametric, GEE and survey models, against a plain Rscript."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.miscmodels.ordinal_model import OrderedModel
from support import evaluate_rscript, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError, RError

DESIGN = {"cluster": "site", "strata": "area", "weights": "w"}
COUNTS = {"weights": "visit", "frequency_weights": True}
R_DESIGN = "svydesign(~site, strata = ~area, weights = ~w, data = d)"
# Our formula and options, and the call in plain R on a completed table d.
CASES = {
    "lm": ("y ~ x", {"weights": "w", "subset": "z > 0"}, "lm(y ~ x, d, z > 0, w)"),
    "imputed subset": ("y ~ z", {"subset": "x > 0"}, "lm(y ~ z, d, x > 0)"),
    "glm": (
        "ill ~ x",
        {"family": "binomial", **COUNTS},
        "glm(ill ~ x, binomial, d, visit)",
    ),
    "coxph": ("Surv(t, ill) ~ x", {"weights": "w"}, "coxph(Surv(t, ill) ~ x, d, w)"),
    "survreg": (
        "Surv(t, ill) ~ x + z",
        {"model": "survreg", "dist": "lognormal", **COUNTS},
        "survreg(Surv(t, ill) ~ x + z, d, visit, dist = 'lognormal')",
    ),
    "exponential": (
        "Surv(t, ill) ~ x",
        {"model": "survreg", "dist": "exponential"},
        "survreg(Surv(t, ill) ~ x, d, dist = 'exponential')",
    ),
    "lmer": ("y ~ x + arm + (1 | site)", {}, "lmer(y ~ x + arm + (1 | site), d)"),
    "slopes": (
        "y ~ x + z + (z | site)",
        {"reml": False, "weights": "w"},
        "lmer(y ~ x + z + (z | site), d, FALSE, weights = w)",
    ),
    "glmer": (
        "ill ~ x + arm + (1 | site)",
        {"family": "binomial"},
        "glmer(ill ~ x + arm + (1 | site), d, binomial)",
    ),
    "polr": (
        "grade ~ x + z",
        {"model": "polr", **COUNTS},
        "MASS::polr(factor(grade) ~ x + z, d, visit, Hess = TRUE)",
    ),
    "multinom": (
        "grade ~ x + z",
        {"model": "multinom"},
        "nnet::multinom(grade ~ x + z, d, trace = FALSE, Hess = TRUE, model = TRUE)",
    ),
    "geeglm": (
        "ill ~ x + arm",
        {"model": "geeglm", "family": "binomial", "cluster": "site", "corstr": "exchangeable"},
        "geepack::geeglm(ill ~ x + arm, binomial, d[order(d$site), ], id = site, corstr = 'exch')",
    ),
    "ar1": (
        "y ~ x",
        {"model": "geeglm", "cluster": "site", "waves": "visit", "corstr": "ar1"},
        "geepack::geeglm(y ~ x, gaussian, d[order(d$site, d$visit), ], id = site, corstr = 'ar1')",
    ),
    "svyglm": (
        "ill ~ x + z",
        {"model": "svyglm", "family": "binomial", "subset": "x > -0.5", **DESIGN},
        f"svyglm(ill ~ x + z, subset({R_DESIGN}, x > -0.5), family = quasibinomial)",
    ),
    "svycoxph": (
        "Surv(t, ill) ~ x + z",
        {"model": "svycoxph", **DESIGN},
        f"svycoxph(Surv(t, ill) ~ x + z, {R_DESIGN})",
    ),
}
SITES = 24
# Where mice would count rows or events.
DFCOM = {"geeglm": SITES - 1, "ar1": SITES - 1, "svycoxph": SITES - 4 + 1 - 2}


@pytest.fixture(scope="module")
def table():
    """Synthetic: 24 sites in 4 areas, with 8 visits each and the rows shuffled."""
    rng = np.random.default_rng(3)
    site, n = np.arange(SITES * 8) // 8, SITES * 8
    x, z, arm = rng.normal(size=n), rng.normal(size=n), site % 2
    mean = 0.6 * x + 0.5 * arm + rng.normal(size=SITES)[site] + rng.normal(size=SITES)[site] * z / 2
    columns = {
        "y": mean + rng.normal(size=n),
        "ill": (mean + rng.logistic(size=n) > 0) * 1,
        "grade": np.digitize(mean + rng.logistic(size=n), [-1, 1]),
        "t": rng.exponential(np.exp(-mean / 2)),
        "w": rng.uniform(1, 3, n),
        "visit": np.arange(n) % 8 + 1,
    }
    frame = pd.DataFrame(columns | {"x": x, "z": z, "arm": arm, "site": site, "area": site // 6})
    return mask_cells(frame.sample(frac=1, random_state=0), columns=["x"])


def impute_table(table, **options):
    return pbi.impute(table, **{"engine": "python", "random_state": 1, "m": 2} | options)


@pytest.fixture(scope="module")
def imputation(table):
    return impute_table(table)


@pytest.fixture(scope="module")
def fits(imputation):
    return {name: pbi.with_(imputation, case[0], **case[1]) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def r_reference(imputation):
    calls = ", ".join(f"`{name}` = lapply(tables, \\(d) {case[2]})" for name, case in CASES.items())
    return evaluate_rscript(
        f"""
        library(broom.mixed); library(survival); library(lme4); library(survey)
        fits <- list({calls})
        dfcom <- list({", ".join(f"{name} = {df}" for name, df in DFCOM.items())})
        pooled <- Map(function(each, name) {{
          as.list(mice::pool(mice::as.mira(each), dfcom[[name]])$pooled[c("estimate", "t", "df")])
        }}, fits, names(fits))
        satterthwaite <- function(d, formula, j) {{
          fit <- eval(bquote(lmer(.(formula), .(d))))
          without <- paste(". ~ . -", c("1", names(fixef(fit))[-1])[j])
          pbkrtest::SATmodcomp(fit, update(fit, without))$test$ddf
        }}
        result <- list(
          pooled = pooled,
          df = sapply(1:3, satterthwaite, d = tables[[1]], formula = y ~ x + arm + (1 | site)),
          slope_df = sapply(1:3, satterthwaite, d = tables[[1]], formula = y ~ x + z + (z | site)),
          lmer = mitml::testEstimates(fits$lmer, extra.pars = TRUE)$extra.pars[, 1],
          slopes = mitml::testEstimates(fits$slopes, extra.pars = TRUE)$extra.pars[, 1],
          glmer = sapply(fits$glmer, function(fit) VarCorr(fit)$site[1]),
          new = rowMeans(sapply(fits$lmer, predict, data.frame(x = 1:2, arm = 0:1), re.form = NA))
        )
        """,
        tables=list(imputation),
    )


@pytest.mark.parametrize("name", CASES)
def test_pool_matches_mice(fits, r_reference, name):
    model_fits, expected = fits[name], r_reference["pooled"][name]
    mixed = model_fits.results[0].components is not None
    table = pbi.pool(model_fits, dfcom=model_fits.results[0].dfcom if mixed else None)
    assert_allclose(table.estimate, expected["estimate"], rtol=1e-8)
    assert_allclose(table.std_error**2, expected["t"], rtol=1e-8)
    assert_allclose(table.df, expected["df"], rtol=1e-8)
    assert_allclose(np.diagonal(model_fits.covariances, axis1=1, axis2=2), model_fits.variances)


@pytest.mark.parametrize(
    ("name", "terms", "tested", "ratio"),
    [
        ("survreg", ["(Intercept)", "x", "z", "Log(scale)"], 2, "time_ratio"),
        ("polr", ["x", "z", "0|1", "1|2"], 2, "odds_ratio"),
        (
            "multinom",
            [f"{k}: {t}" for k in "12" for t in ("(Intercept)", "x", "z")],
            4,
            "odds_ratio",
        ),
        ("glmer", ["(Intercept)", "x", "arm"], 2, "odds_ratio"),
        ("svycoxph", ["x", "z"], 2, "hazard_ratio"),
    ],
)
def test_fits_name_terms_and_test_only_predictors(fits, name, terms, tested, ratio):
    model_fits = fits[name]
    assert (model_fits.terms, model_fits.test().df1, model_fits.ratio) == (terms, tested, ratio)
    assert model_fits.test("x").df1 == tested // 2


def test_variance_components_and_the_icc_equal_mitml(fits, r_reference):
    site, residual, icc = r_reference["lmer"]
    assert_allclose(fits["lmer"].variance_components().variance, [site, residual], rtol=1e-8)
    assert_allclose(fits["lmer"].icc()["site"], icc, rtol=1e-8)
    intercept, slope, covariance, residual, *_ = r_reference["slopes"]
    result = fits["slopes"].variance_components()
    assert_allclose(result.variance, [intercept, slope, residual], rtol=1e-8)
    correlation = result.loc[("site", "z"), "correlation with (Intercept)"]
    assert_allclose(correlation, covariance / np.sqrt(intercept * slope), rtol=1e-8)
    latent = np.array(r_reference["glmer"])
    assert_allclose(fits["glmer"].icc(), np.mean(latent / (latent + np.pi**2 / 3)), rtol=1e-8)


def test_mixed_model_dfcom_uses_clusters(fits, r_reference, imputation):
    assert_allclose(fits["lmer"].results[0].term_dfcom, r_reference["df"], rtol=1e-3)
    slopes = pbi.with_(imputation, "y ~ x + z + (z | site)")
    assert_allclose(slopes.results[0].term_dfcom, r_reference["slope_df"], rtol=1e-2)
    assert pbi.pool(fits["lmer"]).df["arm"] < SITES - 2
    assert_allclose(fits["glmer"].degrees_of_freedom(), [SITES - 2, SITES * 8 - 4, SITES - 2])


def test_mixed_model_predict_needs_no_cluster_column(fits, r_reference):
    result = fits["lmer"].predict(pd.DataFrame({"x": [1, 2], "arm": [0, 1]}))
    assert_allclose(result.estimate, r_reference["new"], rtol=1e-8)


def test_statsmodels_gee_matches_r(imputation):
    actual = pbi.with_(imputation, "y ~ x", partial(smf.gee, groups="site"), weights="w")
    reference = pbi.with_(imputation, "y ~ x", "geeglm", cluster="site", weights="w")
    assert_allclose(pbi.pool(actual), pbi.pool(reference), rtol=1e-6)


def test_coxph_dfcom_is_cluster_count_minus_one(table):
    imputation = impute_table(table.assign(site=table.site % 6))
    assert pbi.with_(imputation, "Surv(t, ill) ~ x + cluster(site)").dfcom == 5

    def fit_phreg(d):
        return smf.phreg("t ~ x", d, status=d.ill.to_numpy()).fit(groups=d.site.to_numpy())

    assert pbi.with_(imputation, fit_phreg).dfcom == 5


@pytest.mark.parametrize("model", ["polr", "multinom"])
def test_pool_is_invariant_to_predictor_units(table, model):
    imputation = impute_table(table.assign(income=50_000 + 20_000 * table.z).drop(columns="z"))
    fits = pbi.with_(imputation, "grade ~ x + income", model)
    first = imputation.complete().assign(income=lambda d: d.income / 1e4)
    if model == "polr":
        exact = OrderedModel(first.grade, first[["x", "income"]], distr="logit").fit(
            method="newton", disp=False
        )
        term, z = "income", exact.tvalues["income"]
    else:
        exact = smf.mnlogit("grade ~ x + income", first).fit(disp=False)
        term, z = "2: income", exact.tvalues.loc["income", 1]
    assert_allclose(fits.estimates[term][0] / np.sqrt(fits.variances[term][0]), z, atol=2e-3)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("grade ~ x + top", {"model": "polr"}),
        ("grade ~ x + top", {"model": "multinom"}),
        ("I(grade == 2) ~ x + top", {"model": "svyglm", "family": "binomial"}),
        ("Surv(t, grade < 2) ~ x + top", {"model": "survreg"}),
        ("Surv(t, grade < 2) ~ x + top", {"model": "svycoxph"}),
    ],
)
def test_with_rejects_separation_and_aliasing_in_every_model(table, formula, options):
    imputation = impute_table(table.assign(top=((table.grade == 2) & (table.z > 0.5)) * 1))
    with pytest.raises(DataError, match="top' separates"):
        pbi.with_(imputation, formula, **options)
    with pytest.raises(DataError, match=r"'I\(2 \* x\)' is determined"):
        pbi.with_(imputation, formula.replace("top", "I(2 * x)"), **options)


def test_with_accepts_equivalent_forms_of_weights_and_subset(imputation, table, fits):
    expected = pbi.pool(fits["lm"]).to_numpy()
    for model, weights, subset in [
        ("lm", table.w.sort_index(), lambda d: d.z > 0),
        ("lm", "w * (z > 0)", None),
        (smf.wls, lambda d: d.w, "z > 0"),
        (smf.wls, "w", (table.z > 0).to_numpy()),
    ]:
        result = pbi.with_(imputation, "y ~ x", model, weights=weights, subset=subset)
        assert_allclose(pbi.pool(result), expected, rtol=1e-8, atol=1e-12)
    function = pbi.with_(imputation, lambda d: smf.ols("y ~ z", d).fit(), subset="x > 0")
    assert_allclose(pbi.pool(function), pbi.pool(fits["imputed subset"]), rtol=1e-8)
    assert "depends on imputed values" in " ".join(function.notes)


def test_fits_arguments_reproduce_model(imputation, fits):
    for model_fits in (fits["svyglm"], pbi.with_(imputation, lambda d: (d.mean(), d.sem() ** 2))):
        copy = pickle.loads(pickle.dumps(model_fits))
        assert pbi.pool(pbi.with_(copy.imputation, **copy.arguments)).equals(pbi.pool(model_fits))


def test_mixed_model_refuses_outcome_imputed_without_clusters(table):
    incomplete = mask_cells(table, seed=1, columns=["y"])
    with pytest.raises(DataError, match="without regard to the clusters of 'site'"):
        pbi.with_(impute_table(incomplete), "y ~ x + (1 | site)")
    assert (
        pbi.with_(impute_table(incomplete, never_impute="y"), "y ~ x + (1 | site)").icc()["site"]
        > 0.2
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ z + (z | site)", {"model": "lm"}, "specifies a mixed model"),
        ("y ~ z + (visit | site)", {"model": smf.ols}, "specifies a mixed model"),
        ("Surv(t, ill) ~ (1 | site)", {}, r"Use cluster\(id\)"),
        ("y ~ x", {"model": "lmer"}, "needs a random effect"),
        ("y ~ x", {"model": "geeglm"}, "needs cluster="),
        ("y ~ x + cluster(site)", {"model": "geeglm"}, "Pass cluster= instead"),
        ("y ~ x", {"cluster": "site"}, "is for model='mmrm', 'geeglm'"),
        ("y ~ x", {"model": "svyglm", "strata": "aera"}, "Did you mean 'area'"),
        ("y ~ x", {"model": "svyglm", "strata": "site", "cluster": "site"}, "one sampling unit"),
        ("ill ~ x", {"model": "polr"}, "family='binomial' for two categories"),
        ("y ~ x", {"model": "multinom"}, "at most 50"),
        ("grade ~ x", {"family": "binomial"}, r"I\(grade == 2\)"),
        ("Surv(t, factor(grade)) ~ x", {}, "has categories. Name one"),
        ("y ~ rcs(arm, 4)", {}, r"rcs\(.*arm.*needs 3 different knots"),
        ("y ~ x", {"weights": "z"}, "negative"),
        ("y ~ x", {"subset": "z"}, "True or False"),
        ("y ~ x", {"subset": "z > 99"}, "no row"),
        ("y ~ x", {"subset": "nchar(z) > 1"}, "cannot call 'nchar'"),
        ("y ~ x", {"model": smf.ols, "weights": "w"}, "wls, glm and gee accept weights"),
        ("factor(grade) ~ x", {}, "model='polr' if they are ordered"),
    ],
)
def test_with_rejects_invalid_model_options(imputation, formula, options, message):
    with pytest.raises((ParameterError, DataError, RError), match=message):
        pbi.with_(imputation, formula, **options)
