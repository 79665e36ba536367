"""The logistic model that `validate` fits to a binary outcome, and the metrics that score it."""

from typing import Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin

from ...data.arrays import Floats, Ints
from ...errors import warn
from ..pipeline import compute_auc, compute_midranks

METRICS = ("auc", "brier", "calibration_intercept", "calibration_slope")
CALIBRATION_GROUP_COUNT = 10

# A forest can predict 0 or 1, whose logit is infinite.
_MIN_RISK = 1e-6


class UnpenalisedLogistic(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Logistic regression of 0 and 1 by maximum likelihood, which warns of separation."""

    def fit(self, X: Floats, y: Ints) -> Self:
        design = np.column_stack([np.ones(len(X)), X])
        self.coefficients_, converged = fit_logistic(design, y.astype(np.float64))
        if not converged:
            warn(
                "The predictors separate some rows' outcomes perfectly, so the logistic regression "
                "gives them risks of 0 or 1. Merge rare categories, or pass a penalised classifier."
            )
        return self

    def predict_proba(self, X: Floats) -> Floats:
        risks = special.expit(self.coefficients_[0] + X @ self.coefficients_[1:])
        return np.column_stack([1 - risks, risks])


def fit_logistic(design: Floats, y: Floats, offset: Floats | float = 0.0) -> tuple[Floats, bool]:
    """Return a logistic regression's coefficients by Newton's method, and whether they converged.

    If the solution is not unique, as with duplicate columns, the minimum-norm one is returned.
    """
    coefficients, sign = np.zeros(design.shape[1]), 1 - 2 * y
    eta = np.zeros(len(y)) + offset
    loss = np.logaddexp(0, sign * eta).sum()
    for _ in range(25):
        risk = special.expit(eta)
        information = (design.T * (risk * (1 - risk))) @ design
        information.flat[:: len(information) + 1] += 1e-12 * len(y)
        step = np.linalg.solve(information, design.T @ (y - risk))
        eta_step = design @ step
        if np.abs(eta_step).max() < 1e-5:
            return coefficients + step, True
        while (new_loss := np.logaddexp(0, sign * (eta + eta_step)).sum()) > loss + 1e-9:
            step, eta_step = step / 2, eta_step / 2
        coefficients, eta, loss = coefficients + step, eta + eta_step, new_loss
    return coefficients, False


def compute_scores(y: Floats, risk: Floats) -> Floats:
    """Return the `METRICS`, with NaN for any that these rows leave undefined."""
    events, brier = y.sum(), np.mean((y - risk) ** 2) if len(y) else np.nan
    if not 0 < events < len(y):
        return np.array([np.nan, brier, np.nan, np.nan])
    logit = special.logit(np.clip(risk, _MIN_RISK, 1 - _MIN_RISK))
    ones = np.ones((len(y), 1))
    (intercept,), has_intercept = fit_logistic(ones, y, logit)
    (_, slope), converged = fit_logistic(np.column_stack([ones, logit]), y)
    has_slope = converged and np.ptp(logit) > 1e-9
    calibration = intercept if has_intercept else np.nan, slope if has_slope else np.nan
    return np.array([compute_auc(y == 1, risk), brier, *calibration])


def compute_no_information_scores(y: Floats, risk: Floats) -> Floats:
    """Return the AUC and Brier score of risks paired with outcomes at random, as `METRICS`."""
    return np.array([0.5, np.mean(y.mean() * (1 - 2 * risk) + risk**2), np.nan, np.nan])


def assign_deciles(risk: Floats) -> Ints:
    """Return each prediction's decile, from 0. Tied predictions share one."""
    deciles = (compute_midranks(risk) - 0.5) * CALIBRATION_GROUP_COUNT / max(len(risk), 1)
    return deciles.astype(np.intp)


def compute_calibration_points(y: Floats, risk: Floats) -> Floats:
    """Return the mean predicted and observed risk in each decile of the predictions."""
    groups = assign_deciles(risk)
    sums = np.array(
        [np.bincount(groups, values, CALIBRATION_GROUP_COUNT) for values in (risk, y)], dtype=float
    )
    with np.errstate(invalid="ignore"):
        sums /= np.bincount(groups, minlength=CALIBRATION_GROUP_COUNT)
    return sums
