"""The calls, models and events that were recorded while a script ran."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import pybridge_impute as pbi

from ..data.arrays import Floats
from .process import SCRIPTS

IMPUTERS = ("mice", "mice.mids", "saved mids", "kNN", "missForest")


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """One call, as scripts/record.R saved it.

    Attributes
    ----------
    number : int
        Its index among the calls at its line, from 1.
    source : str or None
        The `id` of the call that produced its input. If no recorded call did, `mids` names a file.
    data : str or None
        The name of its table in `Recording.tables`.
    seed, seeded, used_rng
        The last seed that was set; whether one ever was; and whether the call drew random numbers.
    omitted_variables : list of str
        Variables that were available to the script, but not passed to the imputer.
    cells : list of dict
        For each column, the ``rows`` to impute and their ``values``, table after table.
    setup : dict
        The blocks, visit sequence, formulas, post and default methods, as mice resolved them.
    model, estimates, pooled, m
        For ``with`` and ``pool``: the model, each table's coefficients, and the pooled table.
    version : str
        The version of mice.
    is_source : bool
        Whether reruns replace its result. A dry run, for example, is not replaced.
    filled_columns : list of str
        For an imputer that has no translation and returns a table, the columns that it filled.
    used_python, is_singular
        Whether the Python engine ran in its place; and whether it reported a singular fit.
    """

    id: str
    name: str
    file: str
    line: int
    number: int
    arguments: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    seconds: float = 0
    source: str | None = None
    mids: str | None = None
    data: str | None = None
    random_state: Floats | None = None
    seed: int = 0
    seeded: bool = True
    used_rng: bool = False
    omitted_variables: list[str] = field(default_factory=list)
    cells: list[dict[str, Any]] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    estimates: list[Any] = field(default_factory=list)
    pooled: pd.DataFrame | None = None
    m: int = 0
    version: str = ""
    is_source: bool = False
    filled_columns: list[str] = field(default_factory=list)
    used_python: bool = False
    is_singular: bool = False

    @property
    def is_saved(self) -> bool:
        """Whether the script read the imputation from a file."""
        return self.name == "saved mids"


@dataclass(frozen=True, eq=False)
class RecordedModel:
    """The calls of a fitting or pooling function in one statement with one formula, `label`.

    `sources` has the ids of the imputation calls on which that statement depends. `row_count` is
    0 for a model that is pooled or weighted.
    """

    id: str
    number: int
    step: int
    name: str
    file: str
    line: int
    label: str
    is_pooled: bool
    sources: list[str]
    outcomes: list[str]
    variables: list[str]
    row_count: int = 0


class RunEvent(NamedTuple):
    """An event during the run, such as a missing package."""

    what: str
    text: str
    file: str
    line: int


@dataclass(frozen=True, eq=False)
class Recording:
    """A set of records.

    Attributes
    ----------
    fits : dict
        For each run and model number, the table of estimates of each call. The script's run is 0.
    counts : dict
        The number of calls at each file, line and function.
    """

    directory: Path
    tables: dict[str, pd.DataFrame | None]
    calls: list[RecordedCall] = field(default_factory=list)
    models: list[RecordedModel] = field(default_factory=list)
    events: list[RunEvent] = field(default_factory=list)
    fits: dict[tuple[int, int], list[pd.DataFrame]] = field(default_factory=dict)
    counts: dict[tuple[str, int, str], int] = field(default_factory=dict)


def read_recording(directory: Path, prefix: str) -> Recording:
    """Read the records whose names start with `prefix`."""
    pattern = f"^{prefix}[0-9-]*$"
    contents = pbi.run_r(SCRIPTS / "read.R", directory=str(directory), pattern=pattern)
    recording = Recording(directory, contents["tables"] or {})
    for record in sorted(contents["records"], key=lambda record: record["time"]):
        kind = record["kind"]
        values = {k: v for k, v in record.items() if k not in ("kind", "time") and v is not None}
        values |= {name: int(values[name]) for name in ("line", "number", "m") if name in values}
        if kind == "call":
            values["arguments"] = values.get("arguments") or {}  # An empty one comes as a list.
            call = RecordedCall(**values)
            recording.calls.append(call)
            # If R was killed, it wrote no counts, and this is the only source of them.
            recording.counts[call.file, call.line, call.name] = call.number
        elif kind == "model":
            recording.models.append(RecordedModel(**values))
        elif kind == "estimates":
            table = values["table"].set_index("term")
            for (run, model, _), fit in table.groupby(["run", "model", "fit"]):
                recording.fits.setdefault((int(run), int(model)), []).append(fit)
        elif kind == "event":
            recording.events.append(RunEvent(*(values[name] for name in RunEvent._fields)))
        else:
            for site in (values["sites"] or {}).values():
                recording.counts[site["file"], int(site["line"]), site["name"]] = int(site["calls"])
    return recording


def read_exit_event(directory: Path, exit_message: str, default_file: str) -> RunEvent:
    """Return the event of R's abnormal exit, at the last statement that it started."""
    path = directory / "line"
    lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    file, line = ("\n".join(lines[:-1]), int(lines[-1])) if lines[1:] else (default_file, 1)
    return RunEvent("timeout" if exit_message == "timeout" else "stopped", exit_message, file, line)


def to_list(value: Any) -> list[Any]:
    """Return the items of an R vector or list, which comes as a scalar if it has only one."""
    if isinstance(value, dict):
        return list(value.values())
    return [] if value is None else list(np.ravel(np.array(value, dtype=object)))
