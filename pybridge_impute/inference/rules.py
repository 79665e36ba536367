"""Pooling rules and pooled tests. The first axis of every array indexes the imputations."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..common.checks import check_number
from ..data.arrays import Floats
from ..errors import DataError, ParameterError


class Test(NamedTuple):
    """An F test of several terms at once.

    `riv` is the relative increase in variance that the missing values cause.
    """

    method: str
    statistic: float
    df1: int
    df2: float
    p_value: float
    riv: float


def check_level(conf_level: float) -> None:
    check_number("conf_level", conf_level, 0.01, 0.999999)


def check_dfcom(dfcom: float, rows: int | None) -> None:
    check_number("dfcom", dfcom, 1, np.inf)
    if rows is not None and rows < dfcom < np.inf:
        raise ParameterError(
            f"dfcom={dfcom!r} is more than the model's {rows:,} rows. Pass the row count minus the "
            "term count, or float('inf') for a large sample."
        )


def check_multiple_imputations(m: int) -> None:
    if m < 2:
        raise DataError(
            f"Pooling needs 2 or more imputations, not {m}: one treats imputed values as known, "
            "and its intervals are too narrow. Use a method such as mice with m=20, or bootstrap."
        )


def apply_rubin_rules(estimates: Floats, variances: Floats, dfcom: float | Floats) -> pd.DataFrame:
    """Apply Rubin's (1987) rules, with the degrees of freedom of Barnard and Rubin (1999)."""
    m = len(estimates)
    if m == 1:  # A fit whose variance already accounts for the missing values.
        single = {"estimate": estimates[0], "t": variances[0], "df": dfcom}
        return pd.DataFrame(single | dict.fromkeys(("riv", "lambda", "fmi"), np.nan))
    within = variances.mean(axis=0)
    between = (1 + 1 / m) * estimates.var(axis=0, ddof=1)
    total = within + between
    with np.errstate(divide="ignore", invalid="ignore"):
        missing_fraction = np.where(between > 0, between / total, 0)
        observed_df = np.where(
            np.isinf(dfcom), np.inf, (1 - 2 / (dfcom + 3)) * dfcom * (1 - missing_fraction)
        )
        df = 1 / (missing_fraction**2 / (m - 1) + 1 / observed_df)
        riv = missing_fraction / (1 - missing_fraction)
    fmi = missing_fraction + (1 - missing_fraction) * 2 / (df + 3)
    columns = {"t": total, "df": df, "riv": riv, "lambda": missing_fraction, "fmi": fmi}
    return pd.DataFrame({"estimate": estimates.mean(axis=0)} | columns)


def apply_von_hippel_rules(estimates: Floats) -> pd.DataFrame:
    """Pool estimates of shape (resamples, imputations, terms) by von Hippel and Bartlett (2021).

    A one-way analysis of variance separates sampling from imputation variance. If it finds no
    sampling variance, ``separated`` is False and the conservative total variance is used.
    """
    resamples, m, _ = estimates.shape
    spread = estimates.mean(axis=1).var(axis=0, ddof=1)
    within = estimates.var(axis=1, ddof=1).mean(axis=0) / m
    separated = spread > within
    between, within = spread * (1 + 1 / resamples), within * separated
    total = between - within
    with np.errstate(invalid="ignore"):
        df = total**2 / (between**2 / (resamples - 1) + within**2 / (resamples * (m - 1)))
    df[total == 0] = resamples - 1
    mean = estimates.mean(axis=(0, 1))
    return pd.DataFrame({"estimate": mean, "t": total, "df": df, "separated": separated})


def add_intervals(pooled: pd.DataFrame, conf_level: float) -> pd.DataFrame:
    """Turn estimates, total variances ``t`` and degrees of freedom into tests and intervals."""
    estimate, df = pooled["estimate"].to_numpy(), pooled["df"].to_numpy()
    error = np.sqrt(pooled["t"].to_numpy())
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / error
    margin = special.stdtrit(df, (1 + conf_level) / 2) * error
    table = {
        "estimate": estimate,
        "std_error": error,
        "statistic": statistic,
        "df": df,
        "p_value": 2 * special.stdtr(df, -np.abs(statistic)),
        "conf_low": estimate - margin,
        "conf_high": estimate + margin,
    }
    others = {name: pooled[name].to_numpy() for name in ("riv", "lambda", "fmi") if name in pooled}
    return pd.DataFrame(table | others)


