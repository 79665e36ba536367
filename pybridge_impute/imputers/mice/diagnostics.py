"""The result of a mice run and its diagnostics, in the same form for both engines."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...core.task import Job, RCall
from ...data.arrays import Floats, get_true_indices
from ...data.decode import decode_values, make_object_index
from ...data.identifiers import is_repeating_identifier
from .spec import MiceSpec


class LoggedEvent(NamedTuple):
    """One row of mice's ``loggedEvents``, in the user's names."""

    iteration: int
    imputation: int
    column: str
    method: str
    out: str


# Copying an empty table is much quicker than constructing one.
_NO_EVENTS = pd.DataFrame([], columns=list(LoggedEvent._fields))


@dataclass(frozen=True, eq=False)
class MiceRun:
    """The draws for each column's ``where`` cells, the chains' moments and the logged events.

    `spec` is the specification after mice removed constant and collinear columns. `stream_state`
    is the final state of the random stream. `chain_states` has a row for each independent chain.
    """

    spec: MiceSpec
    cells: dict[int, Floats]
    mean: Floats
    variance: Floats
    events: list[LoggedEvent]
    stream_state: NDArray[np.int32]
    r_call: RCall | None = None
    chain_states: NDArray[np.int32] | None = None

    @property
    def ridge_columns(self) -> set[str]:
        """The names of the columns whose regression needed a ridge penalty."""
        return {event.column for event in self.events if "ridge penalty" in event.out}


def build_details(job: Job, spec: MiceSpec, run: MiceRun) -> dict[str, Any]:
    """Return the diagnostics in the user's names and units, and add notes about them."""
    labels = make_object_index(column.label for column in spec.table.columns)
    events = pd.DataFrame(run.events, columns=_NO_EVENTS.columns) if run.events else _NO_EVENTS
    if ridge_columns := run.ridge_columns:
        job.notes.caution(
            f"The predictors of {', '.join(map(repr, sorted(ridge_columns)))} are collinear, "
            "so mice used a ridge penalty and its draws may be unstable. "
            "Remove duplicated columns.",
            code="ridge_penalty",
            columns=sorted(ridge_columns),
        )
    if run.events:
        job.notes.remark(
            f"mice logged {len(run.events)} events, such as redundant predictors that it "
            "dropped from a step; see logged_events.",
            code="logged_events",
        )
    _report_numeric_clusters(job, spec)
    diagnostics = {
        "methods": pd.Series(spec.methods, labels, dtype=object, name="method"),
        "predictor_matrix": pd.DataFrame(
            spec.predictors.astype(np.intp), labels, labels, copy=False
        ),
        "chain_statistics": _build_chain_statistics(job, run, labels),
        "logged_events": events.copy(),
    }
    if overimputed := _get_overimputed_draws(job, spec, run):
        job.notes.remark(
            "Observed cells keep their values; the draws for them are in overimputed.",
            code="overimputed",
            columns=overimputed,
        )
        return diagnostics | {"overimputed": overimputed}
    return diagnostics


def _report_numeric_clusters(job: Job, spec: MiceSpec) -> None:
    targets = [j for j in spec.modelled() if spec.method(j).predictors != "ignored"]
    if clusters := [
        j
        for j in get_true_indices((spec.predictors[targets] == 1).any(axis=0))
        if (column := job.table.columns[j]).is_number
        and is_repeating_identifier(column.label, job.units.restore(job.table.observed(j), column))
    ]:
        job.notes.remark(
            f"{job.names(clusters)} looks like an identifier that repeats, and was used as a "
            "number, which ignores that rows are clustered. For a mixed model, assign it the code "
            "-2 in predictor_matrix, with a method such as '2l.pan'; or name it in `categorical`.",
            code="numeric_cluster",
            columns=job.table.labels(clusters),
        )


def _build_chain_statistics(job: Job, run: MiceRun, labels: pd.Index[Any]) -> pd.DataFrame:
    imputed_columns = sorted(run.cells)
    mean, variance = run.mean[imputed_columns], run.variance[imputed_columns]
    for row, j in enumerate(imputed_columns):
        column = job.table.columns[j]
        mean[row] = job.units.restore(mean[row], column)
        variance[row] = np.ldexp(variance[row], -2 * job.units.get_change(column)[1])
    rows, iterations, chains = np.indices(mean.shape).reshape(3, -1)
    return pd.DataFrame(
        {
            "column": labels[imputed_columns][rows],
            "iteration": iterations + 1,
            "imputation": chains + 1,
            "mean": mean.ravel(),
            "variance": variance.ravel(),
        },
        copy=False,
    )


def _get_overimputed_draws(job: Job, spec: MiceSpec, run: MiceRun) -> dict[Any, pd.DataFrame]:
    """Return the draws for observed cells, indexed by row number."""
    draws = {}
    for j, drawn in run.cells.items():
        column, rows = job.table.columns[j], np.flatnonzero(spec.where[:, j])
        if (observed := ~job.table.missing[rows, j]).any():
            values = job.units.restore(drawn[:, observed].T, column)
            draws[column.label] = pd.DataFrame(decode_values(values, column), rows[observed])
    return draws
