"""Render a report's blocks as HTML, and its tables as display text and as safe CSV files."""

import csv
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
import numpy as np
import pandas as pd

from .._version import __version__
from ..plots.formatting import METRIC_NAMES, choose_decimals, format_number, format_p_value

type BlockKind = Literal[
    "heading", "text", "finding", "caution", "figure", "table", "notes", "provenance"
]

_SIGNATURE = b'<meta name="generator" content="pybridge-impute'
_MAX_LIST_ITEMS = 200

MAX_ROWS, MAX_COLUMNS = 200, 100
_MAX_ROWS_WITHOUT_SCROLL = 24
# In characters: the width of a page, that at which a cell wraps, and the padding of a cell.
_PAGE_WIDTH, _WRAP_WIDTH, _PADDING = 100, 28, 3

_HEADERS = METRIC_NAMES | {
    "n_miss": "Missing",
    "pct_miss": "% missing",
    "n_cases": "Rows",
    "pct_cases": "% of rows",
    "std_error": "SE",
    "conf_low": "Lower limit",
    "conf_high": "Upper limit",
    "p_value": "p",
    "p_adjusted": "Adjusted p",
    "pfc": "Wrong categories",
    "r_hat": "R-hat",
    "df": "df",
}
_ACRONYMS = {"auc", "fmi", "mae", "mcar", "mse", "nmae", "nrmse", "riv", "rmse", "sd", "se", "vim"}
_SNAKE_CASE = re.compile(r"[a-z]{2,}(_[a-z0-9]+)*")
_P_VALUE = re.compile(r"p|p_adjusted|(.*[_ ])?p[_ -]value")
_FORMULA = re.compile(r"[\t\r]|\s*[=@+-]")
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?%?")


@dataclass(frozen=True, eq=False)
class PagePart:
    """A part of a page. `depth` counts the reports through which it was included.

    `source` is a `BlockSource` if the part depends on the other reports on its page.
    """

    kind: BlockKind
    content: Any
    caption: str | None = None
    decimals: int | None = None
    depth: int = 0
    scroll: bool = True
    source: Any = None


def render_html(report: object, blocks: list[PagePart]) -> str:
    """Return the HTML page, with characters that UTF-8 cannot encode as backslash escapes."""
    html = _load_template().render(report=report, blocks=blocks, version=__version__)
    return html.encode(errors="backslashreplace").decode()


def wrap_in_iframe(title: str, html: str) -> str:
    """Return the page in an iframe, which isolates its styles from a notebook's."""
    return (
        f'<iframe sandbox title="{escape(str(title))}" srcdoc="{escape(html)}" '
        'style="width: 100%; height: 46rem; border: 1px solid #d5dae0"></iframe>'
    )


def is_report(path: Path) -> bool:
    """Return whether a file is a page that this package wrote."""
    try:
        with path.open("rb") as file:
            return _SIGNATURE in file.read(1000)
    except OSError:
        return False


def flatten_record(record: Mapping[str, Any], depth: int = 0) -> Iterator[tuple[int, str, str]]:
    """Yield the depth, name and value of each entry that is set. A group's value is empty."""
    for name, value in record.items():
        if isinstance(value, Mapping):
            if entries := list(flatten_record(value, depth + 1)):
                yield depth, str(name), ""
                yield from entries
        elif text := _format_record_value(value):
            yield depth, str(name), text


def _format_record_value(value: object) -> str:
    if not isinstance(value, list | tuple):
        return "" if value is None else str(value)
    text = ", ".join(map(str, value[:_MAX_LIST_ITEMS]))
    return (
        f"{text} and {len(value) - _MAX_LIST_ITEMS:,} more"
        if len(value) > _MAX_LIST_ITEMS
        else text
    )


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "to_base64": lambda data: b64encode(data).decode(),
        "format_header": format_header,
        "to_sentence": to_sentence,
        "build_table_view": build_table_view,
    }
    return environment.get_template("page.html")


def to_sentence(text: object) -> str:
    """Return `text` with a final full stop, unless it ends in one or in a question mark."""
    return str(text) if str(text).endswith((".", "?")) else f"{text}."


class ColumnView(NamedTuple):
    """A column's header and cells as text, and the flags that determine their style."""

    header: str
    cells: list[str]
    is_number: bool
    is_label: bool

    @property
    def width(self) -> int:
        """The column's minimum width in characters. Its header can wrap between words."""
        longest = max(map(len, [*self.header.split(), *self.cells]), default=0)
        return min(longest, _WRAP_WIDTH) + _PADDING

    @property
    def compact_width(self) -> int:
        """The minimum width if a cell also wraps before a bracket, as in ``1.1 [0.9 to 1.3]``."""
        lines = [line for cell in self.cells for line in re.split(r" (?=[(\[])", cell)]
        return self._replace(cells=lines).width


