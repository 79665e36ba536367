"""`impute` changes nothing in a file but its missing values."""

import gzip
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from support import to_cells

import pybridge_impute as pbi

SURVEY = pd.DataFrame(
    {
        "pain": [1, 2, 3, np.nan],
        "arm": [1, 3, 3, np.nan],
        "day": [date(2020, 1, 2), None, date(2020, 1, 3), date(2020, 1, 4)],
        "at": [time(1, 30)] * 4,
    }
)
LABELS = {"pain": {1: "none", 5: "worst"}, "arm": {1: "a", 2: "unused", 3: "c"}}


def write_spss():
    pyreadstat.write_sav(
        SURVEY.assign(died=[0, 1, 8, 9], sex=["M", "F", "M", ""], dose=[0.5, 2, 2, np.nan]),
        "in.sav",
        variable_value_labels=LABELS
        | {"died": {0: "no", 1: "yes", 8: "lost"}, "sex": {"M": "man", "F": "woman"}}
        | {"dose": {0.5: "half", 2: "double"}},
        missing_ranges={"died": [8, 9]},
        variable_measure={"pain": "ordinal"},
    )


def write_stata():
    pyreadstat.write_dta(
        SURVEY.assign(died=pd.Series([0, 1, "a", "b"], dtype=object)),
        "in.dta",
        variable_value_labels=LABELS | {"died": {0: "no", 1: "yes", "a": "lost"}},
        missing_user_values={"died": ["a", "b"]},
    )


@pytest.mark.parametrize(("kind", "write"), [("sav", write_spss), ("dta", write_stata)])
def test_impute_keeps_statfile_metadata(run, kind, write):
    write()
    run(f"impute in.{kind} --method median --never-impute died -o out.{kind}")
    read = getattr(pyreadstat, f"read_{kind}")
    (before, old), (after, new) = (read(f"{n}.{kind}", user_missing=True) for n in ("in", "out"))
    expected = to_cells(before)
    for name, value in {"pain": 2, "arm": 3, "sex": "M", "dose": 2}.items():
        expected.get(name, [None])[-1] = value
    assert to_cells(after) == expected
    assert new.variable_value_labels == old.variable_value_labels
    assert new.original_variable_types == old.original_variable_types
    assert new.missing_ranges == old.missing_ranges
    assert new.variable_measure["pain"] == old.variable_measure["pain"]

    pbi.write_table(pbi.read_table(f"in.{kind}")[::-1], f"moved.{kind}", like=f"in.{kind}")
    assert to_cells(read(f"moved.{kind}", user_missing=True)[0])["died"] == [None, None, 1, 0]


@pytest.mark.parametrize("kind", ["dta", "rds"])
def test_impute_converts_spss_to_other_formats(run, kind):
    write_spss()
    run(f"impute in.sav --method mode -o out.{kind}")
    table = pbi.read_table(f"out.{kind}")
    assert table.sex.tolist() == ["man", "woman", "man", "man"]
    assert table.dose.tolist() == ["half", "double", "double", "double"]
    assert str(table["at"][0]) == "01:30:00"


