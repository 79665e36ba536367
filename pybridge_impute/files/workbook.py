"""Read workbooks, and write xlsx."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from io import BytesIO
from itertools import repeat
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum
lazy from lxml.etree import SerialisationError
lazy from openpyxl import Workbook, load_workbook
lazy from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

from ..errors import DataError, LimitError
from .atomic import check_written
from .columns import read_columns
from .delimited import count_spacer_rows, format_columns
from .grid import find_grid
from .header import Row
from .options import ReadOptions, check_cell_count, select_table_name
from .table_file import SourceFormat, TableFile

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_576, 16_384, 32_767
_EXACT_DIGITS = 15
_GENERAL = "General"

type Cell = tuple[Any, str]  # A value and its number format.
type CellRange = tuple[
    tuple[int, int], tuple[int, int]
]  # The first and last (row, column), from 0.


def _format_cell(value: Any, number_format: str, decimal: str) -> str:
    """Return a cell as text that reads back as the same value."""
    if value is None:
        return ""
    if isinstance(value, float):
        return repr(value).replace(".", decimal)
    if type(value) is int and re.fullmatch("00+", number_format):
        return str(value).zfill(len(number_format))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)


def _iter_sheet_rows(formulas: Any, values: Any) -> Iterator[list[Cell]]:
    """Yield a sheet's rows. Comparing its two views detects formulas with no saved result."""
    results = enumerate(values.iter_rows(), 1)
    for line, cells in enumerate(formulas.iter_rows(), 1):
        if any(cell.data_type == "f" for cell in cells):
            saved = next(row for number, row in results if number == line)
            for cell, result in zip(cells, saved, strict=True):
                if cell.data_type == "f" and result.value is None and result.data_type == "n":
                    raise DataError(
                        f"Cell {cell.coordinate} holds a formula with no saved result. Open the "
                        "workbook in a spreadsheet program and save it again."
                    )
            cells = saved
        yield [(cell.value, _get_number_format(cell)) for cell in cells]


def _get_number_format(cell: Any) -> str:
    try:
        return cell.number_format or _GENERAL
    except IndexError, TypeError:
        # Some programs write a style index that the workbook does not define.
        return _GENERAL


def _choose_sheet(
    names: list[str], visible: Mapping[str, Iterable[Sequence[Any]]], requested: str | int | None
) -> str:
    """Return the sheet to read. Single-column sheets count as notes if a wider sheet exists."""
    widths = dict.fromkeys(visible, 0)
    for name, rows in visible.items():
        for row in rows:
            widths[name] = min(max(widths[name], len(row) - row.count(None)), 2)
            if widths[name] == 2:
                break
    max_width = max([1, *widths.values()])
    return select_table_name(
        names, [name for name in widths if widths[name] == max_width], requested, "sheet"
    )


def _read_merged_ranges(path: Path, name: str) -> list[CellRange]:
    """Return a sheet's merged ranges, which openpyxl reports only with all cells in memory."""
    if path.suffix.lower() == ".ods":
        with ZipFile(path) as archive:  # calamine does not report them for ods.
            if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
                raise DataError("The file has cells that are merged over rows. Save it as xlsx.")
        return []
    with CalamineWorkbook.from_path(path) as book:
        return book.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges


def _fill_merged_cells(rows: Iterator[Row], merged_ranges: list[CellRange]) -> Iterator[Row]:
    """Repeat a merged cell's value in each row of its range, which would otherwise be missing."""
    starts = defaultdict(list)
    for (top, left), (bottom, _) in merged_ranges:
        starts[top + 1].append((left, bottom + 1))
    active_ranges: dict[int, tuple[str, int]] = {}
    for line, cells in rows:
        active_ranges = {
            j: (value, bottom) for j, (value, bottom) in active_ranges.items() if line <= bottom
        }
        if any(cells):
            for j, (value, _) in active_ranges.items():
                cells += [""] * (j + 1 - len(cells))
                cells[j] = value
        active_ranges |= {
            j: (cells[j], bottom) for j, bottom in starts.get(line, ()) if j < len(cells)
        }
        yield line, cells


def _read_sheet(
    path: Path, name: str, rows: Iterable[list[Cell]], options: ReadOptions
) -> TableFile:
    """Parse a sheet's cells by the same rules as those of a text file."""
    stored: defaultdict[int, dict[str, Cell]] = defaultdict(dict)

    def iter_text_rows() -> Iterator[Row]:
        for line, cells in enumerate(rows, 1):
            texts = [_format_cell(*cell, options.decimal or ".") for cell in cells]
            for index, (cell, text) in enumerate(zip(cells, texts, strict=True)):
                if text:
                    stored[index].setdefault(text, cell)
            yield line, texts

    merged_ranges = _read_merged_ranges(path, name)
    grid = find_grid(
        _fill_merged_cells(iter_text_rows(), merged_ranges), options, "row", ragged=True
    )
    # Numeric cells were formatted with a decimal point, so text cells must not select a comma.
    if any(cells.match(r"-?[0-9]+\.[0-9]+").any() for cells in grid.columns):
        options = replace(options, decimal=options.decimal or ".")
    table = read_columns(path, grid, options, quoted={})
    pairs = zip(table.source_formats, grid.column_indices, strict=True)
    formats = tuple(replace(s, stored=stored[index]) for s, index in pairs)
    return replace(table, source_formats=formats)


