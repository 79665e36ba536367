import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import KNNImputer
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError


def make_recording_method(seen):
    """Return a method that appends each input table to `seen`."""

    def record_table(table):
        seen.append(table)
        return pbi.impute(table, "mode")

    return record_table


def test_compare_uses_same_masks_for_all_methods():
    truth, first, second = make_correlated_table(50, 4), [], []
    methods = {"first": make_recording_method(first), "second": make_recording_method(second)}
    grid = {"mechanism": ["mcar", "mar", "mnar"], "rate": [0.1, 0.3], "repeats": 2}
    result = pbi.compare(truth, methods, **grid, random_state=1)
    table = result.table()
    assert len(table) == len(table.drop_duplicates(["mechanism", "rate", "repeat", "method"])) == 24
    assert (table.seconds > 0).all()
    runs = table.query("method == 'first'").itertuples()
    for run, single, other in zip(runs, first, second, strict=True):
        seed = result.seeds["mask"][run.repeat]
        expected = pbi.ampute(truth, run.mechanism, run.rate, random_state=seed)
        shown = result.masked(run.repeat, mechanism=run.mechanism, rate=run.rate)
        for masked in (single, other, shown):
            np.testing.assert_array_equal(masked, expected)
    assert len({single.isna().to_numpy().tobytes() for single in first}) == 12
    assert result.summary(["mechanism", "rate"]).shape[0] == 12
    assert "mechanism rate method" in repr(result)
    assert any("masking depends on one of 'x0', 'x1', 'x2', 'x3'" in note for note in result.notes)


def test_compare_is_reproducible_and_extensible():
    truth = make_mixed_table(40)
    drawn = pbi.compare(truth, "hot_deck", repeats=2)
    longer = pbi.compare(
        truth, ["mode", "hot_deck"], repeats=3, random_state=drawn.provenance["seed"]
    )
    repeated = longer.table().query("method == 'hot_deck' and repeat < 2")
    assert repeated.scaled_error.tolist() == drawn.table().scaled_error.tolist()


def test_compare_keeps_method_seed_or_assigns_per_repeat():
    truth = make_correlated_table(40, 3)
    methods = {"own": pbi.make_imputer("hot_deck", random_state=pbi.RStream(7)), "none": "hot_deck"}
    result = pbi.compare(truth, methods, mechanism=mask_cells(truth).isna(), repeats=3)
    assert result.table().groupby("method").rmse.nunique().to_dict() == {"own": 1, "none": 3}


# gen, phb and tv are missing for all young boys, so their imputation extrapolates.
@pytest.mark.filterwarnings("ignore:.*lie beyond every donor")
def test_compare_ranks_r_and_python_methods_together():
    boys = pbi.load_dataset("mice::boys").iloc[::4]
    methods = [
        "mean",
        KNNImputer(n_neighbors=3),
        "tree",
        pbi.Mice(m=2, maxit=2, method="pmm", engine="r"),
    ]
    result = pbi.compare(boys, methods, columns=["hgt", "wgt", "gen"], repeats=2, random_state=1)
    summary = result.summary()
    assert summary.index[-1] == "mean"
    assert "KNNImputer(n_neighbors=3)" in summary.index
    assert summary.loc[:, "scaled_error":].notna().all(axis=None)
    record = json.loads(json.dumps(result.provenance))
    assert {"R", "mice", "rpart"} <= set(record["versions"])
    assert [record["methods"][name]["engine"] for name in ("mean", "tree")] == ["python", "r"]


def test_compare_engine_applies_to_methods_without_engine():
    methods = {"named": "vim_knn", "built": pbi.VimKNN(engine="r"), "mean": "mean"}
    result = pbi.compare(
        make_correlated_table(40, 3),
        methods,
        columns="x0",
        engine="python",
        repeats=1,
        random_state=1,
    )
    engines = [record["engine"] for record in result.provenance["methods"].values()]
    assert engines == ["python", "r", "python"]
    assert result.table().rmse[0] == result.table().rmse[1]


