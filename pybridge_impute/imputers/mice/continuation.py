"""Conversion of a mice run to a `Fill`, and extension of a result by more iterations."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...common.notes import Note, Notes
from ...common.provenance import build_provenance
from ...core.imputed_table import Cells, ImputedTable
from ...core.r_imputers import TwoEngineImputer
from ...core.task import Fill, Job
from ...core.validation.outputs import check_plausibility, extract_imputed_cells
from ...data.arrays import Floats
from ...data.encode import encode_like
from ...data.scaling import Units
from ...data.table import Table
from ...errors import ParameterError
from ...native.mice.spec import Start
from ...native.state import REJECTION, ROUNDING
from ...native.stream import RStream
from .adjustments import apply_final_steps, check_adjusted_draws
from .diagnostics import MiceRun, build_details
from .engines import check_workload, run_mice
from .retries import UNMIXED_CODE, check_mixing, needs_mixing_check
from .spec import MiceSpec
from .state import build_state


def build_fill(job: Job, run: MiceRun, m: int, iteration: int) -> Fill:
    """Return a run's draws for the missing values, with its diagnostics and state."""
    spec, table, cells = run.spec, run.spec.table, {}
    final = replace(run, cells=apply_final_steps(job, spec, run.cells))
    check_adjusted_draws(job, spec, final.cells if spec.deferred_deltas else {})
    for j, drawn in final.cells.items():
        missing, where = table.missing[:, j], spec.where[:, j]
        if (missing == where).all():
            cells[j] = drawn
        else:
            cells[j] = np.full((m, table.missing_counts[j]), np.nan)
            cells[j][:, where[missing]] = drawn[:, missing[where]]
    for j in spec.constants:
        cells[j] = np.full((m, job.table.missing_counts[j]), table.values[0, j])
    withheld = {j: others for j, others in spec.withheld.items() if others}
    state = build_state(job, spec, run, iteration)
    return Fill(cells, build_details(job, spec, final), run.r_call, withheld=withheld, state=state)


def restore_job(imputation: ImputedTable) -> Job:
    """Rebuild the job that an imputation's chains ran on, in the model's units."""
    state, data, columns = imputation.state, imputation.data, tuple(imputation.schema.values())
    if state.get("last_seed_value") is None or not state.keys() & {"chains", "blocks"}:
        raise ParameterError(
            "There are no chains to extend: extend requires a mice result with imputed values, "
            "before any assign, filter or concat. Call extend first, or impute with a higher maxit."
        )
    if state["last_seed_value"][0] not in (REJECTION, ROUNDING):
        raise ParameterError(
            "These chains did not use R's default generator. Extend them with "
            'run_r("mice::mice.mids(imp)", imp=imp), or in R.'
        )
    chains, all_columns = state.get("chains", {}), np.ones(len(columns), bool)
    units = Units(chains.get("units", {}))
    return Job(
        units.apply(_restore_table(imputation)),
        tuple(data.columns),
        imputation.where.to_numpy()[:, [column.position for column in columns]],
        all_columns,
        chains.get("predictive", all_columns),
        Notes(imputation.verbatim or not chains),
        imputation.roles,
        chains.get("bounds", {}),
        units,
    )


def _restore_table(imputation: ImputedTable) -> Table:
    data, columns = imputation.data, tuple(imputation.schema.values())
    values = np.column_stack([encode_like(data.iloc[:, c.position], c) for c in columns])
    return Table(np.asfortranarray(values), columns)


