"""Negative log-likelihoods of categorical models, with derivatives with respect to the scores.

A line search evaluates the loss at ``scores + step * change``. Every case's loss is non-negative,
so the partial sum is returned as soon as it exceeds `limit`.
"""

import math

import numpy as np

from ...data.arrays import Floats, Ints
from ..jit import inline_kernel, summing_kernel
from ..vector_math import exp, log

_TILE = 512

# nnet's loss for a case whose observed class has probability 0, with several classes or with two.
_UNDERFLOW, _MAX_LOSS, _MAX_BINARY_LOSS = 745.13, 1000.0, -math.log(1e-80)
# The logits past which a probability is 0 or 1: in nnet with two classes, in polr, and in glm.
_NNET_LOGIT, _POLR_LOGIT, _GLM_LOGIT = 15.0, 100.0, 30.0
_EPSILON = 2.0**-52


@summing_kernel
def compute_multinomial_loss(
    classes: Ints,
    weights: Floats,
    scores: Floats,
    change: Floats,
    step: float,
    limit: float,
    residuals: Floats,
    clips_like_nnet: bool,
) -> float:
    """Return the loss of scores for each class but the first, and fill in `residuals`."""
    max_logit, max_loss = math.inf, _MAX_LOSS
    max_deficit = _UNDERFLOW if clips_like_nnet else math.inf
    if clips_like_nnet and len(scores) == 1:
        max_logit, max_loss = _NNET_LOGIT, _MAX_BINARY_LOSS
    loss, max_score, observed_score, total = 0.0, np.empty(_TILE), np.empty(_TILE), np.empty(_TILE)
    for start in range(0, len(classes), _TILE):
        first, count = np.uintp(start), np.uintp(min(_TILE, len(classes) - start))
        for i in range(count):
            max_score[i] = observed_score[i] = 0.0
        for k in range(len(scores)):
            for i in range(count):
                score = scores[k, first + i] + step * change[k, first + i]
                score = score * _MAX_LOSS if abs(score) > max_logit else score
                residuals[k, first + i] = score
                max_score[i] = score if score > max_score[i] else max_score[i]
                observed_score[i] += score if classes[first + i] == k + 1 else 0.0
        for i in range(count):
            total[i] = exp(-max_score[i])
        for k in range(len(scores)):
            for i in range(count):
                odds = exp(residuals[k, first + i] - max_score[i])
                residuals[k, first + i] = odds
                total[i] += odds
        for i in range(count):
            deficit = max_score[i] - observed_score[i]
            cost = deficit + log(total[i])
            loss += weights[first + i] * (max_loss if deficit > max_deficit else cost)
            total[i] = 1 / total[i]
        if not loss <= limit:
            break
        for k in range(len(scores)):
            for i in range(count):
                indicator = 1.0 if classes[first + i] == k + 1 else 0.0
                probability = residuals[k, first + i] * total[i]
                residuals[k, first + i] = weights[first + i] * (probability - indicator)
    return loss


@inline_kernel
def _evaluate_logistic(logit: float) -> tuple[float, float]:
    # The distribution function and the density.
    logit = logit if logit < _POLR_LOGIT else _POLR_LOGIT
    inverse_odds = exp(-logit if logit > -_POLR_LOGIT else _POLR_LOGIT)
    probability = 1 / (1 + inverse_odds)
    return probability, inverse_odds * probability * probability


