"""Temporary directories and child processes that do not outlive this process, even if it is killed.

A signal handler cannot do this: SIGKILL has none, and SIGTERM's belongs to the application.
"""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from . import watchdog


@dataclass(frozen=True)
class Scratch:
    """A temporary directory at `path`, and the pipe to its watchdog process."""

    path: Path
    _pipe: IO[bytes]

    @contextmanager
    def start_process(
        self, command: Sequence[str | Path], **options: Any
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Start a process group that is killed when the block or this process ends."""
        process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            self._register_group(process.pid)
            yield process
        finally:
            watchdog.kill_process_group(process.pid)
            self._register_group(0)
            process.wait()

    def _register_group(self, pid: int) -> None:
        with suppress(BrokenPipeError):  # The watchdog was killed; the block still cleans up.
            self._pipe.write(b"%d\n" % pid)


@contextmanager
def create_scratch(prefix: str, parent: Path | None = None) -> Iterator[Scratch]:
    """Create a temporary directory that is removed when the block or this process ends."""
    with ExitStack() as stack:
        directory = TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
        stack.enter_context(directory)
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, directory.name],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        stack.callback(directory.cleanup)  # While the watchdog is still running.
        assert process.stdin is not None
        yield Scratch(Path(directory.name), process.stdin)
