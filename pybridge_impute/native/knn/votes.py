"""Aggregate the values of a row's neighbours into one imputed value.

Sums run from the nearest neighbour outward in extended precision, as R's do, because a filled
value's last bit can decide a later tie.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...data.arrays import Floats, Ints
from ...data.table import Column
from ..jit import inline_kernel, kernel
from .spec import KNNSettings


class RandomSource(Protocol):
    """The source of random numbers for the recipients of one column."""

    def draw_uniforms(self) -> Floats:
        """Return a uniform number for each row."""

    def select_max(self, scores: Floats, counts: Ints) -> Ints:
        """Return the index of a maximum among the first `counts` scores of each row."""


def compute_weights(distances: Floats, settings: KNNSettings) -> Floats | None:
    """Return the neighbours' weights, if they have any.

    A neighbour at a distance of 1 or more gets a tenth of the least positive weight. As in VIM,
    that makes all weights infinite in a row with no nearer neighbour.
    """
    if not settings.weight_dist or distances.shape[1] == 1:
        return None
    weights = 1 - distances
    min_weight = np.where(weights > 0, weights, np.inf).min(axis=1, keepdims=True)
    floored: Floats = np.maximum(weights, min_weight / 10)
    return floored


def replace_infinite_weights(weights: Floats | None) -> Floats | None:
    """Replace infinite weights by 1."""
    return None if weights is None else np.where(np.isinf(weights), 1.0, weights)


def aggregate_neighbours(
    column: Column,
    values: Floats,
    weights: Floats | None,
    settings: KNNSettings,
    random_source: RandomSource,
) -> Floats:
    """Reduce each row of neighbours' `values` to one."""
    if column.is_number:
        numbers = _aggregate_numbers(values, weights, settings.num_fun, column.kind == "integer")
        return np.trunc(numbers) + 0.0 if column.kind == "integer" else numbers
    if column.kind == "ordered":
        return _compute_median_level(values, replace_infinite_weights(weights), random_source)
    label_order = column.spelling_order
    ranks = np.argsort(label_order)[values.astype(np.intp)]
    if settings.cat_fun == "maxCat":
        candidates, scores, counts = _count_votes(ranks, weights)
        selected = random_source.select_max(scores, counts)
    else:
        candidates, scores, counts = _count_votes(ranks, replace_infinite_weights(weights))
        selected = _draw_weighted(scores, counts, random_source.draw_uniforms())
    return label_order[candidates[np.arange(len(values)), selected]].astype(np.float64)


def _sum_rows(values: NDArray[np.floating]) -> NDArray[np.longdouble]:
    sums: NDArray[np.longdouble] = values.cumsum(axis=1, dtype=np.longdouble)[:, -1]
    return sums


def _compute_mean(values: Floats, is_integer: bool) -> Floats:
    k = values.shape[1]
    means = _sum_rows(values) / k
    if not is_integer:
        means += _sum_rows(values - means[:, None]) / k
    return np.asarray(means, dtype=np.float64)


def _compute_median(values: Floats, is_integer: bool) -> Floats:
    ordered, half = np.sort(values, axis=1), values.shape[1] // 2
    if values.shape[1] % 2:
        return ordered[:, half]
    return _compute_mean(ordered[:, half - 1 : half + 1], is_integer)


def _aggregate_numbers(
    values: Floats, weights: Floats | None, function: str, is_integer: bool
) -> Floats:
    if function == "median":
        return _compute_median(values, is_integer)
    if function == "mean":
        return _compute_mean(values, is_integer)
    if weights is None:
        weights = np.ones_like(values)
    with np.errstate(invalid="ignore"):
        return _sum_rows(values * weights).astype(np.float64) / _sum_rows(weights).astype(
            np.float64
        )


def _compute_median_level(
    codes: Floats, weights: Floats | None, random_source: RandomSource
) -> Floats:
    if codes.shape[1] == 1:
        return codes[:, 0]
    if weights is None:
        median = _compute_median(codes, is_integer=True)
    else:
        order, rows = np.argsort(codes, axis=1, kind="stable"), np.arange(len(codes))
        cumulative = weights[rows[:, None], order].cumsum(axis=1, dtype=np.longdouble)
        probabilities = cumulative.astype(np.float64) / cumulative[:, -1:].astype(np.float64)
        median = codes[rows, order[rows, (probabilities > 0.5).argmax(axis=1)]]
    # A median between two levels is rounded at random. VIM draws a number for every row.
    return np.where(random_source.draw_uniforms() <= 0.5, np.ceil(median), np.floor(median))


def _count_votes(ranks: Ints, weights: Floats | None) -> tuple[Ints, Floats, Ints]:
    # Each row's distinct ranks in ascending order, their scores, and how many there are.
    order, rows = np.argsort(ranks, axis=1, kind="stable"), np.arange(len(ranks))[:, None]
    ranks = ranks[rows, order]
    indices = np.zeros_like(ranks)
    np.cumsum(ranks[:, 1:] != ranks[:, :-1], axis=1, out=indices[:, 1:])
    cells = (rows * ranks.shape[1] + indices).ravel()
    candidates = np.zeros_like(ranks)
    candidates[rows, indices] = ranks
    scores = np.bincount(cells, minlength=ranks.size).astype(np.float64)
    if weights is not None:
        totals = np.zeros(ranks.size, np.longdouble)
        np.add.at(totals, cells, weights[rows, order].ravel().astype(np.longdouble))
        scores *= totals.astype(np.float64)
    return candidates, scores.reshape(ranks.shape), indices[:, -1] + 1


@inline_kernel
def _sift_down(heap: Ints, probabilities: Floats, parent: int, size: int) -> None:
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and probabilities[heap[child + 1]] < probabilities[heap[child]]:
            child += 1
        if probabilities[heap[parent]] <= probabilities[heap[child]]:
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@kernel
def _draw_weighted(scores: Floats, counts: Ints, uniforms: Floats) -> Ints:
    # R sorts the probabilities in descending order with heapsort, which decides the order of ties.
    selected, probabilities = np.empty(len(scores), np.intp), np.empty(scores.shape[1])
    heap = np.empty(scores.shape[1], np.intp)
    for row in range(len(scores)):
        count, total = counts[row], 0.0
        for i in range(count):
            total += scores[row, i]
        for i in range(count):
            heap[i], probabilities[i] = i, scores[row, i] / total
        for parent in range(count // 2 - 1, -1, -1):
            _sift_down(heap, probabilities, parent, count)
        for size in range(count - 1, 0, -1):
            heap[0], heap[size] = heap[size], heap[0]
            _sift_down(heap, probabilities, 0, size)
        cumulative = 0.0
        for i in range(count):
            selected[row] = heap[i]
            cumulative += probabilities[heap[i]]
            if uniforms[row] <= cumulative:
                break
    return selected
