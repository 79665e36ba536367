"""Draws of a covariate that are compatible with the analysis model.

The method is that of Bartlett, Seaman, White and Carpenter (2015), with importance resampling in
place of rejection sampling: candidates come from a model of the covariate that omits the outcome,
and one is selected by the outcome's likelihood. The current value is always a candidate, which
makes the selection an exact Gibbs step. r/scripts/mice_corrected.R has the same.
"""

import math
from functools import cached_property, lru_cache

import numpy as np

from ...data.arrays import Floats, Ints, Mask, take_rows
from ...data.design import build_design_matrix
from ...data.table import Column, Table
from .. import draws
from ..algebra import compute_dot
from ..jit import inline_subroutine, kernel
from ..regression import compute_log_linear_probabilities, fit_log_linear
from ..state import State
from ..vector_math import exp
from .categorical import draw_classes
from .corrected import apply_power, draw_categories, restrict_to_support
from .outcome import OutcomeRegression, evaluate_response
from .posterior import PRIOR_PRECISION, Whitening, draw_asymptotic, draw_linear
from .regression import Regression, Target
from .spec import CORRECTED_SETTINGS, Visit
from .workspace import Workspace

_PROPOSAL_COUNT = 9
_MAX_LAG, _MAX_BURN_IN = 15, 200
_OVERDISPERSION = 1.6
# The standardized residuals at which their density is estimated.
_GRID_LIMIT, _GRID_STEP = 8.0, 0.25
_GRID = np.arange(-_GRID_LIMIT, _GRID_LIMIT + _GRID_STEP, _GRID_STEP)


@lru_cache(64)
def _build_smoother(observed_count: int) -> Floats:
    """Return a kernel smoother on `_GRID` that keeps the variance, and is normal for few rows."""
    variance = min(4 * observed_count**-0.4, 1)
    distances = np.subtract.outer(_GRID, math.sqrt(1 - variance) * _GRID)
    smoother: Floats = np.exp(-0.5 * distances**2 / variance)
    return smoother


@inline_subroutine
def _clip_to_grid(residual: float) -> float:
    residual = residual if residual > -_GRID_LIMIT else -_GRID_LIMIT
    return residual if residual < _GRID_LIMIT else _GRID_LIMIT


@kernel
def _draw_proposals(
    state: State, smoother: Floats, residuals: Floats, means: Floats, sigma: float, current: Floats
) -> tuple[Floats, Floats]:
    # The results of `_propose_numbers`, on the scale of the model.
    counts, log_density = np.zeros(len(smoother)), np.zeros(len(smoother) + 1)
    for i in range(len(residuals)):
        counts[np.uint32((_clip_to_grid(residuals[i]) + _GRID_LIMIT) / _GRID_STEP + 0.5)] += 1
    for k in range(len(smoother)):
        log_density[k] = math.log(compute_dot(smoother[k], counts) + 1e-300)
    count = len(means)
    proposals, log_ratios = (
        np.empty((_PROPOSAL_COUNT, count)),
        np.empty((_PROPOSAL_COUNT + 1, count)),
    )
    for k in range(_PROPOSAL_COUNT + 1):
        normals = draws.draw_normals(state, count if k else 0)
        for i in range(count):
            noise = _clip_to_grid(
                _OVERDISPERSION * normals[i] if k else (current[i] - means[i]) / sigma
            )
            position = (noise + _GRID_LIMIT) / _GRID_STEP
            index = np.uint32(position)
            slope = log_density[index + np.uint32(1)] - log_density[index]
            log_ratios[k, i] = log_density[index] + slope * (position - index)
            log_ratios[k, i] += 0.5 / _OVERDISPERSION**2 * noise * noise
            if k:
                proposals[k - 1, i] = means[i] + sigma * noise
    return proposals, log_ratios