def extend_chains[T: ImputedTable](
    imputer: TwoEngineImputer, imputation: T, job: Job, spec: MiceSpec, maxit: int
) -> T:
    """Return an imputation after `maxit` more iterations of its specification."""
    state, m, previous_iterations = imputation.state, imputation.m, imputation.state["iteration"]
    check_workload(imputer, job, spec, m, maxit)
    stream = RStream(0)
    stream.state[:] = state["last_seed_value"]
    start = Start(_get_current_draws(imputation, job, spec), previous_iterations)
    streams = state.get("chains", {}).get("streams")
    run = run_mice(imputer, job, spec, m, maxit, stream, start, streams)
    run = replace(run, events=[event for event in run.events if event.iteration])
    fill = build_fill(job, run, m, previous_iterations + maxit)
    visited = np.isin(range(len(spec.methods)), list(fill.cells))
    cells = extract_imputed_cells(
        replace(job, wanted=job.wanted & visited), fill, imputation.schema
    )

    cells = imputation.cells | cells
    is_rechecked = (
        imputation.recipe is not None
        and "chains" in state
        and needs_mixing_check(job, spec, previous_iterations + maxit)
    )
    if imputation.recipe is not None and is_rechecked:
        check_mixing(job, run, run_mice(imputer, job, spec, m, 0, imputation.recipe.stream))
    notes = _update_notes(imputation, job, cells, is_rechecked)
    recipe, has_chains = imputation.recipe, "chains" in state
    if recipe is not None:
        # The same call with more iterations gives the same cells.
        ((call, filled),) = recipe.calls
        if call is not None:
            call = replace(call, arguments={**call.arguments, "maxit": previous_iterations + maxit})
        recipe = replace(recipe, calls=[(call, filled)])
    progress = {"iteration": previous_iterations + maxit, "last_seed_value": run.stream_state}
    return replace(
        imputation,
        cells=cells,
        notes=notes,
        provenance=_update_provenance(imputer, imputation.provenance, previous_iterations, maxit),
        details=_merge_details(imputation.details, fill.details, previous_iterations),
        state=state | (fill.state if has_chains else {}) | progress,
        recipe=recipe,
    )


def _update_notes(
    imputation: ImputedTable, job: Job, cells: dict[int, Cells], is_rechecked: bool
) -> list[Note]:
    """Replace the output-validation notes with those for `cells`, and warn about new notes."""
    table, old_notes, current_notes = _restore_table(imputation), Notes(), Notes()
    check_plausibility(replace(job, table=table, notes=old_notes), imputation.cells)
    check_plausibility(replace(job, table=table, notes=current_notes), cells)
    kept = [
        text
        for text in imputation.notes
        if text not in old_notes.lines and not (is_rechecked and text.code == UNMIXED_CODE)
    ]
    warnings = {text: True for text, is_warning in job.notes.lines.items() if is_warning}
    new_notes = Notes(
        lines={k: v for k, v in (warnings | current_notes.lines).items() if k not in kept}
    )
    new_notes.announce()
    return [*kept, *new_notes.lines]


def _get_current_draws(imputation: ImputedTable, job: Job, spec: MiceSpec) -> dict[int, Floats]:
    """Return the current draws of each visited column, in the model's units."""
    stored_draws, draws = imputation.state.get("chains", {}).get("draws", {}), {}
    for j in {j for block in spec.blocks() for j in block.columns}:
        rows = np.flatnonzero(spec.where[:, j])
        # Draws for observed cells are never used as predictors.
        draws[j] = stored_draws.get(j, np.tile(spec.table.values[rows, j], (imputation.m, 1)))
        if j not in stored_draws and (cells := imputation.cells.get(job.table.columns[j].position)):
            draws[j][:, np.isin(rows, cells.rows)] = cells.values[:, np.isin(cells.rows, rows)]
    return draws


def _update_provenance(
    imputer: TwoEngineImputer, before: dict[str, Any], previous_iterations: int, maxit: int
) -> dict[str, Any]:
    r_versions = imputer.get_r_versions()
    current = build_provenance("mice", {}, None, r_versions)
    step = {"from": previous_iterations, "maxit": maxit} | {
        key: current[key] for key in ("engine", "versions")
    }
    return before | {
        "parameters": before["parameters"] | {"maxit": previous_iterations + maxit},
        "extended": [*before.get("extended", []), step],
    }


def _merge_details(
    before: dict[str, Any], after: dict[str, Any], previous_iterations: int
) -> dict[str, Any]:
    """Append the chain statistics and logged events in `after` to the details in `before`."""
    chains = after["chain_statistics"]
    appended = {
        "chain_statistics": chains.assign(iteration=chains["iteration"] + previous_iterations),
        "logged_events": after["logged_events"],
    }
    joined = {}
    for name, table in appended.items():
        parts = [part for part in (before.get(name), table) if part is not None and len(part)]
        joined[name] = pd.concat(parts or [table], ignore_index=True)
    chains = joined["chain_statistics"]
    order = np.argsort(pd.factorize(chains["column"])[0], kind="stable")
    joined["chain_statistics"] = chains.iloc[order].reset_index(drop=True)
    return before | joined | {name: after[name] for name in after.keys() & {"overimputed"}}
