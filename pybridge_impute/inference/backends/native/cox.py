"""The Cox model, with Efron's ties, delayed entry, strata, weights, offsets and robust errors.

Newton's method starts and stops where R's ``coxph`` does, so the estimates agree beyond the
convergence tolerance.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from ....data.arrays import Floats, Ints, take_rows
from ..gee import DELETED_WEIGHT
from .frame import Sample
from .linear import Fit, Orthonormalization, compute_drift, orthonormalize

_MAX_ITERATIONS = 20
_LIKELIHOOD_TOLERANCE = 1e-9
_RANK_TOLERANCE = 1e-6
_TIME_TOLERANCE = float(np.finfo(np.float64).eps) ** 0.5


class RiskSets:
    """The steps of the baseline hazard, which are the distinct event times of each stratum.

    Attributes
    ----------
    step_times, step_strata : ndarray
        Sorted by stratum and then time.
    exit_times : ndarray
        Each row's time, after times that differ only by rounding error are merged.
    first, last : ndarray
        Each row is at risk at the steps ``first <= step < last``.
    events, event_steps : ndarray
        The rows with an event, sorted by step, and their steps.
    starts, tie_counts : ndarray
        For each step, its first index in `events`, and its number of events.
    fractions : ndarray
        For each event, the fraction of its ties that Efron's method removes from the risk set.
    """

    def __init__(self, y: Floats, strata: Ints) -> None:
        times, ranks = _rank_times(y[:, :2])
        strata_codes, stratum_indices = np.unique(strata, return_inverse=True)
        entry_keys, exit_keys = ranks.T + stratum_indices * len(times)
        events = np.flatnonzero(y[:, 2])
        self.events = events[np.argsort(exit_keys[events], kind="stable")]
        keys, self.starts, self.tie_counts = np.unique(
            exit_keys[self.events], return_index=True, return_counts=True
        )
        self.exit_times = times[ranks[:, 1]]
        self.step_times, self.step_strata = (
            times[keys % len(times)],
            strata_codes[keys // len(times)],
        )
        self.first, self.last = np.searchsorted(keys, [entry_keys, exit_keys], "right")
        self.event_steps = steps = np.repeat(np.arange(len(keys)), self.tie_counts)
        self.fractions = (np.arange(len(steps)) - self.starts[steps]) / self.tie_counts[steps]
        # Column i adds row i to the risk set at `last`, and removes it at `first`.
        self._changes = sparse.csc_array(
            (
                np.tile([-1.0, 1.0], len(y)),
                np.column_stack([self.first, self.last]).ravel(),
                np.arange(0, 2 * len(y) + 1, 2),
            ),
            shape=(len(keys) + 1, len(y)),
        )

    def sum_over_rows(self, values: Floats) -> Floats:
        """Return the sum of the rows of `values` that are at risk at each step."""
        sums: Floats = (self._changes @ values)[:0:-1].cumsum(axis=0)[::-1]
        return sums

    def sum_over_steps(self, values: Floats) -> Floats:
        """Return the sum of `values` over the steps at which each row is at risk."""
        totals = accumulate_steps(values)
        sums: Floats = totals.take(self.last, 0) - totals.take(self.first, 0)
        return sums

    def sum_over_ties(self, values: Floats) -> Floats:
        """Return the sum of `values`, which has a row for each event, at each step."""
        sums: Floats = np.add.reduceat(values, self.starts)
        return sums


def accumulate_steps(values: Floats) -> Floats:
    """Return the cumulative sums of `values`, starting with 0."""
    return np.cumulative_sum(values, axis=0, include_initial=True)


def _rank_times(times: Floats) -> tuple[Floats, Ints]:
    """Return the distinct times and each time's rank. Like R, merge nearly equal times."""
    is_finite = np.isfinite(times)
    distinct, indices = np.unique(times[is_finite], return_inverse=True)
    tolerance = _TIME_TOLERANCE * max(np.abs(distinct).mean(), 1)
    is_new = np.diff(distinct, prepend=-np.inf) > tolerance
    ranks = np.zeros(times.shape, dtype=np.intp)
    ranks[is_finite] = is_new.cumsum()[indices]
    return np.append(-np.inf, distinct[is_new]), ranks


class PartialLikelihood(NamedTuple):
    """The log partial likelihood at some coefficients, its derivatives, and its components.

    `risks` is each row's weight times its relative hazard. `totals`, `hazards` and `means` have a
    row for each event: the sum of the risks, the increment of the baseline hazard, and the
    risk-weighted mean of the predictors.
    """

    value: float
    score: Floats
    information: Floats
    risks: Floats
    totals: Floats
    hazards: Floats
    means: Floats


