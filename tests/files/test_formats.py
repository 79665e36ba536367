import gzip
from datetime import date
from zipfile import ZipFile

import openpyxl
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlwt
from support import evaluate_rscript, to_cells

from pybridge_impute.errors import DataError, LimitError, ParameterError
from pybridge_impute.files import load_dataset, options, read_table, write_table
from pybridge_impute.files.workbook import read_other_workbook

pytestmark = pytest.mark.filterwarnings("ignore:Read as missing")


def build_workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_read_table_handles_workbook_title_and_merged_cells(tmp_path):
    rows = [["Trial"], [], ["id", "arm", "dose", "day"], [7, "A", 1.234, date(2024, 2, 1)]]
    book = build_workbook(notes=[["Read me"]], data=[*rows, [8, None, "#N/A"], [9, "B", " 2.5 "]])
    book["data"].merge_cells("B4:B5")
    book["data"]["A4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert to_cells(read_table(tmp_path / "t.xlsx")) == {
        "id": ["007", "8", "9"],
        "arm": ["A", "A", "B"],
        "dose": [1.234, None, 2.5],
        "day": [pd.Timestamp("2024-02-01"), None, None],
    }


def test_read_table_keeps_sheet_numbers_despite_decimal_comma_text(tmp_path):
    build_workbook(data=[["a", "b"], [1.234, "2,5"]]).save(tmp_path / "t.xlsx")
    with pytest.warns(UserWarning, match=r"'2,5'.*--decimal"):
        assert to_cells(read_table(tmp_path / "t.xlsx")) == {"a": [1.234], "b": ["2,5"]}
    assert to_cells(read_table(tmp_path / "t.xlsx", decimal=",")) == {"a": [1.234], "b": [2.5]}


def test_read_table_closes_workbook(tmp_path, no_garbage_collection):
    path = tmp_path / "t.xlsx"
    build_workbook(one=[["a", "b"], [1, "=A2"], [3, 4]], two=[["a"], [1]]).save(path)
    # The traceback keeps the readers of both sheets alive.
    with pytest.raises(DataError, match="formula") as error:
        read_table(path, sheet="one")
    assert error.traceback
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_read_table_selects_sheet_and_rejects_unevaluated_formula(tmp_path):
    path = tmp_path / "t.xlsx"
    build_workbook(one=[["a", "b"], [1, 2]], two=[["a", "b"], [1, "=A2"]]).save(path)
    with pytest.raises(DataError, match=r"'one', 'two'.*--sheet"):
        read_table(path)
    with pytest.raises(DataError, match="B2 holds a formula with no saved result"):
        read_table(path, sheet="two")
    with pytest.raises(ParameterError, match="Did you mean 'one'"):
        read_table(path, sheet="ones")
    assert to_cells(read_table(path, sheet=2)) == {"a": [1], "b": [2]}


def test_write_table_stores_workbook_text_as_strings(tmp_path):
    write_table(pd.DataFrame({"=A1": ["=1+1", "#N/A", "007", 2**60]}), tmp_path / "t.xlsx")
    column = openpyxl.load_workbook(tmp_path / "t.xlsx").active["A"]
    assert [cell.value for cell in column] == ["=A1", "=1+1", "#N/A", "007", str(2**60)]
    assert {cell.data_type for cell in column} == {"s"}


def test_read_table_keeps_types_of_non_pandas_parquet(tmp_path):
    table = {"id": [2**60 + 1, None], "ok": [True, None], "day": [date(2024, 2, 1), None]}
    pq.write_table(pa.table(table | {"n": [-99, 1]}), tmp_path / "t.parquet")
    frame = read_table(tmp_path / "t.parquet", na={"n": [-99]})
    assert [dtype.kind for dtype in frame.dtypes] == list("ibMi")
    assert to_cells(frame[["id", "n"]]) == {"id": [2**60 + 1, None], "n": [None, 1]}


def test_read_table_applies_spss_labels_and_missing_codes(tmp_path):
    path, out = tmp_path / "t.sav", tmp_path / "out.sav"
    pyreadstat.write_sav(
        pd.DataFrame({"arm": [5.0, 0, 9], "pain": [0.0, 4, 99]}),
        str(path),
        column_labels=["Study arm", None],
        variable_value_labels={"arm": {0: "sham", 5: "drug", 9: "refused"}, "pain": {0: "none"}},
        missing_ranges={"arm": [9], "pain": [{"lo": 90, "hi": 99}]},
    )
    frame = read_table(path)
    assert to_cells(frame) == {"arm": ["drug", "sham", None], "pain": [0, 4, None]}
    assert list(frame.arm.cat.categories) == ["sham", "drug"]
    write_table([frame.ffill()], out, like=path)
    written, meta = pyreadstat.read_sav(str(out))
    assert to_cells(written) == {"imp_": [1, 1, 1], "arm": [5, 0, 0], "pain": [0, 4, 4]}
    assert meta.column_names_to_labels["arm"] == "Study arm"


