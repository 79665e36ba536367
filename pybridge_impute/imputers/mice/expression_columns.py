"""The columns that mice's expressions refer to."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from ...data.frames import get_column_positions
from ...errors import ParameterError
from ...formula.parser import Expression, Formula


def find_expression_columns(
    labels: tuple[Hashable, ...],
    passive: Mapping[int, str],
    *,
    delta: Mapping[Any, Any],
    post: Mapping[Any, str],
    formulas: Mapping[Any, str],
) -> list[int]:
    """Return the positions of the columns that the options read, write or convert to codes."""
    columns = {
        *passive,
        *get_column_positions(labels, delta, "delta"),
        *get_column_positions(labels, post, "post"),
    }
    # An invalid expression is reported later, with the name of its option and column.
    with suppress(ParameterError):
        for text in passive.values():
            columns.update(Formula(text, labels).terms)
        for text in (*delta.values(), *post.values()):
            if isinstance(text, str):
                columns.update(Expression(text, labels).columns)
        for text in map(str, formulas.values()):
            formula = Formula(text if "~" in text else f"~ {text}", labels)
            if formula.functions & {"as.numeric", "as.integer"}:
                columns.update(formula.terms)
    return sorted(columns)
