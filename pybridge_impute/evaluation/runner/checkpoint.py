"""The output directory from which a run resumes. docs/formats.md describes its format."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from filelock import FileLock, Timeout

from ..._version import __version__
from ...common.formatting import format_list
from ...common.notes import Note
from ...data.arrays import Floats
from ...errors import DataError
from ...files.atomic import atomic_path
from . import format1, format2
from .encoding import decode_result, encode_result, summarize_setting
from .fingerprint import Fingerprint, get_installed_r_versions
from .task import TaskResult
from .values import ValueFingerprint

OutputDirectory = str | os.PathLike[str]

FORMAT, VERSION = "pybridge-impute run", 3
_MANIFEST, _RESULTS, _LOCK = "run.json", "tasks.jsonl", "run.lock"
_IDENTITY_KEYS = ("settings", "inputs", "code", "values")
_MAPPING_KEYS = ("inputs", "code", "versions", "r_versions", "whole_data")
_RESET_HINT = f"Choose another output directory, or delete {_MANIFEST} and {_RESULTS} to restart."


class RunCall(NamedTuple):
    """What identifies a run. See `run_tasks`."""

    name: str
    settings: Mapping[str, object]
    inputs: Mapping[str, Any]
    tasks: Sequence[object]
    whole_data: Mapping[str, Floats]


class Checkpoint:
    """Reads and appends the task results that an output directory stores for one call."""

    def __init__(self, directory: Path, call: RunCall) -> None:
        self._directory, self._call = directory, call
        fingerprint, values = Fingerprint(call.inputs), ValueFingerprint(call.inputs)
        self._opaque = values.opaque
        self._expected: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "package": __version__,
            "function": call.name,
            "tasks": len(call.tasks),
            "settings": {name: summarize_setting(value) for name, value in call.settings.items()},
            "inputs": fingerprint.inputs,
            "code": fingerprint.compute_code_digests(),
            "values": values.values,
            "versions": fingerprint.get_versions() | values.get_versions(),
            "r_versions": {},
            "whole_data": {name: values.tolist() for name, values in call.whole_data.items()},
        }
        self._stored = self._expected
        self._log_size = 0  # Of the log's complete lines, in bytes.
        self._is_resumed = False
        self.results: dict[int, TaskResult] = {}

    def read(self) -> None:
        """Load the stored results. Raise `DataError` if they belong to a different call."""
        if (stored := _read_manifest(self._directory)) is not None:
            self._stored = stored
            self._check_same_call()
            self._read_results()
            self._is_resumed = bool(self.results)
        elif (self._directory / _RESULTS).exists():
            raise DataError(f"{self._directory} has {_RESULTS} but no {_MANIFEST}. {_RESET_HINT}")

    def open(self) -> None:
        """Prepare to append results. Raise `DataError` if stored ones are from other versions."""
        if not self.results:
            self._stored = self._expected
            self._write_manifest()
        elif self._stored["version"] < VERSION:
            self._reject_version_changes([self._describe_format()])
        else:
            r_versions = self._stored["r_versions"]
            self._reject_version_changes(
                self._list_version_changes()
                + _format_version_changes(r_versions, get_installed_r_versions(r_versions))
            )
        self._append(b"")

    def add(self, index: int, result: TaskResult) -> None:
        """Store the result of the task at `index`."""
        stored_versions, task_versions = self._stored["r_versions"], result.r_versions or {}
        self._reject_version_changes(_format_version_changes(stored_versions, task_versions))
        if task_versions.keys() - stored_versions.keys():
            stored_versions |= task_versions
            self._write_manifest()
        record = {
            "task": index,
            "input": summarize_setting(self._call.tasks[index]),
            "value": encode_result(result.value),
            "failure": result.failure,
            "warnings": result.warnings,
        }
        record["checksum"] = self._compute_record_checksum(record)
        self._append(json.dumps(record).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        """Write `line` after the last complete line of the log, overwriting any partial one."""
        path = self._directory / _RESULTS
        try:
            with path.open("ab") as log:
                log.truncate(self._log_size)
                log.write(line)
        except OSError as error:
            raise DataError(
                f"Cannot write {path}: {error.strerror}. The results stored so far are intact; "
                "correct the cause, and repeat the call to resume."
            ) from error
        self._log_size += len(line)

    def _compute_record_checksum(self, record: Mapping[str, Any]) -> str:
        """Return a record's checksum, which also ties it to this run."""
        return compute_checksum([record, *(self._stored[key] for key in _IDENTITY_KEYS)])

    def _describe_format(self) -> str:
        return f"pybridge-impute {self._stored['package']}, in format {self._stored['version']}"

    def get_whole_data(self) -> dict[str, Floats]:
        """Return the stored statistics of the fit to the whole data. Format 1 has none."""
        stored = self._stored.get("whole_data", {})
        return {name: np.array(values, np.float64) for name, values in stored.items()}

    def get_origin_notes(self) -> tuple[str, ...]:
        """Return notes on stored results that come from other versions, or are not verified."""
        notes, is_old = [], self._stored["version"] < VERSION
        if (
            version_summary := self._describe_format()
            if is_old
            else ", ".join(self._list_version_changes())
        ):
            text = (
                f"The tasks' results were read from a directory made with {version_summary}. A "
                "new run may "
            )
            text += f"differ. {format2.LIMITATIONS_NOTE}" if is_old else "differ."
            notes.append(Note(text, "run_from_other_versions"))
        if self._is_resumed and self._opaque:
            text = (
                f"Stored results were used, but the state of {format_list(self._opaque)} cannot be "
                "read. If it has changed since they were computed, choose another output directory."
            )
            notes.append(Note(text, "run_with_opaque_values"))
        return tuple(notes)

    def _check_same_call(self) -> None:
        stored, expected = self._stored, self._expected
        is_version_1 = stored["version"] == 1
        if is_version_1:
            stored = format1.migrate_manifest(stored)
        if stored.get("function") != expected["function"]:
            self._raise_mismatch("another kind of task")
        if changed := _find_differing_keys(stored["settings"], expected["settings"]):
            self._raise_mismatch(f"other settings: {format_list(changed)}")
        if stored.get("tasks") != expected["tasks"]:
            self._raise_mismatch("other tasks")
        if is_version_1:
            if not format1.matches_manifest(stored, self._call.inputs, self._call.tasks):
                self._raise_mismatch(
                    f"other data, methods or settings. {format1.DIGEST_MISMATCH_HINT}"
                )
            return
        if not all(isinstance(stored.get(key), dict) for key in _MAPPING_KEYS):
            raise DataError(f"{self._directory / _MANIFEST} is damaged. {_RESET_HINT}")
        # Each version of Python compiles the same source differently.
        is_same_python = stored["versions"].get("python") == expected["versions"]["python"]
        if is_same_python and (changed := _find_differing_keys(stored["code"], expected["code"])):
            self._raise_mismatch(f"other code: {format_list(changed)}")
        is_version_2 = stored["version"] == 2
        digests = (
            format2.compute_digests(self._call.inputs) if is_version_2 else [expected["inputs"]]
        )
        if changed := min(
            (_find_differing_keys(stored["inputs"], candidate) for candidate in digests), key=len
        ):
            self._raise_mismatch(f"other {' and '.join(changed)}{self._format_changed_values()}")
        if changed_values := self._format_changed_values():
            self._raise_mismatch(f"other values{changed_values}")

    def _format_changed_values(self) -> str:
        """Return a clause that names the variables whose values changed, or an empty string."""
        if self._stored["version"] < VERSION or self._list_version_changes():
            return ""
        # A name that only this call has is an attribute of an estimator that the tasks have fitted.
        values = self._expected["values"]
        changed = [k for k, stored in self._stored["values"].items() if values.get(k) != stored]
        return f" (changed: {format_list(changed)})" if changed else ""

    def _read_results(self) -> None:
        path, tasks = self._directory / _RESULTS, self._call.tasks
        self.results, self._log_size = {}, 0
        if not path.exists():
            return
        with _report_os_error(f"Cannot read {path}"), path.open("rb") as log:
            for number, line in enumerate(log, 1):
                if not line.endswith(b"\n"):  # The run was killed while it wrote this.
                    break
                try:
                    index, task, result = self._parse_record(line)
                except ValueError, LookupError, TypeError, AttributeError, OverflowError:
                    raise DataError(
                        f"Line {number} of {path} is damaged. Delete it to run its task again."
                    ) from None
                if json.dumps(summarize_setting(task)) != json.dumps(
                    summarize_setting(tasks[index])
                ):
                    self._raise_mismatch("other tasks")
                self.results[index] = result
                self._log_size += len(line)

    def _parse_record(self, line: bytes) -> tuple[int, Any, TaskResult]:
        """Return the index, input and result of a line. A damaged line raises a built-in error."""
        version = self._stored["version"]
        if version == VERSION:
            record = json.loads(line)
            if record.pop("checksum") != self._compute_record_checksum(record):
                raise ValueError("The checksum does not match.")
        record = json.loads(line, object_hook=decode_result)
        index = range(len(self._call.tasks)).index(record["task"])
        value = format1.migrate_value(record["value"]) if version == 1 else record["value"]
        is_unverified = version < VERSION and record["failure"] is None
        if is_unverified and not format2.has_expected_keys(self._call.name, record["input"], value):
            raise ValueError("The value lacks a key.")
        return index, record["input"], TaskResult(value, record["failure"], (*record["warnings"],))

    def _list_version_changes(self) -> list[str]:
        stored, expected = (
            {"pybridge-impute": manifest.get("package"), **manifest["versions"]}
            for manifest in (self._stored, self._expected)
        )
        return _format_version_changes(stored, expected)

    def _write_manifest(self) -> None:
        manifest = self._stored | {"checksum": compute_checksum(self._stored)}
        with atomic_path(self._directory / _MANIFEST) as temporary_path:
            temporary_path.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")

    def _reject_version_changes(self, changes: list[str]) -> None:
        if changes:
            raise DataError(
                f"{self._directory} holds an unfinished run made with {', '.join(changes)}. "
                f"Results of different versions are never mixed. {_RESET_HINT}"
            )

    def _raise_mismatch(self, difference: str) -> NoReturn:
        raise DataError(f"{self._directory} holds a run with {difference}. {_RESET_HINT}")


