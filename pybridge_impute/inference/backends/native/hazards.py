"""The cumulative hazard of new rows under a Cox model, with its standard error."""

import numpy as np

from ....data.arrays import Floats, Ints
from .cox import CoxModel, PartialLikelihood, accumulate_steps, compute_likelihood, sum_by_cluster
from .frame import Sample


def compute_cumulative_hazards(
    model: CoxModel, new: Sample, times: Floats, is_jackknifed: bool
) -> tuple[Floats, Floats]:
    """Return the hazards and their standard errors, by new row and then time.

    Both are NaN after the follow-up of the row's stratum ends.
    """
    new, risk_sets = model.transform(new), model.risk_sets
    hazards, variances = np.full((2, len(new.x), len(times)), np.nan)
    deletions = [
        (compute_likelihood(sample, risk_sets, model.coefficients + step), step)
        for sample, step in (model.delete_clusters() if is_jackknifed else ())
    ]
    for stratum in np.unique(new.strata):
        is_followed = times <= risk_sets.exit_times[model.sample.strata == stratum].max()
        cells = np.ix_(new.strata == stratum, is_followed)
        x, offset = new.x[new.strata == stratum], new.offset[new.strata == stratum]
        curve = _Curve(model, stratum, times[is_followed])
        risks = np.exp(x @ model.coefficients + offset)[:, np.newaxis]
        hazards[cells] = estimates = risks * curve.integrate(model.likelihood.hazards)
        if is_jackknifed:
            squares = sum(
                (risks * np.exp(x @ step)[:, None] * curve.integrate(fit.hazards) - estimates) ** 2
                for fit, step in deletions
            )
            variances[cells] = squares * (1 - 1 / len(deletions))
        elif model.is_robust:
            variances[cells] = estimates**2 * curve.compute_robust_log_variances(x)
        else:
            variances[cells] = risks**2 * curve.compute_variances(model.likelihood, x)
    return hazards.ravel(), np.sqrt(variances).ravel()


class _Curve:
    """The steps of one stratum, and the number of them up to each requested time."""

    def __init__(self, model: CoxModel, stratum: int, times: Floats) -> None:
        self.model, self.stratum = model, stratum
        self.start, end = np.searchsorted(model.risk_sets.step_strata, [stratum, stratum + 1])
        self.steps = slice(self.start, end)
        self.counts: Ints = np.searchsorted(model.risk_sets.step_times[self.steps], times, "right")

    def integrate(self, values: Floats) -> Floats:
        """Sum `values`, which has a row for each event, over the events up to each time."""
        return accumulate_steps(self.model.risk_sets.sum_over_ties(values)[self.steps])[self.counts]

    def compute_variances(self, fitted: PartialLikelihood, x: Floats) -> Floats:
        """Return survfit's variance of the hazard, divided by the square of the row's risk."""
        baseline = self.integrate(fitted.hazards)[:, np.newaxis]
        centres = self.integrate(fitted.hazards[:, np.newaxis] * fitted.means)
        slopes = x[:, np.newaxis] * baseline - centres
        variances: Floats = (slopes @ self.model.inverse * slopes).sum(axis=-1)
        return variances + self.integrate(fitted.hazards / fitted.totals)

    def compute_robust_log_variances(self, x: Floats) -> Floats:
        """Return the sandwich variance of the log hazard.

        It sums each cluster's influence on the coefficients and on Breslow's baseline.
        """
        sample, risk_sets, risks = (
            self.model.sample,
            self.model.risk_sets,
            self.model.likelihood.risks,
        )
        sums = risk_sets.sum_over_rows(np.column_stack([risks, sample.x * risks[:, None]]))[
            self.steps
        ]
        event_weights = sample.weights * sample.y[:, 2]
        totals = sums[:, 0]
        jumps = risk_sets.sum_over_ties(event_weights[risk_sets.events])[self.steps] / totals
        baseline, expected = accumulate_steps(jumps), accumulate_steps(jumps / totals)
        centres = accumulate_steps((jumps / totals)[:, np.newaxis] * sums[:, 1:])
        in_stratum = sample.strata == self.stratum
        first, last = ((k - self.start) * in_stratum for k in (risk_sets.first, risk_sets.last))
        event_terms = event_weights / np.append(np.inf, totals)[last]
        influence = self.model.compute_influence()
        covariance = influence.T @ influence
        variances = np.zeros((len(x), len(self.counts)))
        for count in np.unique(self.counts[self.counts > 0]):
            exposure = expected[np.minimum(last, count)] - expected[np.minimum(first, count)]
            direct = sum_by_cluster(
                event_terms * (last <= count) - risks * exposure, sample.clusters
            )
            slopes = x * baseline[count] - centres[count]
            squares = direct @ direct + (
                (slopes @ covariance + 2 * direct @ influence) * slopes
            ).sum(1)
            variances[:, self.counts == count] = squares[:, np.newaxis] / baseline[count] ** 2
        return variances
