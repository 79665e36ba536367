"""Constraints between cells, which hold for every method: subject-level columns and skip rules.

Before a method runs, each subject's observed value is copied to its other rows. Afterwards, in
each completed table, a subject with no observed value gets one, and each ``not_applicable`` rule is
evaluated on the imputed filters.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from ...data.arrays import Floats, Ints, Mask, get_true_indices
from ...data.decode import decode_values
from ...data.encode import encode_column, encode_like, to_floats
from ...data.scaling import Scaler
from ...data.subjects import find_subject_columns, get_subject_codes, get_subjects
from ...data.table import Column
from ...errors import ParameterError
from ..imputed_table import Cells, ImputedTable, write_cells
from ..method import Method
from ..task import Job
from .skip_rules import clear_inapplicable_cells, evaluate_rule, match_rows
from .subject_columns import (
    copy_cells,
    copy_subject_values,
    hash_subjects,
    redraw_subjects,
    unify_subjects,
)

# An observed target shows that it applies, unless it is observed in more inapplicable rows.
_MAX_VIOLATION_FRACTION = 0.01
STATE_KEY = "constraints"


@dataclass(frozen=True, eq=False)
class Constraints:
    """The constraints of one table, as plain data. Columns are given by position.

    Attributes
    ----------
    subjects : dict
        The subject key of each column that is constant within subjects.
    unified, redrawn : tuple of int
        Those of them in which a subject with no observed value gets one of the method's values,
        and those in which it gets a draw from a subject-level model on `predictors`.
    filters : dict
        For each column with a ``not_applicable`` rule, the imputable columns that the rule reads.
    fallbacks : dict
        For each of those that is observed only where it applies, a value of each filter under
        which it applies.
    """

    subjects: dict[int, int] = field(default_factory=dict)
    unified: tuple[int, ...] = ()
    redrawn: tuple[int, ...] = ()
    predictors: tuple[int, ...] = ()
    filters: dict[int, tuple[int, ...]] = field(default_factory=dict)
    fallbacks: dict[int, dict[int, Any]] = field(default_factory=dict)
    draws: bool = False
    index_names: tuple[Any, ...] = ()

    @classmethod
    def from_job(cls, method: Method, job: Job, frame: pd.DataFrame) -> Self:
        """Detect the constraints, and record a note for each one that changes cells."""
        subjects = _find_subjects(job, frame)
        referenced = set(method.get_expression_columns(job.labels))
        named = referenced.union(method.named_columns(job.labels))
        # Changing a source would contradict a passive column that varies within subjects.
        varying_passive = (
            set(method.get_required_columns(job.labels)) & referenced - subjects.keys()
        )
        fixed = referenced if varying_passive else set()
        unified = tuple(sorted(subjects.keys() - fixed))
        _warn_of_fixed_columns(job, frame, {p: subjects[p] for p in fixed & subjects.keys()})
        # A method that the user chose for the column, or a multilevel one, keeps its draws.
        redrawn = tuple(p for p in unified if method.draws and not {p, subjects[p]} & named)
        return cls(
            subjects,
            unified,
            redrawn,
            tuple(job.table.columns[index].position for index in get_true_indices(job.predictive)),
            dict(job.filters),
            {} if job.notes.verbatim else _find_fallbacks(job, frame),
            method.draws,
            tuple(frame.index.names) if any(key < 0 for key in subjects.values()) else (),
        )

    def to_state(self) -> dict[str, Any]:
        """Return the constraints as a dict. Its keys are part of the storage format."""
        return {
            "subjects": self.subjects,
            "unified": self.unified,
            "redrawn": self.redrawn,
            "predictors": self.predictors,
            "filters": self.filters,
            "fallbacks": self.fallbacks,
            "draws": self.draws,
            "index_names": self.index_names,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Return the constraints that `to_state` serialized. An absent key has its default."""
        return cls(
            subjects=state.get("subjects", {}),
            unified=state.get("unified", ()),
            redrawn=state.get("redrawn", ()),
            predictors=state.get("predictors", ()),
            filters=state.get("filters", {}),
            fallbacks=state.get("fallbacks", {}),
            draws=state.get("draws", False),
            index_names=state.get("index_names", ()),
        )

    def restrict_to(self, frame: pd.DataFrame) -> Self:
        """Return the constraints for new rows, whose index may lack the subject identifier."""
        if not self.index_names or self.index_names == tuple(frame.index.names):
            return self
        subjects = {position: key for position, key in self.subjects.items() if key >= 0}
        unified = tuple(position for position in self.unified if position in subjects)
        return replace(self, subjects=subjects, unified=unified)

    def enforce(
        self,
        frame: pd.DataFrame,
        completed: pd.DataFrame,
        rules: Any,
        schema: Mapping[int, Column],
        rng: np.random.Generator | None = None,
    ) -> pd.DataFrame:
        """Return a completed copy of `frame` that satisfies the constraints.

        New rows have no `rng`: no model is fitted to them, and they exchange no values.
        """
        for position in sorted(schema.keys() & self.unified):
            if rng is not None and position in self.redrawn:
                predictors = [schema[p] for p in self.predictors]
                keys = self.subjects
                completed = redraw_subjects(frame, completed, keys, position, predictors, rng)
            else:
                key = self.subjects[position]
                completed = unify_subjects(frame, completed, position, key, draws=self.draws)
        for target, fallbacks in self.fallbacks.items():
            for position in fallbacks.keys() & schema.keys():
                completed = self._resolve_conflicts(
                    frame, completed, rules, schema, target, position, rng
                )
        return clear_inapplicable_cells(frame, completed, rules, self.filters)

    def _resolve_conflicts(
        self,
        frame: pd.DataFrame,
        completed: pd.DataFrame,
        rules: Any,
        schema: Mapping[int, Column],
        target: int,
        position: int,
        rng: np.random.Generator | None,
    ) -> pd.DataFrame:
        """Replace the imputed values of the filter at `position` that rule out an observed target.

        Overwriting them would inflate the proportion of applicable rows. So each is exchanged with
        that of a similar applicable row with no observed target, and overwritten only if there is
        none. The rows of a subject change together if the filter is constant within subjects.
        """
        key = self.subjects.get(position)
        units = np.arange(len(frame)) if key is None else get_subject_codes(frame, key)
        is_observed = frame.notna().to_numpy()

        def expand_to_units(mask: Mask) -> Mask:
            return np.isin(units, units[mask])

        def get_first_rows(mask: Mask) -> Ints:
            return np.flatnonzero(mask & ~pd.Index(np.where(mask, units, -1)).duplicated())

        def find_inapplicable(table: pd.DataFrame) -> Mask:
            return evaluate_rule(frame, table, rules, target, self.filters[target])

        is_imputed = completed.iloc[:, position].notna().to_numpy()
        is_imputed = is_imputed & ~expand_to_units(is_observed[:, position])
        is_inapplicable = find_inapplicable(completed)
        is_conflict = is_imputed & is_inapplicable & is_observed[:, target]
        if not is_conflict.any():
            return completed
        if rng is not None:
            targets = [other for other, values in self.fallbacks.items() if position in values]
            is_free = is_imputed & ~expand_to_units(is_observed[:, targets].any(axis=1))
            rows, partners = match_rows(
                self._get_features(completed, schema, {position, *targets}),
                get_first_rows(is_conflict),
                get_first_rows(is_free & ~is_inapplicable),
                rng,
            )
            sources = np.full(len(frame), -1)
            sources[units[rows]], sources[units[partners]] = partners, rows
            changed = np.flatnonzero(is_imputed & (sources[units] >= 0))
            completed = copy_cells(completed, position, changed, sources[units[changed]])
            is_conflict &= find_inapplicable(completed)
        rows = np.flatnonzero(is_imputed & expand_to_units(is_conflict))
        column, value = schema[position], self.fallbacks[target][position]
        if not column.is_number:
            column, value = replace(column, levels=(value,)), 0
        cells = Cells(column, rows, np.full((1, len(rows)), float(value)))
        return write_cells(completed, {position: cells}, 0) if len(rows) else completed

    def _get_features(
        self, completed: pd.DataFrame, schema: Mapping[int, Column], excluded: set[int]
    ) -> Floats:
        """Return the standardised predictors, by which rows are matched."""
        positions = [position for position in self.predictors if position not in excluded]
        columns = [encode_like(completed.iloc[:, p], schema[p]) for p in positions]
        values = np.column_stack([np.zeros(len(completed)), *columns])
        return np.nan_to_num(Scaler.from_values(values).apply(values))

    def copy_observed_values(self, job: Job, frame: pd.DataFrame) -> tuple[Job, dict[int, Cells]]:
        """Return the job with each subject's observed values in all its rows, and those cells."""
        if not self.subjects:
            return job, {}
        values, requested, copies = job.table.values.copy(order="F"), job.wanted.copy(), {}
        for index, column in enumerate(job.table.columns):
            if (key := self.subjects.get(column.position)) is not None:
                rows = np.flatnonzero(requested[:, index])
                cells = copy_subject_values(frame, key, column, rows, values[:, index])
                if len(cells.rows):
                    values[cells.rows, index], requested[cells.rows, index] = cells.values[0], False
                    copies[column.position] = cells
        return replace(job, table=job.table.with_values(values), wanted=requested), copies

    def tabulate_subjects(self, job: Job, frame: pd.DataFrame) -> dict[int, tuple[Any, Floats]]:
        """Return, for each subject-level column, the subjects' hashes and observed values."""
        tables: dict[int, tuple[Any, Floats]] = {}
        for index, column in enumerate(job.table.columns):
            if (key := self.subjects.get(column.position)) is not None:
                values = pd.Series(job.table.values[:, index], hash_subjects(frame, key)).dropna()
                values = values[~values.index.duplicated() & (values.index != 0)]
                tables[column.position] = values.index.to_numpy(), to_floats(values)
        return tables

    def prefill_rows(
        self,
        job: Job,
        frame: pd.DataFrame,
        training_subjects: Mapping[int, tuple[Any, Floats]],
    ) -> pd.DataFrame:
        """Return new rows with each subject's value, from its other rows or else from training."""
        for index, column in enumerate(job.table.columns):
            if (key := self.subjects.get(position := column.position)) is None:
                continue
            if not len(rows := np.flatnonzero(job.wanted[:, index])):
                continue
            values, new_column = encode_column(frame.iloc[:, position], position)
            cells = copy_subject_values(frame, key, new_column, rows, values)
            frame = write_cells(frame, {position: cells}, 0) if len(cells.rows) else frame
            if position in training_subjects:
                hashes, values = training_subjects[position]
                rows = np.setdiff1d(rows, cells.rows)
                matches = pd.Index(hashes).get_indexer(hash_subjects(frame, key)[rows])
                cells = Cells(column, rows[matches >= 0], values[np.newaxis, matches[matches >= 0]])
                frame = write_cells(frame, {position: cells}, 0) if len(cells.rows) else frame
        return frame


