"""Adjustments applied to a column after each draw: ``delta``, then ``post``, then ``bounds``."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ...common.notes import Note
from ...core.task import Job
from ...data.arrays import Floats
from ...errors import ParameterError
from ...formula.evaluator import Evaluator
from ...formula.parser import Expression, Formula, parse
from ...formula.rendering import make_constant
from ...formula.tree import Node, Variable, make_call
from .expressions import Translator, explaining, scaled
from .methods import is_applicable
from .spec import MiceSpec

_EXAMPLES = frozendict(
    {
        "delta": """{"y": -2} or {"y": "-2 * (arm == 'B')"}""",
        "post": '{"tv": "ifelse(age < 8, 1, tv)"}',
        "formulas": '{"chl": "age * hyp + ns(bmi, 3)"}',
    }
)


def check_column_option(option: str, option_value: object) -> None:
    """Raise unless `delta`, `post` or `formulas` maps columns to strings (or numbers for delta)."""

    def is_valid(value: Any) -> bool:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return isinstance(value, str) or (option == "delta" and is_number and np.isfinite(value))

    if not (
        option_value is None
        or (isinstance(option_value, Mapping) and all(map(is_valid, option_value.values())))
    ):
        raise ParameterError(
            f"{option} must be a dict by column, such as {_EXAMPLES[option]}, not {option_value!r}."
        )


def resolve_column_option(
    job: Job, option: str, option_value: Mapping[Any, Any] | None
) -> frozendict[int, Any]:
    """Key a per-column option by column index. Raise if it names a column outside the model."""
    for name in option_value or {}:
        if not job.find([name], option):
            raise ParameterError(
                f"{option} names column {name!r}, which is excluded from the model."
            )
    by_index = job.by_column(option_value or {}, option)
    return frozendict({j: v if isinstance(v, str) else float(v) for j, v in by_index.items()})


def select_logreg_for_deltas(job: Job, spec: MiceSpec) -> MiceSpec:
    """Select logreg for 0/1 columns with a delta, so that the delta is a log odds ratio."""
    for j in spec.delta:
        is_replaceable = spec.methods[j] not in ("", "logreg") and j not in spec.chosen
        if is_replaceable and job.table.columns[j].is_number and _is_binary(job, j):
            spec = spec.with_methods({j: "logreg"})
            problem = f"{job.names([j])} holds only 0 and 1."
            correction = "It was imputed by logreg, with delta on the log-odds scale."
            labels = job.table.labels([j])
            job.notes.add(
                Note(
                    f"{problem} {correction}",
                    "binary_delta",
                    "info",
                    labels,
                    problem=problem,
                    correction=correction,
                )
            )
    return spec


def _is_binary(job: Job, column: int) -> bool:
    return is_applicable("logreg", job.table, column) and bool(
        np.ptp(job.table.limits[:, column]) == 1
    )


def check_adjustments(job: Job, spec: MiceSpec) -> None:
    """Raise if a column's method cannot apply its `delta` or `post`."""
    for option, columns in (("delta", spec.delta), ("post", spec.post)):
        for j in columns:
            with explaining(option, job, j):
                _check_column(job, spec, option, j)
            if not (spec.where[:, j].any() or job.for_fit):
                job.notes.caution(
                    f"{option} has no effect: {job.names([j])} has no missing values.",
                    code="unused_option",
                    columns=job.table.labels([j]),
                )
    for j in {*spec.delta, *spec.post}:
        build_adjustments(job, spec, j)
        build_log_odds_offset(job, spec, j)


def _check_column(job: Job, spec: MiceSpec, option: str, j: int) -> None:
    method, column = spec.methods[j], job.table.columns[j]
    if spec.is_passive(j):
        raise ParameterError("The column is passive. Put the adjustment in its passive formula.")
    if not job.imputable[j] or (not method and job.table.missing_counts[j]):
        if not spec.for_new_rows:
            raise ParameterError(
                "No model imputes the column: it is constant, or other options exclude it."
            )
    elif method and spec.method(j).joint:
        raise ParameterError(
            f"mice does not adjust the joint method {method!r}. Use a univariate method."
        )
    elif option == "delta" and len(column.levels) > 2:
        raise ParameterError(
            f"The column has {len(column.levels)} categories, but delta requires a numeric or "
            "binary column. Use post to change categories."
        )
    elif option == "delta" and method not in ("", "logreg"):
        is_normal = "norm" in method
        if not column.is_number or (_is_binary(job, j) and not is_normal):
            raise ParameterError(
                "On a binary column it is a log odds ratio, which requires 'logreg'; got "
                f"{method!r}. Use method={{{column.label!r}: 'logreg'}}."
            )


def has_log_odds_delta(spec: MiceSpec, column: int) -> bool:
    """Return whether a column has a delta that applies inside its logistic model."""
    return spec.delta.get(column, 0) != 0 and spec.methods[column] == "logreg"


