"""The pins, the settings, the environment and the doctor, on the real R."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import restrict_doctor

from pybridge_impute.errors import ParameterError, SetupError
from pybridge_impute.r import runtime as runtime_module
from pybridge_impute.r.doctor import doctor
from pybridge_impute.r.install import pins
from pybridge_impute.r.install.channel import COMPILER
from pybridge_impute.r.runtime import (
    REQUIREMENTS,
    Runtime,
    cache_folder,
    get_private_prefix,
    get_runtime,
    install,
)


def run_rscript(r, *arguments, **environment):
    command = [r.rscript, *arguments]
    return subprocess.run(
        command, env=r.environment() | environment, capture_output=True, text=True
    )


def test_pins_include_roots_and_exclude_compilers_and_urls():
    pinned = {pin.name: pin for pin in pins.read_pins()}
    for spec in pins.SPECS:
        name, _, version = spec.partition(" ")
        assert pinned[name].version.startswith(version.strip("=*"))
    assert not any(map(COMPILER.fullmatch, pinned))
    assert all(re.fullmatch("[0-9a-f]{64}", pin.sha256) for pin in pinned.values())
    assert "/" not in pins.PIN_FILE.read_text()


def test_prefix_depends_on_pins_and_directory(tmp_path, monkeypatch):
    names = {pins.get_prefix(tmp_path).name, pins.get_prefix(tmp_path / "moved").name}
    pins.write_pins(pins.read_pins()[1:], tmp_path / "pins.csv")
    monkeypatch.setattr(pins, "PIN_FILE", tmp_path / "pins.csv")
    assert len({*names, pins.get_prefix(tmp_path).name}) == 3


@pytest.mark.parametrize("name", ["my cache", "it's", "a(1)", "a:b", "a$b", "a&b"])
def test_prefix_rejects_unsafe_cache_path(tmp_path, monkeypatch, name):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(tmp_path / name))
    assert cache_folder() == tmp_path / name
    with pytest.raises(SetupError, match="space or punctuation"):
        get_private_prefix()


def test_prefix_falls_back_when_home_contains_space(tmp_path, monkeypatch):
    monkeypatch.delenv("PYBRIDGE_IMPUTE_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "Ada Lovelace"))
    monkeypatch.setattr(runtime_module, "FALLBACK_ROOT", tmp_path)
    spare = get_private_prefix().parent
    assert (spare.parent, spare.stat().st_mode & 0o777) == (tmp_path, 0o700)
    spare.chmod(0o777)
    runtime_module._choose_prefix.cache_clear()
    with pytest.raises(SetupError, match="PYBRIDGE_IMPUTE_CACHE"):
        get_private_prefix()


@pytest.mark.parametrize("name", ["", "lme4 >=1", "other::r-lme4", "../lme4", "r-*"])
def test_setup_rejects_invalid_package_name(name):
    with pytest.raises(ParameterError, match="not the name of an R package"):
        install([name])


def test_private_runtime_ignores_user_settings(tmp_path, monkeypatch):
    r = get_runtime()
    (tmp_path / ".Rprofile").write_text("stop('profile')\n")
    (tmp_path / ".Renviron").write_text("LEAK=yes\n")
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    for name in [
        "HOME",
        "R_HOME",
        "R_LIBS",
        "R_LIBS_USER",
        "R_LIBS_SITE",
        "PYTHONHOME",
        "PYTHONPATH",
    ]:
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    code = "cat(.libPaths(), l10n_info()$`UTF-8`, Sys.getenv(c('LEAK', 'OPENBLAS_CORETYPE'), 'no'))"
    assert run_rscript(r, "-e", code).stdout == f"{r.home / 'library'} TRUE no Nehalem"
    python = [r.python, "-P", "-c", "import json, rpy2; print(json.dumps(1))"]
    assert json.loads(subprocess.check_output(python, env=r.environment())) == 1


@pytest.fixture
def own_r(monkeypatch):
    """The private R, configured as the user's. These tests start no worker, so need no rpy2."""
    r = get_runtime()
    monkeypatch.setenv("PYBRIDGE_IMPUTE_R", str(r.rscript))
    monkeypatch.setattr(runtime_module, "find_spec", lambda name: name)
    runtime_module._build_user_runtime.cache_clear()
    yield r
    runtime_module._build_user_runtime.cache_clear()


