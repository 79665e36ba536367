"""The level of the pooled tests, and the coverage of pooled intervals, on synthetic data.

Usage: python benchmarks/pooled_tests.py [REPLICATE_COUNT [CHECK ...]]

Each table has 150 rows. About 30% of `y` is missing at random given `z`, and is imputed from its
normal posterior. `y` is independent of the groups and of the survival time.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import pybridge_impute as pbi

ROW_COUNT = 150


def simulate_imputation(seed, m):
    rng = np.random.default_rng(seed)
    factor, time = rng.normal(size=ROW_COUNT), rng.exponential(size=ROW_COUNT)
    # Three parallel items with correlation 0.5, so that alpha is 0.75.
    y, z, w = factor + rng.normal(size=(3, ROW_COUNT))
    group, end = np.arange(ROW_COUNT) % 4, rng.exponential(3, ROW_COUNT)
    status = (time < end) * rng.integers(1, 3, ROW_COUNT)
    is_missing = rng.random(ROW_COUNT) < 1 / (1 + np.exp(1 - z / 2))
    data = pd.DataFrame({"y": np.where(is_missing, np.nan, y), "z": z, "w": w, "group": group})
    data = data.assign(time=np.minimum(time, end), status=status)
    design = np.column_stack([np.eye(4)[group], z, w, data.time, status == 1, status == 2])
    observed = design[~is_missing]
    estimates, (residual_squares,), _, _ = np.linalg.lstsq(observed, y[~is_missing])
    root = np.linalg.cholesky(np.linalg.inv(observed.T @ observed))
    tables = []
    for _ in range(m):
        sigma = np.sqrt(residual_squares / rng.chisquare(len(observed) - len(estimates)))
        coefficients = estimates + sigma * root @ rng.normal(size=len(estimates))
        draws = design @ coefficients + sigma * rng.normal(size=ROW_COUNT)
        tables.append(data.assign(y=np.where(is_missing, draws, y)))
    return pbi.Imputation.from_tables(data, tables)


def split_outcome(table, group_count):
    y, group = table.y.to_numpy(), table.group.to_numpy() % group_count
    return [y[group == level] for level in range(group_count)]


def count_signs(table, group_count):
    return [[(y > 0).sum(), (y <= 0).sum()] for y in split_outcome(table, group_count)]


def compare_survival(table):
    time, is_censored, is_high = table.time.to_numpy(), table.status.to_numpy() == 0, table.y > 0
    censor = stats.CensoredData.right_censored
    return stats.logrank(*(censor(time[rows], is_censored[rows]) for rows in (is_high, ~is_high)))


def build_test_check(test):
    return lambda imputation: pbi.pool_test(imputation, test).p_value < 0.05


def is_outside(interval, truth):
    return not interval["conf_low"] <= truth <= interval["conf_high"]


def check_curve(pool, outcome, truth, imputation):
    table = pool(imputation.assign(high="~ y > 0"), f"Surv(time, {outcome}) ~ high", np.log(2))
    return is_outside(table.iloc[0], truth)


def check_model(formula, method, term, imputation):
    return getattr(pbi.with_(imputation, formula, engine="auto"), method)().p_value[term] < 0.05


COMPETING = "status == 1, competing = status == 2"
# Each returns whether a true hypothesis is rejected at 5%, or a 95% interval misses the truth.
CHECKS = {
    "t": build_test_check(lambda d: stats.ttest_ind(*split_outcome(d, 2))),
    "chi-squared": build_test_check(lambda d: stats.chi2_contingency(count_signs(d, 4))),
    "Fisher": build_test_check(lambda d: stats.fisher_exact(count_signs(d, 2))),
    "ANOVA": build_test_check(lambda d: stats.f_oneway(*split_outcome(d, 4))),
    "Kruskal-Wallis": build_test_check(lambda d: stats.kruskal(*split_outcome(d, 4))),
    "Mann-Whitney": build_test_check(lambda d: stats.mannwhitneyu(*split_outcome(d, 2))),
    "log-rank": build_test_check(compare_survival),
    "Pearson": lambda imp: is_outside(pbi.pool_correlations(imp, ["y", "z"]).iloc[0], 0.5),
    "Spearman": lambda imp: is_outside(
        pbi.pool_correlations(imp, ["y", "z"], method="spearman").iloc[0],
        6 / np.pi * np.arcsin(0.25),
    ),
    "alpha": lambda imp: is_outside(pbi.pool_alpha(imp, ["y", "z", "w"]), 0.75),
    "anova()": partial(check_model, "y ~ z + factor(group)", "anova", "factor(group)"),
    "proportional hazards": partial(
        check_model, "Surv(time, status > 0) ~ y + z", "test_proportional_hazards", "GLOBAL"
    ),
    "Fine-Gray": partial(check_model, f"Surv(time, {COMPETING}) ~ y", "anova", "y"),
    "Kaplan-Meier": partial(check_curve, pbi.pool_survival, "status > 0", 0.5),
    "incidence": partial(check_curve, pbi.pool_incidence, COMPETING, 0.25),
}


def compute_error_rates(names, replicate_count, m):
    """Return the fraction of replicates in which each of the checks `names` errs."""
    imputations = (simulate_imputation(seed, m) for seed in range(replicate_count))
    return pd.DataFrame([{name: CHECKS[name](imp) for name in names} for imp in imputations]).mean()


if __name__ == "__main__":
    names = sys.argv[2:] or CHECKS
    print(compute_error_rates(names, int(sys.argv[1]) if sys.argv[1:] else 500, m=10).to_string())
