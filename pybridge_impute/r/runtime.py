"""Selection and installation of the R runtime, and the environment of its processes."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from ..common import progress
from ..errors import ParameterError, SetupError
from .install import pins
lazy from .install.launcher import run_installer  # Imports rich, which is slow.

SCRIPTS = Path(__file__).with_name("scripts")
REQUIREMENTS = SCRIPTS / "r_requirements.R"
WINDOWS = os.name == "nt"
LOCALE = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
STARTUP_FILES = ("R_ENVIRON", "R_ENVIRON_USER", "R_PROFILE", "R_PROFILE_USER")
LIBRARY_SETTINGS = ("R_LIBS", "R_LIBS_USER", "R_LIBS_SITE", "LD_LIBRARY_PATH")

# Prefixes of the environment variables that would change R's packages or locale.
EXCLUDED_VARIABLES = ("LC_", "R_DEFAULT_PACKAGES", "_R_")
EXCLUDED_VARIABLES_IF_PRIVATE = (
    "R_",
    "RHOME",
    "RPY2_",
    "PYTHON",
    "LD_LIBRARY_PATH",
    "DYLD_",
    "FONTCONFIG_",
)

# The heap sizes up to which R does not collect garbage: 5 million cells (290 MB) and 128 MB of
# vectors. From R's defaults, growing the heap takes a quarter of the time that loading mice does.
INITIAL_HEAP = {"R_NSIZE": "5M", "R_VSIZE": "128M"}

# R's start-up scripts use their own path unquoted, so a space or a shell's punctuation breaks them.
SAFE_PATH_PATTERN = re.compile(r"[\w.+@~:\\/-]+" if WINDOWS else r"[\w.+@/-]+")
FALLBACK_ROOT = Path(os.environ["PROGRAMDATA"] if WINDOWS else "/var/tmp")

_RETRY = ContextVar("retry", default=True)
_FAILED_SETUPS: dict[tuple[Path, str | None], str] = {}


@dataclass(frozen=True)
class Runtime:
    """An R installation, and a Python interpreter whose rpy2 can load it.

    Attributes
    ----------
    python : Path
        The interpreter that runs workers.
    rscript : Path
        R's ``Rscript`` program.
    home : Path
        R's home directory.
    private : bool
        True for the R that this package installs, False for the user's own.
    libraries : tuple of (str, str)
        The environment variables that locate R's packages and shared libraries.
    is_environment : bool
        True for an R that `create_r_environment` installed.
    """

    python: Path
    rscript: Path
    home: Path
    private: bool
    libraries: tuple[tuple[str, str], ...] = ()
    is_environment: bool = False

    def environment(self) -> dict[str, str]:
        """Return the whole environment for a worker or an ``Rscript`` process."""
        excluded = (
            EXCLUDED_VARIABLES + EXCLUDED_VARIABLES_IF_PRIVATE
            if self.private
            else EXCLUDED_VARIABLES
        )
        env = {name: text for name, text in os.environ.items() if not name.startswith(excluded)}
        # mice makes many small calls, between which OpenBLAS's threads spin and compete for cores.
        # The thread count also changes the last digits of sums, so every R process gets the same.
        env.setdefault("OPENBLAS_NUM_THREADS", env.get("OMP_NUM_THREADS") or "1")
        programs = [self.rscript.parent]
        if self.private:
            env["PYTHONNOUSERSITE"] = "1"
            if WINDOWS:
                programs += [self.python.parent, self.home.parents[1] / "Library" / "bin"]
        return {
            **INITIAL_HEAP,
            **env,
            **dict.fromkeys(STARTUP_FILES, os.devnull),
            **dict(self.libraries),
            "R_HOME": str(self.home),
            "PATH": os.pathsep.join([*map(str, programs), env.get("PATH", os.defpath)]),
            "LANG": LOCALE,
            "LC_COLLATE": "C",
            "LANGUAGE": "en",
        }

    def remedy(self, package: str) -> str:
        """Return the sentence that says how to install an R package into this R."""
        if self.is_environment:
            return f"Add {package!r} to the packages of r_environment."
        if self.private:
            unavailable_file = self.home.parents[1] / pins.UNAVAILABLE_FILE
            if (
                unavailable_file.exists()
                and pins.to_conda_name(package) in unavailable_file.read_text("utf-8").split()
            ):
                return (
                    f"{pins.CHANNEL} has no build of it for this system. Install R and "
                    "the package from CRAN, and set PYBRIDGE_IMPUTE_R to that R."
                )
            return f"Install it with `pybridge-impute setup {package}`."
        command = format_shell_command(self.rscript, REQUIREMENTS, package)
        return f"Install it with `{command}`, or unset PYBRIDGE_IMPUTE_R to use the private R."


def format_shell_command(*arguments: object) -> str:
    """Return a command to paste into this system's shell, which on Windows is PowerShell."""
    if not WINDOWS:
        return shlex.join(map(str, arguments))
    # PowerShell treats curly quotes as straight ones, and runs a quoted program only after &.
    quoted = (re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", str(argument)) for argument in arguments)
    return " ".join(["&", *(f"'{argument}'" for argument in quoted)])


def get_runtime() -> Runtime:
    """Return the configured R, installing the private one on first use."""
    if installed := find_runtime():
        return installed
    attempt = get_private_prefix(), os.environ.get("PYBRIDGE_IMPUTE_MIRROR")
    if attempt in _FAILED_SETUPS and not _RETRY.get():
        raise SetupError(_FAILED_SETUPS[attempt])
    try:
        return install()
    except SetupError as error:
        _FAILED_SETUPS[attempt] = str(error)
        raise


@contextmanager
def disable_setup_retries() -> Iterator[None]:
    """Do not retry a failed installation of R, for a caller that has a fallback."""
    token = _RETRY.set(False)
    try:
        yield
    finally:
        _RETRY.reset(token)


def find_runtime() -> Runtime | None:
    """Return the configured R, or None if it is not installed yet."""
    if configured_path := os.environ.get("PYBRIDGE_IMPUTE_R"):
        settings = (*STARTUP_FILES, *LIBRARY_SETTINGS, "HOME", "PATH")
        return _build_user_runtime(configured_path, tuple(map(os.environ.get, settings)))
    prefix = get_private_prefix()
    return build_private_runtime(prefix) if os.access(prefix / pins.MARKER, os.F_OK) else None


def install(packages: Sequence[str] = (), *, force: bool = False) -> Runtime:
    """Install the private R if it is missing or `force` is set, and add `packages` to it."""
    names = [packages] if isinstance(packages, str) else list(packages)
    for name in names:
        if not re.fullmatch(r"(r-)?[A-Za-z][A-Za-z0-9._-]*", name):
            raise ParameterError(f"{name!r} is not the name of an R package, such as 'lme4'.")
    installed = find_runtime()
    if installed and not names and not force:
        return installed
    if installed and not installed.private:
        command = format_shell_command(installed.rscript, REQUIREMENTS, *names)
        raise SetupError(
            "PYBRIDGE_IMPUTE_R selects your own R, which setup does not change. "
            f"Run `{command}`, or unset PYBRIDGE_IMPUTE_R to use the private R."
        )
    prefix = get_private_prefix()
    with progress.hide_progress():  # The installer shows a separate progress bar.
        run_installer(prefix, [pins.to_conda_name(name) for name in names], force=force)
    return build_private_runtime(prefix)


def cache_folder() -> Path:
    """Return the directory for the private R and other downloads. It may not exist yet."""
    configured = os.environ.get("PYBRIDGE_IMPUTE_CACHE")
    directory = (
        Path(configured) if configured else user_cache_path("pybridge_impute", appauthor=False)
    )
    return directory.expanduser().resolve()


def get_private_prefix() -> Path:
    """Return the directory in which the private R is or will be installed."""
    return _choose_prefix(
        cache_folder(), is_configured=bool(os.environ.get("PYBRIDGE_IMPUTE_CACHE"))
    )


@cache
def _choose_prefix(directory: Path, *, is_configured: bool) -> Path:
    if SAFE_PATH_PATTERN.fullmatch(str(directory)):
        return pins.get_prefix(directory)
    if not is_configured:
        # The user cannot rename the home directory, so install R under the fallback root.
        fallback = FALLBACK_ROOT / f"pybridge_impute-{pins.get_prefix(directory).name}"
        if _create_private_directory(fallback):
            return pins.get_prefix(fallback)
    raise SetupError(
        f"R cannot run from {str(directory)!r}, because the path has a space or punctuation. "
        "Set PYBRIDGE_IMPUTE_CACHE to a directory whose path has neither."
    )


def _create_private_directory(directory: Path) -> bool:
    """Create `directory` under a shared parent, and return whether only this user can access it."""
    try:
        directory.mkdir(mode=0o700, exist_ok=True)
    except OSError:
        return False
    status = directory.lstat()
    return WINDOWS or (status.st_uid == os.getuid() and not status.st_mode & 0o077)


def build_private_runtime(prefix: Path) -> Runtime:
    """Return the Runtime for the private R installed in `prefix`."""
    python, rscript = (
        ("python.exe", "Scripts/Rscript.exe") if WINDOWS else ("bin/python", "bin/Rscript")
    )
    no_libraries = (("R_LIBS_USER", "NULL"), ("R_LIBS_SITE", "NULL"))
    return Runtime(prefix / python, prefix / rscript, prefix / "lib" / "R", True, no_libraries)


@cache
def _build_user_runtime(configured_path: str, settings: tuple[str | None, ...]) -> Runtime:
    """Query the user's R for its paths. `settings` is only part of the cache key."""
    rscript = _find_rscript(configured_path)
    properties = _query_r_properties(rscript)
    if find_spec("rpy2") is None:
        old = tuple(map(int, properties["version"].split("."))) < (4, 5)
        raise SetupError(
            f"Using your own R ({properties['version']}) needs rpy2 in this Python. Run "
            f"""`pip install "pybridge-impute[own-r]"{" rpy2==3.5.17" if old else ""}`, """
            "or unset PYBRIDGE_IMPUTE_R to use the private R."
        )
    libraries = tuple((name, properties[name]) for name in LIBRARY_SETTINGS if properties[name])
    return Runtime(Path(sys.executable), rscript, Path(properties["home"]), False, libraries)


def _find_rscript(configured_path: str) -> Path:
    path = Path(configured_path).expanduser()
    if path.is_dir():
        directories = [path / "bin", path]
    else:
        program = shutil.which(path)
        directories = [Path(program).resolve().parent] if program else []
    for directory in directories:
        if rscript := shutil.which("Rscript", path=directory):
            return Path(rscript).absolute()
    raise SetupError(
        f"PYBRIDGE_IMPUTE_R is {configured_path!r}, but there is no R there. Set it to the path "
        "of R, Rscript or R's home directory, or unset it to use the private R."
    )


def _query_r_properties(rscript: Path) -> dict[str, str]:
    """Start R as the user would, start-up files included, to learn which libraries it uses."""
    try:
        output = subprocess.run(
            [rscript, SCRIPTS / "describe.R"],
            env={name: text for name, text in os.environ.items() if name != "R_HOME"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=120,
        ).stdout.decode(errors="surrogateescape")
    except (OSError, subprocess.TimeoutExpired) as error:
        output = str(error)
    if properties := dict(re.findall(r"^pybridge:(\w+)=(.*?)\r?$", output, re.MULTILINE)):
        return properties
    raise SetupError(
        f"{rscript} does not start. Fix it or its start-up files (.Rprofile, .Renviron), or unset "
        f"PYBRIDGE_IMPUTE_R to use the private R.\n{output[-2000:]}".strip()
    )
