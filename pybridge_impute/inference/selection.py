"""The rows that a model is fitted to, and their weights, in each imputation."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ..common.formatting import format_count
from ..common.notes import Notes
from ..core.engines import NeedsR
from ..core.operations.jackknife import get_sample_mask
from ..core.result import Imputation
from ..data.arrays import Floats, Mask
from ..data.encode import get_content_type, to_floats
from ..errors import DataError, ParameterError
from ..formula.parser import Expression
from .backends.native.variables import evaluate_in_each_table
from .backends.r_tables import RTables

_EXPECTED_VALUES = frozendict(subset="True or False", weights="a number")


@dataclass(frozen=True, eq=False)
class Selection:
    """Two arrays with a row for each imputation and a column for each row of the table.

    Attributes
    ----------
    kept : ndarray of bool
        The rows in the subset that have a weight above zero.
    weights : ndarray or None
    """

    kept: Mask
    weights: Floats | None = None

    @classmethod
    def from_options(
        cls, imputation: Imputation, subset: Any, weights: Any, notes: Notes, engine: str = "auto"
    ) -> Self:
        """Evaluate with_'s `subset` and `weights`. `engine` evaluates those that are R code."""
        kept, numbers = np.ones((imputation.m, len(imputation.data)), dtype=bool), None
        if subset is not None:
            subset_values = _evaluate(imputation, subset, "subset", engine)
            kept = subset_values == 1
            if missing_count := int(np.isnan(subset_values).any(axis=0).sum()):
                notes.caution(
                    f"subset is missing in {format_count(missing_count, 'row')}, which were left "
                    "out.",
                    code="missing_subset",
                )
        if weights is not None:
            numbers = _evaluate(imputation, weights, "weights", engine)
            usable = np.isfinite(numbers) & (numbers >= 0)
            if invalid_count := int((kept & ~usable).any(axis=0).sum()):
                raise DataError(
                    "weights is missing, negative or infinite in "
                    f"{format_count(invalid_count, 'row')}. Correct those weights, or leave the "
                    "rows out with subset=."
                )
            numbers = np.where(usable, numbers, 0)
            kept &= numbers > 0
        sizes = kept.sum(axis=1)
        if not sizes.all():
            raise DataError("subset and weights leave no row for the model. Widen them.")
        # Subgroup membership may depend on imputed values, and Rubin's rules cover its uncertainty.
        if (kept != kept[0]).any():
            notes.remark(
                f"The subset depends on imputed values, and has {sizes.mean():,.0f} rows on "
                "average. The intervals allow for that.",
                code="imputed_subset",
            )
        return cls(kept & get_sample_mask(imputation), numbers)

    def equals(self, other: Selection) -> bool:
        """Return whether `other` has the same rows and weights."""
        pairs = ((self.kept, other.kept), (self.weights, other.weights))
        return all(np.array_equal(np.asarray(left), np.asarray(right)) for left, right in pairs)


def _evaluate(imputation: Imputation, argument: Any, option: str, engine: str) -> Floats:
    labels = list(imputation.data.columns)
    if callable(argument):
        per_imputation = [argument(table) for table in imputation]
    elif pd.api.types.is_scalar(argument) and labels.count(argument) == 1:
        per_imputation = _get_completed_columns(imputation, labels.index(argument))
    elif isinstance(argument, str):
        per_imputation = _evaluate_expression(imputation, Expression(argument, labels), engine)
    else:
        per_imputation = [argument] * imputation.m
    return np.array(
        [_validate_values(values, imputation.data.index, option) for values in per_imputation]
    )


def _get_completed_columns(imputation: Imputation, position: int) -> list[pd.Series[Any]]:
    if position not in imputation.cells:
        return [imputation.data.iloc[:, position]] * imputation.m
    return [imputation.frame(i).iloc[:, position] for i in range(imputation.m)]


def _evaluate_expression(imputation: Imputation, expression: Expression, engine: str) -> list[Any]:
    if not expression.columns:
        return [None]
    if engine != "r":
        try:
            return list(evaluate_in_each_table(imputation, expression))
        except NeedsR:
            if engine == "python":
                raise
    return [
        reply and (pd.array(reply[1], dtype="boolean") if reply[0][0] else reply[1])
        for reply in RTables.from_expression(imputation, expression).call("evaluate_expression")
    ]


def _validate_values(values: Any, index: pd.Index[Any], option: str) -> Floats:
    if isinstance(values, pd.Series) and not values.index.equals(index):
        if not (values.index.is_unique and index.isin(values.index).all()):
            raise DataError(f"{option} has other row labels than the table. Use the table's index.")
        values = values.loc[index]
    if np.shape(values) == (len(index),):
        series = pd.Series(values)
        if get_content_type(series) in ("logical", "numeric", "integer"):
            numbers = to_floats(series)
            if option == "weights" or np.isin(numbers[~np.isnan(numbers)], (0, 1)).all():
                return numbers
    raise ParameterError(
        f"{option} must give {_EXPECTED_VALUES[option]} for each of the {len(index):,} rows. Pass "
        "a column's name, an R expression such as 'age > 8' or '1 / p', or a function of the "
        "table."
    )
