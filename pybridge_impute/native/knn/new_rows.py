"""Nearest-neighbour values for rows that were not in the training data."""

from dataclasses import dataclass

import numpy as np

from ...data.arrays import Floats, Ints, Keys
from ...data.table import Table
from ..jit import allow_interrupts
from ..row_random import draw_row_uniforms
from .space import GowerSpace, build_target_space
from .spec import KNNSettings
from .votes import aggregate_neighbours, compute_weights, replace_infinite_weights


@dataclass(frozen=True, eq=False)
class NeighbourRows:
    """Imputes each new row independently, with only the training rows as donors.

    Attributes
    ----------
    table : Table
        The training data before imputation, which provides the donors and the scales.
    completed : ndarray
        The training values after imputation.
    settings : KNNSettings
        Its targets are all the columns that may need filling.
    """

    table: Table
    completed: Floats
    settings: KNNSettings

    @allow_interrupts()
    def fill(self, rows: Floats, keys: Keys) -> Floats:
        """Return a copy of `rows` with the targets imputed. `keys` seed each row's draws."""
        table, settings = self.table, self.settings
        filled = np.array(rows, dtype=np.float64, order="F")
        space = GowerSpace(table, settings)
        queries = space.compute_coordinates(filled)
        for target in settings.targets:
            missing = np.isnan(filled[:, target]).nonzero()[0]
            if len(missing) and table.missing_counts[target] < len(table):
                values, target_space, points = table.values[:, target], space, queries
                if target in settings.own_distance or target in settings.donors:
                    target_space, included_rows = build_target_space(
                        table, self._get_values_before(target), settings, target
                    )
                    points = target_space.compute_coordinates(
                        filled if settings.use_imputed_dist else rows
                    )
                    values = values[included_rows]
                donors = (~np.isnan(values)).nonzero()[0]
                k = min(settings.k, len(donors))
                neighbours, distances = target_space.find_nearest(
                    target, donors, points, missing, k
                )
                filled[missing, target] = aggregate_neighbours(
                    table.columns[target],
                    values[neighbours],
                    replace_infinite_weights(compute_weights(distances, settings)),
                    settings,
                    _RowKeySource(keys[missing], target),
                )
            if settings.use_imputed_dist:
                if table.missing_counts[target]:
                    space.update(target, self.completed[:, target])
                space.write_coordinates(queries, target, filled[:, target])
        return filled

    def _get_values_before(self, target: int) -> Floats:
        """Return the training values that enter the distance when `target` is imputed."""
        values, targets = self.table.values.copy(order="F"), self.settings.targets
        if self.settings.use_imputed_dist:
            earlier = list(targets[: targets.index(target)])
            values[:, earlier] = self.completed[:, earlier]
        return values


@dataclass
class _RowKeySource:
    keys: Keys
    draw: int

    def draw_uniforms(self) -> Floats:
        return draw_row_uniforms(self.keys, self.draw)

    def select_max(self, scores: Floats, counts: Ints) -> Ints:
        cumulative_ties = (scores == scores.max(axis=1, keepdims=True)).cumsum(axis=1)
        selected: Ints = (
            cumulative_ties > self.draw_uniforms()[:, None] * cumulative_ties[:, -1:]
        ).argmax(1)
        return selected
