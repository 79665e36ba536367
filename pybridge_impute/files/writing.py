"""Write a table to a file of any supported format."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..common.checks import add_keyword_suggestions
from ..data.frames import replace_column_arrays
from ..errors import DataError
from .atomic import atomic_path, check_destination
from .delimited import write_delimited
from .options import FilePath
from .reading import read_source
from .statfiles import load_pyreadstat, write_statfile
from .table_file import TableFile
from .typed_formats import write_arrow, write_rds
from .workbook import write_workbook

WRITERS: dict[str, Callable[[pd.DataFrame, Path, TableFile | None], None]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".tab", ".dat", ".data", ".psv"], write_delimited),
    ".xlsx": write_workbook,
    ".parquet": write_arrow,
    ".feather": write_arrow,
    ".rds": write_rds,
    ".sav": write_statfile,
    ".dta": write_statfile,
}


def check_writable(path: FilePath) -> None:
    """Raise a `DataError` if `write_table` would reject the path's suffix or directory."""
    check_destination(path)
    writer = WRITERS.get(Path(path).suffix.lower())
    if writer is None:
        raise DataError(f"Cannot write {path}: end the name with one of {', '.join(WRITERS)}.")
    if writer is write_statfile:
        load_pyreadstat()


def _move_index_to_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert the index to a column, unless it is unnamed integers."""
    if frame.index.name is None and frame.index.dtype.kind in "iu":
        return frame.reset_index(drop=True)
    return frame.reset_index(allow_duplicates=True)


def _normalize_dtype(column: pd.Series[Any], *, keeps_bytes: bool) -> pd.Series[Any]:
    """Return a column as dense, native-endian and at most float64, with bytes decoded."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = pd.Series(np.asarray(column))
    if isinstance(dtype := column.dtype, np.dtype) and dtype.kind in "iufmM":
        return column.astype(float if dtype.char == "g" else dtype.newbyteorder("="))
    if dtype.kind in "OS" and not keeps_bytes and bytes in map(type, column.tolist()):
        return column.astype(object).map(lambda x: x.decode() if isinstance(x, bytes) else x)
    return column


def _stack_imputations(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    tables = {number: _move_index_to_column(frame) for number, frame in enumerate(frames, 1)}
    if not tables:
        raise DataError("There are no tables to write.")
    if ".imp" in tables[1].columns:
        raise DataError("The table has a column '.imp' already. Rename it to stack imputations.")
    stacked = pd.concat(tables, names=[".imp"]).droplevel(1)
    return stacked.reset_index(allow_duplicates=True)


@add_keyword_suggestions
def write_table(
    frame: pd.DataFrame | Iterable[pd.DataFrame],
    path: FilePath,
    *,
    like: TableFile | FilePath | None = None,
) -> None:
    """Write a table atomically: a failed write leaves no partial file.

    Parameters
    ----------
    frame : DataFrame or iterable of DataFrame
        Several tables, such as an `Imputation`, are stacked, with a first column ``.imp`` that
        numbers them from 1. The index is written unless it is unnamed integers.
    path : str or path
        Ends in .csv or another suffix of delimited text, .xlsx, .parquet, .feather or .rds; with
        the ``statfiles`` extra also .sav or .dta.
    like : TableFile, str or path, optional
        The file that the table came from. Text keeps that file's encoding, separator, decimal mark
        and header. Each unchanged cell keeps its text, or in a workbook its type and format.
        SPSS and Stata keep its codes, labels and formats. If the file needs options to be read,
        pass what `read_source` returned.

    Examples
    --------
    >>> source = read_source("study.csv", na=[-99])  # doctest: +SKIP
    >>> write_table(source.frame.ffill(), "filled.csv", like=source)  # doctest: +SKIP
    """
    check_writable(path)
    writer = WRITERS[Path(path).suffix.lower()]
    if not isinstance(frame, pd.DataFrame):
        table = _stack_imputations(frame)
    else:
        index = frame.index
        has_row_names = index.name is None and index.inferred_type == "string" and index.is_unique
        table = frame if writer is write_rds and has_row_names else _move_index_to_column(frame)
    if not table.shape[1]:
        raise DataError("The table has no columns to write.")
    source = like if like is None or isinstance(like, TableFile) else read_source(like)
    try:
        columns = [_normalize_dtype(c, keeps_bytes=writer is write_arrow) for _, c in table.items()]
        with atomic_path(path) as temporary_path:
            writer(
                replace_column_arrays(table, dict(enumerate(c.array for c in columns))),
                temporary_path,
                source,
            )
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise DataError(
            f"Cannot write {path}: {error.object[:60]!r} is not valid Unicode text. Decode "
            "its column with Series.str.decode(encoding), or replace the value."
        ) from None
