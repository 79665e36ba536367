"""Congeniality checks: whether the imputation models are compatible with the analysis model."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...common.notes import Note, Notes
from ...core.method_names import BUILTIN_METHODS
from ...core.operations.derive import get_external_columns, get_sources
from ...core.result import Imputation
from ...data.arrays import Mask
from ...data.encode import encode_like
from ...errors import DataError
from ...imputers.mice.methods import METHODS, is_passive, is_point_prediction
from ..estimates import SURVIVAL_RATIOS, Estimates
from .omitted import (
    find_omitted_predictors,
    find_source_column,
    get_methods,
    get_positions,
    get_reshaped_positions,
    get_runs,
    get_trial_options,
)

# A coefficient shrinks by about the fraction of rows that were imputed without its column.
_NEGLIGIBLE_FRACTION = 0.05
# The correlation at which one column is a proxy for another.
_MIN_PROXY_CORRELATION = 0.999
# The lower threshold for a survival time, which a stratified cumulative hazard tracks less closely.
_MIN_HAZARD_CORRELATION = 0.8
# The built-in methods that draw at random. vim_irmi does if its `noise` is true.
_DRAWING_METHODS = {
    "mice",
    "smcfcs",
    "reference_based",
    "amelia",
    "areg_impute",
    "mvn",
    "hot_deck",
    "vim_hotdeck",
    "stochastic_regression",
}
# Random donors can be the same in every table for this many cells.
_MAX_CHANCE_CELL_COUNT = 3


def check_predictors(
    imputation: Imputation, fit: Estimates, row_mask: Mask, formula: str | None, notes: Notes
) -> None:
    """Raise or warn if an outcome was imputed without a term, or a term without the outcome.

    `row_mask` selects the model's rows. `formula` is None unless ``analysis=`` can parse it.
    """
    labels, roles = imputation.data.columns, imputation.roles
    outcomes = get_positions(labels, fit.outcomes)
    terms = [p for p in get_positions(labels, set().union(*fit.columns)) if p not in outcomes]
    time = outcomes[0] if outcomes and fit.ratio in SURVIVAL_RATIOS else None
    excluded, withheld, negligible = [], [], []
    for target, other, fraction in _iter_imputed_pairs(imputation, outcomes, terms, row_mask):
        by_user = other in roles.not_predictors
        # If analysis= already names both columns, there is no further remedy to suggest.
        by_repair = (
            other in imputation.withheld.get(target, ()) and not {target, other} <= roles.analysis
        )
        if (by_user or by_repair) and not _has_proxy(imputation, target, other, other == time):
            if fraction <= _NEGLIGIBLE_FRACTION:
                negligible += [] if by_user else [(labels[other], labels[target])]
            elif by_user:
                excluded.append(other)
            else:
                withheld.append((labels[other], labels[target]))
    for kind, columns in (("outcome", outcomes), ("term", terms)):
        if excluded_labels := [labels[p] for p in columns if p in excluded]:
            notes.caution(
                f"The {kind} {format_list(excluded_labels)} was excluded from the imputation, "
                "which biases the coefficients toward zero.",
                advice="Add it to covariates."
                if get_trial_options(imputation)
                else "Remove it from not_predictors.",
                code="predictor_excluded",
                columns=excluded_labels,
            )
    _warn_omitted_predictors(imputation, outcomes, terms, time, row_mask, notes)
    analysis = formula or labels[[*outcomes, *terms]].tolist()
    remedy = (
        f"Impute again with analysis={analysis!r}, which keeps the model's columns as "
        "predictors of each other."
    )
    if not (pairs := withheld or negligible):
        return
    problem, code = _format_withheld_pairs(pairs), "predictor_withheld"
    added = set(labels[sorted(get_external_columns(imputation))])
    if unused_added := list(dict.fromkeys(other for other, _ in pairs if other in added)):
        targets = dict.fromkeys(target for other, target in pairs if other in added)
        problem = (
            f"{format_list(unused_added)} was added by assign and did not predict "
            f"{format_list(targets)}"
        )
        remedy = (
            "Add it to the table before imputing. If it is computed from other columns of the "
            "table, pass a function of the table to assign."
        )
    affected = dict.fromkeys(label for pair in pairs for label in pair)
    if withheld:
        problem += ", which biases the coefficients toward zero."
        notes.refuse(problem, remedy, code=code, columns=affected)
    else:
        problem += f", in at most {_NEGLIGIBLE_FRACTION:.0%} of rows."
        notes.remark(f"{problem} {remedy}", code=code, columns=affected)


def _warn_omitted_predictors(
    imputation: Imputation,
    outcomes: list[int],
    terms: list[int],
    time: int | None,
    row_mask: Mask,
    notes: Notes,
) -> None:
    """Warn if a column's imputation model omitted a column on the other side of the formula."""
    labels, cells = imputation.data.columns, imputation.cells
    outcomes, terms = (
        list(dict.fromkeys(find_source_column(imputation, p) for p in side))
        for side in (outcomes, terms)
    )
    omitted = {p: find_omitted_predictors(imputation, p) for p in [*outcomes, *terms] if p in cells}
    omitted_by_target: dict[int, list[Hashable]] = {}
    for target, other, _ in _iter_imputed_pairs(imputation, outcomes, terms, row_mask):
        unused = omitted[target][0]
        if other not in unused or other in imputation.roles.not_predictors:
            continue
        rows = cells[target].rows
        # Where both are missing, it is enough that one is imputed from the other.
        if other in omitted and target not in omitted[other][0]:
            rows = np.setdiff1d(rows, cells[other].rows)
        if row_mask[rows].sum() > _NEGLIGIBLE_FRACTION * row_mask.sum() and not _has_proxy(
            imputation, target, other, other == time, unused
        ):
            omitted_by_target.setdefault(target, []).append(labels[other])
    for target, others in omitted_by_target.items():
        notes.caution(
            f"{labels[target]!r} was imputed without {format_list(others)}, which biases the "
            "coefficients toward zero.",
            advice=omitted[target][1],
            code="predictor_omitted",
            columns=[labels[target], *others],
        )


