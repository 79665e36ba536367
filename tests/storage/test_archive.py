"""Round trips of an imputation through .pbi files and pickles, and errors for invalid files."""

import datetime as dt
import io
import json
import pickle
import pickletools
import zipfile
from dataclasses import fields, is_dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from data.test_conversion import DTYPES, draw_table
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from support import GENERAL_METHODS, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.core.registry import get_method_label
from pybridge_impute.core.storage import archive
from pybridge_impute.errors import DataError, LimitError, ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

DATA = mask_cells(make_mixed_table(40))
SMALL = pd.DataFrame({"x": [1.0, None, 3], "y": ["a", "b", None]})


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, pd.DataFrame):
        pd.testing.assert_frame_equal(a, b, check_exact=True, check_index_type=True)
        assert_same([a.attrs, a.to_numpy(object)], [b.attrs, b.to_numpy(object)])
    elif isinstance(a, pd.Series):
        pd.testing.assert_series_equal(a, b, check_exact=True, check_index_type=True)
    elif isinstance(a, pd.Index):
        pd.testing.assert_index_equal(a, b, exact=True)
    elif isinstance(a, np.ndarray):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert_same(a.tolist(), b.tolist())
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif is_dataclass(a):
        # A saved call keeps the columns of its table, not the rows.
        field_names = ["columns"] if type(a).__name__ == "Table" else [f.name for f in fields(a)]
        assert_same(*([getattr(x, name) for name in field_names] for x in (a, b)))
    elif isinstance(a, pbi.RStream):
        assert_same(vars(a), vars(b))
    else:
        assert a is b or a == b or (a != a and b != b)


@pytest.fixture(scope="module")
def reloaded(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "imp.pbi"

    def save_and_load(imp):
        imp.save(path)
        return pbi.load(path)

    return save_and_load


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda entry: str(entry[0]))
@settings(max_examples=2)
@given(data=st.data())
def test_save_round_trips_any_table(reloaded, dtype, data):
    imp = pbi.impute(data.draw(draw_table([dtype]))[0], "mode")
    copy = reloaded(imp)
    assert_same(copy, imp)
    assert_same(copy.complete(), imp.complete())


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.dates()
    | st.times()
    | st.datetimes()
    | st.timedeltas()
    | st.decimals(allow_nan=False)
)
NESTED_VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner),
)


@given(NESTED_VALUES)
def test_save_round_trips_builtin_types(reloaded, value):
    imp = pbi.impute(SMALL, "mode")
    imp.state["mine"] = value
    assert_same(reloaded(imp).state["mine"], value)


def test_save_round_trips_uncommon_types(reloaded):
    berlin = dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    imp = pbi.impute(SMALL, "mode")
    imp.state["values"] = [
        *(pd.NA, pd.NaT, Decimal("1.50"), Fraction(1, 3), UUID(int=7), 1 + 2j, range(2, 9, 3)),
        *(
            np.float32(0.1),
            np.float64(1),
            np.int8(3),
            np.bool_(True),
            np.str_(""),
            {1},
            frozenset(),
        ),
        *(
            pd.Timestamp(1, tz="Asia/Tokyo"),
            pd.Timedelta(1),
            pd.Period("2020Q1"),
            pd.Interval(0, 1),
        ),
        np.arange(24, dtype=">i2").reshape(2, 3, 4).T,
        np.array([[None, "a"], [(1, 2), 2]], dtype=object),
        pd.Series([0, 2, 0], dtype=pd.SparseDtype("int8", 0)),
        pd.Series([False, True], dtype=pd.SparseDtype(bool)),
        pd.Series(["a", None], dtype=pd.SparseDtype(object)),
        pd.Series(pd.arrays.FloatingArray(np.array([np.nan, 0]), np.array([False, True]))),
        pd.Series(["a", None], pd.CategoricalIndex(["p", "q"]), name=("t", 1)),
        pd.Series(pd.to_datetime(["2020-01-01T00:00+05:30", None])),
        pd.Series([1, 2], pd.period_range("2020-01", periods=2, freq="M")),
        pd.Series([1, 2], pd.bdate_range("2020-01-01", periods=2, name="day")),
        pd.interval_range(pd.Timestamp("2020-01-01"), periods=2, closed="left"),
        pd.MultiIndex.from_arrays([["a", None], [1.5, 2]], names=["k", 0]),
        pd.Index([("a", 1), ("b", 2)], tupleize_cols=False),
        pd.DataFrame(index=[4, 5]),
        pd.DataFrame({"s": pd.array([], "string")}),
    ]
    imp.state["moment"] = berlin
    imp.data.attrs["units"] = {"x": "kg"}
    copy = reloaded(imp)
    assert_same(copy.state["values"], imp.state["values"])
    assert copy.data.attrs == {"units": {"x": "kg"}}
    assert copy.state["moment"].isoformat() == "2021-10-31T02:30:00+01:00"


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("mice", {"m": 2, "maxit": 2, "not_applicable": {"visits": {"sex": "male"}}}),
        ("vim_knn", {"weights": {"weight": 1 / 3}, "never_impute": "smoker"}),
        ("missforest", {"ntree": 3, "maxiter": 1, "not_predictors": "height"}),
    ],
)
def test_save_preserves_r_script(reloaded, method, parameters, tmp_path):
    stream = pbi.RStream(3, "rounding")
    stream.uniform(2)
    data = DATA.assign(weight=DATA.weight * 1e-7)
    imp = pbi.impute(data, method, random_state=stream, **parameters)
    script = imp.to_r_script(tmp_path / "before").read_text()
    for copy in (reloaded(imp), pickle.loads(pickle.dumps(imp))):
        assert_same(copy, imp)
    assert reloaded(imp).to_r_script(tmp_path / "after").read_text() == script


