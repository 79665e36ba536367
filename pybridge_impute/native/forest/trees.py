"""Breiman's random trees, with exact splits.

These kernels exist because, on one thread, no forest of scikit-learn, LightGBM or XGBoost
is twice as fast as ranger, and on small tables all are slower.

Predictors are laid out as (column, row).
"""

from typing import NamedTuple

import numpy as np

from ...data.arrays import Floats, Ints, Keys, Mask
from ..jit import inline_kernel, kernel
from .bins import (
    MAX_EXTRA_BINS,
    Bins,
    find_binned_classification_split,
    find_binned_regression_split,
    sort_by_bin,
)
from .rpart import RpartState, resolve_split, should_split
from .splits import (
    SIX,
    Reals,
    Rows,
    find_classification_split,
    find_regression_split,
    get_bit_mask,
    sort_by_level,
    sort_by_rank,
    summarize_classification_node,
    summarize_regression_node,
)


class Predictors(NamedTuple):
    """Every column's values, and their ranks."""

    values: Reals
    ranks: Rows  # all different


class ForestTask(NamedTuple):
    """The training rows, outcome and hyperparameters of a forest."""

    rows: Rows
    columns: Ints
    outcome: Reals  # for all rows: a number, or a class from 0
    exact_outcome: Floats  # in double precision, for the leaf means
    class_weights: Floats  # empty for numbers
    free_levels: Ints  # for each column, its level count if split as unordered, or 0
    mtry: int
    sample_size: int
    replace: bool
    smallest_leaf: int
    smallest_parent: int
    count_repeats: bool  # whether a row drawn twice counts twice toward a parent's size


class Trees(NamedTuple):
    """The nodes of several trees. A right child directly follows its left sibling."""

    roots: Ints
    left: Rows  # 0 in a leaf
    column: Rows
    number: Floats  # a leaf's prediction, the threshold, or NaN where `right_levels` decides
    right_levels: Keys  # (node, word): a bit set


@inline_kernel
def _draw_below(state: Keys, n: int) -> int:
    # SplitMix64 (Steele, Lea and Flood, 2014), with its top half scaled to n.
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.intp(((bits >> np.uint64(32)) * np.uint64(n)) >> np.uint64(32)))


@kernel
def _draw_tree_sample(
    task: ForestTask, state: Keys, weight: Floats, in_bag: Mask, rows: Rows
) -> int:
    # Writes the distinct rows of one tree's sample and their weights, and returns their number.
    pool, count = task.rows, 0
    for i in range(len(pool)):
        weight[pool[i]], rows[i] = 0, pool[i]
    for i in range(task.sample_size):
        if task.replace:
            weight[pool[_draw_below(state, len(pool))]] += 1
        else:
            selected = i + _draw_below(state, len(pool) - i)
            weight[rows[selected]], rows[selected] = 1, rows[i]
    for i in range(len(pool)):
        row = rows[count] = pool[i]
        in_bag[row] = weight[row] > 0
        count += in_bag[row]
        if len(task.class_weights):
            weight[row] *= task.class_weights[np.uint32(task.outcome[row])]
    return count


@kernel
def _partition_levels(rows: Rows, cut: int, codes: Reals, right_levels: Keys) -> None:
    # Levels that do not occur in the node go to the larger child.
    smaller = rows[cut:]
    if 2 * cut < len(rows):
        smaller, right_levels[:] = rows[:cut], ~np.uint64(0)
    for i in range(len(smaller)):
        if i == 0 or codes[smaller[i]] != codes[smaller[i - 1]]:
            level = np.uint64(codes[smaller[i]])
            right_levels[level >> SIX] ^= get_bit_mask(level)


