"""Decoding of imputed numbers into a copy of a pandas column."""

from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_object_dtype

from .arrays import Floats, Ints
from .encode import EXACT_INTEGERS, get_content_type, to_floats
from .table import Column, Table


def can_store(series: pd.Series[Any], column: Column, values: Floats) -> bool:
    """Return whether the dtype of `series` can store `values` without truncation or overflow."""
    dtype: Any = getattr(
        series.dtype, "subtype", getattr(series.dtype, "numpy_dtype", series.dtype)
    )
    observed = values[~np.isnan(values)]
    if not column.is_number or not len(observed) or dtype == np.float64:
        return True
    if dtype.kind == "U" or get_content_type(series) not in ("numeric", "integer", "logical"):
        return False  # A column of new rows that is all missing values can have any dtype.
    if dtype.kind == "f":
        return bool(np.abs(observed).max() <= np.finfo(dtype).max)
    if dtype.kind == "b":
        return bool(np.isin(observed, (0, 1)).all())
    if dtype.kind not in "iu":
        return True
    low, high = max(np.iinfo(dtype).min, -EXACT_INTEGERS), min(np.iinfo(dtype).max, EXACT_INTEGERS)
    return bool((observed % 1 == 0).all() and low <= observed.min() and observed.max() <= high)


def decode_values(values: Floats, column: Column) -> np.ndarray[Any, Any]:
    """Return numbers unchanged, and category codes as their labels."""
    if column.is_number:
        return values
    labels = np.fromiter([*column.levels, None], dtype=object)
    items: np.ndarray[Any, Any] = labels[np.nan_to_num(values, nan=-1).astype(np.intp)]
    return items


def to_user_frame(table: Table) -> pd.DataFrame:
    """Return `table` as a DataFrame of floats, booleans and categoricals, with its labels."""
    arrays: dict[int, Any] = {}
    for j, (values, column) in enumerate(zip(table.values.T, table.columns, strict=True)):
        if column.is_number:
            arrays[j] = values
        elif column.kind == "logical":
            arrays[j] = pd.array(values, dtype="boolean")
        else:
            arrays[j] = to_categorical(values, column)
    return pd.DataFrame(arrays).set_axis(make_object_index(table.labels(arrays)), axis=1)


def to_categorical(codes: Floats, column: Column) -> pd.Categorical:
    """Return codes as a categorical with all of a column's levels."""
    integer_codes = np.nan_to_num(codes, nan=-1).astype(np.intp)
    return pd.Categorical.from_codes(
        integer_codes, make_object_index(column.levels), column.kind == "ordered"
    )


def make_object_index(labels: Iterable[Hashable]) -> pd.Index[Any]:
    """Return an object index of `labels`. Tuples do not become a MultiIndex."""
    index: pd.Index[Any] = pd.Index(np.fromiter(labels, dtype=object), dtype=object)
    return index


def fill_column(
    series: pd.Series[Any], column: Column, rows: Ints, values: Floats, *, widen: bool
) -> Any:
    """Return a copy of a column's array with `values` at `rows`; as float64 if `widen`."""
    is_filled = ~np.isnan(values)
    rows, values = rows[is_filled], values[is_filled]
    dtype: Any = series.dtype
    if widen or (dtype == np.float64 and column.is_number):
        numbers = to_floats(series).copy()
        numbers[rows] = values
        return numbers
    if isinstance(array := series.array, pd.Categorical):
        return _fill_categorical(array, column, rows, values.astype(np.intp))
    items = decode_values(values, column)
    if (
        dtype.kind in "fiub"
        and not isinstance(dtype, pd.SparseDtype)
        and _has_numeric_levels(column)
    ):
        if isinstance(dtype, np.dtype):
            filled = series.to_numpy(copy=True)
            filled[rows] = items
            return filled
        extension = array.copy()
        extension[rows] = pd.array(items.astype(dtype.numpy_dtype), dtype=dtype)
        return extension
    objects = series.to_numpy(dtype=object, copy=True)
    objects[rows] = _convert_to_item_type(series, items) if column.is_number else items
    if is_object_dtype(dtype) or (dtype.kind in "fiub" and not _has_numeric_levels(column)):
        return objects
    if (
        not column.is_number
        and series.isna().all()
        and get_content_type(series) != _infer_level_content(column)
    ):
        return objects
    return pd.array(objects, dtype=dtype)


def _fill_categorical(
    array: pd.Categorical, column: Column, rows: Ints, codes: Ints
) -> pd.Categorical:
    """Return a copy of `array` with the levels of `column` that have `codes` at `rows`."""
    used_codes, inverse = np.unique(codes, return_inverse=True)
    used_levels = [column.levels[code] for code in used_codes]
    # A list, because an Index of dates would match a string that spells part of a date.
    categories = array.categories.tolist()
    # The rows passed to transform may lack a category of the training data.
    if new_levels := set(used_levels).difference(categories):
        categories += [level for level in used_levels if level in new_levels]
        if array.ordered and set(categories) <= set(column.levels):
            categories.sort(key=column.codes.__getitem__)
        array = array.set_categories(categories)
    code_by_level = dict(zip(categories, range(len(categories)), strict=True))
    filled = array.codes.copy()
    filled[rows] = np.array([code_by_level[level] for level in used_levels], np.intp)[inverse]
    return pd.Categorical.from_codes(filled, dtype=array.dtype)


def _infer_level_content(column: Column) -> str:
    return get_content_type(pd.Series(column.levels, dtype=object))


def _has_numeric_levels(column: Column) -> bool:
    return all(isinstance(level, int | float | np.number) for level in column.levels)


def _convert_to_item_type(series: pd.Series[Any], values: Floats) -> list[Any]:
    """Convert `values` to the Python type (int, float or Decimal) of the items of `series`."""
    numbers: list[float] = values.tolist()
    if get_content_type(series) == "integer":
        return [int(number) if number.is_integer() else number for number in numbers]
    if not isinstance(next(iter(series.dropna()), None), Decimal):
        return numbers
    scale = getattr(getattr(series.dtype, "pyarrow_dtype", None), "scale", None)
    return [Decimal(repr(number) if scale is None else f"{number:.{scale}f}") for number in numbers]
