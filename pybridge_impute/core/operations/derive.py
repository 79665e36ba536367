"""`Imputation.assign` and `Imputation.filter`: derived columns and row subsets."""

import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ...common.formatting import format_count, format_list
from ...common.notes import Note
from ...data.arrays import Floats, Mask
from ...data.containers import Container
from ...data.encode import encode_column, encode_like, get_content_type
from ...data.frames import get_column_positions
from ...errors import DataError, ParameterError
from ..imputed_table import Cells, Derivation, ImputedTable
from .completed_columns import (
    Series,
    encode_completed_column,
    find_differing_rows,
    find_varying_rows,
    get_missing_mask,
    mask_rows,
)
from .formula_columns import evaluate_formula

_MAX_DUMMY_COUNT = 50


def assign_column[T: ImputedTable](imputation: T, name: str, value: Any) -> T:
    """Return an imputation with one column added or replaced."""
    if isinstance(value, str) and value.lstrip().startswith("~"):
        value = partial(evaluate_formula, value)
    labels = imputation.data.columns
    position = get_column_positions(labels, [name], "assign")[0] if name in labels else len(labels)

    def derive(table: pd.DataFrame) -> Series:
        return _to_series(value(table) if callable(value) else value, table.index, name)

    copies = _cast_to_common_dtype([derive(imputation.frame(i)) for i in range(imputation.m)])
    sources = _find_sources(imputation, derive, copies[0]) if callable(value) else []
    imputed = find_varying_rows(copies)
    for source in imputation.cells.keys() & sources:
        imputed[imputation.cells[source].rows] = True
    is_conditional = not imputation.roles.not_applicable.keys().isdisjoint(sources)
    encoded_column = encode_completed_column(
        mask_rows(copies[0], imputed), copies, position, is_conditional=is_conditional
    )

    data = imputation.data.copy()
    data[name] = encoded_column.series
    missing = get_missing_mask(encoded_column.series)
    if sources:
        missing = missing & imputation.get_input_missing()[:, sources].any(axis=1)
    is_external = not get_external_columns(imputation).isdisjoint(sources)
    if not sources or _reads_external_data(imputation, derive, copies[0], sources):
        inferred = _infer_sources(imputation, copies[0])
        is_external, sources = inferred is None, sorted({*sources, *(inferred or ())})
    existing_sources = get_sources(imputation)
    derivation = _record_derivation(imputation, position, missing)._replace(
        sources=frozenset(
            root for source in sources for root in existing_sources.get(source, {source})
        ),
        is_external=is_external,
    )
    origin = f"derived from {format_list(labels[sources])}" if sources else "added"
    note = Note(f"{name!r} was {origin} after the imputation.", "derived_column", columns=[name])
    changed = replace(
        imputation,
        data=data,
        notes=[*imputation.notes, note],
        schema=_set_entry(imputation.schema, position, encoded_column.column),
        cells=_set_entry(imputation.cells, position, encoded_column.cells),
        derived=_set_entry(imputation.derived, position, derivation),
        container=_drop_column_type(name, imputation.container),
        recipe=None,
        state={},
    )
    changed = _inherit_roles(changed, position, set(sources))
    if not is_external:
        return changed
    withheld = {
        target: changed.withheld.get(target, frozenset()) | {position}
        for target in changed.cells.keys() - {position}
    }
    roles = replace(changed.roles, analysis=changed.roles.analysis - {position})
    return replace(changed, roles=roles, withheld=changed.withheld | withheld)


def get_external_columns(imputation: ImputedTable) -> set[int]:
    """Return the positions of the `assign` columns that depend on data outside the model."""
    return {position for position, entry in imputation.derived.items() if entry.is_external}


def get_sources(imputation: ImputedTable) -> dict[int, set[int]]:
    """Return the original columns that each column of `assign` was derived from, by position."""
    return {p: set(entry.sources) for p, entry in imputation.derived.items() if entry.sources}


def is_linear_in(imputation: ImputedTable, values: Series, positions: Collection[int]) -> bool:
    """Return whether `values` is a linear function of some columns of the first completed table."""
    target = _encode_values(values)
    frame, blocks = imputation.frame(), [np.ones(len(target))]
    for position in imputation.schema.keys() & positions:
        column = imputation.schema[position]
        codes = encode_like(frame.iloc[:, position], column)
        if np.isnan(codes[np.isfinite(target)]).any():
            continue
        if column.is_number:
            blocks.append((codes - np.nanmean(codes)) / (np.nanstd(codes) or 1))
        elif len(column.levels) <= _MAX_DUMMY_COUNT:
            blocks += [codes == code for code in range(1, len(column.levels))]
    design = np.column_stack(blocks)
    rows = np.isfinite(target) & np.isfinite(design).all(axis=1)
    design, target = design[rows], target[rows]
    if len(target) <= design.shape[1]:  # Any values would fit.
        return False
    residuals = target - design @ np.linalg.lstsq(design, target)[0]
    return bool(residuals.std() <= 1e-6 * target.std())