@contextmanager
def open_checkpoint(output: OutputDirectory, call: RunCall) -> Iterator[Checkpoint]:
    """Open the checkpoint in `output`, and lock the directory if the run is unfinished."""
    directory = Path(output).expanduser()
    checkpoint = Checkpoint(directory, call)
    checkpoint.read()
    with ExitStack() as stack:
        if len(checkpoint.results) < len(call.tasks):
            try:
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(directory / _LOCK, timeout=0))
            except Timeout:
                raise DataError(
                    f"Another run is using {directory}. Wait for it, or choose another output "
                    "directory."
                ) from None
            except OSError as error:
                raise DataError(
                    f"Cannot write to the output directory {directory}: {error.strerror}."
                ) from None
            checkpoint.read()  # Another run may have added results before the lock was acquired.
            checkpoint.open()
        yield checkpoint


def read_stored_setting(output: OutputDirectory | None, name: str) -> Any:
    """Return the setting `name` of the run in `output`, or None if there is no such run."""
    manifest = None if output is None else _read_manifest(Path(output).expanduser())
    return None if manifest is None else manifest["settings"].get(name)


def is_format_1(output: OutputDirectory | None) -> bool:
    """Return whether `output` holds a run of release 0.1.0."""
    return get_format_version(output) == 1


