"""The outcome model of compatible draws: posterior draws of its parameters, and its likelihood."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ...data.arrays import Floats, Ints, get_true_indices
from ...data.table import Column
from ...formula.evaluator import Evaluator
from ...formula.model_matrix import build_term_blocks
from ...formula.tree import get_tree_columns
from .. import draws
from ..jit import kernel
from ..regression import RiskSets, fit_cox, fit_logistic, fit_poisson
from ..state import State
from ..vector_math import MAX_EXPONENT, exp, log
from .matching import count_smaller_keys
from .posterior import PRIOR_PRECISION, Whitening, draw_asymptotic, draw_linear
from .spec import FitError, OutcomeModel

# The mean of a Poisson draw is limited to about 4e15, below which float64 holds every integer.
_MAX_LOG_MEAN = 36


class _ParameterDraw(NamedTuple):
    """A posterior draw. `slopes` is by term, and `link` has the linear predictor of every row."""

    slopes: list[Floats]
    sigma: float
    link: Floats


def evaluate_response(model: OutcomeModel, values: Floats) -> Floats:
    """Return the outcome, or the time and the event indicator, as rows of a matrix."""
    return np.array([Evaluator(values)(node, values) for node in model.response])


@kernel
def _compute_glm_log_likelihood(
    link: Floats, y: Floats, exposure: Floats, is_logistic: bool
) -> Floats:
    log_likelihood = np.empty(link.shape)
    for k in range(len(link)):
        for i in range(len(y)):
            odds = exp(link[k, i])
            cumulant = log(1 + odds) if is_logistic else exposure[i] * odds
            # Clipped as in `exp`, but an infinite link must give a result that is not finite.
            clipped = MAX_EXPONENT if MAX_EXPONENT < link[k, i] < math.inf else link[k, i]
            log_likelihood[k, i] = y[i] * clipped - cumulant
    return log_likelihood


class OutcomeRegression:
    """An outcome model that is fitted to `rows` and evaluated for `recipients`.

    Between calls, the caller updates the column `target` of `values` in place.
    """

    def __init__(
        self,
        model: OutcomeModel,
        columns: Sequence[Column],
        values: Floats,
        target: int,
        rows: Ints,
        recipients: Ints,
    ) -> None:
        self.model, self.columns, self.values = model, columns, values
        self.rows, self.recipients = rows, recipients
        self.response = evaluate_response(model, values)
        is_changing = np.array([target in get_tree_columns(*term) for term in model.terms], bool)
        self._changing = get_true_indices(is_changing)
        self._fixed_blocks = self._build_blocks(get_true_indices(~is_changing), values)

    def compute_log_likelihood(self, state: State, stacked: Floats) -> tuple[Floats, float]:
        """Draw the parameters. Return the log-likelihoods by (candidate, recipient), and a signal.

        `stacked` has `values`, and then copies of the recipients' rows that differ in `target`.
        The signal is the variance of the linear predictor over that of the residual.
        """
        row_count, recipients = len(self.values), self.recipients
        blocks, offset = self._build_blocks(self._changing, stacked), self._evaluate_offset(stacked)
        slopes, sigma, fitted = self._draw_parameters(state, blocks, offset[:row_count])

        # Only the offset and the terms that contain `target` differ between the candidates.
        for i, block in blocks.items():
            offset = offset + block.dot(slopes[i])
        link = offset[row_count:].reshape(-1, len(recipients))
        link = link + (fitted[recipients] - offset[recipients])
        y, family = self.response[-1, recipients], self.model.family
        if family == "linear":
            with np.errstate(over="ignore", invalid="ignore"):
                log_likelihood: Floats = np.square(y - link) * (-0.5 / sigma**2)
        else:
            exposure = self._interpolate_hazard(fitted) if family == "cox" else np.ones(len(y))
            log_likelihood = _compute_glm_log_likelihood(link, y, exposure, family == "logistic")
        deviations = (training := fitted[self.rows]) - training.sum() / len(training)
        return log_likelihood, float(deviations @ deviations / (len(training) - 1) / sigma**2)

    def draw_responses(self, state: State) -> Floats:
        """Draw the parameters, and then the recipients' responses. Not for a Cox model."""
        blocks = self._build_blocks(self._changing, self.values)
        parameters = self._draw_parameters(state, blocks, self._evaluate_offset(self.values))
        link = parameters.link[self.recipients]
        if self.model.family == "linear":
            return link + parameters.sigma * draws.draw_normals(state, len(link))
        if self.model.family == "logistic":
            return np.where(draws.draw_uniforms(state, len(link)) < expit(link), 1.0, 0.0)
        generator = np.random.default_rng(draws.draw_indices(state, 2**31, 2))
        return generator.poisson(np.exp(np.minimum(link, _MAX_LOG_MEAN))).astype(np.float64)

    def _build_blocks(self, indices: list[int], rows: Floats) -> dict[int, Floats]:
        """Return the design columns of the terms at `indices`, by index."""
        evaluate = Evaluator(self.values)
        blocks = build_term_blocks(self.model.terms, self.columns, evaluate, rows, indices)
        return dict(zip(indices, blocks, strict=True))

    def _evaluate_offset(self, rows: Floats) -> Floats:
        if self.model.offset is None:
            return np.zeros(len(rows))
        return Evaluator(self.values)(self.model.offset, rows)

    def _draw_parameters(
        self, state: State, changing_blocks: dict[int, Floats], offset: Floats
    ) -> _ParameterDraw:
        family, rows = self.model.family, self.rows
        by_index = self._fixed_blocks | changing_blocks
        blocks = [by_index[i][: len(offset)].T for i in sorted(by_index)]
        x = np.concatenate([np.empty((0, len(offset))), *blocks])
        training, training_offset, y = x.take(rows, 1), offset[rows], self.response[-1][rows]
        if not (np.isfinite(training).all() and np.isfinite(training_offset).all()):
            raise FitError(
                "a term of analysis is not finite in some rows. Change it, or set bounds"
            )
        # The prior then shrinks the intercept toward a value that suits any offset and any rate.
        shift = -training_offset.sum() / len(rows)
        if family == "poisson":
            shift += math.log(y.sum() / np.exp(training_offset + shift).sum())
        training_offset += shift
        whitening = Whitening.fit(training)
        whitened, sigma = whitening.apply(training), 1.0
        if family == "linear":
            coefficients, sigma, _ = draw_linear(state, whitened, y - training_offset)
        elif family == "cox":
            fit = fit_cox(whitened.T, self._risk_sets, PRIOR_PRECISION, training_offset)
            coefficients = np.append(0, draw_asymptotic(state, fit))
        else:
            fit_model = fit_logistic if family == "logistic" else fit_poisson
            design = np.concatenate([np.ones((1, len(rows))), whitened])
            fit = fit_model(design.T, y, PRIOR_PRECISION, training_offset)
            coefficients = draw_asymptotic(state, fit)
        slopes = coefficients[1:] @ whitening.matrix
        link = slopes @ (x - whitening.center) + offset + (coefficients[0] + shift)
        bounds = pairwise(accumulate(map(len, blocks), initial=0))
        return _ParameterDraw([slopes[start:stop] for start, stop in bounds], sigma, link)

    @cached_property
    def _risk_sets(self) -> RiskSets:
        strata = None
        if self.model.strata:
            labels = self.values[np.ix_(self.rows, self.model.strata)]
            strata = np.unique(labels, axis=0, return_inverse=True)[1]
        return RiskSets(self.response[0][self.rows], self.response[1][self.rows], strata=strata)

    @cached_property
    def _hazard_indices(self) -> Ints:
        """For each recipient, the index in `rows` of one with the same hazard, or -1 for none."""
        if self.model.strata:  # Only smcfcs has strata, and it fits each row that has an outcome.
            return np.minimum(np.searchsorted(self.rows, self.recipients), len(self.rows) - 1)
        order, negated = self._risk_sets.order, -self.response[0]
        later_counts = count_smaller_keys(negated[self.rows[order]], negated[self.recipients])
        return np.append(order, -1)[later_counts]

    def _interpolate_hazard(self, link: Floats) -> Floats:
        """Return the baseline cumulative hazard at the recipients' times, ignored rows included."""
        hazard = self._risk_sets.compute_cumulative_hazard(np.exp(link[self.rows]))
        return np.append(hazard, 0)[self._hazard_indices]