def _encode_values(values: Series) -> Floats:
    if get_content_type(values) in ("numeric", "integer", "logical"):
        return encode_column(values, 0)[0]
    codes = pd.factorize(values, sort=isinstance(values.dtype, pd.CategoricalDtype))[0]
    return np.where(codes < 0, np.nan, codes)


def _reads_external_data(
    imputation: ImputedTable,
    derive: Callable[[pd.DataFrame], Series],
    result: Series,
    sources: list[int],
) -> bool:
    """Return whether a function may read values that the imputer did not see.

    It does if it reads an unmodelled column, looks rows up by a key, or does not commute with a
    permutation of the rows.
    """
    table = imputation.frame()
    keys = (table.iloc[:, position] for position in sources)
    if not imputation.schema.keys() >= set(sources) or any(
        key.is_unique and get_content_type(key) in ("integer", "text") for key in keys
    ):
        return True
    order = np.random.default_rng(0).permutation(len(table))
    try:
        with warnings.catch_warnings(action="ignore"):
            permuted = derive(table.iloc[order].set_axis(table.index))
    except Exception:  # It depends on the row order.
        return True
    # Tied ranks and rounding change a few rows.
    return bool(find_differing_rows(result.iloc[order], permuted).mean() > 0.1)


def _infer_sources(imputation: ImputedTable, values: Series) -> list[int] | None:
    """Return the modelled column of which `values` is a monotone function, in a list.

    The list is empty if `values` is linear in the modelled columns, and None if it is neither.
    """
    frame, target = imputation.frame(), _encode_values(values)
    modelled = sorted(imputation.schema.keys() - get_external_columns(imputation))
    if len(np.unique(target[~np.isnan(target)])) < 2:
        return []
    for position in modelled:
        codes = encode_like(frame.iloc[:, position], imputation.schema[position])
        pairs = pd.DataFrame({"source": codes, "target": target}).dropna().drop_duplicates()
        ordered = pairs.sort_values("source")["target"]
        is_monotone = ordered.is_monotonic_increasing or ordered.is_monotonic_decreasing
        if pairs["source"].is_unique and is_monotone and ordered.nunique() > 1:
            return [position]
    predictors = set(modelled) - imputation.roles.not_predictors
    return [] if is_linear_in(imputation, values, predictors) else None


def _record_derivation(imputation: ImputedTable, position: int, missing: Mask) -> Derivation:
    if position not in imputation.get_input_positions():
        return Derivation(missing, "added")
    return Derivation(missing, "excluded" if imputation.is_excluded(position) else "model")


def _drop_column_type(name: str, container: Container) -> Container:
    """Return `container` without the stored Arrow type of column `name`, which may change."""
    if not container.schema:
        return Container()
    others = [f for f in pa.ipc.read_schema(pa.py_buffer(container.schema)) if f.name != name]
    return container._replace(schema=pa.schema(others).serialize().to_pybytes())


def _to_series(values: Any, index: pd.Index[Any], name: str) -> Series:
    if any(base.__module__ == "polars.expr.expr" for base in type(values).__mro__):
        raise ParameterError(
            f"{name!r} is a polars expression. assign takes values, or a function of a completed "
            "pandas table, such as lambda d: d.x * 2."
        )
    if isinstance(values, pd.Series) and not values.index.equals(index):
        if not (
            values.index.is_unique
            and (index.isin(values.index).all() or values.index.isin(index).all())
        ):
            raise DataError(
                f"The index of {name!r} does not match the table's. Reindex it to "
                "the table's index, "
                "or use .to_numpy() if its rows are in order."
            )
        return values.reindex(index).rename(name)
    if np.ndim(values) > 1 or (np.ndim(values) == 1 and len(values) != len(index)):
        raise DataError(
            f"{name!r} has shape {np.shape(values)}, but needs one value for each of the "
            f"{len(index):,} rows."
        )
    if values is None:
        raise DataError(f"{name!r} is None. Its function must return the column's values.")
    column: Series = pd.Series(values, index, name=name, copy=True)
    return column


def _cast_to_common_dtype(copies: list[Series]) -> list[Series]:
    """Cast the copies of a derived column to a common dtype."""
    dtypes = [copy.dtype for copy in copies]
    if all(dtype == dtypes[0] for dtype in dtypes):
        return copies
    if any(getattr(dtype, "ordered", False) for dtype in dtypes):
        raise DataError(
            f"The categories of {copies[0].name!r} differ between the imputations. Name them, as "
            "with labels= in pandas.qcut, or use fixed limits."
        )
    combined = pd.concat(copies)
    if isinstance(dtypes[0], pd.CategoricalDtype):
        combined = combined.astype("category")
    return [copy.astype(combined.dtype) for copy in copies]


def _find_sources(
    imputation: ImputedTable,
    derive: Callable[[pd.DataFrame], Series],
    result: Series,
    candidates: Iterable[int] | None = None,
) -> list[int]:
    """Return the columns that a function reads: those whose shuffling changes its result."""
    table, sources = imputation.frame(), []
    order = np.random.default_rng(0).permutation(len(table))
    # Permute by a random cycle, so that no row keeps its value.
    donors = np.roll(order, 1)[np.argsort(order)]
    for position in range(table.shape[1]) if candidates is None else candidates:
        probe = table.copy(deep=False)
        probe.isetitem(position, table.iloc[donors, position].set_axis(table.index))  # type: ignore[arg-type]
        try:
            with warnings.catch_warnings(action="ignore"):
                is_read = bool(find_differing_rows(result, derive(probe), exact=True).any())
        except Exception:  # It worked before the shuffle, so it depends on the column.
            is_read = True
        if is_read:
            sources.append(position)
    return sources


