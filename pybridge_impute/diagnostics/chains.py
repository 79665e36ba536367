"""Convergence diagnostics for mice's chains."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.stats import norm, rankdata

from ..common.checks import add_keyword_suggestions, check_choice
from ..data.arrays import Floats
from ..data.decode import make_object_index
from ..errors import DataError, ParameterError
lazy from ..core.result import Imputation

_MIN_ITERATIONS = 4  # Each half of a chain needs a variance.


class ChainMoments(NamedTuple):
    """The moments of the imputed values, each of shape (columns, iterations, imputations)."""

    labels: list[Hashable]
    mean: Floats
    sd: Floats


def has_chains(imputation: Imputation) -> bool:
    """Return whether an imputation has the chains of a run of mice."""
    return len(getattr(imputation, "details", {}).get("chain_statistics", ())) > 0


def get_chain_moments(imputation: Imputation) -> ChainMoments:
    """Return the means and standard deviations of the chains of a mice result."""
    statistics = getattr(imputation, "details", {}).get("chain_statistics")
    if statistics is None:
        raise ParameterError(
            'Only a result of impute(data, "mice") has chains. Check any other imputation with '
            "plots.density, strip, bwplot or xyplot."
        )
    if statistics.empty:
        raise DataError("There are no chains: mice imputed nothing, or ran with maxit=0.")
    shape = (-1, statistics["iteration"].max(), imputation.m)
    mean, variance = (statistics[name].to_numpy().reshape(shape) for name in ("mean", "variance"))
    return ChainMoments(
        statistics["column"].iloc[:: mean[0].size].tolist(), mean, np.sqrt(variance)
    )


@add_keyword_suggestions
def convergence(imputation: Imputation, parameter: str = "mean") -> pd.DataFrame:
    """Measure how well mice's chains mix, as ``mice::convergence`` does.

    Parameters
    ----------
    imputation : Imputation
        A result of mice from either engine, with ``m`` of 2 or more and ``maxit`` of 4 or more.
    parameter : {"mean", "sd"}
        The statistic of the imputed values to monitor.

    Returns
    -------
    DataFrame
        A row for each ``column`` and ``iteration``, computed from the iterations up to that one.
        ``autocorrelation`` is the mean correlation, across chains, of one iteration with the next.
        ``r_hat`` is the rank-normalised split R-hat of Vehtari et al. (2021), from iteration 4 on.
        Chains that have mixed give values near 0 and 1.
    """
    check_choice("parameter", parameter, ("mean", "sd"))
    chains = get_chain_moments(imputation)
    values = chains.mean if parameter == "mean" else chains.sd
    column_count, iteration_count, m = values.shape
    if m < 2 or iteration_count < _MIN_ITERATIONS:
        raise DataError(
            f"Convergence needs m of 2 or more and maxit of {_MIN_ITERATIONS} or more, not "
            f"m={m} and maxit={iteration_count}. Impute again, for example with m=5 and maxit=20."
        )
    r_hat = np.full((column_count, iteration_count), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        for stop in range(_MIN_ITERATIONS, iteration_count + 1):
            prefix = values[:, :stop]
            r_hat[:, stop - 1] = np.maximum(
                _compute_split_r_hat(prefix), _compute_split_r_hat(_fold_at_median(prefix))
            )
        autocorrelation = _compute_autocorrelation(values)
    return pd.DataFrame(
        {
            "column": make_object_index(chains.labels).repeat(iteration_count),
            "iteration": np.tile(np.arange(1, iteration_count + 1), column_count),
            "autocorrelation": autocorrelation.ravel(),
            "r_hat": r_hat.ravel(),
        }
    )


def _compute_autocorrelation(values: Floats) -> Floats:
    shifted = values - values[..., :1]  # Equal chains then have a spread of exactly 0.
    centred = shifted - shifted.mean(axis=2, keepdims=True)
    normalized = centred / np.linalg.norm(centred, axis=2, keepdims=True)
    lag_correlations = np.nan_to_num((normalized[:, 1:] * normalized[:, :-1]).sum(axis=2))
    cumulative_means = np.full(values.shape[:2], np.nan)
    cumulative_means[:, 1:] = lag_correlations.cumsum(axis=1) / np.arange(1, values.shape[1])
    return np.where(np.isnan(values[..., 0]), np.nan, cumulative_means)


def _fold_at_median(values: Floats) -> Floats:
    """Return values ranked as distances from the median, with an exact tie of the middle two."""
    low, high = (
        np.quantile(values, 0.5, axis=(1, 2), keepdims=True, method=side)
        for side in ("lower", "higher")
    )
    folded: Floats = np.maximum(low - values, values - high)
    return folded


def _compute_split_r_hat(values: Floats) -> Floats:
    half = values.shape[1] // 2
    halves = np.concatenate([values[:, :half], values[:, -half:]], axis=2)
    ranks = rankdata(halves.reshape(len(halves), -1), axis=1).reshape(halves.shape)
    scores = norm.ppf((ranks - 0.5) / halves[0].size)
    within = scores.var(axis=1, ddof=1).mean(axis=1)
    between = scores.mean(axis=1).var(axis=1, ddof=1)
    r_hat: Floats = np.sqrt(between / within + (half - 1) / half)
    return r_hat
