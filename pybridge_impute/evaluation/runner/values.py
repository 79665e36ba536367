"""Digests of every value that the user's code reads, by variable name.

`Fingerprint` covers only what is identical under any version of a library. These digests also
cover the internal state of libraries' objects, so they are comparable only under equal versions.
"""

import io
import logging
import os
import pickle
import random
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, MappingView
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copyreg import dispatch_table
from types import BuiltinFunctionType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ...core.result import Imputation
from .digest import DATA_TYPES, Node, compute_digest
from .fingerprint import Fingerprint, describe_code, iterate_code

# Code with one of these names may look up a variable by a string.
_LOOKUP_NAMES = frozenset({"eval", "exec", "getattr", "globals", "query", "vars"})
_ENVIRONMENT_NAMES = frozenset({"environ", "getenv"})
# These hold no input of a task.
_RESOURCES = (io.IOBase, logging.Logger, type(threading.Lock()), type(threading.RLock()))
# Every process seeds these differently, and objects such as scipy's distributions refer to them.
_GLOBAL_GENERATORS = (vars(np.random.mtrand)["_rand"], vars(random)["_inst"])
_INTERNAL_PREFIXES = ("__", "_abc_", "_sklearn")


class ValueFingerprint(Fingerprint):
    """Digests of the globals, closure variables and attributes that the inputs' code reads.

    Attributes
    ----------
    values : dict
        A digest for each variable name, over all variables of that name.
    opaque : list of str
        The variables that hold an object whose state cannot be read, such as a database connection.
    """

    def __init__(self, inputs: Mapping[str, object]) -> None:
        self._digests: defaultdict[str, list[str]] = defaultdict(list)
        self._variables: list[str] = []  # The chain of variables that leads to the current value.
        self._names: set[str] = set()
        self._modules: list[ModuleType] = []
        self.opaque: list[str] = []
        super().__init__(inputs)
        self._add_module_attributes()
        self.values = {
            name: compute_digest(parts, describe_code) for name, parts in self._digests.items()
        }

    def _add_value(self, name: str, value: object) -> None:
        with self._enter_variable(name):
            self._digests[name].append(compute_digest(value, self._describe))

    @contextmanager
    def _enter_variable(self, name: str) -> Iterator[None]:
        self._variables.append(name)
        yield
        self._variables.pop()

    def _add_module_attributes(self) -> None:
        """Add what any reached code names of the user's modules, however those were reached."""
        added: set[tuple[str, str]] = set()
        while pending := [
            (module, name)
            for module in self._modules
            for name in sorted(self._names & vars(module).keys())
            if (module.__name__, name) not in added and not name.startswith("__")
        ]:
            for module, name in pending:
                added.add((module.__name__, name))
                self._add_value(f"{module.__name__}.{name}", vars(module)[name])

    def _describe(self, value: Any) -> Node | None:
        if isinstance(value, _RESOURCES) or any(value is rng for rng in _GLOBAL_GENERATORS):
            return Node("resource", [])
        if isinstance(value, ModuleType):
            if self.is_user_module(value.__name__) and value not in self._modules:
                self._modules.append(value)
        elif isinstance(value, BuiltinFunctionType):
            return Node("method", [value.__name__, value.__self__])
        elif not isinstance(value, type) and hasattr(type(value), "get_params"):
            self._add_fitted_state(value)
        elif isinstance(value, tuple | list | dict | set) and self.is_user_module(
            type(value).__module__
        ):
            items = set(value) if isinstance(value, set) else list(value)
            entries = list(value.values()) if isinstance(value, dict) else None
            return Node("subclass", [type(value), value.__getstate__(), items, entries])
        if node := _describe_container(value) or super()._describe(value):
            return node
        return None if isinstance(value, DATA_TYPES) else self._describe_library_object(value)

    def _add_fitted_state(self, estimator: object) -> None:
        """Add the fitted attributes of a variable's estimator. An input is cloned instead."""
        if self._variables:
            for name, value in sorted(getattr(estimator, "__dict__", {}).items()):
                if name.endswith("_") or name.startswith(("_fit", "_y")):
                    self._add_value(f"{self._variables[-1]}.{name}", value)

    def _describe_library_object(self, value: Any) -> Node | None:
        if isinstance(value, Mapping | frozenset):
            return None
        value_type = type(value)
        try:
            if value_type.__module__.partition(".")[0] not in sys.stdlib_module_names:
                # This rejects an object that holds a resource, such as a progress bar.
                _DataPickler(io.BytesIO()).dump(value)
            reducer = dispatch_table.get(value_type)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # The type's own __reduce__ may raise any error.
            if self._variables and self._variables[-1] not in self.opaque:
                self.opaque.append(self._variables[-1])
            return Node("opaque", [value_type.__name__])
        if isinstance(reduced, str):
            return Node("singleton", [reduced])
        items = [list(iterator or ()) for iterator in reduced[3:5]]
        return Node("object", [*reduced[:3], *items])

    def _describe_class(self, value_type: type) -> Node:
        if self.is_user_module(value_type.__module__):
            for name, member in sorted(vars(value_type).items()):
                if not name.startswith(_INTERNAL_PREFIXES) and not hasattr(member, "__get__"):
                    self._add_value(f"{value_type.__name__}.{name}", member)
        return super()._describe_class(value_type)

    def _describe_function(self, function: FunctionType) -> Node:
        scope, closure = function.__globals__, _get_closure(function)
        if not self.is_user_module(scope.get("__name__")):
            return Node("function", [function.__name__, list(closure.values())])
        codes = list(iterate_code(function.__code__))
        names = {name for code in codes for name in code.co_names}
        strings = [c for code in codes for c in code.co_consts if isinstance(c, str)]
        variables = self.get_globals(function, list(closure.values())) | closure
        if names & _LOOKUP_NAMES:
            words = {word for text in strings for word in re.findall(r"\w+", text)}
            variables |= {word: scope[word] for word in sorted(words) if word in scope}
            self._names |= words
        if names & _ENVIRONMENT_NAMES:
            keys = filter(str.isidentifier, strings)
            variables |= {f"os.environ[{key!r}]": os.environ.get(key) for key in keys}
        self._names |= names
        attributes = {"__defaults__": function.__defaults__, **(function.__kwdefaults__ or {})}
        for name, value in (attributes | vars(function)).items():
            variables[f"{function.__name__}.{name}"] = value
        for name, value in variables.items():
            if value is not os.environ:
                self._add_value(name, value)
        return Node("function", [describe_code(function.__code__)])

    def _can_affect_results(self, value: object) -> bool:
        return True


