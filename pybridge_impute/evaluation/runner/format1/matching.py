"""Matching a call to the digest of format 1, and converting its manifest and results."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from ....core.estimator import Imputer
from ....data.arrays import Mask
from ....data.encode import encode_column, encode_like
from ....data.frames import get_column_positions
from ....data.roles import find_inapplicable_rows
from ....data.table import Column, Table
from ....formula.parser import Formula
from ..digest import DATA_TYPES, Node, compute_digest
from ..fingerprint import describe_code, get_class_name, get_set_parameters
from .columns import ROLES, find_compared_columns, screen_columns

DIGEST_MISMATCH_HINT = (
    "Format 1 cannot distinguish those from an upgrade of Python, pandas or scikit-learn; if you "
    'are sure that the call is the same, set "digest" to null in its run.json'
)
_DETERMINISTIC_METHODS = ("mean", "norm.predict")


def _map_to_none(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


_SHARED = dict.fromkeys([*ROLES, "random_state"]) | {"add_indicator": False}
_IN_R = _map_to_none("r_args timeout") | {"verbatim": False}
_ENGINES = _IN_R | {"engine": "r"}
_SERIES = _map_to_none("group time") | {"ends": "leave"}
_NORMAL = {"max_iter": 1000, "ridge": None, "tol": 1e-5}
_SKLEARN_TREE = {"max_depth": None, "min_samples_leaf": 5}
# Each imputer's own parameters, with their defaults.
# fmt: off
PARAMETERS: dict[str, dict[str, Any]] = {
    "Mice": _ENGINES | _map_to_none("blocks blots method predictor_matrix visit_sequence where") | {
        "default_method": ("pmm", "logreg", "polyreg", "polr"), "donors": 5, "m": 5, "maxit": 5,
        "quickpred": False, "use_matcher": False,
    },
    "VimKNN": _ENGINES | _map_to_none("dist_var variable weights") | {
        "cat_fun": "maxCat", "k": 5, "method_stand": "range", "num_fun": "median",
        "use_imputed_dist": True, "weight_dist": False,
    },
    "MissForest": _ENGINES | _map_to_none("mtry nodesize") | {
        "backend": "ranger", "decreasing": False, "maxiter": 10, "ntree": 100, "replace": True,
    },
    "Tree": _IN_R | {"cp": 0.01, "maxdepth": 30, "minbucket": None, "minsplit": 20},
    "KNN": {"n_neighbors": 5, "scale": False, "weights": "uniform"},
    "Iterative": {
        "initial_strategy": "mean", "max_iter": 10, "n_nearest_features": None, "tol": 0.001,
    },
    "HotDeck": _map_to_none("by donors"),
    "EM": _NORMAL, "MVN": _NORMAL | {"m": 5, "steps": None},
    "LOCF": _SERIES, "NOCB": _SERIES, "Interpolate": _SERIES,
    "WeightedKNN": {"k": 10, "meth": "weighAvg", "scale": True},
    "SklearnTree": _SKLEARN_TREE,
    "SklearnForest": _SKLEARN_TREE | {"max_features": "sqrt", "n_estimators": 100},
    "RImputer": _map_to_none("code r_args timeout") | {"m": 1},
}
# fmt: on


def matches_manifest(
    manifest: Mapping[str, Any], inputs: Mapping[str, Any], tasks: Sequence[Any]
) -> bool:
    """Return whether release 0.1.0 would have computed this manifest's digest for the call."""
    if manifest.get("digest", "") is None:
        return True
    if manifest["function"] == "compare":
        shared = _describe_comparison(inputs, manifest["settings"])
        tasks = [Node("Task", list(task)) for task in tasks]
    else:
        shared = (
            _describe_bootstrap if manifest["function"] == "bootstrap" else _describe_validation
        )(inputs)
    return compute_digest([shared, tasks], _describe) == manifest.get("digest")


