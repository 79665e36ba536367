"""The columns of a formula in all completed tables, with each unchanged row stored once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ....core.engines import NeedsR
from ....core.result import Imputation
from ....data.arrays import Floats, Ints
from ....data.encode import TIMES, drop_unused_levels, encode_column, encode_like, get_content_type
from ....data.labels import format_as_r
from ....data.table import Column
from ....formula.parser import Expression
from ...validation.rows import check_parsed
from ..r_tables import check_categories, has_numeric_levels, uses_category_codes

# The encoded values of each column, by its position in the user's table.
type Rows = Mapping[int, Floats]


@dataclass(frozen=True, eq=False)
class CompletedRows:
    """The first completed table, followed by the rows of the others that have an imputed value.

    Attributes
    ----------
    columns, values : dict
        The schema and the encoded values of each column, by position.
    indices : ndarray of shape (m, row_count)
        For each imputation, the index in `values` of each row of its table.
    numerals : frozenset of int
        The categorical columns that count as numbers inside a function or comparison.
    """

    columns: dict[int, Column]
    values: dict[int, Floats]
    indices: Ints
    numerals: frozenset[int]

    @classmethod
    def from_expression(cls, imputation: Imputation, expression: Expression) -> Self:
        """Encode the columns that `expression` uses."""
        positions, row_count = expression.columns, len(imputation.data)
        labels = imputation.data.columns.tolist()
        check_parsed(imputation, [labels[position] for position in positions])
        is_imputed = np.zeros(row_count, dtype=bool)
        for position in imputation.cells.keys() & positions:
            is_imputed[imputation.cells[position].rows] = True
        imputed_rows = np.flatnonzero(is_imputed)
        sources = np.concatenate([np.arange(row_count), np.tile(imputed_rows, imputation.m - 1)])
        indices = np.tile(np.arange(row_count), (imputation.m, 1))
        indices[1:, imputed_rows] = np.arange(row_count, len(sources)).reshape(
            imputation.m - 1, len(imputed_rows)
        )
        columns, values, keeps_unused_levels = {}, {}, uses_category_codes(expression)
        for position in positions:
            stored, column = _encode_completed_column(imputation, position, sources, indices)
            if not keeps_unused_levels:
                stored, column = drop_unused_levels(stored, column)
            values[position], columns[position] = stored, column
        factors = [c for c in columns.values() if c.kind in ("nominal", "ordered")]
        check_categories(expression, [format_as_r(level) for c in factors for level in c.levels])
        numerals = frozenset(
            c.position for c in factors if has_numeric_levels(c.levels, imputation.verbatim)
        )
        return cls(columns, values, indices, numerals)


def _encode_completed_column(
    imputation: Imputation, position: int, sources: Ints, indices: Ints
) -> tuple[Floats, Column]:
    """Return the rows `sources` of a column, with each imputation's cells written at `indices`."""
    series, cells = imputation.data.iloc[:, position], imputation.cells.get(position)
    if (content := get_content_type(series)) in (*TIMES, "other"):
        raise NeedsR(f"the dtype {series.dtype} of {series.name!r} in a formula")
    column = cells.column if cells else imputation.schema.get(position)
    if content == "category" or column is None or column.is_number:
        observed, column = encode_column(series, position)
    else:
        observed = encode_like(series, column)
    values = observed[sources]
    if cells is None:
        return values, column
    imputed = cells.values
    if not cells.column.is_number:
        column = replace(column, levels=tuple(dict.fromkeys(column.levels + cells.column.levels)))
        codes = np.array([*map(column.codes.get, cells.column.levels), np.nan])
        imputed = codes[np.nan_to_num(imputed, nan=-1).astype(np.intp)]
    elif series.dtype.kind == "f" and series.dtype != np.float64:
        # A completed table rounds the imputed values to its dtype.
        imputed = np.array(
            [
                encode_like(imputation.frame(i).iloc[cells.rows, position], column)
                for i in range(imputation.m)
            ]
        )
    elif column.kind == "integer" and (imputed % 1 > 0).any():
        column = replace(column, kind="numeric")
    values[indices[:, cells.rows]] = imputed
    return values, column
