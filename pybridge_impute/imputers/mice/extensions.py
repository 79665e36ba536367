"""The ``mice.impute.*`` functions of other R packages: their lookup and their arguments."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.formatting import format_list, format_suggestion
from ...core.r_imputers import TwoEngineImputer, to_r_argument
from ...core.task import Job
from ...errors import DataError, ParameterError
from ...r.environments import REnvironment, create_r_environment, resolve_runtime
from ...r.runtime import Runtime
from ...r.session import call_r
from ...r.to_r import Attributed, to_string_array
from .methods import METHODS, get_method, is_extension, is_model
from .versions import Version, get_behavior

# Arguments of mice() and of the R scripts. A method's argument of the same name goes in blots.
RESERVED_ARGUMENTS = frozenset(
    """blocks blots characters correct corrections data donors formulas m maxit method post
    predictorMatrix printFlag run seed start visitSequence where""".split()  # noqa: SIM905
)
# Arguments of miceadds whose values are always columns, and those whose values never are.
_COLUMN_ARGUMENTS = frozenset(
    ["cluster_var", "group", "levels_id", "random_slopes", "variables_levels"]
)
_LITERAL_ARGUMENTS = frozenset(["imputationFunction", "method", "model", "pls.impMethod"])


class _Definition(NamedTuple):
    package: str
    arguments: tuple[str, ...]
    is_joint: bool


def _find_definitions(imputer: TwoEngineImputer, methods: Iterable[Any]) -> dict[str, _Definition]:
    """Look up those of `methods` that are not mice's own. A known package is installed."""
    names = sorted({name.strip() for name in methods if is_model(name)})
    definitions = {}
    for name in filter(is_extension, names):
        hint = "" if name in METHODS else f" ({format_suggestion(name, METHODS).rstrip('.')})"
        imputer.require_r_engine(f"the method {name!r}{hint}")
        packages = imputer.get_r_environment()
        environment = None if packages is None else create_r_environment(packages)
        definitions[name] = _query_definition(name, environment, resolve_runtime(environment))
    return definitions


@cache
def _query_definition(name: str, environment: REnvironment | None, _: Runtime) -> _Definition:
    arguments = {"method": name, "package": get_method(name).package}
    reply = call_r("mice_methods", "describe_method", arguments, r_environment=environment)
    match list(reply["packages"]):
        case [package]:
            return _Definition(package, tuple(reply["arguments"]), bool(reply["is_joint"][0]))
        case []:
            raise ParameterError(
                f"method cannot be {name!r}. {format_suggestion(name, METHODS)} If an R package "
                f"has mice.impute.{name}, install it with pbi.setup or add it to r_environment."
            )
        case packages:
            raise ParameterError(
                f"The R packages {format_list(packages)} all define the method {name!r}. Pass an "
                "r_environment that has mice and one of them."
            )


def find_extension_packages(imputer: TwoEngineImputer, methods: Iterable[Any]) -> list[str]:
    """Return the R packages other than mice that define `methods`."""
    return sorted(
        {item.package for item in _find_definitions(imputer, methods).values()} - {"mice"}
    )


def find_joint_methods(imputer: TwoEngineImputer, methods: Iterable[Any]) -> frozenset[str]:
    """Return those of `methods` outside `METHODS` that impute a whole block."""
    definitions = _find_definitions(imputer, (name for name in methods if name not in METHODS))
    return frozenset(name for name, item in definitions.items() if item.is_joint)


def list_arguments(imputer: TwoEngineImputer, methods: Iterable[Any]) -> list[str]:
    """Return the names of the arguments of those of `methods` that are not mice's own."""
    definitions = _find_definitions(imputer, methods).values()
    return sorted({name for item in definitions for name in item.arguments})


def list_dependencies(
    methods: Iterable[Any], version: Version, argument_groups: Iterable[Mapping[str, Any]]
) -> list[str]:
    """Return the R packages, other than mice's imports, that the known `methods` need."""
    names = set(filter(is_model, methods))
    records = [get_method(name) for name in names]
    packages = {package for method in records for package in (method.package, method.dependency)}
    if "rf" in names:
        chosen = {str(group["rfPackage"]) for group in argument_groups if "rfPackage" in group}
        default = "ranger" if get_behavior(version).uses_ranger else "randomForest"
        packages |= (chosen & {"ranger", "randomForest", "literanger"}) or {default}
    return sorted(packages - {"", "mice"})


def find_argument_columns(
    labels: tuple[Hashable, ...], argument_groups: Iterable[Mapping[str, Any]]
) -> list[int]:
    """Return the positions of the columns that arguments such as ``levels_id`` name."""

    def list_leaves(value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from list_leaves(item)
        elif np.isscalar(value):
            yield value

    values = [group.get(name) for group in argument_groups for name in _COLUMN_ARGUMENTS]
    names = set(list_leaves(values))
    return [position for position, label in enumerate(labels) if label in names]


def get_r_name(job: Job, label: Hashable, option: str) -> str:
    """Return the R name of a column that `option` requires."""
    if not (indices := job.find([label], option)):
        raise DataError(f"{option} requires column {label!r}, which is excluded from the model.")
    return job.table.columns[indices[0]].r_name


def convert_extension_argument(job: Job, name: str, value: Any) -> object:
    """Convert the argument `name` for R, with R's names in place of the labels of columns."""

    def convert(item: Any, *, is_key: bool = False) -> Any:
        if isinstance(item, Mapping):
            return {convert(key, is_key=True): convert(entry) for key, entry in item.items()}
        if isinstance(item, np.ndarray | pd.Series | pd.Index):
            array = np.asarray(item)
            return array if array.dtype.kind in "biuf" else convert(array.tolist())
        if isinstance(item, list | tuple):
            return to_r_argument(list(map(convert, item)))
        if item is None or item == "":
            return item
        may_be_label = is_key or (isinstance(item, str) and name not in _LITERAL_ARGUMENTS)
        if name in _COLUMN_ARGUMENTS or (may_be_label and item in job.labels):
            return get_r_name(job, item, name)
        # A method can paste text into a formula, which R would evaluate.
        if isinstance(item, str) and not re.fullmatch(r"[\w.]+", item):
            raise ParameterError(
                f"{name} has the text {item!r}. Text for another package's method must be the "
                "name of a column or a single word, not R code."
            )
        return item

    if name == "variables_levels" and isinstance(value, Mapping):
        levels = {column.r_name: "" for column in job.table.columns} | convert(value)
        return Attributed(to_string_array(levels.values()), {"names": to_string_array(levels)})
    return convert(value)
