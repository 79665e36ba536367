"""Selection of the cells that may be masked, and application of a mask."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...common.notes import Notes
from ...core.validation.inputs import RealValues, build_job
from ...data.arrays import Mask
from ...data.frames import get_column_positions, replace_column_arrays
from ...data.identifiers import is_identifier
from ...data.roles import Columns, RoleOptions
from ...data.table import Table
from ...errors import DataError


@dataclass(frozen=True, eq=False)
class Candidates:
    """A table, and the role of each of its usable columns in masking.

    Attributes
    ----------
    frame : DataFrame
    table : Table
        The columns that a model can use. The other attributes follow its columns.
    maskable, informative : ndarray of bool
        Whether a column's cells may be hidden, and whether it may predict anything.
    inapplicable : ndarray of bool, shaped as the table
    notes : tuple of str
    """

    frame: pd.DataFrame
    table: Table
    maskable: Mask
    informative: Mask
    inapplicable: Mask
    notes: tuple[str, ...]

    @property
    def cells(self) -> Mask:
        """The cells that may be hidden."""
        return ~self.table.missing & ~self.inapplicable & self.maskable

    @property
    def places(self) -> list[int]:
        """The position in the frame of each of the table's columns."""
        return [column.position for column in self.table.columns]

    def find(self, names: Columns, parameter_name: str) -> Mask:
        """Return a mask of the table's columns in `names`, the value of `parameter_name`."""
        return _select_columns(self.frame, self.places, names, parameter_name)

    def hide(self, mask: Mask) -> pd.DataFrame:
        """Return a copy of the frame in which the cells of `mask` are missing."""
        arrays = {
            position: hide_rows(self.frame.iloc[:, position], rows)
            for position, rows in zip(self.places, mask.T, strict=True)
            if rows.any()
        }
        return replace_column_arrays(self.frame, arrays)


def find_candidates(
    frame: pd.DataFrame, columns: Columns, roles: RoleOptions, real_values: RealValues = None
) -> Candidates:
    """Find the maskable cells: by default, in all columns that are imputable and predictive."""
    notes = Notes()
    job = build_job(frame, roles.resolve(frame), notes, real_values=real_values)
    table = job.table
    column_positions = [column.position for column in table.columns]
    is_row_number = np.array(
        [c.is_number and is_identifier(frame.iloc[:, c.position]) for c in table.columns], bool
    )
    if columns is None:
        maskable = job.imputable & job.predictive & ~is_row_number
    else:
        maskable = _select_columns(frame, column_positions, columns, "columns")
        if len(not_imputable := np.flatnonzero(maskable & ~job.imputable)):
            raise DataError(
                f"columns names {job.names(not_imputable)}, which is never imputed. Remove it from "
                "columns or from never_impute."
            )
        is_row_number &= ~maskable
    if len(skipped := np.flatnonzero(is_row_number & job.predictive)):
        notes.remark(
            f"Not masked or scored, as row numbers or identifiers: {job.names(skipped)}. Name them "
            "in not_predictors to keep them from the imputers, or in columns to mask them.",
            code="identifiers_not_masked",
            columns=table.labels(skipped),
        )
    inapplicable = np.zeros(table.values.shape, dtype=bool)
    for j, position in enumerate(column_positions):
        inapplicable[:, j] = job.roles.not_applicable.get(position, False)
    informative = job.predictive & ~is_row_number
    return Candidates(frame, table, maskable, informative, inapplicable, tuple(notes.lines))


def _select_columns(
    frame: pd.DataFrame, column_positions: list[int], names: Columns, parameter_name: str
) -> Mask:
    selected_positions = get_column_positions(frame.columns, names, parameter_name)
    unusable: list[Hashable] = [
        frame.columns[position]
        for position in selected_positions
        if position not in column_positions
    ]
    if unusable:
        raise DataError(
            f"{parameter_name} names {format_list(unusable)}, which the imputers do not get: it is "
            "the outcome, or is empty, or holds dates, checkboxes, identifiers or free text. "
            "Remove it."
        )
    return np.isin(column_positions, selected_positions)


def hide_rows(series: pd.Series[Any], rows: Mask) -> Any:
    """Return a column's array with some rows missing, in a dtype that can hold them."""
    if isinstance(series.dtype, np.dtype | pd.SparseDtype):
        values = series.to_numpy()
        if values.dtype.kind in "fO":
            return np.where(rows, np.array(np.nan, values.dtype), values)
        array: Any = pd.array(values)
    else:
        array = series.array.copy()
    array[rows] = None
    return array
