"""The best split on a predictor that has few values, such as a dummy.

A node's rows are aggregated by value in one pass. They are sorted only for the selected split.
"""

from typing import NamedTuple

import numpy as np

from ...data.arrays import Floats, Ints
from .splits import Node, Rows, Split, no_refcount_kernel

# A node uses bins if their count exceeds its row count by at most this.
MAX_EXTRA_BINS = 16


class Bins(NamedTuple):
    """Each column's distinct values, numbered from the lowest."""

    codes: Rows  # (column, row)
    counts: Ints


@no_refcount_kernel
def find_binned_regression_split(
    rows: Rows,
    codes: Rows,
    weight: Floats,
    outcome: Floats,
    node: Node,
    min_leaf_size: int,
    sums: Floats,
) -> Split:
    """Return the same as `find_regression_split`, with the cut as a bin index.

    `sums` is scratch space with two elements for each bin.
    """
    mean = node.mass / node.weight
    if len(sums) == 4:
        # The sums for a dummy fit in registers.
        right, deviation_sum = 0.0, 0.0
        for i in range(len(rows)):
            right_weight = weight[rows[i]] * codes[rows[i]]
            right, deviation_sum = (
                right + right_weight,
                deviation_sum + right_weight * (outcome[rows[i]] - mean),
            )
        left = node.weight - right
        allowed = min(left, right) >= min_leaf_size
        return Split(deviation_sum * deviation_sum / (left * right) if allowed else -1.0, 1, -1.0)
    for i in range(len(sums)):
        sums[i] = 0
    for i in range(len(rows)):
        row = rows[i]
        offset = np.uintp(2) * codes[row]
        sums[offset] += weight[row]
        sums[offset + np.uintp(1)] += weight[row] * (outcome[row] - mean)
    best, second_best, cut, left, deviation_sum = -1.0, -1.0, 0, 0.0, 0.0
    for code in range(len(sums) // 2 - 1):
        left, deviation_sum = left + sums[2 * code], deviation_sum + sums[2 * code + 1]
        right = node.weight - left
        allowed = (sums[2 * code] > 0) & (min(left, right) >= min_leaf_size)
        gain = deviation_sum * deviation_sum / (left * right) if allowed else -1.0
        cut = code + 1 if gain > best else cut
        best, second_best = max(best, gain), max(second_best, min(best, gain))
    return Split(best, cut, second_best)


@no_refcount_kernel
def find_binned_classification_split(
    rows: Rows,
    codes: Rows,
    weight: Floats,
    outcome: Floats,
    node: Node,
    min_leaf_size: int,
    classes: Floats,
    sums: Floats,
) -> Split:
    """Return the same as `find_classification_split`, with the cut as a bin index.

    `sums` is scratch space with one element for each bin and class, and one more for each class.
    """
    count = len(classes)
    for i in range(len(sums)):
        sums[i] = 0
    for i in range(len(rows)):
        row = rows[i]
        sums[np.uintp((codes[row] + 1) * count + np.intp(outcome[row]))] += weight[row]
    best, second_best, cut, left = -1.0, -1.0, 0, 0.0
    for code in range(1, len(sums) // count - 1):
        previous_left, left, left_squares, right_squares = left, 0.0, 0.0, 0.0
        for label in range(count):
            left_weight = sums[label] = sums[label] + sums[np.uintp(code * count + label)]
            left, left_squares = left + left_weight, left_squares + left_weight**2
            right_squares += (classes[label] - left_weight) ** 2
        right = node.weight - left
        allowed = (left > previous_left) & (min(left, right) >= min_leaf_size)
        gain = (left_squares * right + right_squares * left) / (left * right) if allowed else -1.0
        cut = code if gain > best else cut
        best, second_best = max(best, gain), max(second_best, min(best, gain))
    return Split(best, cut, second_best)


@no_refcount_kernel
def sort_by_bin(rows: Rows, codes: Rows, ends: Rows, out: Rows) -> None:
    """Write `rows` to `out` sorted by bin, and each bin's end offset to `ends`."""
    for code in range(len(ends)):
        ends[code] = 0
    for i in range(len(rows)):
        ends[codes[rows[i]]] += 1
    start = 0
    for code in range(len(ends)):
        ends[code], start = start, start + ends[code]
    for i in range(len(rows)):
        code = codes[rows[i]]
        out[ends[code]] = rows[i]
        ends[code] += 1
