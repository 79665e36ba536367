"""The products and powers of columns in a formula of R or Python."""

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from itertools import product

from ..errors import LimitError, ParameterError
from .parser import Formula, parse
from .rendering import format_label
from .tree import Call, Node, Value, Variable, get_tree_columns

# Sorted column positions, each repeated by its degree: (0, 0, 2) is x0^2 * x2.
type Monomial = tuple[int, ...]

_MAX_DEGREE = 3  # A spline counts as a cubic.
_CONSTANT: frozenset[Monomial] = frozenset({()})
_ONE = Value(1, "1")
_SPLINES = {"rcs", "splines::ns", "splines::bs", "bs", "cr", "cc", "te"}
_LINEAR_FUNCTIONS = {
    *("(", "I", "+", "-", "c", "cbind", "rowMeans", "rowSums"),
    *("scale", "center", "standardize"),
}
_PYTHON_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
    ast.MatMult: ":",
    ast.BitAnd: "&",
}
_QUOTED = r"""'[^']*'|"[^"]*\""""


def parse_r_formula(text: str, labels: Sequence[Hashable]) -> set[Monomial] | None:
    """Return the monomials right of the ``~``, or None if `text` is not a formula of R."""
    try:
        formula = Formula(text if "~" in text else f"~ {text}", labels, range(len(labels)))
        return expand_formula(formula)
    except ParameterError, LimitError:
        return None


def expand_formula(formula: Formula) -> set[Monomial]:
    """Return the monomials in the fixed terms of a formula."""
    return _expand_terms(parse(formula), formula.terms) - _CONSTANT


def parse_python_terms(text: str, labels: Sequence[Hashable]) -> set[Monomial]:
    """Return the monomials in the right side of a patsy formula, or in a coefficient's name."""
    names = [str(label) for label in labels]
    if text in names:
        return {(names.index(text),)}
    # Drop the levels, and replace ":" by an operator that Python can parse.
    code = re.sub(
        rf"({_QUOTED})|(:)|(?<=[\w)])\[.*?\](?=:|\[|$)",
        lambda match: match[1] or ("@" if match[2] else ""),
        text,
    )
    try:
        tree = ast.parse(code.strip(), mode="eval").body
        return _expand_terms(_convert_python_node(tree, names), ()) - _CONSTANT
    except SyntaxError, ValueError, RecursionError:
        return set()


def get_analysis_formulas(analysis: object, labels: Sequence[Hashable]) -> list[str]:
    """Return the items of ``analysis=`` that pass the terms of a model's formula to an imputer.

    The list is empty if the formula has only main effects, for which its columns suffice.
    """
    if not isinstance(analysis, str) or "~" not in analysis or analysis in labels:
        return []
    if (monomials := parse_r_formula(analysis, labels)) is not None:
        return [analysis] if "Surv(" in analysis or any(len(m) > 1 for m in monomials) else []
    left, _, right = analysis.partition("~")
    outcomes = sorted({p for monomial in parse_python_terms(left, labels) for p in monomial})
    monomials = parse_python_terms(right, labels)
    if outcomes and any(len(monomial) > 1 for monomial in monomials):
        return [format_formula(outcomes, monomials, labels)]
    return []


def format_formula(
    outcomes: Sequence[int],
    monomials: Iterable[Monomial],
    labels: Sequence[Hashable],
    *,
    is_survival: bool = False,
    is_score: bool = False,
) -> str:
    """Return a formula of R for the outcome columns, or with `is_score` for their row mean."""
    left = ", ".join(format_label(labels[position]) for position in outcomes) or "<outcome>"
    if is_survival or len(outcomes) > 1:
        left = f"{'Surv' if is_survival else 'cbind'}({left})"
    if is_score:
        left = f"rowMeans({left})"
    ordered = sorted(monomials, key=lambda monomial: (len(monomial), monomial))
    return f"{left} ~ {' + '.join(_format_monomial(monomial, labels) for monomial in ordered)}"


def _format_monomial(monomial: Monomial, labels: Sequence[Hashable]) -> str:
    """Return a monomial as a term of a formula of R."""
    degrees = {format_label(labels[p]): degree for p, degree in Counter(monomial).items()}
    return ":".join(name if d == 1 else f"I({name}^{d})" for name, d in degrees.items())


