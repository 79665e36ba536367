"""Pooled statistics of the coefficients: delta method, R-squared and Monte Carlo errors."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from ...common.checks import check_flags, check_number
from ...data.arrays import Floats
from ...errors import DataError, ParameterError
from .. import rules
from ..estimates import Estimates

_STATISTICS = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high", "fmi"]


def compute_delta_variances(gradients: Floats, result: Estimates) -> Floats:
    """Return delta-method variances. Each row of `gradients` is the gradient of one function."""
    # Some analyses give no covariances, which a function of one term does not need.
    if (np.count_nonzero(gradients, axis=1) <= 1).all():
        return gradients**2 @ result.variances
    variances: Floats = ((gradients @ result.get_covariance(result.terms)) * gradients).sum(axis=1)
    return variances.clip(min=0)


def pool_functions(
    values: Sequence[Floats],
    gradients: Sequence[Floats],
    results: Sequence[Estimates],
    dfcom: pd.Series[float],
    conf_level: float,
) -> pd.DataFrame:
    """Pool functions of the coefficients. Each gets the minimum `dfcom` of the terms it uses."""
    rules.check_level(conf_level)
    variances = np.array(list(map(compute_delta_variances, gradients, results, strict=True)))
    contributions = np.abs(gradients[0]) * np.sqrt(results[0].variances)
    # Finite differences leave rounding error in the gradient of an unused term.
    is_used = contributions >= 1e-6 * contributions.max(axis=1, keepdims=True)
    degrees = np.where(is_used, dfcom.to_numpy(), np.inf).min(axis=1)
    if results[0].covariance_gradients is not None:
        errors = [
            (weights @ np.asarray(fit.covariance_gradients) * weights).sum(axis=2)
            for weights, fit in zip(gradients, results, strict=True)
        ]
        degrees = 2 / (np.square(errors).sum(axis=1) / variances**2).mean(axis=0)
    return rules.add_intervals(
        rules.apply_rubin_rules(np.array(values), variances, degrees), conf_level
    )


def pool_r_squared(
    results: Sequence[Estimates], adjusted: bool, conf_level: float
) -> pd.Series[float]:
    check_flags(adjusted=adjusted)
    rules.check_level(conf_level)
    statistics = [(*result.r_squared, result.rows) for result in results if result.r_squared]
    if not statistics:
        raise ParameterError("R-squared is for linear models: model='lm', or statsmodels' OLS.")
    unadjusted, corrected, rows = np.array(statistics, dtype=np.float64).T[..., None]
    r_squared = corrected if adjusted else unadjusted
    z = np.arctanh(np.sign(r_squared) * np.sqrt(np.abs(r_squared)))
    pooled = rules.apply_rubin_rules(z, 1 / (rows - 3), np.inf).iloc[0]
    # mice rounds the 95% quantile to 1.96.
    quantile = 1.96 if conf_level == 0.95 else special.ndtri((1 + conf_level) / 2)
    r = np.tanh(pooled["estimate"] + np.array([0, -1, 1]) * quantile * np.sqrt(pooled["t"]))
    # Squaring a negative limit would put it above zero, and even above the estimate.
    squares = r * np.abs(r) if adjusted else np.maximum(r, 0) ** 2
    return pd.Series([*squares, pooled["fmi"]], ["estimate", "conf_low", "conf_high", "fmi"])


def compute_monte_carlo_errors(
    estimates: Floats, variances: Floats, dfcom: Floats, conf_level: float
) -> pd.DataFrame:
    """Return each pooled statistic's Monte Carlo error, by a leave-one-imputation-out jackknife."""
    rules.check_level(conf_level)
    m = len(estimates)
    if m < 3:
        raise DataError(f"Monte Carlo errors need 3 or more imputations, not {m}. Increase m.")
    replicates = [
        rules.apply_rubin_rules(np.delete(estimates, i, 0), np.delete(variances, i, 0), dfcom)
        for i in range(m)
    ]
    statistics = np.array(
        [rules.add_intervals(replicate, conf_level)[_STATISTICS] for replicate in replicates]
    )
    return pd.DataFrame(np.sqrt((m - 1) * statistics.var(axis=0)), columns=_STATISTICS)


def estimate_imputation_count(fmi: float, m: float, cv: float, quantile: float = 0.975) -> int:
    """Apply von Hippel's (2020) quadratic rule, at a confidence limit of a pilot's `fmi`."""
    check_number("cv", cv, 0.001, 0.5)
    limit = special.expit(special.logit(fmi) + special.ndtri(quantile) * math.sqrt(2 / m))
    return max(2, math.ceil(1 + (limit / cv) ** 2 / 2))
