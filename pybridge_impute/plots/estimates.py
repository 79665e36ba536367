"""Plots of a pooled model: its effects and its survival curves."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
lazy from matplotlib import ticker
lazy from matplotlib.axis import Axis
lazy from matplotlib.figure import Figure as Canvas

from ..common.checks import add_keyword_suggestions
from ..data.arrays import Floats
from ..errors import DataError, ParameterError
from ..inference.fits import Fits
from ..inference.pooling import pool
from ..inference.term_names import (
    EffectRow,
    Measure,
    build_effect_rows,
    get_effect_labels,
    get_measure,
)
from .canvas import COLOURS, MID_GREY, add_legend, create_panels
from .figure import Figure
from .sketch import FigureBuilder

MAX_TERMS = 60
LIMITS = ["estimate", "conf_low", "conf_high"]
_MAX_LOG_RATIO = 30  # Keeps a ratio's axis finite.


@add_keyword_suggestions
def forest(fits: Fits, *, conf_level: float = 0.95) -> Figure:
    """Plot each pooled effect with its confidence interval: as a ratio, if the model has one.

    Parameters
    ----------
    fits : result of `with_`
    conf_level : float, default 0.95
    """
    if not isinstance(fits, Fits) or fits.imputation is None:
        raise ParameterError(f"fits must be a result of with_(); got {type(fits).__name__}.")
    tables = {"Multiple imputation": pool(fits, conf_level=conf_level)}
    return plot_effects(
        build_effect_rows(fits, fits.imputation), tables, get_measure(fits), conf_level
    )


def plot_effects(
    lines: list[EffectRow], tables: Mapping[str, pd.DataFrame], measure: Measure, conf_level: float
) -> Figure:
    """Plot the estimates of several analyses side by side. Each table is indexed by term."""
    builder, term_labels = FigureBuilder(), get_effect_labels(lines)
    if any(len(line.terms) > 1 for line in lines):
        builder.notes.append("Splines and polynomials have no single effect, and are not shown.")
    if not term_labels:
        raise DataError("The model has only splines and polynomials. Plot its predictions instead.")
    if len(term_labels) > MAX_TERMS:
        builder.notes.append(f"Showing the first {MAX_TERMS} terms, of {len(term_labels):,}.")
    terms = list(term_labels)[:MAX_TERMS]
    limits = {
        name: convert_to_measure(table[LIMITS].reindex(terms).to_numpy(float), measure)
        for name, table in tables.items()
    }
    title = f"{measure.name} ({100 * conf_level:g}% CI)"
    labels = builder.format_labels(term_labels[term] for term in terms)
    drawing = partial(draw_forest, labels, limits, title, measure.is_ratio)
    return builder.draw_with_matplotlib(f"{title} of each term", drawing)


def convert_to_measure(coefficients: Floats, measure: Measure) -> Floats:
    """Convert coefficients to the scale of `measure`, exponentiating them for a ratio."""
    if measure.is_ratio:
        return np.exp(np.clip(coefficients, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    return coefficients


def set_ratio_ticks(axis: Axis) -> None:
    """Set decimal tick labels on a logarithmic axis. Call this after setting its limits."""
    low, high = axis.get_view_interval()
    if high / low < 5:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def draw_forest(
    labels: list[str],
    limits: Mapping[str, Floats],
    title: str,
    is_ratio: bool,
    canvas: Canvas,
    width: float = 4.2,
) -> None:
    """Draw a row for each label, with each analysis's estimate and limits."""
    height = (0.16 + 0.1 * len(limits)) * len(labels) + 0.1
    (axes,) = create_panels(canvas, [""], (width, height), (0, 0), 1)
    if is_ratio:
        axes.set_xscale("log")
    axes.axvline(1 if is_ratio else 0, color=MID_GREY, linewidth=0.8, linestyle=":")
    for k, (name, values) in enumerate(limits.items()):
        estimate, low, high = values.T
        positions = np.arange(len(labels)) + 0.3 * (k - (len(limits) - 1) / 2)
        colour, face = (MID_GREY, "white") if k else (COLOURS[0], COLOURS[0])
        axes.hlines(positions, low, high, color=colour, linewidth=1.2)
        axes.plot(
            estimate, positions, "o" if k else "s", color=colour, mfc=face, ms=4.5, label=name
        )
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.4, -0.6), xlabel=title)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    if is_ratio:
        set_ratio_ticks(axes.xaxis)
    if len(limits) > 1:
        add_legend(canvas, axes)


_draw_forest = draw_forest  # The name in pickled figures of version 0.2.0.
