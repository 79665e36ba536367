"""Reading and writing of CSV, TSV and other delimited text."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError, ParameterError
from .cells import MISSING_IN_TEXT, MISSING_IN_VALUES, is_in, match_pattern
from .columns import read_columns
from .grid import find_grid
from .header import Row
from .numbers import NUMBER
from .options import ReadOptions, format_option
from .regular_text import split_regular_lines
from .table_file import Dialect, SourceFormat, TableFile

_NUMBER = re.compile(NUMBER)
_QUOTED = '"[^"]*(?:""[^"]*)*"'
_QUOTED_TOKEN = re.compile(f'"(?:{"|".join(map(re.escape, MISSING_IN_TEXT))})"')
_SAMPLE_CHARACTERS = 1_000_000

_BATCH_ROWS = 50_000


def _decode(data: bytes, encoding: str | None) -> tuple[str, str]:
    """Return the file's text and its encoding.

    Only Unicode is detected. A table has too little text to distinguish code pages.
    """
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ParameterError(f"{format_option('encoding')} {encoding!r} is not known.") from None
    except UnicodeError as error:
        raise DataError(
            f"The text is not in {encoding} ({error}). Save it as UTF-8, or set "
            f"{format_option('encoding')}. Excel on Windows saves encoding='cp1252' in Western "
            "Europe and the Americas, 'cp1250' in Central Europe, 'cp1251' for Cyrillic, 'cp932' "
            "for Japanese and 'gbk' for Chinese."
        ) from None
    if "\0" in text:
        raise DataError(
            "The file is not text: it contains NUL characters. Check its suffix, or set "
            f"{format_option('encoding')}."
        )
    return text, encoding


def _find_separator(sample: str, suffix: str) -> str:
    """Return the separator that splits the most rows into the same number of cells."""
    lines = [line.strip() for line in sample.splitlines()[:200] if line.strip()]
    if (
        len(lines) > 1
        and re.fullmatch(r"[^,;|\t]*", lines[0])
        and all(_NUMBER.fullmatch(line) or line.lower() in MISSING_IN_VALUES for line in lines[1:])
        and not any(" " in line for line in lines[1:])
    ):
        return ";" if any("," in line for line in lines) else ","  # One column of numbers.
    scores = {}
    for sep in "\t;|, ":
        reader = csv.reader(io.StringIO(sample, newline=""), delimiter=sep, skipinitialspace=True)
        try:
            rows = [row for row in islice(reader, 200) if "".join(row).strip()]
        except csv.Error:
            continue
        widths = Counter(len(row) for row in rows if len(row) > 1)
        for width, count in widths.most_common(1):
            if sep == " ":
                # Text contains spaces too, so a space is a separator only between numbers.
                numeric = sum(any(map(_NUMBER.fullmatch, row)) for row in rows)
                has_other_separator = any(
                    cell in ",;|" or cell[-1] in ",;|" for cell in rows[-1] if cell
                )
                if (
                    has_other_separator
                    or 2 * numeric < len(rows)
                    or (width < 3 and suffix in (".csv", ".tsv"))
                ):
                    continue
            scores[sep] = count
    return max(scores, key=lambda sep: scores[sep], default=",")


def _read_rows(
    text: str, data: bytes, sep: str, quoted: dict[int, list[int]] | None
) -> Iterator[Row]:
    """Split `text`, whose UTF-8 is `data`, into rows.

    `quoted` collects, by column, the lines with a quoted NA token.
    """
    boundary = f"{re.escape(sep)}\r\n"
    if sep != " " and '"' in text and re.search(f'" +(?![^{boundary}])', text):
        data = re.sub(f"(?<![^{boundary}]) *({_QUOTED}) *(?![^{boundary}])", r"\1", text).encode()
    fields = re.compile(f" *({_QUOTED}|[^{boundary}]*)[{boundary}]?")
    stream, raw = tee(io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""))
    reader = csv.reader(stream, delimiter=sep, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            record = "".join(islice(raw, reader.line_num + 1 - line))
            if quoted is not None and _QUOTED_TOKEN.search(record):
                for index, field in enumerate(fields.findall(record)):
                    if _QUOTED_TOKEN.fullmatch(field):
                        quoted.setdefault(index, []).append(line)
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"A cell on line {line} opens a quote that does not close at the end of the cell "
            f"({error}). Correct the line, or set {format_option('sep')} if it is not {sep!r}."
        ) from None


def read_delimited(path: Path, options: ReadOptions) -> TableFile:
    """Read a delimited text file, detecting the settings that `options` does not specify."""
    data = path.read_bytes()
    text, encoding = _decode(data, options.encoding)
    byte_order_mark, text = text.startswith("\ufeff"), text.removeprefix("\ufeff").rstrip("\x1a")
    sep = options.delimiter
    if declared := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # Excel's separator declaration.
        sep, text = sep or declared[1], text[declared.end() :]
    if not (encoding == "utf-8" and len(data) == len(text)):
        data = text.encode()
    sample = text[:_SAMPLE_CHARACTERS]
    skipped = max((options.header_row or 0) - 1, 0)
    sep = sep or _find_separator("".join(sample.splitlines(True)[skipped:]), path.suffix.lower())
    boundary = f"{re.escape(sep)}\r\n"
    has_bare_na = '"' in text and bool(
        re.search(f"NA(?<![^{boundary} ]NA) *(?![^{boundary}])", text)
    )
    quoted: dict[int, list[int]] = {}
    rows = _read_rows(text, data, sep, quoted if has_bare_na else None)

    def split_lines(first_line: int, width: int) -> list[pa.Array] | None:
        # Only `_read_rows` records quoted tokens. The first line of R's files has an empty name.
        if has_bare_na and _QUOTED_TOKEN.search(text, 1 if first_line > 1 else 0):
            return None
        return split_regular_lines(data, sep, first_line, width)

    grid = find_grid(rows, replace(options, sep=sep), "line", ragged=False, split_lines=split_lines)
    names = [header[grid.name_row_index] for header in grid.header_cells]
    quotes_text = all(f'"{name}"' in sample for name in names if name)
    quotes_text &= any(grid.headings)
    default_decimal = None if sep == ";" else "."
    na_is_missing = quotes_text and has_bare_na
    table = read_columns(path, grid, options, quoted, default_decimal, na_is_missing=na_is_missing)
    newline = "\r\n" if re.match("[^\r\n]*\r\n", sample) else "\n"
    dialect = Dialect(sep, table.dialect.decimal, newline, quotes_text, encoding, byte_order_mark)
    return replace(table, dialect=dialect)


def _select_dialect(path: Path, like: TableFile | None) -> Dialect:
    """Return the source's dialect, with a separator that suits the suffix of `path`."""
    suffix = path.suffix.lower()
    dialect = like.dialect if like else Dialect()
    if like and like.source_formats and like.suffix == suffix:
        return dialect
    if suffix != ".csv":
        return replace(dialect, sep="|" if suffix == ".psv" else "\t")
    return replace(dialect, sep=";" if dialect.sep == ";" or dialect.decimal == "," else ",")


