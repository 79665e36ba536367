"""The tipping-point plot: an effect as a function of the delta added to imputed values."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.colors import ListedColormap
lazy from matplotlib.figure import Figure as Canvas
lazy from matplotlib.patches import Rectangle

from ..common.checks import add_keyword_suggestions
from ..data.arrays import Floats
from ..errors import ParameterError
from ..evaluation.sensitivity import Sensitivity, compute_interval_signs
from ..inference.term_names import format_term_label, get_measure
from .canvas import COLOURS, DARK_GREY, MID_GREY, add_legend, create_panels
from .estimates import LIMITS, convert_to_measure, set_ratio_ticks
from .figure import Figure
from .formatting import choose_decimals, format_number
from .sketch import FigureBuilder

_MAX_ANNOTATED_CELLS = (
    15  # The largest number of grid rows or columns at which cells are annotated.
)
_CHANGED_COLOUR, _UNCHANGED_COLOUR = "#fbe3b3", "#dcebf5"


class _Curve(NamedTuple):
    label: str
    deltas: Floats
    limits: Floats
    tipping_point: float


@add_keyword_suggestions
def tipping_point(result: Sensitivity, term: Hashable = None) -> Figure:
    """Plot an effect and its interval against delta, and mark where the conclusion changes.

    Two deltas give a map of their grid. More give a panel for each, with the others at 0.

    Parameters
    ----------
    result : result of `sensitivity`
    term : str, optional
        By default, the term of `result`.
    """
    if not isinstance(result, Sensitivity):
        raise ParameterError(
            f"result must be a result of sensitivity(); got {type(result).__name__}."
        )
    term, builder = result.resolve_term(term), FigureBuilder()
    measure, level = get_measure(result.fits, term), f"{100 * result.conf_level:g}% CI"
    labels = builder.format_labels(f"Delta for {shift.name}" for shift in result.shifts)
    title = f"{measure.name} for {format_term_label(result.fits, term)}, by delta"
    if len(result.shifts) == 2:
        rows = result.summary(term).sort_index()
        deltas = [np.sort(shift.deltas) for shift in result.shifts]
        shape = tuple(map(len, deltas))
        signs = compute_interval_signs(rows).reshape(shape)
        changed = np.where(
            np.isnan(signs), np.nan, signs != signs[np.ix_(*(d == 0 for d in deltas))]
        )
        estimates = convert_to_measure(rows["estimate"].to_numpy(), measure).reshape(shape)
        builder.notes.append(
            f"The conclusion is whether the {level} lies above no effect, below it, or holds it. "
            "Each cell has its estimate, and the framed cell has no shift."
        )
        return builder.draw_with_matplotlib(
            title, partial(_draw_grid, labels, deltas, estimates, changed)
        )
    curves = [
        _Curve(
            label,
            rows.index.to_numpy(float),
            convert_to_measure(rows[LIMITS].to_numpy(), measure),
            point,
        )
        for label, shift, point in zip(
            labels, result.shifts, result.tipping_point(term), strict=True
        )
        for rows in [result.along(shift, term)]
    ]
    builder.notes.append(f"The band is the {level}. A delta of 0 is the unshifted imputation.")
    if len(curves) > 1:
        builder.notes.append("In each panel the other deltas are 0.")
    return builder.draw_with_matplotlib(
        title, partial(_draw_curves, curves, measure.name, measure.is_ratio)
    )


def _draw_curves(curves: list[_Curve], name: str, is_ratio: bool, canvas: Canvas) -> None:
    size = (4.6, 2.7) if len(curves) == 1 else (2.3, 2.0)
    all_axes = create_panels(canvas, [""] * len(curves), size, (0.7, 0.7), 3, share_axes=False)
    for axes, curve in zip(all_axes, curves, strict=True):
        estimate, low, high = curve.limits.T
        if is_ratio:
            axes.set_yscale("log")
        axes.axhline(1 if is_ratio else 0, color=MID_GREY, linewidth=0.8, linestyle=":")
        axes.fill_between(curve.deltas, low, high, color=COLOURS[0], alpha=0.18, linewidth=0)
        axes.plot(curve.deltas, estimate, "o-", color=COLOURS[0], ms=4.5)
        if np.isfinite(curve.tipping_point):
            axes.axvline(curve.tipping_point, color=COLOURS[3], linewidth=1, linestyle="--")
            text_options: dict[str, Any] = {
                "xycoords": ("data", "axes fraction"),
                "ha": "center",
                "va": "bottom",
            }
            text = f"Tipping point: {format_number(curve.tipping_point)}"
            axes.annotate(text, (curve.tipping_point, 1.01), color=COLOURS[3], **text_options)
        axes.set(xlabel=curve.label)
        if is_ratio:
            set_ratio_ticks(axes.yaxis)
    all_axes[0].set(ylabel=name)


def _draw_grid(
    labels: list[str], deltas: list[Floats], estimates: Floats, changed: Floats, canvas: Canvas
) -> None:
    column_count, row_count = estimates.shape
    size = (np.clip(0.7 * column_count, 3.5, 7.5), np.clip(0.4 * row_count, 2.2, 5))
    (axes,) = create_panels(canvas, [""], size, (0, 0), 1)
    edges = [np.arange(n + 1) - 0.5 for n in (column_count, row_count)]
    colours = ListedColormap([_UNCHANGED_COLOUR, _CHANGED_COLOUR])
    axes.pcolormesh(*edges, changed.T, cmap=colours, vmin=0, vmax=1, ec="white", linewidth=0.5)
    if max(column_count, row_count) <= _MAX_ANNOTATED_CELLS:
        decimals = choose_decimals([np.nanmax(np.abs(estimates))])
        for (x, y), value in np.ndenumerate(estimates):
            text = "failed" if np.isnan(value) else format_number(value, decimals)
            axes.text(x, y, text, ha="center", va="center", fontsize=8)
    x, y = (np.flatnonzero(values == 0)[0] for values in deltas)
    axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, ec=DARK_GREY, clip_on=False))
    for axis, values, label in zip((axes.xaxis, axes.yaxis), deltas, labels, strict=True):
        indices = range(0, len(values), -(-len(values) // _MAX_ANNOTATED_CELLS))
        axis.set_ticks(indices, [f"{values[index]:.4g}" for index in indices])
        axis.set_label_text(label)
    for colour, text in (
        (_UNCHANGED_COLOUR, "Same conclusion"),
        (_CHANGED_COLOUR, "Conclusion changes"),
    ):
        axes.fill_between([], [], color=colour, label=text)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    add_legend(canvas, axes)
