"""A figure that can be saved, embedded or displayed, whether R or matplotlib renders it."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from ..common.checks import check_choice
from ..common.notes import as_note
from ..errors import ParameterError
from ..files.atomic import atomic_path
from .canvas import DPI, Drawing, Size, render

FORMATS = ("png", "svg", "pdf")
_CSS_PIXELS_PER_INCH = 96
_RENDER_EAGERLY = ContextVar("at_once", default=True)


@contextmanager
def defer_rendering() -> Iterator[None]:
    """Render figures that are created in this context on first use, not at construction."""
    token = _RENDER_EAGERLY.set(False)
    try:
        yield
    finally:
        _RENDER_EAGERLY.reset(token)


@dataclass(frozen=True, eq=False)
class Figure:
    """A finished plot. It is displayed automatically in a notebook, and can be pickled.

    The PNG is rendered at construction, so a plot that cannot be drawn fails immediately. The
    other formats are rendered on first use.

    Attributes
    ----------
    title : str
        A description of the plot, suitable for a caption or alt text.
    notes : tuple of Note
        What was aggregated or omitted to keep the plot legible.
    shows_notes : bool
        Whether the notes are also printed in the image.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> figure = pbi.plots.vis_miss(pbi.load_dataset("airquality"))
    >>> figure.render("pdf")[:4]
    b'%PDF'
    """

    title: str
    _draw: Callable[[str], bytes] = field(repr=False)
    notes: tuple[str, ...] = ()
    shows_notes: bool = field(default=False, repr=False)
    _drawn: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self)["notes"] = tuple(as_note(text, "figure_caption") for text in self.notes)
        if _RENDER_EAGERLY.get():
            self.render("png")

    @classmethod
    def from_matplotlib(
        cls, title: str, size: Size, drawing: Drawing, notes: tuple[str, ...] = ()
    ) -> Self:
        """Create a figure from a function that draws on an empty matplotlib figure.

        The layout is constrained, the page grows to fit every label, and dollar signs are literal.
        The result is picklable if `drawing` is, such as a ``partial`` of a module-level function.
        """
        return cls(title, partial(render, drawing, size), notes)

    @property
    def size(self) -> Size:
        """Width and height in inches."""
        width, height = struct.unpack_from(">II", self.render("png"), offset=16)
        return width / DPI, height / DPI

    def render(self, format: str = "png") -> bytes:
        """Return the contents of a ``"png"``, ``"svg"`` or ``"pdf"`` file."""
        check_choice("format", format, FORMATS)
        if format not in self._drawn:
            self._drawn[format] = self._draw(format)
        return self._drawn[format]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a ``.png``, ``.svg`` or ``.pdf`` file atomically, and return its path."""
        format = Path(path).suffix.lower().removeprefix(".")
        if format not in FORMATS:
            raise ParameterError(f"Cannot save {path}: end the name with .png, .svg or .pdf.")
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(self.render(format))
        return Path(path).expanduser()

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        return self.render(), {
            "width": round(self.size[0] * _CSS_PIXELS_PER_INCH),
            "alt": self.title,
        }
