"""Constant and collinear columns: mice's removal rules, and repairs for them."""

import numpy as np

from ....core.task import Job
from ....data.arrays import Floats, Mask, compute_pairwise_correlation, get_true_indices
from ....data.design import expand_column, get_design_width
from ....data.table import Table
from ..diagnostics import LoggedEvent
from ..formulas import observed_terms
from ..spec import CLUSTER, MiceSpec

# mice's own thresholds.
_COLLINEAR_CORRELATION = 0.999
_CONSTANT_VARIANCE = 1000 * np.finfo(float).eps
# mice drops a predictor at a correlation of 0.99 in imputed data, which can exceed the observed
# one.
_NEAR_PERFECT_CORRELATION = 0.985

MAX_PREDICTOR_LEVELS = 100
_MIN_PAIR_COUNT = 5
_KEEP_COLLINEAR = frozendict({"remove.collinear": False})


def remove_constant_and_collinear(spec: MiceSpec) -> tuple[MiceSpec, list[LoggedEvent]]:
    """Remove constant and collinear columns as mice does before a run, and log them."""
    table, events = spec.table, list[LoggedEvent]()

    def remove(spec: MiceSpec, columns: list[int], reason: str) -> MiceSpec:
        involved = [j for j in columns if spec.methods[j] or spec.predictors[:, j].any()]
        events.extend(LoggedEvent(0, 0, "", reason, str(label)) for label in table.labels(involved))
        return spec.without_columns(columns) if columns else spec

    if spec.options.get("remove.constant", True):
        constants = [j for j in _find_constant_columns(table) if not spec.is_passive(j)]
        spec = remove(spec, constants, "constant")
    if spec.options.get("remove.collinear", True):
        spec = remove(spec, _find_collinear_columns(spec), "collinear")
    return spec, events


def _find_constant_columns(table: Table) -> list[int]:
    """Return the columns that mice drops as constant."""
    # The variance of n values is at least their squared range over 2 n, which rules out most.
    low, high = table.limits
    is_varying = high > low + 2 * np.sqrt(len(table) * _CONSTANT_VARIANCE)
    return [
        j
        for j in get_true_indices(~is_varying)
        if len(values := table.observed(j)) < 2 or values.var(ddof=1) < _CONSTANT_VARIANCE
    ]


def _find_collinear_columns(spec: MiceSpec) -> list[int]:
    """Return the predictors that mice drops as collinear with a column that has no fewer values."""
    used = np.flatnonzero(spec.predictors.any(axis=0))
    used = used[np.argsort(spec.table.missing_counts[used], kind="stable")]
    correlation = spec.pairwise[0]
    threshold = spec.options.get("threshold", _COLLINEAR_CORRELATION)
    is_collinear = ((correlation >= threshold) | (correlation <= -threshold))[np.ix_(used, used)]
    return sorted(used[np.triu(is_collinear, 1).any(axis=0)].tolist())


def restore_collinear_columns(job: Job, spec: MiceSpec) -> MiceSpec:
    """Impute the columns that mice would leave empty as collinear."""
    if not spec.options.get("remove.collinear", True) or not (
        dropped := _find_collinear_columns(spec)
    ):
        return spec
    # mice looks for collinear columns only if there are as many blocks as columns.
    if 0 < len(spec.groups) != len(spec.methods):
        return spec.with_options(_KEEP_COLLINEAR)
    if (unfilled := [j for j in dropped if spec.methods[j]]) and job.notes.repair(
        f"mice would leave {job.names(unfilled)} empty, as collinear with other columns.",
        "They were kept and imputed.",
        code="collinear_columns",
        columns=job.table.labels(unfilled),
    ):
        spec = spec.with_options(_KEEP_COLLINEAR)
    if job.notes.verbatim:
        return spec
    return _drop_duplicates(spec, [j for j in dropped if j not in unfilled])


def _drop_duplicates(spec: MiceSpec, dropped: list[int]) -> MiceSpec:
    """Drop predictors as mice does, but only from the models that keep a duplicate of them."""
    predictors, is_kept = spec.predictors.copy(), spec.predictors != 0
    is_kept[:, dropped] = False
    for k in dropped:
        is_duplicate = np.abs(spec.pairwise[0][k]) >= spec.options.get(
            "threshold", _COLLINEAR_CORRELATION
        )
        is_needed = ~is_kept[:, is_duplicate].any(axis=1) & (predictors[:, k] == 1)
        is_needed |= predictors[:, k] == CLUSTER
        targets = [j for j in spec.modelled() if is_needed[j]]
        predictors[np.setdiff1d(range(len(is_needed)), targets), k] = 0
        if targets:
            spec = spec.with_options(_KEEP_COLLINEAR)
    return spec.with_changes(predictors=predictors)


def restore_near_perfect_predictors(job: Job, spec: MiceSpec) -> MiceSpec:
    """Keep the predictors that mice would drop for correlating too well with their target."""
    if "maxcor" in spec.options:
        return spec
    table, (correlation, pair_counts) = spec.table, spec.pairwise
    targets = [j for j in spec.modelled() if spec.method(j).predictors != "ignored"]

    def find_high(values: Floats) -> Mask:
        # Before 3.20, mice keeps a predictor whose correlation is negative.
        is_negative = (values <= -_NEAR_PERFECT_CORRELATION) & spec.behavior.revised_screening
        return (values >= _NEAR_PERFECT_CORRELATION) | is_negative

    is_high = find_high(correlation)
    for k, column in enumerate(table.columns):
        if (
            get_design_width(column) > 1
            and get_design_width(column) < MAX_PREDICTOR_LEVELS
            and targets
        ):
            dummies = expand_column(table.values[:, k], column)
            dummy_correlation = compute_pairwise_correlation(table.values, dummies)[0]
            is_high[targets, k] = find_high(dummy_correlation[targets]).any(1)
    for j in spec.formulas:
        for sources, block in observed_terms(job, spec, j):
            term_correlation = compute_pairwise_correlation(table.values[:, [j]], block)[0]
            is_high[j, sources] |= find_high(term_correlation).any()
    used = (spec.predictors != 0) & np.isin(range(len(is_high)), targets)[:, np.newaxis]
    is_near_perfect = used & is_high & (pair_counts >= _MIN_PAIR_COUNT)
    is_near_perfect[:, [j for j in range(len(is_high)) if spec.is_passive(j)]] = False
    if (affected := get_true_indices(is_near_perfect.any(axis=1))) and job.notes.repair(
        f"mice would drop the best predictor of {job.names(affected)} because their correlation "
        "is too high.",
        "It was kept.",
        code="near_perfect_predictor",
        columns=job.table.labels(affected),
    ):
        return spec.with_options({"maxcor": 2})
    return spec
