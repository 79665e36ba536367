"""Generalised linear models, by iteratively reweighted least squares.

R's covariance matrix uses the weights from before its last iteration, so it depends on the starting
values and the stopping rule in about the fifth digit. Both are therefore those of R's ``glm``, and
no fit starts from another imputation's estimates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ....data.arrays import Floats
from ....errors import DataError
from ...models import LINKS
from .frame import Sample
from .linear import Fit, compute_drift, orthonormalize

_MAX_ITERATIONS = 25
_DEVIANCE_TOLERANCE = 1e-8
_RANK_TOLERANCE = 1e-11
_EPSILON = float(np.finfo(np.float64).eps)
_PROBABILITY_LINKS = ("logit", "probit", "cloglog", "cauchit")
_LINK_FUNCTIONS: frozendict[str, Callable[[Any], Any]] = frozendict(
    {
        "identity": np.positive,
        "log": np.log,
        "logit": special.logit,
        "probit": special.ndtri,
        "cloglog": lambda mean: np.log(-np.log1p(-mean)),
        "cauchit": lambda mean: np.tan(np.pi * (mean - 0.5)),
        "sqrt": np.sqrt,
        "inverse": np.reciprocal,
        "1/mu^2": lambda mean: mean**-2,
    }
)


class _Family(NamedTuple):
    """A variance function, a row's deviance, and the open interval of the mean."""

    variance: Callable[[Any], Any]
    deviance: Callable[[Any, Any], Any]
    low: float = 0
    high: float = np.inf


_FAMILIES = frozendict(
    {
        "gaussian": _Family(np.ones_like, lambda y, mean: (y - mean) ** 2, low=-np.inf),
        "binomial": _Family(
            lambda mean: mean * (1 - mean),
            lambda y, mean: 2 * (special.rel_entr(y, mean) + special.rel_entr(1 - y, 1 - mean)),
            high=1,
        ),
        "poisson": _Family(np.positive, lambda y, mean: 2 * special.kl_div(y, mean)),
        "Gamma": _Family(np.square, lambda y, mean: 2 * ((y - mean) / mean - np.log(y / mean))),
        "inverse.gaussian": _Family(
            lambda mean: mean**3, lambda y, mean: (y - mean) ** 2 / (y * mean**2)
        ),
    }
)


def compute_means(link: str, predictor: Floats) -> Floats:
    """Invert the link. Like R, keep probabilities and rates away from their limits."""
    means: Floats = 1 / predictor if link == "inverse" else LINKS[link].inverse(predictor)
    if link in _PROBABILITY_LINKS or link == "log":
        return means.clip(_EPSILON, np.inf if link == "log" else 1 - _EPSILON)
    return means


def _compute_slopes(link: str, predictor: Floats, means: Floats) -> Floats:
    if link in ("logit", "log"):
        return means * (1 - means) if link == "logit" else means
    slopes: Floats = LINKS[link].derivative(predictor)
    return np.maximum(slopes, _EPSILON) if link in _PROBABILITY_LINKS else slopes


def _prepare_outcome(sample: Sample, family: str) -> tuple[Floats, Floats, Floats]:
    """Validate the outcome, and return it with the prior weights and the starting means."""
    y, weights, trials = sample.y, sample.weights, sample.weights
    if y.ndim == 2:
        trials = y.sum(axis=1)
        y, weights = np.where(trials == 0, 0, y[:, 0] / trials), weights * trials
    low, high = _FAMILIES[family].low, _FAMILIES[family].high
    is_closed = family in ("binomial", "poisson")
    if y.max() > high or min(y.min(), trials.min()) < low or (y.min() == low and not is_closed):
        domain = {"binomial": "from 0 to 1", "poisson": "of at least 0"}.get(family, "above 0")
        raise DataError(
            f"family={family!r} needs an outcome {domain}, but it runs from {y.min():g} to "
            f"{y.max():g}. Correct the outcome, or choose another family."
        )
    if family == "binomial":
        return y, weights, (trials * y + 0.5) / (trials + 1)
    return y, weights, y + 0.1 if family == "poisson" else y


