import csv
import pickle

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from support import make_correlated_table

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.report import builder
from pybridge_impute.report.page import build_table_view

TABLE = pd.DataFrame({"x": [1, 2]})


def make_report():
    return pbi.Report("Title", "Finding.")


def parse_html(built_report):
    return BeautifulSoup(built_report.html(), "html.parser")


def render_table(frame, **options):
    page = parse_html(make_report().table("t", frame, **options))
    return [[cell.text for cell in row(["th", "td"])] for row in page("tr")]


def test_report_shows_caution_and_finding_first():
    figure = pbi.plots.Figure.from_matplotlib("Picture", (1, 1), repr, ("Left out.",))
    built_report = pbi.Report("Title", ["One.", "Two."], subtitle="Sub", caution="Synthetic.")
    built_report.section("Part", "Opening.").text("More.").figure(figure).notes(
        ["Note."] * 2
    ).notes([])
    built_report.provenance(
        {"seed": 7, "unset": None, "versions": {"R": "4.5"}, "rate": [0.1, 0.2]}
    )
    assert built_report.finding == ("One.", "Two.")
    assert " ".join(parse_html(built_report).main.text.split()) == (
        "Caution. Synthetic. One. Two. Part Opening. More. Picture. Left out. Notes Note. "
        "Provenance seed7 versions R4.5 rate0.1, 0.2"
    )


def test_include_adds_section_and_keeps_tables():
    inner = pbi.Report("Inner", "Found.", caution="Stand-in.").section("Deep").table("T", TABLE * 2)
    outer = make_report().table("t", TABLE).include(inner)
    assert {name: table.x[0] for name, table in outer.tables.items()} == {"t": 1, "T_2": 2}
    page = parse_html(outer)
    assert [(h.name, h.text) for h in page(["h2", "h3"])] == [("h2", "Inner"), ("h3", "Deep")]
    assert "Stand-in." in page.select_one(".caution").text
    assert [link["href"] for link in page("a")] == ["t.csv", "T_2.csv"]
    assert list(inner.tables) == ["T"]


def test_repr_html_wraps_page_in_iframe():
    built_report = pickle.loads(pickle.dumps(pbi.Report('"A" & <B>', "Finding.").table("t", TABLE)))
    frame = BeautifulSoup(built_report._repr_html_(), "html.parser").iframe
    assert (frame["srcdoc"], frame["title"]) == (built_report.html(), built_report.title)


def test_table_formats_numbers_and_headers():
    frame = pd.DataFrame(
        {
            "std_error": [0.123456, 1.5],
            "p_value": [1e-9, 0.04321],
            "external_auc": [np.nan, np.inf],
            "published": [-62.7055, 0.05],
            "far_apart": [1234567.891234, 3.21987e-9],
            "Ozone_ppb": pd.array([12000, None], "Int64"),
            "seed": [2133876967, 1],
            "held": [True, False],
        },
        pd.Index(["a", "b"], name="term"),
    )
    assert list(zip(*render_table(frame), strict=True)) == [
        ("Term", "a", "b"),
        ("SE", "0.123", "1.500"),
        ("p", "<0.001", "0.043"),
        ("External AUC", "", "∞"),
        ("Published", "-62.7055", "0.0500"),
        ("Far apart", "1,234,568", "3.22e-09"),
        ("Ozone_ppb", "12,000", ""),
        ("Seed", "2133876967", "1"),
        ("Held", "yes", "no"),
    ]
    named = frame[["p_value"]].rename_axis(columns="variable")
    assert render_table(named, decimals=1) == [["Term", "p_value"], ["a", "0.0"], ["b", "0.0"]]


@given(st.lists(st.floats(-1e15, 1e15, allow_subnormal=False), min_size=1, max_size=6))
def test_table_rounding_keeps_significant_digits(values):
    cells = build_table_view(pd.DataFrame({"x": values}), None).columns[0].cells
    np.testing.assert_allclose([float(c.replace(",", "")) for c in cells], values, rtol=0.06)


def test_table_is_truncated_on_page_and_complete_in_csv(tmp_path):
    frame = make_correlated_table(210, 102).rename_axis("row")
    path = make_report().table("big", frame).save(tmp_path / "new" / "folder")
    assert "first 200 of 210 rows and 100 of 102 columns" in path.read_text("utf-8")
    saved = pd.read_csv(path.with_name("big.csv"), index_col="row", dtype=str).map(float)
    assert list(saved) == list(frame)
    np.testing.assert_array_equal(saved, frame)


def test_save_escapes_spreadsheet_formulas(tmp_path):
    texts = ["=cmd()", "+A1", "-A1", "@SUM(1)", "\t=1", " =1"]
    frame = pd.DataFrame(
        {"=a": texts, "b": pd.Categorical(texts), "c": [-1.5, "-2", "a-b", None, "x;=1", "\ud800"]},
        pd.Index(texts, name="@i"),
    )
    make_report().table("t", frame).save(tmp_path)
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        names, *lines = csv.reader(file)
    assert names == ["'@i", "'=a", "b", "c"]
    assert [line[:3] for line in lines] == [[f"'{text}"] * 3 for text in texts]
    assert [line[3] for line in lines] == ["-1.5", "-2", "a-b", "", "x;=1", r"\ud800"]


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame(), [[]]),
        (TABLE.x.set_axis([5, 3]), [["x"], ["1"], ["2"]]),
        (pd.DataFrame([[1, 2]], pd.Index([0.5], name="x"), ["x"] * 2), [["x"] * 3, ["0.5", *"12"]]),
        (TABLE.groupby([list("aa"), list("bb")]).agg(["min"]), [["", "", "x min"], [*"ab1"]]),
    ],
)
def test_table_accepts_any_shape(frame, expected, tmp_path):
    assert render_table(frame) == expected
    make_report().table("t", frame).save(tmp_path)
    assert len((tmp_path / "t.csv").read_text().splitlines()) == len(expected)


def test_save_keeps_earlier_report_on_failure(tmp_path, monkeypatch):
    make_report().table("a", TABLE).save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(builder.Report, "html", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_report().table("a", TABLE * 2).save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["summary.csv", "report.html"])
def test_save_does_not_overwrite_user_file(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(DataError, match=f"overwrite '{name}'"):
        make_report().table("summary", TABLE).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(DataError, match="Cannot save a report"):
        make_report().save(tmp_path / name)


def test_save_accepts_run_directory(tmp_path):
    def run():
        return pbi.compare(
            make_correlated_table(20, 2), ["mean"], repeats=2, output=tmp_path
        ).table()

    first = run()
    make_report().table("runs", first).save(tmp_path)
    pd.testing.assert_frame_equal(run(), first)
    make_report().table("runs", TABLE).save(tmp_path)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "runs.csv"), TABLE)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pbi.Report("Title", []), "needs a finding"),
        (lambda: make_report().table("../up", TABLE), "is a file name"),
        (lambda: make_report().table("a", TABLE).table("A", TABLE), "already"),
        (lambda: make_report().table("a", [[1]]), "a DataFrame; got list"),
        (lambda: make_report().table("a", TABLE, decimals=-1), "decimals"),
        (lambda: make_report().figure("plot.png"), "got str"),
        (lambda: make_report().include(TABLE), "a Report"),
        (lambda: pbi.Report.of(TABLE), "use explore"),
    ],
)
def test_report_rejects_invalid_input(make, message):
    with pytest.raises(ParameterError, match=message):
        make()
