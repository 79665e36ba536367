"""Draws as R's ``sample`` makes them one at a time, each from its own population."""

import numpy as np

from ...data.arrays import Floats, Ints
from .. import draws
from ..jit import inline_kernel, kernel
from ..state import State


@kernel
def draw_indices_below(state: State, sizes: Ints) -> Ints:
    """Draw as ``sample.int(size, 1) - 1`` for each size."""
    drawn = np.empty(len(sizes), np.intp)
    for i in range(len(sizes)):
        drawn[i] = draws.draw_index(state, sizes[i])
    return drawn


@inline_kernel
def _sift_down(keys: Floats, heap: Ints, parent: int, size: int) -> None:
    while 2 * parent + 1 < size:
        child, sibling = 2 * parent + 1, min(2 * parent + 2, size - 1)
        child += keys[heap[sibling]] < keys[heap[child]]
        if keys[heap[parent]] <= keys[heap[child]]:
            break
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@kernel
def select_weighted_indices(weights: Floats, uniforms: Floats) -> Ints:
    """Choose as ``sample.int(n, 1, prob = row) - 1`` for each row, given R's uniform numbers.

    R sorts the probabilities in descending order with heapsort, which decides the order of ties.
    """
    n = weights.shape[1]
    drawn, probabilities, order = np.empty(len(weights), np.intp), np.empty(n), np.empty(n, np.intp)
    for row in range(len(weights)):
        total = 0.0
        for i in range(n):
            total += weights[row, i]
        for i in range(n):
            probabilities[i], order[i] = weights[row, i] / total, i
        for parent in range(n // 2 - 1, -1, -1):
            _sift_down(probabilities, order, parent, n)
        for size in range(n - 1, 0, -1):
            order[0], order[size] = order[size], order[0]
            _sift_down(probabilities, order, np.intp(0), size)  # type: ignore[arg-type]
        rank, cumulative = 0, probabilities[order[0]]
        while rank < n - 1 and uniforms[row] > cumulative:
            rank += 1
            cumulative += probabilities[order[rank]]
        drawn[row] = order[rank]
    return drawn
