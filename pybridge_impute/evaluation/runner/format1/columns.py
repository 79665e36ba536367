"""The columns that release 0.1.0 used, and its notes on the others."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ....common.formatting import format_list
from ....data.arrays import Mask
from ....data.encode import TIMES, encode_column, get_content_type
from ....data.frames import get_column_positions
from ....data.roles import describe_suspect_rules, find_inapplicable_rows
from ....data.table import Column, Table

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|rownames|index|mrn)$|^unnamed: 0$)|[a-z]I[Dd]$")
ROLES = ("never_impute", "not_predictors", "categorical", "not_applicable")


class Columns(NamedTuple):
    """The columns that a comparison used. The fields are those of `Candidates`."""

    table: Table
    maskable: Mask
    informative: Mask
    inapplicable: Mask
    notes: tuple[str, ...]


def find_compared_columns(inputs: Mapping[str, Any]) -> Columns:
    """Return the columns to which a comparison's stored metrics refer."""
    frame, labels = inputs["data"], list(inputs["data"].columns)
    outcome = get_column_positions(labels, _to_list(inputs["outcome"]), "outcome")
    never_impute, not_predictors = (
        get_column_positions(labels, inputs[role], role) + outcome for role in ROLES[:2]
    )
    table, notes = screen_columns(frame, never_impute, not_predictors, inputs["categorical"])
    column_positions = [column.position for column in table.columns]
    predictive = ~np.isin(column_positions, not_predictors)
    is_row_number = np.array(
        list(map(_is_row_numbering, table.columns, table.values.T, strict=True)), dtype=bool
    )
    if inputs["columns"] is None:
        maskable = ~np.isin(column_positions, never_impute) & predictive & ~is_row_number
    else:
        maskable = np.isin(
            column_positions, get_column_positions(labels, inputs["columns"], "columns")
        )
        is_row_number &= ~maskable
    if skipped := table.labels(np.flatnonzero(is_row_number & predictive)):
        notes.append(
            f"Not masked or scored, as row numbers or identifiers: {format_list(skipped)}. Name "
            "them in not_predictors to keep them from the imputers, or in columns to mask them."
        )
    rules = find_inapplicable_rows(frame, inputs["not_applicable"])
    inapplicable = np.zeros(table.values.shape, dtype=bool)
    for j, position in enumerate(column_positions):
        inapplicable[:, j] = rules.get(position, False)
    notes = [*describe_suspect_rules(frame, inputs["not_applicable"]), *notes]
    return Columns(table, maskable, predictive & ~is_row_number, inapplicable, tuple(notes))


def screen_columns(
    frame: pd.DataFrame, never_impute: list[int], not_predictors: list[int], categorical: Any
) -> tuple[Table, list[str]]:
    """Return the columns that a model could use, and the notes on the others."""
    factors = get_column_positions(frame.columns, categorical, "categorical")
    encoded_columns, notes, excluded_by_reason = [], [], dict[str, list[int]]()
    for position, (_, series) in enumerate(frame.items()):
        if position in never_impute and position in not_predictors:
            continue
        if reason := _find_exclusion_reason(series, position in factors):
            excluded_by_reason.setdefault(reason, []).append(position)
        else:
            encoded_columns.append(encode_column(series, position, categorical=position in factors))
    for reason, column_positions in excluded_by_reason.items():
        unfilled = [
            p for p in column_positions if p not in never_impute and frame.iloc[:, p].isna().any()
        ]
        if names := frame.columns[unfilled].tolist():
            notes.append(
                f"Gaps stay in {format_list(names, len(names))}, left out of the model as {reason}."
            )
        if names := frame.columns[[p for p in column_positions if p not in unfilled]].tolist():
            notes.append(f"Left out of the model as {reason}: {format_list(names, len(names))}.")
    values = (
        np.array([values for values, _ in encoded_columns])
        .reshape(len(encoded_columns), len(frame))
        .T
    )
    return Table(values, tuple(column for _, column in encoded_columns)), notes


def _find_exclusion_reason(series: pd.Series[Any], categorical: bool) -> str | None:
    if (content := get_content_type(series)) == "other":
        return "neither numbers nor categories"
    if content in TIMES and not categorical:
        return "dates or times (convert them to numbers to use them)"
    values, column = encode_column(series, 0, categorical=categorical)
    if not len(observed := values[~np.isnan(values)]):
        return "empty"
    if categorical or content not in ("text", "category") or column.kind != "nominal":
        return None
    distinct_count, observed_count = len(np.unique(observed)), len(observed)
    near_unique = (
        distinct_count >= 10 and distinct_count > observed_count / 2
    ) or distinct_count == observed_count >= 5
    if near_unique or (content == "text" and distinct_count > 1000):
        return "identifiers or free text (name them in categorical to use them)"
    return None


def _is_row_numbering(column: Column, values: Any) -> bool:
    if column.kind != "integer" or len(values) < 10:
        return False
    steps = np.diff(np.sort(values))
    return bool((steps == 1).all() or (_ID_NAME.search(str(column.label)) and (steps > 0).all()))


def _to_list(name: Hashable | None) -> list[Hashable]:
    return [] if name is None else [name]
