"""The `WeightedKNN` estimator."""

from dataclasses import dataclass

import numpy as np

from ..common.checks import check_choice, check_count, check_duration, check_flags
from ..core.estimator import Imputer
from ..core.row_models import compute_means_and_modes, fill_table
from ..core.task import Fill, Job, RowModel
from ..data.arrays import Floats, Ints, Keys
from ..data.scaling import Scaler
from ..data.table import Table
from ..errors import DataError
from ..native.euclidean import find_nearest_rows
from ..native.stream import RStream
from ..native.threads import map_chunks

_CELLS_PER_CHUNK = 50_000_000


@dataclass(kw_only=True, eq=False, repr=False)
class WeightedKNN(Imputer):
    """The nearest complete rows, weighted by ``exp(-distance)``, as in DMwR2's ``knnImputation``.

    The distance is Euclidean over the cells that a row has. Categories are 1 apart if they differ,
    as DMwR2's manual says; its code puts some of three or more levels further apart. A row with no
    cell at all gets the complete rows' mean or most common category.

    Parameters
    ----------
    k : int, default 10
        The number of neighbours. There must be as many complete rows.
    scale : bool, default True
        Standardise numeric columns first.
    meth : {"weighAvg", "median"}, default "weighAvg"
        A weighted mean and vote, or an unweighted median and vote.
    """

    k: int = 10
    scale: bool = True
    meth: str = "weighAvg"

    name = "weighted_knn"

    def check_parameters(self) -> None:
        check_count("k", self.k, high=10_000)
        check_flags(scale=self.scale)
        check_choice("meth", self.meth, ("weighAvg", "median"))

    def fill(self, job: Job, stream: RStream) -> Fill:
        neighbours = self._build_model(job)
        steps = neighbours.donors.values.size * (len(job.table) - len(neighbours.donors))
        check_duration("weighted_knn", 2e-10 * steps, "Impute fewer rows at a time.")
        return Fill(fill_table(job.table, neighbours, stream))

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return self._build_model(job)

    def _build_model(self, job: Job) -> _NeighbourModel:
        table = job.table
        donors = table.with_values(table.values[~table.missing.any(axis=1)])
        if len(donors) < self.k:
            raise DataError(
                f"weighted_knn takes its k={self.k} neighbours from the complete rows, but "
                f"{len(donors)} of {len(table):,} are complete. The most missing values are in "
                f"{job.names([int(table.missing_counts.argmax())])}. Lower k, drop such "
                "columns, or use 'vim_knn' or 'knn', which accept incomplete donors."
            )
        scaler = Scaler.from_table(table) if self.scale else Scaler.from_values(table.values, False)
        return _NeighbourModel(donors, scaler, self.k, self.meth == "weighAvg")


@dataclass(frozen=True, eq=False)
class _NeighbourModel:
    donors: Table
    scaler: Scaler
    k: int
    weighted: bool

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        filled = rows.copy(order="C")
        donor_columns = np.ascontiguousarray(self.scaler.apply(self.donors.values).T)
        is_number = np.array([column.is_number for column in self.donors.columns])

        def fill_chunk(chunk: slice) -> None:
            part = filled[chunk]
            indices, distances = find_nearest_rows(
                self.scaler.apply(part), donor_columns, is_number, self.k
            )
            for j in np.flatnonzero(np.isnan(part).any(axis=0)).tolist():
                missing = np.isnan(part[:, j])
                part[missing, j] = self._aggregate_neighbours(
                    j, indices[missing], distances[missing]
                )

        map_chunks(fill_chunk, len(rows), min(_CELLS_PER_CHUNK // donor_columns.size, 10_000))
        filled[np.isnan(rows).all(axis=1)] = compute_means_and_modes(self.donors)
        return filled

    def _aggregate_neighbours(self, j: int, indices: Ints, distances: Floats) -> Floats:
        column, values = self.donors.columns[j], self.donors.values[indices, j]
        # Measured from the nearest, so that the weights of far rows do not all round to 0.
        weights = np.exp(distances[:, :1] - distances) if self.weighted else np.ones(indices.shape)
        centre: Floats
        if not column.is_number:
            votes = np.zeros((len(values), len(column.levels)))
            np.add.at(votes, (np.arange(len(values))[:, np.newaxis], values.astype(int)), weights)
            centre = votes.argmax(axis=1).astype(np.float64)
        elif self.weighted:
            # Centred on the nearest value, so that equal values give exactly that value.
            centre = values[:, 0] + sum((weights * (values - values[:, :1])).T) / sum(weights.T)
        else:
            centre = np.median(values, axis=1)
        return centre
