"""D3 for normal models, against mitml."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import evaluate_rscript, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError

MODEL_PAIRS = {
    "lm": ("y ~ x + z + arm", "y ~ arm"),
    "no intercept": ("y ~ 0 + x + z", "y ~ 0 + z"),
    "lmer": ("y ~ x + z + (1 | site)", "y ~ z + (1 | site)"),
    "crossed": ("y ~ x + z + (1 | site) + (1 | rater)", "y ~ z + (1 | site) + (1 | rater)"),
    "random effect": ("y ~ x + z + (1 | site) + (1 | rater)", "y ~ x + z + (1 | site)"),
}


@pytest.fixture(scope="module")
def imputation():
    rng = np.random.default_rng(0)
    site, rater = np.divmod(np.arange(160), 8)
    x, z = rng.normal(size=(2, 160))
    y = 0.3 * x + rng.normal(size=20)[site] + rng.normal(size=20)[site] * z
    y += rng.normal(size=8)[rater] + rng.normal(size=160)
    columns = {"y": y, "x": x, "z": z, "arm": site % 2, "site": site, "rater": rater}
    table = mask_cells(pd.DataFrame(columns | {"w": rng.integers(3, size=160)}), columns=["x"])
    return pbi.impute(table, m=3, maxit=2, engine="python", random_state=1)


@pytest.fixture(scope="module")
def mitml(imputation):
    code = """
    library(lme4)
    compare <- function(pair, tables) {
      fitter <- if (grepl("|", pair[1], fixed = TRUE)) "lmer" else "lm"
      fits <- lapply(pair, \\(f) lapply(tables, \\(d) do.call(fitter, list(as.formula(f), d))))
      as.double(mitml::testModels(fits[[1]], fits[[2]], method = "D3")$test)
    }
    result <- lapply(pairs, compare, tables)
    # Weighted least squares is ordinary least squares on rows times the root of their weight.
    scaled <- lapply(tables, \\(d) (cbind(d, one = 1) * sqrt(d$w))[d$w > 0, ])
    result$weights <- compare(c("y ~ 0 + one + x + z", "y ~ 0 + one + z"), scaled)
    """
    pairs = {name: list(pair) for name, pair in MODEL_PAIRS.items()}
    return evaluate_rscript(code, tables=list(imputation), pairs=pairs)


@pytest.mark.parametrize("name", MODEL_PAIRS)
def test_d3_equals_mitml(imputation, mitml, name):
    full, null = (pbi.with_(imputation, formula) for formula in MODEL_PAIRS[name])
    tolerance = 1e-3 if "|" in MODEL_PAIRS[name][0] else 1e-8
    assert_allclose(full.test(null, "D3")[1:], mitml[name], rtol=tolerance)


@pytest.mark.parametrize("name", ["lmer", "crossed"])
def test_d3_of_named_terms_keeps_the_random_effects(imputation, mitml, name):
    fits = pbi.with_(imputation, MODEL_PAIRS[name][0], reml=False)
    assert_allclose(fits.test("x", "D3")[1:], mitml[name], rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"family": "gaussian"}])
def test_d3_takes_weights_and_skips_zeros(imputation, mitml, options):
    fits = pbi.with_(imputation, "y ~ x + z", weights="w", **options)
    assert_allclose(fits.test("x", "D3")[1:], mitml["weights"], rtol=1e-8)


@pytest.mark.parametrize("effects", ["", "+ (1 | site)"])
def test_d3_is_invariant_to_offsets_and_the_scale_of_weights(imputation, effects):
    shifted = pbi.with_(imputation, f"I(y - z) ~ 0 + x {effects}", weights="w")
    offset = pbi.with_(imputation, f"y ~ 0 + x + offset(z) {effects}", weights="4 * w")
    assert_allclose(offset.test("x", "D3")[1:], shifted.test("x", "D3")[1:], rtol=1e-3)


def test_d3_of_a_random_slope_uses_the_normal_density(imputation):
    # mitml 0.4-5 is no oracle here: with lme4 2.0 its statistic for this test is negative.
    code = """
    compute_deviances <- function(formula) {
      fits <- lapply(tables, \\(d) lme4::lmer(formula, d, REML = FALSE))
      average <- function(f) Reduce(`+`, lapply(fits, f)) / length(fits)
      covariance <- average(\\(fit) lme4::VarCorr(fit)$site[, , drop = FALSE])
      pooled <- sapply(tables, function(d) {
        z <- cbind(1, d$z)[, seq_len(nrow(covariance)), drop = FALSE]
        v <- z %*% covariance %*% t(z) * outer(d$site, d$site, "==")
        v <- v + diag(average(\\(fit) sigma(fit)^2), nrow(d))
        r <- d$y - cbind(1, d$x, d$z) %*% average(lme4::fixef)
        determinant(2 * pi * v)$modulus + sum(r * solve(v, r))
      })
      c(average(deviance), mean(pooled))
    }
    result <- compute_deviances(y ~ x + z + (1 | site)) - compute_deviances(y ~ x + z + (z | site))
    """
    separate, pooled = evaluate_rscript(code, tables=list(imputation))
    full, null = (pbi.with_(imputation, f"y ~ x + z + ({term} | site)") for term in ("z", "1"))
    test, riv = full.test(null, "D3"), separate - pooled  # (m + 1) / (k (m - 1)) is 1.
    assert_allclose([test.statistic, test.df1, test.riv], [pooled / 2 / (1 + riv), 2, riv], 1e-3)


def test_d3_refuses_random_effects_that_are_not_nested(imputation):
    full = pbi.with_(imputation, "y ~ x + z + (1 | site)")
    with pytest.raises(ParameterError, match="random effects of 'rater'"):
        full.test(pbi.with_(imputation, "y ~ z + (1 | rater)"), "D3")


def test_d3_equals_mice_for_a_verbatim_imputation():
    imputation = pbi.impute(pbi.load_dataset("airquality"), random_state=7, verbatim=True)
    expected = evaluate_rscript("""
        imp <- mice::mice(airquality, seed = 7, printFlag = FALSE)
        full <- with(imp, lm(Ozone ~ Wind + Solar.R))
        result <- mice::D3(full, with(imp, lm(Ozone ~ Wind)))$result
    """)
    fits = pbi.with_(imputation, "Ozone ~ Wind + Solar.R")
    assert_allclose(fits.test("Solar.R", "D3")[1:], expected, rtol=1e-8)
