"""The text of an audit's findings and notes."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from ..common.formatting import format_count, format_list
from ..common.notes import Note
from .conclusions import ALPHA, CHANGES, NOT_CHECKED, format_p_value
from .process import FIRST_CALLS
from .records import Recording, RunEvent
from .replay import AuditedCall
from .repository import Repository

VERSION_FAULTS = {
    "old_d3": "D3 in mice before 3.20 gives another p-value than the published test, which "
    "mitml::testModels implements.",
    "old_ampute": "With bycases = FALSE and patterns of unequal size, ampute in mice before 3.20 "
    "does not remove the requested proportion of cells.",
}
_EVENT_TEXTS = {
    "stopped": "The script stopped at {location}, and what ran before is audited. {text}",
    "timeout": "The run exceeded `timeout` (--timeout) at {location}, and what ran before is "
    "audited.",
    "failed": "The statement at {location} failed with the error {text!r}.",
    "ignored": "The call of {text} at {location} was not executed.",
    "setwd": "The directory {text!r} at {location} was replaced by one in the copy.",
    "found_file": "The code at {location} reads a missing file, so {text!r} was used instead.",
    "missing_file": "The file {text!r} at {location} is missing. Put it in the script's "
    "directory, or supply it with `data` (--data).",
    "shipped_file": "The file {text!r} at {location} is the repository's, as the statement that "
    "writes it did not run.",
    "completed_file": "The file {text!r} at {location} has an imputed table's observed values, and "
    "fills its missing cells. The reruns replace those cells, but no column computed from them.",
    "redirected_file": "The file {text!r} at {location} was written to a temporary directory.",
    "missing_package": "The R package {text!r} at {location} is not installed.",
    "attached_package": "The code at {location} uses {text!r} without loading it, so it was "
    "attached.",
    "chosen_file": "The file dialog at {location} was answered with {text!r}, the only data file.",
    "loaded_variable": "The code at {location} reads an undefined variable, which was loaded from "
    "{text!r}.",
    "tuning": "The call of {text} at {location} was not run, as tuning a prediction model is slow "
    "and gives no conclusion to check.",
    "slow": "The statement at {location} was stopped after {text} seconds, as it is a simulation "
    "or no model depends on it. A larger `budget` (--budget) allows it more time.",
    "no_arguments": "The code at {location} reads command-line arguments, and got none. Pass "
    "them with `arguments` (--arg).",
    "unrecorded": "A call at {location} could not be recorded in full. {text}",
}
_FAILURE_EVENTS = ("failed", "missing_file", "missing_package", "tuning", "slow")
_MAX_CHANGES, _MAX_REASONS = 5, 3
_MAX_FORMULA_LENGTH = 100


def summarize_findings(
    calls: list[AuditedCall], verdicts: pd.DataFrame, fault_count: int, events: list[RunEvent]
) -> list[str]:
    """Return the report's summary: the conclusions that were checked, and then the calls."""
    imputations = [a for a in calls if a.call.name not in ("with", "pool")]
    paragraphs = _describe_conclusions(verdicts[~verdicts["is_intercept"]], imputations, events)
    paragraphs += [describe_event(e) for e in events if e.what in ("stopped", "timeout")]
    if not imputations:
        return paragraphs
    reproduced_count = sum(audited.is_reproduced for audited in calls)
    engine_verdicts = Counter(a.python_engine.partition(":")[0] or "not run" for a in imputations)
    parts = [f"{text} for {format_count(n, 'imputation')}" for text, n in engine_verdicts.items()]
    paragraphs.append(
        f"The Python translation gives the script's result in {reproduced_count:,} of "
        f"{format_count(len(calls), 'call')}. Comparison of the Python engine with R: "
        f"{', '.join(parts)}."
    )
    checked_count = sum(a.is_reproduced for a in imputations if a.call.is_source)
    if fault_count:
        paragraphs.append(f"The audit found {format_count(fault_count, 'fault')}.")
    elif checked_count:
        paragraphs.append(
            f"The audit found no fault in the {format_count(checked_count, 'imputation')} that "
            "it reproduced."
        )
    return paragraphs


def _describe_conclusions(
    verdicts: pd.DataFrame, imputations: list[AuditedCall], events: list[RunEvent]
) -> list[str]:
    unchecked = verdicts[verdicts["verdict"] == NOT_CHECKED]
    reasons = [
        f"{count:,} not checked: {reason}"
        for reason, count in unchecked["reason"].value_counts().head(_MAX_REASONS).items()
    ]
    if verdicts.empty:
        return [f"No conclusion was checked. {_explain_missing_models(imputations, events)}"]
    if len(unchecked) == len(verdicts):
        return [" ".join(["No conclusion was checked.", *reasons])]
    changed = verdicts[verdicts["verdict"] == CHANGES]
    checked_count = len(verdicts) - len(unchecked)
    headline = (
        f"{checked_count:,} of {format_count(len(verdicts), 'conclusion')} "
        f"{'was' if checked_count == 1 else 'were'} checked, and "
        f"{len(changed) or 'none'} {'change' if len(changed) > 1 else 'changes'}."
    )
    return [
        headline,
        *(
            f"In {shorten_formula(row['model'])} ({row['file']}:{row['line']}), "
            f"{row['term']} is "
            f"{'significant' if row['p_value'] < ALPHA else 'not significant'} at "
            f"{row['estimate']:.3g} ({format_p_value(row['p_value'])}). {row['reason']}"
            for row in changed.head(_MAX_CHANGES).to_dict("records")
        ),
        *reasons,
    ]


