"""The score test of proportional hazards (Grambsch and Therneau 1994), as in R's ``cox.zph``."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ....data.arrays import Floats, Mask
from .cox import CoxModel, RiskSets, integrate_exposure


def compute_score_statistics(model: CoxModel, transform: str, groups: Sequence[Mask]) -> Floats:
    """Test the product of transformed time with each group of columns. Weights must be 1."""
    x, risk_sets, fitted = model.sample.x, model.risk_sets, model.likelihood
    times = _transform_times(model, transform)[risk_sets.events]
    times -= times.mean()

    def compute_information(factors: Floats) -> Floats:
        exposure = integrate_exposure(risk_sets, (factors * fitted.hazards)[:, np.newaxis])[:, 0]
        information: Floats = (x.T * (fitted.risks * exposure)) @ x
        return information - (fitted.means.T * factors) @ fitted.means

    cross = compute_information(times)
    to_columns = np.linalg.pinv(model.basis.matrix, rtol=0)
    score = times @ (x[risk_sets.events] - fitted.means) @ to_columns
    variance = compute_information(times**2) - cross @ model.inverse @ cross
    variance = to_columns.T @ variance @ to_columns
    return np.array([score[g] @ np.linalg.solve(variance[np.ix_(g, g)], score[g]) for g in groups])


def _transform_times(model: CoxModel, transform: str) -> Floats:
    times = model.risk_sets.exit_times
    if transform == "rank":
        return np.asarray(pd.Series(times).rank(), np.float64)
    if transform != "km":
        return np.log(times) if transform == "log" else times
    # One minus the Kaplan-Meier curve of all strata together, just before each time.
    pooled = RiskSets(model.sample.y, np.zeros(len(times), dtype=np.intp))
    survival = np.cumprod(1 - pooled.tie_counts / pooled.sum_over_rows(np.ones(len(times))))
    failure: Floats = 1 - np.append(1, survival)[np.searchsorted(pooled.step_times, times)]
    return failure
