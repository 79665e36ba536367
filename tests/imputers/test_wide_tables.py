"""The methods for wide tables give the results of the general ones."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import LimitError
from pybridge_impute.imputers.normal import model
from pybridge_impute.native.knn import totals

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


@pytest.mark.parametrize(
    "options", [{}, {"k": 2, "num_fun": "mean"}, {"use_imputed_dist": False, "k": 1}]
)
@pytest.mark.parametrize("kind", ["continuous", "tied", "mixed"])
def test_vim_knn_from_running_totals_equals_search(monkeypatch, kind, options):
    table = make_mixed_table(40) if kind == "mixed" else make_correlated_table(40, 12)
    table = mask_cells(table.round() if kind == "tied" else table)
    imputer = pbi.VimKNN(engine="python", random_state=1, **options)
    expected = imputer.impute(table).complete()
    monkeypatch.setattr(totals, "_MIN_COLUMN_COUNT", 0)
    monkeypatch.setattr(totals, "_MIN_COLUMNS_PER_ROW", 0)
    pd.testing.assert_frame_equal(imputer.impute(table).complete(), expected, check_exact=True)


def test_fit_em_with_lapack_equals_kernel(monkeypatch):
    monkeypatch.setattr(model, "_MIN_LAPACK_WIDTH", 0)
    values = mask_cells(make_correlated_table(20, 30)).to_numpy()
    # The first extrapolation is in the third iteration.
    expected, actual = (model.fit_em(values, 2, 0, 5, accelerate=b) for b in (False, True))
    np.testing.assert_allclose(actual.normal.covariance, expected.normal.covariance, 0, 1e-10)
    np.testing.assert_allclose(actual.normal.mean, expected.normal.mean, 0, 1e-10)


@pytest.mark.parametrize(("seed", "missing_rate"), [(1, 0.1), (2, 0.3), (3, 0.6)])
def test_fit_em_accelerated_reaches_same_limit_in_fewer_iterations(monkeypatch, seed, missing_rate):
    monkeypatch.setattr(model, "_MIN_LAPACK_WIDTH", 0)
    values = make_correlated_table(20, 30).to_numpy(copy=True)
    values[np.random.default_rng(seed).random(values.shape) < missing_rate] = np.nan
    expected, actual = (model.fit_em(values, 5000, 1e-10, 5, accelerate=b) for b in (False, True))
    np.testing.assert_allclose(actual.normal.covariance, expected.normal.covariance, atol=1e-7)
    np.testing.assert_allclose(actual.normal.mean, expected.normal.mean, atol=1e-7)
    assert actual.iterations < expected.iterations / 2


def test_mice_on_a_wide_table_retains_few_bytes_for_each_pair_of_columns(tmp_path):
    table = mask_cells(make_correlated_table(12, 250, correlation=0), 0.1)
    imputer = pbi.Mice(engine="python", m=1, maxit=1, random_state=1)
    imputer.impute(table.iloc[:, :20])
    tracemalloc.start()
    try:
        imputation = imputer.impute(table)
        byte_count, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert byte_count < 40 * table.shape[1] ** 2
    imputation.save(tmp_path / "wide.pbi")
    assert pbi.load(tmp_path / "wide.pbi").withheld == imputation.withheld


@pytest.mark.parametrize(
    ("method", "description"),
    [("em", "EM"), ("mvn", "mvn"), ("mice", "Selecting mice's predictors")],
)
def test_wide_job_over_the_limit_is_refused_with_an_estimate(monkeypatch, method, description):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_HOURS", "1e-9")
    with pytest.raises(LimitError, match=f"{description} would take roughly"):
        pbi.impute(mask_cells(make_correlated_table(20, 30)), method)


@pytest.mark.parametrize("method", ["em", "mvn"])
def test_normal_model_over_the_column_limit_is_refused_with_an_estimate(method):
    with pytest.raises(LimitError, match=r"has 1,100 columns; .* roughly \d+ minute"):
        pbi.impute(mask_cells(make_correlated_table(20, 1100), 0.05), method)
