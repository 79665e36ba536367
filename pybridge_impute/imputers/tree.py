"""The `Tree` estimator."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ..common.checks import check_count, check_number
from ..core.r_imputers import PackageImputer
from ..core.row_models import ChainedRowModel, Predict, ScaledPredictor
from ..core.task import Fill, Job, RCall, RowModel, fill_constant_columns, find_constant_columns
from ..data.arrays import Floats, get_true_indices
from ..errors import DataError
from ..native.stream import RStream
from ..r.to_r import to_string_array

# For three or more classes, rpart tries every partition of a factor's levels.
_MAX_PARTITION_LEVELS = 15
_SMALL_LEAF_SIZE = 3


@dataclass(kw_only=True, eq=False, repr=False)
class Tree(PackageImputer):
    """One ``rpart`` tree for each incomplete column, grown on the data as given.

    Missing values among the predictors are handled by rpart's surrogate splits.

    Parameters
    ----------
    minsplit : int, default 20
        The minimum number of rows in a node that is split.
    minbucket : int, optional
        The minimum number of rows in a leaf. By default a third of `minsplit`.
    cp : float, default 0.01
        The fraction of the total error that a split must remove.
    maxdepth : int from 1 to 30, default 30
        The maximum depth of a tree.
    """

    minsplit: int = 20
    minbucket: int | None = None
    cp: float = 0.01
    maxdepth: int = 30

    name = "tree"
    packages = ("rpart",)
    chooses_predictors = True
    known_r_args = ("maxcompete", "maxsurrogate", "usesurrogate", "surrogatestyle")

    def check_parameters(self) -> None:
        super().check_parameters()
        check_count("minsplit", self.minsplit, low=2)
        check_count("minbucket", self._get_minbucket())
        check_count("maxdepth", self.maxdepth, high=30)
        check_number("cp", self.cp, 0, 1)

    def _get_minbucket(self) -> int:
        return round(self.minsplit / 3) if self.minbucket is None else self.minbucket

    def _has_too_few_rows(self, row_count: int) -> bool:
        """Return whether the default sizes, rather than the user's, forbid any split."""
        return self.minbucket is None and row_count < self.minsplit == Tree.minsplit

    def fill(self, job: Job, stream: RStream) -> Fill:
        targets = get_true_indices(job.wanted.any(axis=0))
        constants = [j for j in find_constant_columns(job.table) if j in targets]
        table = fill_constant_columns(job.table, constants)
        modelled = [j for j in targets if j not in constants]
        row_counts = len(table) - job.table.missing_counts
        unsplittable = [j for j in modelled if self._has_too_few_rows(row_counts[j])]
        repaired = bool(unsplittable) and job.notes.repair(
            f"Too few rows are observed in {job.names(unsplittable)} for rpart to split, so every "
            "missing value would get the mean or the most common value.",
            f"Their trees were fitted with leaves of {_SMALL_LEAF_SIZE} rows.",
            code="too_few_rows_to_split",
            columns=job.table.labels(unsplittable),
        )
        arguments = {
            "predictors": {
                table.columns[j].r_name: self._select_predictors(job, j) for j in modelled
            },
            "minsplit": self.minsplit,
            "minbucket": self._get_minbucket(),
            "cp": self.cp,
            "maxdepth": self.maxdepth,
            **(self.r_args or {}),
        }
        if repaired:
            arguments["leaves"] = {table.columns[j].r_name: _SMALL_LEAF_SIZE for j in unsplittable}
        r_call = RCall("tree", table, arguments, tuple(constants))
        drawn, _ = self.call_r(r_call, stream)
        cells = {j: np.full(job.table.missing_counts[j], table.values[0, j]) for j in constants}
        return Fill(cells | {j: drawn[j] for j in modelled}, r_call=r_call)

    def _select_predictors(self, job: Job, target: int) -> Any:
        columns = job.table.columns
        predictors = [j for j in get_true_indices(job.predictive) if j != target]
        large_factors = [
            j
            for j in predictors
            if columns[j].kind == "nominal" and len(columns[j].levels) > _MAX_PARTITION_LEVELS
        ]
        if (
            large_factors
            and len(columns[target].levels) > 2
            and job.notes.repair(
                "rpart would take too long to divide the categories of "
                f"{job.names(large_factors)} for {job.names([target])}.",
                "They were left out of that tree.",
                code="too_many_categories",
                columns=job.table.labels([*large_factors, target]),
            )
        ):
            predictors = [j for j in predictors if j not in large_factors]
        if job.table.missing[~job.table.missing[:, target]][:, predictors].all():
            raise DataError(f"No column can predict {job.names([target])}. Use 'mean' or 'mode'.")
        return to_string_array(columns[j].r_name for j in predictors)

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return ChainedRowModel(job, completed, partial(self._fit_tree, job, seed))

    def _fit_tree(
        self, job: Job, seed: int, target: int, design: Floats, values: Floats
    ) -> Predict:
        if job.table.columns[target].is_number:
            model_class, impurity = DecisionTreeRegressor, 1.0
        else:
            model_class, impurity = (
                DecisionTreeClassifier,
                1 - ((np.bincount(values.astype(int)) / len(values)) ** 2).sum(),
            )
        uses_small_leaves = self._has_too_few_rows(len(values)) and not self.verbatim
        tree = model_class(
            min_samples_split=2 * _SMALL_LEAF_SIZE if uses_small_leaves else self.minsplit,
            min_samples_leaf=_SMALL_LEAF_SIZE if uses_small_leaves else self._get_minbucket(),
            max_depth=self.maxdepth,
            ccp_alpha=self.cp * impurity,
            random_state=seed,
        )
        return ScaledPredictor(tree, design, values)
