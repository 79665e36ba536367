"""The grid of a sensitivity analysis: which imputed values to shift, and by how much."""

import math
import re
from collections.abc import Hashable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..common.formatting import format_list, format_suggestion
from ..core.result import Imputation
from ..data.arrays import Floats
from ..data.encode import encode_like
from ..data.frames import get_column_positions
from ..data.labels import format_as_r
from ..data.visits import VisitLayout, find_dropout_indices
from ..errors import DataError, LimitError, ParameterError
from ..inference.validation.omitted import get_trial_options

MAX_GRID_POINTS = 10_000
_USAGE_HINT = 'Use {"y": [-1, -2]}, or for one arm {"y": {"treat": {"active": [-1, -2]}}}.'


class Shift(NamedTuple):
    """The deltas to try in a column: for all its rows, or for a `group` of (column, value)."""

    column: Hashable
    group: tuple[Hashable, Hashable] | None
    deltas: tuple[float, ...]

    @property
    def name(self) -> str:
        """Its name in tables, such as ``y`` or ``y (treat = active)``."""
        return (
            str(self.column)
            if self.group is None
            else "{} ({} = {})".format(self.column, *self.group)
        )


def parse_shifts(delta: object, frame: pd.DataFrame) -> list[Shift]:
    """Return the axes of the grid that `sensitivity`'s ``delta`` describes."""
    shifts = list(_iter_shifts(delta, frame))
    if (size := math.prod(len(shift.deltas) for shift in shifts)) > MAX_GRID_POINTS:
        raise LimitError(
            f"The delta grid has {size:,} points; the limit is {MAX_GRID_POINTS:,}. Pass fewer "
            "values."
        )
    return shifts


def build_mice_delta(shifts: list[Shift], point: tuple[float, ...]) -> dict[Hashable, Any]:
    """Return mice's ``delta`` at one point of the grid."""
    delta: dict[Hashable, Any] = {}
    for shift, value in zip(shifts, point, strict=True):
        if shift.group is None:
            delta[shift.column] = value
        elif value:
            term, expression = (
                f"({value!r}) * ({_format_arm_condition(*shift.group)})",
                delta.get(shift.column),
            )
            delta[shift.column] = f"{expression} + {term}" if expression else term
        else:
            delta.setdefault(shift.column, 0.0)
    return delta


def build_dropout_delta(shifts: list[Shift], point: tuple[float, ...]) -> Any:
    """Return the ``delta`` of ``reference_based`` at one point of the grid."""
    arms = [shift.group[1] for shift in shifts if shift.group]
    return dict(zip(arms, point, strict=True)) if arms else point[0]


def check_dropout_shifts(shifts: list[Shift], outcome: Hashable, group: Hashable) -> None:
    """Raise unless the shifts apply to a trial's outcome, in all its arms or by arm."""
    for shift in shifts:
        if shift.column != outcome or (shift.group and shift.group[0] != group):
            raise ParameterError(
                f"delta names {shift.name!r}, but reference_based shifts only {outcome!r}, in all "
                f"arms or by {group!r}. {_USAGE_HINT}"
            )


def is_log_odds(imputation: Imputation, shift: Shift) -> bool:
    """Return whether a shift is added to a logistic model's log odds, not to imputed values."""
    return bool(dict(imputation.details.get("methods", {})).get(shift.column) == "logreg")


def _format_arm_condition(column: Hashable, value: Hashable) -> str:
    """Return a mice expression that is true in one arm, with the name and value escaped."""
    name, text = re.sub(r"[`\\]", r"\\\g<0>", str(column)), format_as_r(value)
    if isinstance(value, float):
        text = repr(value)
    elif not isinstance(value, int):
        quote = "'" if '"' in text else '"'
        if quote in text:
            raise ParameterError(f"The arm {value!r} has both kinds of quotation mark. Rename it.")
        text = quote + text + quote
    return f"`{name}` == {text}"


