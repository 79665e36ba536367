"""Values typed in full-width characters are read as their half-width forms are."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from support import to_cells

from pybridge_impute.errors import DataError
from pybridge_impute.files import read_source, read_table, write_table

pytestmark = pytest.mark.filterwarnings("ignore:Read as missing")


def to_full_width(text):
    return "".join("\u3000" if c == " " else chr(ord(c) + 0xFEE0) for c in text)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("full_width") / "table.csv"

    def read_rows(header, rows, **options):
        path.write_text("\n".join([header, *map(";".join, rows)]), "utf-8")
        return read_table(path, **options)

    return read_rows


@pytest.mark.filterwarnings("ignore:Line . was read as part of the header")
@pytest.mark.parametrize("header", ["day;dose;n", "Title\n\nday;dose;n", "day;dose;n\n;(mg);"])
@settings(max_examples=8)
@given(is_full_width=st.lists(st.booleans(), min_size=12, max_size=12))
def test_read_table_ignores_width_of_values(read, header, is_full_width):
    rows = [
        ["NA", "NA", "?"],
        ["2024/03/28 10:30", "1.5", "99"],
        ["2024/03/29", "1e3", "-4"],
        ["2024/04/01", "2.25", "<1"],
    ]
    flags = iter(is_full_width)
    typed = [[to_full_width(cell) if next(flags) else cell for cell in row] for row in rows]
    actual = read(header, typed, na=[99], zero=["<1"])
    assert_frame_equal(actual, read(header, rows, na=[99], zero=["<1"]))
    assert actual["dose"].dropna().tolist() == [1.5, 1000, 2.25]
    assert actual["n"].dropna().tolist() == [-4, 0]


@pytest.mark.filterwarnings("ignore:.*To read such variants")
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["ー１。５", "2"], [-1.5, 2]),
        (["－5", "1．5", "１，２００．５"], [-5, 1.5, 1200.5]),
        (["￥１２００", "￥30"], [1200, 30]),
        (["２０２４年3月28日"], [pd.Timestamp("2024-03-28")]),
        (["001", "００１", "００２"], ["001", "001", "００２"]),
        (["Ｐ01", "P０１", "患者1", "患者１"], ["P01", "P01", "患者1", "患者1"]),
        (["A-1", "A－1", "第１コース"], ["A-1", "A-1", "第１コース"]),
        (["Ａ１", "B2"], None),
        (["００７", "12"], None),
        (["１０²", "10³"], None),
        (["1，2", "２，３", "1"], None),
    ],
)
def test_read_table_converts_only_values_and_colliding_text(read, cells, expected):
    table = read("n;x", [["7", cell] for cell in cells])
    assert table["x"].tolist() == (expected or cells)
    assert "unparsed" not in table.attrs


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["1,500", "2,250"], "ambiguous"), (["1", "-", "3"], "zero"), (["1", "x", "3"], "header")],
)
def test_read_table_rejects_full_width_cells_as_half_width_ones(read, cells, message):
    with pytest.raises(DataError, match=message):
        read(f"sex;{to_full_width('x')}", [["f", to_full_width(cell)] for cell in cells])


@pytest.mark.filterwarnings("ignore:Read as text")
@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["１，２", "1", "2"], {}, ["１，２", "1", "2"]),
        (["ＮＤ", "1", "2"], {"na": ["ＮＤ"]}, [None, 1, 2]),
        (["1", "ー", "3", "-"], {"na": ["ー"], "zero": ["-"]}, [1, None, 3, 0]),
        (["01", "99", "９９"], {"na": [99], "text": ["x"]}, ["01", None, None]),
    ],
)
def test_read_table_keeps_first_row_and_applies_codes_in_either_width(
    read, cells, options, expected
):
    table = read("sex;x", [["f", cell] for cell in cells], **options)
    assert to_cells(table)["x"] == expected


@pytest.mark.parametrize("date_format", ["%d／%m／%Y", "%d/%m/%Y"])
def test_read_table_accepts_date_format_in_either_width(read, date_format):
    table = read("n;x", [["7", "01／02／2024"], ["7", "０３／０４／2024"]], date_format=date_format)
    assert table["x"].tolist() == [pd.Timestamp("2024-02-01"), pd.Timestamp("2024-04-03")]


def test_write_table_keeps_full_width_cells_and_encoding(tmp_path):
    text = f"n,x\n1,{to_full_width('10%')}\n2,{{}}\n3,30%\n"
    (tmp_path / "source.csv").write_bytes(text.format("").encode("cp932"))
    source = read_source(tmp_path / "source.csv", encoding="cp932")
    write_table(source.frame.fillna(20), tmp_path / "copy.csv", like=source)
    assert (tmp_path / "copy.csv").read_bytes().decode("cp932") == text.format("20%")
