"""Parallel, resumable execution of independent tasks, locally or on a Dask cluster."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import LokyBackend, ThreadingBackend, get_active_backend

from ...common.checks import check_count
from ...common.progress import show_task_progress
from ...data.arrays import Floats
from ...errors import DataError, ParameterError
from ...native.stream import MAX_SEED, RStream, Seed, as_stream
from .checkpoint import OutputDirectory, RunCall, open_checkpoint, read_stored_setting
from .cluster import is_dask, run_on_cluster
from .task import PROCESS_SETTINGS, TaskResult, Work, initialize_worker, run_task

MAX_TASKS = 10_000_000
_RERUN_COUNT = 3
_WORKER_CRASH_MESSAGE = "The worker process died, possibly because it ran out of memory."
# A number that is not part of a word or of a quoted name.
_NUMBER = re.compile(r"('[^']*')|\b\d[\d,.]*\b")


@dataclass(frozen=True)
class Run:
    """The outcome of each task of a run.

    Attributes
    ----------
    results : list of TaskResult
        In task order, each with `value`, `failure` (a message, or None) and `warnings`.
    resumed : int
        The number of results that were read from the output directory.
    origin : tuple of str
        Notes on stored results that come from other versions or could not be verified.
    whole_data : dict of ndarray
        The statistics of the fit to the whole data that correspond to these results.
    """

    results: list[TaskResult]
    resumed: int = 0
    origin: tuple[str, ...] = ()
    whole_data: dict[str, Floats] = field(default_factory=dict)

    @property
    def values(self) -> list[Any]:
        """The results in task order, with None for a task that failed."""
        return [result.value for result in self.results]

    @property
    def failures(self) -> dict[int, str]:
        """The message of each task that failed, by its position."""
        return {i: r.failure for i, r in enumerate(self.results) if r.failure is not None}

    def notes(self, unit: str = "runs", max_messages: int = 10) -> list[str]:
        """Return the `max_messages` most frequent failures and warnings, each with its count.

        Messages that differ only in their numbers are grouped.
        """
        failure_messages = self.failures.items()
        warning_messages = [(i, text) for i, r in enumerate(self.results) for text in r.warnings]
        lines = list(self.origin)
        for prefix, kind, messages in (
            ("Failed in", "failures", failure_messages),
            ("In", "warnings", warning_messages),
        ):
            groups: defaultdict[str, dict[int, str]] = defaultdict(dict)
            for index, text in messages:
                groups[_NUMBER.sub(r"\1", text)].setdefault(index, text)
            for texts in sorted(groups.values(), key=len, reverse=True)[:max_messages]:
                (text, count), *_ = Counter(texts.values()).most_common(1)
                frequency = f"{len(texts):,} of {len(self.results):,} {unit}"
                example = ", for example" if count < len(texts) else ""
                lines.append(f"{prefix} {frequency}{example}: {text}")
            if len(groups) > max_messages:
                lines.append(f"Rarer kinds of {kind}: {len(groups) - max_messages:,}.")
        return lines

    def check_any_succeeded(self, unit: str = "runs") -> None:
        """Raise if every task failed."""
        failures = self.failures
        if failures and len(failures) == len(self.results):
            raise DataError(f"All {len(failures):,} {unit} failed. The first: {failures[0]}")


def resolve_run_seed(random_state: Seed, output: OutputDirectory | None = None) -> int:
    """Return the integer seed from which all of a run's randomness derives.

    With no `random_state` it is the seed of the run in `output`, or else a new one. Put it in the
    `settings` of `run_tasks` as ``"seed"``, where a resumed run looks for it.
    """
    if random_state is None:
        random_state = read_stored_setting(output, "seed")
    if isinstance(random_state, RStream):
        return int(random_state.uniform()[0] * MAX_SEED)
    return as_stream(random_state).seed


def generate_task_seeds(random_state: Seed, count: int) -> list[int]:
    """Return `count` distinct seeds in R's range. A larger `count` extends the same sequence."""
    check_count("The number of tasks", count, 0, MAX_TASKS)
    bits = np.random.PCG64(resolve_run_seed(random_state) % 2**32)
    seeds: dict[int, None] = {}
    while len(seeds) < count:
        seeds |= dict.fromkeys((bits.random_raw(count - len(seeds)) % MAX_SEED).tolist())
    return list(seeds)


