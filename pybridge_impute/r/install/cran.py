"""Source packages from a CRAN repository."""

import re
import shutil
import tarfile
from dataclasses import dataclass
from email import message_from_bytes
from email.message import Message
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

from ...errors import SetupError
from .channel import remove_credentials
from .requirements import BASE_PACKAGES, Requirement, split_version


@dataclass(frozen=True)
class SourcePackage:
    """A downloaded source archive, with the names of the packages that it needs."""

    name: str
    archive: Path
    dependencies: tuple[str, ...]
    needs_compilers: bool


class Repository:
    """A repository in CRAN's layout, at a URL or in a directory."""

    def __init__(self, location: str, timeout: float) -> None:
        url = location if "://" in location else Path(location).expanduser().resolve().as_uri()
        self.url, self.timeout = f"{url.rstrip('/')}/src/contrib", timeout

    def fetch(self, requirement: Requirement, directory: Path) -> SourcePackage | None:
        """Download a package into `directory`. Return None if the repository lacks it."""
        name, archive = requirement.name, directory / f"{requirement.name}.tar.gz"
        for path in self._list_candidates(requirement):
            if self._download(path, archive):
                return _read_source_package(name, archive)
        return None

    def _list_candidates(self, requirement: Requirement) -> list[str]:
        name, version = requirement
        current = self._current_versions.get(name)
        if current and requirement.accepts(current):
            return [f"{name}_{current}.tar.gz"]
        # The archive has no index, so a version of two components gets its first release.
        suffixes = ("", ".0", "-0", "-1") if len(split_version(version)) == 2 else ("",)
        return [f"Archive/{name}/{name}_{version}{s}.tar.gz" for s in suffixes if version]

    @cached_property
    def _current_versions(self) -> dict[str, str]:
        try:
            with urlopen(f"{self.url}/PACKAGES", timeout=self.timeout) as response:
                records = map(message_from_bytes, re.split(rb"\r?\n\r?\n", response.read()))
        except (OSError, HTTPException) as error:
            raise self._make_error("the package index", error) from None
        # A record with a Path is a second version of a package, for another version of R.
        return {r["Package"]: r["Version"] for r in records if "Path" not in r}

    def _download(self, path: str, destination: Path) -> bool:
        try:
            with (
                urlopen(f"{self.url}/{path}", timeout=self.timeout) as response,
                destination.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException) as error:
            if _is_not_found(error):
                return False
            raise self._make_error(path, error) from None
        return True

    def _make_error(self, resource: str, error: Exception) -> SetupError:
        return SetupError(
            remove_credentials(f"Could not download {resource} from {self.url}: {error}. ")
            + "Check the connection, or set PYBRIDGE_IMPUTE_CRAN to another CRAN repository."
        )


def _is_not_found(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code == HTTPStatus.NOT_FOUND
    return isinstance(error, URLError) and isinstance(error.reason, FileNotFoundError)


def _read_source_package(name: str, archive: Path) -> SourcePackage:
    try:
        with tarfile.open(archive) as tar:
            file = tar.extractfile(f"{name}/DESCRIPTION")
            description = message_from_bytes(file.read()) if file else Message()
            has_sources = any(path.startswith(f"{name}/src/") for path in tar.getnames())
    except (tarfile.TarError, KeyError, EOFError) as error:
        raise SetupError(
            f"The download of the R package {name!r} is not a source package ({error}). Try again, "
            "or set PYBRIDGE_IMPUTE_CRAN to another CRAN repository."
        ) from None
    fields = ",".join(str(description.get(key, "")) for key in ("Depends", "Imports", "LinkingTo"))
    names = set(re.findall(r"(?:^|,)\s*([A-Za-z][\w.]*)", fields)) - BASE_PACKAGES - {"R"}
    return SourcePackage(name, archive, tuple(sorted(names)), has_sources)
