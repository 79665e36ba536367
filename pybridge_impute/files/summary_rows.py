"""Detection of rows that are not cases: trailing totals and statistics, and a repeated header."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ..data.arrays import Mask
from ..errors import DataError
from .cells import RawColumn, is_in
from .full_width import convert_cell_width
from .grid import Grid
from .options import format_option

_TOTAL = re.compile(
    r"(?:grand |sub-?|column )?total(?:s|e|es|t)?|totaal|overall|average|summe|gesamt(?:summe)?"
    r"|insgesamt|mittelwert|durchschnitt|moyenne|promedio|iqr|std\.? ?error|razem|celkem|toplam"
    r"|итого|всего|среднее|合計|合计|总计|平均|합계"
)
# Each may also be a name or a code: Max, or SD for South Dakota.
_STATISTICS = {
    "sum": "sum|all|suma|soma|somma|somme|summa",
    "mean": "mean|avg|m[eé]dia|mw",
    "median": "median",
    "std": r"s\.?d|std?\.? ?dev(?:iation)?|std|standard deviation",
    "sem": "sem?|standard error",
    "var": "var|variance",
    "min": "min|minimum",
    "max": "max|maximum",
    "count": "n|count",
}
_MAX_SUMMARY_ROWS = 12


def _normalize_label(cell: str) -> str:
    """Return the word in a cell such as ``Total:``, ``Mean (SD)`` or ``Overall mean``."""
    word = re.sub(r"\s*[(±].*|\W+$", "", cell.casefold())
    return re.sub("^(?:overall|grand|column) (?=mean|average|median|sum)", "", word)


def _find_statistic(label: str) -> str | None:
    """Return the statistic that a label starts with, as in ``mean age``."""
    matches = (key for key, words in _STATISTICS.items() if re.match(rf"({words})( \D*)?$", label))
    return next(matches, None)


def _compare_with_statistic(
    frame: pd.DataFrame, row: int, end: int, statistic: str
) -> Iterator[bool]:
    """Yield, for each number in `row`, whether it is the rounded `statistic` of rows ``:end``."""
    for _, column in frame.items():
        if column.dtype.kind not in "iuf" or pd.isna(value := column.iloc[row]):
            continue
        above = column.iloc[:end].dropna().astype(float)
        if above.min() < above.max() and np.isfinite(above).all():
            decimals = len(np.format_float_positional(float(value)).partition(".")[2])
            exact: Any = above.agg(statistic)
            yield abs(exact - value) <= 0.5 * 10.0**-decimals + 1e-9 * abs(value)


def _count_if_all_equal(frame: pd.DataFrame, end: int, statistic: str) -> int:
    """Count the numbers in row `end` that equal the `statistic`, or return 0 if one differs."""
    count = 0
    for is_equal in _compare_with_statistic(frame, end, end, statistic) if end > 2 else ():
        if not is_equal:
            return 0
        count += 1
    return count


def _count_maxima(numbers: pd.DataFrame, row: int) -> int:
    """Count the numbers in `row` that exceed all those above them."""
    return int((numbers.iloc[:row].max() < numbers.iloc[row]).sum())


def check_no_summary(
    grid: Grid, frame: pd.DataFrame, has_values: Mask, unparsed: list[RawColumn]
) -> None:
    """Raise a `DataError` for trailing totals or statistics, which would be read as cases.

    `has_values` marks the rows of `frame` that have an observed value.
    """
    texts = [c for c, dtype in zip(grid.columns, frame.dtypes, strict=True) if dtype.kind == "O"]
    tail = range(len(frame) - 1, max(len(frame) - 1 - _MAX_SUMMARY_ROWS, 0), -1)
    labelled: dict[int, tuple[RawColumn, str]] = {}
    for column, row in product(texts, tail):
        label = _normalize_label(cell := column.strings[row].as_py())
        is_summary = _TOTAL.fullmatch(label) or _find_statistic(label)
        if is_summary and (same := is_in(column.strings, [cell])).sum() == 1:
            labelled.setdefault(row, (column.select(same), label))
    last_case = next((r for r in tail if r not in labelled and has_values[r]), 0)
    below = {_find_statistic(label) for row, (_, label) in labelled.items() if row > last_case}
    # A word among identifiers, or a cell such as 12.3 (4.5), makes its column unparsable.
    has_invalid_cell = any(invalid.rows[0] > last_case for invalid in unparsed)
    has_several_statistics = len(below) > 1 and below != {"min", "max"}
    matches, end = [], len(frame)
    for row, (cell, label) in sorted(labelled.items()):
        is_last = row > last_case
        is_first_cell = is_last and frame.iloc[row].first_valid_index() == cell.name
        statistic = _find_statistic(label) or "sum"
        equalities = list(_compare_with_statistic(frame, row, min(row, end), statistic))
        # A row with cases below it is a summary only if more than one number equals the statistic.
        is_confirmed = 2 * sum(equalities) > len(equalities) and (is_last or sum(equalities) > 1)
        if is_confirmed or (
            is_first_cell
            and (_TOTAL.fullmatch(label) or has_invalid_cell or has_several_statistics)
        ):
            matches.append(cell.describe_first())
            end = min(row, end)
    if tail and not matches:
        end = len(frame) - 1
        sum_count = _count_if_all_equal(frame, end, "sum")
        if 1 < sum_count <= _count_maxima(frame.select_dtypes("number"), end):
            matches.append(f"The last {grid.columns[0].row_term}, which holds each column's sum")
        # A mean-imputed case has a label in the first column; a row of means without one is a
        # summary.
        if (
            pd.isna(frame.iloc[end, 0])
            and _count_if_all_equal(frame, end, "mean") > 1
            and (frame.select_dtypes("number").iloc[end].astype(float) % 1 > 0).any()
        ):
            matches.append(f"The last {grid.columns[0].row_term}, which holds each column's mean")
        for invalid in unparsed:
            is_word = not invalid.match(".*[0-9].*").any()
            if invalid.name == grid.columns[0].name and invalid.rows[0] == end and is_word:
                matches.append(invalid.describe_first())
    if matches:
        lines = grid.columns[0].lines
        last = np.flatnonzero(has_values[:end]).max(initial=0)
        raise DataError(
            f"{matches[0]}, looks like a summary of the rows above. Set "
            f"{format_option('last_row')}: {lines[last]} to end the table above it, or "
            f"{lines[-1]} to keep every row."
        )


def check_no_second_table(grid: Grid, unparsed: list[RawColumn]) -> None:
    """Raise a `DataError` if the header is repeated among the rows, as in concatenated files."""
    for invalid in unparsed:
        names = grid.header_cells[[cells.name for cells in grid.columns].index(invalid.name)]
        if repeated := invalid.select(is_in(invalid.strings, list(map(convert_cell_width, names)))):
            raise DataError(
                f"{repeated.describe_first()}, repeats the header. Delete that "
                f"{invalid.row_term}, or set {format_option('last_row')} to end the table above "
                "it."
            )
