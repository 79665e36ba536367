"""All uses of other libraries' private names. tests/test_compat.py fails if one is removed."""

import sys
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Indices = NDArray[np.intp]

# Options of numba.njit that disable reference counting. Such code cannot allocate arrays.
WITHOUT_REFERENCE_COUNTS = {"_nrt": False}


def disable_worker_restarts() -> None:
    """Stop loky from restarting this worker and its R process after 300 MB of memory growth."""
    from joblib.externals.loky import process_executor

    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize


def exclude_sibling_dummies(imputer: Any, source: _Indices) -> None:
    """Stop an ``IterativeImputer`` from predicting a dummy by the others of the same `source`.

    They add up to 1, so each would keep its starting value, and every missing category would get
    the mode. scikit-learn has no public way to choose a column's predictors.
    """
    imputer._get_neighbor_feat_idx = partial(_select_predictors_from_other_columns, imputer, source)


def _select_predictors_from_other_columns(
    imputer: Any, source: _Indices, column_count: int, target: int, *args: Any
) -> _Indices:
    neighbors: _Indices = type(imputer)._get_neighbor_feat_idx(imputer, column_count, target, *args)
    is_other = source != source[target]
    choices = neighbors[is_other[neighbors]], np.flatnonzero(is_other), neighbors
    return next(choice for choice in choices if len(choice))


def get_output_container(transformer: object) -> str:
    """Return the output container configured by ``set_output`` or scikit-learn's settings."""
    from sklearn.utils._set_output import _get_output_config

    return str(_get_output_config("transform", transformer)["dense"])


def adapt_tree_class(cls: Any) -> Any:
    """Return a class that unpickles as `cls` does, and accepts trees of scikit-learn before 1.10.

    Those lack the fields for categorical splits. Other classes are returned unchanged.
    """
    from sklearn.ensemble._forest import BaseForest
    from sklearn.tree import BaseDecisionTree
    from sklearn.tree._tree import Tree

    if cls is Tree:
        methods = {"__new__": _create_tree, "__setstate__": _set_tree_state}
        return type(cls.__name__, (cls,), methods)
    if isinstance(cls, type) and issubclass(cls, BaseDecisionTree | BaseForest):
        return type(cls.__name__, (cls,), {"__setstate__": _set_estimator_state})
    return cls


def _create_tree(
    cls: Any, feature_count: int, class_counts: _Indices, output_count: int, *args: _Indices
) -> Any:
    category_counts = args[0] if args else np.full(feature_count, -1, np.intp)
    return cls.__base__.__new__(cls, feature_count, class_counts, output_count, category_counts)


def _set_tree_state(tree: Any, state: dict[str, Any]) -> None:
    from sklearn.tree._tree import NODE_DTYPE, TREE_LEAF, Tree

    nodes = np.zeros(len(state["nodes"]), NODE_DTYPE)
    nodes["split_kind"] = np.where(state["nodes"]["left_child"] == TREE_LEAF, -1, 0)  # 0: numeric.
    for name in state["nodes"].dtype.names:
        nodes[name] = state["nodes"][name]
    Tree.__setstate__(tree, state | {"nodes": nodes})


def _set_estimator_state(estimator: Any, state: dict[str, Any]) -> None:
    names = ["categorical_features"]
    if "n_outputs_" in state:  # It is fitted.
        names += ["is_categorical_", "_categorical_counts", "_categorical_encoder", "_preprocessor"]
    estimator.__class__ = type(estimator).__base__
    estimator.__setstate__(dict.fromkeys(names) | state)


def get_statsmodels_results(fit: Any) -> Any:
    """Return the results object inside statsmodels' wrapper `fit`."""
    return fit._results
