"""Detection of linearly dependent predictors. Importing this compiles nothing."""

import numpy as np
from scipy.linalg.lapack import dsyevr

from ...data.arrays import Floats, Ints


def select_like_remove_lindep(correlation: Floats, eps: float, is_revised: bool) -> Ints:
    """Return the variables that mice's ``remove.lindep`` keeps: from 3.20 if `is_revised`."""
    remaining = list(range(len(correlation)))
    if is_revised:
        while indices := _find_largest_loadings(correlation[np.ix_(remaining, remaining)], eps):
            del remaining[indices[0]]
    else:
        # The indices refer to the full list. mice applies them to the already shortened list, and
        # its results depend on that.
        for index in _find_largest_loadings(correlation, eps):
            if index < len(remaining):
                del remaining[index]
    return np.array(remaining, dtype=np.intp)


def _find_largest_loadings(correlation: Floats, eps: float) -> list[int]:
    """Return the index of the largest loading of each small eigenvalue, in ascending order."""
    if len(correlation) < 2:
        return []
    # R's own LAPACK routine, since routines differ in the vectors they give for equal eigenvalues.
    values, vectors, *_ = dsyevr(correlation, lower=1)
    weights = np.abs(vectors[:, values < eps * values[-1]])
    indices: list[int] = (weights >= weights.max(axis=0) - 1e-12).argmax(axis=0).tolist()
    return indices


def select_independent(correlation: Floats, eps: float) -> Ints:
    """Return the variables whose residual variance, given the earlier kept ones, is >= `eps`."""
    factor, kept = np.zeros_like(correlation), list[int]()
    for a in range(len(correlation)):
        rank = len(kept)
        residual = correlation[a] - factor[:rank, a] @ factor[:rank]
        if residual[a] >= eps:
            factor[rank] = residual / np.sqrt(residual[a])
            kept.append(a)
    return np.array(kept, dtype=np.intp)
