"""The sample for a categorical model, with factors stored as codes instead of dummies.

A factor adds one effect to a case, however many levels it has and whatever its contrasts. Several
small factors are crossed into a group, which again adds one effect. A pseudo-case is at the mean of
all predictors but one, so it too takes a single number.
"""

import math
from typing import NamedTuple

import numpy as np

from ...data.arrays import Floats, Ints
from ..algebra import (
    add_multiple,
    compute_dot,
    gather,
    multiply_transposed,
    write_linear_combination,
)
from ..jit import kernel, summing_kernel
from .workspace import Moments, Workspace

_MAX_COMBINATIONS = 256


class CodedPredictors(NamedTuple):
    """The predictors of the real cases and then of the pseudo-cases, minus `centre`.

    Attributes
    ----------
    centre : ndarray of shape (n_predictors,)
    numbers : ndarray of shape (n_numbers, n_real)
        The predictors that come from no factor.
    numeric_indices : ndarray of shape (n_numbers,)
        Their indices among all predictors.
    codes : ndarray of shape (n_groups, n_real)
        Each case's combination of levels in each group.
    sizes : ndarray of shape (n_groups,)
        How many combinations each group has.
    group : ndarray of shape (n_predictors,)
        The group of each predictor, or -1 for a number.
    coding : ndarray of shape (n_predictors, max(sizes))
        The value of each predictor for each code of its group.
    shifts : ndarray of shape (n_pseudo / n_predictors, n_predictors)
        For each pseudo-case, the value of the one predictor that is off centre.
    """

    centre: Floats
    numbers: Floats
    numeric_indices: Ints
    codes: Ints
    sizes: Ints
    group: Ints
    coding: Floats
    shifts: Floats


class ClassSample(NamedTuple):
    """Weighted cases to fit a model to. Classes are consecutive codes from 0.

    R may hold levels that no donor has. Of its `level_count` levels, `ranks` has the others.
    """

    x: CodedPredictors
    classes: Ints
    weights: Floats
    ranks: Ints
    level_count: int