def test_user_runtime_is_found_by_executable_or_home(own_r, monkeypatch):
    for choice in [own_r.rscript.with_name("R"), own_r.home]:
        monkeypatch.setenv("PYBRIDGE_IMPUTE_R", str(choice))
        assert (get_runtime().home, get_runtime().private) == (own_r.home, False)
    with pytest.raises(SetupError, match=r"r_requirements\.R'? lme4"):
        install(["lme4"])


def test_user_runtime_keeps_libraries_and_ignores_profile(own_r, tmp_path, monkeypatch):
    library = tmp_path / "my library"
    library.mkdir()
    (tmp_path / "profile").write_text(
        f".libPaths('{library}'); RNGkind('Super-Duper'); cat('Hi')\n"
    )
    monkeypatch.setenv("R_PROFILE_USER", str(tmp_path / "profile"))
    done = run_rscript(get_runtime(), "-e", "cat(.libPaths()[1], RNGkind()[1])")
    assert done.stdout == f"{library} Mersenne-Twister"


def test_user_runtime_reports_each_configuration_error(own_r, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime_module, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"pybridge-impute\[own-r\]"):
        get_runtime()
    (tmp_path / "profile").write_text("stop('broken profile')\n")
    monkeypatch.setenv("R_PROFILE_USER", str(tmp_path / "profile"))
    with pytest.raises(SetupError, match=r"(?s)does not start.*broken profile"):
        get_runtime()
    monkeypatch.setenv("PYBRIDGE_IMPUTE_R", str(tmp_path / "nowhere"))
    assert not doctor()[-1].ok
    assert "there is no R there" in doctor()[-1].remedy


@given(st.text(st.characters(exclude_characters="`\0"), min_size=1))
def test_install_hint_quotes_package_name(package):
    r = Runtime(Path("python"), Path("/my r/Rscript"), Path("/my r"), private=False)
    command = r.remedy(package).split("`")[1]
    assert shlex.split(command) == [str(r.rscript), str(REQUIREMENTS), package]


def test_r_requirements_lists_packages_and_fails_on_unavailable(tmp_path):
    (tmp_path / "src" / "contrib").mkdir(parents=True)
    (tmp_path / "src" / "contrib" / "PACKAGES").touch()
    (tmp_path / "profile").write_text(f"options(repos = '{tmp_path.as_uri()}')\n")
    local = {"R_PROFILE_USER": str(tmp_path / "profile"), "R_LIBS_USER": str(tmp_path)}
    # Were the profile not read, the script would turn to CRAN.
    assert (
        run_rscript(get_runtime(), "-e", "cat(getOption('repos'))", **local).stdout
        == tmp_path.as_uri()
    )
    listed = run_rscript(get_runtime(), REQUIREMENTS, **local).stdout.splitlines()
    assert tuple(line.split()[0] for line in listed) == pins.R_PACKAGES
    failed = run_rscript(get_runtime(), REQUIREMENTS, "absent", **local)
    assert failed.returncode != 0
    assert "could not install absent" in failed.stderr


def test_doctor_accepts_private_runtime(monkeypatch):
    restrict_doctor(monkeypatch)
    get_runtime()
    checks = {check.name: check for check in doctor()}
    assert [check for check in checks.values() if not check.ok] == []
    assert {name: checks[name].detail for name in pins.VERSIONS} == pins.VERSIONS
    assert checks["R"].detail.startswith(pins.R_VERSION)


def test_doctor_reports_remedy_without_installing(tmp_path, monkeypatch):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(tmp_path))
    last = doctor()[-1]
    assert not last.ok
    assert "`pybridge-impute setup`" in last.remedy
    assert list(tmp_path.iterdir()) == []
    get_private_prefix().mkdir()
    (get_private_prefix() / pins.MARKER).touch()
    last = doctor()[-1]
    assert not last.ok
    assert "setup --force" in last.remedy