def fit_glm(sample: Sample, family: str, link: str) -> Fit:
    """Fit R's ``glm``."""
    name = family.removeprefix("quasi")
    spec, (y, prior, means) = _FAMILIES[name], _prepare_outcome(sample, name)
    if name == "binomial" and ((y == 0) | (y == 1)).all():  # The same deviance, but faster.
        spec = spec._replace(deviance=lambda y, mean: -2 * np.log(np.abs(1 - y - mean)))
    basis = orthonormalize(sample.x * np.sqrt(prior)[:, np.newaxis], _RANK_TOLERANCE)
    q = basis.matrix.T @ sample.x.T

    def compute_deviance(predictor: Floats) -> tuple[Floats, float]:
        """Return the means and the deviance, which is NaN outside the parameter space."""
        means = compute_means(link, predictor)
        is_valid = spec.low < means.min() and means.max() < spec.high
        return means, float(prior @ spec.deviance(y, means)) if is_valid else np.nan

    predictor = _LINK_FUNCTIONS[link](means)
    means, deviance = compute_deviance(predictor)
    if not (np.isfinite(deviance) and np.isfinite(predictor).all()):
        raise _build_range_error(family, link)
    coefficients, converged = np.full(len(q), np.nan), False
    for _ in range(_MAX_ITERATIONS):
        slopes = _compute_slopes(link, predictor, means)
        weights = prior * slopes**2 / spec.variance(means)
        weighted = q * weights
        information = weighted @ q.T
        working_outcome = predictor - sample.offset + (y - means) / slopes
        previous, previous_deviance = coefficients, deviance
        coefficients = np.linalg.solve(information, weighted @ working_outcome)
        is_truncated = False
        for _ in range(_MAX_ITERATIONS + 1):
            predictor = coefficients @ q + sample.offset
            means, deviance = compute_deviance(predictor)
            if np.isfinite(deviance):
                break
            coefficients, is_truncated = (coefficients + previous) / 2, True
        else:
            raise _build_range_error(family, link)
        if converged := abs(deviance - previous_deviance) < _DEVIANCE_TOLERANCE * (deviance + 0.1):
            break
    residuals = (y - means) / _compute_slopes(link, predictor, means)
    dfcom, inverse = int(np.count_nonzero(prior)) - len(q), np.linalg.inv(information)
    dispersion = 1.0
    if family not in ("binomial", "poisson"):
        dispersion = weights @ residuals**2 / dfcom if dfcom else np.nan
    drift = None
    if name in ("binomial", "poisson") and not len(basis.aliased):
        drift = compute_drift(sample.x, basis.matrix @ inverse @ (weighted @ residuals))
    warnings = ["The fit stopped at the boundary of the parameter space."] if is_truncated else []
    if family in ("binomial", "poisson"):
        if min(means.min(), spec.high - means.max()) < 10 * _EPSILON:
            warnings.append("Some fitted means are numerically at a limit of the outcome's range.")
        counts = prior * y if family == "binomial" and sample.y.ndim == 1 else sample.y
        if (np.abs(counts - counts.round()) > 1e-3).any():
            warnings.append(f"family={family!r} is for counts, but some are non-integer.")
    return Fit(
        *basis.restore(coefficients, dispersion * inverse),
        dfcom,
        deviance,
        converged,
        drift,
        warnings=tuple(warnings),
    )


def _build_range_error(family: str, link: str) -> DataError:
    unrestricted_link = {"binomial": "logit", "gaussian": "identity"}.get(
        family.removeprefix("quasi"), "log"
    )
    remedy = f"Use link={unrestricted_link!r}."
    if link == unrestricted_link:
        remedy = "Check the outcome for extreme values, or fit model='lm' to its logarithm."
    return DataError(
        f"With link={link!r}, the fit found no coefficients whose means are all valid for "
        f"family={family!r}. {remedy}"
    )


def compute_log_likelihood(deviance: float, row_count: int, family: str) -> float:
    """Return R's ``logLik`` of an unweighted fit, up to a constant of the outcome."""
    if family in ("binomial", "poisson"):
        return -deviance / 2
    if family != "Gamma":
        return float(-row_count / 2 * np.log(deviance))
    shape = row_count / deviance
    return float(row_count * (shape * np.log(shape) - shape - special.gammaln(shape) - 0.5))
