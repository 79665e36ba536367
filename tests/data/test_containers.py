"""polars and Arrow tables are returned in the same library, with the same types."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from sklearn import config_context
from sklearn.compose import ColumnTransformer
from support import (
    GENERAL_METHODS,
    make_correlated_table,
    make_mixed_table,
    make_quick_imputer,
    mask_cells,
)

import pybridge_impute as pbi
from pybridge_impute.data.containers import to_numpy_dtypes
from pybridge_impute.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

PANDAS = mask_cells(make_mixed_table(60)).assign(region=lambda d: d["region"].astype(object))
POLARS = pl.from_pandas(PANDAS).with_columns(
    pl.col("weight").cast(pl.Float32),
    pl.col("visits").cast(pl.Int16),
    pl.col("region").cast(pl.Categorical),
    pl.col("stage").cast(pl.String).cast(pl.Enum(["low", "mid", "high", "top"])),
    price=pl.Series([Decimal("1.25"), Decimal("2.50"), None] * 20),
    born=pl.Series([dt.date(1950 + i, 1, 1) for i in range(59)] + [None]),
    record=pl.Series([2**62 + i for i in range(60)], dtype=pl.UInt64),
    tags=pl.Series([[1, 2]] * 60),
)
FILLED = [*PANDAS, "price"]
OPTIONS = {"k": 1, "engine": "python", "random_state": 1, "not_predictors": "record"}


def assert_completed_with_same_schema(completed):
    assert completed.schema == POLARS.schema
    assert completed.select(FILLED).null_count().sum_horizontal().item() == 0
    masked_columns = [pl.when(POLARS[name].is_not_null()).then(name).alias(name) for name in FILLED]
    assert_frame_equal(completed.with_columns(masked_columns), POLARS, check_exact=True)


def test_impute_preserves_polars_types(tmp_path):
    imp = pbi.impute(POLARS, "vim_knn", **OPTIONS)
    assert_completed_with_same_schema(imp.complete())
    imp.save(tmp_path / "imp.pbi")
    assert_completed_with_same_schema(pbi.load(tmp_path / "imp.pbi").complete())
    fitted = pbi.VimKNN(**OPTIONS)
    assert_completed_with_same_schema(fitted.fit_transform(POLARS))
    assert_completed_with_same_schema(pickle.loads(pickle.dumps(fitted)).transform(POLARS))
    assert fitted.transform(POLARS[:1].with_columns(pl.col("height") + 1)).schema == POLARS.schema


def test_impute_preserves_arrow_types():
    table = POLARS.to_arrow()
    for completed in (pbi.impute(table, "mode").complete(), pbi.Mode().fit(table).transform(table)):
        assert isinstance(completed, pa.Table)
        assert_completed_with_same_schema(pl.from_arrow(completed))


def test_impute_gives_equal_values_for_polars_and_pandas():
    polars = POLARS.select(PANDAS.columns).with_columns(weight=PANDAS["weight"].to_numpy())
    from_polars, from_pandas = (
        pbi.impute(d, "mice", m=1, random_state=1).complete() for d in (polars, PANDAS)
    )
    assert from_polars.to_dict(as_series=False) == from_pandas.to_dict("list")


def test_fit_transform_widens_polars_integers_for_fractions():
    completed = pbi.Mean(add_indicator=True).fit_transform(pl.DataFrame({"n": [2, 3, None]}))
    expected = {"n": [2, 3, 2.5], "missingindicator_n": [0, 0, 1]}
    assert completed.to_dict(as_series=False) == expected


def test_column_transformer_selects_polars_columns_by_name():
    parts = [("mean", pbi.Mean(), ["height"]), ("mode", pbi.Mode(), ["stage", "smoker"])]
    steps = ColumnTransformer(parts, verbose_feature_names_out=False).set_output(transform="polars")
    completed = steps.fit(POLARS).transform(POLARS)
    assert completed.schema == POLARS.select("height", "stage", "smoker").schema
    assert completed.null_count().sum_horizontal().item() == 0


def test_impute_rejects_lazy_frame():
    with pytest.raises(DataError, match="collect"):
        pbi.impute(POLARS.lazy(), "mean")


@pytest.mark.parametrize("output", ["pandas", "polars"])
@pytest.mark.parametrize("name", GENERAL_METHODS)
def test_transform_output_setting_preserves_values(name, output):
    data = mask_cells(make_correlated_table(30, 3), 0.1)
    imputer = make_quick_imputer(name)
    expected = imputer.fit(data).transform(data[:4] + 0.5)
    with config_context(transform_output=output):
        completed = imputer.fit(data).transform(data[:4] + 0.5)
    assert type(completed).__module__.startswith(output)
    np.testing.assert_array_equal(completed.to_numpy(), expected.to_numpy())


def test_convert_to_numpy_dtypes_removes_extension_dtypes():
    frame = pd.DataFrame({"a": [1, 2], "b": [1, None], "c": [True, False], "d": [0.5, None]})
    for backend in ("numpy_nullable", "pyarrow"):
        converted = to_numpy_dtypes(frame.convert_dtypes(dtype_backend=backend))
        pd.testing.assert_frame_equal(converted, frame)


@pytest.mark.parametrize("name", FILLED[:-1])
def test_transform_imputes_single_row_with_null(name):
    train = POLARS.select(FILLED[:-1])
    fitted, row = pbi.Mode().fit(train), train.drop_nulls().row(0, named=True) | {name: None}
    expected = fitted.transform(train.filter(pl.col(name).is_null()))[name][0]
    assert fitted.transform(pl.DataFrame([row]))[name][0] == expected
    assert fitted.transform(pa.Table.from_pylist([row]))[name][0].as_py() == expected
    as_text = pl.DataFrame([row]).with_columns(pl.col(name).cast(pl.String))
    assert fitted.transform(as_text)[name][0] == expected


def test_transform_writes_category_absent_from_enum():
    fitted = pbi.Mode().fit(pl.DataFrame({"s": ["a", "b", "b"]}))
    new = pl.DataFrame({"s": pl.Series([None, "zz"], dtype=pl.Enum(["zz"]))})
    assert fitted.transform(new)["s"].to_list() == ["b", "zz"]


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_set_output_converts_arrow_input(output):
    table = pa.table({"x": [2.0, None, 4.0]})
    completed = pbi.Mean().set_output(transform=output).fit_transform(table)
    assert type(completed).__module__.startswith(output)
    assert list(completed["x"]) == [2, 3, 4]


def test_impute_names_type_of_data_that_is_not_a_table():
    imputation = pbi.impute(pbi.load_dataset("airquality"), "mean")
    with pytest.raises(pbi.errors.DataError, match="2D array, got Imputation"):
        pbi.impute(imputation, "mean")
