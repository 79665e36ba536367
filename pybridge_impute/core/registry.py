"""Resolution of a method's name, class, estimator or function to an `Imputer`."""

from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from ..common.checks import check_keywords
from ..common.formatting import format_suggestion
from ..errors import ParameterError
from .estimator import Imputer
from .method_names import (
    BUILTIN_METHODS,
    ENTRY_POINT_GROUP,
    REGISTERED_METHODS,
    get_builtin_class,
    list_method_names,
)
from .result import Imputation
lazy from .wrappers import Function, Wrapped


def register(name: str, method: object) -> None:
    """Register a method under a name that is accepted wherever a built-in name is.

    For the command line, a package also lists it under the entry points
    ``pybridge_impute.methods``.

    Parameters
    ----------
    name : str
        Letters, digits and underscores. Built-in names are reserved.
    method : class, estimator or function
        A subclass of `Imputer` or `RMethod`, or anything else that `make_imputer` takes.

    Examples
    --------
    >>> import numpy as np
    >>> import pybridge_impute as pbi
    >>> class Lowest(pbi.Imputer):
    ...     def fill(self, job, stream):
    ...         values = job.table.values
    ...         return pbi.Fill.of(job, np.where(np.isnan(values), np.nanmin(values, 0), values))
    >>> pbi.register("lowest", Lowest)
    >>> pbi.impute([[2, 7], [3, None], [None, 5]], "lowest").complete().tolist()
    [[2.0, 7.0], [3.0, 5.0], [2.0, 5.0]]
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise ParameterError(f"name must consist of letters, digits and underscores; got {name!r}.")
    if name in BUILTIN_METHODS:
        raise ParameterError(f"{name!r} is a built-in method. Choose another name.")
    REGISTERED_METHODS[name] = _resolve_imputer(method).with_parameters(name=name)


def make_imputer(method: object, /, **params: Any) -> Imputer:
    """Return an unfitted scikit-learn estimator for a method.

    Parameters
    ----------
    method : str, estimator or function
        A method's name, one of this package's imputers, any scikit-learn imputer, or a function
        from a DataFrame to its completed copy. An estimator is copied, never changed.
    **params
        The method's parameters.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> pbi.make_imputer("vim_knn", k=3)
    VimKNN(k=3)
    """
    imputer = _resolve_imputer(method)
    if params.keys() - (parameters := imputer.parameters()):  # The label needs a slow repr.
        check_keywords(get_method_label(method), params, parameters)
    return imputer.with_parameters(**params)


def impute(data: Any, method: object = "mice", /, **params: Any) -> Imputation:
    """Impute the missing values of a table.

    Parameters
    ----------
    data : DataFrame or array of shape (n_rows, n_columns)
        It is not changed.
    method : str, estimator or function, default "mice"
        As for `make_imputer`. ``pybridge-impute impute --help`` lists the names.
    **params
        The method's parameters, such as ``random_state``. ``mice`` takes a ``method`` of its own.

    Returns
    -------
    Imputation

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> pbi.impute(air, "mice", method="pmm", m=10, random_state=123)
    Imputation by mice: 44 cells of 153 x 6, m=10, seed 123
    """
    return make_imputer(method, **params).impute(data)


def get_method_label(method: object) -> str:
    """Return a short name for a method, for tables and messages."""
    return (
        method
        if isinstance(method, str)
        else getattr(method, "__name__", None) or " ".join(repr(method).split())
    )


def _resolve_imputer(method: object) -> Imputer:
    if isinstance(method, str):
        method = _find_by_name(method)
    if isinstance(method, type):
        method = method()
    if isinstance(method, Imputer):
        return method
    if hasattr(method, "fit_transform"):
        return Wrapped(estimator=method)
    if callable(method):
        return Function(function=method)
    raise ParameterError(f"method must be a name, an imputer or a function; got {method!r}.")


def _find_by_name(name: str) -> object:
    if name in BUILTIN_METHODS:
        return get_builtin_class(name)
    if name not in REGISTERED_METHODS:
        for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
            # A module registers its own methods as it is imported.
            if not isinstance(loaded := entry.load(), ModuleType):
                register(name, loaded)
    if name not in REGISTERED_METHODS:
        raise ParameterError(
            f"There is no method {name!r}. {format_suggestion(name, list_method_names())} "
            "A method of mice, such as pmm, is passed as impute(data, 'mice', method='pmm')."
        )
    return REGISTERED_METHODS[name]
