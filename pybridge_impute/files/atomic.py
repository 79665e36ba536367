"""Atomic file writes."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..common.scratch import create_scratch
from ..errors import DataError
from .options import FilePath

_PREFIX = ".writing-"
_STALE_SECONDS = 24 * 3600


def check_destination(path: FilePath) -> Path:
    """Return the resolved `path`, or raise a `DataError` if it cannot be written."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise DataError(f"Cannot write {path}: there is no directory {target.parent}.")
    if target.exists() and not target.is_file():
        raise DataError(f"Cannot write {path}: it is a directory or a device. Pass a file name.")
    if not all(os.access(entry, os.W_OK) for entry in (target.parent, target) if entry.exists()):
        raise DataError(f"Cannot write {path}: it or its directory is read-only.")
    return target


def check_written(is_complete: bool) -> None:
    """Raise the `OSError` that a library omitted, for `atomic_path` to report."""
    if not is_complete:
        raise OSError(errno.EIO, "The write was incomplete. Check the free disk space and quota")


@contextmanager
def atomic_path(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error.

    The temporary file has the same name. A file that it replaces keeps its permissions, and a
    symbolic link stays a link.

    Examples
    --------
    >>> with atomic_path("report.html") as temporary_path:  # doctest: +SKIP
    ...     temporary_path.write_text(page, encoding="utf-8")
    """
    target = check_destination(path)
    _remove_stale_scratch(target.parent)
    try:
        with create_scratch(_PREFIX, target.parent) as scratch:
            temporary_path = scratch.path / Path(path).name
            yield temporary_path
            with temporary_path.open("rb+", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                # If a library ignored a full disk, appending one more byte raises the error.
                file.write(b"\0")
                file.truncate(size)
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        if error.errno is None:  # Such as a timeout in the block, which is not about this file.
            raise
        raise DataError(f"Cannot write {path}: {error.strerror}.") from error


def _remove_stale_scratch(directory: Path) -> None:
    """Remove temporary directories left by a power failure and unmodified for a day."""
    for scratch in directory.glob(_PREFIX + "[a-z0-9_]" * 8):
        with suppress(OSError):  # It is another user's, or another process has removed it.
            modified = max(path.lstat().st_mtime for path in (scratch, *scratch.iterdir()))
            if time.time() - modified > _STALE_SECONDS:
                shutil.rmtree(scratch)
