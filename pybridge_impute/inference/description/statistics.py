"""Weighted descriptive statistics, averaged over the imputations."""

from collections.abc import Hashable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ...data.arrays import Floats, Mask

OVERALL = "Overall"


class Variable(NamedTuple):
    """A column's encoded values, with a row for each imputation. Numbers have no levels."""

    label: Hashable
    values: Floats
    levels: tuple[Hashable, ...]
    missing: Mask


def compute_statistics(
    variable: Variable, groups: Mapping[str, Mask], weights: Floats
) -> dict[Any, dict[str, float]]:
    """Return the pooled statistics by level and group. ``rows`` and ``missing`` are unweighted."""
    statistics: dict[Any, dict[str, float]] = {}
    for group, rows in groups.items():
        known = rows & ~np.isnan(variable.values)
        sizes = (known * weights).sum(axis=1)
        missing = {"missing": (rows & variable.missing).sum(axis=1).mean()}
        missing["rows"] = rows.sum(axis=1).mean()
        for code, level in enumerate(variable.levels):
            counts = ((known & (variable.values == code)) * weights).sum(axis=1)
            percentages = 100 * counts[sizes > 0] / sizes[sizes > 0]
            statistics[level, group] = {
                "n": counts.mean(),
                "percent": _compute_mean(percentages),
            } | missing
        if not variable.levels:
            samples = [(x, w) for x, w in _select_samples(variable, rows, weights) if len(x)]
            statistics["", group] = missing | {
                "n": sizes.mean(),
                "mean": _compute_mean([np.average(x, weights=w) for x, w in samples]),
                "sd": np.sqrt(
                    _compute_mean([_compute_variance(x, w) for x, w in samples if len(x) > 1])
                ),
                **{
                    name: _compute_mean([_compute_quantile(x, w, probability) for x, w in samples])
                    for name, probability in (("median", 0.5), ("q1", 0.25), ("q3", 0.75))
                },
            }
    return statistics


def compute_standardized_difference(
    variable: Variable, groups: Mapping[str, Mask], weights: Floats
) -> float:
    """Return the largest absolute standardised difference between two groups.

    It is averaged over the imputations in which two groups have 2 or more values.
    """
    samples = [
        _select_samples(variable, rows, weights)
        for group, rows in groups.items()
        if group != OVERALL
    ]
    differences = []
    for group_samples in zip(*samples, strict=True):
        moments = [
            _compute_moments(x, w, len(variable.levels)) for x, w in group_samples if len(x) > 1
        ]
        if len(moments) > 1:
            differences.append(max(_compute_distance(*a, *b) for a, b in combinations(moments, 2)))
    return _compute_mean(differences)


def _select_samples(variable: Variable, rows: Mask, weights: Floats) -> list[tuple[Floats, Floats]]:
    """Return each imputation's known values in `rows`, and their weights."""
    known = rows & ~np.isnan(variable.values)
    return [(x[used], w[used]) for x, w, used in zip(variable.values, weights, known, strict=True)]


def _compute_moments(values: Floats, weights: Floats, level_count: int) -> tuple[Floats, Floats]:
    """Return the mean vector and covariance matrix of a number, or of a category's indicators."""
    if not level_count:
        mean = np.average(values, weights=weights) if np.ptp(values) else values[0]
        return np.array([mean]), np.array([[_compute_variance(values, weights)]])
    totals = np.bincount(values.astype(int), weights, level_count)
    proportions = totals / totals.sum()
    return proportions, np.diag(proportions) - np.outer(proportions, proportions)


def _compute_distance(
    mean: Floats, covariance: Floats, other_mean: Floats, other_covariance: Floats
) -> float:
    """Return the Mahalanobis distance of two means (Yang and Dalton 2012)."""
    difference, average = mean - other_mean, (covariance + other_covariance) / 2
    solution = np.linalg.lstsq(average, difference, rcond=1e-10)[0]
    # The groups are disjoint if they differ in a direction in which neither varies.
    if np.linalg.norm(average @ solution - difference) > 1e-6 * np.linalg.norm(difference) + 1e-12:
        return np.inf
    return float(np.sqrt(abs(difference @ solution)))


def _compute_variance(values: Floats, weights: Floats) -> float:
    """Return the variance for sampling weights, which does not depend on their scale."""
    squares = (values - np.average(values, weights=weights)) ** 2
    return float(np.average(squares, weights=weights) * len(values) / (len(values) - 1))


def _compute_quantile(values: Floats, weights: Floats, probability: float) -> float:
    """Return R's quantile of type 7, extended to weights as by the survey package's "hf7"."""
    order = np.argsort(values, kind="stable")
    preceding = np.append(0, np.cumsum(weights[order])[:-1])
    return float(np.interp(probability * preceding[-1], preceding, values[order]))


def _compute_mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else np.nan