class Grouping:
    """The partition of workspace variables into numeric ones and groups of crossed factors."""

    def __init__(self, workspace: Workspace, variables: Ints) -> None:
        self.space, self.variables = workspace, variables
        # A table of one group against another should not be much longer than the data.
        max_combinations = min(1.5 * math.sqrt(workspace.block.shape[1]), _MAX_COMBINATIONS)
        source_columns, sizes, members = workspace.owner[variables].tolist(), list[int](), {}
        for column in dict.fromkeys(source_columns):
            if column in workspace.factors:
                levels = workspace.get_contrasts(column).shape[1]
                if not sizes or sizes[-1] * levels > max_combinations:
                    sizes.append(1)
                members[column] = workspace.factors[column], len(sizes) - 1, sizes[-1]
                sizes[-1] *= levels
        self._members = np.array(list(members.values()), dtype=np.intp).reshape(-1, 3)
        self._sizes = np.array(sizes, dtype=np.intp)
        self._group = np.array(
            [members[j][1] if j in members else -1 for j in source_columns], np.intp
        )
        self._numeric_indices = np.flatnonzero(self._group < 0)
        self._coding = np.zeros((len(variables), max(sizes, default=0)))
        combinations = np.arange(self._coding.shape[1])
        degrees = variables - np.searchsorted(workspace.owner, source_columns)
        for column, (_, _, stride) in members.items():
            start, contrasts = source_columns.index(column), workspace.get_contrasts(column)
            rows = slice(start, start + source_columns.count(column))
            contrasts[degrees[rows]].take(combinations // stride, 1, self._coding[rows], "wrap")

    def build_predictors(self, cases: Ints, classes: int) -> CodedPredictors:
        """Return the predictors of some cases, and of pseudo-cases for a number of classes.

        Pseudo-cases prevent separation (White, Daniel and Royston, 2010). Each class gets two for
        each predictor, half a standard deviation either side of its mean and within its range.
        """
        workspace, numeric_indices = self.space, self._numeric_indices
        means, shifts = _compute_means_and_shifts(workspace.block, self.variables, classes)
        numbers = gather(workspace.block, self.variables[numeric_indices], cases)
        numbers -= means[numeric_indices, np.newaxis]
        codes = _combine_factor_codes(workspace.codes, cases, self._members, len(self._sizes))
        centre, coding = (
            means + workspace.origin[self.variables],
            self._coding - means[:, np.newaxis],
        )
        return CodedPredictors(
            centre, numbers, numeric_indices, codes, self._sizes, self._group, coding, shifts
        )


@kernel
def _combine_factor_codes(codes: Ints, cases: Ints, members: Ints, groups: int) -> Ints:
    crossed = np.zeros((groups, len(cases)), np.intp)
    for factor, group, stride in members:
        for i in range(len(cases)):
            crossed[group, i] += stride * codes[factor, np.uintp(cases[i])]
    return crossed


@summing_kernel
def _compute_means_and_shifts(
    block: Floats, variables: Ints, classes: int
) -> tuple[Floats, Floats]:
    means, shifts = np.empty(len(variables)), np.empty((2 * classes, len(variables)))
    for a in range(len(variables)):
        values, count, total, squares = block[variables[a]], 0, 0.0, 0.0
        for i in range(len(values)):
            count += values[i] == values[i]
            total += values[i] if values[i] == values[i] else 0.0
        mean = means[a] = total / count
        for i in range(len(values)):
            squares += (values[i] - mean) ** 2 if values[i] == values[i] else 0.0
        half, up, down = math.sqrt(squares / max(count - 1, 1)) / 2, 0.0, 0.0
        for i in range(len(values)):
            up = values[i] - mean if values[i] - mean > up else up
            down = values[i] - mean if values[i] - mean < down else down
            if up >= half and down <= -half:
                break
        for c in range(classes):
            shifts[2 * c, a], shifts[2 * c + 1, a] = min(up, half), max(down, -half)
    return means, shifts


@kernel
def write_scores(x: CodedPredictors, coefficients: Floats, scores: Floats) -> None:
    """Fill each row of `scores` from the next coefficients, which start with an intercept."""
    width, real_count = len(x.centre), x.numbers.shape[1]
    rows, numeric_slopes = (
        np.empty(len(x.numeric_indices), np.intp),
        np.empty(len(x.numeric_indices)),
    )
    for k in range(len(scores)):
        slopes, out = coefficients[k * (width + 1) + 1 : (k + 1) * (width + 1)], scores[k]
        base = coefficients[k * (width + 1)] + compute_dot(x.centre, slopes)
        for a in range(len(rows)):
            rows[a], numeric_slopes[a] = a, slopes[x.numeric_indices[a]]
        write_linear_combination(out[:real_count], x.numbers, rows, base, numeric_slopes)
        effects = np.zeros((len(x.codes), x.coding.shape[1]))
        for a in range(width):
            if x.group[a] >= 0:
                add_multiple(effects[x.group[a]], slopes[a], x.coding[a])
        for g in range(len(effects)):
            for i in range(real_count):
                out[i] += effects[g, np.uintp(x.codes[g, i])]
        for side in range(len(x.shifts)):
            for a in range(width):
                out[np.uintp(real_count + side * width + a)] = base + x.shifts[side, a] * slopes[a]


@summing_kernel
def compute_centred_sums(x: CodedPredictors, values: Floats) -> Floats:
    """Return the sum of each row of `values`, and its products with the centred predictors."""
    width, real_count = len(x.centre), x.numbers.shape[1]
    out, numeric_products = (
        np.zeros((len(values), width + 1)),
        multiply_transposed(values, x.numbers),
    )
    for k in range(len(values)):
        row, total, by_code = values[k], 0.0, np.zeros((len(x.codes), x.coding.shape[1]))
        for i in range(len(row)):
            total += row[i]
        out[k, 0] = total
        for a in range(len(x.numeric_indices)):
            out[k, x.numeric_indices[a] + 1] = numeric_products[k, a]
        for g in range(len(by_code)):
            for i in range(real_count):
                by_code[g, np.uintp(x.codes[g, i])] += row[i]
        for a in range(width):
            if x.group[a] >= 0:
                out[k, a + 1] = compute_dot(by_code[x.group[a]], x.coding[a])
        for side in range(len(x.shifts)):
            for a in range(width):
                out[k, a + 1] += x.shifts[side, a] * row[np.uintp(real_count + side * width + a)]
    return out


@kernel
def _write_factor_products(x: CodedPredictors, weights: Floats, out: Floats) -> None:
    # The weighted table of two groups gives all the products between their predictors.
    first = np.zeros(len(x.codes) + 1, np.intp)
    for a in range(len(x.group)):
        if x.group[a] >= 0:
            first[x.group[a] + 1] = a + 1
    for g in range(len(x.codes)):
        for h in range(g + 1):
            table = np.zeros((x.sizes[g], x.sizes[h]))
            for i in range(x.codes.shape[1]):
                table[np.uintp(x.codes[g, i]), np.uintp(x.codes[h, i])] += weights[i]
            partial_products = multiply_transposed(x.coding[first[h] : first[h + 1]], table)
            crossed = multiply_transposed(x.coding[first[g] : first[g + 1]], partial_products)
            for a in range(first[g], first[g + 1]):
                for b in range(first[h], first[h + 1]):
                    if x.group[a] == g and x.group[b] == h:
                        out[a, b] = out[b, a] = crossed[a - first[g], b - first[h]]


@kernel
def _compute_weighted_moments(
    x: CodedPredictors, weights: Floats, response: Floats
) -> tuple[float, Floats, Floats]:
    width, real_count = len(x.centre), x.numbers.shape[1]
    weighted = np.zeros((len(x.numeric_indices) + 2, len(weights)))
    for i in range(len(weights)):
        weighted[0, i], weighted[1, i] = weights[i], weights[i] * response[i]
    for a in range(len(x.numeric_indices)):
        for i in range(real_count):
            weighted[a + 2, i] = weights[i] * x.numbers[a, i]
    sums, scatter = compute_centred_sums(x, weighted), np.empty((width + 1, width + 1))
    size, means = sums[0, 0], np.empty(width + 1)
    _write_factor_products(x, weights, scatter)
    for b in range(width):
        for a in range(len(x.numeric_indices)):
            scatter[x.numeric_indices[a], b] = scatter[b, x.numeric_indices[a]] = sums[a + 2, b + 1]
    for a in range(width):
        for side in range(len(x.shifts)):
            scatter[a, a] += weights[real_count + side * width + a] * x.shifts[side, a] ** 2
        means[a] = sums[0, a + 1] / size
        scatter[a, width] = scatter[width, a] = sums[1, a + 1]
    means[width], scatter[width, width] = sums[1, 0] / size, compute_dot(weighted[1], response)
    for a in range(width + 1):
        add_multiple(scatter[a], -size * means[a], means)
    for a in range(width):
        means[a] += x.centre[a]
    return size, means, scatter


def compute_weighted_moments(x: CodedPredictors, weights: Floats, response: Floats) -> Moments:
    """Return the moments of the predictors and, last, of a response."""
    return Moments(*_compute_weighted_moments(x, weights, response))


def standardize_sample(sample: ClassSample) -> tuple[ClassSample, Floats, Floats, Floats]:
    """Return the sample with standardized predictors, and their means, scales and correlations."""
    x = sample.x
    size, means, scatter = compute_weighted_moments(x, sample.weights, sample.weights)
    means, covariance = means[:-1], scatter[:-1, :-1] / size
    scale = np.sqrt(np.maximum(covariance.diagonal(), 0))
    scale[scale <= 1e-12 * np.abs(x.centre)] = np.inf
    x = x._replace(
        centre=(x.centre - means) / scale,
        numbers=x.numbers / scale[x.numeric_indices, np.newaxis],
        coding=x.coding / scale[:, np.newaxis],
        shifts=x.shifts / scale,
    )
    return sample._replace(x=x), means, scale, covariance / scale / scale[:, np.newaxis]
