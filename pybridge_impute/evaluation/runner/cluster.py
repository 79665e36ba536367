"""Execution of tasks on a Dask cluster."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any

from .task import TaskResult, Work, run_task

_MAX_IN_FLIGHT = 5000


def is_dask(backend: object) -> bool:
    """Return whether a joblib backend is Dask's, without importing Dask."""
    return type(backend).__name__ == "DaskDistributedBackend"


def _return_unchanged(work: Work) -> Work:
    return work


def run_on_cluster(
    backend: Any, work: Work, tasks: Iterator[tuple[int, Any]]
) -> Iterator[tuple[int, TaskResult]]:
    """Yield (index, result) for each task, except one whose workers crashed repeatedly.

    Tasks are submitted directly to the client of joblib's backend. The backend itself would block
    forever on a task that Dask abandons, and would not use a cluster that has only one thread.
    """
    dask, client = import_module("distributed"), backend.client
    submit = partial(client.submit, pure=False, **backend.submit_kwargs)
    # A task's result is sent once to each worker and, unlike scattered data, survives their
    # crashes.
    shared = submit(_return_unchanged, work)
    futures = (submit(partial(run_task, index=i, task=task), shared) for i, task in tasks)
    in_flight = dask.as_completed(islice(futures, _MAX_IN_FLIGHT), loop=client.loop)
    try:
        with backend.retrieval_context():
            for future in in_flight:
                in_flight.update(islice(futures, 1))
                if not isinstance(future.exception(), dask.KilledWorker):
                    yield future.result()
    finally:
        client.cancel([shared])  # This also cancels every pending task.
