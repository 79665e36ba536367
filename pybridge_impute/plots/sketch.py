"""The builder that collects a plot's notes and passes its data to R or matplotlib."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.arrays import Floats, Ints
from ..errors import RError
from ..native.stream import RStream
from ..r.session import call_r
from ..r.to_r import to_string_array
from .canvas import DPI, Drawing
from .figure import Figure

MAX_LABEL_LENGTH = 100
_END_MARKERS = frozendict(png=b"IEND", svg=b"</svg>", pdf=b"%%EOF")


@dataclass
class FigureBuilder:
    """Builds a `Figure`, and records a note for everything that the plot omits."""

    notes: list[str] = field(default_factory=list)

    def format_labels(self, names: Iterable[object]) -> list[str]:
        """Format `names` as single lines of printable text, shortening long ones."""
        texts = [
            "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(str(name).split()))
            for name in names
        ]
        half = MAX_LABEL_LENGTH // 2
        if any(len(text) > MAX_LABEL_LENGTH for text in texts):
            self.notes.append(f"Names of over {MAX_LABEL_LENGTH} characters are shortened.")
        return [f"{t[:half]}…{t[-half:]}" if len(t) > MAX_LABEL_LENGTH else t for t in texts]

    def select_largest(self, counts: Ints | Floats, max_count: int, description: str) -> Ints:
        """Return the indices of the `max_count` largest counts, in ascending order of index."""
        if len(counts) > max_count:
            self.notes.append(f"Showing the {max_count} {description}, of {len(counts):,}.")
        return np.sort(np.argsort(-counts, kind="stable")[:max_count])

    def draw_with_r(self, title: str, plot: str, **arguments: Any) -> Figure:
        """Build a figure with the function `plot` of ``plots.R``, with the notes below it."""
        notes = tuple(dict.fromkeys(self.notes))
        vectors = {
            name: to_string_array(value) if isinstance(value, list) else value
            for name, value in arguments.items()
        }
        request = {"plot": plot, "arguments": vectors, "notes": to_string_array(notes), "dpi": DPI}
        return Figure(title, partial(_render, request), notes, shows_notes=True)

    def draw_with_matplotlib(self, title: str, drawing: Drawing) -> Figure:
        """Build a figure with matplotlib, at the size that `drawing` sets for its panels."""
        return Figure.from_matplotlib(title, (1, 1), drawing, tuple(dict.fromkeys(self.notes)))


def _render(request: Mapping[str, object], format: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "figure")
        target = {"format": format, "path": str(path)}
        # A fixed seed gives jittered points the same positions in every format.
        call_r("plots", "draw", {**request, **target}, rng=RStream(1).state)
        content = path.read_bytes()
    if _END_MARKERS[format] not in content[-16:]:  # R's devices ignore write errors.
        raise RError(f"R wrote an incomplete figure. Check the free space in {path.parents[1]}.")
    return content
