"""The `Boosted` estimator: for each column, a stack of three models, in two sweeps."""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.spatial.distance import cdist
from threadpoolctl import ThreadpoolController

from ..common import progress
from ..common.checks import check_count, check_duration
from ..core.estimator import Imputer
from ..core.task import Fill, Job, RowModel
from ..data.arrays import Floats, Keys, Mask, get_true_indices
from ..native.forest.model import rank_predictors
from ..native.forest.splits import Singles
from ..native.forest.trees import (
    ForestTask,
    Predictors,
    Trees,
    aggregate_predictions,
    grow_trees,
    predict_trees,
)
from ..native.jit import allow_interrupts
from ..native.stream import RStream, derive_seed
from .normal.encoding import Encoding
from .normal.model import choose_ridge, fit_em

_SWEEP_COUNT = 2
_FIRST_SWEEP_ROWS = 4000
_EQUAL_WEIGHT_ROWS = 1500  # Above this row count, the second sweep has more weight than the first.
_STAGE_COUNT = 2  # Each boosting stage is a forest.
_BOOSTED_DUMMIES = 6  # Rarer categories are predicted only by the other models.
_TREE_ROWS = 1000  # A tree samples at most this many rows, or a third of them if that is more.
_PILOT_ROWS = 2000
_CENTRE_COUNT = 200  # Up to twice as many for a column with many observed rows.
_TREND_SCALE = (
    0.1  # The scale of the linear terms relative to the kernel's, which sets their penalty.
)
_PENALTIES = np.geomspace(1e-4, 1e4, 13)
_MAX_Z_SCORE = 1e6  # New rows are clipped to this many standard deviations, to prevent overflow.
_BATCH_SIZE = 2000
# Limited to one thread, so that the result does not depend on the number of cores.
_BLAS = ThreadpoolController().select(user_api="blas")


@dataclass(kw_only=True, eq=False, repr=False)
class Boosted(Imputer):
    """Point predictions from a stack of boosted trees, a random forest and a kernel regression.

    Each column has three models: a random forest, a kernel ridge regression, and boosted trees that
    start from linear and kernel predictions. They are weighted by their errors on held-out rows
    (stacking). The other columns are filled by EM for a first sweep, and by that sweep for a
    second. The result is the mean of the two, with more weight on the second in a large table.

    Numbers stay within their column's observed range, and categories get the most probable level.
    Point predictions understate the variance, so use `Mice` for inference.

    Parameters
    ----------
    n_estimators : int, default 80
        The number of trees in each random forest. A boosting stage has half as many, and a large
        table gets fewer and larger trees. The minimum is 8, for the out-of-bag predictions.
    max_samples : int, default 20000
        The maximum number of rows used to fit a column's models. Additional rows are subsampled.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> table = pbi.Boosted(random_state=1).fit_transform(pbi.load_dataset("airquality"))
    >>> int(table.isna().sum().sum())
    0
    """

    n_estimators: int = 80
    max_samples: int = 20_000

    name = "boosted"
    rounds_binary = True

    def check_parameters(self) -> None:
        check_count("n_estimators", self.n_estimators, high=1000)
        check_count("max_samples", self.max_samples, low=10)

    def fill(self, job: Job, stream: RStream) -> Fill:
        # The stream is not advanced: a pickle builds the models of every part from this one seed.
        model = _BoostedModel(job, self, derive_seed(stream))
        return Fill(Fill.of(job, model.fit(store_models=job.for_fit)).cells, model=model)

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        model = _BoostedModel(job, self, seed)
        model.fit(store_models=True)
        return model