def _set_entry(entries: dict[int, Any], position: int, entry: Any) -> dict[int, Any]:
    changed = entries | {position: entry}
    return {key: changed[key] for key in sorted(changed) if changed[key] is not None}


def _inherit_roles[T: ImputedTable](imputation: T, position: int, sources: set[int]) -> T:
    """Copy the roles of `sources` to a derived column, so that model checks still apply."""

    def propagate(columns: Iterable[int]) -> frozenset[int]:
        others = frozenset(columns) - {position}
        return others | {position} if sources.intersection(columns) else others

    roles, withheld = imputation.roles, imputation.withheld
    rules = [rows for source, rows in roles.not_applicable.items() if source in sources]
    empty = get_missing_mask(imputation.frame().iloc[:, position])
    inapplicable = np.any(rules, axis=0) & empty if rules else None
    unused = frozenset(other for source in sources for other in withheld.get(source, ()))
    withheld = _set_entry(withheld, position, unused or None)
    return replace(
        imputation,
        roles=replace(
            roles,
            never_impute=propagate(roles.never_impute),
            not_predictors=propagate(roles.not_predictors),
            categorical=roles.categorical - {position},
            not_applicable=_set_entry(dict(roles.not_applicable), position, inapplicable),
        ),
        withheld={column: propagate(others) - {column} for column, others in withheld.items()},
    )


def filter_rows[T: ImputedTable](imputation: T, condition: Any) -> T:
    """Return the imputation of the rows that meet a condition."""
    index = imputation.data.index
    if callable(condition):
        conditions = [
            _to_boolean_series(condition(imputation.frame(i)), index) for i in range(imputation.m)
        ]
    else:
        conditions = [_to_boolean_series(condition, index)]
    masks = np.array([mask.to_numpy(bool, na_value=False) for mask in conditions])
    if mismatch_count := int((masks.any(axis=0) & ~masks.all(axis=0)).sum()):
        raise DataError(
            f"The filter depends on imputed values: {format_count(mismatch_count, 'row')} "
            "would be kept in some "
            "imputations and dropped from others. Filter on observed values, or fit the model to "
            "each imputation's own rows with with_(..., subset=...)."
        )
    is_kept = masks[0]
    if not is_kept.any():
        raise DataError("The filter keeps no rows. Check its condition.")
    renumbered = np.cumsum(is_kept) - 1
    cells = {
        position: Cells(column, renumbered[rows[is_kept[rows]]], values[:, is_kept[rows]])
        for position, (column, rows, values) in imputation.cells.items()
        if is_kept[rows].any()
    }
    details = dict(imputation.details)
    if "overimputed" in details:
        details["overimputed"] = {
            label: draws[is_kept[draws.index]].rename(index=lambda row: renumbered[row])
            for label, draws in details["overimputed"].items()
        }
    rules = {position: rows[is_kept] for position, rows in imputation.roles.not_applicable.items()}
    text = (
        f"{is_kept.sum():,} of {format_count(len(is_kept), 'row')} were kept after the imputation."
    )
    if unknown := int(
        (_find_undetermined_rows(imputation, condition, conditions[0]) & ~is_kept).sum()
    ):
        text += (
            f" The condition met a missing value in {format_count(unknown, 'row')}, which were "
            "left out."
        )
    return replace(
        imputation,
        data=imputation.data[is_kept].copy(),
        notes=[*imputation.notes, Note(text, "filtered_rows")],
        details=details,
        cells=cells,
        roles=replace(imputation.roles, not_applicable=rules),
        derived={p: d._replace(missing=d.missing[is_kept]) for p, d in imputation.derived.items()},
        recipe=None,
        state={},
    )


def _find_undetermined_rows(imputation: ImputedTable, condition: Any, mask: Series) -> Mask:
    """Return the mask of rows where a condition is missing or reads a NaN: NaN > 8 is False."""
    unknown: Mask = mask.isna().to_numpy()
    if callable(condition):
        missing = imputation.frame().isna().to_numpy(bool)
        incomplete = np.flatnonzero(missing.any(axis=0)).tolist()
        sources = _find_sources(
            imputation, lambda d: _to_boolean_series(condition(d), d.index), mask, incomplete
        )
        unknown = unknown | missing[:, sources].any(axis=1)
    return unknown


def _to_boolean_series(values: Any, index: pd.Index[Any]) -> Series:
    column = _to_series(values, index, "the filter") if np.ndim(values) else None
    if column is None or pd.api.types.infer_dtype(column) not in ("boolean", "empty"):
        raise ParameterError(
            "filter takes True or False for each row, or a function that gives them, such as "
            "lambda d: d.age > 8."
        )
    return column.astype("boolean")
