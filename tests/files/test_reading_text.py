import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from support import to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, LimitError, ParameterError
from pybridge_impute.files import options, read_source, read_table

pytestmark = pytest.mark.filterwarnings("ignore:Read as missing")

BASIC_CSV = "id,name,age,dose\n001,Zoë,34,1.5\n002,None,,2.25\n003,Ann €,51,\n"
EXPECTED = pd.DataFrame(
    {
        "id": ["001", "002", "003"],
        "name": ["Zoë", "None", "Ann €"],
        "age": pd.array([34, None, 51], dtype="Int64"),
        "dose": [1.5, 2.25, np.nan],
    }
)


@pytest.fixture
def read(tmp_path):
    def read_text(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, **options)

    return read_text


@pytest.fixture
def column(read):
    def read_column(values, **options):
        return read("n\tx\n" + "".join(f"7\t{value}\n" for value in values), **options)["x"]

    return read_column


def get_values(series):
    return to_cells(series.to_frame("x"))["x"]


FILE_VARIANTS = {
    "plain": BASIC_CSV,
    "crlf": BASIC_CSV.replace("\n", "\r\n"),
    "cr": BASIC_CSV.replace("\n", "\r"),
    "tabs": BASIC_CSV.replace(",", "\t"),
    "pipes": BASIC_CSV.replace(",", "|"),
    "semicolons": BASIC_CSV.replace(",", ";"),
    "decimal commas": BASIC_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": BASIC_CSV.replace("1.5", '"1,5"').replace("2.25", '"2,25"'),
    "declared separator": "sep=:\n" + BASIC_CSV.replace(",", ":"),
    "title": "Trial results, final\n\n" + BASIC_CSV,
    "padded title": "Trial results,,,\nExported,2024-01-05,,\n,,,\n" + BASIC_CSV,
    "comment": "# a, b, c, d\n" + BASIC_CSV,
    "rule": BASIC_CSV.replace("dose\n", "dose\n--,--,--,--\n"),
    "empty lines": BASIC_CSV.replace("\n", "\n\n"),
    "padding below": BASIC_CSV + ",,,\n" * 3,
    "footnote": BASIC_CSV + ",,,\nSource: the registry,,,\n",
    "padding": BASIC_CSV.replace("Zoë", '"Zoë"').replace(",", " , "),
    "trailing separators": BASIC_CSV.replace("\n", ",\n"),
    "margin": "".join(f",{line}" for line in BASIC_CSV.splitlines(True)),
    "spaces": 'id  name age dose\n 001 Zoë  34 1.5\n002 None NA 2.25 \n003 "Ann €" 51 NA\n',
    "utf-8 with a mark": BASIC_CSV.encode("utf-8-sig"),
    "utf-16": BASIC_CSV.encode("utf-16"),
    "utf-16 without a mark": BASIC_CSV.encode("utf-16-be"),
}


@pytest.mark.parametrize("form", FILE_VARIANTS)
def test_read_table_detects_dialect_and_layout(read, form):
    assert_frame_equal(read(FILE_VARIANTS[form], name="TABLE.CSV"), EXPECTED)


@pytest.mark.parametrize("token", ["", "NA", "?", ".", "#N/A", "n/a", "NULL", "NaN", ".a", " "])
def test_read_table_keeps_column_numeric_with_missing_tokens(column, token):
    result = column(["1", token, token, token, "3"])
    assert (result.dtype, get_values(result)) == ("Int64", [1, None, None, None, 3])


