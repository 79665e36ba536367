"""Replacements for a script's imputations: other seeds, the valid default, or a faster run."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pybridge_impute as pbi

from ..common.notes import capture_notes
from ..data.missing_codes import find_suspected_codes
from ..errors import PybridgeError
from ..imputers.mice.methods import is_point_prediction
from .arguments import Options, TranslationError, to_builtin
from .compare import has_same_cells
from .faults import get_unimputed_columns
from .packages import Installation
from .process import Reply
from .records import RecordedModel, read_recording
from .replay import AuditedCall, translate_imputation

_REPAIRED_MAXIT = 40
_FIRST_SEED = 20_000_003  # A seed that a script is unlikely to have used.
_SEEDS_PER_CALL = 1000
_MIN_BATCH_SIZE = 6


@dataclass(eq=False)
class Substitutes:
    """Generates the substitutes of one imputation call, on which `models` depend.

    `repetition` counts the earlier calls on the same table, whose substitutes must differ from
    these. `notes` lists what the valid default corrected, or why it could not be used.
    """

    audited: AuditedCall
    models: list[RecordedModel]
    repetition: int = 0
    notes: list[str] = field(default_factory=list)
    is_repairable: bool = field(init=False)

    def __post_init__(self) -> None:
        options, call = self.audited.options, self.audited.call
        is_supported = bool(options) or (
            bool(call.filled_columns) and self.audited.data is not None
        )
        # R analyses the draws for observed cells, which a completed table does not have.
        self.is_repairable = is_supported and not (
            "where" in options and (options["where"] & self._data.notna()).any(axis=None)
        )
        # The cells of a saved imputation need not be reproducible, as it stores its settings.
        self._is_repeatable = (
            self.is_repairable
            and (self.audited.is_reproduced or call.is_saved)
            and "r_environment" not in self.audited.build_python_options()
        )
        self._seed_tables = self._iter_seed_tables()
        self._repaired_tables = self._iter_repaired_tables()

    @property
    def _data(self) -> pd.DataFrame:
        assert self.audited.data is not None
        return self.audited.data

    def build_reply(self, kind: str) -> Reply:
        """Return the cells for a rerun of this kind. Without any, R repeats the call itself."""
        m = self.audited.call.m
        if kind == "seed":
            tables = list(islice(self._seed_tables, m)) if self._is_repeatable else []
        elif not self.is_repairable:
            tables = []
        elif kind == "single":
            tables = list(islice(self._repaired_tables, 1)) * m
        else:
            tables = list(islice(self._repaired_tables, m))
        return encode_cells(self._data, tables) if tables else {}

    def _iter_seed_tables(self) -> Iterator[pd.DataFrame]:
        """Yield the Python engine's tables, or none if it lacks an option."""
        audited = self.audited
        for seed in count(_FIRST_SEED + _SEEDS_PER_CALL * self.repetition):
            options = audited.build_python_options() | {"random_state": seed}
            try:
                with capture_notes():
                    imputation = pbi.impute(self._data, audited.method, **options)
            except PybridgeError:
                return
            yield from map(imputation.frame, range(imputation.m))

    def _iter_repaired_tables(self) -> Iterator[pd.DataFrame]:
        data, options, corrections = _build_repaired_inputs(self.audited, self.models)
        # The first batch serves one "single" rerun and one "repaired" rerun.
        options |= {"m": max(self.audited.call.m + 1, _MIN_BATCH_SIZE), "engine": "auto"}
        filled = self.audited.call.filled_columns
        unfilled = [name for name in data.columns if filled and name not in filled]
        options["analysis"] = _select_analysis(self.models, data)
        # Repeated calls share only their first table, from which `Reruns` finds the fits to pool.
        first_seed = 2 * _FIRST_SEED
        for seed in chain([first_seed], count(first_seed + _SEEDS_PER_CALL * self.repetition + 1)):
            try:
                with capture_notes() as notes:
                    imputation = pbi.impute(data, "mice", **options | {"random_state": seed})
            except PybridgeError as error:
                if options.pop("analysis", None):
                    continue
                self.is_repairable = False
                self.notes = [f"The script's method was kept, as the repairs fail. {error}"]
                return
            self.notes = self.notes or list(dict.fromkeys([*corrections, *notes]))
            table_count = 1 if self.repetition and seed == first_seed else imputation.m
            for table in map(imputation.frame, range(table_count)):
                yield table.assign(**{name: self._data[name] for name in unfilled})


def _select_analysis(models: list[RecordedModel], data: pd.DataFrame) -> str | None:
    """Return the longest formula over the imputed columns, if all such have one outcome."""
    usable = [m for m in models if m.outcomes and set(m.variables) <= set(data.columns)]
    if len({tuple(model.outcomes) for model in usable}) != 1:
        return None
    return max((model.label for model in usable), key=len)


def encode_cells(data: pd.DataFrame, tables: list[pd.DataFrame]) -> dict[str, Any]:
    """Return the cells in which `tables` differ from `data`, as scripts/substitute.R reads them.

    The result is empty if an imputed category is never observed, since R gets a row that has it.
    """
    reply: dict[str, Any] = {"columns": []}
    for j, (label, column) in enumerate(data.items(), 1):
        values = np.array([_to_objects(table[label]) for table in tables])
        is_changed = (values != _to_objects(column)).any(axis=0)
        if not is_changed.any():
            continue
        rows = np.flatnonzero(is_changed | column.isna().to_numpy())
        cells = pd.Series(values[:, rows].ravel())
        if column.dtype.kind not in "iuf":
            row_numbers = dict(zip(_to_objects(column), count(1))) | {None: None}
            if not row_numbers.keys() >= set(values[:, rows].ravel()):
                return {}
            cells = pd.Series([row_numbers[value] for value in values[:, rows].ravel()])
        reply["columns"].append(j)
        reply[f"rows {j}"], reply[f"values {j}"] = rows + 1, cells.to_numpy(float, na_value=np.nan)
    return reply


