"""mice's diagnostic plots, for an imputation by any method or engine."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure as Canvas

from ..common.formatting import format_list
from ..data.arrays import Floats
from ..data.encode import get_content_type, to_floats
from ..data.frames import get_column_positions
from ..diagnostics.chains import get_chain_moments
from ..errors import DataError, ParameterError, RPackageError, SetupError
from ..r.runtime import disable_setup_retries
from ..r.session import get_r_versions
from .canvas import create_panels
from .figure import Figure
from .missingness import get_points
from .sketch import FigureBuilder
lazy from ..core.result import Imputation

MAX_PANELS = 24
MAX_IMPUTATIONS = 20
_MAX_VALUES = 1_000
_MAX_STRIP_POINTS = 30_000


class _Panel(NamedTuple):
    """A column's observed values, and its imputed ones with a row for each imputation."""

    label: object
    observed: Floats
    imputed: Floats


def trace(imputation: Imputation, columns: object = None) -> Figure:
    """Plot the mean and SD of the imputed values by iteration, with mice's ``plot``.

    Converged chains overlap and show no trend.

    Parameters
    ----------
    imputation : Imputation
        A result of mice, with ``maxit`` of 2 or more.
    columns : column name or list of them, optional
        By default, every imputed column.
    """
    chains = get_chain_moments(imputation)
    if chains.mean.shape[1] < 2:
        raise DataError(
            f"A trace needs two iterations or more; got {chains.mean.shape[1]}. Impute again with "
            "a larger maxit."
        )
    builder = FigureBuilder()
    selected = np.flatnonzero(np.isfinite(chains.mean).all(axis=(1, 2)))
    if columns is not None:
        labels = [chains.labels[j] for j in selected]
        selected = selected[
            get_column_positions(labels, columns, "columns, which must be imputed ones,")
        ]
    if not len(selected):
        raise DataError("There is no chain to plot. Choose columns that mice imputed.")
    if len(selected) > MAX_PANELS:
        builder.notes.append(f"Showing the first {MAX_PANELS} imputed columns, of {len(selected)}.")
        selected = selected[:MAX_PANELS]
    title = "Mean and standard deviation of the imputed values, by iteration and chain"
    mean, sd = chains.mean[selected], chains.sd[selected]
    names = builder.format_labels(chains.labels[j] for j in selected)
    try:
        with disable_setup_retries():
            get_r_versions("mice")
    except SetupError, RPackageError:
        return builder.draw_with_matplotlib(title, partial(_draw_chains, mean, sd, names))
    return builder.draw_with_r(title, "trace", mean=mean, sd=sd, labels=names)


def _draw_chains(mean: Floats, sd: Floats, labels: list[str], canvas: Canvas) -> None:
    """Draw the trace plot without R. The arrays have the shape (column, iteration, chain)."""
    titles = [f"{label}: {moment}" for label in labels for moment in ("mean", "SD")]
    column_count = 4 if len(labels) > 6 else 2
    panels = create_panels(canvas, titles, (2.8, 1.1), (0.6, 0.6), column_count, share_axes=False)
    moments = (values for pair in zip(mean, sd, strict=True) for values in pair)
    for axes, values in zip(panels, moments, strict=True):
        axes.plot(np.arange(1, len(values) + 1), values, linewidth=1)
        axes.locator_params("x", integer=True)
    for axes in panels[-column_count:]:
        axes.set_xlabel("Iteration")


def density(imputation: Imputation, columns: object = None) -> Figure:
    """Plot the densities of observed and imputed values, with mice's ``densityplot``.

    Parameters
    ----------
    imputation : Imputation
        A result of any method.
    columns : column name or list of them, optional
        By default, every imputed column of numbers.
    """
    builder = FigureBuilder()
    panels = _build_panels(builder, imputation, columns)
    # A kernel density would show a nonzero spread for constant values.
    has_variance = [np.ptp(p.observed) > 0 and np.ptp(p.imputed, axis=1).all() for p in panels]
    if not all(has_variance):
        constant_columns = format_list(
            p.label
            for p, is_plottable in zip(panels, has_variance, strict=True)
            if not is_plottable
        )
        problem = (
            f"No density for {constant_columns}: the observed values, or an imputation's, are all "
            "equal."
        )
        if not any(has_variance):
            raise DataError(f"{problem} Use the strip plot.")
        builder.notes.append(problem)
    panels = [
        panel for panel, is_plottable in zip(panels, has_variance, strict=True) if is_plottable
    ]
    title = "Densities of observed and imputed values"
    return _draw_panels(builder, title, "density", panels, _MAX_VALUES)


