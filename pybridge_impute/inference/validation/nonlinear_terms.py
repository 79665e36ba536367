"""The check that the imputation models had the interactions and curves of the analysis."""

from collections.abc import Collection, Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...common.notes import Notes
from ...core.operations.derive import get_external_columns, get_sources, is_linear_in
from ...core.result import Imputation
from ...data.arrays import Mask
from ...data.encode import encode_like
from ...formula.monomials import (
    Monomial,
    expand_formula,
    format_formula,
    is_covered,
    parse_python_terms,
    parse_r_formula,
)
from ...formula.parser import Formula
from ...imputers.mice.methods import is_passive
from ..estimates import SURVIVAL_RATIOS, Estimates
from .omitted import (
    get_methods,
    get_positions,
    get_runs,
    get_stratifying_positions,
    get_trial_options,
)

_MAX_ATTENUATION = 0.1
# The relative bias of a term, divided by the fraction of rows that were imputed without it, by the
# role of the imputed column. Simulations of x * z and x^2 under pmm and norm, with 10% to 40%
# missing, gave 0.6 to 1.1 for the outcome and 0 to 0.9 for a covariate.
_OUTCOME_WEIGHT, _COVARIATE_WEIGHT = 0.8, 0.5
_NONLINEAR_METHODS = {"cart", "rf", "quadratic"}
_CHAINED_METHODS = ("mice", "smcfcs")
_LINEAR_METHODS = (*_CHAINED_METHODS, "mvn", "amelia", "areg_impute", "reference_based")
_TRIAL_REMEDY = (
    "Impute again with a subgroup's column in by=, or with a curve's terms as columns in "
    "covariates. Otherwise remove the term."
)
# For the ratio or link of each model that smcfcs has, the argument that selects it.
_SMCFCS_FAMILY_ARGUMENTS = frozendict(
    identity="",
    hazard_ratio="",
    odds_ratio=', family="binomial"',
    rate_ratio=', family="poisson"',
)


def check_nonlinear_terms(
    imputation: Imputation,
    fit: Estimates,
    kept: Mask,
    formula: Formula | None,
    formula_text: str | None,
    notes: Notes,
) -> None:
    """Reject a product, power or spline that linear imputation models would attenuate.

    `kept` is the mask of the model's rows. `formula` and `formula_text` are None unless R fits it.
    """
    labels = imputation.data.columns.tolist()
    runs = [run for run in get_runs(imputation) if _has_known_models(run)]
    if not runs or not imputation.cells:
        return
    if formula:
        model_monomials = expand_formula(formula)
    else:
        names = (str(t) if t in labels else str(t).rpartition(": ")[2] for t in fit.terms)
        model_monomials = {
            monomial for name in names for monomial in parse_python_terms(name, labels)
        }
    sources = get_sources(imputation)
    monomials = _substitute_sources(imputation, model_monomials, sources)
    model_outcomes = get_positions(labels, fit.outcomes)
    outcomes = list(dict.fromkeys(s for p in model_outcomes for s in sorted(sources.get(p, {p}))))
    included = [_get_included_terms(imputation, run) for run in runs]
    requested = [_get_analysis_terms(imputation, run) for run in runs]
    attenuations, incompatible = {}, set[int]()
    strata = get_stratifying_positions(imputation)
    if trial_options := get_trial_options(imputation):  # Each visit has its own coefficients.
        strata.update(get_positions(labels, [trial_options["visit"]]))
    for monomial in sorted({tuple(p for p in m if p not in strata) for m in monomials}):
        if len(monomial) < 2 or all(is_covered(monomial, terms) for terms in included):
            continue
        is_requested = all(is_covered(monomial, terms) for terms in requested)
        weights = _get_column_weights(imputation, monomial, outcomes, is_requested)
        attenuation = _estimate_attenuation(imputation, weights, outcomes, kept)
        if attenuation > (_MAX_ATTENUATION if is_requested else 0) and not (
            _is_spanned_by_predictors(imputation, monomial, outcomes)
        ):
            attenuations[monomial] = attenuation
            incompatible.update(weights if is_requested else ())
    if not attenuations:
        return
    # In analysis=, a dot would also expand to the identifiers and dates.
    has_dot = formula is not None and formula.has_dot
    if (
        formula_text is None
        or has_dot
        or sources.keys() & {*model_outcomes}.union(*model_monomials)
    ):
        is_survival = fit.ratio in SURVIVAL_RATIOS and bool(outcomes)
        is_score = not is_survival and _is_scale_score(imputation, model_outcomes, outcomes)
        formula_text = format_formula(
            outcomes, monomials, labels, is_survival=is_survival, is_score=is_score
        )
    maximum = max(attenuations.values())
    terms = [m for m, a in attenuations.items() if a > _MAX_ATTENUATION] or list(attenuations)
    curves = {m[0]: labels[m[0]] for m in terms if len(set(m)) == 1}
    products = {":".join(str(labels[p]) for p in dict.fromkeys(m)) for m in terms if m[0] != m[-1]}
    descriptions = [
        *([f"the interaction {format_list(sorted(products))}"] if products else []),
        *([f"the curve in {format_list(curves.values())}"] if curves else []),
    ]
    problem = (
        f"The imputation models lacked {' and '.join(descriptions)}, which biases its "
        f"coefficients toward zero by an estimated {max(maximum, 0.01):.0%}."
    )
    remedy = f"Impute again with {_format_calls(formula_text, fit)}."
    if trial_options:
        remedy = _TRIAL_REMEDY
    elif incompatible:
        remedy = (
            f"analysis= did not apply to {format_list(labels[p] for p in sorted(incompatible))}. "
            "Add the terms to formulas or as passive columns, or name a method such as 'pmm' in "
            "method."
        )
    columns = [labels[position] for position in sorted(set().union(*terms))]
    if maximum > _MAX_ATTENUATION:
        notes.refuse(problem, remedy, code="nonlinear_term_omitted", columns=columns)
    else:
        notes.remark(f"{problem} {remedy}", code="nonlinear_term_omitted", columns=columns)


