"""The R process that runs a copy of the repository, and the exchange of requests with it."""

import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.scratch import Scratch
from ..common.watchdog import kill_process_group
from ..r import runtime
from .packages import REPLACED_PACKAGES, TIDYVERSE, Installation
from .repository import Repository

SCRIPTS = Path(__file__).with_name("scripts")
FIRST_CALLS = 50
# The least time that a statement gets if it cannot give a conclusion.
MIN_STATEMENT_SECONDS = 30
# R stops a statement at its deadline. If compiled code or try() prevents that, R is killed.
_KILL_DELAY_SECONDS = 3
_POLL_SECONDS = 0.01

type Reply = Mapping[str, Iterable[object]]


@dataclass
class Session:
    """An R process that runs scripts/run.R.

    Attributes
    ----------
    records : Path
        The directory of its records and requests.
    exit_message : str
        Why it has ended, or "" while it runs. "timeout" if it was killed at a deadline.
    """

    records: Path
    process: subprocess.Popen[bytes]
    exit_message: str = ""
    _request_id: str = ""

    def serve_requests(self, handle_request: Callable[[str], Reply], deadline: float) -> None:
        """Answer R's requests for cells until it asks for its next command, or ends."""
        path = self.records / "request"
        while not self.exit_message:
            if path.exists():
                self._request_id, kind, *arguments = path.read_text().splitlines()
                path.unlink()
                if kind == "next":
                    return
                self.send_reply(handle_request(*arguments))
                deadline = max(deadline, time.time())
            elif time.time() > deadline + _KILL_DELAY_SECONDS:
                kill_process_group(self.process.pid)
                self.exit_message = "timeout"
            else:
                with suppress(subprocess.TimeoutExpired):
                    status = self.process.wait(_POLL_SECONDS)
                    self.exit_message = (
                        f"R died ({signal.strsignal(-status)})."
                        if status < 0
                        else f"R quit with status {status}."
                    )

    def send_reply(self, fields: Reply) -> None:
        """Answer the last request. Floats are written in hexadecimal, which R reads exactly."""
        lines = ("\t".join([name, *map(_format_value, values)]) for name, values in fields.items())
        draft = self.records / "reply.part"
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self.records / f"reply-{self._request_id}")


def _format_value(value: object) -> str:
    return (value.hex() if value == value else "NA") if isinstance(value, float) else str(value)


@contextmanager
def start_session(
    repository: Repository,
    installation: Installation,
    scratch: Scratch,
    *,
    data: Mapping[Path, Sequence[Path]],
    arguments: Sequence[str],
    timeout: float,
    budget: float,
) -> Iterator[Session]:
    """Copy the repository, and start its scripts. `data` has the paths in each supplied one."""
    # Nested, so that a write to ../results also stays in the scratch directory.
    root = repository.root
    copy = scratch.path.resolve() / "copy" / "of" / "the" / (root.name or "root")
    directories = {
        name: scratch.path.resolve() / name.lower()
        for name in ("RECORDS", "SUPPLIED", "SETTINGS", "TMP")
    }
    for directory in (copy, *directories.values()):
        directory.mkdir(parents=True)
    _copy_paths(root, repository.paths, copy)
    for source, paths in data.items():
        _copy_paths(source, paths, directories["SUPPLIED"] / source.name)
    for script in repository.all_scripts:
        (copy / script.path.relative_to(root)).write_text(script.text + "\n", encoding="utf-8")
    lists: dict[str, Iterable[object]] = {
        "scripts": (copy / script.path.relative_to(root) for script in repository.scripts),
        "sourced_scripts": (copy / s.path.relative_to(root) for s in repository.sourced_scripts),
        "completed_files": repository.completed_files,
        "directories": (
            copy / repository.get_working_directory(script).relative_to(root)
            for script in repository.scripts
        ),
        "code": (code := [script.code for script in repository.all_scripts]),
        "bom_columns": re.findall(r"ï\.\.[\w.]+", "\n".join(code)),
        "arguments": arguments,
        "packages": installation.packages,
        "old_defaults": installation.old_defaults,
        "tidyverse": TIDYVERSE,
        "replaced_packages": REPLACED_PACKAGES,
    }
    for name, items in lists.items():
        content = b"".join(f"{item}\0".encode(errors="surrogateescape") for item in items)
        (directories["SETTINGS"] / name).write_bytes(content)
    r = installation.runtime
    settings = directories | {
        "SCRIPTS": SCRIPTS,
        "COMMON": runtime.SCRIPTS / "common.R",
        "SCRATCH": scratch.path.resolve(),
        "COPY": copy,
        "FIRST_CALLS": FIRST_CALLS,
        "STATEMENT_SECONDS": max(MIN_STATEMENT_SECONDS, budget / 10),
        "DEADLINE": time.time() + timeout,
    }
    variables = {f"PYBRIDGE_AUDIT_{name}": str(value) for name, value in settings.items()}
    with scratch.start_process(
        [r.rscript, "--vanilla", SCRIPTS / "run.R"],
        cwd=copy,
        env=r.environment() | variables | {"TMPDIR": str(directories["TMP"])},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        yield Session(directories["RECORDS"], process)


def _copy_paths(source: Path, paths: Iterable[Path], target: Path) -> None:
    for path in paths:
        if (source / path).is_dir():
            (target / path).mkdir(exist_ok=True)
        else:
            shutil.copyfile(source / path, target / path)
