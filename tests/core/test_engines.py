"""Engine selection and fallback, with and without R."""

import pandas as pd
import pytest
from statsmodels.formula.api import ols
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.cli import main
from pybridge_impute.errors import ImputationWarning, ParameterError, SetupError

DATA = mask_cells(make_correlated_table(60, 3), columns=["x0"])


@pytest.fixture(params=["no such R", "no download"])
def no_r(request, tmp_path, monkeypatch):
    if request.param == "no such R":
        monkeypatch.setenv("PYBRIDGE_IMPUTE_R", str(tmp_path / "absent"))
    else:
        monkeypatch.delenv("PYBRIDGE_IMPUTE_R", raising=False)
        monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("PYBRIDGE_IMPUTE_MIRROR", str(tmp_path))


def test_engine_defaults_to_r():
    assert pbi.impute(DATA, "mice").provenance["engine"] == "r"


def test_engine_auto_uses_python_unless_option_unsupported():
    assert pbi.impute(DATA, "mice", engine="auto").provenance["engine"] == "python"
    options = {"method": "lasso.norm", "m": 1, "maxit": 1, "random_state": 1}
    auto = pbi.impute(DATA, "mice", engine="auto", **options)
    assert auto.provenance["engine"] == "r"
    pd.testing.assert_frame_equal(auto.complete(), pbi.impute(DATA, "mice", **options).complete())


@pytest.mark.parametrize("name", ["mice", "vim_knn", "missforest"])
def test_engine_default_falls_back_to_python_with_warning(no_r, name):
    with pytest.warns(ImputationWarning, match=f"The Python engine ran, as R's {name} cannot"):
        fitted = pbi.make_imputer(name, random_state=1).fit(DATA)
    expected = pbi.impute(DATA, name, engine="python", random_state=1)
    assert fitted.imputation_.provenance["engine"] == "python"
    pd.testing.assert_frame_equal(fitted.imputation_.complete(), expected.complete())


def test_engine_default_does_not_retry_failed_install(no_r, capfd):
    for _ in range(3):
        with pytest.warns(ImputationWarning):
            pbi.impute(DATA, "vim_knn")
    assert capfd.readouterr().err.count("Installing R") <= 1


def test_engine_r_raises_with_hint_without_r(no_r):
    with pytest.raises(SetupError, match=r'(?s)PYBRIDGE_IMPUTE_R.*engine="python"'):
        pbi.impute(DATA, "mice", engine="r")
    with pytest.raises(SetupError, match=r"The Python engine lacks the method 'lasso.norm'"):
        pbi.impute(DATA, "mice", method="lasso.norm")


def test_engine_rejects_unknown_name():
    with pytest.raises(ParameterError, match=r"engine cannot be 'R'. Did you mean 'r'"):
        pbi.impute(DATA, "mice", engine="R")


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
def test_common_workflows_run_without_r(no_r, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pbi.write_table(pbi.load_dataset("airquality"), "air.csv")
    assert main(["impute", "air.csv"]) == 0
    assert "The Python engine ran" in capsys.readouterr().out
    assert pbi.read_table("air_mice.csv").notna().all(axis=None)
    assert main(["compare", "air.csv", "--repeats", "2", "-j", "1"]) == 0
    assert "failed" not in capsys.readouterr().out

    assert main(["explore", "air.csv"]) == 0
    page = (tmp_path / "air-report" / "report.html").read_text("utf-8")
    assert "Map of missing values" in page
    assert "failed" not in page
    assert pd.read_csv("air-report/patterns.csv")["n_cases"].tolist() == [111, 35, 5, 2]

    imp = pbi.impute(pbi.read_table("air.csv"), m=10, random_state=123)
    pooled = pbi.pool(pbi.with_(imp, lambda table: ols("Ozone ~ Temp + Wind", table).fit()))
    assert pooled.loc["Temp", "estimate"] == pytest.approx(1.764, abs=5e-4)


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize(
    "run",
    [
        lambda **options: pbi.compare(DATA, [pbi.VimKNN()], repeats=2, **options),
        lambda **options: pbi.bootstrap(
            DATA, lambda t: t.mean(), "vim_knn", resamples=10, **options
        ),
        lambda **options: pbi.validate(
            DATA.assign(x2=DATA["x2"] > 0), "x2", resamples=10, **options
        ),
    ],
    ids=["compare", "bootstrap", "validate"],
)
def test_resampling_defaults_to_python_engine_with_note(run):
    assert any("ran on the Python engine" in note for note in run().notes)
    assert not any("Python engine" in note for note in run(engine="r").notes)


def test_cross_check_does_not_fall_back_without_r(no_r):
    with pytest.raises(pbi.errors.PybridgeError, match="PYBRIDGE_IMPUTE_R"):
        pbi.cross_check(DATA, pbi.Mice(), pbi.Mice(engine="python"))
