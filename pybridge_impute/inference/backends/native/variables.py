"""Evaluation of a formula's variables, with the semantics of r/scripts/formulas.R."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ....core.engines import NeedsR
from ....core.result import Imputation
from ....data.arrays import Floats, Ints, Mask
from ....data.labels import format_as_r
from ....errors import DataError
from ....formula import bases
from ....formula.deparse import deparse
from ....formula.evaluator import ROWWISE_FUNCTIONS, SUMMARIES, convert_keyword
from ....formula.parser import Expression, parse
from ....formula.tree import Call, Node, Text, Value, Variable, get_tree_columns
from .factors import FACTOR_FUNCTIONS, Vector, cut_values, encode_operands, unify_types
from .rows import CompletedRows, Rows

_COMPARISONS = ("==", "!=", "%in%", "<", ">", "<=", ">=")
_TRANSFORMS = (*SUMMARIES, "splines::ns", "splines::bs", "poly", "scale", "rcs", "cut")

# A call whose constants are fixed, as a function of its first argument.
type Transform = Callable[[Floats], Floats | Vector]


@dataclass(frozen=True)
class FittedBasis:
    """The summaries, splines and other calls whose constants depend on the data."""

    transforms: dict[Call, Transform] = field(default_factory=dict)


@dataclass(eq=False)
class VariableEvaluator:
    """Evaluates variables on any rows. Constants are computed once, from all imputations.

    Attributes
    ----------
    kept : ndarray of bool
        The rows of each imputation that determine the knots of ``rcs()``.
    unequal : list of str
        The calls whose constants differ between the imputations.
    knots : dict
        The knots of each ``rcs()``.
    numbered : dict
        The levels of each categorical column that ``as.numeric()`` replaced by its codes.
    """

    data: CompletedRows
    labels: Sequence[Hashable]
    kept: Mask
    basis: FittedBasis = field(default_factory=FittedBasis)
    unequal: list[str] = field(default_factory=list)
    knots: dict[Call, Floats] = field(default_factory=dict)
    numbered: dict[Hashable, tuple[Hashable, ...]] = field(default_factory=dict)

    def evaluate(self, node: Node, rows: Rows, *, is_term: bool = True) -> Vector:
        """Return the value of `node` in each of `rows`, or raise `NeedsR`.

        Unless `is_term`, a column of categories that are numbers evaluates to those numbers.
        """
        try:
            with np.errstate(all="ignore"):
                vector = self._evaluate_node(node, rows, is_term)
            if len(vector.numbers) == len(next(iter(rows.values()), ())):
                return vector
        except DataError, NeedsR:
            raise
        except TypeError, ValueError, IndexError:
            pass  # R accepts other arguments and types, and has an error message for the rest.
        raise NeedsR(f"the expression {deparse(node, self.labels)}")

    def _evaluate_node(self, node: Node, rows: Rows, is_term: bool = False) -> Vector:
        if isinstance(node, Text):
            return Vector(np.array(0.0), "text", (node.code,))
        if isinstance(node, Value):
            is_logical = node.code in ("TRUE", "FALSE")
            return Vector(np.array(node.number), "logical" if is_logical else "numeric")
        if isinstance(node, Variable):
            column = self.data.columns[node.column]
            vector = Vector(rows[node.column], column.kind, tuple(map(format_as_r, column.levels)))
            is_number = node.column in self.data.numerals and not is_term
            return Vector(vector.parse_numbers()) if is_number else vector
        if node.name not in _TRANSFORMS:
            return self._call_function(node, *self._evaluate_arguments(node, rows))
        if node not in self.basis.transforms:
            self.basis.transforms[node] = self._fit_transform(node)
        x = _get_numbers(self._evaluate_node(node.arguments[0], rows))
        value = self.basis.transforms[node](x)
        return value if isinstance(value, Vector) else Vector(value)

    def _evaluate_arguments(self, call: Call, rows: Rows) -> tuple[list[Vector], dict[str, Vector]]:
        evaluate = partial(self._evaluate_node, rows=rows, is_term=call.name in FACTOR_FUNCTIONS)
        keywords = {convert_keyword(name): evaluate(child) for name, child in call.keywords}
        return list(map(evaluate, call.arguments)), keywords

    def _call_function(
        self, call: Call, arguments: list[Vector], keywords: dict[str, Vector]
    ) -> Vector:
        if call.name in FACTOR_FUNCTIONS:
            factor: Vector = FACTOR_FUNCTIONS[call.name](*arguments, **keywords)  # type: ignore[operator]
            return factor
        if (function := ROWWISE_FUNCTIONS.get(call.name)) is None:
            raise NeedsR(f"{call.name}() in this position of a formula")
        match call.name, arguments, list(keywords):
            case "(" | "I", [x], []:
                return x
            case name, [left, right], [] if name in _COMPARISONS:
                return Vector(function(*encode_operands(name, left, right)), "logical")
            case "c", _, []:
                parts = unify_types(arguments)
                return parts[0]._replace(numbers=function(*(part.numbers for part in parts)))
            case "ifelse", [test, *branches], [] if test.numbers.ndim:
                yes, no = unify_types(branches)
                return yes._replace(numbers=function(_get_numbers(test), yes.numbers, no.numbers))
            case "ifelse", _, _:
                raise TypeError("ifelse() needs positional arguments, and a test for each row.")
            case "is.na", [x], []:
                return Vector(function(x.numbers), "logical")
            case "as.numeric" | "as.integer", [x], [] if x.kind in ("nominal", "ordered"):
                if isinstance(variable := call.arguments[0], Variable):
                    column = self.data.columns[variable.column]
                    self.numbered[column.label] = column.levels
                return Vector(x.numbers + 1)
        numbers = _call_with_numbers(function, arguments, keywords)
        return Vector(numbers, "logical" if call.name in ("!", "&", "|") else "numeric")

    def _fit_transform(self, call: Call) -> Transform:
        """Compute the constants of `call` from the stacked tables, without their missing values."""
        values = {position: self.data.values[position] for position in get_tree_columns(call)}
        is_complete = np.ones(self.data.indices.max() + 1, dtype=bool)
        for column in values.values():
            is_complete &= ~np.isnan(column)
        tables = [
            indices[is_complete[indices] & (kept if call.name == "rcs" else True)]
            for indices, kept in zip(self.data.indices, self.kept, strict=True)
        ]

        def select_rows(indices: Ints) -> Rows:
            return {position: column[indices] for position, column in values.items()}

        def fit_to_tables(selected: list[Ints]) -> Transform:
            arguments = self._evaluate_arguments(call, select_rows(np.concatenate(selected)))
            return self._fit_constants(call, *arguments, len(selected))

        if all(np.array_equal(c[tables[0]], c[t]) for c in values.values() for t in tables[1:]):
            return fit_to_tables(tables[:1])
        if call.name != "rcs":
            x = _get_numbers(self._evaluate_node(call.arguments[0], select_rows(tables[0])))
            results = (fit_to_tables([table])(x) for table in tables)
            first = next(results)
            if not all(_are_equal(first, other) for other in results):
                self.unequal.append(deparse(call, self.labels))
        return fit_to_tables(tables)

    def _fit_constants(
        self, call: Call, arguments: list[Vector], keywords: dict[str, Vector], table_count: int
    ) -> Transform:
        if call.name in SUMMARIES:
            summary = _call_with_numbers(SUMMARIES[call.name], arguments, keywords)
            return partial(_get_constant, np.asarray(summary))
        if call.name == "rcs":
            name = deparse(call, self.labels)
            knots = _call_with_numbers(partial(_find_knots, name, table_count), arguments, keywords)
            self.knots[call] = knots
            return partial(bases.evaluate_restricted_spline, knots)
        if call.name == "cut":
            return _fit_cut(*arguments, **keywords)
        if call.name == "scale":
            return _fit_scale(*arguments, **keywords)
        function = (
            partial(_fit_poly, table_count) if call.name == "poly" else bases.BASES[call.name]
        )
        transform: Transform = _call_with_numbers(function, arguments, keywords)
        return transform


def evaluate_in_each_table(imputation: Imputation, expression: Expression) -> list[Floats | None]:
    """Return the numeric or logical value of `expression` in each table, or None for categories."""
    data = CompletedRows.from_expression(imputation, expression)
    all_rows = np.ones(data.indices.shape, dtype=bool)
    evaluator = VariableEvaluator(data, list(imputation.data.columns), all_rows)
    vector = evaluator.evaluate(parse(expression), data.values, is_term=False)
    return [None if vector.has_levels else vector.numbers[indices] for indices in data.indices]


def _get_numbers(vector: Vector) -> Floats:
    if vector.has_levels:
        raise TypeError("Categories are not numbers.")
    return vector.numbers


def _call_with_numbers(
    function: Callable[..., Any], arguments: list[Vector], keywords: dict[str, Vector]
) -> Any:
    numbers = {name: _get_numbers(vector) for name, vector in keywords.items()}
    return function(*map(_get_numbers, arguments), **numbers)


def _are_equal(left: Floats | Vector, right: Floats | Vector) -> bool:
    if isinstance(left, Vector) and isinstance(right, Vector):
        return left.levels == right.levels and _are_equal(left.numbers, right.numbers)
    return np.array_equal(np.asarray(left), np.asarray(right), equal_nan=True)


def _get_constant(value: Floats, x: Floats) -> Floats:
    return value


def _find_knots(name: str, table_count: int, x: Floats, /, knots: Any = 5) -> Floats:
    if np.size(knots) == 1:
        if np.sum(knots) not in bases.OUTER_QUANTILES:
            raise DataError(f"{name} needs 3 to 7 knots, or their positions in c().")
        knots = bases.compute_knots(x, int(np.sum(knots)), table_count)
    distinct: Floats = np.unique(knots)
    if len(distinct) < 3:
        raise DataError(
            f"{name} needs 3 different knots. Pass their positions in c(), or use factor()."
        )
    return distinct


def _fit_cut(
    x: Vector,
    /,
    breaks: Vector,
    labels: Vector | None = None,
    *,
    include_lowest: Vector | None = None,
    right: Vector | None = None,
) -> Transform:
    limits = bases.compute_breaks(_get_numbers(x), _get_numbers(breaks))
    is_right_closed = right is None or bool(right.numbers)
    includes_lowest = include_lowest is not None and bool(include_lowest.numbers)
    return partial(cut_values, limits, labels, is_right_closed, includes_lowest)


def _fit_scale(
    x: Vector, /, center: Vector | None = None, scale: Vector | None = None
) -> Transform:
    def resolve(option: Vector | None, if_true: float, if_false: float) -> float:
        if option is None or option.kind == "logical":
            return if_true if option is None or option.numbers else if_false
        return float(_get_numbers(option))

    (numbers,) = np.atleast_2d(_get_numbers(x).T)
    numbers = numbers[~np.isnan(numbers)]
    centre = resolve(center, numbers.mean(), 0)
    root_mean_square = np.sqrt(np.sum((numbers - centre) ** 2) / max(len(numbers) - 1, 1))
    return partial(bases.standardize_values, centre, resolve(scale, root_mean_square, 1))


def _fit_poly(table_count: int, x: Floats, /, degree: Any = 1, *, raw: Any = 0) -> Transform:
    if raw:
        return partial(_compute_powers, int(degree))
    # The columns have unit norm in one table, not in the stacked tables.
    return partial(_multiply_basis, bases.BASES["poly"](x, degree), np.sqrt(table_count))


def _compute_powers(degree: int, x: Floats) -> Floats:
    return x[:, np.newaxis] ** np.arange(1, degree + 1)


def _multiply_basis(basis: bases.Basis, factor: float, x: Floats) -> Floats:
    return basis(x) * factor
