"""Execution of a method: validate the input, impute each column group, and validate the output."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..common.checks import check_flags
from ..common.notes import Notes
from ..common.progress import show_progress
from ..common.provenance import build_provenance
from ..data.arrays import Floats, get_true_indices
from ..data.containers import Container
from ..data.frames import as_frame
from ..data.index_set import IndexSet
from ..data.roles import describe_suspect_rules
from ..data.table import Table
from ..errors import DataError
from ..native.stream import RStream, as_stream, derive_seed
from ..r.environments import create_r_environment
from .fitted_state import ColumnGroup, FittedState, split_column_groups
from .imputed_table import Cells
from .method import Method
from .result import Imputation
from .task import Fill, Job, Recipe
from .validation.constraints import STATE_KEY, Constraints, apply_constraints
from .validation.inputs import build_job, validate_bounds
from .validation.outputs import (
    check_plausibility,
    extract_imputed_cells,
    get_thresholds,
    round_draws,
)
from .validation.skip_rules import find_filters, request_undecided_cells


class _GroupResult(NamedTuple):
    """A column group, the method's output for it, and the validated cells."""

    group: ColumnGroup
    fill: Fill
    cells: dict[int, Cells]


@dataclass(frozen=True, eq=False)
class Execution:
    """One run of a method. `job` is in the user's units, and `rescaled` in the model's."""

    method: Method
    job: Job
    rescaled: Job
    results: dict[int, _GroupResult]
    seed: int
    imputation: Imputation
    constraints: Constraints

    def build_fitted_state(self) -> FittedState:
        """Return the fitted state that `transform` needs."""
        used, results = self.method.get_used_columns(self.rescaled), self.results
        constraints, subjects = self.constraints, {}
        if self.method.keeps_training_values and not self.method.fills_constants:
            subjects = constraints.tabulate_subjects(self.job.take(used), self.imputation.data)
        fitted = FittedState.from_job(
            self.method.with_parameters(),  # A copy, so that a later set_params has no effect.
            replace(self.rescaled.take(used), predictive=self.rescaled.predictive[used]),
            self.job.table.take(used),
            self._get_first_imputation()[:, used],
            self.seed,
            {i: r.fill.model for i, r in results.items() if r.fill.model is not None},
        )
        return replace(fitted, constraints=constraints, training_subjects=subjects)

    def _get_first_imputation(self) -> Floats:
        """Return the first completed table in the model's units, with the model's own draws."""
        table, cells = self.rescaled.table, self.imputation.cells
        values = table.values.copy(order="F")
        for group, fill, _ in self.results.values():
            targets = set(group.targets)
            for k, draws_of_column in fill.cells.items():
                if (j := group.columns[k]) in targets:
                    values[table.missing[:, j], j] = np.atleast_2d(draws_of_column)[0]
        constrained = self.imputation.state.get(STATE_KEY, {}).get("affected", ())
        for j, column in enumerate(self.job.table.columns):
            if column.position in constrained and column.position in cells:
                _, rows, draws = cells[column.position]
                first = self.rescaled.units.apply(Table(draws[:1].T, (column,))).values[:, 0]
                values[rows, j] = np.where(np.isnan(first), values[rows, j], first)
        return values


def execute(
    method: Method, X: Any, *, for_fit: bool = False, named: Collection[int] = ()
) -> Execution:
    """Validate a table or array, impute it, validate the output, and build the result.

    The columns at the positions in `named` are never excluded as identifiers or tick boxes.
    """
    stream, frame = as_stream(method.random_state), as_frame(X)
    start, engine = stream.copy(), method.select_engine()
    while True:
        with engine.attempt():  # If the engine is unusable, the loop continues with its fallback.
            method = engine.method
            stream.state[:] = start.state  # The failed engine may have advanced the stream.

            # Validate and encode the input.
            job = replace(prepare_job(method, frame, engine.warnings, named), for_fit=for_fit)
            constraints = Constraints.from_job(method, job, frame)
            job, copies = constraints.copy_observed_values(job, frame)
            rescaled = _rescale_job(method, job)

            # Impute each column group.
            with show_progress(method.name if method.r_packages is None else f"{method.name} in R"):
                results = _impute_column_groups(method, job, rescaled, stream)

            # Validate the output.
            cells = {p: entry for r in results.values() for p, entry in r.cells.items()}
            details = method.merge_details(rescaled, [r.fill.details for r in results.values()])
            check_plausibility(job, cells)
            job.notes.announce()

            # Build the result.
            imputation = _build_imputation(
                method, X, frame, job, rescaled, results, cells, details, start
            )
            seed, rules = derive_seed(start), method.not_applicable
            imputation = apply_constraints(imputation, constraints, copies, rules, seed)
            return Execution(method, job, rescaled, results, seed, imputation, constraints)


