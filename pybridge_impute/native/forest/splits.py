"""The best split of a node on one predictor.

A node is sorted without comparisons. Every predictor is ranked once, and a node's rows are ordered
by setting their ranks in a bit set and counting the bits below each. A predictor with few distinct
values, such as a dummy, is aggregated by value in one pass, and sorted only if its split wins.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numpy.typing import NDArray

from ...compat import WITHOUT_REFERENCE_COUNTS
from ...data.arrays import Floats, Keys
from ..jit import kernel

Singles = NDArray[np.float32]
Reals = NDArray[Any]  # in single precision, or in double for mice
Rows = NDArray[np.uint32]

ONE, SIX = np.uint64(1), np.uint64(6)


def no_refcount_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile inline and without reference counting, which costs as much as a small node."""
    decorate: Any = numba.njit
    options = {"forceinline": True, "error_model": "numpy", **WITHOUT_REFERENCE_COUNTS}
    return cast(F, decorate(**options)(function))


class Node(NamedTuple):
    """The totals of a node's rows."""

    weight: float
    mass: float  # the weighted sum of the outcome, or the sum of the classes' squared weights
    prediction: float
    is_pure: bool


class Split(NamedTuple):
    """The best binary partition of a node's sorted rows."""

    gain: float  # -1 if no split is allowed
    cut: int  # the number of rows in the left child
    second_gain: float  # the gain of the second-best split


@no_refcount_kernel
def summarize_regression_node(rows: Rows, weight: Floats, outcome: Reals, exact: Floats) -> Node:
    """Return the totals of a node with a numeric outcome."""
    total, mass, exact_mass, is_pure = 0.0, 0.0, 0.0, True
    for i in range(len(rows)):
        row = rows[i]
        total += weight[row]
        mass += weight[row] * outcome[row]
        exact_mass += weight[row] * exact[row]
        is_pure &= outcome[row] == outcome[rows[0]]
    return Node(total, mass, exact_mass / total, is_pure)


@no_refcount_kernel
def _clear(classes: Floats, rows: Rows, outcome: Reals) -> None:
    if len(classes) <= len(rows) + 16:
        for i in range(len(classes)):
            classes[i] = 0
    else:
        for i in range(len(rows)):
            classes[np.uint32(outcome[rows[i]])] = 0


@no_refcount_kernel
def summarize_classification_node(
    rows: Rows, weight: Floats, outcome: Reals, classes: Floats
) -> Node:
    """Return the totals of a node with a categorical outcome. Write class weights to `classes`."""
    total, squares, max_weight, prediction, is_pure = 0.0, 0.0, 0.0, 0.0, True
    _clear(classes, rows, outcome)
    for i in range(len(rows)):
        row = rows[i]
        label = np.uint32(outcome[row])
        total += weight[row]
        squares += weight[row] * (2 * classes[label] + weight[row])
        classes[label] += weight[row]
        if classes[label] > max_weight:
            max_weight, prediction = classes[label], float(label)
        is_pure &= outcome[row] == outcome[rows[0]]
    return Node(total, squares, prediction, is_pure)


@no_refcount_kernel
def _count_bits(word: np.uint64) -> np.uint64:
    # The compiler knows this idiom, and turns it into one instruction.
    word -= (word >> ONE) & np.uint64(0x5555555555555555)
    pairs = np.uint64(0x3333333333333333)
    word = (word & pairs) + ((word >> np.uint64(2)) & pairs)
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return (word * np.uint64(0x0101010101010101)) >> np.uint64(56)


@no_refcount_kernel
def get_bit_mask(position: np.uint64) -> np.uint64:
    return ONE << (position & np.uint64(63))


