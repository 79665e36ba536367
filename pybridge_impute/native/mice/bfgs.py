"""BFGS as in Nash (1990, algorithm 21), for the likelihood of a categorical model.

nnet's ``multinom`` and MASS's ``polr`` both use it, and stop before the optimum. R's draws depend
on the stopping point, so the iterates here equal theirs up to rounding, with two optimizations:

- The inverse Hessian is stored as the steps since the last restart (Nocedal, 1980).
- Scores are linear in the coefficients, so a line search reads the predictors only once.

With a preconditioner, the search is the scaled BFGS of Liu and Nocedal (1989). It does not follow
R's packages, and needs a fraction of their iterations.
"""

import math
from typing import NamedTuple

import numpy as np

from ...data.arrays import Floats, Ints
from ..algebra import add_multiple, compute_dot
from ..jit import kernel, subroutine
from .likelihoods import (
    compute_multinomial_loss,
    compute_ordinal_loss,
    compute_polr_loss,
    compute_width_derivative,
)
from .sample import ClassSample, CodedPredictors, compute_centred_sums, write_scores

# Nash's constants: the backtracking factor, the fraction of the predicted decrease that a step must
# achieve, and the offset that is added to a coefficient to test whether it has changed.
_BACKTRACK_FACTOR, _ARMIJO_TOLERANCE, _CHANGE_TEST_OFFSET = 0.2, 1e-4, 10.0
# The kernel returns to Python, which handles Ctrl-C, after about this many scores.
_SCORES_PER_CALL = 10**7


class StoppingRule(NamedTuple):
    """The maximum gradient count, and the relative decrease and the loss that end the search."""

    iterations: int
    relative: float
    absolute: float


class Preconditioner(NamedTuple):
    """An approximate inverse Hessian.

    Attributes
    ----------
    blocks : ndarray of shape (n_rows + 1, n_coefficients, n_coefficients)
        The matrix that is added to every block, which belongs to the reference class, and then the
        diagonal block of each row of coefficients.
    widths : ndarray
        The diagonal for the remaining parameters.
    """

    blocks: Floats
    widths: Floats


_NO_PRECONDITIONER = Preconditioner(np.empty((0, 0, 0)), np.empty(0))


class SearchResult(NamedTuple):
    """The final loss, and whether the search ended before the maximum gradient count."""

    loss: float
    has_converged: bool


class _SearchState(NamedTuple):
    point: Floats
    gradient: Floats
    scores: Floats
    # Since the last restart: each step, the change in the gradient, and their product.
    steps: Floats
    gradient_changes: Floats
    curvatures: Floats


@subroutine
def _apply_preconditioner(preconditioner: Preconditioner, vector: Floats) -> Floats:
    blocks, widths = preconditioner
    width, product = blocks.shape[1], np.zeros(len(vector))
    row_sum = np.zeros(width)
    for k in range(len(blocks) - 1):
        row = vector[k * width : (k + 1) * width]
        add_multiple(row_sum, 1.0, row)
        for a in range(width):
            product[k * width + a] = compute_dot(blocks[k + 1, a], row)
    for a in range(width):
        shared = compute_dot(blocks[0, a], row_sum)
        for k in range(len(blocks) - 1):
            product[k * width + a] += shared
    for j in range(1, len(widths) + 1):
        product[-j] = widths[-j] * vector[-j]
    return product


@subroutine
def _compute_direction(search: _SearchState, preconditioner: Preconditioner, stored: int) -> Floats:
    direction, alphas = np.zeros(len(search.point)), np.empty(stored)
    add_multiple(direction, -1.0, search.gradient)
    for j in range(stored - 1, -1, -1):
        alphas[j] = compute_dot(search.steps[j], direction) / search.curvatures[j]
        add_multiple(direction, -alphas[j], search.gradient_changes[j])
    if len(preconditioner.blocks):
        direction = _apply_preconditioner(preconditioner, direction)
        if stored:
            change = search.gradient_changes[stored - 1]
            squared_norm = compute_dot(change, _apply_preconditioner(preconditioner, change))
            for j in range(len(direction)):
                direction[j] *= search.curvatures[stored - 1] / squared_norm
    for j in range(stored):
        coefficient = (
            alphas[j] - compute_dot(search.gradient_changes[j], direction) / search.curvatures[j]
        )
        add_multiple(direction, coefficient, search.steps[j])
    return direction


@subroutine
def _compute_gradient(
    x: CodedPredictors,
    classes: Ints,
    point: Floats,
    residuals: Floats,
    rows: int,
    has_log_widths: bool,
) -> Floats:
    gradient, sums = np.empty(len(point)), compute_centred_sums(x, residuals[:rows])
    width = len(x.centre) + 1
    for k in range(rows):
        gradient[k * width] = sums[k, 0]
        for a in range(1, width):
            gradient[k * width + a] = sums[k, a] + x.centre[a - 1] * sums[k, 0]
    for j in range(rows * width, len(point)):
        derivative = compute_width_derivative(classes, residuals, j - width + 1)
        gradient[j] = math.exp(point[j]) * derivative if has_log_widths else derivative
    return gradient


