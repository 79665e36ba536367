"""The rows of a table as points under VIM's form of Gower's distance.

Numbers are divided by their spread. A missing coordinate is set to the maximum plus one
(Kowarik and Templ, 2016, describe the distance).
"""

from dataclasses import replace

import numpy as np

from ...data.arrays import Floats, Ints
from ...data.table import Column, Table
from .search import NOMINAL, NUMBER, ORDERED, Metric, find_nearest_donors
from .spec import KNNSettings


def _get_axis_kind(column: Column) -> int:
    return NUMBER if column.is_number else ORDERED if column.kind == "ordered" else NOMINAL


def _compute_iqr(values: Floats) -> float:
    # numpy's quantile interpolates by another formula, which differs from R's in the last bit.
    ordered = np.sort(values[~np.isnan(values)])
    quartiles = []
    for probability in (0.25, 0.75):
        below, fraction = divmod((len(ordered) - 1) * probability, 1)
        low, high = ordered[int(below)], ordered[int(below) + (fraction > 0)]
        quartiles.append(low if low == high else (1 - fraction) * low + fraction * high)
    return float(quartiles[1] - quartiles[0])


class GowerSpace:
    """The coordinates of a table's rows, with an axis for each distance column."""

    def __init__(self, table: Table, settings: KNNSettings) -> None:
        self._settings = settings
        weights = dict(zip(settings.distance, settings.weights, strict=True))
        self._columns = sorted(weights, key=lambda j: (_get_axis_kind(table.columns[j]), j))
        self.axis_by_column = {column: axis for axis, column in enumerate(self._columns)}
        schema = [table.columns[j] for j in self._columns]
        self._kinds = np.array([_get_axis_kind(column) for column in schema], dtype=np.intp)
        self._weights = np.array([weights[j] for j in self._columns], dtype=np.float64)
        self._levels = np.array([len(column.levels) for column in schema], dtype=np.float64)
        self._longest_steps = np.where(self._kinds == ORDERED, self._levels - 1, 1.0)
        self._units, self._low, self._missing_coordinates = np.empty((3, len(schema)))
        self.points = np.empty((len(schema), len(table)))
        for column in self._columns:
            self.update(column, table.values[:, column])

    def update(self, column: int, values: Floats) -> None:
        """Replace a column's values, and recompute its spread and its coordinate for NaN."""
        if (axis := self.axis_by_column.get(column)) is None:
            return
        low, high, unit = float(np.fmin.reduce(values)), float(np.fmax.reduce(values)), 1.0
        if self._kinds[axis] == NOMINAL:
            # The coordinate for NaN must differ from every code, including those only in new rows.
            low, high = 0.0, self._levels[axis]
        elif np.isnan(low):
            low = high = 0.0
        elif self._kinds[axis] == NUMBER:
            by_range = self._settings.method_stand == "range"
            unit = (high - low if by_range else _compute_iqr(values)) or 1.0
        self._units[axis], self._low[axis] = unit, low / unit
        self._missing_coordinates[axis] = high / unit + 1
        self.write_coordinates(self.points, column, values)

    def write_coordinates(self, points: Floats, column: int, values: Floats) -> None:
        """Write the coordinates of a column's values into `points`."""
        if (axis := self.axis_by_column.get(column)) is not None:
            coordinates = np.divide(values, self._units[axis], out=points[axis])
            coordinates[np.isnan(values)] = self._missing_coordinates[axis]

    def compute_coordinates(self, rows: Floats) -> Floats:
        """Return the coordinates of other rows."""
        points = np.empty((len(self._columns), len(rows)))
        for column in self._columns:
            self.write_coordinates(points, column, rows[:, column])
        return points

    def compute_terms(self, column: int, rows: Ints | slice = slice(None)) -> Floats:
        """Return a column's term in the weighted sum of lengths from `rows` to every point."""
        axis = self.axis_by_column[column]
        lengths: Floats = np.abs(self.points[axis, rows, np.newaxis] - self.points[axis])
        if self._kinds[axis] == NOMINAL:
            np.sign(lengths, out=lengths)
        lengths *= self._weights[axis] / self._longest_steps[axis]
        return lengths

    def find_nearest(
        self, target: int, donors: Ints, queries: Floats, rows: Ints, k: int
    ) -> tuple[Ints, Floats]:
        """Return the `k` nearest donors and their distances, excluding the axis of `target`."""
        axes = np.flatnonzero(np.arange(len(self._columns)) != self.axis_by_column.get(target, -1))
        weights = self._weights[axes]
        metric = Metric(
            axes,
            self._kinds[axes],
            weights,
            self._longest_steps[axes],
            self._low[axes],
            self._missing_coordinates[axes],
            float(weights.cumsum()[-1]) if len(axes) else 0.0,
        )
        return find_nearest_donors(self.points, donors, queries, rows, metric, k)


def build_target_space(
    table: Table, current: Floats, settings: KNNSettings, target: int
) -> tuple[GowerSpace, Ints]:
    """Return the space and row indices for a target with custom distance columns or donors.

    VIM computes the spreads from donors and recipients only. `current` has the values so far.
    """
    missing, weights = table.missing[:, target], settings.get_weights(target)
    rows = np.flatnonzero(settings.donors.get(target, ~missing) | missing)
    target_settings = replace(settings, distance=tuple(weights), weights=tuple(weights.values()))
    return GowerSpace(table.with_values(current[rows]), target_settings), rows
