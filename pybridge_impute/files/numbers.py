"""Parsing of numbers with decimal marks, digit grouping and units."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.arrays import Floats, Ints
from ..errors import DataError
from .cells import CellParseError, RawColumn, is_in, match_pattern, screen_columns
from .options import format_option

_GROUP_SEPARATOR = {".": ",", ",": "."}
_GROUP_SPACES = " '\u00a0\u2009\u202f\u2019"
_SIGN = "[-+\u2212]?"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
CURRENCY_SIGNS = "$€£¥₹\uffe5"
_CURRENCY = f"[{CURRENCY_SIGNS}]"
_SPACE = "[ \u00a0\u202f]?"
_UNIT_PREFIX, _UNIT_SUFFIX = f"{_CURRENCY}{_SPACE}", f"{_SPACE}(?:%|{_CURRENCY})"


def _build_ungrouped_pattern(mark: str) -> str:
    return f"(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+){_EXPONENT}|(?i:inf|infinity)"


def _build_number_pattern(mark: str) -> str:
    group = f"[{_GROUP_SEPARATOR[mark]}{_GROUP_SPACES}]"
    three = f"{group}[0-9]{{3}}"
    # Indian digit grouping has groups of two before the last: 12,34,567.
    grouped = f"[1-9][0-9]{{0,2}}(?:{three})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+{three}"
    digits = f"{_build_ungrouped_pattern(mark)}|(?:{grouped})(?:[{mark}][0-9]*)?"
    return f"(?:{_SIGN}(?:{_UNIT_PREFIX})?|{_UNIT_PREFIX}{_SIGN})(?:{digits})(?:{_UNIT_SUFFIX})?"


_NUMBER = {mark: _build_number_pattern(mark) for mark in ".,"}
NUMBER = f"{_NUMBER['.']}|{_NUMBER[',']}"
# A value beyond a detection limit, or a negative number in accounting notation.
_QUALIFIED_NUMBER = f"[<>≤≥~]=? *(?:{NUMBER})|\\((?:{NUMBER})\\)|(?:{NUMBER})-"


def find_decimal(
    columns: list[RawColumn],
    select_observed: Callable[[RawColumn], RawColumn],
    default: str | None,
) -> str:
    """Return the file's decimal mark. `default` is the file type's usual mark, if any."""
    evidence: dict[str, RawColumn] = {}
    ambiguous = None
    strings = [cells.strings for cells in columns]
    for column, has_point, has_comma in zip(
        columns, screen_columns(strings, "."), screen_columns(strings, ","), strict=True
    ):
        if not (has_comma or (has_point and "." not in evidence)):
            continue
        if not (cells := select_observed(column)).is_majority_match(NUMBER):
            continue
        has_separator = pc.or_(*(pc.match_substring(cells.strings, mark) for mark in ".,"))
        sample = cells.select(np.asarray(has_separator, bool)).sample()
        point, comma = sample.match(_NUMBER["."]), sample.match(_NUMBER[","])
        for mark, is_exclusive in (".", point & ~comma), (",", comma & ~point):
            if is_exclusive.any():
                evidence.setdefault(mark, sample.select(is_exclusive))
        matches_both = (
            point
            & comma
            & ~sample.match(f"[^{default}]*[{default}][0-9]*[^.,]*" if default else "")
        )
        ambiguous = ambiguous or sample.select(matches_both)
    if len(evidence) == 2:
        raise DataError(
            f"The file mixes decimal marks: {evidence['.'].describe_first()}, but "
            f"{evidence[','].describe_first()}. Correct the file, or name a column that is not "
            f"numbers in {format_option('text')}."
        )
    if ambiguous and not evidence:
        raise DataError(
            f"{ambiguous.describe_first()}, is ambiguous: its mark may start decimals or group "
            f"thousands. Set {format_option('decimal')} to the file's decimal mark, '.' or ','."
        )
    return next(iter(evidence), ".")


def parse_numeric_codes(codes: Iterable[str], decimal: str = ".") -> list[float]:
    """Return the numeric missing-value codes in `codes`, as floats."""
    normalized = [code.replace(decimal, ".") for code in codes]
    return [
        float(code)
        for code in normalized
        if re.fullmatch(f"[-+]?(?:{_build_ungrouped_pattern('.')})", code)
    ]


def _is_lossy_as_number(cells: RawColumn) -> bool:
    """Return whether parsing the cells as numbers would lose leading zeros or precision."""
    if not cells.match("0[0-9]+|[-+]?[0-9]{16,}").any() or cells.match(".*[.,].*").any():
        return False
    long = cells.select(cells.match("[-+]?[0-9]{16,}")).strings.to_pylist()
    return bool(cells.match("0[0-9]+").any()) or any(
        len(s) > 20 or abs(int(s)) > 2**53 for s in long
    )


def _strip_percent_or_currency(cells: RawColumn) -> tuple[RawColumn, str]:
    """Remove and return a percent or currency sign. Mixed signs imply mixed scales, and raise."""
    signs = pc.replace_substring_regex(cells.strings, f"[^%{CURRENCY_SIGNS}]+", "")
    is_same_unit = is_in(signs, [signs[0].as_py()])
    if not is_same_unit.all():
        raise CellParseError(
            f"The units differ between {cells.describe_first()}, and "
            f"{cells.select(~is_same_unit).describe_first()}. Correct the file, or name the "
            f"column in {format_option('text')}.",
            cells.select(~is_same_unit),
        )
    first = cells.strings[0].as_py()
    prefix, suffix = (
        re.match(f"{_SIGN}({_UNIT_PREFIX})", first),
        re.search(f"{_UNIT_SUFFIX}$", first),
    )
    stripped = pc.replace_substring_regex(cells.strings, f"[%{CURRENCY_SIGNS}]", "")
    unit = f"{prefix[1] if prefix else ''}{{}}{suffix[0] if suffix else ''}"
    return replace(cells, strings=stripped), unit


def parse_numbers(cells: RawColumn, decimal: str) -> tuple[Floats | Ints, str] | None:
    """Return the cells' values and their unit, or None if they are text."""
    if not cells.is_majority_match(f"{NUMBER}|{_QUALIFIED_NUMBER}") or _is_lossy_as_number(cells):
        return None
    unit = "{}"
    strings = cells.strings
    if not cells.match(f"-?(?:{_build_ungrouped_pattern(decimal)})").all():
        is_valid = cells.match(_NUMBER[decimal])
        if not is_valid.all():
            numbers = cells.match(NUMBER)
            if not numbers.any() or (
                numbers.mean() < 0.5 and not (numbers | cells.match(_QUALIFIED_NUMBER)).all()
            ):
                return None  # Bands such as <18, 18-64, >64.
            hint = (
                f" If {_GROUP_SEPARATOR[decimal]!r} is the decimal mark, set "
                f"{format_option('decimal')} to it."
            )
            raise cells.select(~is_valid).build_parse_error(
                "number", hint if numbers[~is_valid][0] else ""
            )
        cells, unit = _strip_percent_or_currency(cells)
        strings = pc.replace_substring_regex(
            cells.strings, f"^\\+|[{_GROUP_SEPARATOR[decimal]}{_GROUP_SPACES}]", ""
        )
        strings = pc.replace_substring(strings, "\u2212", "-")
    if (
        match_pattern(strings[:1], "-?[0-9]+").all()
        and match_pattern(strings, "-?[0-9]{1,18}").all()
    ):
        return np.asarray(strings.cast(pa.int64())), unit
    if decimal == ",":
        strings = pc.replace_substring(strings, ",", ".")
    return np.asarray(strings.cast(pa.float64())), unit
