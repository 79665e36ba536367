"""The substantive model: the parsed and validated `analysis`, `model` and `family` of smcfcs."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ...core.task import Job
from ...data.arrays import Floats
from ...errors import DataError, ParameterError
from ...formula.evaluator import Evaluator, describe_unsupported_call
from ...formula.parser import Formula, parse
from ...formula.rendering import make_constant
from ...formula.terms import TERM_OPERATORS
from ...formula.tree import DOT, Call, Node, Value, Variable, get_tree_columns, make_call
from ...native.mice.spec import Family
from ..mice.analysis import Analysis, parse_analysis
from ..mice.expressions import Translator
from ..mice.formulas import expand_terms
from ..mice.spec import MiceSpec

# The likelihood for each value of `family`.
FAMILIES: frozendict[str, Family] = frozendict(
    gaussian="linear", binomial="logistic", poisson="poisson"
)
_OUTCOME_REQUIREMENTS = frozendict(
    linear="a numeric outcome",
    logistic="an outcome with two values",
    poisson="an outcome of non-negative integers",
    cox="Surv(time, event) with two event values at most",
)
# A status column with more distinct values is not a list of causes.
_MAX_STATUS_VALUES = 10


class SubstantiveModel(NamedTuple):
    """One formula of `analysis`, in terms of the table's columns.

    `response` is the syntax tree of its left side, in which variables are the user's positions.
    """

    analysis: Analysis
    response: Node
    offset: Node | None
    strata: tuple[int, ...]


def parse_models(job: Job, spec: MiceSpec, family: Family | None) -> list[SubstantiveModel]:
    """Return the substantive model, or for competing risks the model of each cause.

    If `family` is None, it is inferred from the outcome.
    """
    models = []
    for text in job.roles.formulas:
        try:
            models.append(_parse_model(job, spec, text, family))
        except (ParameterError, DataError) as error:
            raise type(error)(f"smcfcs cannot use analysis={text!r}. {error}") from None
    if len(models) > 1:
        _check_competing_risks(job, spec, models)
    if models[0].analysis.family == "cox":
        models += _build_other_causes(job, spec, models)
    return models


def _parse_model(job: Job, spec: MiceSpec, text: str, family: Family | None) -> SubstantiveModel:
    formula = Formula(text, job.labels, [column.position for column in job.table.columns])
    if formula.groups:
        raise ParameterError(
            "It has a random effect. Use 'mice' with a multilevel method such as '2l.pan'."
        )
    translator, offsets, strata = Translator(job, 0), list[Node](), list[int]()
    for position in formula.response:
        translator.variable(position)  # Raises for a column that is not in the table.
    # A column of `by` is constant in this job, and has both of these roles.
    omitted = job.roles.never_impute & job.roles.not_predictors
    for variable in _iter_variables(parse(formula)):
        match variable:
            case Call("cluster"):
                pass
            case _ if omitted.issuperset(get_tree_columns(variable)):
                pass
            case Call("offset", (amount,)):
                offsets.append(translator.amount(amount))
            case Call("strata", arguments):
                for argument in arguments:
                    if isinstance(argument, Variable):
                        strata.append(translator.variable(argument.column).column)
            case _:
                # `parse_analysis` would replace a term that cannot be translated by its columns.
                expand_terms(job, spec, 0, variable, [])
    analysis = parse_analysis(job, spec, text)
    parts = [part for term in analysis.nonlinear_terms for part in term]
    if call := describe_unsupported_call(*parts, *offsets):
        raise ParameterError(f"The Python engine cannot evaluate {call}. Rewrite that term.")
    covariates = list(dict.fromkeys([*analysis.covariates, *get_tree_columns(*offsets)]))
    if excluded := [j for j in [*analysis.outcomes, *covariates] if not job.predictive[j]]:
        raise ParameterError(
            f"{job.names(excluded)} is also in not_predictors. Remove it from one of the two."
        )
    response = parse(formula, response=True)
    return SubstantiveModel(
        _apply_family(job, analysis._replace(covariates=covariates), response, family),
        response,
        reduce(partial(make_call, "+"), offsets) if offsets else None,
        # An incomplete stratum stays a main effect, since a step hazard has no density.
        tuple(j for j in strata if not job.table.missing_counts[j]),
    )


def _iter_variables(node: Node) -> Iterator[Node]:
    """Yield the operands of a formula's term operators, other than constants and the dot."""
    if isinstance(node, Call) and node.name in TERM_OPERATORS:
        for argument in node.arguments:
            yield from _iter_variables(argument)
    elif node != DOT and not isinstance(node, Value):
        yield node


