"""The method names. Separate from the registry, so that listing them needs no slow imports."""

from collections.abc import Collection
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from ..errors import ParameterError

ENTRY_POINT_GROUP = "pybridge_impute.methods"

# The public class name of each method. Classes load on demand, because some are slow to import.
BUILTIN_METHODS = {
    "mice": "Mice",
    "smcfcs": "SMCFCS",
    "vim_knn": "VimKNN",
    "vim_hotdeck": "VimHotdeck",
    "vim_irmi": "VimIRMI",
    "missforest": "MissForest",
    "amelia": "Amelia",
    "areg_impute": "AregImpute",
    "boosted": "Boosted",
    "tree": "Tree",
    "mean": "Mean",
    "median": "Median",
    "mode": "Mode",
    "knn": "KNN",
    "iterative": "Iterative",
    "hot_deck": "HotDeck",
    "em": "EM",
    "mvn": "MVN",
    "regression": "Regression",
    "stochastic_regression": "StochasticRegression",
    "locf": "LOCF",
    "nocb": "NOCB",
    "interpolate": "Interpolate",
    "reference_based": "ReferenceBased",
    "weighted_knn": "WeightedKNN",
    "sklearn_tree": "SklearnTree",
    "sklearn_forest": "SklearnForest",
}
REGISTERED_METHODS: dict[str, object] = {}
# For each key of `Imputation.state` that holds resumable chains, the method that resumes them.
_RESUMABLE_STATE_KEYS = frozendict(chains="mice", blocks="mice")


def get_builtin_class(name: str) -> Any:
    """Return the class of a built-in method."""
    return getattr(import_module("..", __package__), BUILTIN_METHODS[name])


def get_resumable_class(state_keys: Collection[str]) -> Any:
    """Return the imputer class whose ``resume`` continues a state with these keys."""
    for key, name in _RESUMABLE_STATE_KEYS.items():
        if key in state_keys:
            return get_builtin_class(name)
    raise ParameterError(
        "There are no chains to extend: extend requires a result of mice that imputed at least "
        "one value without by, before any assign, filter or concat. Extend first, or impute with a "
        "higher maxit."
    )


def list_method_names() -> list[str]:
    """Return the built-in and registered method names, and those of installed entry points."""
    entry_point_names = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*BUILTIN_METHODS, *REGISTERED_METHODS, *entry_point_names]))
