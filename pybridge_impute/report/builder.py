"""`Report`, a sequence of blocks that is saved as an HTML page, or as a Word or LaTeX document."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import singledispatch
from itertools import count, groupby
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, Self

import pandas as pd

from ..common.checks import check_count
from ..common.formatting import format_list
from ..common.notes import report_omission
from ..errors import DataError, ParameterError
from ..files.atomic import atomic_path, check_destination
from ..plots.figure import Figure
from . import page
from .document import iterate_elements
from .page import PagePart, write_csv
lazy from . import latex, word

PAGE_FILE_NAME = "report.html"
DOCUMENT_SUFFIXES = (".docx", ".tex")
_FILE_NAME_PATTERN = re.compile(r"\w[\w .-]{0,99}")


class BlockSource(Protocol):
    """The origin of a run of blocks whose content depends on the other reports on its page."""

    def rebuild_report(self, sources: Sequence[BlockSource]) -> Report | None:
        """Return a report with the same tables for a page with `sources`, or None if unchanged."""


class Report:
    """One HTML page that states a finding and then shows the evidence for it.

    The page embeds its images and styles, and has no script. All text is HTML-escaped. Each method
    that adds content returns the report, and a notebook displays a report inline.

    Parameters
    ----------
    title : str
    finding : str or list of str
        The main result, in one or more paragraphs, shown first.
    subtitle : str, optional
    caution : str, optional
        A banner above the finding, to say for example that the data is synthetic.

    Attributes
    ----------
    title, subtitle, caution
    finding : tuple of str
    tables : dict
        Each table by its name.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> report = pbi.Report("Air quality", "Ozone is missing most often.")
    >>> report = report.section("Columns").table("missing", pbi.diagnostics.miss_var_summary(air))
    >>> list(report.tables)
    ['missing']
    """

    def __init__(
        self,
        title: str,
        finding: str | Iterable[str],
        *,
        subtitle: str | None = None,
        caution: str | None = None,
    ) -> None:
        self.title, self.subtitle, self.caution = title, subtitle, caution
        self.finding = _to_paragraphs(finding)
        if not self.finding:
            raise ParameterError(
                f"A report needs a finding; got {finding!r}. State the result in a sentence or two."
            )
        self.tables: dict[str, pd.DataFrame] = {}
        self._blocks: list[PagePart] = []

    @staticmethod
    def of(result: object, *, title: str | None = None) -> Report:
        """Return the standard report on a result, to which more content can be added.

        Parameters
        ----------
        result : object
            A result of `impute`, `with_`, `describe`, `sensitivity`, `compare`, `cross_check`,
            `validate` or `bootstrap`.
        title : str, optional
        """
        return build_report(result, title)

    def section(self, heading: str, text: str | Iterable[str] | None = None) -> Self:
        """Start a section, with its opening paragraphs."""
        return self._add_block("heading", heading).text(() if text is None else text)

    def text(self, paragraph: str | Iterable[str]) -> Self:
        """Add a paragraph, or several."""
        return self._add_block("text", _to_paragraphs(paragraph))

    def figure(self, figure: Figure, caption: str | None = None) -> Self:
        """Add a figure with its notes. The caption is by default its title."""
        _check_type("figure", figure, Figure, "a result of pybridge_impute.plots")
        return self._add_block("figure", figure, caption or figure.title)

    def table(
        self,
        name: str,
        frame: pd.DataFrame | pd.Series,
        caption: str | None = None,
        *,
        decimals: int | None = None,
        scroll: bool = True,
    ) -> Self:
        """Add a table, which `save` writes in full as ``name.csv``.

        The page truncates a large table, and rounds to `decimals` or to what suits each column. It
        turns headers such as ``std_error`` into words, unless ``frame.columns`` has a name. The
        index is left out if it is unnamed integers. A long table scrolls, unless `scroll` is False.
        """
        frame = frame.to_frame() if isinstance(frame, pd.Series) else frame
        _check_type("table", frame, pd.DataFrame, "a DataFrame")
        if not isinstance(name, str) or not _FILE_NAME_PATTERN.fullmatch(name):
            raise ParameterError(
                f"A table cannot be called {name!r}, because name is a file name. Use up to 100 "
                "letters, digits, spaces, dots, hyphens and underscores."
            )
        if self._get_unique_name(name) != name:
            raise ParameterError(f"The report has a table {name!r} already. Choose another name.")
        if decimals is not None:
            check_count("decimals", decimals, 0, 17)
        self.tables[name] = frame.copy()
        self._blocks.append(PagePart("table", name, caption, decimals, scroll=scroll))
        return self

    def notes(self, items: str | Iterable[str]) -> Self:
        """Add a list of notes, if there are any."""
        return self._add_block("notes", tuple(dict.fromkeys(_to_paragraphs(items))))

    def provenance(self, mapping: Mapping[str, Any]) -> Self:
        """Add a record of how a result was made, such as its ``provenance``."""
        _check_type("provenance", mapping, Mapping, "a dict")
        return self._add_block("provenance", tuple(page.flatten_record(mapping)))

    def include(self, other: Report) -> Self:
        """Add another report as a section. A duplicate table name gets ``_2``, and so on.

        A trial's report with no reference arm of its own takes that of a reference-based imputation
        on the same page, so that their treatment effects have the same sign.
        """
        _check_type("include", other, Report, "a Report")
        blocks = list(other._blocks)
        self.section(other.title, other.subtitle)
        if other.caution and other.caution != self.caution:
            self._add_block("caution", other.caution)
        source = blocks[0].source if blocks else None
        self._blocks.append(PagePart("finding", other.finding, source=source))
        for block in blocks:
            if block.kind == "table":
                name = self._get_unique_name(block.content)
                self.tables[name] = other.tables[block.content]
                block = replace(block, content=name)
            self._blocks.append(replace(block, depth=block.depth + 1))
        runs = [list(run) for _, run in groupby(self._blocks, lambda block: block.source)]
        sources = [run[0].source for run in runs if run[0].source]
        self._blocks = [block for run in runs for block in self._rebuild_run(run, sources)]
        return self

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Run a ``with`` block that adds optional content.

        If it raises, the page says that `what` is omitted, and a warning gives the exception.
        """
        try:
            yield
        except Exception as error:
            self._add_block("caution", report_omission(what, error))

    def html(self) -> str:
        """Return the page."""
        return page.render_html(self, self._blocks)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, and return the path of its page or document.

        Parameters
        ----------
        folder : str or Path
            A directory for ``report.html`` and a CSV file for each table, which is created if
            necessary. Or the path of a ``.docx`` or ``.tex`` file. An earlier report is replaced
            only after the new one is complete, and a document that was edited is never replaced.
        """
        directory = Path(folder).expanduser()
        if is_document_path(directory):
            return self._save_document(directory)
        check_report_directory(directory)
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"Cannot save a report in {folder}: {error.strerror}.") from None
        files = {f"{name}.csv": frame for name, frame in self.tables.items()}
        existing_names = [name for name in (PAGE_FILE_NAME, *files) if (directory / name).exists()]
        if existing_names and not page.is_report(directory / PAGE_FILE_NAME):
            raise DataError(
                f"The report would overwrite {format_list(existing_names)} in {folder}, which "
                "holds no earlier report. Choose another directory."
            )
        with ExitStack() as stack:
            for name, frame in files.items():
                write_csv(frame, stack.enter_context(atomic_path(directory / name)))
            stack.enter_context(atomic_path(directory / PAGE_FILE_NAME)).write_bytes(
                self.html().encode()
            )
        return directory / PAGE_FILE_NAME

    def __repr__(self) -> str:
        return "\n\n".join(map(str, filter(None, [self.title, self.caution, *self.finding])))

    def _repr_html_(self) -> str:
        return page.wrap_in_iframe(self.title, self.html())

    def _rebuild_run(self, run: list[PagePart], sources: list[BlockSource]) -> list[PagePart]:
        """Return the blocks that replace a `run` with one source, and update their tables."""
        if not (report := run[0].source and run[0].source.rebuild_report(sources)):
            return run
        current_names = [block.content for block in run if block.kind == "table"]
        names = dict(zip(report.tables, current_names, strict=True))
        self.tables |= {names[name]: frame for name, frame in report.tables.items()}
        blocks = [
            replace(block, content=names[block.content]) if block.kind == "table" else block
            for block in report._blocks
        ]
        blocks = [replace(block, depth=run[-1].depth) for block in blocks]
        if run[0].kind == "finding":
            return [replace(run[0], content=report.finding, source=blocks[0].source), *blocks]
        self.finding = report.finding
        return blocks

    def _save_document(self, path: Path) -> Path:
        check_document_path(path)
        blocks = [PagePart("finding", self.finding), *self._blocks]
        if self.caution:
            blocks.insert(0, PagePart("caution", self.caution))
        elements = iterate_elements(blocks, self.tables)
        _get_writer(path).write(path, self.title, self.subtitle, elements)
        return path

    def _add_block(self, kind: page.BlockKind, content: object, caption: str | None = None) -> Self:
        if content != ():
            self._blocks.append(PagePart(kind, content, caption))
        return self

    def _get_unique_name(self, name: str) -> str:
        # Some file systems are case-insensitive.
        existing_names = {existing.casefold() for existing in self.tables}
        names = (f"{name}_{number}" if number > 1 else name for number in count(1))
        return next(candidate for candidate in names if candidate.casefold() not in existing_names)


def set_block_source(report: Report, source: BlockSource) -> None:
    """Make `source` the origin of all current blocks of `report`."""
    report._blocks = [replace(block, source=source) for block in report._blocks]


def is_document_path(path: Path) -> bool:
    """Return whether `Report.save` writes a Word or LaTeX document at `path`."""
    return path.suffix.lower() in DOCUMENT_SUFFIXES


def check_report_directory(path: Path) -> None:
    """Raise a `ParameterError` if a new directory is named like a file of an unsupported format."""
    if path.suffix.lower() in (".pdf", ".html", ".doc") and not path.exists():
        raise ParameterError(
            f"A report cannot be saved as {path.name!r}. Use the suffix .docx or .tex, or a "
            f"directory name such as {path.stem!r}, which receives {PAGE_FILE_NAME}."
        )


def check_document_path(path: Path) -> None:
    """Raise a `DataError` if a document cannot be written at `path` without loss."""
    has_content = check_destination(path).exists() and path.stat().st_size > 0
    if has_content and not _get_writer(path).is_unedited(path):
        raise DataError(
            f"{path} exists, and is not an unedited report, so saving would overwrite someone's "
            "work. Choose another name, or delete the file."
        )


def _get_writer(path: Path) -> ModuleType:
    return word if path.suffix.lower() == ".docx" else latex


@singledispatch
def build_report(result: object, title: str | None) -> Report:
    """Return the report on a result. The package's ``__init__`` registers each result type."""
    kinds = ", ".join(kind.__name__ for kind in build_report.registry if kind is not object)
    raise ParameterError(
        f"Report.of takes one of these results: {kinds}. Got {type(result).__name__}. "
        "For a pooled table, pass the result of with_. For a data table, use explore."
    )


def _to_paragraphs(text: str | Iterable[str]) -> tuple[str, ...]:
    is_sequence = isinstance(text, Iterable) and not isinstance(text, str)
    return tuple(str(paragraph) for paragraph in (text if is_sequence else [text]) if paragraph)


def _check_type(method: str, value: object, kind: type, expected: str) -> None:
    if not isinstance(value, kind):
        raise ParameterError(f"Report.{method} takes {expected}; got {type(value).__name__}.")