@kernel
def _select_candidates(state: State, candidates: Floats, log_weights: Floats) -> Floats:
    # Draws one candidate for each recipient. Overwrites `log_weights` with cumulative weights.
    count = candidates.shape[1]
    largest, totals, indices = np.empty(count), np.zeros(count), np.zeros(count, np.intp)
    for k in range(len(candidates)):
        for i in range(count):
            value = log_weights[k, i] if abs(log_weights[k, i]) < math.inf else -1e300
            log_weights[k, i] = value
            largest[i] = value if k == 0 or value > largest[i] else largest[i]
    for k in range(len(candidates)):
        for i in range(count):
            totals[i] += exp(log_weights[k, i] - largest[i])
            log_weights[k, i] = totals[i]
    uniforms, selected = draws.draw_uniforms(state, count), np.empty(count)
    for k in range(len(candidates)):
        for i in range(count):
            indices[i] += log_weights[k, i] < uniforms[i] * totals[i]
    for i in range(count):
        selected[i] = candidates[np.uintp(indices[i]), i]
    return selected


def _is_rising(signals: list[float]) -> bool:
    """Return whether burn-in should continue. A stronger signal converges more slowly."""
    lag = min(2 + int(signals[-1]), _MAX_LAG)
    return len(signals) < _MAX_BURN_IN and (len(signals) <= lag or signals[-1] > signals[-1 - lag])


