"""knn where one column's scale dominates the distance, and forests on very few rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import KNNImputer
from support import (
    evaluate_rscript,
    make_correlated_table,
    make_mixed_table,
    mask_cells,
    run_rscript,
)

import pybridge_impute as pbi

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

TRUTH = make_correlated_table(200, 6, correlation=0.85)
DATA, NEW = mask_cells(TRUTH, 0.1), mask_cells(make_correlated_table(30, 6, seed=1), 0.2, seed=1)


def compute_rmse(filled, truth, data):
    return np.sqrt(np.mean((filled - truth).to_numpy()[data.isna()] ** 2))


@pytest.mark.parametrize("units", [[1e3], [1e3, 1e4], [1e-3], [1e150]])
def test_knn_standardises_dominant_columns(units):
    units = units + [1] * (6 - len(units))
    corrected, uncorrected = (
        pbi.KNN(verbatim=verbatim).fit(DATA * units) for verbatim in (False, True)
    )
    errors = [
        compute_rmse(imputer.imputation_.complete() / units, TRUTH, DATA)
        for imputer in (corrected, uncorrected)
    ]
    assert errors[0] < errors[1]
    assert "standardised" in corrected.imputation_.notes[0]
    scaled, reference = pbi.KNN(scale=True).fit(DATA), KNNImputer().fit(DATA * units)
    np.testing.assert_allclose(corrected.transform(NEW * units) / units, scaled.transform(NEW))
    for imputer in (uncorrected, pbi.KNN(scale=False).fit(DATA * units)):
        np.testing.assert_allclose(
            imputer.imputation_.complete(), reference.transform(DATA * units)
        )
    assert not np.allclose(uncorrected.transform(NEW * units), corrected.transform(NEW * units))


@pytest.mark.parametrize(
    "data",
    [
        DATA * [1, 1.5, 2, 2.5, 3, 4],
        DATA.assign(x0=DATA.x0.mask(DATA.index == 0, 5000)),
        DATA.assign(rare=(DATA.index % 25 == 0) * 1.0, constant=7.0),
        TRUTH.assign(x0=DATA.x0 * 1000),
    ],
    ids=["similar units", "outlier", "rare and constant", "in no distance"],
)
def test_knn_matches_sklearn_on_ordinary_tables(data):
    imp = pbi.impute(data, "knn")
    assert imp.notes == []
    np.testing.assert_allclose(imp.complete(), KNNImputer().fit_transform(data))


def make_sparse_table(rows):
    return TRUTH[:60].assign(x0=TRUTH.x0[:rows], x1=DATA.x1)


@pytest.mark.parametrize(("engine", "rows"), [("r", 7), ("python", 5), ("python", 10)])
def test_missforest_uses_the_predictors_of_a_column_with_few_rows(engine, rows):
    data = make_sparse_table(rows)
    corrected, uncorrected = (
        pbi.MissForest(engine=engine, ntree=30, maxiter=2, verbatim=verbatim, random_state=1).fit(
            data
        )
        for verbatim in (False, True)
    )
    tables = [imputer.imputation_.complete() for imputer in (corrected, uncorrected)]
    assert compute_rmse(tables[0], TRUTH[:60], data) < 0.9 * compute_rmse(
        tables[1], TRUTH[:60], data
    )
    assert tables[0].x1.equals(tables[1].x1)
    new = TRUTH[60:].assign(x0=np.nan)
    errors = [
        compute_rmse(imputer.transform(new), TRUTH[60:], new)
        for imputer in (corrected, uncorrected)
    ]
    assert errors[0] < 0.9 * errors[1]


def test_missforest_does_not_refit_with_eleven_rows():
    options = {"engine": "python", "ntree": 10, "random_state": 1}
    corrected, uncorrected = (
        pbi.impute(make_sparse_table(11), "missforest", verbatim=v, **options)
        for v in (False, True)
    )
    assert corrected.notes == []
    assert corrected.complete().equals(uncorrected.complete())


def test_exported_script_reproduces_missforest_refit(tmp_path):
    data = mask_cells(make_mixed_table(40)).assign(
        height=make_mixed_table(40).height[:2], weight=make_mixed_table(40).weight[:6]
    )
    imp = pbi.impute(data, "missforest", ntree=10, maxiter=2, random_state=1)
    run_rscript(imp.to_r_script(tmp_path))
    reference = evaluate_rscript(
        "result <- readRDS(path)[[1]]", path=str(tmp_path / "completed.rds")
    )
    for name in ("height", "weight", "visits", "sex"):
        assert reference[name] == imp.complete()[name].tolist()


@pytest.mark.parametrize("method", ["sklearn_tree", "sklearn_forest"])
def test_sklearn_trees_split_on_few_rows(method):
    data = make_sparse_table(8)
    filled = pbi.impute(data, method, random_state=1).complete()
    assert filled.x0[8:].corr(TRUTH.x0[8:60]) > 0.5


def test_details_include_non_predictors():
    data = DATA.assign(x3=TRUTH.x3)
    whole, split = (pbi.impute(data, "em", not_predictors=n) for n in (None, ["x0", "x3"]))
    pd.testing.assert_series_equal(split.mean, whole.mean)
    pd.testing.assert_frame_equal(split.covariance, whole.covariance)
    forest = pbi.MissForest(engine="python", ntree=10, not_predictors=["x0", "x3"], random_state=1)
    errors = forest.impute(data * [1000, 1, 1, 1, 1, 1]).oob_error
    assert list(errors.index) == ["x0", "x1", "x2", "x4", "x5"]
    assert errors.mse.idxmax() == "x0"
