"""The style of matplotlib figures, and fixed-size panels with their labels outside."""

import io
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from textwrap import fill
from typing import Any

lazy import matplotlib.figure
lazy import matplotlib.style
lazy from matplotlib import cycler  # type: ignore[attr-defined]
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure as Canvas
lazy from matplotlib.font_manager import FontProperties, get_font_names
lazy from matplotlib.textpath import text_to_path

Size = tuple[float, float]
Drawing = Callable[["Canvas"], object]

DPI = 200
FONT_SIZE = 9
DARK_GREY, MID_GREY, LIGHT_GREY = "#222222", "#666666", "#e6e6e6"
# Okabe and Ito's colours without their yellow, then some of Paul Tol's.
COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"),
    *("#332288", "#999933", "#882255", "#44AA99"),
)
_STYLE = {
    "axes.edgecolor": MID_GREY,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": FONT_SIZE + 1,
    "figure.labelsize": FONT_SIZE,
    "font.size": FONT_SIZE,
    "grid.color": LIGHT_GREY,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "",
    "text.parse_math": False,
}
# Fallbacks, used if installed, for the writing systems that matplotlib's default font lacks.
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Nirmala UI"),
)


def render(drawing: Drawing, size: Size, format: str) -> bytes:
    """Render `drawing` in the package's style, ignoring rcParams, on a page that fits it."""
    # No date and no random ids, so that the same plot gives the same file.
    metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(format)
    style = _STYLE | {"font.family": _find_fonts(), "axes.prop_cycle": cycler(color=COLOURS)}
    with matplotlib.style.context(style, after_reset=True):
        canvas = matplotlib.figure.Figure(figsize=size, layout="constrained")
        drawing(canvas)
        file = io.BytesIO()
        canvas.savefig(file, format=format, dpi=DPI, metadata=metadata, bbox_inches="tight")
    return file.getvalue()


def create_panels(
    canvas: Canvas,
    titles: Sequence[str],
    size: Size,
    spacing: Size,
    column_count: int,
    share_axes: bool = True,
) -> list[Axes]:
    """Create one panel per title. Sizes are in inches, so labels do not shrink the panels."""
    column_count = min(column_count, len(titles))
    row_count = -(-len(titles) // column_count)
    wrapped = [fill(title, int(10.5 * size[0])) if title else "" for title in titles]
    spacing = spacing[0], spacing[1] + 0.17 * max(title.count("\n") for title in wrapped)
    canvas.set_layout_engine(None)
    canvas.set_size_inches(
        column_count * (size[0] + spacing[0]) - spacing[0],
        row_count * (size[1] + spacing[1]) - spacing[1],
    )
    spaces = {"wspace": spacing[0] / size[0], "hspace": spacing[1] / size[1]}
    grid = canvas.add_gridspec(row_count, column_count, left=0, right=1, bottom=0, top=1, **spaces)
    all_axes: list[Axes] = []
    for index, title in enumerate(wrapped):
        first = all_axes[0] if share_axes and all_axes else None
        all_axes.append(canvas.add_subplot(grid[index], sharex=first, sharey=first, title=title))
        all_axes[-1].tick_params(labelleft=not share_axes or index % column_count == 0)
    return all_axes


def add_legend(canvas: Canvas, axes: Axes, offset: float = 0.5) -> None:
    """Add the legend of `axes` `offset` inches below all panels, in as many columns as fit."""
    handles, labels = axes.get_legend_handles_labels()
    width, height = canvas.get_size_inches()
    row_count = -(-len(labels) // max(1, int((width + 0.8) / (measure_text_width(labels) + 0.6))))
    position = {"bbox_to_anchor": (0.5, -offset / height), "borderaxespad": 0}
    canvas.legend(
        handles, labels, loc="upper center", ncols=-(-len(labels) // row_count), **position
    )


def add_colour_bar(canvas: Canvas, image: Any, label: str, **options: Any) -> None:
    """Add a colour bar beside the top right corner of a heat map."""
    width, height = canvas.get_size_inches()
    bar_height = min(max(height, 1.3), 2.4) / height
    bar_axes = canvas.add_axes((1 + 0.15 / width, 1 - bar_height, 0.13 / width, bar_height))
    canvas.colorbar(image, bar_axes, label=label, **options).outline.set_visible(False)


def measure_text_width(texts: Iterable[str]) -> float:
    """Return the width in inches of the widest of `texts`."""
    font = FontProperties(family=_find_fonts(), size=FONT_SIZE)
    widths = (text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts)
    return max(widths) / 72


@cache
def _find_fonts() -> list[str]:
    installed = set(get_font_names())
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]
