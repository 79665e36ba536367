"""Repairs for columns that mice would leave missing or fail on."""

from collections.abc import Mapping

import numpy as np

from ....core.task import Job, fill_constant_columns, find_constant_columns
from ....data.arrays import get_true_indices
from ....errors import DataError, ParameterError
from ..methods import is_applicable
from ..spec import CLUSTER, MiceSpec

# mice's own limits.
_MAX_CATEGORIES = 50
_MAX_WEIGHTS = 1500


def fill_constants(job: Job, spec: MiceSpec) -> MiceSpec:
    """Fill a column that has one observed value with that value."""
    constants = [j for j in find_constant_columns(spec.table) if not spec.is_passive(j)]
    unfilled = [j for j in constants if spec.methods[j] and job.wanted[:, j].any()]
    if unfilled and job.notes.repair(
        f"Only one value occurs in {job.names(unfilled)}, which mice would leave empty.",
        "They were filled with that value.",
        code="constant_columns",
        columns=job.table.labels(unfilled),
    ):
        where = spec.where.copy(order="F")
        where[:, unfilled] = False
        table = fill_constant_columns(spec.table, unfilled)
        spec = spec.with_changes(constants=unfilled, table=table, where=where)
    return spec if job.notes.verbatim else spec.without_columns(constants)


def declare_levels(job: Job, spec: MiceSpec) -> MiceSpec:
    """Give the identifiers in ``ml.lmer``'s levels_id the cluster code, and keep its dummies."""
    for j in (j for j in spec.modelled() if spec.methods[j] == "ml.lmer"):
        label, options = spec.table.columns[j].label, spec.get_options(j)
        names = options.get("levels_id")
        if not (
            levels := job.find(
                names.get(label) if isinstance(names, Mapping) else names, "levels_id"
            )
        ):
            raise ParameterError(
                f"The method 'ml.lmer' needs the cluster identifiers of {label!r}, such as "
                f"blots={{{label!r}: {{'levels_id': ['class', 'school']}}}}."
            )
        slopes = options.get("random_slopes") or {}
        if not (
            isinstance(slopes, Mapping) and all(isinstance(s, Mapping) for s in slopes.values())
        ):
            raise ParameterError(
                "random_slopes must be a dict by imputed column and then by cluster, such as "
                f"{{{label!r}: {{'school': ['x']}}}}; got {slopes!r}."
            )
        columns, predictors = spec.table.columns, spec.predictors.copy()
        misused = [k for k in levels if predictors[j, k] == 1 or not columns[k].is_number]
        if misused and job.notes.repair(
            f"ml.lmer would read the cluster identifiers {job.names(misused)} as data.",
            "They were used only as clusters.",
            code="cluster_as_predictor",
            columns=job.table.labels(misused),
            severity="info",
        ):
            predictors[j, misused] = CLUSTER
            spec = spec.with_changes(predictors=predictors)
        ignored = [k for k in get_true_indices(predictors[j] == 1) if not columns[k].is_number]
        if ignored and job.notes.repair(
            f"ml.lmer would ignore the categorical predictors {job.names(ignored)}.",
            "Their dummies were used.",
            code="ignored_dummies",
            columns=job.table.labels(ignored),
            severity="warning" if job.notes.verbatim else "info",
        ):
            spec = spec.with_full_rank()  # mice_repaired.R passes the dummies' codes.
    return spec


def check_clusters(job: Job, spec: MiceSpec) -> MiceSpec:
    """Reject clusters that no multilevel method can use, and integer-encode categorical ones."""
    is_cluster = spec.predictors == CLUSTER
    targets = [j for j in spec.modelled() if spec.method(j).multilevel]
    for j in targets:
        if (
            len(clusters := get_true_indices(is_cluster[j])) > 1
            and spec.method(j).package == "mice"
        ):
            raise ParameterError(
                f"predictor_matrix assigns {job.names([j])} the clusters {job.names(clusters)}, "
                f"but {spec.methods[j]!r} takes one. Keep the code -2 for one of them, and use "
                "the others as fixed effects."
            )
    clusters = sorted({*get_true_indices(is_cluster[targets].any(axis=0)), *spec.factor_clusters})
    if incomplete := [j for j in clusters if spec.table.missing_counts[j]]:
        problem = (
            f"The cluster {job.names(incomplete)} has missing values, and a multilevel method "
            "cannot impute those rows."
        )
        remedy = "Drop those rows, or assign them to a separate cluster."
        if set(incomplete) & set(spec.factor_clusters):
            raise DataError(f"{problem} {remedy}")
        job.notes.refuse(
            problem, remedy, code="incomplete_cluster", columns=job.table.labels(incomplete)
        )
    if spec.factor_clusters and spec.behavior.accepts_factor_clusters:
        return spec if job.notes.verbatim else spec.with_full_rank()
    if spec.factor_clusters and job.notes.repair(
        f"mice rejects the cluster {job.names(spec.factor_clusters)}, which is not an integer "
        "column.",
        "Its categories were numbered.",
        code="factor_cluster",
        columns=job.table.labels(spec.factor_clusters),
        severity="info",
    ):
        return spec.with_full_rank()
    return spec


