"""Import of completed tables from other software, as a list or in long format."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_count, format_list
from ...common.notes import Notes
from ...common.provenance import build_provenance
from ...data.arrays import Mask, get_true_indices
from ...data.containers import Container
from ...data.encode import encode_column, get_content_type
from ...data.frames import as_frame, get_column_positions, replace_column_arrays
from ...data.roles import Roles
from ...errors import DataError, ParameterError
from ..imputed_table import ImputedTable
from .completed_columns import (
    encode_completed_column,
    find_differing_rows,
    find_varying_rows,
    get_missing_mask,
    mask_rows,
)


def import_tables[T: ImputedTable](cls: type[T], data: Any, tables: Iterable[Any]) -> T:
    """Build an imputation from `data` and its completed copies."""
    if isinstance(tables, Mapping):
        tables = tables.values()
    if isinstance(tables, pd.DataFrame) or not isinstance(tables, Iterable):
        raise ParameterError(
            "from_tables takes a list of completed tables. For stacked ones, use from_long."
        )
    imputation = build_from_completed(cls, as_frame(data), list(tables), "from_tables")
    return replace(imputation, container=Container.from_data(data))


def build_from_completed[T: ImputedTable](
    cls: type[T],
    data: pd.DataFrame,
    tables: Sequence[Any],
    origin: str,
    notes: Notes | None = None,
) -> T:
    """Validate completed `tables` against `data`, and extract their imputed cells."""
    if not tables:
        raise DataError("There are no completed tables. Pass at least one in tables.")
    notes = notes or Notes()
    copies = [_align_table(data, table, number) for number, table in enumerate(tables, 1)]
    arrays, schema, cells, incomplete_labels, inapplicable = {}, {}, {}, [], {}
    for position, (label, series) in enumerate(data.items()):
        columns = [table.iloc[:, position] for table in copies]
        is_empty = np.array([get_missing_mask(column) for column in columns])
        if _is_empty_mask_determined_by_other_column(copies, position, is_empty):
            inapplicable[position] = is_empty.all(axis=0)
        encoded_column = encode_completed_column(
            series, columns, position, is_conditional=position in inapplicable
        )
        arrays[position] = encoded_column.series.array.copy()
        if encoded_column.column is not None:
            schema[position] = encoded_column.column
        if encoded_column.cells is not None:
            cells[position] = encoded_column.cells
        if get_missing_mask(copies[0].iloc[:, position]).any():
            incomplete_labels.append(label)
    if incomplete_labels:
        notes.remark(
            f"The completed tables still have missing values in {format_list(incomplete_labels)}.",
            code="values_stay_missing",
            columns=incomplete_labels,
        )
    if len(copies) > 1 and cells and all((c.values == c.values[0]).all() for c in cells.values()):
        notes.caution(
            "The completed tables are all the same, so pooled intervals will be too narrow. "
            "Impute each with its own seed, by a method that draws at random.",
            code="identical_imputations",
            columns=data.columns[list(cells)],
        )
    notes.announce()
    record = build_provenance(origin, {"m": len(copies)}, {"seed": None})
    data, roles = replace_column_arrays(data, arrays), Roles(not_applicable=inapplicable)
    return cls(data, len(copies), list(notes.lines), record, {}, schema, cells, roles)


def _is_empty_mask_determined_by_other_column(
    tables: Sequence[pd.DataFrame], position: int, is_empty: Mask
) -> bool:
    """Return whether another column's imputed values determine in which tables a cell is empty."""
    rows = np.flatnonzero(is_empty.any(axis=0) & ~is_empty.all(axis=0))
    if not len(rows):
        return False
    for other in range(tables[0].shape[1]):
        stacked = pd.concat([table.iloc[rows, other] for table in tables])
        if other != position and get_content_type(stacked) != "other":
            values, mask = encode_column(stacked, other)[0], is_empty[:, rows].ravel()
            empty, filled = values[mask], values[~mask]
            is_threshold = empty.max() < filled.min() or filled.max() < empty.min()
            is_discrete = 2 * len(np.unique(values)) <= len(values)
            is_disjoint = not (np.isin(empty, filled).any() or np.isnan(filled).any())
            if is_threshold or (is_discrete and is_disjoint):
                return True
    return False


def _align_table(data: pd.DataFrame, completed: Any, number: int) -> pd.DataFrame:
    """Return a completed table with its rows and columns in the data's order."""
    table, name = as_frame(completed), f"Completed table {number}"
    if Container.from_data(completed).library != "numpy":
        table = _align_columns(data, table, name)
    if table.shape != data.shape:
        raise DataError(
            f"{name} has shape {table.shape}, but the data has {data.shape}. "
            "Each must hold all the rows and columns of the data."
        )
    orders = [table]
    if data.index.is_unique and table.index.is_unique and not table.index.equals(data.index):
        # Equal labels may name the same rows in another order, or come from a reset index.
        rows = table.index.get_indexer(data.index)
        if (rows >= 0).all():
            orders.insert(0, table.iloc[rows])
    problems = []
    for ordered in orders:
        if not (problem := _describe_changed_cells(data, ordered)):
            return ordered
        problems.append(problem)
    raise DataError(
        f"{name} differs from the data in {problems[0]}. Completed tables must keep the observed "
        "values, and the order of the rows. If the column is computed from imputed ones, make it "
        "missing in those rows of the data, or leave it out and add it with assign."
    )