def test_save_preserves_array_container(reloaded):
    imp = pbi.impute(np.array([[1, 2], [3, np.nan]]), "mean")
    assert reloaded(imp).complete().tolist() == [[1, 2], [3, 2]]


def test_load_reads_format_1(tmp_path):
    imp = pbi.load(Path(__file__).with_name("format_1.pbi"))
    assert imp.data["x"].isna().tolist() == [False, True, False, False, False, False]
    assert [table["x"][1] for table in imp] == [2, 2]
    assert imp.complete()["group"].tolist() == ["a", "a", "b", "b", "b", "b"]
    assert (imp.roles.never_impute, imp.methods["x"]) == ({2}, "mean")
    assert "set.seed(7," in imp.to_r_script(tmp_path).read_text()


@pytest.fixture
def saved(tmp_path):
    pbi.impute(SMALL, "mode").save(tmp_path / "imp.pbi")
    return tmp_path / "imp.pbi"


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    manifest = json.loads(members["imputation.json"])
    change(manifest, members)
    members["imputation.json"] = json.dumps(manifest)
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


def test_save_writes_no_class_or_module_name(saved):
    with zipfile.ZipFile(saved) as file:
        text = b"".join(map(file.read, file.namelist()))
    assert [w for w in (b"pybridge_impute.", b"pandas.", b"Column", b"Cells") if w in text] == []


def test_load_rejects_or_ignores_corruption(saved):
    intact, original, rejected_count = saved.read_bytes(), pbi.load(saved), 0
    flipped = [
        intact[:i] + bytes([intact[i] ^ 1]) + intact[i + 1 :] for i in range(0, len(intact), 29)
    ]
    for content in [b"", intact[:-30], *flipped]:
        saved.write_bytes(content)
        try:
            assert_same(pbi.load(saved), original)
        except DataError as error:
            rejected_count += "imp.pbi" in str(error)
    assert rejected_count > len(flipped) / 2


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"version": 2, "notes": {"unheard_of": []}}, "format 2 by a later.*Upgrade"),
        ({"m": 3}, "damaged.*do not fit"),
        ({"notes": {"unheard_of": []}}, "damaged"),
    ],
)
def test_load_rejects_modified_manifest(saved, change, pattern):
    rewrite_archive(saved, lambda manifest, _: manifest.update(change))
    with pytest.raises(DataError, match=pattern):
        pbi.load(saved)


def test_load_rejects_pickled_array(saved):
    content = io.BytesIO()
    np.save(content, np.array([1.0, None, 3], dtype=object))
    rewrite_archive(saved, lambda _, members: members.update({"arrays/0.npy": content.getvalue()}))
    with pytest.raises(DataError, match="allow_pickle=False"):
        pbi.load(saved)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_JSON_BYTES"])
def test_save_and_load_reject_oversized_archive(saved, limit, monkeypatch):
    imp = pbi.load(saved)
    monkeypatch.setattr(archive, limit, 100)
    for action in (pbi.load, imp.save):
        with pytest.raises(LimitError, match="unpacks to"):
            action(saved)


def test_save_failure_keeps_existing_file(saved):
    before = saved.read_bytes()
    with pytest.raises(DataError, match="object in column 'thing'"):
        pbi.impute(SMALL.assign(thing=[object()] * 3), "mode").save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_save_and_load_reject_invalid_arguments(saved):
    with pytest.raises(ParameterError, match="use to_rds"):
        pbi.load(saved).save(saved.with_suffix(".rds"))
    with pytest.raises(ParameterError, match="only to stacked tables"):
        pbi.load(saved, data=SMALL)
    with pytest.raises(DataError, match="no file"):
        pbi.load(saved.with_name("absent.pbi"))


def get_pickled_package_modules(value):
    """Return the package's modules in a pickle. Protocol 3 writes each in one GLOBAL opcode."""
    names = [
        arg for op, arg, _ in pickletools.genops(pickle.dumps(value, 3)) if op.name == "GLOBAL"
    ]
    return {name.split()[0] for name in names if name.startswith("pybridge_impute")}


@pytest.mark.parametrize(
    "method", [*GENERAL_METHODS, SimpleImputer(), pd.DataFrame.ffill], ids=get_method_label
)
def test_pickle_references_only_stable_module(method, reloaded):
    data = pd.concat([DATA.dropna()[:1], DATA])[["weight", "height", "visits"]]
    imputer = pbi.make_imputer(method, random_state=pbi.RStream(1))
    fast_options = {"m": 1, "maxit": 1, "ntree": 3, "n_estimators": 3, "maxiter": 1}
    imputer.set_params(**{k: v for k, v in fast_options.items() if k in imputer.get_params()}).fit(
        data
    )
    assert get_pickled_package_modules([imputer, imputer.imputation_]) == {
        "pybridge_impute._pickles"
    }
    assert type(pickle.loads(pickle.dumps(imputer))) is type(imputer)
    assert_same(reloaded(imputer.imputation_), imputer.imputation_)
