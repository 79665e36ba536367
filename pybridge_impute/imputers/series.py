"""Imputation along time, one column at a time: LOCF, NOCB and linear interpolation."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..common.checks import check_choice
from ..common.formatting import format_count
from ..core.estimator import Imputer
from ..core.row_models import compute_class_keys, exclude_structure_columns, get_donor_values
from ..core.task import Fill, Job, RowModel, extract_missing_cells
from ..data.arrays import Floats, Keys, get_true_indices
from ..data.frames import get_column_positions
from ..data.roles import Columns
from ..data.table import Table
from ..errors import DataError, ParameterError
from ..native.row_random import compute_row_keys
from ..native.stream import RStream


@dataclass(kw_only=True, eq=False, repr=False)
class AlongTime(Imputer):
    """Base class of `LOCF`, `NOCB` and `Interpolate`.

    Parameters
    ----------
    group : list of names, optional
        Columns that identify a series, such as a patient's identifier.
    time : name, optional
        A column of numbers, dates, durations or ordered categories. The rows may be in any order.
        By default a group's rows are equally spaced, in the order given.
    ends : {"leave", "nearest"}, default "leave"
        How to treat a missing value with no observation on the side that the method needs: leave
        it missing, with a note, or use the nearest value on the other side.

    Notes
    -----
    Missing values stay in `group` and `time`, and in the rows that lack either. An observation at
    the same time counts as both before and after. `transform` places a new row among its group's
    training rows, by its time or else after them all; new rows never fill each other.
    """

    group: Columns = None
    time: Hashable | None = None
    ends: str = "leave"

    uses_predictors = False
    chooses_predictors = True
    keeps_training_values = False  # The row model stores only the series.

    def check_parameters(self) -> None:
        check_choice("ends", self.ends, ("leave", "nearest"))

    def get_required_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        group, time = (
            get_column_positions(labels, self.group, "group"),
            get_column_positions(labels, self.time, "time"),
        )
        if len(time) > 1 or set(time) & set(group):
            raise ParameterError(
                f"time must name one column that is not in group; got {self.time!r}."
            )
        return group + time

    def prepare(self, job: Job) -> Job:
        return exclude_structure_columns(
            exclude_structure_columns(job, self.group, "group"), self.time, "time"
        )

    def fill(self, job: Job, stream: RStream) -> Fill:
        series = self._build_series(
            job, get_donor_values(job, self._find_key_columns(job)), np.empty(0, np.uint64)
        )
        completed = series.fill_at_times(job.table.values, series.times)
        if (unfilled := job.wanted & np.isnan(completed)).any():
            job.notes.caution(
                f"{format_count(int(unfilled.sum()), 'missing value')} in "
                f"{job.names(get_true_indices(unfilled.any(axis=0)))} could not be filled: the "
                f"series has no observation on a side that {self.name} needs, or the group or time "
                "is unknown."
                + (" ends='nearest' uses the other side." if self.ends == "leave" else ""),
                code="values_stay_missing",
                columns=job.table.labels(get_true_indices(unfilled.any(axis=0))),
            )
        return Fill(extract_missing_cells(job.table, completed), left=unfilled)

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        values = get_donor_values(job, self._find_key_columns(job))
        return self._build_series(job, values, compute_row_keys(job.table.values, 0))

    def model_state(self, model: _SeriesModel) -> dict[str, Any]:
        return {"values": model.table.values, "keys": model.keys}

    def restore_model(self, job: Job, state: dict[str, Any]) -> RowModel:
        return self._build_series(job, **state)

    def _find_key_columns(self, job: Job) -> list[int]:
        return job.find(self.group, "group") + job.find(self.time, "time")

    def _build_series(self, job: Job, values: Floats, keys: Keys) -> _SeriesModel:
        group, time = job.find(self.group, "group"), job.find(self.time, "time")
        if time and job.table.columns[time[0]].kind == "nominal":
            raise DataError(
                f"time names {job.names(time)}, whose values have no order. Convert it with "
                "pandas.to_datetime, or to numbers or an ordered categorical."
            )
        return _SeriesModel(
            job.table.with_values(values), keys, group, time, self.name, self.ends == "nearest"
        )


class LOCF(AlongTime):
    """Last observation carried forward."""

    name = "locf"


class NOCB(AlongTime):
    """Next observation carried backward."""

    name = "nocb"


class Interpolate(AlongTime):
    """Linear interpolation in time between the observations on either side.

    A category takes the nearer observation, or the earlier one in a tie.
    """

    name = "interpolate"


class _SeriesModel:
    """The training rows in order of group and time. `keys` are their hashes, for `fill`."""

    def __init__(
        self, table: Table, keys: Keys, group: list[int], time: list[int], rule: str, extend: bool
    ) -> None:
        self.table, self.keys, self._group, self._time = table, keys, group, time
        self._rule, self._extend = rule, extend
        classes, known = compute_class_keys(table.values, group)
        self._groups = pd.Index(np.unique(classes[known]))
        self.times: Floats = (
            table.values[:, time[0]]
            if time
            else np.asarray(pd.Series(classes).groupby(classes).cumcount(), np.float64)
        )
        sort_keys = self._build_sort_keys(table.values, self.times)
        self._order = np.argsort(sort_keys, kind="stable")[: np.count_nonzero(~np.isnan(sort_keys))]
        self._sorted_keys = sort_keys[self._order]

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        if self._time:
            return self.fill_at_times(rows, rows[:, self._time[0]])
        # A training row keeps its position; otherwise the start would be filled from the end.
        training_times = pd.Series(self.times, self.keys).groupby(level=0).first()
        times = training_times.reindex(compute_row_keys(rows, 0), fill_value=np.inf)
        return self.fill_at_times(rows, np.asarray(times, np.float64))

    def fill_at_times(self, rows: Floats, times: Floats) -> Floats:
        """Return `rows` filled from the training series at `times`."""
        filled, sort_keys = rows.copy(order="F"), self._build_sort_keys(rows, times)
        for j in np.flatnonzero(np.isnan(rows).any(axis=0)).tolist():
            values = self.table.values[self._order, j]
            missing, is_observed = np.isnan(rows[:, j]) & ~np.isnan(sort_keys), ~np.isnan(values)
            is_number = self.table.columns[j].is_number
            filled[missing, j] = self._compute_values(
                sort_keys[missing], self._sorted_keys[is_observed], values[is_observed], is_number
            )
        return filled

    def _build_sort_keys(self, rows: Floats, times: Floats) -> Any:
        """Return complex keys that sort by group (real part) and then by time (imaginary part)."""
        groups = self._groups.get_indexer(pd.Index(compute_class_keys(rows, self._group)[0]))
        sort_keys = np.where(groups < 0, np.nan, groups).astype(np.complex128)
        sort_keys.imag = times
        return sort_keys

    def _compute_values(
        self, query_keys: Any, sort_keys: Any, values: Floats, is_number: bool
    ) -> Floats:
        earlier, later = (
            np.searchsorted(sort_keys, query_keys, "right") - 1,
            np.searchsorted(sort_keys, query_keys),
        )
        # One NaN sentinel serves both ends: index -1, and the index past the last.
        sort_keys, values = np.append(sort_keys, np.nan), np.append(values, np.nan)
        before = np.where(sort_keys[earlier].real == query_keys.real, values[earlier], np.nan)
        after = np.where(sort_keys[later].real == query_keys.real, values[later], np.nan)
        result = before if self._rule == "locf" else after
        if self._rule == "interpolate":
            start, span = sort_keys[earlier].imag, sort_keys[later].imag - sort_keys[earlier].imag
            fraction = np.divide(
                query_keys.imag - start, span, np.full(len(query_keys), 0.5), where=span > 0
            )
            with np.errstate(invalid="ignore"):
                interpolated = before + fraction * (after - before)
            nearer = np.where(fraction <= 0.5, before, after)
            result = interpolated if is_number else np.where(np.isnan(interpolated), np.nan, nearer)
        if self._extend:
            return np.where(np.isnan(result), np.fmax(before, after), result)
        return result