def _align_columns(data: pd.DataFrame, table: pd.DataFrame, name: str) -> pd.DataFrame:
    if table.columns.equals(data.columns):
        return table
    if absent_labels := [label for label in data.columns if label not in table.columns]:
        raise DataError(
            f"{name} lacks {format_list(absent_labels)}. Add it to the table, or drop it from data."
        )
    if extra := [label for label in table.columns if label not in data.columns]:
        raise DataError(
            f"{name} has {format_list(extra)}, which the data lacks. Drop it, or add it to the "
            "data. A derived column can be added afterwards with assign."
        )
    return table.iloc[:, get_column_positions(table.columns, list(data.columns), "The data")]


def _describe_changed_cells(data: pd.DataFrame, table: pd.DataFrame) -> str:
    """Describe the first column in which a table differs from the observed values, if any does."""
    for position, (label, series) in enumerate(data.items()):
        other = table.iloc[:, position]
        if rows := get_true_indices(find_differing_rows(series, other) & ~get_missing_mask(series)):
            first = rows[0]
            row, before, after = (x.tolist()[first] for x in (data.index, series, other))
            return (
                f"{format_count(len(rows), 'observed value')} of {label!r}: "
                f"row {row!r} has {after!r} for {before!r}"
            )
    return ""


def import_long_table[T: ImputedTable](
    cls: type[T], long: pd.DataFrame, data: Any, imp: Hashable, id: Hashable
) -> T:
    """Build an imputation from completed tables that are stacked in `long`."""
    tables = _split_long_table(as_frame(long), imp, id)
    original, notes = tables.pop(0, None), Notes()
    copies = list(tables.values())
    if not copies:
        raise DataError(
            f"{imp!r} is 0 in every row, which denotes the original data. Include the completed "
            "tables, numbered from 1."
        )
    if data is not None:
        original = as_frame(data)
        copies = [_restore_index(original, table) for table in copies]
    elif original is None:
        original = _infer_original(copies)
        notes.remark(
            "The stacked tables do not show which values were missing, so those that differ "
            "between the imputations count as imputed. Pooled results are the same either way; "
            "for exact counts and plots, give the original table as data.",
            code="imputed_cells_inferred",
        )
    return replace(
        build_from_completed(cls, original, copies, "from_long", notes),
        container=Container.from_data(long),
    )


def _split_long_table(long: pd.DataFrame, imp: Hashable, id: Hashable) -> dict[int, pd.DataFrame]:
    """Split `long` into tables keyed by imputation number, with their rows in the same order."""
    if imp not in long.columns:
        raise DataError(
            f"The table has no column {imp!r} that numbers the imputations. If another does, "
            "name it: Imputation.from_long(table, imp=...)."
        )
    (imp_position,) = get_column_positions(long.columns, [imp], "imp")
    id_positions = get_column_positions(
        long.columns, [id] if id != ".id" or id in long.columns else None, "id"
    )
    numbers = pd.to_numeric(long.iloc[:, imp_position].astype(object), errors="coerce").to_numpy(
        float
    )
    if not len(long) or not ((numbers >= 0) & (numbers % 1 == 0)).all():
        raise DataError(f"{imp!r} must number the imputations 1, 2, ..., and the original data 0.")
    stacked = long.iloc[
        :, [j for j in range(long.shape[1]) if j not in (imp_position, *id_positions)]
    ]
    if id_positions:
        stacked = stacked.set_axis(
            pd.Index(long.iloc[:, id_positions[0]]).rename(None if id == ".id" else id)
        )
    tables = {int(number): stacked[numbers == number] for number in np.unique(numbers)}
    first_number, first = next(iter(tables.items()))
    if id_positions and not first.index.is_unique:
        raise DataError(f"{id!r} repeats within an imputation, so it cannot identify the rows.")
    for number, table in tables.items():
        if len(table) != len(first) or (id_positions and not first.index.isin(table.index).all()):
            raise DataError(
                f"Imputations {first_number} and {number} do not hold the same rows "
                f"({len(first):,} and {len(table):,}). Each must hold them all; select rows "
                "afterwards with filter."
            )
        if first.index.is_unique and first.index.isin(table.index).all():
            tables[number] = table.iloc[table.index.get_indexer(first.index)]
    # R's row numbers, or an index that is unique across all tables, are not row labels.
    has_row_numbers = id == ".id" and first.index.tolist() == list(range(1, len(first) + 1))
    has_running_index = len(tables) > 1 and long.index.is_unique
    if has_row_numbers if id_positions else has_running_index:
        return {number: table.reset_index(drop=True) for number, table in tables.items()}
    return tables


def _restore_index(data: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Restore the index that `write_table` wrote as the first columns."""
    levels = data.index.nlevels
    if table.columns[levels:].equals(data.columns):
        labels = [table.iloc[:, j] for j in range(levels)]
        return table.iloc[:, levels:].set_index(labels)
    return table


def _infer_original(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the first table, missing wherever the tables differ."""
    arrays = {}
    for position, (_, series) in enumerate(tables[0].items()):
        arrays[position] = mask_rows(
            series, find_varying_rows([t.iloc[:, position] for t in tables])
        ).array
    return replace_column_arrays(tables[0], arrays)
