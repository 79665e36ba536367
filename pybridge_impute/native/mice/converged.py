"""Multinomial and proportional-odds regression, fitted to convergence.

The search starts at the model without predictors, and is preconditioned by the inverse of its
Hessian there. r/scripts/class_models.R takes the same steps.
"""

import numpy as np
from scipy.special import softmax

from ...data.arrays import Floats
from .bfgs import Preconditioner, StoppingRule, minimize_loss
from .categorical import Multinomial, ProportionalOdds
from .sample import ClassSample, compute_weighted_moments, standardize_sample, write_scores

_STOPPING = StoppingRule(1000, 1e-11, 1e-4)
# Near separation the Hessian changes by orders of magnitude, so a multinomial search is restarted
# with a new preconditioner after each of these gradient counts. They double, because a restart
# discards the dependence between classes that the search has learned.
_RESTART_INTERVALS = (20, 40, 80, 160, 320, 640)
# Keeps the starting point finite if a bootstrap sample lacks a class.
_MIN_PROPORTION = 1e-12
# Keeps a Hessian invertible if a predictor is constant or redundant, or a class is separated.
_RIDGE = 1e-8
# The Fisher information for the location of a logistic distribution.
_LOGISTIC_INFORMATION = 1 / 3


def fit_to_convergence(sample: ClassSample, is_ordered: bool) -> Multinomial | ProportionalOdds:
    """Fit by maximum likelihood. Two ordered classes get the equivalent multinomial model."""
    width = len(sample.x.centre) + 1
    if len(sample.ranks) < 2:
        return Multinomial(np.zeros((0, width)))
    totals = np.bincount(sample.classes, sample.weights, len(sample.ranks))
    totals = np.maximum(totals, _MIN_PROPORTION * totals.sum())
    sample, means, scale, correlation = standardize_sample(sample)
    inverse = _invert_moments(np.zeros(len(means)), correlation)

    def restore_units(coefficients: Floats) -> Floats:
        coefficients[:, 1:] /= scale
        coefficients[:, 0] -= coefficients[:, 1:] @ means
        return coefficients

    if not is_ordered or len(totals) == 2:
        return Multinomial(restore_units(_fit_multinomial(sample, totals, inverse)))
    point = _fit_ordinal(sample, totals, inverse)
    restore_units(point[np.newaxis, :width])
    return ProportionalOdds(np.append(0, point[width:].cumsum()) - point[0], point[1:width])


def _invert_moments(means: Floats, covariance: Floats) -> Floats:
    """Return the inverse of the mean cross-products of an intercept and the predictors."""
    means = np.concatenate([[1.0], means])
    products = means * means[:, np.newaxis]
    products[1:, 1:] += covariance
    products.flat[:: len(means) + 1] += _RIDGE
    return np.linalg.inv(products)


def _fit_multinomial(sample: ClassSample, totals: Floats, inverse: Floats) -> Floats:
    coefficients = np.zeros((len(totals) - 1, len(inverse)))
    coefficients[:, 0] = np.log(totals[1:] / totals[0])
    point, blocks = coefficients.ravel(), inverse / totals[:, np.newaxis, np.newaxis]
    for restart_count, interval in enumerate(_RESTART_INTERVALS):
        if restart_count:
            blocks = _invert_hessian_blocks(sample, point)
        stopping = _STOPPING._replace(iterations=interval)
        preconditioner = Preconditioner(blocks, np.empty(0))
        if minimize_loss(sample, point, len(coefficients), stopping, preconditioner).has_converged:
            break
    return coefficients


def _invert_hessian_blocks(sample: ClassSample, point: Floats) -> Floats:
    """Return a `Preconditioner`'s blocks for the multinomial model at `point`."""
    scores = np.zeros((len(sample.ranks), len(sample.classes)))
    write_scores(sample.x, point, scores[1:])
    blocks, class_count = [], len(scores)
    # Two classes have the same block.
    for probabilities in softmax(scores, axis=0)[: 1 if class_count == 2 else None]:
        weights = sample.weights * (probabilities * (1 - probabilities) + _RIDGE)
        size, means, scatter = compute_weighted_moments(sample.x, weights, weights)
        blocks.append(_invert_moments(means[:-1], scatter[:-1, :-1] / size) / size)
    # With this factor, the preconditioner for two classes is the exact inverse.
    return np.resize(blocks, (class_count, *blocks[0].shape)) * (1 - 1 / class_count)


def _fit_ordinal(sample: ClassSample, totals: Floats, inverse: Floats) -> Floats:
    cumulative = totals.cumsum()
    thresholds = np.log(cumulative[:-1] / (cumulative[-1] - cumulative[:-1]))
    widths = thresholds[1:] - thresholds[:-1]
    point = np.concatenate([np.zeros(len(inverse)), widths])
    point[0] = -thresholds[0]
    blocks = np.array([0 * inverse, inverse / (_LOGISTIC_INFORMATION * cumulative[-1])])
    minimize_loss(sample, point, 1, _STOPPING, Preconditioner(blocks, widths**2 / totals[1:-1]))
    return point
