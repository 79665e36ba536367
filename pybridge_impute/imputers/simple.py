"""One value for each column, by scikit-learn's `SimpleImputer`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from sklearn.impute import SimpleImputer

from ..core.estimator import Imputer
from ..core.task import Fill, Job, RowModel
from ..data.arrays import Floats, Keys, get_true_indices
from ..data.table import Table
from ..native.stream import RStream


@dataclass(frozen=True, eq=False)
class _ConstantModel:
    values: Floats

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        return np.where(np.isnan(rows), self.values, rows)


class _StatisticImputer(Imputer):
    uses_predictors = False
    chooses_predictors = True
    fills_constants = True
    has_column_models = False
    _strategy: ClassVar[str]

    def fill(self, job: Job, stream: RStream) -> Fill:
        values, counts = self._compute_statistics(job.table), job.table.missing_counts
        return Fill({j: np.full(counts[j], values[j]) for j in get_true_indices(counts)})

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return _ConstantModel(self._compute_statistics(job.table))

    def _compute_statistics(self, table: Table) -> Floats:
        ranked_kinds = ("ordered",) if self._strategy == "median" else ()
        uses_strategy = np.array(
            [c.is_number or c.kind in ranked_kinds for c in table.columns], dtype=bool
        )
        statistics = np.empty(len(uses_strategy))
        for mask, strategy in ((uses_strategy, self._strategy), (~uses_strategy, "most_frequent")):
            if mask.any():
                statistics[mask] = (
                    SimpleImputer(strategy=strategy).fit(table.values[:, mask]).statistics_
                )
        # The median of an ordered column can fall between two levels; take the lower.
        return np.where(
            [column.is_number for column in table.columns], statistics, np.floor(statistics)
        )


class Mean(_StatisticImputer):
    """The mean of a column of numbers, and the most common value of any other."""

    name = _strategy = "mean"


class Median(_StatisticImputer):
    """The median of a numeric or ordered column, and the most common value of any other."""

    name = _strategy = "median"


class Mode(_StatisticImputer):
    """The most common value of each column, and the lowest or first of them in a tie."""

    name = "mode"
    _strategy = "most_frequent"
