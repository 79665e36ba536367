"""Translation of users' expressions to the model's columns, category codes and units.

Both engines get the same tree, in which a category is looked up by its code. Thus no label reaches
R, and ``ifelse`` cannot confuse a factor with its codes.
"""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ...core.task import Job
from ...data.labels import format_as_r, get_collation_key, make_syntactic_name
from ...data.table import Column
from ...errors import DataError, ParameterError
from ...formula.evaluator import SUMMARIES, Evaluator, describe_unsupported_call
from ...formula.rendering import make_constant, to_r_string
from ...formula.tree import Call, Node, Text, Value, Variable, get_tree_columns, make_call, walk

# "factor" is a factor that the expression creates; "unknown" is one that only R can evaluate.
ValueKind = Literal["number", "logical", "text", "factor", "unknown"]

_NUMERAL = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?|TRUE|FALSE")
_ORDERINGS = ("<", ">", "<=", ">=")
_FACTOR_FUNCTIONS = ("factor", "as.factor", "ordered", "relevel", "interaction")
_VECTOR_FUNCTIONS = (
    "c",
    "cut",
    "rcs",
    "splines::ns",
    "splines::bs",
    *SUMMARIES,
    *_FACTOR_FUNCTIONS,
)
_MATRIX_FUNCTIONS = ("cbind", "poly", "rcs", "splines::ns", "splines::bs")
_ROW_REDUCTIONS = ("rowMeans", "rowSums")
_ANALYSIS_ONLY_CALLS = ("offset", "Surv", "cluster", "strata", "||", ".")


class TypedNode(NamedTuple):
    """A translated expression and the type of its value."""

    node: Node
    kind: ValueKind


@contextmanager
def explaining(option: str, job: Job, column: int) -> Iterator[None]:
    """Prefix a `ParameterError` or `DataError` with the option and the column that caused it."""
    try:
        yield
    except (ParameterError, DataError) as error:
        raise type(error)(f"{option} of {job.names([column])} cannot be used. {error}") from None


def scaled(node: Node, power: int) -> Node:
    """Return the expression ``node * 2^power``."""
    return make_call("*", node, Value(2.0**power, f"2^{power}")) if power else node


def varies(node: Node) -> bool:
    """Return whether an expression has one value per row, as opposed to a scalar."""
    if isinstance(node, Call):
        parts = (*node.arguments, *dict(node.keywords).values())
        return node.name not in SUMMARIES and any(map(varies, parts))
    return isinstance(node, Variable)


def reads_other_rows(node: Node) -> bool:
    """Return whether an expression's value in a row depends on the other rows."""
    return any(
        get_tree_columns(part)
        if part.name in (*SUMMARIES, "scale")
        else _is_range_dependent_cut(part)
        for part in walk(node)
        if isinstance(part, Call)
    )


def _is_range_dependent_cut(node: Call) -> bool:
    """Return whether `node` is a cut() with a count of intervals, which depend on the range."""
    return node.name == "cut" and isinstance(_get_cut_breaks(node), Value)


def _get_cut_breaks(cut: Call) -> Node | None:
    return cut.arguments[1] if len(cut.arguments) > 1 else dict(cut.keywords).get("breaks")


def _has_numeric_levels(column: Column) -> bool:
    return all(_NUMERAL.fullmatch(format_as_r(level)) for level in column.levels)


def _is_vector(node: Node) -> bool:
    if isinstance(node, Call) and node.name == "(":
        return _is_vector(node.arguments[0])
    return isinstance(node, Call) and node.name in ("c", ":")


