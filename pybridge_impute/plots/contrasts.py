"""Plots of a model's contrasts: along one predictor, and within subgroups."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure as Canvas

from ..common.checks import add_keyword_suggestions, check_number
from ..common.formatting import format_list
from ..data.arrays import Floats
from ..data.encode import encode_column, get_content_type, to_floats
from ..data.frames import get_column_positions
from ..errors import DataError, ParameterError
from ..inference.description.formatting import format_level
from ..inference.fits import Fits
from ..inference.postestimation.designs import as_rows, format_predictor_values, format_value
from ..inference.term_names import get_measure
from .canvas import COLOURS, MID_GREY, add_legend, create_panels, measure_text_width
from .estimates import LIMITS, convert_to_measure, draw_forest, set_ratio_ticks
from .figure import Figure
from .formatting import format_number, format_p_value
from .sketch import FigureBuilder

_POINT_COUNT = 101
_TAIL_FRACTION = 0.01
_MAX_SUBGROUP_COUNT = 12


class _ForestRow(NamedTuple):
    """A subgroup with its estimate and limits, or a heading with its test of interaction."""

    label: str
    limits: Sequence[float] = (np.nan, np.nan, np.nan)
    p_value: float | None = None


@add_keyword_suggestions
def spline(
    fits: Fits,
    predictor: Hashable,
    *,
    reference: float | None = None,
    at: Any = None,
    conf_level: float = 0.95,
) -> Figure:
    """Plot the pooled effect of a numeric predictor, from its 1st to its 99th percentile.

    Parameters
    ----------
    fits : result of `with_`
    predictor : column name
        It may enter the formula in any way, such as ``rcs(age, 4)`` or ``log(age)``.
    reference : float, optional
        The value that the others are compared with. By default, the median.
    at : dict or DataFrame, optional
        The values of the predictors that interact with it. Each row gets a curve.
    conf_level : float, default 0.95
    """
    series = _stack_column(_check_fits(fits), predictor)
    if get_content_type(series) not in ("numeric", "integer"):
        raise DataError(f"{predictor!r} is not a number, so it has no curve. Use plots.forest.")
    values = to_floats(series)
    low, median, high = np.quantile(values, [_TAIL_FRACTION, 0.5, 1 - _TAIL_FRACTION])
    reference = float(f"{median:.4g}") if reference is None else reference
    check_number("reference", reference, -np.inf, np.inf)
    grid = np.linspace(low, high, _POINT_COUNT)
    grid = np.union1d(grid, np.clip(reference, low, high))
    rows = pd.DataFrame(index=[0]) if at is None else as_rows(at)
    if len(rows) > len(COLOURS):
        raise ParameterError(f"at may have at most {len(COLOURS)} rows; got {len(rows)}.")
    table = fits.contrast(
        {predictor: np.tile(grid, len(rows))},
        {predictor: reference},
        at=None if at is None else rows.iloc[np.repeat(np.arange(len(rows)), len(grid))],
        conf_level=conf_level,
    )
    builder, measure = FigureBuilder(), get_measure(fits)
    limits = convert_to_measure(table[LIMITS].to_numpy(), measure).reshape(len(rows), len(grid), 3)
    labels = builder.format_labels(map(format_predictor_values, rows.to_dict("records")))
    x_label = builder.format_labels([predictor])[0]
    y_label = f"{measure.name} vs {format_value(reference)} ({100 * conf_level:g}% CI)"
    rug = np.quantile(values, np.linspace(_TAIL_FRACTION, 1 - _TAIL_FRACTION, 99))
    builder.notes.append("The marks on the horizontal axis are the percentiles.")
    drawing = partial(_draw_curves, grid, limits, labels, rug, x_label, y_label, measure.is_ratio)
    return builder.draw_with_matplotlib(f"{y_label} by {x_label}", drawing)


@add_keyword_suggestions
def subgroups(
    fits: Fits | Sequence[Fits],
    what: Mapping[Any, Any],
    versus: Mapping[Any, Any],
    *,
    conf_level: float = 0.95,
) -> Figure:
    """Plot one contrast in each subgroup as a forest plot, with the p-values of the interactions.

    Parameters
    ----------
    fits : result of `with_`, or a list of them
        A model's subgroups are the values of the columns that interact with those in `what`. A
        model with no such interaction gives the row "Overall".
    what, versus : dict
        The values to compare, such as ``{"arm": "drug"}`` and ``{"arm": "placebo"}``.
    conf_level : float, default 0.95
    """
    models = [_check_fits(item) for item in (fits if isinstance(fits, list | tuple) else [fits])]
    if not all(isinstance(v, Mapping) and len(as_rows(v)) == 1 for v in (what, versus)):
        raise ParameterError(
            "what and versus must be dicts with one value for each column, such as {'arm': 'b'}; "
            f"got {what!r} and {versus!r}."
        )
    if len(measures := set(map(get_measure, models))) != 1:
        names = sorted(measure.name for measure in measures)
        raise ParameterError(f"fits must have one measure of effect; got {names}.")
    builder, (measure,) = FigureBuilder(), measures
    rows = [row for model in models for row in _build_rows(model, what, versus, conf_level)]
    limits = convert_to_measure(np.array([row.limits for row in rows]), measure)
    formatter = partial(format_number, decimals=2 if measure.is_ratio else None)
    intervals = [
        "" if np.isnan(row[0]) else "{} ({} to {})".format(*map(formatter, row)) for row in limits
    ]
    columns = {f"{measure.short} ({100 * conf_level:g}% CI)": intervals}
    if any(row.p_value is not None for row in rows):
        columns["P for interaction"] = [
            "" if row.p_value is None else format_p_value(row.p_value) for row in rows
        ]
    comparison = f"{format_predictor_values(what)} vs {format_predictor_values(versus)}"
    title = f"{measure.name}, {builder.format_labels([comparison])[0]}"
    labels = builder.format_labels(row.label for row in rows)
    drawing = partial(_draw_subgroups, labels, limits, columns, title, measure.is_ratio)
    return builder.draw_with_matplotlib(f"{title}, by subgroup", drawing)


def _check_fits(fits: object) -> Fits:
    if not isinstance(fits, Fits) or fits.imputation is None:
        raise ParameterError(f"fits must be a result of with_(); got {type(fits).__name__}.")
    return fits


def _stack_column(fits: Fits, label: Hashable) -> pd.Series[Any]:
    """Return a column's values in the model's rows of all imputations."""
    assert fits.imputation is not None and fits.selection is not None
    (position,) = get_column_positions(fits.imputation.data.columns, [label], "predictor")
    frame = fits.imputation.frame
    columns = [frame(i).iloc[rows, position] for i, rows in enumerate(fits.selection.kept)]
    stacked: pd.Series[Any] = pd.concat(columns, ignore_index=True)
    return stacked.dropna()


def _build_rows(
    fits: Fits, what: Mapping[Any, Any], versus: Mapping[Any, Any], conf_level: float
) -> list[_ForestRow]:
    assert fits.imputation is not None
    fit, labels = fits.results[0], fits.imputation.data.columns
    others = {label for label in labels if label not in what}
    interactions = {
        term: columns
        for term, columns in zip(fit.terms, fit.columns, strict=False)
        if not columns.isdisjoint(what) and columns & others
    }
    interacting = others & set().union(*interactions.values())
    if not (modifiers := [label for label in labels if label in interacting]):
        table = fits.contrast(what, versus, conf_level=conf_level)
        return [_ForestRow("Overall", table[LIMITS].iloc[0].tolist())]
    levels = list(product(*(_get_levels(_stack_column(fits, label)) for label in modifiers)))
    if len(levels) > _MAX_SUBGROUP_COUNT:
        raise DataError(
            f"{format_list(modifiers)} gives {len(levels):,} subgroups, but a model may have at "
            f"most {_MAX_SUBGROUP_COUNT}. Group its values with assign, or use plots.spline."
        )
    at = pd.DataFrame(levels, columns=modifiers)
    table = fits.contrast(what, versus, at=at, conf_level=conf_level)
    heading = _ForestRow(", ".join(map(str, modifiers)), p_value=fits.test(interactions).p_value)
    names = (", ".join(map(format_level, key)) for key in levels)
    return [heading, *map(_ForestRow, names, table[LIMITS].to_numpy().tolist(), strict=True)]


def _get_levels(series: pd.Series[Any]) -> list[Hashable]:
    codes, column = encode_column(series, 0, categorical=True)
    return [column.levels[int(code)] for code in np.unique(codes)]


def _draw_curves(
    grid: Floats,
    limits: Floats,
    labels: list[str],
    rug: Floats,
    x_label: str,
    y_label: str,
    is_ratio: bool,
    canvas: Canvas,
) -> None:
    (axes,) = create_panels(canvas, [""], (4.6, 3), (0, 0), 1)
    axes.set(yscale="log" if is_ratio else "linear", xlabel=x_label, ylabel=y_label)
    axes.axhline(1 if is_ratio else 0, color=MID_GREY, linewidth=0.8, linestyle=":")
    for curve, label, colour in zip(limits, labels or [""], COLOURS, strict=False):
        estimate, low, high = curve.T
        axes.plot(grid, estimate, color=colour, label=label)
        axes.fill_between(grid, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.vlines(rug, 0, 0.025, MID_GREY, linewidth=0.5, transform=axes.get_xaxis_transform())
    axes.margins(x=0)
    if is_ratio:
        set_ratio_ticks(axes.yaxis)
    if any(labels):
        add_legend(canvas, axes)


def _draw_subgroups(
    labels: list[str],
    limits: Floats,
    columns: Mapping[str, list[str]],
    title: str,
    is_ratio: bool,
    canvas: Canvas,
) -> None:
    draw_forest(labels, {"": limits}, title, is_ratio, canvas, width=3)
    (axes,), width = canvas.axes, canvas.get_figwidth()
    # The labels are aligned left, so that the subgroups can be indented under their headings.
    axes.set_yticks([])
    style: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
    left = -(1.15 * measure_text_width(labels) + 0.3) / width
    for index, label in enumerate(labels):
        is_heading = bool(np.isnan(limits[index, 0])) or label == "Overall"
        weight = "bold" if is_heading else "normal"
        axes.text(left + (not is_heading) * 0.15 / width, index, label, weight=weight, **style)
    right = 1 + 0.15 / width
    for heading, cells in columns.items():
        axes.text(right, -1.1, heading, weight="bold", **style)
        for index, cell in enumerate(cells):
            axes.text(right, index, cell, **style)
        right += (1.15 * measure_text_width([heading, *cells]) + 0.15) / width
