"""Package selection on each platform, against mock package indexes."""

import asyncio
import json
from pathlib import PureWindowsPath

import numpy as np
import pytest
from rattler import BuildString, GenericVirtualPackage, PackageName, Subdir, Version
from support import make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import SetupError
from pybridge_impute.r import runtime
from pybridge_impute.r.install import pins
from pybridge_impute.r.install.channel import Channel
from pybridge_impute.r.install.environment_installer import EnvironmentInstallation
from pybridge_impute.r.install.requirements import Requirement

ALL_PACKAGES = {
    pins.get_spec_name(spec): spec.partition(" ")[2].strip("=").replace("*", "0") or "1"
    for spec in pins.SPECS
} | {"pip": "25"}


def write_index(directory, platform, builds, depends):
    """Write a channel's index of `builds`, which are pairs of a name and a version."""
    for subdir, subdir_builds in ((platform, builds), ("noarch", ())):
        record = {"build": "0", "build_number": 0, "subdir": subdir, "sha256": "0" * 64, "size": 1}
        packages = {
            f"{name}-{version}-0.tar.bz2": record
            | {"name": name, "version": version, "depends": depends.get(name, [])}
            for name, version in subdir_builds
            if version
        }
        (directory / subdir).mkdir()
        index = {"info": {"subdir": subdir}, "packages": packages}
        (directory / subdir / "repodata.json").write_text(json.dumps(index))


def resolve_versions(directory, platform, changes, depends=None):
    """Return the versions resolved from an index of all root packages, modified by `changes`."""
    write_index(directory, platform, (ALL_PACKAGES | changes).items(), depends or {})
    system = [GenericVirtualPackage(PackageName("__any"), Version("0"), BuildString("0"))]
    solving = Channel(str(directory)).solve_available(
        pins.SPECS, directory / "cache", platform=Subdir(platform), system=system
    )
    return {pin.name: pin.version for pin in asyncio.run(solving)}


@pytest.mark.parametrize(
    ("platform", "changes", "expected"),
    [
        ("osx-64", {}, {"pip": None}),
        ("linux-aarch64", {"r-base": "4.5.1"}, {"r-base": "4.5.1", "pip": None}),
        ("osx-arm64", {"r-vim": None}, {"r-vim": None, "pip": None}),
        ("osx-arm64", {"r-vim": "6.1.1"}, {"r-vim": None, "pip": None}),
        ("win-64", {"rpy2": None, "r-vim": "6.2.2"}, {"rpy2": None, "r-vim": "6.2.2"}),
        ("win-64", {"rpy2": None, "r-mice": "3.15.0"}, {"rpy2": None, "r-mice": None}),
    ],
)
def test_solve_available_selects_platform_builds(tmp_path, platform, changes, expected):
    expected_versions = {
        name: version for name, version in (ALL_PACKAGES | expected).items() if version
    }
    assert resolve_versions(tmp_path, platform, changes) == expected_versions


def test_solve_available_skips_incompatible_package(tmp_path):
    versions = resolve_versions(
        tmp_path, "win-64", {}, {"r-vim": ["r-base 4.3.*"], "r-naniar": ["r-absent"]}
    )
    assert set(ALL_PACKAGES) - set(versions) == {"r-vim", "r-naniar", "pip"}


def test_solve_available_rejects_platform_without_r(tmp_path):
    with pytest.raises(SetupError, match=r"no build of r-base.* on win-arm64.*PYBRIDGE_IMPUTE_R"):
        resolve_versions(tmp_path, "win-arm64", {"r-base": None})


@pytest.mark.parametrize(("lme4", "expected_matrix"), [("1.1_35.5", "1.6_5"), ("1.1_38", "1.7_6")])
def test_environment_pairs_lme4_with_matrix_of_same_abi(tmp_path, lme4, expected_matrix):
    builds = [("r-base", "4.4.3"), ("r-lme4", lme4), ("r-matrix", "1.6_5"), ("r-matrix", "1.7_6")]
    write_index(tmp_path, str(Subdir.current()), builds, {"r-lme4": ["r-matrix >=1.6_2"]})
    installation = EnvironmentInstallation(tmp_path / "all" / "one", Channel(str(tmp_path)))
    solving = installation._solve_binaries("r-base", {"lme4": Requirement("lme4")}, False)
    assert {pin.name: pin.version for pin in asyncio.run(solving)[0]}["r-matrix"] == expected_matrix


def test_shell_command_uses_powershell_on_windows(monkeypatch):
    monkeypatch.setattr(runtime, "WINDOWS", True)
    program = PureWindowsPath(r"C:\Program Files\Ada's R\Rscript.exe")
    expected = r"& 'C:\Program Files\Ada''s R\Rscript.exe' '$x; y'"
    assert runtime.format_shell_command(program, "$x; y") == expected


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize(
    "imputer",
    [pbi.Mice(method={"weight": "mean"}), pbi.VimKNN(num_fun="mean", weight_dist=True)],
    ids=["mice", "vim_knn"],
)
def test_imputers_agree_without_extended_precision(imputer, monkeypatch):
    """numpy's longdouble is a plain double on Windows and on Apple's processors."""
    data = mask_cells(make_mixed_table(80))
    imputer = pbi.make_imputer(imputer, engine="python", random_state=1)
    extended = imputer.impute(data).complete()
    monkeypatch.setattr(np, "longdouble", np.float64)
    double_precision = imputer.impute(data).complete()
    numbers = extended.select_dtypes("number").columns
    np.testing.assert_allclose(
        double_precision[numbers].astype(float), extended[numbers].astype(float), 1e-13
    )
    assert double_precision.drop(columns=numbers).equals(extended.drop(columns=numbers))
