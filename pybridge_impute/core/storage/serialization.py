"""Serialization of an imputation as a versioned dict, which .pbi files and pickles both store.

Every key is written as a string literal and is part of the file format, independent of the names
of classes and fields. See docs/saving.md before changing one.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...common.notes import Note
from ...data.containers import Container
from ...data.roles import Roles
from ...data.scaling import Units
from ...data.table import Column, Table
from ...errors import DataError
from ...native.stream import RStream
from ...r.to_r import Attributed, RawIntegers
from ..imputed_table import Cells, Derivation, ImputedTable
from ..task import RCall, Recipe

VERSION = 1


def check_version(version: int) -> None:
    """Raise a `DataError` if the format `version` is newer than this release supports."""
    if version > VERSION:
        raise DataError(
            f"This imputation was saved in format {version} by a later pybridge_impute, and this "
            f"one reads up to format {VERSION}. Upgrade: pip install -U pybridge-impute"
        )


def serialize_imputation(imputation: ImputedTable) -> dict[str, Any]:
    """Return an imputation as a dict of Python, numpy and pandas types."""
    recipe, container = imputation.recipe, imputation.container
    return {
        "version": VERSION,
        "data": imputation.data,
        "m": imputation.m,
        "provenance": imputation.provenance,
        "details": imputation.details,
        "verbatim": imputation.verbatim,
        "withheld": imputation.withheld,
        "state": imputation.state,
        "notes": [str(note) for note in imputation.notes],
        "note_fields": [_serialize_note(note) for note in imputation.notes],
        "schema": [_serialize_column(column) for column in imputation.schema.values()],
        "cells": [
            {"column": _serialize_column(column), "rows": rows, "values": values}
            for column, rows, values in imputation.cells.values()
        ],
        "derived": {p: _serialize_derivation(entry) for p, entry in imputation.derived.items()},
        "roles": _serialize_roles(imputation.roles),
        "container": {"library": container.library, "schema": container.schema},
        "recipe": None if recipe is None else _serialize_recipe(recipe),
    }


def deserialize_imputation[T: ImputedTable](cls: type[T], state: Mapping[str, Any]) -> T:
    """Return the instance of `cls` that `serialize_imputation` converted to `state`."""
    check_version(state["version"])
    columns = [_deserialize_column(column) for column in state["schema"]]
    cells = [
        Cells(_deserialize_column(entry["column"]), entry["rows"], entry["values"])
        for entry in state["cells"]
    ]
    # The keys of a note are the public keywords of `Note`.
    note_fields = state.get("note_fields", [{}] * len(state["notes"]))
    container = state["container"]
    return cls(
        data=state["data"],
        m=state["m"],
        provenance=state["provenance"],
        details=state["details"],
        verbatim=state["verbatim"],
        withheld=state["withheld"],
        state=state["state"],
        notes=[Note(t, **f) for t, f in zip(state["notes"], note_fields, strict=True)],
        schema={column.position: column for column in columns},
        cells={entry.column.position: entry for entry in cells},
        container=Container(container["library"], container.get("schema", b"")),
        derived={p: _deserialize_derivation(d) for p, d in state.get("derived", {}).items()},
        roles=_deserialize_roles(state["roles"]),
        recipe=None if state["recipe"] is None else _deserialize_recipe(state["recipe"]),
    )


def check_consistency(imputation: ImputedTable) -> None:
    """Raise a ValueError if the fields of a deserialized imputation contradict each other."""
    if not isinstance(imputation.data, pd.DataFrame) or imputation.m < 1:
        raise ValueError("it has no table or no imputations")
    row_count, column_count = imputation.data.shape
    if not {*imputation.schema, *imputation.cells, *imputation.derived} <= set(range(column_count)):
        raise ValueError("it describes a column that its table lacks")
    if any(np.shape(entry.missing) != (row_count,) for entry in imputation.derived.values()):
        raise ValueError("the record of a derived column does not fit its table")
    for column, rows, values in imputation.cells.values():
        codes = () if column.is_number else values[~np.isnan(values)]
        if (
            values.shape != (imputation.m, len(rows))
            or not ((rows >= 0) & (rows < row_count)).all()
            or not np.isin(codes, range(len(column.levels))).all()
        ):
            raise ValueError(f"the imputed values of {column.label!r} do not fit its table")


def _serialize_note(note: Note) -> dict[str, Any]:
    return {
        "code": note.code,
        "severity": note.severity,
        "columns": note.columns,
        "problem": note.problem,
        "correction": note.correction,
    }


def _serialize_column(column: Column) -> dict[str, Any]:
    return {
        "label": column.label,
        "position": column.position,
        "kind": column.kind,
        "levels": column.levels,
    }


def _deserialize_column(state: Mapping[str, Any]) -> Column:
    return Column(state["label"], state["position"], state["kind"], state["levels"])


def _serialize_derivation(derivation: Derivation) -> dict[str, Any]:
    return {
        "missing": derivation.missing,
        "origin": derivation.origin,
        "sources": derivation.sources,
        "is_external": derivation.is_external,
    }


def _deserialize_derivation(state: Mapping[str, Any]) -> Derivation:
    sources = state.get("sources", frozenset())
    return Derivation(state["missing"], state["origin"], sources, state.get("is_external", False))


def _serialize_roles(roles: Roles) -> dict[str, Any]:
    return {
        "never_impute": roles.never_impute,
        "not_predictors": roles.not_predictors,
        "categorical": roles.categorical,
        "not_applicable": roles.not_applicable,
        "analysis": roles.analysis,
        "characters": roles.characters,
        "formulas": roles.formulas,
    }


def _deserialize_roles(state: Mapping[str, Any]) -> Roles:
    return Roles(
        state["never_impute"],
        state["not_predictors"],
        state["categorical"],
        state["not_applicable"],
        state.get("analysis", frozenset()),
        state.get("characters", frozenset()),
        state.get("formulas", ()),
    )


def _serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    calls = [
        {"call": None if call is None else _serialize_call(call), "filled": positions}
        for call, positions in recipe.calls
    ]
    return {
        "seed": recipe.stream.seed,
        "stream_state": recipe.stream.state,
        "units": recipe.units.changes,
        "calls": calls,
        "bounds": dict(recipe.bounds),
    }


def _deserialize_recipe(state: Mapping[str, Any]) -> Recipe:
    stream = RStream(state["seed"])
    stream.state[:] = state["stream_state"]
    calls = [
        (None if entry["call"] is None else _deserialize_call(entry["call"]), entry["filled"])
        for entry in state["calls"]
    ]
    return Recipe(stream, Units(state["units"]), calls, state.get("bounds", {}))


def _serialize_call(call: RCall) -> dict[str, Any]:
    return {
        "script": call.script,
        # Only the columns: the exported script rebuilds the table's values from the data.
        "table": [_serialize_column(column) for column in call.table.columns],
        "arguments": _serialize_argument(call.arguments),
        "constants": call.constants,
        "function": call.function,
    }


def _deserialize_call(state: Mapping[str, Any]) -> RCall:
    columns = tuple(map(_deserialize_column, state["table"]))
    return RCall(
        state["script"],
        Table(np.empty((0, len(columns))), columns),
        _deserialize_argument(state["arguments"]),
        state.get("constants", ()),
        state.get("function", ""),
    )


def _serialize_argument(value: Any) -> Any:
    """Serialize an R argument. R receives a tuple as a list, so tuples can serve as tags."""
    match value:
        case Attributed(inner, attributes):
            return "attributes", _serialize_argument(inner), _serialize_argument(attributes)
        case RawIntegers(words):
            return "words", words
        case Mapping():
            return {name: _serialize_argument(item) for name, item in value.items()}
        case list() | tuple():
            return [_serialize_argument(item) for item in value]
    return value


def _deserialize_argument(state: Any) -> Any:
    match state:
        case tuple(("attributes", inner, attributes)):
            return Attributed(_deserialize_argument(inner), _deserialize_argument(attributes))
        case tuple(("words", words)):
            return RawIntegers(words)
        case dict():
            return {name: _deserialize_argument(item) for name, item in state.items()}
        case list():
            return [_deserialize_argument(item) for item in state]
    return state
