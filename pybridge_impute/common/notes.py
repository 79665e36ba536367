"""Structured notes: what a call corrected or detected."""

import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from .._pickles import RenamedFields, new_note
from ..errors import DataError, ImputationWarning, warn

type Severity = Literal["info", "warning", "error"]

DEFAULT_CODE = "other"


class Note(str):
    """A message, with fields for code to branch on. It compares and prints as its text.

    Parameters
    ----------
    text : str
        The message. Its wording may change between releases.
    code : str
        A stable identifier of the finding. Notes stored by version 0.2.0 have ``"other"``.
    severity : {"info", "warning", "error"}
        ``"warning"`` and ``"error"`` are issued as an `ImputationWarning`. ``"error"`` means that
        inference on `columns` is invalid, so `with_` refuses a model that uses them.
    columns : tuple
        The labels of the affected columns.
    problem : str, optional
        The part of `text` that states the finding, without correction or advice. By default, all.
    correction : str, optional
        The part of `text` that states what was done about it. Empty if nothing was.
    """

    code: str
    severity: Severity
    columns: tuple[Hashable, ...]
    problem: str
    correction: str

    def __new__(
        cls,
        text: str,
        code: str = DEFAULT_CODE,
        severity: Severity = "info",
        columns: Iterable[Hashable] = (),
        *,
        problem: str = "",
        correction: str = "",
    ) -> Self:
        note = super().__new__(cls, text)
        note.code, note.severity, note.columns = code, severity, tuple(columns)
        note.problem, note.correction = str(problem or text), correction
        return note

    def __reduce__(self) -> tuple[Any, ...]:
        return new_note, (str(self),), vars(self)


def as_note(text: str, code: str = DEFAULT_CODE, severity: Severity = "info") -> Note:
    """Return a `Note` unchanged, and plain text as a `Note` with `code` and `severity`."""
    return text if isinstance(text, Note) else Note(text, code, severity)


def prefix_note(prefix: str, text: str) -> Note:
    """Return a note with `prefix` before its text, and the same fields."""
    return Note(prefix + text, **vars(as_note(text)))


class HasNotes(RenamedFields):
    """A result with `notes`, which are plain strings in the pickles of version 0.2.0."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"notes": [as_note(text) for text in state["notes"]]})


@contextmanager
def capture_notes() -> Iterator[list[Note]]:
    """Suppress all warnings. On exit, the list holds the notes of each `ImputationWarning`."""
    notes: list[Note] = []
    with warnings.catch_warnings(record=True, action="always") as records:
        yield notes
    warning_notes = [
        record.message for record in records if isinstance(record.message, ImputationWarning)
    ]
    notes += dict.fromkeys(
        as_note(text, severity="warning")
        for warning in warning_notes
        for text in warning.notes or str(warning).splitlines()
    )


@dataclass
class Notes:
    """The notes of one call, in order and without duplicates."""

    verbatim: bool = False
    lines: dict[Note, bool] = field(default_factory=dict)  # Each note, and whether it is a warning.

    def add(self, note: Note) -> None:
        """Record a note. Of two with the same text, a warning replaces an informational one."""
        is_warning = note.severity != "info"
        if is_warning and self.lines.get(note) is False:
            del self.lines[note]
        self.lines.setdefault(note, is_warning)

    def remark(
        self,
        text: str,
        *,
        code: str = DEFAULT_CODE,
        columns: Iterable[Hashable] = (),
        correction: str = "",
    ) -> None:
        """Record a note of severity ``"info"``. `correction` follows `text` in the message."""
        message = " ".join(filter(None, [text, correction]))
        self.add(Note(message, code, "info", columns, problem=text, correction=correction))

    def caution(
        self,
        text: str,
        *,
        code: str = DEFAULT_CODE,
        columns: Iterable[Hashable] = (),
        correction: str = "",
        advice: str = "",
    ) -> None:
        """Record a note of severity ``"warning"``. `correction` and `advice` follow `text`."""
        message = " ".join(filter(None, [text, correction, advice]))
        self.add(Note(message, code, "warning", columns, problem=text, correction=correction))

    def repair(
        self,
        problem: str,
        remedy: str,
        *,
        code: str = DEFAULT_CODE,
        columns: Iterable[Hashable] = (),
        severity: Severity = "warning",
    ) -> bool:
        """Record a fault of the reference implementation, and return whether to correct it."""
        correction = "" if self.verbatim else remedy
        text = f"{problem} {'Not corrected, because verbatim=True.' if self.verbatim else remedy}"
        self.add(Note(text, code, severity, columns, problem=problem, correction=correction))
        return not self.verbatim

    def refuse(
        self,
        problem: str,
        remedy: str,
        *,
        code: str = DEFAULT_CODE,
        columns: Iterable[Hashable] = (),
    ) -> None:
        """Raise a `DataError` for a fault that has no correction, or record it if `verbatim`."""
        if not self.verbatim:
            raise DataError(f"{problem} {remedy}")
        self.repair(problem, remedy, code=code, columns=columns)

    def announce(self) -> None:
        """Issue one `ImputationWarning` for all notes of severity ``"warning"`` or ``"error"``."""
        issue_warning(note for note, is_warning in self.lines.items() if is_warning)


def issue_warning(notes: Iterable[Note]) -> None:
    """Issue one `ImputationWarning` with a line for each note, if there is any."""
    if warning_notes := tuple(notes):
        warning = ImputationWarning("\n".join(warning_notes))
        warning.notes = warning_notes
        warn(warning)


def report_omission(part_name: str, error: Exception) -> str:
    """Warn of the exception that a part of a report raised, and return a sentence for the page."""
    warn(f"{part_name} failed. {type(error).__name__}: {error}", UserWarning)
    return f"{part_name} is omitted, because it could not be produced."