def prepare_job(
    method: Method,
    frame: pd.DataFrame,
    engine_warnings: Sequence[str] = (),
    named: Collection[int] = (),
) -> Job:
    """Validate the parameters and the table, and return the job in the user's units."""
    check_flags(add_indicator=method.add_indicator, verbatim=method.verbatim)
    method.check_parameters()
    notes, labels, roles = Notes(method.verbatim), tuple(frame.columns), method.resolve_roles(frame)
    for warning in engine_warnings:
        notes.caution(warning, code="engine_fallback")
    job = build_job(
        frame,
        roles,
        notes,
        real_values=method.real_values,
        needed=method.get_required_columns(labels),
        named=[*named, *method.named_columns(labels)],
        keep_levels=method.get_expression_columns(labels),
    )
    job = replace(job, bounds=validate_bounds(job, method.bounds))
    if method.rounds_binary and not method.verbatim:
        job = replace(job, binary=get_thresholds(job.table, draws=method.draws))
    if filters := find_filters(job, frame, method.not_applicable):
        job = request_undecided_cells(replace(job, filters=filters), job.table.missing)
    job = method.prepare(job)
    imputed = job.table.labels(get_true_indices(job.imputable))
    for note in describe_suspect_rules(frame, method.not_applicable, imputed):
        notes.add(note)
    return job


def _impute_column_groups(
    method: Method, job: Job, rescaled: Job, stream: RStream
) -> dict[int, _GroupResult]:
    schema = {column.position: column for column in job.table.columns}
    results = {}
    for index, group in enumerate(split_column_groups(job, method.chooses_predictors)):
        if method.has_work(group_job := group.select_from(rescaled)):
            _check_predictors(method, group_job)
            if not isinstance(fill := method.fill(group_job, stream), Fill):
                raise TypeError(
                    f"{method.name}'s fill must return pbi.Fill.of(job, completed); got "
                    f"{type(fill).__name__}."
                )
            fill = replace(fill, state={"last_seed_value": stream.state.copy()} | fill.state)
            if method.draws and group_job.binary:
                fill = round_draws(group_job, fill)
            results[index] = _GroupResult(
                group, fill, extract_imputed_cells(group_job, fill, schema)
            )
    return results


def _build_imputation(
    method: Method,
    X: Any,
    frame: pd.DataFrame,
    job: Job,
    rescaled: Job,
    results_by_group: Mapping[int, _GroupResult],
    cells: dict[int, Cells],
    details: dict[str, Any],
    start: RStream,
) -> Imputation:
    results, positions = list(results_by_group.values()), [c.position for c in job.table.columns]
    r_versions = method.get_r_versions() if results else None
    provenance = build_provenance(method.name, method.parameters(), start.record(), r_versions)
    if r_versions and (packages := method.get_r_environment()) is not None:
        provenance["r_environment"] = list(create_r_environment(packages))
    return Imputation(
        data=frame.copy(),
        m=method.imputations,
        notes=list(job.notes.lines),
        provenance=provenance,
        details=details,
        schema=dict(zip(positions, job.table.columns, strict=True)),
        cells=cells,
        state={k: v for r in results for k, v in r.fill.state.items()},
        roles=job.roles,
        verbatim=method.verbatim,
        withheld=_get_withheld_positions(positions, results),
        container=Container.from_data(X),
        recipe=Recipe(
            start, rescaled.units, [(r.fill.r_call, [*r.cells]) for r in results], job.bounds
        ),
    )


def _get_withheld_positions(
    positions: Sequence[int], results: Sequence[_GroupResult]
) -> dict[int, Set[int]]:
    withheld: dict[int, Set[int]] = {}
    for group, fill, _ in results:
        group_positions = np.take(positions, group.columns)
        for j, others in fill.withheld.items():
            withheld[int(group_positions[j])] = IndexSet(group_positions[list(others)])
    return withheld


def _rescale_job(method: Method, job: Job) -> Job:
    units = method.choose_units(job)
    changed = [j for j, c in enumerate(job.table.columns) if c.position in units.changes]
    if not changed:
        return job
    problem = (
        f"The numbers in {job.names(changed)} are so small or large that {method.name} would "
        "ignore predictors or fail."
    )
    # If nothing is imputed, the units affect only transform, so the note is discarded.
    notes = job.notes if method.has_work(job) else Notes(job.notes.verbatim)
    if not notes.repair(
        problem,
        "They were rescaled for the model, and scaled back.",
        code="rescaled_units",
        columns=job.table.labels(changed),
    ):
        return job
    return replace(job, table=units.apply(job.table), units=units)


def _check_predictors(method: Method, job: Job) -> None:
    if method.uses_predictors and len(job.table.columns) < 2:
        raise DataError(
            f"{method.name} imputes a column from the others, but {job.names([0])} is the only "
            "usable one (1 feature(s)). Add columns, or use 'mean', 'median' or 'mode'."
        )
