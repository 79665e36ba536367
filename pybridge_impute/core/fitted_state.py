"""The fitted state that ``transform`` uses, shared by all methods and engines."""

from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..common.notes import Notes
from ..data.arrays import Floats, Ints, Keys, Mask, get_true_indices
from ..data.encode import encode_like
from ..data.frames import is_all_float
from ..data.missing_codes import find_codes_outside
from ..data.roles import NotApplicable, Roles, find_inapplicable_rows
from ..data.scaling import Units
from ..data.table import Column, Table
from ..errors import PybridgeError, warn
from ..native.row_random import compute_row_keys
from .imputed_table import Cells, write_cells
from .method import Method
from .row_models import StackedRowModel
from .task import Job, RowModel
from .validation.constraints import Constraints
from .validation.inputs import check_missing_codes, check_values
from .validation.outputs import convert_to_user_units
from .validation.skip_rules import request_undecided_cells

# Models that are not built within this time, on a very wide table, are built on first use.
_MAX_BUILD_SECONDS = 30


class ColumnGroup(NamedTuple):
    """The columns of one call of `fill`: all that it receives, and the `targets` it imputes."""

    columns: list[int]
    targets: list[int]

    def select_from(self, job: Job) -> Job:
        if len(self.targets) == len(job.table.columns):
            return job
        others = get_true_indices(~np.isin(self.columns, self.targets))
        return job.take(self.columns).leaving(others)

    def get_indices(self, columns: list[int]) -> Ints:
        """Return the indices within the group of some of its columns, which are sorted."""
        return np.array(self.columns).searchsorted(columns)


def split_column_groups(job: Job, chooses_predictors: bool) -> list[ColumnGroup]:
    """Split a job into column groups, so that a column excluded as a predictor never predicts.

    The predictors form one group. Each other column forms a group together with the predictors.
    """
    all_columns = list(range(len(job.table.columns)))
    if chooses_predictors:
        return [ColumnGroup(all_columns, all_columns)]
    predictors = get_true_indices(job.predictive)
    others = [
        ColumnGroup(sorted([*predictors, j]), [j])
        for j in get_true_indices(~job.predictive & job.imputable)
    ]
    return [ColumnGroup(predictors, predictors), *others]