def apply_constraints[T: ImputedTable](
    imputation: T, constraints: Constraints, copies: Mapping[int, Cells], rules: Any, seed: int
) -> T:
    """Return a method's result with the `copies` added, and the constraints enforced."""
    frame, schema, m = imputation.data, imputation.schema, imputation.m
    cells = dict(imputation.cells)
    filters = {position for sources in constraints.filters.values() for position in sources}
    affected = {*constraints.subjects, *constraints.filters, *filters} & {*cells, *copies}
    if not (affected & constraints.subjects.keys() or affected & filters):
        return imputation
    values = {position: np.empty((m, len(frame))) for position in affected}
    prefilled, rng = write_cells(frame, copies, 0), np.random.default_rng(seed)
    for draw in range(m):
        completed = write_cells(prefilled, cells, draw)
        completed = constraints.enforce(frame, completed, rules, schema, rng)
        for position, matrix in values.items():
            matrix[draw] = encode_like(completed.iloc[:, position], schema[position])
    inapplicable = dict(imputation.roles.not_applicable)
    for position, matrix in values.items():
        is_missing, is_filled = frame.iloc[:, position].isna().to_numpy(), ~np.isnan(matrix).all(0)
        if position in constraints.filters:
            mask = inapplicable[position] = inapplicable[position].copy()
            for candidates in (copies, imputation.cells):
                if position in candidates:
                    mask[candidates[position].rows] = ~is_filled[candidates[position].rows]
        rows = np.flatnonzero(is_missing & is_filled)
        cells[position] = Cells(schema[position], rows, matrix[:, rows])
    state = {
        "constraints": constraints.to_state(),
        "copies": _serialize_cells(copies),
        "cells": _serialize_cells({p: c for p, c in imputation.cells.items() if p in affected}),
        "affected": sorted(affected),
        "rules": _serialize_rules(frame, rules, constraints),
        "seed": seed,
    }
    return replace(
        imputation,
        cells={
            position: cells[position] for position in sorted(cells) if len(cells[position].rows)
        },
        roles=replace(imputation.roles, not_applicable=inapplicable),
        state=imputation.state | {STATE_KEY: state},
    )


