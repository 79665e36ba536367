"""Tie-breaking and pruning that reproduce rpart's trees (Therneau and Atkinson, 1997).

Splits with equal gain are common in small nodes, and rpart's choice depends on rounding errors. A
different choice would change all later draws. The best splits are therefore found by the fast
search, and only tied splits are rescored with rpart's order of operations.
"""

from typing import NamedTuple

import numpy as np

from ...data.arrays import Floats, Ints, Mask
from ..jit import kernel
from .splits import Node, Rows, no_refcount_kernel

_TIE_TOLERANCE = 1e-8  # the relative difference in gain that rounding might reverse
_MAX_DEPTH = 30
_INSERTION_SORT_SIZE = 11  # the longest partition that rpart's quicksort leaves to insertion sort


class RpartState(NamedTuple):
    """The settings for one tree, and the statistics recorded while it grows."""

    min_leaf_size: int
    complexity: float  # the fraction of the root's risk that a split must remove
    class_weights: Floats  # all 1 but for rounding; empty for numbers
    # For each node.
    risk: Floats  # the sum of squares, or the number of rows outside the commonest class
    unsplit_gain: Floats
    left_is_lower: Mask  # whether the left child has the lower mean outcome
    # For each column.
    gains: Floats  # in the current node
    second_gains: Floats
    is_ranked: Mask
    ranks: Floats  # (column, row), with equal values in rpart's order


def create_rpart_state(
    shape: tuple[int, ...], counts: Floats, min_leaf_size: int, complexity: float
) -> RpartState:
    """Allocate the state for predictors of `shape` (column, row).

    `counts` has the class counts, and is empty for a numeric outcome.
    """
    proportions = counts / counts.sum()
    # A class's weight is its fraction of the prior expected loss, divided by its frequency.
    losses = np.repeat(proportions, max(len(proportions) - 1, 0))
    weights = proportions
    if len(proportions):
        class_losses = losses.reshape(len(proportions), -1).cumsum(axis=1)[:, -1]
        weights = class_losses / (losses.cumsum()[-1] * proportions)
    columns, nodes = shape[0], 2 * shape[1]
    return RpartState(
        min_leaf_size,
        complexity,
        weights,
        np.empty(nodes),
        np.empty(nodes),
        np.empty(nodes, np.bool_),
        np.empty(columns),
        np.empty(columns),
        np.zeros(columns, np.bool_),
        np.empty(shape),
    )


@no_refcount_kernel
def _compute_sum_of_squares(rows: Rows, outcome: Floats, mean: float) -> float:
    total = 0.0
    for i in range(len(rows)):
        total += (outcome[rows[i]] - mean) ** 2
    return total


@no_refcount_kernel
def _compute_mean(rows: Rows, outcome: Floats) -> float:
    total = 0.0
    for i in range(len(rows)):
        total += outcome[rows[i]]
    return total / len(rows)


@no_refcount_kernel
def should_split(
    rpart: RpartState, node_index: int, rows: Rows, outcome: Floats, node: Node, classes: Floats
) -> bool:
    """Record a node's risk, and return whether a split of it could survive `prune`."""
    if len(classes):
        rpart.risk[node_index] = node.weight - classes[int(node.prediction)]
        rpart.unsplit_gain[node_index] = node.mass / node.weight
    else:
        rpart.risk[node_index], rpart.unsplit_gain[node_index] = (
            _compute_sum_of_squares(rows, outcome, node.prediction),
            0,
        )
    return bool(rpart.risk[node_index] > rpart.complexity * rpart.risk[0])


@no_refcount_kernel
def _sort_by_insertion(keys: Floats, rows: Rows) -> None:
    for i in range(1, len(keys)):
        key, row, position = keys[i], rows[i], np.uintp(i)
        while position and keys[position - np.uintp(1)] > key:
            previous = position - np.uintp(1)
            keys[position], rows[position], position = keys[previous], rows[previous], previous
        keys[position], rows[position] = key, row


