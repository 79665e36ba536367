"""The rescaling that keeps mice's cross-product matrices invertible."""

from collections.abc import Collection

import numpy as np

from ...data.arrays import get_true_indices
from ...data.scaling import Units, choose_units
from ...data.table import Table

# R's solve() stops at a condition number of 4.5e15, and a regression has only some of the rows.
_MAX_CONDITION_NUMBER = 1e14
_LARGE_MAGNITUDE = 1e3


def choose_mice_units(table: Table, fixed: Collection[int]) -> Units:
    """Return `choose_units`, also scaling down columns that would make X'X ill-conditioned."""
    units = choose_units(table, fixed)
    columns, magnitudes = table.columns, np.nan_to_num(np.abs(table.limits).max(axis=0, initial=0))
    large = {
        j: table.observed(j)
        for j in get_true_indices(magnitudes > _LARGE_MAGNITUDE)
        if columns[j].is_number and j not in fixed and columns[j].position not in units.changes
    }
    large = {j: values for j, values in large.items() if 0 < np.ptp(values) < 1e100}
    if not large or max(
        np.mean(x**2) for x in large.values()
    ) < _MAX_CONDITION_NUMBER * _estimate_min_eigenvalue(table):
        return units
    powers = {columns[j].position: (0.0, -round(np.log2(x.std()))) for j, x in large.items()}
    return Units(units.changes | powers)


def scale_to_unit_variance(units: Units, table: Table, columns: Collection[int]) -> Units:
    """Return `units`, with `columns` scaled down to a standard deviation of about 1."""
    deviations = {
        table.columns[j].position: table.observed(j).std()
        for j in columns
        if table.columns[j].is_number and table.missing_counts[j] < len(table)
    }
    powers = {
        p: (0.0, -round(np.log2(deviation)))
        for p, deviation in deviations.items()
        if 2 < deviation < np.inf
    }
    return Units(powers | units.changes)


def _estimate_min_eigenvalue(table: Table) -> float:
    """Approximate the smallest eigenvalue of the dummies' mean cross-product matrix."""
    minimum = 1.0
    for j, column in enumerate(table.columns):
        if not column.is_number and len(codes := table.observed(j).astype(np.intp)):
            fractions = np.bincount(codes) / len(codes)
            reference, *others = fractions[fractions > 0]
            # The reference level is the intercept minus all the dummies.
            minimum = min(minimum, reference / (len(others) + 1), *others)
    return minimum
