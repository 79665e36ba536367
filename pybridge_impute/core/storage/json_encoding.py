"""JSON encoding of values, with arrays stored separately. Decoding builds only `_DECODERS` types.

None, booleans, integers, finite floats, strings and lists are native JSON. Any other value is an
object with a single key, its type tag, whose value is the list of its components.
"""

import datetime as dt
import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray

from ...data.index_set import IndexSet
from ...errors import DataError

type Array = np.ndarray[Any, Any] | pa.ChunkedArray
_MASKED_ARRAY_TYPES = frozendict(
    {
        "b": pd.arrays.BooleanArray,
        "f": pd.arrays.FloatingArray,
        "i": pd.arrays.IntegerArray,
        "u": pd.arrays.IntegerArray,
    }
)


def to_json(value: Any, write_array: Callable[[Array], str], location: str) -> Any:
    """Encode `value` as JSON types. `write_array` stores an array; `location` is for errors."""
    if not isinstance(value, np.generic):
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
    if isinstance(value, list):
        return [to_json(item, write_array, location) for item in value]
    if isinstance(value, pa.ChunkedArray) or (
        type(value) is np.ndarray and not value.dtype.hasobject
    ):
        return {"file": [write_array(value)]}
    if isinstance(value, pd.DataFrame):
        columns = [
            to_json(_get_array(s), write_array, f"column {label!r}") for label, s in value.items()
        ]
        axes = to_json([value.index, value.columns], write_array, "the labels of a table")
        return {
            "frame": [columns, *axes, to_json(value.attrs, write_array, "the attrs of a table")]
        }
    tagged = (
        _encode_container(value)
        or _encode_index(value)
        or _encode_array(value)
        or _encode_time(value)
        or _encode_scalar(value)
    )
    if tagged is None:
        raise DataError(
            f"The imputation cannot be saved: there is a {type(value).__name__} in {location}. "
            "Convert it to numbers, text or dates, or remove it."
        )
    tag, *components = tagged
    return {tag: to_json(components, write_array, location)}


def from_json(node: Any, read_array: Callable[[str], Array]) -> Any:
    """Decode the value that `to_json` encoded as `node`. `read_array` reads an array by name."""
    if isinstance(node, list):
        return [from_json(item, read_array) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, components),) = node.items()
    return (
        read_array(*components)
        if tag == "file"
        else _DECODERS[tag](*from_json(components, read_array))
    )


type _Tagged = tuple[Any, ...] | None  # A type tag and components, or None for another type.


def _encode_container(value: Any) -> _Tagged:
    match value:
        case Mapping():
            return "dict", *([key, item] for key, item in value.items())
        case tuple():
            return "tuple", *value
        case frozenset() | IndexSet():
            return "frozenset", *value
        case set():
            return "set", *value
        case range():
            return "range", value.start, value.stop, value.step
        case pd.Series():
            return "series", _get_array(value), value.index, value.name
    return None


def _encode_index(value: Any) -> _Tagged:
    match value:
        case pd.RangeIndex():
            return "range_index", range(value.start, value.stop, value.step), value.name
        case pd.MultiIndex():
            return "multi_index", list(value.levels), list(value.codes), list(value.names)
        case pd.DatetimeIndex() | pd.TimedeltaIndex():
            return "index", _get_array(value), value.name, value.freqstr
        case pd.Index():
            return "index", _get_array(value), value.name, None
    return None


def _get_array(series_or_index: pd.Series[Any] | pd.Index[Any]) -> Any:
    return (
        series_or_index.to_numpy()
        if isinstance(series_or_index.dtype, np.dtype)
        else series_or_index.array
    )


def _encode_array(value: Any) -> _Tagged:
    if type(value) is np.ndarray and value.dtype == object:
        return "objects", value.ravel().tolist(), list(value.shape)
    if not isinstance(value, ExtensionArray):
        return None
    array: Any = value
    match dtype := array.dtype:
        case pd.CategoricalDtype():
            return "categorical", array.codes, dtype.categories, bool(dtype.ordered)
        case pd.StringDtype():
            items = array.to_numpy(object, na_value=None).tolist()
            return "strings", items, array.dtype.storage, dtype.na_value
        case pd.ArrowDtype():
            return "arrow", pa.chunked_array(array.__arrow_array__())
        case pd.DatetimeTZDtype():
            return "zoned", array.tz_convert(None).to_numpy(), _get_zone_name(dtype.tz)
        case pd.PeriodDtype():
            return "periods", array.astype("int64"), array.freqstr
        case pd.IntervalDtype():
            return "intervals", array.left, array.right, array.closed
        case pd.SparseDtype():
            return "sparse", array.sp_values, array.sp_index.indices, len(array), array.fill_value
    if isinstance(value, tuple(_MASKED_ARRAY_TYPES.values())):
        return "masked", array.to_numpy(array.dtype.numpy_dtype, na_value=False), array.isna()
    return None


def _encode_time(value: Any) -> _Tagged:
    match value:
        case _ if value is pd.NaT:
            return ("NaT",)
        case pd.Timestamp():
            return "timestamp", value.to_datetime64(), _get_zone_name(value.tz)
        case pd.Timedelta():
            return "duration", value.to_timedelta64()
        case pd.Period():
            return "period", value.ordinal, value.freqstr
        case dt.datetime():
            return "datetime", value.isoformat(), _get_zone_name(value.tzinfo)
        case dt.date():
            return "date", value.isoformat()
        case dt.time():
            return "time", value.isoformat()
        case dt.timedelta():
            return "timedelta", value.days, value.seconds, value.microseconds
    return None


