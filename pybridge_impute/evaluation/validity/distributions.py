"""The distribution of the incomplete column given its two predictors, for each kind of column."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, softmax

from ...data.arrays import Floats
from ...native.regression import Fit, fit_conditional_logit, fit_linear


def draw_parameters(fit: Fit, rng: np.random.Generator, *, is_linear: bool = False) -> Fit:
    """Draw from the posterior under a flat prior: exact if `is_linear`, else asymptotic."""
    scale = (fit.dfcom / rng.chisquare(fit.dfcom)) ** 0.5 if is_linear else 1.0
    noise = np.linalg.cholesky(fit.covariance) @ rng.normal(size=len(fit.coefficients))
    return fit._replace(coefficients=fit.coefficients + scale * noise, sigma=scale * fit.sigma)


@dataclass(frozen=True)
class Continuous:
    """A normal linear model of the column, or of its logarithm.

    `location` and `scale` roughly standardize the column for the analysis model.
    """

    coefficients: tuple[float, ...]
    sigma: float
    location: float
    scale: float
    is_logarithmic: bool = False
    labels: tuple[str, ...] = ()

    def draw_values(
        self, z: Floats, rng: np.random.Generator, count: int = 1, fit: Fit | None = None
    ) -> Floats:
        """Draw `count` values for each row of `z`, under `fit` or else the true parameters."""
        coefficients = self.coefficients if fit is None else fit.coefficients
        noise = rng.normal(0, self.sigma if fit is None else fit.sigma, (len(z), count))
        values: Floats = (z @ coefficients)[:, None] + noise
        return np.exp(values) if self.is_logarithmic else values

    def draw_posterior(self, z: Floats, x: Floats, rng: np.random.Generator) -> Fit:
        """Draw the parameters given complete data."""
        fit = fit_linear(z, np.log(x) if self.is_logarithmic else x)
        return draw_parameters(fit, rng, is_linear=True)

    def encode_values(self, x: Floats) -> Floats:
        """Return the column's regressors in the analysis model, along a new last axis."""
        return (x[..., None] - self.location) / self.scale


@dataclass(frozen=True)
class Discrete:
    """A log-linear model of the codes 0, 1, ..., with `labels` if they are categories.

    `build_features` maps the predictors to an array of shape (row, code, coefficient), and
    `regressors` has a row for each code.
    """

    build_features: Callable[[Floats], Floats]
    coefficients: tuple[float, ...]
    offsets: Floats
    regressors: Floats
    labels: tuple[str, ...] = ()

    def draw_values(
        self, z: Floats, rng: np.random.Generator, count: int = 1, fit: Fit | None = None
    ) -> Floats:
        """Draw `count` codes for each row of `z`, under `fit` or else the true parameters."""
        coefficients = self.coefficients if fit is None else fit.coefficients
        cumulative = softmax(self.build_features(z) @ coefficients + self.offsets, 1).cumsum(1)
        codes: Floats = (rng.random((len(z), count, 1)) > cumulative[:, None, :-1]).sum(2, float)
        return codes

    def draw_posterior(self, z: Floats, x: Floats, rng: np.random.Generator) -> Fit:
        """Draw the parameters given complete data."""
        fit = fit_conditional_logit(self.build_features(z), self.offsets, x.astype(np.intp))
        return draw_parameters(fit, rng)

    def encode_values(self, x: Floats) -> Floats:
        """Return the column's regressors in the analysis model, along a new last axis."""
        codes = np.clip(np.rint(x), 0, len(self.regressors) - 1).astype(np.intp)
        if self.labels:
            return self.regressors[codes]
        # An imputer may return a fraction for a count, which the analysis takes as it is.
        slope = self.regressors[1] - self.regressors[0]
        regressors: Floats = self.regressors[0] + x[..., None] * slope
        return regressors


_COUNTS = np.arange(16.0)


def _build_interactions(scores: Floats, z: Floats) -> Floats:
    """Return the products of each code's `scores` and each row's predictors."""
    return (scores[None, :, :, None] * z[:, None, None, :]).reshape(len(z), len(scores), -1)


def _build_adjacent_category_features(z: Floats) -> Floats:
    intercepts = _build_interactions(np.eye(4)[:, 1:], z[:, :1])
    return np.concatenate(
        [intercepts, _build_interactions(np.arange(4.0)[:, None], z[:, 1:])], axis=2
    )


DISTRIBUTIONS: frozendict[str, Continuous | Discrete] = frozendict(
    normal=Continuous((2, 0.5, 0.4), sigma=1, location=2, scale=1.2),
    skewed=Continuous((0, 0.3, 0.25), sigma=0.6, location=1.3, scale=1.1, is_logarithmic=True),
    count=Discrete(
        lambda z: _build_interactions(_COUNTS[:, None], z),
        (0.6, 0.25, 0.2),
        -gammaln(_COUNTS + 1),
        (_COUNTS[:, None] - 2) / 1.6,
    ),
    binary=Discrete(
        lambda z: _build_interactions(np.eye(2)[:, 1:], z),
        (-0.4, 0.7, 0.5),
        np.zeros(2),
        2 * np.eye(2)[:, 1:],
        ("no", "yes"),
    ),
    nominal=Discrete(
        lambda z: _build_interactions(np.eye(3)[:, 1:], z),
        (-0.2, -0.5, 0.3, -0.3, 0.7, 0.5),
        np.zeros(3),
        np.eye(3)[:, 1:] * (1, 2),
        ("north", "east", "south"),
    ),
    ordinal=Discrete(
        _build_adjacent_category_features,
        (0.5, 0.4, -0.3, 0.45, 0.35),
        np.zeros(4),
        (np.arange(4.0)[:, None] - 1.4) / 1.05,
        ("none", "mild", "moderate", "severe"),
    ),
)
