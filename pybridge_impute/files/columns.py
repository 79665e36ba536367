"""Inference of each grid column's type and missing values."""

from collections import Counter
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..data.arrays import Mask
from ..errors import DataError, warn
from .cells import (
    MISSING_IN_TEXT,
    MISSING_IN_VALUES,
    ZERO_TOKENS,
    CellParseError,
    RawColumn,
    is_in,
    screen_columns,
)
from .dates import parse_dates
from .full_width import convert_cell_width, convert_column_width
from .grid import Grid
from .numbers import find_decimal, parse_numbers, parse_numeric_codes
from .options import ReadOptions, format_option
from .plain_numbers import parse_plain_columns
from .summary_rows import check_no_second_table, check_no_summary
from .table_file import Dialect, SourceFormat, TableFile
from .text_variants import merge_variants


def _expand_to_rows(values: Any, cells: RawColumn) -> pd.Series[Any]:
    """Return a full-length column with `values` at `cells.rows` and missing values elsewhere."""
    series, indices = pd.Series(values), np.full(len(cells.lines), -1)
    if len(cells) < len(cells.lines) and series.dtype.kind in "ib":
        series = series.astype("Int64" if series.dtype.kind == "i" else "boolean")
    indices[cells.rows] = np.arange(len(cells))
    return pd.Series(series.array.take(indices, allow_fill=True), copy=False)


def _select_observed(cells: RawColumn, options: ReadOptions) -> RawColumn:
    """Return the cells that are observed under the missing-value tokens of non-text columns."""
    is_token = is_in(pc.ascii_lower(cells.strings), MISSING_IN_VALUES)
    codes = options.get_missing_codes(cells.name)
    return cells.select(~(is_token | is_in(cells.strings, codes) if codes else is_token))


def _read_text(
    cells: RawColumn, codes: list[str] | None, quoted_lines: list[int], *, verbatim: bool
) -> pd.Series[Any]:
    is_token = is_in(cells.strings, MISSING_IN_TEXT if codes is None else [""])
    is_token = is_token & ~np.isin(cells.lines, quoted_lines)
    if codes:
        is_token |= is_in(convert_column_width(cells, codes).strings, codes)
    observed = cells.select(~is_token)
    return _expand_to_rows(
        (observed if verbatim else merge_variants(observed)).strings.to_pandas(), observed
    )


def _parse_values(
    cells: RawColumn, options: ReadOptions, decimal: str
) -> tuple[pd.Series[Any], str] | None:
    """Return a column of dates, numbers or booleans and its unit, or None for text."""
    observed = _select_observed(cells, options)
    date_format = options.date_format and convert_cell_width(options.date_format)
    if (dates := parse_dates(observed, date_format)) is not None:
        return _expand_to_rows(dates, observed), "{}"
    codes, zeros = options.get_missing_codes(cells.name) or [], options.get_zero_tokens(cells.name)
    if zeros:
        observed = observed.select(~is_in(observed.strings, zeros))
    if (numbers := parse_numbers(observed, decimal)) is not None:
        values, unit = numbers
        keep = ~np.isin(values, parse_numeric_codes(codes, decimal))
        column = _expand_to_rows(values[keep], observed.select(keep))
        if len(observed) < len(cells):
            column = column.mask(is_in(cells.strings, zeros), 0)
            _check_missing_is_not_zero(cells.select(~is_in(cells.strings, codes)), column)
        if column.dtype == "Int64" and not column.hasnans:
            column = column.astype("int64")
        return column, unit
    if observed.is_majority_match("(?i:true|false)"):
        words = pc.ascii_lower(observed.strings)
        is_true, is_false = (np.asarray(pc.equal(words, word), bool) for word in ("true", "false"))
        if (is_true | is_false).all():
            return _expand_to_rows(is_true, observed), "{}"
    return None


def _check_missing_is_not_zero(cells: RawColumn, column: pd.Series[Any]) -> None:
    """Raise a `DataError` for `none` and dashes in a column where 0 is a plausible value."""
    missing = cells.select(column.isna().to_numpy()[cells.rows])
    ambiguous = missing.select(is_in(pc.ascii_lower(missing.strings), ZERO_TOKENS))
    if not ambiguous or not column.count() or column.min() > max(5, column.max() / 3):
        return
    if column.eq(0).any():  # In a column that has explicit zeros, a dash means missing.
        ambiguous = ambiguous.select(ambiguous.match("[A-Za-z]+"))
    if ambiguous:
        word = ambiguous.strings[0].as_py()
        raise DataError(
            f"{ambiguous.describe_first()}, may mean zero or a missing value. List it in "
            f"{format_option('zero')} or in {format_option('na')}, as { ({cells.name: [word]})!r} "
            f"in Python or as {f'{cells.name}={word}'!r} on the command line."
        )


