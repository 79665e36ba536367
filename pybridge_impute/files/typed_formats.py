"""Parquet, Feather and R's own files, and the missing-value codes of every typed format."""

import re
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..data.frames import convert_to_factors
from ..errors import DataError
from ..r.session import call_r
from .atomic import check_written
from .numbers import parse_numeric_codes
from .options import (
    ReadOptions,
    check_byte_count,
    check_cell_count,
    format_option,
    select_table_name,
)
from .table_file import TableFile

_NO_ANSWER = (
    r"(?:system |user )?missing(?: data| values?)?|refused?(?: to answer)?|refusal|unknown"
    r"|declined?(?: to (?:answer|say|state))?|do ?n[o'\u2019]?t know|dk|na|n\.a"
    r"|no (?:answer|response|data|information)|non-?response|inapplicable|does not apply"
    r"|not (?:applicable|answered|ascertained|asked|available|known|recorded|reported|stated)"
    r"|not in universe|inap|niu|prefer(?:red|s)? not to (?:say|answer)|(?:valid )?skip(?:ped)?"
    r"|keine angabe|wei(?:ß|ss) nicht|verweigert|fehlend|trifft nicht zu"
    r"|ne sait pas|refus|manquante?|non-?réponse|no sabe|no contesta|ns/nc|weet niet"
)
_NONRESPONSE_LABEL = re.compile(
    rf"[-\d\W]*(?:n/a|{_NO_ANSWER})(?:(?:\W+|\W+or\W+)(?:{_NO_ANSWER}|not sure))*(?: \(.*\))?\W*",
    re.IGNORECASE,
)


def mask_codes(column: pd.Series[Any], codes: list[str] | None) -> pd.Series[Any]:
    """Replace the values listed in `codes` by missing values."""
    if not codes:
        return column
    all_codes = [*codes, *parse_numeric_codes(codes)]
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_categories([c for c in column.cat.categories if c in all_codes])
    if pd.api.types.is_any_real_numeric_dtype(column):
        missing = column.isin(parse_numeric_codes(codes))
    else:
        missing = column.astype(str).isin(codes)
    if missing.any() and column.dtype.kind in "iub":
        column = column.convert_dtypes()
    return column.mask(missing)


def resolve_missing_codes(
    labels: Mapping[str, Mapping[Any, str]], options: ReadOptions
) -> dict[str, list[str]]:
    """Return the user's missing-value codes by column, each as code and as label.

    `labels` has, by column and code, the labels of the values in the file. Raises a `DataError`
    for a label such as "refused" whose value is not declared missing.
    """
    codes, ambiguous = {}, {}
    for name, by_code in labels.items():
        user_codes = options.get_missing_codes(name)
        codes[name] = list(user_codes or ())
        for code, label in by_code.items():
            normalized = int(code) if isinstance(code, float) and code.is_integer() else code
            if {str(code), str(normalized), label.strip()}.intersection(user_codes or ()):
                codes[name] += [str(normalized), label]
            elif _NONRESPONSE_LABEL.fullmatch(label) and (
                user_codes is None or (user_codes and "" not in user_codes)
            ):
                ambiguous[name, normalized] = label
    if ambiguous:
        descriptions = [
            f"{code} ({label!r}) in {name!r}" for (name, code), label in ambiguous.items()
        ]
        suffix = f" and {len(descriptions) - 8} more" if len(descriptions) > 8 else ""
        raise DataError(
            f"The labels of {', '.join(descriptions[:8])}{suffix} say that the value is missing, "
            "but the file does not declare it. If it is, list the labels in "
            f"{format_option('na')}: {list(dict.fromkeys(ambiguous.values()))}. If the others are "
            "real answers, add '' to that list."
        )
    return codes


def apply_options(frame: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    """Apply `na` and `text`, the only options that apply to typed columns."""
    options.check_columns(list(frame.columns))
    for j, name in enumerate(frame.columns):
        column = mask_codes(frame.iloc[:, j], options.get_missing_codes(name))
        if options.is_text(name):
            column = column.astype(str).where(column.notna())
        frame.isetitem(j, column.array)
    return frame


def read_parquet(path: Path, options: ReadOptions) -> TableFile:
    """Read Parquet."""
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        check_cell_count(file.metadata.num_rows, file.metadata.num_columns)
        return _from_arrow(path, file.read(), options)


def read_feather(path: Path, options: ReadOptions) -> TableFile:
    """Read Feather, which is Arrow's own format and may be compressed inside."""
    batches, size = [], 0
    with pa.OSFile(str(path)) as stream, pa.ipc.open_file(stream) as file:
        for number in range(file.num_record_batches):
            batches.append(file.get_batch(number))
            check_byte_count(size := size + batches[-1].nbytes, "unpacks to")
        table = pa.Table.from_batches(batches, file.schema)
    check_cell_count(*table.shape)
    return _from_arrow(path, table, options)


def _from_arrow(path: Path, table: pa.Table, options: ReadOptions) -> TableFile:
    """Convert a table, keeping integers and booleans as such where some are missing."""
    frame = table.to_pandas(date_as_object=False)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in frame.columns:
            continue
        if pa.types.is_decimal(column.type):
            # Keep Decimal where a float would lose digits, as in a long identifier.
            if all(Decimal(repr(float(x))) == x for x in frame[name].dropna().unique()):
                frame[name] = frame[name].astype(float)
        elif column.null_count and (pa.types.is_integer(column.type) or column.type == pa.bool_()):
            exact = pd.Series(pd.arrays.ArrowExtensionArray(column), index=frame.index)
            frame[name] = exact.convert_dtypes(dtype_backend="numpy_nullable")
    return TableFile(path, apply_options(frame, options))


def write_arrow(frame: pd.DataFrame, path: Path, like: TableFile | None) -> None:
    """Write Parquet or Feather."""
    try:
        if path.suffix.lower() == ".feather":
            frame.to_feather(path)
        else:
            frame.to_parquet(path, index=False, write_page_checksum=True)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"This format cannot hold the table: {error}. Write CSV.") from None


def read_r(path: Path, options: ReadOptions) -> TableFile:
    """Read a data frame or matrix that R saved with ``saveRDS`` or ``save``."""
    tables = call_r("files", "read_tables", {"path": str(path.resolve())}) or {}
    entry = tables[select_table_name(list(tables), list(tables), options.sheet, "data frame")]
    frame = entry["table"]
    labels: defaultdict[str, dict[Any, str]] = defaultdict(dict)
    for name, code, label in entry["labels"].itertuples(index=False):
        labels[name][code] = label
    for name, codes in resolve_missing_codes(labels, options).items():
        frame[name] = mask_codes(frame[name], codes)
    return TableFile(path, apply_options(frame, options))


def write_rds(frame: pd.DataFrame, path: Path, like: TableFile | None) -> None:
    """Write a data frame for R's ``readRDS``."""
    arguments = {"value": convert_to_factors(frame, ()), "path": str(path.resolve())}
    check_written(call_r("files", "write_rds", arguments))
