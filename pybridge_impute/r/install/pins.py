"""The packages and pinned builds of the private R."""

import csv
import hashlib
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

CHANNEL = "conda-forge"
PIN_FILE = Path(__file__).with_name("pins.csv")
PINNED_PLATFORM = "linux-64"
MARKER = "complete"  # the file written last into an installed prefix
UNAVAILABLE_FILE = "lacking"  # the file that lists the packages of which this platform has no build
ENVIRONMENTS_DIRECTORY = "environments"

# The packages that are called, directly or by a method of mice or a back end of missForest.
R_PACKAGES = (
    *("mice", "VIM", "missForest", "naniar", "broom", "ggplot2", "glmnet", "jomo", "lme4", "MASS"),
    *("mitml", "nnet", "norm", "pan", "randomForest", "ranger", "rpart", "survival"),
    *("geepack", "lattice", "survey"),
)
# For run_r and the tests: mice's own pool() needs the first for mixed models.
EXTRA_PACKAGES = ("broom.mixed", "emmeans")
# Added to the private R when a call first needs them.
OPTIONAL_PACKAGES = ("Hmisc", "knitr", "miceadds", "mmrm")
VERSIONS = {"mice": "3.19.0", "VIM": "7.0.0", "missForest": "1.6.1", "naniar": "1.1.0"}
R_VERSION = "4.5.3"


def to_conda_name(package: str) -> str:
    """Return conda-forge's name for an R package."""
    return "r-" + package.lower().removeprefix("r-")


def get_spec_name(spec: str) -> str:
    """Return the package that a conda requirement is for."""
    return re.split(r"[^\w.-]", spec, maxsplit=1)[0]


# The root requirements from which pins.csv is solved. Other platforms solve them at first use. If
# they cannot all be satisfied, earlier entries have priority.
SPECS = (
    f"r-base =={R_VERSION}",
    "python 3.12.*",
    "rpy2 ==3.6.8",
    *(
        to_conda_name(name) + (f" =={VERSIONS[name]}" if name in VERSIONS else "")
        for name in (*R_PACKAGES, *EXTRA_PACKAGES)
    ),
    "fonts-conda-ecosystem",
    "numpy",
)
ESSENTIAL = ("r-base", "python", "rpy2")
# Fallbacks for a platform that lacks the preferred spec. VIM 6.2.2's kNN matches that of 7.0.0.
FALLBACK_SPECS = {"r-base": "r-base 4.5.*", "r-vim": "r-vim >=6.2.2", "rpy2": "pip"}
# The part of rpy2 that the workers use. conda-forge builds none for Windows, and PyPI does.
RPY2_FROM_PYPI = "rpy2-rinterface==3.6.7"
# rpy2 3.6 needs R 4.5. This build runs any R from 3.5 in ABI mode, under the private R's Python.
RPY2_FOR_OLDER_R = "rpy2 ==3.5.11 py312*"
SITE_PACKAGES = "lib/python3.12/site-packages"


class Pin(NamedTuple):
    """One package archive, independent of the mirror that serves it."""

    name: str
    version: str
    build: str
    subdir: str
    extension: str
    sha256: str
    size: int

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{self.build}.{self.extension}"


def is_system_pinned() -> bool:
    """Return whether the pinned builds run on this system."""
    return (sys.platform, platform.machine(), platform.libc_ver()[0]) == (
        "linux",
        "x86_64",
        "glibc",
    )


def read_pins() -> list[Pin]:
    with PIN_FILE.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    return [Pin._make([*row[:-1], int(row[-1])]) for row in rows]


def write_pins(pins: Iterable[Pin], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Pin._fields, *sorted(pins)])


def get_prefix(cache_directory: Path) -> Path:
    """Return the installation prefix for these pins under the cache directory `cache_directory`.

    The name also depends on the directory, because an installed R embeds its path and cannot be
    moved, and on the architecture, because different machines can share a home directory.
    """
    key = repr((PIN_FILE.read_text(encoding="utf-8"), str(cache_directory), platform.machine()))
    return cache_directory / f"r-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
