"""The parameter ``by``: a separate run of a method on each group of rows."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, Self

import numpy as np
import pandas as pd

from ..common.formatting import format_count, format_list
from ..common.notes import Note, capture_notes, issue_warning, prefix_note
from ..common.provenance import build_provenance
from ..data.arrays import Ints
from ..data.containers import Container
from ..data.encode import to_objects
from ..data.frames import as_frame, convert_to_factors, get_column_positions, replace_column_arrays
from ..data.roles import NotApplicable
from ..errors import DataError
from ..native.stream import RStream, as_stream
from .execution import Execution, execute, prepare_job
from .fitted_state import FittedState
from .imputed_table import Cells
from .method import Method
from .operations.schemas import merge_schemas, recode_values
from .result import Imputation
from .task import Job

type GroupKey = tuple[Hashable, ...]

# The parameters of mice that can have an entry for each row.
_ROW_PARAMETERS = ("where", "ignore")


@dataclass(frozen=True, eq=False)
class RowGroups:
    """The row indices of each combination of values in the columns `labels`."""

    labels: list[Hashable]
    rows: dict[GroupKey, Ints]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, positions: list[int]) -> Self:
        """Group the rows by the columns at `positions`, in order of first appearance."""
        columns = [to_objects(frame.iloc[:, position]) for position in positions]
        labels: list[Hashable] = list(frame.columns[positions])
        for label, values in zip(labels, columns, strict=True):
            if missing_count := sum(value is None for value in values):
                raise DataError(
                    f"by names {label!r}, which is missing in "
                    f"{format_count(missing_count, 'row')}. Give those rows a group, or drop them."
                )
        rows: dict[GroupKey, list[int]] = {}
        for index, key in enumerate(zip(*columns, strict=True)):
            rows.setdefault(key, []).append(index)
        return cls(labels, {key: np.array(indices, np.intp) for key, indices in rows.items()})

    def format_name(self, key: GroupKey) -> str:
        """Return a group's name in messages, such as ``arm = 'placebo'``."""
        return ", ".join(f"{k} = {v!r}" for k, v in zip(self.labels, key, strict=True))

    @contextmanager
    def label_errors(self, key: GroupKey) -> Iterator[None]:
        """Prefix the group's name to the message of a `DataError`."""
        try:
            yield
        except DataError as error:
            raise type(error)(f"Where {self.format_name(key)}: {error}") from None


@dataclass(eq=False)
class GroupedFittedState:
    """The fitted state of each group. `positions` are those of the ``by`` columns."""

    method: Method
    positions: list[int]
    states: dict[GroupKey, FittedState]

    def impute_rows(
        self, frame: pd.DataFrame, not_applicable: NotApplicable, draws: Ints | None = None
    ) -> pd.DataFrame:
        """Return a copy of new rows, each filled by the model of its group."""
        groups, parts = RowGroups.from_frame(frame, self.positions), []
        for key, rows in groups.rows.items():
            if key not in self.states:
                raise DataError(
                    f"The training data has no row where {groups.format_name(key)}, so by has no "
                    "model for that group. Drop its rows, or fit without by."
                )
            rules = _select_rule_rows(not_applicable, frame, rows)
            with groups.label_errors(key):
                group_draws = None if draws is None else draws[rows]
                parts.append(self.states[key].impute_rows(frame.iloc[rows], rules, group_draws))
        if not parts:
            return frame.copy()
        stacked = pd.concat(parts).iloc[np.argsort(np.concatenate([*groups.rows.values()]))]
        incomplete = np.flatnonzero(frame.isna().any()).tolist()
        return replace_column_arrays(frame, {p: stacked.iloc[:, p].array for p in incomplete})

    def build_models(self) -> Self:
        """Build the models of every group in advance."""
        for state in self.states.values():
            state.build_models()
        return self

    def to_state(self) -> dict[str, Any]:
        """Return the state in Python and numpy types. Its keys are part of the pickle format."""
        groups = {key: state.to_state() for key, state in self.states.items()}
        return {"by": self.positions, "groups": groups}

    @classmethod
    def from_state(cls, method: Method, state: Mapping[str, Any]) -> Self:
        """Return the fitted state that `to_state` serialized."""
        group_method = method.with_parameters(by=None)
        states = {k: FittedState.from_state(group_method, s) for k, s in state["groups"].items()}
        return cls(method, state["by"], states)


