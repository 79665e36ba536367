"""Row models, which impute new rows: chained per-column models, stacking, and their row keys."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from ..common import progress
from ..common.checks import check_duration
from ..common.notes import Notes
from ..data.arrays import Floats, Ints, Keys, Mask, get_true_indices
from ..data.design import build_design_matrix
from ..data.encode import EXACT_INTEGERS
from ..data.frames import get_column_positions
from ..data.scaling import Scaler
from ..data.table import Table
from ..errors import DataError
from ..native.row_random import compute_row_keys, draw_row_uniforms
from ..native.stream import RStream
from .task import Fill, Job, RowModel, extract_missing_cells

# Takes a design matrix and one uniform number per row. It must treat rows independently.
type Predict = Callable[[Floats, Floats], Floats]

_TIMED_ROW_COUNT = 3  # The number of rows that are timed to estimate the total duration.


def draw_row_keys(stream: RStream, row_count: int) -> Keys:
    """Return a random key for each training row, so that equal rows get independent draws."""
    return np.random.default_rng(stream.sample(2**31, 2, replace=True)).bit_generator.random_raw(
        row_count
    )


def repeat_rows(counts: Ints) -> tuple[Ints, Ints]:
    """Return each row's index `counts` times, and the number of each repetition, from 0."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def fill_table(table: Table, model: RowModel, stream: RStream) -> dict[int, Floats]:
    """Impute the missing cells of a training table with the row model."""
    completed, rows = table.values.copy(), table.missing.any(axis=1)
    completed[rows] = model.fill(completed[rows], draw_row_keys(stream, int(rows.sum())))
    return extract_missing_cells(table, completed)


def compute_class_keys(rows: Floats, columns: list[int]) -> tuple[Keys, Mask]:
    """Return a hash of each row's values in `columns`, and a mask of the rows complete in them."""
    return compute_row_keys(rows[:, columns], 0), np.asarray(
        ~np.isnan(rows[:, columns]).any(axis=1)
    )


def get_donor_values(job: Job, structure: list[int]) -> Floats:
    """Return the table's values, with NaN in columns that are neither imputable nor `structure`."""
    used = job.imputable.copy()
    used[structure] = True
    return job.table.values if used.all() else np.where(used, job.table.values, np.nan)


def exclude_structure_columns(job: Job, names: object, option: str) -> Job:
    """Return the job with the grouping or ordering columns in `names` marked as not imputable."""
    columns = job.find(names, option)
    if len(columns) < len(get_column_positions(job.labels, names, option)):
        raise DataError(f"{option} must name columns of numbers, categories, text or dates.")
    for j in columns:
        if job.table.columns[j].kind == "integer" and (
            (np.abs(job.table.observed(j)) >= EXACT_INTEGERS).any()
        ):
            raise DataError(
                f"Column {job.names([j])} has integers past 2**53, which float64 "
                "cannot distinguish. "
                "Convert it to text or to dates."
            )
    if incomplete := [j for j in columns if job.wanted[:, j].any()]:
        job.notes.caution(
            f"Missing values stay in {job.names(incomplete)}, named in {option}.",
            code="values_stay_missing",
            columns=job.table.labels(incomplete),
        )
    return job.leaving(columns)


def compute_means_and_modes(table: Table) -> Floats:
    """Return each column's mean, or its most common category."""
    initial_values = np.full(len(table.columns), np.nan)
    for j, column in enumerate(table.columns):
        if len(values := table.observed(j)):
            initial_values[j] = (
                values.mean() if column.is_number else np.bincount(values.astype(int)).argmax()
            )
    return initial_values


@dataclass(eq=False)
class ChainedRowModel:
    """A row model that starts from the mean or mode, then predicts the columns in turn.

    `train` receives a column's index, design matrix and observed values. It is called when that
    column is first needed. Both it and its result must be picklable.
    """

    job: Job
    completed: Floats
    train: Callable[[int, Floats, Floats], Predict]
    sweeps: int = 3
    _models: dict[int, Predict] = field(default_factory=dict)

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        missing = np.isnan(rows)
        filled = np.where(missing, self._initial_values, rows)
        for sweep in range(self.sweeps):
            for j in get_true_indices(missing.any(axis=0)):
                design = self._build_design(filled[missing[:, j]], j)
                if design.shape[1]:
                    uniforms = draw_row_uniforms(keys[missing[:, j]], sweep * rows.shape[1] + j)
                    filled[missing[:, j], j] = self._get_model(j)(design, uniforms)
        return filled

    @cached_property
    def _initial_values(self) -> Floats:
        return compute_means_and_modes(self.job.table)

    def _build_design(self, values: Floats, target: int) -> Floats:
        predictors = [j for j in get_true_indices(self.job.predictive) if j != target]
        return build_design_matrix(self.job.table.with_values(values), predictors)

    def _get_model(self, target: int) -> Predict:
        if target not in self._models:
            observed_rows = self.completed[~self.job.table.missing[:, target]]
            self._models[target] = self.train(
                target, self._build_design(observed_rows, target), observed_rows[:, target]
            )
        return self._models[target]


class ScaledPredictor:
    """A scikit-learn model on standardised numbers, since its trees work in float32."""

    def __init__(self, model: Any, design: Floats, values: Floats) -> None:
        self._x = Scaler.from_values(design, ddof=0)
        self._y = Scaler.from_values(values[:, np.newaxis], is_regressor(model), ddof=0)
        self._model = model.fit(self._x.apply(design), self._y.apply(values))

    def __call__(self, design: Floats, uniforms: Floats) -> Floats:
        return self._y.restore(self._model.predict(self._x.apply(design)))


@dataclass(frozen=True, eq=False)
class StackedRowModel:
    """Imputes the training table with one new row appended, so that new rows are independent."""

    job: Job
    impute: Callable[[Job, RStream], Fill]

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        filled = rows.copy()
        for index, (row, key) in enumerate(zip(filled, keys, strict=True)):
            if index == 1:  # The first row may include the start-up time of R.
                start = monotonic()
            elif index == _TIMED_ROW_COUNT + 1:
                seconds = (monotonic() - start) / _TIMED_ROW_COUNT * len(rows)
                hint = "This method keeps no model; use one that does, or impute the rows together."
                check_duration(f"Imputing {len(rows):,} new rows one by one", seconds, hint)
            progress.report_progress(index, len(rows))
            table = self.job.table.with_values(np.vstack([self.job.table.values, row]))
            requested = np.vstack([self.job.wanted, np.isnan(row) & self.job.imputable])
            job = replace(self.job, table=table, wanted=requested, notes=Notes())
            for j, draws in self.impute(job, RStream(int(key) % 2**31)).cells.items():
                if np.isnan(row[j]):
                    row[j] = np.atleast_2d(draws)[0, -1]
        return filled
