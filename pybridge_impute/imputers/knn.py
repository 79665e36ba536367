"""The `KNN` estimator."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.impute import KNNImputer

from ..common import progress
from ..common.checks import check_choice, check_count, check_duration, check_flags
from ..core.estimator import Imputer
from ..core.task import Fill, Job, RowModel
from ..data.arrays import Floats, Keys, Mask, get_true_indices
from ..data.dummies import Dummies
from ..data.scaling import Scaler
from ..data.table import Table
from ..native.stream import RStream

_DISTANCES_PER_BATCH = 100_000
# scikit-learn runs one search per dummy, so above this count `_NeighbourModel` applies its rule
# instead.
_MAX_DUMMIES = 50
# Variance ratios at which a minority, or a majority, of the columns dominates the distance.
_MINORITY_RATIO, _MAJORITY_RATIO = 9, 400


@dataclass(kw_only=True, eq=False, repr=False)
class KNN(Imputer):
    """scikit-learn's ``KNNImputer``, with categories one-hot coded and decided by vote.

    Parameters
    ----------
    n_neighbors : int, default 5
        The number of donors.
    weights : {"uniform", "distance"}, default "uniform"
        Whether closer donors have more weight.
    scale : "auto" or bool, default "auto"
        Whether to divide numeric columns by their standard deviation first, which scikit-learn
        does not. "auto" does so only if a few columns would otherwise dominate the distance,
        and never with ``verbatim=True``.
    """

    n_neighbors: int = 5
    weights: str = "uniform"
    scale: bool | str = "auto"

    name = "knn"

    def check_parameters(self) -> None:
        check_count("n_neighbors", self.n_neighbors)
        check_choice("weights", self.weights, ("uniform", "distance"))
        if isinstance(self.scale, str):
            check_choice("scale", self.scale, ("auto",))
        else:
            check_flags(scale=self.scale)

    def fill(self, job: Job, stream: RStream) -> Fill:
        # A column contributes to no distance if it is missing in every incomplete row.
        donors = self._build_model(
            job, np.asarray(~job.table.missing[job.wanted.any(axis=1)].all(0))
        )
        table, dummies = job.table, donors.dummies
        hint = """'vim_knn' with engine="python" is far faster."""
        if dummies.widths.sum() - len(table.columns) > _MAX_DUMMIES:
            check_duration("knn", 1e-8 * table.values.size * len(table), hint)
            return Fill.of(job, donors.fill(table.values))
        searches = float(table.missing_counts @ dummies.widths)
        check_duration("knn", 1.5e-8 * searches * len(table), hint)
        imputer = KNNImputer(n_neighbors=self.n_neighbors, weights=self.weights)
        spread = donors.spread[dummies.source]
        # Its default of 1 GB at a time, copied several times over, is slower too.
        with config_context(working_memory=32, transform_output="default"):
            encoded = imputer.fit_transform(dummies.encode(table.values) / spread) * spread
        return Fill.of(job, dummies.decode(encoded))

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return self._build_model(job, np.ones(len(job.table.columns), dtype=bool))

    def _build_model(self, job: Job, in_distance: Mask) -> _NeighbourModel:
        dummies = Dummies.from_table(job.table)
        values = dummies.encode(job.table.values)
        scale = bool(self.scale)
        if self.scale == "auto":
            if dominant := _find_dominant_columns(
                _compute_variances(values, dummies) * in_distance
            ):
                job.notes.repair(
                    f"The units of {job.names(dominant)} dominate other columns in the distance.",
                    "Numbers were standardised to find the neighbours; scale=False prevents it.",
                    code="dominant_units",
                    columns=job.table.labels(dominant),
                )
            scale = bool(dominant) and not self.verbatim
        is_number = np.array([column.is_number for column in job.table.columns])
        spread = Scaler.from_values(job.table.values, is_number & scale, ddof=0).scale
        return _NeighbourModel(
            job.table, dummies, spread, self.n_neighbors, self.weights == "distance"
        )


def _compute_variances(values: Floats, dummies: Dummies) -> Floats:
    """Return each column's contribution to a typical squared distance, relative to the largest."""
    # Clip the tails: an outlier affects only the distances to its own row.
    low, high = np.nanquantile(values, [0.02, 0.98], axis=0, method="nearest")
    scaler = Scaler.from_values(values.clip(low, high))
    spreads = scaler.scale * scaler.varies
    return np.bincount(dummies.source, (spreads / (spreads.max() or 1)) ** 2).astype(np.float64)


