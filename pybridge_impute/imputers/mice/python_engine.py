"""The Python engine: converts a specification to visits and runs the native chains."""

from dataclasses import replace

import numpy as np

from ...core.r_imputers import TwoEngineImputer
from ...core.task import Job
from ...data.arrays import get_true_indices
from ...formula.evaluator import describe_unsupported_call
from ...native.mice.spec import PASSIVE, Settings, Start, Support, Visit
from ...native.stream import RStream
from .adjustments import build_adjustments, build_log_odds_offset
from .analysis import build_outcome_model, build_terms
from .diagnostics import LoggedEvent, MiceRun
from .expressions import reads_other_rows
from .methods import METHODS, is_applicable
from .repairs.collinear import remove_constant_and_collinear
from .spec import MiceSpec
from .support import build_support, has_rare_category
from .versions import format_version
lazy from ...native.mice.chains import run_chains

SETTING_NAMES = ("matchtype", "ridge", "eps", "maxcor")


class PythonEngine:
    """Runs a specification with the compiled kernels in ``native.mice``."""

    def __init__(self, imputer: TwoEngineImputer, job: Job, spec: MiceSpec, maxit: int) -> None:
        if feature := _find_unsupported_feature(job, spec):
            imputer.require_r_engine(feature)
        # A formula keeps a predictor that mice removes as constant or collinear.
        formula_visits = {
            visit.target: visit for visit in _build_visits(job, spec) if visit.terms is not None
        }
        spec, self.events = (spec, []) if spec.groups else remove_constant_and_collinear(spec)
        self.visits = [
            formula_visits.get(visit.target, visit) if self.events else visit
            for visit in _build_visits(job, spec)
        ]
        self.spec, self.maxit = spec, maxit

    def run(self, m: int, stream: RStream, start: Start | None) -> MiceRun:
        """Run `m` chains from `stream`, continuing from `start` if it is not None."""
        spec, table, events = self.spec, self.spec.table, list(self.events)
        chains = run_chains(
            table,
            self.visits,
            spec.where,
            m,
            self.maxit,
            build_settings(spec),
            stream,
            spec.ignore,
            start,
        )
        for iteration, chain, target, detail in chains.events:
            out = detail if isinstance(detail, str) else ", ".join(map(str, table.labels(detail)))
            name = str(table.columns[target].label)
            events.append(LoggedEvent(iteration, chain, name, spec.methods[target], out))
        return MiceRun(spec, chains.cells, chains.mean, chains.variance, events, stream.state)

    def export_call(self, m: int) -> None:
        """Return None, because this engine makes no R call."""


def _find_unsupported_feature(job: Job, spec: MiceSpec) -> str | None:
    """Describe the first feature of `spec` that the Python engine lacks, or return None."""
    table = spec.table
    for j, method in enumerate(spec.methods):
        is_implemented = method in METHODS and METHODS[method].in_python
        if (
            method
            and not spec.is_passive(j)
            and not (is_implemented and is_applicable(method, table, j))
        ):
            return f"the method {method!r}, requested for {table.columns[j].label!r}"
    for visit in _build_visits(job, spec):
        terms = [*(visit.terms or ()), *(visit.outcome_model.terms if visit.outcome_model else ())]
        parts = [*visit.post, *(part for term in terms for part in term)]
        if feature := describe_unsupported_call(*parts, *filter(None, [visit.log_odds])):
            return f"{feature}, requested for {table.columns[visit.target].label!r}"
        if visit.method == "rf" and not spec.behavior.uses_ranger:
            return (
                f"the method 'rf' of mice {format_version(spec.version)}, which uses randomForest"
            )
        is_overimputed = (spec.where[:, visit.target] & ~table.missing[:, visit.target]).any()
        if visit.post and is_overimputed and not spec.behavior.post_keeps_observed:
            return f"post for observed cells in where, as in mice {format_version(spec.version)}"
        if visit.method == PASSIVE and job.notes.verbatim and reads_other_rows(visit.post[0]):
            return "mice's summaries over only the imputed rows in a passive formula"
    if job.roles.characters:
        return "strings_as_factors=False"
    if spec.blots:
        return "blots"
    if ((spec.predictors < 0) | (spec.predictors > 1)).any():
        return "multilevel codes in predictor_matrix"
    if np.isinf(table.values).any():
        return "R's handling of infinite values"
    return None


def build_settings(spec: MiceSpec) -> Settings:
    """Return the options that the Python engine's methods read."""
    options = {name: spec.options[name] for name in SETTING_NAMES if name in spec.options}
    behavior = spec.behavior
    return Settings(
        donors=spec.donors,
        use_matcher=spec.use_matcher or not behavior.matches_by_index,
        full_rank=spec.full_rank,
        scores_levels=behavior.scores_levels,
        keeps_level_order=behavior.keeps_level_order,
        breaks_ties=behavior.breaks_ties,
        revised_screening=behavior.revised_screening,
        bootstraps=behavior.bootstraps and bool(spec.options.get("bootstrap", True)),
        augments_single_value=behavior.augments_single_value,
        **options,
    )


def build_new_row_visits(job: Job, spec: MiceSpec) -> list[Visit]:
    """Return a visit for every column, with the model that `transform` uses for its method."""
    visits = []
    for visit in _build_visits(job, spec):
        method = visit.method
        if not is_applicable(method, spec.table, visit.target):
            method = spec.default_method(visit.target)
        model = METHODS[method].new_rows if method in METHODS else None
        # No parameters are drawn for new rows, so only the pseudo-cases and the order matter.
        is_reordered = method == "polr" and spec.table.columns[visit.target].kind == "nominal"
        is_corrected = visit.support and (is_reordered or has_rare_category(spec, visit.target))
        support = Support() if is_corrected else None
        visits.append(replace(visit, method=model or method, support=support, outcome_model=None))
    visits_by_target = {visit.target: visit for visit in visits}
    visits[:0] = [
        replace(visits_by_target[j], predictors=predictors, is_initial=True)
        for j, predictors in spec.initial_predictors.items()
        if j in visits_by_target
    ]
    # Columns without a model, such as constants, are sampled from their observed values.
    unvisited = set(range(len(spec.methods))).difference(visit.target for visit in visits)
    return visits + [Visit(j, "sample", ()) for j in sorted(unvisited)]


def _build_visits(job: Job, spec: MiceSpec) -> list[Visit]:
    visits = []
    for block in spec.blocks():
        for j in block.columns:
            predictors = tuple(k for k in get_true_indices(block.predictors) if k != j)
            terms, is_corrected = build_terms(job, spec, j, predictors), j in spec.corrected
            visits.append(
                Visit(
                    j,
                    PASSIVE if spec.is_passive(j) else block.method,
                    predictors,
                    terms=None if terms is None else tuple(terms),
                    log_odds=build_log_odds_offset(job, spec, j),
                    post=tuple(build_adjustments(job, spec, j)),
                    support=build_support(job, spec, j) if is_corrected else None,
                    outcome_model=build_outcome_model(job, spec, j),
                )
            )
    return visits
