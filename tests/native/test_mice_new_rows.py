"""The model for new rows, on synthetic tables."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import make_correlated_table, make_mixed_table, mask_cells

from pybridge_impute.data.encode import encode_column
from pybridge_impute.data.table import Table
from pybridge_impute.errors import ParameterError
from pybridge_impute.imputers.mice.methods import METHODS
from pybridge_impute.native.mice.fitted import FITTERS
from pybridge_impute.native.mice.new_rows import RowModel
from pybridge_impute.native.mice.spec import Settings, Visit
from pybridge_impute.native.row_random import compute_row_keys

# For weight, height, visits, smoker, sex, region and stage.
PLANS = {
    "pmm": ["pmm"] * 7,
    "defaults": ["pmm", "pmm", "pmm", "logreg", "logreg", "polyreg", "polr"],
    "normal": ["norm", "norm", "norm.predict", "logreg", "logreg", "polyreg", "polyreg"],
    "cart": ["cart"] * 7,
    "rf": ["rf"] * 7,
    "marginal": ["mean", *["sample"] * 6],
}


def encode_frame(frame):
    values, columns = zip(*(encode_column(frame[n], j) for j, n in enumerate(frame)), strict=True)
    return Table(np.array(values).T, columns)


def build_model(table, methods, completed=None, settings=None):
    everything = range(len(table.columns))
    visits = [Visit(j, m, tuple(set(everything) - {j})) for j, m in enumerate(methods) if m]
    completed = table.values if completed is None else completed
    return RowModel(table, completed, visits, settings or Settings(), 3, seed=-4)


def fill(model, rows):
    return model.fill(rows, compute_row_keys(rows, 1))


FRAME = make_mixed_table(900)
TRUTH, INCOMPLETE = encode_frame(FRAME), encode_frame(mask_cells(FRAME, 0.2))
TRAINING, NEW = TRUTH.with_values(INCOMPLETE.values[:400]), INCOMPLETE.values[400:]


def fit_plan(plan):
    return build_model(TRAINING, PLANS[plan], TRUTH.values[:400])


@pytest.mark.parametrize("plan", PLANS)
def test_row_model_is_independent_of_batch_and_pickling(plan):
    model, rows = fit_plan(plan), NEW[:60]
    together = fill(model, rows)
    assert not np.isnan(together).any()
    np.testing.assert_array_equal(together[~np.isnan(rows)], rows[~np.isnan(rows)])
    np.testing.assert_array_equal(
        fill(pickle.loads(pickle.dumps(model)), NEW[::-1])[:-61:-1], together
    )
    # A fresh model, so that threads fit the columns in another order.
    fresh = fit_plan(plan)
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda row: fill(fresh, row[np.newaxis])[0], rows[:20]))
    np.testing.assert_array_equal(alone, together[:20])


@pytest.mark.parametrize("plan", sorted(set(PLANS) - {"marginal"}))
def test_row_model_predicts_masked_values(plan):
    filled, truth = fill(fit_plan(plan), NEW), TRUTH.values[400:]
    pairs = [(filled[missing, j], truth[missing, j]) for j, missing in enumerate(np.isnan(NEW).T)]
    assert np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs]) > 0.25
    assert np.mean([ours.std() / true.std() for ours, true in pairs]) == pytest.approx(1, abs=0.15)
    for j in range(3, 7):
        assert set(filled[:, j]) == set(truth[:, j])


def test_fitters_cover_listed_methods():
    assert {method.new_rows for method in METHODS.values()} == {*FITTERS, None}


def test_row_model_draws_all_tied_donors():
    table = encode_frame(FRAME[["weight", "sex"]])
    rows = np.tile([np.nan, 1.0], (500, 1))
    drawn = build_model(table, ["pmm", "pmm"]).fill(rows, np.arange(500, dtype=np.uint64))[:, 0]
    assert set(drawn) <= set(FRAME.weight[FRAME.sex == "male"])
    assert len(set(drawn)) > 200


def test_row_model_norm_predict_matches_least_squares():
    table = encode_frame(make_correlated_table(50, 3))
    x = np.column_stack([np.ones(50), table.values[:, 1:]])
    expected = np.linalg.lstsq(x, table.values[:, 0], rcond=None)[0] @ [1, 2, -1]
    filled = fill(build_model(table, ["norm.predict"]), np.array([[np.nan, 2, -1]]))
    assert filled[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize("method", ["pmm", "polyreg", "polr", "cart", "rf"])
def test_row_model_handles_degenerate_training_columns(method):
    frame = FRAME[["region", "weight"]].assign(twice=2 * FRAME.weight, one=1.0, empty=np.nan)
    model = build_model(
        encode_frame(frame), [method, "pmm", "norm", "pmm"], settings=Settings(eps=0)
    )
    filled = fill(model, np.full((1, 5), np.nan))[0]
    assert filled[0] in (0, 1, 2)
    assert filled[2] == pytest.approx(2 * filled[1])
    assert filled[3] == 1
    assert np.isnan(filled[4])


def test_row_model_rejects_unsupported_method_lazily():
    model = build_model(TRUTH, ["2l.pan", "pmm"])
    rows = TRUTH.values[:1].copy()
    rows[0, 1] = np.nan
    assert not np.isnan(fill(model, rows)).any()
    rows[0, 0] = np.nan
    with pytest.raises(ParameterError, match=r"'weight'.*'2l.pan'"):
        fill(model, rows)
