"""The arguments of mice's ``ampute`` that give a rate of missing values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.r_imputers import to_r_argument
from ...data.arrays import Floats, Mask
from ...errors import ParameterError


def build_arguments(
    r_args: Mapping[str, Any], rate: float, by: str, maskable: Mask
) -> dict[str, object]:
    """Return the arguments with which mice hides `rate` of the rows, or of the `maskable` cells.

    mice 3.19 converts a fraction of cells to one of rows wrongly for patterns of unequal size. It
    also misaligns `type` and `odds` when it removes a pattern of ones. So both steps are done here.
    """
    arguments = {name: value for name, value in r_args.items() if value is not None}
    patterns = 1 - np.eye(len(maskable))[maskable]
    if "patterns" in arguments:
        patterns = _parse_matrix("patterns", arguments["patterns"], len(maskable))
    sizes = (patterns[:, maskable] == 0).sum(axis=1)
    if not np.isin(patterns, (0, 1)).all() or not sizes.any():
        raise ParameterError(
            "r_args['patterns'] must hold only 0 and 1, with a 0 in a column that may be masked; "
            f"got {patterns.tolist()}."
        )
    arguments["patterns"] = patterns
    if "freq" in arguments:
        arguments["freq"] = _parse_matrix("freq", arguments["freq"], 1).ravel()
    if "weights" in arguments:
        arguments["weights"] = _parse_matrix("weights", arguments["weights"], len(maskable))
    if "odds" in arguments:
        arguments["odds"] = _parse_matrix("odds", arguments["odds"], None)
    if np.size(arguments.get("type", "RIGHT")) > 1:
        arguments["type"] = np.asarray(arguments["type"])
    for name in ("patterns", "freq", "weights", "odds", "type"):
        if isinstance(values := arguments.get(name), np.ndarray):
            arguments[name] = _select_patterns(name, values, sizes > 0)

    frequencies = arguments.get("freq", np.ones(np.count_nonzero(sizes)))
    if not (np.isfinite(frequencies).all() and frequencies.min() >= 0 and frequencies.any()):
        raise ParameterError(
            "r_args['freq'] must be non-negative, and positive for a pattern that hides a cell; "
            f"got {r_args['freq']!r}."
        )
    max_rate = 1.0
    if by == "cells":
        max_rate = np.average(sizes[sizes > 0], weights=frequencies) / maskable.sum()
    if rate > max_rate + 1e-12:
        raise ParameterError(
            f"mice's ampute hides one pattern a row, so at most {max_rate:.1%} of these cells; got "
            f"rate={rate:g}. Lower rate, use by='rows', or give larger patterns in r_args."
        )
    return {
        name: value if np.ndim(value) == 2 else to_r_argument(np.asarray(value).tolist())
        for name, value in (arguments | {"prop": min(rate / max_rate, 1.0)}).items()
    }


def _parse_matrix(name: str, value: Any, column_count: int | None) -> Floats:
    """Return an argument as a matrix. A flat list is read by rows, as in mice."""
    try:
        matrix = np.array(value, float)
        if matrix.ndim < 2:
            matrix = matrix.reshape(-1, column_count or matrix.size)
        if matrix.ndim == 2 and column_count in (None, matrix.shape[1]):
            return matrix
    except TypeError, ValueError:
        pass
    shape = f"rows of {column_count} numbers" if (column_count or 0) > 1 else "numbers"
    raise ParameterError(f"r_args[{name!r}] must hold {shape}; got {value!r}.")


def _select_patterns(name: str, values: Any, is_incomplete: Mask) -> Any:
    """Return the entries of `values` for the patterns that hide a cell."""
    if len(values) == len(is_incomplete):
        return values[is_incomplete]
    if len(values) != is_incomplete.sum():
        raise ParameterError(
            f"r_args[{name!r}] must have one entry for each of the {len(is_incomplete)} patterns; "
            f"got {len(values)}."
        )
    return values
