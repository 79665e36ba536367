"""A permutation test of MCAR, for tables on which the chi-square approximation fails."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri
lazy from scipy.stats import rankdata

from ..data.arrays import Floats, Ints, Mask
from ..imputers.normal.model import Normal, compute_moments
from .patterns import Patterns

_MAX_VARIANCE_INFLATION = 0.1  # Raises a level of 5% to about 6%.
_MIN_PERMUTATIONS, _MAX_PERMUTATIONS, _BATCH_SIZE = 200, 2_000, 50
_STOPPING_EXCEEDANCES = (
    100  # Statistics at least as large as the observed one, which give p within 10%.
)
_CELL_BUDGET = 200_000_000  # Over all permutations, unless that allows fewer than the minimum.
_MAX_PATTERN_SIZE = 1_000  # The scaled sum of this many rows approximates that of a larger pattern.
_MAX_STACKED_CELLS = 20_000  # Up to this table size, one call computes a batch of permutations.


def has_heavy_tails(values: Floats, normal: Normal, patterns: Patterns, df: int) -> bool:
    """Return whether the statistic's variance clearly exceeds that of the chi-square distribution.

    A row's squared Mahalanobis distance has the weight 1 / (rows in its pattern). The excess
    variance of those distances over normal data therefore contributes in proportion to the weights'
    variance.
    """
    weights = 1 / patterns.counts[patterns.pattern_indices]
    excess_variance = _compute_excess_variance(values, normal) * len(weights) * weights.var()
    return bool(excess_variance > _MAX_VARIANCE_INFLATION * 2 * df)


def compute_squared_distances(rows: Floats, normal: Normal) -> Floats:
    """Return the squared Mahalanobis distance of each row's observed part."""
    # After filling with conditional means, a row's distance equals that of its observed part.
    offsets = normal.filled(rows) - normal.mean
    squares: Floats = ((offsets @ normal.precision) * offsets).sum(axis=1)
    return squares


def compute_normal_scores(values: Floats) -> Floats:
    """Return van der Waerden's scores of each column, which have no long tails."""
    ranks = rankdata(values, axis=0, nan_policy="omit")
    scores: Floats = ndtri(ranks / (np.count_nonzero(~np.isnan(values), axis=0) + 1))
    return scores


def compute_permutation_p_value(values: Floats, normal: Normal, patterns: Patterns) -> float:
    """Return a sequential Monte Carlo p-value (Besag and Clifford 1991), from a fixed seed.

    Each pattern's term of Little's statistic is weighted by the inverse of its variance, so that
    the noise of rare values in small patterns does not mask the signal of the large patterns.
    """
    counts, means, column_count = patterns.counts, patterns.compute_means(values), values.shape[1]
    weights = 1 / (2 * column_count + max(_compute_excess_variance(values, normal), 0) / counts)
    observed = weights @ (counts * compute_squared_distances(means, normal))
    cells_per_permutation = np.minimum(counts, _MAX_PATTERN_SIZE).sum() * column_count
    max_permutations = (
        int(np.clip(_CELL_BUDGET // cells_per_permutation, _MIN_PERMUTATIONS, _MAX_PERMUTATIONS))
        - 1
    )
    rng, permutation_count, exceedance_count = np.random.default_rng(0), 0, 0
    while True:
        for terms in _iterate_permuted_terms(
            _impute_with_residuals(values, normal, rng), np.isnan(means), counts, rng
        ):
            permutation_count, exceedance_count = (
                permutation_count + 1,
                exceedance_count + int(weights @ terms >= observed),
            )
            if exceedance_count == _STOPPING_EXCEEDANCES:
                return exceedance_count / permutation_count
            if permutation_count == max_permutations:
                return (exceedance_count + 1) / (permutation_count + 1)


def _compute_excess_variance(values: Floats, normal: Normal) -> float:
    """Return how much more the rows' squared distances vary than those of normal data."""
    observed = np.count_nonzero(~np.isnan(values), axis=1)
    return float(
        np.mean((compute_squared_distances(values, normal) - observed) ** 2 - 2 * observed)
    )


def _impute_with_residuals(values: Floats, normal: Normal, rng: np.random.Generator) -> Floats:
    """Impute with noise resampled from each column's residuals, which preserves its tails."""
    missing = np.isnan(values)
    residuals = (normal.filled(values) - normal.mean) @ normal.precision
    noise = np.zeros(values.shape)
    for j, is_missing in enumerate(missing.T):
        observed_residuals = residuals[~is_missing, j]
        noise[is_missing, j] = rng.choice(
            observed_residuals / observed_residuals.std(), is_missing.sum()
        )
    return normal.filled(values, noise[missing])


def _iterate_permuted_terms(
    complete: Floats, masks: Mask, counts: Ints, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield each pattern's term, for random assignments of a complete table's rows."""
    estimates = compute_moments(complete)
    centred, normal = (
        np.ascontiguousarray(complete - estimates.mean),
        Normal(np.zeros_like(estimates.mean), estimates.covariance),
    )
    sizes = np.minimum(counts, _MAX_PATTERN_SIZE)
    row_count = int(sizes.sum())
    stack_size = _BATCH_SIZE if row_count * complete.shape[1] <= _MAX_STACKED_CELLS else 1
    sizes, masks = np.tile(sizes, stack_size), np.tile(masks, (stack_size, 1))
    offsets, ones = np.append(0, sizes.cumsum()), np.ones(sizes.sum())
    for _ in range(_BATCH_SIZE // stack_size):
        rows = [rng.choice(len(centred), row_count, replace=False) for _ in range(stack_size)]
        # The product sums each pattern's rows without copying them.
        membership = csr_array((ones, np.concat(rows), offsets), shape=(len(sizes), len(centred)))
        sums = membership @ centred / np.sqrt(sizes)[:, np.newaxis]
        distances = compute_squared_distances(np.where(masks, np.nan, sums), normal)
        yield from distances.reshape(stack_size, -1)