class _BoostedModel:
    """The models of all columns. They work on standardised numbers and dummies."""

    def __init__(self, job: Job, method: Boosted, seed: int) -> None:
        self._table, self._seed, self._encoding = job.table, seed, Encoding.from_job(job)
        self._n_trees, self._max_samples = method.n_estimators, method.max_samples
        self._source = self._encoding.source
        self._stacks: dict[tuple[int, int], _Stack] = {}

    @allow_interrupts()
    def fit(self, *, store_models: bool) -> Floats:
        """Return the completed training table. `store_models` keeps all models for new rows."""
        table, encoded = self._table, self._encoding.encode(self._table.values)
        targets = [
            j for j in np.unique(self._source).tolist() if store_models or table.missing_counts[j]
        ]
        remedy = "Use fewer columns, lower max_samples, or use 'em'."
        check_duration("boosted", self._estimate_seconds(encoded, targets), remedy)
        sweeps: list[Floats] = []
        with _BLAS.limit(limits=1):
            self._normal = fit_em(encoded, 30, 1e-3, max(choose_ridge(encoded), 1)).normal
            for sweep in range(_SWEEP_COUNT):
                previous, current = (sweeps or [encoded])[-1], encoded.copy()
                for step, j in enumerate(targets, sweep * len(targets)):
                    progress.report_progress(step, _SWEEP_COUNT * len(targets))
                    stack = self._fit_column(previous, j, sweep)
                    self._predict(stack, j, table.missing[:, j], previous, current)
                    if store_models:
                        self._stacks[sweep, j] = stack
                sweeps.append(current)
        return self._decode_sweeps(sweeps)

    @allow_interrupts()
    def fill(self, rows: Floats, keys: Keys) -> Floats:
        """Return a filled copy of new rows. Nothing is drawn, so `keys` go unused."""
        encoded, missing = (
            self._encoding.encode(rows).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE),
            np.isnan(rows),
        )
        targets = [j for j in get_true_indices(missing.any(axis=0)) if (0, j) in self._stacks]
        sweeps: list[Floats] = []
        for sweep in range(_SWEEP_COUNT):
            previous, current = (sweeps or [encoded])[-1], encoded.copy()
            for j in targets:
                self._predict(self._stacks[sweep, j], j, missing[:, j], previous, current)
            sweeps.append(current)
        return self._decode_sweeps(sweeps)

    def _fit_column(self, encoded: Floats, j: int, sweep: int) -> _Stack:
        generator, is_target = np.random.default_rng([self._seed, sweep, j]), self._source == j
        observed = np.flatnonzero(~self._table.missing[:, j])
        max_rows = self._max_samples if sweep else min(self._max_samples, _FIRST_SWEEP_ROWS)
        rows = encoded[generator.permutation(observed)[:max_rows]]
        return _Stack(
            self._build_predictors(rows, is_target), rows[:, is_target], self._n_trees, generator
        )

    def _predict(
        self, stack: _Stack, j: int, where: Mask, previous: Floats, current: Floats
    ) -> None:
        is_target, indices = self._source == j, np.flatnonzero(where)
        for start in range(0, len(indices), _BATCH_SIZE):
            rows = indices[start : start + _BATCH_SIZE]
            current[rows[:, np.newaxis], is_target] = stack.predict(
                self._build_predictors(previous[rows], is_target)
            )

    def _build_predictors(self, rows: Floats, is_target: Mask) -> Floats:
        if is_target.all():
            return np.zeros((len(rows), 1))
        if np.isnan(rows[:, ~is_target]).any():
            # Mask the target, which is unknown in a row to be imputed.
            rows = self._normal.filled(np.where(is_target, np.nan, rows))
        return np.ascontiguousarray(rows[:, ~is_target])

    def _decode_sweeps(self, sweeps: list[Floats]) -> Floats:
        (first, second), first_weight = sweeps, 0.5 * min(_EQUAL_WEIGHT_ROWS / len(self._table), 1)
        rows: Floats = self._encoding.decode(second + first_weight * (first - second))
        return rows.clip(*self._table.limits)

    def _estimate_seconds(self, encoded: Floats, targets: list[int]) -> float:
        (rows, width), missing = encoded.shape, self._table.missing_counts[targets]
        training_counts = np.minimum(rows - missing, self._max_samples)
        boosted = np.minimum(np.bincount(self._source, minlength=1)[targets], _BOOSTED_DUMMIES)
        sample_sizes = np.clip(
            training_counts / 2, 0, np.maximum(_TREE_ROWS / 2, training_counts / 30)
        )
        trees = self._n_trees * (1 + boosted) @ sample_sizes * width**0.5
        nan_counts = np.isnan(encoded).sum(axis=1, dtype=float)
        per_row = (nan_counts * width + nan_counts**3).mean()
        predicted = (training_counts + missing).sum()
        algebra = per_row * (predicted + 30 * rows) + len(targets) * width**3
        return float(3e-7 * trees + 2e-5 * predicted + 5e-10 * algebra)


