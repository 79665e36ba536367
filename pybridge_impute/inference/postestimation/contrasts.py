"""Linear combinations of coefficients, and differences between two sets of predictor values."""

import ast
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.formatting import format_list, format_suggestion
from ...data.arrays import Floats
from ...errors import ParameterError
from ..estimates import Estimates
from .designs import (
    Design,
    as_rows,
    cast_predictors,
    check_defined,
    check_predictor_names,
    format_predictor_values,
)

_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_BOUNDARY_PATTERN = r"(?=[\s+\-*/)]|$)"
_MAX_LENGTH = 10_000


class Contrasts(NamedTuple):
    """The names of contrasts and, per imputation, their values and coefficient weights."""

    names: list[str]
    values: list[Floats]
    weights: list[Floats]


def build_term_contrasts(what: Any, results: Sequence[Estimates]) -> Contrasts:
    """Build contrasts from one or more linear combinations of terms, such as ``"a - b"``."""
    texts = list(what) if isinstance(what, list | tuple) else [what]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ParameterError(
            "A contrast is a sum of terms, such as 'a - b', or two sets of values, such as "
            "{'age': 70}, versus={'age': 50}."
        )
    weights = [
        np.array([parse_combination(text, result.terms) for text in texts]) for result in results
    ]
    values = [w @ result.values for w, result in zip(weights, results, strict=True)]
    return Contrasts(texts, values, weights)


def build_value_contrasts(
    what: Any, versus: Any, at: Any, design: Design, results: Sequence[Estimates]
) -> Contrasts:
    """Build contrasts as the linear predictor at `what` minus that at `versus`."""
    first, second, fixed = _broadcast_values(what, versus, at)
    check_predictor_names(design, [*first, *fixed])
    names = [
        f"{format_predictor_values(a)} vs {format_predictor_values(b)}"
        + (f" at {format_predictor_values(c)}" if c else "")
        for a, b, c in zip(*map(_to_records, (first, second, fixed)), strict=True)
    ]
    endpoints = [
        cast_predictors(design, pd.concat([endpoint, fixed], axis=1))
        for endpoint in (first, second)
    ]
    changed = {label for label in first if not endpoints[0][label].equals(endpoints[1][label])}
    _check_comparable(changed, set(endpoints[0]), design, results[0])
    values = pd.concat(endpoints, ignore_index=True)
    # The other predictors cancel out, so any row of the data can supply them.
    tables = [
        replace_columns(table.iloc[np.zeros(len(values), int)], dict(values.items()))
        for table in design.tables
    ]
    matrices = design.build_matrices(tables)
    check_defined(matrices, pd.Index([*names, *names]))
    weights = [np.subtract(*np.split(matrix.x, 2)) for matrix in matrices]
    offsets = [np.subtract(*np.split(matrix.offset, 2)) for matrix in matrices]
    per_imputation = zip(weights, offsets, results, strict=True)
    return Contrasts(
        names, [w @ result.values + offset for w, offset, result in per_imputation], weights
    )


def replace_columns(table: pd.DataFrame, columns: Mapping[Hashable, Any]) -> pd.DataFrame:
    """Return a copy of `table` with a default index and with `columns` replaced."""
    changed = table.reset_index(drop=True)
    for label, values in columns.items():
        changed[label] = values
    return changed


def _to_records(frame: pd.DataFrame) -> list[dict[Hashable, Any]]:
    return [{label: frame[label].iloc[i] for label in frame} for i in range(len(frame))]


