"""Conversion round trips preserve dtypes, labels and observed values."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import evaluate_rscript

import pybridge_impute as pbi
from pybridge_impute.data.arrays import compute_pairwise_correlation
from pybridge_impute.data.design import get_contrasts
from pybridge_impute.data.labels import get_collation_key
from pybridge_impute.data.table import Column
from pybridge_impute.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


def build_integer_strategy(name):
    limits = np.iinfo(name.lower().removesuffix("[pyarrow]"))
    return st.integers(max(limits.min, 1 - 2**53), min(limits.max, 2**53 - 1))


def build_float_strategy(width):
    return st.floats(-1000, 1000, width=width, allow_subnormal=False)


TEXT = st.sampled_from(["a", "A", "NA's", "é", "a\0b", "a\0c", "`", 'x"); q(); ("'])
DATETIMES = st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2200, 1, 1))
DECIMALS = st.decimals(-100, 100, places=2)

# dtype, values, whether it can hold a missing value, and whether missing values are filled
DTYPES = [
    *[(f"float{w}", build_float_strategy(w), True, True) for w in (16, 32, 64)],
    *[
        (name, build_float_strategy(32), True, True)
        for name in ("Float32", "Float64", "double[pyarrow]")
    ],
    *[
        (name, build_integer_strategy(name), False, True)
        for name in ("int8", "uint32", "int64", "uint64")
    ],
    *[
        (name, build_integer_strategy(name), True, True)
        for name in ("Int8", "Int32", "UInt64", "int64[pyarrow]")
    ],
    ("int64", st.integers(-(2**63), 2**63 - 1), False, True),
    ("bool", st.booleans(), False, True),
    *[(name, st.booleans(), True, True) for name in ("boolean", "bool[pyarrow]", object)],
    *[(name, TEXT, True, True) for name in (object, "string[python]", "string[pyarrow]")],
    (object, st.sampled_from(["\ud800", "b", 3, 2.5]), True, True),
    (pd.ArrowDtype(pa.string()), TEXT, True, True),
    (pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())), TEXT, True, True),
    (object, build_float_strategy(64), True, True),
    (object, st.integers(-9, 9), True, True),
    (object, DECIMALS, True, True),
    (pd.ArrowDtype(pa.decimal128(6, 2)), DECIMALS, True, True),
    (pd.SparseDtype(float), build_float_strategy(64), True, True),
    (pd.CategoricalDtype([10, 2, 7], ordered=True), st.sampled_from([10, 2]), True, True),
    (pd.CategoricalDtype([True, False]), st.booleans(), True, True),
    (pd.CategoricalDtype(["NA", "b", "unused"]), st.sampled_from(["NA", "b"]), True, True),
    (
        pd.CategoricalDtype(pd.interval_range(0, 2), ordered=True),
        st.sampled_from(list(pd.interval_range(0, 2))),
        True,
        True,
    ),
    *[(name, DATETIMES, True, False) for name in ("datetime64[ns]", "datetime64[ns, UTC]", object)],
    (object, st.dates(), True, False),
    ("timedelta64[ns]", st.timedeltas(dt.timedelta(0), dt.timedelta(9)), True, False),
    ("period[M]", st.sampled_from(["2020-01", "1999-12"]), True, False),
    ("complex128", st.complex_numbers(max_magnitude=9), True, False),
    (object, st.lists(st.integers(), max_size=2), True, False),
]
LABELS = st.sampled_from(["a", "row.names", "stringsAsFactors", "", 0, 1.5, ("t", 1), None, "ü"])
INDEXES = [
    pd.RangeIndex(4),
    pd.Index([7, 7, 1, 1], name="id"),
    pd.date_range("2021-10-31 01:30", periods=4, freq="30min", tz="Europe/Berlin"),
    pd.MultiIndex.from_product([["x", "y"], [1, 2]]),
]


@st.composite
def draw_table(draw, dtypes=DTYPES):
    columns, fillable = [pd.Series([1.0, 2, np.nan, 4]), pd.Series([3.0, 1, 4, 1])], [True, True]
    for dtype, values, nullable, is_fillable in draw(
        st.lists(st.sampled_from(dtypes), min_size=1, max_size=4)
    ):
        items = draw(st.lists(values, min_size=4, max_size=4))
        if nullable:
            items[draw(st.integers(0, 3))] = np.nan if dtype == "complex128" else None
        columns.append(pd.Series(items, dtype=dtype))
        fillable.append(is_fillable)
    frame = pd.concat(columns, axis=1)
    frame.index = draw(st.sampled_from(INDEXES))
    labels = draw(st.lists(LABELS, min_size=len(columns), max_size=len(columns)))
    frame.columns = pd.Index(np.fromiter(labels, object), dtype=object)
    return frame, fillable


def check_round_trip(frame, fillable, method, **parameters):
    completed = pbi.impute(frame, method, random_state=1, **parameters).complete()
    pd.testing.assert_index_equal(completed.index, frame.index, exact=True)
    pd.testing.assert_index_equal(completed.columns, frame.columns, exact=True)
    for j, is_fillable in enumerate(fillable):
        before, after = frame.iloc[:, j], completed.iloc[:, j]
        assert after.dtype == before.dtype
        observed = [v for v, missing in zip(before, before.isna(), strict=True) if not missing]
        for old, new, missing in zip(before, after, before.isna(), strict=True):
            if not missing:
                assert (type(new), new) == (type(old), old)
            else:
                assert new in observed if is_fillable else pd.isna(new)


@settings(max_examples=100)
@given(draw_table())
def test_impute_round_trips_any_table_through_r(case):
    check_round_trip(*case, "vim_knn", k=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda entry: str(entry[0]))
@settings(max_examples=4)
@given(data=st.data())
def test_impute_round_trips_each_dtype(dtype, data):
    check_round_trip(*data.draw(draw_table([dtype])), "mode")


@pytest.mark.parametrize(
    ("dtype", "values", "expected_dtype", "mean"),
    [
        ("Int8", [1, 2, None], "float64", 1.5),
        ("Int8", [1, 3, None], "Int8", 2),
        ("int64[pyarrow]", [1, 2, None], "float64", 1.5),
        ("float32", [1, 2, None], "float32", 1.5),
        (object, [1, 2, None], object, 1.5),
        (object, [Decimal(1), Decimal(2), None], object, Decimal("1.5")),
        ("Int32", [-(2**31), -(2**31) + 2, None], "Int32", 1 - 2**31),
    ],
)
def test_impute_widens_integers_for_fractions(dtype, values, expected_dtype, mean):
    frame = pd.DataFrame({"x": pd.Series(values, dtype=dtype), "y": [1.0, 2, 3]})
    column = pbi.impute(frame, "vim_knn", k=2).complete()["x"]
    assert column.dtype == expected_dtype
    assert column.tolist() == [*values[:2], mean]


def test_impute_treats_nan_in_masked_array_as_missing():
    floating = pd.arrays.FloatingArray(np.array([1, np.nan, 0, 3.0]), np.array([0, 0, 1, 0], bool))
    assert pbi.impute(pd.DataFrame({"x": floating}), "mean").complete()["x"].tolist() == [
        1,
        2,
        2,
        3,
    ]


def test_impute_rejects_integers_above_2_to_the_53():
    frame = pd.DataFrame({"big": pd.array([2**53 + 1, None], "Int64"), "x": [1.0, None]})
    with pytest.raises(DataError, match=r"'big'.*2\*\*53"):
        pbi.impute(frame, "mean")
    assert pbi.impute(frame, "mean", never_impute="big").complete()["big"][0] == 2**53 + 1


@pytest.mark.parametrize(
    "frame", [pd.DataFrame({"s": pd.array([], "string")}), pd.DataFrame(index=[4, 5])]
)
def test_impute_returns_empty_table_unchanged(frame):
    pd.testing.assert_frame_equal(pbi.impute(frame, "mice").complete(), frame)


@pytest.mark.parametrize(
    "array",
    [
        np.array([[1, 2], [3, np.nan]], dtype=">f8"),
        np.array([[1, 2], [3, None]], dtype=object),
        np.ma.masked_equal([[1, 2], [3, -9]], -9),
        [[1, 2], [3, None]],
    ],
)
def test_impute_accepts_array_likes(array):
    assert pbi.impute(array, "mean").complete().tolist() == [[1, 2], [3, 2]]


def test_imputation_is_isolated_from_later_mutation():
    frame = pd.DataFrame({"x": [1.0, None], "y": [5.0, 6]})
    imp = pbi.impute(frame, "mean")
    first = imp.complete()
    frame.iloc[0] = first.iloc[0] = 99
    assert imp.complete().to_numpy().tolist() == [[1, 5], [1, 6]]


def test_run_r_round_trips_data_frame():
    frame = pd.DataFrame(
        {
            "x y": [1.5, np.nan, np.inf],
            "row.names": pd.array([1, None, 3], "Int64"),
            "whole": [1, 2, 3],
            "flag": pd.array([True, None, False], "boolean"),
            "text": ["é", None, "NA"],
            "grade": pd.Categorical(["b", None, "NA"], ["b", "NA", "c"], ordered=True),
            "when": pd.to_datetime(["2021-10-31 00:30", "2021-10-31 01:30", None], utc=True)
            .tz_convert("Europe/Berlin")
            .as_unit("us"),
            "span": pd.to_timedelta([1, None, 2.5], unit="s").as_unit("us"),
        },
        index=["p", "q", "r"],
    )
    pd.testing.assert_frame_equal(pbi.run_r("d", d=frame), frame, check_exact=True)
    assert pbi.run_r("sapply(d, function(x) sum(is.na(x)))", d=frame).equals(frame.isna().sum())


@pytest.mark.parametrize("value", [-(2**31), 2**40])
def test_run_r_sends_large_integers_as_doubles(value):
    assert pbi.run_r("d$x[1]", d=pd.DataFrame({"x": [value]})) == value


@pytest.mark.parametrize(
    ("value", "pattern"),
    [("a\0b", "NUL"), (pd.DataFrame({"id": [2**53 + 1]}), "'id'"), (object(), "cannot be sent")],
)
def test_run_r_rejects_lossy_values(value, pattern):
    with pytest.raises(DataError, match=pattern):
        pbi.run_r("x", x=value)


@given(st.lists(st.text("aAbBéE zZ019_-.(+", max_size=4), unique=True, min_size=2))
@example(["b", "A", "a", "B"])
def test_collation_key_matches_r_english_locale(texts):
    code = 'icuSetCollate(locale = "en_US"); sort(x)'
    assert sorted(texts, key=get_collation_key) == pbi.run_r(code, x=np.array(texts)).tolist()


def test_correlations_and_contrasts_match_r():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((30, 4)) < 0.3, np.nan, rng.normal(1e6, size=(30, 4)))
    expected = evaluate_rscript("result <- list(cor(x, use = 'pairwise'), contr.poly(6))", x=values)
    np.testing.assert_allclose(
        compute_pairwise_correlation(values, values)[0], expected[0], atol=1e-9
    )
    column = Column("x", 0, "ordered", tuple(range(6)))
    np.testing.assert_allclose(get_contrasts(column), expected[1], atol=1e-12)
