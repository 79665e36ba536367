"""Conversion between an imputation and R's mids object."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...common.notes import Notes
from ...data.arrays import Mask, get_true_indices
from ...data.decode import decode_values, make_object_index
from ...data.encode import encode_column
from ...data.frames import replace_column_arrays
from ...data.labels import format_as_r
from ...errors import DataError, ParameterError, RError
from ...files.atomic import atomic_path, check_written
from ...formula.parser import Formula
from ...native.stream import RStream
from ...r.from_r import MidsParts, from_r
from ...r.session import call_r
from ...r.to_r import NA_INTEGER, Attributed, RawIntegers, to_r, to_string_array
from ..imputed_table import Cells, ImputedTable
from ..operations.completed_columns import find_differing_rows
from ..operations.import_tables import build_from_completed

# Parameters of mice that affect the draws, and are in a mids only if they are in the state.
_DRAW_PARAMETERS = (
    "blocks",
    "blots",
    "bounds",
    "delta",
    "formulas",
    "ignore",
    "mice_version",
    "post",
    "r_args",
    "use_matcher",
)
_REPAIR_SETTINGS = {"eps", "maxcor"}
_EVENT_COLUMNS = ["iteration", "imputation", "column", "method", "out"]


def read_mids[T: ImputedTable](cls: type[T], path: Path) -> T | None:
    """Return the imputation in an rds or rda file, or None if it holds no mids object."""
    try:
        objects = call_r("mids", "read_mids", {"path": str(path.resolve())})
    except RError as error:
        if type(error) is not RError:
            raise
        raise DataError(
            f"{path.name} is damaged or is not a {path.suffix} file: {error}"
        ) from error
    if len(objects) > 1:
        raise DataError(
            f"{path.name} holds several mids objects: {format_list(objects)}. Save one with "
            "saveRDS."
        )
    return from_mids(cls, *objects.values()) if objects else None


def from_mids[T: ImputedTable](cls: type[T], parts: MidsParts, sent: Sequence[T] = ()) -> T:
    """Convert a mids to an imputation, reusing the table of a matching one that was `sent` to R."""
    data, notes = parts["data"], Notes()
    tables = [table.set_axis(data.index) for table in parts["completed"]]
    overimputed = _extract_overimputed(data, tables, parts["where"] & ~_get_missing_cells(data))
    if overimputed:
        notes.caution(
            f"R drew values for observed cells of {format_list(data.columns[list(overimputed)])}. "
            "Those cells keep their observed values; the draws for them are in overimputed.",
            code="overimputed_cells",
            columns=data.columns[list(overimputed)],
        )
        tables = [_restore_observed(table, data, list(overimputed)) for table in tables]
    if len(parts["lost_blots"]):
        notes.caution(
            f"The R functions in the blots of {format_list(parts['lost_blots'])} are not kept.",
            code="blots_not_kept",
            columns=parts["lost_blots"],
        )
    source = next((candidate for candidate in sent if _has_same_data(candidate, data)), None)
    methods = _expand_blocks(parts, data.columns)[0]
    is_unfilled = parts["where"] & np.logical_and.reduce(
        [_get_missing_cells(table) for table in tables]
    )
    if unfilled := [j for j in get_true_indices(is_unfilled.any(axis=0)) if methods[j]]:
        notes.caution(
            f"mice left missing values in {format_list(data.columns[unfilled])}, as it does where "
            "a predictor is missing and is not imputed.",
            code="values_stay_missing",
            columns=data.columns[unfilled],
        )
    imputation = build_from_completed(cls, data, tables, "mice", notes)
    labels = data.columns if source is None else source.data.columns
    details = _parse_details(parts, labels)
    if overimputed:
        details["overimputed"] = {labels[j]: draws for j, draws in overimputed.items()}
    imputation = replace(
        imputation,
        provenance=_parse_provenance(parts, imputation.provenance),
        details=details,
        state=_parse_state(parts),
    )
    return imputation if source is None else _restore_source_table(imputation, source)


def _get_missing_cells(table: pd.DataFrame) -> Mask:
    return table.isna().to_numpy(bool)


def _extract_overimputed(
    data: pd.DataFrame, tables: Sequence[pd.DataFrame], mask: Mask
) -> dict[int, pd.DataFrame]:
    """Return the draws for observed cells, by column position and indexed by row number."""
    draws_by_position = {}
    for j in get_true_indices(mask.any(axis=0)):
        rows = np.flatnonzero(mask[:, j])
        draws = [table.iloc[rows, j] for table in tables]
        # A passive formula can reproduce the observed values, which is not overimputation.
        if any(find_differing_rows(data.iloc[rows, j], values).any() for values in draws):
            draws_by_position[j] = pd.DataFrame(np.array(draws).T, rows)
    return draws_by_position


def _restore_observed(table: pd.DataFrame, data: pd.DataFrame, columns: list[int]) -> pd.DataFrame:
    arrays = {}
    for j in columns:
        observed, completed = data.iloc[:, j].astype(object), table.iloc[:, j].to_numpy(object)
        arrays[j] = observed.where(observed.notna(), completed).infer_objects().array
    return replace_column_arrays(table, arrays)


def _has_same_data(imputation: ImputedTable, data: pd.DataFrame) -> bool:
    """Return whether `data` equals the imputation's data after a round trip through R."""
    expected = from_r(to_r(imputation.r_frame()))
    return bool(expected.equals(data)) and all(
        expected_column.cat.categories.equals(actual_column.cat.categories)
        for (_, expected_column), (_, actual_column) in zip(
            expected.items(), data.items(), strict=True
        )
        if isinstance(expected_column.dtype, pd.CategoricalDtype)
    )