def _format_values(column: pd.Series[Any], decimal: str) -> pa.Array:
    """Format values as strings that parse back to the same values. Missing values are null."""
    kind, missing = column.dtype.kind, column.isna().to_numpy()
    if kind not in "iufb":
        return pa.array(column.astype(str).to_numpy(object), pa.string(), mask=missing)
    values = column.fillna(False if kind == "b" else 0).to_numpy()
    strings = pa.array(values, mask=missing).cast(pa.string())
    if kind == "f":
        strings = pc.replace_substring_regex(strings, "^(-?[0-9]+)$", r"\1.0")
        return pc.replace_substring(strings, ".", decimal)
    return pc.ascii_upper(strings)


def _format_like_source(
    column: pd.Series[Any], original: pd.Series[Any], source_format: SourceFormat, decimal: str
) -> pa.Array:
    """Format each value with the source's text: from its row if unchanged, else from any row."""
    combined = pd.concat([original, column], ignore_index=True)
    if not len(column) or (original.dtype.kind == "b") != (column.dtype.kind == "b"):
        return _format_values(column, decimal)
    old, new = np.split(pd.factorize(combined)[0], [len(original)])
    # Stacked tables repeat the source's rows. Any other order only makes fewer rows match.
    rows = np.arange(len(column)) % len(original)
    first_rows = np.full(len(combined) + 1, -1)
    first_rows[old[::-1]] = np.arange(len(old))[::-1]
    rows = np.where(old[rows] == new, rows, first_rows[new])
    unseen = rows < 0
    prefix, suffix = source_format.unit.split("{}")
    formatted = pc.binary_join_element_wise(
        prefix, _format_values(column[unseen], decimal), suffix, ""
    )
    rows[unseen] = len(original) + np.arange(unseen.sum())
    return pa.concat_arrays([source_format.cells, formatted]).take(rows)


