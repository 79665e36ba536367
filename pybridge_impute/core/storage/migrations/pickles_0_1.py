"""Migration of pickles from version 0.1.0, which stored classes by module with their attributes.

Those classes are unpickled as `_Record` objects, whose attributes are read by string key. An
imputation or imputer is then rebuilt from its parameters, its training table and its draws; the
models for new rows are refitted. Trees of scikit-learn before 1.10, such as those of a pipeline's
classifier, are converted.
"""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from dataclasses import fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from joblib.numpy_pickle import NumpyUnpickler

from .... import _pickles
from ....common.notes import Note, Notes
from ....compat import adapt_tree_class
from ....data.containers import Container
from ....data.roles import Roles
from ....data.scaling import Units
from ....data.table import Column, Table
from ....errors import DataError, PybridgeError
from ....native.stream import RStream
from ....r.to_r import Attributed, RawIntegers
from ...estimator import Imputer
from ...fitted_state import FittedState
from ...imputed_table import Cells
from ...result import Imputation
from ...task import Job, RCall, Recipe

# The magic bytes of the formats that joblib.dump(..., compress=...) writes.
_DECOMPRESSORS: frozendict[tuple[bytes, ...], Callable[[bytes], bytes]] = frozendict(
    {
        (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"): zlib.decompress,
        (b"\x1f\x8b",): gzip.decompress,
        (b"BZh",): bz2.decompress,
        (b"\xfd7zXZ", b"\x5d\x00\x00"): lzma.decompress,
    }
)
# The method name for each class name of version 0.1.0.
_METHOD_NAMES = frozendict(
    {
        "Mice": "mice",
        "VimKNN": "vim_knn",
        "MissForest": "missforest",
        "Tree": "tree",
        "Mean": "mean",
        "Median": "median",
        "Mode": "mode",
        "KNN": "knn",
        "Iterative": "iterative",
        "HotDeck": "hot_deck",
        "EM": "em",
        "MVN": "mvn",
        "Regression": "regression",
        "StochasticRegression": "stochastic_regression",
        "LOCF": "locf",
        "NOCB": "nocb",
        "Interpolate": "interpolate",
        "WeightedKNN": "weighted_knn",
        "SklearnTree": "sklearn_tree",
        "SklearnForest": "sklearn_forest",
        "Wrapped": "estimator",
        "Function": "function",
        "RImputer": "r_function",
    }
)
# The subpackages of version 0.1.0 whose classes an imputation or an imputer could contain.
_MIGRATED_SUBPACKAGES = {"imputers", "data", "native", "r"}


def get_decompressor(start: bytes) -> Callable[[bytes], bytes] | None:
    """Return the decompression function for a file that begins with `start`, or None."""
    return next((f for prefixes, f in _DECOMPRESSORS.items() if start.startswith(prefixes)), None)


def read_pickle(file: Path) -> Any:
    """Return the object in a trusted file that ``pickle`` or ``joblib.dump`` wrote."""
    try:
        content = file.read_bytes()
        if decompress := get_decompressor(content):
            content = decompress(content)
        return _Unpickler(str(file), io.BytesIO(content), ensure_native_byte_order=True).load()
    except PybridgeError:
        raise
    except Exception as error:
        raise DataError(
            f"{file.name} cannot be unpickled: {type(error).__name__}: {error}. Unless it is "
            "damaged, it requires the functions and library versions that wrote it."
        ) from error


class _Unpickler(NumpyUnpickler):  # type: ignore[misc]
    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr" and module in ("builtins", "__builtin__"):
            return _get_bound_method
        package, _, inner = module.partition(".")
        if package == "sklearn":
            return adapt_tree_class(super().find_class(module, name))
        if package != "pybridge_impute" or module == _pickles.__name__:
            return super().find_class(module, name)
        subpackage = inner.partition(".")[0]
        if subpackage not in _MIGRATED_SUBPACKAGES:
            raise DataError(
                f"The pickle holds a {name}, but only imputations and imputers can be migrated. "
                "Open it with pickle.load, under the version that wrote it."
            )
        if name == "RStream":
            return RStream
        if subpackage == "imputers" and name in _METHOD_NAMES:
            return type(name, (_OldImputer,), {"method_name": _METHOD_NAMES[name]})
        return type(name, (_OldImputation if name == "Imputation" else _Record,), {})


def _get_bound_method(owner: Any, name: str) -> Any:
    """Look up a bound method. An old private one becomes a function that returns its owner."""
    if isinstance(owner, _Record) or (isinstance(owner, Imputer) and name.startswith("_")):
        return lambda: owner
    return getattr(owner, name)


class _Record:
    """The attributes of an object of version 0.1.0, or the items of one of its named tuples."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> Self:
        record = object.__new__(cls)
        if items:
            record.items = items
        return record


def _get_field(record: Any, path: str) -> Any:
    """Return the stored attribute at a dotted `path`, spelled as in version 0.1.0."""
    return attrgetter(path)(record)


def _convert_record(record: _Record, current: object) -> None:
    """Convert `record` to `current` in place, because its container already refers to it."""
    record.__dict__.update(vars(current))
    record.__class__ = type(current)  # type: ignore[assignment]


class _OldImputation(_Record):
    def __setstate__(self, old: dict[str, Any]) -> None:
        parameters, recipe = old["provenance"]["parameters"], old["_recipe"]
        cells = {}
        for position, record in old["_cells"].items():
            column, rows, values = record.items
            cells[position] = Cells(_migrate_column(column), rows, values)
        calls = [
            (call and _migrate_call(call), filled) for call, filled in _get_field(recipe, "calls")
        ]
        units = Units(_get_field(recipe, "units.changes"))
        imputation = Imputation(
            data=old["data"],
            m=old["m"],
            provenance=old["provenance"],
            details=old["details"],
            notes=[Note(text) for text in old["notes"]],
            schema={
                position: _migrate_column(column) for position, column in old["schema"].items()
            },
            cells=cells,
            roles=_migrate_roles(old["data"], parameters, cells),
            verbatim=bool(parameters.get("verbatim")),
            container=Container("numpy" if old["_from_array"] else "pandas"),
            recipe=Recipe(_get_field(recipe, "stream"), units, calls),
        )
        _convert_record(self, imputation)


class _OldImputer(_Record):
    method_name: ClassVar[str]

    def __setstate__(self, old: dict[str, Any]) -> None:
        imputer, fitted = _pickles.new_imputer(self.method_name), old.pop("_fitted", None)
        defaults = {field.name: field.default for field in fields(imputer)}
        imputer.__dict__.update(defaults | old)
        if fitted is not None:
            # `build_model` was bound to a copy with the parameters as they were at the fit.
            method = _get_field(fitted, "build_model")()
            state = _migrate_fitted(method, fitted, old["imputation_"].roles)
            imputer.__dict__["_fitted"] = state
        _convert_record(self, imputer)


def _migrate_column(old: Any) -> Column:
    return Column(*(_get_field(old, key) for key in ("label", "position", "kind", "levels")))


def _migrate_table(old: Any) -> Table:
    values, columns = _get_field(old, "values"), _get_field(old, "columns")
    return Table(np.asfortranarray(values), tuple(map(_migrate_column, columns)))


def _migrate_call(old: Any) -> RCall:
    return RCall(
        _get_field(old, "script"),
        _migrate_table(_get_field(old, "table")),
        _migrate_argument(_get_field(old, "arguments")),
        _get_field(old, "constants"),
    )


def _migrate_argument(old: Any) -> Any:
    match type(old).__name__:
        case "Attributed":
            return Attributed(
                _migrate_argument(_get_field(old, "value")),
                _migrate_argument(_get_field(old, "attributes")),
            )
        case "RawIntegers":
            return RawIntegers(_get_field(old, "words"))
        case "dict":
            return {name: _migrate_argument(item) for name, item in old.items()}
        case "list" | "tuple":
            return [_migrate_argument(item) for item in old]
    return old


def _migrate_roles(
    data: pd.DataFrame, parameters: dict[str, Any], cells: dict[int, Cells]
) -> Roles:
    """Return the roles, which version 0.1.0 stored only as column names in the provenance."""

    def get_positions(role: str) -> frozenset[int]:
        value = parameters[role]
        names = value if isinstance(value, list | dict) else [] if value is None else [value]
        name_strings = set(map(str, names))
        return frozenset(j for j, label in enumerate(data.columns) if str(label) in name_strings)

    inapplicable = {
        j: data.iloc[:, j].isna().to_numpy(copy=True) for j in get_positions("not_applicable")
    }
    for position in inapplicable.keys() & cells.keys():
        inapplicable[position][cells[position].rows] = False
    return Roles(
        get_positions("never_impute"),
        get_positions("not_predictors"),
        get_positions("categorical"),
        inapplicable,
    )


def _migrate_fitted(method: Imputer, old: Any, roles: Roles) -> FittedState:
    table, units = (
        _migrate_table(_get_field(old, "job.table")),
        Units(_get_field(old, "job.units.changes")),
    )
    job = Job(
        table,
        _get_field(old, "job.labels"),
        _get_field(old, "job.wanted"),
        _get_field(old, "job.imputable"),
        _get_field(old, "job.predictive"),
        Notes(_get_field(old, "job.notes.verbatim")),
        roles=roles,
        units=units,
        for_fit=True,
    )
    job, columns = method.prepare(job), tuple(map(_migrate_column, _get_field(old, "columns")))
    unscaled, imputed = table.values.copy(order="F"), table.values.copy(order="F")
    for j, column in enumerate(columns):
        unscaled[:, j] = units.restore(table.values[:, j], column)
    for j, draws in _get_field(old, "first_draws").items():
        imputed[table.missing[:, j], j] = draws
    used = method.get_used_columns(job)
    job = replace(job.take(used), predictive=job.predictive[used])
    original = Table(unscaled, columns).take(used)
    return FittedState.from_job(
        method, job, original, imputed[:, used], _get_field(old, "seed"), {}
    )