@pytest.mark.parametrize(
    ("written", "expected", "kind"),
    [
        (["1", "-2", "+3"], [1, -2, 3], "i"),
        (["1.0", "2.0"], [1.0, 2.0], "f"),
        (["1,234.5", "2,000", "−1e-3"], [1234.5, 2000, -0.001], "f"),
        (["1.234,5", "2.000", "1 000"], [1234.5, 2000, 1000], "f"),
        (["1.234", "2.345"], [1.234, 2.345], "f"),
        (["0,123", "1,234"], [0.123, 1.234], "f"),
        (["12%", "7.5 %"], [12, 7.5], "f"),
        (["-$1,200,000", "$3"], [-1_200_000, 3], "i"),
        (["Inf", "-Inf", "1"], [np.inf, -np.inf, 1], "f"),
        (["007", "12", "A13"], ["007", "12", "A13"], "O"),
        (["9007199254740993", "1"], ["9007199254740993", "1"], "O"),
        (["TRUE", "false"], [True, False], "b"),
        (["TRUE", "NA"], [True, None], "b"),
        (["F", "F"], ["F", "F"], "O"),
        (["None", "Na", "-", "?", "NA", ""], ["None", "Na", "-", None, None, None], "O"),
        (["<18", "18-64", ">64"], ["<18", "18-64", ">64"], "O"),
        (["NA", ""], [None, None], "f"),
    ],
)
def test_read_table_infers_column_types(column, written, expected, kind):
    result = column(written)
    assert (get_values(result), result.dtype.kind) == (expected, kind)


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(["{!r}", "{:.25e}"]))
def test_read_table_rounds_floats_correctly(column, values, template):
    assert column(map(template.format, values)).tolist() == values


@pytest.mark.parametrize(
    "written",
    [
        ["2024-02-01", "2024-03-28"],
        ["01/02/2024", "28/03/2024"],
        ["2/1/2024", "3/28/2024 00:00"],
        ["01.02.2024", "28.03.2024"],
        ["01FEB2024", "28MAR2024"],
        ["February 1, 2024", "2024-03-28"],
    ],
)
def test_read_table_parses_date_formats(column, written):
    expected = [pd.Timestamp("2024-02-01"), pd.Timestamp("2024-03-28"), None]
    assert get_values(column([*written, "NA"])) == expected


def test_read_table_converts_offsets_to_utc(column):
    result = column(["2024-01-01T12:00:00+01:00", "2024-07-01T12:00:00Z"])
    assert result.tolist() == [pd.Timestamp("2024-01-01 11:00Z"), pd.Timestamp("2024-07-01 12:00Z")]