def _resolve_arm(series: pd.Series[Any], arm: Hashable) -> Hashable:
    """Return the column's value that equals `arm`, in the column's own type."""
    values: list[Hashable] = series.dropna().drop_duplicates().tolist()
    if arm not in values:
        raise ParameterError(
            f"delta names an arm {arm!r}, which is not a value of {series.name!r}. "
            + format_suggestion(arm, values)
        )
    return values[values.index(arm)]


def _iter_shifts(delta: object, frame: pd.DataFrame) -> Iterator[Shift]:
    if not isinstance(delta, Mapping) or not delta:
        raise ParameterError(
            f"delta must be a non-empty dict from columns to shifts; got {delta!r}. {_USAGE_HINT}"
        )
    for column, user_value in delta.items():
        get_column_positions(frame.columns, [column], "delta")
        if not isinstance(user_value, Mapping):
            yield Shift(column, None, _parse_deltas(column, user_value))
            continue
        if not user_value or not all(
            isinstance(arms, Mapping) and arms for arms in user_value.values()
        ):
            raise ParameterError(f"delta for {column!r} names no arm. {_USAGE_HINT}")
        for by, arms in user_value.items():
            series = frame.iloc[:, get_column_positions(frame.columns, [by], "delta")[0]]
            for arm, values in arms.items():
                yield Shift(column, (by, _resolve_arm(series, arm)), _parse_deltas(column, values))


def _parse_deltas(column: Hashable, user_value: Any) -> tuple[float, ...]:
    values = list(user_value) if pd.api.types.is_list_like(user_value) else [user_value]
    is_numeric = all(
        isinstance(v, Real) and not isinstance(v, bool) and math.isfinite(v) for v in values
    )
    if not is_numeric or not any(values):
        raise ParameterError(
            f"delta for {column!r} needs finite numbers, not all 0; got {user_value!r}. "
            f"{_USAGE_HINT}"
        )
    # A grid from numpy.arange can miss 0 by a rounding error.
    tolerance = 1e-12 * max(map(abs, values))
    deltas = {0.0, *(float(value) for value in values if abs(value) > tolerance)}
    return tuple(sorted(deltas, reverse=max(deltas) == 0))


def get_shifted_values(imputation: Imputation, shift: Shift) -> Floats:
    """Return the imputed values that a shift applies to. Two categories count as 0 and 1."""
    (position,) = get_column_positions(imputation.data.columns, [shift.column], "delta")
    if position not in imputation.cells:
        return np.empty(0)
    column, rows, values = imputation.cells[position]
    if options := get_trial_options(imputation):  # Intermittent values are not shifted.
        layout = VisitLayout.from_frame(imputation.data, options["subject"], options["visit"])
        is_observed = layout.tabulate(imputation.data.iloc[:, position].notna().to_numpy())
        dropout_indices = find_dropout_indices(is_observed)[layout.subject_codes[rows]]
        is_shifted = layout.visit_codes[rows] >= dropout_indices
        rows, values = rows[is_shifted], values[:, is_shifted]
    if is_log_odds(imputation, shift):
        second_code = np.nanmax(encode_like(imputation.data.iloc[:, position], column))
        values = (values == second_code).astype(float)
    if shift.group is None:
        return values.ravel()
    by, arm = shift.group
    arms = [imputation.frame(i)[by].iloc[rows].isin([arm]) for i in range(imputation.m)]
    return np.asarray(values[np.array(arms, dtype=bool)])


def check_shifts_apply(imputation: Imputation, shifts: list[Shift]) -> None:
    """Raise DataError if a shift applies to no imputed value."""
    if unused_shifts := [
        shift.name for shift in shifts if not len(get_shifted_values(imputation, shift))
    ]:
        raise DataError(
            f"No value is imputed in {format_list(unused_shifts)}, so its delta would change "
            "nothing. Name a column, or an arm, that has missing values."
        )
