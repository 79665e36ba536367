"""Checks of parameter values, keyword names and estimated run time."""

import os
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, wraps
from inspect import Parameter, signature
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from ..errors import LimitError, ParameterError
from . import progress
from .formatting import format_suggestion
from .progress import show_progress

_HOURS_VARIABLE, _DEFAULT_HOURS = "PYBRIDGE_IMPUTE_HOURS", "2"


def check_count(name: str, value: object, low: int = 1, high: int = 1_000_000) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ParameterError(f"{name} must be an integer from {low} to {high:,}, not {value!r}.")


def check_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ParameterError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ParameterError(f"{name} cannot be {value!r}. {format_suggestion(value, choices)}")


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise ParameterError(f"{name} must be True or False, not {value!r}.")


def check_keys(name: str, mapping: object, valid_keys: Collection[str]) -> None:
    """Raise if `mapping` has a key outside `valid_keys`, which R's ``...`` would ignore."""
    if mapping is not None and not isinstance(mapping, Mapping):
        raise ParameterError(f"{name} must be a dict, not {mapping!r}.")
    for key in mapping or ():
        if key not in valid_keys:
            raise ParameterError(
                f"{name} has no option {key!r}. {format_suggestion(key, valid_keys)}"
            )


def check_duration(description: str, seconds: float, hint: str) -> None:
    """Raise `LimitError` if `seconds` exceeds the limit, or else show it as the time estimate.

    Each method estimates `seconds` from the table's shape, with rates measured on one core and
    rounded down. The estimates are accurate to a factor of about three.
    """
    if activity := progress.get_current_activity():
        activity.expected = seconds
    setting = os.environ.get(_HOURS_VARIABLE) or _DEFAULT_HOURS
    try:
        limit = float(setting)
    except ValueError:
        raise ParameterError(
            f"{_HOURS_VARIABLE} must be a number of hours, not {setting!r}."
        ) from None
    if (hours := seconds / 3600) > limit:
        raise LimitError(
            f"{description} would take roughly {hours:,.1f} hours of processor time, and the "
            f"limit is {limit:g}. {hint} To run it anyway, set the environment variable "
            f"{_HOURS_VARIABLE} to inf."
        )


class _UnknownKeywordError(ParameterError, TypeError):
    pass


def check_keywords(
    callable_name: str, keywords: Iterable[str], valid_keywords: Collection[str]
) -> None:
    """Raise for the first keyword in `keywords` that is not in `valid_keywords`."""
    for name in keywords:
        if name not in valid_keywords:
            raise _UnknownKeywordError(
                f"{callable_name} has no parameter {name!r}. "
                f"{format_suggestion(name, valid_keywords)}"
            )


def add_keyword_suggestions[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a public function to suggest a match for an unknown keyword, and show progress."""

    @wraps(function)
    def call_checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        check_keywords(function.__name__, kwargs, _get_keywords(function) or kwargs)
        with show_progress(function.__name__):
            return function(*args, **kwargs)

    return call_checked


class SuggestsKeywords:
    """A mixin whose constructor suggests the closest match for an unknown keyword."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        check_keywords(cls.__name__, kwargs, _get_keywords(cls.__init__) or kwargs)
        return super().__new__(cls)


@cache
def _get_keywords(function: Callable[..., Any]) -> list[str] | None:
    """Return the keywords that a function takes, or None if it takes any."""
    parameters = signature(function, annotation_format=Format.FORWARDREF).parameters
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    return [name for name in parameters if name not in ("self", "cls")]
