"""Fitted models of one column, which impute a case given two uniform numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from scipy.special import ndtri

from ...data.arrays import Floats, Ints
from .categorical import (
    Multinomial,
    ProportionalOdds,
    compute_linear_predictor,
    draw_classes,
)
from .converged import fit_to_convergence
from .leaves import Leaves, fit_cart_leaves, fit_forest_leaves
from .matching import find_neighbours_by_rank
from .methods import compute_precise_mean
from .ranking import Variables
from .regression import Regression, is_factor
from .spec import Settings, Visit

_MAX_SMOOTH_POOL = 100


class Model(Protocol):
    """A column's fitted model."""

    def draw(self, x: Floats, first: Floats, second: Floats) -> Floats:
        """Impute the cases in `x`, one variable to a row, given two uniform numbers for each."""


def to_indices(uniforms: Floats, count: int | Ints) -> Ints:
    """Turn uniform numbers into indices below `count`."""
    return np.minimum((uniforms * count).astype(np.intp), count - 1)


def _select_among_ties(ordered: Floats, queries: Floats, uniforms: Floats) -> Ints:
    start = np.searchsorted(ordered, queries, "left")
    return start + to_indices(uniforms, np.searchsorted(ordered, queries, "right") - start)


@dataclass(frozen=True, eq=False)
class Resampling:
    """Draws from `values` with replacement, ignoring the predictors."""

    values: Floats

    def draw(self, x: Floats, first: Floats, second: Floats) -> Floats:
        """See `Model`."""
        return self.values[to_indices(first, len(self.values))]


@dataclass(frozen=True, eq=False)
class _NormalModel:
    coefficients: Floats
    sigma: float

    def draw(self, x: Floats, first: Floats, second: Floats) -> Floats:
        noise: Floats = self.sigma * ndtri(first)
        return compute_linear_predictor(x, self.coefficients) + noise


@dataclass(frozen=True, eq=False)
class MatchingModel:
    """Predictive mean matching. The donors' `predictions` are sorted, and `values` with them."""

    coefficients: Floats
    predictions: Floats
    values: Floats
    pool: int

    def draw(self, x: Floats, first: Floats, second: Floats) -> Floats:
        """See `Model`."""
        queries = compute_linear_predictor(x, self.coefficients)
        neighbours = find_neighbours_by_rank(
            self.predictions, queries, to_indices(first, self.pool)
        )
        return self.values[
            _select_among_ties(self.predictions, self.predictions[neighbours], second)
        ]

    def draw_smoothly(self, x: Floats, uniforms: Floats) -> Floats:
        """Draw so that, for fixed `uniforms`, a small change in `x` changes the values little.

        A donor's identity changes with every step in `x`, but a quantile of many donors' residuals
        does not. The result is the observed value nearest to the prediction plus that quantile.
        """
        queries, count = compute_linear_predictor(x, self.coefficients), len(self.values)
        size = max(self.pool, min(count // 4, _MAX_SMOOTH_POOL))
        left, right = (np.searchsorted(self.predictions, queries, s) for s in ("left", "right"))
        starts, indices = np.unique(
            np.clip((left + right - size) // 2, 0, count - size), return_inverse=True
        )
        pools = np.sort((self.values - self.predictions)[starts[:, np.newaxis] + np.arange(size)])
        values, support = (
            queries + pools[indices, to_indices(uniforms, size)],
            np.unique(self.values),
        )
        nearest: Floats = support[np.searchsorted((support[1:] + support[:-1]) / 2, values)]
        return nearest


@dataclass(frozen=True, eq=False)
class _CategoricalModel:
    model: Multinomial | ProportionalOdds
    codes: Floats

    def draw(self, x: Floats, first: Floats, second: Floats) -> Floats:
        return self.codes[draw_classes(self.model.predict_cumulative(x), first)]


@dataclass(frozen=True, eq=False)
class _TreeModel:
    leaves: Leaves

    def draw(self, x: Floats, first: Floats, second: Floats) -> Floats:
        leaf_indices = self.leaves.find_leaves(x, np.arange(len(first)))
        return self.leaves.get_donor_values(
            leaf_indices, to_indices(first, self.leaves.count_donors(leaf_indices))
        )


def _read_donors(regression: Regression) -> tuple[Floats, Floats]:
    x = regression.space.read(regression.variables, regression.donors)
    return x, regression.responses


def _fit_sample(regression: Regression, settings: Settings, seed: int) -> Model:
    return Resampling(regression.responses)


def _fit_mean(regression: Regression, settings: Settings, seed: int) -> Model:
    return Resampling(np.array([compute_precise_mean(regression.responses)]))


def _fit_normal(regression: Regression, settings: Settings, seed: int, add_noise: bool) -> Model:
    fit = regression.fit_linear()
    residual_df = max(len(regression.donors) - int((~fit.aliased).sum()), 1)
    return _NormalModel(fit.coefficients, (fit.residual / residual_df) ** 0.5 if add_noise else 0.0)


def _fit_matching(regression: Regression, settings: Settings, seed: int) -> MatchingModel:
    (x, y), coefficients = _read_donors(regression), regression.fit_linear().coefficients
    predictions = compute_linear_predictor(x, coefficients)
    order = np.argsort(predictions, kind="stable")
    pool = max(1, min(int(settings.donors), len(y)))
    return MatchingModel(coefficients, predictions[order], y[order], pool)


def _fit_classes(
    regression: Regression,
    settings: Settings,
    seed: int,
    ordered: bool,
    case_weights: Floats | None = None,
) -> Model:
    sample, codes = regression.build_class_sample(case_weights=case_weights)
    return _CategoricalModel(fit_to_convergence(sample, ordered), codes.astype(np.float64))


def _fit_leaves(regression: Regression, settings: Settings, seed: int, forest: bool) -> Model:
    # The variables are coded just as those of new rows will be.
    x = regression.space.ranked.build_design(regression.variables, regression.donors)
    y, column = regression.responses, regression.target.column
    if not len(x) or np.ptp(y) == 0:
        return Resampling(y)
    sample = Variables.from_values(x), np.arange(len(x)), np.arange(len(y)), y
    if forest:
        return _TreeModel(fit_forest_leaves(*sample, not column.is_number, seed))
    return _TreeModel(fit_cart_leaves(*sample, is_factor(column)))


FITTERS: frozendict[str, Callable[[Regression, Settings, int], Model]] = frozendict(
    {
        "pmm": _fit_matching,
        "norm": partial(_fit_normal, add_noise=True),
        "norm.predict": partial(_fit_normal, add_noise=False),
        "mean": _fit_mean,
        "sample": _fit_sample,
        "logreg": partial(_fit_classes, ordered=False),
        "polyreg": partial(_fit_classes, ordered=False),
        "polr": partial(_fit_classes, ordered=True),
        "cart": partial(_fit_leaves, forest=False),
        "rf": partial(_fit_leaves, forest=True),
    }
)


def fit_model(
    regression: Regression, visit: Visit, settings: Settings, seed: int
) -> tuple[Ints, Model]:
    """Return the predictors that a visit's model reads, and the model."""
    if visit.support is None:
        return regression.kept, FITTERS[visit.method](regression, settings, seed)
    is_ordered, weights = visit.method == "polr", np.ones(len(regression.donors))
    return regression.kept, _fit_classes(regression, settings, seed, is_ordered, weights)
