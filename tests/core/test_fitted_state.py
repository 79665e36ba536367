"""The fitted state of an imputer, and the contents of its pickle."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GENERAL_METHODS, make_mixed_table, make_quick_imputer, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, LimitError
from pybridge_impute.native.row_random import compute_row_keys, draw_row_uniforms

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


def make_patient_table(row_count):
    return mask_cells(make_mixed_table(row_count), 0.05).assign(
        name=[f"Patient {i:05}" for i in range(row_count)],
        born=pd.date_range("1950-01-01", periods=row_count),
        secret=np.arange(row_count) + 0.123456789,
    )


@pytest.mark.parametrize("name", ["mean", "median", "mode"])
def test_pickle_of_constant_method_stores_only_constants(name):
    data = make_patient_table(4000).assign(doctor=[f"Doctor {i % 300:03}" for i in range(4000)])
    fitted = pbi.make_imputer(name).fit(data)
    stored = pickle.dumps(fitted)
    assert len(stored) < 4000
    assert b"Patient" not in stored
    assert stored.count(b"Doctor") == 1
    expected = fitted.imputation_.complete()
    pd.testing.assert_frame_equal(pickle.loads(stored).transform(data), expected)


@pytest.mark.parametrize("name", GENERAL_METHODS)
def test_pickle_omits_excluded_columns(name):
    data = make_patient_table(80)
    unused = {"never_impute": "secret", "not_predictors": "secret"}
    stored = pickle.dumps(make_quick_imputer(name, **unused).fit(data))
    assert b"Patient" not in stored
    assert data["secret"].to_numpy()[7:8].tobytes() not in stored
    assert data["born"].to_numpy()[7:8].tobytes() not in stored


def test_setstate_rejects_newer_format():
    state = pbi.Mean().fit(make_patient_table(20)).__getstate__()
    state["_fitted"]["format"] += 1
    with pytest.raises(DataError, match="Upgrade"):
        pbi.Mean().__setstate__(state)


def test_transform_builds_no_model(monkeypatch):
    fitted = pbi.MissForest(engine="python", ntree=5, random_state=1).fit(make_mixed_table(60))
    unpickled = pickle.loads(pickle.dumps(fitted))
    monkeypatch.setattr("pybridge_impute.native.forest.new_rows.Forest", None)
    new = mask_cells(make_mixed_table(30, seed=1), 0.4)
    assert unpickled.transform(new).notna().all(axis=None)
    pd.testing.assert_frame_equal(fitted.transform(new), unpickled.transform(new))


def test_transform_rejects_too_many_rows_without_row_model(monkeypatch):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_HOURS", "0.001")
    fitted = pbi.RImputer("function(data) replace(data, is.na(data), 0)").fit([[1, 2], [3, 4.0]])
    new = np.column_stack([np.linspace(1, 3, 100_000), np.full(100_000, np.nan)])
    assert fitted.transform(new[:2])[:, 1].tolist() == [0, 0]
    with pytest.raises(LimitError, match="100,000 new rows one by one would take"):
        fitted.transform(new)


@given(st.lists(st.floats(), min_size=6, max_size=6), st.integers(0, 2**32), st.integers(0, 99))
def test_row_keys_are_independent_of_batch(numbers, seed, draw):
    row_values = np.reshape(numbers, (2, 3))
    batch_keys, single_keys = (
        compute_row_keys(row_values, seed),
        compute_row_keys(row_values[:1], seed),
    )
    assert batch_keys[0] == single_keys[0]
    assert draw_row_uniforms(batch_keys, draw)[0] == draw_row_uniforms(single_keys, draw)[0]
