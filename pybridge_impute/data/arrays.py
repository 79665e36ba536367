"""Type aliases for numpy arrays, and functions of arrays that have missing values."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Counts = NDArray[np.int16 | np.int32]
SmallInts = NDArray[np.int8]
Mask = NDArray[np.bool_]
Keys = NDArray[np.uint64]


_CHUNK_ROW_COUNT = 20_000
_BLOCK_COLUMN_COUNT = 500  # The sums for a pair of blocks take 18 MB.


def get_true_indices(mask: ArrayLike) -> list[int]:
    """Return the flat indices of the true or non-zero items."""
    indices: list[int] = np.asarray(mask).ravel().nonzero()[0].tolist()
    return indices


def compute_mean_and_sd(values: Floats, *, ddof: int = 0) -> tuple[float, float]:
    """Return a vector's ``mean`` and ``std``, without numpy's overhead on short ones."""
    mean = values.sum() / len(values)
    centred = values - mean
    return mean, math.sqrt((centred * centred).sum() / (len(values) - ddof))


def take_rows(matrix: Floats, rows: Ints) -> Floats:
    """Return ``matrix[rows]`` in column-major order, in which numpy reduces columns far faster."""
    return matrix.T.take(rows, axis=1).T


def join_columns(blocks: Sequence[Floats]) -> Floats:
    """Return ``np.hstack(blocks)`` in column-major order."""
    shape = len(blocks[0]), sum(block.shape[1] for block in blocks)
    return np.concatenate(blocks, axis=1, out=np.empty(shape, order="F"))


def compute_pairwise_correlation(left: Floats, right: Floats) -> tuple[Floats, Counts]:
    """Correlate each column of `left` with each of `right`, over the rows that have both.

    Returns
    -------
    correlation : ndarray
        NaN where a column is constant on the rows in which both are observed.
    pair_counts : ndarray
        The number of those rows.
    """
    shape = left.shape[1], right.shape[1]
    correlation = np.empty(shape)
    pair_counts: Counts = np.empty(shape, np.int16 if len(left) < 2**15 else np.int32)
    for i, j in product(*(range(0, count, _BLOCK_COLUMN_COUNT) for count in shape)):
        rows, columns = slice(i, i + _BLOCK_COLUMN_COUNT), slice(j, j + _BLOCK_COLUMN_COUNT)
        block = left[:, rows]
        correlation[rows, columns], pair_counts[rows, columns] = _correlate_blocks(
            block, block if right is left and i == j else right[:, columns]
        )
    return correlation, pair_counts


def _correlate_blocks(left: Floats, right: Floats) -> tuple[Floats, Floats]:
    p, q = left.shape[1], right.shape[1]
    sums = np.zeros((3 * p, 3 * q))
    left_scale = _compute_centre_and_half_range(left)
    right_scale = left_scale if right is left else _compute_centre_and_half_range(right)
    for start in range(0, len(left), _CHUNK_ROW_COUNT):
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        powers = _compute_powers(left[rows], *left_scale)
        sums += powers @ (powers if right is left else _compute_powers(right[rows], *right_scale)).T
    # moment[a, b] sums left**a * right**b.
    moment = sums.reshape(3, p, 3, q).swapaxes(1, 2)
    pair_counts = moment[0, 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        left_spread = moment[2, 0] - moment[1, 0] ** 2 / pair_counts
        right_spread = moment[0, 2] - moment[0, 1] ** 2 / pair_counts
        covariance = moment[1, 1] - moment[1, 0] * moment[0, 1] / pair_counts
        is_varying = (left_spread > 1e-12 * moment[2, 0]) & (right_spread > 1e-12 * moment[0, 2])
        correlation = np.where(is_varying, covariance / np.sqrt(left_spread * right_spread), np.nan)
    return np.clip(correlation, -1, 1), pair_counts


def _compute_centre_and_half_range(values: Floats) -> tuple[Floats, Floats]:
    low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    return low / 2 + high / 2, np.where(high > low, high / 2 - low / 2, 1)


def _compute_powers(values: Floats, centre: Floats, spread: Floats) -> Floats:
    """Return the powers 0, 1 and 2 of the scaled columns, as rows, with 0 where missing."""
    powers = np.empty((3, *values.T.shape))
    with np.errstate(invalid="ignore"):
        np.divide((values - centre).T, spread[:, np.newaxis], out=powers[1])
    is_observed = np.isfinite(powers[1])
    powers[0] = is_observed
    np.putmask(powers[1], ~is_observed, 0)
    np.square(powers[1], out=powers[2])
    return powers.reshape(-1, len(values))
