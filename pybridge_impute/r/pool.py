"""A pool of reusable R worker processes. A crash or timeout in R terminates only its worker."""

import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from io import RawIOBase
from pathlib import Path
from typing import cast

from ..errors import RCrashError, RTimeoutError, SetupError
from . import wire
from .runtime import FALLBACK_ROOT, Runtime

_WORKER_SCRIPT = Path(__file__).with_name("worker.py")

# Set inside a parallel task. R's libraries read their thread count at startup, so a worker serves
# only the calls that ask for its thread count.
ONE_THREAD = ContextVar("one_thread", default=False)
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
DOCTOR_HINT = "; run `pybridge-impute doctor` to find the cause"


type _WorkerKey = tuple[Runtime, bool, tuple[str | None, ...]]


def _get_thread_limits() -> tuple[str | None, ...]:
    """Return the value of each of `_THREAD_SETTINGS` that a new worker's libraries would use."""
    default = os.environ.get("OMP_NUM_THREADS")
    return tuple(
        "1" if ONE_THREAD.get() else os.environ.get(name, default) for name in _THREAD_SETTINGS
    )


class Worker:
    """One process that runs R in a private temporary directory."""

    def __init__(self, runtime: Runtime) -> None:
        # R does not start if the path of its temporary directory contains a space.
        root = FALLBACK_ROOT if " " in tempfile.gettempdir() else None
        self.directory = Path(tempfile.mkdtemp(prefix="pybridge-impute-", dir=root))
        self._log, self._log_offset = self.directory / "console.log", 0
        environment = runtime.environment() | {"TMPDIR": str(self.directory)}
        if ONE_THREAD.get():
            environment |= dict.fromkeys(_THREAD_SETTINGS, "1")
        if threads := environment.get("OMP_NUM_THREADS"):
            environment.setdefault("R_RANGER_NUM_THREADS", threads)
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [runtime.python, "-u", _WORKER_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=self.directory,
                env=environment,
                # A new session does not get the terminal's Ctrl-C, and is killed with its children.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self._requests = cast(RawIOBase, self.process.stdin)
        self._replies = cast(RawIOBase, self.process.stdout)
        self._ready = False
        self.request_count = 0

    def send_request(self, request: wire.Message, timeout: float | None) -> wire.Message:
        """Send a request and wait for its reply."""
        self._wait_until_ready()
        self.request_count += 1
        expired = threading.Event()

        def kill_on_timeout() -> None:
            expired.set()
            self._kill()

        timer = threading.Timer(timeout or 0, kill_on_timeout)
        try:
            if timeout is not None:
                timer.start()
            wire.send(self._requests, request)
            return wire.receive(self._replies)
        except EOFError, OSError:  # Windows reports a broken pipe as an invalid argument.
            if expired.is_set():
                raise RTimeoutError(
                    f"R was stopped after {timeout:g} s. Increase timeout, or reduce the workload."
                ) from None
            raise RCrashError(f"R {self._format_exit_message()}") from None
        finally:
            timer.cancel()

    def read_new_output(self) -> bytes:
        """Return R's output since the last `consume_output`."""
        # The log is never truncated: on Windows, R would continue writing at its old offset.
        with suppress(FileNotFoundError), self._log.open("rb") as log:
            log.seek(self._log_offset)
            return log.read()
        return b""

    def consume_output(self) -> str:
        """Return the new output as text, and advance the read offset past it."""
        output = self.read_new_output()
        self._log_offset += len(output)
        return output.decode(errors="replace").replace("\r\n", "\n")

    def close_pipes(self) -> None:
        self._requests.close()
        self._replies.close()

    def stop(self) -> None:
        self._kill()
        self.process.wait()
        self.close_pipes()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _wait_until_ready(self) -> None:
        try:
            self._ready = self._ready or wire.receive(self._replies)["ready"]
        except EOFError:
            raise SetupError(
                f"R could not start{DOCTOR_HINT}. It {self._format_exit_message()}"
            ) from None

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL)

    def _format_exit_message(self) -> str:
        status = self.process.wait()
        reason = (
            f"died ({signal.strsignal(-status)})" if status < 0 else f"quit with status {status}"
        )
        if status < 0 and -status == signal.SIGKILL:
            reason += ", which can mean that memory ran out"
        output = self.consume_output().strip()[-1000:]
        return f"{reason}." + (f" Its last output:\n{output}" if output else "")


class Pool:
    """The workers of this process. At most one for each core, or two in all, are busy at a time."""

    def __init__(self) -> None:
        self._workers: set[Worker] = set()
        self._idle: defaultdict[_WorkerKey, list[Worker]] = defaultdict(list)
        self._lock = threading.Lock()
        self._semaphore = threading.Semaphore(max(os.cpu_count() or 1, 2))

    @contextmanager
    def acquire_worker(self, runtime: Runtime, *, user_code: bool) -> Iterator[Worker]:
        """Yield a worker, and stop it if the block raises an exception.

        User code can permanently change R's options, methods and packages, so a worker that has run
        user code is never used for the built-in methods.
        """
        with self._semaphore:
            idle = self._idle[runtime, user_code, _get_thread_limits()]
            worker = self._get_or_start_worker(idle, runtime)
            try:
                yield worker
            except BaseException:
                self._remove_worker(worker)
                raise
            idle.append(worker)

    def close(self) -> None:
        """Stop every worker."""
        self._idle.clear()
        for worker in list(self._workers):
            self._remove_worker(worker)

    def close_idle(self, directory: Path) -> None:
        """Stop the workers that are not answering a request and whose R is in `directory`."""
        with self._lock:
            for (runtime, _, _), idle in self._idle.items():
                while idle and runtime.home.is_relative_to(directory):
                    self._remove_worker(idle.pop())

    def reset_after_fork(self) -> None:
        """Reset the pool in a forked child without stopping the parent's workers."""
        for worker in self._workers:
            worker.close_pipes()
            worker.process.returncode = (
                0  # Not a child of this process, so it must not be waited for.
            )
        Pool.__init__(self)

    def _get_or_start_worker(self, idle: list[Worker], runtime: Runtime) -> Worker:
        with self._lock:
            while idle:
                # The most used worker is the most likely to have loaded the packages of a call.
                worker = max(idle, key=lambda worker: worker.request_count)
                idle.remove(worker)
                if worker.process.poll() is None and worker.directory.exists():
                    return worker
                self._remove_worker(worker)
            worker = Worker(runtime)
            self._workers.add(worker)
            return worker

    def _remove_worker(self, worker: Worker) -> None:
        self._workers.discard(worker)
        worker.stop()


POOL = Pool()
atexit.register(POOL.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=POOL.reset_after_fork)
