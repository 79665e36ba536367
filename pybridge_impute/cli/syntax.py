"""Parsers for the lists, values and method calls in options. Nothing is evaluated."""

import ast
import csv
from typing import Any, NamedTuple

from ..errors import ParameterError

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


class NamedCall(NamedTuple):
    """A name and its parameters, from text such as ``vim_knn(k=3)``."""

    label: str
    name: str
    params: dict[str, Any]


def split_items(text: str) -> list[str]:
    """Split a list at its commas. An item that contains a comma must be in double quotes."""
    cells = next(csv.reader([text], skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def parse_fractions(text: str) -> list[float]:
    """Return the numbers in a list such as ``0.1,20%``."""
    try:
        return [
            float(item[:-1]) / 100 if item[-1] == "%" else float(item) for item in split_items(text)
        ]
    except ValueError:
        raise ParameterError(f"{text!r} is not a fraction, such as 0.2 or 20%.") from None


def parse_literal(text: str) -> Any:
    """Parse a Python literal. Any other text is returned as a string."""
    text = text.strip()
    try:
        return _parse_value_node(ast.parse(text, mode="eval").body, text)
    except SyntaxError, ValueError, TypeError:
        return text


def parse_settings(texts: list[str]) -> dict[str, Any]:
    """Return the values of ``NAME=VALUE`` pairs."""
    values = {}
    for text in texts:
        name, equals, value = map(str.strip, text.partition("="))
        if not (name and equals):
            raise ParameterError(f"--set takes NAME=VALUE, such as k=3, not {text!r}.")
        values[name.replace("-", "_")] = parse_literal(value)
    return values


def parse_calls(text: str) -> list[NamedCall]:
    """Return the calls in a list such as ``mean, vim_knn(k=3)``."""
    text = text.strip()
    try:
        tree = ast.parse(text, mode="eval").body
        return [
            _parse_call_node(node, text)
            for node in (tree.elts if isinstance(tree, ast.Tuple) else [tree])
        ]
    except SyntaxError, ValueError, TypeError:
        raise ParameterError(
            f"Cannot read {text!r}. Pass names separated by commas, with any parameters in "
            "brackets: mean,vim_knn(k=3)"
        ) from None


def parse_single_call(text: str) -> NamedCall:
    """Return the only call in the text."""
    if len(parsed_calls := parse_calls(text)) != 1:
        raise ParameterError(f"Expected one name; got {text!r}.")
    return parsed_calls[0]


def _parse_call_node(node: ast.expr, source: str) -> NamedCall:
    head, keywords = (node.func, node.keywords) if isinstance(node, ast.Call) else (node, [])
    if getattr(node, "args", None) or not all(keyword.arg for keyword in keywords):
        raise ValueError("every parameter needs a name")
    name = _get_source_text(head, source).lower().replace("-", "_")
    params = {str(keyword.arg): _parse_value_node(keyword.value, source) for keyword in keywords}
    return NamedCall(_get_source_text(node, source) if params else name, name, params)


def _parse_value_node(node: ast.expr, source: str) -> Any:
    match node:
        case ast.List() | ast.Tuple():
            return [_parse_value_node(item, source) for item in node.elts]
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            return {
                _parse_value_node(key, source): _parse_value_node(item, source)
                for key, item in pairs
                if key
            }
    try:
        return ast.literal_eval(node)
    except ValueError:
        text = _get_source_text(node, source)
        return _CONSTANTS.get(text.lower(), text)


def _get_source_text(node: ast.expr, source: str) -> str:
    return ast.get_source_segment(source, node) or ""
