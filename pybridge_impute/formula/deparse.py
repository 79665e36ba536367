"""Syntax trees and numbers as R's ``deparse`` prints them, for the names of coefficients."""

from collections.abc import Hashable, Sequence

from .rendering import BINARY_PRECEDENCE, PREFIX_PRECEDENCE
from .tree import Node, Text, Value, Variable

_UNSPACED_OPERATORS = ("/", "^", ":")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "\r": "\\r"})


def deparse_number(number: float) -> str:
    """Return 15 significant digits, in scientific notation only if that is shorter."""
    if abs(number) == float("inf"):
        return "Inf" if number > 0 else "-Inf"
    mantissa, _, exponent = f"{number:z.14e}".partition("e")
    mantissa = mantissa.rstrip("0")
    decimal_count = max(len(mantissa.partition(".")[2]) - int(exponent), 0)
    fixed, scientific = f"{number:z.{decimal_count}f}", f"{mantissa.rstrip('.')}e{exponent}"
    return fixed if len(fixed) <= len(scientific) else scientific


def deparse(node: Node, labels: Sequence[Hashable]) -> str:
    """Return `node` with R's spacing. Column labels are not quoted, so this is not R code."""
    if isinstance(node, Text):
        return f'"{node.code.translate(_ESCAPES)}"'
    if isinstance(node, Value):
        return node.code if node.code.isalpha() else deparse_number(node.number)
    if isinstance(node, Variable):
        return str(labels[node.column])
    arguments = [deparse(child, labels) for child in node.arguments]
    if node.name in BINARY_PRECEDENCE and len(arguments) > 1:
        return (node.name if node.name in _UNSPACED_OPERATORS else f" {node.name} ").join(arguments)
    if node.name in PREFIX_PRECEDENCE:
        return node.name + arguments[0]
    arguments += [f"{name} = {deparse(child, labels)}" for name, child in node.keywords]
    return f"{node.name.removeprefix('splines::').rstrip('(')}({', '.join(arguments)})"
