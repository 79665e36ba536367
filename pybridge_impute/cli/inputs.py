"""Conversion of command-line options to tables, columns and estimators."""

from argparse import Namespace
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import joblib
import pandas as pd

import pybridge_impute as pbi

from ..common.formatting import format_suggestion
from ..data.frames import get_column_positions
from ..errors import ParameterError
from ..files import ReadOptions, TableFile, read_source
from . import console, syntax
from .parser import CLASSIFIERS


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the options that are not None, so that the API's defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}


def read_data(name: str, options: Namespace) -> tuple[pd.DataFrame, TableFile | None]:
    """Return a file's table and `TableFile`, or one of R's data sets and None."""
    read_options = {field.name: getattr(options, field.name) for field in fields(ReadOptions)}
    read_options = drop_unset(**read_options | {"pad_rows": options.pad_rows or None})
    path, source = Path(name).expanduser(), None
    if path.exists() or not ("::" in name or name.isidentifier()):
        read_options |= {
            key: _parse_codes(read_options[key]) for key in ("na", "zero") if key in read_options
        }
        if options.text:
            read_options["text"] = [
                column for text in options.text for column in syntax.split_items(text)
            ]
        source = read_source(path, **read_options)
        if set(source.missing_tokens) == {"NA"}:  # read_source warns about all other tokens.
            console.print_text(source.describe_missing())
    elif read_options:
        raise ParameterError(f"There is no file {name}, and R's data sets take no reading options.")
    frame = pbi.load_dataset(name) if source is None else source.frame
    if dropped := parse_columns(getattr(options, "drop", None), frame):
        frame = frame.drop(
            columns=frame.columns[get_column_positions(frame.columns, dropped, "--drop")]
        )
    return frame, source


def parse_columns(texts: list[str] | None, frame: pd.DataFrame) -> list[str] | None:
    """Return the names in a repeated option. Each text is a whole name, or else a list."""
    if texts is None:
        return None
    return [
        name for text in texts for name in ([text] if text in frame else syntax.split_items(text))
    ]


def parse_roles(options: Namespace, frame: pd.DataFrame) -> dict[str, Any]:
    """Return the roles, as keywords for an imputer."""
    rules: dict[str, dict[str, list[Any]]] = {}
    for names, condition_column, text in options.not_applicable:
        value = parse_column_value(text, frame, condition_column, "--not-applicable")
        for name in parse_columns([names], frame) or ():
            if set(rules.get(name, ())) - {condition_column}:
                raise ParameterError(
                    f"--not-applicable makes {name!r} depend on two columns. Keep one, or pass a "
                    "function as not_applicable in Python."
                )
            rules.setdefault(name, {}).setdefault(condition_column, []).append(value)
    return drop_unset(
        never_impute=parse_columns(options.never_impute, frame),
        not_predictors=parse_columns(options.not_predictors, frame),
        categorical=parse_columns(options.categorical, frame),
        not_applicable=rules or None,
        real_values=_parse_real_values(options.real_values, frame),
    )


def parse_column_value(text: str, frame: pd.DataFrame, column: str, option: str) -> Any:
    """Return the value in `column` that `text` denotes, with the column's type."""
    (position,) = get_column_positions(frame.columns, [column], option)
    values = frame.iloc[:, position].dropna().drop_duplicates().tolist()
    literal = syntax.parse_literal(text)
    matches = [v for v in values if str(v) == text] or [v for v in values if v == literal]
    if not matches:
        raise ParameterError(
            f"{option}: {column!r} is never {text!r}. {format_suggestion(text, values)}"
        )
    return matches[0]


def parse_method(options: Namespace, frame: pd.DataFrame) -> tuple[str, dict[str, Any]]:
    """Return the name and parameters of the one method that a command runs."""
    call = syntax.parse_single_call(options.method)
    flags = drop_unset(
        m=getattr(options, "m", None),
        engine=options.engine,
        verbatim=options.verbatim or None,
        random_state=options.seed,
    )
    return call.name, call.params | syntax.parse_settings(options.set) | flags | parse_roles(
        options, frame
    )


def build_imputers(text: str) -> dict[str, Any]:
    """Return imputers by label."""
    return {
        label: pbi.make_imputer(name, **params) for label, name, params in syntax.parse_calls(text)
    }


def build_classifier(call: syntax.NamedCall) -> Any:
    """Return one of scikit-learn's classifiers."""
    if call.name not in CLASSIFIERS:
        raise ParameterError(
            f"There is no classifier {call.name!r}. {format_suggestion(call.name, CLASSIFIERS)}"
        )
    module, name, defaults = CLASSIFIERS[call.name]
    model = getattr(import_module(f"sklearn.{module}"), name)(**defaults)
    try:
        return model.set_params(**call.params)
    except ValueError as error:
        raise ParameterError(str(error)) from None


def get_worker_count(options: Namespace) -> int:
    """Return the number of workers. Each may run an R process, so the default is at most 8."""
    return min(joblib.cpu_count(), 8) if options.jobs is None else options.jobs


def _parse_real_values(
    texts: list[str] | None, frame: pd.DataFrame
) -> dict[Any, list[float]] | None:
    if not texts:
        return None
    try:
        values = {name: list(map(float, codes)) for name, codes in _parse_codes(texts).items()}
    except ValueError:
        raise ParameterError(
            f"--real-values takes numbers, as in -99 or item=-99; got {texts}."
        ) from None
    defaults = dict.fromkeys(frame.columns, values.pop(None)) if None in values else {}
    return defaults | values


def _parse_codes(texts: list[str]) -> dict[str | None, list[str]]:
    codes: dict[str | None, list[str]] = {}
    for text in texts:
        names, _, code = text.rpartition("=")
        for name in syntax.split_items(names) or [""]:
            codes.setdefault(name or None, []).append(code)
    # A code for all columns also applies to the columns that have specific codes.
    return {name: [*column_codes, *codes.get(None, ())] for name, column_codes in codes.items()}
