"""Nearest-neighbour imputation that reproduces ``VIM::kNN``, for training rows and new rows."""

from dataclasses import dataclass

import numpy as np

from ...common import progress
from ...data.arrays import Floats, Ints
from ...data.table import Table
from ..draws import draw_distinct_indices
from ..jit import allow_interrupts, kernel
from ..state import State
from ..stream import RStream
from .space import build_target_space
from .spec import KNNSettings
from .totals import create_space
from .votes import aggregate_neighbours, compute_weights


@allow_interrupts()
def impute(table: Table, settings: KNNSettings, stream: RStream) -> dict[int, Floats]:
    """Impute the targets in order, and advance `stream` as R would.

    Returns each target's imputed values, in row order. They are NaN where VIM gives none: in
    a column with no observed value, and for a mean weighted by distances that are all 1 or more.
    """
    default_space, cells = create_space(table, settings), {}
    custom_targets = {*settings.own_distance, *settings.donors}
    current = table.values.copy(order="F") if custom_targets else table.values
    pairs = table.missing_counts * (len(table) - table.missing_counts)
    pairs_before = np.append(0, pairs[list(settings.targets)].cumsum())
    for index, target in enumerate(settings.targets):
        progress.report_progress(pairs_before[index], max(pairs_before[-1], 1))
        space, values = default_space, table.values[:, target]
        if target in custom_targets:
            space, included_rows = build_target_space(table, current, settings, target)
            values = values[included_rows]
        missing = np.isnan(values)
        rows, donors = missing.nonzero()[0], (~missing).nonzero()[0]
        if not len(rows) or not len(donors):
            cells[target] = values[rows]
            continue
        neighbours, distances = space.find_nearest(target, donors, space.points, rows, settings.k)
        weights, random_source = (
            compute_weights(distances, settings),
            _StreamSource(stream, len(rows)),
        )
        cells[target] = aggregate_neighbours(
            table.columns[target], values[neighbours], weights, settings, random_source
        )
        if settings.use_imputed_dist:
            filled = table.values[:, target].copy()
            filled[table.missing[:, target]] = cells[target]
            default_space.update(target, filled)
            if custom_targets:
                current[:, target] = filled
    return cells


@dataclass
class _StreamSource:
    stream: RStream
    rows: int

    def draw_uniforms(self) -> Floats:
        return self.stream.uniform(self.rows)

    def select_max(self, scores: Floats, counts: Ints) -> Ints:
        return _select_max_after_shuffle(self.stream.state, scores, counts)


@kernel
def _select_max_after_shuffle(state: State, scores: Floats, counts: Ints) -> Ints:
    selected = np.zeros(len(scores), np.intp)
    for row in range(len(scores)):
        if counts[row] > 1:
            best = -1.0
            for index in draw_distinct_indices(state, counts[row], counts[row]):
                if scores[row, index] > best:
                    selected[row], best = index, scores[row, index]
    return selected