def _is_scale_score(imputation: Imputation, outcomes: list[int], items: list[int]) -> bool:
    """Return whether the only outcome is a linear function of the sum of several numeric items."""
    frame = imputation.frame()
    if len(outcomes) != 1 or len(items) < 2:
        return False
    table = frame.iloc[:, [*outcomes, *items]]
    if not all(map(pd.api.types.is_numeric_dtype, table.dtypes)):
        return False
    table = table.astype(float)
    return bool(abs(table.iloc[:, 0].corr(table.iloc[:, 1:].sum(axis=1))) > 1 - 1e-9)


def _format_calls(formula_text: str, fit: Estimates) -> str:
    """Return the calls of `impute` that are compatible with a model: smcfcs, if it applies."""
    analysis = f"analysis={_quote_text(formula_text)}"
    mice_call = f'impute(data, "mice", {analysis})'
    if formula_text.startswith(("cbind(", "rowMeans(")):  # smcfcs takes one outcome column.
        return mice_call
    # Apart from an intercept, ancillary terms are thresholds or scales.
    is_supported = fit.term_dfcom is None and fit.components is None and len(fit.ancillary) < 2
    family = _SMCFCS_FAMILY_ARGUMENTS.get(fit.ratio or fit.link or "")
    if family is None or not is_supported or (fit.ratio == "odds_ratio" and fit.link != "logit"):
        return mice_call
    return f'impute(data, "smcfcs", {analysis}{family}) or {mice_call}'


def _quote_text(text: str) -> str:
    return repr(text) if '"' in text or "\\" in text else f'"{text}"'


def _has_known_models(run: Mapping[str, Any]) -> bool:
    """Return whether this package made a run, by a method whose models are linear by default."""
    return run["method"] in _LINEAR_METHODS and "pybridge_impute" in run["versions"]


def _substitute_sources(
    imputation: Imputation, monomials: Collection[Monomial], sources: Mapping[int, set[int]]
) -> set[Monomial]:
    """Rewrite monomials in the columns that the imputer saw, not those that `assign` derived."""
    substituted = {
        tuple(sorted(positions))
        for monomial in monomials
        for positions in product(*(sources.get(p, {p}) for p in monomial))
    }
    main_effects = {m[0]: sources.get(m[0], {m[0]}) for m in monomials if len(m) == 1}
    for position in main_effects.keys() & sources.keys():
        # Beside its sources, a derived column contributes only its nonlinear part.
        inputs = sorted(sources[position])
        others = [columns for p, columns in main_effects.items() if p != position]
        if all({source} in others for source in inputs):
            frame = imputation.frame()
            if not is_linear_in(imputation, frame.iloc[:, position], inputs):
                substituted.add(tuple(inputs * 2 if len(inputs) == 1 else inputs))
    # Every function of a categorical or binary column is linear in its dummies.
    linear = {p for m in substituted for p in m if m.count(p) > 1 and not _can_curve(imputation, p)}
    return {
        tuple(p for j, p in enumerate(m) if p not in linear or p not in m[:j]) for m in substituted
    }