@pytest.mark.parametrize(
    ("content", "message", "remedy", "expected"),
    [
        ('n,x\n1,"1,234"', "'1,234'.*ambiguous.*--decimal", {"decimal": "."}, [1234]),
        ("n;x\n1;1,234", "ambiguous.*--decimal", {"decimal": ","}, [1.234]),
        ("n;x\n1;1.234", "ambiguous.*--decimal", {"decimal": ","}, [1234]),
        ("n;x\n1.5;1,2", "mixes decimal marks.*--text", {"text": "x"}, ["1,2"]),
        ("n,x\n1,EU\n2,NA", "two-letter.*--na", {"na": ""}, ["EU", "NA"]),
        ("n,x\n1,2\n3\n4,5", "Line 3 has 1 cell.*--pad-rows", {"pad_rows": True}, [2, None, 5]),
        ("n,x\na,2\nb,3\nTotal,5", "summary.*--last-row", {"last_row": 3}, [2, 3]),
        ("x,5\n1,2", "looks like data.*--header-row", {"header_row": 1}, [1]),
        ("n,x,y\na,ND,BLQ\nb,2,3", "case or part", {"na": ["ND", "BLQ"]}, [None, 2]),
        ("n,x\na,pending\nb,2\nc,3", "a case or part of the header", {"first_row": 3}, [2, 3]),
    ],
)
def test_read_table_rejects_ambiguous_file_without_option(read, content, message, remedy, expected):
    with pytest.raises(DataError, match=message):
        read(content)
    assert get_values(read(content, **remedy)["x"]) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ('a,b\n1,"open\n2,x\n', "line 2 opens a quote"),
        ("a,b\n1,2\n3,4,5\n6,7", "Line 3 has 3 cells"),
        ("id,dose\n1,2,5\n2,3,5", "Line 2 has 3 cells"),
        ('"a","b"\n1,"EU"\n2,"NA"', "two-letter"),
        ("a,b\n1,2\n3,4\na,b\n5,6", "'a' in column 'a', line 4"),
    ],
)
def test_read_table_rejects_malformed_file(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_read_table_reports_invalid_cell_outside_sample(column):
    with pytest.warns(UserWarning, match=r"'<5'.*line 5003"):
        column(["1.5"] * 5001 + ["<5"] + ["2"] * 5000)


def test_read_table_applies_na_option(read):
    content = "a,b,c\n0,0.0,NA\nNA,-99,None\n1,2,?"
    assert to_cells(read(content, na=[0, "None"])) == {
        "a": [None, None, 1],
        "b": [None, -99, 2],
        "c": ["NA", None, "?"],
    }
    assert to_cells(read(content, na={"b": [-99]})) == {
        "a": [0, None, 1],
        "b": [0, None, 2],
        "c": [None, "None", None],
    }


def test_read_table_keeps_quoted_tokens_only_if_file_has_bare_na(read):
    content = 'a,b\n1,""\n2,"NA"\n3,\n4,"x,"",y"\n'
    assert get_values(read(content).b) == [None, None, None, 'x,",y']
    assert get_values(read(content + "5,NA").b) == ["", "NA", None, 'x,",y', None]


@pytest.mark.parametrize("header", ['""\tx\ty', "x\ty"])
def test_read_table_reads_row_names_as_text(read, header):
    expected = {"column_1": ["1", "2"], "x": [5, 6], "y": [7, 8]}
    assert to_cells(read(f'{header}\n"1"\t5\t7\n"2"\t6\t8')) == expected


def test_read_table_handles_small_and_unnamed_tables(read):
    assert to_cells(read("x\n1,5\n\n2,5\n\n")) == {"x": [1.5, None, 2.5]}
    assert to_cells(read("full name\nAnn Lee\nBo Li")) == {"full name": ["Ann Lee", "Bo Li"]}
    assert to_cells(read("1,a\n2,b", header_row=0)) == {"column_1": [1, 2], "column_2": ["a", "b"]}
    assert list(read("land,2019,2020\na,1,2")) == ["land", "2019", "2020"]
    assert list(read("a,a,,b\n1,2,3,4")) == ["a", "a", "column_3", "b"]
    assert list(read("a,b,,\n1,2,3,4\n5,6,7,8", header_row=1)) == ["a", "b", "column_3", "column_4"]
    assert list(read("a,b,,c\nNA,NA,x,NA\n1,2,y,4")) == ["a", "b", "column_3", "c"]
    assert len(read("a,b\nNA,NA\n1,2")) == 2


@pytest.mark.parametrize(
    ("read_options", "message"),
    [
        ({"na": {"agee": [0]}}, "Did you mean 'age'"),
        ({"text": ["dos"]}, "Did you mean 'dose'"),
        ({"decimals": ","}, "Did you mean 'decimal'"),
        ({"decimal": ";"}, "--decimal"),
        ({"sep": "::"}, "--sep"),
        ({"encoding": "klingon"}, "--encoding"),
        ({"header_row": -1}, "--header-row"),
        ({"date_format": "%Q"}, "--date-format"),
        ({"sheet": 1}, "does not apply"),
    ],
)
def test_read_table_rejects_invalid_options(read, read_options, message):
    with pytest.raises(ParameterError, match=message):
        read(BASIC_CSV, **read_options)


def test_read_table_enforces_size_limits(read, monkeypatch):
    monkeypatch.setattr(options, "MAX_CELLS", 11)
    with pytest.raises(LimitError, match="11 cells"):
        read(BASIC_CSV)
    monkeypatch.setattr(options, "MAX_BYTES", 10)
    with pytest.raises(LimitError, match="bytes"):
        read(BASIC_CSV)


@given(st.text('ab01,;."\n\r\t -NA%/', max_size=40))
def test_read_table_returns_frame_or_data_error_for_any_text(read, content):
    try:
        frame = read("h,k\n" + content)
    except DataError as error:
        assert str(error).startswith("table.csv: ")
    else:
        assert frame.size


def test_read_table_reads_oly12(shared_file):
    frame = read_table(shared_file("oly12.csv"))
    assert (len(frame.isna().drop_duplicates()), len(frame.dropna())) == (8, 3648)
    assert (frame.DOB.dtype.kind, (frame.PlaceOB == "").sum()) == ("M", 2690)


def test_read_table_reads_howell(shared_file):
    frame = read_table(shared_file("howell.csv"), na={"BRR": [0]})
    expected = pd.read_csv(shared_file("howell.csv"))
    assert_frame_equal(frame, expected.assign(BRR=expected.BRR.astype("Int64").replace(0, pd.NA)))


def test_read_table_reads_cervical(shared_file):
    path = shared_file("risk_factors_cervical_cancer.csv")
    expected = pd.read_csv(path, na_values="?")
    assert_frame_equal(read_table(path), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("canonical", "variant"),
    [
        ("male", "MALE"),
        ("no", "No"),
        ("male", "male."),
        ("male", "ｍａｌｅ"),
        ("non smoker", "Non  smoker"),
        ("caf\xe9", "cafe\u0301"),
    ],
)
def test_read_table_merges_category_variants(column, canonical, variant):
    texts = [variant, canonical, "other", canonical, "other", canonical]
    with pytest.warns(UserWarning, match=f"'x' has {variant!r}, read as {canonical!r}"):
        assert column(texts).tolist() == [canonical, *texts[1:]]
    assert column(texts, text=["x"]).tolist() == texts


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("texts", [["AA", "Aa", "aa"] * 2, ["ab12", "AB12", "cd34"]])
def test_read_table_keeps_case_of_genotypes_and_identifiers(column, texts):
    assert column(texts).tolist() == texts


def test_read_table_warns_of_short_codes_differing_in_case(column):
    with pytest.warns(UserWarning, match="'Co', 'CO' differ only in letter case"):
        assert column(["Co", "CO"] * 2).tolist() == ["Co", "CO"] * 2


@pytest.mark.parametrize(
    ("texts", "message", "remedy", "expected"),
    [
        (["2", "<5", "4"], "'<5' in column 'x', line 3.*--text", {"na": "<5"}, [2, None, 4]),
        (["12a", "12", "4"], "'12a'.*line 2.*--na", {"na": ["12a"]}, [None, 12, 4]),
        (["7", "0x1F"], "'0x1F'", {"text": ["x"]}, ["7", "0x1F"]),
        (["5%", "0.07"], "units differ", {"text": "x"}, ["5%", "0.07"]),
        (["01/02/2024"], "day or the month", {"date_format": "%d/%m/%Y"}, ["2024-02-01"]),
        (["28-Mar-24"], "two digits.*%d-%b-%y", {"date_format": "%d-%b-%y"}, ["2024-03-28"]),
        (["2024-02-30", "2024-02-01"], "not a date", {"na": "2024-02-30"}, [None, "2024-02-01"]),
    ],
)
def test_read_table_keeps_unparsable_column_as_text(read, texts, message, remedy, expected):
    content = "n\tx\n" + "".join(f"7\t{cell}\n" for cell in texts)
    with pytest.warns(UserWarning, match=f"Read as text.*{message}"):
        frame = read(content)
    assert to_cells(frame) == {"n": [7] * len(texts), "x": texts}
    assert list(frame.attrs["unparsed"]) == ["x"]
    reread = read(content, **remedy)
    parsed = reread.x.dt.strftime("%Y-%m-%d") if reread.x.dtype.kind == "M" else reread.x
    assert (get_values(parsed), reread.attrs) == (expected, {})


@pytest.mark.parametrize("word", ["None", "none", "NIL", "-", "–"])
def test_read_table_rejects_token_that_may_mean_zero(column, word):
    texts = [word, "2", word, "3", "1"]
    with pytest.raises(DataError, match=r"line 2, may mean zero.*--zero.*--na"):
        column(texts)
    assert (column(texts, zero=word).dtype, get_values(column(texts, zero={"x": [word]}))) == (
        "int64",
        [0, 2, 0, 3, 1],
    )
    assert get_values(column(texts, na=word)) == [None, 2, None, 3, 1]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["171.5", "None", "158.0"], [171.5, None, 158]),
        (["0", "-", "2"], [0, None, 2]),
        (["None", "Mild", "None"], ["None", "Mild", "None"]),
    ],
)
def test_read_table_accepts_token_that_cannot_mean_zero(column, texts, expected):
    assert get_values(column(texts)) == expected


