"""`Imputation.concat`: concatenation of several imputations of the same table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, combinations
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...common.notes import Notes
from ...errors import DataError, ParameterError
from ..imputed_table import Cells, ImputedTable
from .completed_columns import find_differing_rows

# Parameters that may differ between runs of the same imputation model.
_NON_MODEL_PARAMETERS = {"m", "maxit", "random_state", "engine", "timeout", "independent_chains"}
# With fewer distinct values than this, two runs can be identical by chance.
_MIN_DISTINCT_VALUES = 8


def concat_imputations[T: ImputedTable](parts: Sequence[T]) -> T:
    """Return one imputation with the completed tables of all the parts, in order."""
    if not parts or not all(isinstance(part, ImputedTable) for part in parts):
        raise ParameterError(
            "concat takes a list of imputations. For completed tables, use from_tables."
        )
    first = parts[0]
    if len(parts) == 1:
        return replace(first)
    for number, part in enumerate(parts[1:], 2):
        _check_same_data(first, part, number)
    runs = [run for part in parts for run in part.provenance.get("parts", [part.provenance])]
    _check_independent(parts, runs)
    notes = Notes()
    if any(_get_model_signature(run) != _get_model_signature(runs[0]) for run in runs):
        notes.caution(
            "The joined imputations come from different methods or settings, so pooled results "
            "average over those, and their differences widen the intervals.",
            code="different_imputation_models",
        )
    notes.announce()
    m = sum(part.m for part in parts)
    record = {key: value for key, value in first.provenance.items() if key != "stream_state"}
    seeds = [run["seed"] for run in runs if run["seed"] is not None]
    parameters = first.provenance["parameters"] | {"m": m}
    return replace(
        first,
        m=m,
        notes=list(dict.fromkeys([*(note for p in parts for note in p.notes), *notes.lines])),
        provenance=record | {"parameters": parameters, "seed": seeds or None, "parts": runs},
        details=_merge_details(parts),
        cells={
            position: _stack_cells(parts, position)
            for position in sorted({position for part in parts for position in part.cells})
        },
        roles=replace(
            first.roles,
            not_predictors=frozenset().union(*(part.roles.not_predictors for part in parts)),
            analysis=first.roles.analysis.intersection(*(part.roles.analysis for part in parts)),
        ),
        verbatim=all(part.verbatim for part in parts),
        withheld={
            position: frozenset().union(*(part.withheld.get(position, ()) for part in parts))
            for position in {position for part in parts for position in part.withheld}
        },
        recipe=None,
        state={},
    )


def _stack_cells(parts: Sequence[ImputedTable], position: int) -> Cells:
    """Return one column's cells of all parts, with NaN where a rule left a part's cell empty."""
    present = [part.cells[position] for part in parts if position in part.cells]
    rows = np.unique(np.concatenate([cells.rows for cells in present]))
    blocks = [np.full((part.m, len(rows)), np.nan) for part in parts]
    for part, block in zip(parts, blocks, strict=True):
        if cells := part.cells.get(position):
            block[:, np.searchsorted(rows, cells.rows)] = cells.values
    return Cells(present[0].column, rows, np.vstack(blocks))


def _check_same_data(first: ImputedTable, other: ImputedTable, number: int) -> None:
    a, b, pair_name = first.data, other.data, f"Imputations 1 and {number}"
    remedy = "concat joins imputations of one table."
    if not (a.columns.equals(b.columns) and a.index.equals(b.index)):
        raise DataError(
            f"{pair_name} have different rows or columns (shapes {a.shape} and "
            f"{b.shape}). {remedy} "
            "To stack groups of rows, concatenate their completed tables and use from_tables."
        )
    positions = range(a.shape[1])
    if changed := [j for j in positions if find_differing_rows(a.iloc[:, j], b.iloc[:, j]).any()]:
        raise DataError(
            f"{pair_name} are of different data in {format_list(a.columns[changed])}. {remedy}"
        )
    first_where, other_where = first.where.to_numpy(), other.where.to_numpy()
    differs = first_where != other_where
    # A rule can follow an imputed filter, so its cells may differ in rows with other imputed cells.
    for position in first.roles.not_applicable.keys() & other.roles.not_applicable.keys():
        differs[np.delete(first_where | other_where, position, axis=1).any(axis=1), position] = (
            False
        )
    if (is_mismatched := differs.any(axis=0)).any():
        raise DataError(
            f"{pair_name} filled different cells of {format_list(a.columns[is_mismatched])}. "
            "Impute both with the same "
            "never_impute and not_applicable."
        )
    for position, cells in first.cells.items():
        if cells.column.levels != other.cells.get(position, cells).column.levels:
            raise DataError(
                f"{pair_name} have different categories for {a.columns[position]!r}. Use the same "
                "categorical dtype for the column in both."
            )


def _check_independent(parts: Sequence[ImputedTable], runs: Sequence[Mapping[str, Any]]) -> None:
    """Raise a `DataError` if two imputations used the same random numbers."""
    consequence = "Joining them would make pooled intervals too narrow."
    starts = [(run["seed"], run.get("stream_state")) for run in runs if run["seed"] is not None]
    for index, start in enumerate(starts):
        if start in starts[:index]:
            raise DataError(
                f"Two of the imputations were made with the same seed, {start[0]}. {consequence} "
                "Use a different random_state for each."
            )
    draw_matrices = [_stack_draws(part) for part in parts]
    for (i, a), (k, b) in combinations(enumerate(draw_matrices), 2):
        common_count = min(len(a), len(b))
        is_conclusive = len(np.unique(a[:common_count])) >= _MIN_DISTINCT_VALUES
        if parts[i] is parts[k] or (
            is_conclusive and np.array_equal(a[:common_count], b[:common_count], equal_nan=True)
        ):
            raise DataError(
                f"Imputations {i + 1} and {k + 1} hold the same values. {consequence} Make each "
                "with its own seed, by a method that draws at random."
            )


def _stack_draws(part: ImputedTable) -> np.ndarray[Any, Any]:
    columns = [part.cells[position].values for position in sorted(part.cells)]
    return np.hstack([np.empty((part.m, 0)), *columns])


def _get_model_signature(run: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    # A run stored by an earlier version lacks the newer parameters, whose default is None.
    parameters = {k: v for k, v in run["parameters"].items() if v is not None}
    return run["method"], {k: v for k, v in parameters.items() if k not in _NON_MODEL_PARAMETERS}


def _merge_details(parts: Sequence[ImputedTable]) -> dict[str, Any]:
    """Merge the mice diagnostics that are consistent across all `parts`."""
    offsets = [0, *accumulate(part.m for part in parts)]
    details = {}
    for name, first in parts[0].details.items():
        items: list[Any] = [part.details.get(name) for part in parts]
        if any(item is None for item in items):
            continue
        is_same_table = name in ("methods", "predictor_matrix") and all(map(first.equals, items))
        if is_same_table or (name == "strategy_counts" and all(item == first for item in items)):
            details[name] = first
        elif name == "logged_events":
            details[name] = _concat_renumbered(items, offsets)
        elif (
            name == "chain_statistics" and len({_get_chain_steps(chains) for chains in items}) == 1
        ):
            # Rows go by column, then iteration, then imputation.
            steps = np.concatenate(
                [np.arange(len(c)) // p.m for c, p in zip(items, parts, strict=True)]
            )
            ordered = _concat_renumbered(items, offsets).iloc[np.argsort(steps, kind="stable")]
            details[name] = ordered.reset_index(drop=True)
        elif name == "overimputed":
            details[name] = {
                label: pd.concat([item[label] for item in items], axis=1, ignore_index=True)
                for label in first
                if all(label in item for item in items)
            }
    return details


def _get_chain_steps(chains: Any) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(zip(chains["column"], chains["iteration"], strict=True)))


def _concat_renumbered(tables: Sequence[Any], offsets: Sequence[int]) -> pd.DataFrame:
    # Events logged during setup have imputation number 0, which is kept.
    shifted = [
        table.assign(
            imputation=table["imputation"].mask(
                table["imputation"] > 0, table["imputation"] + offset
            )
        )
        for table, offset in zip(tables, offsets, strict=False)
        if len(table)
    ]
    joined: pd.DataFrame = pd.concat(shifted or tables[:1], ignore_index=True)
    return joined
