"""Conversion of the specification in an R mids object to parameters of `Mice`.

The object's R code is never run. Code that the formula parser accepts is converted, and any other
code raises an error.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from ...core.imputed_table import ImputedTable
from ...data.labels import format_as_r
from ...errors import ParameterError
from ...formula.evaluator import SUMMARIES
from ...formula.parser import Expression, Formula
from ...formula.rendering import quote_label

_DRAWS_PATTERN = r"imp\s*\[\[\s*j\s*\]\]\s*\[\s*,\s*i\s*\]"
_SQUEEZE_PATTERN = (
    rf"(?:mice::)?squeeze\(\s*({_DRAWS_PATTERN})\s*,"
    r"\s*(?:bounds\s*=\s*)?c\(([^(),]+),([^(),]+)\)\s*\)"
)


def parameters_of(imputation: ImputedTable) -> dict[str, Any]:
    """Return the parameters with which `Mice` continues the chains as ``mice.mids`` would."""
    state, labels = imputation.state, list(imputation.data.columns)
    label_of = {format_as_r(label): label for label in labels}
    parameters: dict[str, dict[Any, Any]] = {
        "method": dict.fromkeys(labels, ""),
        **{name: {} for name in ("predictor_matrix", "formulas", "post", "blots")},
    }
    visited = [name for name in state["visit_sequence"] if state["block_methods"].get(name)]
    blocks = {name: [label_of[column] for column in state["blocks"][name]] for name in visited}
    for name, columns in blocks.items():
        method = state["block_methods"][name]
        for label in columns:
            parameters["method"][label] = method
            if method.startswith("~"):
                _parse_code(Formula, method, labels, f"The passive method of {label!r}")
            elif state["calltype"].get(name) == "formula":
                parameters["formulas"][label] = _convert_formula(
                    state["formulas"][name], label, labels
                )
            else:
                row = state["block_predictors"].loc[name]
                parameters["predictor_matrix"][label] = {
                    label_of[k]: int(v) for k, v in row.items() if v
                }
            if (code := state["post"].get(format_as_r(label))) and not method.startswith("~"):
                parameters["post"][label] = _convert_post(code, label, labels)
            if blots := state["blots"].get(name):
                parameters["blots"][label] = {
                    key: _unwrap_scalar(value) for key, value in blots.items()
                }
    is_grouped = any(len(columns) > 1 for columns in blocks.values())
    return parameters | {
        "blocks": list(blocks.values()) if is_grouped else None,
        "visit_sequence": [label for name in visited for label in blocks[name]],
        "where": state["where"],
        "ignore": state["ignore"],
        # mice has made these removals already.
        "r_args": {"remove.constant": False, "remove.collinear": False},
        "verbatim": True,
    }


def _unwrap_scalar(value: Any) -> Any:
    is_single = isinstance(value, np.ndarray | list | pd.Series) and len(value) == 1
    return np.asarray(value).item() if is_single else value


def _parse_code[T: Expression](
    parser_class: type[T], code: str, labels: list[Any], description: str
) -> T:
    """Parse `code` as a `parser_class`, or raise an error that starts with `description`."""
    try:
        return parser_class(code, labels)
    except ParameterError:
        raise _build_r_code_error(description) from None


def _build_r_code_error(description: str) -> ParameterError:
    return ParameterError(
        f"{description} in this mids is R code, which extend does not run. If you trust the "
        'object, use run_r("mice::mice.mids(imp, maxit = 5, printFlag = FALSE)", imp=imp).'
    )


def _convert_formula(code: str, label: Any, labels: list[Any]) -> str:
    """Return a block's formula for one column, with the block's other columns as extra terms."""
    formula = _parse_code(Formula, code, labels, f"The formula of {label!r}")
    right = formula.code(lambda p: quote_label(labels[p]), lambda text: f'"{text}"').partition(
        " ~ "
    )[2]
    others = [quote_label(labels[p]) for p in formula.response if labels[p] != label]
    return " + ".join([right, *others]) + f" - {quote_label(label)}"


def _convert_post(code: str, label: Any, labels: list[Any]) -> str:
    """Convert an assignment to the imputed values, such as ``squeeze``, to an expression."""
    if assigned := re.fullmatch(rf"\s*{_DRAWS_PATTERN}\s*<-(.*)", code, re.DOTALL):
        squeezed = re.sub(_SQUEEZE_PATTERN, r"pmin(pmax(\1, \2), \3)", assigned[1])
        # An unquoted name in post code is an R variable, not a column.
        expression = _parse_code(
            Expression, re.sub(_DRAWS_PATTERN, "0", squeezed), [], f"The post of {label!r}"
        )
        if expression.functions.isdisjoint({*SUMMARIES, "scale", "cut"}):
            return re.sub(_DRAWS_PATTERN, lambda _: quote_label(label), squeezed)
    raise _build_r_code_error(f"The post of {label!r}")
