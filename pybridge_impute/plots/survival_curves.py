"""Pooled survival curves."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure as Canvas

from ..common.checks import add_keyword_suggestions
from ..errors import ParameterError
from ..inference.fits import Fits
from ..inference.models import MODELS
from ..inference.postestimation.designs import as_rows, format_predictor_values
from .canvas import COLOURS, add_legend, create_panels
from .figure import Figure
from .sketch import FigureBuilder


@add_keyword_suggestions
def survival(
    fits: Fits | pd.DataFrame, new: Any = None, times: Any = None, *, conf_level: float = 0.95
) -> Figure:
    """Plot pooled survival or incidence curves, with pointwise confidence intervals.

    Parameters
    ----------
    fits : result of `with_`, `pool_survival` or `pool_incidence`
        A model gets a curve for each row of `new`. A table of curves takes no other argument, and
        gets the numbers at risk if it has the default times.
    new, times, conf_level
        As for `Fits.survival`. A curve is named by its row's label if that is text, and otherwise
        by the values in which the rows differ.
    """
    if isinstance(fits, pd.DataFrame) and "has_all_times" in fits.attrs:
        if (
            new is not None
            or times is not None
            or conf_level not in (0.95, fits.attrs["conf_level"])
        ):
            raise ParameterError(
                "new, times and conf_level are for a model. For a table of curves, pass times and "
                "conf_level to pool_survival or pool_incidence."
            )
        return _plot_table(fits)
    if not isinstance(fits, Fits):
        raise ParameterError(
            "fits must be a result of with_(), pool_survival() or pool_incidence(); got "
            f"{type(fits).__name__}."
        )
    if new is None:
        raise ParameterError("A model's curves need new, such as {'sex': [1, 2], 'age': 60}.")
    rows, builder = as_rows(new), FigureBuilder()
    if len(rows) > len(COLOURS):
        builder.notes.append(f"Showing the first {len(COLOURS)} rows, of {len(rows):,}.")
        rows = rows.head(len(COLOURS))
    table = fits.survival(rows.reset_index(drop=True), times, conf_level=conf_level)
    assert fits.r_model is not None
    curves = [curve.droplevel("row") for _, curve in table.groupby("row")]
    labels = builder.format_labels(_get_curve_labels(rows, fits))
    title = f"Survival ({100 * conf_level:g}% CI)"
    # Between user-specified times a Cox curve is unknown, so it is not drawn as a step function.
    is_step_function = MODELS[fits.r_model.name].baseline == "step" and times is None
    return builder.draw_with_matplotlib(
        f"{title} over time", partial(_draw, curves, labels, title, is_step_function)
    )


def _plot_table(table: pd.DataFrame) -> Figure:
    builder, names = FigureBuilder(), table.index.names[:-1]
    keys = [key[:-1] for key in table.index] if names else [()] * len(table)
    codes, groups = pd.factorize(pd.Series(keys))
    if len(groups) > len(COLOURS):
        builder.notes.append(f"Showing the first {len(COLOURS)} groups, of {len(groups):,}.")
    labels = builder.format_labels(
        format_predictor_values(dict(zip(names, key, strict=True))) or "Overall"
        for key in groups[: len(COLOURS)]
    )
    by_time = table.set_axis(table.index.get_level_values(-1).astype(float))
    curves = [by_time[codes == code] for code in range(len(labels))]
    name = "Cumulative incidence" if "incidence" in table else "Survival"
    title = f"{name} ({100 * table.attrs['conf_level']:g}% CI)"
    drawing = partial(_draw, curves, labels, title, table.attrs["has_all_times"])
    return builder.draw_with_matplotlib(f"{title} over time", drawing)


def _get_curve_labels(rows: pd.DataFrame, fits: Fits) -> list[str]:
    if rows.index.inferred_type == "string":
        return list(rows.index)
    assert fits.r_model is not None
    assert fits.imputation is not None
    predictors = set(fits.imputation.data.columns[fits.r_model.formula.terms]).difference(
        fits.r_model.outcomes
    )
    columns = [label for label in rows if label in predictors]
    varying_columns = [label for label in columns if rows[label].nunique() > 1] or columns
    return [
        format_predictor_values({label: rows[label].iloc[i] for label in varying_columns})
        for i in range(len(rows))
    ]


def _draw(
    curves: list[pd.DataFrame],
    labels: list[str],
    title: str,
    is_step_function: bool,
    canvas: Canvas,
) -> None:
    (axes,) = create_panels(canvas, [""], (4.6, 3), (0, 0), 1)
    for curve, label, colour in zip(curves, labels, COLOURS, strict=False):
        style = "steps-post" if is_step_function else "default"
        axes.plot(curve.index, curve.iloc[:, 0], color=colour, drawstyle=style, label=label)
        limits = curve["conf_low"], curve["conf_high"]
        band: dict[str, Any] = {
            "alpha": 0.15,
            "linewidth": 0,
            "step": "post" if is_step_function else None,
        }
        axes.fill_between(curve.index, *limits, color=colour, **band)
    axes.set(ylim=(0, 1.02 if "survival" in curves[0] else None), xlabel="Time", ylabel=title)
    axes.margins(x=0)
    if is_step_function and "at_risk" in curves[0]:
        _add_risk_table(axes, curves, labels)
    else:
        add_legend(canvas, axes)


def _add_risk_table(axes: Axes, curves: list[pd.DataFrame], labels: list[str]) -> None:
    """Write each curve's number at risk below the ticks. The coloured labels are the legend."""
    start, end = axes.get_xlim()
    times = [time for time in axes.get_xticks() if start <= time <= end]

    def write(text: str, x: float, line: int, indent: float = 0, **style: Any) -> None:
        position: dict[str, Any] = {
            "xycoords": ("data", "axes fraction"),
            "textcoords": "offset points",
        }
        axes.annotate(text, (x, 0), (indent, -48 - 13 * line), **position, **style)

    write("At risk", start, 0, -22, ha="right", weight="bold")
    for line, (curve, label, colour) in enumerate(zip(curves, labels, COLOURS, strict=False), 1):
        write(label, start, line, -22, ha="right", color=colour)
        counts = np.append(curve["at_risk"], 0)[curve.index.searchsorted(times)]
        for time, count in zip(times, counts, strict=True):
            write(f"{count:,.0f}", time, line, ha="center")
