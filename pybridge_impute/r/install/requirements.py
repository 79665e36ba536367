"""The R packages that an environment must have, from a list of names or an renv.lock file."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from ...errors import DataError, ParameterError
from .pins import to_conda_name

# The packages that are part of R itself.
BASE_PACKAGES = frozenset(
    """base compiler datasets graphics grDevices grid methods parallel splines stats stats4 tcltk
    tools utils""".split()  # noqa: SIM905
)
_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9.]*)(?: *==? *(\d+(?:[.-]\d+)*))?")


class Requirement(NamedTuple):
    """An R package, or "R" itself, and the leading components of its version, if any."""

    name: str
    version: str = ""

    @classmethod
    def parse(cls, text: object) -> Self:
        """Parse text such as ``"mice"`` or ``"mice=3.13"``."""
        if not (isinstance(text, str) and (match := _PATTERN.fullmatch(text.strip()))):
            raise ParameterError(
                f"packages has {text!r}, which is not an R package's name with an optional "
                "version. Write one such as 'lme4' or 'mice=3.13'."
            )
        return cls(match[1], match[2] or "")

    def __str__(self) -> str:
        return f"{self.name}={self.version}" if self.version else self.name

    @property
    def conda_spec(self) -> str:
        """The requirement in conda's syntax, in which a version has no hyphen."""
        name = "r-base" if self.name == "R" else to_conda_name(self.name)
        return f"{name} {self.version.replace('-', '_')}.*" if self.version else name

    def accepts(self, version: str) -> bool:
        """Return whether `version` starts with the required components."""
        required = split_version(self.version)
        return split_version(version)[: len(required)] == required


def split_version(version: str) -> tuple[int, ...]:
    """Return the numeric components of an R version, such as (3, 17, 44) for "3.17-44"."""
    return tuple(map(int, re.findall(r"\d+", version)))


def parse_requirements(packages: str | os.PathLike[str] | Iterable[str]) -> list[Requirement]:
    """Return the sorted, distinct requirements in a list or an renv.lock file."""
    if isinstance(packages, os.PathLike) or (isinstance(packages, str) and ".lock" in packages):
        texts: Iterable[object] = read_renv_lock(Path(packages))
    else:
        is_list = isinstance(packages, Iterable) and not isinstance(packages, str)
        texts = packages if is_list else [packages]
    by_name: dict[str, Requirement] = {}
    for requirement in sorted(map(Requirement.parse, texts)):
        previous = by_name.get(requirement.name)
        if previous and not previous.accepts(requirement.version):
            raise ParameterError(f"packages has both '{previous}' and '{requirement}'. Keep one.")
        by_name[requirement.name] = requirement
    return [requirement for name, requirement in by_name.items() if name not in BASE_PACKAGES]


def read_renv_lock(path: Path) -> list[str]:
    """Return the requirements in an renv.lock file: R's minor version, and each package's."""
    try:
        lock = json.loads(path.expanduser().read_bytes())
        r_version = ".".join(lock["R"]["Version"].split(".")[:2])
        records = lock.get("Packages", {}).values()
        packages = [f"{r['Package']}={r['Version']}" for r in records if r["Package"] != "renv"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path} is not a readable renv.lock file ({error!r}). Write it with renv::snapshot(), "
            "or pass a list of packages."
        ) from None
    return [f"R={r_version}", *packages]