def test_compare_excludes_identifier_in_howells_data(shared_file):
    skulls = pbi.read_table(shared_file("howell.csv")).iloc[:300, :20]
    result = pbi.compare(
        skulls, {"mean": "mean", "knn": pbi.KNN(scale=True)}, repeats=2, random_state=1
    )
    assert list(result.summary().index) == ["knn", "mean"]
    assert "ID" not in result.by_column().index
    assert result.differences().conf_high.item() > 0


def test_compare_records_failed_method_and_ranks_it_last():
    truth, calls = make_correlated_table(40, 3), iter(range(9))

    def fail_intermittently(table):
        if next(calls) == 1:
            raise ZeroDivisionError("no luck")
        return truth

    methods = {
        "in R": pbi.RImputer("function(d) stop('no')"),
        "flaky": fail_intermittently,
        "mean": "mean",
    }
    with pytest.warns(ImputationWarning, match="flaky: Failed in 1 of 3 runs") as warned:
        result = pbi.compare(truth, methods, repeats=3, random_state=1)
    assert len(warned) == 1
    table = result.table()
    assert len(table) == 9
    assert table.rmse.isna().equals(table.failure.notna())
    assert list(result.summary().failed.items()) == [("mean", 0), ("flaky", 1), ("in R", 3)]
    failure = result.failures.query("method == 'flaky'").iloc[0]
    assert (failure["repeat"], failure.message) == (1, "ZeroDivisionError: no luck")
    assert result.differences().repeats.to_dict() == {"in R": 0, "flaky": 2}
    assert result.wins().to_dict() == {"mean": 3, "in R": 0, "flaky": 0}


def test_compare_returns_result_if_all_runs_fail():
    with pytest.warns(ImputationWarning):
        result = pbi.compare(make_mixed_table(20), {"broken": lambda table: None}, repeats=2)
    assert "Failed in 2 of 2 runs" in repr(result)
    assert result.by_column().isna().all(axis=None)
    assert result.intervals().repeats.item() == 0


def test_compare_deduplicates_and_counts_warnings():
    with pytest.warns(ImputationWarning) as warned:
        pbi.compare(
            make_correlated_table(60, 9), "vim_knn", engine="python", repeats=6, random_state=1
        )
    (warning,) = warned
    assert str(warning.message).startswith("vim_knn: In 6 of 6 runs, for example: ")
    assert str(warning.message).count("several missing values") == 1


def test_compare_applies_roles_to_masks_and_methods():
    truth, seen = make_mixed_table(80).assign(ward=[10, 20, 20, 90] * 20), []
    truth["stage"] = truth.stage.mask(truth.sex == "male")
    result = pbi.compare(
        truth.assign(smoker=mask_cells(truth).smoker),
        {"mean": "mean", "spy": make_recording_method(seen)},
        never_impute="smoker",
        not_predictors="height",
        categorical="ward",
        not_applicable={"stage": {"sex": "male"}},
        repeats=1,
        random_state=1,
    )
    masked, completed = result.masked(), result.imputed("mean").complete()
    scores = result.column_table().query("method == 'mean'").set_index("column")
    assert list(scores.index) == ["weight", "visits", "sex", "region", "stage", "ward"]
    assert completed.smoker.equals(result.data.smoker)
    assert "height" not in seen[0]
    assert set(completed.ward) == {10, 20, 90}
    assert scores.pfc["ward"] == (truth.ward[masked.ward.isna()] != 20).mean()
    # The rule holds even for the men whose sex was masked.
    assert (masked.sex.isna() & (truth.sex == "male")).any()
    assert completed.stage.isna().equals(truth.sex == "male")
    assert scores.unfilled.sum() == 0


def test_compare_keeps_masked_category_categorical():
    truth = make_correlated_table(40, 2).assign(site=[f"site {i // 2}" for i in range(40)])
    result = pbi.compare(truth, "mode", rate=0.4, repeats=2, random_state=1)
    assert result.summary().unfilled.item() == 0


