"""Bootstrap-then-impute."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.impute import IterativeImputer
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

FAST_OPTIONS = {"engine": "python", "resamples": 20, "random_state": 1}


@pytest.fixture(scope="module")
def table():
    return mask_cells(make_correlated_table(80, 3).set_axis([*"yab"], axis=1), columns=["y", "a"])


@pytest.fixture(scope="module")
def multiple(table):
    return pbi.bootstrap(table, "y ~ a + b", **FAST_OPTIONS)


def compute_means(table):
    return table.mean()


def test_bootstrap_pools_multiple_imputations_by_anova(multiple):
    resamples, m = 20, 2
    long = multiple.resamples["a"].reset_index()
    fit = smf.ols("a ~ C(resample)", long).fit()
    between, within = fit.mse_model * (resamples + 1) / (resamples * m), fit.mse_resid / m
    variance = (1 + 1 / resamples) * (fit.mse_model - fit.mse_resid) / m + within / resamples
    df = variance**2 / (between**2 / fit.df_model + within**2 / fit.df_resid)
    low, high = stats.t.interval(0.9, df, long.a.mean(), np.sqrt(variance))
    row = multiple.summary(conf_level=0.9).loc["a"]
    assert_allclose(
        [row.std_error**2, row.df, row.conf_low, row.conf_high], [variance, df, low, high]
    )


def test_bootstrap_uses_percentiles_for_single_imputation(table):
    result = pbi.bootstrap(table, compute_means, "median", resamples=41, random_state=1)
    summary = result.summary()
    assert_allclose(summary.estimate, table.fillna(table.median()).mean())
    assert_allclose(
        summary[["conf_low", "conf_high"]].T, np.sort(result.resamples, axis=0)[[1, 39]]
    )


def test_bootstrap_engines_give_same_resamples(table, multiple):
    in_python = pbi.bootstrap(table, "y ~ a + b", model=smf.ols, **FAST_OPTIONS)
    assert_allclose(in_python.resamples, multiple.resamples, rtol=1e-8)
    assert "(OLS)" in in_python.methods


def test_bootstrap_uses_distinct_rows_and_seeds(table):
    seen = []

    def record_call(resample_table, random_state):
        seen.append((random_state, tuple(resample_table.b), resample_table.a.isna().any()))
        return resample_table.fillna(0)

    pbi.bootstrap(table, compute_means, record_call, resamples=30, random_state=1)
    seeds, rows, incomplete = zip(*seen, strict=True)
    assert len(set(seeds)) == len(set(rows)) == 31
    assert all(incomplete)
    assert all(len(drawn) == 80 > len(set(drawn)) for drawn in rows[1:])


def test_bootstrap_overrides_estimator_seed(table):
    results = [
        pbi.bootstrap(table, compute_means, imputer, resamples=10, random_state=1).resamples
        for seed in (0, None)
        for imputer in [IterativeImputer(sample_posterior=True, max_iter=1, random_state=seed)]
    ]
    assert results[0].equals(results[1])


def test_bootstrap_is_reproducible_and_resumable(table, tmp_path):
    options = {"engine": "python", "resamples": 10, "outcome": "y"}
    first = pbi.bootstrap(table, compute_means, "vim_knn", output=tmp_path / "run", **options)
    resumed = pbi.bootstrap(table, compute_means, "vim_knn", output=tmp_path / "run", **options)
    repeated = pbi.bootstrap(
        table, compute_means, "vim_knn", random_state=first.provenance["seed"], **options
    )
    other = pbi.bootstrap(table, compute_means, "vim_knn", **options)
    assert first.resamples.equals(resumed.resamples)
    assert first.resamples.equals(pickle.loads(pickle.dumps(repeated)).resamples)
    assert not first.resamples.equals(other.resamples)


def test_pool_rejects_bootstrap_resamples(multiple):
    variances = multiple.resamples.to_numpy() ** 2
    for attempt in (
        lambda: pbi.pool(multiple),
        lambda: pbi.with_(multiple, "y ~ a"),
        lambda: pbi.pool(multiple.resamples, variances),
        lambda: pbi.pool(multiple.resamples["a"], variances[:, 1]),
    ):
        with pytest.raises(ParameterError, match="cannot be pooled by Rubin's rules"):
            attempt()


def test_bootstrap_imputes_mar_outcome():
    full = make_correlated_table(1000, 2, correlation=0.8).set_axis([*"ya"], axis=1)
    table = full.assign(y=full.y.mask((full.a > 0) & (full.index % 4 > 0)))
    estimate = (
        pbi.bootstrap(table, "y ~ 1", model=smf.ols, **FAST_OPTIONS).summary().estimate.item()
    )
    assert abs(estimate - full.y.mean()) < 0.1 < 0.3 < abs(table.y.mean() - full.y.mean())


@pytest.mark.parametrize(
    "method",
    [
        "regression",
        pbi.Mice(m=1, method="norm.predict", engine="python"),
        pbi.Mice(m=1, method={"a": "norm.predict"}, engine="python"),
        pbi.Mice(m=1, method=["", "norm.predict", ""], engine="python"),
        pbi.Mice(
            m=1, default_method=("norm.predict", "logreg", "polyreg", "polr"), engine="python"
        ),
    ],
    ids=["regression", "string", "dict", "list", "default"],
)
def test_bootstrap_withholds_outcome_from_deterministic_method(method):
    table = mask_cells(
        make_correlated_table(2000, 3).set_axis([*"yab"], axis=1), 0.5, columns=["a"]
    )
    result = pbi.bootstrap(table, "y ~ a + b", method, smf.ols, resamples=10, random_state=1)
    # The true value is 0.6 / 1.6. Point predictions that used y give about 0.66.
    assert result.summary().estimate["a"] == pytest.approx(0.375, abs=0.08)


@pytest.mark.parametrize("method", ["stochastic_regression", pbi.MVN(m=1)], ids=str)
def test_bootstrap_passes_outcome_to_stochastic_method(method):
    table = mask_cells(
        make_correlated_table(2000, 3).set_axis([*"yab"], axis=1), 0.5, columns=["a"]
    )
    result = pbi.bootstrap(table, "y ~ a + b", method, smf.ols, resamples=10, random_state=1)
    # Draws that do not use y give about 0.19.
    assert result.summary().estimate["a"] == pytest.approx(0.375, abs=0.08)


def test_bootstrap_rejects_clustered_model(table):
    data = table.assign(site=np.arange(80) % 8, time=np.exp(table.b), event=1)
    formula = "Surv(time, event) ~ a + cluster(site)"
    with pytest.raises(ParameterError, match="takes the rows as independent"):
        pbi.bootstrap(data, formula, "mean", "coxph", resamples=10)
    with pytest.raises(ParameterError, match="takes the rows as independent"):
        pbi.compare(data, "mean", analysis=formula, analysis_args={"model": "coxph"}, resample=True)


def test_summary_clips_df_at_three(multiple):
    # The resamples vary barely more than their imputations, so Satterthwaite's df is below 1.
    values = np.repeat([1.05, -1.05] * 10, 2) + np.tile([1, -1], 20)
    close = replace(multiple, resamples=multiple.resamples.assign(a=values))
    assert close.summary().df["a"] == 3


def test_bootstrap_methods_describe_procedure(table, multiple):
    for phrase in (
        "20 bootstrap resamples of the 80 rows",
        "imputed 2 times by the mice method (pmm for y and a; maxit=5; in Python)",
        "y ~ a + b (lm)",
        "(y) was also imputed, and was available",
        "von Hippel",
        "seed 1.",
    ):
        assert phrase in multiple.methods
    binary = table.assign(y=np.sign(table.y) / 2 + 0.5)
    single = pbi.bootstrap(
        binary,
        "y ~ a",
        "vim_knn",
        "glm",
        family="binomial",
        k=3,
        engine="r",
        resamples=10,
        random_state=2,
    )
    for phrase in (
        f"{table.y.count()} rows ({table.y.isna().sum()} more had no outcome",
        "imputed once by the vim_knn method (k=3,",
        "VIM 7",
        "(glm, binomial, logit link)",
        "never imputed, and was not used",
        "percentiles",
    ):
        assert phrase in single.methods
    assert_allclose(single.summary(exponentiate=True).odds_ratio, np.exp(single.original.iloc[0]))
    assert (
        "had no outcome" in pbi.bootstrap(table, "y ~ a", never_impute="y", **FAST_OPTIONS).methods
    )


def test_bootstrap_records_missing_category_as_failure(table):
    rare = table.assign(group=["rare"] + ["one", "two"] * 39 + ["one"]).fillna({"y": 0})
    with pytest.warns(ImputationWarning, match="of 20 resamples failed"):
        result = pbi.bootstrap(rare, "y ~ group", "mean", resamples=20, random_state=1)
    assert len(result.resamples) + len(result.failures) == 20
    assert all("group[rare]" in reason for reason in result.failures.values())
    assert f"{len(result.failures)} of the resamples failed" in result.methods


def test_bootstrap_raises_if_most_resamples_fail(table):
    def require_unique_rows(completed):
        return completed.set_index("b").reindex(table.b).mean()

    with pytest.raises(DataError, match="10 of 10 resamples failed"):
        pbi.bootstrap(table, require_unique_rows, "mean", resamples=10)


def test_bootstrap_resamples_not_applicable_masks(table):
    rule = {"a": table.b > 0}
    table = table.assign(a=table.a.mask(table.b > 0))

    def count_misplaced(completed):
        return pd.Series({"cells": (completed.a.isna() != (completed.b > 0)).sum()})

    result = pbi.bootstrap(table, count_misplaced, "mean", not_applicable=rule, resamples=10)
    assert not result.resamples.any(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resamples": 9}, "resamples must be"),
        ({"outcome": "z"}, "not a column"),
        ({"where": np.ones((80, 3), bool)}, "not_applicable"),
        ({"maxits": 3}, "Did you mean 'maxit'"),
    ],
)
def test_bootstrap_rejects_invalid_options(table, options, message):
    with pytest.raises(ParameterError, match=message):
        pbi.bootstrap(table, "y ~ a", **FAST_OPTIONS | options)
