"""The boosted method, on synthetic tables with known true values."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.common import progress
from pybridge_impute.errors import LimitError, ParameterError
from pybridge_impute.imputers import boosted

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def impute_table(table, method="boosted", **parameters):
    return pbi.impute(table, method, random_state=1, **parameters).complete()


def compute_rmse(truth, table, method="boosted", **parameters):
    errors = (impute_table(table, method, **parameters) - truth).to_numpy()[table.isna()]
    return np.sqrt(np.mean(errors**2))


def make_nonlinear_table(row_count):
    x = make_correlated_table(row_count, 6, correlation=0)
    return x[["x0", "x1", "x2"]].assign(
        product=x.x0 * x.x1 + 0.1 * x.x3, wave=np.sin(2 * x.x2) + 0.1 * x.x4
    )


def test_boosted_matches_em_and_beats_missforest_on_normal_data():
    truth = make_correlated_table(400, 8)
    table = mask_cells(truth, 0.2)
    error = compute_rmse(truth, table)
    assert error < 1.02 * compute_rmse(truth, table, "em")
    assert error < 0.98 * compute_rmse(truth, table, "missforest", engine="python")


@pytest.mark.parametrize("row_count", [400, 2000])
def test_boosted_fits_curves_and_interactions(row_count):
    truth = make_nonlinear_table(row_count)
    table = truth.assign(**mask_cells(truth[["product", "wave"]], 0.2))
    assert compute_rmse(truth, table) < 0.25 < 0.7 < compute_rmse(truth, table, "em")


def test_boosted_does_not_overfit_noise():
    truth = make_correlated_table(300, 8, correlation=0)
    table = mask_cells(truth, 0.3)
    assert compute_rmse(truth, table) < 1.03 * compute_rmse(truth, table, "mean")


def test_boosted_recovers_exact_sum():
    truth = make_correlated_table(200, 3).assign(total=lambda d: d.x0 + d.x1 + d.x2)
    is_moderate = truth["total"].abs().lt(3) & (truth.index % 4 == 0)
    assert compute_rmse(truth, truth.assign(total=truth["total"].mask(is_moderate))) < 0.01


def test_boosted_fits_nonlinear_class_boundary():
    x = make_correlated_table(600, 2, correlation=0)
    ring = pd.cut(np.hypot(x.x0, x.x1), [0, 0.8, 1.5, 9], labels=list("abc")).astype(str)
    is_masked = x.index % 5 == 0
    assert (impute_table(x.assign(ring=ring.mask(is_masked)))["ring"] == ring)[
        is_masked
    ].mean() > 0.9


def test_boosted_handles_more_columns_than_rows():
    truth = make_correlated_table(20, 25, correlation=0.9)
    table = mask_cells(truth, 0.15)
    assert compute_rmse(truth, table) < 0.55 * compute_rmse(truth, table, "mean")


@pytest.mark.parametrize("row_count", [2, 3, 5, 12])
def test_boosted_stays_in_observed_range_with_few_rows(row_count):
    table = make_correlated_table(row_count, 3)
    table.iloc[0, 0] = table.iloc[1, 1] = np.nan
    filled = impute_table(table)
    assert (filled.ge(table.min()) & filled.le(table.max())).all(axis=None)


def test_boosted_handles_constant_columns_and_rare_categories():
    table = make_correlated_table(60, 1).assign(
        number=0.1, label="same", rare=["u", "v"] + ["w"] * 58
    )
    table.iloc[10:14, 1:] = np.nan
    table.iloc[20:24, 0] = np.nan
    assert (
        impute_table(table, categorical=["label"]).iloc[10:14, 1:].to_numpy().tolist()
        == [[0.1, "same", "w"]] * 4
    )
    assert (impute_table(table[["number", "label"]], categorical=["label"])["number"] == 0.1).all()
    imputed = impute_table(table[["x0", "number"]])["x0"][20:24]
    np.testing.assert_allclose(imputed, table["x0"].mean(), atol=0.1)


@pytest.mark.parametrize("unit", [2.0**-600, 2.0**600])
def test_boosted_is_scale_invariant(unit):
    table = mask_cells(make_correlated_table(60, 3))
    np.testing.assert_allclose(impute_table(table * unit) / unit, impute_table(table))


def test_boosted_fills_all_rows_when_subsampling(monkeypatch):
    monkeypatch.setattr(boosted, "_BATCH_SIZE", 7)
    truth = make_correlated_table(500, 3, correlation=0.95)
    table = truth.assign(x0=truth.x0.where(truth.index < 400))
    assert (
        compute_rmse(truth, table)
        < compute_rmse(truth, table, max_samples=60)
        < compute_rmse(truth, table, "mean") / 2
    )


def test_boosted_fit_builds_all_models_on_complete_table(monkeypatch):
    truth = make_nonlinear_table(500)
    fitted = pbi.Boosted(random_state=1).fit(truth[:400])
    monkeypatch.delattr(boosted, "grow_trees")
    imputed = fitted.transform(truth[400:].assign(wave=np.nan))["wave"]
    assert (imputed - truth["wave"][400:]).abs().mean() < 0.15


def test_boosted_transform_is_invariant_to_batching_and_pickling():
    imputer = pbi.Boosted(random_state=1, not_predictors=["height"]).fit(
        mask_cells(make_mixed_table(100))
    )
    new = mask_cells(make_mixed_table(60, seed=3), 0.3)
    restored = pickle.loads(pickle.dumps(imputer))
    batches = pd.concat(
        [restored.transform(new[a:b]) for a, b in [(0, 1), (1, 4), (4, 21), (21, 60)]]
    )
    pd.testing.assert_frame_equal(
        batches, imputer.transform(new), check_exact=True, check_dtype=False
    )


def test_fit_ridge_returns_leave_one_out_predictions(monkeypatch):
    monkeypatch.setattr(boosted, "_PENALTIES", np.array([3.0]))
    x, y = np.hsplit(make_correlated_table(25, 6).to_numpy(), [4])
    expected = cross_val_predict(Ridge(3.0), x, y, cv=len(x))
    np.testing.assert_allclose(boosted._fit_ridge(x, y)[1], expected)


def test_boosted_reports_progress_per_column_and_sweep(monkeypatch):
    reports = []
    monkeypatch.setattr(progress, "report_progress", lambda *arguments: reports.append(arguments))
    impute_table(mask_cells(make_correlated_table(40, 3), 0.3))
    assert reports == [(step, 6) for step in range(6)]


def test_boosted_rejects_excessive_workload():
    with pytest.raises(LimitError, match=r"boosted would take.*hours.*fewer columns"):
        impute_table(mask_cells(make_correlated_table(4000, 900), 0.4))


@pytest.mark.parametrize("parameter", [{"n_estimators": 0}, {"max_samples": 0.5}])
def test_boosted_rejects_invalid_parameters(parameter):
    with pytest.raises(ParameterError, match=next(iter(parameter))):
        impute_table(mask_cells(make_correlated_table(20, 2)), **parameter)