def remove_constraints[T: ImputedTable](imputation: T) -> T:
    """Return the method's own result, on the table with the subjects' values copied."""
    if (state := imputation.state.get(STATE_KEY)) is None:
        return imputation
    cells = {p: c for p, c in imputation.cells.items() if p not in state["affected"]}
    data = write_cells(imputation.data, _deserialize_cells(state["copies"]), 0)
    return replace(imputation, data=data, cells=cells | _deserialize_cells(state["cells"]))


def get_source_rows(imputation: ImputedTable) -> dict[int, tuple[Ints, Floats]]:
    """Express the constraints as copies within each column of the method's own result.

    Return, by position, the rows that change, and for each imputation the rows that they are
    copied from, with NaN for a cell that becomes empty.
    """
    sources, original = {}, remove_constraints(imputation)
    for position in imputation.state.get(STATE_KEY, {}).get("affected", ()):
        before, after = (
            np.array(
                [
                    encode_like(table.frame(draw).iloc[:, position], table.schema[position])
                    for draw in range(table.m)
                ]
            )
            for table in (original, imputation)
        )
        rows = np.flatnonzero(((before != after) & ~np.isnan(before)).any(axis=0))
        indices = np.empty((imputation.m, len(rows)))
        for draw, values in enumerate(before):
            row_of = dict(zip(values.tolist(), range(len(values)), strict=True))
            indices[draw] = [row_of.get(value, np.nan) for value in after[draw, rows].tolist()]
        if len(rows):
            sources[position] = rows, indices
    return sources


