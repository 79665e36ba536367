"""The manifest and the results of format 1, as format 2 has them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_RUN_NAMES = {"perform": "compare", "_one_resample": "bootstrap", "one_resample": "validate"}
_METRIC_NAMES = "masked unfilled squared absolute wrong variance_ratio correlation_error"
_SHORT_DIGEST = re.compile(r"^(\w+) [0-9a-f]{16}$")


def migrate_manifest(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a manifest with its kind of run and its settings as format 2 writes them."""

    def strip_digests(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip_digests(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(strip_digests, value))
        return _SHORT_DIGEST.sub(r"\1", value) if isinstance(value, str) else value

    name = _RUN_NAMES.get(stored.get("function", ""))
    return {**stored, "function": name, "settings": strip_digests(stored["settings"])}


def migrate_value(value: Any) -> Any:
    """Return a task's value as format 2 holds it."""
    if isinstance(value, dict) and isinstance(value.get("tallies"), np.ndarray):
        return value | {
            "columns": dict(zip(_METRIC_NAMES.split(), value["tallies"].T, strict=True))
        }
    return value
