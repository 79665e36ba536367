"""Imputation models given as formulas, expanded into terms by R's rules."""

from collections.abc import Iterable

import numpy as np

from ...core.task import Job
from ...data.arrays import Floats, get_true_indices
from ...errors import ParameterError
from ...formula.bases import OUTER_QUANTILES, compute_knots
from ...formula.evaluator import Evaluator, describe_unsupported_call
from ...formula.model_matrix import build_term_blocks, is_categorical
from ...formula.parser import Formula, parse
from ...formula.rendering import make_constant
from ...formula.terms import Term, expand_tree, sort_variables
from ...formula.tree import Call, Node, Value, Variable, get_tree_columns, make_call
from .expressions import Translator, explaining, scaled
from .spec import MiceSpec

# mice drops a predictor whose variance is under 1e-4, and cannot invert much larger squares.
_MIN_SD, _MAX_MAGNITUDE = 0.02, 1e6


def apply_formulas(job: Job, spec: MiceSpec) -> MiceSpec:
    """Return `spec` with the columns of each formula as the predictors of its target."""
    predictors = spec.predictors.copy()
    for j in spec.formulas:
        with explaining("The formula", job, j):
            sources = get_tree_columns(
                *(variable for term in _parse_terms(job, spec, j) for variable in term)
            )
            if excluded := [k for k in sources if not job.predictive[k]]:
                raise ParameterError(
                    f"{job.names(excluded)} is also in not_predictors. Remove it from the formula "
                    "or from not_predictors."
                )
            if j in sources:
                raise ParameterError("A column cannot predict itself. Remove it from the terms.")
            if spec.is_passive(j) or (
                spec.methods[j] and (spec.method(j).multilevel or spec.method(j).joint)
            ):
                raise ParameterError(
                    f"The method {spec.methods[j]!r} accepts no formula. Use predictor_matrix, "
                    "with passive columns for derived terms."
                )
        predictors[j] = np.isin(range(len(spec.methods)), sources)
    return spec.with_changes(predictors=predictors)


def formula_terms(job: Job, spec: MiceSpec, target: int, predictors: Iterable[int]) -> list[Term]:
    """Return the terms of `target`'s formula whose columns are all in `predictors`."""
    with explaining("The formula", job, target):
        return select_terms(job, spec, target, _parse_terms(job, spec, target), predictors)


def select_terms(
    job: Job, spec: MiceSpec, target: int, terms: Iterable[Term], columns: Iterable[int]
) -> list[Term]:
    """Return the terms that use only `columns`, in R's order and rescaled where necessary."""
    allowed = set(columns)
    selected = sorted(
        (term for term in terms if allowed.issuperset(get_tree_columns(*term))), key=len
    )
    return _rescale_terms(job, spec, target, _undo_centring(job, target, sort_variables(selected)))


def _parse_terms(job: Job, spec: MiceSpec, target: int) -> list[Term]:
    text, target_position = spec.formulas[target], job.table.columns[target].position
    dot_columns = [
        job.table.columns[k].position for k in get_true_indices(job.predictive) if k != target
    ]
    formula = Formula(text if "~" in text else f"~ {text}", job.labels, dot_columns)
    if formula.response not in ([], [target_position]):
        raise ParameterError(
            f"The left side of {text!r} is another column. Specify only the right side."
        )
    return expand_terms(job, spec, target, parse(formula), dot_columns)


def expand_terms(
    job: Job, spec: MiceSpec, target: int, tree: Node, dot_columns: list[int]
) -> list[Term]:
    """Return the translated terms of a formula's right side. A dot expands to `dot_columns`."""
    terms = expand_tree(tree, dot_columns)
    translator = Translator(job, target)
    translated = {
        variable: translate_variable(translator, variable, spec.table.values)
        for term in terms
        for variable in term
    }
    return list(dict.fromkeys(tuple(dict.fromkeys(map(translated.__getitem__, t))) for t in terms))


def translate_variable(translator: Translator, node: Node, values: Floats) -> Node:
    """Translate a formula's variable to the model's columns, expanding rcs() and raw poly()."""
    if factor := translator.translate_factor(node):
        return factor
    result, kind = translator.translate(node)
    if not get_tree_columns(result):
        raise ParameterError("One of its terms names no column.")
    if kind != "number":
        return make_call("as.logical" if kind == "logical" else "factor", result)
    if isinstance(node, Variable):
        return translator.variable(node.column)
    match result:
        case Call("rcs", (x, *arguments), keywords):
            knots = [*arguments, *dict(keywords).values(), make_constant(5)][0]
            return _build_restricted_cubic(x, knots, values)
        case Call("poly", (x, *arguments), keywords) if ("raw", Value(1, "TRUE")) in keywords:
            degree = [*arguments, dict(keywords).get("degree", make_constant(1))][0]
            if isinstance(degree, Value) and 1 <= degree.number <= 30 and len(arguments) < 2:
                powers = map(make_constant, range(1, int(degree.number) + 1))
                return make_call(
                    "cbind", *(make_call("^", make_call("(", x), power) for power in powers)
                )
    return result


