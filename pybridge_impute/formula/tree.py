"""The syntax tree of formulas and expressions."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Value:
    """A constant: its numeric value and its R literal."""

    number: float
    code: str


@dataclass(frozen=True)
class Text(Value):
    """A string literal, unescaped, in `code`. It must be replaced before the tree is rendered."""


@dataclass(frozen=True)
class Variable:
    """A column. A factor evaluates to its codes, which start at 1 as in R."""

    column: int
    is_factor: bool = False


@dataclass(frozen=True)
class Call:
    """A call of an operator or function, under its name in R."""

    name: str
    arguments: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()


Node = Value | Variable | Call

DOT = Call(".", ())


def walk(node: Node) -> Iterator[Node]:
    """Yield `node` and all its descendants, in pre-order."""
    yield node
    if isinstance(node, Call):
        for child in (*node.arguments, *dict(node.keywords).values()):
            yield from walk(child)


def get_tree_columns(*nodes: Node) -> list[int]:
    """Return the distinct columns that `nodes` read, in order of appearance."""
    descendants = (descendant for node in nodes for descendant in walk(node))
    return list(dict.fromkeys(node.column for node in descendants if isinstance(node, Variable)))


def make_call(name: str, *arguments: Node) -> Call:
    """Build a call. An operator is parenthesized, so the result is safe as any operand."""
    inner = Call(name, arguments)
    return inner if name[0].isalpha() or name in "[(" else Call("(", (inner,))