def test_read_source_counts_missing_tokens(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,?\n?,None\nNA,\nunknown,x\n")
    with pytest.warns(UserWarning, match=r"'\?' \(2\), 'NA' \(1\), 'unknown' \(1\)\.$"):
        assert read_source(tmp_path / "t.csv").missing_tokens == {"?": 2, "NA": 1, "unknown": 1}


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["да", "нет"]),
        ("cp1250", ["Łódź", "Plzeň"]),
        ("cp1252", ["Tromsø", "España"]),
        ("shift_jis", ["男", "女"]),
    ],
)
@pytest.mark.parametrize("rows_before", [0, 60_000])
def test_read_table_requires_encoding_for_code_page(read, encoding, words, rows_before):
    content = ("n,x\n" + "1,a\n" * rows_before + "2,{}\n3,{}\n".format(*words)).encode(encoding)
    with pytest.raises(DataError, match="encoding='cp1252'"):
        read(content)
    assert read(content, encoding=encoding).x.tolist()[-2:] == words


@pytest.mark.parametrize("name", ["BMI", "é", "a\x0bb"])
def test_read_table_reads_unicode_with_any_first_bytes(read, name):
    assert to_cells(read(f"{name},b\n1,2\n")) == {name: [1], "b": [2]}


CASES = "name,age,dose\nAnn,30,1.5\nBo,41,2.5\nCy,62,2.25\n"