def _quote_cells(strings: pa.Array, text: Any, dialect: Dialect) -> pa.Array:
    """Quote the strings that need it. `text` is a mask of the observed text cells."""
    strings = strings.fill_null("NA")
    needs_quotes = match_pattern(strings, f'(?s) .*|.*[{re.escape(dialect.sep)}"\r\n].*')
    needs_quotes = needs_quotes | (text & (dialect.quotes_text | is_in(strings, MISSING_IN_TEXT)))
    if dialect.sep == " ":
        needs_quotes = needs_quotes | is_in(strings, [""])
    if not needs_quotes.any():
        return strings
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(strings, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, strings)


def format_columns(
    frame: pd.DataFrame, like: TableFile | None, decimal: str
) -> list[tuple[pd.Series[Any], SourceFormat]]:
    """Return each column with its header and cells, formatted as in the source file."""
    originals = defaultdict(list)
    blanks, name_row_index = [""], 0
    if like and like.source_formats:
        blanks, name_row_index = [""] * len(like.source_formats[0].header), like.name_row_index
        for (name, original), source_format in zip(
            like.frame.items(), like.source_formats, strict=True
        ):
            originals[name].append((original, source_format))
    # Labels that span columns are invalid once a column is moved or dropped.
    has_same_columns = like and [name for name in frame if name in originals] == list(like.frame)
    columns = []
    for name, column in frame.items():
        header = (*blanks[:name_row_index], str(name), *blanks[name_row_index + 1 :])
        if originals.get(name):
            original, source_format = originals[name].pop(0)
            source_format = replace(
                source_format, cells=_format_like_source(column, original, source_format, decimal)
            )
        else:
            source_format = SourceFormat(header, _format_values(column, decimal))
        if len(blanks) > 1 and not has_same_columns:
            source_format = replace(source_format, header=(str(name),))
        columns.append((column, source_format))
    return columns


def count_spacer_rows(frame: pd.DataFrame, like: TableFile | None) -> Counter[int]:
    """Return the number of blank rows above each case, so that a copy aligns with its source."""
    return Counter(like.spacer_positions if like and len(like.frame) == len(frame) else ())


def write_delimited(frame: pd.DataFrame, path: Path, like: TableFile | None) -> None:
    """Write text, in the source's encoding or else in UTF-8."""
    dialect = _select_dialect(path, like)
    formatted = format_columns(frame, like, dialect.decimal)
    columns = [
        _quote_cells(
            source_format.cells, c.notna().to_numpy() & (c.dtype.kind not in "iufbM"), dialect
        )
        for c, source_format in formatted
    ]
    blank_rows = count_spacer_rows(frame, like)
    blank = dialect.sep * (len(columns) - 1) + dialect.newline
    try:
        with path.open("w", encoding=dialect.encoding, newline="") as file:
            if dialect.byte_order_mark:
                file.write("\ufeff")
            for row in zip(*(source_format.header for _, source_format in formatted), strict=True):
                if any(row):
                    cells = _quote_cells(pa.array(row, pa.string()), dialect.quotes_text, dialect)
                    file.write(dialect.sep.join(cells.to_pylist()) + dialect.newline)
            for start in range(0, len(frame), _BATCH_ROWS):
                batch = [column[start : start + _BATCH_ROWS] for column in columns]
                lines = pc.binary_join_element_wise(*batch, dialect.sep).to_pylist()
                for index in blank_rows.keys() & range(start, start + len(lines)):
                    lines[index - start] = blank * blank_rows[index] + lines[index - start]
                file.write(dialect.newline.join(lines) + dialect.newline)
    except UnicodeEncodeError as error:
        raise DataError(
            f"The source's encoding, {dialect.encoding}, cannot encode "
            f"{error.object[error.start]!r}. Write a workbook, or omit `like` to write UTF-8."
        ) from None
