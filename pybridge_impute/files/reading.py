"""Reading of a table from a file of any supported format, or from R's data sets."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile, is_zipfile

import pandas as pd

from ..common.formatting import format_suggestion
from ..common.progress import show_progress
from ..errors import DataError, ParameterError, PybridgeError, RError, warn
from .delimited import read_delimited
from .options import FilePath, ReadOptions, check_byte_count, format_option, select_table_name
from .statfiles import STATFILE_FORMATS, read_statfile
from .table_file import TableFile
from .typed_formats import read_feather, read_parquet, read_r
from .workbook import read_other_workbook, read_xlsx

type Reader = Callable[[Path, ReadOptions], TableFile]

_READERS: dict[str, Reader] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".tab", ".dat", ".data", ".psv"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm"], read_xlsx),
    **dict.fromkeys([".xls", ".xlsb", ".ods"], read_other_workbook),
    **dict.fromkeys([".feather", ".arrow"], read_feather),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".rds", ".rda", ".rdata"], read_r),
    **dict.fromkeys(STATFILE_FORMATS, read_statfile),
}
_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_GRID_OPTIONS = {"zero", "decimal", "date_format", "header_row", "first_row", "last_row"}
_READER_OPTIONS: dict[Reader, set[str]] = {
    read_delimited: {*_GRID_OPTIONS, "sep", "encoding", "pad_rows"},
    read_xlsx: {*_GRID_OPTIONS, "sheet"},
    read_other_workbook: {*_GRID_OPTIONS, "sheet"},
    read_r: {"sheet"},
    read_statfile: {"encoding"},
}


def read_table(path: FilePath, **options: Any) -> pd.DataFrame:
    """Read a table from a file, raising an error where its contents are ambiguous.

    Parameters
    ----------
    path : str or path
        CSV, TSV or other delimited text, a workbook, Parquet, Feather, rds or rda; with the
        ``statfiles`` extra also SPSS, Stata or SAS. The suffix selects the format, and .gz, .bz2,
        .xz or .zip may follow it.
    na : list or dict, optional
        Missing-value codes, such as ``[-99]``, or codes by column, such as ``{"BRR": [0]}``, where
        the key None applies to all other columns. In text columns they replace the default codes.
        Among numbers, ``NA``, ``?`` and the like are always missing. A value label may be passed
        instead of its code.
    zero : list or dict, optional
        Words that mean 0 among numbers, such as ``["none", "-"]``, in the same forms as `na`.
    text : list of str, optional
        Columns to read as text, whatever they look like.
    sep : str, optional
        The separator: one character, "tab" or "space".
    decimal : {".", ","}, optional
        The decimal mark.
    encoding : str, optional
        Such as "cp1252". Needed for text that is not Unicode.
    date_format : str, optional
        The format of dates, such as ``"%d/%m/%Y"``.
    header_row : int, optional
        The line with the column names, counted from 1, or 0 if there is none.
    first_row : int, optional
        The first line of data. Lines between the names and it belong to the header.
    last_row : int, optional
        The last line of the table, counted from 1.
    pad_rows : bool, default False
        Pad lines that have too few cells with missing values.
    sheet : str or int, optional
        A workbook's sheet, or a table in an rda or zip file, by name or counted from 1.

    Returns
    -------
    DataFrame
        A column of numbers or dates with cells that cannot be read is left as text, with a warning.
        ``attrs["unparsed"]`` has the reason by column, and imputers exclude such columns.

    Raises
    ------
    DataError
        If the file is damaged or ambiguous. The message names the cause and the remedy.

    Examples
    --------
    >>> read_table("skulls.csv", na={"BRR": [0]}, text=["ID"])  # doctest: +SKIP
    """
    return read_source(path, **options).frame


@show_progress("Reading")
def read_source(path: FilePath, **options: Any) -> TableFile:
    """Read a file as `read_table` does, and keep its formatting for ``write_table(like=...)``."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(f"{file} is a directory." if file.is_dir() else f"There is no file {file}.")
    option_names = [field.name for field in fields(ReadOptions)]
    for name in options.keys() - option_names:
        raise ParameterError(
            f"There is no option {name!r}. {format_suggestion(name, option_names)}"
        )
    table_path = file
    try:
        check_byte_count(file.stat().st_size)
        if file.suffix.lower() in (*_OPENERS, ".zip"):
            with TemporaryDirectory() as directory:
                table_path = _decompress(file, Path(directory), options)
                table = _read_by_suffix(table_path, options)
        else:
            table = _read_by_suffix(file, options)
    except DataError as error:
        raise type(error)(f"{file.name}: {error}") from None
    except OSError as error:
        raise DataError(f"{file.name} cannot be read: {error.strerror or error}.") from error
    except Exception as error:
        # Each library has its own errors for a damaged file, and few of them are documented.
        is_package_error = isinstance(error, PybridgeError) and type(error) is not RError
        is_text = _READERS.get(table_path.suffix.lower()) is read_delimited
        if is_package_error or is_text or isinstance(error, MemoryError | Warning):
            raise
        raise DataError(
            f"{file.name} is damaged, encrypted or not a {table_path.suffix} file: {error}"
        ) from error
    table = replace(table, path=file, suffix=table_path.suffix.lower())
    if table.missing_tokens.keys() - {"NA"}:
        warn(table.describe_missing(), UserWarning)
    return table


def _read_by_suffix(file: Path, options: dict[str, Any]) -> TableFile:
    reader = _READERS.get(file.suffix.lower())
    if reader is None:
        raise DataError(f"The format is not known. Save the table as {', '.join(_READERS)}.")
    for name, value in options.items():
        is_set = value is not None and value is not False
        if is_set and name not in {"na", "text", *_READER_OPTIONS.get(reader, ())}:
            raise ParameterError(f"{format_option(name)} does not apply to a {file.suffix} file.")
    if reader in (read_xlsx, read_other_workbook) and is_zipfile(file):
        with ZipFile(file) as archive:
            check_byte_count(sum(member.file_size for member in archive.infolist()), "unpacks to")
    return reader(file, ReadOptions(**options))


def _decompress(path: Path, directory: Path, options: dict[str, Any]) -> Path:
    """Decompress a table into `directory`. Pops `sheet` from `options` if it selects a member."""
    with ExitStack() as stack:
        if opener := _OPENERS.get(path.suffix.lower()):
            name, source = path.stem, stack.enter_context(opener(path))
        else:
            archive = stack.enter_context(ZipFile(path))
            members = [n for n in archive.namelist() if not Path(n).name.startswith(".")]
            tables = [n for n in members if Path(n).suffix.lower() in _READERS]
            candidates = [
                n for n in tables if not n.lower().endswith(".txt")
            ] or tables  # A readme.
            member = options.pop("sheet", None) if len(candidates) > 1 else None
            if options.get("sheet") in tables:
                member = options.pop("sheet")
            name = select_table_name(tables, candidates, member, "table")
            source = stack.enter_context(archive.open(name))
        target = directory / f"table{Path(name).suffix or '.csv'}"
        with target.open("wb") as output:
            while block := source.read(1 << 20):
                check_byte_count(output.tell() + len(block), "unpacks to")
                output.write(block)
    return target
