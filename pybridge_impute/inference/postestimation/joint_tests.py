"""Tests that several coefficients are all zero."""

from collections.abc import Hashable, Sequence
from itertools import product

import numpy as np

from ...common.formatting import format_list
from ...data.arrays import Floats
from ...errors import DataError, ParameterError
from .. import rules
from ..backends.model import Model
from ..estimates import Estimates


def run_wald_test(
    method: str, tested: list[Hashable], results: Sequence[Estimates], dfcom: float
) -> rules.Test:
    """Return the pooled Wald test, D1 or D2, that the coefficients `tested` are zero."""
    estimates = np.array(
        [result.values[list(map(result.terms.index, tested))] for result in results]
    )
    covariances = np.array([result.get_covariance(tested) for result in results])
    _check_nonsingular(covariances, tested)
    if method == "D2" and len(results) > 1:
        return rules.compute_d2(estimates, covariances)
    return rules.compute_d1(estimates, covariances, dfcom)


def run_likelihood_ratio_test(
    tested: list[Hashable], terms: list[Hashable], model: Model | None, verbatim: bool
) -> rules.Test:
    """Return the pooled likelihood ratio test, D3, that the coefficients `tested` are zero."""
    if model is not None and model.spec.supports_d3:
        null = np.array([term not in tested for term in terms])
        is_normal = model.options["family"] == "gaussian"
        mice_supports = (
            not model.spec.is_mixed
            and "quasi" not in model.options["family"]
            and "offset" not in model.formula.functions
            and model.selection.weights is None
            and "(Intercept)" in set(terms).difference(tested)
        )
        if mice_supports and (verbatim or not is_normal):
            return model.run_mice_d3(null)
        if is_normal:
            ratios = model.compute_deviances(null) - model.compute_deviances(np.ones_like(null))
            return rules.compute_d3(ratios[0], ratios[1], len(tested))
    raise ParameterError(
        "D3 is for 'lm', 'lmer' and 'glm'. A family other than 'gaussian' needs a likelihood, "
        "an intercept, and no offset or weights. Use method='D1'."
    )


def compare_mixed_models(
    model: Model, fit: Estimates, null_model: Model, null_fit: Estimates
) -> rules.Test:
    """Return D3 for two nested "lmer" models, which may differ in their random effects too."""
    variances, null_variances = map(_get_variance_parameters, (fit, null_fit))
    if extra := null_variances - variances:
        raise ParameterError(
            f"The null model has random effects of {format_list(sorted({g for g, _ in extra}))} "
            "that this one lacks. Call test on the larger of two nested models."
        )
    parameter_count = len(fit.terms) - len(null_fit.terms) + len(variances - null_variances)
    if not parameter_count:
        raise ParameterError(
            "There is no term to test. Pass a smaller model or term names as null."
        )
    ratios = null_model.compute_deviances(np.ones(len(null_fit.terms), dtype=bool))
    ratios -= model.compute_deviances(np.ones(len(fit.terms), dtype=bool))
    return rules.compute_d3(ratios[0], ratios[1], parameter_count)


def _get_variance_parameters(fit: Estimates) -> set[tuple[str, frozenset[str]]]:
    """Return the group and the terms of each variance and covariance of the random effects."""
    return {
        (group, frozenset(pair))
        for group, covariance in (fit.components.covariances if fit.components else ())
        for pair in product(covariance.index, repeat=2)
    }


def _check_nonsingular(covariances: Floats, names: list[Hashable]) -> None:
    for covariance in covariances if len(names) > 1 else ():
        errors = np.sqrt(np.diag(covariance))
        if not errors.all() or np.linalg.eigvalsh(covariance / np.outer(errors, errors))[0] < 1e-12:
            raise DataError(
                f"The covariance matrix of {format_list(names)} is singular, as when there are "
                "more terms than clusters. Test fewer terms."
            )
