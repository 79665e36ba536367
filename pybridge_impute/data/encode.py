"""Encoding of pandas columns as numbers with a schema, and decoding of imputed numbers."""

from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..errors import DataError
from .arrays import Floats
from .labels import get_collation_key
from .table import Column

EXACT_INTEGERS = 2**53
TIMES = ("date", "datetime", "duration")

Content = Literal[
    "numeric", "integer", "logical", "category", "text", "date", "datetime", "duration", "other"
]

_CONTENT_BY_DTYPE_KIND: frozendict[str, Content] = frozendict(
    {
        "f": "numeric",
        "i": "integer",
        "u": "integer",
        "b": "logical",
        "M": "datetime",
        "m": "duration",
        "c": "other",
    }
)
_CONTENT_BY_INFERRED_TYPE: frozendict[str, Content] = frozendict(
    {
        "floating": "numeric",
        "mixed-integer-float": "numeric",
        "integer-na": "integer",
        "decimal": "numeric",
        "empty": "numeric",
        "integer": "integer",
        "boolean": "logical",
        "string": "text",
        "date": "date",
        "datetime": "datetime",
        "datetime64": "datetime",
        "timedelta": "duration",
        "timedelta64": "duration",
    }
)


def get_content_type(series: pd.Series[Any]) -> Content:
    """Return the logical type of the values in `series`, independent of its dtype."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    if isinstance(dtype, pd.StringDtype):
        return "text"
    if dtype.kind in _CONTENT_BY_DTYPE_KIND:
        return _CONTENT_BY_DTYPE_KIND[dtype.kind]
    observed = series.to_numpy(dtype=object)[series.notna().to_numpy(bool)]
    inferred = infer_dtype(observed)
    if inferred.startswith("mixed") and inferred not in _CONTENT_BY_INFERRED_TYPE:
        has_scalar_items = all(isinstance(item, str | int | float | np.number) for item in observed)
        return "text" if has_scalar_items else "other"
    return _CONTENT_BY_INFERRED_TYPE.get(inferred, "other")


def to_floats(series: pd.Series[Any]) -> Floats:
    """Return a numeric or logical column as float64, with NaN for every kind of missing value.

    The result can be a read-only view.
    """
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return np.asarray(series.values, dtype=np.float64)
    if series.dtype.kind == "O" or isinstance(series.dtype, pd.SparseDtype):
        items = series.to_numpy(dtype=object)
        return np.where(pd.isna(items), np.nan, items).astype(np.float64)
    return series.to_numpy(dtype=np.float64, na_value=np.nan)


def to_objects(series: pd.Series[Any]) -> list[Any]:
    """Return a column's items, with None for every kind of missing value."""
    items = series.to_numpy(dtype=object, copy=True)
    items[pd.isna(items)] = None
    return list(items)


def to_seconds(series: pd.Series[Any]) -> Floats:
    """Return durations, or dates and times since 1970 in UTC, as seconds."""
    if get_content_type(series) == "duration":
        durations = pd.to_timedelta(series)
    else:
        durations = pd.to_datetime(series, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return to_floats(durations.dt.total_seconds())


def encode_column(
    series: pd.Series[Any], position: int, *, categorical: bool = False
) -> tuple[Floats, Column]:
    """Return a column of numbers, booleans, categories or text as floats and their schema.

    Text gets its levels in dictionary order. With `categorical`, numbers become levels too. Times
    become seconds.
    """
    content = get_content_type(series)
    label = series.name
    if content == "category":
        array = cast(pd.Categorical, series.array)
        kind: Literal["ordered", "nominal"] = "ordered" if array.ordered else "nominal"
        column = Column(label, position, kind, tuple(array.categories.tolist()))
        return np.where(array.codes < 0, np.nan, array.codes), column
    if content in TIMES and not categorical:
        return to_seconds(series), Column(label, position, "numeric")
    if content == "logical":
        return to_floats(series), Column(label, position, "logical", (False, True))
    if (content == "numeric" or content == "integer") and not categorical:
        return to_floats(series), Column(label, position, content)
    codes, distinct_values = _factorize(series)
    order = sorted(
        range(len(distinct_values)),
        key=lambda code: (
            get_collation_key(distinct_values[code]) if content == "text" else distinct_values[code]
        ),
    )
    recoded = np.append(np.argsort(order), np.nan)[codes]
    return recoded, Column(
        label, position, "nominal", tuple(distinct_values[code] for code in order)
    )


def drop_unused_levels(codes: Floats, column: Column) -> tuple[Floats, Column]:
    """Return a column recoded to the levels that occur in `codes`, in their original order."""
    if column.kind not in ("nominal", "ordered"):
        return codes, column
    used_codes = np.unique(codes[~np.isnan(codes)])
    if len(used_codes) == len(column.levels):
        return codes, column
    recoded = np.where(np.isnan(codes), np.nan, np.searchsorted(used_codes, codes))
    return recoded, replace(column, levels=tuple(column.levels[int(code)] for code in used_codes))


def encode_like(series: pd.Series[Any], column: Column) -> Floats:
    """Encode `series` with the schema `column`. An unknown category becomes NaN."""
    if not column.is_number:
        codes: Any
        if isinstance(array := series.array, pd.Categorical):
            codes, distinct_values = array.codes, array.categories.tolist()
        elif len(array) < 20:  # Factorizing is slower than a lookup for so few values.
            codes, distinct_values = slice(-1), list(array)
        else:
            codes, distinct_values = _factorize(series)
        code_by_level = column.codes
        recoded: Floats = np.array(
            [*(code_by_level.get(item, np.nan) for item in distinct_values), np.nan]
        )[codes]
        return recoded
    if series.dtype.kind in "fiub":
        return to_floats(series)
    if series.isna().all():
        return np.full(len(series), np.nan)
    content = get_content_type(series)
    if content in TIMES:
        return to_seconds(series)
    if content not in ("numeric", "integer", "logical"):
        raise DataError(
            f"Column {column.label!r} held numbers in training but has dtype {series.dtype} now. "
            "Convert it with pandas.to_numeric."
        )
    return to_floats(series)


def _factorize(series: pd.Series[Any]) -> tuple[np.ndarray[Any, Any], list[Any]]:
    if series.dtype == object or getattr(series.dtype, "storage", None) == "python":
        # pandas hashes Python strings only up to a NUL, and fails on a lone surrogate.
        items = to_objects(series)
        distinct_values = [item for item in dict.fromkeys(items) if item is not None]
        code_by_value = {item: code for code, item in enumerate(distinct_values)} | {None: -1}
        return np.array([code_by_value[item] for item in items], dtype=np.intp), distinct_values
    codes, uniques = pd.factorize(series)
    distinct_values = uniques.tolist()
    # A masked float column can contain NaN as well as NA.
    is_observed = np.array([item == item for item in distinct_values], dtype=bool)
    renumbered = np.append(np.where(is_observed, np.cumsum(is_observed) - 1, -1), -1)
    return renumbered[codes], [item for item in distinct_values if item == item]
