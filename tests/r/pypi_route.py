"""Windows' route, run on this system: conda-forge's R with rpy2 from PyPI.

It downloads an R of its own, so `.ci/run` names this file and plain `pytest` does not collect it.
"""

import pytest

import pybridge_impute as pbi
from pybridge_impute.errors import ImputationWarning, RPackageError
from pybridge_impute.r.install import pins
from pybridge_impute.r.runtime import get_private_prefix


def test_mice_runs_with_rpy2_from_pypi_and_no_vim(tmp_path, monkeypatch):
    air = pbi.load_dataset("airquality")
    expected = pbi.impute(air, "mice", random_state=1).long()
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(tmp_path))
    monkeypatch.setattr(pins, "is_system_pinned", lambda: False)
    mice = f"r-mice =={pins.VERSIONS['mice']}"
    monkeypatch.setattr(pins, "SPECS", (*pins.SPECS[:2], "rpy2 ==0", mice, "r-absent"))

    imp = pbi.impute(air, "mice", engine="r", random_state=1)
    assert imp.long().equals(expected)
    assert not list(get_private_prefix().glob("conda-meta/rpy2*"))
    with pytest.raises(RPackageError, match='engine="python"'):
        pbi.impute(air, "vim_knn", engine="r")
    with pytest.warns(ImputationWarning, match="Python engine ran"):
        assert pbi.impute(air, "vim_knn").provenance["engine"] == "python"
