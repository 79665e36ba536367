"""SPSS, Stata and SAS files, through pyreadstat."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..data.encode import get_content_type, to_objects
from ..errors import DataError
from .atomic import check_written
from .options import ReadOptions, check_cell_count, format_option
from .table_file import TableFile, VariableMetadata
from .typed_formats import apply_options, mask_codes, resolve_missing_codes

STATFILE_FORMATS = {
    ".sav": "sav",
    ".zsav": "sav",
    ".por": "por",
    ".dta": "dta",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}
# Stata's formats for a date, and SPSS's and Stata's for text.
_DAYS, _TEXT = "%-?t?d", "A[0-9]|%.*s$"
# pyreadstat recognises only some of the date formats of SPSS and SAS, and their widths.
_OTHER_DAYS = (
    r"(?:[AEJS]?DATE|MOYR|QYR|WKYR|(?:DDMMYY|MMDDYY|YYMMDD|YYMM|MMYY|YYQ)[BCDNPS]?|MONYY|YYMON"
    r"|WORDDAT[EX]|WEEKDAT[EX]|NLDATE|JULIAN|(?:[BE]|IS)8601DA)[0-9.]*$"
)
_TIMESTAMPS = r"%-?t[cC](?![Hh])|(?:DATETIME|DATEAMPM|YMDHMS|NLDATM|(?:[BE]|IS)8601DT)[0-9.]*$"
_PERIOD, _PERIODS_PER_YEAR = "%-?t([wmqh])", frozendict(w=52, m=12, q=4, h=2)


def load_pyreadstat() -> Any:
    """Import pyreadstat, or raise a `DataError` that has the install command."""
    try:
        import pyreadstat
    except ImportError:
        raise DataError(
            "SPSS, Stata and SAS files need an extra: pip install 'pybridge-impute[statfiles]'"
        ) from None
    return pyreadstat


def _get_category_codes(column: pd.Series[Any], labels: dict[Any, str]) -> dict[str, Any]:
    """Return the code of each label in use, if the labels cover every value.

    Labels on only some values, such as the ends of a scale, leave the column as numbers.
    """
    used = sorted(column.dropna().unique().tolist())
    if not labels or not all(code in labels for code in used):
        return {}
    repeats = Counter(labels[code] for code in used)
    return {labels[c] if repeats[labels[c]] == 1 else f"{labels[c]} ({c})": c for c in used}


def _downcast_integers(column: pd.Series[Any]) -> pd.Series[Any]:
    """Convert whole-number columns to an integer dtype, which SPSS and SAS lack."""
    if column.dtype == object and pd.api.types.infer_dtype(column) == "integer":
        column = column.astype(float)
    values = column.dropna()
    if column.dtype.kind != "f" or values.empty or values.abs().max() > 2**53:
        return column
    is_integer = values.eq(values.round()).all()
    return column.astype("Int64" if column.hasnans else "int64") if is_integer else column


def _decode_periods(counts: pd.Series[Any], unit: str) -> pd.Series[Any]:
    """Return the first day of each Stata week, month, quarter or half-year since 1960."""
    years, periods = np.divmod(counts.fillna(0).to_numpy(int), _PERIODS_PER_YEAR[unit])
    months = 12 * years + (unit != "w") * periods * 12 // _PERIODS_PER_YEAR[unit]
    days = np.datetime64("1960-01") + months + ((unit == "w") * 7 * periods).astype("m8[D]")
    return pd.Series(days.astype("M8[us]")).where(counts.notna())


def _encode_periods(dates: pd.Series[Any], unit: str) -> pd.Series[Any]:
    """Invert `_decode_periods`. Week 52 includes the remaining days of the year."""
    weeks = ((dates.dt.day_of_year - 1) // 7).clip(upper=51)
    periods = weeks if unit == "w" else (dates.dt.month - 1) * _PERIODS_PER_YEAR[unit] // 12
    return pd.Series((dates.dt.year - 1960) * _PERIODS_PER_YEAR[unit] + periods)


def read_statfile(path: Path, options: ReadOptions) -> TableFile:
    """Read a file. Declared missing codes become missing, and labelled codes become categories."""
    kind, pyreadstat = STATFILE_FORMATS[path.suffix.lower()], load_pyreadstat()
    encoding = {"encoding": options.encoding} if options.encoding else {}

    def read_file(**arguments: Any) -> Any:
        try:
            return getattr(pyreadstat, f"read_{kind}")(str(path), **arguments, **encoding)
        except (UnicodeError, pyreadstat.ReadstatError) as error:
            if not isinstance(error, UnicodeError) and "encoding" not in str(error):
                raise
            raise DataError(
                f"The text is not in {options.encoding or 'the encoding that the file declares'} "
                f"({error}). Set {format_option('encoding')}, such as 'cp1252' for Western Europe."
            ) from None

    _, meta = read_file(metadataonly=True)
    check_cell_count(meta.number_rows or 0, meta.number_columns)
    formats = set(filter(None, meta.original_variable_types.values()))
    frame, meta = read_file(
        dates_as_pandas_datetime=True,
        extra_date_formats=[f for f in formats if re.match(f"{_DAYS}|{_OTHER_DAYS}", f)],
        extra_datetime_formats=[f for f in formats if re.match(_TIMESTAMPS, f)],
    )
    coded, meta = read_file(user_missing=True) if kind in ("sav", "dta") else (frame.copy(), meta)
    used_labels = {
        name: {code: labels[code] for code in frame[name].dropna().unique() if code in labels}
        for name, labels in meta.variable_value_labels.items()
    }
    codes = resolve_missing_codes(used_labels, options)
    variables = {}
    for name in frame.columns:
        column, labels = frame[name], meta.variable_value_labels.get(name, {})
        if pd.api.types.infer_dtype(column) == "string":
            column = column.mask(column.str.strip() == "")
        column = mask_codes(
            _downcast_integers(column), codes.get(name, options.get_missing_codes(name))
        )
        if period := re.match(_PERIOD, meta.original_variable_types.get(name) or ""):
            column = _decode_periods(column, period[1])
        variable = variables[name] = VariableMetadata(
            description=meta.column_names_to_labels.get(name),
            codes=_get_category_codes(column, labels),
            labels=labels,
            measure=meta.variable_measure.get(name),
            format=meta.original_variable_types.get(name),
            missing=meta.missing_ranges.get(name) or meta.missing_user_values.get(name, []),
            reasons={
                row: code for row, code in coded[name][column.isna()].dropna().items() if code != ""
            },
        )
        if variable.codes:
            column = pd.Series(
                pd.Categorical.from_codes(
                    pd.Index(list(variable.codes.values())).get_indexer(pd.Index(column)),
                    pd.Index(list(variable.codes)),
                    ordered=variable.measure == "ordinal",
                )
            )
        frame[name] = column
    frame = apply_options(frame, options)
    return TableFile(path, frame, variables=variables, label=meta.file_label, notes=meta.notes)


def write_statfile(frame: pd.DataFrame, path: Path, like: TableFile | None) -> None:
    """Write SPSS or Stata. Categories become labelled codes, reusing the source's codes if any."""
    pyreadstat = load_pyreadstat()
    kind = STATFILE_FORMATS[path.suffix.lower()]
    # Neither program allows a name such as .imp.
    frame = frame.rename(columns=lambda name: "imp_" if name == ".imp" else str(name))
    if frame.columns.has_duplicates:
        raise DataError("SPSS and Stata need a different name for each column. Write CSV.")
    same_kind = like is not None and STATFILE_FORMATS.get(like.suffix) == kind
    repeats = _count_source_repeats(frame, like.frame) if like and same_kind else 0
    variables = {}
    for name, column in frame.items():
        variable = like.variables.get(str(name), VariableMetadata()) if like else VariableMetadata()
        variable = variable if same_kind else _to_portable_metadata(variable, kind)
        frame[name], variables[name] = _encode_column(column, variable, repeats)

    def collect_attribute(attribute: str) -> dict[Any, Any]:
        values = {name: getattr(variable, attribute) for name, variable in variables.items()}
        return {name: value for name, value in values.items() if value}

    notes = like.notes if like and same_kind else None
    declared = (
        {
            "missing_ranges": collect_attribute("missing"),
            "variable_measure": collect_attribute("measure"),
            "note": notes,
        }
        if kind == "sav"
        else {"missing_user_values": collect_attribute("missing")}
    )
    try:
        getattr(pyreadstat, f"write_{kind}")(
            frame,
            str(path),
            file_label=(like and like.label) or "",
            column_labels=collect_attribute("description"),
            variable_value_labels=collect_attribute("labels"),
            variable_format=collect_attribute("format"),
            **declared,
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        check_written("Unable to write data" not in str(error))  # readstat has no error codes.
        raise DataError(f"This format cannot hold the table: {error}. Write CSV.") from None
    try:  # pyreadstat ignores a write that fails at its first byte.
        getattr(pyreadstat, f"read_{kind}")(str(path), disable_datetime_conversion=True)
    except pyreadstat.ReadstatError:
        check_written(False)


def _count_source_repeats(frame: pd.DataFrame, source: pd.DataFrame) -> int:
    """Return how often a table repeats the source's rows in their order, or 0 if it does not."""
    repeats, rest = divmod(len(frame), max(len(source), 1))
    for name in () if rest else frame.columns.intersection(source.columns):
        new, old = (np.fromiter(to_objects(table[name]), object) for table in (frame, source))
        if ((new.reshape(repeats, len(old)) != old) & pd.notna(old)).any():
            return 0
    return 0 if rest else repeats


def _to_portable_metadata(variable: VariableMetadata, kind: str) -> VariableMetadata:
    """Return the metadata that can be exported to format `kind`. Stata labels only integers."""
    labels = {code: label for code, label in variable.labels.items() if not isinstance(code, str)}
    if variable.codes:
        labels = {code: label for label, code in variable.codes.items()}
    if any(isinstance(code, str) or (kind == "dta" and code % 1) for code in labels):
        return VariableMetadata(variable.description)
    return VariableMetadata(
        variable.description,
        variable.codes,
        {int(code) if kind == "dta" else code: label for code, label in labels.items()},
    )


def _encode_column(
    column: pd.Series[Any], variable: VariableMetadata, repeats: int
) -> tuple[Any, VariableMetadata]:
    """Return a column's values in their stored representation, and the matching metadata."""
    values: Any = column
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels, codes = [str(level) for level in column.cat.categories], variable.codes
        if not codes or not all(level in codes for level in levels):
            codes = {level: code for code, level in enumerate(levels, 1)}
            variable = VariableMetadata(variable.description, codes, dict(enumerate(levels, 1)))
        by_level = pd.Series([*(codes[level] for level in levels), np.nan]).to_numpy()
        values = by_level[column.cat.codes]
        if variable.measure in (None, "unknown"):
            variable = replace(variable, measure="ordinal" if column.cat.ordered else "nominal")
    elif column.dtype.kind in "iubf":
        if column.dtype.kind in "iu" and (column.abs() > 2**53).any():
            raise DataError(
                f"Column {column.name!r} has too many digits for this format. Write CSV."
            )
        values = column.to_numpy(float, na_value=np.nan)
    elif column.dtype.kind == "M" and (period := re.match(_PERIOD, variable.format or "")):
        values = _encode_periods(column, period[1])
    elif variable.format and re.match(_DAYS, variable.format) and column.dtype.kind == "M":
        # Stata counts dates in days and times in milliseconds; pyreadstat selects by Python type.
        values = column.dt.date.where(column.notna(), None)
    elif column.dtype.kind != "M" and get_content_type(column) == "text":
        # pyreadstat sets the width of text. Numeric metadata does not apply to a text column.
        was_text = all(isinstance(code, str) for code in variable.labels) and re.match(
            _TEXT, variable.format or ""
        )
        variable = (
            replace(variable, format=None) if was_text else VariableMetadata(variable.description)
        )
    if variable.reasons and repeats:
        by_row = pd.Series(variable.reasons).reindex(range(len(column) // repeats)).to_numpy(object)
        values = np.where(column.isna(), np.tile(by_row, repeats), np.asarray(values, object))
        values = pd.Series(values, column.index).infer_objects()
    return values, variable
