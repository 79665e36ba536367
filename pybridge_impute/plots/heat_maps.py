"""Heat maps of errors by column and method, and of correlations between columns."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure as Canvas

from ..common.checks import check_number
from ..data.arrays import Floats, compute_pairwise_correlation
from ..data.encode import get_content_type, to_floats
from ..data.frames import as_frame
from ..errors import DataError, ParameterError
from .canvas import DARK_GREY, FONT_SIZE, add_colour_bar, create_panels, measure_text_width
from .figure import Figure
from .formatting import choose_decimals, format_number
from .methods import format_method_labels, resolve_metric
from .missingness import MAX_COLUMNS
from .sketch import FigureBuilder
lazy from ..evaluation.comparison.result import Comparison

_MAX_BLOCK_ROWS = 52
_MAX_ANNOTATED_COLUMNS = 15
_UNSCALED_METRICS = ("rmse", "mae", "mse")
_RELATIVE_METRICS = ("scaled_error", "nrmse", "pfc", "variance_ratio")
_MIN_PAIRS = 3  # Two points always lie on a line.


class _Row(NamedTuple):
    """A heat map row: the cells of a data column, or a group heading if `texts` is empty."""

    label: str
    shades: Floats
    texts: tuple[str, ...] = ()
    best: tuple[bool, ...] = ()


def column_errors(
    comparison: Comparison,
    metric: str = "scaled_error",
    cells: str = "masked",
    groups: Mapping[Any, Hashable] | pd.Series | None = None,
) -> Figure:
    """Plot a heat map of a metric by column and method, with each column's best in bold.

    Parameters
    ----------
    comparison : Comparison
    metric, cells : str
        As for `Comparison.by_column`. A metric in the columns' own units is shaded row by row.
    groups : dict or Series, optional
        Each column's group, such as a region. Columns with no group come last.
    """
    builder, record = FigureBuilder(), resolve_metric(comparison, metric)
    metric = record.name
    summary = comparison.summary(cells=cells, rank_by=metric)
    table = comparison.by_column(metric, cells=cells)[summary.index]
    scored = table.notna().any(axis=1)
    if not scored.all():
        builder.notes.append(f"Columns without this metric are left out: {(~scored).sum():,}.")
    table = table[scored]
    losses = table.apply(record.loss).to_numpy(float)
    min_losses = np.nanmin(losses, axis=1)
    selected = builder.select_largest(min_losses, MAX_COLUMNS, "columns with the largest errors")
    values, best = table.to_numpy(float)[selected], (losses == min_losses[:, np.newaxis])[selected]
    shades, scale = values, record.get_axis_label(cells)
    if metric in _UNSCALED_METRICS:
        row_max = np.nanmax(values, axis=1, keepdims=True)
        shades, scale = (
            values / np.where(row_max, row_max, 1),
            f"{scale},\nrelative to row's largest",
        )
    names = table.index[selected]
    rows = [
        _Row(label, shades[k], _format_cells(values[k], metric), tuple(best[k]))
        for k, label in enumerate(builder.format_labels(names))
    ]
    if groups is not None:
        rows = _group_rows(builder, rows, list(names), groups)
    methods = format_method_labels(builder, comparison, table.columns)
    builder.notes.append("Means over all runs, with each column's best in bold.")
    drawing = partial(_draw_errors, rows, methods, scale, record.best == "one")
    return builder.draw_with_matplotlib(f"{record.label} by column and method", drawing)


def correlations(data: object, threshold: float | None = None) -> Figure:
    """Plot a heat map of Pearson's correlations between numeric columns, on complete pairs.

    Parameters
    ----------
    data : DataFrame or array
    threshold : float, optional
        Pairs whose correlation is no larger than this, in either direction, are left blank.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> pbi.plots.correlations(pbi.load_dataset("airquality"), threshold=0.6).title
    'Correlations beyond ±0.6: 2 of 15 pairs of columns'
    """
    frame, builder = as_frame(data), FigureBuilder()
    if threshold is not None:
        check_number("threshold", threshold, 0, 1)
    kinds = ("numeric", "integer", "logical")
    numeric_columns = [
        j for j, (_, series) in enumerate(frame.items()) if get_content_type(series) in kinds
    ]
    if len(numeric_columns) < 2 or frame.empty:
        raise DataError(
            f"Correlations need two columns of numbers and at least one row; data has "
            f"{len(numeric_columns)} such columns and {len(frame):,} rows."
        )
    if len(numeric_columns) > MAX_COLUMNS:
        builder.notes.append(
            f"Showing the first {MAX_COLUMNS} columns, of {len(numeric_columns):,}."
        )
        numeric_columns = numeric_columns[:MAX_COLUMNS]
    values = np.array([to_floats(frame.iloc[:, j]) for j in numeric_columns]).T
    values[np.isinf(values)] = np.nan
    with threadpool_limits(1):  # On a busy machine, threads make this many times slower.
        r, pair_counts = compute_pairwise_correlation(values, values)
    r[pair_counts < _MIN_PAIRS] = np.nan
    builder.notes.append("Pearson's r, on the rows that have both values.")
    if np.isnan(r).any():
        builder.notes.append("Grey pairs share too few rows, or one of the two is constant.")
    title, is_weak = "Correlations between columns", np.zeros(r.shape, bool)
    if threshold is not None:
        is_weak, pairs = np.abs(r) <= threshold, np.abs(r[np.triu_indices(len(r), 1)])
        count = f"{(pairs > threshold).sum():,} of {len(pairs):,}"
        title = f"Correlations beyond ±{threshold:g}: {count} pairs of columns"
    labels = builder.format_labels(frame.columns[numeric_columns])
    return builder.draw_with_matplotlib(title, partial(_draw_correlations, r, is_weak, labels))


def _format_cells(row: Floats, metric: str) -> tuple[str, ...]:
    decimals = choose_decimals(row)
    if metric in _RELATIVE_METRICS and np.nanmax(row) < 100:
        decimals = 2
    return tuple("" if np.isnan(value) else format_number(value, decimals) for value in row)


def _group_rows(
    builder: FigureBuilder, rows: list[_Row], names: list[Hashable], groups: Any
) -> list[_Row]:
    if not isinstance(groups, Mapping | pd.Series) or not any(name in groups for name in names):
        raise ParameterError(
            f"groups must be a dict or Series that maps column names, such as {names[0]!r}, to "
            "their groups."
        )
    members: dict[Hashable, list[_Row]] = {}
    for row, name in zip(rows, names, strict=True):
        members.setdefault(None if pd.isna(group := groups.get(name)) else group, []).append(row)
    grouped = []
    for group in sorted(members, key=lambda group: group is None):
        (heading,) = builder.format_labels(["Other" if group is None else group])
        grouped += [_Row(heading, np.full_like(rows[0].shades, np.nan)), *members[group]]
    return grouped


def _split_blocks(rows: list[_Row]) -> list[list[_Row]]:
    """Split `rows` into blocks of equal height, keeping each heading with its first row."""
    count = -(-len(rows) // _MAX_BLOCK_ROWS)
    boundaries = [-(-len(rows) * k // count) for k in range(1, count)]
    boundaries = [boundary - (not rows[boundary - 1].texts) for boundary in boundaries]
    return [
        rows[start:stop] for start, stop in zip([0, *boundaries], [*boundaries, None], strict=True)
    ]


def _draw_errors(
    rows: list[_Row], methods: list[str], scale: str, diverging: bool, canvas: Canvas
) -> None:
    blocks = _split_blocks(rows)
    max_height, is_dense = max(map(len, blocks)), len(rows) > 20
    width = max(
        0.42 if is_dense else 0.6, measure_text_width(t for row in rows for t in row.texts) + 0.1
    )
    size = (width * len(methods), (0.165 if is_dense else 0.27) * max_height)
    spacing = (measure_text_width(row.label for row in rows) * 1.15 + 0.3, 0.0)
    shades = np.array([row.shades for row in rows])
    # Clip the colour scale, or a few outliers would give all other cells the same shade.
    upper_fence = np.nanquantile(shades, [0.25, 0.75]) @ [-3, 4]
    low, high = np.nanmin(shades), min(np.nanmax(shades), max(upper_fence, 1))
    if diverging:
        half_range = max(1 - low, high - 1, 0.01)
        low, high = 1 - half_range, 1 + half_range
    colours = {"cmap": "RdBu_r" if diverging else "YlGnBu", "vmin": low, "vmax": high + 1e-12}
    all_axes = create_panels(
        canvas, [""] * len(blocks), size, spacing, len(blocks), share_axes=False
    )
    for axes, block in zip(all_axes, blocks, strict=True):
        mesh = _draw_cells(axes, np.array([row.shades for row in block]), colours)
        axes.set_yticks(
            range(len(block)), [row.label for row in block], fontsize=FONT_SIZE - is_dense
        )
        axes.set_ylim(max_height - 0.5, -0.5)
        axes.tick_params(labeltop=True, labelbottom=False)
        _set_column_labels(axes, methods, width, slant=True)
        for y, (row, label) in enumerate(zip(block, axes.get_yticklabels(), strict=True)):
            label.set_fontweight("normal" if row.texts else "bold")
            for x, (text, best) in enumerate(zip(row.texts, row.best, strict=True)):
                _annotate_cell(
                    axes, mesh, (x, y), row.shades[x], text, FONT_SIZE - 1 - is_dense, best
                )
    add_colour_bar(canvas, mesh, scale, extend="max" if np.nanmax(shades) > high else "neither")


def _draw_correlations(r: Floats, is_weak: Any, labels: list[str], canvas: Canvas) -> None:
    is_annotated = len(r) <= _MAX_ANNOTATED_COLUMNS
    cell = 0.48 if is_annotated else max(0.115, 6 / len(r))
    (axes,) = create_panels(canvas, [""], (cell * len(r), cell * len(r)), (0, 0), 1)
    colours = {"cmap": colormaps["RdBu_r"].with_extremes(bad="#bbbbbb"), "vmin": -1, "vmax": 1}
    mesh = _draw_cells(axes, np.where(is_weak, 0, r), colours)
    axes.set_yticks(range(len(r)), labels)
    axes.set_ylim(len(r) - 0.5, -0.5)
    _set_column_labels(axes, labels, cell, slant=False)
    axes.tick_params(labelsize=min(FONT_SIZE, 58 * cell))
    for y, x in np.argwhere(~is_weak & ~np.isnan(r) & is_annotated):
        _annotate_cell(axes, mesh, (x, y), r[y, x], format_number(r[y, x], 2), FONT_SIZE - 1)
    add_colour_bar(canvas, mesh, "Correlation", ticks=[-1, -0.5, 0, 0.5, 1])


def _draw_cells(axes: Axes, shades: Floats, colours: dict[str, Any]) -> Any:
    y_edges, x_edges = (np.arange(count + 1) - 0.5 for count in shades.shape)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return axes.pcolormesh(x_edges, y_edges, shades, edgecolors="white", linewidth=0.3, **colours)


def _set_column_labels(axes: Axes, labels: list[str], width: float, *, slant: bool) -> None:
    """Set the x tick labels, rotating them if they are wider than a cell."""
    rotation: dict[str, Any] = {}
    if measure_text_width(labels) > 0.95 * width:
        rotation = (
            {"rotation": 45, "ha": "left", "rotation_mode": "anchor"} if slant else {"rotation": 90}
        )
    axes.set_xticks(range(len(labels)), labels, **rotation)


def _annotate_cell(
    axes: Axes,
    mesh: Any,
    position: tuple[int, int],
    shade: float,
    text: str,
    font_size: float,
    bold: bool = False,
) -> None:
    is_dark = np.dot(mesh.to_rgba(shade)[:3], [0.3, 0.59, 0.11]) < 0.52
    font = {"color": "white" if is_dark else DARK_GREY, "weight": "bold" if bold else "normal"}
    axes.text(
        *position, text, font, size=font_size, ha="center", va="center_baseline", in_layout=False
    )