def run_tasks(
    function: Callable[[Any, Any], Any],
    tasks: Iterable[Any],
    *,
    shared: Any = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    output: OutputDirectory | None = None,
    name: str | None = None,
    settings: Mapping[str, object] | None = None,
    inputs: Mapping[str, object] | None = None,
    whole_data: Mapping[str, Floats] | None = None,
    label: str = "Running",
    batched: bool = True,
) -> Run:
    """Call ``function(shared, task)`` for each task, each on one thread.

    A task that raises, or that kills its worker even when run by itself, is a recorded failure.
    Warnings are recorded, not issued. Only a `SetupError` aborts the run.

    Parameters
    ----------
    function : callable
        It must change neither argument, and take any randomness from a seed in them. With `output`
        it must return None, numbers, text, numeric arrays, or lists, tuples and dicts of those.
    tasks : iterable
        Small values, such as seeds.
    shared : object, optional
        What all tasks need, such as the data.
    n_jobs : int, optional
        Workers, as in joblib: -1 for every core. The default is one, or what an enclosing
        ``joblib.parallel_config`` says.
    progress : bool, optional
        Whether to show a bar on stderr. By default, only in a terminal or notebook.
    output : path, optional
        A directory that stores each result on completion, so that the same call can resume. One
        that was written with another `name`, `tasks`, `settings` or `inputs` raises `DataError`.
    name : str, optional
        The type of run, which is stored in `output`. By default the function's name, so callers in
        this package pass it explicitly.
    settings : mapping, optional
        The run's options by name, with ``"seed"`` from `resolve_run_seed`, for the manifest.
    inputs : mapping, optional
        The user's data, methods and functions by name, whose fingerprints are stored. By default
        `shared`. They must contain no instance of an internal class, whose name would enter the
        fingerprint. A later release's new setting or input must be None or False by default, or the
        directories of earlier ones will not match.
    whole_data : mapping of ndarray, optional
        Statistics of the caller's fit to the whole data, to be stored with the tasks' results. Use
        those of the returned `Run`, which come from the same code as its results.
    label : str
        The text before the progress bar.
    batched : bool, default True
        Whether fast tasks are sent to workers in batches. Disable it if durations vary widely.

    Examples
    --------
    >>> run_tasks(pow, [1, 2, 3], shared=10).values
    [10, 100, 1000]
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or not 0 < abs(n_jobs) <= 10_000):
        raise ParameterError(f"n_jobs must be a number of workers, or -1 for all, not {n_jobs!r}.")
    tasks, work = list(tasks), Work(function, shared)
    results: dict[int, TaskResult] = {}
    whole_statistics = dict(whole_data or {})
    with ExitStack() as stack:
        checkpoint = None
        if output is not None:
            fingerprint_inputs = {"shared": shared} if inputs is None else inputs
            call = RunCall(
                name or function.__name__,
                settings or {},
                fingerprint_inputs,
                tasks,
                whole_statistics,
            )
            checkpoint = stack.enter_context(open_checkpoint(output, call))
            results |= checkpoint.results
        resumed = len(results)
        advance = stack.enter_context(show_task_progress(label, len(tasks), resumed, progress))
        if isinstance(get_active_backend()[0], ThreadingBackend):
            # threadpoolctl lets only the thread that limited BLAS lift the limit again.
            stack.enter_context(PROCESS_SETTINGS.acquire())
        pending = [i for i in range(len(tasks)) if i not in results]
        for index, result in _Dispatcher(work, tasks, n_jobs, batched).run_all(pending):
            if checkpoint is not None and not result.transient:
                checkpoint.add(index, result)
            results[index] = result
            advance()
    run = Run([results[i] for i in range(len(tasks))], resumed, whole_data=whole_statistics)
    if checkpoint is None:
        return run
    stored, origin = checkpoint.get_whole_data(), checkpoint.get_origin_notes()
    if whole_statistics.keys() - stored.keys() and not _is_reproducible(work, tasks, run):
        whole_statistics = {
            name: np.full(values.shape, np.nan) for name, values in whole_statistics.items()
        }
        origin += (
            "The output directory does not store the fit to the whole data, and this version does "
            "not reproduce its resamples. Statistics that need that fit are NaN; a new run "
            "computes them.",
        )
    return replace(run, origin=origin, whole_data=whole_statistics | stored)


def _is_reproducible(work: Work, tasks: Sequence[Any], run: Run) -> bool:
    """Return whether rerunning the first few successful tasks reproduces their stored values."""

    def is_close(stored: Any, current: Any) -> bool:
        if isinstance(stored, dict):
            return isinstance(current, dict) and all(
                is_close(stored[k], current.get(k)) for k in stored
            )
        if current is None or np.shape(stored) != np.shape(current):
            return False
        return np.allclose(stored, current, rtol=1e-6, atol=1e-9, equal_nan=True)

    succeeded = [i for i, result in enumerate(run.results) if result.failure is None][:_RERUN_COUNT]
    return all(
        is_close(run.results[i].value, run_task(work, i, tasks[i])[1].value) for i in succeeded
    )


@dataclass(frozen=True)
class _Dispatcher:
    work: Work
    tasks: Sequence[Any]
    n_jobs: int | None
    batched: bool

    def run_all(self, pending: list[int]) -> Iterator[tuple[int, TaskResult]]:
        """Yield (index, result) for each task in `pending`, even if workers crash."""
        while pending:
            is_finished_by_index: dict[int, bool] = {}
            yield from self._run_until_worker_crash(pending, is_finished_by_index)
            # A worker crash aborts all in-flight tasks; rerun each separately to find the cause.
            for index in [i for i, finished in list(is_finished_by_index.items()) if not finished]:
                rerun = dict(self._run_until_worker_crash([index], {}))
                yield (
                    index,
                    rerun.get(index, TaskResult(None, _WORKER_CRASH_MESSAGE, transient=True)),
                )
            pending = [i for i in pending if i not in is_finished_by_index]

    def _run_until_worker_crash(
        self, indices: list[int], is_finished_by_index: dict[int, bool]
    ) -> Iterator[tuple[int, TaskResult]]:
        """Yield results until a worker crashes, and record the state of each submitted task."""

        def submit_tasks() -> Iterator[tuple[int, Any]]:
            for index in indices:
                is_finished_by_index[index] = False
                yield index, self.tasks[index]

        try:
            for index, result in self._submit(submit_tasks()):
                is_finished_by_index[index] = True
                yield index, result
        except TerminatedWorkerError:
            if not is_finished_by_index:
                raise

    def _submit(self, tasks: Iterator[tuple[int, Any]]) -> Iterable[tuple[int, TaskResult]]:
        backend, default_n_jobs = get_active_backend()
        if is_dask(backend):
            return run_on_cluster(backend, self.work, tasks)
        options: dict[str, Any] = {}
        if isinstance(backend, LokyBackend):
            options = {
                "backend": LokyBackend(
                    nesting_level=backend.nesting_level, inner_max_num_threads=1
                ),
                "initializer": initialize_worker,
                "initargs": (os.getpid(),),
                "max_nbytes": None,  # Memory maps would be read-only, and outlive a killed run.
            }
        parallel: Callable[[Any], Iterable[tuple[int, TaskResult]]] = Parallel(
            n_jobs=default_n_jobs if self.n_jobs is None else self.n_jobs,
            return_as="generator_unordered" if backend.supports_return_generator else "list",
            batch_size="auto" if self.batched else 1,
            **options,
        )
        return parallel(delayed(run_task)(self.work, *indexed_task) for indexed_task in tasks)