@dataclass(frozen=True, eq=False)
class GroupedExecution:
    """The run on each group, and their merged result."""

    method: Method
    positions: list[int]
    executions: dict[GroupKey, Execution]
    imputation: Imputation

    def build_fitted_state(self) -> GroupedFittedState:
        """Return the fitted state that `transform` needs."""
        states = {key: execution.build_fitted_state() for key, execution in self.executions.items()}
        for state in states.values():
            state.method = state.method.with_parameters(real_values=self.method.real_values)
        return GroupedFittedState(self.method.with_parameters(), self.positions, states)


def execute_by_group(
    method: Method, X: Any, *, for_fit: bool = False
) -> Execution | GroupedExecution:
    """Run `execute` on each group of ``method.by``, or on the whole table if there are none."""
    if method.by is None or _overrides_by(type(method)):
        return execute(method, X, for_fit=for_fit)
    frame = as_frame(X)
    positions = get_column_positions(frame.columns, method.by, "by")
    groups = RowGroups.from_frame(frame, positions)
    if not groups.rows:
        return execute(method, X, for_fit=for_fit)
    # Identifiers and missing-value codes are detected once: a small group gives false positives.
    job = prepare_job(method.select_engine().method, frame)
    modelled = [column.position for column in job.table.columns]
    # As factors, the columns keep the other groups' values, which an expression may name.
    table = convert_to_factors(frame, (c for c in job.table.columns if c.position in positions))
    table = replace_column_arrays(frame, {p: table.iloc[:, p].array for p in positions})
    stream, executions = as_stream(method.random_state), {}
    start = stream.copy()
    with capture_notes() as warning_notes:
        for key, rows in groups.rows.items():
            group_method = _build_group_method(method, job, frame, positions, rows, stream)
            with groups.label_errors(key):
                executions[key] = execute(
                    group_method, table.iloc[rows], for_fit=for_fit, named=modelled
                )
    parts = {key: execution.imputation for key, execution in executions.items()}
    notes = _merge_notes(job, groups, parts)
    known_notes = {note for part in parts.values() for note in part.notes}
    issue_warning(
        [note for note in notes if note.severity != "info"]
        + [note for note in warning_notes if note not in known_notes]
    )
    template = next((part for part in parts.values() if part.cells), next(iter(parts.values())))
    record = build_provenance(method.name, method.parameters(), start.record())
    provenance = {k: v for k, v in template.provenance.items() if k != "stream_state"}
    imputation = replace(
        _merge_imputations(job, frame, groups, parts),
        notes=notes,
        provenance=provenance | start.record() | {"parameters": record["parameters"]},
        container=Container.from_data(X),
    )
    return GroupedExecution(method, positions, executions, imputation)


def _overrides_by(method_class: type[Method]) -> bool:
    """Return whether a subclass, such as `HotDeck`, declares a parameter ``by`` of its own."""
    if method_class.__dataclass_fields__["by"] is not Method.__dataclass_fields__["by"]:
        return True
    owner = next(base for base in method_class.__mro__ if "__init__" in vars(base))
    return "__dataclass_fields__" not in vars(owner) and "by" in signature(owner).parameters


def _build_group_method(
    method: Method, job: Job, frame: pd.DataFrame, by: list[int], rows: Ints, stream: RStream
) -> Method:
    """Return the method for one group, with the `by` columns outside its models."""
    unmodelled = set(range(frame.shape[1])) - {column.position for column in job.table.columns}
    # An expression, such as a delta for one arm, still reads its columns.
    unused = unmodelled | set(by) - set(method.get_expression_columns(job.labels))
    if not frame.columns.is_unique:
        unused &= set(by)

    def get_labels(positions: Collection[int]) -> list[Hashable]:
        return [job.labels[position] for position in sorted(positions)]

    parameters = method.parameters()
    return method.with_parameters(
        by=None,
        random_state=stream,
        real_values=True,
        never_impute=get_labels(job.roles.never_impute | unused),
        not_predictors=get_labels(job.roles.not_predictors | unused | set(by)),
        not_applicable=_select_rule_rows(method.not_applicable, frame, rows),
        **{k: _select_rows(parameters[k], frame, rows) for k in _ROW_PARAMETERS if k in parameters},
    )


