"""The training values that a pickled imputer stores."""

import pickle

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

TRAIN = mask_cells(make_mixed_table(120), columns=["weight", "sex"])
NEW = mask_cells(make_mixed_table(10, seed=1), 0.3)


def count_stored_values(column, stored):
    return sum(np.float64(value).tobytes() in stored for value in column.dropna())


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((name, {}) for name in ("em", "mvn", "regression", "stochastic_regression", "iterative")),
        (SimpleImputer(), {}),
        ("hot_deck", {"by": ["region"], "never_impute": ["height"]}),
        ("vim_hotdeck", {"variable": ["weight"], "domain_var": ["region"]}),
        ("vim_hotdeck", {"variable": ["weight"], "ord_var": ["visits"]}),
        ("locf", {"group": ["region"], "never_impute": ["height"]}),
        ("vim_knn", {"variable": ["weight"], "dist_var": ["visits"], "engine": "python"}),
    ],
)
def test_pickle_omits_unneeded_training_values(method, options):
    imputer = pbi.make_imputer(method, random_state=1, **options).fit(TRAIN)
    stored = pickle.dumps(imputer)
    assert (
        count_stored_values(TRAIN.height, stored) <= 2
    )  # The range stays, to notice missing-value codes.
    assert pickle.loads(stored).transform(NEW).equals(imputer.transform(NEW))


def test_pickle_stores_knn_donors():
    assert count_stored_values(TRAIN.height, pickle.dumps(pbi.KNN().fit(TRAIN))) == len(TRAIN)


@pytest.mark.parametrize("method", ["em", "regression"])
def test_pickle_size_is_independent_of_row_count(method):
    tables = (mask_cells(make_correlated_table(rows, 3)) for rows in (100, 5000))
    small, large = (len(pickle.dumps(pbi.make_imputer(method).fit(table))) for table in tables)
    assert large < small + 100


@pytest.mark.parametrize(("method", "detail"), [("em", "iterations"), ("iterative", "rounds")])
def test_pickle_stores_iteration_count(method, detail):
    imputer = pbi.make_imputer(method).fit(TRAIN)
    assert pickle.loads(pickle.dumps(imputer)).n_iter_ == imputer.imputation_.details[detail] > 1
