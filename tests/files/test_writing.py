import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from support import to_cells

from pybridge_impute.errors import DataError
from pybridge_impute.files import atomic_path, check_writable, read_source, read_table, write_table

pytestmark = pytest.mark.filterwarnings("ignore:Read as missing")

TABLE = pd.DataFrame(
    {
        "id": ["001", "002", "003"],
        "größe": [0.1 + 0.2, np.nan, -1e-300],
        "visits": pd.array([1, None, 2**40], dtype="Int64"),
        "note": ["=1+1", 'a, "b"\nc', None],
        "seen": pd.to_datetime(["2024-02-01 00:00", None, "1950-03-04 10:30"]),
    }
)


@pytest.mark.parametrize(
    "suffix", ["csv", "TSV", "txt", "xlsx", "parquet", "feather", "rds", "sav", "dta"]
)
def test_write_table_round_trips_every_format(tmp_path, suffix):
    table = TABLE.rename(columns={"größe": "size"}) if suffix == "dta" else TABLE
    write_table(table, tmp_path / f"t.{suffix}")
    assert to_cells(read_table(tmp_path / f"t.{suffix}")) == to_cells(table)
    assert [path.name for path in tmp_path.iterdir()] == [f"t.{suffix}"]


@given(
    st.lists(
        st.tuples(
            st.none() | st.floats(allow_nan=False),
            st.none() | st.integers(-(2**53), 2**53),
            st.none() | st.booleans(),
            st.none() | st.text('ab,;"\n\té', min_size=1).map("<{}>".format),
        ),
        min_size=1,
    )
)
def test_write_table_round_trips_arbitrary_csv(tmp_path, rows):
    table = pd.DataFrame(rows, columns=list("fibt"), dtype=object)
    table = table.astype({"f": float, "i": "Int64", "b": "boolean"})
    write_table(table, tmp_path / "t.csv")
    assert to_cells(read_table(tmp_path / "t.csv")) == to_cells(table)


@pytest.fixture
def source(tmp_path):
    text = "id;dose;n;share;day\r\n01;1,50;-99;5 %;28.03.2024\r\n02;?;4;;?\r\n03;1,5;+5;7 %;\r\n"
    (tmp_path / "in.csv").write_bytes(text.encode())
    return read_source(tmp_path / "in.csv", na=[-99])


def test_write_table_keeps_text_of_observed_cells(tmp_path, source):
    filled = source.frame.astype({"n": float}).fillna({"dose": 2.125, "n": 4.5, "share": 6})
    write_table(filled, tmp_path / "out.csv", like=source)
    assert (tmp_path / "out.csv").read_bytes() == (
        b"id;dose;n;share;day\r\n01;1,50;4,5;5 %;28.03.2024\r\n02;2,125;4;6 %;?\r\n"
        b"03;1,5;+5;7 %;\r\n"
    )


def test_write_table_handles_changed_and_reordered_cells(tmp_path, source):
    changed = source.frame.iloc[[2, 0], [2, 1, 0]].assign(dose=[9.25, np.nan])
    write_table(changed, tmp_path / "out.tsv", like=source)
    assert (tmp_path / "out.tsv").read_text() == "n\tdose\tid\n+5\t9,25\t03\n-99\t?\t01\n"


def test_write_table_stacks_imputations(tmp_path, source):
    tables = (source.frame[["dose"]].fillna(value) for value in (2.5, 3.5))
    write_table(tables, tmp_path / "out.csv", like=source)
    lines = (tmp_path / "out.csv").read_text().split()
    assert lines == [".imp;dose", "1;1,50", "1;2,5", "1;1,5", "2;1,50", "2;3,5", "2;1,5"]


@pytest.mark.parametrize("name", ["oly12.csv", "howell.csv", "risk_factors_cervical_cancer.csv"])
def test_write_table_reproduces_real_files(tmp_path, shared_file, name):
    source = read_source(shared_file(name))
    write_table(source.frame, tmp_path / name, like=source)
    assert (tmp_path / name).read_text().splitlines() == source.path.read_text().splitlines()


def test_write_table_writes_named_index(tmp_path):
    table = pd.DataFrame({"estimate": [1.5]}, index=pd.Index(["age"], name="term"))
    write_table(table, tmp_path / "t.csv")
    assert_frame_equal(read_table(tmp_path / "t.csv"), table.reset_index())


def test_write_table_failure_keeps_old_file(tmp_path):
    path = tmp_path / "t.xlsx"
    path.write_text("old")
    with pytest.raises(DataError, match="'note'"):
        write_table(pd.DataFrame({"note": ["fine", "bell \a"]}), path)
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_write_table_keeps_symlink_and_permissions(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.touch(0o600)
    link.symlink_to(real)
    write_table(pd.DataFrame({"x": [1]}), link)
    assert link.is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("x\n1\n", 0o600)


@pytest.mark.parametrize(
    ("name", "message"),
    [("t.doc", "end the name"), ("no/t.csv", "no directory"), (".", "a directory")],
)
def test_check_writable_rejects_invalid_path(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        check_writable(tmp_path / name)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "feather", "rds", "sav"])
def test_write_table_accepts_unusual_dtypes(tmp_path, suffix):
    floats = [1.5, np.nan, 2.0]
    table = pd.DataFrame(
        {
            "sparse": pd.arrays.SparseArray(floats),
            "big_endian": np.array(floats, ">f8"),
            "extended": np.array(floats, np.longdouble),
            "half": np.array(floats, np.float16),
            "count": np.array([1, 2, 3], ">i4"),
            "flag": pd.array([True, None, False], "bool[pyarrow]"),
            "raw": [b"a", None, "é".encode()],
        }
    )
    write_table(table, tmp_path / f"t.{suffix}")
    assert to_cells(read_table(tmp_path / f"t.{suffix}")) == {
        **{name: [1.5, None, 2] for name in table.columns[:4]},
        "count": [1, 2, 3],
        "flag": [True, None, False],
        "raw": table["raw"].tolist() if suffix in ("parquet", "feather") else ["a", None, "é"],
    }


@pytest.mark.parametrize("value", [b"\xff", "\ud800"])
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "sav"])
def test_write_table_rejects_invalid_unicode(tmp_path, suffix, value):
    with pytest.raises(DataError, match="not valid Unicode"):
        write_table(pd.DataFrame({"x": pd.Series([value], dtype=object)}), tmp_path / f"t.{suffix}")