@no_refcount_kernel
def sort_by_rank(
    rows: Rows, ranks: Rows, bits: Keys, occupied: Keys, prefix_counts: Keys, out: Rows
) -> None:
    """Write `rows` to `out` by rank.

    `bits` and `occupied`, which flags the nonzero words of `bits`, are zero on entry and on exit.
    """
    count, sparse = np.uint64(0), len(bits) > len(rows) + 16
    for i in range(len(rows)):
        rank = np.uint64(ranks[rows[i]])
        bits[rank >> SIX] |= get_bit_mask(rank)
        if sparse:
            occupied[rank >> SIX >> SIX] |= get_bit_mask(rank >> SIX)
    if sparse:
        for group in range(len(occupied)):
            words, occupied[group] = occupied[group], 0
            while words:
                word = np.uint64(64 * group) + _count_bits(~words & (words - ONE))
                prefix_counts[word], count = count, count + _count_bits(bits[word])
                words &= words - ONE
    else:
        for i in range(len(bits)):
            prefix_counts[i], count = count, count + _count_bits(bits[i])
    for i in range(len(rows)):
        rank = np.uint64(ranks[rows[i]])
        out[
            prefix_counts[rank >> SIX] + _count_bits(bits[rank >> SIX] & (get_bit_mask(rank) - ONE))
        ] = rows[i]
    if sparse:
        for i in range(len(rows)):
            bits[np.uint64(ranks[rows[i]]) >> SIX] = 0
    else:
        for i in range(len(bits)):
            bits[i] = 0


@kernel
def sort_by_level(
    rows: Rows,
    codes: Reals,
    weight: Floats,
    outcome: Reals,
    reference_class: float,
    levels: int,
    out: Rows,
) -> None:
    """Write `rows` to `out` by their level's mean outcome.

    The best split in this order is the best of all for numbers and for two classes (Breiman et
    al., 1984). A class outcome is scored as equal to `reference_class` or not; pass -1 for numbers.
    """
    means, totals, ends = np.zeros(levels), np.zeros(levels), np.zeros(levels, np.intp)
    present, count = np.empty(levels, np.intp), 0
    for row in rows:
        level = int(codes[row])
        if ends[level] == 0:
            present[count] = level
            count += 1
        means[level] += weight[row] * (
            outcome[row] if reference_class < 0 else outcome[row] == reference_class
        )
        totals[level] += weight[row]
        ends[level] += 1
    for level in present[:count]:
        means[level] /= totals[level]
    for step in (121, 40, 13, 4, 1):  # Shellsort, which compiles much faster than numpy's sort
        for i in range(step, count):
            while i >= step and means[present[i]] < means[present[i - step]]:
                present[i], present[i - step] = present[i - step], present[i]
                i -= step
    start = 0
    for level in present[:count]:
        ends[level], start = start, start + ends[level]
    for row in rows:
        level = int(codes[row])
        out[ends[level]] = row
        ends[level] += 1


@no_refcount_kernel
def find_regression_split(
    rows: Rows, values: Reals, weight: Floats, outcome: Reals, node: Node, min_leaf_size: int
) -> Split:
    """Return the split that most lowers the sum of squares."""
    second_best = -1.0
    best, cut, left, deviation_sum, mean = -1.0, 0, 0.0, 0.0, node.mass / node.weight
    for i in range(len(rows) - 1):
        row = rows[i]
        left += weight[row]
        deviation_sum += weight[row] * (outcome[row] - mean)
        right = node.weight - left
        allowed = (values[row] != values[rows[i + 1]]) & (min(left, right) >= min_leaf_size)
        gain = deviation_sum * deviation_sum / (left * right) if allowed else -1.0
        cut = i + 1 if gain > best else cut
        best, second_best = max(best, gain), max(second_best, min(best, gain))
    return Split(best, cut, second_best)


@no_refcount_kernel
def find_classification_split(
    rows: Rows,
    values: Reals,
    weight: Floats,
    outcome: Reals,
    node: Node,
    min_leaf_size: int,
    classes: Floats,
    left_weights: Floats,
) -> Split:
    """Return the split with the greatest Gini purity."""
    second_best = -1.0
    best, cut, left, left_squares, right_squares = -1.0, 0, 0.0, 0.0, node.mass
    _clear(left_weights, rows, outcome)
    for i in range(len(rows) - 1):
        row = rows[i]
        label, step = np.uint32(outcome[row]), weight[row]
        left_squares += step * (2 * left_weights[label] + step)
        right_squares -= step * (2 * (classes[label] - left_weights[label]) - step)
        left_weights[label] += step
        left += step
        right = node.weight - left
        allowed = (values[row] != values[rows[i + 1]]) & (min(left, right) >= min_leaf_size)
        gain = (left_squares * right + right_squares * left) / (left * right) if allowed else -1.0
        cut = i + 1 if gain > best else cut
        best, second_best = max(best, gain), max(second_best, min(best, gain))
    return Split(best, cut, second_best)
