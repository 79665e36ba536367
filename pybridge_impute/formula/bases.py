"""R's data-dependent transforms: splines, polynomials, scaling, intervals and factors.

Each function in `BASES` takes R's arguments, fits the transform to a whole column, and returns a
function that applies it to any values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline

from ..data.arrays import Floats
from ..errors import DataError

Basis = Callable[[Floats], Floats]

# Harrell (2015), section 2.4.6: the quantile of the first knot, by the number of knots.
OUTER_QUANTILES = frozendict({3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025})
# A value that this fraction of the rows has is a point mass, such as the zeros of a dose.
_POINT_MASS_FRACTION = 0.05
_SMALL_SAMPLE_SIZE = 100


def _build_knot_sequence(x: Floats, count: int, knots: Any, boundary: Any, order: int) -> Floats:
    """Return the full knot sequence. If `knots` is None, the interior knots are quantiles."""
    low, high = (np.nanmin(x), np.nanmax(x)) if boundary is None else np.sort(boundary)
    if knots is None:
        probabilities = np.linspace(0, 1, max(count, 0) + 2)[1:-1]
        knots = np.quantile(x[(low <= x) & (x <= high)], probabilities)
        if len(knots) and ((knots == low).all() or (knots == high).all()):
            raise DataError(
                "All the knots of a spline fall on one end of its column, which has too many "
                "equal values. Specify knots = c(...), or use the column without a spline."
            )
        if (knots == low).any():
            knots[knots == low] += (knots[knots > low].min() - low) / 8
        if (knots == high).any():
            knots[knots == high] -= (high - knots[knots < high].max()) / 8
    return np.sort(np.hstack([[low] * order, knots, [high] * order]))


def _evaluate_b_splines(knots: Floats, degree: int, x: Floats, derivative: int = 0) -> Floats:
    values: Floats = BSpline(knots, np.eye(len(knots) - degree - 1), degree)(x, derivative)
    return values


def _drop_first_column(basis: Basis, x: Floats) -> Floats:
    return basis(x)[:, 1:]


def _fit_b_spline(
    x: Floats, /, df: Any = 0, knots: Any = None, degree: Any = 3, *, boundary_knots: Any = None
) -> Basis:
    sequence = _build_knot_sequence(x, int(df - degree), knots, boundary_knots, int(degree) + 1)
    return partial(_drop_first_column, partial(_evaluate_b_splines, sequence, int(degree)))


def _evaluate_natural_spline(knots: Floats, rotation: Floats, x: Floats) -> Floats:
    clipped = np.clip(x, knots[0], knots[-1])
    extrapolation = (x - clipped)[:, np.newaxis] * _evaluate_b_splines(knots, 3, clipped, 1)
    # Unlike a matrix product, this gives a row the same bits in any batch.
    values: Floats = np.einsum(
        "ij,jk", (_evaluate_b_splines(knots, 3, clipped) + extrapolation)[:, 1:], rotation
    )
    return values


def _fit_natural_spline(
    x: Floats, /, df: Any = 1, knots: Any = None, *, boundary_knots: Any = None
) -> Basis:
    """Fit a natural spline: B-splines projected to have zero curvature at both boundary knots."""
    sequence = _build_knot_sequence(x, int(df) - 1, knots, boundary_knots, 4)
    curvature = _evaluate_b_splines(sequence, 3, sequence[[0, -1]], 2)[:, 1:]
    return partial(
        _evaluate_natural_spline, sequence, np.linalg.qr(curvature.T, "complete")[0][:, 2:]
    )


def _evaluate_orthogonal_polynomials(centres: list[float], norms: list[float], x: Floats) -> Floats:
    columns = [np.zeros(len(x)), np.ones(len(x))]
    for k, centre in enumerate(centres):
        columns.append((x - centre) * columns[-1] - norms[k + 1] / norms[k] * columns[-2])
    scaled: Floats = (np.column_stack(columns) / np.sqrt(norms))[:, 2:]
    return scaled


def _fit_polynomials(x: Floats, /, degree: Any = 1) -> Basis:
    """Fit orthonormal polynomials by their three-term recurrence."""
    x = x[~np.isnan(x)]
    if degree >= len(np.unique(x)):
        raise DataError(
            f"poly() needs more distinct values than its degree ({degree:g}); got "
            f"{len(np.unique(x))}. Lower the degree."
        )
    centres, norms = list[float](), [1.0, float(len(x))]
    previous, current = np.zeros(len(x)), np.ones(len(x))
    for _ in range(int(degree)):
        centres.append(float(x @ current**2 / norms[-1]))
        previous, current = current, (x - centres[-1]) * current - norms[-1] / norms[-2] * previous
        norms.append(float(current @ current))
    return partial(_evaluate_orthogonal_polynomials, centres, norms)


def standardize_values(centre: float, sd: float, x: Floats) -> Floats:
    return (x - centre) / sd


def _fit_scale(x: Floats, /) -> Basis:
    return partial(standardize_values, float(np.nanmean(x)), float(np.nanstd(x, ddof=1)))


def find_intervals(breaks: Floats, right: bool, closed: bool, x: Floats) -> Floats:
    codes = np.searchsorted(breaks, x, "left" if right else "right").astype(np.float64)
    if closed:
        codes[x == breaks[0]], codes[x == breaks[-1]] = 1, len(breaks) - 1
    return np.where((codes > 0) & (codes < len(breaks)), codes, np.nan)


def compute_breaks(x: Floats, breaks: Any) -> Floats:
    """Return the sorted limits of cut(). A single number in `breaks` is a count of intervals."""
    if np.size(breaks) == 1:
        low, high = np.nanmin(x), np.nanmax(x)
        breaks = np.linspace(low, high, int(np.sum(breaks)) + 1)
        breaks[[0, -1]] = low - (high - low) / 1000, high + (high - low) / 1000
    return np.sort(np.asarray(breaks, dtype=np.float64))


def _fit_cut(x: Floats, /, breaks: Any, *, include_lowest: Any = 0, right: Any = 1) -> Basis:
    return partial(find_intervals, compute_breaks(x, breaks), bool(right), bool(include_lowest))


def _encode_levels(levels: Floats, x: Floats) -> Floats:
    # A value that was absent from the fitted column gets the nearest level above it.
    return np.where(np.isnan(x), np.nan, np.searchsorted(levels[:-1], x) + 1)


def _fit_factor(x: Floats, /) -> Basis:
    return partial(_encode_levels, np.unique(x[~np.isnan(x)]))


# cut and factor return codes that start at 1.
BASES: dict[str, Callable[..., Basis]] = {
    "splines::ns": _fit_natural_spline,
    "splines::bs": _fit_b_spline,
    "poly": _fit_polynomials,
    "scale": _fit_scale,
    "cut": _fit_cut,
    "factor": _fit_factor,
}


def evaluate_restricted_spline(knots: Floats, x: Floats) -> Floats:
    """Return rcs(): `x`, then truncated cubes that are linear past the last knot, in x's units."""
    cubes = np.maximum(x[:, np.newaxis] - knots, 0) ** 3 / (knots[-1] - knots[0]) ** 2
    fractions = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    curves = cubes[:, :-2] - fractions * cubes[:, [-2]] + (fractions - 1) * cubes[:, [-1]]
    return np.column_stack([x, curves])