def _apply_family(job: Job, analysis: Analysis, response: Node, family: Family | None) -> Analysis:
    """Return `analysis` with the requested `family`, after checking that the outcome suits it."""
    is_survival = isinstance(response, Call) and response.name == "Surv"
    if is_survival and analysis.family is None:
        raise DataError(
            f"A Cox model requires {_OUTCOME_REQUIREMENTS['cox']}. For competing risks, pass a "
            'formula for each cause: ["Surv(t, d == 1) ~ x", "Surv(t, d == 2) ~ x"].'
        )
    if family is not None and is_survival != (family == "cox"):
        raise ParameterError(
            "Surv(time, event) requires model='coxph' with no family, and vice versa; model and "
            f"family specify a {family} model. Remove them, or change the left side."
        )
    is_numeric = not isinstance(response, Variable) or all(
        job.table.columns[j].is_number for j in analysis.outcomes
    )
    if analysis.family is None or (analysis.family == "linear" and not is_numeric):
        raise DataError(
            f"The outcome {job.names(analysis.outcomes)} must be a number that varies, two "
            "categories or Surv(time, event). For other outcomes use 'mice'."
        )
    is_suitable = family != "logistic" or analysis.family == "logistic"
    if family == "poisson" and (is_suitable := is_numeric):
        analysis = analysis._replace(response=(Translator(job, 0).amount(response),))
        counts = Evaluator(job.table.values)(analysis.response[0], job.table.values)
        is_suitable = not ((counts < 0) | (counts % 1 > 0)).any()
    if family is not None and not is_suitable:
        raise DataError(
            f"A {family} model requires {_OUTCOME_REQUIREMENTS[family]}, which "
            f"{job.names(analysis.outcomes)} is not. Choose another family."
        )
    return analysis._replace(family=family or analysis.family)


def _count_events(spec: MiceSpec, models: list[SubstantiveModel]) -> Floats:
    """Return for each row the number of `models` in which it has an event, or NaN if unknown."""
    values = spec.table.values
    events = [Evaluator(values)(model.analysis.response[-1], values) for model in models]
    counts: Floats = np.sum(events, axis=0)
    return counts


def _check_competing_risks(job: Job, spec: MiceSpec, models: list[SubstantiveModel]) -> None:
    """Raise unless `models` are Cox models of one time and of mutually exclusive events."""
    keys = {(model.analysis.family, model.analysis.response[0]) for model in models}
    is_cox = len(keys) == 1 and models[0].analysis.family == "cox"
    if not is_cox or (_count_events(spec, models) > 1).any():
        raise ParameterError(
            "smcfcs takes several formulas in analysis only for competing risks, with one time "
            f"and mutually exclusive events; got {list(job.roles.formulas)}. Pass one formula "
            "that has the terms of all your models, or impute separately for each outcome."
        )


def _build_other_causes(
    job: Job, spec: MiceSpec, models: list[SubstantiveModel]
) -> list[SubstantiveModel]:
    """Return a model with the first one's terms for each cause that has no formula.

    Treating such a cause as censoring would bias the estimates (Bartlett and Taylor, 2016). The
    status 0 is censoring. If there is no such number, censoring is modelled like a cause.
    """
    columns = get_tree_columns(*(model.analysis.response[-1] for model in models))
    if len(columns) > 1 or len(np.unique(spec.table.observed(columns[0]))) > _MAX_STATUS_VALUES:
        return []
    (status,), first = columns, models[0]
    values = np.unique(spec.table.values[_count_events(spec, models) == 0, status])
    if len(values) < 2:
        return []
    job.notes.remark(
        f"{job.names([status])} has causes for which analysis has no formula.",
        correction="Each was imputed as a competing risk, with the terms of the first formula.",
        code="competing_risks",
        columns=job.table.labels([status]),
    )
    events = [
        make_call("==", Variable(status), make_constant(value))
        for value in values
        if value or not job.table.columns[status].is_number
    ]
    time = first.analysis.response[0]
    return [
        first._replace(analysis=first.analysis._replace(response=(time, event))) for event in events
    ]