def get_format_version(output: OutputDirectory | None) -> int:
    """Return the format version of the run in `output`, or that of a new run if there is none."""
    manifest = None if output is None else _read_manifest(Path(output).expanduser())
    return VERSION if manifest is None else int(manifest["version"])


def compute_checksum(value: object) -> str:
    """Return the CRC-32 of a value's JSON text, as eight hexadecimal digits."""
    return f"{zlib.crc32(json.dumps(value).encode()):08x}"


@contextmanager
def _report_os_error(message: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{message}: {error.strerror}.") from error


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    path = directory / _MANIFEST
    if not path.is_file():
        return None
    with _report_os_error(f"Cannot read {path}"):
        content = path.read_bytes()
    try:
        manifest = json.loads(content)
    except ValueError:
        manifest = None
    match manifest:
        case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
            raise DataError(
                f"{path} has format {version}, and this release reads up to {VERSION}. Upgrade "
                "pybridge-impute, or choose another output directory."
            )
        case {"format": name, "version": 1 | 2 | 3, "package": str(), "settings": dict()} if (
            name == FORMAT
        ):
            checksum = manifest.pop("checksum", None)
            if checksum != (compute_checksum(manifest) if manifest["version"] >= 3 else None):
                raise DataError(f"{path} is damaged: its checksum does not match. {_RESET_HINT}")
            return dict(manifest)
    raise DataError(
        f"{path} does not describe a run of pybridge-impute, or is damaged. Choose another output "
        "directory."
    )


def _find_differing_keys(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ. An absent key equals None or False."""
    return [
        key
        for key in {**stored, **current}
        if json.dumps(stored.get(key)) != json.dumps(current.get(key))
        and (stored.get(key) or current.get(key) or (key in stored and key in current))
    ]


def _format_version_changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe each version that is in both mappings and differs between them."""
    return [
        f"{name} {version} (now {current[name]})"
        for name, version in stored.items()
        if current.get(name, version) != version
    ]
