"""Settings and results as JSON."""

import re
from typing import Any

import numpy as np

from ...errors import ParameterError

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def summarize_setting(value: object) -> object:
    """Return a setting as JSON data, with any unsupported object replaced by its type name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):  # An object's label may hold its address, which differs each time.
        return _ADDRESS.sub("", value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [summarize_setting(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: summarize_setting(item) for key, item in value.items()}
    return type(value).__name__


def encode_result(value: object) -> object:
    """Return a task's result in a lossless JSON-serializable form."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode_result(item) for item in value]
    if type(value) is tuple:
        return {"$tuple": encode_result(list(value))}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode_result(item) for key, item in value.items()}
        return {"$dict": [encode_result(list(pair)) for pair in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": value.ravel().tolist(), "dtype": value.dtype.name, "shape": value.shape}
    raise ParameterError(
        f"With output, a result cannot contain a {type(value).__name__}. Return numbers, text, "
        "numeric arrays, or lists, tuples and dicts of those."
    )


def decode_result(record: dict[str, Any]) -> object:
    """Invert `encode_result` for one JSON object. This is an ``object_hook``."""
    if "$array" in record:
        return np.array(record["$array"], record["dtype"]).reshape(record["shape"])
    if "$tuple" in record:
        return tuple(record["$tuple"])
    return dict(record["$dict"]) if "$dict" in record else record