def _restore_source_table[T: ImputedTable](result: T, source: T) -> T:
    """Restore the dtypes, labels and roles that the table had before it was sent to R."""
    if not result.cells.keys() <= source.schema.keys():
        return result
    # R has every category of a categorical, and the model only the observed ones.
    columns = {
        j: encode_column(series, j)[1]
        for j, (_, series) in enumerate(source.data.items())
        if isinstance(series.dtype, pd.CategoricalDtype)
    }
    cells = {
        j: entry._replace(column=columns.get(j, source.schema[j]))
        for j, entry in result.cells.items()
    }
    is_same = cells.keys() == source.cells.keys() and all(
        _decode_cells(entry).equals(_decode_cells(source.cells[j])) for j, entry in cells.items()
    )
    methods = result.details["methods"]
    if is_same and not any(methods):
        return replace(source)
    seed = source.provenance["seed"]
    if not is_same and (
        result.m != source.m
        or result.provenance["seed"] != (seed if isinstance(seed, int) else None)
        or result.state["iteration"] <= _count_iterations(source)
    ):
        # A new run on the same table does not inherit the source's roles and notes.
        return replace(
            result, cells=cells, data=source.data, schema=source.schema, container=source.container
        )
    continued = replace(source, details=result.details, state=result.state)
    if is_same:
        return replace(continued, state=source.state) if "chains" in source.state else continued
    notes = _warn_of_lost_options(source, [j for j in cells if not methods.iloc[j]])
    parameters = source.provenance["parameters"] | result.provenance["parameters"]
    return replace(
        continued,
        notes=list(dict.fromkeys([*source.notes, *result.notes, *notes.lines])),
        provenance=result.provenance | {"parameters": parameters},
        cells=cells,
        recipe=None,
    )


def _decode_cells(cells: Cells) -> pd.DataFrame:
    return pd.DataFrame(decode_values(cells.values, cells.column))


