"""Input validation: the columns in the model, the cells to impute, their bounds, and memory."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import psutil

from ...common.formatting import format_count, format_list
from ...common.notes import Notes
from ...data.arrays import Floats, get_true_indices
from ...data.encode import (
    EXACT_INTEGERS,
    TIMES,
    drop_unused_levels,
    encode_column,
    get_content_type,
)
from ...data.frames import get_column_positions
from ...data.identifiers import is_identifier
from ...data.missing_codes import find_suspected_codes, format_findings, has_outlying_zeros
from ...data.roles import Roles
from ...data.table import Column, Table
from ...errors import DataError, LimitError, ParameterError
from ..task import Bounds, Job

RealValues = bool | float | Collection[float] | Mapping[Hashable, Any] | None

_MISSING_MARKERS = {"", "?", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none", "missing"}
_MIN_TICK_BOX_ROWS = 5  # With fewer rows, a single distinct value is no evidence of a tick box.

BoundsOption = Mapping[Hashable, tuple[float | None, float | None]] | None

_BOUNDS_HINT = 'Pass a (min, max) pair for each column, with None for no limit: {"age": (0, None)}.'

MAX_MATRIX_BYTES = 8e9


@dataclass(frozen=True)
class _Exclusion:
    """The reason why a column is excluded from the model."""

    reason: str


def build_job(
    frame: pd.DataFrame,
    roles: Roles,
    notes: Notes,
    *,
    real_values: RealValues = None,
    needed: Collection[int] = (),
    named: Collection[int] = (),
    keep_levels: Collection[int] = (),
) -> Job:
    """Encode the columns that a model can use, and add a note for each excluded column.

    Columns at the positions in `needed` are included whatever their content. Those in `named` are
    included even if they look like identifiers or tick boxes. Unused categories are dropped, except
    in `needed`, in `keep_levels` and with ``verbatim=True``.
    """
    values = np.empty(frame.shape, order="F")
    columns: list[Column] = []
    excluded_by_reason: dict[str, list[int]] = {}
    unparsed = frame.attrs.get("unparsed", {})  # From read_table: the parse error of each column.
    unused = (roles.never_impute & roles.not_predictors).difference(needed)
    for position, (label, series) in enumerate(frame.items()):
        if position in unused:
            continue
        categorical = position in roles.categorical
        encoded: tuple[Floats, Column] | _Exclusion
        if label in unparsed and get_content_type(series) == "text" and not categorical:
            if position in {*needed, *named, *roles.analysis}:
                raise DataError(unparsed[label])
            encoded = _Exclusion("text that could not be read as numbers or dates")
        elif position in needed and get_content_type(series) != "other":
            encoded = encode_column(series, position, categorical=categorical)
        else:
            encoded = _screen_column(series, position, notes, categorical, position in named)
        if isinstance(encoded, _Exclusion):
            excluded_by_reason.setdefault(encoded.reason, []).append(position)
            continue
        if not (notes.verbatim or position in needed or position in keep_levels):
            encoded = drop_unused_levels(*encoded)
        values[:, len(columns)] = encoded[0]
        columns.append(encoded[1])
    table = Table(values[:, : len(columns)], tuple(columns))
    for reason, column_positions in excluded_by_reason.items():
        _report_excluded_columns(frame, column_positions, reason, notes, roles.never_impute)

    imputable = np.array([c.position not in roles.never_impute for c in columns], dtype=bool)
    predictive = np.array([c.position not in roles.not_predictors for c in columns], dtype=bool)
    requested = table.missing & imputable
    for j, column in enumerate(columns):
        if column.position in roles.not_applicable:
            requested[:, j] &= ~roles.not_applicable[column.position]
    job = Job(table, tuple(frame.columns), requested, imputable, predictive, notes, roles)
    check_values(job)
    used = [
        j
        for j in get_true_indices(predictive | requested.any(axis=0))
        if columns[j].position not in needed
    ]
    _detect_missing_codes(job, [j for j in used if columns[j].is_number], real_values)
    return job


def check_values(job: Job) -> None:
    """Reject infinite values, and integers that float64 cannot represent exactly."""
    table = job.table
    if not len(table):
        return
    magnitude = np.abs(table.limits).max(axis=0)
    if len(infinite := np.flatnonzero(magnitude == np.inf)):
        job.notes.refuse(
            f"Infinite values in {job.names(infinite)} make every model and distance meaningless.",
            "Replace them with NaN to have them imputed, or with a finite bound.",
            code="infinite_values",
            columns=job.table.labels(infinite),
        )
    for j in get_true_indices(magnitude >= EXACT_INTEGERS):
        if table.columns[j].kind == "integer" and job.wanted[:, j].any():
            raise DataError(
                f"Column {job.names([j])} has integers past 2**53, which cannot be imputed "
                "exactly. Name it in never_impute, or convert it to float."
            )


def check_missing_codes(
    job: Job, suspects: Mapping[int, Sequence[float]], real_values: RealValues
) -> None:
    """Reject suspected missing-value codes, unless `real_values` declares them real."""
    findings = {}
    for j, codes in suspects.items():
        column, values = job.table.columns[j], job.table.observed(j)
        if undeclared := [
            c for c in codes if not _is_declared_real(c, job.labels, column, real_values)
        ]:
            findings[column.label] = {code: int((values == code).sum()) for code in undeclared}
    if findings:
        job.notes.refuse(*format_findings(findings), code="missing_value_codes", columns=findings)


def _is_declared_real(
    code: float, labels: tuple[Hashable, ...], column: Column, real_values: RealValues
) -> bool:
    if isinstance(real_values, Mapping):
        by_position = {
            get_column_positions(labels, [name], "real_values")[0]: real_values[name]
            for name in real_values
        }
        real_values = by_position.get(column.position)
    if real_values is None or isinstance(real_values, bool):
        return bool(real_values)
    declared = np.array(list(real_values) if isinstance(real_values, Collection) else [real_values])
    if declared.dtype.kind not in "iuf":
        raise ParameterError(
            f"real_values takes numbers, a dict of them by column, or True, not {real_values!r}."
        )
    return code in declared


def _detect_missing_codes(job: Job, numeric: list[int], real_values: RealValues) -> None:
    if real_values is True or not len(job.table):
        return
    observed = job.table.observed
    check_missing_codes(job, {j: find_suspected_codes(observed(j)) for j in numeric}, real_values)
    from_zero = [j for j in numeric if job.table.limits[0, j] == 0]
    if zero_inflated := [
        j
        for j in from_zero
        if has_outlying_zeros(observed(j))
        and not _is_declared_real(0, job.labels, job.table.columns[j], real_values)
    ]:
        job.notes.remark(
            "Zeros lie far below the other values in "
            f"{format_list(job.table.labels(zero_inflated), 20)}, and "
            "were used as data. If 0 means not measured, replace it with NaN.",
            code="suspicious_zeros",
            columns=job.table.labels(zero_inflated),
        )


def _screen_column(
    series: pd.Series[Any], position: int, notes: Notes, categorical: bool, is_named: bool
) -> tuple[Floats, Column] | _Exclusion:
    """Return the encoded column, or the reason to exclude it from the model."""
    content = get_content_type(series)
    if content == "other":
        return _Exclusion("neither numbers nor categories")
    if content in TIMES and not categorical:
        return _Exclusion("dates or times (convert them to numbers to use them)")
    values, column = encode_column(series, position, categorical=categorical)
    missing = np.isnan(values)
    if missing.all():
        return _Exclusion("empty")
    if content == "text" and not categorical:
        _check_numbers_as_text(column)
    if categorical or is_named:
        return values, column
    if (
        missing.any()
        and len(values) >= _MIN_TICK_BOX_ROWS
        and _is_tick_box(values[~missing], column)
    ):
        problem = f"{column.label!r} looks like a tick box, whose blanks mean no."
        reason = (
            "tick boxes, with one value or a blank (give the blanks a value to use them, or name "
            "them in `categorical` to tick every row)"
        )
    elif column.kind == "nominal" and is_identifier(series):
        problem = f"{column.label!r} is an identifier or free text, yet is used as a factor."
        reason = "identifiers or free text (name them in `categorical` to use them)"
    else:
        return values, column
    if notes.verbatim:
        notes.repair(problem, "", code="unsuitable_column_used", columns=[column.label])
        return values, column
    return _Exclusion(reason)


def _is_tick_box(observed: Floats, column: Column) -> bool:
    if column.kind in ("nominal", "ordered"):
        return len(column.levels) == 1
    return bool(observed[0] == 1 and (observed == 1).all())


def _check_numbers_as_text(column: Column) -> None:
    """Reject a numeric column that was read as text because of its missing-value markers."""
    texts = {level: str(level).strip().casefold() for level in column.levels}
    markers = [level for level, text in texts.items() if text in _MISSING_MARKERS]
    others = [text.replace(",", ".") for text in texts.values() if text not in _MISSING_MARKERS]
    if markers and others and all(map(_is_number, others)):
        raise DataError(
            f"Column {column.label!r} holds numbers as text, with {format_list(markers)} among "
            "them. Read the file with read_table, or convert it with "
            "pandas.to_numeric(errors='coerce'), or name it in `categorical`."
        )


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _report_excluded_columns(
    frame: pd.DataFrame,
    column_positions: list[int],
    reason: str,
    notes: Notes,
    never_impute: Collection[int],
) -> None:
    unfilled = [
        p for p in column_positions if p not in never_impute and frame.iloc[:, p].isna().any()
    ]
    if unfilled:
        names = format_list(frame.columns[unfilled].tolist(), len(unfilled))
        notes.caution(
            f"Missing values stay in {names}, left out of the model as {reason}.",
            code="excluded_columns",
            columns=frame.columns[unfilled],
        )
    if others := [p for p in column_positions if p not in unfilled]:
        names = format_list(frame.columns[others].tolist(), len(others))
        notes.remark(
            f"Left out of the model as {reason}: {names}.",
            code="excluded_columns",
            columns=frame.columns[others],
        )


def validate_bounds(job: Job, option: BoundsOption) -> Bounds:
    """Return the bounds by column position. Reject bounds that exclude an observed value."""
    if option is None:
        return {}
    if not isinstance(option, Mapping):
        raise ParameterError(f"bounds cannot be {option!r}. {_BOUNDS_HINT}")
    bounds = {}
    for j, pair in job.by_column(option, "bounds").items():
        column, observed = job.table.columns[j], job.table.observed(j)
        if not column.is_number:
            raise ParameterError(
                f"bounds is for numbers, and {column.label!r} is {column.kind}. "
                "Remove it from bounds."
            )
        low, high = bounds[column.position] = _parse_limits(column, pair)
        if outside_count := int(((observed < low) | (observed > high)).sum()):
            raise DataError(
                f"The bounds ({low:g}, {high:g}) exclude "
                f"{format_count(outside_count, 'observed value')} of "
                f"{column.label!r}, which runs from {observed.min():g} to {observed.max():g}. "
                "Widen them, or set those values to NaN if they are errors."
            )
    return bounds


def clip_to_bounds(bounds: Bounds, column: Column, values: Floats) -> Floats:
    """Clip a column's values, in the user's units, to its bounds."""
    return np.clip(values, *bounds[column.position]) if column.position in bounds else values


def _parse_limits(column: Column, pair: Any) -> tuple[float, float]:
    if np.shape(pair) == (2,) and all(end is None or isinstance(end, Real) for end in pair):
        low, high = pair
        limits = -np.inf if low is None else float(low), np.inf if high is None else float(high)
        if limits[0] < limits[1]:
            return limits
    raise ParameterError(f"The bounds of {column.label!r} cannot be {pair!r}. {_BOUNDS_HINT}")


def count_donor_pairs(job: Job, columns: list[int]) -> Floats:
    """Return, for each of `columns`, its missing count times its observed count."""
    missing = job.table.missing_counts[columns].astype(np.float64)
    return missing * (len(job.table) - missing)


def check_pair_memory(
    job: Job, columns: list[int], bytes_per_pair: int, description: str, hint: str
) -> None:
    """Raise a `LimitError` if a matrix of donor-recipient pairs exceeds the available memory."""
    byte_counts = bytes_per_pair * count_donor_pairs(job, columns)
    # Querying the available memory is slow relative to a small job, so skip it there.
    if byte_counts.max(initial=0) > 1e8 and byte_counts.max() > (
        limit := min(MAX_MATRIX_BYTES, psutil.virtual_memory().available)
    ):
        raise LimitError(
            f"{description} for {job.names([columns[byte_counts.argmax()]])} would take "
            f"{byte_counts.max() / 1e9:.1f} GB, and the limit here is {limit / 1e9:.1f} GB. {hint}"
        )
