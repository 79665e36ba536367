"""Detection of subject identifiers, and of the columns that are constant within each subject."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

from .arrays import Floats, Ints, Mask, get_true_indices
from .encode import get_content_type, to_floats
from .identifiers import has_identifier_name
from .table import Table

_MIN_UNNAMED_SUBJECT_COUNT = 10
_MIN_REPEAT_FRACTION = 0.1  # Fewer repeated identifiers are likely records entered twice.
# The highest probability with which a column may be constant within subjects by chance.
_NAMED_SIGNIFICANCE, _UNNAMED_SIGNIFICANCE = 1e-2, 1e-6
_SCREENING_ROW_COUNT = 200


def get_subjects(frame: pd.DataFrame, key: int) -> pd.Series[Any]:
    """Return the subject identifier of each row."""
    return frame.iloc[:, key] if key >= 0 else frame.index.get_level_values(-1 - key).to_series()


def get_subject_codes(frame: pd.DataFrame, key: int) -> Ints:
    """Return each row's subject, numbered from 0. A row with no identifier is its own subject."""
    codes: Ints = pd.factorize(get_subjects(frame, key))[0]
    codes[codes < 0] = codes.max(initial=-1) + 1 + np.arange((codes < 0).sum())
    return codes


def get_subject_values(values: Floats, codes: Ints) -> Floats:
    """Return one observed value for each subject, or NaN if it has none."""
    subject_values = np.full(codes.max(initial=-1) + 1, np.nan)
    is_observed = ~np.isnan(values)
    subject_values[codes[is_observed]] = values[is_observed]
    return subject_values


def find_conflicts(values: Floats, codes: Ints, *, compares_missing: bool = False) -> Mask:
    """Return the rows whose value differs from one that their subject has in another row.

    A column is constant within subjects if there is none. NaN differs from an observed value only
    if `compares_missing` is true.
    """
    expected = get_subject_values(values, codes)[codes]
    return np.asarray((values != expected) & ~np.isnan(expected if compares_missing else values))


def find_subject_columns(
    frame: pd.DataFrame, table: Table, candidates: Collection[int]
) -> dict[int, int]:
    """Return, by position, the subject key of each candidate column that is constant within it.

    `candidates` are indices into `table`. Of several keys, the coarsest applies.
    """
    keys: dict[int, int] = {}
    indices = np.array(candidates, dtype=np.intp)
    if not len(indices):
        return keys
    for key, significance in _find_identifiers(frame, table):
        codes = get_subject_codes(frame, key)
        # A few pairs of rows of the same subject exclude most columns at little cost.
        first_rows = np.unique(codes, return_index=True)[1][codes]
        rows = np.flatnonzero(first_rows != np.arange(len(codes)))[:_SCREENING_ROW_COUNT]
        left, right = (table.values[np.ix_(r, indices)] for r in (rows, first_rows[rows]))
        for index in indices[~((left < right) | (left > right)).any(axis=0)]:
            position = table.columns[index].position
            if position != key and _is_constant(table.values[:, index], codes, significance):
                keys.setdefault(position, key)
    return keys


def _find_identifiers(frame: pd.DataFrame, table: Table) -> Iterator[tuple[int, float]]:
    """Yield each possible subject key with its significance level, coarsest first."""
    # Unless its name says so, a column with fractions is no identifier. Most are in `table`.
    fractional = {table.columns[j].position for j in get_true_indices(_has_fractions(table.values))}
    matches, names = [], [*frame.index.names[::-1], *frame.columns.tolist()]
    for key, name in enumerate(names, -frame.index.nlevels):
        is_named = has_identifier_name(name)
        if name is None or (key in fractional and not is_named):
            continue
        series = get_subjects(frame, key)
        content = get_content_type(series)
        is_number = content in ("integer", "numeric")
        if not (is_number or content in ("text", "category")):
            continue
        codes = pd.factorize(series)[0]
        codes = codes[codes >= 0]
        sizes = np.bincount(codes)
        if not 1 < len(sizes) <= (1 - _MIN_REPEAT_FRACTION) * len(codes):
            continue
        if is_named:
            matches.append((len(sizes), key, _NAMED_SIGNIFICANCE))
        elif _MIN_UNNAMED_SUBJECT_COUNT <= len(sizes) <= len(codes) / 1.5:
            # The rows of a measurement's values are neither adjacent nor equal in number.
            is_grouped = (np.diff(codes) >= 0).all() or sizes.min() == sizes.max()
            if not is_number or (is_grouped and not _has_fractions(to_floats(series))):
                matches.append((len(sizes), key, _UNNAMED_SIGNIFICANCE))
    for _, key, significance in sorted(matches):
        yield key, significance


def _has_fractions(values: Floats) -> Mask:
    """Return whether each column has a number that is not an integer in its first rows."""
    head = values[:_SCREENING_ROW_COUNT]
    return np.asarray((head > np.floor(head)).any(axis=0))


def _is_constant(values: Floats, codes: Ints, significance: float) -> bool:
    """Return whether no subject has two observed values, and chance does not explain that."""
    is_observed = ~np.isnan(values)
    values, codes = values[is_observed], codes[is_observed]
    if find_conflicts(values, codes).any():
        return False
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_repeat = pd.Index(codes).duplicated()
    return bool(np.log(counts[levels[is_repeat]] / len(values)).sum() < np.log(significance))
