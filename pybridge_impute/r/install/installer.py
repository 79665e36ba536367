"""The process that installs the private R.

It is a separate process because py-rattler can crash at exit and cannot be interrupted. It reads a
job as one line of JSON, reports in lines of JSON, and exits when its standard input closes, which
happens whenever its parent terminates.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rattler
from filelock import FileLock, Timeout

from ...errors import SetupError, UnavailablePackagesError
from ..runtime import build_private_runtime
from .channel import Channel
from .launcher import DISK_SPACE_HINT, get_lock_path, get_scratch_directory
from .pins import CHANNEL, MARKER, RPY2_FROM_PYPI, UNAVAILABLE_FILE, Pin, get_spec_name

# Archives, their unpacked files and the copies rewritten for the prefix coexist for a moment.
PEAK_BYTES_PER_ARCHIVE_BYTE = 5
_ABORT_HANDLERS: list[Callable[[], None]] = []  # Registered while this process holds the lock.


class Installation:
    """One prefix. Its marker exists only when it is complete, and lists the added packages."""

    def __init__(self, prefix: Path, source: Channel) -> None:
        self.prefix, self.source = prefix, source
        self.marker = prefix / MARKER
        self.scratch = get_scratch_directory(prefix)
        self.staging = self.scratch.parent

    @property
    def unpacked(self) -> Path:
        """The directory in which archives are unpacked, and from which files are linked."""
        return self.scratch / "unpacked"

    async def run(self, job: dict[str, Any]) -> None:
        pins = [Pin(*pin) for pin in job["pins"]]
        await self.ensure_installed(pins, job["specs"], job["packages"], job["force"])

    def abort(self) -> None:
        """Clean up after the parent's exit. The private R needs nothing: its next call resumes."""

    async def ensure_installed(
        self, pins: Sequence[Pin], specs: Sequence[str], packages: Sequence[str], force: bool
    ) -> None:
        """Install `pins`, or `specs` if there are none, and then `packages`."""
        is_complete = self.marker.exists()
        added = self.marker.read_text(encoding="utf-8").split() if is_complete else []
        if force or not is_complete:
            report_event(note=f"Installing R into {self.prefix}. This happens once.")
            archives = await self.fetch_archives(pins or await self._solve_unpinned(specs))
            # Remove a working R only after the download, so that an offline reinstall keeps it.
            self.marker.unlink(missing_ok=True)
            if self.prefix.exists():
                shutil.rmtree(self.prefix)
            await self.link_archives(archives, [])
            if not pins:
                self._handle_unavailable(specs)
            self.marker.write_text("\n".join(added), encoding="utf-8")
        installed = self._list_installed()
        if missing := sorted(
            {*added, *packages} - {record.name.normalized for record in installed}
        ):
            await self.link_archives(
                await self.fetch_archives(await self._solve(missing, installed)), installed
            )
            self.marker.write_text("\n".join(sorted({*added, *missing})), encoding="utf-8")
        shutil.rmtree(self.staging, ignore_errors=True)

    def _list_installed(self) -> list[rattler.PrefixRecord]:
        return list(map(rattler.PrefixRecord.from_path, self.prefix.glob("conda-meta/*.json")))

    async def _solve_unpinned(self, specs: Sequence[str]) -> list[Pin]:
        report_event(stage="Choosing R packages")
        return await self.source.solve_available(specs, self.scratch / "index")

    def _handle_unavailable(self, specs: Sequence[str]) -> None:
        """Install rpy2 from PyPI if the channel has none, and record other unavailable packages."""
        installed = {record.name.normalized for record in self._list_installed()}
        unavailable = [name for name in map(get_spec_name, specs) if name not in installed]
        if "rpy2" in unavailable:
            unavailable.remove("rpy2")
            self._install_rpy2()
        (self.prefix / UNAVAILABLE_FILE).write_text("\n".join(unavailable), encoding="utf-8")
        if unavailable:
            report_event(
                note=f"{CHANNEL} has no {', '.join(unavailable)} for this system. The methods that "
                "need them use the Python engine where they have one."
            )

    def _install_rpy2(self) -> None:
        report_event(stage="Installing rpy2")
        runtime = build_private_runtime(self.prefix)
        # Where PyPI has no wheel either, this mode builds with no compiler.
        environment = runtime.environment() | {"RPY2_CFFI_MODE": "ABI"}
        command = [
            str(runtime.python),
            "-m",
            "pip",
            "install",
            "--no-input",
            "--quiet",
            RPY2_FROM_PYPI,
        ]
        process = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if process.returncode:
            raise SetupError(
                f"pip could not install {RPY2_FROM_PYPI}, which {CHANNEL} lacks for this system. "
                f"Check the connection and try again.\n"
                + process.stderr.decode(errors="replace")[-1000:]
            )

    async def _solve(self, specs: Sequence[str], keep: Sequence[rattler.PrefixRecord]) -> list[Pin]:
        report_event(stage="Choosing R packages")
        return await self.source.solve(specs, self.scratch / "index", keep=keep)

    async def fetch_archives(self, pins: Sequence[Pin]) -> list[Path]:
        shutil.rmtree(self.scratch, ignore_errors=True)  # left by an interrupted attempt
        self.staging.mkdir(parents=True, exist_ok=True)
        size = sum(pin.size for pin in pins)
        downloaded = sum(pin.size for pin in pins if (self.staging / pin.file_name).exists())
        required_bytes = size * PEAK_BYTES_PER_ARCHIVE_BYTE - downloaded
        if (free := shutil.disk_usage(self.staging).free) < required_bytes:
            raise SetupError(
                f"Installing R needs {required_bytes / 1e6:,.0f} MB in {self.prefix.parent}, and "
                f"{free / 1e6:,.0f} MB are free. {DISK_SPACE_HINT}"
            )
        report_event(stage=f"Downloading {size / 1e6:,.0f} MB", total=size)
        return await self.source.fetch(
            pins, self.staging, lambda byte_count: report_event(advance=byte_count)
        )

    async def link_archives(
        self, archives: list[Path], installed: list[rattler.PrefixRecord]
    ) -> None:
        report_event(stage="Unpacking")
        records = [await rattler.RepoDataRecord.from_package_archive(path) for path in archives]
        await rattler.install(
            [*installed, *records],
            self.prefix,
            cache_dir=self.unpacked,
            execute_link_scripts=False,
            show_progress=False,
        )