def _find_dominant_columns(variances: Floats) -> list[int]:
    """Return the columns with the largest variances, if each far exceeds the sum of the rest."""
    order = np.argsort(-variances, kind="stable")[: np.count_nonzero(variances)]
    for count in range(1, len(order)):
        ratio = _MINORITY_RATIO if 2 * count <= len(order) else _MAJORITY_RATIO
        if variances[order[count - 1]] >= ratio * variances[order[count:]].sum():
            return sorted(order[:count].tolist())
    return []


@dataclass(eq=False)
class _NeighbourModel:
    """KNNImputer's rule on one-hot coded categories, computed from their codes.

    Its own ``transform`` gets distances from a matrix product, whose rounding varies with the
    batch and so changes how ties are broken.
    """

    table: Table
    dummies: Dummies
    spread: Floats
    k: int
    weighted: bool

    def fill(self, rows: Floats, keys: Keys | None = None) -> Floats:
        filled, incomplete = rows.copy(), np.flatnonzero(np.isnan(rows).any(axis=1))
        step = max(_DISTANCES_PER_BATCH // len(self.table), 1)
        for start in range(0, len(incomplete), step):
            batch = incomplete[start : start + step]
            distances, missing = self._compute_distances(rows[batch]), np.isnan(rows[batch])
            for j in get_true_indices(missing.any(axis=0)):
                to_donors = distances[missing[:, j]].compress(~self.table.missing[:, j], axis=1)
                filled[batch[missing[:, j]], j] = self._aggregate_neighbours(j, to_donors)
            progress.report_progress(start + len(batch), len(incomplete))
        return filled

    @cached_property
    def _categories(self) -> list[Floats]:
        """Each column's observed codes, the most common first."""
        return [self.dummies.codes[block] for block in self.dummies.blocks]

    @cached_property
    def _scaled_columns(self) -> tuple[Floats, Floats]:
        """The scaled columns as rows with 0 for a missing value, and 1 where they are observed."""
        scaled = np.ascontiguousarray((self.table.values / self.spread).T)
        return np.nan_to_num(scaled), (scaled == scaled).astype(float)

    def _compute_distances(self, rows: Floats) -> Floats:
        donor_values, is_observed = self._scaled_columns
        categorical = [j for j, column in enumerate(self.table.columns) if not column.is_number]
        total, differences = np.zeros((len(rows), len(self.table))), np.empty(donor_values.shape)
        for sums, row in zip(total, rows / self.spread, strict=True):
            np.subtract(donor_values, np.nan_to_num(row)[:, np.newaxis], out=differences)
            np.square(differences, out=differences)
            for j in categorical:  # Two dummies differ, or one if the row's category has none.
                differences[j] = (differences[j] > 0) * (2 if row[j] in self._categories[j] else 1)
            differences[np.isnan(row)] = 0
            np.einsum("ij,ij->j", differences, is_observed, out=sums)
        overlap_counts = (
            (rows == rows) * self.dummies.widths
        ) @ is_observed  # Integers, so this is exact.
        distances: Floats = np.sqrt(
            np.where(overlap_counts > 0, total / np.maximum(overlap_counts, 1), np.inf)
        )
        return distances

    def _aggregate_neighbours(self, column: int, distances: Floats) -> Any:
        """Return the mean or the vote of the nearest donors."""
        values = self.table.observed(column)
        k = min(self.k, len(values))
        nearest = np.argpartition(distances, k - 1, axis=1)[:, :k]
        nearest_distances, donor_values = (
            np.take_along_axis(distances, nearest, axis=1),
            values[nearest],
        )
        weights = np.isfinite(nearest_distances).astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.weighted:
                weights = np.where(
                    (nearest_distances == 0).any(axis=1, keepdims=True),
                    nearest_distances == 0,
                    1 / nearest_distances,
                )
            if self.table.columns[column].is_number:
                average = sum((weights * donor_values).T) / sum(weights.T)
                return np.where(np.isnan(average), values.mean(), average)
        categories = self._categories[column]
        votes = sum(weights[:, [i]] * (donor_values[:, [i]] == categories) for i in range(k))
        return categories[np.argmax(votes, axis=1)]
