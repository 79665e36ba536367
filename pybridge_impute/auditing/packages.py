"""Selection of the R installation in which a repository's scripts run."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from ..common.formatting import format_list
from ..common.notes import Note
from ..errors import DataError, SetupError, UnavailablePackagesError
from ..r.environments import (
    Packages,
    REnvironment,
    create_r_environment,
    find_r_series,
    list_environments,
    resolve_runtime,
)
from ..r.install import pins
from ..r.install.requirements import BASE_PACKAGES, Requirement, parse_requirements
from ..r.runtime import Runtime, build_private_runtime, get_runtime
from ..r.session import install_optional_packages
from .repository import Repository

TIDYVERSE = (
    *("ggplot2", "tibble", "tidyr", "readr", "purrr"),
    *("dplyr", "stringr", "forcats", "lubridate"),
)
# The audit emulates these, or they only install packages, so none is installed.
REPLACED_PACKAGES = (
    *("tidyverse", "pacman", "rstudioapi", "renv", "devtools", "remotes", "BiocManager"),
    *("installr", "usethis", "rmarkdown", "here", "librarian", "pak"),
)
# The audit checks no Bayesian model, so it does not install their large and slow samplers.
_SAMPLER_PACKAGES = ("brms", "rstan", "rstanarm", "cmdstanr", "rjags", "R2jags", "runjags")
_IMPUTER_PACKAGES = ("mice", "Amelia", "Hmisc", "missForest", "missRanger", "jomo", "smcfcs")
# Code that matches a pattern needs these packages without naming them.
_IMPLIED_PACKAGES = {
    r"\b(mice|pool)\(": ("mice",),
    r"\bamelia\(": ("Amelia",),
    r"\baregImpute\(": ("Hmisc",),
    r"\bmissForest\(": ("missForest",),
    r"(?s)\A(?=.*\bpool\()(?=.*\b(g?lmer|lme|gls|glmmTMB)\()": ("broom.mixed",),
    r"\b(D[123]|anova)\(|[\"'](jomo|pan)Impute[\"']": ("mitml",),
    r"[\"']rf[\"']": ("ranger", "randomForest"),
    r"[\"']2l\.(pan|lmer|bin)[\"']": ("pan", "lme4"),
    r"\bfuturemice\(": ("future", "furrr", "parallelly"),
    r"\bread_(excel|xlsx?)\(": ("readxl",),
    r"\bread_(csv|tsv|delim)\(": ("readr",),
    r"\btbl_(uv)?regression\(": ("broom.helpers",),
}
# The date of the release that changed each default: R 3.6.0, R 4.0.0 and mice 3.12.0.
OLD_DEFAULTS = {
    "sample.kind": date(2019, 4, 26),
    "stringsAsFactors": date(2020, 4, 24),
    "use.matcher": date(2020, 11, 14),
}
# conda-forge stops building for an R series soon after the next, which thus dates its packages.
_R_RELEASES = {
    "3.6": date(2019, 4, 26),
    "4.0": date(2020, 4, 24),
    "4.1": date(2021, 5, 18),
    "4.2": date(2022, 4, 22),
    "4.3": date(2023, 4, 21),
    "4.4": date(2024, 4, 24),
    "4.5": date(2025, 4, 11),
}
# An older R cannot parse `|>`.
_FIRST_SERIES_WITH_PIPE = "4.1"


@dataclass(frozen=True)
class Installation:
    """The R in which the scripts run, and notes on how it was chosen.

    `environment` is None for the default R. `old_defaults` has the keys of `OLD_DEFAULTS` to apply.
    """

    environment: REnvironment | None
    packages: list[str]
    old_defaults: list[str]
    notes: list[Note]

    @property
    def runtime(self) -> Runtime:
        return resolve_runtime(self.environment)


def select_installation(
    repository: Repository, r_environment: Packages | None, *, old_r: bool
) -> Installation:
    """Return the given environment, the lock file's, or an R that has the scripts' packages."""
    scripts = repository.all_scripts
    names = {name for script in scripts for name in script.packages}
    names |= set(TIDYVERSE) if "tidyverse" in names else set()
    code = "\n".join(script.code for script in scripts)
    names.update(*(new for pattern, new in _IMPLIED_PACKAGES.items() if re.search(pattern, code)))
    names -= {*BASE_PACKAGES, *REPLACED_PACKAGES, *_SAMPLER_PACKAGES}
    notes: list[Note] = []
    commit_date = None
    lock_file = repository.root / "renv.lock"
    if r_environment is not None:
        environment: REnvironment | None = create_r_environment(r_environment)
        if "knitr" in names and environment and "knitr" not in environment.versions:
            environment = create_r_environment([*environment, "knitr"])
        origin = "those of `r_environment` (--r-environment)"
    elif environment := _create_locked_environment(lock_file, names, notes):
        origin = "those of renv.lock"
    else:
        commit_date = repository.read_commit_date()
        environment, origin = _find_or_create_environment(names, commit_date, notes)
        notes += _build_unavailable_notes(resolve_runtime(environment), names)
    old_defaults = [
        name for name, end in OLD_DEFAULTS.items() if old_r or (commit_date and commit_date < end)
    ]
    text = f"The versions of R and its packages are {origin}."
    if old_defaults and not old_r:
        text += f" The scripts date from {commit_date}, so {format_list(old_defaults)} had the "
        text += "default of that time."
    return Installation(environment, sorted(names), old_defaults, [Note(text, "versions"), *notes])


def _create_locked_environment(
    path: Path, names: set[str], notes: list[Note]
) -> REnvironment | None:
    """Return an environment with the locked versions of R and of the scripts' packages."""
    if not (path.exists() and get_runtime().private):
        return None
    try:
        locked = {r.name: str(r) for r in parse_requirements(path)}
        requirements = {locked.get(name, name) for name in {"R", "recommended", *names}}
        while True:
            try:
                return create_r_environment(requirements)
            except UnavailablePackagesError as error:
                if not requirements.intersection(error.packages):
                    raise
                unversioned = {Requirement.parse(text).name for text in error.packages}
                requirements = (requirements | unversioned) - set(error.packages)
                text = f"{format_list(error.packages)} could not be installed as in renv.lock."
                notes.append(Note(text, "unavailable_versions"))
    except (DataError, SetupError) as error:
        notes.append(Note(f"renv.lock was not used. {error}", "lock_file_not_used"))
        return None