def test_read_table_reads_sas_transport(tmp_path):
    table = pd.DataFrame({"x": [1.5, None], "s": ["", "a"]})
    pyreadstat.write_xport(table, str(tmp_path / "t.xpt"))
    assert to_cells(read_table(tmp_path / "t.xpt")) == {"x": [1.5, None], "s": [None, "a"]}


def test_read_table_reads_files_saved_by_r(tmp_path):
    code = """
    setwd(directory)
    trial <- data.frame(arm = factor(c("b", NA), c("b", "a")), row.names = c("p", "q"))
    trial$sex <- structure(c(2, 9), labels = c(m = 1, f = 2), na_values = 9,
                           class = c("haven_labelled_spss", "haven_labelled"))
    k <- 1
    save(trial, k, file = "one.RData")
    save(trial, cars, file = "two.rda")
    saveRDS(k, "number.rds")
    write.table(airquality, "air.txt")
    write.csv2(airquality, "air.csv", row.names = FALSE)
    setwd(home)
    result <- airquality
    """
    air = evaluate_rscript("home <- getwd()\n" + code, directory=str(tmp_path))
    trial = read_table(tmp_path / "one.RData")
    assert to_cells(trial) == {"arm": ["b", None], "sex": ["f", None]}
    assert list(trial.arm.cat.categories) == ["b", "a"]
    write_table(trial, tmp_path / "again.rds")
    assert list(read_table(tmp_path / "again.rds").index) == ["p", "q"]
    assert read_table(tmp_path / "two.rda", sheet="cars").shape == (50, 2)
    for name, message in ("two.rda", "more than one data frame"), ("number.rds", "no data frame"):
        with pytest.raises(DataError, match=message):
            read_table(tmp_path / name)
    assert to_cells(read_table(tmp_path / "air.csv")) == air
    assert to_cells(read_table(tmp_path / "air.txt").iloc[:, 1:]) == air
    assert to_cells(load_dataset("airquality")) == air


@pytest.mark.parametrize(
    "suffix",
    [
        "xlsx",
        "parquet",
        "rds",
        "rda",
        "sav",
        "dta",
        "sas7bdat",
        "doc",
        "xls",
        "ods",
        "feather",
        "csv.gz",
        "zip",
    ],
)
def test_read_table_rejects_content_that_mismatches_suffix(tmp_path, suffix):
    (tmp_path / f"t.{suffix}").write_text("a,b\n1,2\n")
    with pytest.raises(DataError, match=f"t.{suffix}"):
        read_table(tmp_path / f"t.{suffix}")


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mice::nhanes2", (25, 4)), ("VIM::sleep", (62, 10)), ("pbc", (418, 20)), ("lung", (228, 10))],
)
def test_load_dataset_returns_expected_shape(name, shape):
    assert load_dataset(name).shape == shape


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sleep", "ambiguous.*'datasets::sleep', 'VIM::sleep'"),
        ("airqality", "Did you mean 'airquality'"),
        ("VIM::nhanes2", "Did you mean 'mice::nhanes2'"),
        ("nowhere::airquality", "'datasets::airquality'"),
        ("Nile", "not a table"),
    ],
)
def test_load_dataset_rejects_invalid_name(name, message):
    with pytest.raises(ParameterError, match=message):
        load_dataset(name)


