"""The distribution of a row's missing values given its other cells, under a multivariate normal.

With precision matrix P, the missing cells m have covariance inv(P[m, m]) and mean
-inv(P[m, m]) P[m, o] x[o], relative to the mean. Only P[m, m] is factored, so the cost does not
depend on the number of missingness patterns, and each row is computed independently.
"""

import numpy as np

from ..data.arrays import Floats, Ints
from .jit import inline_kernel, kernel


@inline_kernel
def _invert_cholesky(matrix: Floats, size: int, root: Floats, inverse: Floats) -> None:
    """Put the Cholesky factor of the leading block in `root`, and its inverse in `inverse`."""
    for a in range(size):
        for b in range(a + 1):
            remainder = matrix[a, b]
            for c in range(b):
                remainder -= root[a, c] * root[b, c]
            root[a, b] = np.sqrt(remainder) if a == b else remainder * inverse[b, b]
        inverse[a, a] = 1 / root[a, a]
        for b in range(a):
            total = 0.0
            for c in range(b, a):
                total += root[a, c] * inverse[c, b]
            inverse[a, b] = -total * inverse[a, a]


@kernel
def gather_lower_block(matrix: Floats, indices: Ints) -> Floats:
    """Return the lower triangle of ``matrix[np.ix_(indices, indices)]``, for sorted `indices`."""
    block = np.zeros((len(indices), len(indices)))
    for a in range(len(indices)):
        row = matrix[indices[a]]
        for b in range(a + 1):
            block[a, b] = row[np.uintp(indices[b])]
    return block


@kernel
def add_lower_block(matrix: Floats, indices: Ints, block: Floats) -> None:
    """Add the lower triangle of `block` to that of ``matrix[np.ix_(indices, indices)]``."""
    for a in range(len(indices)):
        row = matrix[indices[a]]
        for b in range(a + 1):
            row[np.uintp(indices[b])] += block[a, b]


@kernel
def mirror_lower_triangle(matrix: Floats) -> None:
    """Copy the lower triangle of a square `matrix` to its upper triangle."""
    for a in range(len(matrix)):
        for b in range(a):
            matrix[b, a] = matrix[a, b]


@kernel
def fill_conditional_means(
    rows: Floats, mean: Floats, precision: Floats, noise: Floats, covariance_sum: Floats
) -> None:
    """Fill the missing values of `rows` in place with their conditional means.

    `noise`, unless empty, has a standard normal variate for each missing value, row by row, and
    turns the means into draws. Each row's conditional covariance is added to `covariance_sum`,
    unless that is empty.
    """
    width = rows.shape[1]
    missing_columns, centred, solved = np.empty(width, np.intp), np.empty(width), np.empty(width)
    block, root = np.empty((width, width)), np.empty((width, width))
    inverse, right_hand_side, noise_offset = np.empty((width, width)), np.empty(width), 0
    for i in range(len(rows)):
        size = 0
        for j in range(width):
            is_missing = np.isnan(rows[i, j])
            centred[j] = 0.0 if is_missing else rows[i, j] - mean[j]
            missing_columns[size] = j
            size += is_missing
        for a in range(size):
            total = 0.0
            for j in range(width):
                total -= precision[missing_columns[a], j] * centred[j]
            right_hand_side[a] = total
            for b in range(a + 1):
                block[a, b] = precision[missing_columns[a], missing_columns[b]]
        _invert_cholesky(block, size, root, inverse)
        for a in range(size):
            total = noise[noise_offset + a] if len(noise) else 0.0
            for b in range(a + 1):
                total += inverse[a, b] * right_hand_side[b]
            solved[a] = total
        noise_offset += size
        for a in range(size):
            total = mean[missing_columns[a]]
            for b in range(a, size):
                total += inverse[b, a] * solved[b]
            rows[i, missing_columns[a]] = total
        for a in range(size if len(covariance_sum) else 0):
            for b in range(size):
                total = 0.0
                for c in range(max(a, b), size):
                    total += inverse[c, a] * inverse[c, b]
                covariance_sum[missing_columns[a], missing_columns[b]] += total