class _Stack:
    """The models of one column, whose `y` is a number or the dummies of all categories but one."""

    def __init__(self, x: Floats, y: Floats, n_trees: int, generator: np.random.Generator) -> None:
        predictors, width, outputs = rank_predictors(x.T), x.shape[1], y.shape[1]
        self._limits, self._classes = (y.min(axis=0), y.max(axis=0)), np.arange(1, outputs + 1)
        mtry, classes = min(width / 3, 1.1 * width**0.5), outputs + 1 if outputs > 1 else 0
        outcome = y @ self._classes  # A single output itself, or else the number of the class.
        self._forest, votes = _fit_forest(predictors, outcome, classes, n_trees, mtry, generator)
        by_forest = self._aggregate_votes(votes)

        relevance = _compute_split_importances(self._forest, width)
        if 2 * len(x) >= _PILOT_ROWS:
            # With enough rows, a pilot fit's slopes measure relevance better than the forest does.
            pilot = slice(_PILOT_ROWS)
            relevance = _KernelRidge(x[pilot], y[pilot], relevance).compute_squared_slopes(x[pilot])
        self._kernel = _KernelRidge(x, y, relevance)
        by_kernel = self._kernel.leave_one_out_predictions

        self._linear, by_linear = _fit_ridge(x, y)
        self._initial_weights = _fit_stacking_weights(
            self._clip_predictions(by_linear, by_kernel), y
        )
        by_boosting = self._combine_predictions(self._initial_weights, by_linear, by_kernel)
        self._stages: list[tuple[int, float, Trees]] = []
        for k in range(min(outputs, _BOOSTED_DUMMIES)):
            # Each stage fits the previous out-of-bag residuals, which also decide when to stop.
            for _ in range(_STAGE_COUNT):
                residuals = y[:, k] - by_boosting[:, k]
                trees, votes = _fit_forest(
                    predictors, residuals, 0, n_trees // 2, 1.5 * mtry, generator
                )
                increment = _compute_mean_vote(votes)
                step = min(float(increment @ residuals / (increment @ increment or 1.0)), 1.0)
                if step < 0.1:
                    break
                by_boosting[:, k] += step * increment
                self._stages.append((k, step, trees))
        self._weights = _fit_stacking_weights(
            self._clip_predictions(by_forest, by_kernel, by_boosting), y
        )

    def predict(self, x: Floats) -> Floats:
        """Return predictions that are bitwise independent of the other rows in `x`."""
        values, by_kernel = np.ascontiguousarray(x.T, np.float32), self._kernel.predict(x)
        by_boosting = self._combine_predictions(
            self._initial_weights, self._linear.predict(x), by_kernel
        )
        for k, step, trees in self._stages:
            by_boosting[:, k] += step * _compute_mean_vote(_compute_votes(trees, values))
        by_forest = self._aggregate_votes(_compute_votes(self._forest, values))
        return self._combine_predictions(self._weights, by_forest, by_kernel, by_boosting)

    def _clip_predictions(self, *model_predictions: Floats) -> Floats:
        clipped: Floats = np.array(model_predictions).clip(*self._limits)
        return clipped

    def _combine_predictions(self, weights: Floats, *model_predictions: Floats) -> Floats:
        first, *others = weights[:, np.newaxis, np.newaxis] * self._clip_predictions(
            *model_predictions
        )
        total: Floats = sum(others, first)
        return total

    def _aggregate_votes(self, votes: Floats) -> Floats:
        if len(self._classes) == 1:
            return _compute_mean_vote(votes)[:, np.newaxis]
        counts = np.column_stack([(votes == label).sum(axis=0) for label in self._classes])
        fractions: Floats = counts / np.maximum((~np.isnan(votes)).sum(axis=0), 1)[:, np.newaxis]
        return fractions


