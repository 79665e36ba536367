"""Logistic, multinomial and proportional-odds regression, fitted as R fits them.

A fitted model takes its predictors as a block with one variable in each row.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...data.arrays import Floats, Ints, Mask
from ..algebra import compute_linear_combination
from .bfgs import StoppingRule, minimize_loss
from .likelihoods import compute_working_values
from .linear import LinearFit, fit_least_squares
from .sample import ClassSample, compute_weighted_moments, write_scores

_RESPONSE_WEIGHTS = np.ones(1)
# The defaults of nnet, and those of optim, which polr calls.
_MULTINOM_STOPPING, _POLR_STOPPING = (
    StoppingRule(100, 1e-8, 1e-4),
    StoppingRule(100, 2.0**-26, -math.inf),
)


def compute_linear_predictor(x: Floats, coefficients: Floats) -> Floats:
    """Apply coefficients that start with an intercept."""
    return compute_linear_combination(x, np.arange(len(x)), coefficients[0], coefficients[1:])


def expit(x: Floats) -> Floats:
    """Return the logistic function, without overflow."""
    probabilities: Floats = 1 / (1 + np.exp(np.minimum(-x, 700)))
    return probabilities


def fit_logistic(sample: ClassSample) -> LinearFit:
    """Fit by iteratively reweighted least squares.

    It starts and stops where R's ``glm`` does, because the draws depend on the covariance matrix of
    the last iteration, which is not quite that of the optimum.
    """
    return _fit_irls(sample, sample.classes > 0)[0]


def _fit_irls(sample: ClassSample, events: Mask) -> tuple[LinearFit, bool]:
    # Also returns whether the fit converged.
    x, y, weights = sample.x, events.astype(np.float64), sample.weights
    predictors, link = np.arange(len(x.centre)), (np.log1p(2 * weights) * (2 * y - 1))[np.newaxis]
    deviance, working_weights, response = compute_working_values(y, weights, link[0])
    for _ in range(25):
        fit = fit_least_squares(
            compute_weighted_moments(x, working_weights, response), predictors, _RESPONSE_WEIGHTS
        )
        write_scores(x, fit.coefficients, link)
        previous = deviance
        deviance, working_weights, response = compute_working_values(y, weights, link[0])
        if abs(deviance - previous) < 1e-8 * (0.1 + deviance):
            return fit, True
    return fit, False


@dataclass(frozen=True, eq=False)
class Multinomial:
    """One row of coefficients, intercept first, for each class but the first."""

    coefficients: Floats

    def compute_scores(self, x: Floats) -> Floats:
        """Return the log of each class's probability, up to a constant for each case."""
        scores = np.zeros((len(self.coefficients) + 1, x.shape[1]))
        for row, coefficients in enumerate(self.coefficients, start=1):
            scores[row] = compute_linear_predictor(x, coefficients)
        scores -= scores.max(axis=0)
        return scores

    def predict_cumulative(self, x: Floats) -> Floats:
        """Return the probability of each class or an earlier one, for all classes but the last."""
        totals = np.exp(self.compute_scores(x)).cumsum(axis=0)
        cumulative: Floats = totals[:-1] / totals[-1]
        return cumulative


@dataclass(frozen=True, eq=False)
class ProportionalOdds:
    """Increasing thresholds on one linear predictor."""

    thresholds: Floats
    slopes: Floats

    def predict_cumulative(self, x: Floats) -> Floats:
        """Return the probability of each class or an earlier one, for all classes but the last."""
        link = compute_linear_combination(x, np.arange(len(x)), 0.0, self.slopes)
        return expit(self.thresholds[:, np.newaxis] - link)


def draw_classes(cumulative: Floats, uniforms: Floats) -> Ints:
    """Return the class whose interval of cumulative probability contains each uniform number."""
    classes: Ints = (uniforms > cumulative).sum(axis=0)
    return classes


def fit_multinomial(sample: ClassSample) -> Multinomial:
    """Fit by maximum likelihood, stopping where nnet's ``multinom`` does."""
    coefficients = np.zeros((len(sample.ranks) - 1, len(sample.x.centre) + 1))
    if len(coefficients):
        minimize_loss(sample, coefficients.ravel(), len(coefficients), _MULTINOM_STOPPING)
    return Multinomial(coefficients)


def fit_proportional_odds(sample: ClassSample) -> ProportionalOdds | Multinomial:
    """Fit by maximum likelihood, stopping where MASS's ``polr`` does.

    Where ``polr`` cannot start, the model is multinomial, as in mice.
    """
    count, ranks, width = sample.level_count, sample.ranks, len(sample.x.centre) + 1
    if count < 3 or len(ranks) < 2:
        return fit_multinomial(sample)
    ranked = sample._replace(classes=ranks[sample.classes])
    # The thresholds start at those of equally likely levels, and the slopes at those of a logistic
    # regression for the upper half.
    start, converged = _fit_irls(sample, ranked.classes >= count // 2)
    if not converged:
        return fit_multinomial(sample)
    uniform_logits = np.log(np.arange(1, count) / np.arange(count - 1, 0, -1))
    point = np.append(start.coefficients, np.log(uniform_logits[1:] - uniform_logits[:-1]))
    point[0] += uniform_logits[count // 2 - 1] - uniform_logits[0]
    if not minimize_loss(ranked, point, 1, _POLR_STOPPING).loss < math.inf:
        return fit_multinomial(sample)
    thresholds = np.append(0, np.exp(point[width:]).cumsum()) - point[0]
    return ProportionalOdds(thresholds[ranks[:-1]], point[1:width])