def read_xlsx(path: Path, options: ReadOptions) -> TableFile:
    """Read one sheet with openpyxl, which shows formulas and number formats."""
    # Closing a workbook leaves its file open if a sheet was read only in part.
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
        formulas, values = (
            load_workbook(file, read_only=True, data_only=saved) for saved in (False, True)
        )
        for sheet in *formulas.worksheets, *values.worksheets:
            sheet.reset_dimensions()  # Some programs record the wrong size.
        visible = {s.title: s.values for s in formulas.worksheets if s.sheet_state == "visible"}
        name = _choose_sheet([s.title for s in formulas.worksheets], visible, options.sheet)
        return _read_sheet(path, name, _iter_sheet_rows(formulas[name], values[name]), options)


def read_other_workbook(path: Path, options: ReadOptions) -> TableFile:
    """Read one sheet of an xls, xlsb or ods file, with calamine."""

    def iter_rows(name: str) -> Iterator[list[Any]]:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        check_cell_count(sheet.total_height, sheet.total_width)
        for row in sheet.to_python(skip_empty_area=False, empty_as_none=True):
            # These formats store every number as a float.
            yield [int(x) if isinstance(x, float) and x.is_integer() else x for x in row]

    with CalamineWorkbook.from_path(path) as book:
        sheets = [s for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
        visible = {
            s.name: iter_rows(s.name) for s in sheets if s.visible == SheetVisibleEnum.Visible
        }
        name = _choose_sheet([s.name for s in sheets], visible, options.sheet)
        rows = ([(value, _GENERAL) for value in row] for row in iter_rows(name))
        return _read_sheet(path, name, rows, options)


def _create_cell(sheet: Any, value: Any, column: object, number_format: str = _GENERAL) -> Any:
    """Return a cell that stores `value` exactly. Values that Excel has no type for become text."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if number_format != _GENERAL and isinstance(value, date | time | timedelta):
        cell = WriteOnlyCell(sheet, value)
        cell.number_format = number_format
        return cell
    if isinstance(value, datetime) and value.tzinfo is None and value.year >= 1900:
        return value.date() if value == pd.Timestamp(value).normalize() else value
    is_number = (isinstance(value, float) and np.isfinite(value)) or (
        isinstance(value, int) and abs(value) < 10**_EXACT_DIGITS
    )
    text = str(value)
    if len(text) > _MAX_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
        raise DataError(
            f"Column {column!r} has text that a workbook cannot hold: a control character, or "
            f"more than {_MAX_CHARACTERS:,} characters. Write CSV or Parquet."
        )
    # By default, openpyxl stores =1+1 as a formula and truncates numbers to 16 digits.
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "n" if is_number else "s"
    if number_format != _GENERAL:
        cell.number_format = number_format
    return cell


def _iter_stored_cells(
    column: pd.Series[Any], source_format: SourceFormat
) -> Iterator[tuple[Any, str]]:
    """Yield values and number formats: the source's, or its most frequent format if new."""
    values = column.astype(object).where(column.notna(), None)
    formats = Counter(
        f for value, f in source_format.stored.values() if isinstance(value, int | float)
    )
    default_format = max(formats, key=formats.__getitem__, default=_GENERAL)
    default_format = default_format if column.dtype.kind in "iuf" else _GENERAL
    texts: Any = source_format.cells.to_pylist() if source_format.stored else repeat("")
    for value, text in zip(values, texts, strict=False):
        if text in source_format.stored:
            yield source_format.stored[text]
        else:
            # Numbers that the source stores as text, such as 1,5, must not be mixed with numeric
            # cells.
            yield (
                (text if text and not formats and column.dtype.kind in "iuf" else value),
                default_format,
            )


def write_workbook(frame: pd.DataFrame, path: Path, like: TableFile | None) -> None:
    """Write one sheet, with no formulas."""
    try:
        path.write_bytes(_build_workbook(frame, like).getbuffer())
    except SerialisationError:  # lxml's error for a failed write of openpyxl's temporary file.
        check_written(False)


def _build_workbook(frame: pd.DataFrame, like: TableFile | None) -> BytesIO:
    if len(frame) >= _MAX_ROWS or frame.shape[1] > _MAX_COLUMNS:
        raise LimitError(
            f"A sheet holds {_MAX_ROWS - 1:,} rows of {_MAX_COLUMNS:,} columns, and the table has "
            f"{len(frame):,} of {frame.shape[1]:,}. Write CSV or Parquet."
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet("data")
    columns = format_columns(frame, like, like.dialect.decimal if like else ".")
    header = [row for row in zip(*(s.header for _, s in columns), strict=True) if any(row)]
    blank_rows = count_spacer_rows(frame, like)
    try:
        # If the source had no header, write the table's column names.
        for names in header or [tuple(map(str, frame.columns))]:
            sheet.append([_create_cell(sheet, name or None, name) for name in names])
        for index, row in enumerate(zip(*(_iter_stored_cells(*c) for c in columns), strict=True)):
            for _ in range(blank_rows[index]):
                sheet.append([])
            pairs = zip(frame.columns, row, strict=True)
            sheet.append(
                [
                    _create_cell(sheet, value, name, number_format)
                    for name, (value, number_format) in pairs
                ]
            )
    finally:
        book.save(buffer := BytesIO())  # Only saving clears openpyxl's own temporary file.
    return buffer