def _describe_comparison(inputs: Mapping[str, Any], settings: Mapping[str, Any]) -> Node:
    frame, outcome = inputs["data"], inputs["outcome"]
    prediction = analysis = None
    if outcome is not None:
        from sklearn.linear_model import LogisticRegression

        classes, column = encode_column(frame[outcome], 0, categorical=True)
        models = inputs["classifiers"]
        if models is None:
            models = LogisticRegression(max_iter=1000)
        if isinstance(models, Mapping):
            models = list(models.values())
        models = models if isinstance(models, list | tuple) else [models]
        classifiers = dict(zip(settings["classifiers"], map(clone, models), strict=True))
        test, test_classes = inputs["test"], None
        if test is not None:
            test = test.loc[test[outcome].notna().to_numpy(), list(frame.columns)]
            test_classes = encode_like(test[outcome], column)
        prediction = Node("Prediction", [classes, classifiers, inputs["folds"], test, test_classes])
    if inputs["analysis"] is not None:
        options = [inputs["analysis_args"] or {}, inputs["resample"], inputs["truth"]]
        analysis = Node("Analysis", [inputs["analysis"], *options])
    parts = [
        Node("Candidates", [frame, *find_compared_columns(inputs)]),
        inputs["columns"],
        Node("Roles", [inputs[role] for role in ROLES]),
        outcome,
        dict(zip(settings["methods"], inputs["methods"], strict=True)),
        [Node("Masking", list(masking)) for masking in inputs["masks"]],
        [Node("Seeds", list(seeds)) for seeds in inputs["seeds"]],
        settings["imputations"] == "pooled",
    ]
    return Node("Plan", [*parts, prediction, analysis])


@dataclass(frozen=True, eq=False)
class _Sample:
    """The rows and the imputer that were resampled. `changes` are to the imputer's parameters."""

    frame: pd.DataFrame
    imputer: Imputer
    columns: tuple[Column, ...]
    inapplicable: dict[Hashable, Mask]
    dropped_row_count: int
    changes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, imputer: Imputer, outcomes: list[int]) -> _Sample:
        has_outcome = frame.iloc[:, outcomes].notna().all(axis=1).to_numpy()
        never_impute, not_predictors = (
            get_column_positions(frame.columns, getattr(imputer, r), r) for r in ROLES[:2]
        )
        columns = screen_columns(frame, never_impute, not_predictors, imputer.categorical)[
            0
        ].columns
        rules = find_inapplicable_rows(frame, imputer.not_applicable)
        changes: dict[str, Any] = {"not_applicable": None, "random_state": None}
        if (estimator := imputer.parameters().get("estimator")) is not None:
            seeds = [k for k in estimator.get_params() if k.rpartition("__")[2] == "random_state"]
            changes["estimator"] = clone(estimator).set_params(**dict.fromkeys(seeds))
        masks: dict[Hashable, Mask] = {
            frame.columns[position]: rows[has_outcome] for position, rows in rules.items()
        }
        rows = frame[has_outcome].reset_index(drop=True)
        unusable = sorted(set(range(frame.shape[1])) - {column.position for column in columns})
        factors = [column.position for column in columns if column.kind == "nominal"]
        sample = cls(rows, imputer, columns, masks, int((~has_outcome).sum()), changes)
        return sample.add_roles(never_impute=unusable, not_predictors=unusable, categorical=factors)

    def get_role_positions(self, name: str) -> list[int]:
        return get_column_positions(
            self.frame.columns, self.changes.get(name, getattr(self.imputer, name)), name
        )

    def add_roles(self, **roles: Iterable[int]) -> _Sample:
        changes = {
            name: [
                self.frame.columns[p]
                for p in dict.fromkeys([*self.get_role_positions(name), *added_positions])
            ]
            or None
            for name, added_positions in roles.items()
        }
        return replace(self, changes=self.changes | changes)

    def to_node(self) -> Node:
        imputer = _describe_imputer(self.imputer, self.changes)
        return Node(
            "Sample", [self.frame, imputer, self.columns, self.inapplicable, self.dropped_row_count]
        )