@summing_kernel
def compute_polr_loss(
    classes: Ints,
    weights: Floats,
    scores: Floats,
    change: Floats,
    step: float,
    limit: float,
    residuals: Floats,
    log_widths: Floats,
) -> float:
    """Return the loss of one row of scores, for thresholds that start at 0 and rise by widths.

    The second row of `residuals` gets minus the derivative by each case's upper threshold. As in
    ``polr``, a probability is a difference, which rounds to 0 about 37 logits into the upper tail.
    """
    edges = np.zeros(len(log_widths) + 3)
    edges[0], edges[-1] = -math.inf, math.inf
    for c in range(len(log_widths)):
        edges[c + 2] = edges[c + 1] + math.exp(log_widths[c])
    loss, below, above = 0.0, np.empty(_TILE), np.empty(_TILE)
    for start in range(0, len(classes), _TILE):
        first, count = np.uintp(start), np.uintp(min(_TILE, len(classes) - start))
        for i in range(count):
            score, c = scores[0, first + i] + step * change[0, first + i], classes[first + i]
            below[i], above[i] = edges[np.uintp(c)] - score, edges[np.uintp(c + 1)] - score
        for i in range(count):
            (lower, lower_density), (upper, upper_density) = (
                _evaluate_logistic(below[i]),
                _evaluate_logistic(above[i]),
            )
            probability, weight = upper - lower, weights[first + i]
            loss += -weight * log(probability) if probability > 0 else math.inf
            below[i], above[i] = (
                (upper_density - lower_density) * (weight / probability),
                upper_density * (weight / probability),
            )
        if not loss <= limit:
            break
        for i in range(count):
            residuals[0, first + i], residuals[1, first + i] = below[i], above[i]
    return loss


@summing_kernel
def compute_ordinal_loss(
    classes: Ints,
    weights: Floats,
    scores: Floats,
    change: Floats,
    step: float,
    residuals: Floats,
    widths: Floats,
) -> float:
    """Compute what `compute_polr_loss` does, accurately in both tails. It is convex in `widths`."""
    # For the logistic function F, F(a) - F(b) = F(a) * F(-b) * (1 - exp(b - a)).
    loss, edges, factors = 0.0, np.zeros(len(widths) + 3), np.empty(len(widths) + 2)
    edges[0], edges[-1], factors[0], factors[-1] = -math.inf, math.inf, 1.0, 1.0
    for c in range(len(widths)):
        if not widths[c] > 0:
            return math.inf
        edges[c + 2], factors[c + 1] = edges[c + 1] + widths[c], -math.expm1(-widths[c])
    for i in range(len(classes)):
        c, score = classes[i], scores[0, i] + step * change[0, i]
        residuals[0, i], residuals[1, i] = (
            edges[np.uintp(c)] - score,
            score - edges[np.uintp(c + 1)],
        )
    for i in range(len(classes)):
        below, above, factor = residuals[0, i], residuals[1, i], factors[np.uintp(classes[i])]
        below_odds, above_odds = exp(-abs(below)), exp(-abs(above))
        excess = (below if below > 0 else 0.0) + (above if above > 0 else 0.0)
        loss += weights[i] * (excess + log((1 + below_odds) * (1 + above_odds) / factor))
        lower_tail = (1.0 if below > 0 else below_odds) / (1 + below_odds)
        upper_tail = (1.0 if above > 0 else above_odds) / (1 + above_odds)
        residuals[0, i] = weights[i] * (upper_tail - lower_tail)
        residuals[1, i] = weights[i] * (upper_tail + 1 / factor - 1)
    return loss


@summing_kernel
def compute_width_derivative(classes: Ints, residuals: Floats, class_index: int) -> float:
    """Return the derivative of an ordinal loss by the width of one class."""
    total = 0.0
    for i in range(len(classes)):
        shift_derivative, upper_derivative = residuals[0, i], residuals[1, i]
        total -= (
            shift_derivative
            if classes[i] > class_index
            else upper_derivative
            if classes[i] == class_index
            else 0.0
        )
    return total


@summing_kernel
def compute_working_values(
    y: Floats, weights: Floats, link: Floats
) -> tuple[float, Floats, Floats]:
    """Return a logistic regression's deviance, and its next weights and working response."""
    deviance, working_weights, response = 0.0, np.empty(len(y)), np.empty(len(y))
    for i in range(len(y)):
        is_in_range = abs(link[i]) <= _GLM_LOGIT
        odds = exp(-abs(link[i])) if is_in_range else _EPSILON
        major_probability = 1 / (1 + odds)
        minor_probability, is_correct = odds * major_probability, (link[i] > 0) == (y[i] > 0)
        deviance -= 2 * weights[i] * log(major_probability if is_correct else minor_probability)
        working_weights[i] = weights[i] * major_probability * minor_probability
        response[i] = link[i] + (2 * y[i] - 1) / (
            major_probability if is_correct else minor_probability
        )
    return deviance, working_weights, response
