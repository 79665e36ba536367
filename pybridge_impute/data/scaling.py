"""Standardization of numeric columns, and exact rescaling of columns with extreme units."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from .arrays import Floats, Mask, compute_mean_and_sd, get_true_indices
from .table import Column, Table

# mice drops predictors with a variance under 1e-4. The variance among the rows of one regression
# can be lower than the column's, hence the margin.
_MIN_SPREAD = 0.02
# A cross-product matrix cannot be inverted from a condition number of about 4e15.
_MAX_CONDITION_NUMBER = 1e14
_LARGE_MAGNITUDE = 1e3


@dataclass(frozen=True, eq=False)
class Scaler:
    """Standardizes columns to mean 0 and SD 1. ``Scaler(**scaler.get_state())`` is a copy.

    Attributes
    ----------
    centre, scale : ndarray, one for each column
        A constant column has its value and 1. An empty or unselected one has 0 and 1.
    varies : ndarray of bool
        Whether `scale` is the column's standard deviation.
    """

    centre: Floats
    scale: Floats
    varies: Mask

    @classmethod
    def from_values(cls, values: Floats, column_mask: Mask | bool = True, *, ddof: int = 1) -> Self:
        """Compute the mean and SD of the columns in `column_mask`, ignoring missing values."""
        column_count = values.shape[1]
        centre, scale, varies = (
            np.zeros(column_count),
            np.ones(column_count),
            np.zeros(column_count, dtype=bool),
        )
        for j in get_true_indices(np.broadcast_to(column_mask, column_count)):
            if len(observed := values[~np.isnan(values[:, j]), j]):
                centre[j], varies[j] = observed[0], observed.min() < observed.max()
            if varies[j]:
                # Squares of very small or large numbers would underflow or overflow.
                magnitude = np.abs(observed).max()
                mean, spread = compute_mean_and_sd(observed / magnitude, ddof=ddof)
                centre[j], scale[j] = magnitude * mean, magnitude * spread
        return cls(centre, scale, varies)

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """Compute the mean and SD of the numeric columns. Category codes are not scaled."""
        return cls.from_values(
            table.values, np.array([c.is_number for c in table.columns], dtype=bool)
        )

    def apply(self, values: Floats) -> Floats:
        return (values - self.centre) / self.scale

    def restore(self, values: Floats) -> Floats:
        return values * self.scale + self.centre

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass(frozen=True)
class Units:
    """For a column's position, the ``(shift, power)`` in ``(x - shift) * 2**power``.

    Both steps are exact in floating point, so a donor's value is restored bit for bit.
    """

    changes: dict[int, tuple[float, int]] = field(default_factory=dict)

    def get_change(self, column: Column) -> tuple[float, int]:
        return self.changes.get(column.position, (0.0, 0))

    def apply(self, table: Table) -> Table:
        """Return a table in the new units."""
        if not self.changes:
            return table
        values, columns = table.values.copy(order="F"), list(table.columns)
        for j, column in enumerate(columns):
            if column.position in self.changes:
                shift, power = self.get_change(column)
                values[:, j] = np.ldexp(values[:, j] - shift, power)
                columns[j] = replace(column, kind="numeric")
        return Table(values, tuple(columns))

    def restore(self, values: Floats, column: Column) -> Floats:
        """Return one column's values in the user's units."""
        shift, power = self.get_change(column)
        return np.ldexp(values, -power) + shift if column.position in self.changes else values


def choose_units(table: Table, fixed: Iterable[int] = ()) -> Units:
    """Choose units for the columns, other than `fixed`, that are too small or large to regress."""
    moments = {}
    for j in set(range(len(table.columns))).difference(fixed):
        low, high = table.limits[:, j].tolist()
        if table.columns[j].is_number and low < high and (magnitude := max(-low, high)) < np.inf:
            mean, spread = compute_mean_and_sd(table.observed(j) / magnitude)
            moments[j] = (low, high, magnitude * spread, magnitude * math.hypot(mean, spread))
    if not moments:
        return Units()
    _, _, spreads, magnitudes = np.array(list(moments.values())).T
    root_condition = (
        np.log(max(magnitudes.max(), 1)) + np.log(np.maximum(magnitudes, 1) / spreads).max()
    )
    is_singular = max(root_condition, np.log(magnitudes.max())) > np.log(_MAX_CONDITION_NUMBER) / 2
    changes = {}
    for j, (low, high, spread, magnitude) in sorted(moments.items()):
        # Subtracting a number within a factor of two is exact.
        needs_shift = magnitude > _LARGE_MAGNITUDE * spread and (
            high <= 2 * low if low > 0 else low >= 2 * high
        )
        if spread < _MIN_SPREAD or (is_singular and (needs_shift or magnitude > _LARGE_MAGNITUDE)):
            power = -int(np.round(np.log2(spread)))
            changes[table.columns[j].position] = (float(low) if needs_shift else 0.0, power)
    return Units(changes)
