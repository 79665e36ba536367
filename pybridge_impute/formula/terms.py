"""Expansion of a formula's right side into terms, by the rules of R's ``terms``."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product

from ..errors import LimitError, ParameterError
from .tree import DOT, Call, Node, Value, Variable

# The variables of which a term is the product.
Term = tuple[Node, ...]
type _TermSets = list[frozenset[Node]]

TERM_OPERATORS = ("(", "+", "-", ":", "*", "^", "/", "%in%")
_MAX_TERMS = 2000


def expand_tree(tree: Node, dot_columns: Sequence[int]) -> list[Term]:
    """Return the terms of an imputation model's right side, sorted by degree.

    A dot expands to `dot_columns`. Random effects and the removal of the intercept are errors.
    """
    dot = [Variable(position) for position in dot_columns]
    terms = _expand_node(tree, dot)
    # R orders the variables of an interaction as they first appear in the simplified formula.
    order = list_variables(tree, dot_columns)
    return [tuple(sorted(term, key=order.index)) for term in sorted(terms, key=len)]


def sort_variables(terms: list[Term]) -> list[Term]:
    """Sort the variables of each term by their first appearance in `terms`."""
    order = list(dict.fromkeys(variable for term in terms for variable in term))
    return [tuple(sorted(term, key=order.index)) for term in terms]


def list_variables(node: Node, dot_columns: Sequence[int]) -> list[Node]:
    """Return the distinct variables of a right side in order, including those that it subtracts."""
    if node == DOT:
        return [Variable(position) for position in dot_columns]
    if isinstance(node, Call) and node.name in TERM_OPERATORS:
        variables = (v for child in node.arguments for v in list_variables(child, dot_columns))
        return list(dict.fromkeys(variables))
    return [] if isinstance(node, Value) else [node]


def split_intercept(tree: Node) -> tuple[Node, bool]:
    """Return a right side without its ``0`` and ``- 1``, and whether it has an intercept."""
    has_intercept = True

    def remove_constants(node: Node, is_added: bool) -> Node:
        nonlocal has_intercept
        match node:
            case Value(0 | 1 as number, "0" | "1"):
                has_intercept = bool(number) == is_added
                return Call("+", ())
            case Call("(" | "+" as name, parts):
                return Call(name, tuple(remove_constants(part, is_added) for part in parts))
            case Call("-", (*minuend, subtrahend)):
                left = remove_constants(Call("+", tuple(minuend)), is_added)
                return Call("-", (left, remove_constants(subtrahend, not is_added)))
        return node

    return remove_constants(tree, True), has_intercept


def _deduplicate_terms(terms: Iterable[frozenset[Node]]) -> _TermSets:
    if len(distinct := list(dict.fromkeys(terms))) > _MAX_TERMS:
        raise LimitError(
            f"A formula can have {_MAX_TERMS:,} terms at most; got {len(distinct):,}. Simplify it."
        )
    return distinct


def _cross_terms(left: _TermSets, right: _TermSets) -> _TermSets:
    return _deduplicate_terms(a | b for a, b in product(left, right))


def _expand_node(node: Node, dot: list[Variable]) -> _TermSets:
    match node:
        case Value(1, "1"):
            return []
        case Value() | Call("-", (_,) | (_, Value())):
            raise ParameterError("mice always fits an intercept. Put arithmetic inside I().")
        case Call("|" | "||"):
            raise ParameterError(
                "It cannot hold random effects. Give the cluster the code -2 in predictor_matrix."
            )
        case Call("."):
            return [frozenset([variable]) for variable in dot]
        case Call("(" | "+", parts):
            return _deduplicate_terms(term for part in parts for term in _expand_node(part, dot))
        case Call("^", (base, Value(power))) if power >= 1:
            terms = _expand_node(base, dot)
            times = int(min(power, len(terms))) - 1
            return reduce(lambda crossed, _: _cross_terms(terms, crossed), range(times), terms)
        case Call("^"):
            raise ParameterError("^ needs a number of at least 1. Put arithmetic inside I().")
        case Call(name, (first, second)) if name in TERM_OPERATORS:
            left, right = _expand_node(first, dot), _expand_node(second, dot)
            if name == "-":
                return [term for term in left if term not in right]
            if name == ":":
                return _cross_terms(left, right)
            if name == "*":
                return _deduplicate_terms(left + right + _cross_terms(left, right))
            if name == "/":
                return _deduplicate_terms(left + _cross_terms([frozenset().union(*left)], right))
            return _cross_terms(left, [frozenset().union(*right)])
    return [frozenset([node])]