@pytest.mark.parametrize(
    "tail",
    [
        "Mean,44.3,2.08\nSD,16.3,0.52\n",
        "Mean,44,2.1\n",
        ",,\nOverall,44,\n",
        "Mean value,44.3,2.08\nSD,16.3,0.52\nMissing,0,0\n",
        "Summe,133,6.25\n",
        "Mean (SD),44.3 (16.3),2.1 (0.5)\n",
        "N,3,3\nMin,30,1.5\nMax,62,2.5\n",
        ",133,6.25\n",
        "Yhteensä,133,6.25\n",
    ],
)
def test_read_table_rejects_summary_rows(read, tail):
    with pytest.raises(DataError, match=r"summary.*--last-row\): 4 "):
        read(CASES + tail)
    assert read(CASES + tail, last_row=4).age.tolist() == [30, 41, 62]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        CASES + "Mean,25,3.5\n",
        CASES + "Max,70,1.0\n",
        "name,age\nAnn,30\nBo,33\nMax,50\nMin,21\n",
        "id,age\nN 1,30\nN 2,33\nSE 1,50\nSE 2,3\n",
        CASES + "SD,55,1.75\n",
        "id,rating,age\n1,Good,30\n2,Poor,41\n3,Good,62\n4,Average,50\n",
        "kind,n\nTotal,1\nPartial,2\nPartial,4\nTotal,7\n",
        "name,town\nAnn,Oslo\nBo,Rome\nCy,Bern\nDi,Graz\n",
        "name,a,b\nAnn,NA,NA\nBo,1,2\nCy,3,4\nDi,5,7\n",
        "arm,result\nA,Response\nB,Stable\nA,Stable\nB,Stable\n",
    ],
)
def test_read_table_keeps_ordinary_first_and_last_rows(read, content):
    assert len(read(content)) == 4


@pytest.mark.parametrize("index", [1, 2, 4])
def test_read_table_keeps_blank_case(read, index):
    lines = ["x,y", "1,5", "2,6", "4,9"]
    lines.insert(index, ",")
    with pytest.warns(UserWarning, match=rf"1 blank line \({index + 1}\)"):
        frame = read("\n".join(lines) + "\n")
    assert frame.isna().all(axis=1).tolist() == [row == index for row in range(1, 5)]


@pytest.mark.filterwarnings("ignore:.*part of the header")
@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("id,h,w\n,,$", ["id", "h", "w"]),
        ("id,h,w\n,cm,kg", ["id", "h", "w"]),
        ("id,h,w\n-,(1-5),10^9/L", ["id", "h", "w"]),
        ("id,Q1,Q2\nRespondent,How tall are you?,Your weight", ["id", "Q1", "Q2"]),
        ('id,Q1,Q2\nWho,Height,Weight\n"{""ImportId"":""a""}",{},{ }', ["id", "Q1", "Q2"]),
        ("id,Q1,Q2\n,Response,Response", ["id", "Q1", "Q2"]),
        ("id,Visit 1,Visit 1\n,sbp,dbp", ["id", "Visit 1 sbp", "Visit 1 dbp"]),
        ("id,Visit 1,\n,sbp,dbp", ["id", "sbp", "dbp"]),
        ("id,Age?,Fruit?\n,Open-Ended Response,Count", ["id", "Age?", "Fruit?"]),
        (",Body,\nid,h,w", ["id", "h", "w"]),
    ],
)
def test_read_table_reads_multirow_header(read, header, names):
    frame = read(f"{header}\n1,170,60\n2,180,75\n3,165,58\n")
    assert (list(frame), frame.iloc[:, 1].tolist()) == (names, [170, 180, 165])


