"""Plots of a table's missing values by naniar, visdat and mice.

The counts are computed in Python, so R receives a small table for data of any size.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from ..common.formatting import format_list
from ..data.arrays import Floats, Ints, Mask
from ..data.encode import encode_column, get_content_type, to_floats
from ..data.frames import get_column_positions
from ..diagnostics.covariate import resolve_covariate
from ..diagnostics.patterns import find_patterns, get_frame_and_mask
from ..errors import DataError
from .canvas import create_panels
from .figure import Figure
from .formatting import format_percent
from .sketch import FigureBuilder

NARROW, MAX_COLUMNS = 30, 120
MAX_BANDS = 250  # Each band is then three pixels high, and over one pixel on a screen.
MAX_GROUPS = 60
MAX_PATTERNS = 40
MAX_SETS = 12
MAX_POINTS = 10_000
_GRID_SIZE = 200
_MAX_PATTERN_ROWS = 5_000


def vis_miss(data: object, *, sort_miss: bool = False) -> Figure:
    """Map the missing values cell by cell, with ``visdat::vis_miss``.

    A long table is drawn in bands of rows, shaded by their fraction of missing values. One missing
    value is enough to shade a band, and the percentages refer to the whole table.

    Parameters
    ----------
    data : DataFrame or array
    sort_miss : bool, default False
        Whether to put the most incomplete columns first.
    """
    frame, missing = get_frame_and_mask(data)
    builder, counts, total = FigureBuilder(), missing.sum(axis=0), int(missing.sum())
    selected = _select_incomplete_columns(builder, counts)
    if sort_miss:
        selected = selected[np.argsort(-counts[selected], kind="stable")]
    labels = _format_percent_labels(builder, frame, counts, selected)
    missing_percent, present_percent = (
        format_percent(total, missing.size),
        format_percent(missing.size - total, missing.size),
    )
    return builder.draw_with_r(
        f"Map of missing values: {missing_percent} of {missing.size:,} cells are missing",
        "vis_miss",
        fractions=_compute_band_fractions(builder, missing[:, selected]),
        rows=len(frame),
        labels=labels,
        legend=[f"Missing ({missing_percent})", f"Present ({present_percent})"],
    )


def plot_missingness_map(data: object) -> Figure:
    """Map the missing values as `vis_miss` does, with matplotlib."""
    frame, missing = get_frame_and_mask(data)
    builder, counts, row_count = FigureBuilder(), missing.sum(axis=0), len(frame)
    selected = _select_incomplete_columns(builder, counts)
    labels = _format_percent_labels(builder, frame, counts, selected)
    fractions = _compute_band_fractions(builder, missing[:, selected])
    shades = np.where(fractions > 0, 0.4 + 0.6 * fractions, 0.1)

    def draw_map(canvas: Any) -> None:
        (axes,) = create_panels(canvas, [""], (max(4, 0.17 * len(labels)), 4), (0, 0), 1)
        extent = (-0.5, len(labels) - 0.5, row_count, 0)
        axes.imshow(
            shades, "Greys", aspect="auto", interpolation="none", vmin=0, vmax=1, extent=extent
        )
        axes.set_xticks(range(len(labels)), labels, rotation=60, ha="left")
        axes.xaxis.tick_top()
        axes.set_ylabel("Rows")

    percentage = format_percent(int(missing.sum()), missing.size)
    return builder.draw_with_matplotlib(
        f"Map of missing values, in black: {percentage} of {missing.size:,} cells", draw_map
    )


def vis_dat(data: object, *, sort_type: bool = True) -> Figure:
    """Map each column's type and missing values, with ``visdat::vis_dat``.

    Parameters
    ----------
    data : DataFrame or array
    sort_type : bool, default True
        Whether to put columns of one type together.
    """
    frame, missing = get_frame_and_mask(data)
    builder = FigureBuilder()
    selected = _select_incomplete_columns(builder, missing.sum(axis=0))
    return builder.draw_with_r(
        "Map of column types and missing values",
        "vis_dat",
        fractions=_compute_band_fractions(builder, missing[:, selected]),
        rows=len(frame),
        labels=builder.format_labels(frame.columns[selected]),
        types=[get_content_type(frame.iloc[:, j]) for j in selected],
        sort_type=bool(sort_type),
    )


def gg_miss_var(data: object, *, show_pct: bool = False) -> Figure:
    """Plot the number of missing values in each column, with ``naniar::gg_miss_var``.

    Parameters
    ----------
    data : DataFrame or array
    show_pct : bool, default False
        Whether to plot percentages instead.
    """
    frame, missing = get_frame_and_mask(data)
    builder, counts = FigureBuilder(), missing.sum(axis=0)
    selected = _select_columns(builder, counts)
    return builder.draw_with_r(
        f"Missing values by column: {np.count_nonzero(counts)} of {len(counts)} are incomplete",
        "gg_miss_var",
        counts=counts[selected],
        rows=len(frame),
        labels=builder.format_labels(frame.columns[selected]),
        show_pct=bool(show_pct),
    )


def gg_miss_case(data: object, *, show_pct: bool = False) -> Figure:
    """Plot the number of missing values in each row, most first, with ``naniar::gg_miss_case``.

    Parameters
    ----------
    data : DataFrame or array
    show_pct : bool, default False
        Whether to plot percentages instead.
    """
    frame, missing = get_frame_and_mask(data)
    builder, counts = FigureBuilder(), np.sort(missing.sum(axis=1))[::-1]
    starts = _compute_band_starts(builder, len(frame), "drawn at its largest count")
    return builder.draw_with_r(
        f"Missing values by row: {np.count_nonzero(counts):,} of {len(counts):,} are incomplete",
        "gg_miss_case",
        counts=counts[starts],
        rows=len(frame),
        columns=frame.shape[1],
        show_pct=bool(show_pct),
    )


def gg_miss_fct(data: object, fct: Hashable | pd.Series) -> Figure:
    """Plot each column's percentage of missing values within groups, with ``naniar::gg_miss_fct``.

    Parameters
    ----------
    data : DataFrame or array
    fct : column name or Series
        The groups. Rows in which it is missing form a separate group.
    """
    frame, missing = get_frame_and_mask(data)
    series, other_columns = resolve_covariate(frame, fct, "fct")
    if not other_columns.any():
        raise DataError(f"The table has no column to plot besides {series.name!r}.")
    codes, column = encode_column(series, 0, categorical=True)
    if get_content_type(series) in ("numeric", "integer") and len(column.levels) > MAX_GROUPS:
        raise DataError(
            f"{series.name!r} has {len(column.levels):,} different numbers, too many for groups. "
            "Pass bins instead, such as pandas.qcut(column, 5)."
        )
    names = [*column.levels, "(missing)"]
    groups = np.nan_to_num(codes, nan=len(column.levels)).astype(np.intp)
    builder, sizes = FigureBuilder(), np.bincount(groups)
    group_indices = np.flatnonzero(sizes)
    group_indices = group_indices[
        builder.select_largest(sizes[group_indices], MAX_GROUPS, "largest groups")
    ]
    selected = np.flatnonzero(other_columns)[
        _select_columns(builder, missing.sum(axis=0)[other_columns])
    ]
    counts = np.array([np.bincount(groups[missing[:, j]], minlength=len(sizes)) for j in selected])
    (name,) = builder.format_labels(["Group" if series.name is None else series.name])
    return builder.draw_with_r(
        f"Percentage of missing values by {name}",
        "gg_miss_fct",
        percentages=100 * counts[:, group_indices] / sizes[group_indices],
        labels=builder.format_labels(frame.columns[selected]),
        groups=builder.format_labels(names[group] for group in group_indices),
        name=name,
    )


def gg_miss_upset(data: object) -> Figure:
    """Plot how often columns are missing together, with ``naniar::gg_miss_upset``.

    Parameters
    ----------
    data : DataFrame or array
        At least two columns must be incomplete.
    """
    frame, missing = get_frame_and_mask(data)
    incomplete = np.flatnonzero(missing.any(axis=0))
    if len(incomplete) < 2:
        actual = (
            f"only {format_list(frame.columns[incomplete])} is" if len(incomplete) else "none is"
        )
        raise DataError(
            f"An upset plot needs two incomplete columns, and {actual}. Use gg_miss_var."
        )
    builder, counts = FigureBuilder(), missing.sum(axis=0)
    selected = incomplete[
        builder.select_largest(counts[incomplete], MAX_SETS, "most incomplete columns")
    ]
    if len(selected) < len(incomplete):
        builder.notes.append("The rows of a bar may lack other columns too.")
    masks, sizes, _ = find_patterns(missing[:, selected])
    masks, sizes = masks[masks.any(axis=1)], sizes[masks.any(axis=1)]
    bars = builder.select_largest(sizes, MAX_PATTERNS, "commonest combinations")
    return builder.draw_with_r(
        "Combinations of columns that are missing together",
        "gg_miss_upset",
        masks=masks,
        sizes=sizes,
        bars=len(bars),
        labels=builder.format_labels(frame.columns[selected]),
    )


def md_pattern(data: object) -> Figure:
    """Draw the missing-data patterns, with ``mice::md.pattern``.

    Blue is observed and red is missing. On the left is the number of rows with each pattern, on
    the right the number of columns that it lacks, and beneath each column its missing count.

    Parameters
    ----------
    data : DataFrame or array
    """
    frame, missing = get_frame_and_mask(data)
    if frame.shape[1] < 2:
        raise DataError(
            f"md_pattern needs two columns or more; data has {frame.shape[1]}. Use gg_miss_var."
        )
    builder, counts = FigureBuilder(), missing.sum(axis=0)
    selected = _select_columns(builder, counts)
    masks, sizes = find_patterns(missing[:, selected]).sort_by_count()
    frequent = builder.select_largest(sizes, MAX_PATTERNS, "commonest patterns")
    if len(frequent) < len(sizes):
        percentage = format_percent(int(sizes[frequent].sum()), len(frame))
        builder.notes.append(
            f"They hold {percentage} of the rows; the column totals are for all rows."
        )
    return builder.draw_with_r(
        f"Patterns of missing values: {len(sizes):,} in {len(frame):,} rows",
        "md_pattern",
        masks=masks[frequent],
        sizes=sizes[frequent],
        copies=np.ceil(sizes[frequent] * min(1, _MAX_PATTERN_ROWS / sizes[frequent].sum())),
        counts=counts[selected],
        labels=builder.format_labels(frame.columns[selected]),
    )


def geom_miss_point(data: object, x: Hashable, y: Hashable) -> Figure:
    """Plot two columns with missing values in the margins, with ``naniar::geom_miss_point``.

    Parameters
    ----------
    data : DataFrame or array
    x, y : column name
        Columns of numbers. A missing value is drawn 10% of the range below the smallest one.
    """
    frame, _ = get_frame_and_mask(data)
    points = get_points(frame, x, y)
    builder, incomplete = FigureBuilder(), int(np.isnan(points).any(axis=1).sum())
    if len(points) > MAX_POINTS:
        low, span = np.nanmin(points, axis=0), np.nanmax(points, axis=0) - np.nanmin(points, axis=0)
        cells = np.nan_to_num((points - low) / np.where(span, span, 1) * _GRID_SIZE, nan=-1).round()
        keep = ~pd.Series(cells @ [1, _GRID_SIZE + 2]).duplicated().to_numpy()
        keep[np.linspace(0, len(points) - 1, MAX_POINTS).astype(np.intp)] = True
        points = points[keep]
        builder.notes.append("Some points that others would cover are left out.")
    labels = builder.format_labels([x, y])
    return builder.draw_with_r(
        f"{labels[1]} against {labels[0]}, with missing values in the margins",
        "geom_miss_point",
        points=points,
        labels=labels,
        legend=[f"Missing ({incomplete:,})", f"Not missing ({len(frame) - incomplete:,})"],
    )


def get_points(frame: pd.DataFrame, x: Hashable, y: Hashable) -> Floats:
    """Return the two columns of a scatter plot."""
    return np.column_stack([_get_coordinates(frame, x, "x"), _get_coordinates(frame, y, "y")])


def _get_coordinates(frame: pd.DataFrame, name: Hashable, option: str) -> Floats:
    series = frame.iloc[:, get_column_positions(frame.columns, [name], option)[0]]
    if get_content_type(series) not in ("numeric", "integer"):
        raise DataError(f"Column {name!r} does not hold numbers. For groups, use gg_miss_fct.")
    values = to_floats(series)
    if np.isinf(values).any():
        raise DataError(
            f"Column {name!r} holds infinity, which cannot be plotted. Replace it by NaN."
        )
    if np.isnan(values).all():
        raise DataError(f"Column {name!r} has no observed value. Choose another.")
    return values


def _select_incomplete_columns(builder: FigureBuilder, counts: Ints) -> Ints:
    return builder.select_largest(counts, MAX_COLUMNS, "most incomplete columns")


def _format_percent_labels(
    builder: FigureBuilder, frame: pd.DataFrame, counts: Ints, selected: Ints
) -> list[str]:
    names = zip(builder.format_labels(frame.columns[selected]), counts[selected], strict=True)
    return [f"{name} ({format_percent(count, len(frame))})" for name, count in names]


def _select_columns(builder: FigureBuilder, counts: Ints) -> Ints:
    """Return the indices of the columns to plot, omitting complete columns of a wide table."""
    column_count = max(int(np.count_nonzero(counts)), 2)
    if len(counts) <= max(NARROW, column_count) or column_count > MAX_COLUMNS:
        return _select_incomplete_columns(builder, counts)
    builder.notes.append(f"Complete columns are left out: {len(counts) - column_count:,}.")
    return np.sort(np.argsort(-counts, kind="stable")[:column_count])


def _compute_band_starts(builder: FigureBuilder, row_count: int, description: str) -> Ints:
    """Split the rows into bands whose sizes differ by one at most."""
    band_count = min(row_count, MAX_BANDS)
    if band_count < row_count:
        size = f"{row_count // band_count:,}" + (
            f" or {row_count // band_count + 1:,}" if row_count % band_count else ""
        )
        builder.notes.append(f"Each band of {size} rows is {description}.")
    return np.arange(band_count) * row_count // band_count


def _compute_band_fractions(builder: FigureBuilder, missing: Mask) -> Floats:
    starts = _compute_band_starts(builder, len(missing), "shaded if any of its values is missing")
    counts = np.column_stack(
        [np.add.reduceat(column, starts, dtype=np.intp) for column in missing.T]
    )
    fractions: Floats = counts / np.diff(starts, append=len(missing))[:, np.newaxis]
    return fractions