def exponentiate_table(table: pd.DataFrame, ratio: str | None) -> pd.DataFrame:
    """Exponentiate the estimates and limits, and rename the columns to show their scale."""
    with np.errstate(over="ignore"):
        ratios = {name: np.exp(table[name]) for name in ("estimate", "conf_low", "conf_high")}
    names = {"estimate": ratio or "exp_estimate", "std_error": "std_error_of_log"}
    return table.assign(**ratios).rename(columns=names)


def compute_d1(estimates: Floats, covariances: Floats, dfcom: float) -> Test:
    """Return the pooled Wald test of Li, Raghunathan and Rubin (1991), with Reiter's (2007) df."""
    m, k = estimates.shape
    mean, within = estimates.mean(axis=0), covariances.mean(axis=0)
    if m == 1:
        return build_f_test("Wald", mean @ np.linalg.solve(within, mean) / k, k, dfcom, np.nan)
    between = np.atleast_2d(np.cov(estimates, rowvar=False))
    riv = (1 + 1 / m) * np.trace(np.linalg.solve(within, between)) / k
    statistic = mean @ np.linalg.solve(within, mean) / (k * (1 + riv))
    return build_f_test("D1", statistic, k, _compute_d1_df(riv, k, m, dfcom), riv)


def compute_d3(separate: Floats, pooled: Floats, k: int) -> Test:
    """Return the pooled likelihood ratio test of Meng and Rubin (1992), for `k` parameters.

    `separate` and `pooled` are each imputation's statistic at its own and at the pooled parameters.
    """
    m = len(separate)
    riv = (m + 1) / (k * (m - 1)) * (separate.mean() - pooled.mean())
    return build_f_test(
        "D3", pooled.mean() / (k * (1 + riv)), k, _compute_d1_df(riv, k, m, np.inf), riv
    )


def _compute_d1_df(riv: np.float64, k: int, m: int, dfcom: float) -> float:
    t = k * (m - 1)
    with np.errstate(divide="ignore"):
        if t > 4:
            large_sample_df = 4 + (t - 4) * (1 + (1 - 2 / t) / riv) ** 2
        else:
            large_sample_df = t * (1 + 1 / k) * (1 + 1 / riv) ** 2 / 2
    if dfcom == np.inf:
        return float(large_sample_df)
    complete_df = dfcom * (dfcom + 1) / (dfcom + 3)
    a = riv * t / (t - 2) if t > 4 else np.inf
    two, four = complete_df - 2 * (1 + a), complete_df - 4 * (1 + a)
    if four <= 0:
        # Reiter's expansion does not hold here. Combine the two limits as Barnard and Rubin do.
        return float(1 / (1 / large_sample_df + (1 + riv) / complete_df))
    series = (
        two / (1 + a) ** 2
        + 4 / (1 + a)
        + 4 / two
        + (8 * two / (1 + a) + 8) / four
        + 16 * two / four**2
    )
    return float(4 + four / (1 + a**2 * series / (t - 4)))


def compute_d2(estimates: Floats, covariances: Floats) -> Test:
    """Pool the imputations' own Wald statistics, by Li, Meng, Raghunathan and Rubin (1991)."""
    wald = (estimates * np.linalg.solve(covariances, estimates[..., None])[..., 0]).sum(axis=1)
    return pool_chi_squared(wald, estimates.shape[1])


def pool_chi_squared(statistics: Floats, k: int) -> Test:
    """Return D2 for one chi-squared statistic per imputation, with `k` degrees of freedom."""
    m = len(statistics)
    riv = (1 + 1 / m) * np.sqrt(statistics).var(ddof=1)
    statistic = (statistics.mean() / k - riv * (m + 1) / (m - 1)) / (1 + riv)
    with np.errstate(divide="ignore"):
        df = (m - 1) * (1 + 1 / riv) ** 2 / k ** (3 / m)
    return build_f_test("D2", statistic, k, df, riv)


def build_f_test(method: str, statistic: float, df1: int, df2: float, riv: float) -> Test:
    # D2 and D3 can be negative, which gives p = 1. scipy's F distribution rejects infinite df2.
    clipped = max(statistic, 0)
    p_value = special.fdtrc(df1, df2, clipped) if df2 < 1e12 else special.chdtrc(df1, df1 * clipped)
    return Test(method, float(statistic), df1, float(df2), float(p_value), float(riv))