@dataclass(frozen=True, eq=False)
class Translator:
    """Translates syntax trees that belong to an option of the column `target`."""

    job: Job
    target: int

    def assignment(self, tree: Node, *, labelled: bool = False) -> Node:
        """Return the expression for the target's new values, in the model's encoding.

        If `labelled` is true, categories are rendered with the user's labels.
        """
        target_column = self.job.table.columns[self.target]
        node, kind = self.translate(tree, target_column)
        self._check_one_column(tree)
        if kind == "factor":
            raise ParameterError("cut() needs labels = c(...) here, or labels = FALSE.")
        if kind != "unknown" and (kind == "text") != (not _has_numeric_levels(target_column)):
            actual, expected = ("text", "numbers") if kind == "text" else ("numbers", "text")
            raise ParameterError(
                f"It returns {actual}, but {target_column.label!r} holds {expected}."
            )
        if target_column.is_number:
            shift, power = self.job.units.get_change(target_column)
            node = make_call("as.numeric", node)
            return scaled(make_call("-", node, make_constant(shift)) if shift else node, power)
        codes = (
            [format_as_r(level) for level in target_column.levels]
            if labelled
            else target_column.r_levels
        )
        literals = ("FALSE", "TRUE") if target_column.kind == "logical" else map(to_r_string, codes)
        levels = make_call("c", *(Value(code, text) for code, text in enumerate(literals)))
        return make_call(
            "[", levels, make_call("match", node, self._build_level_vector(target_column))
        )

    def amount(self, tree: Node) -> Node:
        """Translate an expression that must return one number per row."""
        self._check_one_column(tree)
        return make_call("as.numeric", self._translate_number(tree))

    def variable(self, position: int) -> Variable:
        """Return the model's variable for the column at `position` of the user's table."""
        for j, column in enumerate(self.job.table.columns):
            if column.position == position:
                return Variable(j, column.kind in ("nominal", "ordered"))
        raise DataError(
            f"It needs {self.job.labels[position]!r}, which is left out of the model. Convert it "
            "to numbers, or name it in `categorical`."
        )

    def translate(self, node: Node, reference_column: Column | None = None) -> TypedNode:
        """Translate `node`, in the user's units. Constants are categories of `reference_column`."""
        if isinstance(node, Value):
            return self._translate_constant(node, reference_column)
        if isinstance(node, Variable):
            return self._translate_column(self.variable(node.column))
        name, arguments = node.name, node.arguments
        if name in _ANALYSIS_ONLY_CALLS:
            raise ParameterError(f"{name!r} is not supported in an imputation model. Remove it.")
        if name not in _VECTOR_FUNCTIONS and name != "(":
            self._check_no_vector(*(arguments[:1] if name == "%in%" else arguments))
        if name in ("(", "I", "c"):
            parts, kind = self._translate_compatible(arguments, reference_column)
            return TypedNode(Call(name, parts), kind)
        if name in ("==", "!=", "%in%", *_ORDERINGS):
            return TypedNode(Call(name, self._translate_comparison(name, *arguments)), "logical")
        if name == "ifelse":
            return self._translate_ifelse(node, reference_column)
        if name == "cut":
            return self._translate_cut(node, reference_column)
        if name in _FACTOR_FUNCTIONS:
            return self._translate_factor_call(node, reference_column)
        if name in _ROW_REDUCTIONS:
            _check_row_reduction(node)
        if name == "quantile":
            _check_probability([*arguments[1:2], dict(node.keywords).get("probs")][0])
        if name == "is.na" and len(arguments) == 1:
            return TypedNode(make_call(name, self.translate(arguments[0]).node), "logical")
        if name in ("as.numeric", "as.integer") and len(arguments) == 1:
            return TypedNode(make_call(name, self._translate_codes(arguments[0])), "number")
        return TypedNode(
            self._translate_numeric_call(node), "logical" if name in ("!", "&", "|") else "number"
        )

    def translate_factor(self, node: Node) -> Node | None:
        """Translate `node` as a factor, or return None if it is not a factor in R."""
        if isinstance(node, Variable):
            return variable if (variable := self.variable(node.column)).is_factor else None
        if not isinstance(node, Call):
            return None
        if node.name == "cut" and not _returns_codes(node):
            return self._translate_intervals(node)
        if node.name in ("factor", "as.factor") and len(node.arguments) == 1 and not node.keywords:
            inner = node.arguments[0]
            return self.translate_factor(inner) or make_call("factor", self.translate(inner).node)
        return (
            self._translate_factor_call(node, None).node if node.name in _FACTOR_FUNCTIONS else None
        )

    def _get_categorical_column(self, node: Node) -> Column | None:
        if isinstance(node, Variable):
            column = self.job.table.columns[self.variable(node.column).column]
            return None if column.is_number else column
        return None

    def _encode_level(self, level: Hashable, column: Column) -> Value:
        text = format_as_r(level)
        if _has_numeric_levels(column):
            return make_constant(text == "TRUE" if text in ("TRUE", "FALSE") else float(text))
        return self._label_placeholders[text]

    @cached_property
    def _label_placeholders(self) -> dict[str, Value]:
        """A placeholder for each category label in the table, in the same sort order."""
        labels = sorted({format_as_r(level) for c in self.job.table.columns for level in c.levels})
        return {
            text: Value(
                rank, to_r_string(make_syntactic_name(f"T{rank:0{len(str(len(labels)))}}", text))
            )
            for rank, text in enumerate(sorted(labels, key=get_collation_key))
        }

    def _build_level_vector(self, column: Column) -> Node:
        return make_call("c", *(self._encode_level(level, column) for level in column.levels))

    def _translate_constant(self, node: Value, reference_column: Column | None) -> TypedNode:
        if not isinstance(node, Text) and (
            reference_column is None or _has_numeric_levels(reference_column)
        ):
            return TypedNode(node, "logical" if node.code in ("TRUE", "FALSE") else "number")
        for column in self.job.table.columns if reference_column is None else [reference_column]:
            if node.code in map(format_as_r, column.levels):
                kind: ValueKind = "number" if _has_numeric_levels(column) else "text"
                return TypedNode(self._encode_level(node.code, column), kind)
        column_name = "any column" if reference_column is None else repr(reference_column.label)
        levels_hint = (
            f" It has {list(reference_column.levels[:20])}."
            if reference_column is not None and reference_column.levels
            else ""
        )
        raise ParameterError(f"{node.code!r} is not a category of {column_name}.{levels_hint}")

    def _translate_column(self, variable: Variable) -> TypedNode:
        column = self.job.table.columns[variable.column]
        if variable.is_factor:
            kind: ValueKind = "number" if _has_numeric_levels(column) else "text"
            return TypedNode(make_call("[", self._build_level_vector(column), variable), kind)
        if column.kind == "logical":
            return TypedNode(variable, "logical")
        shift, power = self.job.units.get_change(column)
        # R's integers overflow.
        node: Node = make_call("as.numeric", variable) if column.kind == "integer" else variable
        node = scaled(node, -power)
        return TypedNode(make_call("+", node, make_constant(shift)) if shift else node, "number")

    def _translate_number(self, node: Node) -> Node:
        result, kind = self.translate(node)
        if kind in ("text", "factor"):
            sources = self.job.names(get_tree_columns(result)) or "quoted text"
            raise ParameterError(
                f"It computes with the categories of {sources}. Compare them with == or %in%, or "
                "take their codes with as.numeric()."
            )
        return result

    def _translate_numeric_call(self, node: Call) -> Call:
        keywords = tuple((name, self._translate_number(part)) for name, part in node.keywords)
        return Call(node.name, tuple(map(self._translate_number, node.arguments)), keywords)

    def _translate_compatible(
        self, nodes: tuple[Node, ...], reference_column: Column | None
    ) -> tuple[tuple[Node, ...], ValueKind]:
        """Translate expressions that must have compatible types, and return the common type."""
        parts = [self.translate(node, reference_column) for node in nodes]
        kinds = {kind for _, kind in parts}
        if len(kinds) > 1 and not kinds <= {"number", "logical"} and "unknown" not in kinds:
            raise ParameterError("It mixes categories with numbers.")
        kind: ValueKind = "unknown" if "unknown" in kinds else "number"
        return tuple(node for node, _ in parts), kinds.pop() if len(kinds) == 1 else kind

    def _translate_comparison(self, name: str, left: Node, right: Node) -> tuple[Node, ...]:
        reference_column = self._get_categorical_column(left) or self._get_categorical_column(right)
        if name not in _ORDERINGS:
            return self._translate_compatible((left, right), reference_column)[0]
        if reference_column is not None and reference_column.kind == "ordered":
            ranks = [
                rank
                for side in (left, right)
                if (rank := self._translate_rank(side, reference_column))
            ]
            if len(ranks) == 2:
                return tuple(ranks)
            if not _has_numeric_levels(reference_column):
                self._translate_compatible((left, right), reference_column)
        return self._translate_number(left), self._translate_number(right)

    def _translate_rank(self, node: Node, reference_column: Column) -> Node | None:
        labels = [format_as_r(level) for level in reference_column.levels]
        if isinstance(node, Value) and node.code in labels:
            return make_constant(labels.index(node.code) + 1)
        column = self._get_categorical_column(node)
        has_same_levels = column is not None and column.levels == reference_column.levels
        return make_call("as.numeric", self._translate_codes(node)) if has_same_levels else None

    def _translate_codes(self, node: Node) -> Node:
        return self.translate_factor(node) or self._translate_number(node)

    def _translate_ifelse(self, node: Call, reference_column: Column | None) -> TypedNode:
        keywords = dict(node.keywords)
        keyword_names = ("test", "yes", "no")[len(node.arguments) :]
        parts = (*node.arguments, *(keywords[name] for name in keyword_names if name in keywords))
        if len(parts) != 3:
            raise ParameterError(f"ifelse() takes a condition and two values; got {len(parts)}.")
        test = self._translate_number(parts[0])
        branches, kind = self._translate_compatible(parts[1:], reference_column)
        if not varies(test) and any(map(varies, branches)):
            raise ParameterError("The condition of ifelse() is the same in all rows. Remove it.")
        return TypedNode(make_call("ifelse", test, *branches), kind)

    def _translate_intervals(self, node: Call) -> Call:
        keywords = tuple(pair for pair in node.keywords if pair[0] != "labels")
        return self._translate_numeric_call(Call("cut", node.arguments[:2], keywords))

    def _translate_cut(self, node: Call, reference_column: Column | None) -> TypedNode:
        intervals, labels = self._translate_intervals(node), _get_cut_labels(node)
        if labels is None:
            return TypedNode(intervals, "factor")
        if _returns_codes(node):
            return TypedNode(make_call("as.numeric", intervals), "number")
        match labels, _get_cut_breaks(node):
            case Call("c", names), Call("c", breaks) if len(names) != len(breaks) - 1:
                raise ParameterError("cut() needs one label for each interval.")
        values, kind = self.translate(labels, reference_column)
        return TypedNode(make_call("[", make_call("(", values), intervals), kind)

    def _translate_factor_call(self, node: Call, reference_column: Column | None) -> TypedNode:
        if node.name in ("factor", "as.factor") and len(node.arguments) == 1 and not node.keywords:
            return self.translate(node.arguments[0], reference_column)

        def translate_preserving_factor(part: Node, reference_column: Column | None) -> Node:
            if (column := self._get_categorical_column(part)) and column.kind != "logical":
                return make_call(
                    "factor", self.translate(part).node, self._build_level_vector(column)
                )
            return self.translate(part, reference_column).node

        first_column = self._get_categorical_column(node.arguments[0]) if node.arguments else None
        keywords = tuple(
            (
                name,
                translate_preserving_factor(
                    part, reference_column if name == "labels" else first_column
                ),
            )
            for name, part in node.keywords
        )
        arguments = tuple(translate_preserving_factor(part, None) for part in node.arguments)
        return TypedNode(replace(node, arguments=arguments, keywords=keywords), "unknown")

    def _check_no_vector(self, *nodes: Node) -> None:
        if any(map(_is_vector, nodes)):
            raise ParameterError(
                "c() and : can only follow %in%, or specify breaks, knots or labels."
            )

    def _check_one_column(self, tree: Node) -> None:
        self._check_no_vector(tree)
        calls = [part for part in walk(tree) if isinstance(part, Call)]
        reduced = [call.arguments[0] for call in calls if call.name in _ROW_REDUCTIONS]
        for call in calls:
            if call.name in _MATRIX_FUNCTIONS and not any(call is part for part in reduced):
                raise ParameterError(
                    f"{call.name}() returns several columns, so it is valid only in formulas."
                )


def _check_row_reduction(call: Call) -> None:
    match call.arguments:
        case (Call("cbind"),):
            return
    raise ParameterError(f"{call.name}() takes one matrix, as in {call.name}(cbind(a, b)).")


def _check_probability(node: Node | None) -> None:
    if node is None or get_tree_columns(node) or describe_unsupported_call(node):
        return
    rows = np.empty((1, 0))
    values = Evaluator(rows)(node, rows) if not _is_vector(node) else np.zeros(1)
    if not 0 <= values[0] <= 1:
        raise ParameterError(f"quantile() needs a probability from 0 to 1, not {values[0]:g}.")


def _get_cut_labels(cut: Call) -> Node | None:
    return cut.arguments[2] if len(cut.arguments) > 2 else dict(cut.keywords).get("labels")


def _returns_codes(cut: Call) -> bool:
    return _get_cut_labels(cut) == Value(0, "FALSE")
