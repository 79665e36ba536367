"""Reading the run directories of release 0.2.0.

That release left a parameter out of an imputer's digest if it had its default. Its defaults are
therefore part of the format, and must not follow changes elsewhere.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core.estimator import Imputer
from . import format1
from .fingerprint import Fingerprint, get_class_name, get_set_parameters, is_default

LIMITATIONS_NOTE = (
    "That format has no checksums, and does not cover global values such as dates and frozendicts."
)
_ENGINE = {"engine": None, "strings_as_factors": True}
# The defaults that differ from those of format 1. Those of None or False that it lacks are omitted.
_CHANGED_DEFAULTS: dict[str, dict[str, Any]] = {
    "Boosted": {"max_samples": 20_000, "n_estimators": 80},
    "KNN": {"scale": "auto"},
    "Mice": _ENGINE,
    "MissForest": _ENGINE,
    "SklearnForest": {"min_samples_leaf": None},
    "SklearnTree": {"min_samples_leaf": None},
    "VimIRMI": {"eps": 5, "maxit": 100, "noise": True},
    "VimKNN": _ENGINE,
}
_METRICS = "masked unfilled squared absolute wrong variance_ratio correlation_error"


class _Fingerprint(Fingerprint):
    """The digests of release 0.2.0. With `passed`, today's defaults count as explicitly set."""

    def __init__(self, inputs: Mapping[str, object], includes_defaults: bool) -> None:
        self._includes_defaults = includes_defaults
        super().__init__(inputs)

    def _get_parameters(self, estimator: Any) -> dict[str, Any]:
        parameters = get_set_parameters(estimator)
        if not isinstance(estimator, Imputer):
            return parameters
        name, values = get_class_name(type(estimator)), estimator.parameters()
        defaults = format1.PARAMETERS.get(name, {}) | _CHANGED_DEFAULTS.get(name, {})
        if self._includes_defaults:
            parameters |= {key: values[key] for key in defaults if key in values}
        return {
            key: value
            for key, value in sorted(parameters.items())
            if not is_default(value, defaults.get(key, ...))
        }


def compute_digests(inputs: Mapping[str, object]) -> Iterator[dict[str, str]]:
    """Yield each set of digests that release 0.2.0 may have stored for these inputs."""
    return (_Fingerprint(inputs, includes_defaults).inputs for includes_defaults in (False, True))


def has_expected_keys(function: str, task: Any, value: Any) -> bool:
    """Return whether a task's value, which has no checksum, has the keys that are read from it."""
    if function == "compare" and task[0] == "cells":
        return bool(
            value.keys() >= {"columns", "seconds", "m", "provenance"}
            and not value.keys().isdisjoint({"energy_distance", "tallies"})  # Format 2, or 1.
            and _has_arrays(value["columns"], _METRICS)
            and value["provenance"].keys() >= {"engine", "versions"}
        )
    if function == "sensitivity":
        return "engine" in value and _has_arrays(value, "pooled means")
    if function == "validate":
        return _has_arrays(value, "scores calibration")
    return function != "bootstrap" or isinstance(value, np.ndarray)


def _has_arrays(value: Mapping[str, Any], keys: str) -> bool:
    return all(isinstance(value.get(key), np.ndarray) for key in keys.split())
