"""A multivariate normal, estimated from rows with missing values (Schafer 1997, chapter 5)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from threadpoolctl import ThreadpoolController
lazy from scipy.linalg.blas import dsymm, dsymv
lazy from scipy.linalg.lapack import dpotrf, dpotri
lazy from sklearn.covariance import OAS

from ...data.arrays import Floats
from ...data.scaling import Scaler
from ...native.normal import (
    add_lower_block,
    fill_conditional_means,
    gather_lower_block,
    mirror_lower_triangle,
)

ROWS_PER_COLUMN = 5  # With fewer, a regression on all the other columns is mostly noise.
# Collinear columns leave a direction with no variance. This much keeps the inverse accurate.
_MIN_VARIANCE = 1e-9
_MIN_LAPACK_WIDTH = 200  # Below this, the overhead of its calls for each row exceeds the gain.
_NO_NOISE, _NO_SPREAD = np.empty(0), np.empty((0, 0))
# Limited to one thread: for small matrices the threading overhead exceeds the gain.
_BLAS = ThreadpoolController().select(user_api="blas")


@dataclass(frozen=True, eq=False)
class Normal:
    """A mean and covariance, of columns on a common scale."""

    mean: Floats
    covariance: Floats

    @cached_property
    def precision(self) -> Floats:
        variances, axes = np.linalg.eigh(self.covariance)
        precision: Floats = (axes / np.maximum(variances, _MIN_VARIANCE)) @ axes.T
        return precision

    def filled(
        self, values: Floats, noise: Floats = _NO_NOISE, spread: Floats = _NO_SPREAD
    ) -> Floats:
        """Return a filled copy of rows. The options are those of `condition`."""
        rows = values.copy()
        fill_conditional_means(rows, self.mean, self.precision, noise, spread)
        return rows


def compute_moments(rows: Floats) -> Normal:
    """Return the maximum-likelihood estimates from complete rows."""
    mean = rows.mean(axis=0)
    centred = rows - mean
    covariance = centred.T @ centred
    covariance /= len(rows)
    return Normal(mean, covariance)


@dataclass(frozen=True, eq=False)
class Estimate:
    """The result of EM, under a prior of uncorrelated columns with the weight of `ridge` rows."""

    normal: Normal
    ridge: float
    iterations: int
    converged: bool


def _invert_lower(matrix: Floats) -> Floats:
    """Overwrite the lower triangle of a positive definite `matrix` with that of its inverse."""
    # The transpose is column-major, so LAPACK makes no copy.
    factor, _ = dpotrf(matrix.T, clean=False, overwrite_a=True)
    inverse: Floats = dpotri(factor, overwrite_c=True)[0].T
    return inverse


def _fill_with_lapack(normal: Normal, values: Floats, spread: Floats) -> Floats:
    """Do what `Normal.filled` does, several times faster for a wide and regular covariance."""
    precision = _invert_lower(normal.covariance.copy())
    rows, is_missing = values.copy(), np.isnan(values)
    gradients = dsymm(1, precision.T, np.where(is_missing, 0, values - normal.mean).T).T
    for i in np.flatnonzero(is_missing.any(axis=1)):
        (columns,) = is_missing[i].nonzero()
        covariance = _invert_lower(gather_lower_block(precision, columns))
        rows[i, columns] = normal.mean[columns] - dsymv(1, covariance.T, gradients[i, columns])
        add_lower_block(spread, columns, covariance)
    mirror_lower_triangle(spread)
    return rows


def estimate_iteration_seconds(values: Floats) -> float:
    """Return the rough duration of one iteration of EM or of data augmentation."""
    return estimate_seconds_from_counts(np.isnan(values).sum(axis=1, dtype=float), values.shape[1])


def estimate_iteration_count(row_count: int, width: int, *, accelerate: bool = False) -> int:
    """Return a typical number of EM iterations. A wide table lacks far more of the information."""
    if width <= row_count:
        return 20
    return 50 if accelerate and width >= _MIN_LAPACK_WIDTH else 200


def estimate_seconds_from_counts(counts: Floats, width: int) -> float:
    """Return `estimate_iteration_seconds` from the `counts` of missing values in each row."""
    row_steps = (counts**3 / 4 + counts * width + width**2 / 20 + 10 * width).sum()
    return float(5e-5 + 1e-7 * width**2 + 1e-10 * width**3 + 1e-9 * row_steps)


def _extrapolate(first: Normal, second: Normal, third: Normal) -> Normal:
    """Return the SQUAREM step (Varadhan and Roland 2008) from three successive estimates of EM."""
    a, b, c = (np.vstack([normal.mean, normal.covariance]) for normal in (first, second, third))
    step, curvature = b - a, c - 2 * b + a
    length = np.linalg.norm(step) / max(np.linalg.norm(curvature), _MIN_VARIANCE)
    while length > 1:  # A length of 1 gives `third`.
        point = a + 2 * length * step + length**2 * curvature
        if dpotrf(point[1:])[1] == 0:  # The covariance is positive definite.
            return Normal(point[0], point[1:])
        length /= 2
    return third


def fit_em(
    values: Floats, max_iter: int, tol: float, ridge: float = 0.0, *, accelerate: bool = False
) -> Estimate:
    """Run EM (Dempster, Laird and Rubin 1977) until no estimate moves by `tol`.

    `accelerate` allows LAPACK and extrapolation for a wide table, which have the same limit.
    """
    prior = np.diag(np.nanvar(values, axis=0))
    normal, iterations, change = Normal(np.nanmean(values, axis=0), prior), 0, np.inf
    # The ridge bounds every eigenvalue of the covariance from below.
    min_variance = prior.diagonal().min(initial=np.inf) * ridge / (len(values) + ridge)
    accelerate &= len(prior) >= _MIN_LAPACK_WIDTH and bool(min_variance > _MIN_VARIANCE)
    history: list[Normal] = []
    with _BLAS.limit(limits=1):
        while change > tol and iterations < max_iter:
            if accelerate:
                history.append(normal)
            if len(history) == 3:
                normal, history = _extrapolate(*history), []
            scatter = np.zeros(prior.shape)
            completed = compute_moments(
                _fill_with_lapack(normal, values, scatter)
                if accelerate
                else normal.filled(values, spread=scatter)
            )
            scatter += len(values) * completed.covariance
            scatter[np.diag_indices_from(scatter)] += ridge * prior.diagonal()
            scatter /= len(values) + ridge
            previous, normal = normal, Normal(completed.mean, scatter)
            changes = normal.mean - previous.mean, normal.covariance - previous.covariance
            change = np.max([np.abs(c, out=c).max(initial=0) for c in changes])
            iterations += 1
    return Estimate(normal, ridge, iterations, bool(change <= tol))


def choose_ridge(values: Floats) -> float:
    """Return the weight in rows of the ridge prior, or 0 if the data identify the covariance."""
    rows, width = values.shape
    is_observed = ~np.isnan(values)
    min_observed_count = is_observed.sum(axis=0).min(initial=rows)
    if (
        width < 2
        or is_observed.all(axis=1).sum() > width + 1
        or min_observed_count >= 2 * ROWS_PER_COLUMN * width
    ):
        return 0.0
    scores = np.nan_to_num(Scaler.from_values(values, ddof=0).apply(values))
    shrinkage = min(OAS(store_precision=False).fit(scores).shrinkage_, 0.9)
    return max(round(float(rows * shrinkage / (1 - shrinkage)), 1), 1.0)


def draw_posterior(
    values: Floats, start: Estimate, steps: int, generator: np.random.Generator
) -> Normal:
    """Draw parameters from their posterior, by data augmentation (Tanner and Wong 1987)."""
    rows, width = values.shape
    n_missing, normal = np.isnan(values).sum(), start.normal
    prior = start.ridge * np.diag(np.nanvar(values, axis=0))
    # Jeffreys's prior, or with a ridge a proper inverse Wishart, for any number of rows.
    df = rows - 1 + (start.ridge + width if start.ridge else 0)
    with _BLAS.limit(limits=1):
        for _ in range(steps):
            completed = compute_moments(normal.filled(values, generator.standard_normal(n_missing)))
            variances, axes = np.linalg.eigh(rows * completed.covariance + prior)
            # Bartlett's decomposition. Unlike scipy's sampler, it takes a singular scale.
            bartlett = np.tril(generator.standard_normal((width, width)), -1)
            bartlett += np.diag(np.sqrt(generator.chisquare(df - np.arange(width))))
            root = np.linalg.solve(bartlett, (axes * np.sqrt(np.maximum(variances, 0))).T).T
            mean = completed.mean + root @ generator.standard_normal(width) / np.sqrt(rows)
            normal = Normal(mean, root @ root.T)
    return normal
