"""Sentences on a trial's missing outcomes, generated from the record of what ran."""

from collections.abc import Mapping
from typing import Any

from ..common.formatting import format_count
from ..core.result import Imputation
from ..imputers.reference_based.strategies import REFERENCE_STRATEGIES, STRATEGIES
from ..inference.postestimation.designs import format_value
from ..inference.validation.omitted import get_trial_options
from .formatting import join_items

_ASSUMPTION_OPTIONS = ("strategy", "reference", "delta")
_VARIANCES = frozendict(
    rubin="Rubin's rules give an information-anchored variance.",
    jackknife="The jackknife estimates the frequentist variance.",
    anchored_jackknife=(
        "The jackknife holds each value's departure from missing at random fixed, which gives an "
        "information-anchored variance."
    ),
)


def describe_assumption(imputation: Imputation) -> str:
    """Return the assumption about the missing outcomes, or "" for another imputation method."""
    if not imputation.cells:
        return "No value was imputed; the likelihood assumes that outcomes are missing at random."
    if not (options := get_trial_options(imputation)):
        return ""
    if runs := imputation.provenance.get("parts"):
        settings = dict.fromkeys(
            ", ".join(
                f"{name} = {value}"
                for name in _ASSUMPTION_OPTIONS
                if (value := run["parameters"].get(name)) is not None
            )
            or run["method"]
            for run in runs
        )
        if len(settings) > 1 or "strategy_counts" not in imputation.details:
            return f"The joined imputations had the assumptions {'; '.join(settings)}."
    counts = _get_strategy_counts(imputation)
    if not counts or set(counts) == {"MAR"}:
        text = "The missing outcomes were imputed as missing at random."
    else:
        parts = [f"{STRATEGIES[k]} for {format_count(n, 'subject')}" for k, n in counts.items()]
        text = f"Outcomes after dropout were imputed under {join_items(parts)}"
        if not counts.keys().isdisjoint(REFERENCE_STRATEGIES):
            text += f", with {format_value(options['reference'])} as the reference arm"
        text += ". Intermittent values were imputed as missing at random."
    delta = options["delta"]
    deltas = delta if isinstance(delta, Mapping) else {"every arm": delta}
    if shifts := [f"{value:g} in {arm}" for arm, value in deltas.items() if value]:
        text += f" The values after dropout were then shifted by {join_items(shifts)}."
    if options["bounds"] is not None:
        text += f" Imputed values were limited by bounds = {options['bounds']}."
    return text


def describe_variance(imputation: Imputation) -> str:
    """Return which variance a reference-based analysis estimates, or "" if the two coincide."""
    options = get_trial_options(imputation)
    if not options or set(_get_strategy_counts(imputation)) <= {"MAR"}:
        return ""
    return _VARIANCES[options["inference"]]


def describe_trial_run(run: Mapping[str, Any], software: str, seed: str) -> str:
    """Return sentences on the imputation model of one run of ``reference_based``."""
    options = run["parameters"]

    def join_names(option: str) -> str:
        names = options[option]
        return (
            "" if names is None else join_items(names if isinstance(names, list) else [names], 40)
        )

    terms = [f"a mean for each {options['group']} and {options['visit']}"]
    if names := join_names("covariates"):
        terms.append(f"effects of {names} at each visit")
    if names := join_names("common_covariates"):
        terms.append(f"effects of {names} common to all visits")
    scope = "common to all arms" if options["covariance"] == "common" else "for each arm"
    terms.append(f"an unstructured covariance matrix {scope}")
    if options["inference"] == "rubin":
        method = (
            f"were imputed {format_count(options['m'], 'time')} from the posterior of a "
            "multivariate normal model (Carpenter, Roger and Kenward 2013)"
        )
        software += f" ({seed})"
    else:
        method = (
            "were replaced by their conditional means under a multivariate normal model, fitted by "
            "restricted maximum likelihood (Wolbers et al. 2022)"
        )
    return (
        f"Missing values of {options['outcome']} {method}, using {software}. The model had "
        f"{'; '.join(terms[:-1])}; and {terms[-1]}."
    )


def _get_strategy_counts(imputation: Imputation) -> dict[str, int]:
    """Return the number of subjects that dropped out, by the strategy that applied to them."""
    groups = imputation.details.get("groups", {"": imputation.details}).values()
    counts = {
        name: sum(details.get("strategy_counts", {}).get(name, 0) for details in groups)
        for name in STRATEGIES
    }
    return {name: count for name, count in counts.items() if count}