@kernel
def _grow_into(
    predictors: Predictors,
    task: ForestTask,
    seeds: Keys,
    trees: Trees,
    in_bag: Mask,
    bins: Bins | None = None,
    rpart: RpartState | None = None,
) -> int:
    """Grow a tree for each seed into `trees`, and return the number of nodes used.

    `in_bag`, of shape (tree, row), is set for the rows in each tree's sample. With `bins`, columns
    with few distinct values are split faster. With `rpart`, that package's rules decide ties and
    thresholds. The code for either is compiled only if the argument is not None.
    """
    values, ranks = predictors
    roots, left, split_column, node_values, right_levels = trees
    outcome, exact, unordered_level_counts = task.outcome, task.exact_outcome, task.free_levels
    n, class_count, min_leaf_size = len(outcome), len(task.class_weights), task.smallest_leaf
    weight, classes, left_weights = np.empty(n), np.empty(class_count), np.empty(class_count)
    bits, occupied = np.zeros(n // 64 + 1, np.uint64), np.zeros(n // 4096 + 1, np.uint64)
    prefix_counts = np.empty(len(bits), np.uint64)
    state, columns = np.zeros(1, np.uint64), np.empty(len(task.columns), np.intp)
    # A node's rows are in one of three buffers. The others hold the best and the candidate order.
    buffers, stack = np.empty((3, n), np.uint32), np.empty((n + 1, 4), np.intp)
    sums, ends = np.empty(2 * (n + MAX_EXTRA_BINS)), np.empty(n + MAX_EXTRA_BINS, np.uint32)
    node_count = 0
    for tree in range(len(seeds)):
        state[0], roots[tree] = seeds[tree], node_count
        for i in range(len(columns)):
            columns[i] = task.columns[i]
        count = _draw_tree_sample(task, state, weight, in_bag[tree], buffers[0])
        stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = node_count, 0, 0, count
        stack_size, node_count = 1, node_count + 1
        while stack_size:
            stack_size -= 1
            node_index, buffer_index = stack[stack_size, 0], stack[stack_size, 1]
            start, stop = stack[stack_size, 2], stack[stack_size, 3]
            rows = buffers[buffer_index, start:stop]
            if class_count:
                node = summarize_classification_node(rows, weight, outcome, classes)
            else:
                node = summarize_regression_node(rows, weight, outcome, exact)
            left[node_index], split_column[node_index], node_values[node_index] = (
                0,
                0,
                node.prediction,
            )
            size = node.weight if task.count_repeats else len(rows)
            if rpart is not None and not should_split(
                rpart, node_index, rows, exact, node, classes
            ):
                continue
            if node.is_pure or size < task.smallest_parent:
                continue

            best, best_cut, best_column, best_buffer, candidate_buffer = (
                -1.0,
                0,
                0,
                (buffer_index + 1) % 3,
                (buffer_index + 2) % 3,
            )
            best_bins = 0
            for attempt in range(task.mtry):
                selected = attempt + _draw_below(state, len(columns) - attempt)
                column, columns[selected] = columns[selected], columns[attempt]
                columns[attempt], x, trial = (
                    column,
                    values[column],
                    buffers[candidate_buffer, start:stop],
                )
                count = 0
                if (
                    bins is not None
                    and bins.counts[column] * max(class_count, 1) <= len(rows) + MAX_EXTRA_BINS
                ):
                    count, codes = bins.counts[column], bins.codes[column]
                    if class_count:
                        cells = sums[: (count + 1) * class_count]
                        gain, cut, second_gain = find_binned_classification_split(
                            rows, codes, weight, outcome, node, min_leaf_size, classes, cells
                        )
                    else:
                        gain, cut, second_gain = find_binned_regression_split(
                            rows, codes, weight, outcome, node, min_leaf_size, sums[: 2 * count]
                        )
                else:
                    if unordered_level_counts[column]:
                        reference_class = node.prediction if class_count else -1.0
                        sort_by_level(
                            rows,
                            x,
                            weight,
                            outcome,
                            reference_class,
                            unordered_level_counts[column],
                            trial,
                        )
                    else:
                        sort_by_rank(rows, ranks[column], bits, occupied, prefix_counts, trial)
                    if class_count:
                        gain, cut, second_gain = find_classification_split(
                            trial, x, weight, outcome, node, min_leaf_size, classes, left_weights
                        )
                    else:
                        gain, cut, second_gain = find_regression_split(
                            trial, x, weight, outcome, node, min_leaf_size
                        )
                if rpart is not None:
                    rpart.gains[column], rpart.second_gains[column] = gain, second_gain
                # Gains that differ by rounding alone are tied, and the first column drawn wins.
                if gain > best + 1e-10 * abs(best):
                    best, best_cut, best_column, best_bins = gain, cut, column, count
                    best_buffer, candidate_buffer = candidate_buffer, best_buffer
            if bins is not None and best_bins:
                sort_by_bin(
                    rows,
                    bins.codes[best_column],
                    ends[:best_bins],
                    buffers[best_buffer, start:stop],
                )
                best_cut = int(np.intp(ends[best_cut - 1]))
            if rpart is not None and best >= 0:
                rows = buffers[best_buffer, start:stop]
                best_column, best_cut, threshold = resolve_split(
                    rpart,
                    node_index,
                    rows,
                    values,
                    exact,
                    task.rows,
                    task.columns,
                    best_column,
                    best_cut,
                )
            if best_cut == 0:
                continue

            x, middle = values[best_column], start + best_cut
            left[node_index], split_column[node_index] = node_count, best_column
            if rpart is not None:
                node_values[node_index] = threshold
            elif unordered_level_counts[best_column]:
                node_values[node_index] = np.nan
                _partition_levels(
                    buffers[best_buffer, start:stop], best_cut, x, right_levels[node_index]
                )
            else:
                # Grid values can equal the midpoint. Choose their side at random, not by rounding.
                fraction = 0.499 + 0.002 * _draw_below(state, 2)
                below, above = x[buffers[best_buffer, middle - 1]], x[buffers[best_buffer, middle]]
                interpolated = (1 - fraction) * below + fraction * above
                node_values[node_index] = interpolated if below <= interpolated < above else below
            for first, last in ((start, middle), (middle, stop)):
                stack[stack_size, 0], stack[stack_size, 1] = node_count, best_buffer
                stack[stack_size, 2], stack[stack_size, 3] = first, last
                stack_size, node_count = stack_size + 1, node_count + 1
    return node_count


def grow_trees(
    predictors: Predictors,
    task: ForestTask,
    seeds: Keys,
    bins: Bins | None = None,
    rpart: RpartState | None = None,
) -> tuple[Trees, Mask]:
    """Grow a tree for each seed. Return the trees and the in-bag mask of shape (tree, row)."""
    nodes, words = 2 * len(task.rows) * len(seeds), -(-task.free_levels.max() // 64)
    trees = Trees(
        np.empty(len(seeds), np.intp),
        np.empty(nodes, np.uint32),
        np.empty(nodes, np.uint32),
        np.empty(nodes),
        np.zeros((nodes, words), np.uint64),
    )
    in_bag = np.zeros((len(seeds), len(task.outcome)), np.bool_)
    node_count = _grow_into(predictors, task, seeds, trees, in_bag, bins, rpart)
    roots, left, column, node_values, levels = trees
    return Trees(
        roots, left[:node_count], column[:node_count], node_values[:node_count], levels[:node_count]
    ), in_bag


@kernel
def predict_trees(trees: Trees, values: Reals, in_bag: Mask, tree_predictions: Floats) -> None:
    """Write each tree's prediction for each row, or NaN where `in_bag` is set."""
    roots, left, column, node_values, right_levels = trees
    n = values.shape[1]
    rows, nodes = np.empty(n + 1, np.uint32), np.empty(n + 1, np.uint32)
    for tree in range(len(roots)):
        count, out = 0, tree_predictions[tree]
        for row in range(n):
            rows[count], nodes[count], out[row] = row, roots[tree], np.nan
            count += not in_bag[tree, row]
        # All rows descend one level together, so that their memory loads are independent.
        while count:
            active_count = np.uint64(0)
            for i in range(count):
                row, node_index = rows[i], nodes[i]
                value = values[column[node_index], row]
                right = value > node_values[node_index]
                if np.isnan(node_values[node_index]):
                    level = np.uint64(value)
                    right = right_levels[node_index, level >> SIX] & get_bit_mask(level) != 0
                out[row], rows[active_count], nodes[active_count] = (
                    node_values[node_index],
                    row,
                    left[node_index] + right,
                )
                active_count += np.uint64(left[node_index] != 0)
            count = np.intp(active_count)  # type: ignore[assignment]


@kernel
def aggregate_predictions(tree_predictions: Floats, class_count: int) -> Floats:
    """Return each row's mean prediction, or the first class to reach the top vote; NaN if none."""
    n = tree_predictions.shape[1]
    result, votes = np.empty(n), np.zeros(class_count, np.intp)
    for row in range(n):
        total, count, max_votes, winner = 0.0, 0, 0, np.nan
        for tree in range(len(tree_predictions)):
            value = tree_predictions[tree, row]
            is_valid = not np.isnan(value)
            total, count = total + (value if is_valid else 0.0), count + is_valid
            if class_count and is_valid:
                votes[int(value)] += 1
                if votes[int(value)] > max_votes:
                    max_votes, winner = max_votes + 1, value
        result[row] = winner if class_count else total / count
        for label in range(class_count):
            votes[label] = 0
    return result
