import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, LimitError

SMALL = mask_cells(make_correlated_table(30, 3) * [1, 20, 0.1] + [0, 100, 5], 0.2)
PATTERNS = mask_cells(make_correlated_table(400, 12), 0.2)
ONE_INCOMPLETE = mask_cells(make_correlated_table(25, 4), 0.3, columns=["x0"])
DRAWS = 1000


@pytest.fixture(scope="module")
def r_results():
    return evaluate_rscript(
        """
        library(norm)
        estimates <- function(data) {
          s <- prelim.norm(as.matrix(data))
          getparam.norm(s, em.norm(s, showits = FALSE, criterion = 1e-10))
        }
        x <- as.matrix(small)
        s <- prelim.norm(x)
        start <- em.norm(s, showits = FALSE)
        rngseed(1)
        fit <- lm(x0 ~ ., incomplete)
        result <- list(
          small = estimates(small), patterns = estimates(patterns),
          draws = t(replicate(draws, imp.norm(s, da.norm(s, start, steps = 10), x)[is.na(x)])),
          predicted = predict(fit, incomplete[is.na(incomplete$x0), ]), sigma = sigma(fit)
        )
        """,
        small=SMALL,
        patterns=PATTERNS,
        incomplete=ONE_INCOMPLETE,
        draws=DRAWS,
    )


@pytest.mark.parametrize(("name", "data"), [("small", SMALL), ("patterns", PATTERNS)])
def test_em_matches_r_norm_and_conditional_means(r_results, name, data):
    imp = pbi.impute(data, "em", tol=1e-10)
    mean, covariance = np.array(r_results[name]["mu"]), np.array(r_results[name]["sigma"])
    np.testing.assert_allclose(imp.mean, mean, rtol=1e-6)
    np.testing.assert_allclose(imp.covariance, covariance, rtol=1e-6)
    for row, filled in zip(data.to_numpy(), imp.complete().to_numpy(), strict=True):
        is_observed = ~np.isnan(row)
        weights = np.linalg.solve(
            covariance[np.ix_(is_observed, is_observed)], (row - mean)[is_observed]
        )
        np.testing.assert_allclose(filled, mean + covariance[:, is_observed] @ weights, atol=1e-5)


@pytest.mark.simulation
def test_mvn_matches_r_norm_distribution(r_results):
    imp = pbi.impute(SMALL, "mvn", m=DRAWS, steps=10, random_state=1)
    actual, expected = (
        np.vstack([imp.imputed(name) for name in SMALL]).T,
        np.array(r_results["draws"]),
    )
    assert stats.ks_2samp(actual, expected).pvalue.min() > 0.001 / actual.shape[1]
    # Cells move together through the drawn parameters, so their mean shows those draws.
    scores = [
        (draws - expected.mean(axis=0)) / expected.std(axis=0) for draws in (actual, expected)
    ]
    assert scores[0].std() == pytest.approx(1, abs=0.03)
    assert scores[0].mean(axis=1).std() == pytest.approx(scores[1].mean(axis=1).std(), rel=0.1)


def test_regression_matches_lm(r_results):
    imputed = pbi.impute(ONE_INCOMPLETE, "regression").imputed("x0")[0]
    np.testing.assert_allclose(imputed, r_results["predicted"], atol=1e-4)


def test_stochastic_regression_adds_the_residual_error_of_lm(r_results):
    incomplete = ONE_INCOMPLETE[ONE_INCOMPLETE.x0.isna()]
    repeated = pd.concat([ONE_INCOMPLETE.dropna(), *[incomplete] * 2], ignore_index=True)
    model = pbi.make_imputer("stochastic_regression", random_state=1).fit(repeated)
    assert model.imputation_.imputed("x0")[0].is_unique
    new = pd.concat([incomplete] * 2000, ignore_index=True)
    new["x1"] += np.arange(1, len(new) + 1) * 1e-12
    noise = model.transform(new).x0 - np.tile(r_results["predicted"], 2000)
    assert noise.mean() == pytest.approx(0, abs=0.03)
    assert noise.std() == pytest.approx(r_results["sigma"][0], rel=0.03)


def test_regression_fits_each_pattern_on_complete_rows():
    data = mask_cells(make_correlated_table(100, 3), 0.2)
    complete, rows = data.dropna(), data.x0.isna() & data.x1.isna() & data.x2.notna()
    line = np.polynomial.Polynomial.fit(complete.x2, complete.x0, 1)
    assert rows.any()
    filled = pbi.impute(data, "regression").complete()
    np.testing.assert_allclose(filled.x0[rows], line(data.x2[rows].to_numpy()))


@pytest.mark.parametrize("method", ["mvn", "stochastic_regression"])
def test_normal_draws_preserve_category_frequencies_and_associations(method):
    full = make_mixed_table(6000).assign(
        rare=np.random.default_rng(0).choice(list("abc"), 6000, p=[0.9, 0.07, 0.03])
    )
    data = mask_cells(full, 0.4, columns=["rare", "sex", "weight"])
    filled = pbi.impute(data, method, random_state=1).complete()
    frequencies = filled.rare[data.rare.isna()].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(frequencies, [0.9, 0.07, 0.03], atol=0.015)
    is_jointly_missing = data.sex.isna() & data.weight.isna()
    actual, expected = (
        table.weight[is_jointly_missing].corr(table.sex[is_jointly_missing] == "male")
        for table in (filled, full)
    )
    assert actual == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("method", ["em", "mvn", "regression", "stochastic_regression"])
@pytest.mark.parametrize("unit", [1e-170, 1, 1e150])
def test_normal_recovers_collinear_and_constant_columns_at_any_scale(method, unit):
    full = (
        make_correlated_table(200, 3).assign(duplicate=lambda d: 2 * d.x0 + 1, constant=0.1) * unit
    )
    data = mask_cells(full, columns=["duplicate", "constant", "x1"])
    filled = pbi.impute(data, method, random_state=1).complete()
    np.testing.assert_allclose(filled.duplicate / unit, full.duplicate / unit, atol=0.01)
    assert filled.constant.equals(full.constant)


def test_normal_uses_ridge_on_wide_table():
    full = make_correlated_table(32, 42, correlation=0.96)
    data = mask_cells(full, 0.2)
    for method in ("em", "mvn"):
        with pytest.warns(ImputationWarning, match="ridge"):
            error = pbi.impute(data, method, random_state=1).complete() - full
        assert np.sqrt(np.mean(error.to_numpy()[data.isna()] ** 2)) < 0.45
    with pytest.raises(DataError, match="ridge above 0"):
        pbi.impute(data, "mvn", ridge=0, max_iter=2)


def test_em_reports_nonconvergence_and_too_many_categories():
    with pytest.warns(ImputationWarning, match="not converged"):
        pbi.impute(SMALL, "em", max_iter=2)
    many = mask_cells(make_correlated_table(3000, 2)).assign(site=np.arange(3000) % 1100)
    with pytest.raises(LimitError, match="'site'"):
        pbi.impute(many, "em", categorical=["site"])