def _describe_bootstrap(inputs: Mapping[str, Any]) -> Node:
    frame, imputer, analysis = inputs["data"], inputs["method"], inputs["analysis"]
    if inputs["outcome"] is None and isinstance(analysis, str):
        outcomes = Formula(analysis.partition("~")[0] + "~ 1", list(frame.columns)).response
    else:
        outcomes = get_column_positions(frame.columns, inputs["outcome"], "outcome")
    options = imputer.parameters()
    is_deterministic = (
        isinstance(options.get("method"), str) and options["method"] in _DETERMINISTIC_METHODS
    )
    is_stochastic = (
        imputer.name in ("mice", "mvn", "stochastic_regression") or imputer.imputations > 1
    )
    if is_stochastic and not is_deterministic:
        never_impute = get_column_positions(frame.columns, imputer.never_impute, "never_impute")
        sample = _Sample.from_frame(
            frame, imputer, [position for position in outcomes if position in never_impute]
        )
    else:
        classes = get_column_positions(frame.columns, options.get("by"), "by")
        excluded_outcomes = [position for position in outcomes if position not in classes]
        sample = _Sample.from_frame(frame, imputer, outcomes).add_roles(
            not_predictors=excluded_outcomes
        )
    model = tuple(inputs[name] for name in ("analysis", "model", "family", "link"))
    return Node("_Study", [sample.to_node(), model, tuple(inputs["terms"])])


def _describe_validation(inputs: Mapping[str, Any]) -> Node:
    labels = inputs["data"].columns
    (target,) = get_column_positions(labels, [inputs["outcome"]], "outcome")
    sample = _Sample.from_frame(inputs["data"], inputs["method"], [target])
    codes, column = encode_column(sample.frame.iloc[:, target], 0, categorical=True)
    positive = inputs["positive"]
    y = (codes == (codes.max() if positive is None else column.levels.index(positive))) * 1.0
    usable = {column.position: column for column in sample.columns}
    auxiliary, predictor_positions = (
        get_column_positions(labels, inputs[k], k) for k in ("auxiliary", "predictors")
    )
    if inputs["predictors"] is None:
        predictor_positions = [
            p
            for p in usable
            if p not in (target, *sample.get_role_positions("not_predictors"), *auxiliary)
        ]
    used = [labels[position] for position in (*predictor_positions, *auxiliary)]
    ignored = [*sorted(set(range(len(labels))).difference(predictor_positions, auxiliary)), target]
    masked_frame = sample.frame.copy()
    masked_frame.isetitem(target, np.full(len(masked_frame), np.nan))
    rules = {label: sample.inapplicable[label] for label in used if label in sample.inapplicable}
    sample = replace(sample, frame=masked_frame, inapplicable=rules)
    sample = sample.add_roles(never_impute=ignored, not_predictors=ignored)
    predictors = tuple(usable.get(position) for position in predictor_positions)
    return Node("Recipe", [sample.to_node(), y, predictors, inputs["classifier"]])


def _describe_imputer(imputer: Imputer, changes: Mapping[str, Any]) -> Node:
    name = get_class_name(type(imputer))
    parameters = _SHARED | PARAMETERS.get(name, {}) | get_set_parameters(imputer) | dict(changes)
    if parameters.get("engine") == "auto":
        parameters["engine"] = "r"  # The default then.
    parameters.pop(
        "real_values", None
    )  # It disables a check of later releases, and changes no result.
    return Node(name, [dict(sorted(parameters.items()))])


def _describe(value: Any) -> Node | None:
    kind = type(value).__name__
    if isinstance(value, Imputer):
        return _describe_imputer(value, {})
    if isinstance(value, Table):
        return Node("Table", [value.values, value.columns])
    if isinstance(value, Column):
        return Node("Column", [value.label, value.position, value.kind, value.levels])
    if isinstance(value, FunctionType):
        return Node(kind, _describe_function(value))
    if isinstance(value, type | ModuleType | BuiltinFunctionType | np.ufunc):
        return Node(kind, [getattr(value, "__module__", None), value.__name__])
    if hasattr(type(value), "get_params"):
        return Node(kind, [value.get_params(deep=False)])
    return describe_code(value)


def _describe_function(function: FunctionType) -> list[Any]:
    code, scope = function.__code__, function.__globals__
    used = [scope[name] for name in _list_code_names(code) if name in scope]
    return [
        code,
        function.__defaults__,
        function.__kwdefaults__,
        [cell.cell_contents for cell in function.__closure__ or ()],
        [item for item in used if isinstance(item, DATA_TYPES) or hasattr(item, "get_params")],
        [item for item in used if isinstance(item, FunctionType) and item.__globals__ is scope],
    ]


def _list_code_names(code: CodeType) -> list[str]:
    inner = (
        name for c in code.co_consts if isinstance(c, CodeType) for name in _list_code_names(c)
    )
    return [*code.co_names, *inner]