@kernel
def _sort_rows(values: Floats, input_rows: Rows) -> Rows:
    # Quicksort on the median of the first, middle and last values, which leaves equal ones where
    # rpart's sort does. The values on the wrong side are listed first and then exchanged in pairs,
    # from the outside in, so that few branches are mispredicted (Edelkamp and Weiss, 2016).
    n = len(input_rows)
    keys, rows = np.empty(n), np.empty(n, np.uint32)
    high, low, stack = np.empty(n, np.uint32), np.empty(n, np.uint32), np.empty(n + 2, np.intp)
    for i in range(n):
        keys[i], rows[i] = values[input_rows[i]], input_rows[i]
    stack[0], stack[1], stack_size = 0, n, 2
    while stack_size:
        stack_size -= 2
        start, stop = stack[stack_size], stack[stack_size + 1]
        if stop - start <= _INSERTION_SORT_SIZE:
            continue
        first, last = keys[start], keys[stop - 1]
        pivot = max(min(first, last), min(max(first, last), keys[(start + stop - 1) // 2]))
        highs = lows = np.uintp(0)
        for i in range(start, stop):
            key, high[highs], low[lows] = keys[np.uintp(i)], i, i
            highs, lows = highs + np.uintp(key >= pivot), lows + np.uintp(key <= pivot)
        below_stop, above_start = stop, start
        for i in range(min(highs, lows)):
            a, b = high[i], low[lows - np.uintp(i + 1)]
            if a >= b:
                below_stop, above_start = np.intp(a), np.intp(b)
                break
            if keys[a] != keys[b]:
                keys[a], keys[b], rows[a], rows[b] = keys[b], keys[a], rows[b], rows[a]
        while below_stop > start and keys[below_stop - 1] >= pivot:
            below_stop -= 1
        while above_start < stop and keys[above_start] <= pivot:
            above_start += 1
        for ends in ((start, below_stop), (above_start, stop)):
            stack[stack_size], stack[stack_size + 1] = ends
            stack_size += 2 * (ends[1] - ends[0] > _INSERTION_SORT_SIZE)
    _sort_by_insertion(keys, rows)
    return rows


@kernel
def _sort_as_rpart(
    rpart: RpartState,
    rows: Rows,
    values: Floats,
    column: int,
    all_rows: Rows,
    is_order_sensitive: bool,
) -> Rows:
    x, ranks = values[column], rpart.ranks[column]
    if not rpart.is_ranked[column]:
        ordered, distinct = _sort_rows(x, rows), True
        for i in range(1, len(rows)):
            distinct &= x[ordered[i - 1]] != x[ordered[i]]
        if distinct or not is_order_sensitive:
            return ordered
        ordered, rpart.is_ranked[column] = _sort_rows(x, all_rows), True
        for i in range(len(ordered)):
            ranks[ordered[i]] = i
    return _sort_rows(ranks, rows)


@kernel
def _compute_regression_gain(
    rows: Rows, x: Floats, outcome: Floats, min_leaf_size: int
) -> tuple[float, int]:
    n, mean, deviation_sum, best, cut = len(rows), _compute_mean(rows, outcome), 0.0, 0.0, 0
    for left in range(1, n - min_leaf_size + 1):
        deviation_sum += outcome[rows[left - 1]] - mean
        if left >= min_leaf_size and x[rows[left - 1]] != x[rows[left]]:
            gain = deviation_sum * deviation_sum / left + deviation_sum * deviation_sum / (n - left)
            if gain > best:
                best, cut = gain, left
    return best, cut


@no_refcount_kernel
def _compute_impurity(weight: float, total: float) -> float:
    return total * (weight / total * (1 - weight / total))


@kernel
def _compute_classification_gain(
    rows: Rows, x: Floats, outcome: Floats, min_leaf_size: int, weights: Floats
) -> tuple[float, int]:
    counts, left_counts = np.zeros(len(weights)), np.zeros(len(weights))
    left_weight, right_weight, unsplit = 0.0, 0.0, 0.0
    for i in range(len(rows)):
        label = int(outcome[rows[i]])
        counts[label] += 1
        right_weight += weights[label]
    for label in range(len(weights)):
        unsplit += _compute_impurity(weights[label] * counts[label], right_weight)
    min_impurity, cut = unsplit, 0
    for left in range(1, len(rows) - min_leaf_size + 1):
        label = int(outcome[rows[left - 1]])
        left_counts[label] += 1
        left_weight, right_weight = left_weight + weights[label], right_weight - weights[label]
        if left >= min_leaf_size and x[rows[left - 1]] != x[rows[left]]:
            impurity = 0.0
            for label in range(len(weights)):
                impurity += _compute_impurity(weights[label] * left_counts[label], left_weight)
                impurity += _compute_impurity(
                    weights[label] * (counts[label] - left_counts[label]), right_weight
                )
            if impurity < min_impurity:
                min_impurity, cut = impurity, left
    return unsplit - min_impurity, cut


@kernel
def resolve_split(
    rpart: RpartState,
    node_index: int,
    rows: Rows,
    values: Floats,
    outcome: Floats,
    all_rows: Rows,
    columns: Ints,
    column: int,
    cut: int,
) -> tuple[int, int, float]:
    """Return rpart's column, cut and threshold, given a best split and `rows` in its order.

    `rows` is reordered in place by the returned column. A cut of 0 means no split.
    """
    weights, min_leaf_size = rpart.class_weights, rpart.min_leaf_size
    tie_threshold, tie_count = rpart.gains[column] * (1 - _TIE_TOLERANCE), 0
    if tie_threshold <= rpart.unsplit_gain[node_index] + 1e-12 * rpart.risk[node_index] / len(rows):
        return column, 0, np.nan
    for candidate in columns:
        tie_count += int(rpart.gains[candidate] >= tie_threshold) + int(
            rpart.second_gains[candidate] >= tie_threshold
        )
    if tie_count > 1:
        # A floating-point sum depends on the order of its terms, unless they are all equal.
        best, unit, is_order_sensitive = 0.0, 1.0, len(weights) == 0
        for weight in weights:
            is_order_sensitive |= weight != weights[0]
        if not len(weights):
            # Gains are compared as fractions of the risk, and the division can make two equal.
            ordered = all_rows
            if node_index:
                ordered = _sort_as_rpart(
                    rpart, rows, values, columns[0], all_rows, is_order_sensitive
                )
            unit = _compute_sum_of_squares(ordered, outcome, _compute_mean(ordered, outcome))
        best_rows = rows
        for candidate in columns:
            if rpart.gains[candidate] >= tie_threshold:
                ordered = _sort_as_rpart(
                    rpart, rows, values, candidate, all_rows, is_order_sensitive
                )
                if len(weights):
                    gain, candidate_cut = _compute_classification_gain(
                        ordered, values[candidate], outcome, min_leaf_size, weights
                    )
                else:
                    gain, candidate_cut = _compute_regression_gain(
                        ordered, values[candidate], outcome, min_leaf_size
                    )
                if gain / unit > best:
                    best, column, cut, best_rows = gain / unit, candidate, candidate_cut, ordered
        for i in range(len(rows)):
            rows[i] = best_rows[i]

    x = values[column]
    rpart.left_is_lower[node_index] = _compute_mean(rows[:cut], outcome) < _compute_mean(
        rows[cut:], outcome
    )
    # The midpoint goes right. Between neighbouring doubles, it may be the lower of them.
    midpoint = (x[rows[cut - 1]] + x[rows[cut]]) / 2
    while cut and x[rows[cut - 1]] >= midpoint:
        cut -= 1
    return column, cut, np.nextafter(midpoint, -np.inf)


@kernel
def prune(rpart: RpartState, left: Rows) -> None:
    """Collapse the subtrees whose risk reduction per split is below the complexity threshold.

    This is cost-complexity pruning (Breiman et al., 1984) with rpart's 2 approximations. A subtree
    is compared only with its children's subtrees. Each node also inherits an upper bound on its
    complexity, which is lower for the child with the higher mean, and is not split if that bound
    is at most the threshold.
    """
    risk, nodes, threshold = rpart.risk, len(left), rpart.complexity * rpart.risk[0]
    upper_bound, complexity, leaf_risk = np.empty(nodes), np.empty(nodes), np.empty(nodes)
    splits, visits, path = np.zeros(nodes), np.zeros(nodes), np.empty(_MAX_DEPTH + 1, np.intp)
    upper_bound[0], path[0], depth = risk[0], 0, 0
    while depth >= 0:
        node_index = path[depth]
        lower = np.intp(left[node_index]) + (not rpart.left_is_lower[node_index])
        higher = np.intp(left[node_index]) + rpart.left_is_lower[node_index]
        visits[node_index] += 1
        if (
            not left[node_index]
            or depth == _MAX_DEPTH
            or min(risk[node_index], upper_bound[node_index]) <= threshold
        ):
            complexity[node_index] = threshold
        elif visits[node_index] < 3:
            child, estimate = lower, risk[node_index]
            if visits[node_index] == 2:
                lower_estimate = (risk[node_index] - leaf_risk[lower]) / (splits[lower] + 1)
                child, estimate = higher, max(lower_estimate, risk[node_index] - risk[lower])
            upper_bound[child] = min(estimate, upper_bound[node_index]) - threshold
            path[depth + 1], depth = child, depth + 1
            continue
        else:
            reduction = risk[node_index] - (leaf_risk[lower] + leaf_risk[higher])
            count = splits[lower] + splits[higher] + 1
            for child in (
                (lower, higher) if complexity[lower] < complexity[higher] else (higher, lower)
            ):
                if reduction / count > complexity[child]:
                    reduction, count = (
                        reduction - (risk[child] - leaf_risk[child]),
                        count - splits[child],
                    )
            complexity[node_index], leaf_risk[node_index], splits[node_index] = (
                reduction / count,
                risk[node_index] - reduction,
                count,
            )
        if complexity[node_index] <= threshold:
            left[node_index], leaf_risk[node_index], splits[node_index] = 0, risk[node_index], 0
        depth -= 1