def compute_likelihood(
    sample: Sample, risk_sets: RiskSets, coefficients: Floats
) -> PartialLikelihood:
    x, events, steps = sample.x, risk_sets.events, risk_sets.event_steps
    predictor = x @ coefficients + sample.offset
    risks, event_weights = sample.weights * np.exp(predictor), sample.weights[events]
    moments = np.empty((len(x), x.shape[1] + 1))
    moments[:, 0] = risks
    for j, column in enumerate(x.T, 1):
        np.multiply(column, risks, out=moments[:, j])
    sums, tied = risk_sets.sum_over_rows(moments), risk_sets.sum_over_ties(moments.take(events, 0))
    sums = sums.take(steps, 0) - risk_sets.fractions[:, np.newaxis] * tied.take(steps, 0)
    totals, means = sums[:, 0], sums[:, 1:] / sums[:, :1]
    mean_weights = (risk_sets.sum_over_ties(event_weights) / risk_sets.tie_counts)[steps]
    hazards = mean_weights / totals
    expected = risks * integrate_exposure(risk_sets, hazards[:, np.newaxis])[:, 0]
    return PartialLikelihood(
        float(event_weights @ predictor[events] - mean_weights @ np.log(totals)),
        event_weights @ take_rows(x, events) - mean_weights @ means,
        (x.T * expected) @ x - (means.T * mean_weights) @ means,
        risks,
        totals,
        hazards,
        means,
    )


def integrate_exposure(risk_sets: RiskSets, values: Floats) -> Floats:
    """Sum `values`, with a row for each event, over the events at which each row is at risk."""
    sums = risk_sets.sum_over_steps(risk_sets.sum_over_ties(values))
    removed = risk_sets.sum_over_ties(risk_sets.fractions[:, np.newaxis] * values)
    sums[risk_sets.events] -= removed[risk_sets.event_steps]
    return sums


def sum_by_cluster(values: Floats, clusters: Ints | None) -> Floats:
    """Return the sum of the rows of `values` in each cluster. None makes each row a cluster."""
    if clusters is None:
        return values
    order = np.argsort(clusters, kind="stable")
    sums: Floats = np.add.reduceat(
        values[order], np.flatnonzero(np.diff(clusters[order], prepend=-1))
    )
    return sums


