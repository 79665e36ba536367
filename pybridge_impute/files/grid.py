"""Detection of a table's header and data rows among titles, footnotes and blank rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..common.formatting import format_count, format_list
from ..data.arrays import Ints, Mask
from ..data.identifiers import is_identifier
from ..errors import DataError, warn
from .cells import (
    RawColumn,
    concatenate,
    get_bytes_and_offsets,
    is_in,
    match_pattern,
    split_batches,
)
from .header import Row, find_header, get_nonblank_indices, is_blank
from .options import ReadOptions, check_cell_count, format_option

_NOTE = re.compile(r"^[#*]|[^\W\d]\W* ")
_BATCH_CELLS = 5000  # Larger batches increase garbage collection time.

# Takes the first data row's line number and cell count. Returns the columns from that line on, or
# None unless every line has that many cells.
type SplitLines = Callable[[int, int], list[pa.Array] | None]


@dataclass(frozen=True)
class Grid:
    """A rectangle of trimmed cells, with the original headings and untrimmed cells."""

    headings: list[str]
    columns: list[RawColumn]
    untrimmed: list[pa.Array]
    column_indices: list[int]  # Each column's index in the file's rows, from 0.
    header_cells: list[tuple[str, ...]]  # Each column's header cells, from top to bottom.
    name_row_index: int
    spacer_positions: list[
        int
    ]  # For each blank row that is not a case, the number of cases above it.


def _read_head(rows: Iterator[Row], header_row: int) -> list[Row]:
    """Read enough rows to detect where the table starts."""
    head, remaining = [], 200
    for line, cells in rows:
        head.append((line, cells))
        remaining -= line >= header_row and not is_blank(cells)
        if not remaining:
            break
    if all(is_blank(cells) for _, cells in head):
        raise DataError("The file is empty.")
    return head


def _collect_columns(rows: Iterator[Row], width: int) -> tuple[Ints, Ints, list[pa.Array]]:
    """Return the rows' numbers, their lengths, and at least `width` columns padded with blanks."""
    lines: list[int] = []
    counts: list[int] = []
    chunks = []
    while batch := list(islice(rows, _BATCH_CELLS // width + 1)):
        lines += [line for line, _ in batch]
        counts += [len(cells) for _, cells in batch]
        width = max(width, *counts[-len(batch) :])
        check_cell_count(len(lines), width)
        chunks.append(pa.array(list(chain.from_iterable(cells for _, cells in batch)), pa.string()))
    flat = pa.concat_arrays([*chunks, pa.array([""])])
    del chunks
    lengths = np.array(counts, np.intp)
    starts = np.cumsum(lengths) - lengths
    columns = [flat.take(np.where(j < lengths, starts + j, len(flat) - 1)) for j in range(width)]
    return np.array(lines, np.intp), lengths, columns


def _split_columns(
    first_row: Row, split_lines: SplitLines
) -> tuple[Ints, Ints, list[pa.Array]] | None:
    """Return what `_collect_columns` does from `first_row` on, if the lines are regular."""
    line, cells = first_row
    if (columns := split_lines(line, len(cells))) is None:
        return None
    row_count = len(columns[0])
    check_cell_count(row_count, len(columns))
    return np.arange(line, line + row_count), np.full(row_count, len(columns)), columns


def _trim_columns(untrimmed: list[pa.Array]) -> tuple[list[pa.Array], Mask]:
    """Return the columns without outer whitespace, and a mask of their non-blank cells."""
    columns, masks = [], []
    for batch in split_batches(untrimmed):
        cells, row_count = concatenate(batch), len(batch[0])
        # As signed bytes, whitespace and all other than ASCII are at most a space.
        lowest = get_bytes_and_offsets(cells)[0].view(np.int8).min(initial=127)
        trimmed = cells if lowest > ord(" ") else pc.utf8_trim_whitespace(cells)
        masks.append(np.asarray(pc.binary_length(trimmed)).reshape(len(batch), row_count) > 0)
        # Share the memory of columns that trimming leaves unchanged.
        if trimmed is cells or trimmed.equals(cells):
            columns += batch
        else:
            columns += [trimmed.slice(j * row_count, row_count) for j in range(len(batch))]
    return columns, np.vstack(masks)


def _count_footnote_rows(first_cells: list[str], counts: Ints, short: Mask) -> int:
    """Count the trailing rows that are empty or are single-cell footnotes."""
    notes = 0
    for offset, cell in enumerate(reversed(first_cells), 1):
        if counts[-offset] and not (counts[-offset] == 1 and _NOTE.search(cell)):
            break
        if not counts[-offset] or short[-offset]:
            notes = offset
    return notes


def _find_data_rows(columns: list[pa.Array], filled: Mask, short: Mask, has_notes: bool) -> Mask:
    """Return a mask of the data rows: not empty rows, a rule under the header, or footnotes."""
    keep: Mask = np.logical_or.reduce(filled)
    if not keep.any():
        return keep
    used = np.flatnonzero(filled.any(axis=1))
    if len(columns) == 1:
        # In a table of one column an empty line is a missing value.
        keep[: len(keep) - keep[::-1].argmax()] = True
        return keep
    keep[0] &= not (
        filled[:, 0].any() and all(re.fullmatch("[-=_]*", column[0].as_py()) for column in columns)
    )
    if has_notes and (len(used) > 1 or short.any()):
        notes = _count_footnote_rows(columns[used[0]][-50:].to_pylist(), filled.sum(axis=0), short)
        keep[len(keep) - notes :] = False
    return keep


def find_grid(
    rows: Iterable[Row],
    options: ReadOptions,
    row_term: str,
    *,
    ragged: bool,
    split_lines: SplitLines | None = None,
) -> Grid:
    """Extract the table from `rows`. With `ragged`, rows may omit trailing empty cells.

    `split_lines`, if it succeeds, replaces the iteration over the data rows.
    """
    rest = takewhile(lambda row: row[0] <= (options.last_row or row[0]), rows)
    head = _read_head(rest, options.header_row or 0)
    header = find_header(head, options, row_term)
    headings, header_end = header.build_headings(), header.last_line
    body = [row for row in head if row[0] > header_end]
    name_count = max(get_nonblank_indices(headings), default=len(headings) - 1) + 1

    regular = None
    if split_lines and body and len(body[0][1]) >= len(headings) and not options.last_row:
        regular = _split_columns(body[0], split_lines)
    lines, lengths, untrimmed = regular or _collect_columns(chain(body, rest), len(headings))
    columns, filled = _trim_columns(untrimmed)
    short = (lengths < name_count) & filled.any(axis=0) & (not ragged) & (not options.pad_rows)
    keep = _find_data_rows(columns, filled, short, has_notes=options.last_row is None)
    if not keep.any():
        raise DataError(
            f"The file has no rows of data below the names on {row_term} {header_end}. If those "
            f"are not the column names, set {format_option('header_row')}."
        )
    header_rows = header.rows
    if not ragged:
        if filled[-1, keep].any() and _has_row_names(
            pc.filter(columns[0], keep), lengths[keep], len(headings), options.delimiter
        ):
            headings, header_rows = ["", *headings], [["", *row] for row in header_rows]
        if (is_uneven := keep & (short | filled[len(headings) :].any(axis=0))).any():
            raise _build_row_length_error(lines[is_uneven][0], lengths[is_uneven][0], name_count)

    headings += [""] * (len(columns) - len(headings))
    # In a text file, a line of separators is a row, but an empty line is not.
    blank = ~keep & ~filled.any(axis=0) & (ragged | (lengths >= max(name_count, 2)))
    if blank.any():
        first = int(filled[:, keep].any(axis=1).argmax())
        labels = pc.filter(columns[first], keep)
        keep |= _find_blank_cases(
            blank, keep, filled, _is_identifier_column(labels, headings[first]), options
        )
        if cases := lines[blank & keep].tolist():
            warn(
                "Read as cases with every value missing: "
                f"{format_count(len(cases), f'blank {row_term}')} ({format_list(cases)}). Delete "
                "any that are only for layout.",
                UserWarning,
            )
    spacer_positions = np.cumsum(keep)[blank & ~keep & (lines < lines[keep][-1])].tolist()

    lines, positions = lines[keep], np.arange(keep.sum())
    grid = Grid([], [], [], [], [], header.name_row_index, spacer_positions)
    for index, (heading, column, raw) in enumerate(zip(headings, columns, untrimmed, strict=True)):
        if heading or filled[index, keep].any():
            grid.column_indices.append(index)
            grid.headings.append(heading)
            grid.header_cells.append(tuple("".join(row[index : index + 1]) for row in header_rows))
            name = heading or f"column_{len(grid.headings)}"
            trimmed = column if len(lines) == len(keep) else pc.filter(column, keep)
            grid.columns.append(RawColumn(name, trimmed, positions, lines, row_term))
            grid.untrimmed.append(trimmed if raw is column else pc.filter(raw, keep))
    return grid


def _is_identifier_column(strings: pa.Array, heading: str) -> bool:
    """Return whether a column has an identifier for every case."""
    if is_in(strings, [""]).any():
        return False
    values = strings.cast(pa.int64()) if match_pattern(strings, "[0-9]{1,18}").all() else strings
    is_measured = match_pattern(strings, "-?[0-9]*[.,][0-9]+").any()
    return not is_measured and is_identifier(pd.Series(values.to_pandas(), name=heading))


def _find_blank_cases(
    blank: Mask, keep: Mask, filled: Mask, has_identifiers: bool, options: ReadOptions
) -> Mask:
    """Return a mask of the blank rows that are cases with every value missing, not padding."""
    if has_identifiers:
        return np.zeros_like(blank)
    end = np.flatnonzero(keep)[-1] + 1
    if options.last_row or (blank[end:].sum() == 1 and not filled[:, end:].any()):
        end = len(blank)
    cases: Mask = blank & (np.arange(len(blank)) < end)
    return cases


def _has_row_names(first_column: pa.Array, lengths: Ints, name_count: int, sep: str | None) -> bool:
    """Return whether rows start with row names that have no header cell, as in ``write.table``."""
    has_extra_cell = sep in (" ", "\t") and bool((lengths == name_count + 1).all())
    return has_extra_cell and len(pc.unique(first_column)) == len(first_column)


def _build_row_length_error(line: int, cell_count: int, name_count: int) -> DataError:
    remedy = (
        f"set {format_option('pad_rows')} if lines omit trailing empty cells"
        if cell_count < name_count
        else "put quotes around cells that hold the separator"
    )
    return DataError(
        f"Line {line} has {format_count(cell_count, 'cell')}, but there are {name_count} column "
        f"names. Correct the line, or {remedy}. If the layout was detected wrongly, set "
        f"{format_option('sep')}, {format_option('header_row')} or {format_option('last_row')}."
    )