class CompatibleSampler:
    """One visit of a covariate or of the outcome, given the chain's current `values`."""

    def __init__(
        self, table: Table, visit: Visit, values: Floats, recipients: Ints, ignore: Mask
    ) -> None:
        assert visit.outcome_model is not None and visit.support is not None
        self.table, self.target = table, visit.target
        self.model, self.support = visit.outcome_model, visit.support
        covariates = build_design_matrix(table.with_values(values), self.model.covariates)
        response = evaluate_response(self.model, values)
        is_known = ~table.missing[:, self.model.marginalized].any(axis=1)
        is_complete = np.isfinite(covariates).all(axis=1)
        is_complete &= np.isfinite(response).all(axis=0) | ~is_known
        self.is_reached = is_complete[recipients]
        self.recipients, self.rows = (
            recipients[self.is_reached],
            np.flatnonzero(is_complete & ~ignore),
        )
        self.covariates, self.has_outcome = covariates, is_known[self.recipients]
        # The table, and then a copy of the recipients' rows for each candidate.
        copied_rows = np.tile(self.recipients, _PROPOSAL_COUNT + 1)
        self.stacked = take_rows(values, np.append(np.arange(len(values)), copied_rows))
        self.values, fitted_rows = self.stacked[: len(values)], self.rows[is_known[self.rows]]
        self.regressions = [
            OutcomeRegression(
                model, table.columns, self.values, self.target, fitted_rows, self.recipients
            )
            for model in (self.model, *self.model.competing)
        ]
        self.observed = np.sort(values[:, self.target][~table.missing[:, self.target] & ~ignore])
        self.levels = np.unique(self.observed)

    def draw(self, state: State, start: Floats, log_odds: Floats | None, is_first: bool) -> Floats:
        """Return the recipients' values after the visit's iterations from `start`.

        The first visit continues until the outcome model's signal has stopped rising.
        """
        cells = np.full(len(start), np.nan)
        cells[self.is_reached] = (
            self._draw_outcome(state)
            if self.target in self.model.marginalized
            else self._draw_covariate(state, start[self.is_reached], log_odds, is_first)
        )
        return cells

    def _draw_outcome(self, state: State) -> Floats:
        """Draw the recipients' outcomes from the model of the rows in which it is observed."""
        drawn = self.regressions[0].draw_responses(state)
        if self.model.family == "linear":
            return restrict_to_support(drawn, self.levels, self.support)
        if self.model.family == "logistic":
            return self.levels[np.where(drawn, -1, 0)]
        return drawn

    def _draw_covariate(
        self, state: State, current: Floats, log_odds: Floats | None, is_first: bool
    ) -> Floats:
        column, is_missing = self.stacked[:, self.target], self.table.missing[:, self.target]
        candidates = column[len(self.values) :].reshape(_PROPOSAL_COUNT + 1, -1)
        fed_back = np.flatnonzero(is_missing[self.recipients])
        signals: list[float] = []
        while len(current) and (
            len(signals) < self.model.iteration_count or (is_first and _is_rising(signals))
        ):
            column[self.recipients[fed_back]], candidates[0] = current[fed_back], current
            if self.support.edges:
                candidates[1:], log_weights = (
                    self._propose_classes(state),
                    np.zeros(candidates.shape),
                )
            else:
                candidates[1:], log_weights = self._propose_numbers(state, current)
            signals.append(self._add_log_likelihood(state, log_weights))
            if log_odds is not None:
                log_weights += log_odds[self.recipients] * (candidates == self.levels[-1])
            current = _select_candidates(state, candidates, log_weights)
        return current

    def _add_log_likelihood(self, state: State, log_weights: Floats) -> float:
        """Draw the outcome model, add the candidates' log-likelihoods, and return the signal.

        The likelihood of competing risks is the product over the cause-specific models (Bartlett
        and Taylor, 2016).
        """
        signals = []
        for regression in self.regressions:
            log_likelihood, signal = regression.compute_log_likelihood(state, self.stacked)
            log_weights += np.where(self.has_outcome, log_likelihood, 0)
            signals.append(signal)
        return max(signals)

    @cached_property
    def _whitened(self) -> tuple[Floats, Floats]:
        """The covariates of the training rows and of the recipients, one in each row."""
        training = take_rows(self.covariates, self.rows).T
        recipients = take_rows(self.covariates, self.recipients).T
        whitening = Whitening.fit(training)
        return whitening.apply(training), whitening.apply(recipients)

    def _propose_numbers(self, state: State, current: Floats) -> tuple[Floats, Floats]:
        """Draw proposals, of shape (proposal, recipient), without regard to the outcome.

        They are overdispersed, so that an extreme outcome finds its extreme covariate. Also returns
        the log ratio of the model's density to the proposals', for `current` and for each proposal.
        """
        x, recipient_x = self._whitened
        training, current = (
            apply_power(np.maximum(values, self.support.low), self.support)
            for values in (self.values[:, self.target][self.rows], current)
        )
        coefficients, sigma, residuals = draw_linear(state, x, training)
        means = coefficients[0] + coefficients[1:] @ recipient_x
        smoother = _build_smoother(len(self.observed))
        proposals, log_ratios = _draw_proposals(state, smoother, residuals, means, sigma, current)
        restricted = restrict_to_support(proposals.ravel(), self.levels, self.support)
        return restricted.reshape(proposals.shape), log_ratios

    def _propose_classes(self, state: State) -> Floats:
        """Draw proposals from a model of the classes, and an observed value within each class."""
        x, recipient_x = self._whitened
        values, shape = (
            self.values[:, self.target][self.rows],
            (_PROPOSAL_COUNT, len(self.recipients)),
        )
        edges, levels = np.array(self.support.edges), self.observed
        classes = np.searchsorted(edges[1:], values, "right")
        starts = np.append(np.searchsorted(levels, edges), len(levels))
        if self.table.columns[self.target].kind == "nominal" and len(edges) > 2:
            regression = _build_regression(x.T, classes, len(edges))
            predictors = recipient_x[regression.kept]
            drawn = draw_categories(
                state, regression, predictors, False, count=_PROPOSAL_COUNT
            ).astype(np.intp)
        else:
            scores = np.add.reduceat(levels, starts[:-1]) / np.diff(starts)
            scores = (scores - levels.mean()) / (levels.std() or 1)
            log_counts = np.log(np.diff(starts))
            fit = fit_log_linear(x.T, classes, scores, log_counts, PRIOR_PRECISION)
            coefficients = draw_asymptotic(state, fit)
            probabilities = compute_log_linear_probabilities(
                recipient_x, scores, log_counts, coefficients
            )
            uniforms = draws.draw_uniforms(state, math.prod(shape)).reshape(shape)
            drawn = draw_classes(probabilities.cumsum(axis=0)[:-1, np.newaxis], uniforms)
        offsets = draws.draw_uniforms(state, drawn.size).reshape(shape) * np.diff(starts)[drawn]
        selected: Floats = levels[starts[drawn] + offsets.astype(np.intp)]
        return selected


def _build_regression(x: Floats, classes: Ints, class_count: int) -> Regression:
    """Return the regression of `classes` on whitened `x`."""
    width = x.shape[1]
    columns = [Column(k, k, "numeric") for k in range(width)]
    columns.append(Column(width, width, "nominal", tuple(range(class_count))))
    table = Table(np.asfortranarray(np.column_stack([x, classes])), tuple(columns))
    workspace = Workspace(table, range(width + 1))
    target = Target(table, Visit(width, "polyreg", tuple(range(width))), workspace)
    return Regression.from_screening(target, workspace, target.observed, CORRECTED_SETTINGS)
