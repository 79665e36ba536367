"""Plots of a comparison's metrics by method."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure as Canvas

from ..errors import DataError, ParameterError
from .canvas import COLOURS, DARK_GREY, MID_GREY, add_legend, create_panels
from .figure import Figure
from .formatting import choose_decimals, format_number, format_setting
from .sketch import FigureBuilder
lazy from ..evaluation.comparison.result import Comparison
lazy from ..evaluation.metrics import NamedMetric

_MARKERS = "osD^vPX<>"  # One fewer than the colours, so that 90 methods each look different.
_LIMIT_COLUMNS = ["conf_low", "conf_high"]
_BASELINE_STYLES = ({"color": MID_GREY, "marker": "*"}, {"color": DARK_GREY, "marker": "h"})


class _Method(NamedTuple):
    """A method's label, its line style, and its means and confidence limits for each panel."""

    label: str
    style: dict[str, Any]
    is_baseline: bool
    intervals: list[pd.DataFrame]


def errors(
    comparison: Comparison,
    metric: str | None = None,
    cells: str = "masked",
    *,
    by: str | None = None,
    average: str = "cells",
) -> Figure:
    """Plot each method's mean of a metric with its 95% interval, best first.

    Parameters
    ----------
    comparison : Comparison
    metric : str, optional
        A column of its summary, such as "rmse" or "auc". By default the one that ranks it.
    cells, average : str
        As for `Comparison`.
    by : {"mechanism", "rate", "classifier"}, optional
        A panel for each value. The other factors are averaged.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> result = pbi.compare(pbi.load_dataset("iris"), ["mean", "knn"], repeats=3, random_state=1)
    >>> pbi.plots.errors(result, "rmse").title
    'RMSE by method'
    """
    builder, record = FigureBuilder(), resolve_metric(comparison, metric)
    options = {"cells": cells, "average": average}
    titles, methods = _build_series(builder, comparison, record, [by] if by else [], [], options)
    drawing = partial(_draw_errors, titles, methods, record, cells)
    return builder.draw_with_matplotlib(f"{record.label} by method", drawing)


def by_rate(
    comparison: Comparison,
    metric: str | None = None,
    cells: str = "masked",
    *,
    by: str | None = None,
    average: str = "cells",
) -> Figure:
    """Plot a metric against the missing rate, with a line for each method.

    Parameters
    ----------
    comparison : Comparison
        With two rates or more. Each mechanism has its own panel.
    metric, cells, average
        As for `errors`.
    by : {"classifier"}, optional
        For AUC, a panel for each classifier instead of their average.
    """
    builder, record = FigureBuilder(), resolve_metric(comparison, metric)
    counts = comparison.table()[["mechanism", "rate"]].nunique()
    if counts["rate"] < 2:
        raise DataError(
            "The comparison has one rate. Pass several to compare(rate=...), or use plots.errors."
        )
    if by not in (None, "mechanism", "classifier"):
        raise ParameterError(f"by must be None or 'classifier'; got {by!r}.")
    panel_keys = ["classifier"] if by == "classifier" else []
    if counts["mechanism"] > 1:
        panel_keys.append("mechanism")
    options = {"cells": cells, "average": average}
    titles, methods = _build_series(builder, comparison, record, panel_keys, ["rate"], options)
    x_label = f"{comparison.provenance['parameters']['by'].capitalize()} masked (%)"
    drawing = partial(_draw_rates, titles, methods, x_label, record.get_axis_label(cells))
    return builder.draw_with_matplotlib(f"{record.label} against the missing rate", drawing)


def get_scored_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics that have values in a comparison, starting with its ranking metric."""
    means = comparison.summary().dropna(axis=1, how="all")
    aucs = comparison.aucs.dropna(axis=1, how="all")
    return [name for name in comparison.metrics if name in means or name in aucs]


def resolve_metric(comparison: Comparison, metric: str | None) -> NamedMetric:
    """Return the metric named `metric`, or the default for None. Raise if it has no values."""
    if not isinstance(comparison, Comparison):
        raise ParameterError(
            f"comparison must be a result of compare(); got {type(comparison).__name__}."
        )
    scored = get_scored_metrics(comparison)
    if metric is None:
        metric = next((name for name in scored if name != "seconds"), "scaled_error")
    if metric not in scored:
        remedy = f"Choose from {scored}." if scored else "See its failures."
        raise ParameterError(f"The comparison has no values of {metric!r}. {remedy}")
    return comparison.metrics[metric]


def format_method_labels(
    builder: FigureBuilder, comparison: Comparison, methods: Iterable[str]
) -> list[str]:
    """Return the methods' names, marking those whose means are not comparable."""
    flawed, methods = comparison.flawed, list(methods)
    if flawed.intersection(methods):
        builder.notes.append("† Failed in some runs, or left cells empty.")
    names = zip(builder.format_labels(methods), methods, strict=True)
    return [f"{label} †" if method in flawed else label for label, method in names]