def _encode_scalar(value: Any) -> _Tagged:
    match value:
        case _ if value is pd.NA:
            return ("NA",)
        case np.str_():
            return "numpy_text", str(value)
        case np.generic() if value.dtype.kind in "biufcmM":
            return "numpy", value.dtype.str, value.tobytes().hex()
        case float():
            return "float", repr(value)
        case complex():
            return "complex", value.real, value.imag
        case bytes():
            return "bytes", value.hex()
        case Decimal():
            return "decimal", str(value)
        case Fraction():
            return "fraction", value.numerator, value.denominator
        case UUID():
            return "uuid", value.hex
        case pd.Interval():
            return "interval", value.left, value.right, value.closed
    return None


def _get_zone_name(zone: dt.tzinfo | None) -> str | None:
    """Return a time zone's name, such as "Europe/Berlin" or "+01:00", for any tzinfo class."""
    name: str | None = pa.timestamp("s", zone).tz
    return name


def _decode_series(values: Any, index: pd.Index[Any] | None, name: Hashable) -> pd.Series[Any]:
    series: pd.Series[Any] = pd.Series(values, index, values.dtype, name, copy=False)
    return series


def _decode_frame(
    columns: list[Any], index: Any, labels: Any, attrs: dict[Any, Any]
) -> pd.DataFrame:
    rows = pd.RangeIndex(len(index))
    frame = pd.DataFrame(
        {j: _decode_series(values, rows, None) for j, values in enumerate(columns)}, rows
    )
    frame.index, frame.columns, frame.attrs = index, labels, attrs
    return frame


def _decode_index(values: Any, name: Hashable, frequency: str | None) -> Any:
    index: Any = pd.Index(values, values.dtype, name=name, tupleize_cols=False)
    if frequency is not None:
        with suppress(ValueError):  # A frequency string omits a business calendar's holidays.
            index.freq = frequency
    return index


def _decode_strings(items: list[str | None], storage: Any, na_value: Any) -> Any:
    if na_value is pd.NA:
        return pd.array(items, pd.StringDtype(storage))
    try:
        return pd.array(items, pd.StringDtype(storage, na_value))
    except TypeError:  # Before 2.3, pandas keeps its ordinary text as objects.
        return np.array([np.nan if item is None else item for item in items], dtype=object)


def _decode_sparse(stored: Any, rows: Any, length: int, fill_value: Any) -> Any:
    present = pd.arrays.SparseArray(stored, fill_value=fill_value, dtype=stored.dtype)
    indices = np.full(length, -1)
    indices[rows] = np.arange(len(rows))
    return present.take(indices, allow_fill=True, fill_value=fill_value).astype(present.dtype)


def _decode_timestamp(instant: np.datetime64, zone: str | None) -> pd.Timestamp:
    stamp = pd.Timestamp(instant)
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(zone)


def _decode_datetime(text: str, zone: str | None) -> dt.datetime:
    instant = dt.datetime.fromisoformat(text)
    return instant if zone is None else instant.astimezone(pd.Timestamp(0, tz=zone).tz)


_DECODERS: frozendict[str, Callable[..., Any]] = frozendict(
    {
        "dict": lambda *pairs: dict(pairs),
        "tuple": lambda *items: items,
        "frozenset": lambda *items: frozenset(items),
        "set": lambda *items: set(items),
        "range": range,
        "frame": _decode_frame,
        "series": _decode_series,
        "range_index": lambda numbers, name: pd.RangeIndex(numbers, name=name),
        "multi_index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
        "index": _decode_index,
        "objects": lambda items, shape: np.fromiter(items, object, len(items)).reshape(shape),
        "categorical": pd.Categorical.from_codes,
        "strings": _decode_strings,
        "arrow": pd.arrays.ArrowExtensionArray,
        "zoned": lambda utc, zone: pd.DatetimeIndex(utc).tz_localize("UTC").tz_convert(zone).array,
        "periods": lambda ordinals, step: pd.arrays.PeriodArray(
            ordinals, dtype=pd.PeriodDtype(step)
        ),
        "intervals": pd.arrays.IntervalArray.from_arrays,
        "sparse": _decode_sparse,
        "masked": lambda values, mask: _MASKED_ARRAY_TYPES[values.dtype.kind](values, mask),
        "NaT": lambda: pd.NaT,
        "timestamp": _decode_timestamp,
        "duration": pd.Timedelta,
        "period": lambda ordinal, step: pd.Period(ordinal=ordinal, freq=step),
        "datetime": _decode_datetime,
        "date": dt.date.fromisoformat,
        "time": dt.time.fromisoformat,
        "timedelta": dt.timedelta,
        "NA": lambda: pd.NA,
        "numpy_text": np.str_,
        "numpy": lambda dtype, digits: np.frombuffer(bytes.fromhex(digits), dtype)[0],
        "float": float,
        "complex": complex,
        "bytes": bytes.fromhex,
        "decimal": Decimal,
        "fraction": Fraction,
        "uuid": UUID,
        "interval": pd.Interval,
    }
)