SMALL = pd.DataFrame(
    {
        "n": pd.array([1, None, 3], dtype="Int64"),
        "x": [0.1, 2.0, None],
        "s": ["007", "é", None],
        "day": pd.to_datetime(["2024-02-01", None, "1999-12-31"]),
    }
)


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "ods", "feather"])
def test_read_table_reads_compressed_ods_and_feather(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    if suffix == "feather":
        SMALL.to_feather(path)
    elif suffix == "ods":
        SMALL.to_excel(path, index=False, engine="odf")
    else:
        SMALL.to_csv(path, index=False)
    frame = read_table(path)
    assert (to_cells(frame), frame.n.dtype) == (to_cells(SMALL), "Int64")


def test_read_table_reads_xls(tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("data")
    sheet.write_merge(2, 3, 1, 1, "A")
    for row, index, value in (1, 1, "arm"), (1, 2, "n"), (2, 2, 4), (3, 2, 5):
        sheet.write(row, index, value)
    book.save(tmp_path / "t.xls")
    frame = read_table(tmp_path / "t.xls")
    assert (to_cells(frame), frame.n.dtype) == ({"arm": ["A", "A"], "n": [4, 5]}, "int64")


def test_read_table_rejects_merged_ods_rows(tmp_path):
    table = pd.DataFrame({"arm": ["A", "A"], "id": [1, 2], "x": [3, 4]})
    table.set_index(["arm", "id"]).to_excel(tmp_path / "t.ods", engine="odf")
    with pytest.raises(DataError, match="merged over rows"):
        read_table(tmp_path / "t.ods")


def test_read_table_selects_zip_member(tmp_path):
    with ZipFile(tmp_path / "t.zip", "w") as archive:
        for name in "README.txt", "__MACOSX/._a.csv", "data/a.csv":
            archive.writestr(name, "a,b\n1,2\n" if name == "data/a.csv" else "Read me")
    assert to_cells(read_table(tmp_path / "t.zip")) == {"a": [1], "b": [2]}
    with ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("b.tsv", "c\td\n3\t4\n")
    with pytest.raises(DataError, match=r"'data/a.csv', 'b.tsv'.*--sheet"):
        read_table(tmp_path / "t.zip")
    assert to_cells(read_table(tmp_path / "t.zip", sheet="b.tsv")) == {"c": [3], "d": [4]}


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.zip", "feather"])
def test_read_table_limits_decompressed_size(tmp_path, monkeypatch, suffix):
    table, path = pd.DataFrame({"x": [123456] * 10_000}), tmp_path / f"t.{suffix}"
    table.to_feather(path) if suffix == "feather" else table.to_csv(path, index=False)
    monkeypatch.setattr(options, "MAX_BYTES", 20_000)
    with pytest.raises(LimitError, match="unpacks to more than the limit of 20,000 bytes"):
        read_table(path)


def test_read_table_rejects_truncated_gzip(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 1000)[:-12])
    with pytest.raises(DataError, match="damaged"):
        read_table(tmp_path / "t.csv.gz")


def write_labelled(path, label):
    if path.suffix == ".rds":
        code = """
        labelled <- function(x, labels) structure(x, labels = labels, class = "haven_labelled")
        table <- data.frame(row.names = 1:3)
        table$smokes <- labelled(c(0, 1, 9), setNames(c(0, 1, 9), c("no", "yes", label)))
        table$age <- labelled(c(30, 98, 41), setNames(98, label))
        saveRDS(table, path)
        result <- 1
        """
        evaluate_rscript(code, path=str(path), label=label)
    else:
        getattr(pyreadstat, f"write_{path.suffix[1:]}")(
            pd.DataFrame({"smokes": [0, 1, 9], "age": [30, 98, 41]}),
            str(path),
            variable_value_labels={
                "smokes": {0: "no", 1: "yes", 9: label, 8: "Not asked"},
                "age": {98: label},
            },
        )


@pytest.mark.parametrize(
    ("suffix", "label"),
    [("sav", "Missing"), ("dta", "Don't know / refused"), ("sav", "9. N/A"), ("rds", "REFUSED")],
)
def test_read_table_rejects_undeclared_nonresponse_label(tmp_path, suffix, label):
    write_labelled(path := tmp_path / f"t.{suffix}", label)
    with pytest.raises(DataError, match=r"9 \(.*\) in 'smokes', 98 \(.*\) in 'age' say.*--na"):
        read_table(path)
    with pytest.raises(DataError, match=r"of 98 \(.*\) in 'age' say"):
        read_table(path, na=[9])
    for na in [label], [9, 98]:
        expected = {"smokes": ["no", "yes", None], "age": [30, None, 41]}
        assert to_cells(read_table(path, na=na)) == expected
    assert to_cells(read_table(path, na="")) == {
        "smokes": ["no", "yes", label],
        "age": [30, 98, 41],
    }


@pytest.mark.parametrize("label", ["None", "Missing teeth", "Refused surgery", "Other"])
def test_read_table_keeps_other_labels_as_values(tmp_path, label):
    write_labelled(tmp_path / "t.sav", label)
    assert read_table(tmp_path / "t.sav").smokes.tolist() == ["no", "yes", label]


@pytest.mark.parametrize(
    ("suffix", "display_format", "stored", "expected"),
    [
        ("dta", "%tdDD/NN/CCYY", 21916, "2020-01-02"),
        ("dta", "%-tdMon_dd,_CCYY", -1, "1959-12-31"),
        ("dta", "%dD_m_Y", 21916, "2020-01-02"),
        ("dta", "%tcCCYY.NN.DD_HH:MM", 90_000_000, "1960-01-02 01:00"),
        ("dta", "%tw", 53, "1961-01-08"),
        ("dta", "%tmCCYY-NN", -1, "1959-12-01"),
        ("dta", "%tq", 243, "2020-10-01"),
        ("dta", "%th", 3, "1961-07-01"),
        ("sav", "MOYR8", 13_797_216_000, "2020-01-01"),
        ("sav", "ADATE10", 13_797_216_000, "2020-01-01"),
    ],
)
def test_read_table_decodes_date_formats(tmp_path, suffix, display_format, stored, expected):
    source, copy = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    table = pd.DataFrame({"day": [stored, None], "n": [1, 2]})
    getattr(pyreadstat, f"write_{suffix}")(table, source, variable_format={"day": display_format})
    frame = read_table(source)
    assert to_cells(frame)["day"] == [pd.Timestamp(expected), None]
    write_table(frame, copy, like=source)
    raw, metadata = getattr(pyreadstat, f"read_{suffix}")(copy, disable_datetime_conversion=True)
    assert (raw.day[0], metadata.original_variable_types["day"]) == (stored, display_format)


def test_read_table_decodes_sas_date_format(tmp_path):
    table = pd.DataFrame({"day": [21916.0]})
    pyreadstat.write_xport(table, tmp_path / "t.xpt", variable_format={"day": "DDMMYYP10."})
    assert to_cells(read_table(tmp_path / "t.xpt")) == {"day": [pd.Timestamp("2020-01-02")]}


@pytest.mark.parametrize("location", ["value", "label"])
def test_read_table_names_encoding_for_sav_in_code_page(tmp_path, location):
    path, town = tmp_path / "t.sav", "MalmX C" if location == "value" else "Oslo"
    label = "MalmX C" if location == "label" else "Town"
    pyreadstat.write_sav(pd.DataFrame({"town": [town]}), path, column_labels=[label])
    path.write_bytes(path.read_bytes().replace(b"MalmX", "Malmö".encode("cp1252")))
    with pytest.raises(DataError, match=r"not in the encoding.*--encoding"):
        read_table(path)
    assert read_table(path, encoding="cp1252").town[0] == town.replace("X", "ö")


@pytest.mark.parametrize("style", [b"99", b""])
def test_read_table_ignores_undefined_xlsx_style(tmp_path, style):
    build_workbook(data=[["a", "b"], [1, 2.5]]).save(tmp_path / "in.xlsx")
    with ZipFile(tmp_path / "in.xlsx") as source, ZipFile(tmp_path / "t.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'r="B2"', b'r="B2" s="%s"' % style))
    assert to_cells(read_table(tmp_path / "t.xlsx")) == {"a": [1], "b": [2.5]}


def test_read_other_workbook_skips_chart_sheet(tmp_path):
    book = build_workbook(data=[["a", "b"], [1, 2.5]])
    book.create_chartsheet("chart", 0).add_chart(openpyxl.chart.BarChart())
    del book["Sheet"]
    book.save(tmp_path / "t.xlsx")  # No library writes xlsb.
    source = read_other_workbook(tmp_path / "t.xlsx", options.ReadOptions(sheet=1))
    assert to_cells(source.frame) == {"a": [1], "b": [2.5]}


def test_write_table_keeps_sav_label_and_notes(tmp_path):
    table = pd.DataFrame({"x": [1.5, 2.5]})
    pyreadstat.write_sav(table, tmp_path / "in.sav", file_label="Wave 2", note=["One", "Two"])
    write_table(table, tmp_path / "out.sav", like=tmp_path / "in.sav")
    _, metadata = pyreadstat.read_sav(tmp_path / "out.sav")
    assert (metadata.file_label, metadata.notes) == ("Wave 2", ["One", "Two"])


def test_load_dataset_names_missing_package():
    with pytest.raises(ParameterError, match="package 'absentpackage' is not installed"):
        load_dataset("absentpackage::survey")
