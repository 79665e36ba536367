"""The design matrix of a formula's terms, in the order and coding of R's ``model.matrix``."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..data.arrays import Floats
from ..data.design import get_contrasts
from ..data.table import Column
from .evaluator import Evaluator
from .terms import Term
from .tree import Call, Node, Variable


def is_categorical(variable: Node) -> bool:
    """Return whether a variable of a term is encoded as dummy columns."""
    if isinstance(variable, Call):
        return variable.name in ("as.logical", "factor", "cut")
    return isinstance(variable, Variable) and variable.is_factor


def build_term_blocks(
    terms: Sequence[Term],
    columns: Sequence[Column],
    evaluate: Evaluator,
    rows: Floats,
    indices: Iterable[int] | None = None,
) -> list[Floats]:
    """Return the design columns of each term, or of those at `indices`, assuming an intercept."""
    blocks = []
    for index in range(len(terms)) if indices is None else indices:
        term, block = terms[index], np.ones((len(rows), 1))
        for variable in term:
            values = evaluate(variable, rows)
            if is_categorical(variable):
                use_contrasts = needs_contrasts(terms, index, variable)
                values = _encode_factor(variable, values, use_contrasts, columns, evaluate)
            block = multiply_blocks(block, values.reshape(len(rows), -1))
        blocks.append(block)
    return blocks


def needs_contrasts(terms: Sequence[Term], index: int, factor: Node) -> bool:
    """Return whether an earlier term, or the intercept, covers the rest of term `index`.

    Otherwise `factor` needs a dummy column for every level.
    """
    others = set(terms[index]) - {factor}
    return not others or any(others <= set(earlier) for earlier in terms[:index])


def multiply_blocks(left: Floats, right: Floats) -> Floats:
    """Return the products of all pairs of columns, with those of `left` varying fastest."""
    return (right[:, :, np.newaxis] * left[:, np.newaxis]).reshape(len(left), -1)


def _encode_factor(
    variable: Node,
    codes: Floats,
    use_contrasts: bool,
    columns: Sequence[Column],
    evaluate: Evaluator,
) -> Floats:
    """Encode a factor's `codes` by contrasts, or else by one dummy column per level."""
    if isinstance(variable, Variable):
        column = columns[variable.column]
        coding = get_contrasts(column) if use_contrasts else np.eye(len(column.levels))
    else:
        if isinstance(variable, Call) and variable.name == "as.logical":
            codes, level_count = codes + 1, 2
        else:
            level_count = int(np.fmax.reduce(evaluate(variable, evaluate.whole), initial=1))
        coding = np.eye(level_count)[:, int(use_contrasts) :]
    indices = np.minimum(np.nan_to_num(codes), len(coding)).astype(np.intp)
    encoded: Floats = np.vstack([np.full(coding.shape[1], np.nan), coding])[indices]
    return encoded