def check_extendable(imputation: ImputedTable) -> None:
    """Raise a `ParameterError` if the stored constraints cannot be enforced on new draws."""
    state = imputation.state.get(STATE_KEY)
    if state is not None and state["rules"] is None:
        raise ParameterError(
            "extend cannot evaluate a not_applicable function on new draws, because an imputation "
            "stores no code. Pass the rule as a dict, or impute with a higher maxit."
        )


def reapply_constraints[T: ImputedTable](imputation: T, extended: T) -> T:
    """Enforce the constraints stored in `imputation` on the new draws in `extended`."""
    if (state := imputation.state.get(STATE_KEY)) is None:
        return extended
    return apply_constraints(
        replace(extended, data=imputation.data),
        Constraints.from_state(state["constraints"]),
        _deserialize_cells(state["copies"]),
        state["rules"],
        state["seed"],
    )


def _find_subjects(job: Job, frame: pd.DataFrame) -> dict[int, int]:
    is_incomplete = job.wanted.any(axis=0)
    candidates = get_true_indices(job.imputable if job.for_fit else is_incomplete)
    subjects = find_subject_columns(frame, job.table, candidates)
    for key in dict.fromkeys(subjects.values()):
        columns = job.table.columns
        if indices := [
            j for j in get_true_indices(is_incomplete) if subjects.get(columns[j].position) == key
        ]:
            job.notes.repair(
                f"The observed values of {job.names(indices)} are constant within each "
                f"{get_subjects(frame, key).name!r}, but rows are imputed "
                "separately.",
                "Each subject's observed value was copied, and a subject with none got one value.",
                code="subject_level_columns",
                columns=job.table.labels(indices),
                severity="info",
            )
    return {} if job.notes.verbatim else subjects


def _warn_of_fixed_columns(job: Job, frame: pd.DataFrame, subjects: Mapping[int, int]) -> None:
    for position, key in subjects.items():
        codes, label = get_subject_codes(frame, key), frame.columns[position]
        is_empty = ~np.isin(codes, codes[frame.iloc[:, position].notna().to_numpy()])
        if pd.Index(codes[is_empty]).has_duplicates:
            job.notes.caution(
                f"{label!r} can vary within a subject that has no observed value, because a "
                "passive formula may read it. Derive columns afterwards with assign, or use "
                "method='2lonly.pmm'.",
                code="subject_level_expression",
                columns=[label],
            )


def _find_fallbacks(job: Job, frame: pd.DataFrame) -> dict[int, dict[int, Any]]:
    index_of = {column.position: index for index, column in enumerate(job.table.columns)}
    fallbacks: dict[int, dict[int, Any]] = {}
    for target, filters in job.filters.items():
        is_observed = frame.iloc[:, [target, *filters]].notna().to_numpy().all(axis=1)
        is_inapplicable = job.roles.not_applicable[target]
        if is_observed.any() and is_inapplicable[is_observed].mean() <= _MAX_VIOLATION_FRACTION:
            fallbacks[target] = {}
            for position in filters:
                values = job.table.values[is_observed & ~is_inapplicable, index_of[position]]
                median = np.quantile(values, [0.5], method="lower")
                (value,) = decode_values(median, job.table.columns[index_of[position]]).tolist()
                fallbacks[target][position] = value
    return fallbacks


def _serialize_rules(frame: pd.DataFrame, rules: Any, constraints: Constraints) -> Any:
    """Return the rules that read imputed columns as plain data, or None if one is a function."""
    serialized = {}
    for name in frame.columns[list(constraints.filters)].tolist():
        if not isinstance(rules[name], Mapping):
            return None
        serialized[name] = {
            other: list(values) if is_list_like(values) else [values]
            for other, values in rules[name].items()
        }
    return serialized


def _serialize_cells(cells: Mapping[int, Cells]) -> dict[int, Any]:
    return {p: (astuple(column), rows, values) for p, (column, rows, values) in cells.items()}


def _deserialize_cells(cells: Mapping[int, Any]) -> dict[int, Cells]:
    return {p: Cells(Column(*column), rows, values) for p, (column, rows, values) in cells.items()}
