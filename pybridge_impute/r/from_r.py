"""R values as Python values.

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

For users, `friendly` also unwraps vectors of length one and turns named vectors into Series.
"""

from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError
from .to_r import NA_INTEGER
from .wire import Message

_SECONDS_PER_UNIT = {"secs": 1, "mins": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
_PANDAS_CLASSES = {"factor", "Date", "POSIXct", "difftime"}


class MidsParts(dict[str, Any]):
    """The contents of a mids object, as ``serialize_mids`` in mids.R lists them."""


def from_r(node: Message | None, *, friendly: bool = False) -> Any:
    """Convert an R value from its wire format to Python.

    With `friendly`, vectors of length one become scalars and named vectors become Series.
    """
    if node is None:
        return None
    if node["type"] == "other":
        raise DataError(
            f"An R object of class {node['data'][0]!r} cannot be converted to Python. Return "
            "numbers, text, data frames or lists of these, such as broom::tidy(fit) for a model."
        )
    classes, names = _decode_attribute(node, "class"), _decode_attribute(node, "names")
    if "data.frame" in classes:
        return _decode_frame(node)
    if "mids_parts" in classes:
        return MidsParts(zip(names, map(from_r, node["data"]), strict=True))
    if node["type"] == "list":
        friendly = friendly or "for_user" in classes
        items = [from_r(item, friendly=friendly) for item in node["data"]]
        if len(names) and len(set(names)) == len(items):
            return dict(zip(names, items, strict=True))
        return items if len(names) or items or "names" not in node["attributes"] else {}
    if _PANDAS_CLASSES.intersection(classes) or (friendly and len(names)):
        return pd.Series(_decode_column(node), index=list(names) or None)
    values = _decode_vector(node)
    if len(shape := _decode_attribute(node, "dim")):
        return _apply_dimnames(
            values.reshape(shape, order="F"), _decode_attribute(node, "dimnames")
        )
    return values.tolist()[0] if friendly and len(values) == 1 else values


def _decode_attribute(node: Message, name: str) -> Any:
    return from_r(node["attributes"][name]) if name in node["attributes"] else ()


def _decode_vector(node: Message) -> np.ndarray[Any, Any]:
    if node["type"] == "character":
        return np.array(node["data"], dtype=object)
    if node["type"] == "double":
        doubles = np.frombuffer(node["data"], dtype=np.float64)
        # R's NA is a signalling NaN, which makes numpy warn.
        np.putmask(doubles, np.isnan(doubles), np.nan)
        return doubles
    integers = np.frombuffer(node["data"], dtype=np.int32)
    missing = integers == NA_INTEGER
    if missing.any():
        return np.where(missing, np.nan, integers)
    return integers.astype(bool if node["type"] == "logical" else np.int64)


def _decode_column(node: Message) -> Any:
    if node["type"] in ("list", "other"):
        return pd.Series(from_r(node, friendly=True), dtype=object).array
    classes, values = _decode_attribute(node, "class"), _decode_vector(node)
    if "factor" in classes:
        levels = pd.Index(list(_decode_attribute(node, "levels")))
        valid_levels = levels.dropna()  # addNA() makes NA a level.
        codes = np.append(valid_levels.get_indexer(levels), -1)[
            np.nan_to_num(values).astype(int) - 1
        ]
        return pd.Categorical.from_codes(codes, valid_levels, ordered="ordered" in classes)
    if "Date" in classes:
        return _to_timedelta(values * _SECONDS_PER_UNIT["days"]).view("M8[us]")
    if "POSIXct" in classes:
        timestamps = pd.DatetimeIndex(_to_timedelta(values).view("M8[us]"))
        zone = next(iter(_decode_attribute(node, "tzone")), "")
        return (
            timestamps
            if zone in ("", "UTC", "GMT")
            else timestamps.tz_localize("UTC").tz_convert(zone)
        )
    if "difftime" in classes:
        return _to_timedelta(values * _SECONDS_PER_UNIT[_decode_attribute(node, "units")[0]])
    if "integer64" in classes:
        integers = np.frombuffer(node["data"], dtype=np.int64)
        return pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min)
    if node["type"] != "double" and values.dtype.kind == "f":
        return pd.array(values, dtype="Int64" if node["type"] == "integer" else "boolean")
    return values


def _to_timedelta(seconds: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.asarray(np.round(seconds * 1e6), dtype=np.float64).astype("m8[us]")


def _apply_dimnames(array: np.ndarray[Any, Any], dimnames: Any) -> Any:
    labels = list(dimnames.values() if isinstance(dimnames, dict) else dimnames)
    if not labels or array.ndim > 2:
        return array
    return pd.Series(array, labels[0]) if array.ndim == 1 else pd.DataFrame(array, *labels)


def _decode_frame(node: Message) -> pd.DataFrame:
    names, row_names = list(_decode_attribute(node, "names")), _decode_attribute(node, "row.names")
    if row_names.dtype.kind == "f" and len(row_names):  # R's compact form: NA, then the count.
        row_names = np.arange(abs(row_names[1]))
    index = (
        pd.Index(list(row_names)) if row_names.dtype == object else pd.RangeIndex(len(row_names))
    )
    for name, item in zip(names, node["data"], strict=True):
        if len(_decode_attribute(item, "dim")) > 1 and _decode_attribute(item, "dim")[1] != 1:
            raise DataError(f"Column {name!r} of an R data frame is a matrix. Split it in R first.")
    columns = {position: _decode_column(item) for position, item in enumerate(node["data"])}
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(index)), copy=False)
    frame.index, frame.columns = index, pd.Index(names)
    return frame