def test_read_table_joins_checkbox_options_to_questions(read):
    with pytest.warns(UserWarning, match="Line 2 was read as part of the header"):
        frame = read("id,Age?,Fruit?,\n,Open-Ended Response,Fig,Pear\n1,30,Fig,\n2,40,,Pear\n")
    assert to_cells(frame) == {
        "id": [1, 2],
        "Age?": [30, 40],
        "Fruit? Fig": ["Fig", None],
        "Fruit? Pear": [None, "Pear"],
    }


def test_read_table_rejects_unlabelled_row_of_means(tmp_path):
    (tmp_path / "t.csv").write_text("id,a,b\nP1,1,10\nP2,2,30\nP3,4,20\nP4,4,25\n,2.8,21.2\n")
    with pytest.raises(DataError, match="holds each column's mean"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("row_count", [6, 40])
def test_write_table_passes_through_r_row_names(tmp_path, row_count):
    rows = [f'"{i}",{"NA" if i == 2 else i * 7 % 5},"{"ab"[i % 2]}"' for i in range(1, row_count)]
    content = "\n".join(['"","x","arm"', *rows, ""])
    (tmp_path / "in.csv").write_text(content)
    source = read_source(tmp_path / "in.csv")
    assert list(source.frame) == ["column_1", "x", "arm"]
    imputation = pbi.impute(source.frame, "mode")
    assert any("identifiers" in note and "'column_1'" in note for note in imputation.notes)
    pbi.write_table(source.frame, tmp_path / "out.csv", like=source)
    assert (tmp_path / "out.csv").read_text() == content


@given(st.lists(st.sampled_from([None, "", "NA", "?", 'a,"NA",b', '"', "x\ny"]), min_size=1))
def test_read_table_distinguishes_quoted_tokens_from_bare_na(read, texts):
    fields = ["NA" if text is None else '"{}"'.format(text.replace('"', '""')) for text in texts]
    rows = "".join(f'"{i}",NA,{field},{i}\n' for i, field in enumerate(fields))
    assert get_values(read('"","x","text","n"\n' + rows)["text"]) == texts


QUALTRICS_HEADERS = {
    "legacy": "V1,V2,Q1,Q2\nResponseID,Finished,Age,Rate it",
    "two rows": "ResponseId,Finished,Q1,Q2\nResponse ID,Finished,Age,Rate it",
    "single quotes": "ResponseID,Finished,Q1,Q2\nResponseID,Finished,Age,Rate it\n"
    + ",".join(["{'ImportId': 'id'}"] * 4),
    "numeric question": 'ResponseId,Finished,Q1,2\nAntwort-ID,Beendet,"Alter\nin Jahren",5\n'
    + ",".join(['"{""ImportId"":""id""}"'] * 4),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [1, 2, 30])
@pytest.mark.parametrize("version", QUALTRICS_HEADERS)
def test_read_table_skips_qualtrics_header_rows(read, version, row_count):
    rows = "".join(f"R_{i}x,1,{20 + i},{1 + i % 5}\n" for i in range(row_count))
    frame = read(f"{QUALTRICS_HEADERS[version]}\n{rows}")
    assert frame["Q1"].tolist() == list(range(20, 20 + row_count))


def test_read_table_advises_first_row_below_every_header_row(read):
    with pytest.raises(DataError, match=r"2 if it is a case, or else 4\."):
        read("n,x\na,pending\nb,later\nc,2\nd,3\ne,4\n")


@pytest.mark.parametrize("title", ["Trial,final", "Trial,final,,", "Exported,2024-01-05,,"])
@pytest.mark.parametrize("names", ["id,x,x,y", "x,x,id,y", "x,id,y,x"])
def test_read_table_skips_two_cell_title_above_repeated_name(read, title, names):
    assert list(read(f"{title}\n{names}\n1,2,3,4\n5,6,7,9\n")) == names.split(",")