class CoxModel:
    """A fitted Cox model, in a basis of centred and orthonormal predictors.

    Attributes
    ----------
    sample : Sample
        The data in that basis, to which `coefficients`, `likelihood` and `inverse` refer.
    is_robust : bool
        Whether R gives sandwich errors, as it does for clusters or non-integer weights.
    """

    def __init__(self, sample: Sample, risk_sets: RiskSets | None = None) -> None:
        self._original = sample
        self.risk_sets = risk_sets or RiskSets(sample.y, sample.strata)
        self.is_robust = sample.clusters is not None or bool((sample.weights % 1).any())
        # The likelihood is invariant to a shift within a stratum. Centring prevents overflow.
        self._strata, indices, sizes = np.unique(
            sample.strata, return_inverse=True, return_counts=True
        )
        totals = [np.bincount(indices, column) for column in (sample.offset, *sample.x.T)]
        self._centres = np.transpose(totals / sizes)
        x = sample.x - take_rows(self._centres[:, 1:], indices)
        x[:, np.einsum("ij,ij->j", x, x) <= 1e-24 * np.einsum("ij,ij->j", sample.x, sample.x)] = 0
        while True:
            self.basis: Orthonormalization = orthonormalize(x, _RANK_TOLERANCE)
            self.sample = self.transform(sample)
            start = np.zeros(self.sample.x.shape[1])
            likelihood = compute_likelihood(self.sample, self.risk_sets, start)
            # A predictor can vary in a stratum and still be constant within every risk set.
            root, status = lapack.dpotrf(likelihood.information)
            scale = sample.weights @ sample.y[:, 2] / len(x)
            is_flat = root.diagonal() ** 2 < _RANK_TOLERANCE**2 * scale
            if status:
                is_flat[status - 1] = True
            if not is_flat.any():
                break
            x[:, np.delete(np.arange(x.shape[1]), self.basis.aliased)[is_flat.argmax()]] = 0
        self.coefficients, self.likelihood, self.converged = self._maximize(start, likelihood)
        self.inverse = np.linalg.inv(self.likelihood.information)

    def transform(self, sample: Sample) -> Sample:
        """Return `sample`, whose strata must be among the fitted ones, in the model's basis."""
        centres = take_rows(self._centres, np.searchsorted(self._strata, sample.strata))
        x = (self.basis.matrix.T @ (sample.x - centres[:, 1:]).T).T
        return sample._replace(x=x, offset=sample.offset - centres[:, 0])

    def _maximize(
        self, coefficients: Floats, likelihood: PartialLikelihood
    ) -> tuple[Floats, PartialLikelihood, bool]:
        step, halving_count = np.linalg.solve(likelihood.information, likelihood.score), 0
        for _ in range(_MAX_ITERATIONS):
            trial = compute_likelihood(self.sample, self.risk_sets, coefficients + step)
            is_finite = np.isfinite(trial.value) and np.isfinite(trial.information).all()
            change = trial.value - likelihood.value
            if is_finite and abs(change) <= _LIKELIHOOD_TOLERANCE * abs(trial.value):
                return coefficients + step, trial, True
            if is_finite and change >= 0:
                coefficients, likelihood, halving_count = coefficients + step, trial, 0
                step = np.linalg.solve(trial.information, trial.score)
            else:
                halving_count += 1
                step = step / (halving_count + 1)
        return coefficients, likelihood, False

    def compute_influence(self) -> Floats:
        """Return each cluster's first-order effect on the coefficients: R's weighted dfbeta."""
        sample, risk_sets, fitted = self.sample, self.risk_sets, self.likelihood
        increments = np.column_stack([fitted.hazards, fitted.hazards[:, np.newaxis] * fitted.means])
        exposure = integrate_exposure(risk_sets, increments)
        scores = fitted.risks[:, np.newaxis] * (exposure[:, 1:] - sample.x * exposure[:, :1])
        means = risk_sets.sum_over_ties(fitted.means) / risk_sets.tie_counts[:, np.newaxis]
        events = risk_sets.events
        scores[events] += sample.weights[events, np.newaxis] * (
            sample.x[events] - means[risk_sets.event_steps]
        )
        return sum_by_cluster(scores, sample.clusters) @ self.inverse

    def delete_clusters(self) -> list[tuple[Sample, Floats]]:
        """Return the sample without each cluster, and one Newton step from the estimates on it."""
        assert self.sample.clusters is not None
        deletions = []
        for cluster in np.unique(self.sample.clusters):
            factors = np.where(self.sample.clusters == cluster, DELETED_WEIGHT, 1)
            sample = self.sample._replace(weights=self.sample.weights * factors)
            start = compute_likelihood(sample, self.risk_sets, self.coefficients)
            step = np.linalg.solve(start.information, start.score)
            end = compute_likelihood(sample, self.risk_sets, self.coefficients + step)
            # R rejects a step that lowers the likelihood.
            deletions.append((sample, step if end.value >= start.value else 0 * step))
        return deletions

    def compute_jackknife_covariance(self) -> Floats:
        """Return the one-step cluster jackknife's covariance (Lipsitz and Parzen 1996)."""
        changes = np.array([step for _, step in self.delete_clusters()])
        covariance = changes.T @ changes * (1 - 1 / len(changes))
        return self.basis.restore(self.coefficients, covariance)[1]

    def summarize(self) -> Fit:
        """Return the estimates for the original predictors."""
        coefficients, covariance = self.basis.restore(self.coefficients, self.inverse)
        model_based = drift = None
        if self.is_robust:
            influence, model_based = (
                self.compute_influence(),
                covariance * self.sample.weights.mean(),
            )
            covariance = self.basis.restore(self.coefficients, influence.T @ influence)[1]
        if not len(self.basis.aliased):
            step = self.basis.matrix @ self.inverse @ self.likelihood.score
            drift = compute_drift(self._original.x, step)
        dfcom, deviance = len(self.risk_sets.events) - len(coefficients), -2 * self.likelihood.value
        return Fit(
            coefficients, covariance, dfcom, deviance, self.converged, drift, None, model_based
        )


class CoxFitter:
    """Fits one sample after another, and reuses the risk sets if outcome and strata are equal."""

    def __init__(self) -> None:
        self._y, self._strata = np.empty(0), np.empty(0, np.intp)
        self._risk_sets: RiskSets | None = None

    def __call__(self, sample: Sample) -> Fit:
        if not (np.array_equal(sample.y, self._y) and np.array_equal(sample.strata, self._strata)):
            self._y, self._strata = sample.y, sample.strata
            self._risk_sets = RiskSets(sample.y, sample.strata)
        return CoxModel(sample, self._risk_sets).summarize()
