"""Execution of one task, with the same thread limits and warning capture in every backend."""

import errno
import os
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple
from uuid import UUID, uuid4

import scipy.linalg  # noqa: F401  (Its BLAS must be loaded before it can be limited.)
from joblib import wrap_non_picklable_objects
from threadpoolctl import ThreadpoolController

from ...common.progress import hide_progress
from ...compat import disable_worker_restarts
from ...errors import PybridgeError, RCrashError, RPackageError, RTimeoutError, SetupError
from ...r.pool import ONE_THREAD
from ...r.session import LOADED

_WARNING_LINES: ContextVar[dict[str, None] | None] = ContextVar("warned", default=None)
_TRANSIENT_ERRORS = (MemoryError, RCrashError, RPackageError, RTimeoutError)


class TaskResult(NamedTuple):
    """A task's value or failure message, and the lines of its warnings.

    A `transient` failure is caused by the machine, so a retry may succeed. `r_versions` has the
    versions of R and its loaded packages, if the task called R.
    """

    value: Any
    failure: str | None = None
    warnings: tuple[str, ...] = ()
    transient: bool = False
    r_versions: dict[str, str] | None = None


class Work:
    """A function and what all its tasks share, pickled once and unpickled once in each worker."""

    _cache: ClassVar[dict[UUID, Work]] = {}

    def __init__(self, function: Callable[[Any, Any], Any], shared: Any) -> None:
        self.function, self.shared = function, shared

    def __reduce__(self) -> tuple[Any, ...]:
        return Work._deserialize, self._serialized

    @cached_property
    def _serialized(self) -> tuple[UUID, bytes]:
        content = wrap_non_picklable_objects((self.function, self.shared), keep_wrapper=False)
        return uuid4(), pickle.dumps(content)

    @staticmethod
    def _deserialize(key: UUID, payload: bytes) -> Work:
        if (work := Work._cache.get(key)) is None:
            work = Work(*pickle.loads(payload))
            Work._cache = {key: work}
        return work


def run_task(work: Work, index: int, task: Any) -> tuple[int, TaskResult]:
    """Run one task, and record its error and warnings."""
    value, failure, transient = None, None, False
    versions: dict[str, str] = {}
    with isolate_task() as warning_lines, ExitStack() as stack:
        stack.callback(LOADED.reset, LOADED.set(versions))
        try:
            try:
                value = work.function(work.shared, task)
            except RCrashError:
                # R may have been killed externally. A second crash is attributed to the task.
                value = work.function(work.shared, task)
        except SetupError:
            raise
        except Exception as error:
            failure, transient = describe_error(error), _is_transient(error)
    return index, TaskResult(value, failure, tuple(warning_lines), transient, versions)


def _is_transient(error: BaseException | None) -> bool:
    """Return whether an error, or its cause, is due to the machine and not to the task."""
    if error is None:
        return False
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_disk_full or isinstance(error, _TRANSIENT_ERRORS) or _is_transient(error.__cause__)


@contextmanager
def isolate_task() -> Iterator[dict[str, None]]:
    """Limit Python and R to one thread, and collect warning lines instead of issuing them."""
    warning_lines: dict[str, None] = {}
    with ExitStack() as stack:
        stack.callback(_WARNING_LINES.reset, _WARNING_LINES.set(warning_lines))
        stack.callback(ONE_THREAD.reset, ONE_THREAD.set(True))
        stack.enter_context(hide_progress())
        stack.enter_context(PROCESS_SETTINGS.acquire())
        # OpenMP's limit is per thread, whereas that of BLAS is per process.
        stack.enter_context(_find_thread_pools(len(sys.modules))["openmp"].limit(limits=1))
        yield warning_lines


def describe_error(error: Exception) -> str:
    """Return an error as a message for a table of failures."""
    return str(error) if isinstance(error, PybridgeError) else f"{type(error).__name__}: {error}"


def initialize_worker(parent_pid: int) -> None:
    """Disable restarts of this worker, and make it exit when the process `parent_pid` does."""
    disable_worker_restarts()

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform != "win32":  # On Windows, a worker's parent is a launcher process.
        threading.Thread(target=watch_parent, daemon=True).start()


class _ProcessSettings:
    """Limits BLAS to one thread, so that sums are equal for any core count, and records warnings.

    Both settings are process-wide, and Dask runs several tasks in one process. They are therefore
    reference-counted: the first task applies them, and the last restores the originals.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._task_count = 0
        self._exit_stack = ExitStack()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with self._lock:
            if not self._task_count:
                self._apply()
            self._task_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._task_count -= 1
                if not self._task_count:
                    self._exit_stack.close()

    def _apply(self) -> None:
        self._exit_stack.enter_context(_find_thread_pools(len(sys.modules))["blas"].limit(limits=1))
        self._exit_stack.enter_context(warnings.catch_warnings())
        for category in (UserWarning, RuntimeWarning):
            warnings.simplefilter("always", category)
        show_warning = warnings.showwarning

        def record_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
            if (warning_lines := _WARNING_LINES.get()) is None:
                show_warning(message, category, *location)
            elif category.__module__ == PybridgeError.__module__:
                warning_lines.update(dict.fromkeys(str(message).splitlines()))
            else:
                warning_lines[" ".join(str(message).split())] = None

        warnings.showwarning = record_warning  # type: ignore[assignment]


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> dict[str, Any]:
    """Return the thread pool controllers. The slow scan is repeated only after an import."""
    controller = ThreadpoolController()
    return {kind: controller.select(user_api=kind) for kind in ("blas", "openmp")}


PROCESS_SETTINGS = _ProcessSettings()
