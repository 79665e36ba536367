"""Unused categories, binary numbers, sparse labels, and the labels and parameters of `fit`."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError
from support import GENERAL_METHODS, make_quick_imputer

import pybridge_impute as pbi
from pybridge_impute.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


def make_clinic_table(level_count, *, ordered=False):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 3, 90)
    levels = [f"c{index}" for index in range(level_count)]
    clinic = pd.Categorical.from_codes(codes * (level_count // 3), levels, ordered)
    table = pd.DataFrame({"clinic": clinic, "w": rng.normal(size=90)})
    table["y"] = 3.0 * codes + rng.normal(size=90)
    return table.mask(rng.random(table.shape) < [0.1, 0, 0.2])


@pytest.fixture(scope="module")
def table_with_unused_categories():
    return make_clinic_table(100_000)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in GENERAL_METHODS),
        *((name, {"engine": "python"}) for name in ("mice", "missforest", "vim_knn")),
        ("mice", {"method": {"clinic": "lda"}}),
    ],
)
def test_impute_ignores_unused_categories(table_with_unused_categories, name, options):
    table = table_with_unused_categories
    compact = table.assign(clinic=table["clinic"].cat.remove_unused_categories())
    imputer = make_quick_imputer(name, **options)
    actual, expected = imputer.impute(table).complete(), imputer.impute(compact).complete()
    assert actual["clinic"].dtype == table["clinic"].dtype
    actual["clinic"] = actual["clinic"].cat.remove_unused_categories()
    pd.testing.assert_frame_equal(actual, expected)


def test_impute_verbatim_keeps_unused_categories():
    imputation = pbi.impute(make_clinic_table(9), "mode", verbatim=True)
    assert len(imputation.schema[0].levels) == 9


@pytest.mark.parametrize("engine", ["r", "python"])
def test_expressions_keep_unused_categories(engine):
    table = make_clinic_table(9, ordered=True).assign(code=np.nan)
    options = {"engine": engine, "m": 1, "random_state": 1}
    completed = pbi.impute(table, method={"code": "~ as.numeric(clinic)"}, **options).complete()
    assert completed["code"].tolist() == (completed["clinic"].cat.codes + 1).tolist()
    post = {"clinic": "ifelse(w > -9, 'c1', clinic)"}
    assert set(pbi.impute(table, post=post, **options).imputed("clinic")[0]) == {"c1"}


def test_transform_returns_a_category_unused_in_training():
    table = make_clinic_table(9, ordered=True)
    rows = table.copy()
    rows.loc[rows["y"].isna(), "clinic"] = "c1"
    completed = pbi.KNN().fit(table).transform(rows)
    assert completed["clinic"].dtype == table["clinic"].dtype
    assert completed.notna().all(axis=None)
    assert (completed["clinic"][rows["y"].isna()] == "c1").all()


def test_mids_round_trip_keeps_unused_categories():
    imputation = pbi.impute(make_clinic_table(9), "mice", m=2, random_state=1)
    assert pbi.run_r("nlevels(imp$data$clinic)", imp=imputation) == 9
    pd.testing.assert_frame_equal(pbi.run_r("imp", imp=imputation).long(), imputation.long())


def make_binary_table(row_count=120, threshold=0.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    event = pd.Series(x + rng.normal(size=row_count) > threshold, dtype="Int64")
    return pd.DataFrame({"x": x, "event": event.mask(rng.random(row_count) < 0.4)}), event


@pytest.mark.parametrize("dtype", ["Int64", "float64"])
@pytest.mark.parametrize(
    "name",
    [
        "boosted",
        "sklearn_tree",
        "sklearn_forest",
        "em",
        "mvn",
        "regression",
        "stochastic_regression",
    ],
)
def test_impute_keeps_a_binary_column_binary(name, dtype):
    table = make_binary_table()[0].astype({"event": dtype})
    imputer = make_quick_imputer(name).fit(table)
    restored = pickle.loads(pickle.dumps(imputer))
    pd.testing.assert_frame_equal(restored.transform(table), imputer.imputation_.complete())
    for completed in (*imputer.imputation_, restored.transform(table.assign(x=table["x"] + 0.1))):
        assert completed["event"].dtype == dtype
        assert set(completed["event"]) == {0, 1}


@pytest.mark.parametrize("name", ["mvn", "stochastic_regression"])
def test_rounding_preserves_a_rare_proportion(name):
    table, truth = make_binary_table(20_000, threshold=2.3)
    completed = pbi.impute(table, name, random_state=1).complete()
    assert completed["event"].mean() == pytest.approx(truth.mean(), rel=0.1)


@pytest.mark.parametrize("name", ["missforest", "knn", "iterative", "mean"])
def test_impute_notes_fractions_in_a_binary_column(name):
    table = make_binary_table()[0]
    notes = pbi.impute(table, name, random_state=1).notes
    assert [note.columns for note in notes if note.code == "fractional_binary"] == [("event",)]
    completed = pbi.impute(table, name, categorical="event", random_state=1).complete()
    assert set(completed["event"]) == {0, 1}


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("labels", ["abcdef", "abcdefghijkl", ["red", "tan", "sea", "ash", "sky"]])
def test_impute_fills_labels_that_are_observed_once(labels, dtype):
    column = pd.Series([*labels, *[None] * len(labels)], dtype=dtype)
    table = pd.DataFrame({"label": column, "x": np.linspace(0, 1, len(column))})
    completed = pbi.impute(table, "vim_knn", engine="python").complete()
    assert completed["label"].isin(list(labels)).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", [*"abcdef", *[None] * 6]),
        ("code", [*"abcdef", None]),
        ("comment", [*(f"The participant left after visit {i}" for i in range(6)), *[None] * 6]),
    ],
)
def test_is_identifier_accepts_incomplete_identifiers_and_free_text(name, values):
    assert pbi.diagnostics.is_identifier(pd.Series(values, name=name))


@dataclass(kw_only=True, eq=False, repr=False)
class DataclassConstant(pbi.Imputer):
    lambda_: float = 1.0

    def fill(self, job, stream):
        return pbi.Fill.of(job, np.nan_to_num(job.table.values, nan=self.lambda_))


class PlainConstant(pbi.Imputer):
    fill = DataclassConstant.fill

    def __init__(self, lambda_=1.0):
        self.lambda_ = lambda_


@pytest.mark.parametrize("cls", [DataclassConstant, PlainConstant])
def test_impute_keeps_a_parameter_with_a_trailing_underscore(cls):
    rows = np.array([[2, 7], [np.nan, 5], [9, 1]])
    assert pbi.impute(rows, cls(lambda_=4.0)).complete()[1, 0] == 4
    restored = pickle.loads(pickle.dumps(cls(lambda_=4.0).fit(rows)))
    assert restored.transform([[np.nan, 3]])[0, 0] == 4
    with pytest.raises(NotFittedError):
        cls().transform(rows)


def test_transform_adds_a_category_that_is_a_substring_of_an_enum_category():
    training = pl.DataFrame({"risk": ["low", "low", "very low", None]})
    training = training.cast(pl.Enum(["very low", "low"]))
    rows = pl.DataFrame({"risk": ["very low", None]}).cast(pl.Enum(["very low"]))
    imputer = pbi.Mode().fit(training)
    assert imputer.transform(rows)["risk"].to_list() == ["very low", "low"]
    assert imputer.transform(training).schema == training.schema


@pytest.mark.parametrize("name", ["mean", "median", "mode"])
def test_fit_passes_through_a_table_with_no_usable_column(name):
    table = pd.DataFrame({"date": pd.date_range("2020", periods=6), "empty": np.nan})
    pd.testing.assert_frame_equal(pbi.make_imputer(name).fit(table).transform(table), table)


@pytest.mark.parametrize(
    ("labels", "match"), [(["a", "a"], "duplicates of 'a'"), (["a", 1], "str")]
)
def test_fit_rejects_invalid_feature_names(labels, match):
    with pytest.raises(DataError, match=match):
        pbi.Mean().fit(pd.DataFrame([[1, 2], [None, 3]], columns=labels))


@pytest.mark.parametrize(
    ("level", "other"),
    [
        ("2020-01", pd.Timestamp("2020-01-02")),
        ("2020", pd.Period("2020-01")),
        (("a", 1), ("b", 2)),
        (2, 1),
    ],
)
def test_transform_adds_imputed_level_to_categories(level, other):
    def make_table(*items):
        return pd.DataFrame({"g": pd.Series([*items, None]).astype("category")})

    completed = pbi.Mode().fit(make_table(level, level)).transform(make_table(other))
    assert completed["g"].tolist() == [other, level]
