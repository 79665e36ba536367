"""The conversion of a completed table to the input of a prediction model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ..common.formatting import format_list
from ..common.notes import Notes
from ..core.task import Job
from ..data.arrays import Floats, Mask
from ..data.containers import to_numpy_dtypes
from ..data.dummies import Dummies
from ..data.encode import encode_like
from ..data.scaling import Scaler
from ..data.table import Column, Table
from ..errors import DataError, ParameterError
from ..formula.evaluator import Evaluator, describe_unsupported_call
from ..formula.model_matrix import build_term_blocks
from ..formula.parser import Formula, parse
from ..formula.terms import Term, expand_tree
from ..formula.tree import Call, Node, get_tree_columns, walk
from ..imputers.mice.expressions import Translator
from ..imputers.mice.formulas import translate_variable


def encode_columns_like(frame: pd.DataFrame, columns: Sequence[Column]) -> Floats:
    """Return `columns` of `frame` as a matrix, encoded with those columns' levels."""
    values = np.empty((len(frame), len(columns)), order="F")
    series = [column_values for _, column_values in frame.items()]
    for j, column in enumerate(columns):
        values[:, j] = encode_like(series[column.position], column)
    return values


def select_columns(
    frame: pd.DataFrame, columns: Sequence[Column], indicators: Mapping[str, Mask]
) -> pd.DataFrame:
    """Return `columns` and `indicators` unencoded, for a model that selects columns by name."""
    selected = to_numpy_dtypes(frame.iloc[:, [column.position for column in columns]])
    return selected.assign(**{name: rows.astype(float) for name, rows in indicators.items()})


def build_translator(table: Table, labels: Sequence[Hashable]) -> Translator:
    """Return the translator of expressions in `labels` to the columns and codes of `table`."""
    is_used = np.ones(len(table.columns), bool)
    return Translator(Job(table, tuple(labels), table.missing, is_used, is_used, Notes()), 0)


def check_supported(*nodes: Node) -> None:
    """Raise a `ParameterError` for a function that only R can evaluate."""
    if call := describe_unsupported_call(*nodes):
        raise ParameterError(
            f"The formula of a prediction model runs without R, so it cannot contain {call}. Add "
            "the term to the table as a column."
        )


def expand_terms(formula: Formula, dot_positions: Sequence[int]) -> list[Term]:
    """Return the terms of a prediction model's formula."""
    tree, special = parse(formula), ("offset", "strata", "cluster")
    check_supported(*(n for n in walk(tree) if isinstance(n, Call) and n.name in special))
    try:
        terms = expand_tree(tree, dot_positions)
    except ParameterError:
        raise ParameterError(
            "The formula of a prediction model must have an intercept, no random effects, and its "
            "arithmetic inside I()."
        ) from None
    if not terms:
        raise ParameterError("The formula has no predictor. Add one right of the ~.")
    return terms


def find_term_columns(formula: Formula, dot_positions: Sequence[int]) -> list[int]:
    """Return the positions of the columns in a formula's terms, without those that it subtracts."""
    terms = expand_terms(formula, dot_positions)
    return get_tree_columns(*(node for term in terms for node in term))


@dataclass(frozen=True, eq=False)
class FormulaTerms:
    """The right side of a formula, with the knots and centres of the training rows."""

    terms: list[Term]
    columns: tuple[Column, ...]
    evaluator: Evaluator

    @classmethod
    def from_table(cls, text: str, labels: Sequence[Hashable], train: Table) -> Self:
        """Parse `text`. A dot expands to the columns of `train`."""
        formula = Formula(text, labels, range(len(labels)))
        translator = build_translator(train, labels)
        terms = [
            tuple(translate_variable(translator, node, train.values) for node in term)
            for term in expand_terms(formula, [column.position for column in train.columns])
        ]
        check_supported(*(node for term in terms for node in term))
        return cls(terms, train.columns, Evaluator(train.values))

    def build_matrix(self, values: Floats) -> Floats:
        """Return the design matrix without an intercept. It has NaN where an input is missing."""
        blocks = build_term_blocks(self.terms, self.columns, self.evaluator, values)
        for term, block in zip(self.terms, blocks, strict=True):
            inputs = get_tree_columns(*term)
            is_undefined = ~np.isfinite(block).all(axis=1) & ~np.isnan(values[:, inputs]).any(1)
            if is_undefined.any():
                labels = format_list(self.columns[j].label for j in inputs)
                raise DataError(
                    f"The formula's term in {labels} is not finite in {is_undefined.sum():,} rows. "
                    "Look for the log of an observed or imputed value below 0, or a value outside "
                    "the breaks of cut(). Set bounds for imputed values."
                )
        return np.hstack(blocks)


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """The coding of predictors as numbers and dummies, fitted to the training rows.

    A value that is still missing, as where it does not apply, gets the mean and an indicator.
    Without `standardise`, numbers keep their units and each first category is the reference.
    """

    predictors: tuple[Column, ...]
    terms: FormulaTerms | None
    scaler: Scaler
    dummies: Dummies
    is_incomplete: Mask
    standardise: bool

    @classmethod
    def from_frame(
        cls,
        train: pd.DataFrame,
        predictors: tuple[Column, ...],
        formula: str | None = None,
        *,
        standardise: bool = False,
    ) -> Self:
        """Fit the coding of `predictors`, or of the terms of `formula` in them."""
        table, terms = Table(encode_columns_like(train, predictors), predictors), None
        is_incomplete = np.asarray(table.missing.any(axis=0))
        if formula is not None:
            terms = FormulaTerms.from_table(formula, list(train.columns), table)
            matrix = terms.build_matrix(table.values)
            table = Table(matrix, tuple(Column(j, j, "numeric") for j in range(matrix.shape[1])))
        is_number = np.array([column.is_number for column in table.columns])
        scaler = Scaler.from_values(table.values, is_number, ddof=0)
        dummies = Dummies.from_table(table, by_frequency=False)
        return cls(predictors, terms, scaler, dummies, is_incomplete, standardise)

    def encode(self, frames: Sequence[pd.DataFrame], indicators: Mapping[str, Mask]) -> Floats:
        """Return the features of the rows of all `frames`, followed by `indicators`."""
        values = np.vstack([encode_columns_like(frame, self.predictors) for frame in frames])
        still_missing = np.isnan(values[:, self.is_incomplete])
        if self.terms is not None:
            values = self.terms.build_matrix(values)
        if self.standardise:
            coded = np.nan_to_num(self.dummies.encode(self.scaler.apply(values)))
        else:
            coded = self.dummies.encode(values)
            coded = np.where(np.isnan(coded), self.scaler.centre[self.dummies.source], coded)
            coded = coded[:, self.dummies.codes != 0]
        return np.column_stack([coded, still_missing, *indicators.values()])