@dataclass(eq=False)
class FittedState:
    """The state that a method needs to impute new rows.

    Attributes
    ----------
    job : Job
        In the model's units. Its table has no rows if the models do not need them.
    columns : tuple of Column
        As the user's table has them, before any rescaling.
    limits : ndarray of shape (2, n_columns)
        The minimum and maximum training values, in the user's units.
    known_keys, known_cells : ndarray
        The sorted hashes of the incomplete training rows, and the first imputation of each.
    imputed : ndarray, shaped as the job's table
        The table with its first imputation.
    training_subjects : dict
        For each column that is constant within subjects, the subjects' hashes and values.
    """

    method: Method
    job: Job
    columns: tuple[Column, ...]
    limits: Floats
    seed: int
    known_keys: Keys
    known_cells: Floats
    imputed: Floats
    models: dict[int, RowModel] = field(default_factory=dict)
    constraints: Constraints = field(default_factory=Constraints)
    training_subjects: dict[int, tuple[Keys, Floats]] = field(default_factory=dict)

    @classmethod
    def from_job(
        cls,
        method: Method,
        job: Job,
        original: Table,
        imputed: Floats,
        seed: int,
        models: dict[int, RowModel],
    ) -> Self:
        """Build the state from a job, its `original` table in the user's units, and its result."""
        table, columns, limits = job.table, original.columns, original.limits
        stores_rows = method.remembers_rows and not method.fills_constants
        rows = np.flatnonzero(table.missing.any(axis=1) & stores_rows)
        keys, first = np.unique(compute_row_keys(table.values[rows], seed), return_index=True)
        cells = np.where(table.missing[rows[first]], imputed[rows[first]], np.nan)
        if method.fills_constants:
            job = _reduce_to_constants(job, method.row_model(job, imputed, seed))
            columns, imputed, models = job.table.columns, job.table.values, {}
        return cls(method, job, columns, limits, seed, keys, cells, imputed, models)

    def impute_rows(
        self, frame: pd.DataFrame, not_applicable: NotApplicable, draws: Ints | None = None
    ) -> pd.DataFrame:
        """Return a copy of new rows with their missing values filled.

        If `draws` is given, it determines each row's random numbers in place of the row's values.
        """
        job, constraints = (
            self._build_job(frame, not_applicable),
            self.constraints.restrict_to(frame),
        )
        if not ((constraints.subjects or constraints.filters) and job.wanted.any()):
            return self._fill_frame(frame, job, draws)
        prefilled = constraints.prefill_rows(job, frame, self.training_subjects)
        completed = self._fill_frame(prefilled, self._build_job(prefilled, not_applicable), draws)
        schema = {column.position: column for column in self.columns}
        return constraints.enforce(frame, completed, not_applicable, schema)

    def _fill_frame(self, frame: pd.DataFrame, job: Job, draws: Ints | None) -> pd.DataFrame:
        rows = np.flatnonzero(job.wanted.any(axis=1))
        requested = job.wanted[rows]
        filled = self._fill_values(
            job.units.apply(job.table).values[rows],
            requested,
            None if draws is None else draws[rows],
        )
        cells = {}
        for j in get_true_indices(requested.any(axis=0)):
            column = self.columns[j]
            user_values = convert_to_user_units(job, column, filled[requested[:, j], j])
            cells[column.position] = Cells(column, rows[requested[:, j]], user_values[np.newaxis])
        if len(unfilled := np.flatnonzero((np.isnan(filled) & requested).any(axis=0))):
            names = job.names(unfilled)
            warn(f"Missing values stay in {names}: the training data has no value for them.")
        return write_cells(frame, cells, 0)

    def _build_job(self, frame: pd.DataFrame, not_applicable: NotApplicable) -> Job:
        inapplicable = find_inapplicable_rows(frame, not_applicable)
        values, missing = self._encode_rows(frame)
        requested = missing & self.job.imputable
        for j, column in enumerate(self.columns):
            if column.position in inapplicable:
                requested[:, j] &= ~inapplicable[column.position]
        job = replace(self.job, table=Table(values, self.columns), wanted=requested, notes=Notes())
        if filters := self.constraints.filters:
            job = request_undecided_cells(replace(job, filters=filters), missing)
        check_values(job)
        if not self.job.notes.verbatim:
            codes = find_codes_outside(values, *self.limits) & job.predictive
            suspects = {
                j: np.unique(values[codes[:, j], j]).tolist()
                for j in get_true_indices(codes.any(0))
            }
            check_missing_codes(job, suspects, self.method.real_values)
        return job

    def _encode_rows(self, frame: pd.DataFrame) -> tuple[Floats, Mask]:
        """Encode new rows like the training table. Return the values and their missingness mask."""
        positions = [column.position for column in self.columns]
        if all(column.is_number for column in self.columns) and is_all_float(frame):
            values = np.asfortranarray(frame.to_numpy()[:, positions])
            return values, np.isnan(values)
        frame_columns = [series for _, series in frame.items()]
        values = np.empty((len(frame), len(positions)), order="F")
        for j, column in enumerate(self.columns):
            values[:, j] = encode_like(frame_columns[column.position], column)
        missing = np.isnan(values)
        for j in get_true_indices(missing.any(axis=0)):
            if not self.columns[j].is_number:  # An unseen category is NaN too, but not missing.
                missing[:, j] = pd.isna(frame_columns[positions[j]].array)
        return values, missing

    def build_models(self) -> Self:
        """Build the models and compile their kernels in advance, to keep `transform` fast.

        Each column is imputed once in a synthetic row, or one column of each kind if the method has
        no model for each. Errors are deferred to the first real use.
        """
        deadline, job = monotonic() + _MAX_BUILD_SECONDS, self.job
        for index, group in enumerate(self._column_groups):
            if index in self.models or not (group.columns and len(job.table)):
                continue
            by_missing_count = sorted(group.targets, key=lambda j: -job.table.missing_counts[j])
            imputable = [j for j in by_missing_count if job.imputable[j]]
            if not self.method.has_column_models:
                imputable = list({job.table.columns[j].kind: j for j in imputable}.values())
            targets = group.get_indices(imputable)
            first = self._complete_training_values()[0, group.columns]
            for start in range(0, len(targets), 8):
                batch = targets[start : start + 8]
                rows = np.tile(first, (len(batch) + 1, 1))
                rows[range(len(batch)), batch] = rows[-1, batch] = np.nan
                with suppress(PybridgeError):
                    if isinstance(model := self._get_model(index, group), StackedRowModel):
                        break
                    model.fill(rows, np.arange(len(rows), dtype=np.uint64))
                if monotonic() > deadline:
                    return self
        return self

    def _fill_values(self, rows: Floats, requested: Mask, draws: Ints | None) -> Floats:
        filled = rows.copy()
        if draws is None and len(self.known_keys):
            keys = compute_row_keys(rows, self.seed)
            nearest = np.minimum(np.searchsorted(self.known_keys, keys), len(self.known_keys) - 1)
            is_training_row = self.known_keys[nearest] == keys
            filled[is_training_row] = np.fmax(
                rows[is_training_row], self.known_cells[nearest[is_training_row]]
            )
        unfilled = np.isnan(filled) & requested
        for index, group in enumerate(self._column_groups):
            columns, targets = group
            if len(row_indices := np.flatnonzero(unfilled[:, targets].any(axis=1))):
                model = self._get_model(index, group)
                if draws is None:
                    # The keys omit the columns that are not predictors, which must have no effect.
                    predictive = [j for j in columns if self.job.predictive[j]]
                    keys = compute_row_keys(rows[row_indices][:, predictive], self.seed)
                else:
                    keys = compute_row_keys(draws[row_indices, np.newaxis].astype(float), self.seed)
                    if hasattr(model, "with_smooth_draws"):
                        model = model.with_smooth_draws()
                result = model.fill(rows[row_indices][:, columns], keys)
                filled[row_indices[:, np.newaxis], targets] = result[:, group.get_indices(targets)]
        return filled

    @cached_property
    def _column_groups(self) -> list[ColumnGroup]:
        return split_column_groups(self.job, self.method.chooses_predictors)

    def _get_model(self, index: int, group: ColumnGroup) -> RowModel:
        if index not in self.models:
            job = replace(group.select_from(self.job), notes=Notes())
            completed = self._complete_training_values()[:, group.columns]
            self.models[index] = self.method.row_model(job, completed, self.seed)
        return self.models[index]

    def _complete_training_values(self) -> Floats:
        """Return the imputed table, with a random observed value in each cell that is still NaN."""
        values, generator = self.imputed.copy(order="F"), np.random.default_rng(self.seed)
        for j, column in enumerate(values.T):
            if (missing := np.isnan(column)).any() and not missing.all():
                column[missing] = generator.choice(self.job.table.observed(j), missing.sum())
        return values

    def to_state(self) -> dict[str, Any]:
        """Return the state in Python and numpy types. Its keys are part of the pickle format."""
        job, rows, models = self.job, slice(None), {}
        if not self.method.keeps_training_values:
            rows = slice(0)
            models = {
                index: self.method.model_state(self._get_model(index, group))
                for index, group in enumerate(self._column_groups)
                if group.columns
            }
        return {
            "labels": job.labels,
            "columns": [astuple(column) for column in self.columns],
            "units": job.units.changes,
            "imputable": job.imputable,
            "predictive": job.predictive,
            "analysis": job.roles.analysis,
            "formulas": list(job.roles.formulas),
            "bounds": dict(job.bounds),
            "binary": dict(job.binary),
            "verbatim": job.notes.verbatim,
            "limits": self.limits,
            "seed": self.seed,
            "known_keys": self.known_keys,
            "known_cells": self.known_cells,
            "imputed": self.imputed[rows],
            "missing": job.table.missing[rows],
            "wanted": job.wanted[rows],
            "models": models,
            "constraints": self.constraints.to_state(),
            "training_subjects": self.training_subjects,
        }

    @classmethod
    def from_state(cls, method: Method, state: dict[str, Any]) -> Self:
        columns, units = tuple(Column(*c) for c in state["columns"]), Units(state["units"])
        values = np.asfortranarray(np.where(state["missing"], np.nan, state["imputed"]))
        job = Job(
            Table(values, units.apply(Table(values[:0], columns)).columns),
            state["labels"],
            state["wanted"],
            state["imputable"],
            state["predictive"],
            Notes(state["verbatim"]),
            Roles(analysis=state["analysis"], formulas=tuple(state.get("formulas", ()))),
            state["bounds"],
            units,
            for_fit=True,
            binary=state.get("binary", {}),
        )
        groups = split_column_groups(job, method.chooses_predictors)
        models = {
            i: method.restore_model(groups[i].select_from(job), s)
            for i, s in state["models"].items()
        }
        fitted = cls(
            method,
            job,
            columns,
            state["limits"],
            state["seed"],
            state["known_keys"],
            state["known_cells"],
            state["imputed"],
            models=models,
        )
        fitted.constraints = Constraints.from_state(state.get("constraints", {}))
        fitted.training_subjects = state.get("training_subjects", {})
        return fitted


def _reduce_to_constants(job: Job, model: RowModel) -> Job:
    """Return a one-row job of each column's constant, without the labels of other categories."""
    column_count = len(job.table.columns)
    row = model.fill(np.full((1, column_count), np.nan), np.zeros(1, np.uint64))
    columns = list(job.table.columns)
    for j, column in enumerate(columns):
        if column.kind == "nominal":
            columns[j], row[0, j] = replace(column, levels=(column.levels[int(row[0, j])],)), 0
    return replace(job, table=Table(row, tuple(columns)), wanted=np.zeros((1, column_count), bool))
