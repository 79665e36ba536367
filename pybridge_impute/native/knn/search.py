"""Exact nearest neighbours under Gower's distance, in memory linear in the rows.

Every donor is first scored in short integers, which vectorize well. The rounding error of a score
is bounded, so few donors can be among the nearest, and only their exact distances are computed.

Coordinates are laid out as (axis, row).
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...data.arrays import Floats, Ints
from ..jit import inline_kernel, kernel
from ..threads import map_chunks

Steps = NDArray[np.unsignedinteger[Any]]
Grid = np.dtype[np.unsignedinteger[Any]]

NUMBER, NOMINAL, ORDERED = range(3)

_COARSE, _FINE = np.dtype(np.uint16), np.dtype(np.uint32)
_LARGE_PAIR_COUNT = (
    1_000_000  # row pairs above which donors are deduplicated and the coarse grid is tried
)
_AXES_PER_PASS = 4
_QUERIES_PER_TILE, _TILE_BYTES = 8, 4096  # the scores computed together, sized to fit the cache
_CHUNK_COST = 100_000_000  # coordinate comparisons in one chunk


class Metric(NamedTuple):
    """The terms of a distance, in the order in which they are added up."""

    axes: Ints
    kinds: Ints
    weights: Floats
    longest_steps: Floats  # for ordered axes, the number of levels minus one
    low: Floats  # bounds on the donors' coordinates
    high: Floats
    total_weight: float


class QuantizedDonors(NamedTuple):
    """The donors on an integer grid, with a slot for each term of the distance."""

    rows: Ints
    steps: Steps  # (slot, donor); slots that measure a length come first
    start: Steps  # each donor's score before any axis is compared
    slots: Ints
    lengths: int  # how many slots measure a length
    scale: Floats  # grid steps for a unit of length, or for a mismatch
    lanes: int


def find_nearest_donors(
    points: Floats, donors: Ints, queries: Floats, rows: Ints, metric: Metric, k: int
) -> tuple[Ints, Floats]:
    """Return the `k` nearest of the `donors` among `points` for the given `rows` of `queries`.

    Both results have shape (len(rows), k), nearest first. The earlier donor wins a tie. If there
    are too few donors, the rest are the first donor at an infinite distance, as in VIM.
    """
    neighbours = np.full((len(rows), k), donors[0])
    distances = np.full((len(rows), k), np.inf)

    def search(screen: QuantizedDonors, chunk: slice) -> int:
        outputs = neighbours[chunk], distances[chunk]
        return _search(points, screen, queries, rows[chunk], metric, *outputs)

    screen = None
    if len(rows) * len(donors) > _LARGE_PAIR_COUNT:
        donors = _drop_excess_duplicates(points, donors, metric.axes, k)
        # The coarse grid is twice as fast, unless outliers or many axes leave too many candidates.
        if (metric.high[metric.kinds == NOMINAL] < np.iinfo(_COARSE).max).all():
            coarse = _quantize_donors(points, donors, metric, k, _COARSE)
            if search(coarse, slice(_QUERIES_PER_TILE)) < _QUERIES_PER_TILE * (
                2 * k + len(donors) / 100
            ):
                screen = coarse
            neighbours[:_QUERIES_PER_TILE], distances[:_QUERIES_PER_TILE] = donors[0], np.inf
    screen = screen or _quantize_donors(points, donors, metric, k, _FINE)
    tiles = 1 + _CHUNK_COST // (_QUERIES_PER_TILE * (screen.steps.size + len(donors)))
    map_chunks(partial(search, screen), len(rows), _QUERIES_PER_TILE * tiles)
    return neighbours, distances


@kernel
def _drop_excess_duplicates(points: Floats, donors: Ints, axes: Ints, k: int) -> Ints:
    # Of equal donors only the first k can be chosen, and the rest would all pass the screen.
    hashes = np.zeros(points.shape[1], np.uint64)
    for axis in axes:
        bits = points[axis].view(np.uint64)
        for row in range(len(bits)):
            mixed = (hashes[row] ^ bits[row]) * np.uint64(0x9E3779B97F4A7C15)
            hashes[row] = mixed ^ (mixed >> np.uint64(29))
    buckets = 2 * len(donors) + 1
    representatives, copy_counts = np.zeros(buckets, np.intp), np.zeros(buckets, np.intp)
    kept, count = np.empty(len(donors), np.intp), 0
    for row in donors:
        bucket = hashes[row] % np.uint64(buckets)
        if copy_counts[bucket] == 0:
            representatives[bucket] = row
        is_duplicate = hashes[representatives[bucket]] == hashes[row]
        if is_duplicate and copy_counts[bucket]:
            for axis in axes:
                is_duplicate &= points[axis, row] == points[axis, representatives[bucket]]
        copy_counts[bucket] += is_duplicate
        if not is_duplicate or copy_counts[bucket] <= k:
            kept[count] = row
            count += 1
    return kept[:count]


@kernel
def _allocate_aligned(row_count: int, length: int, grid: Grid) -> Steps:
    # Vector loads that straddle cache lines would double the time of a search.
    memory = np.zeros(row_count * length + 64, grid)
    skip = (64 - np.intp(memory.ctypes.data) % 64) // memory.itemsize
    return memory[skip : skip + row_count * length].reshape(row_count, length)


@kernel
def _quantize_donors(
    points: Floats, donors: Ints, metric: Metric, k: int, grid: Grid
) -> QuantizedDonors:
    terms, low, high = len(metric.axes), metric.low, metric.high
    slots, scale, max_distance, lengths = np.empty(terms, np.intp), np.empty(terms), 0.0, 0
    for term in range(terms):
        scale[term] = metric.weights[term] / metric.longest_steps[term]
        if metric.kinds[term] == NOMINAL:
            max_distance += scale[term]
        else:
            max_distance += scale[term] * (high[term] - low[term])
            slots[term] = lengths
            lengths += 1
    lengths = filled = -(-lengths // _AXES_PER_PASS) * _AXES_PER_PASS
    max_score = min(np.iinfo(grid).max, 2**31) - 2
    for term in range(terms):
        # With no usable scale all scores are zero, and every donor is checked in full.
        scale[term] = scale[term] / max_distance * max_score if 0 < max_distance < np.inf else 0.0
        if metric.kinds[term] == NOMINAL:
            slots[term] = filled
            filled += 1

    lanes = 64 * (1 + (k + int(np.sqrt(len(donors)))) // 64)
    buffer = _allocate_aligned(filled + 1, -(-len(donors) // lanes) * lanes, grid)
    steps, start = buffer[:filled], buffer[filled]
    for term in range(terms):
        source, slot = points[metric.axes[term]], steps[slots[term]]
        if metric.kinds[term] == NOMINAL:
            for i in range(len(donors)):
                slot[i] = np.int32(source[np.uintp(donors[i])])
        elif scale[term] > 0:
            minimum, factor = low[term], scale[term]
            for i in range(len(donors)):
                slot[i] = np.int32((source[np.uintp(donors[i])] - minimum) * factor)
            for i in range(len(donors)):
                start[i] += slot[i]
    for i in range(len(donors)):
        start[i] = -np.int64(start[i] >> 1)  # underflows, and wraps back as the score accumulates
    return QuantizedDonors(donors, steps, start, slots, lengths, scale, lanes)


@inline_kernel
def _add_lengths(
    scores: Steps, steps: Steps, rounded: Steps, q: int, slot: int, first: int, last: int
) -> None:
    # Adds four axes to the scores of two queries, as |a - b| / 2 = max(a, b) - a / 2 - b / 2. The
    # donor's half is in its starting score, and the query's half is the same for all donors.
    a, b = steps[slot, first:], steps[slot + 1, first:]
    c, d = steps[slot + 2, first:], steps[slot + 3, first:]
    x, y, query_x, query_y = (
        scores[q, first:last],
        scores[q + 1, first:],
        rounded[q],
        rounded[q + 1],
    )
    xa, xb, xc, xd = query_x[slot], query_x[slot + 1], query_x[slot + 2], query_x[slot + 3]
    ya, yb, yc, yd = query_y[slot], query_y[slot + 1], query_y[slot + 2], query_y[slot + 3]
    for i in range(len(x)):
        ai, bi, ci, di = a[i], b[i], c[i], d[i]
        x[i] += max(ai, xa) + max(bi, xb) + max(ci, xc) + max(di, xd)
        y[i] += max(ai, ya) + max(bi, yb) + max(ci, yc) + max(di, yd)


@inline_kernel
def _add_mismatches(scores: Steps, codes: Steps, code: int, cost: int) -> None:
    for i in range(len(scores)):
        scores[i] += cost * (codes[i] != code)


@inline_kernel
def _compute_kth_score_bound(scores: Steps, minima: Steps, k: int) -> int:
    # Distribute the scores over lanes. The kth smallest lane minimum bounds the kth smallest score.
    lanes = len(minima)
    for lane in range(lanes):
        minima[lane] = scores[lane]
    for first in range(lanes, len(scores), lanes):
        stripe = scores[first : first + lanes]
        for lane in range(lanes):
            minima[lane] = min(minima[lane], stripe[lane])
    step, floor = minima.dtype.type, minima.dtype.type(0)
    while True:
        # Unsigned subtraction wraps the minima below `floor` to large values.
        increment, count_below = step(~step(0)), np.int32(0)
        for lane in range(lanes):
            increment = min(increment, step(minima[lane] - floor))
        bound = step(floor + increment)
        for lane in range(lanes):
            count_below = np.int32(count_below + (minima[lane] <= bound))
        if count_below >= k:
            return int(np.int64(bound))
        floor = step(bound + 1)


@inline_kernel
def _compute_distance(points: Floats, donor: int, query: Floats, metric: Metric) -> float:
    # The order of operations decides ties on discrete data, and gives VIM's last bit.
    axes, kinds, weights, longest_steps, _, _, total_weight = metric
    total = 0.0
    for term in range(len(axes)):
        length = abs(points[np.uintp(axes[term]), np.uintp(donor)] - query[term])
        if kinds[term] == NOMINAL:
            length = 1.0 if length else 0.0
        elif kinds[term] == ORDERED:
            length /= longest_steps[term]
        total += length * weights[term] / total_weight
    return total


@inline_kernel
def _insert(neighbours: Ints, distances: Floats, donor: int, distance: float) -> None:
    rank = len(neighbours)
    while rank and (
        distance < distances[rank - 1]
        or (distance == distances[rank - 1] and donor < neighbours[rank - 1])
    ):
        rank -= 1
        if rank + 1 < len(neighbours):
            neighbours[rank + 1], distances[rank + 1] = neighbours[rank], distances[rank]
        neighbours[rank], distances[rank] = donor, distance


@inline_kernel
def _compute_scores(
    scores: Steps, screen: QuantizedDonors, rounded: Steps, costs: Steps, count: int
) -> None:
    steps, width = screen.steps, _TILE_BYTES // scores.itemsize
    for first in range(0, len(screen.start), width):
        for q in range(count):
            part, start = scores[q, first : first + width], screen.start[first:]
            for i in range(len(part)):
                part[i] = start[i]
        for slot in range(0, screen.lengths, _AXES_PER_PASS):
            for q in range(0, count, 2):
                _add_lengths(scores, steps, rounded, q, slot, first, first + width)
        for slot in range(screen.lengths, len(steps)):
            for q in range(count):
                part = scores[q, first : first + width]
                _add_mismatches(part, steps[slot, first:], rounded[q, slot], costs[slot])


@kernel
def _search(
    points: Floats,
    screen: QuantizedDonors,
    queries: Floats,
    rows: Ints,
    metric: Metric,
    neighbours: Ints,
    distances: Floats,
) -> int:
    # Returns the number of distances that had to be computed in full.
    donors, steps, start, slots, _, scale, lanes = screen
    terms, grid, k, exact_count = len(slots), start.dtype, neighbours.shape[1], 0
    scores, minima = (
        _allocate_aligned(min(_QUERIES_PER_TILE, len(rows) + 1), len(start), grid),
        np.empty(lanes, grid),
    )
    exact, rounded = (
        np.empty((_QUERIES_PER_TILE, terms)),
        np.zeros((_QUERIES_PER_TILE, len(steps)), grid),
    )
    costs, candidates = np.zeros(len(steps), grid), np.empty(len(donors), np.intp)
    for tile in range(0, len(rows), _QUERIES_PER_TILE):
        count = min(_QUERIES_PER_TILE, len(rows) - tile)
        for q in range(count):
            for term in range(terms):
                value = exact[q, term] = queries[metric.axes[term], rows[tile + q]]
                slot, low, high = slots[term], metric.low[term], metric.high[term]
                if metric.kinds[term] == NOMINAL:
                    rounded[q, slot], costs[slot] = np.int64(value), np.int64(scale[term] / 2)
                elif scale[term] > 0:
                    # Clipping a query to the grid reduces all its distances by the same amount.
                    rounded[q, slot] = np.int32((min(max(value, low), high) - low) * scale[term])
        _compute_scores(scores, screen, rounded, costs, count)

        for q in range(count):
            scored, candidate_count = scores[q], 0
            scored[len(donors) :] = np.iinfo(grid).max
            # Rounding moves two scores apart by less than a step for each term and for the start.
            bound = _compute_kth_score_bound(scored, minima, k) + terms + 2
            for lane in range(lanes):
                if minima[lane] <= bound:
                    for i in range(lane, len(donors), lanes):
                        if scored[np.uintp(i)] <= bound:
                            candidates[candidate_count] = i
                            candidate_count += 1
            query, best, best_distances = exact[q], neighbours[tile + q], distances[tile + q]
            for i in range(candidate_count):
                donor = donors[candidates[i]]
                _insert(
                    best, best_distances, donor, _compute_distance(points, donor, query, metric)
                )
            exact_count += candidate_count
    return exact_count
