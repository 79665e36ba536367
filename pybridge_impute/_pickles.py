"""The names of this package that pickles refer to. Never move or rename them.

Each ``new`` function returns an empty object, which ``__setstate__`` then fills from built-in
types. Classes are looked up at unpickling time, so they can move between modules. Other results
are pickled by class and field name, so a class that moves needs a row in `_STORED_NAMES`.
"""

from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, ClassVar

_WRAPPERS = frozendict(estimator="Wrapped", function="Function", r_function="RImputer")
# For each module of version 0.2.0, the current paths of the objects that its pickles name.
_STORED_NAMES = frozendict(
    {
        "evaluation.comparison.analysis": {
            "Analysis": "evaluation.comparison.downstream.AnalysisSpec"
        },
        "evaluation.comparison.prediction": {
            "Prediction": "evaluation.comparison.downstream.PredictionSpec"
        },
        "evaluation.metrics": {
            f"_{name}": f"evaluation.metrics._compute_{name}"
            for name in ("mse", "rmse", "nrmse", "mae", "nmae", "pfc", "scaled_error")
        },
        "inference.r_model": {"RModel": "inference.backends.r.RModel"},
        "inference.r_tables": {"RTables": "inference.backends.r_tables.RTables"},
        "r.formula": {"Formula": "formula.parser.Formula", "Token": "formula.tokens.Token"},
    }
)


def resolve_stored_name(module_name: str, name: str) -> Any:
    """Return the object that a pickle names. This is the ``__getattr__`` of its former module."""
    path = _STORED_NAMES[module_name.partition(".")[2]].get(name)
    if path is None:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return resolve_name(f"{__package__}.{path}")


class MovedModuleFinder(MetaPathFinder, Loader):
    """Imports the removed modules in `_STORED_NAMES`, as ``pickle.load`` does to find a class."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _separator, path = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and path in _STORED_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(resolve_stored_name, module.__name__)


class RenamedFields:
    """A mixin that unpickles fields stored under the keys of `stored_field_names`."""

    stored_field_names: ClassVar[frozendict[str, str]] = frozendict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({self.stored_field_names.get(k, k): v for k, v in state.items()})


def new(public_name: str) -> Any:
    """Return an empty instance of a public class, such as "Imputation"."""
    return object.__new__(getattr(import_module("pybridge_impute"), public_name))


def new_note(text: str) -> Any:
    """Return a note with default fields."""
    return import_module("pybridge_impute").Note(text)


def new_imputer(method: str) -> Any:
    """Return an empty imputer for a method's name."""
    if method in _WRAPPERS:
        wrappers = import_module("pybridge_impute.core.wrappers")
        return object.__new__(getattr(wrappers, _WRAPPERS[method]))
    return object.__new__(type(import_module("pybridge_impute").make_imputer(method)))
