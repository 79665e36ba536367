"""Weight validation and small-sample correction for GEEs. models.R corrects the fits made in R."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...common.notes import Notes
from ...compat import get_statsmodels_results
from ...data.arrays import Floats

MAX_CLUSTER_COUNT = 49
# A standard error that is this much too small makes a 95% interval cover about 92%.
_MAX_ERROR_RATIO = 1.1
# A deleted cluster keeps this fraction of its weight, so that its own terms stay estimable.
DELETED_WEIGHT = 1e-6


def check_gee_weights(weights: Any, clusters: Any, structure: str, notes: Notes) -> None:
    """Refuse weights that vary within a cluster, for a working correlation `structure`."""
    if weights is None:
        return
    by_cluster = pd.Series(np.asarray(weights)).groupby(np.asarray(clusters))
    if not np.allclose(by_cluster.min(), by_cluster.max(), rtol=1e-6, atol=0):
        notes.refuse(
            f"weights varies within clusters, which biases a GEE with the working correlation "
            f"{structure!r}: it mixes one row's residual with another row's weight.",
            "Use the independence structure (the default), whose standard errors allow for any "
            "correlation, or use one weight per cluster.",
            code="gee_weights_vary_within_cluster",
        )


def correct_sandwiches(fits: Sequence[Any], notes: Notes) -> None:
    """Replace too small sandwich covariances of statsmodels GEE `fits` by the jackknife's."""
    cluster_count = max(fit.model.num_group for fit in fits)
    if notes.verbatim or cluster_count > MAX_CLUSTER_COUNT:
        return
    covariances = [_compute_jackknife(fit) for fit in fits]
    pairs = list(zip(fits, covariances, strict=True))
    if any(is_sandwich_too_small(fit.cov_robust, jackknife) for fit, jackknife in pairs):
        for fit, covariance in pairs:
            # statsmodels' wrapper forwards reads to the results, but not writes.
            results = get_statsmodels_results(fit)
            results.cov_robust = results.cov_params_default = covariance
        notes.remark(
            f"With {cluster_count} clusters, the robust variances have a small-sample correction.",
            code="few_clusters_corrected",
        )


def is_sandwich_too_small(sandwich: Floats, jackknife: Floats) -> bool:
    """Return whether the `jackknife` covariance should replace the `sandwich` covariance."""
    return bool((np.diag(jackknife) > _MAX_ERROR_RATIO**2 * np.diag(sandwich)).any())


def _compute_jackknife(fit: Any) -> Floats:
    """Return the one-step cluster jackknife's covariance (Lipsitz, Dear and Zhao 1994)."""
    model, contributions = fit.model, []
    model.update_cached_means(np.asarray(fit.params))
    for index, (means, linear_predictor) in enumerate(model.cached_means):
        gradient = model.mean_deriv(model.exog_li[index], linear_predictor)
        columns = np.column_stack([gradient, model.endog_li[index] - means])
        if model.weights is not None:
            columns *= model.weights_li[index][:, None]
        deviations = np.sqrt(model.family.variance(means))
        (solved,) = model.cov_struct.covariance_matrix_solve(means, index, deviations, (columns,))
        # The information matrix, with the score as its last column.
        contributions.append(gradient.T @ solved)
    remainders = np.sum(contributions, axis=0) - (1 - DELETED_WEIGHT) * np.array(contributions)
    changes = np.linalg.solve(remainders[..., :-1], remainders[..., -1:])[..., 0]
    covariance: Floats = changes.T @ changes * (1 - 1 / len(changes))
    return covariance
