"""Reports as Word and LaTeX documents."""

import re
import shutil
import subprocess

import docx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pybridge_impute as pbi
from pybridge_impute.cli import main
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.report.latex import escape_text
from pybridge_impute.report.page import build_table_view, get_relative_widths

TEXTS = [
    r"\input{secret}",
    "50% & $5_a #1",
    "^^5cend ~x",
    "[1] --b",
    "* <b>&amp;",
    '"q" {',
    "Größe",
]


def draw_line(canvas):
    canvas.subplots().plot([0, 1])


def make_report():
    table = pd.DataFrame({TEXTS[1]: np.arange(len(TEXTS)) + 0.5}, index=TEXTS)
    figure = pbi.plots.Figure.from_matplotlib("A line", (9, 3), draw_line)
    report = pbi.Report(TEXTS[0], TEXTS, subtitle=TEXTS[1], caution="null\0byte")
    report.section(TEXTS[2]).table("values", table, TEXTS[3]).figure(figure, TEXTS[4]).notes(TEXTS)
    wide = pd.DataFrame(np.full((2, 14), 1234.5), index=["first", "second"]).add_prefix("v")
    return report.table("wide", wide).provenance({"seed": 1, "versions": {"R": "4.5"}})


def test_save_writes_editable_word_document(tmp_path):
    document = docx.Document(make_report().save(tmp_path / "paper.DOCX"))
    paragraphs = [paragraph.text for paragraph in document.paragraphs]
    assert paragraphs[:3] == [*TEXTS[:2], "Caution. null byte"]
    assert paragraphs[-1] == "seed: 1; versions (R: 4.5)."
    first, *panels = ([[c.text for c in row.cells] for row in t.rows] for t in document.tables)
    assert [row[0] for row in first[1:]] == TEXTS and first[0][1] == TEXTS[1]
    assert [name for panel in panels for name in panel[0][1:]] == [f"v{i}" for i in range(14)]
    assert [panel[2][0] for panel in panels] == ["second"] * 2
    assert document.inline_shapes[0].width.inches == pytest.approx(6.51)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="install pdflatex to compile reports")
def test_save_writes_latex_that_prints_text_literally(tmp_path):
    path = make_report().save(tmp_path / "my paper.tex")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", path.name]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout
    text = subprocess.check_output(["pdftotext", path.with_suffix(".pdf"), "-"], text=True)
    assert [expected for expected in TEXTS if text.count(expected) < 3] == []
    assert "Table 2. Continued" in text


@pytest.mark.parametrize("name", ["paper.docx", "paper.tex"])
def test_save_replaces_only_unedited_documents(tmp_path, name):
    report, path = pbi.Report("Title", "Finding."), tmp_path / name
    path.touch()  # As tempfile.mkstemp leaves it.
    assert report.save(path) == report.save(path)
    if name.endswith(".tex"):
        path.write_text(path.read_text() + "% An edit.\n")
    else:
        document = docx.Document(path)
        document.add_paragraph("An edit.")
        document.save(path)
    for content in (path.read_bytes(), b"Another file"):
        path.write_bytes(content)
        with pytest.raises(DataError, match="not an unedited report"):
            report.save(path)
        assert path.read_bytes() == content


def test_command_writes_document(tmp_path):
    arguments = ["compare", "airquality", "--methods", "mean", "--repeats", "2", "--jobs", "1"]
    assert main([*arguments, "-o", str(tmp_path / "paper.docx")]) == 0
    assert docx.Document(tmp_path / "paper.docx").tables
    assert [path.name for path in tmp_path.iterdir()] == ["paper.docx"]


def test_audit_rejects_document_as_output_directory(tmp_path):
    (script := tmp_path / "analysis.R").write_text("1")
    with pytest.raises(DataError, match="An audit writes a directory"):
        pbi.audit(script, output=tmp_path / "audit.docx")


@given(st.text(st.characters(max_codepoint=0x7F)))
def test_escape_text_leaves_no_active_character(text):
    code = re.sub(r"\\(text[a-z]+|allowbreak|ensuremath|[#$%&_{}])", "", escape_text(text))
    assert not set(code) & set("\\#$%&_^~\n") and code.count("{") == code.count("}")


@given(st.lists(st.text("ab ", max_size=60), min_size=1, max_size=30))
def test_table_panels_hold_each_column_once_within_page_width(texts):
    view = build_table_view(pd.DataFrame([texts], index=["label"]), None)
    assert [column for panel in view.panels for column in panel[1:]] == view.columns[1:]
    for panel in view.panels:
        widths = get_relative_widths(panel)
        assert sum(widths) <= 1 + 1e-9
        assert all(w >= column.width / 100 - 1e-9 for w, column in zip(widths, panel, strict=True))


def test_table_panels_wrap_intervals_before_splitting_table():
    groups = dict.fromkeys(["Overall", "female", "male"], "1.10 [0.90 to 1.30]")
    index = pd.MultiIndex.from_tuples([("Creatinine, mg/dl", "median [IQR]")])
    view = build_table_view(pd.DataFrame(groups | {"Missing": "30 (2.2)"}, index), None)
    assert sum(column.width for column in view.columns) > 100
    assert view.panels == [view.columns]
    widths = get_relative_widths(view.columns)
    assert sum(widths) == pytest.approx(1) and widths[2] > len("[0.90 to 1.30]") / 100


@pytest.mark.parametrize("name", ["paper.pdf", "paper.HTML"])
def test_save_rejects_unsupported_suffix_unless_directory_exists(tmp_path, name):
    report = pbi.Report("Title", "Finding.")
    with pytest.raises(ParameterError, match=r"\.docx or \.tex"):
        report.save(tmp_path / name)
    (tmp_path / name).mkdir()
    assert report.save(tmp_path / name).is_file()