def is_covered(monomial: Monomial, others: Iterable[Monomial]) -> bool:
    """Return whether `monomial` is a factor of one of `others`. All curves of a column match."""
    degrees = Counter({position: min(d, 2) for position, d in Counter(monomial).items()})
    return any(degrees <= Counter(other) for other in others)


def _multiply_monomials(left: set[Monomial], right: set[Monomial]) -> set[Monomial]:
    limit = Counter(dict.fromkeys({p for m in left | right for p in m}, _MAX_DEGREE))
    return {tuple(sorted((Counter(a + b) & limit).elements())) for a, b in product(left, right)}


def _cross_monomials(left: set[Monomial], right: set[Monomial]) -> set[Monomial]:
    """Apply the formula operator ``:``, under which ``x:x`` is ``x``."""
    return {tuple(sorted((Counter(a) | Counter(b)).elements())) for a, b in product(left, right)}


def _expand_terms(node: Node, dot: Sequence[int]) -> set[Monomial]:
    """Expand a node whose operators have their meaning in a formula."""
    match node:
        case Call("."):
            return {(position,) for position in dot}
        case Call("|" | "||" | "offset" | "cluster") | Call("-", (_,)):
            return set()
        case Call("(" | "+", parts):
            return {monomial for part in parts for monomial in _expand_terms(part, dot)}
        case Call("^", (base, Value(power))):
            terms = _expand_terms(base, dot)
            return reduce(_cross_monomials, [terms] * int(min(power, _MAX_DEGREE)), set(_CONSTANT))
        case Call("-" | ":" | "%in%" | "*" | "/" as operator, (first, second)):
            left, right = _expand_terms(first, dot), _expand_terms(second, dot)
            if operator == "-":
                return left - right
            main_effects = {"*": left | right, "/": left}.get(operator, set())
            return main_effects | _cross_monomials(left, right)
    return _expand_arithmetic(node)


def _expand_arithmetic(node: Node) -> set[Monomial]:
    """Expand a variable of a formula. Any other function, such as log, has degree 1."""
    match node:
        case Call("*" | "&" | "interaction" | "multiply", parts):
            return reduce(_multiply_monomials, map(_expand_arithmetic, parts), set(_CONSTANT))
        case Call("/", (numerator, denominator)) if not get_tree_columns(denominator):
            return _expand_arithmetic(numerator)
        case Call("^" | "power" | "pow", (base, Value(degree))) if degree >= 2:
            return _expand_powers([base], degree)
        case Call("square", parts):
            return _expand_powers(parts, 2)
        case Call("poly", parts, keywords):
            options = [dict(keywords).get("degree"), *parts]
            degree = next((part.number for part in options if isinstance(part, Value)), 1)
            return _expand_powers([*parts, _ONE], degree)
        case Call(name, parts) if name in _SPLINES:
            return _expand_powers([*(parts if name == "te" else parts[:1]), _ONE], _MAX_DEGREE)
        case Call(name, parts) if name in _LINEAR_FUNCTIONS:
            return {monomial for part in parts for monomial in _expand_arithmetic(part)}
    return {(position,) for position in get_tree_columns(node)} or set(_CONSTANT)


def _expand_powers(nodes: Iterable[Node], degree: float) -> set[Monomial]:
    base = {monomial for node in nodes for monomial in _expand_arithmetic(node)}
    return reduce(_multiply_monomials, [base] * int(min(degree, _MAX_DEGREE)), set(_CONSTANT))


def _convert_python_node(node: ast.AST, names: list[str]) -> Node:
    """Convert a Python AST node to a `Node`. A name that is not a column becomes a constant."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]) if name in names:
            return Variable(names.index(name))
        case ast.Constant(int(value) | float(value)):
            return Value(value, str(value))
        case ast.BinOp(left, operator, right):
            operands = _convert_python_node(left, names), _convert_python_node(right, names)
            return Call(_PYTHON_OPERATORS.get(type(operator), ""), operands)
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name), parts, named):
            return Call(
                name,
                tuple(_convert_python_node(part, names) for part in parts),
                tuple((item.arg or "", _convert_python_node(item.value, names)) for item in named),
            )
    return Call("", tuple(_convert_python_node(part, names) for part in ast.iter_child_nodes(node)))
