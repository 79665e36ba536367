"""The plot of a cross-check's equivalence tests against their margins."""

from functools import partial

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure as Canvas

from ..errors import DataError, ParameterError
from .canvas import COLOURS, LIGHT_GREY, MID_GREY, add_legend, create_panels
from .figure import Figure
from .missingness import MAX_COLUMNS
from .sketch import FigureBuilder
lazy from ..evaluation.crosscheck.check import CrossCheck

_VERDICT_STYLES = frozendict(
    {
        "equivalent": (COLOURS[0], "o"),
        "inconclusive": (MID_GREY, "s"),
        "different": (COLOURS[3], "D"),
    }
)


def agreement(check: CrossCheck) -> Figure:
    """Plot each measure of a cross-check with its confidence bounds and equivalence margins.

    Parameters
    ----------
    check : result of `cross_check`
        Of imputers that are not identical.
    """
    if not isinstance(check, CrossCheck):
        raise ParameterError(
            f"check must be a result of cross_check(); got {type(check).__name__}."
        )
    if check.tests.empty:
        raise DataError(f"There is nothing to plot: the verdict {check.verdict!r} needed no test.")
    builder = FigureBuilder(["Lines span the confidence bounds."])
    # Columns may share a name, but each one's tests begin with the same measure.
    starts = check.tests["measure"] == check.tests["measure"].iloc[0]
    tests = check.tests.assign(row=starts.cumsum() - 1)
    nonequivalent_counts = np.bincount(tests["row"], tests["verdict"] != "equivalent")
    selected = builder.select_largest(nonequivalent_counts, MAX_COLUMNS, "columns that agree least")
    tests = tests[tests["row"].isin(selected)]
    tests = tests.assign(row=selected.searchsorted(tests["row"]))
    labels = builder.format_labels(tests.drop_duplicates("row")["column"])
    return builder.draw_with_matplotlib(
        "Agreement by column and measure", partial(_draw, tests, labels)
    )


def _draw(tests: pd.DataFrame, labels: list[str], canvas: Canvas) -> None:
    by_measure = dict(list(tests.groupby("measure", sort=False)))
    titles = [str(measure).replace("_", " ").capitalize() for measure in by_measure]
    size = (1.7, 0.2 + len(labels) * (0.26 if len(labels) < 20 else 0.15))
    all_axes = create_panels(canvas, titles, size, (0.3, 0), len(titles), share_axes=False)
    for axes, measure_tests in zip(all_axes, by_measure.values(), strict=True):
        allowed = measure_tests["allowed_high"] - measure_tests["allowed_low"]
        axes.barh(
            measure_tests["row"],
            allowed,
            1,
            measure_tests["allowed_low"],
            color=LIGHT_GREY,
            label="Allowed",
        )
        x_max = max(
            2 * measure_tests["allowed_high"].max(),
            1.1 * measure_tests["estimate"].clip(upper=50).max(),
        )
        for verdict, (colour, marker) in _VERDICT_STYLES.items():
            verdict_tests = measure_tests[measure_tests["verdict"] == verdict]
            low, estimate, high = (
                verdict_tests[["low", "estimate", "high"]].clip(upper=x_max).to_numpy().T
            )
            axes.hlines(verdict_tests["row"], low, high, color=colour, linewidth=1.2)
            style = {"color": colour, "ms": 4, "label": verdict.capitalize(), "clip_on": False}
            axes.plot(estimate, verdict_tests["row"], marker, in_layout=False, **style)  # type: ignore[arg-type]
        axes.set(xlim=(-0.03 * x_max, x_max), ylim=(len(labels) - 0.5, -0.5))
        axes.set_yticks(range(len(labels)), labels if axes is all_axes[0] else [""] * len(labels))
        axes.tick_params("y", length=0)
        axes.locator_params("x", nbins=4)
        axes.spines["left"].set_visible(False)
    add_legend(canvas, all_axes[0], offset=0.3)
