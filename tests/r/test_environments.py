"""R environments, from conda-forge and from a local CRAN repository of synthetic packages."""

import io
import json
import pickle
import signal
import subprocess
import sys
import tarfile
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import restrict_doctor

import pybridge_impute as pbi
from pybridge_impute.cli import main
from pybridge_impute.errors import (
    DataError,
    ParameterError,
    RPackageError,
    SetupError,
    UnavailablePackagesError,
)
from pybridge_impute.r.install.cran import Repository
from pybridge_impute.r.install.requirements import Requirement, parse_requirements

C_SOURCE = "#include <Rinternals.h>\nSEXP twice(SEXP x) { return ScalarReal(2 * asReal(x)); }\n"


def write_package(directory, name, version, code, imports="", c_source=None):
    fields = {"Package": name, "Version": version, "Title": name, "Description": "Synthetic."}
    fields |= {"License": "MIT", "Imports": imports} if imports else {"License": "MIT"}
    files = {
        "DESCRIPTION": "".join(f"{key}: {value}\n" for key, value in fields.items()),
        "NAMESPACE": "exportPattern('^[a-z]')\n" + (f"useDynLib({name})\n" if c_source else ""),
        "R/code.R": code + "\n",
    }
    files |= {"src/code.c": c_source} if c_source else {}
    directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(directory / f"{name}_{version}.tar.gz", "w:gz") as tar:
        for path, text in files.items():
            info = tarfile.TarInfo(f"{name}/{path}")
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
    return f"Package: {name}\nVersion: {version}\n"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    current = tmp_path / "cran" / "src" / "contrib"
    write_package(current / "Archive" / "pbiPure", "pbiPure", "1.0-2", "offset <- function() 1")
    slow_code = f"writeLines(format(Sys.getpid()), '{tmp_path}/started'); Sys.sleep(600)"
    records = [
        write_package(current, "pbiPure", "2.0", "offset <- function() 2"),
        write_package(
            current,
            "pbiCompiled",
            "1.0",
            "compute <- function(x) .Call('twice', x) + pbiPure::offset()",
            "pbiPure (>= 1.0),\n    stats, R6",
            C_SOURCE,
        ),
        write_package(current, "pbiBroken", "1.0", "stop('no licence server')"),
        write_package(current, "pbiSlow", "1.0", slow_code),
        "Package: pbiPure\nVersion: 3.0\nPath: 9.0.0/Recommended\n",
    ]
    (current / "PACKAGES").write_text("\n".join(records))
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CRAN", str(tmp_path / "cran"))


def test_environment_runs_older_mice_beside_default():
    environment = pbi.create_r_environment(["mice=3.13"])
    code = "format(packageVersion('mice'))"
    assert pbi.run_r(code, r_environment=environment) == "3.13.0"
    assert pbi.run_r(code) == "3.19.0"
    assert pbi.create_r_environment("mice == 3.13").directory == environment.directory
    with pytest.raises(RPackageError, match="Add 'naniar' to the packages of r_environment"):
        pbi.run_r("loadNamespace('naniar')", r_environment=environment)


def test_environment_is_recorded_and_stored(tmp_path):
    air = pbi.load_dataset("airquality")
    imputer = pbi.Mice(m=2, maxit=1, r_environment=["mice=3.13"], random_state=1, verbatim=True)
    pickle.loads(pickle.dumps(imputer)).impute(air).save(tmp_path / "air.pbi")
    extended = pbi.load(tmp_path / "air.pbi").extend(1)
    assert extended.provenance["r_environment"] == ["mice=3.13"]
    assert extended.provenance["versions"]["mice"] == "3.13.0"
    fits = pbi.with_(extended, "Ozone ~ Wind", r_environment=["mice=3.13"])
    assert fits.provenance["versions"]["R"].startswith("3.6")
    expected = pbi.pool(pbi.with_(extended, "Ozone ~ Wind"))
    assert pbi.pool(fits)["std_error"].tolist() == pytest.approx(expected["std_error"].tolist())


