"""What the chains and new rows share: the predictors of a formula, and shifted log odds."""

from dataclasses import replace

import numpy as np

from ...data.arrays import Floats, Ints
from ...data.table import Column, Table
from ...formula.evaluator import Evaluator
from ...formula.model_matrix import build_term_blocks
from ...formula.tree import get_tree_columns
from .categorical import expit
from .regression import Regression
from .spec import FitError, Visit


def expand_formula(
    table: Table, visit: Visit, evaluate: Evaluator
) -> tuple[Table, Visit, list[list[int]]]:
    """Expand a visit's formula into a table of predictor columns and an equivalent visit on it.

    The list has, for each predictor, the columns that it is computed from.
    """
    terms = visit.terms or ()
    blocks = build_term_blocks(terms, table.columns, evaluate, evaluate.whole)
    values = np.column_stack([*blocks, table.values[:, visit.target]])
    if np.isinf(values).any():
        raise FitError("a term of its formula became infinite. Set bounds, or change the term")
    count = values.shape[1] - 1
    columns = (*(Column(k, k, "numeric") for k in range(count)), table.columns[visit.target])
    sources = [
        get_tree_columns(*term)
        for term, block in zip(terms, blocks, strict=True)
        for _ in range(block.shape[1])
    ]
    expanded_visit = replace(visit, target=count, predictors=tuple(range(count)), terms=None)
    return Table(np.asfortranarray(values), columns), expanded_visit, sources


def get_logit_sign(regression: Regression) -> int:
    """Return 1 if a binary model's classes are in the column's level order, and otherwise -1."""
    levels: Ints = regression.build_class_sample()[1]
    return 1 if levels[0] < levels[-1] else -1


def shift_uniforms(uniforms: Floats, shifts: Floats) -> Floats:
    """Add `shifts` to the logits of `uniforms`, equivalent to subtracting from the model logit."""
    return expit(np.log(uniforms / (1 - uniforms)) + shifts)