def _find_or_create_environment(
    names: set[str], commit_date: date | None, notes: list[Note]
) -> tuple[REnvironment | None, str]:
    """Return the first R that has all the available packages, and the origin of its versions."""
    runtime, default = get_runtime(), (None, "those of the default R")
    if not runtime.private:
        return default
    series = dated_series = _find_dated_series(commit_date)
    is_first_attempt = True
    while True:
        with suppress(SetupError):
            if _has_packages(runtime, names.difference(pins.OPTIONAL_PACKAGES)):
                install_optional_packages(names, runtime)
        if _has_packages(runtime, names):
            return default
        for directory in list_environments():
            record = json.loads((directory / pins.MARKER).read_bytes())
            if record["R"] >= series and _has_packages(build_private_runtime(directory), names):
                origin = f"those of the existing environment {directory.name}, with R {record['R']}"
                return REnvironment(record["requirements"]), origin
        try:
            environment = create_r_environment([*names, "recommended", f"R={series}"])
        except SetupError as error:
            unavailable = set(error.packages if isinstance(error, UnavailablePackagesError) else ())
            if is_first_attempt:  # A package may have builds only for another R.
                is_first_attempt, builds = False, {}
                with suppress(SetupError):
                    builds = find_r_series(names)
                series = select_r_series(builds, dated_series)
                names = names - {name for name in unavailable if series not in builds.get(name, ())}
            elif names & unavailable:
                names = names - unavailable
            else:
                notes.append(Note(f"No environment was created. {error}", "environment_failed"))
                return default
        else:
            origin = f"those of a new environment, with R {environment.versions['R']}"
            is_dated = commit_date and series == dated_series
            return environment, f"{origin}, for scripts of {commit_date}" if is_dated else origin


def _build_unavailable_notes(runtime: Runtime, names: set[str]) -> list[Note]:
    unavailable = sorted(name for name in names if not _has_packages(runtime, {name}))
    if not (unavailable and runtime.private):
        return []
    text = (
        f"{format_list(unavailable, len(unavailable))} could not be installed from conda-forge or "
        "CRAN. To use other packages, install them in your own R and set PYBRIDGE_IMPUTE_R."
    )
    return [Note(text, "unavailable_packages")]


def _find_dated_series(commit_date: date | None) -> str:
    """Return the series of R that was current at `commit_date`, or the closest available one."""
    released = (s for s, start in _R_RELEASES.items() if not commit_date or start <= commit_date)
    return max(released, default=min(_R_RELEASES))


def select_r_series(builds: dict[str, set[str]], dated_series: str) -> str:
    """Return the series of R with the most `builds`, imputers first, nearest `dated_series`."""
    candidates = (s for s in _R_RELEASES if s >= min(dated_series, _FIRST_SERIES_WITH_PIPE))
    return max(
        candidates,
        key=lambda series: (
            sum(series in builds.get(name, ()) for name in _IMPUTER_PACKAGES),
            sum(series in available for available in builds.values()),
            -abs(_R_RELEASES[series] - _R_RELEASES[dated_series]),
        ),
    )


def _has_packages(runtime: Runtime, names: set[str]) -> bool:
    return all((runtime.home / "library" / name).is_dir() for name in names)
