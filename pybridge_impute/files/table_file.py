"""A table together with the format and metadata of its source file."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa


@dataclass(frozen=True)
class Dialect:
    """The separator, decimal mark, quoting and encoding of a text file."""

    sep: str = ","
    decimal: str = "."
    newline: str = "\n"
    quotes_text: bool = False
    encoding: str = "utf-8"
    byte_order_mark: bool = False  # Where the encoding does not write one itself.


@dataclass(frozen=True)
class SourceFormat:
    """One column's text in the source file: its header, its cells, and a unit such as ``{}%``.

    For a workbook, `stored` maps each cell's text to its value and number format.
    """

    header: tuple[str, ...]
    cells: pa.Array
    unit: str = "{}"
    stored: dict[str, tuple[Any, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class VariableMetadata:
    """The metadata of one column of an SPSS, Stata or SAS file.

    `codes` has the code of each category as it was read, and `labels` every label by its code.
    `reasons` has, by row, the codes that were read as missing, and `missing` declares them.
    """

    description: str | None = None
    codes: dict[str, Any] = field(default_factory=dict)
    labels: dict[Any, str] = field(default_factory=dict)
    measure: str | None = None
    format: str | None = None
    missing: list[Any] = field(default_factory=list)
    reasons: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class TableFile:
    """A file that has been read. Pass it to `write_table` as `like`.

    Attributes
    ----------
    path : Path
    frame : DataFrame
        What `read_table` returns for the file. Change only copies of it.
    missing_tokens : Counter
        How many cells of text, such as ``?``, were read as missing values.
    suffix : str
        The format. For a compressed file, it is that of the file inside.
    """

    path: Path
    frame: pd.DataFrame = field(repr=False)
    dialect: Dialect = field(default=Dialect(), repr=False)
    source_formats: tuple[SourceFormat, ...] = field(default=(), repr=False)
    name_row_index: int = field(default=0, repr=False)  # The header row with the names.
    spacer_positions: list[int] = field(default_factory=list, repr=False)  # As in `Grid`.
    missing_tokens: Counter[str] = field(default_factory=Counter, repr=False)
    variables: dict[str, VariableMetadata] = field(default_factory=dict, repr=False)
    label: str | None = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)
    suffix: str = field(default="", repr=False)

    def describe_missing(self) -> str:
        """Return a sentence with each token that was read as missing, and its count."""
        tokens = (f"{token!r} ({count:,})" for token, count in self.missing_tokens.most_common())
        return f"Read as missing in {self.path.name}: {', '.join(tokens)}."
