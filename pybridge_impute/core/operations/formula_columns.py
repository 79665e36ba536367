"""Evaluation of the passive formulas that `Imputation.assign` accepts."""

import numpy as np
import pandas as pd

from ...data.arrays import Floats
from ...data.encode import get_content_type, to_floats
from ...errors import ParameterError
from ...formula.evaluator import Evaluator, describe_unsupported_call
from ...formula.parser import Formula, parse

_REMEDY = "Pass a function of the table to assign instead."


def evaluate_formula(text: str, table: pd.DataFrame) -> Floats:
    """Return the value in each row of a formula of numbers, such as ``~ rowSums(cbind(a, b))``."""
    formula = Formula(text, list(table.columns))
    tree = parse(formula)
    if unsupported := "quoted text" if formula.texts else describe_unsupported_call(tree):
        raise ParameterError(f"assign cannot evaluate {unsupported} in {text!r}. {_REMEDY}")
    reads_codes = not formula.functions.isdisjoint({"as.numeric", "as.integer"})
    values = np.zeros(table.shape)
    for position in formula.terms:
        series = table.iloc[:, position]
        if get_content_type(series) == "category" and not reads_codes:
            series = series.astype(object)
        if get_content_type(series) not in ("numeric", "integer", "logical"):
            raise ParameterError(
                f"A formula in assign computes with numbers, but {series.name!r} has dtype "
                f"{table.dtypes.iloc[position]}. {_REMEDY}"
            )
        values[:, position] = to_floats(series)
    try:
        return Evaluator(values)(tree, values)
    except ValueError as error:
        raise ParameterError(f"assign cannot evaluate {text!r}: {error}") from None
