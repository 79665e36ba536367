"""Execution of a mice specification on either engine, and the limits on its size."""

from contextvars import copy_context
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...common import progress
from ...core.r_imputers import TwoEngineImputer
from ...core.task import Job
from ...core.validation.inputs import check_pair_memory, count_donor_pairs
from ...errors import LimitError
from ...native.mice.spec import Start
from ...native.state import ROUNDING
from ...native.stream import MAX_SEED, RStream
from ...native.threads import map_chunks
from .adjustments import check_adjusted_draws
from .diagnostics import MiceRun
from .python_engine import PythonEngine
from .r_engine import REngine
from .spec import MiceSpec

MAX_DRAWS = 1_000_000_000


def run_mice(
    imputer: TwoEngineImputer,
    job: Job,
    spec: MiceSpec,
    m: int,
    maxit: int,
    stream: RStream,
    start: Start | None = None,
    chain_states: NDArray[np.int32] | None = None,
) -> MiceRun:
    """Run a specification on the imputer's engine, from a copy of the stream.

    To continue an earlier run, pass its draws as `start` and its `chain_states`, if any.
    """
    stream, column_count = stream.copy(), len(spec.methods)
    if spec.samples_by_rounding:
        stream.state[0] = ROUNDING
    if not spec.blocks():
        empty_statistics = np.full((column_count, maxit, m), np.nan)
        return MiceRun(spec, {}, empty_statistics, empty_statistics, [], stream.state)
    if imputer.engine == "python":
        engine: PythonEngine | REngine = PythonEngine(imputer, job, spec, maxit)
    else:
        engine = REngine(imputer, job, spec, maxit)
    if spec.independent_chains:
        run = _run_independent_chains(engine, m, stream, start, chain_states)
    else:
        run = engine.run(m, stream, start)
    if maxit:
        check_adjusted_draws(job, spec, run.cells)
    return replace(run, r_call=engine.export_call(m))


def _run_independent_chains(
    engine: PythonEngine | REngine,
    m: int,
    stream: RStream,
    start: Start | None,
    chain_states: NDArray[np.int32] | None,
) -> MiceRun:
    """Run each chain as R's ``mice(m = 1, seed = s)``, with seeds from ``sample.int``."""
    if chain_states is None:
        seeds = stream.sample(MAX_SEED, m) + 1
        chain_states = np.array([RStream(seed, stream.sample_kind).state for seed in seeds])
    context, finished = copy_context(), list[int]()

    def run_chain(chain_slice: slice) -> MiceRun:
        chain_stream = stream.copy()
        chain_stream.state[:] = chain_states[chain_slice.start]
        chain_start = start and Start(
            {j: c[chain_slice] for j, c in start.cells.items()}, start.iteration
        )
        with progress.mute_progress():
            run = engine.run(1, chain_stream, chain_start)
        finished.append(chain_slice.start)
        progress.report_progress(len(finished), m)
        return run

    runs = map_chunks(lambda chain_slice: context.copy().run(run_chain, chain_slice), m, 1)
    # Each chain logs the same specification, as iteration 0.
    events = [event for event in runs[0].events if not event.iteration] + sorted(
        (
            event._replace(imputation=number)
            for number, run in enumerate(runs, 1)
            for event in run.events
            if event.iteration
        ),
        key=lambda event: event.iteration,
    )
    return MiceRun(
        runs[0].spec,
        {j: np.vstack([run.cells[j] for run in runs]) for j in runs[0].cells},
        np.concatenate([run.mean for run in runs], axis=2),
        np.concatenate([run.variance for run in runs], axis=2),
        events,
        stream.state,
        chain_states=np.array([run.stream_state for run in runs]),
    )


def check_workload(imputer: TwoEngineImputer, job: Job, spec: MiceSpec, m: int, maxit: int) -> None:
    """Raise a `LimitError` for a run that is too large."""
    if (draw_count := m * int(spec.where.sum())) > MAX_DRAWS:
        raise LimitError(
            f"m={m} would store {draw_count:,} values, {draw_count * 8 / 1e9:.0f} GB; the limit is "
            f"{MAX_DRAWS:,}. Lower m, or impute fewer columns."
        )
    targets = spec.modelled()
    methods = [spec.method(j) for j in targets]
    for j, method in zip(targets, methods, strict=True):
        if method.bytes_per_pair and imputer.engine == "r":
            description = f"{spec.methods[j]}'s weights"
            check_pair_memory(job, [j], method.bytes_per_pair, description, "Use 'pmm'.")
    widths = np.array([spec.widths[spec.predictors[j] != 0].sum() for j in targets], float)
    cells = len(job.table) * widths
    # Every visit factorizes the cross-products of its predictors.
    factorization_seconds = 1.5e-10 * (widths**3).sum()
    pairs = count_donor_pairs(job, targets)
    r_seconds = 5e-7 * cells.sum() + pairs @ [method.seconds_per_pair for method in methods]
    python_seconds = cells @ [2e-9 + method.python_seconds_per_cell for method in methods]
    python_seconds += pairs @ [method.python_seconds_per_pair for method in methods]
    imputer.check_estimated_duration(
        job,
        m * maxit * float(r_seconds + 10 * factorization_seconds),
        m * maxit * float(python_seconds + factorization_seconds),
        "Lower m or maxit, or choose fewer predictors with quickpred.",
    )