def strip(imputation: Imputation, columns: object = None) -> Figure:
    """Plot the observed and imputed values of each imputation, with mice's ``stripplot``.

    Parameters
    ----------
    imputation : Imputation
        A result of any method.
    columns : column name or list of them, optional
        By default, every imputed column of numbers.
    """
    builder = FigureBuilder()
    panels = _build_panels(builder, imputation, columns)
    strip_count = len(panels) * (len(panels[0].imputed) + 1)
    title = "Observed and imputed values, by imputation"
    return _draw_panels(builder, title, "strip", panels, min(500, _MAX_STRIP_POINTS // strip_count))


def bwplot(imputation: Imputation, columns: object = None) -> Figure:
    """Draw box plots of the observed values and of each imputation's, with mice's ``bwplot``.

    Parameters
    ----------
    imputation : Imputation
        A result of any method.
    columns : column name or list of them, optional
        By default, every imputed column of numbers.
    """
    builder = FigureBuilder()
    title = "Box plots of observed and imputed values, by imputation"
    return _draw_panels(
        builder, title, "bwplot", _build_panels(builder, imputation, columns), _MAX_VALUES
    )


def xyplot(imputation: Imputation, x: Hashable, y: Hashable) -> Figure:
    """Plot two columns against each other in each imputation, with mice's ``xyplot``.

    Parameters
    ----------
    imputation : Imputation
        A result of any method.
    x, y : column name
        Columns of numbers. A point is red if either of its values was imputed.
    """
    builder = FigureBuilder()
    points = np.array([get_points(table, x, y) for table in _iter_tables(builder, imputation)])
    selected = get_column_positions(imputation.data.columns, [x, y], "x or y")
    imputed = imputation.where.to_numpy()[:, selected].any(axis=1)
    is_complete = ~np.isnan(points).any(axis=(0, 2))
    if not (is_complete & imputed).any():
        raise DataError(f"No row with both {x!r} and {y!r} has either imputed. Choose others.")
    groups = [np.flatnonzero(is_complete & rows) for rows in (~imputed, imputed)]
    if max(map(len, groups)) > _MAX_VALUES:
        builder.notes.append(f"Showing up to {_MAX_VALUES:,} evenly spaced rows of each colour.")
    observed_rows, imputed_rows = (_thin_values(rows, _MAX_VALUES) for rows in groups)
    labels = builder.format_labels([x, y])
    return builder.draw_with_r(
        f"{labels[1]} against {labels[0]}, by imputation",
        "xyplot",
        observed=tuple(points[0, observed_rows].T),
        imputed=tuple(points[:, imputed_rows].T),
        labels=labels,
    )


def find_imputed_numeric_columns(imputation: Imputation) -> list[int]:
    """Return the positions of the columns that have both observed and imputed numbers."""
    data, counts = imputation.data, imputation.where.to_numpy().sum(axis=0)
    return [
        j
        for j in np.flatnonzero(counts).tolist()
        if get_content_type(data.iloc[:, j]) in ("numeric", "integer") and counts[j] < len(data)
    ]


def _iter_tables(builder: FigureBuilder, imputation: Imputation) -> Iterator[pd.DataFrame]:
    if not isinstance(imputation, Imputation):
        raise ParameterError(
            f"imputation must be a result of impute(); got {type(imputation).__name__}."
        )
    if imputation.m > MAX_IMPUTATIONS:
        builder.notes.append(f"Showing the first {MAX_IMPUTATIONS} imputations, of {imputation.m}.")
    return map(imputation.frame, range(min(imputation.m, MAX_IMPUTATIONS)))


def _build_panels(builder: FigureBuilder, imputation: Imputation, columns: object) -> list[_Panel]:
    tables, usable = _iter_tables(builder, imputation), find_imputed_numeric_columns(imputation)
    data, where = imputation.data, imputation.where.to_numpy()
    counts = where.sum(axis=0)
    selected = usable if columns is None else get_column_positions(data.columns, columns, "columns")
    if unusable := [data.columns[j] for j in selected if j not in usable]:
        raise DataError(
            f"No numbers were imputed in {format_list(unusable)}. Choose other columns."
        )
    if not selected:
        raise DataError("There is nothing to plot: no column of numbers was imputed.")
    selected = [
        selected[k]
        for k in builder.select_largest(counts[selected], MAX_PANELS, "most imputed columns")
    ]
    imputed = [[to_floats(table.iloc[:, j])[where[:, j]] for j in selected] for table in tables]
    original = [to_floats(data.iloc[:, j]) for j in selected]
    return [
        _Panel(data.columns[j], values[np.isfinite(values)], np.array(draws))
        for j, values, draws in zip(selected, original, zip(*imputed, strict=True), strict=True)
    ]


def _draw_panels(
    builder: FigureBuilder, title: str, plot: str, panels: list[_Panel], max_values: int
) -> Figure:
    if any(max(len(panel.observed), panel.imputed.shape[1]) > max_values for panel in panels):
        builder.notes.append(
            f"A set of over {max_values:,} values is drawn as that many of them, evenly spaced in "
            "rank from the smallest to the largest."
        )
    return builder.draw_with_r(
        title,
        plot,
        observed=tuple(_thin_values(panel.observed, max_values) for panel in panels),
        imputed=tuple(_thin_values(panel.imputed, max_values).T for panel in panels),
        labels=builder.format_labels(panel.label for panel in panels),
    )


def _thin_values(values: NDArray[Any], max_values: int) -> NDArray[Any]:
    """Return at most `max_values` values along the last axis, evenly spaced in rank."""
    count = values.shape[-1]
    return np.sort(values)[
        ..., np.linspace(0, count - 1, min(count, max_values)).round().astype(np.intp)
    ]
