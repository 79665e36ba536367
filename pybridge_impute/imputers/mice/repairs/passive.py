"""Passive columns, which a formula computes from others."""

from ....core.task import Job
from ....data.arrays import Mask
from ....formula.parser import Formula
from ..adjustments import build_adjustments
from ..expressions import reads_other_rows
from ..spec import MiceSpec


def get_analysis_mask(job: Job, spec: MiceSpec) -> Mask:
    """Return which columns are in the analysis, or are the sources of a passive one that is."""
    analysed = job.analysed
    for j, sources in find_passive_sources(job, spec).items():
        analysed[list(sources)] |= analysed[j]
    return analysed


def find_passive_sources(job: Job, spec: MiceSpec) -> dict[int, set[int]]:
    """Return the direct and indirect source columns of each passive column."""
    direct = _find_direct_sources(job, spec)
    closure = {j: set(sources) for j, sources in direct.items()}
    for ancestors in closure.values():
        for _ in direct:
            ancestors.update(k for source in list(ancestors) for k in direct.get(source, ()))
    return closure


def _find_direct_sources(job: Job, spec: MiceSpec) -> dict[int, list[int]]:
    return {
        j: [k for k in _find_formula_columns(job, spec.methods[j]) if k != j]
        for j in dict.fromkeys(spec.order)
        if spec.is_passive(j)
    }


def _find_formula_columns(job: Job, method: str) -> list[int]:
    terms = Formula(method, job.labels).terms
    return [j for j, column in enumerate(job.table.columns) if column.position in terms]


def remove_passive_loops(job: Job, spec: MiceSpec) -> MiceSpec:
    """Remove a passive column from the predictors of its own sources."""
    loops = [
        (k, j)
        for j, sources in find_passive_sources(job, spec).items()
        for k in spec.modelled()
        if k in sources and spec.predictors[k, j]
        if spec.for_new_rows or spec.where[:, [j, k]].all(axis=1).any()
    ]
    targets = list(dict.fromkeys(k for k, _ in loops))
    if not loops or not job.notes.repair(
        f"mice would predict {job.names(targets)} from columns that are computed from them, and "
        "so reproduce their random starting values.",
        "A passive column was not used to predict its own sources.",
        code="passive_loop",
        columns=job.table.labels(targets),
    ):
        return spec
    predictors = spec.predictors.copy()
    predictors[*zip(*loops, strict=True)] = 0
    return spec.with_changes(predictors=predictors)


def compute_passive_last(job: Job, spec: MiceSpec) -> MiceSpec:
    """Visit a passive column again if one of its sources comes later in the sweep."""
    order, sources = list(spec.order), _find_direct_sources(job, spec)
    for j in [*sources] * len(sources):
        later_visits = order[len(order) - order[::-1].index(j) :]
        if any(k in later_visits and spec.methods[k] for k in sources[j]):
            order.append(j)
    if (stale := dict.fromkeys(order[len(spec.order) :])) and job.notes.repair(
        f"mice would compute {job.names(stale)} before their sources, and leave them inconsistent "
        "with their formulas.",
        "They were computed again at the end of each sweep.",
        code="passive_order",
        columns=job.table.labels(stale),
    ):
        return spec.with_changes(order=order)
    return spec


def report_passive_summaries(job: Job, spec: MiceSpec) -> MiceSpec:
    """Report summaries in passive formulas, which are computed over all rows by default."""
    passive = [j for j in dict.fromkeys(spec.order) if spec.is_passive(j)]
    if summarizing := [j for j in passive if reads_other_rows(build_adjustments(job, spec, j)[0])]:
        job.notes.repair(
            f"mice would compute the summaries in the formula of {job.names(summarizing)}, such "
            "as a mean, over only the rows that it imputes.",
            "They were computed over all rows.",
            code="passive_summary",
            columns=job.table.labels(summarizing),
        )
    return spec


def propagate_withheld(job: Job, spec: MiceSpec) -> MiceSpec:
    """Record that a passive column lacks the predictors that its sources lack."""
    inherited = {
        j: frozenset(k for source in sources for k in spec.withheld.get(source, ())) - sources
        for j, sources in find_passive_sources(job, spec).items()
    }
    return spec.with_changes(withheld=spec.withheld | inherited)
