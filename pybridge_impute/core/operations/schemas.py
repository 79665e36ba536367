"""A common schema for imputed cells that were encoded under different ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...common.formatting import format_list
from ...data.arrays import Floats
from ...data.encode import encode_column
from ...data.table import Column
from ...errors import DataError
from ..imputed_table import Cells
from .completed_columns import Series


def merge_schemas(series: Series, position: int, columns: Sequence[Column]) -> Column:
    """Return the schema of `series`, whose parts have the schemas `columns`."""
    if all(column.is_number for column in columns):
        is_integer = all(column.kind == "integer" for column in columns)
        return Column(series.name, position, "integer" if is_integer else "numeric")
    if any(column.is_number for column in columns):
        raise DataError(
            f"{series.name!r} would mix the numbers and the categories of "
            f"{format_list(dict.fromkeys(column.label for column in columns))}. Convert them to "
            "one type before imputing."
        )
    merged = encode_column(series, position, categorical=True)[1]
    used = dict.fromkeys(level for column in columns for level in column.levels)
    levels = dict.fromkeys([*(level for level in merged.levels if level in used), *used])
    return replace(merged, levels=tuple(levels))


def recode_values(cells: Cells, column: Column) -> Floats:
    """Return the values of `cells` in the schema `column`, which has all their levels."""
    if column.is_number:
        return cells.values
    codes: Floats = np.array([*(column.codes[level] for level in cells.column.levels), np.nan])
    return codes[np.nan_to_num(cells.values, nan=-1).astype(np.intp)]
