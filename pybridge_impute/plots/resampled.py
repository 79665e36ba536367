"""Plots of bootstrap results: calibration, and the distribution of each statistic."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure as Canvas

from ..data.arrays import Floats
from ..errors import ParameterError
from .canvas import COLOURS, DARK_GREY, MID_GREY, add_legend, create_panels
from .figure import Figure
from .formatting import METRIC_NAMES
from .imputed import MAX_PANELS
from .sketch import FigureBuilder
lazy from ..evaluation.resampling.bootstrap import Bootstrap
lazy from ..evaluation.resampling.validation import Validation

_SAMPLE_LABELS = {"resample": "On the resample", "out_of_bag": "On the rows left out"}


class _Resampled(NamedTuple):
    """One panel: the resampled values by label, and an estimate with its confidence limits."""

    title: str
    values: dict[str, Floats]
    estimate: Floats
    apparent: float = np.nan


def calibration(validation: Validation) -> Figure:
    """Plot observed against predicted risk, for the rows left out of each resample.

    Parameters
    ----------
    validation : result of `validate`
    """
    if not isinstance(validation, Validation):
        raise ParameterError(
            f"validation must be a result of validate(); got {type(validation).__name__}."
        )
    note = (
        "Each point is a tenth of the predictions, and its bar spans 95% of the resamples. A "
        "well-calibrated model follows the diagonal."
    )
    quantity = "risk" if "brier" in validation.apparent else "value"
    drawing = partial(_draw_calibration, validation.calibration, quantity=quantity)
    return FigureBuilder([note]).draw_with_matplotlib(
        f"Calibration: observed against predicted {quantity}", drawing
    )


def bootstrap(result: Validation | Bootstrap) -> Figure:
    """Plot the distribution over resamples of each metric or coefficient.

    Parameters
    ----------
    result : result of `validate` or `bootstrap`
    """
    builder = FigureBuilder()
    if isinstance(result, Validation):
        subject, estimate, distributions = (
            "Performance",
            "Corrected",
            _get_metric_distributions(result),
        )
    elif isinstance(result, Bootstrap):
        subject, estimate, distributions = (
            "Coefficients",
            "Estimate",
            _get_coefficient_distributions(builder, result),
        )
    else:
        raise ParameterError(
            f"result must be a result of validate() or bootstrap(); got {type(result).__name__}."
        )
    ranges = [_compute_axis_limits(panel) for panel in distributions]
    outlier_count = sum(
        np.count_nonzero((values < low) | (values > high))
        for panel, (low, high) in zip(distributions, ranges, strict=True)
        for values in panel.values.values()
    )
    if outlier_count:
        builder.notes.append(f"Far-out values are beyond the axes: {outlier_count:,} in all.")
    count = len(result.resamples.index.unique("resample"))
    drawing = partial(_draw_distributions, distributions, ranges, f"{estimate}, with 95% interval")
    return builder.draw_with_matplotlib(f"{subject} in {count:,} bootstrap resamples", drawing)


def _get_metric_distributions(validation: Validation) -> list[_Resampled]:
    summary, scores = validation.summary(), validation.resamples.unstack("scored_on")
    limits = summary[["corrected", "corrected_low", "corrected_high"]].to_numpy(float)
    # A logistic regression is exactly calibrated in-sample; that spike would dominate the plot.
    return [
        _Resampled(
            METRIC_NAMES[metric],
            {
                label: scores[metric, rows].to_numpy(float)
                for rows, label in _SAMPLE_LABELS.items()
                if rows == "out_of_bag" or not metric.startswith("calibration")
            },
            estimate,
            validation.apparent[metric],
        )
        for metric, estimate in zip(summary.index, limits, strict=True)
    ]


def _get_coefficient_distributions(builder: FigureBuilder, result: Bootstrap) -> list[_Resampled]:
    means = result.resamples.groupby(level="resample").mean()
    limits = result.summary()[["estimate", "conf_low", "conf_high"]].to_numpy(float)
    if len(result.original) > 1:
        builder.notes.append("Each resample counts once, with the mean of its imputations.")
    if len(limits) > MAX_PANELS:
        builder.notes.append(f"Showing the first {MAX_PANELS} terms, of {len(limits):,}.")
    return [
        _Resampled(title, {"Resamples": means.iloc[:, j].to_numpy(float)}, limits[j])
        for j, title in enumerate(builder.format_labels(means.columns[:MAX_PANELS]))
    ]


def _compute_axis_limits(panel: _Resampled) -> tuple[float, float]:
    """Return axis limits that contain the estimate and all values except outliers."""
    extremes = [panel.apparent, *panel.estimate]
    for values in panel.values.values():
        if len(finite := values[np.isfinite(values)]):
            low, high = np.quantile(finite, [0.05, 0.95])
            extremes += [max(finite.min(), 2 * low - high), min(finite.max(), 2 * high - low)]
    extremes = [extreme for extreme in extremes if np.isfinite(extreme)] or [0]
    margin = 0.03 * np.ptp(extremes) if np.ptp(extremes) > 1e-9 * np.abs(extremes).max() else 0.5
    return min(extremes) - margin, max(extremes) + margin


def _draw_calibration(curve: pd.DataFrame, canvas: Canvas, quantity: str = "risk") -> None:
    (axes,) = create_panels(canvas, [""], (3.8, 3.8), (0, 0), 1)
    low, high = np.nanmin(curve.to_numpy(float)), np.nanmax(curve.to_numpy(float))
    if quantity == "risk":
        low, high = 0, min(1, 1.08 * high)
    margin = 0.02 * (high - low) or 1
    axes.axline((low, low), slope=1, color=MID_GREY, linewidth=0.8, linestyle=":")
    apparent = curve[["apparent_predicted", "apparent_observed"]].dropna().to_numpy().T
    axes.plot(*apparent, "s--", color=COLOURS[1], linewidth=1, ms=3.5, label="Apparent")
    out_of_bag = curve.dropna(subset="predicted")
    bars = out_of_bag[["predicted", "observed_low", "observed_high"]].to_numpy().T
    axes.vlines(*bars, color=COLOURS[0], linewidth=1, alpha=0.6)
    axes.plot(
        out_of_bag["predicted"],
        out_of_bag["observed"],
        "o-",
        ms=4.5,
        label=_SAMPLE_LABELS["out_of_bag"],
    )
    limits = (low - margin, high + margin)
    axes.set(
        xlim=limits, ylim=limits, xlabel=f"Predicted {quantity}", ylabel=f"Observed {quantity}"
    )
    add_legend(canvas, axes)


def _draw_distributions(
    distributions: list[_Resampled],
    ranges: list[tuple[float, float]],
    estimate: str,
    canvas: Canvas,
) -> None:
    column_count = 2 if len(distributions) == 4 else 3 if len(distributions) < 13 else 4
    size = (3.0, 1.8) if min(column_count, len(distributions)) < 3 else (2.1, 1.5)
    all_axes = create_panels(
        canvas,
        [panel.title for panel in distributions],
        size,
        (0.55, 0.7),
        column_count,
        share_axes=False,
    )
    for k, (axes, panel, limits) in enumerate(zip(all_axes, distributions, ranges, strict=True)):
        for label, values in panel.values.items():
            bins = int(np.clip(1.5 * len(values) ** 0.5, 10, 50))
            counts, edges = np.histogram(values[np.isfinite(values)], bins, limits)
            colour = COLOURS[label == _SAMPLE_LABELS["resample"]]
            axes.stairs(counts, edges, fill=True, alpha=0.55, color=colour, label=label)
        axis_max = max(axes.get_ylim()[1], 1)
        if np.isfinite(panel.apparent):
            axes.axvline(
                panel.apparent, color=DARK_GREY, linewidth=1, linestyle=":", label="Apparent"
            )
        heights = [1.06 * axis_max] * 3
        axes.plot(
            panel.estimate, heights, "o-", color=DARK_GREY, ms=4.5, markevery=[0], label=estimate
        )
        axes.set(
            xlim=limits, ylim=(0, 1.14 * axis_max), ylabel="" if k % column_count else "Resamples"
        )
        axes.locator_params("x", nbins=5 if size[0] > 2.5 else 3)
        axes.locator_params("y", nbins=4, integer=True)
    add_legend(canvas, all_axes[0], offset=0.35)