def _select_rows(value: Any, frame: pd.DataFrame, rows: Ints) -> Any:
    """Return the `rows` of an option that has an entry for each row, and any other unchanged."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.iloc[rows] if value.index.equals(frame.index) else value
    if isinstance(value, np.ndarray | list | tuple) and np.shape(value)[:1] == (len(frame),):
        return np.asarray(value)[rows]
    return value


def _select_rule_rows(rules: NotApplicable, frame: pd.DataFrame, rows: Ints) -> Any:
    if isinstance(rules, Mapping):
        return {label: _select_rows(rule, frame, rows) for label, rule in rules.items()}
    return _select_rows(rules, frame, rows)


def _merge_notes(job: Job, groups: RowGroups, parts: Mapping[GroupKey, Imputation]) -> list[Note]:
    """Return the notes on the whole table, then those of the groups, prefixed unless common."""
    text = (
        f"Each of the {len(parts)} groups of {format_list(groups.labels)} was imputed separately."
    )
    notes = [Note(text, "imputed_by_group", columns=groups.labels, correction=text)]
    notes += job.notes.lines
    for key, part in parts.items():
        notes += [
            note
            if all(note in other.notes for other in parts.values())
            else prefix_note(f"Where {groups.format_name(key)}: ", note)
            for note in part.notes
            # A rule need not match in every group.
            if note not in job.notes.lines and note.code != "rule_matches_no_row"
        ]
    return list(dict.fromkeys(notes))


def _merge_imputations(
    job: Job, frame: pd.DataFrame, groups: RowGroups, parts: Mapping[GroupKey, Imputation]
) -> Imputation:
    """Return the cells, roles and details of all groups as one imputation of `frame`."""
    by = frozenset(get_column_positions(job.labels, groups.labels, "by"))
    schema = {column.position: column for column in job.table.columns}
    cells = {}
    for position in sorted({position for part in parts.values() for position in part.cells}):
        blocks = {
            key: part.cells[position] for key, part in parts.items() if position in part.cells
        }
        columns = [schema[position], *(block.column for block in blocks.values())]
        column = schema[position] = merge_schemas(frame.iloc[:, position], position, columns)
        rows = np.concatenate([groups.rows[key][block.rows] for key, block in blocks.items()])
        values = np.hstack([recode_values(block, column) for block in blocks.values()])
        cells[position] = Cells(column, np.sort(rows), values[:, np.argsort(rows)])
    rules = {position: mask.copy() for position, mask in job.roles.not_applicable.items()}
    withheld: dict[int, Set[int]] = {}
    for key, part in parts.items():
        for position, mask in part.roles.not_applicable.items():
            rules[position][groups.rows[key]] = mask
        for position, others in part.withheld.items():
            withheld[position] = withheld.get(position, frozenset()) | others - by
    details = {groups.format_name(key): part.details for key, part in parts.items()}
    return replace(
        next(iter(parts.values())),
        data=frame.copy(),
        details=_merge_mice_details([*details.values()], groups.labels) | {"groups": details},
        schema=schema,
        cells=cells,
        roles=replace(
            job.roles, not_applicable=rules, not_predictors=job.roles.not_predictors - by
        ),
        withheld=withheld,
        recipe=None,
        state={},
    )


def _merge_mice_details(details: Sequence[Mapping[str, Any]], by: list[Hashable]) -> dict[str, Any]:
    """Return each column's method and predictors, from the first group that imputed it."""
    runs = [run for run in details if {"methods", "predictor_matrix"} <= run.keys()]
    if not runs or not all(run["methods"].index.is_unique for run in runs):
        return {}
    methods, rows = dict[Hashable, str](), {}
    for run in runs:
        for label, method in run["methods"].items():
            if not methods.get(label):
                methods[label], rows[label] = method, run["predictor_matrix"].loc[label]
    matrix = pd.DataFrame(rows).T.fillna(0).astype(int)
    for label in by:
        matrix[label] = 1
    return {"methods": pd.Series(methods, dtype=object, name="method"), "predictor_matrix": matrix}