class _KernelRidge:
    """Ridge regression on a linear trend, and a Matérn 3/2 kernel at some of the rows."""

    def __init__(self, x: Floats, y: Floats, relevance: Floats) -> None:
        self._spread, self._scales = x.std(axis=0) + 1e-3, np.sqrt(relevance)
        self._scales /= np.sqrt(self._transform_inputs(x).var(axis=0).sum()) or 1.0
        # The rows come in random order.
        self._centres = self._transform_inputs(
            x[: min(max(len(x) // 25, _CENTRE_COUNT), 2 * _CENTRE_COUNT)]
        )
        self._ridge, self.leave_one_out_predictions = _fit_ridge(self._build_features(x), y)

    def predict(self, x: Floats) -> Floats:
        return self._ridge.predict(self._build_features(x))

    def compute_squared_slopes(self, x: Floats) -> Floats:
        """Return the mean squared derivative of the predictions with respect to each predictor."""
        points, count, total = self._transform_inputs(x), len(self._centres), np.zeros(x.shape[1])
        decay, jacobian = np.exp(-cdist(points, self._centres)), np.hypot(x, self._spread)
        for slopes in self._ridge.slopes[:_BOOSTED_DUMMIES]:
            weighted_decay = decay * slopes[:count]
            kernel_gradient = (
                weighted_decay @ self._centres - weighted_decay.sum(axis=1, keepdims=True) * points
            ) * self._scales
            total += ((kernel_gradient + _TREND_SCALE * slopes[count:] * jacobian) ** 2).mean(
                axis=0
            )
        return total

    def _transform_inputs(self, x: Floats) -> Floats:
        points: Floats = np.arcsinh(x / self._spread) * self._scales  # Compresses long tails.
        return points

    def _build_features(self, x: Floats) -> Floats:
        distances = cdist(self._transform_inputs(x), self._centres)
        kernel = np.exp(-distances)
        distances += 1
        kernel *= distances
        return np.hstack([kernel, _TREND_SCALE * x])


class _LinearModel(NamedTuple):
    intercepts: Floats
    slopes: Floats  # (output, predictor)

    def predict(self, x: Floats) -> Floats:
        # Not x @ slopes.T, whose rounding depends on the number of rows.
        fitted: Floats = self.intercepts + np.einsum("ij,kj->ik", x, self.slopes)
        return fitted


def _fit_ridge(x: Floats, y: Floats) -> tuple[_LinearModel, Floats]:
    """Return the ridge regression with the least leave-one-out error, and those predictions."""
    x_mean, y_mean = x.mean(axis=0), y.mean(axis=0)
    centred, outcome = x - x_mean, y - y_mean
    variances, axes = np.linalg.eigh(centred.T @ centred)
    scores, inverses = centred @ axes, 1 / (variances.clip(0) + _PENALTIES[:, np.newaxis])
    products = scores.T @ outcome
    leverage_complement = np.maximum(
        1 - 1 / len(x) - inverses @ (scores**2).T, 1e-12
    )  # 1 - leverage
    squares = np.zeros(len(_PENALTIES))
    for values, product in zip(outcome.T, products.T, strict=True):
        squares += (((values - (inverses * product) @ scores.T) / leverage_complement) ** 2).sum(
            axis=1
        )
    best = squares.argmin()
    along_axes = inverses[best, :, np.newaxis] * products
    slopes, errors = (
        along_axes.T @ axes.T,
        (outcome - scores @ along_axes) / leverage_complement[best, :, None],
    )
    return _LinearModel(y_mean - slopes @ x_mean, slopes), y - errors


def _fit_stacking_weights(model_predictions: Floats, y: Floats) -> Floats:
    """Return the best weights for some models' predictions, shrunk toward equal weights."""
    models = len(model_predictions)
    errors = (model_predictions - y).reshape(models, -1).T
    scaled = errors / (np.sqrt((errors**2).mean(axis=0).min()) + 1e-9)
    # The last row targets a sum of 1, so the solution is a multiple of the constrained one.
    system = np.vstack([scaled, 2 * np.eye(models), np.full(models, len(errors) ** 0.5)])
    weights: Floats = nnls(system, np.append(np.zeros(len(system) - 1), 1))[0]
    return weights / float(weights.sum())


def _fit_forest(
    predictors: Predictors,
    outcome: Floats,
    classes: int,
    n_trees: int,
    mtry: float,
    generator: np.random.Generator,
) -> tuple[Trees, Floats]:
    """Return trees, each grown on a sample of the rows, and their votes on the other rows."""
    width, rows = predictors.values.shape
    size = min(math.ceil(0.6 * rows), max(_TREE_ROWS, rows // 3))
    n_trees = max(min(n_trees, n_trees * _TREE_ROWS // (2 * size)), n_trees // 8, 8)
    leaf_size = 1 if classes or rows < 30 else max(2, size // 700)
    task = ForestTask(
        rows=np.arange(rows, dtype=np.uint32),
        columns=np.arange(width),
        outcome=outcome.astype(np.float32),
        exact_outcome=np.ascontiguousarray(outcome),
        class_weights=np.ones(classes),
        free_levels=np.zeros(width, np.intp),
        mtry=math.ceil(mtry),
        sample_size=size,
        replace=False,
        smallest_leaf=leaf_size,
        smallest_parent=3 * leaf_size,
        count_repeats=True,
    )
    trees, in_bag = grow_trees(predictors, task, generator.bit_generator.random_raw(n_trees))
    return deepcopy(trees), _compute_votes(
        trees, predictors.values, in_bag
    )  # The copy frees unused capacity.


def _compute_votes(trees: Trees, values: Singles | Floats, in_bag: Mask | None = None) -> Floats:
    votes = np.empty((len(trees.roots), values.shape[1]))
    predict_trees(trees, values, np.zeros(votes.shape, bool) if in_bag is None else in_bag, votes)
    return votes


def _compute_mean_vote(votes: Floats) -> Floats:
    means = aggregate_predictions(votes, 0)
    means[np.isnan(means)] = 0  # A row that is in every tree's sample.
    return means


def _compute_split_importances(trees: Trees, width: int) -> Floats:
    """Return each predictor's fraction of the splits, with more weight on splits of many rows."""
    levels, nodes = [], trees.roots
    while len(nodes := nodes[trees.left[nodes] > 0]):
        levels.append(nodes)
        nodes = np.concatenate([trees.left[nodes], trees.left[nodes] + 1])
    leaves, importances = np.ones(len(trees.left)), np.zeros(width)
    for nodes in reversed(levels):
        left, right = leaves[trees.left[nodes]], leaves[trees.left[nodes] + 1]
        leaves[nodes] = left + right
        importances += np.bincount(trees.column[nodes], np.minimum(left, right) ** 2, width)
    return importances / (float(importances.sum()) or 1.0)