def _broadcast_values(
    what: Any, versus: Any, at: Any
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the three sets of predictor values, broadcast to the same row count."""
    if not all(isinstance(values, Mapping | pd.DataFrame) for values in (what, versus)):
        raise ParameterError(
            "what and versus must be two sets of values, as in contrast({'age': 70}, "
            "versus={'age': 50}). A sum of terms takes neither versus nor at."
        )
    first, second = as_rows(what), as_rows(versus)
    fixed = pd.DataFrame(index=[0]) if at is None else as_rows(at)
    if misplaced := set(first).symmetric_difference(second) | set(first).intersection(fixed):
        raise ParameterError(
            f"Specify {format_list(sorted(misplaced, key=str))} either in both sets of values, or "
            "in at."
        )
    frames = (first, second[first.columns], fixed)
    row_count = max(map(len, frames))
    if any(len(frame) not in (1, row_count) for frame in frames):
        raise ParameterError(f"Each predictor needs one value, or {row_count} like the others.")
    first, second, fixed = (
        f.iloc[np.arange(row_count) % len(f)].reset_index(drop=True) for f in frames
    )
    return first, second, fixed


def _check_comparable(
    changed: set[Hashable], specified: set[Hashable], design: Design, result: Estimates
) -> None:
    if strata := [label for label in design.strata if label in changed]:
        raise ParameterError(
            f"Each stratum of {format_list(strata)} has its own baseline, so no single ratio "
            "compares them. Compare their survival() instead."
        )
    interacting = set[Hashable]().union(
        *(columns for columns in result.columns if columns & changed)
    )
    if unspecified := [label for label in design.tables[0] if label in interacting - specified]:
        raise ParameterError(
            f"The difference depends on {format_list(unspecified)}, through an interaction. Pass "
            f"at={{{unspecified[0]!r}: ...}}, or average over the rows with marginal_effects()."
        )


def parse_combination(text: str, terms: Sequence[Hashable]) -> Floats:
    """Return the weight of each of `terms` in the linear combination `text`."""
    if len(text) > _MAX_LENGTH:
        raise ParameterError(
            f"A contrast has at most {_MAX_LENGTH:,} characters; got {len(text):,}."
        )
    try:
        tree = ast.parse(_convert_to_python(text, [str(term) for term in terms]), mode="eval")
        with np.errstate(all="ignore"):
            weights = _evaluate_node(tree.body, len(terms))
    except SyntaxError, RecursionError:
        weights = None
    if weights is None or not np.ndim(weights) or not np.isfinite(weights).all():
        raise ParameterError(
            f"{text!r} is not a linear combination of terms. Add and subtract terms, and multiply "
            "or divide them by numbers, as in '2 * a - b'. An interaction is a:b."
        )
    if not weights.any():
        raise ParameterError(f"The terms of {text!r} cancel out. Compare different terms.")
    return weights


def _convert_to_python(text: str, names: list[str]) -> str:
    """Replace each term by t0, t1, ... and reject anything but terms, numbers and arithmetic."""
    term_names = [
        n
        for n in sorted(names, key=len, reverse=True)
        if not re.fullmatch(f"{_NUMBER_PATTERN}|", n)
    ]
    name_pattern = "|".join(map(re.escape, term_names)) or "(?!)"
    token = re.compile(
        rf"`(?P<quoted>[^`]*)`|(?P<term>{name_pattern}){_BOUNDARY_PATTERN}|{_NUMBER_PATTERN}{_BOUNDARY_PATTERN}|[-+*/()]"
    )
    tokens, remaining = [], text
    while remaining := remaining.lstrip():
        match = token.match(remaining)
        name = (match["quoted"] or match["term"]) if match else re.split(r"\s[-+*/]", remaining)[0]
        if match is None or (name and name not in names):
            raise ParameterError(
                f"The model has no term {name!r}. {format_suggestion(name, names)}"
            )
        tokens.append(f"t{names.index(name)}" if name else match[0])
        remaining = remaining[match.end() :]
    return " ".join(tokens)


def _evaluate_node(node: ast.expr, term_count: int) -> Floats:
    """Evaluate `node` to a 0-d array if it is a number, and otherwise to a vector of weights."""
    match node:
        case ast.Constant(int() | float() as number):
            return np.array(float(str(number)))
        case ast.Name(name):
            return np.eye(1, term_count, int(name[1:])).ravel()
        case ast.UnaryOp(operator, operand):
            return (
                -_evaluate_node(operand, term_count)
                if isinstance(operator, ast.USub)
                else _evaluate_node(operand, term_count)
            )
        case ast.BinOp(left, operator, right):
            a, b = _evaluate_node(left, term_count), _evaluate_node(right, term_count)
            match operator:
                case ast.Add() if a.ndim == b.ndim:
                    return a + b
                case ast.Sub() if a.ndim == b.ndim:
                    return a - b
                case ast.Mult() if not (a.ndim and b.ndim):
                    return a * b
                case ast.Div() if not b.ndim:
                    return a / b
    raise SyntaxError