def check_error_notes(imputation: Imputation, uses_columns: Callable[[set[int]], bool]) -> None:
    """Refuse a model that uses a column of a note of severity ``"error"``, or one derived from it.

    `uses_columns` returns whether the model uses any of the columns at some positions.
    """
    if imputation.verbatim:
        return
    for note in imputation.notes:
        if isinstance(note, Note) and note.severity == "error":
            invalid = set(get_positions(imputation.data.columns, note.columns))
            invalid |= {p for p, sources in get_sources(imputation).items() if sources & invalid}
            if not invalid or uses_columns(invalid):
                raise DataError(str(note))


def check_random_draws(imputation: Imputation, fit: Estimates) -> None:
    """Raise if the tables count as one imputation for a model."""
    if not imputation.verbatim and (reason := find_single_imputation(imputation, fit)):
        raise DataError(
            f"The {imputation.m} tables count as one imputation, because {reason}. Pooled "
            "intervals would be too narrow. Use a method that draws at random, such as mice with "
            "method='pmm', or bootstrap."
        )


def find_single_imputation(imputation: Imputation, fit: Estimates) -> str | None:
    """Return why the tables count as one imputation for a model, or None if they do not."""
    labels = imputation.data.columns
    imputed = {position for position, cells in imputation.cells.items() if len(cells.rows)}
    if fit.outcomes:
        imputed &= set(get_positions(labels, set(fit.outcomes).union(*fit.columns)))
    if not imputed:
        return None
    runs = get_runs(imputation)
    if predicting := [run["method"] for run in runs if _is_point_prediction(run)]:
        return f"the method {predicting[0]!r} predicts values and does not draw them"
    sources = get_sources(imputation)
    originals = sorted({s for p in imputed for s in sources.get(p, {p})} & imputation.cells.keys())
    methods = {name for p in originals for name in get_methods(imputation, labels[p])}
    if methods := {name for name in methods if not is_passive(name)}:
        if all(map(_is_prediction_method, methods)):
            return f"the method {min(methods)!r} predicts values and does not draw them"
        return None
    if originals and all(_has_constant_draws(imputation, position) for position in originals):
        cell_count = sum(len(imputation.cells[position].rows) for position in originals)
        if cell_count > _MAX_CHANCE_CELL_COUNT or not _has_only_donor_values(imputation, originals):
            return f"all have the same values in {format_list(labels[originals])}"
    return None


def _is_point_prediction(run: Mapping[str, Any]) -> bool:
    draws = run["method"] in _DRAWING_METHODS or run["parameters"].get("noise")
    return run["method"] in BUILTIN_METHODS and not draws


def _is_prediction_method(method: str) -> bool:
    # 2lonly.mean copies a cluster's own value, which is known.
    return is_point_prediction(method) and method != "2lonly.mean"


def _has_constant_draws(imputation: Imputation, position: int) -> bool:
    values = imputation.cells[position].values
    return bool(np.allclose(values, values[0], rtol=1e-12, atol=0))


def _has_only_donor_values(imputation: Imputation, positions: list[int]) -> bool:
    """Return whether every imputed value is also observed, so that draws can tie by chance."""
    return all(
        np.isin(cells.values[0], encode_like(imputation.data.iloc[:, p], cells.column)).all()
        for p, cells in imputation.cells.items()
        if p in positions
    )


def warn_point_predictions(imputation: Imputation, fit: Estimates, notes: Notes) -> None:
    """Warn of imputed values that are not random draws, which understate the variance."""
    methods = dict(imputation.details.get("methods", {}))
    if predicted := [label for label, name in methods.items() if _is_prediction_method(name)]:
        notes.caution(
            f"The missing values in {format_list(predicted)} got point predictions, not random "
            "draws, so pooled intervals are too narrow. Use a method such as 'pmm' or 'norm'.",
            code="no_random_draws",
            columns=predicted,
        )
    elif notes.verbatim and (reason := find_single_imputation(imputation, fit)):
        problem = f"Pooled intervals are too narrow, because {reason}."
        notes.repair(problem, "", code="no_random_draws")