def has_additive_delta(spec: MiceSpec, column: int) -> bool:
    """Return whether a column has a delta that is added to its draws."""
    is_number = spec.table.columns[column].is_number
    return spec.delta.get(column, 0) != 0 and is_number and not has_log_odds_delta(spec, column)


def list_final_steps(job: Job, spec: MiceSpec) -> list[tuple[int, Node]]:
    """Return the assignments that follow the run: the deferred deltas, then the passive columns."""
    if not spec.deferred_deltas:
        return []
    columns = [*sorted(spec.deferred_deltas), *filter(spec.is_passive, spec.order)]
    immediate = spec.with_changes(deferred_deltas=frozenset())
    return [(j, node) for j in columns for node in build_adjustments(job, immediate, j)]


def apply_final_steps(job: Job, spec: MiceSpec, cells: Mapping[int, Floats]) -> dict[int, Floats]:
    """Return the chains' draws after the assignments of `list_final_steps`."""
    assignments = [(j, node) for j, node in list_final_steps(job, spec) if j in cells]
    result = dict(cells) | {j: cells[j].copy() for j, _ in assignments}
    for chain in range(len(next(iter(cells.values()))) if assignments else 0):
        values = complete_values(spec, cells, chain)
        for j, node in assignments:
            rows, drawn = values[spec.where[:, j]], result[j][chain]
            rows[:, j] = drawn
            drawn[:] = Evaluator(values)(node, rows)
            values[:, j] = complete_values(spec, {j: result[j]}, chain)[:, j]
    return result


def complete_values(spec: MiceSpec, cells: Mapping[int, Floats], chain: int) -> Floats:
    """Return the table's values with one chain's draws in the missing cells."""
    values, missing = spec.table.values.copy(order="F"), spec.table.missing
    for j, drawn in cells.items():
        values[spec.where[:, j] & missing[:, j], j] = drawn[chain, missing[spec.where[:, j], j]]
    return values


def build_log_odds_offset(job: Job, spec: MiceSpec, column: int) -> Node | None:
    """Return the expression added to the log odds of a column's second category, or None."""
    return _parse_delta(job, spec, column) if has_log_odds_delta(spec, column) else None


def _parse_delta(job: Job, spec: MiceSpec, column: int) -> Node:
    if not isinstance(delta := spec.delta[column], str):
        return make_constant(delta)
    with explaining("delta", job, column):
        tree = parse(Expression(delta, job.labels))
        return Translator(job, column).amount(tree)


def get_scaled_bounds(job: Job, j: int) -> Floats:
    """Return a column's bounds in the units of the job's table, infinite if it has none."""
    column = job.table.columns[j]
    shift, power = job.units.get_change(column)
    bounds = job.bounds.get(column.position, (-np.inf, np.inf))
    scaled_bounds: Floats = np.ldexp(np.subtract(bounds, shift), power)
    return scaled_bounds


def build_adjustments(job: Job, spec: MiceSpec, j: int, *, labelled: bool = False) -> list[Node]:
    """Return the expressions that successively replace a column's values after each visit.

    A passive column has one, its formula. `labelled` is as for `Translator.assignment`.
    """
    column, translator = job.table.columns[j], Translator(job, j)
    power = job.units.get_change(column)[1]

    def clip_to_bounds(node: Node) -> Node:
        low, high = map(make_constant, get_scaled_bounds(job, j))
        return make_call("pmin", make_call("pmax", node, low), high)

    is_bounded, assignments = column.position in job.bounds, list[Node]()
    if spec.is_passive(j):
        with explaining("The passive formula", job, j):
            tree = parse(Formula(spec.methods[j], job.labels))
            node = translator.assignment(tree, labelled=labelled)
        return [clip_to_bounds(node) if is_bounded else node]
    if has_additive_delta(spec, j) and j not in spec.deferred_deltas:
        assignments.append(make_call("+", Variable(j), scaled(_parse_delta(job, spec, j), power)))
    if j in spec.post:
        with explaining("post", job, j):
            tree = parse(Expression(spec.post[j], job.labels))
            assignments.append(translator.assignment(tree, labelled=labelled))
    return [*assignments, clip_to_bounds(Variable(j))] if is_bounded else assignments


def check_adjusted_draws(job: Job, spec: MiceSpec, cells: Mapping[int, Any]) -> None:
    """Reject non-finite values produced by a `delta`, `post` or passive expression."""
    for j, drawn in cells.items():
        options = {"delta": spec.delta.get(j), "post": spec.post.get(j)}
        options["The passive formula"] = spec.methods[j] if spec.is_passive(j) else None
        expressions = [
            f"{name} ({text!r})" for name, text in options.items() if isinstance(text, str)
        ]
        if expressions and not np.isfinite(drawn[:, job.wanted[spec.where[:, j], j]]).all():
            job.notes.refuse(
                f"{' or '.join(expressions)} left missing values in {job.names([j])}.",
                "The expression must return a finite number or a category of the column in every "
                "row, and the columns that it reads must be complete or imputed.",
                code="expression_not_finite",
                columns=job.table.labels([j]),
            )
