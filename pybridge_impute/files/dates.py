"""Parsing of dates in common formats."""

import re
from itertools import product

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..errors import ParameterError
from .cells import CellParseError, RawColumn, match_pattern
from .options import format_option

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]{0,6}"
_YEAR = "(?:[0-9]{4}|[0-9]{2})"
_ISO = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = "(?:(?:T|,? +)[0-9]{1,2}:[0-9]{2}.{0,24})?"
_DAYS = [
    "[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}",
    *(f"[0-9]{{1,2}}[{mark}][0-9]{{1,2}}[{mark}]{_YEAR}" for mark in "-/."),
    f"[0-9]{{1,2}}[- /]?{_MONTH}[- /]?{_YEAR}",
    f"{_MONTH} [0-9]{{1,2}},? {_YEAR}",
    "[0-9]{4}年[0-9]{1,2}月[0-9]{1,2}日",
]
DATE = f"(?:{'|'.join(_DAYS)}){_TIME}"

# Dates separated by dots never start with the month.
_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]
_DATE_FORMATS += ["%d.%m.%Y", "%d-%b-%Y", "%d/%b/%Y", "%d%b%Y", "%d %b %Y", "%d %B %Y", "%d-%B-%Y"]
_DATE_FORMATS += ["%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%Y年%m月%d日"]
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]


def _parse_with_format(strings: pd.Series[str], day_format: str) -> pd.Series[pd.Timestamp]:
    """Parse dates in `day_format`, with or without a time. Other strings become NaT."""
    dates = pd.Series(pd.NaT, index=strings.index, dtype="datetime64[us]")
    for time_format in [""] if re.search("%[HIMX]", day_format) else _TIME_FORMATS:
        unparsed = strings[dates.isna()]
        parsed = pd.to_datetime(
            unparsed, format=day_format + time_format, errors="coerce", utc=True
        )
        dates = dates.fillna(parsed.dt.tz_localize(None).dt.as_unit("us"))
    return dates


def _find_best_formats(strings: pd.Series[str], formats: list[str]) -> list[str]:
    """Return the formats that parse the largest number of `strings`, if that is not zero."""
    counts = [_parse_with_format(strings, candidate).count() for candidate in formats]
    return [
        candidate
        for candidate, count in zip(formats, counts, strict=True)
        if count == max(counts) > 0
    ]


def _infer_formats(strings: pd.Series[str], cells: RawColumn) -> list[str]:
    """Return the candidate formats for dates that are not ISO 8601."""
    sample = strings.iloc[:: len(strings) // 20 + 1]
    if formats := _find_best_formats(sample, _DATE_FORMATS):
        return formats
    if short_year_formats := _find_best_formats(
        sample, [candidate.replace("%Y", "%y") for candidate in _DATE_FORMATS[::-1]]
    ):
        raise CellParseError(
            f"{cells.describe_first()}, is ambiguous: its year has two digits. Set "
            f"{format_option('date_format')}, such as "
            f"{' or '.join(map(repr, sorted(short_year_formats)))} (69 to 99 are then 1969 to "
            f"1999, the rest 2000 onward), or name the column in {format_option('text')}.",
            cells,
        )
    return []


def _is_format_applicable(cells: RawColumn, date_format: str | None) -> bool:
    """Return whether `date_format` parses at least half of the sampled cells."""
    if date_format is None or not len(cells):
        return False
    try:
        return bool(
            _parse_with_format(cells.sample().strings.to_pandas(), date_format).notna().mean()
            >= 0.5
        )
    except (ValueError, re.error) as error:
        raise ParameterError(
            f"{format_option('date_format')} must be a format such as '%d/%m/%Y'; got "
            f"{date_format!r}: {error}"
        ) from None


def parse_dates(cells: RawColumn, date_format: str | None) -> pd.Series[pd.Timestamp] | None:
    """Return the cells as datetimes, or None if they are not dates."""
    # A format such as %Y%m%d also reads short numbers, which must stay numbers.
    uses_date_format = not cells.is_majority_match("[0-9]{1,7}") and _is_format_applicable(
        cells, date_format
    )
    if not uses_date_format and not cells.is_majority_match(DATE):
        return None
    encoded = pc.dictionary_encode(cells.strings)
    strings, indices = encoded.dictionary.to_pandas(), np.asarray(encoded.indices)
    iso = match_pattern(encoded.dictionary, _ISO + _TIME) & (not uses_date_format)
    has_timezone = match_pattern(encoded.dictionary, ".*:[0-9.]+ ?(?:Z|UTC|[-+][0-9:]+)")
    dates = pd.to_datetime(
        strings.where(iso).str.removesuffix(" UTC"), format="ISO8601", errors="coerce", utc=True
    ).dt.tz_localize(None)
    if not dates.dt.nanosecond.any():
        dates = dates.dt.as_unit("us")
    if (unparsed := dates.isna().to_numpy()).any():
        others = cells.select(unparsed[indices])
        formats = (
            [date_format]
            if uses_date_format and date_format
            else _infer_formats(strings[unparsed], others)
        )
        results = [_parse_with_format(strings[unparsed], candidate) for candidate in formats]
        max_count = max((result.count() for result in results), default=0)
        best = [(f, r) for f, r in zip(formats, results, strict=True) if r.count() == max_count]
        for (candidate, first), (alternative, second) in product(best[:1], best[1:]):
            differ = (first != second).reindex(strings.index, fill_value=False).to_numpy()
            if max_count == unparsed.sum() and differ.any():
                raise CellParseError(
                    f"{cells.select(differ[indices]).describe_first()}, is ambiguous: the day or "
                    f"the month may come first. Set {format_option('date_format')} to "
                    f"{candidate!r} or {alternative!r}.",
                    cells,
                )
        dates = dates.fillna(best[0][1]) if best else dates
    if (is_invalid := dates.isna().to_numpy() | (has_timezone != has_timezone[0])).any():
        hint = f" If it is a date, set {format_option('date_format')} to its format."
        raise cells.select(is_invalid[indices]).build_parse_error("date", hint)
    column: pd.Series[pd.Timestamp] = dates.dt.tz_localize("UTC" if has_timezone[0] else None)
    return column.iloc[indices]
