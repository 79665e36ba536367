"""The provenance record of a result: method, parameters, seed, versions and platform."""

import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from .._version import __version__


def build_provenance(
    method: str,
    parameters: Mapping[str, object],
    randomness: Mapping[str, object] | None = None,
    r_versions: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Return a JSON-serializable provenance record.

    Parameters
    ----------
    method, parameters
        What was run.
    randomness : dict, optional
        `RStream.record` of the random stream as it was before the call.
    r_versions : dict, optional
        The versions of R and of the packages that ran, or None if R did not.
    """
    record = {"method": method, "parameters": _to_json_value(parameters), **(randomness or {})}
    r_package_versions = dict(r_versions or {})
    r_blas = r_package_versions.pop("R BLAS", None)
    return record | {
        "engine": "python" if r_versions is None else "r",
        "versions": _get_python_versions() | r_package_versions,
        "blas": f"{r_blas}; numpy has {_describe_python_blas()}"
        if r_blas
        else _describe_python_blas(),
        "platform": _describe_platform(),
    }


def _to_json_value(value: object) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if hasattr(value, "shape"):
        return f"{type(value).__name__} of shape {value.shape}"
    return getattr(value, "__qualname__", None) or repr(value)


@cache
def _get_python_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "pandas", "scikit-learn", "numba")}
    return {"pybridge_impute": __version__, "python": platform.python_version()} | libraries


@cache
def _describe_python_blas() -> str:
    """Return the BLAS and its CPU kernel, which determine the last bits of a regression."""
    for library in threadpool_info():
        if library["user_api"] == "blas":
            parts = (library.get(key) for key in ("internal_api", "version", "architecture"))
            return " ".join(filter(None, parts))
    return "an unknown BLAS"


@cache
def _describe_platform() -> str:
    return f"{platform.system()} {platform.machine()}"