def impute_blocking_predictors(job: Job, spec: MiceSpec) -> MiceSpec:
    """Impute, inside the model only, a predictor whose missing values would block other cells."""
    while (blocking := _find_blocking_predictors(spec)) and job.notes.repair(
        f"Missing values in {job.names(blocking)} would prevent mice from imputing other columns.",
        "They were filled inside the model only, and stay empty in the result.",
        code="blocking_predictors",
        columns=job.table.labels(blocking),
    ):
        where = spec.where.copy(order="F")
        where[:, blocking] |= spec.table.missing[:, blocking]
        order = [*spec.order, *(j for j in blocking if j not in spec.order)]
        spec = spec.with_methods({j: spec.methods[j] or spec.default_method(j) for j in blocking})
        spec = spec.with_changes(where=where, order=order)
    return spec


def _find_blocking_predictors(spec: MiceSpec) -> list[int]:
    missing, blocking = spec.table.missing, []
    is_active = np.isin(range(len(spec.methods)), spec.order) & np.array(spec.methods, dtype=bool)
    stays_missing = missing & ~(spec.where & is_active)
    for j in get_true_indices(stays_missing.any(axis=0)):
        targets = is_active & (spec.predictors[:, j] != 0)
        if spec.where[np.ix_(stays_missing[:, j], targets)].any() and not missing[:, j].all():
            blocking.append(j)
    return blocking


def check_methods(job: Job, spec: MiceSpec) -> MiceSpec:
    """Reject a method that cannot impute its column's type."""
    for j in spec.modelled():
        column, method = spec.table.columns[j], spec.methods[j]
        if not is_applicable(method, spec.table, j):
            job.notes.refuse(
                f"The method {method!r} does not suit {column.label!r}, which is {column.kind}.",
                f"Use {spec.default_method(j)!r} for it: method={{{column.label!r}: ...}}.",
                code="unsuitable_method",
                columns=[column.label],
            )
    return spec


def replace_unfittable_methods(job: Job, spec: MiceSpec) -> MiceSpec:
    """Use pmm where a method fails for lack of predictors, or for too many categories."""
    unpredicted = [
        j
        for j in spec.modelled()
        if spec.method(j).predictors == "needed" and not spec.predictors[j].any()
    ]
    if unpredicted and job.notes.repair(
        f"No column predicts {job.names(unpredicted)}, on which their methods fail.",
        "They were drawn from their observed values.",
        code="no_predictors",
        columns=job.table.labels(unpredicted),
    ):
        spec = spec.with_methods(dict.fromkeys(unpredicted, "pmm"))
        spec = spec.with_corrected(dict.fromkeys(unpredicted, 1))
    for j in spec.modelled():
        level_count, method = len(spec.table.columns[j].levels), spec.methods[j]
        weight_count = (spec.widths[spec.predictors[j] != 0].sum() + 2) * level_count
        max_weights = spec.options.get("nnet.MaxNWts", _MAX_WEIGHTS)
        is_too_large = method == "polyreg" and weight_count > max_weights
        if is_too_large or (spec.method(j).pseudo_cases and level_count > _MAX_CATEGORIES):
            problem = f"{job.names([j])} has {level_count} categories, too many here for {method}."
            labels = job.table.labels([j])
            if j in spec.chosen:
                job.notes.refuse(
                    problem, "Use 'pmm' for it.", code="many_categories", columns=labels
                )
            elif job.notes.repair(
                problem, "It was imputed by pmm.", code="many_categories", columns=labels
            ):
                spec = spec.with_methods({j: "pmm"})
    return spec