def _warn_of_lost_options(source: ImputedTable, unvisited: list[int]) -> Notes:
    """Warn of options of the first run that a mids cannot pass to ``mice.mids``."""
    notes, labels, recipe = Notes(), source.data.columns, source.recipe
    parameters = source.provenance["parameters"]
    stored = {*source.state, *(("bounds", "delta") if "post" in source.state else ())}
    lost = [name for name in _DRAW_PARAMETERS if parameters.get(name) and name not in stored]
    if parameters.get("donors", 5) != 5:
        lost.append("donors")
    spec = source.state.get("chains", {}).get("setup", {})
    if spec.get("corrected"):
        lost.append("the corrected draws")
    if spec.get("deferred_deltas"):
        lost.append("the exclusion of delta from the chains")
    if recipe is not None:
        arguments = {name for r_call, _ in recipe.calls if r_call for name in r_call.arguments}
        lost += sorted(arguments & _REPAIR_SETTINGS)
        if recipe.units.changes:
            lost.append(f"the rescaling of {format_list(labels[sorted(recipe.units.changes)])}")
    if lost:
        notes.caution(
            f"A mids object does not hold {', '.join(lost)}, which the first iterations had. "
            "Unless the R code set them again, run impute with a higher maxit instead.",
            code="mids_options_lost",
        )
    if stale := [j for j in unvisited if j in source.cells and np.ptp(source.cells[j].values)]:
        notes.caution(
            f"R has no method for {format_list(labels[stale])}, and kept the old imputed values. "
            "Derive such columns again with assign.",
            code="stale_derived_columns",
            columns=labels[stale],
        )
    notes.announce()
    return notes


def _count_iterations(imputation: ImputedTable) -> int:
    chains = imputation.details.get("chain_statistics")
    return 0 if chains is None or chains.empty else int(chains["iteration"].max())


def _expand_blocks(parts: MidsParts, names: Sequence[Hashable]) -> tuple[list[str], Any]:
    """Return the method and predictors of each column, which mice keeps for each block."""
    methods, predictors = [""] * len(names), np.zeros((len(names), len(names)), dtype=np.int64)
    position = {name: j for j, name in enumerate(names)}
    matrix = parts["block_predictors"].reindex(columns=names, fill_value=0)
    for block, columns in parts["blocks"].items():
        for j in map(position.__getitem__, columns):
            methods[j] = parts["block_methods"][block][0]
            if block in matrix.index:
                predictors[j] = matrix.loc[block]
    return methods, predictors


def _parse_details(parts: MidsParts, user_labels: Iterable[Hashable]) -> dict[str, Any]:
    names, labels = list(parts["data"].columns), make_object_index(user_labels)
    methods, predictors = _expand_blocks(parts, names)
    events = parts["events"]
    details = {
        "methods": pd.Series(methods, labels, dtype=object, name="method"),
        "predictor_matrix": pd.DataFrame(predictors, labels, labels),
        "logged_events": pd.DataFrame(columns=_EVENT_COLUMNS)
        if events is None
        else events.set_axis(_EVENT_COLUMNS, axis=1).astype({"iteration": int, "imputation": int}),
    }
    mean, columns = parts["chain_mean"], parts["chain_columns"]
    if columns is not None and np.shape(mean)[2:] == (len(parts["completed"]),):
        imputed_indices = [
            k for k in get_true_indices(~np.isnan(mean).all(axis=(1, 2))) if columns[k] in names
        ]
        rows, iterations, chains = np.indices(mean[imputed_indices].shape).reshape(3, -1)
        details["chain_statistics"] = pd.DataFrame(
            {
                "column": labels[[names.index(columns[k]) for k in imputed_indices]][rows],
                "iteration": iterations + 1,
                "imputation": chains + 1,
                "mean": mean[imputed_indices].ravel(),
                "variance": parts["chain_variance"][imputed_indices].ravel(),
            }
        )
    return details


