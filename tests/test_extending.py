"""A package outside the source tree adds a Python method and an R method."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import make_correlated_table, make_mixed_table, mask_cells, run_rscript

import pybridge_impute as pbi
from pybridge_impute.core.method_names import BUILTIN_METHODS, REGISTERED_METHODS
from pybridge_impute.errors import DataError, ParameterError, RError

EXAMPLE = Path(__file__).with_name("example_package")
DATA = mask_cells(make_correlated_table(60, 3))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example package, laid out as an installer leaves it."""
    directory = tmp_path_factory.mktemp("site")
    shutil.copytree(EXAMPLE / "example_methods", directory / "example_methods")
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    ((group, entries),) = groups.items()
    (info := directory / "example_methods-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: example-methods\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield directory
    REGISTERED_METHODS.clear()
    sys.modules.pop("example_methods.quantile", None)


@pytest.mark.parametrize("name", ["quantile", "r_linear"])
def test_check_method_accepts_example_methods(site, name):
    assert len((site / "example_methods" / f"{name}.py").read_text().splitlines()) < 40
    pbi.testing.check_method(name)


def test_check_method_detects_use_of_excluded_predictor():
    class Leaky(pbi.Imputer):
        chooses_predictors = True  # Untrue: it reads every column.

        def fill(self, job, stream):
            values = job.table.values
            last = np.argsort(np.nan_to_num(values[:, -1]))
            filled = pd.DataFrame(values[last]).ffill().bfill().to_numpy()
            return pbi.Fill.of(job, filled[np.argsort(last)])

    with pytest.raises(AssertionError) as caught:
        pbi.testing.check_method(Leaky)
    assert "check_not_predictors_ignored" in caught.value.__notes__[0]


def test_registered_method_works_by_name(site):
    imp = pbi.impute(DATA, "quantile", q=0)
    assert imp.provenance["method"] == "quantile"
    assert (imp.imputed("x0") == DATA["x0"].min()).all(axis=None)
    ranked = pbi.compare(DATA, ["quantile", "r_linear", "em"], repeats=2, random_state=1)
    assert set(ranked.summary().index.get_level_values("method")) == {"quantile", "r_linear", "em"}
    earlier_row = pbi.make_imputer("r_linear", steps=True)
    locf = pbi.LOCF(ends="nearest")
    assert pbi.cross_check(DATA, earlier_row, locf, random_state=1).verdict == "identical"


def test_r_method_script_reproduces_result(site, tmp_path):
    imp = pbi.impute(mask_cells(make_mixed_table(40)), "r_linear")
    run_rscript(imp.to_r_script(tmp_path))
    from_r = pbi.read_table(tmp_path / "completed.csv").drop(columns=".imp")
    completed = imp.complete()
    np.testing.assert_allclose(from_r[["weight", "visits"]], completed[["weight", "visits"]], 1e-12)
    assert from_r["stage"].tolist() == completed["stage"].tolist()


def test_cli_finds_method_by_entry_point(site, tmp_path):
    DATA.to_csv(tmp_path / "data.csv", index=False)
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pybridge_impute", "impute"]
    process_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
    assert "r_linear" in subprocess.check_output([*command, "--help"], **process_options)
    subprocess.check_output([*command, "data.csv", "--method", "quantile(q=1)"], **process_options)
    filled = pd.read_csv(tmp_path / "data_quantile.csv")
    np.testing.assert_allclose(filled, DATA.fillna(DATA.max()))


def test_r_method_rejects_reordered_rows():
    class Sorting(pbi.RMethod):
        packages, function = (), "function(data) data[order(data[[1]]), ]"

    with pytest.raises(RError, match="changed observed values in x0, or the order of the rows"):
        Sorting().impute(DATA)


def test_register_rejects_builtin_name():
    with pytest.raises(ParameterError, match="'mice' is a built-in"):
        pbi.register("mice", pbi.Mean)


class Shifted(pbi.Imputer):
    def __init__(self, shift=0.0):
        self.shift = shift
        self._doubled = 2 * shift

    def fill(self, job, stream):
        return pbi.Fill.of(job, np.nan_to_num(job.table.values, nan=self.shift + self._doubled))


def test_imputer_subclass_with_init_keeps_parameters():
    fitted = Shifted(shift=1.5).fit(DATA)
    assert (fitted.imputation_.imputed("x0") == 4.5).all(axis=None)
    assert fitted.imputation_.provenance["parameters"]["shift"] == 1.5
    assert fitted.transform(DATA[:1].assign(x0=0.1, x1=np.nan))["x1"].item() == 4.5
    seeded = pbi.impute(DATA, Shifted(shift=1), random_state=3, never_impute="x1")
    assert (seeded.imputed("x0") == 3).all(axis=None)
    assert not seeded.where["x1"].any()


@pytest.mark.parametrize("name", BUILTIN_METHODS)
def test_imputer_docstring_lists_all_parameters(name):
    imputer = pbi.make_imputer(name)
    assert type(imputer) is getattr(pbi, BUILTIN_METHODS[name])
    assert imputer.name == name
    entries = [line.partition(" : ")[0] for line in imputer.__doc__.splitlines() if " : " in line]
    assert set(imputer.get_params()) <= {word for head in entries for word in head.split(", ")}
    assert "See `Imputer`" not in imputer.__doc__


@pytest.mark.parametrize(
    ("call", "suggestion"),
    [
        (lambda: pbi.impute(DATA, "mice", seed=1), "random_state"),
        (lambda: pbi.Mice(seed=1), "random_state"),
        (lambda: pbi.compare(DATA, seed=1), "random_state"),
        (lambda: pbi.Mice(max_iter=1), "maxit"),
        (lambda: pbi.Mice(predictorMatrix=1), "predictor_matrix"),
        (lambda: pbi.VimKNN(n_neighbors=1), "k"),
    ],
)
def test_unknown_keyword_suggests_closest_name(call, suggestion):
    with pytest.raises(ParameterError, match=f"Did you mean '{suggestion}'"):
        call()


def test_impute_rejects_fractional_category_code():
    class MeanOfCodes(pbi.Imputer):
        def fill(self, job, stream):
            values = job.table.values
            return pbi.Fill.of(job, np.where(job.table.missing, np.nanmean(values, axis=0), values))

    with pytest.raises(DataError, match=r"imputed 0\.\d+ in 'smoker', whose categories have"):
        MeanOfCodes().impute(mask_cells(make_mixed_table(40)))
    with pytest.raises(DataError, match="in 'smoker'"):
        MeanOfCodes().fit(make_mixed_table(40)).transform(
            mask_cells(make_mixed_table(9), 0.5, columns=["smoker"])
        )


def test_function_returns_m_tables():
    def fill_constants(table, m):
        return [table.fillna(value) for value in range(m)]

    data = pbi.load_dataset("airquality")
    assert pbi.impute(data, fill_constants, m=3).imputed("Ozone").mean().tolist() == [0, 1, 2]
    with pytest.raises(ParameterError, match=r"returned 2 tables, but m=1\. Set m=2"):
        pbi.impute(data, lambda table: fill_constants(table, 2))