def test_environment_builds_source_packages(repository, capsys, monkeypatch):
    environment = pbi.create_r_environment(["pbiCompiled", "pbiPure=1.0-2"])
    restrict_doctor(monkeypatch, environment.directory)
    try:
        workers = [pbi.run_r("Sys.getpid()", r_environment=r) for r in (None, environment)]
        assert pbi.run_r("pbiCompiled::compute(20)", r_environment=environment) == 41
        assert environment.versions.items() >= {"R": "4.5.3", "pbiPure": "1.0-2"}.items()
        main(["doctor"])
        assert f"Environment {environment.name}: R 4.5.3, pbiCompiled" in capsys.readouterr().out
    finally:
        main(["doctor", "--remove", environment.name])
    assert not environment.directory.exists()
    assert list(map(psutil.pid_exists, workers)) == [True, False]


def test_environment_error_names_only_unavailable_packages(repository):
    data, packages = pbi.load_dataset("airquality"), ["mice", "nosuchpackage", "pbiPure"]
    with pytest.raises(UnavailablePackagesError, match="build of 'nosuchpackage'") as error:
        pbi.impute(data, "mice", r_environment=packages)
    assert error.value.packages == ("nosuchpackage",)


def test_repository_ignores_record_for_other_r_version(repository, tmp_path):
    source = Repository(str(tmp_path / "cran"), 1).fetch(Requirement("pbiPure"), tmp_path)
    expected = tmp_path / "cran" / "src" / "contrib" / "pbiPure_2.0.tar.gz"
    assert source.archive.read_bytes() == expected.read_bytes()


def test_failed_build_names_cause_and_leaves_nothing(repository):
    with pytest.raises(SetupError, match=r"(?s)'pbiBroken' did not build.*no licence server"):
        pbi.create_r_environment(["pbiBroken"])
    assert not pbi.REnvironment(["pbiBroken"]).directory.exists()


def wait_until(condition, timeout=900):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_build_leaves_nothing(repository, tmp_path, signal_number):
    code = "import pybridge_impute as pbi; pbi.create_r_environment(['pbiSlow'])"
    directory, started = pbi.REnvironment(["pbiSlow"]).directory, tmp_path / "started"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: process.poll() is not None or (started.exists() and started.read_text()))
        build = psutil.Process(int(started.read_text()))
        assert not list((directory / "bin").glob("*-gcc"))
        process.send_signal(signal_number)
    wait_until(lambda: not directory.exists(), 60)
    wait_until(lambda: not build.is_running() or build.status() == psutil.STATUS_ZOMBIE, 60)


def test_parse_requirements_reads_renv_lock(tmp_path):
    packages = {"mice": "3.16.0", "renv": "1.0.0", "MASS": "7.3-60"}
    records = {name: {"Package": name, "Version": version} for name, version in packages.items()}
    path = tmp_path / "renv.lock"
    path.write_text(json.dumps({"R": {"Version": "4.2.1"}, "Packages": records}), "utf-8-sig")
    specs = [requirement.conda_spec for requirement in parse_requirements(str(path))]
    assert specs == ["r-mass 7.3_60.*", "r-base 4.2.*", "r-mice 3.16.0.*"]
    path.write_text("{}")
    with pytest.raises(DataError, match="not a readable renv"):
        parse_requirements(path)


@pytest.mark.parametrize("packages", [["mice>=3"], ["a b"], [3], ["mice=3.8", "mice=3.13"], None])
def test_parse_requirements_rejects_invalid_packages(packages):
    with pytest.raises(ParameterError, match="packages has"):
        parse_requirements(packages)


@given(st.lists(st.integers(0, 30), min_size=2, max_size=4), st.integers(1, 4))
def test_requirement_accepts_versions_by_leading_components(components, length):
    requirement = Requirement("mice", ".".join(map(str, components[:length])))
    assert Requirement.parse(str(requirement)) == requirement
    assert requirement.accepts("-".join(map(str, components)))
    assert not requirement.accepts(".".join(map(str, [components[0] + 1, *components[1:]])))
