"""The process that installs an R environment: conda's builds first, and then source packages."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from ...common.formatting import format_list
from ...common.scratch import Scratch, create_scratch
from ...errors import SetupError, UnavailablePackagesError
from ..runtime import build_private_runtime
from .channel import NoBuildError
from .cran import Repository, SourcePackage
from .installer import Installation, main, report_event
from .pins import CHANNEL, R_VERSION, RPY2_FOR_OLDER_R, Pin
from .requirements import Requirement, split_version

_BUILD_LOG_LINES = 15


class EnvironmentInstallation(Installation):
    """One environment. All environments share their downloads and unpacked files."""

    @property
    def unpacked(self) -> Path:
        return self.staging / "unpacked"

    async def run(self, job: dict[str, Any]) -> None:
        """Install the job's requirements, and write their versions to the marker."""
        if self.marker.exists():
            return
        requirements = [Requirement.parse(text) for text in job["requirements"]]
        report_event(note=f"Creating an R environment for {format_list(job['requirements'])}.")
        shutil.rmtree(self.prefix, ignore_errors=True)
        repository = Repository(job["repository"], self.source.timeout)
        with create_scratch("pybridge-impute-build-") as scratch:
            report_event(stage="Choosing R packages")
            pins, sources = await self._resolve(requirements, repository, scratch.path)
            if split_version(_get_r_version(pins))[:2] < split_version(R_VERSION)[:2]:
                pins.append(await self.source.find_build(RPY2_FOR_OLDER_R, self.index_cache))
            await self.link_archives(await self.fetch_archives(pins), [])
            self._build(sources, scratch)
        record = {"R": _get_r_version(pins), "requirements": job["requirements"]}
        self.marker.write_text(json.dumps(record), encoding="utf-8")

    @property
    def index_cache(self) -> Path:
        return self.staging / "index"

    async def _resolve(
        self, requirements: list[Requirement], repository: Repository, directory: Path
    ) -> tuple[list[Pin], dict[str, SourcePackage]]:
        """Return the conda builds and the source packages that satisfy `requirements`."""
        pending = {requirement.name: requirement for requirement in requirements}
        r_spec = pending.pop("R", Requirement("R")).conda_spec
        binaries: dict[str, Requirement] = {}
        sources: dict[str, SourcePackage] = {}
        while True:
            unbuilt = [r for r in pending.values() if not await self._has_build(r)]
            binaries |= {name: r for name, r in pending.items() if r not in unbuilt}
            if not unbuilt:
                has_compilers = any(source.needs_compilers for source in sources.values())
                pins, unbuilt = await self._solve_binaries(r_spec, binaries, has_compilers)
                if not unbuilt:
                    return pins, sources
                binaries = {name: r for name, r in binaries.items() if r not in unbuilt}
            sources |= _fetch_sources(unbuilt, repository, directory)
            needed = {name for source in sources.values() for name in source.dependencies}
            pending = {name: Requirement(name) for name in sorted(needed - {*binaries, *sources})}

    async def _has_build(self, requirement: Requirement) -> bool:
        with suppress(NoBuildError):
            return bool(await self.source.find_build(requirement.conda_spec, self.index_cache))
        return False

    async def _solve_binaries(
        self, r_spec: str, binaries: dict[str, Requirement], has_compilers: bool
    ) -> tuple[list[Pin], list[Requirement]]:
        """Return the builds for `binaries`, and those of them that conflict with the others."""

        async def solve(*specs: str) -> list[Pin]:
            pins = await self.source.solve(specs, self.index_cache, has_compilers=has_compilers)
            return await solve(*specs, "r-matrix <1.7") if _has_abi_mismatch(pins) else pins

        specs = [requirement.conda_spec for requirement in binaries.values()]
        for preference in (f"r-base =={R_VERSION}", "r-base"):
            with suppress(NoBuildError):
                return await solve(r_spec, preference, *specs), []
        accepted, conflicts = [r_spec], []
        pins = await solve(r_spec)
        # An explicit version has priority, as it restricts the version of R.
        for requirement in sorted(binaries.values(), key=lambda r: not r.version):
            try:
                pins = await solve(*accepted, requirement.conda_spec)
                accepted.append(requirement.conda_spec)
            except NoBuildError:
                conflicts.append(requirement)
        return pins, conflicts

    def _build(self, sources: dict[str, SourcePackage], scratch: Scratch) -> None:
        """Build `sources` in a temporary library, and move them into the environment."""
        library = scratch.path / "library"
        library.mkdir()
        runtime = build_private_runtime(self.prefix)
        runtime = replace(runtime, libraries=(*runtime.libraries, ("R_LIBS", str(library))))
        graph = {name: sources.keys() & source.dependencies for name, source in sources.items()}
        for name in TopologicalSorter(graph).static_order():
            report_event(stage=f"Building {name}")
            command: list[str | Path] = [runtime.home / "bin" / "R", "CMD", "INSTALL", "--no-docs"]
            with scratch.start_process(
                [*command, f"--library={library}", sources[name].archive],
                env=runtime.environment() | {"TMPDIR": str(scratch.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as process:
                log = process.communicate()[0].decode(errors="replace").splitlines()
            if process.returncode:
                raise SetupError(
                    f"The R package {name!r} did not build. Choose another version of it, or "
                    "install it in your own R and set PYBRIDGE_IMPUTE_R. The build ended with:\n"
                    + "\n".join(log[-_BUILD_LOG_LINES:])
                )
        for name in sources:
            # conda may have installed another version, as a dependency.
            shutil.rmtree(runtime.home / "library" / name, ignore_errors=True)
            shutil.move(library / name, runtime.home / "library" / name)

    def abort(self) -> None:
        if not self.marker.exists():
            shutil.rmtree(self.prefix, ignore_errors=True)


def _has_abi_mismatch(pins: Sequence[Pin]) -> bool:
    """Return whether lme4 predates the ABI of Matrix 1.7. conda allows that, and `lmer` crashes."""
    versions = {pin.name: split_version(pin.version) for pin in pins}
    return "r-lme4" in versions and (
        versions["r-lme4"] < (1, 1, 36) and versions.get("r-matrix", ()) >= (1, 7)
    )


def _get_r_version(pins: Sequence[Pin]) -> str:
    return next(pin.version for pin in pins if pin.name == "r-base")


def _fetch_sources(
    requirements: Sequence[Requirement], repository: Repository, directory: Path
) -> dict[str, SourcePackage]:
    unavailable = requirements
    try:
        sources = {r: repository.fetch(r, directory) for r in requirements}
        unavailable = [r for r, source in sources.items() if source is None]
        cause = "Nor has the CRAN repository. Check the spelling, the letter case and the version."
    except SetupError as error:
        cause = str(error)
    if names := tuple(map(str, unavailable)):
        message = f"{CHANNEL} has no usable build of {format_list(names, len(names))}. {cause}"
        raise UnavailablePackagesError(message, names)
    return {source.name: source for source in sources.values() if source}


if __name__ == "__main__":
    main(EnvironmentInstallation)