def compute_knots(values: Floats, knot_count: int, table_count: int = 1) -> Floats:
    """Return the distinct knots that rms gives `values`, in order. NaN is ignored.

    `values` is a column of `table_count` stacked tables.
    Ties can leave more or fewer than `knot_count`; the caller rejects fewer than 3.
    ``compute_knots`` in r/scripts/formulas.R implements the same rule, and a test compares the two.
    """
    values = np.sort(values[~np.isnan(values)])
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:
        return distinct
    if 5 <= len(distinct) <= knot_count + 2:
        return distinct[1:-1]
    # A point mass at an end, if there is none between the ends, puts a knot at the next value.
    is_mass = counts / len(values) >= _POINT_MASS_FRACTION
    is_mass &= len(distinct) > knot_count + 2 and not is_mass[1:-1].any()
    end_knots = distinct[[1, -2]][is_mass[[0, -1]]]
    if is_mass[0]:
        values = values[values > distinct[1]]
    if is_mass[-1]:
        values = values[values < distinct[-2]]
    free_count, outer = knot_count - len(end_knots), OUTER_QUANTILES[knot_count]
    if free_count == 1:
        return np.union1d(end_knots, np.median(values))
    knots = np.quantile(
        values, np.linspace(outer if free_count > 2 else 0.5, 1 - outer, free_count)
    )
    if len(np.unique(knots)) < min(free_count, 3):
        knots = np.quantile(values, np.linspace(outer, 1 - outer, 2 * free_count))
    if 5 <= len(values) / table_count < _SMALL_SAMPLE_SIZE:
        fifth = 4 * table_count + (table_count - 1) // 2
        if not is_mass[0]:
            knots[0] = values[fifth]
        if not is_mass[-1]:
            knots[free_count - 1] = values[-1 - fifth]
    return np.union1d(end_knots, knots)
