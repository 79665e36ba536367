"""Conversion of user data to a DataFrame and back to its library, and lookup of columns."""

from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_object_dtype

from ..common.formatting import format_suggestion
from ..errors import DataError, LimitError, ParameterError
from .containers import convert_foreign_table
from .decode import to_categorical
from .encode import encode_like, get_content_type
from .table import Column

MAX_CELLS = 500_000_000
MAX_COLUMNS = 10_000


def as_frame(data: object) -> pd.DataFrame:
    """Return a table of any library, or a 2D array, as a DataFrame, without copying it."""
    if isinstance(data, pd.DataFrame):
        frame = data
    elif (converted := convert_foreign_table(data)) is not None:
        frame = converted
    elif hasattr(data, "to_pandas"):
        frame = data.to_pandas()
    elif hasattr(data, "toarray"):
        raise DataError(
            "Sparse matrices are not supported. Use .toarray(), with NaN for missing values."
        )
    elif isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise DataError(f"data must be a table; got the path {data!r}. Read it with read_table.")
    else:
        frame = _convert_array_to_frame(data)
    row_count, column_count = frame.shape
    if row_count * column_count > MAX_CELLS or column_count > MAX_COLUMNS:
        raise LimitError(
            f"The table is {row_count:,} x {column_count:,}; the limits are {MAX_CELLS:,} cells "
            f"and {MAX_COLUMNS:,} columns. Keep the columns that the analysis needs, or split the "
            "rows."
        )
    return frame


def _convert_array_to_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, list | tuple):
        return pd.DataFrame(_require_two_dimensions(np.array(data, dtype=object))).infer_objects()
    array = data if np.ma.isMaskedArray(data) else np.asarray(data)
    if array.ndim == 0 and array.dtype == object:
        raise DataError(
            f"Expected a DataFrame or a 2D array, got {type(data).__name__}. Pass the table "
            "itself, with NaN for missing values."
        )
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.names:
        return pd.DataFrame(array)
    return pd.DataFrame(
        _require_two_dimensions(array), dtype=object if array.dtype == object else None
    )


def _require_two_dimensions(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if array.ndim != 2:
        raise DataError(
            f"Expected a DataFrame or a 2D array, got {array.ndim}D data. Reshape your data with "
            "series.to_frame() or array.reshape(-1, 1)."
        )
    return array


def is_all_float(frame: pd.DataFrame) -> bool:
    """Return whether every column is float64, so that no per-column conversion is needed."""
    return set(frame.dtypes.tolist()) == {np.dtype(np.float64)}


def replace_column_arrays(frame: pd.DataFrame, arrays: Mapping[int, Any]) -> pd.DataFrame:
    """Return a copy of a table in which the columns at some positions are replaced."""
    if len(arrays) <= 4 and not any(map(is_object_dtype, arrays.values())):
        result = (
            frame.copy()
        )  # Much faster than constructing a frame, as for a single-row transform.
        for position, array in arrays.items():
            result.isetitem(position, array)
        return result
    rows = pd.RangeIndex(len(frame))
    columns = {}
    for position in range(frame.shape[1]):
        array = arrays[position] if position in arrays else frame.iloc[:, position].array.copy()
        # Without an explicit dtype, pandas would infer a new one for Python objects.
        columns[position] = pd.Series(array, rows, object) if is_object_dtype(array) else array
    result = pd.DataFrame(columns, index=rows, copy=False)
    result.index, result.columns = frame.index, frame.columns
    result.attrs = deepcopy(frame.attrs)
    return result


def convert_to_factors(frame: pd.DataFrame, columns: Iterable[Column]) -> pd.DataFrame:
    """Return a copy for R: the categories in `columns` as factors, unsupported types as text."""
    arrays: dict[int, Any] = {
        position: series.astype(object).map(str, na_action="ignore").to_numpy(object)
        for position, (_, series) in enumerate(frame.items())
        if get_content_type(series) == "other"
    }
    for column in columns:
        if column.kind in ("nominal", "ordered"):
            codes = encode_like(frame.iloc[:, column.position], column)
            arrays[column.position] = to_categorical(codes, column)
    return replace_column_arrays(frame, arrays)


def get_column_positions(
    labels: Iterable[Hashable], selection: object, parameter_name: str
) -> list[int]:
    """Return the positions in `labels` of `selection`, a column name or a list of names."""
    if selection is None:
        return []
    all_labels = list(labels)
    is_scalar = isinstance(selection, str) or not isinstance(selection, Iterable)
    names = (
        [selection]
        if is_scalar or (isinstance(selection, tuple) and selection in all_labels)
        else list(selection)  # type: ignore[call-overload]
    )
    positions_by_label: dict[Hashable, list[int]] = {}
    for position, label in enumerate(all_labels):
        positions_by_label.setdefault(label, []).append(position)
    for name in names:
        if not isinstance(name, Hashable) or name not in positions_by_label:
            raise ParameterError(
                f"{parameter_name} names {name!r}, not a column. "
                f"{format_suggestion(name, all_labels)}"
            )
        if len(positions_by_label[name]) > 1:
            raise ParameterError(
                f"{parameter_name} names {name!r}, but several columns have that name."
            )
    return list(dict.fromkeys(positions_by_label[name][0] for name in names))