def test_impute_keeps_workbook_cell_types_and_formats(run):
    rows = [("version", "share", "at", "took", "ward", "died", "dose")]
    rows += [
        (version, fraction, time(3, 5), timedelta(hours=30), ward, died, dose)
        for version, fraction, ward, died, dose in [
            ("1.10", 0.25, "a", 1, "5%"),
            ("1.1", 0.75, 3, -99, None),
            ("2.0", None, "b", -98, "8%"),
        ]
    ]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell in book.active["B"][1:3]:
        cell.number_format = "0%"
    book.save("in.xlsx")
    run("impute in.xlsx --method mean --never-impute died --na=-99 --na=-98 -o out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    book.active["B4"], book.active["G3"] = 0.5, "6.5%"
    assert list(sheet.values) == list(book.active.values)
    assert {cell.number_format for cell in sheet["B"][1:]} == {"0%"}


def test_impute_keeps_parquet_decimal_precision(run):
    ids = [Decimal(10**19 + 1), Decimal(10**19 + 2)]
    pd.DataFrame({"id": ids, "x": [Decimal("1.10"), None]}).to_parquet("in.parquet")
    run("impute in.parquet --method mean -o out.parquet")
    assert to_cells(pd.read_parquet("out.parquet")) == {"id": ids, "x": [1.1, 1.1]}


@pytest.mark.parametrize(
    ("line", "message"),
    [("impute in.csv -o out.sav", "cannot hold"), ("pool in.csv --formula y~z", "names 'z'")],
)
def test_main_validates_output_and_formula_before_imputing(run, monkeypatch, line, message):
    pd.DataFrame({"a b": [1, 2, 3, 5], "y": [1, None, 4, 2]}).to_csv("in.csv", index=False)
    monkeypatch.setenv("PYBRIDGE_IMPUTE_HOURS", "0")  # Imputing would give another error.
    assert message in run(line, 1).err


SPACED = "".join(f"p{n},{n % 2 * 2}.5\n" + (",\n" if n == 3 else "") for n in range(10))


@pytest.mark.parametrize(
    ("text", "encoding", "options"),
    [
        ("город,x\nОмск,1.5\nТверь,{}\nОмск,1.5\n", "cp1251", "--encoding cp1251"),
        ("性別,x\n男,1.5\n女,{}\n男,1.5\n", "shift_jis", "--encoding shift_jis"),
        ("é,x\na,1.5\nb,{}\na,1.5\n", "utf-16", ""),
        ("é,x\na,1.5\nb,{}\na,1.5\n", "utf-8-sig", "--encoding utf-8"),
        ("x,y\n1.5,1.5\n{0},{0}\n1.5,1.5\n", "utf-8", ""),
        ("id,x\n" + SPACED + "p10,{}\n", "utf-8", ""),
        ("id,h,w\n,m,kg\n1,1.5,60\n2,{},70\n3,1.5,80\n", "utf-8", ""),
        (",Visit 1,,Visit 2,\nid,a,b,a,b\n1,1.5,2,3,4\n2,{},3,4,5\n3,1.5,1,1,1\n", "utf-8", ""),
        ("lot,day,x\n12,01/02/24,1.5\n12a,03/04/24,{}\n13,05/06/24,1.5\n", "utf-8", ""),
    ],
)
def test_impute_changes_only_imputed_cells(run, text, encoding, options):
    Path("in.csv").write_bytes(text.format("").encode(encoding))
    run(f"impute in.csv --method mean -o out.csv {options}")
    assert Path("out.csv").read_bytes() == text.format("1.5").encode(encoding)


def test_impute_keeps_dialect_and_counts_tokens_of_compressed_file(run):
    Path("in.csv.gz").write_bytes(gzip.compress(b"a;b\n1,5;NA\nNA;2,5\n"))
    assert "'NA' (2)" in run("impute in.csv.gz --method mean").out
    assert Path("in_mean.csv").read_text() == "a;b\n1,5;2,5\n1,5;2,5\n"


def test_impute_keeps_two_header_rows_of_workbook(run):
    book = openpyxl.Workbook()
    rows = [("id", "Visit 1", None, "Visit 2", None), (None, "sbp", "dbp", "sbp", "dbp")]
    for row in *rows, (1, 120, 80, 130, 85), (2, 110, 70, None, 75):
        book.active.append(row)
    for block in "A1:A2", "B1:C1", "D1:E1":
        book.active.merge_cells(block)
    book.save("in.xlsx")
    run("impute in.xlsx --method mean -o out.xlsx")
    assert to_cells(pbi.read_table("out.xlsx")) == {
        "id": [1, 2],
        "Visit 1 sbp": [120, 110],
        "Visit 1 dbp": [80, 70],
        "Visit 2 sbp": [130, 130],
        "Visit 2 dbp": [85, 75],
    }
    assert next(openpyxl.load_workbook("out.xlsx").active.values) == rows[0]


@pytest.mark.parametrize(
    ("code", "message", "option", "expected"),
    [
        ("-99", "usual code", "--na item=-99", 3),
        ("-99", "usual code", "--real-values item=-99", -17.4),
        ("-99", "usual code", "--real-values=-99", -17.4),
        ("none", "may mean zero", "--na item=none", 3),
        ("none", "may mean zero", "--zero item=none", 2.4),
    ],
)
def test_impute_rejects_ambiguous_code_without_option(run, code, message, option, expected):
    items = [*["1.0", "2", "3", "4", "5", "2", "3", "4"], code, code, ""]
    Path("in.csv").write_text("item,arm\n" + "".join(f"{item},a\n" for item in items))
    assert message in " ".join(run("impute in.csv --method mean", 1).err.split())
    run(f"impute in.csv --method mean -o out.csv {option}")
    last = Path("out.csv").read_text().split()[-1]
    assert float(last.removesuffix(",a")) == pytest.approx(expected)


def test_impute_skips_unparsable_column(run):
    text = "crp,x\n" + "<5,1.5\n7,2.5\n9,3.5\n" * 4 + ",{}\n"
    Path("in.csv").write_text(text.format("") + "7,2.5\n")
    run("impute in.csv --method median --never-impute x -o out.csv")
    assert Path("out.csv").read_text() == Path("in.csv").read_text()
    assert "'<5'" in run("pool in.csv --formula x~crp --engine python", 1).err.partition("rror")[2]


@pytest.mark.parametrize(("suffix", "sep"), [("txt", "\t"), ("dat", " "), ("psv", "|")])
def test_impute_keeps_suffix_and_separator(run, suffix, sep):
    Path(f"in.{suffix}").write_text("a,b,c\n1,2,7\nNA,4,1\n3,5,2\n".replace(",", sep))
    run(f"impute in.{suffix} --method median")
    expected = "a,b,c\n1,2,7\n2,4,1\n3,5,2\n".replace(",", sep)
    assert Path(f"in_median.{suffix}").read_text() == expected


def test_pool_escapes_formula_in_term(run):
    table = pbi.load_dataset("airquality")[["Ozone", "Wind"]].rename(columns={"Wind": "=1+1"})
    pbi.write_table(table, "in.csv")
    run("pool in.csv --formula Ozone~. -m 2 --seed 1 -o pooled.csv")
    assert pd.read_csv("pooled.csv").iloc[:, 0].tolist() == ["(Intercept)", "'=1+1"]
