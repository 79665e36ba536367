"""The contract that every method satisfies, on both engines."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from support import GENERAL_METHODS, make_correlated_table, make_quick_imputer, mask_cells

import pybridge_impute as pbi
from pybridge_impute.contract import CHECKS

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

IMPUTERS = {name: make_quick_imputer(name) for name in GENERAL_METHODS}
# A new row comes after every training row, so no observation follows it.
IMPUTERS |= {name: make_quick_imputer(name, ends="nearest") for name in ("nocb", "interpolate")}
IMPUTERS |= {
    f"{name}-python": pbi.make_imputer(IMPUTERS[name], engine="python")
    for name in ("mice", "vim_knn", "missforest")
}


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("name", IMPUTERS)
def test_imputer_satisfies_contract(name, check):
    check(clone(IMPUTERS[name]))


@pytest.mark.parametrize("name", ["mice", "mice-python", "vim_knn-python", "missforest-python"])
def test_transform_predicts_from_new_row_values(name):
    truth = make_correlated_table(500, 4, correlation=0.9)
    imputer = clone(IMPUTERS[name]).fit(mask_cells(truth[:300], 0.05))
    imputed = imputer.transform(truth[300:].assign(x0=np.nan))["x0"]
    assert np.corrcoef(imputed, truth["x0"][300:])[0, 1] > 0.75
    assert imputed.nunique() > 50


def test_grid_search_is_independent_of_process_count():
    data = mask_cells(make_correlated_table(120, 4))
    outcome = make_correlated_table(120, 4)["x0"] > 0
    columns = ColumnTransformer(
        [
            ("r", pbi.Tree(random_state=1), ["x0", "x1"]),
            ("python", pbi.Mice(engine="python", random_state=1), ["x2", "x3"]),
        ]
    )
    pipeline = make_pipeline(columns, LogisticRegression())
    grid = {"columntransformer__r__minsplit": [5, 20]}
    scores = [
        GridSearchCV(pipeline, grid, cv=2, n_jobs=jobs, error_score="raise").fit(data, outcome)
        for jobs in (1, 2)
    ]
    assert scores[0].best_score_ == scores[1].best_score_ > 0.75


def test_pickled_pipeline_predicts_without_r(tmp_path):
    data, new = (
        mask_cells(make_correlated_table(80, 3)),
        mask_cells(make_correlated_table(9, 3, seed=2), 0.4),
    )
    names = ("mice", "vim_knn", "missforest", "tree")
    pipelines = [make_pipeline(clone(IMPUTERS[name]), LogisticRegression()) for name in names]
    for pipeline in pipelines:
        pipeline.fit(data, make_correlated_table(80, 3)["x0"] > 0)
    (tmp_path / "models").write_bytes(pickle.dumps((pipelines, new)))
    code = (
        "import pickle; models, new = pickle.load(open('models', 'rb'));"
        "print([model.predict_proba(new).tolist() for model in models])"
    )
    environment = os.environ | {"PYBRIDGE_IMPUTE_R": str(tmp_path / "no R here")}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert json.loads(printed) == [pipeline.predict_proba(new).tolist() for pipeline in pipelines]