def report_event(**event: object) -> None:
    print(json.dumps(event), flush=True)


def format_error(error: Exception, prefix: Path) -> str:
    if isinstance(error, SetupError):
        return str(error)
    return (
        f"R could not be installed in {prefix.parent}: {error}\n"
        "Set PYBRIDGE_IMPUTE_CACHE to a writable directory with enough free space."
    )


async def run_job(job: dict[str, Any], installation: Installation) -> None:
    prefix = installation.prefix
    lock_path = get_lock_path(prefix)
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        report_event(note="Waiting for another process that is installing R.")
        lock.acquire()
    _ABORT_HANDLERS.append(installation.abort)
    try:
        await installation.run(job)
    except Exception as error:
        report_and_exit(error, prefix)
    report_and_exit(None, prefix)


def report_and_exit(error: Exception | None, prefix: Path) -> None:
    """Report the outcome and exit immediately, which stops rattler's threads and frees the lock."""
    unavailable = error.packages if isinstance(error, UnavailablePackagesError) else ()
    message = error and format_error(error, prefix)
    report_event(finished=True, error=message, unavailable=unavailable)
    os._exit(0)


def exit_with_parent() -> None:
    sys.stdin.read()
    for handler in _ABORT_HANDLERS:
        handler()
    os._exit(1)


def main(installation_class: type[Installation] = Installation) -> None:
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=exit_with_parent, daemon=True).start()
    prefix = Path(job["prefix"])
    try:
        asyncio.run(
            run_job(job, installation_class(prefix, Channel(job["mirror"], job["timeout"])))
        )
    except OSError as error:
        report_and_exit(error, prefix)


if __name__ == "__main__":
    main()
