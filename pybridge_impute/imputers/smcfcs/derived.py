"""Detection of precomputed nonlinear terms, such as a column that holds the square of another."""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from ...core.task import Job
from ...data.arrays import Floats, compute_pairwise_correlation, get_true_indices
from ...formula.rendering import quote_label
from ..mice.analysis import find_outcomes
from ..mice.repairs.relations import find_relation
from ..mice.spec import MiceSpec

# Each expression of one column, and the function that computes it.
_TRANSFORMATIONS: frozendict[str, Callable[[Floats], Floats]] = frozendict(
    {
        "({}^2)": np.square,
        "({}^3)": lambda x: x**3,
        "log({})": np.log,
        "sqrt({})": np.sqrt,
        "exp({})": np.exp,
    }
)
# Only a candidate with this correlation is tested for equality up to rounding.
_MIN_CORRELATION = 0.999


def compute_precomputed_terms(job: Job, spec: MiceSpec) -> MiceSpec:
    """Make a column passive if it is a power, logarithm or product of the analysis's covariates.

    Drawn as a column of its own, it would disagree with its sources and bias the estimates.
    """
    table, outcomes = job.table, find_outcomes(job)
    numbers = [j for j, c in enumerate(table.columns) if c.is_number and j not in outcomes]
    targets = [j for j in spec.modelled() if j in numbers]
    if len(targets) < 2:
        return spec
    values = np.column_stack(
        [job.units.restore(table.values[:, j], column) for j, column in enumerate(table.columns)]
    )
    covariates = [j for j in numbers if job.analysed[j] and not spec.is_passive(j)]
    formulas, sources = dict[int, str](), dict[int, tuple[int, ...]]()
    for text, columns, candidate in _iter_candidates(job, values, covariates):
        correlations = compute_pairwise_correlation(candidate[:, np.newaxis], values[:, targets])[0]
        for index in get_true_indices(np.abs(correlations[0]) > _MIN_CORRELATION):
            j, used = targets[index], {k for group in sources.values() for k in group}
            if j in (*columns, *formulas, *used) or formulas.keys() & columns:
                continue
            if relation := find_relation(np.column_stack([candidate, values[:, j]]), 1, [0]):
                formulas[j], sources[j] = relation.format([text]), columns
    if not formulas:
        return spec
    job.notes.remark(
        f"{job.names(formulas)} is a power, logarithm or product of covariates.",
        correction="It was computed from their imputed values.",
        code="derived_columns",
        columns=table.labels(formulas),
    )
    predictors = spec.predictors.copy()
    for j, columns in sources.items():
        predictors[list(columns), j] = 0
    spec = spec.with_methods(formulas).with_changes(predictors=predictors)
    return spec.with_full_rank().with_options({"remove.collinear": False})


def _iter_candidates(
    job: Job, values: Floats, covariates: list[int]
) -> Iterator[tuple[str, tuple[int, ...], Floats]]:
    """Yield the text, source columns and values of each term that has an incomplete source."""
    names = {j: quote_label(job.table.columns[j].label) for j in covariates}
    is_incomplete = job.table.missing_counts > 0
    for j in covariates:
        for template, function in _TRANSFORMATIONS.items() if is_incomplete[j] else ():
            with np.errstate(all="ignore"):
                candidate = function(values[:, j])
            if (np.abs(candidate[~job.table.missing[:, j]]) < 1e100).all():
                yield template.format(names[j]), (j,), candidate
    for j, k in combinations(covariates, 2):
        if is_incomplete[j] or is_incomplete[k]:
            yield f"({names[j]} * {names[k]})", (j, k), values[:, j] * values[:, k]
