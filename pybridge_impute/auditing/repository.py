"""The repository under audit: its root, its files, and the scripts to run in their order."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from ..errors import DataError, LimitError, ParameterError
from .source import SCRIPT_SUFFIXES, Script, read_script

MAX_COPY_BYTES, MAX_COPY_FILES = 2 * 10**9, 20_000
_EXCLUDED_NAMES = {".git", ".Rproj.user", ".venv", "__pycache__", "packrat", "renv"}
_POOLING_CALL = re.compile(
    r"(?<![\w.])(?:pool|pool\.scalar|MIcombine|testEstimates|fit\.mult\.impute|mi\.combine"
    r"|mi\.meld)\s*\("
)
_MODEL_CALL = re.compile(r"~|\.test\s*\(")


@dataclass(frozen=True)
class Repository:
    """A directory to copy.

    Attributes
    ----------
    paths : list of Path
        Its files and directories, relative to `root`.
    scripts : list of Script
        The scripts to run, in order.
    sourced_scripts : list of Script
        The other scripts that those run with ``source``.
    """

    root: Path
    paths: list[Path]
    scripts: list[Script]
    sourced_scripts: list[Script]

    @property
    def all_scripts(self) -> list[Script]:
        return [*self.scripts, *self.sourced_scripts]

    @property
    def completed_files(self) -> set[str]:
        """The lower-case names of the files that may hold the result of an imputation."""
        names = {name for script in self.all_scripts for name in script.files}
        return {name for script in self.all_scripts for name in script.select_result_files(names)}

    def get_working_directory(self, script: Script) -> Path:
        """Return the script's directory or the root: the one in which more of its paths exist."""
        candidates = [script.path.parent, self.root]
        if not script.is_document and _is_project(self.root):
            candidates.reverse()
        texts = [text for text in script.strings if re.search(r"\w[./]\w", text)]
        # A file that a script is yet to write counts by its directory.
        texts += [text.rpartition("/")[0] for text in texts if "/" in text]
        return max(candidates, key=lambda base: sum((base / text).exists() for text in texts))

    def read_commit_date(self) -> date | None:
        """Return the date of the last commit that changed a script to run, if git knows it."""
        if not ((self.root / ".git").exists() and (git := shutil.which("git"))):
            return None
        command = [git, "--literal-pathspecs", "log", "-1", "--no-show-signature", "--format=%as"]
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            output = subprocess.check_output(
                [*command, "--", *(script.path for script in self.scripts)],
                cwd=self.root,
                stderr=subprocess.DEVNULL,
                timeout=60,
            )
            return date.fromisoformat(output.decode().strip())
        return None


def open_repository(path: Path, root: Path | None) -> Repository:
    """Return the repository of a script, or of a directory whose relevant scripts are to run."""
    script = None if path.is_dir() else read_script(path)
    directory = path.resolve() if script is None else path.parent
    if root is not None and not directory.is_relative_to(root):
        raise ParameterError(f"root must be a directory that contains {path}; got {root}.")
    try:
        paths = list_paths(selected_root := root or _find_root(directory))
    except LimitError:
        if root is not None:
            raise
        paths = list_paths(selected_root := directory)
    scripts = [script] if script else []
    for relative_path in sorted(paths, key=_get_natural_key):
        if (
            relative_path.suffix.lower() in SCRIPT_SUFFIXES
            and selected_root / relative_path != path
        ):
            with suppress(DataError, LimitError):
                scripts.append(read_script(selected_root / relative_path))
    if script is None:
        candidates = [s for s in scripts if s.path.is_relative_to(directory)]
        if not candidates:
            raise DataError(f"{path} has no .R, .Rmd or .qmd file. Pass a directory that has one.")
        selected = _select_scripts(candidates, {p.name.lower() for p in paths if p.suffix})
    else:
        selected = [script]
    sourced = _find_sourced_scripts(selected, scripts)
    return Repository(selected_root, paths, [s for s in selected if s not in sourced], sourced)


def _is_project(directory: Path) -> bool:
    return (directory / ".here").exists() or any(directory.glob("*.Rproj"))