@pytest.mark.parametrize(
    "labels", [["a", "a", "b"], [0, "mean", 2.5], pd.MultiIndex.from_product([["a"], [1, 2, 3]])]
)
def test_compare_scores_do_not_depend_on_labels(labels):
    values = make_correlated_table(30, 3).to_numpy()
    frame = pd.DataFrame(values, ["same"] * 30, labels)
    named, bare = (pbi.compare(x, "knn", repeats=2, random_state=1) for x in (frame, values))
    assert list(named.by_column().index) == list(labels)
    np.testing.assert_array_equal(named.by_column(), bare.by_column())


def test_comparison_table_is_independent_of_earlier_calls():
    result = pbi.compare(make_correlated_table(30, 3), ["mean"], repeats=2, random_state=1)
    table = result.table()
    expected = table["rmse"].tolist()
    table["rmse"] = 0.0
    assert result.table()["rmse"].tolist() == expected
    assert (result.table(cells="all")["rmse"] < expected).all()


def test_comparison_copies_input_and_is_picklable():
    truth = make_correlated_table(30, 3)
    result = pbi.compare(truth, {"zero": lambda table: table.fillna(0)}, repeats=1)
    completed = result.imputed("zero").complete()
    truth.iloc[:] = 5.0
    copy = pickle.loads(pickle.dumps(result))
    assert repr(copy) == repr(result)
    pd.testing.assert_frame_equal(copy.imputed("zero").complete(), completed)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"methods": ["maen"]}, ParameterError, "Did you mean 'mean'"),
        ({"methods": []}, ParameterError, "nothing to compare"),
        ({"methods": ["complete_cases"]}, ParameterError, "baseline"),
        ({"rate": 0}, ParameterError, "nothing to compare"),
        ({"rate": [0.1, 0.1]}, ParameterError, "each value only once"),
        ({"mechanism": "mar", "rate": [0.1, 0.9]}, DataError, "keeps its causes observed"),
        ({"repeats": 10**9}, ParameterError, "repeats"),
        ({"imputations": "mean"}, ParameterError, "imputations"),
        ({"engine": "c"}, ParameterError, "engine"),
        ({"ampute_args": {"cause": "x0"}}, ParameterError, "Did you mean 'causes'"),
        ({"ampute_args": {"causes": "x0"}}, ParameterError, "no effect"),
        ({"never_impute": "x9"}, ParameterError, "never_impute names 'x9'"),
        ({"outcome": "x9"}, ParameterError, "outcome names 'x9'"),
        ({"classifiers": []}, ParameterError, "together with outcome"),
        ({"resample": True}, ParameterError, "together with analysis"),
        ({"n_jobs": 0}, ParameterError, "n_jobs"),
    ],
)
def test_compare_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pbi.compare(make_correlated_table(20, 3), **{"methods": "mean"} | options)


def test_comparison_raises_for_absent_results():
    result = pbi.compare(make_correlated_table(20, 3), "mean", repeats=1)
    for call, message in [
        (result.auc, "outcome"),
        (result.inference, "analysis"),
        (result.differences, "two methods"),
        (lambda: result.masked(rate=0.5), "that were run"),
        (lambda: result.masked(1), "repeat"),
        (lambda: result.summary(rank_by="auc"), "rank_by"),
        (lambda: result.table(cells="hidden"), "cells"),
    ]:
        with pytest.raises(ParameterError, match=message):
            call()


def test_comparison_pickle_excludes_cached_table():
    result = pbi.compare(pbi.load_dataset("airquality"), ["mean"], repeats=2, random_state=1)
    attribute_names = set(vars(result))
    table = result.table()
    restored = pickle.loads(pickle.dumps(result))
    assert set(vars(restored)) == attribute_names
    pd.testing.assert_frame_equal(restored.table(), table)
