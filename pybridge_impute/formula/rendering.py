"""Rendering of syntax trees, numbers, strings and column labels as R code."""

import math
import re
from collections.abc import Hashable, Sequence

from .tree import Node, Text, Value, Variable

# A larger number binds tighter, as in R's ?Syntax.
BINARY_PRECEDENCE = frozendict(
    {
        **dict.fromkeys(("|", "||"), 1),
        "&": 2,
        **dict.fromkeys(("<", ">", "<=", ">=", "==", "!="), 4),
        **dict.fromkeys(("+", "-"), 5),
        **dict.fromkeys(("*", "/"), 6),
        "%in%": 7,
        ":": 8,
        "^": 10,
    }
)
PREFIX_PRECEDENCE = frozendict({"!": 3, "+": 9, "-": 9})


def to_r_string(text: str) -> str:
    """Return `text` as an R string literal that has only printable ASCII characters."""
    escaped = (c if re.fullmatch(r"[ !#-\[\]-~]", c) else f"\\U{{{ord(c):x}}}" for c in text)
    return '"' + "".join(escaped) + '"'


def quote_label(label: Hashable) -> str:
    """Return a column label in backticks, with backslashes and backticks escaped."""
    return "`" + str(label).replace("\\", "\\\\").replace("`", "\\`") + "`"


def format_label(label: Hashable) -> str:
    """Return a column label for a formula, in backticks only if it is not an identifier."""
    return str(label) if re.fullmatch(r"[^\W\d_][\w.]*", str(label)) else quote_label(label)


def make_constant(value: float) -> Value:
    """Return a constant node whose R literal parses to exactly `value`."""
    value = float(value)
    if math.isinf(value):
        code = "Inf"
    else:
        code = f"{abs(value):.10g}"
        code = code if float(code) == abs(value) else abs(value).hex()
    return Value(value, f"(-{code})" if value < 0 else code)


def to_r_code(node: Node, names: Sequence[str]) -> str:
    """Render a tree as R code. No parentheses are added, so R's own precedence applies."""
    if isinstance(node, Text):
        raise TypeError(f"The string literal {node.code!r} must be replaced before rendering.")
    if isinstance(node, Value):
        return node.code
    if isinstance(node, Variable):
        return names[node.column]
    arguments = [to_r_code(child, names) for child in node.arguments]
    if node.name == "[":
        return f"{arguments[0]}[{arguments[1]}]"
    if node.name in BINARY_PRECEDENCE and len(arguments) > 1:
        return f" {node.name} ".join(arguments)
    if node.name in PREFIX_PRECEDENCE:
        return f"{node.name}{arguments[0]}"
    arguments += [f"{name} = {to_r_code(child, names)}" for name, child in node.keywords]
    return f"{node.name.rstrip('(')}({', '.join(arguments)})"
