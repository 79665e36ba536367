"""Least squares, and the result type and change of basis that all the fitters share."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ....data.arrays import Floats, Ints
from .frame import Sample

# lm's threshold for a column's relative norm after projection on the columns before it.
_RANK_TOLERANCE = 1e-7
# Below this relative norm, the cross-product matrix is too inexact to determine the rank.
_MIN_CHOLESKY_PIVOT = 1e-3


class Fit(NamedTuple):
    """One fitted model. An aliased term has NaN for its coefficient and covariances.

    `drift` is the change in the linear predictor, by term, from one more Newton step.
    `model_based` is the covariance that a robust `covariance` replaced, for weights of mean 1.
    """

    coefficients: Floats
    covariance: Floats
    dfcom: int
    deviance: float
    converged: bool = True
    drift: Floats | None = None
    r_squared: tuple[float, float] | None = None
    model_based: Floats | None = None
    warnings: tuple[str, ...] = ()


class Orthonormalization(NamedTuple):
    """A triangular change of basis that makes the estimable columns nearly orthonormal.

    Normal equations in this basis are as accurate as a QR decomposition, and several times faster.
    `matrix` has a row for each column of the design, which is zero for the `aliased` ones.
    """

    matrix: Floats
    aliased: Ints

    def restore(self, coefficients: Floats, covariance: Floats) -> tuple[Floats, Floats]:
        """Return coefficients and their covariance for the original columns."""
        values, products = self.matrix @ coefficients, self.matrix @ covariance @ self.matrix.T
        values[self.aliased] = products[self.aliased] = products[:, self.aliased] = np.nan
        return values, products


def orthonormalize(x: Floats, tolerance: float = _RANK_TOLERANCE) -> Orthonormalization:
    """Find a basis for `x`. As in R, the last of a set of collinear columns is the aliased one."""
    products = x.T @ x
    norms, is_estimable = np.sqrt(products.diagonal()), np.ones(x.shape[1], dtype=bool)
    root, status = lapack.dpotrf(products)
    if status or (root.diagonal() < _MIN_CHOLESKY_PIVOT * norms).any():
        # A square factor has the same collinearities as `x`, and is cheaper to decompose again.
        full_root = np.zeros_like(products)
        full_root[: len(x)] = np.linalg.qr(x, "r")
        while True:
            root = np.linalg.qr(full_root[:, is_estimable], "r")
            is_dependent = np.abs(root.diagonal()) <= tolerance * norms[is_estimable]
            if not is_dependent.any():
                break
            is_estimable[np.flatnonzero(is_estimable)[is_dependent.argmax()]] = False
    matrix = np.zeros((x.shape[1], len(root)))
    matrix[is_estimable] = np.linalg.inv(root)
    return Orthonormalization(matrix, np.flatnonzero(~is_estimable))


def compute_drift(x: Floats, step: Floats) -> Floats:
    """Return the largest change in the linear predictor that each term of `step` causes."""
    drift: Floats = np.abs(step) * np.ptp(x, axis=0)
    return drift


def fit_linear_model(sample: Sample, *, has_intercept: bool) -> Fit:
    """Fit R's ``lm``."""
    roots, y = np.sqrt(sample.weights), sample.y - sample.offset
    x = sample.x * roots[:, np.newaxis]
    basis = orthonormalize(x)
    q = x @ basis.matrix
    inverse = np.linalg.inv(q.T @ q)
    coefficients = inverse @ (q.T @ (roots * y))
    fitted = q @ coefficients / roots
    deviance, dfcom = float(sample.weights @ (y - fitted) ** 2), len(y) - len(coefficients)
    variance = deviance / dfcom if dfcom else np.nan
    r_squared = (0.0, 0.0)
    if len(coefficients) > has_intercept:
        centre = sample.weights @ fitted / sample.weights.sum() if has_intercept else 0
        total = deviance + float(sample.weights @ (fitted - centre) ** 2) or np.nan
        r_squared = (1 - deviance / total, 1 - variance / total * (len(y) - has_intercept))
    is_perfect = variance < 1e-30 * np.mean(fitted**2)
    return Fit(
        *basis.restore(coefficients, variance * inverse),
        dfcom,
        deviance,
        r_squared=r_squared,
        warnings=("The model fits exactly, so its standard errors are unreliable.",)
        * bool(is_perfect),
    )