@kernel
def _run_iterations(
    x: CodedPredictors,
    classes: Ints,
    weights: Floats,
    search: _SearchState,
    stopping: StoppingRule,
    preconditioner: Preconditioner,
    progress: tuple[float, int, int],
    pause_iteration: int,
) -> tuple[float, int, int]:
    # `progress` and the result are (loss, gradient count, stored step count or -1 if finished).
    (loss, iteration, stored), point, scores = progress, search.point, search.scores
    rows, size, is_verbatim = len(scores), len(point), len(preconditioner.blocks) == 0
    linear, trial = rows * (len(x.centre) + 1), np.empty(size)
    change, residuals = np.empty(scores.shape), np.empty((rows + 1, len(classes)))
    while iteration < min(pause_iteration, stopping.iterations):
        # The first iteration has a zero gradient, so it only evaluates the loss.
        direction = _compute_direction(search, preconditioner, stored)
        slope, step, trial_loss, accepted = (
            compute_dot(direction, search.gradient),
            1.0,
            loss,
            False,
        )
        write_scores(x, direction, change)
        while not accepted and (-math.inf < slope < 0 or iteration == 0):
            has_moved = iteration == 0
            for j in range(size):
                trial[j] = point[j] + step * direction[j]
                has_moved |= _CHANGE_TEST_OFFSET + trial[j] != _CHANGE_TEST_OFFSET + point[j]
            if not has_moved:
                break
            limit = loss + slope * step * _ARMIJO_TOLERANCE
            if size > linear and is_verbatim:
                trial_loss = compute_polr_loss(
                    classes, weights, scores, change, step, limit, residuals, trial[linear:]
                )
            elif size > linear:
                trial_loss = compute_ordinal_loss(
                    classes, weights, scores, change, step, residuals, trial[linear:]
                )
            else:
                trial_loss = compute_multinomial_loss(
                    classes, weights, scores, change, step, limit, residuals, is_verbatim
                )
            accepted = trial_loss <= limit
            if not accepted:
                if iteration == 0:
                    break
                step *= _BACKTRACK_FACTOR

        has_improved = False
        if accepted:
            min_decrease = stopping.relative * (abs(loss) + stopping.relative)
            has_improved = iteration == 0 or (
                trial_loss > stopping.absolute and loss - trial_loss > min_decrease
            )
            loss = trial_loss
            add_multiple(point, step, direction)
            for k in range(rows):
                add_multiple(scores[k], step, change[k])
        if not (has_improved and loss < math.inf):
            if stored == 0 or not is_verbatim:
                return loss, iteration, -1
            # Restart with steepest descent, along the gradient from before the small step.
            stored = 0
            continue

        gradient = _compute_gradient(x, classes, point, residuals, rows, is_verbatim)
        for j in range(size):
            search.steps[stored, j] = step * direction[j]
            search.gradient_changes[stored, j] = gradient[j] - search.gradient[j]
            search.gradient[j] = gradient[j]
        search.curvatures[stored] = compute_dot(
            search.steps[stored], search.gradient_changes[stored]
        )
        is_full = is_verbatim and stored >= 2 * size
        stored = stored + 1 if search.curvatures[stored] > 0 and not is_full else 0
        iteration += 1
    return loss, iteration, stored if iteration < stopping.iterations else -1


def minimize_loss(
    sample: ClassSample,
    point: Floats,
    rows: int,
    stopping: StoppingRule,
    preconditioner: Preconditioner = _NO_PRECONDITIONER,
) -> SearchResult:
    """Minimize the negative log-likelihood, updating `point` in place.

    `point` has an intercept and slopes for each of `rows` scores. If it has more, the model is
    ordinal, and the rest are the widths of the inner classes, or without `preconditioner` their
    logs, as in ``polr``.
    """
    scores = np.empty((rows, len(sample.classes)))
    write_scores(sample.x, point, scores)
    steps, gradient_changes = np.empty((2, stopping.iterations, len(point)))
    curvatures = np.empty(stopping.iterations)
    search = _SearchState(point, np.zeros(len(point)), scores, steps, gradient_changes, curvatures)
    loss, iteration, stored = math.inf, 0, 0
    while stored >= 0:
        pause_iteration = iteration + 1 + _SCORES_PER_CALL // scores.size
        loss, iteration, stored = _run_iterations(
            sample.x,
            sample.classes,
            sample.weights,
            search,
            stopping,
            preconditioner,
            (loss, iteration, stored),
            pause_iteration,
        )
    return SearchResult(loss, iteration < stopping.iterations)
