"""The options for reading a file, and the limits on its size."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ..common.formatting import format_list, format_suggestion
from ..errors import DataError, LimitError, ParameterError

FilePath = str | PathLike[str]
Codes = str | float | Collection[str | float]

MAX_BYTES = 2_000_000_000
MAX_CELLS = 200_000_000


def format_option(name: str) -> str:
    """Return an option's Python name and command-line flag, for a message."""
    return f"`{name}` (--{name.replace('_', '-')})"


def check_byte_count(size: int, verb: str = "has") -> None:
    """Raise a `LimitError` if a file's stored or decompressed `size` exceeds `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise LimitError(
            f"The file {verb} more than the limit of {MAX_BYTES:,} bytes. "
            "Save only the rows and columns that you need."
        )


def check_cell_count(row_count: int, column_count: int) -> None:
    """Raise a `LimitError` if a table has more than `MAX_CELLS` cells."""
    if row_count * column_count > MAX_CELLS:
        raise LimitError(
            f"The table has at least {row_count:,} rows of {column_count:,} columns, above the "
            f"limit of {MAX_CELLS:,} cells. Save only the rows and columns that you need."
        )


def _to_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def _get_column_codes(codes: Any, column: Hashable) -> list[str] | None:
    if isinstance(codes, Mapping):
        codes = codes.get(column, codes.get(None))
    return None if codes is None else [str(code).strip() for code in _to_list(codes)]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of `read_table`, which describes them."""

    na: Codes | Mapping[Any, Codes] | None = None
    zero: Codes | Mapping[Any, Codes] | None = None
    text: str | Collection[str] | None = None
    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    header_row: int | None = None
    first_row: int | None = None
    last_row: int | None = None
    pad_rows: bool = False
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ParameterError(
                f"{format_option('decimal')} must be '.' or ','; got {self.decimal!r}."
            )
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.sep in tuple('"\r\n')):
            raise ParameterError(
                f"{format_option('sep')} must be one character, 'tab' or 'space'; got {self.sep!r}."
            )
        for name, minimum in ("header_row", 0), ("first_row", 1), ("last_row", 1):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < minimum):
                raise ParameterError(
                    f"{format_option(name)} must be a row number, counted from 1; got {value!r}."
                )

    @property
    def delimiter(self) -> str | None:
        """The separator, with the aliases "tab" and "space" resolved."""
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(self.sep or "", self.sep)

    def get_missing_codes(self, column: Hashable) -> list[str] | None:
        """Return the user's missing-value codes for one column, or None for the defaults."""
        return _get_column_codes(self.na, column)

    def get_zero_tokens(self, column: Hashable) -> list[str]:
        """Return the user's tokens for 0 in one column."""
        return _get_column_codes(self.zero, column) or []

    def get_tokens(self, column: Hashable) -> list[str]:
        """Return the user's missing-value codes and tokens for 0 in one column."""
        return [*(self.get_missing_codes(column) or ()), *self.get_zero_tokens(column)]

    def has_parsing_options(self, column: Hashable) -> bool:
        """Return whether `na`, `zero` or `date_format` can change how a number is read."""
        return bool(self.get_tokens(column) or self.date_format)

    def is_text(self, column: Hashable) -> bool:
        """Return whether the `text` option lists `column`."""
        return self.text is not None and column in _to_list(self.text)

    def check_columns(self, columns: Collection[Hashable]) -> None:
        """Raise a `ParameterError` if `na`, `zero` or `text` names a column not in `columns`."""
        for name, value in ("na", self.na), ("zero", self.zero), ("text", self.text):
            if name != "text" and not isinstance(value, Mapping):
                continue
            for column in _to_list(value):
                if column is not None and column not in columns:
                    raise ParameterError(
                        f"{format_option(name)} names the column {column!r}, which is not in the "
                        "file. " + format_suggestion(column, columns)
                    )


def select_table_name(
    names: list[str], candidates: list[str], requested: str | int | None, kind: str
) -> str:
    """Return the `requested` name, which may be a number from 1, or else the only candidate."""
    if requested is None:
        if not candidates:
            raise DataError(f"The file has no {kind} with data.")
        if len(candidates) > 1:
            raise DataError(
                f"The file has more than one {kind}: {format_list(candidates)}. "
                f"Name one as {format_option('sheet')}."
            )
        return candidates[0]
    name_by_key = {str(number): name for number, name in enumerate(names, 1)} | {
        n: n for n in names
    }
    if str(requested) not in name_by_key:
        raise ParameterError(
            f"The file has no {kind} {requested!r}. {format_suggestion(requested, names)}"
        )
    return name_by_key[str(requested)]
