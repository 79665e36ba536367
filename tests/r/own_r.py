"""The user's own R, for real. It needs an R with mice and without naniar, and an rpy2 for it.

Since plain `pytest` must pass with nothing but Python, this file runs only when named:
`PYBRIDGE_IMPUTE_R=/usr/bin/R pytest tests/r/own_r.py`.
"""

import sys
from pathlib import Path

import pytest
from support import evaluate_rscript, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import RPackageError
from pybridge_impute.r.doctor import doctor
from pybridge_impute.r.runtime import get_runtime
from pybridge_impute.r.session import call_r

MICE = "as.double(mice::complete(mice::mice(airquality, seed = 1, printFlag = FALSE))$Ozone)"


def run_code(code, directory):
    return call_r(
        "user", "run", {"code": code, "variables": {}, "directory": str(directory)}, user_code=True
    )


def test_user_runtime_uses_current_python():
    assert (get_runtime().private, get_runtime().python) == (False, Path(sys.executable))


def test_user_runtime_mice_matches_rscript(tmp_path):
    rscript_output = evaluate_rscript(
        f"saveRDS({MICE}, '{tmp_path}/plain.rds'); result <- R.home()"
    )
    assert rscript_output == [str(get_runtime().home)]
    assert list(run_code(f"identical({MICE}, readRDS('plain.rds'))", tmp_path)) == [True]


def test_python_engine_follows_installed_mice():
    """Debian 12 has mice 3.15, whose pmm matches a factor on its codes."""
    data = mask_cells(make_mixed_table(80))
    options = {"m": 2, "maxit": 2, "method": "pmm", "verbatim": True}
    in_r, in_python = (pbi.Mice(engine=engine, **options) for engine in ("r", "python"))
    assert pbi.cross_check(data, in_r, in_python, random_state=1).verdict == "identical"
    assert "followed_version" in [note.code for note in in_python.impute(data).notes]


def test_user_runtime_reports_missing_package(tmp_path):
    with pytest.raises(
        RPackageError, match=r"'naniar' is not installed.*r_requirements\.R'? naniar"
    ):
        run_code("naniar::n_miss(airquality)", tmp_path)


def test_doctor_distinguishes_installed_and_missing_packages():
    checks = {check.name: check for check in doctor()}
    assert [checks[name].ok for name in ("R", "mice", "naniar")] == [True, True, False]
    assert "r_requirements.R" in checks["naniar"].remedy