def _to_objects(column: pd.Series[Any]) -> Any:
    """Return the values as an object array, with None for each missing one."""
    return np.where(column.isna(), np.array(None), column.to_numpy(object))


def impute_slow_call(path: Path, installation: Installation, deadline: float) -> Reply:
    """Run a mice call on the Python engine, if that gives the cells of R's pilot run in time.

    The record at `path` has the call's arguments, and the cells of 2 imputations of 1 iteration.
    """
    recording = read_recording(path.parent, path.name)
    audited = AuditedCall(recording.calls[0])

    def impute(**changes: int) -> tuple[pbi.Imputation, pbi.RStream, float]:
        options, start = audited.build_python_options() | changes, time.process_time()
        state = options.pop("random_state")
        stream = pbi.RStream(state) if isinstance(state, int) else state
        with capture_notes():
            result = pbi.impute(audited.data, "mice", random_state=stream, **options)
        return result, stream, time.process_time() - start

    try:
        translate_imputation(audited, recording, installation)
        if "where" in audited.options or not has_same_cells(impute(m=2, maxit=1)[0], audited.call):
            return {}
        iteration_seconds = (impute(m=2, maxit=11)[2] - impute(m=2, maxit=1)[2]) / 20
        iteration_count = audited.options.get("m", 5) * audited.options.get("maxit", 5)
        if time.time() + iteration_seconds * iteration_count > deadline:
            return {}
        result, stream, _ = impute()
    except TranslationError, PybridgeError:
        return {}
    assert audited.data is not None
    chains = result.chain_statistics
    if not (reply := encode_cells(audited.data, [result.frame(i) for i in range(result.m)])):
        return {}
    return reply | {
        "random_state": stream.state,
        "column": audited.data.columns.get_indexer(chains["column"]) + 1,
        **{name: chains[name] for name in ("iteration", "imputation", "mean", "variance")},
    }


def _build_repaired_inputs(
    imputation: AuditedCall, models: list[RecordedModel]
) -> tuple[pd.DataFrame, Options, list[str]]:
    """Return the data and options with the repairs on, and notes on additional corrections."""
    assert imputation.data is not None
    data, corrections = imputation.data.copy(), []
    options = dict(imputation.options) if imputation.method == "mice" else {}
    for option in ("verbatim", "strings_as_factors", "r_environment", "use_matcher"):
        options.pop(option, None)
    faults = imputation.faults | imputation.initial_call.faults
    coded = {c for fault in faults if fault.code == "missing_value_codes" for c in fault.columns}
    for name in data.select_dtypes("number"):
        codes = find_suspected_codes(data[name].dropna().to_numpy(float))
        if codes and name in coded:
            data[name] = data[name].mask(data[name].isin(codes))
            corrections.append(
                f"The codes {to_builtin(codes)} in {name!r} were imputed as missing values."
            )
    if "where" in options:
        options["where"] = options["where"] | (data.isna() & imputation.data.notna()).to_numpy()
    if "chains not mixed" in faults.values():
        options["maxit"] = max(_REPAIRED_MAXIT, 2 * options.get("maxit", 5))
        corrections.append(f"The repaired chains ran for {options['maxit']} iterations.")

    disabled = [
        c for c in get_unimputed_columns(imputation) if any(c in fault.columns for fault in faults)
    ]
    corrections += _restore_default_methods(options, disabled)
    for model in models:
        analysed = [name for name in model.variables if name in data]
        corrections += _restore_predictors(options, model.outcomes, analysed, disabled)
    return data, options, corrections


def _restore_default_methods(options: Options, disabled: list[str]) -> list[str]:
    """Restore mice's default for columns with a deterministic method or disabled by a dry run."""
    method = options.get("method")
    if is_point_prediction(method):
        del options["method"]
        return ["mice's default methods replaced a deterministic method."]
    if not isinstance(method, dict):
        return []
    deterministic = [
        c for c, name in method.items() if is_point_prediction(name) and name != "2lonly.mean"
    ]
    options["method"] = {
        c: name for c, name in method.items() if c not in (*deterministic, *disabled)
    }
    if disabled:
        rows = options.get("predictor_matrix") or {}
        options["predictor_matrix"] = {c: row for c, row in rows.items() if c not in disabled}
    return [f"{c!r} was imputed by mice's default method." for c in (*deterministic, *disabled)]


def _restore_predictors(
    options: Options, outcomes: list[str], analysed: list[str], disabled: list[str]
) -> list[str]:
    """Make the outcomes and the terms predictors of each other."""
    unused = options.get("not_predictors", [])
    rows = dict(options.get("predictor_matrix") or {})
    restored = [c for c in unused if c in analysed]
    for role in ("not_predictors", "never_impute"):
        options[role] = [c for c in options.get(role, []) if c not in (*analysed, *disabled)]
    for target in set(rows).intersection(analysed):
        row = rows[target] if isinstance(rows[target], dict) else dict.fromkeys(rows[target], 1)
        added = [c for c in analysed if (c in outcomes) != (target in outcomes) and c not in row]
        rows[target] = row | dict.fromkeys(added, 1)
        restored += added
    options["predictor_matrix"] = rows or None
    return [f"{c!r} was used as a predictor." for c in dict.fromkeys(restored)]