def check_clusters(
    imputation: Imputation, outcomes: Collection[int], groups: Collection[int], notes: Notes
) -> None:
    """Refuse a mixed model whose outcome was imputed as if the rows were independent."""
    labels, runs = imputation.data.columns, get_runs(imputation)
    for outcome in imputation.cells.keys() & outcomes:
        label = labels[outcome]
        methods = [METHODS[name] for name in get_methods(imputation, label) if name in METHODS]
        is_single_level = any(not method.multilevel for method in methods) or any(
            run["method"] in ("mvn", "smcfcs", "amelia", "areg_impute")
            and not run["parameters"].get("intercs")
            for run in runs
        )
        fraction = len(imputation.cells[outcome].rows) / len(imputation.data)
        if not is_single_level or fraction <= _NEGLIGIBLE_FRACTION:
            continue
        unused = imputation.roles.not_predictors | imputation.withheld.get(outcome, frozenset())
        as_dummies = {p for p, column in imputation.schema.items() if not column.is_number} - unused
        respected = as_dummies.union(get_reshaped_positions(imputation, "subject"))
        if ignored := [labels[p] for p in groups if p not in respected]:
            problem = (
                f"{label!r} was imputed without regard to the clusters of {format_list(ignored)}, "
                "which understates their variance."
            )
            remedy = (
                f"Impute again with never_impute={label!r}, as a mixed model needs no imputed "
                "outcome, or with a multilevel method such as '2l.pan'."
            )
            notes.refuse(problem, remedy, code="clusters_ignored", columns=[label, *ignored])


def check_independent_rows(
    imputation: Imputation, fit: Estimates, row_mask: Mask, notes: Notes
) -> None:
    """Refuse a model for independent rows that is fitted to several visits of a trial's subject."""
    data, options = imputation.data, get_trial_options(imputation)
    if not options or (subject := options["subject"]) not in data.columns:
        return
    subjects = data[subject][row_mask]
    if subjects.duplicated().any() and not any(subject in columns for columns in fit.columns):
        notes.refuse(
            f"The model treats {len(subjects):,} rows of {subjects.nunique():,} subjects as "
            "independent, so its standard errors would be wrong.",
            f"Select one value of {options['visit']!r} with subset=, or pass model='mmrm' with "
            f"cluster={subject!r} and waves={options['visit']!r}.",
            code="repeated_visits",
            columns=[subject],
        )


def _iter_imputed_pairs(
    imputation: Imputation, outcomes: list[int], terms: list[int], row_mask: Mask
) -> Iterator[tuple[int, int, float]]:
    """Yield (imputed column, column on the other side of the formula, fraction of rows imputed)."""
    row_count = row_mask.sum()
    for targets, others in ((outcomes, terms), (terms, outcomes)):
        for target in targets:
            if target in imputation.cells and (
                rows := row_mask[imputation.cells[target].rows].sum()
            ):
                yield from ((target, other, rows / row_count) for other in others)


def _has_proxy(
    imputation: Imputation, target: int, absent: int, is_time: bool, omitted: Collection[int] = ()
) -> bool:
    """Return whether a predictor of `target` is a proxy for the column `absent`.

    The cumulative hazard is a proxy for a survival time (White and Royston 2009).
    """
    frame, schema = imputation.frame(), imputation.schema
    if absent in schema:
        values = pd.Series(encode_like(frame.iloc[:, absent], schema[absent]))
    else:
        values = pd.to_numeric(frame.iloc[:, absent], errors="coerce").reset_index(drop=True)
    unused = {
        target,
        absent,
        *omitted,
        *imputation.roles.not_predictors,
        *imputation.withheld.get(target, ()),
    }
    for position in schema.keys() - unused:
        candidate = encode_like(frame.iloc[:, position], schema[position])
        pair = pd.DataFrame({"absent": values, "candidate": candidate}).dropna()
        if pair.nunique().min() < 2:
            continue
        if abs(np.corrcoef(pair.rank().T)[0, 1]) >= (
            _MIN_HAZARD_CORRELATION if is_time else _MIN_PROXY_CORRELATION
        ):
            return True
        if (
            abs(np.corrcoef(pair.T)[0, 1]) >= _MIN_PROXY_CORRELATION
        ):  # mice drops one of such a pair.
            return True
        sorted_candidate = pair.sort_values(["absent", "candidate"])["candidate"]
        if is_time and sorted_candidate.is_monotonic_increasing and sorted_candidate.nunique() > 2:
            return True
    return False


def _format_withheld_pairs(pairs: Sequence[tuple[Hashable, Hashable]]) -> str:
    target = pairs[0][1]
    others = [other for other, imputed in pairs if imputed == target]
    other_targets = list(dict.fromkeys(imputed for _, imputed in pairs if imputed != target))
    suffix = f" (and likewise for {format_list(other_targets)})" if other_targets else ""
    return f"A repair kept {format_list(others)} from predicting {target!r}{suffix}"
