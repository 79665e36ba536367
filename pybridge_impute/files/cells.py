"""Parsing of text cells: missing-value tokens, numbers and dates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..data.arrays import Ints, Mask
from ..errors import DataError
from .options import format_option

# Missing in any column. Case matters, because Na, Nan and Null are also names.
MISSING_IN_TEXT = (
    *("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "?", ".", "NULL", "null", "\\N"),
    *("#NULL!", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"),
)
# Among numbers, these may mean 0 as well as missing.
ZERO_TOKENS = ("none", "nil", "-", "--", "---", "\u2013", "\u2014")
# Missing among numbers, dates and booleans, in any case. In text they may be categories.
MISSING_IN_VALUES = (
    *(token.lower() for token in MISSING_IN_TEXT),
    *ZERO_TOKENS,
    *("missing", "unknown", "n.a.", "n.a", "nat", "-nan", "#nv", "..", "...", "??", "*"),
    *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"),  # Stata and SAS
)

# The number of cells sampled to infer a column's type. All cells are validated afterwards.
SAMPLE_SIZE = 1000
_BATCH_CELLS = 100_000


def match_pattern(strings: pa.Array, pattern: str) -> Mask:
    """Return a mask of the strings that fully match `pattern`."""
    return np.asarray(pc.match_substring_regex(strings, f"^(?:{pattern})$"), bool)


def is_in(strings: pa.Array, choices: list[str] | tuple[str, ...]) -> Mask:
    """Return a mask of the strings that are in `choices`."""
    if not choices:
        return np.zeros(len(strings), bool)
    return np.asarray(pc.is_in(strings, pa.array(choices, pa.string())), bool)


def split_batches(columns: list[pa.Array]) -> Iterator[list[pa.Array]]:
    """Group equally long columns, so that one call of Arrow can process many short ones."""
    size = max(_BATCH_CELLS // max(len(columns[0]), 1), 1) if columns else 1
    return (columns[start : start + size] for start in range(0, len(columns), size))


def concatenate(batch: list[pa.Array]) -> pa.Array:
    """Concatenate arrays, without a copy if there is only one."""
    return pa.concat_arrays(batch) if len(batch) > 1 else batch[0]


def get_bytes_and_offsets(strings: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """Return the concatenated UTF-8 of `strings`, and each one's offset in it, and then its end."""
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(strings) + 1, 4 * strings.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - np.intp(
        offsets[0]
    )


def find_character(strings: pa.Array, bounds: Ints, characters: str) -> Mask:
    """Return, for each slice of `strings` between `bounds`, whether it has one of `characters`."""
    data, offsets = get_bytes_and_offsets(strings)
    text, has_character = data.tobytes(), np.zeros(len(bounds) - 1, bool)
    for byte in characters.encode("ascii"):
        if byte in text:
            has_character |= [
                text.find(byte, *span) >= 0 for span in pairwise(offsets[bounds].tolist())
            ]
    return has_character


def screen_columns(columns: list[pa.Array], character: str) -> list[bool]:
    """Return, for each of equally long `columns`, whether a cell has the ASCII `character`."""
    matches = []
    for batch in split_batches(columns):
        bounds = len(batch[0]) * np.arange(len(batch) + 1)
        matches += find_character(concatenate(batch), bounds, character).tolist()
    return matches


@dataclass(frozen=True)
class RawColumn:
    """A subset of a column's unparsed cells, with their locations for error messages.

    `rows` are the cells' row indices in the table. `lines` are the line numbers in the file of all
    the table's rows, and `row_term` is what messages call a row: "line" or "row".
    """

    name: str
    strings: pa.Array
    rows: Ints
    lines: Ints
    row_term: str

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, keep: Mask) -> Self:
        """Return the cells where the mask `keep` is true."""
        if keep.all():
            return self
        return replace(self, strings=pc.filter(self.strings, keep), rows=self.rows[keep])

    def sample(self) -> Self:
        """Return at most `SAMPLE_SIZE` evenly spaced cells."""
        indices = np.arange(0, len(self), len(self) // SAMPLE_SIZE + 1)
        return replace(self, strings=self.strings.take(indices), rows=self.rows[indices])

    def match(self, pattern: str) -> Mask:
        """Return a mask of the cells that fully match `pattern`."""
        return match_pattern(self.strings, pattern)

    def is_ascii(self) -> bool:
        """Return whether every cell is ASCII."""
        return bool(get_bytes_and_offsets(self.strings)[0].max(initial=0) < 0x80)

    def is_majority_match(self, pattern: str) -> bool:
        """Return whether at least half of the sampled cells match `pattern`."""
        return len(self) > 0 and bool(self.sample().match(pattern).mean() >= 0.5)

    def describe_first(self) -> str:
        """Return the first cell's text, column and line number, for a message."""
        line = self.lines[self.rows[0]]
        return f"{self.strings[0].as_py()[:60]!r} in column {self.name!r}, {self.row_term} {line}"

    def build_parse_error(self, kind: str, hint: str = "") -> CellParseError:
        """Return the error for these cells, which cannot be parsed as `kind`."""
        suffix = f", nor are {len(self) - 1:,} more of its cells" if len(self) > 1 else ""
        return CellParseError(
            f"{self.describe_first()}, is not a {kind}{suffix}, though the column holds {kind}s. "
            f"Correct the file, list the value in {format_option('na')} if it means missing, or "
            f"name the column in {format_option('text')} to read it as categories.{hint}",
            self,
        )


class CellParseError(DataError):
    """Some `cells` of a column cannot be parsed as numbers or dates, although the rest can."""

    def __init__(self, message: str, cells: RawColumn) -> None:
        super().__init__(message)
        self.cells = cells
