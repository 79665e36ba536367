"""The batch paths of the text reader give what the general ones do."""

import warnings

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pybridge_impute.errors import DataError
from pybridge_impute.files import columns, delimited
from pybridge_impute.files.plain_numbers import parse_plain_columns
from pybridge_impute.files.reading import read_source
from pybridge_impute.files.regular_text import split_regular_lines

USUAL_CELLS = [["1", "22", "-3", "0"], ["1.5", "-2.25", "1e-3"], ['"1,5"', "3"], ["a", '"b,""c"']]
UNUSUAL_CELLS = [
    *("", "NA", '"NA"', "nan", "-", ".", "007", "+1", "+-1.0", "1-2", "inf", "5%", " 4", "4 "),
    *("1e5", ".5", "5.", "12345678901234567", "é", '"x\ny"', 'a"b', '"2" ', "0x1A", "\u00a01"),
]


@st.composite
def generate_text(draw):
    pools = draw(st.lists(st.sampled_from(USUAL_CELLS), min_size=1, max_size=3))
    cells = [st.sampled_from(pool * 20 + UNUSUAL_CELLS) for pool in pools]
    rows = draw(st.lists(st.tuples(*cells) | st.just(()), min_size=1, max_size=6))
    sep, newline = draw(st.sampled_from(",;\t")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    return newline.join(map(sep.join, ["abc"[: len(pools)], *rows])) + newline


def describe_result(path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            source = read_source(path)
        except DataError as error:
            return str(error)
    cells = [source_format.cells.to_pylist() for source_format in source.source_formats]
    messages = [str(warning.message) for warning in caught]
    return repr(source.frame.to_dict("list")), list(source.frame.dtypes), cells, messages


@settings(max_examples=100, derandomize=True, deadline=None)
@given(generate_text())
def test_read_source_is_the_same_without_batch_paths(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    path.write_bytes(text.encode())
    actual = describe_result(path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(columns, "parse_plain_columns", lambda *_: {})
        monkeypatch.setattr(delimited, "split_regular_lines", lambda *_: None)
        assert actual == describe_result(path)


def test_parse_plain_columns_omits_only_columns_that_need_inference():
    cells = [["1.5", "NA"], ["1.5", "1-2"], ["", "2"], ["1", "02"], ["1", "-"], ["3", "4"]]
    parsed = parse_plain_columns(dict(enumerate(map(pa.array, cells))), ".")
    dtypes = {key: str(values.dtype) for key, values in parsed.items()}
    assert dtypes == {0: "float64", 2: "Int64", 5: "int64"}


def test_split_regular_lines_reads_quoted_cells():
    split = split_regular_lines(b'a,b\r\n1,"x, ""y"""\r\n,z\r\n\r\n', ",", 2, 2)
    assert [column.to_pylist() for column in split] == [["1", ""], ['x, "y"', "z"]]
