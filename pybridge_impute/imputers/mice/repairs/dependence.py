"""Repairs for columns that determine each other and are missing in the same rows.

In such a row each column reproduces the other's random starting value, so the chains never mix.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from ....core.task import Job
from ....data.arrays import Floats, Mask, get_true_indices
from ....data.design import build_design_matrix, expand_column
from ....formula.rendering import quote_label
from ..analysis import find_outcomes
from ..spec import MiceSpec
from .passive import find_passive_sources
from .relations import Relation, find_relation

# Column k is nested in j if it is observed in at most this fraction of j's missing rows.
_NESTING_TOLERANCE = 0.02
# With a larger partial R², over a sixth of the starting value survives five iterations.
_MAX_PARTIAL_R_SQUARED = 0.6
_MIN_MISSING_FRACTION = 0.02
_MIN_RESIDUAL_DF = 10
_MAX_RECODINGS = 20


def _find_nesting(spec: MiceSpec) -> Mask:
    """Return, for each pair (j, k), whether k is missing wherever j is."""
    missing_counts = spec.table.missing_counts
    # k is observed in (its observed count - the pair count) of the rows that lack j.
    observed_counts = (len(spec.table) - missing_counts).astype(np.int32)
    limits = (_NESTING_TOLERANCE * missing_counts[:, np.newaxis]).astype(np.int32)
    is_nested: Mask = observed_counts - spec.pairwise[1] <= limits
    return is_nested


def _list_free_columns(spec: MiceSpec) -> list[int]:
    """Return the modelled columns whose predictors and visits a repair may rearrange."""
    grouped = {j for group in spec.groups if len(group) > 1 for j in group}
    return [
        j
        for j in spec.modelled()
        if j not in grouped
        and spec.table.missing_counts[j]
        and spec.method(j).predictors != "ignored"
    ]


def compute_derived_columns(job: Job, spec: MiceSpec) -> MiceSpec:
    """Make a column passive if it is an exact function of columns with which it is missing."""
    if spec.for_new_rows or not (relations := dict(_find_derived_columns(job, spec))):
        return spec
    labels = job.table.labels(range(len(spec.methods)))
    names = [quote_label(label) for label in labels]
    formulas = {j: relation.format(names) for j, relation in reversed(relations.items())}
    described = "; ".join(f"{labels[j]!r} from {job.names(relations[j].sources)}" for j in formulas)
    if not job.notes.repair(
        f"Some columns are functions of others that are missing in the same rows ({described}), "
        "so mice would keep its random starting values.",
        "They were computed from the imputed values of those; the imputation's `methods` has the "
        "formulas.",
        code="derived_columns",
        columns=job.table.labels(formulas),
    ):
        return spec
    order = [*(j for j in spec.order if j not in formulas), *formulas]
    spec = spec.with_methods(formulas).with_changes(order=order).with_full_rank()
    predictors, post = spec.predictors.copy(), _limit_sources(job, spec, relations.values(), names)
    for j, sources in find_passive_sources(job, spec).items():
        predictors[list(sources), j] *= j not in relations
    for relation in relations.values():
        # Of one-hot columns, a later one is 0 if an earlier one is 1.
        ordered = [k for k in spec.modelled() if k in relation.sources and relation.is_one_hot]
        for index, k in enumerate(ordered[1:], 1):
            post[k] = f"{names[k]} * ({' + '.join(names[i] for i in ordered[:index])} == 0)"
    spec = spec.with_changes(predictors=predictors, post=post | dict(spec.post))
    return spec.with_options({"remove.collinear": False})


def _limit_sources(
    job: Job, spec: MiceSpec, relations: Iterable[Relation], names: list[str]
) -> dict[int, str]:
    """Return `post` expressions that keep a difference, such as a duration, from being negative."""
    post, free = dict[int, str](), set(_list_free_columns(spec)).difference(spec.delta)
    for relation in relations:
        for k in free.intersection(relation.sources) if relation.lower_bound is not None else ():
            if not (column := job.table.columns[k]).is_number:
                continue
            observed = job.units.restore(job.table.observed(k), column)
            limit, is_maximum = relation.format_limit(k, names)
            if (observed == observed.round()).all():
                limit = f"{'floor' if is_maximum else 'ceiling'}({limit})"
            draws = post.get(k, names[k])
            post[k] = (
                f"pmin({draws}, pmax({limit}, {observed.min()}))"
                if is_maximum
                else f"pmax({draws}, pmin({limit}, {observed.max()}))"
            )
    return post


def _find_derived_columns(job: Job, spec: MiceSpec) -> Iterator[tuple[int, Relation]]:
    """Yield each derived column and its relation. No earlier one is a source of a later one."""
    table, name_counts = job.table, Counter(map(str, job.labels))
    is_candidate = np.array(
        [
            c.kind not in ("nominal", "ordered") and name_counts[str(c.label)] == 1
            for c in table.columns
        ]
    )
    is_candidate &= ~np.array([spec.is_passive(j) for j in range(len(spec.methods))])
    excluded = spec.chosen.union(spec.formulas, spec.delta, spec.post)
    is_nested, is_incomplete, analysed = (
        _find_nesting(spec),
        spec.table.missing_counts > 0,
        job.analysed,
    )

    def find_sources(j: int) -> Mask:
        is_source: Mask = is_candidate & is_nested[:, j] & (spec.predictors[j] == 1)
        return is_source

    targets = [j for j in _list_free_columns(spec) if is_candidate[j] and j not in excluded]
    targets = [j for j in targets if (find_sources(j) & is_incomplete).any()]
    # Of columns with the same pattern, a score has more distinct values than its items.
    targets.sort(
        key=lambda j: (
            -table.missing_counts[j],
            analysed[j],
            -len(np.unique(table.observed(j))),
            -j,
        )
    )
    values = (
        np.column_stack(
            [job.units.restore(table.values[:, j], c) for j, c in enumerate(table.columns)]
        )
        if targets
        else table.values
    )
    for j in targets:
        is_source = find_sources(j)
        if is_source.sum() + _MIN_RESIDUAL_DF > len(table) - table.missing_counts[j]:
            is_source &= is_incomplete
        if (is_source & is_incomplete).any():
            relation = find_relation(values, j, get_true_indices(is_source))
            if relation and is_incomplete[list(relation.sources)].any():
                is_candidate[j] = False
                yield j, relation


def order_nested_columns(job: Job, spec: MiceSpec) -> MiceSpec:
    """Impute strongly dependent columns in sequence if one is missing wherever the other is.

    The later column has no information on the earlier one's missing values, so removing it from
    that model loses no information (the monotone imputation of Rubin, 1987, section 5.4).
    """
    counts, analysed = spec.table.missing_counts, job.analysed
    ranked = sorted(
        _list_free_columns(spec),
        key=lambda j: (counts[j], not analysed[j], spec.table.columns[j].is_number),
    )
    rank = np.full(len(counts), -1)
    rank[ranked] = range(len(ranked))
    is_used = spec.predictors == 1
    is_removable = _find_nesting(spec) & is_used & is_used.T & (rank[:, None] < rank)
    is_removable[(rank < 0) | (counts < _MIN_MISSING_FRACTION * len(spec.table))] = False
    is_removable[list(spec.formulas)] = False
    is_removable[find_outcomes(job)] &= ~analysed  # An outcome needs all terms of its analysis.
    # A delta on the log odds would feed back through the columns that it predicts.
    has_delta = np.isin(range(len(counts)), [j for j in spec.delta if spec.methods[j] == "logreg"])
    is_involved = np.zeros(len(counts), bool)
    for j in get_true_indices(is_removable.any(axis=1)):
        if has_delta[is_removable[j]].any() or _is_dependent(spec, j, is_removable[j]):
            is_involved[[j, *get_true_indices(is_removable[j])]] = True

    involved = np.array([j for j in ranked if is_involved[j]], np.intp)
    predictors = spec.predictors.copy()
    for index, k in enumerate(involved):
        # No column may read k between the visit that ignores it and its own visit.
        earlier = involved[:index]
        readers = np.flatnonzero(is_used[earlier, k] & ~is_removable[earlier, k])
        predictors[earlier[readers.max(initial=-1) + 1 :], k] = 0
    if (predictors == spec.predictors).all() or not job.notes.repair(
        f"{job.names(involved)} depend strongly on each other and are missing in the same rows, "
        "so the chains of mice would stay near their random starting values.",
        "They were imputed in that order, each without the later ones.",
        code="nested_columns",
        columns=job.table.labels(involved),
        severity="warning" if job.notes.verbatim else "info",
    ):
        return spec
    if spec.for_new_rows:  # Their pattern may differ, so only the starting values follow the order.
        return spec.with_changes(
            initial_predictors={int(j): get_true_indices(predictors[j]) for j in involved}
        )
    others = [j for j in spec.order if not is_involved[j]]
    order = sorted([*others, *involved.tolist()], key=spec.is_passive)
    return spec.with_changes(predictors=predictors, order=order)


def is_recoding(first: Floats, second: Floats) -> bool:
    """Return whether one column is a monotone function or a grouping of the other."""
    if len(first) < 2 * _MIN_RESIDUAL_DF or not (np.ptp(first) and np.ptp(second)):
        return False
    for x, y in ((first, second), (second, first)):
        order = x.argsort(kind="stable")
        steps = np.diff(y[order])
        if not steps[np.diff(x[order]) == 0].any():
            is_grouping = 2 * (np.count_nonzero(steps) + 1) <= min(len(x), 3 * len(np.unique(y)))
            if is_grouping or (steps >= 0).all() or (steps <= 0).all():
                return True
    return False


def _is_dependent(spec: MiceSpec, target: int, is_nested: Mask) -> bool:
    """Return whether the nested columns explain most of the other predictors' residual variance."""
    table, nested = spec.prefilled, get_true_indices(is_nested)
    others = get_true_indices((spec.predictors[target] == 1) & ~is_nested)
    rows = np.flatnonzero(~spec.table.missing[:, [target, *nested]].any(axis=1))
    if any(
        is_recoding(*table.values[np.ix_(rows, [target, k])].T) for k in nested[:_MAX_RECODINGS]
    ):
        return True
    if 2 * spec.widths[[*nested, *others]].sum() > len(rows):
        others = []
    if spec.widths[nested].sum() + _MIN_RESIDUAL_DF > len(rows):
        is_reliable = spec.pairwise[1][target, nested] > _MIN_RESIDUAL_DF
        return bool(
            (spec.pairwise[0][target, nested][is_reliable] ** 2 > _MAX_PARTIAL_R_SQUARED).any()
        )
    table = table.with_values(np.nan_to_num(table.values[rows[:: 1 + len(rows) // 5000]]))
    y = expand_column(table.values[:, target], table.columns[target])
    y = y - y.mean(axis=0)

    def estimate_residual_variance(columns: list[int]) -> Floats:
        x = build_design_matrix(table, columns)
        x = (x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
        residuals = y - x @ np.linalg.solve(x.T @ x + 1e-8 * np.eye(x.shape[1]), x.T @ y)
        variance: Floats = (residuals**2).sum(axis=0) / max(len(x) - x.shape[1] - 1, 1)
        return variance

    without, with_nested = map(estimate_residual_variance, (others, [*others, *nested]))
    return bool(
        (with_nested < (1 - _MAX_PARTIAL_R_SQUARED) * without - 1e-12 * y.var(axis=0)).any()
    )
