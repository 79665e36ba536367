"""Conversion between Python values and R values in the wire format.

==================================  ===========================================
Python                              R
==================================  ===========================================
None                                NULL
bool, int, float, str               a vector of length one
list, tuple; dict                   a list; a named list
ndarray, Series, Categorical        a vector, matrix, array or factor
Table                               a data frame under the columns' R names
DataFrame                           a data frame under the user's names
==================================  ===========================================

==================================  ===========================================
R                                   Python
==================================  ===========================================
NULL                                None
double, integer, logical vector     ndarray; float with NaN if it holds NA
character vector                    object ndarray, with None for NA
factor, Date, POSIXct, difftime     Series
matrix with dimnames; data frame    DataFrame
list; named list                    list; dict
==================================  ===========================================
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..data.arrays import Floats
from ..data.encode import EXACT_INTEGERS, encode_column, get_content_type, to_objects, to_seconds
from ..data.labels import format_as_r
from ..data.table import Column, Table
from ..errors import DataError
from .wire import Message

NA_INTEGER = np.iinfo(np.int32).min
_NA_REAL = np.array(0x7FF00000000007A2, dtype=np.uint64).view(np.float64)


@dataclass(frozen=True)
class Attributed:
    """A value with R attributes, such as ``names`` or ``dimnames``."""

    value: object
    attributes: Mapping[str, object]


@dataclass(frozen=True)
class RawIntegers:
    """32-bit integers that are sent to R bit for bit, including the bit pattern of NA."""

    words: np.ndarray[Any, np.dtype[np.int32]]


def as_code(text: str) -> Attributed:
    """Mark R code that this package wrote, for an argument that is a formula or a call."""
    return Attributed(text, {"class": "r_code"})


def to_string_array(items: Iterable[str]) -> np.ndarray[Any, Any]:
    """Return `items` as an array that converts to an R character vector instead of a list."""
    return np.array(list(items), dtype=object)


def to_r(value: object) -> Message | None:
    """Convert a Python value to the wire format."""
    match value:
        case None:
            return None
        case str():
            return _encode_strings([value])
        case bool() | int() | float() | np.number() | np.bool_():
            return _encode_array(np.array([value]))
        case list() | tuple():
            return _make_node("list", [to_r(item) for item in value])
        case Mapping():
            return _make_node(
                "list", [to_r(item) for item in value.values()], names=_encode_strings(value)
            )
        case np.ndarray():
            return _encode_array(value)
        case Table():
            pairs = zip(value.values.T, value.columns, strict=True)
            vectors = [
                _encode_table_column(values, column, column.r_levels) for values, column in pairs
            ]
            return _encode_frame(vectors, [column.r_name for column in value.columns], len(value))
        case pd.DataFrame():
            vectors = [_encode_series(series) for _, series in value.items()]
            return _encode_frame(vectors, value.columns, len(value), value.index)
        case pd.Series() | pd.Index() | pd.Categorical() | range():
            return _encode_series(pd.Series(value))
        case RawIntegers(words):
            return _make_node("integer", words)
        case Attributed(inner, attributes) if node := to_r(inner):
            node["attributes"] |= {name: to_r(item) for name, item in attributes.items()}
            return node
    raise DataError(
        f"A {type(value).__name__} cannot be sent to R. Use numbers, text, arrays, DataFrames, "
        "or lists and dicts of these."
    )


def _make_node(kind: str, data: object, **attributes: Message | None) -> Message:
    return {"type": kind, "data": data, "attributes": attributes}


def _encode_strings(items: Iterable[object], **attributes: Message | None) -> Message:
    texts = [None if item is None else format_as_r(item) for item in items]
    for text in filter(None, texts):
        if "\0" in text or text != text.encode(errors="replace").decode():
            raise DataError(
                f"The string {text!r} is not valid in R. Remove the NUL or surrogate character."
            )
    return _make_node("character", texts, **attributes)


def _encode_doubles(values: Floats, **attributes: Message | None) -> Message:
    return _make_node("double", np.where(np.isnan(values), _NA_REAL, values), **attributes)


def _encode_integers(
    values: Floats, kind: str = "integer", **attributes: Message | None
) -> Message:
    return _make_node(kind, np.fmax(values, NA_INTEGER).astype(np.int32), **attributes)


def _encode_table_column(values: Floats, column: Column, levels: Iterable[object]) -> Message:
    if column.kind == "logical":
        return _encode_integers(values, "logical")
    if column.kind == "integer" and not (np.abs(values) >= -NA_INTEGER).any():
        return _encode_integers(values)
    if column.is_number:
        return _encode_doubles(values)
    classes = ["ordered", "factor"] if column.kind == "ordered" else ["factor"]
    return _encode_integers(
        values + 1, "integer", levels=_encode_strings(levels), **{"class": _encode_strings(classes)}
    )


def _encode_array(array: np.ndarray[Any, Any]) -> Message:
    flat = array.ravel(order="F")
    if array.dtype.kind == "f":
        node = _encode_doubles(np.ma.filled(flat.astype(np.float64), np.nan))
    elif np.ma.isMaskedArray(array):
        node = _encode_series(pd.Series(flat.tolist()))
    elif array.dtype.kind == "b":
        node = _make_node("logical", flat.astype(np.int32))
    elif array.dtype.kind in "iu" and (np.abs(flat.astype(np.float64)) < -NA_INTEGER).all():
        node = _make_node("integer", flat.astype(np.int32))
    elif array.dtype.kind in "OU" and all(isinstance(item, str) for item in flat):
        node = _encode_strings(flat)
    else:
        node = _encode_series(pd.Series(flat))
    if array.ndim > 1:
        node["attributes"]["dim"] = _encode_array(np.array(array.shape))
    return node


def _encode_series(series: pd.Series[Any]) -> Message:
    content = get_content_type(series)
    if content == "date":
        return _encode_doubles(to_seconds(series) / 86_400, **{"class": _encode_strings(["Date"])})
    if content == "datetime":
        zone = str(getattr(series.dtype, "tz", None))
        # R would read a fixed offset such as UTC+01:00 with the opposite sign.
        tzone = _encode_strings([zone if "/" in zone else "UTC"])
        return _encode_doubles(
            to_seconds(series), tzone=tzone, **{"class": _encode_strings(["POSIXct", "POSIXt"])}
        )
    if content == "duration":
        return _encode_doubles(
            to_seconds(series),
            units=_encode_strings(["secs"]),
            **{"class": _encode_strings(["difftime"])},
        )
    if content == "text":
        return _encode_strings(to_objects(series))
    if content == "other":
        raise DataError(
            f"Column {series.name!r} has type {series.dtype}, which has no R equivalent. "
            "Convert it to numbers or text, or drop it."
        )
    values, column = encode_column(series, 0)
    if column.kind == "integer" and (np.abs(values) >= EXACT_INTEGERS).any():
        raise DataError(
            f"Column {series.name!r} has integers beyond 2**53, which R would round. "
            "Convert it to text, or drop it."
        )
    if len(set(map(format_as_r, column.levels))) < len(column.levels):
        raise DataError(
            f"Column {series.name!r} has distinct categories with the same text. Rename them."
        )
    return _encode_table_column(values, column, column.levels)


def _encode_frame(
    vectors: list[Message], names: Iterable[object], rows: int, index: pd.Index[Any] | None = None
) -> Message:
    # R's compact form of the row names 1 to n.
    row_names = _encode_integers(np.array([np.nan, -rows] if rows else []))
    if index is not None and index.inferred_type == "string" and index.is_unique:
        row_names = row_names if index.hasnans else _encode_strings(index)
    attributes = {"class": _encode_strings(["data.frame"]), "row.names": row_names}
    return _make_node("list", vectors, names=_encode_strings(names), **attributes)