def _build_restricted_cubic(x: Node, knots: Node, values: Floats) -> Node:
    """Build Harrell's basis. If `knots` is a count, they come from the observed values."""
    knot_nodes = knots.arguments if isinstance(knots, Call) and knots.name == "c" else ()
    if unsupported_call := describe_unsupported_call(x, knots):
        raise ParameterError(f"The arguments of rcs() cannot contain {unsupported_call}.")
    evaluate = Evaluator(values)
    knot_values = np.unique([evaluate(knot, values[:1])[0] for knot in knot_nodes])
    if isinstance(knots, Value) and knots.number in OUTER_QUANTILES:
        knot_values = compute_knots(evaluate(x, values), int(knots.number))
    if len(knot_values) < 3:
        raise ParameterError(
            f"rcs() needs 3 to 7 different knots; got {len(knot_values)}. List their values in c()."
        )

    def build_cube(knot: float, weight: float) -> Node:
        positive_part = make_call(
            "pmax", make_call("-", make_call("(", x), make_constant(knot)), make_constant(0)
        )
        coefficient = weight / (knot_values[-1] - knot_values[0]) ** 2
        return make_call(
            "*", make_call("^", positive_part, make_constant(3)), make_constant(coefficient)
        )

    *inner, penultimate, last = knot_values
    ratios = (last - np.array(inner)) / (last - penultimate)
    nonlinear_columns = (
        make_call(
            "+", build_cube(knot, 1), build_cube(penultimate, -ratio), build_cube(last, ratio - 1)
        )
        for knot, ratio in zip(inner, ratios, strict=True)
    )
    return make_call("cbind", x, *nonlinear_columns)


def _undo_centring(job: Job, target: int, terms: list[Term]) -> list[Term]:
    """Undo the centring of each column in an interaction whose lower-order term is absent."""
    present, replacements = {frozenset(term) for term in [(), *terms]}, dict[Node, Node]()
    for term in terms:
        for variable in term:
            if isinstance(variable, Variable) and frozenset(term) - {variable} not in present:
                column = job.table.columns[variable.column]
                if job.units.get_change(column)[0]:
                    restored = Translator(job, target).translate(Variable(column.position)).node
                    replacements[variable] = make_call("I", restored)
    return [tuple(replacements.get(variable, variable) for variable in term) for term in terms]


def observed_terms(job: Job, spec: MiceSpec, target: int) -> list[tuple[list[int], Floats]]:
    """Return the source columns and design block of each term, with NaN for missing values."""
    table, terms = (
        spec.table,
        formula_terms(job, spec, target, get_true_indices(spec.predictors[target])),
    )
    if describe_unsupported_call(*(variable for term in terms for variable in term)):
        return []
    blocks = build_term_blocks(terms, table.columns, Evaluator(spec.prefilled.values), table.values)
    return [(get_tree_columns(*term), block) for term, block in zip(terms, blocks, strict=True)]


def _rescale_terms(job: Job, spec: MiceSpec, target: int, terms: list[Term]) -> list[Term]:
    """Rescale the variables of terms that mice would drop as constant, or could not invert."""
    table = job.table
    if describe_unsupported_call(*(variable for term in terms for variable in term)):
        return terms
    values = spec.prefilled.values
    evaluate = Evaluator(values)

    def compute_min_sd(block: Floats) -> float:
        sds = np.ma.masked_invalid(block.reshape(len(block), -1)).std(axis=0).filled(0)
        return float(sds.min(initial=np.inf, where=sds > 0))

    def standardize_node(node: Node) -> Node:
        if isinstance(node, Call) and node.name == "cbind":
            return make_call("cbind", *map(standardize_node, node.arguments))
        sd = compute_min_sd(evaluate(node, values))
        power = -round(np.log2(sd)) if np.isfinite(sd) else 0
        return make_call("I", scaled(make_call("(", node), power)) if power else node

    replacements: dict[Node, Node] = {}
    blocks = build_term_blocks(terms, table.columns, evaluate, values)
    for term, block in zip(terms, blocks, strict=True):
        if np.isinf(block).any():
            raise ParameterError(
                f"A term of {job.names(get_tree_columns(*term))} is infinite in some rows, as "
                "log(0) is. Change the term, for example to log(x + 1)."
            )
        max_magnitude = np.fmax.reduce(np.abs(block), axis=None, initial=0)
        is_main_effect = len(term) == 1 and isinstance(term[0], Variable)
        if not is_main_effect and (
            compute_min_sd(block) < _MIN_SD or max_magnitude > _MAX_MAGNITUDE
        ):
            replacements |= {
                variable: standardize_node(variable)
                for variable in term
                if not is_categorical(variable)
            }
    if all(old == new for old, new in replacements.items()) or not job.notes.repair(
        f"Terms in the formula of {job.names([target])} are so small or large that mice could "
        "drop them or fail.",
        "They were rescaled.",
        code="rescaled_terms",
        columns=job.table.labels([target]),
    ):
        return terms
    return [tuple(replacements.get(variable, variable) for variable in term) for term in terms]