def _find_root(directory: Path) -> Path:
    """Return the nearest project or git root below the home directory, or else `directory`."""
    for candidate in (directory, *directory.parents):
        if Path.home().is_relative_to(candidate):
            break
        if _is_project(candidate) or (candidate / ".git").exists():
            return candidate
    return directory


def _get_natural_key(path: Path) -> list[str]:
    return [
        part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", f"{path}".lower())
    ]


def list_paths(root: Path) -> list[Path]:
    """Return the relative paths in `root`, after checking their total size and count."""
    if not root.exists():
        raise DataError(f"There is no file {root}.")
    paths, size = [], 0
    for path in _iter_paths(root, set()):
        paths.append(path.relative_to(root))
        size += path.stat().st_size
        if size > MAX_COPY_BYTES or len(paths) > MAX_COPY_FILES:
            raise LimitError(
                f"The audit runs in a copy of {root}, which exceeds the limit of "
                f"{MAX_COPY_BYTES / 1e9:g} GB or {MAX_COPY_FILES:,} files. Put the script and "
                "its data in a separate directory."
            )
    return paths


def _iter_paths(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield readable paths. Links are followed, so that the copy has none to an original."""
    if not os.access(path, os.R_OK):
        return
    if path.is_file():
        yield path
    elif path.is_dir() and (real_path := path.resolve()) not in visited:
        yield path
        for child in path.iterdir():
            if child.name not in _EXCLUDED_NAMES:
                yield from _iter_paths(child, visited | {real_path})


def _find_sourced_scripts(selected: Iterable[Script], scripts: Sequence[Script]) -> list[Script]:
    sourced: list[Script] = []
    pending = list(selected)
    while pending:
        caller = pending.pop()
        if "source" in caller.code:
            matches = [
                s for s in scripts if s.path.name.lower() in caller.files and s is not caller
            ]
            pending += [script for script in matches if script not in sourced]
            sourced += [script for script in matches if script not in sourced]
    return sourced


def _select_scripts(scripts: list[Script], file_names: set[str]) -> list[Script]:
    """Return the scripts that impute or pool, those that they need, and those that analyse them."""
    inputs = {script: _find_input_scripts(script, scripts) for script in scripts}
    imputing = {script for script in scripts if script.calls_imputer}
    downstream = set(imputing)
    while added := {s for s in scripts if downstream & inputs[s].keys()} - downstream:
        downstream |= added
    selected = imputing | {s for s in downstream if _MODEL_CALL.search(s.code)}
    selected |= {script for script in scripts if _POOLING_CALL.search(script.code)}
    # A script that sources one of these may define its inputs.
    selected |= {s for s in scripts if selected.intersection(_find_sourced_scripts([s], scripts))}
    ordered: dict[Script, None] = {}

    def add_with_inputs(script: Script, callers: frozenset[Script]) -> None:
        for other, names in inputs[script].items():
            is_needed = other in downstream or other in selected or not names <= file_names
            if is_needed and other not in callers and other not in ordered:
                add_with_inputs(other, callers | {script})
        ordered[script] = None

    for script in sorted(scripts, key=lambda script: script not in imputing):
        if script in selected:
            add_with_inputs(script, frozenset())
    return list(ordered)


def _find_input_scripts(script: Script, scripts: list[Script]) -> dict[Script, set[str]]:
    """Return the scripts that write a file or define a variable that `script` reads, with these."""
    read_files = {name for name, is_written in script.files.items() if not is_written}
    others = [other for other in scripts if other is not script]
    inputs = {other: {name for name in read_files if other.files.get(name)} for other in others}
    if not script.calls_imputer:
        shipped_files = read_files.difference(*inputs.values())
        for other in others:
            inputs[other] |= other.select_result_files(shipped_files)
    # A script that reads no file, or uses a table that it does not create, continues the session
    # of another.
    if not read_files:
        free_variables = {
            name for name in script.free_variables if not re.search(rf"\b{name}\(", script.code)
        }
    elif re.search(r"\b(?:load|source|data)\(", script.code):
        free_variables = set()
    else:
        free_variables = set(script.free_tables)
    for other in sorted(others, key=lambda other: -len(free_variables & other.defined_variables)):
        inputs[other] |= free_variables & other.defined_variables
        free_variables -= other.defined_variables
    return {other: names for other, names in inputs.items() if names}