def _count_missing_tokens(grid: Grid, is_missing: Mask) -> Counter[str]:
    """Count the cells that were read as missing, by their text. Blanks are not counted."""
    strings = pa.chunked_array([cells.strings for cells in grid.columns])
    value_counts = pc.value_counts(pc.filter(strings, is_missing.ravel()))
    tokens = Counter({entry["values"]: entry["counts"] for entry in value_counts.to_pylist()})
    del tokens[""]
    return tokens


def _check_na_is_missing(grid: Grid, options: ReadOptions, quoted: dict[int, list[int]]) -> None:
    """Raise a `DataError` if NA occurs only among two-letter codes, where it may mean Namibia."""
    ambiguous = None
    may_have_na = screen_columns([cells.strings for cells in grid.columns], "N")
    for index, cells in compress(zip(grid.column_indices, grid.columns, strict=True), may_have_na):
        is_bare_na = is_in(cells.strings, ["NA"]) & ~np.isin(cells.lines, quoted.get(index, []))
        if is_bare_na.any():
            others = _select_observed(cells, options)
            if not (len(others) and others.match("[A-Z]{2}").all()):
                return
            if options.get_missing_codes(cells.name) is None:
                ambiguous = cells.select(is_bare_na)
    if ambiguous:
        raise DataError(
            f"{ambiguous.describe_first()}, is ambiguous: it may be missing or one of the "
            f"column's two-letter codes. Set {format_option('na')} to 'NA' if it is missing, or "
            "to '' if it is a code."
        )


def read_columns(
    path: Path,
    grid: Grid,
    options: ReadOptions,
    quoted: dict[int, list[int]],
    default_decimal: str | None = ".",
    *,
    na_is_missing: bool = False,
) -> TableFile:
    """Parse a grid's columns, and record their source formats.

    `quoted` has, by column index, the lines where a missing-value token is quoted and so is text.
    """
    names = [cells.name for cells in grid.columns]
    options.check_columns(names)
    if not na_is_missing:
        _check_na_is_missing(grid, options, quoted)
    # A first column with no heading holds R's row names or pandas's index, not a measurement.
    row_names = not grid.headings[0] and len(names) > 1 and all(grid.headings[1:])
    is_text = [options.is_text(name) or (row_names and not j) for j, name in enumerate(names)]
    value_columns = {
        j: convert_column_width(cells, options.get_tokens(cells.name))
        for j, cells in enumerate(grid.columns)
        if not is_text[j]
    }
    decimal = options.decimal or find_decimal(
        list(value_columns.values()), partial(_select_observed, options=options), default_decimal
    )
    candidates = {
        j: cells.strings
        for j, cells in value_columns.items()
        if not options.has_parsing_options(cells.name)
    }
    plain_columns = parse_plain_columns(candidates, decimal)
    columns, source_formats, parse_errors = [], [], []
    for j, cells in enumerate(grid.columns):
        if j in plain_columns:
            columns.append(plain_columns.pop(j))
            source_formats.append(SourceFormat(grid.header_cells[j], grid.untrimmed[j]))
            continue
        parsed = None
        try:
            parsed = None if is_text[j] else _parse_values(value_columns[j], options, decimal)
        except CellParseError as error:
            parse_errors.append(error)
            is_text[j] = True
        codes, quoted_lines = (
            options.get_missing_codes(cells.name),
            quoted.get(grid.column_indices[j], []),
        )
        column, unit = parsed or (_read_text(cells, codes, quoted_lines, verbatim=is_text[j]), "{}")
        if not (parsed or is_text[j] or column.count()):
            column = pd.Series(np.nan, index=column.index)
        columns.append(column)
        source_formats.append(SourceFormat(grid.header_cells[j], grid.untrimmed[j], unit))
    frame = pd.DataFrame(dict(enumerate(columns))).set_axis(names, axis=1)
    is_missing = np.array([pd.isna(column) for column in columns])

    invalid_cells = [error.cells for error in parse_errors]
    check_no_second_table(grid, invalid_cells)
    if options.last_row is None:
        check_no_summary(grid, frame, ~is_missing.all(axis=0), invalid_cells)
    for parse_error in parse_errors:
        frame.attrs.setdefault("unparsed", {})[parse_error.cells.name] = str(parse_error)
        warn(f"Read as text and excluded from all models: {parse_error}", UserWarning)
    tokens, dialect = _count_missing_tokens(grid, is_missing), Dialect(decimal=decimal)
    return TableFile(
        path,
        frame,
        dialect,
        tuple(source_formats),
        grid.name_row_index,
        grid.spacer_positions,
        tokens,
    )
