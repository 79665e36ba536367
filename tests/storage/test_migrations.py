"""Loading of pickles from earlier versions, which the scripts in released/ wrote."""

import gzip
import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from support import run_rscript, to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError

pytestmark = pytest.mark.filterwarnings(
    "ignore::pybridge_impute.errors.ImputationWarning",
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
)

DIRECTORY = Path(__file__).with_name("released")
CASES = """mice vim_knn missforest tree mean median mode knn iterative hot_deck em mvn regression
    stochastic_regression locf nocb interpolate weighted_knn sklearn_tree sklearn_forest mice_python
    vim_knn_python missforest_python roles estimator function r_function array rescaled
    reconfigured""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def released():
    return pbi.load(DIRECTORY / "methods.pkl.gz", trust_pickle=True)


def assert_close(a, b):
    a, b = pd.DataFrame(a), pd.DataFrame(b)
    pd.testing.assert_frame_equal(a, b, rtol=1e-7, atol=0, check_column_type=False)


@pytest.mark.parametrize("name", CASES)
def test_load_migrates_fitted_imputer(released, name):
    case = released[name]
    imputer, imp = case["imputer"], case["imputer"].imputation_
    assert isinstance(imputer, pbi.Imputer)
    assert imp.notes == case["notes"]
    for table, expected in zip(imp, case["tables"], strict=True):
        assert type(table) is type(expected)
        assert pd.DataFrame(table).equals(pd.DataFrame(expected))
    transformed = imputer.transform(case["new"])
    assert_close(transformed, case["transformed"])
    assert_close(pickle.loads(pickle.dumps(imputer)).transform(case["new"]), transformed)


def test_load_migrates_roles_and_streams(released):
    roles = released["roles"]["imputer"].imputation_.roles
    assert (roles.never_impute, roles.not_predictors) == ({3}, {1})
    assert roles.not_applicable[2].tolist() == released["roles"]["tables"][0].visits.isna().tolist()
    assert released["mice_python"]["imputer"].random_state.sample_kind == "rounding"
    assert released["reconfigured"]["imputer"].k == 9


def test_load_migrates_pipeline():
    content = pbi.load(DIRECTORY / "pipeline.joblib", trust_pickle=True)
    assert_close(content["pipeline"].transform(content["new"]), content["transformed"])


@pytest.mark.parametrize("name", ["wrapped", "forest", "boosting"])
def test_load_converts_trees_of_an_older_scikit_learn(name, tmp_path):
    content = pbi.load(DIRECTORY / "trees.joblib", trust_pickle=True)
    (pipeline, completed, probabilities), values = content["cases"][name], content["values"]
    joblib.dump(pipeline, tmp_path / "again.joblib")
    for loaded in (pipeline, pbi.load(tmp_path / "again.joblib", trust_pickle=True)):
        assert_close(loaded[0].transform(values), completed)
        assert_close(loaded.predict_proba(values), probabilities)
    assert clone(pipeline).fit(values, content["outcome"]).score(values, content["outcome"]) > 0.7


def test_migrated_imputation_supports_save_pool_and_export(released, tmp_path):
    content = pbi.load(DIRECTORY / "imputation.joblib", trust_pickle=True)
    assert content["unfitted"].get_params() == pbi.Mice(m=3, engine="r").get_params()
    content["imputation"].save(tmp_path / "imp.pbi")
    imp, expected = pbi.load(tmp_path / "imp.pbi"), released["mice"]["tables"]
    slope = np.mean([np.polyfit(table.b, table.a, 1)[0] for table in expected])
    assert pbi.pool(pbi.with_(imp, "a ~ b"))["estimate"].iloc[1] == pytest.approx(slope)
    run_rscript(imp.to_r_script(tmp_path))
    from_script = pbi.run_r("readRDS(path)", path=str(tmp_path / "completed.rds"))
    current = pbi.impute(imp.data, "mice", m=2, maxit=2, random_state=1, verbatim=True)
    assert [to_cells(table) for table in from_script] == [to_cells(table) for table in current]


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("imp.pbi", lambda value, path: path.write_bytes(pickle.dumps(value))),
        ("imp.pkl", lambda value, path: path.write_bytes(pickle.dumps(value, 0))),
        ("imp.gz", lambda value, path: path.write_bytes(gzip.compress(pickle.dumps(value)))),
        ("imp", lambda value, path: joblib.dump(value, path, compress=3)),
        ("imp.xz", joblib.dump),
    ],
)
def test_load_requires_trust_pickle(name, write, tmp_path):
    write(TouchOnUnpickle(tmp_path / "opened"), tmp_path / name)
    with pytest.raises(DataError, match=r"can run any code.*trust_pickle=True"):
        pbi.load(tmp_path / name)
    assert not (tmp_path / "opened").exists()
    pbi.load(tmp_path / name, trust_pickle=True)
    assert (tmp_path / "opened").exists()


def test_load_reads_current_pickle_and_rejects_truncated(tmp_path):
    content = pickle.dumps(pbi.make_imputer("mean").fit([[1.0], [3.0]]))
    (tmp_path / "new.pkl").write_bytes(content)
    assert pbi.load(tmp_path / "new.pkl", trust_pickle=True).transform([[np.nan]]) == [[2]]
    (tmp_path / "new.pkl").write_bytes(content[:-20])
    with pytest.raises(DataError, match="cannot be unpickled"):
        pbi.load(tmp_path / "new.pkl", trust_pickle=True)
