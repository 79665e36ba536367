"""The result of an audit: its tables, report and files."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

import pybridge_impute as pbi

from ..common.formatting import format_count
from ..common.notes import HasNotes, Note
from ..errors import DataError
from ..files.atomic import atomic_path
from ..report.builder import PAGE_FILE_NAME, is_document_path
from ..report.page import is_report
from .conclusions import ALPHA, DISAGREEMENT_THRESHOLD, NOT_CHECKED, AuditedModel, find_intercepts
from .faults import group_faults
from .narrative import (
    VERSION_FAULTS,
    append_repeats,
    build_run_notes,
    describe_unpooled_statement,
    summarize_findings,
)
from .records import Recording, RunEvent
from .replay import AuditedCall
from .translation import DATA_DIRECTORY, SCRIPT_NAME

_MAX_MODELS = 20
_CONCLUSION_COLUMNS = ["file", "line", "model", "term", "estimate", "p_value", "verdict", "reason"]
_INCOMPLETE_EVENTS = ("stopped", "timeout", "skipped", "missing_file", "not_pooled")
_TERM_COLUMNS = [
    *("term", "estimate", "std_error", "p_value", "seeds_low", "seeds_high", "seeds_disagree"),
    *("repaired", "repaired_std_error", "repaired_p_value", "changes"),
]


@dataclass(frozen=True, eq=False, repr=False)
class Audit(HasNotes):
    """The result of `audit`.

    Attributes
    ----------
    finding : list of str
        How many conclusions were checked and which change, and then the calls and faults.
    calls : DataFrame
        A row for each call: ``line``, ``function``, ``python``, ``same_cells``, ``python_engine``,
        ``faults``, the ``reason`` why it does not count as checked, and its ``file``.
    faults : DataFrame
        A row for each fault: ``line``, ``function``, ``kind``, ``fault`` and ``file``.
        A fault that several calls share has one row, at the first of them.
    estimates : DataFrame
        A row for each term of each model: the script's results, their range over other
        seeds, those with the repairs on, and what ``changes`` its conclusion.
    completed : bool
        Whether the scripts ran to their end, with no missing file and no skipped statement.
    notes : list of Note
        Events during the run: missing packages and files, skipped lines, sampled calls.
    report : Report
    files : dict
        The bytes of ``translation.py`` and of the files that it reads, by relative path.
    conclusions : DataFrame
        A row for each term of each model that was fitted to imputed data: ``file``, ``line``,
        ``model``, ``term``, ``estimate``, ``p_value``, ``verdict`` and its ``reason``.
    """

    finding: list[str]
    calls: pd.DataFrame
    faults: pd.DataFrame
    estimates: pd.DataFrame
    completed: bool
    notes: list[Note]
    report: pbi.Report
    files: dict[str, bytes]
    conclusions: pd.DataFrame = field(default_factory=pd.DataFrame)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, its tables and the translation, and return the report's path.

        The translation comes with the data that the script imputed.
        """
        directory = Path(folder).expanduser()
        check_output_directory(directory)
        page = self.report.save(directory)
        (directory / DATA_DIRECTORY).mkdir(exist_ok=True)
        for name, content in self.files.items():
            with atomic_path(directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        return page

    def __repr__(self) -> str:
        faults = [f"- {row.file}:{row.line}: {row.fault}" for row in self.faults.itertuples()]
        lists = "\n".join(faults), "\n".join(f"- {note}" for note in self.notes)
        return "\n\n".join(filter(None, [*self.finding, *lists]))

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def check_output_directory(directory: Path) -> None:
    """Raise a `DataError` if saving in `directory` would overwrite files that no audit wrote."""
    if is_document_path(directory):
        raise DataError(
            f"An audit writes a directory, but {directory} names a document. Omit the suffix, or "
            "write the document with result.report.save."
        )
    if directory.exists() and not directory.is_dir():
        raise DataError(f"{directory} is a file. Choose a directory for the audit.")
    existing = [
        name
        for name in (PAGE_FILE_NAME, "calls.csv", SCRIPT_NAME, DATA_DIRECTORY)
        if (directory / name).exists()
    ]
    if existing and not (
        is_report(directory / PAGE_FILE_NAME) and (directory / DATA_DIRECTORY).is_dir()
    ):
        raise DataError(
            f"The audit would overwrite {existing[0]} in {directory}, which holds no earlier "
            "audit. Choose another directory."
        )


def build_audit(
    name: str,
    recording: Recording,
    audited: list[AuditedCall],
    models: list[AuditedModel],
    files: dict[str, bytes],
    provenance: dict[str, Any],
    setup_notes: list[Note],
) -> Audit:
    """Return the audit of the script called `name`."""
    calls, estimates = _build_calls_table(audited), _build_estimates_table(models)
    faults = _build_faults_table(audited, recording.events)
    verdicts = _build_verdicts_table(models, recording.events)
    paragraphs = summarize_findings(audited, verdicts, len(faults), recording.events)
    notes = [*setup_notes, *build_run_notes(recording, audited)]
    conclusions = verdicts[_CONCLUSION_COLUMNS]
    report = pbi.Report(f"Audit of {name}", paragraphs)
    report.section(
        "Conclusions",
        f"A term's conclusion is whether it is significant at the {ALPHA:.0%} level, and if so "
        f"its sign. It changes if {DISAGREEMENT_THRESHOLD:.0%} or more of the other seeds "
        "disagree with the script, or if the repaired imputation does. The summary does not count "
        "intercepts.",
    ).table("conclusions", conclusions, "Every term of every model of imputed data")
    if notes:
        report.section("The run").notes(notes)
    if len(faults):
        report.section("Faults").table("faults", faults, "Faults, by line")
    if models:
        _add_models(report, models)
    report.section(
        "Calls",
        f"Each Python call below is in {SCRIPT_NAME}, and was run. Same cells says whether it "
        "gave the script's imputed values or estimates. The Python engine needs no R; it is "
        "identical if it gave them too. Otherwise it was compared with R over many seeds, and is "
        "equivalent, different, or inconclusive if the evidence was insufficient. This comparison "
        "does not affect the verdicts on the conclusions.",
    ).table("calls", calls, "Every call that imputes, fits or pools")
    report.provenance(provenance)
    completed = all(event.what not in _INCOMPLETE_EVENTS for event in recording.events)
    return Audit(paragraphs, calls, faults, estimates, completed, notes, report, files, conclusions)


def _build_verdicts_table(models: list[AuditedModel], events: list[RunEvent]) -> pd.DataFrame:
    """Return the rows of `models`, and one for each statement that failed before it pooled."""
    rows = [row for model in models for row in model.build_verdicts().to_dict("records")]
    rows += [
        {"file": event.file, "line": event.line, "model": "", "term": "", "is_intercept": False}
        | {"verdict": NOT_CHECKED, "reason": describe_unpooled_statement(event, events)}
        for event in events
        if event.what == "not_pooled"
    ]
    table = pd.DataFrame(rows, columns=[*_CONCLUSION_COLUMNS, "is_intercept"])
    return table.astype({"line": int, "estimate": float, "p_value": float, "is_intercept": bool})


def _build_calls_table(audited: list[AuditedCall]) -> pd.DataFrame:
    names = ["line", "function", "python", "same_cells", "python_engine", "faults", "reason"]
    rows = [
        (
            *(
                audited_call.call.line,
                audited_call.call.name,
                audited_call.python,
                audited_call.is_reproduced,
                audited_call.python_engine,
            ),
            *(" ".join(audited_call.faults), audited_call.reason, audited_call.call.file),
        )
        for audited_call in audited
    ]
    return pd.DataFrame(rows, columns=[*names, "file"]).astype({"line": int, "same_cells": bool})


def _build_faults_table(audited: list[AuditedCall], events: list[RunEvent]) -> pd.DataFrame:
    rows = []
    for fault, kind, group in group_faults(audited):
        calls = [member.call for member in group]
        text = append_repeats(fault, [f"{call.file}:{call.line}" for call in calls])
        if not all(fault in member.faults for member in group):
            text += " calls.csv has the figures of each call."
        rows.append((calls[0].line, calls[0].name, kind, Note(text, **vars(fault)), calls[0].file))
    for what, fault_text in VERSION_FAULTS.items():
        if matches := [event for event in events if event.what == what]:
            text = append_repeats(fault_text, [f"{event.file}:{event.line}" for event in matches])
            rows.append((matches[0].line, matches[0].text, "old mice", Note(text), matches[0].file))
    return pd.DataFrame(
        dict.fromkeys(rows).keys(), columns=["line", "function", "kind", "fault", "file"]
    )


def _build_estimates_table(models: list[AuditedModel]) -> pd.DataFrame:
    columns = ["line", "formula", *_TERM_COLUMNS]
    tables = [
        _build_model_table(model)
        .reset_index()
        .assign(line=model.record.line, formula=model.record.label)
        for model in models
    ]
    return (
        pd.concat(tables, ignore_index=True)[columns] if tables else pd.DataFrame(columns=columns)
    )


def _build_model_table(model: AuditedModel) -> pd.DataFrame:
    table = model.build_table().drop(columns="is_undecided")
    return table.assign(changes=table["changes"].mask(find_intercepts(table.index), ""))


def _add_models(report: pbi.Report, models: list[AuditedModel]) -> None:
    report.section(
        "Models",
        "Estimate, SE and p are the script's. Seeds low and Seeds high are the range of the "
        "estimate over the other seeds, and Seeds disagree is the fraction of them with another "
        "conclusion. The Repaired columns come from the rerun with the repairs on.",
    )
    for number, model in enumerate(models[:_MAX_MODELS], 1):
        record = model.record
        caption = (
            f"{record.file}:{record.line}: {record.label}, {format_count(model.m, 'imputation')}"
        )
        if not model.reason:
            caption += (
                f"; {format_count(len(model.seeds), 'other seed')}; "
                f"rerun with {model.repaired_m} imputations"
            )
        table = _build_model_table(model).dropna(axis=1, how="all")
        table = table if any(table["changes"]) else table.drop(columns="changes")
        report.table(f"model_{number}", table, caption).notes(model.notes)
    if len(models) > _MAX_MODELS:
        report.table("estimates", _build_estimates_table(models), "All the models")
