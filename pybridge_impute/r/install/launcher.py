"""Running the installer process and showing its progress."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from ...errors import SetupError, UnavailablePackagesError
from . import pins

DOWNLOAD_TIMEOUT = 60.0  # seconds of silence from the server after which a download has failed
MIN_FREE_BYTES = 10_000_000
DISK_SPACE_HINT = "Free some space, or set PYBRIDGE_IMPUTE_CACHE to a directory on a larger disk."


def _get_shared_root(prefix: Path) -> Path:
    """Return `prefix`, or for an environment, the directory that all environments share."""
    return prefix.parent if prefix.parent.name == pins.ENVIRONMENTS_DIRECTORY else prefix


def get_lock_path(prefix: Path) -> Path:
    return _get_shared_root(prefix).with_suffix(".lock")


def get_scratch_directory(prefix: Path) -> Path:
    """Return the directory for temporary files. Its parent holds the downloads."""
    root = _get_shared_root(prefix)
    return (prefix.with_suffix(".staging") if root == prefix else root / "downloads") / "scratch"


def run_installer(prefix: Path, packages: Sequence[str] = (), *, force: bool = False) -> None:
    """Make `prefix` hold the private R and the conda `packages`, or raise SetupError."""
    builds = pins.read_pins() if pins.is_system_pinned() else []
    _run_process("installer", prefix, pins=builds, specs=pins.SPECS, packages=packages, force=force)


def run_environment_installer(prefix: Path, requirements: Sequence[str], repository: str) -> None:
    """Make `prefix` hold an R with the packages in `requirements`, or raise SetupError."""
    try:
        _run_process(
            "environment_installer", prefix, requirements=requirements, repository=repository
        )
    except KeyboardInterrupt:
        _remove_failed_attempt(prefix, keep_downloads=True)
        raise


def _run_process(module: str, prefix: Path, **job: object) -> None:
    mirror = os.environ.get("PYBRIDGE_IMPUTE_MIRROR")
    job |= {"prefix": str(prefix), "mirror": mirror, "timeout": DOWNLOAD_TIMEOUT}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.{module}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as installer:
        assert installer.stdin and installer.stdout
        try:
            with suppress(BrokenPipeError):  # if it has died already, its output says why
                print(json.dumps(job), file=installer.stdin, flush=True)
            error = _show_installer_events(installer.stdout)
        finally:
            installer.kill()
            installer.wait()  # It holds the lock until it has exited.
    if error:
        is_writable = os.access(prefix.parent, os.W_OK)
        is_full = is_writable and shutil.disk_usage(prefix.parent).free < MIN_FREE_BYTES
        _remove_failed_attempt(prefix, keep_downloads=not is_full)
        disk_full_message = (
            f"The disk of {prefix.parent} is too full to install R. {DISK_SPACE_HINT}"
        )
        raise SetupError(disk_full_message) if is_full else error


def _remove_failed_attempt(prefix: Path, *, keep_downloads: bool) -> None:
    """Delete the files of a failed attempt, unless another attempt holds the lock."""
    with suppress(OSError), FileLock(get_lock_path(prefix), blocking=False):
        scratch = get_scratch_directory(prefix)
        shutil.rmtree(scratch if keep_downloads else scratch.parent, ignore_errors=True)
        if not (prefix / pins.MARKER).exists():
            shutil.rmtree(prefix)


def _show_installer_events(lines: Iterable[str]) -> SetupError | None:
    """Show the installer's reports on standard error, and return its error, if any."""
    console = Console(stderr=True, force_jupyter=False)
    other_output = []
    with Progress(
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", visible=False)
        for line in lines:
            event = json.loads(line) if line.startswith('{"') else {}
            match event:
                case {"note": note}:
                    console.print(note, markup=False, highlight=False, soft_wrap=True)
                case {"stage": stage}:
                    progress.remove_task(task)
                    task = progress.add_task(stage, total=event.get("total"))
                    if not console.is_terminal:
                        console.print(f"{stage}...", highlight=False)
                case {"advance": size}:
                    progress.advance(task, size)
                case {"finished": True, "error": None}:
                    return None
                case {"finished": True, "error": error, "unavailable": names}:
                    return UnavailablePackagesError(error, names) if names else SetupError(error)
                case _:
                    other_output.append(line)
    return SetupError(
        "The installer of R was stopped before it finished. Try again: finished downloads are "
        f"kept.\n{''.join(other_output[-10:])}".strip()
    )
