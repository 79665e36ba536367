"""A report as the sequence of elements from which the Word and LaTeX files are written."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import pandas as pd

from ..plots.figure import Figure
from .page import ColumnView, PagePart, build_table_view, format_header, to_sentence

# A4 paper with these margins, in inches.
PAGE_SIZE, MARGIN = (8.27, 11.69), 0.88
TEXT_WIDTH, MAX_FIGURE_HEIGHT = PAGE_SIZE[0] - 2 * MARGIN, 8.0
GENERATOR = "pybridge-impute"

# XML and TeX cannot represent these characters.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Heading(NamedTuple):
    """A heading of level 1 to 3."""

    text: str
    level: int


class Paragraph(NamedTuple):
    """Text, after an optional bold label."""

    text: str
    label: str = ""


class BulletList(NamedTuple):
    """Items under a bold label."""

    label: str
    items: Sequence[str]


class Picture(NamedTuple):
    """A figure with its caption."""

    figure: Figure
    caption: str

    @property
    def width(self) -> float:
        """The width in inches at which the figure fits on a page."""
        width, height = self.figure.size
        return min(width, TEXT_WIDTH, MAX_FIGURE_HEIGHT * width / height)


class TablePanel(NamedTuple):
    """The columns of a table that fit on a page. A continuation has no caption."""

    columns: Sequence[ColumnView]
    number: int
    caption: str | None


type Element = Heading | Paragraph | BulletList | Picture | TablePanel


def iterate_elements(
    blocks: Sequence[PagePart], tables: Mapping[str, pd.DataFrame]
) -> Iterator[Element]:
    """Yield the elements of a report's blocks. The provenance records come last."""
    table_numbers, records = count(1), []
    for block in blocks:
        match block.kind:
            case "heading":
                yield Heading(block.content, min(block.depth + 1, 3))
            case "text" | "finding":
                yield from map(Paragraph, block.content)
            case "caution":
                yield Paragraph(block.content, "Caution.")
            case "notes":
                yield BulletList("Notes", block.content)
            case "figure":
                notes = () if block.content.shows_notes else block.content.notes
                yield Picture(block.content, " ".join([to_sentence(block.caption), *notes]))
            case "table":
                view = build_table_view(tables[block.content], block.decimals, scroll=False)
                title = to_sentence(block.caption or format_header(block.content))
                caption, number = f"{title} {view.truncation_note}".strip(), next(table_numbers)
                for index, columns in enumerate(filter(None, view.panels)):
                    yield TablePanel(columns, number, None if index else caption)
            case "provenance":
                records.append(block.content)
    if records:
        yield Heading("Provenance", 1)
        yield from (Paragraph(_format_record(record)) for record in records)


def _format_record(entries: Sequence[tuple[int, str, str]]) -> str:
    """Return the result of `flatten_record` as text, with each group in parentheses."""
    text, depths = "", [depth for depth, _, _ in entries[1:]]
    for (depth, name, value), next_depth in zip(entries, [*depths, 0], strict=True):
        text += f"{name}: {value}{')' * (depth - next_depth)}; " if value else f"{name} ("
    return f"{text.removesuffix('; ')}."


def to_printable(text: object) -> str:
    """Return text on one line, with a space in place of each control character."""
    return _UNPRINTABLE.sub(" ", str(text))
