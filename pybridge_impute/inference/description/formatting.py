"""The text of a table of characteristics."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from ...data.decode import make_object_index
from .statistics import OVERALL, Variable

Summary = Literal["mean", "median", "categorical"]


def format_level(level: object) -> str:
    """Return the display text of a category."""
    if isinstance(level, bool | np.bool_):
        return "yes" if level else "no"
    return f"{level:.15g}" if isinstance(level, float) else str(level)


def format_lines(
    variable: Variable, statistics: Mapping[Any, Mapping[str, float]], summary: Summary
) -> Iterator[tuple[Any, ...]]:
    """Yield a variable's lines of text: its label, a level, a cell for each group, and Missing."""
    levels = variable.levels or ("",)
    overall = statistics[levels[0], OVERALL]
    missing = _format_count(overall["missing"], 100 * overall["missing"] / overall["rows"])
    missing = missing if overall["missing"] else "0"
    if levels == (0, 1):  # Booleans too. The other level is the remainder.
        levels = levels[1:]
    spread = overall["q3"] - overall["q1"] if summary == "median" else overall.get("sd", 0)
    decimals = _count_decimals(spread or overall.get("sd", 0) or abs(overall.get("mean", 0)))
    for level in levels:
        rows = [row for (row_level, _), row in statistics.items() if row_level == level]
        if variable.levels:
            name = format_level(level)
            cells = [_format_count(row["n"], row["percent"]) for row in rows]
        else:
            name = "median [IQR]" if summary == "median" else "mean (SD)"
            cells = [_format_center_and_spread(row, summary, decimals) for row in rows]
        yield variable.label, name, *cells, missing
        missing = ""


def _count_decimals(spread: float) -> int:
    """Return the decimal count that shows two digits of `spread`, or three from 10 to 100."""
    if not 0 < spread < np.inf:
        return 1
    return 0 if spread >= 100 else max(1, 1 - int(np.floor(np.log10(spread))))


def _format_count(n: float, percent: float) -> str:
    return "" if np.isnan(percent) else f"{n:,.0f} ({percent:.1f})"


def _format_center_and_spread(row: Mapping[str, float], summary: Summary, decimals: int) -> str:
    if not row["n"]:
        return ""
    text = {name: f"{value:z,.{decimals}f}" for name, value in row.items()}
    if summary == "median":
        return "{median} [{q1} to {q3}]".format(**text)
    return text["mean"] if np.isnan(row["sd"]) else "{mean} ({sd})".format(**text)


def build_index(keys: Any, names: list[str]) -> pd.MultiIndex:
    """Return an index whose levels are not sorted, as names of any type may be mixed."""
    levels: list[Any] = []
    codes = []
    for part in zip(*keys, strict=True):
        code_by_key = {key: code for code, key in enumerate(dict.fromkeys(part))}
        levels.append(make_object_index(code_by_key))
        codes.append([code_by_key[key] for key in part])
    return pd.MultiIndex(levels, codes, names=names)
