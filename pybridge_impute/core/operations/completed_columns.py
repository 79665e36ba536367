"""Comparison of a column with its completed copies, and extraction of the imputed cells."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ...common.formatting import format_count, format_list
from ...data.arrays import Floats, Mask
from ...data.encode import (
    EXACT_INTEGERS,
    TIMES,
    encode_column,
    encode_like,
    get_content_type,
    to_floats,
    to_objects,
    to_seconds,
)
from ...data.identifiers import is_identifier
from ...data.labels import format_as_r
from ...data.table import Column
from ...errors import DataError
from ..imputed_table import Cells

type Series = pd.Series[Any]

_NUMERIC_CONTENTS = ("numeric", "integer", "logical")
# R and spreadsheets write 15 digits; single precision holds about 7.
_DOUBLE_TOLERANCE, _SINGLE_TOLERANCE = 1e-14, 2e-7


class EncodedColumn(NamedTuple):
    """A column of the data, its schema if a model can use it, and its imputed cells if any."""

    series: Series
    column: Column | None
    cells: Cells | None


def get_missing_mask(series: Series) -> Mask:
    """Return the mask of missing values, including NaN in a nullable float column."""
    if series.dtype.kind == "f":
        return np.isnan(to_floats(series))
    return series.isna().to_numpy(bool)


def find_differing_rows(a: Series, b: Series, *, exact: bool = False) -> Mask:
    """Return the mask of rows where two columns differ, whatever their dtypes.

    Unless `exact`, numbers that differ only by the rounding of a file round trip are equal.
    """
    if a.dtype == b.dtype and a.dtype != object and a.set_axis(b.index).equals(b):
        return np.zeros(len(a), dtype=bool)
    contents = {get_content_type(a), get_content_type(b)}
    if contents <= set(_NUMERIC_CONTENTS) and contents != {"integer"}:
        is_float32 = any(getattr(s.dtype, "numpy_dtype", s.dtype) == np.float32 for s in (a, b))
        tolerance = 0 if exact else _SINGLE_TOLERANCE if is_float32 else _DOUBLE_TOLERANCE
        return ~np.isclose(to_floats(a), to_floats(b), tolerance, 0, equal_nan=True)
    if contents <= set(TIMES):
        return ~np.isclose(to_seconds(a), to_seconds(b), 0, 1e-6, equal_nan=True)
    if _is_factorizable(a) and _is_factorizable(b):  # Compare each distinct pair of labels once.
        pairs = (pd.factorize(a)[0] + 1) * (len(b) + 1) + pd.factorize(b)[0] + 1
        _, first_rows, pair_indices = np.unique(pairs, return_index=True, return_inverse=True)
        return _find_differing_objects(a.iloc[first_rows], b.iloc[first_rows])[pair_indices]
    return _find_differing_objects(a, b)


def _is_factorizable(series: Series) -> bool:
    """Return whether all values are hashable, and equal values also have the same text."""
    return series.dtype.kind in "iufb" or infer_dtype(series) in ("string", "categorical")


def _find_differing_objects(a: Series, b: Series) -> Mask:
    is_equal = [
        x is y
        if x is None or y is None
        else bool(np.all(x == y)) or format_as_r(x) == format_as_r(y)
        for x, y in zip(to_objects(a), to_objects(b), strict=True)
    ]
    return ~np.array(is_equal, dtype=bool)


def find_varying_rows(copies: Sequence[Series]) -> Mask:
    """Return the mask of rows where any of the `copies` differ."""
    mask = np.zeros(len(copies[0]), dtype=bool)
    for other in copies[1:]:
        mask |= find_differing_rows(copies[0], other, exact=True)
    return mask


def mask_rows(series: Series, rows: Mask) -> Series:
    """Set `rows` to missing, converting integers and booleans to a nullable dtype."""
    if not rows.any():
        return series
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iub":
        series = series.convert_dtypes()
    return series.mask(rows)


def encode_completed_column(
    series: Series, copies: Sequence[Series], position: int, *, is_conditional: bool = False
) -> EncodedColumn:
    """Encode the values that the completed `copies` have in the missing cells of `series`.

    If the column `is_conditional` on an imputed one, a cell may be filled in only some copies.
    """
    missing = get_missing_mask(series)
    is_filled = np.array([~get_missing_mask(copy) & missing for copy in copies])
    if not is_conditional:
        _check_same_rows(series, is_filled)
    rows = np.flatnonzero(is_filled.any(axis=0))
    if not len(rows):
        if get_content_type(series) in (*TIMES, "other") or missing.all() or is_identifier(series):
            return EncodedColumn(series, None, None)
        return EncodedColumn(series, encode_column(series, position)[1], None)
    draws = pd.concat([copy.iloc[rows] for copy in copies], ignore_index=True)
    draws = draws[is_filled[:, rows].ravel()]
    draws.name = series.name
    if missing.all() and not {get_content_type(series), get_content_type(draws)} <= {
        "numeric",
        "integer",
    }:
        # With no observed value, the column's type is taken from the draws.
        empty = mask_rows(draws.iloc[np.zeros(len(series), np.intp)], missing)
        series = empty.set_axis(series.index)
    content = get_content_type(series)
    if content in (*TIMES, "other"):
        values, column = _encode_objects(series, draws, position)
    elif content in ("numeric", "integer"):
        values, column = _encode_numbers(draws, content), encode_column(series, position)[1]
    else:
        values, column = _encode_categories(series, draws, position)
    cells = Cells(column, rows, np.full((len(copies), len(rows)), np.nan))
    cells.values[is_filled[:, rows]] = values
    return EncodedColumn(series, None if content in (*TIMES, "other") else column, cells)


def _check_same_rows(series: Series, filled: Mask) -> None:
    if mismatch_count := int((filled.any(axis=0) & ~filled.all(axis=0)).sum()):
        raise DataError(
            f"{series.name!r} has a value in some imputations and none in others, in "
            f"{format_count(mismatch_count, 'row')}. Models would use different rows, and "
            "could not be pooled. "
            "Fill those rows with a value, or a separate category, in every imputation."
        )


def _encode_numbers(draws: Series, content: str) -> Floats:
    numbers = draws
    if get_content_type(draws) not in _NUMERIC_CONTENTS:
        numbers = pd.to_numeric(draws.astype(str), errors="coerce")
    values = to_floats(numbers)
    limit = EXACT_INTEGERS if content == "integer" else np.inf
    if (is_invalid := ~(np.abs(values) < limit)).any():
        raise DataError(
            f"{draws.name!r} holds numbers, but "
            f"{format_list(draws[is_invalid].unique().tolist(), 3)} is not a valid imputed value. "
            "Replace text, infinite values and integers past 2**53."
        )
    return values


def _encode_categories(series: Series, draws: Series, position: int) -> tuple[Floats, Column]:
    column = encode_column(series, position)[1]
    # A file or R may have turned the category 1 into "1", or the reverse.
    level_by_text = {format_as_r(level): level for level in column.levels} | {
        x: x for x in column.levels
    }
    labels = [
        level_by_text[item] if item in level_by_text else level_by_text.get(format_as_r(item), item)
        for item in to_objects(draws)
    ]
    if get_content_type(series) == "text":
        all_labels = pd.Series([*column.levels, *labels], dtype=object, name=series.name)
        column = encode_column(all_labels, position)[1]
    codes = encode_like(pd.Series(labels, dtype=object), column)
    if (unknown := np.isnan(codes)).any():
        raise DataError(
            f"{series.name!r} takes the values {format_list(column.levels)}, but was imputed as "
            f"{format_list(draws[unknown].unique().tolist(), 3)}. Add those categories to the "
            "data, or convert the column to numbers."
        )
    return codes, column


def _encode_objects(series: Series, draws: Series, position: int) -> tuple[Floats, Column]:
    """Encode dates and other objects as codes of their distinct values."""
    try:
        items = to_objects(draws.astype(series.dtype))
        code_of: dict[Hashable, int] = {x: code for code, x in enumerate(dict.fromkeys(items))}
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The imputed values of {series.name!r} cannot be cast to its dtype, "
            f"{series.dtype}: {error}. "
            "Convert the column to numbers or text."
        ) from None
    column = Column(series.name, position, "nominal", tuple(code_of))
    return np.array([code_of[item] for item in items], dtype=float), column