def _parse_provenance(parts: MidsParts, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the provenance stored in a mids, without this machine's versions and platform."""
    seeds = np.asarray([] if parts["seed"] is None else parts["seed"], dtype=float)
    return {
        "method": "mice",
        "parameters": record["parameters"] | {"maxit": int(parts["iteration"][0])},
        "seed": int(seeds[0]) if len(seeds) == 1 and np.isfinite(seeds[0]) else None,
        "engine": "r",
        "versions": {"mice": next(iter(parts["version"]), "unknown")},
        "blas": "unknown",
        "platform": "unknown",
    }


def _parse_state(parts: MidsParts) -> dict[str, Any]:
    def get_strings(name: str) -> dict[str, str]:
        return {key: value[0] for key, value in dict(parts[name]).items()}

    seed_vector = parts["last_seed_value"]
    return {
        "blocks": {name: list(columns) for name, columns in parts["blocks"].items()},
        "block_predictors": parts["block_predictors"],
        **{name: get_strings(name) for name in ("block_methods", "formulas", "calltype", "post")},
        "visit_sequence": list(parts["visit_sequence"]),
        "blots": dict(parts["blots"][0]),
        "where": parts["where"],
        "ignore": parts["ignore"],
        "iteration": int(parts["iteration"][0]),
        "last_seed_value": None
        if seed_vector is None
        else np.nan_to_num(seed_vector, nan=NA_INTEGER).astype(np.int32),
    }


def write_mids(imputation: ImputedTable, path: Path) -> None:
    """Save an imputation as a mids object in an rds file."""
    parts = to_mids(imputation)
    with atomic_path(path) as temporary:
        arguments = {"parts": parts, "path": str(temporary.resolve())}
        check_written(call_r("mids", "write_mids", arguments))


def to_mids(imputation: ImputedTable) -> Attributed:
    """Return the components from which mids.R builds a mids with the user's column names."""
    names = [format_as_r(label) for label in imputation.data.columns]
    if len(set(names)) < len(names) or any("`" in name or name in ("", ".") for name in names):
        raise ParameterError(
            "mice needs distinct column names with no backtick. Rename the columns."
        )
    details, state, seed = imputation.details, imputation.state, imputation.provenance["seed"]
    chains = details.get("chain_statistics")
    parts = {
        "data": imputation.r_frame(),
        "completed": [imputation.r_frame(i) for i in range(imputation.m)],
        "seed": seed if isinstance(seed, int) else None,
        "last_seed_value": RawIntegers(_get_last_seed_value(imputation)),
        "ignore": state.get("ignore"),
        "chains": None
        if chains is None
        else chains.assign(column=chains["column"].map(format_as_r)),
        "events": details.get("logged_events"),
    }
    if {"methods", "predictor_matrix"} <= details.keys():
        parts |= _build_block_spec(details, state, names)
    return Attributed(parts, {"class": "mids_parts"})


def _get_last_seed_value(imputation: ImputedTable) -> Any:
    """Return the final generator state. If it is unknown, derive one from the imputed values."""
    if (state := imputation.state.get("last_seed_value")) is not None:
        return state
    digest = crc32(b"".join(cells.values.tobytes() for cells in imputation.cells.values()))
    return RStream(digest // 2).state


def _build_block_spec(
    details: Mapping[str, Any], state: Mapping[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    """Return mice's block specification: from `state` if present, else one block per column."""
    if "blocks" in state:
        blocks = {name: to_string_array(columns) for name, columns in state["blocks"].items()}
        methods, predictors = state["block_methods"], state["block_predictors"]
    else:
        blocks, predictors = None, details["predictor_matrix"]
        methods = {label: _format_method(text, names) for label, text in details["methods"].items()}
    passive_last = sorted(methods, key=lambda label: methods[label].startswith("~"))
    return {
        "blocks": blocks,
        "methods": methods,
        "predictors": predictors.to_numpy(np.float64),
        "rows": to_string_array(map(format_as_r, predictors.index)),
        "columns": to_string_array(map(format_as_r, predictors.columns)),
        "visit_sequence": to_string_array(
            map(format_as_r, state.get("visit_sequence", passive_last))
        ),
        **{name: state.get(name, {}) for name in ("post", "blots", "formulas", "calltype")},
    }


def _format_method(method: str, names: Sequence[str]) -> str:
    """Return a method string for mice, with a passive formula validated and rendered as R."""

    def quote_name(position: int) -> str:
        return "`" + names[position].replace("\\", "\\\\") + "`"

    if not method.startswith("~"):
        return method
    try:
        return f"~ I({Formula(method, names).code(quote_name)[1:]})"
    except ParameterError:  # Arbitrary R code, from a mids that was modified afterwards.
        return ""