class TableView(NamedTuple):
    """The displayed part of a table, with a note if it is truncated or scrolls."""

    columns: list[ColumnView]
    truncation_note: str
    scrolls: bool

    @property
    def panels(self) -> list[list[ColumnView]]:
        """The columns in groups that fit the page's width. Each group repeats the row labels."""
        if 0 < sum(column.compact_width for column in self.columns) <= _PAGE_WIDTH:
            return [self.columns]
        labels = [column for column in self.columns if column.is_label]
        panels = [list(labels)]
        for column in self.columns[len(labels) :]:
            if (
                len(panels[-1]) > len(labels)
                and sum(c.width for c in (*panels[-1], column)) > _PAGE_WIDTH
            ):
                panels.append(list(labels))
            panels[-1].append(column)
        return panels


def get_relative_widths(columns: Sequence[ColumnView]) -> list[float]:
    """Return each column's fraction of the page width. Spare width goes to text that would wrap."""
    widths = np.array([column.compact_width for column in columns], float)
    minimum = np.array([column.width for column in columns])
    preferred = np.array([max(map(len, [c.header, *c.cells])) + _PADDING for c in columns])
    for target in (minimum, preferred):
        excess, spare = target - widths, max(_PAGE_WIDTH - widths.sum(), 0)
        widths += excess * min(1, spare / max(excess.sum(), 1))
    return list(widths / max(widths.sum(), _PAGE_WIDTH))


def build_table_view(frame: pd.DataFrame, decimals: int | None, scroll: bool = True) -> TableView:
    """Round and format a table's first rows and columns."""
    table = _flatten_table(frame.iloc[:MAX_ROWS, :MAX_COLUMNS])
    label_count = table.shape[1] - min(frame.shape[1], MAX_COLUMNS)
    has_named_columns = any(frame.columns.names)
    columns = []
    for position, (name, series) in enumerate(table.items()):
        is_label, values = position < label_count, series.tolist()
        is_verbatim = has_named_columns and not is_label
        cells = _format_cells(values, "" if is_verbatim else str(name), is_label, decimals)
        is_number = not is_label and all(_is_number(v) or _is_missing(v) for v in values)
        columns.append(
            ColumnView(
                str(name) if is_verbatim else format_header(name), cells, is_number, is_label
            )
        )
    parts = [
        f"{limit} of {size:,} {unit}"
        for size, limit, unit in zip(
            frame.shape, (MAX_ROWS, MAX_COLUMNS), ("rows", "columns"), strict=True
        )
        if size > limit
    ]
    scrolls = scroll and len(table) > _MAX_ROWS_WITHOUT_SCROLL
    if parts:
        return TableView(columns, f"Showing the first {' and '.join(parts)}.", scrolls)
    return TableView(columns, f"Scroll for all {len(table)} rows." if scrolls else "", scrolls)


def format_header(name: object) -> str:
    """Return a snake-case name as words, and any other name unchanged."""
    text = str(name)
    if text in _HEADERS or not _SNAKE_CASE.fullmatch(text):
        return _HEADERS.get(text, text)
    words = (
        text.replace("std_error", "se")
        .replace("knn", "kNN")
        .replace("_of_bag", "-of-bag")
        .split("_")
    )
    words = [word.upper() if word in _ACRONYMS else word for word in words]
    return " ".join([words[0].capitalize() if words[0].islower() else words[0], *words[1:]])


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write a table at full precision, escaping text that a spreadsheet would evaluate."""
    table = _flatten_table(frame)
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind not in "iufbmM":
            escaped = [escape_formula(value) for value in table.iloc[:, position].tolist()]
            table.isetitem(position, pd.Series(escaped, dtype=object).to_numpy())
    table.to_csv(
        path,
        header=[str(escape_formula(name)) for name in table.columns],
        index=False,
        quoting=csv.QUOTE_NONNUMERIC,
        errors="backslashreplace",
    )


def _flatten_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a table with one header row, and its index as columns unless it is row numbers."""
    names: list[object] = [
        " ".join(filter(None, map(str, name))) if isinstance(name, tuple) else name
        for name in frame.columns
    ]
    is_row_index = frame.index.names == [None] and frame.index.dtype.kind in "iu"
    if not is_row_index:
        names[:0] = ["" if name is None else name for name in frame.index.names]
    table = frame.set_axis(range(frame.shape[1]), axis=1)
    table = table.reset_index(drop=is_row_index, allow_duplicates=True)
    return table.set_axis(pd.Index(names, dtype=object), axis=1)


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if _is_number(value) or _is_missing(value):
        return value
    text = str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _format_labels(values: list[Any]) -> list[str]:
    return [
        f"{v:.6g}" if isinstance(v, float) and not _is_missing(v) else _format_text(v)
        for v in values
    ]


def _format_cells(values: list[Any], name: str, is_label: bool, decimals: int | None) -> list[str]:
    if name in ("metric", "measure"):
        return [format_header(label) for label in _format_labels(values)]
    if is_label or name in ("seed", "row", "year"):
        return _format_labels(values)
    if _P_VALUE.fullmatch(name):
        return [_format_text(v) if not _is_number(v) else format_p_value(v) for v in values]
    if decimals is None:
        decimals = choose_decimals(filter(_is_number, values))
    return [
        _format_text(v)
        if not _is_number(v)
        else f"{v:,}"
        if isinstance(v, Integral)
        else format_number(v, decimals)
        for v in values
    ]


def _format_text(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if _is_missing(value) else str(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not _is_missing(value)


def _is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))