class _DataPickler(pickle.Pickler):
    """A pickler that skips code, which need not be importable here."""

    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, FunctionType | type | ModuleType) else None


def _get_closure(function: FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            closure[name] = cell.cell_contents
    return closure


def _describe_container(value: Any) -> Node | None:
    """Describe a container whose pickle is missing, incomplete, or changed by a mere read."""
    parts: list[Any]
    match value:
        case np.ma.MaskedArray():
            parts = [value.data, np.ma.getmaskarray(value)]
        case np.ndarray() if value.dtype.hasobject or value.dtype.names:
            parts = [value.shape, value.tolist()]
        case pd.api.extensions.ExtensionArray():
            parts = [pd.DataFrame({"values": value})]
        case Imputation():
            parts = [value.data, *map(value.frame, range(value.m))]
        case sparse.sparray() | sparse.spmatrix():
            entries = sparse.coo_array(value, copy=True)
            entries.sum_duplicates()
            parts = [entries.shape, entries.coords, entries.data]
        case tuple() if hasattr(value, "_fields"):
            parts = [value._fields, list(value)]
        case defaultdict():
            parts = [value.default_factory, dict(value)]
        case MappingView():
            parts = list(value)  # type: ignore[call-overload]
        case memoryview():
            parts = [value.tobytes()]
        case ContextVar():
            parts = []
            with suppress(LookupError):  # It has neither a value nor a default.
                parts.append(value.get())
        case threading.local():
            parts = [value.__dict__]
        case GeneratorType():
            frame = value.gi_frame
            parts = [value.gi_code, frame and [frame.f_lasti, dict(frame.f_locals)]]
        case _:
            return describe_code(value)
    return Node(type(value).__name__, parts)
