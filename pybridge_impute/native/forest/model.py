"""A forest that predicts one column from all the others, by the rules of either R package."""

import math
from copy import deepcopy

import numpy as np

from ...data.arrays import Floats, Ints
from ...data.scaling import Scaler
from ...data.table import Table
from ..threads import map_chunks
from .spec import ForestSettings
from .splits import Singles
from .trees import ForestTask, Predictors, Trees, aggregate_predictions, grow_trees, predict_trees

_GROW_CHUNK_COST = 60_000  # rows x mtry, summed over the trees of one chunk
_PREDICT_CHUNK_COST = 200_000  # rows x trees


def fit_range_scaler(table: Table) -> Scaler:
    """Return a scaler that centres numeric columns on their median and divides by their range.

    Splits are then chosen in single precision, which hides the rounding left by a change of units.
    """
    ordered, columns = np.sort(table.values, axis=0), np.arange(len(table.columns))
    last = len(table) - table.missing_counts - 1
    low, median, high = ordered[0], ordered[last // 2, columns], ordered[last, columns]
    is_numeric = np.array([column.is_number for column in table.columns]) & (last >= 0)
    varies = is_numeric & (high > low)
    return Scaler(np.where(is_numeric, median, 0.0), np.where(varies, high - low, 1.0), varies)


def scale_and_transpose(scaler: Scaler, values: Floats) -> Floats:
    """Return rescaled rows, laid out as (column, row)."""
    return np.ascontiguousarray(scaler.apply(values).T)


def unscale_column(scaler: Scaler, table: Table, column: int, scaled: Floats) -> Floats:
    """Return `scaled` in the column's original units, clipped to its observed range."""
    low, high = table.limits[:, column]
    clipped: Floats = (scaled * scaler.scale[column] + scaler.centre[column]).clip(low, high)
    return clipped


def rank_predictors(scaled: Floats) -> Predictors:
    """Convert complete columns to single precision and rank them, for splitting."""
    predictors = Predictors(
        np.empty(scaled.shape, np.float32),
        np.empty(scaled.shape, np.uint32),
    )
    for column, values in enumerate(scaled):
        replace_column(predictors, column, values)
    return predictors


def replace_column(predictors: Predictors, column: int, values: Floats | Singles) -> None:
    """Replace the values and ranks of one predictor."""
    predictors.values[column] = values
    order = predictors.values[column].argsort(kind="stable")
    predictors.ranks[column, order] = np.arange(len(order))


def _rank_levels(codes: Ints, labels: Ints, levels: int) -> Singles:
    # Ranks levels by the first principal component of their class proportions (Coppersmith, Hong
    # and Hosking, 1999). Unobserved levels rank last.
    present, codes = np.unique(codes, return_inverse=True)
    classes, labels = np.unique(labels, return_inverse=True)
    flat = np.bincount(codes * len(classes) + labels, minlength=len(present) * len(classes))
    counts = flat.reshape(len(present), len(classes))
    sizes = counts.sum(axis=1, keepdims=True)
    proportions = counts / sizes - counts.sum(axis=0) / len(codes)
    # Power iteration, started from the level with the largest weighted deviation.
    direction = proportions[(sizes * proportions**2).sum(axis=1).argmax()]
    for _ in range(20 if len(classes) > 2 else 0):
        direction = (sizes[:, 0] * (proportions @ direction)) @ proportions
        direction /= np.abs(direction).max() or 1.0
    scores = np.full(levels, np.inf)
    scores[present] = (proportions @ direction).round(9)
    return scores.argsort(kind="stable").argsort().astype(np.float32)


class Forest:
    """The forest for one column, learnt from the rows in which that column was observed.

    `predict_out_of_bag` grows the trees and discards them. `fit` stores them for `predict`.
    """

    def __init__(
        self,
        table: Table,
        target: int,
        scaled: Floats,
        predictors: Predictors,
        settings: ForestSettings,
        seed: int,
    ) -> None:
        rows, width = (~table.missing[:, target]).nonzero()[0], len(table.columns)
        self._class_count = len(table.columns[target].levels)
        self._seeds = np.random.PCG64(seed).random_raw(settings.ntree)
        self._trees: list[Trees] = []
        self._level_ranks: dict[int, Singles] = {}

        # A factor with two levels has only one partition, so their order does not matter.
        unordered = [len(c.levels) * (c.kind == "nominal") for c in table.columns]
        unordered_level_counts = np.array(unordered, np.intp)
        unordered_level_counts[unordered_level_counts <= 2] = unordered_level_counts[target] = 0
        labels = scaled[target, rows].astype(np.intp)  # meaningful for classes only
        class_weights, size = np.ones(self._class_count), settings.nodesize[self._class_count > 0]
        is_ranger = settings.backend == "ranger"
        if self._class_count and is_ranger and unordered_level_counts.any():
            predictors = deepcopy(predictors)
            for column in unordered_level_counts.nonzero()[0].tolist():
                codes = scaled[column].astype(np.intp)
                level_ranks = _rank_levels(codes[rows], labels, unordered_level_counts[column])
                replace_column(predictors, column, level_ranks[codes])
                self._level_ranks[column] = level_ranks
        elif self._class_count and not is_ranger:
            # missForest gives randomForest equal priors.
            class_weights /= np.maximum(np.bincount(labels, minlength=self._class_count), 1)

        self._predictors = predictors
        self._task = ForestTask(
            rows=rows.astype(np.uint32),
            columns=(np.arange(width) != target).nonzero()[0],
            outcome=predictors.values[target],
            exact_outcome=scaled[target],
            class_weights=class_weights,
            # Where missForest does not order them, ranger splits levels by their codes.
            free_levels=unordered_level_counts * (not is_ranger),
            mtry=min(int(settings.mtry or math.isqrt(width)), width - 1),
            sample_size=len(rows) if settings.replace else math.ceil(0.632 * len(rows)),
            replace=bool(settings.replace),
            smallest_leaf=int(size if is_ranger else 0),
            smallest_parent=int(
                max(2 * size, 2 if self._class_count else 6) if is_ranger else size + 1
            ),
            count_repeats=is_ranger or not self._class_count,
        )

    @property
    def _trees_per_chunk(self) -> int:
        return _GROW_CHUNK_COST // (len(self._task.rows) * max(self._task.mtry, 1))

    def predict_out_of_bag(self) -> Floats:
        """Return each row's prediction from the trees whose sample excludes it."""
        tree_predictions = np.empty((len(self._seeds), len(self._task.outcome)))

        def grow_and_predict(chunk: slice) -> None:
            trees, in_bag = grow_trees(self._predictors, self._task, self._seeds[chunk])
            predict_trees(trees, self._predictors.values, in_bag, tree_predictions[chunk])

        map_chunks(grow_and_predict, len(self._seeds), self._trees_per_chunk)
        return aggregate_predictions(tree_predictions, self._class_count)

    def fit(self) -> Forest:
        """Grow and store the trees."""

        def grow_trimmed(chunk: slice) -> Trees:
            return deepcopy(grow_trees(self._predictors, self._task, self._seeds[chunk])[0])

        self._trees = map_chunks(grow_trimmed, len(self._seeds), self._trees_per_chunk)
        return self

    def predict(self, scaled: Floats) -> Floats:
        """Predict from the stored trees for complete rows, laid out as (column, row)."""
        # Rows far outside the training range would overflow single precision.
        values = np.clip(scaled, -1e30, 1e30).astype(np.float32)
        for column, level_ranks in self._level_ranks.items():
            values[column] = level_ranks[values[column].astype(np.intp)]

        def predict_rows(chunk: slice) -> Floats:
            chunk_values = np.ascontiguousarray(values[:, chunk])
            tree_predictions = np.empty((len(self._seeds), chunk_values.shape[1]))
            in_bag, first = np.zeros(tree_predictions.shape, np.bool_), 0
            for trees in self._trees:
                predict_trees(trees, chunk_values, in_bag, tree_predictions[first:])
                first += len(trees.roots)
            return aggregate_predictions(tree_predictions, self._class_count)

        size = _PREDICT_CHUNK_COST // len(self._seeds)
        return np.concatenate(map_chunks(predict_rows, values.shape[1], size))


def compute_initial_values(table: Table, scaled: Floats, uniforms: Floats) -> Floats:
    """Return each column's mean or mode. `uniforms` break ties between modes."""
    initial_values = np.zeros(len(table.columns))
    for j, column in enumerate(table.columns):
        observed = scaled[j, ~table.missing[:, j]]
        if len(observed) and column.is_number:
            initial_values[j] = observed.mean()
        elif len(observed):
            counts = np.bincount(observed.astype(np.intp))
            modes = (counts == counts.max()).nonzero()[0]
            initial_values[j] = modes[int(uniforms[j] * len(modes))]
    return initial_values


def get_visit_order(table: Table, settings: ForestSettings) -> list[int]:
    """Return the columns that have an observed value, in the order in which they are filled."""
    order = [
        j
        for j in np.argsort(table.missing_counts, kind="stable").tolist()
        if table.missing_counts[j] < len(table)
    ]
    return order[::-1] if settings.decreasing else order
