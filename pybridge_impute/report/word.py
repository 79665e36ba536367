"""Writing of a report as a Word document, with editable tables and numbered captions."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import docx
from docx.document import Document
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.table import WD_CELL_VERTICAL_ALIGNMENT
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.opc.exceptions import OpcError
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Inches, Pt, RGBColor
from docx.text.paragraph import Paragraph as WordParagraph

from ..files.atomic import atomic_path
from .document import (
    GENERATOR,
    MARGIN,
    PAGE_SIZE,
    TEXT_WIDTH,
    BulletList,
    Element,
    Heading,
    Paragraph,
    Picture,
    TablePanel,
    to_printable,
)
from .page import get_relative_widths

_FONT = "Times New Roman"
_TABLE_TEXT = "Table Text"
# For each style: its font size, and the space before and after it, in points.
_STYLES = frozendict(
    {
        "Normal": (11, 0, 7),
        "Title": (18, 0, 10),
        "Subtitle": (12, 0, 10),
        "Heading 1": (14, 18, 6),
        "Heading 2": (12, 14, 4),
        "Heading 3": (11, 10, 4),
        "Caption": (10, 8, 6),
        "List Bullet": (10, 0, 4),
        _TABLE_TEXT: (9, 2, 2),
    }
)
# The maximum number of rows of a table that is kept on one page.
_MAX_UNBROKEN_ROWS = 30


def is_unedited(path: Path) -> bool:
    """Return whether this package wrote the document, and its content has not changed since."""
    try:
        return bool(docx.Document(str(path)).core_properties.identifier == _compute_checksum(path))
    except OpcError, BadZipFile, KeyError, ValueError, SyntaxError:
        return False


def _compute_checksum(file: Path | BytesIO) -> str:
    """Return a checksum of every part but the core properties, which store it."""
    with ZipFile(file) as archive:
        names = sorted({*archive.namelist()} - {"docProps/core.xml"})
        return hashlib.sha256(b"".join(map(archive.read, names))).hexdigest()[:16]


def write(path: Path, title: str, subtitle: str | None, elements: Iterable[Element]) -> None:
    """Write a .docx file atomically."""
    document, figure_numbers = _create_document(to_printable(title)), count(1)
    if subtitle:
        document.add_paragraph(to_printable(subtitle), "Subtitle")
    for element in elements:
        match element:
            case Heading(text, level):
                document.add_heading(to_printable(text), level)
            case Paragraph(text, label):
                paragraph = document.add_paragraph()
                if label:
                    paragraph.add_run(f"{label} ", "Strong")
                paragraph.add_run(to_printable(text))
            case BulletList(label, items):
                paragraph = document.add_paragraph()
                paragraph.add_run(label, "Strong")
                paragraph.paragraph_format.keep_with_next = True
                for item in items:
                    document.add_paragraph(to_printable(item), "List Bullet")
            case Picture():
                _add_picture(document, element, next(figure_numbers))
            case TablePanel():
                _add_table(document, element)
    document.save(content := BytesIO())
    document.core_properties.identifier = _compute_checksum(content)
    with atomic_path(path) as temporary_path:
        document.save(str(temporary_path))


def _create_document(title: str) -> Document:
    document = docx.Document()
    properties, section = document.core_properties, document.sections[0]
    properties.title, properties.author, properties.comments = title[:255], "", ""
    properties.last_modified_by = GENERATOR
    properties.created = properties.modified = datetime.now(UTC)
    section.page_width, section.page_height = map(Inches, PAGE_SIZE)
    section.left_margin = section.right_margin = Inches(MARGIN)
    document.styles.add_style(_TABLE_TEXT, WD_STYLE_TYPE.PARAGRAPH)
    for name, (size, before, after) in _STYLES.items():
        style: Any = document.styles[name]
        # The template's theme fonts and title rule would override these settings.
        for node in style.element.xpath(".//w:rFonts | .//w:pBdr"):
            node.getparent().remove(node)
        style.font.name, style.font.size, style.font.color.rgb = _FONT, Pt(size), RGBColor(0, 0, 0)
        style.font.bold = name.startswith(("Title", "Heading"))
        layout = style.paragraph_format
        layout.space_before, layout.space_after = Pt(before), Pt(after)
        layout.line_spacing = 1.1 if name == "Normal" else 1
    footer = section.footer.paragraphs[0]
    footer.alignment = WD_ALIGN_PARAGRAPH.CENTER
    _add_field(footer, "PAGE", "1")
    document.add_heading(title, 0)
    return document


def _add_element(parent: Any, tag: str, **attributes: str) -> Any:
    element = OxmlElement(f"w:{tag}", {qn(f"w:{key}"): value for key, value in attributes.items()})
    parent.append(element)
    return element


def _add_field(paragraph: WordParagraph, instruction: str, text: str, style: Any = None) -> None:
    """Add a field that Word can update, with `text` as its current value."""
    run = paragraph.add_run(text, style).element
    _add_element(run.getparent(), "fldSimple", instr=instruction).append(run)


def _add_caption(document: Document, kind: str, number: int, text: str | None) -> WordParagraph:
    caption = document.add_paragraph(style="Caption")
    caption.add_run(f"{kind} ", "Strong")
    # The switch \c repeats the previous number.
    _add_field(caption, f"SEQ {kind}" + ("" if text else r" \c"), str(number), "Strong")
    caption.add_run(". ", "Strong")
    caption.add_run(to_printable(text or "Continued."))
    return caption


def _add_picture(document: Document, picture: Picture, number: int) -> None:
    paragraph = document.add_paragraph()
    paragraph.alignment, paragraph.paragraph_format.keep_with_next = WD_ALIGN_PARAGRAPH.CENTER, True
    run = paragraph.add_run()
    run.add_picture(BytesIO(picture.figure.render("png")), width=Inches(picture.width))
    run.element.xpath(".//wp:docPr")[0].set("descr", to_printable(picture.figure.title))
    _add_caption(document, "Figure", number, picture.caption)


def _add_table(document: Document, panel: TablePanel) -> None:
    columns = panel.columns
    caption = _add_caption(document, "Table", panel.number, panel.caption)
    caption.paragraph_format.keep_with_next = True
    table = document.add_table(0, 0)
    table.autofit = False
    for width in get_relative_widths(columns):
        table.add_column(Inches(TEXT_WIDTH * width))
    rows = list(zip(*([column.header, *column.cells] for column in columns), strict=True))
    style_id = document.styles[_TABLE_TEXT].style_id
    for index, texts in enumerate(rows):
        cells, is_last = table.add_row().cells, index == len(rows) - 1
        for cell, column, text in zip(cells, columns, texts, strict=True):
            paragraph = cell.paragraphs[0]
            run = paragraph.add_run(to_printable(text))
            run.bold = index == 0 or None
            # By identifier, because python-docx scans all styles for each lookup by name.
            run.element.getparent().style = style_id
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if column.is_number else None
            paragraph.paragraph_format.keep_with_next = not is_last and (
                index == 0 or len(rows) <= _MAX_UNBROKEN_ROWS
            )
            cell_element = run.element.getparent().getparent()
            if sides := ("top", "bottom") if index == 0 else ("bottom",) * is_last:
                borders = _add_element(cell_element.get_or_add_tcPr(), "tcBorders")
                for side in sides:
                    _add_element(borders, side, val="single", sz="6", color="000000")
            if index == 0:
                cell.vertical_alignment = WD_CELL_VERTICAL_ALIGNMENT.BOTTOM
        row_properties = cell_element.getparent().get_or_add_trPr()
        for tag in ("cantSplit", "tblHeader") if index == 0 else ("cantSplit",):
            _add_element(row_properties, tag)
    document.add_paragraph(style=_TABLE_TEXT)  # Word has no setting for the space after a table.
