"""Nearest neighbours in a wide table, from running distances between all pairs of rows.

A search costs time in proportion to the column count, so one search for each column is quadratic.
Updating the totals after each column is linear. Their rounding errors differ from VIM's, so they
decide only for the rows whose neighbours are further apart than those errors.
"""

import numpy as np

from ...data.arrays import Floats, Ints
from ...data.table import Table
from .space import GowerSpace
from .spec import KNNSettings

# With fewer columns a search is quicker than an update of the totals.
_MIN_COLUMN_COUNT, _MIN_COLUMNS_PER_ROW = 200, 4


def create_space(table: Table, settings: KNNSettings) -> GowerSpace:
    """Return the space whose searches are quickest for the table's shape."""
    is_wide = len(settings.distance) >= max(_MIN_COLUMN_COUNT, _MIN_COLUMNS_PER_ROW * len(table))
    # Weights need the distances to the last bit.
    return (WideSpace if is_wide and not settings.weight_dist else GowerSpace)(table, settings)


class WideSpace(GowerSpace):
    """A space that finds the same neighbours among its own points, but gives NaN as distances."""

    def __init__(self, table: Table, settings: KNNSettings) -> None:
        self._totals, self._added = np.zeros((len(table), len(table))), set[int]()
        self._error_bound = 0.0
        super().__init__(table, settings)

    def update(self, column: int, values: Floats) -> None:
        if column not in self.axis_by_column:
            return
        with np.errstate(all="ignore"):  # A bound that is not finite selects the exact search.
            if column in self._added:
                self._totals -= self.compute_terms(column)
            super().update(column, values)
            self._totals += self.compute_terms(column)
        self._added.add(column)
        # This covers the rounding of these sums. `find_nearest` adds that of VIM's sum.
        self._error_bound += 16 * np.finfo(float).eps * self._totals.max()

    def find_nearest(
        self, target: int, donors: Ints, queries: Floats, rows: Ints, k: int
    ) -> tuple[Ints, Floats]:
        if len(donors) < k or not np.isfinite(self._error_bound):
            return super().find_nearest(target, donors, queries, rows, k)
        totals = self._totals[rows]
        if target in self.axis_by_column:
            totals -= self.compute_terms(target, rows)
        totals = totals[:, donors]
        order = totals.argsort(axis=1)[:, : k + 1]
        nearest = np.take_along_axis(totals, order, axis=1)
        neighbours, distances = donors[order[:, :k]], np.full((len(rows), k), np.nan)
        tolerance = (
            self._error_bound + 16 * np.finfo(float).eps * len(self.axis_by_column) * totals.max()
        )
        if (is_tied := (np.diff(nearest, axis=1) <= tolerance).any(axis=1)).any():
            is_near = totals[is_tied] <= nearest[is_tied, k - 1 : k] + tolerance
            neighbours[is_tied], _ = super().find_nearest(
                target, donors[is_near.any(axis=0)], queries, rows[is_tied], k
            )
        return neighbours, distances