def _build_series(
    builder: FigureBuilder,
    comparison: Comparison,
    metric: NamedMetric,
    panel_keys: list[str],
    axis_keys: list[str],
    options: dict[str, Any],
) -> tuple[list[str], list[_Method]]:
    """Return the panels' titles and the methods, best first and baselines last."""
    table = comparison.intervals(metric.name, [*panel_keys, *axis_keys], **options).reset_index()
    table[_LIMIT_COLUMNS] = table[_LIMIT_COLUMNS].clip(*metric.limits)
    panel_tables = list(table.groupby(panel_keys, sort=False)) if panel_keys else [((), table)]
    titles = builder.format_labels(
        ", ".join(map(format_setting, panel_keys, key, strict=False)) for key, _ in panel_tables
    )
    baselines = sorted(set(table["method"]).difference(comparison.methods))
    order = [*comparison.summary(rank_by=metric.name, **options).index, *baselines]
    styles = {
        name: {"color": COLOURS[k % len(COLOURS)], "marker": _MARKERS[k % len(_MARKERS)]}
        for k, name in enumerate(comparison.methods)
    } | dict(zip(baselines, _BASELINE_STYLES, strict=False))
    runs = comparison.aucs if metric.level == "classifier" else comparison.table()
    varying = [
        key for key in ("mechanism", "rate", "classifier") if len(set(runs.get(key, ()))) > 1
    ]
    averaged = " and ".join(f"{key}s" for key in varying if key not in panel_keys + axis_keys)
    repeats = len(comparison.seeds)
    description = (
        f"Means of {repeats:,} repeats with 95% intervals" if repeats > 1 else "One repeat"
    )
    builder.notes.append(
        f"{description}, averaged over {averaged}." if averaged else f"{description}."
    )
    return titles, [
        _Method(
            label,
            styles[name],
            name in baselines,
            [p[p["method"] == name] for _, p in panel_tables],
        )
        for name, label in zip(order, format_method_labels(builder, comparison, order), strict=True)
    ]


def _concat_intervals(methods: Iterable[_Method]) -> pd.DataFrame:
    return pd.concat(intervals for method in methods for intervals in method.intervals)


def _choose_axis_scale(methods: list[_Method], axis: str) -> dict[str, Any]:
    """Return axis options under which outlying means and baseline intervals hide no difference."""
    means = _concat_intervals(methods)["mean"].dropna()
    extremes = pd.concat(
        [
            means,
            *(
                _concat_intervals([m])[limit_column]
                for m in methods
                if not m.is_baseline
                for limit_column in _LIMIT_COLUMNS
            ),
        ]
    )
    if means.min() > 0 and means.max() > 30 * means.min():
        return {f"{axis}scale": "log", f"{axis}lim": (means.min() / 1.5, extremes.max() * 1.5)}
    margin = 0.06 * (extremes.max() - extremes.min()) or 0.05
    return {f"{axis}lim": (extremes.min() - margin, extremes.max() + margin)}


def _compute_error_bars(intervals: pd.DataFrame) -> Any:
    return intervals[_LIMIT_COLUMNS].sub(intervals["mean"], axis=0).abs().to_numpy().T


def _draw_errors(
    titles: list[str], methods: list[_Method], metric: NamedMetric, cells: str, canvas: Canvas
) -> None:
    size = (4.4 if len(titles) == 1 else 2.1, 0.28 * len(methods) + 0.1)
    column_count = 2 if len(titles) == 4 else 3
    decimals = choose_decimals(_concat_intervals(methods)["mean"])
    all_axes = create_panels(canvas, titles, size, (0.75, 0.85), column_count)
    for k, axes in enumerate(all_axes):
        for row, method in enumerate(methods):
            intervals = method.intervals[k].dropna(subset="mean")
            positions = np.full(len(intervals), row)
            axes.errorbar(
                intervals["mean"],
                positions,
                xerr=_compute_error_bars(intervals),
                ms=5.5,
                **method.style,
            )
            value = format_number(intervals["mean"].iloc[0], decimals) if len(intervals) else "none"
            transform = axes.get_yaxis_transform()
            axes.text(
                1 + 0.06 / size[0], row, value, transform=transform, va="center", color=MID_GREY
            )
        if metric.best == "one" or (metric.name, cells) == ("scaled_error", "masked"):
            axes.axvline(1, color=MID_GREY, linewidth=0.8, linestyle=":", zorder=1)
        axes.set_yticks(range(len(methods)), [method.label for method in methods])
        axes.set(ylim=(len(methods) - 0.4, -0.6), xlabel=metric.get_axis_label(cells))
        axes.locator_params("x", nbins=6 if len(titles) == 1 else 4)
        axes.tick_params("y", length=0)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="y")
    all_axes[0].set(**_choose_axis_scale(methods, "x"))


def _draw_rates(
    titles: list[str], methods: list[_Method], x_label: str, y_label: str, canvas: Canvas
) -> None:
    size = (5.0, 3.2) if len(titles) == 1 else (2.5, 2.4)
    column_count = 2 if len(titles) == 4 else 3
    rates = 100 * np.unique(
        np.concatenate([intervals["rate"] for intervals in methods[0].intervals])
    )
    # Offset the methods horizontally, so that their intervals do not overlap.
    step = min(0.008 * np.ptp(rates), 0.35 * np.diff(rates).min() / len(methods))
    all_axes = create_panels(canvas, titles, size, (0.25, 0.9), column_count)
    for k, axes in enumerate(all_axes):
        for index, method in enumerate(methods):
            intervals = method.intervals[k].sort_values("rate")
            axes.errorbar(
                100 * intervals["rate"] + step * (index - (len(methods) - 1) / 2),
                intervals["mean"],
                _compute_error_bars(intervals),
                label=f" {method.label}",  # matplotlib omits a label that starts with _.
                linestyle="--" if method.is_baseline else "-",
                linewidth=1.2,
                elinewidth=0.8,
                ms=4,
                **method.style,
            )
        if np.diff(rates).min() / np.ptp(rates) * size[0] > 0.25:
            axes.set_xticks(rates, [f"{rate:.3g}" for rate in rates])
        axes.set(xlabel=x_label, ylabel="" if k % column_count else y_label)
        axes.grid(axis="y")
    all_axes[0].set(**_choose_axis_scale(methods, "y"))
    add_legend(canvas, all_axes[0])
