"""`to_long_format` and `to_wide_format`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from synthetic_trials import make_trial

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

COLUMNS = {"y": {2: "y_2", 4: "y_4", 12: "y_12"}, "mood": {2: "mood_2", 12: "mood_12"}}


def impute_wide_table(seed=0):
    rng = np.random.default_rng(seed)
    table = make_trial(80, seed=seed).pivot(index=["id", "arm", "base"], columns="week", values="y")
    table = table.add_prefix("y_").rename_axis(columns=None).reset_index(["arm", "base"])
    table["mood_2"], table["mood_12"] = rng.choice(["b", "c"], 80), rng.choice(["a", "b"], 80)
    incomplete = ["base", "mood_2", "mood_12"]
    table[incomplete] = table[incomplete].mask(rng.random((80, 3)) < 0.1)
    return pbi.impute(table, "mice", by="arm", m=2, maxit=2, engine="python", random_state=seed)


@pytest.fixture(scope="module")
def wide():
    return impute_wide_table()


@pytest.mark.parametrize("seed", range(3))
def test_reshape_round_trip_preserves_cells(seed):
    original = impute_wide_table(seed)
    restored = original.to_long_format(COLUMNS, "id", "week").to_wide_format("id", "week")
    for index in range(original.m):
        expected = original.complete(index).reset_index()
        pd.testing.assert_frame_equal(restored.complete(index)[expected.columns], expected)
    np.testing.assert_array_equal(restored.where[original.data.columns], original.where)
    assert restored.complete()["mood_4"].isna().all()


def test_to_wide_format_names_float_visits_as_integers(wide):
    long = wide.to_long_format({"y": {0.5: "y_2", 4.0: "y_4"}}, "id", "week")
    assert list(long.to_wide_format("id", "week").data)[-2:] == ["y_0.5", "y_4"]


def test_to_long_format_keeps_notes_and_provenance(wide, tmp_path):
    note = pbi.Note("The chains did not mix.", "not_converged", "error", ["y_12"])
    long = replace(wide, notes=[note]).to_long_format(COLUMNS, "id", "week")
    long.save(tmp_path / "long.pbi")
    loaded = pbi.load(tmp_path / "long.pbi")
    assert loaded.provenance.items() >= wide.provenance.items()
    assert (loaded.notes[0], loaded.notes[0].columns) == (note, ("y",))
    with pytest.raises(DataError, match="did not mix"):
        pbi.with_(loaded, "y ~ arm")


def test_to_long_format_supports_repeated_measures_model(wide):
    long = wide.to_long_format(COLUMNS, "id", "week")
    fits = pbi.with_(long, "y ~ week * arm", "mmrm", cluster="id", waves="week")
    expected = pbi.with_(wide, "y_12 ~ arm").compare_means("arm")["estimate"].item()
    assert fits.compare_means("arm", "week")["estimate"].iloc[-1] == pytest.approx(expected)
    assert "Of the 80 subjects" in pbi.Report.of(fits).finding[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": ["y_2", "y_4"]}, "columns cannot be"),
        ({"columns": {"y": ["y_2", "y_5"]}}, "'y_5', not a column"),
        ({"columns": {"y": ["y_2", "base"], "z": ["y_4"]}}, "differ in length"),
        ({"columns": {"y": ["y_2", "mood_2"]}}, "would mix the numbers and the categories"),
        ({"columns": {"base": ["y_2", "y_4"]}}, "several columns named 'base'"),
        ({"columns": COLUMNS, "subject": "arm"}, "'arm' has duplicate or missing values"),
    ],
)
def test_to_long_format_names_invalid_input(wide, arguments, message):
    with pytest.raises((DataError, ParameterError), match=message):
        wide.to_long_format(**arguments)
