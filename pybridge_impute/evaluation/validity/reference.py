"""Imputation under a design's true model, which gives the reference standard error.

This is data augmentation with a substantive-model-compatible draw (Bartlett, Seaman, White and
Carpenter 2015). The chain starts at the true values, so it needs no burn-in.
"""

from collections.abc import Iterator

import numpy as np

from ...data.arrays import Floats
from ...native.regression import RiskSets
from .designs import Design, Sample
from .distributions import draw_parameters

_CANDIDATE_COUNT = 8


def draw_reference_imputations(design: Design, sample: Sample, seed: int) -> Iterator[Floats]:
    """Yield completed copies of the incomplete column, without end."""
    rng, x = np.random.default_rng([abs(seed), 1]), sample.x.copy()
    rows, distribution = np.flatnonzero(sample.is_missing), design.distribution
    # The chain's autocorrelation is about the missing rate; this thins it to 5%.
    thinning = int(np.ceil(np.log(0.05) / np.log(design.missing_rate + 0.05)))
    while True:
        for _ in range(thinning):
            fit = distribution.draw_posterior(sample.z, x, rng)
            if not sample.outcome:
                x[rows] = distribution.draw_values(sample.z[rows], rng, 1, fit)[:, 0]
                continue
            # With the current value among the candidates, resampling is an exact Gibbs step.
            candidates = distribution.draw_values(sample.z[rows], rng, _CANDIDATE_COUNT, fit)
            candidates[:, 0] = x[rows]
            weights = _compute_log_likelihood(design, sample, x, candidates, rng)
            selected = (weights + rng.gumbel(size=weights.shape)).argmax(axis=1)
            x[rows] = candidates[np.arange(len(rows)), selected]
        yield x.copy()


def _compute_log_likelihood(
    design: Design, sample: Sample, x: Floats, candidates: Floats, rng: np.random.Generator
) -> Floats:
    """Draw the analysis model's parameters, and score each candidate by its row's outcome."""
    is_linear = design.analysis in ("slope", "interaction")
    fit = draw_parameters(design.fit_analysis(sample, x), rng, is_linear=is_linear)
    link = design.build_regressors(sample.z[sample.is_missing], candidates) @ fit.coefficients
    y = sample.outcome[-1][sample.is_missing, None]
    if is_linear:
        log_likelihood: Floats = -0.5 * ((y - link) / fit.sigma) ** 2
    elif design.analysis == "logistic":
        log_likelihood = y * link - np.logaddexp(0, link)
    else:
        risk = np.exp(design.build_regressors(sample.z, x) @ fit.coefficients)
        hazard = RiskSets(*sample.outcome).compute_cumulative_hazard(risk)[sample.is_missing, None]
        log_likelihood = y * link - hazard * np.exp(link)
    return log_likelihood
