"""Splitting of regular delimited text by Arrow, which is several times faster than ``csv``."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.csv

from .cells import match_pattern

_LINE_END = re.compile(rb"\r\n?|\n")
_BLOCK_BYTES_PER_COLUMN, _MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 1 << 12, 1 << 20, 1 << 30


def split_regular_lines(
    data: bytes, sep: str, first_line: int, width: int
) -> list[pa.Array] | None:
    """Return the columns of UTF-8 `data` from `first_line` on, or None if it is not regular.

    In regular text every line has `width` cells, none of which starts with a space, spans lines
    or has a quote that does not enclose it. Arrow and ``csv`` read such text alike.
    """
    if width < 2 or sep == " " or not sep.isascii():
        return None
    start = 0
    for _, line_end in zip(range(first_line - 1), _LINE_END.finditer(data), strict=False):
        start = line_end.end()
    stop = len(data)
    while stop > start and data[stop - 1] in b"\r\n":
        stop -= 1
    body = pa.py_buffer(data).slice(start, stop - start)
    if any(data.find(character, start) >= 0 for character in b'" '):
        special = f'"\\x{ord(sep):02x}\r\n'
        cell = f'(?:"(?:[^"\r\n]|"")*"|[^ {special}][^{special}]*)?'
        pattern = f"(?:{cell}(?:\\x{ord(sep):02x}|\r?\n))*{cell}"
        if not match_pattern(pa.array([memoryview(body)], pa.large_binary()), pattern).all():
            return None
    elif data.find(b"\r", start) >= 0 and re.compile(rb"\r(?!\n)").search(data, start):
        return None
    names = list(map(str, range(width)))
    # Small blocks fit the CPU cache, but each has a fixed cost for each column.
    block_size = min(_MIN_BLOCK_BYTES + _BLOCK_BYTES_PER_COLUMN * width, _MAX_BLOCK_BYTES)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=block_size, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=sep),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False, null_values=[]
            ),
        )
    except pa.ArrowInvalid:  # A line has another number of cells.
        return None
    blocks = np.array_split(np.frombuffer(body, np.uint8), 1 + len(body) // _MIN_BLOCK_BYTES)
    line_count = 1 + sum(np.count_nonzero(block == ord("\n")) for block in blocks)
    if len(table) != line_count:  # Arrow skips empty lines.
        return None
    return [column.chunk(0) for column in table.combine_chunks().columns]