def _can_curve(imputation: Imputation, position: int) -> bool:
    column = imputation.schema.get(position)
    return bool(column and column.is_number and imputation.data.iloc[:, position].nunique() > 2)


def _get_analysis_terms(imputation: Imputation, run: Mapping[str, Any]) -> set[Monomial]:
    """Return the monomials in a run's `analysis`.

    Plain mice has no such argument, and version 0.2.0, which stored no formulas, used only the
    main effects.
    """
    parameters = run["parameters"]
    is_repaired_mice = run["method"] == "mice" and not parameters.get("verbatim")
    if not (is_repaired_mice or run["method"] == "smcfcs") or not imputation.roles.formulas:
        return set()
    labels, analysis = imputation.data.columns.tolist(), parameters.get("analysis")
    items: Iterable[object] = analysis if isinstance(analysis, list) else [analysis]
    texts = [item for item in items if isinstance(item, str) and "~" in item]
    return {monomial for text in texts for monomial in parse_r_formula(text, labels) or ()}


def _get_included_terms(imputation: Imputation, run: Mapping[str, Any]) -> set[Monomial]:
    """Return the monomials in a run's `formulas` and passive predictors."""
    if run["method"] not in _CHAINED_METHODS:
        return set()
    labels, formulas = imputation.data.columns.tolist(), run["parameters"].get("formulas")
    texts = []
    imputed = [labels[position] for position in imputation.cells]
    if isinstance(formulas, Mapping):
        texts += [formulas[str(label)] for label in imputed if str(label) in formulas]
    matrix: pd.DataFrame | None = imputation.details.get("predictor_matrix")
    for label in labels if matrix is None else matrix.columns:
        for method in filter(is_passive, get_methods(imputation, label)):
            if matrix is None or matrix.loc[matrix.index.isin(imputed), label].to_numpy().any():
                texts.append(f"~ I({method.partition('~')[2]})")
    return {monomial for text in texts for monomial in parse_r_formula(text, labels) or ()}


def _is_spanned_by_predictors(
    imputation: Imputation, monomial: Monomial, outcomes: list[int]
) -> bool:
    """Return whether the table held a term as a column of its own, such as a precomputed x * z."""
    frame, schema = imputation.frame(), imputation.schema
    if not all(p in schema and len(schema[p].levels) <= 2 for p in monomial):
        return False
    unused = {*outcomes, *get_sources(imputation), *get_external_columns(imputation)}
    unused.update(
        imputation.roles.not_predictors, *(imputation.withheld.get(p, ()) for p in outcomes)
    )
    values = np.prod([encode_like(frame.iloc[:, p], schema[p]) for p in monomial], axis=0)
    return is_linear_in(imputation, pd.Series(values), schema.keys() - unused)


def _get_column_weights(
    imputation: Imputation, monomial: Monomial, outcomes: list[int], is_requested: bool
) -> dict[int, float]:
    """Return the weights of the columns that were imputed without a term.

    `is_requested` is whether `analysis` had the term.
    """
    labels, weights = imputation.data.columns, {}
    notes = [note for note in imputation.notes if note.code == "compatible_draws"]
    compatible = {label for note in notes for label in note.columns} if is_requested else set()
    for position in imputation.cells.keys() & {*monomial, *outcomes}:
        methods = get_methods(imputation, labels[position])
        is_nonlinear = bool(methods) and set(methods) <= _NONLINEAR_METHODS
        # The sources of a passive covariate are drawn compatibly instead of the covariate.
        is_inlined = is_requested and position not in outcomes and any(map(is_passive, methods))
        if not (is_nonlinear or is_inlined or labels[position] in compatible):
            weights[position] = _OUTCOME_WEIGHT if position in outcomes else _COVARIATE_WEIGHT
    return weights


def _estimate_attenuation(
    imputation: Imputation, weights: Mapping[int, float], outcomes: list[int], kept: Mask
) -> float:
    """Return the expected relative bias of a term's coefficient toward zero."""
    row_weights = np.zeros(len(kept))
    for position in weights.keys() - outcomes:
        row_weights[imputation.cells[position].rows] = weights[position]
    # An imputed outcome follows its own model, whatever the covariates in its row.
    for position in sorted(imputation.cells.keys() & outcomes, key=weights.__contains__):
        row_weights[imputation.cells[position].rows] = weights.get(position, 0)
    return float(row_weights[kept].mean())
