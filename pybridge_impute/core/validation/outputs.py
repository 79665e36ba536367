"""Validation of a method's output: completeness, category codes, ranges and binary columns."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from ...common.formatting import format_count
from ...data.arrays import Floats, get_true_indices
from ...data.table import Column, Table
from ...errors import DataError
from ..imputed_table import Cells
from ..task import Fill, Job
from .inputs import clip_to_bounds

# A category is overrepresented if it is rare among the observed values, and its fraction of the
# imputed values exceeds both an absolute threshold and a multiple of its observed fraction.
_MAX_RARE_FRACTION = 0.02
_MIN_IMPUTED_FRACTION = 0.1
_MIN_FRACTION_RATIO = 10

_MIN_OBSERVED_COUNT = 5  # With fewer values, 0 and 1 may be two points of a wider scale.


def extract_imputed_cells(job: Job, fill: Fill, schema: Mapping[int, Column]) -> dict[int, Cells]:
    """Return the requested cells in the user's units. Reject a `fill` that omits any of them."""
    cells, incomplete = {}, []
    required = job.wanted if fill.left is None else job.wanted & ~fill.left
    for j in get_true_indices(required.any(axis=0)):
        column = schema[job.table.columns[j].position]
        rows = np.flatnonzero(job.table.missing[:, j])
        values = np.atleast_2d(fill.cells.get(j, np.full(len(rows), np.nan)))
        is_requested = required[rows, j]
        is_filled = is_requested & np.isfinite(values).all(axis=0)
        if not is_filled.all():
            rows, values = rows[is_filled], values[:, is_filled]
        if len(rows) < is_requested.sum():
            incomplete.append(j)
        if len(rows):
            values = convert_to_user_units(job, column, values)
            cells[column.position] = Cells(column, rows, values)
    if incomplete:
        job.notes.refuse(
            f"The method left missing values in {job.names(incomplete)}.",
            "Choose another method for these columns, or name them in never_impute.",
            code="values_stay_missing",
            columns=job.table.labels(incomplete),
        )
    return cells


def convert_to_user_units(job: Job, column: Column, values: Floats) -> Floats:
    """Convert imputed values to the user's units and bounds. Reject invalid category codes."""
    if column.is_number:
        values = clip_to_bounds(job.bounds, column, job.units.restore(values, column))
        if column.position in job.binary:
            return np.where(np.isnan(values), np.nan, values > job.binary[column.position])
        return values
    if len(invalid := values[(values < 0) | (values >= len(column.levels)) | (values % 1 > 0)]):
        raise DataError(
            f"The method imputed {invalid[0]:g} in {column.label!r}, whose categories have the "
            f"integer codes 0 to {len(column.levels) - 1}. The method must return "
            "one of those where a "
            "column's is_number is False."
        )
    return values


def check_plausibility(job: Job, cells: Mapping[int, Cells]) -> None:
    """Add notes on imputed values that are implausible. `job` is in the user's units."""
    outside, fractional = {}, []
    for j, column in enumerate(job.table.columns):
        if column.position not in cells:
            continue
        imputed = cells[column.position].values
        if job.table.missing[:, j].all():
            continue
        if is_binary(job.table, j) and (imputed % 1 > 0).any():
            fractional.append(j)
        if not column.is_number:
            _warn_overrepresented(job, column, job.table.observed(j), imputed)
        elif column.position not in job.bounds:
            low, high = job.table.limits[:, j]
            tolerance = 1e-9 * max(-low, high)  # A mean of equal numbers can miss their last bit.
            if outside_count := int(
                ((imputed < low - tolerance) | (imputed > high + tolerance)).sum()
            ):
                count_text = f"{outside_count:,} of {imputed.size:,}"
                outside[j] = f"{count_text} in {column.label!r} ({low:g} to {high:g})"
    if fractional:
        job.notes.remark(
            f"Only 0 and 1 are observed in {job.names(fractional)}, but the method imputes numeric "
            "columns with fractions. To impute 0 or 1, name the columns in `categorical`.",
            code="fractional_binary",
            columns=job.table.labels(fractional),
        )
    if outside:
        ranges = ", ".join([*outside.values()][:8])
        suffix = (
            f" and more in {format_count(len(outside) - 8, 'column')}" if len(outside) > 8 else ""
        )
        job.notes.remark(
            f"Some imputed values lie outside the observed range: {ranges}{suffix}. "
            "Cutting them off biases estimates; where they are impossible, set bounds.",
            code="outside_observed_range",
            columns=job.table.labels(outside),
        )


def _warn_overrepresented(job: Job, column: Column, observed: Floats, imputed: Floats) -> None:
    observed_fraction, imputed_fraction = (
        np.bincount(codes.ravel().astype(np.intp), minlength=len(column.levels)) / codes.size
        for codes in (observed, imputed)
    )
    if imputed_fraction.argmax() == observed_fraction.argmax():
        imputed_fraction[observed_fraction.argmax()] = (
            0  # Among many categories, even the most common can be rare.
        )
    # Fewer than five cells per imputation could be due to chance.
    threshold = max(_MIN_IMPUTED_FRACTION, 5 / imputed.shape[1])
    for code in get_true_indices(
        (observed_fraction < _MAX_RARE_FRACTION)
        & (imputed_fraction >= threshold)
        & (imputed_fraction > _MIN_FRACTION_RATIO * observed_fraction)
    ):
        job.notes.caution(
            f"{column.levels[code]!r} is {observed_fraction[code]:.1%} of the observed values of "
            f"{column.label!r}, but {imputed_fraction[code]:.0%} of the imputed "
            "ones. Unless the other "
            "columns explain that, merge it with another category or choose another method.",
            code="rare_category_overrepresented",
            columns=[column.label],
        )


def is_binary(table: Table, index: int) -> bool:
    """Return whether the column at `index` is numeric, with the observed values 0 and 1."""
    if not table.columns[index].is_number or table.limits[:, index].tolist() != [0, 1]:
        return False
    observed = table.observed(index)
    return len(observed) >= _MIN_OBSERVED_COUNT and not (observed % 1).any()


def get_thresholds(table: Table, *, draws: bool) -> dict[int, float]:
    """Return, by position, the value above which each binary column is rounded to 1.

    A prediction is rounded at 0.5. For a normal draw that would bias the proportion of ones, so
    the threshold is the quantile of the column's normal approximation that preserves it.
    """
    thresholds = {}
    for index, column in enumerate(table.columns):
        if is_binary(table, index):
            mean = table.observed(index).mean() if draws else 0.5
            thresholds[column.position] = float(mean - ndtri(mean) * np.sqrt(mean * (1 - mean)))
    return thresholds


def round_draws(job: Job, fill: Fill) -> Fill:
    """Round the largest draws of each binary column to 1, preserving each imputation's sum."""
    cells = dict(fill.cells)
    for index, values in fill.cells.items():
        if job.table.columns[index].position in job.binary:
            ranks = np.argsort(np.argsort(-values, axis=-1), axis=-1)
            positive_count = np.nansum(values, axis=-1, keepdims=True).round()
            cells[index] = np.where(np.isnan(values), np.nan, ranks < positive_count)
    return replace(fill, cells=cells)
