"""Matching in which any donor may be drawn, the nearer the likelier (Gaffert et al., 2016)."""

import numpy as np

from ...data.arrays import Floats, Ints
from .spec import SingularError
from .weighted import select_weighted_indices

_EPSILON = 2.0**-52
_MIN_WEIGHT, _MAX_WEIGHT = _EPSILON**0.5, float(np.finfo(np.float64).max) ** 0.5
_CELLS_PER_CHUNK = 250_000


def draw_midastouch_donors(
    x: Floats, y: Floats, counts: Floats, recipient_x: Floats, ridge: float, uniforms: Floats
) -> Ints:
    """Return a donor for each recipient.

    `x` and `recipient_x` hold the donors' and the recipients' predictors, a variable in each row.
    `counts` say how often each donor is in the bootstrap sample.
    """
    x, recipient_x = (np.vstack([np.ones(block.shape[1]), block]).T for block in (x, recipient_x))
    squares, products = x.T @ (counts[:, np.newaxis] * x), (counts * y) @ x
    fitted = x @ _solve_ridge(squares[np.newaxis].copy(), products[np.newaxis], ridge)[0]
    with np.errstate(all="ignore"):
        unexplained = counts @ (y - fitted) ** 2 / (counts @ (y - counts @ y / len(y)) ** 2)
        explained = 1 - unexplained
        power = np.minimum((50 * explained / (1 - explained)) ** 0.375, 100)

    # A donor's distances come from the fit that leaves it out.
    slopes = np.empty(x.shape)
    for chunk in _split_into_chunks(len(x), squares.size):
        weighted_x = counts[chunk, np.newaxis] * x[chunk]
        slopes[chunk] = _solve_ridge(
            squares - weighted_x[:, :, np.newaxis] * x[chunk, np.newaxis],
            products - weighted_x * y[chunk, np.newaxis],
            ridge,
        )
    predicted, selected = (x * slopes).sum(axis=1), np.empty(len(recipient_x), np.intp)
    for chunk in _split_into_chunks(len(recipient_x), len(x)):
        with np.errstate(divide="ignore", over="ignore"):
            distances = np.abs(predicted - recipient_x[chunk] @ slopes.T)
            inverse_distances = 1 / distances ** (3 if np.isnan(power) else power)
        weights = inverse_distances.clip(_MIN_WEIGHT, _MAX_WEIGHT) * counts
        selected[chunk] = select_weighted_indices(weights, uniforms[chunk])
    return selected


def _split_into_chunks(count: int, cells_per_item: int) -> list[slice]:
    size = max(_CELLS_PER_CHUNK // cells_per_item, 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def _solve_ridge(squares: Floats, products: Floats, ridge: float) -> Floats:
    slopes = np.arange(1, products.shape[1])
    diagonal = squares[:, slopes, slopes] * (1 + ridge)
    # A predictor can be zero throughout a bootstrap sample.
    squares[:, slopes, slopes] = np.where(diagonal == 0, max(_EPSILON**0.25, ridge), diagonal)
    try:
        solutions = np.linalg.solve(squares, products[..., np.newaxis])
    except np.linalg.LinAlgError:
        raise SingularError from None
    return np.asarray(solutions[..., 0], np.float64)
