"""Comparison of reproduced results with those that the script recorded."""

from typing import Any

import numpy as np
import pandas as pd

import pybridge_impute as pbi

from .records import RecordedCall, to_list

# In standard deviations of the column: as in cross_check.
_CELL_TOLERANCE = 1e-8
# The approximate convergence tolerance of the iterative fitters.
_MODEL_TOLERANCE = 1e-5


def has_same_cells(imputation: pbi.Imputation, call: RecordedCall) -> bool:
    """Return whether an imputation has the same imputed and unimputed cells as a recorded call."""
    if len(call.cells) != imputation.data.shape[1]:
        return False
    frames = [imputation.frame(i) for i in range(imputation.m)]
    overimputed = imputation.details.get("overimputed", {})
    for (label, column), cells in zip(imputation.data.items(), call.cells, strict=True):
        rows = np.atleast_1d(cells["rows"]).astype(np.intp)
        actual = np.array([frame[label].to_numpy(object) for frame in frames])
        actual[:, column.notna().to_numpy()] = None
        if label in overimputed:
            actual[:, overimputed[label].index] = overimputed[label].to_numpy(object).T
        expected = np.full(actual.shape, None)
        if values := to_list(cells.get("values")):
            if len(values) != len(rows) * imputation.m:
                return False
            expected[:, rows] = np.array(values, object).reshape(imputation.m, -1)
        if not _has_same_values(actual, expected, column):
            return False
    return True


def _has_same_values(actual: Any, expected: Any, column: pd.Series[Any]) -> bool:
    filled = pd.notna(actual)
    if (filled != pd.notna(expected)).any():
        return False
    if not filled.any() or column.dtype.kind not in "iufb":
        return bool((actual[filled] == expected[filled]).all())
    observed = column.dropna().to_numpy(float)
    std = observed[np.isfinite(observed)].std() if len(observed) else 0
    a, b = actual[filled].astype(float), expected[filled].astype(float)
    return bool(np.allclose(a, b, rtol=1e-12, atol=_CELL_TOLERANCE * std))


def has_same_estimates(fits: pbi.Fits, call: RecordedCall) -> bool:
    """Return whether each table's model has the coefficients of the script's.

    The terms are named and ordered differently, and R's ``coef`` omits thresholds and scales.
    """
    if len(call.estimates) != fits.m:
        return False
    errors = np.sqrt(fits.variances.to_numpy())
    for expected, actual, error in zip(
        call.estimates, fits.estimates.to_numpy(), errors, strict=True
    ):
        coefficients = np.atleast_1d(expected)[~np.isnan(np.atleast_1d(expected))]
        if not _is_close(coefficients[:, np.newaxis], actual, error).any(axis=1).all():
            return False
    return True


def has_same_pooled_table(table: pd.DataFrame, expected: pd.DataFrame) -> bool:
    """Return whether a pooled table has the script's estimates and standard errors."""
    expected = expected.dropna(subset="estimate").assign(std_error=lambda rows: np.sqrt(rows["t"]))
    error = table["std_error"].to_numpy()
    is_close = [
        _is_close(expected[[name]].to_numpy(), table[name].to_numpy(), error)
        for name in ("estimate", "std_error")
    ]
    return bool(np.logical_and(*is_close).any(axis=1).all())


def _is_close(expected: Any, actual: Any, error: Any) -> Any:
    return np.abs(expected - actual) <= _MODEL_TOLERANCE * (np.abs(actual) + np.nan_to_num(error))
