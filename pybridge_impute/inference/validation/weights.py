"""Detection of sampling weights that a model would read as frequencies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...common.notes import Notes
from ...core.result import Imputation
from ...data.encode import get_content_type, to_floats
from ..estimates import Estimates
from ..models import MODELS
from ..selection import Selection

# The families whose dispersion is fixed at 1, so that a weight multiplies a row's information.
_COUNT_FAMILIES = ("binomial", "poisson", "negativebinomial")
# Integer weights with a larger mean are taken as frequencies only if the caller confirms it.
_MAX_MEAN_FREQUENCY = 10


def check_frequency_weights(
    imputation: Imputation,
    arguments: Mapping[str, Any],
    selection: Selection,
    fit: Estimates,
    analyses: Sequence[Any],
    notes: Notes,
) -> None:
    """Raise or warn if the model counts a row of weight w as w rows, and the caller may not.

    `arguments` are those of `with_`, with the defaults of the model filled in.
    """
    if selection.weights is None or arguments.get("frequency_weights"):
        return
    weights = selection.weights[selection.kept]
    is_fractional = bool((weights % 1).any())
    if (weights == 1).all() or fit.clusters:
        return
    if spec := MODELS.get(arguments["model"]) if isinstance(arguments["model"], str) else None:
        is_robust = is_fractional and spec.is_robust_with_fractional_weights
        if is_robust or spec.weight_type == "sampling":
            return
        family = arguments.get("family")
    else:
        is_glm = type(analyses[0].model).__name__ == "GLM"
        family = type(analyses[0].model.family).__name__.lower() if is_glm else None
    if not (spec and spec.weight_type == "frequency") and (
        family not in _COUNT_FAMILIES or _is_ratio_outcome(imputation, arguments["analysis"], fit)
    ):
        return
    problem = (
        "The model counts a row of weight w as w observations, so its standard errors are those "
        f"of {weights.sum() / imputation.m:,.0f} observations, not "
        f"{len(weights) / imputation.m:,.0f}."
    )
    remedy = (
        "For sampling or inverse-probability weights, use model='svyglm', 'svycoxph' or 'geeglm', "
        "which run in R, or add cluster(id) to a survival model. If the weights are counts, pass "
        "frequency_weights=True."
    )
    if is_fractional or weights.mean() > _MAX_MEAN_FREQUENCY:
        notes.refuse(problem, remedy, code="weights_read_as_frequencies")
    else:
        notes.caution(problem, advice=remedy, code="weights_read_as_frequencies")


def _is_ratio_outcome(imputation: Imputation, formula: str, fit: Estimates) -> bool:
    """Return whether the outcome is a proportion or rate, whose weights are its denominators."""
    response = formula.partition("~")[0].strip()
    if response.strip("`") not in map(str, fit.outcomes):
        return "/" in response and not {"<", ">", "="}.intersection(response)
    outcome = imputation.data.iloc[:, list(map(str, imputation.data)).index(response.strip("`"))]
    return get_content_type(outcome) == "numeric" and bool(np.nansum(to_floats(outcome) % 1))
