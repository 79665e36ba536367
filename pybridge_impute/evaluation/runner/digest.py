"""A digest of a value that is the same in every process.

A hash of the pickle is unsuitable: it depends on a table's memory layout, and covers a function's
name but not its code.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

SCALAR_TYPES = (str, bytes, int, float, complex, type(None), range, np.generic)
DATA_TYPES = (*SCALAR_TYPES, tuple, list, dict, set, np.ndarray, pd.DataFrame, pd.Series)


class Node(NamedTuple):
    """The input of a digest for one value: a type name and the value's components."""

    kind: str
    parts: list[Any]


# Converts a function, class or estimator to a `Node`, and returns None for any other value.
Describe = Callable[[Any], Node | None]


def compute_digest(value: object, describe: Describe) -> str:
    """Return the SHA-256 of a value's content. Stored run directories require it to be stable."""
    hasher = hashlib.sha256()
    for chunk in _iterate_chunks(value, describe, ()):
        hasher.update(b"%d:%b" % (len(chunk), chunk))
    return hasher.hexdigest()


def _iterate_chunks(
    value: Any, describe: Describe, ancestor_ids: tuple[int, ...]
) -> Iterator[bytes]:
    if isinstance(value, SCALAR_TYPES):
        yield repr(value.item() if isinstance(value, np.generic) else value).encode()
    elif isinstance(value, np.ndarray) and value.dtype != object and not describe(value):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.tobytes()
    elif id(value) not in ancestor_ids:
        node = value if isinstance(value, Node) else describe(value)
        kind, parts = node or Node(type(value).__name__, _get_parts(value, describe))
        yield f"{kind}[{len(parts)}]".encode()
        for part in parts:
            yield from _iterate_chunks(part, describe, (*ancestor_ids, id(value)))


def _get_parts(value: Any, describe: Describe) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Set):
        return sorted(compute_digest(item, describe) for item in value)
    if isinstance(value, np.ndarray):
        return [value.shape, *value.ravel()]
    if isinstance(value, pd.DataFrame):
        return [value.index, *(get_column_parts(series) for _, series in value.items())]
    if isinstance(value, pd.Series):
        return [value.index, get_column_parts(value)]
    if isinstance(value, pd.Index):
        return get_column_parts(value.to_flat_index().to_series())
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    try:
        return [value.__reduce_ex__(2)[:3]]
    except TypeError:  # Such as an open file, which has no content to compare.
        return []


def get_column_parts(series: pd.Series[Any]) -> list[Any]:
    """Return a column's name, dtype and values, without its index."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return [series.name, dtype.categories, dtype.ordered, series.cat.codes.to_numpy()]
    return [series.name, str(dtype), series.to_numpy()]