def _explain_missing_models(imputations: list[AuditedCall], events: list[RunEvent]) -> str:
    if any(event.what in ("stopped", "timeout") for event in events):
        return "The run stopped before it fitted a model to imputed data."
    causes = Counter(event.text for event in events if event.what == "skipped")
    failure = _find_failure(causes.most_common(1)[0][0], events) if causes else None
    if any(audited.call.is_source for audited in imputations):
        text = "The audit detected no model of the imputed values."
    else:
        text = "No imputation that the audit can repeat ran to its end."
        failure = failure or next((e for e in events if e.what in _FAILURE_EVENTS), None)
    return f"{text} {describe_event(failure)}" if failure else text


def shorten_formula(formula: str) -> str:
    """Return as much of a formula as a sentence can hold."""
    return textwrap.shorten(formula, _MAX_FORMULA_LENGTH, placeholder=" ...")


def _format_location(event: RunEvent) -> str:
    return f"{event.file}:{event.line}"


def _format_locations(locations: Iterable[str]) -> str:
    return format_list(dict.fromkeys(locations), format_item=str)


def append_repeats(text: str, locations: list[str]) -> str:
    """Return `text`, which describes the first of `locations`, followed by the other ones."""
    others = [location for location in locations if location != locations[0]]
    return f"{text} The same applies at {_format_locations(others)}." if others else text


def _find_failure(location: str, events: list[RunEvent]) -> RunEvent | None:
    failures = (event for event in events if event.what in _FAILURE_EVENTS)
    return next((event for event in failures if _format_location(event) == location), None)


def describe_event(event: RunEvent) -> str:
    """Describe an event of the run, with the remedy if there is one."""
    return _EVENT_TEXTS[event.what].format(location=_format_location(event), text=event.text)


def describe_unpooled_statement(event: RunEvent, events: list[RunEvent]) -> str:
    """Return why the statement of a "not_pooled" event did not reach its pooling call."""
    location = _format_location(event)
    causes = [e.text for e in events if e.what == "skipped" and _format_location(e) == location]
    failure = _find_failure([*causes, location][0], events)
    return f"It did not run. {describe_event(failure)}" if failure else "It did not run."


def build_repository_notes(repository: Repository, path: Path) -> list[Note]:
    """Return a note on the scripts of a directory that were run, in their order."""
    if not path.is_dir():
        return []
    names = [script.path.relative_to(repository.root).as_posix() for script in repository.scripts]
    if not names:
        return [Note("No script calls an imputer or a pooling function.", "scripts")]
    if len(names) == 1:
        return [Note(f"The audit ran one script, {names[0]!r}.", "scripts")]
    return [Note(f"The scripts ran in this order: {format_list(names, len(names))}.", "scripts")]


def build_run_notes(recording: Recording, calls: list[AuditedCall]) -> list[Note]:
    """Return notes on the events of the run, and on calls that were sampled or substituted."""
    events = recording.events
    groups = defaultdict(list)
    for event in events:
        if event.what in _EVENT_TEXTS and event.what not in ("stopped", "timeout"):
            groups[event.what, event.text].append(event)
    notes = [
        Note(append_repeats(describe_event(group[0]), [*map(_format_location, group)]), what)
        for (what, _), group in groups.items()
    ]
    if causes := Counter(event.text for event in events if event.what == "skipped"):
        text = (
            f"The {'failure' if len(causes) == 1 else 'failures'} at "
            f"{_format_locations(location for location, _ in causes.most_common())} caused "
            f"{format_count(causes.total(), 'statement')} to be skipped."
        )
        notes.append(Note(text, "skipped"))
    if locations := [f"{call.file}:{call.line}" for call in recording.calls if call.used_python]:
        text = f"The slow mice call at {locations[0]} ran on the Python engine, which gave R's "
        notes.append(
            Note(append_repeats(f"{text}cells in a pilot run.", locations), "python_engine")
        )
    analysed = {source for model in recording.models for source in model.sources}
    unused = [a.call for a in calls if a.call.is_source and a.call.id not in analysed]
    if locations := list(dict.fromkeys(f"{call.file}:{call.line}" for call in unused)):
        text = f"The audit detected no model of the imputations at {format_list(locations)}."
        notes.append(Note(text, "not_pooled"))
    return [*notes, *_build_sampling_notes(recording)]


def _build_sampling_notes(recording: Recording) -> Iterator[Note]:
    recorded_counts = Counter((call.file, call.line, call.name) for call in recording.calls)
    groups = defaultdict(list)
    for (file, line, name), count in sorted(recording.counts.items()):
        if count > (sampled_count := recorded_counts[file, line, name]):
            groups[name, count, sampled_count].append(f"{file}:{line}")
    for (name, count, sampled_count), locations in groups.items():
        text = (
            f"The code at {locations[0]} calls {name} {format_count(count, 'time')}, and a sample "
            f"of {sampled_count} was audited: the first {FIRST_CALLS}, and then those whose number "
            "is a power of 2."
        )
        yield Note(append_repeats(text, locations), "sampled_calls")
