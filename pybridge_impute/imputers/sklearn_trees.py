"""One of scikit-learn's trees or forests for each incomplete column."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ..common.checks import check_count, check_duration
from ..core.estimator import Imputer
from ..core.task import Fill, Job, RowModel
from ..data.arrays import Floats, Keys, get_true_indices
from ..data.dummies import Dummies
from ..data.scaling import Scaler
from ..errors import ParameterError
from ..native.stream import RStream, derive_seed
from ..native.threads import get_thread_count

# Standardised values are clipped here to fit float32, which changes no split.
_MAX_Z_SCORE = 1e30


@dataclass(kw_only=True, eq=False, repr=False)
class SklearnTree(Imputer):
    """One scikit-learn decision tree for each incomplete column, grown on the data as given.

    Each split learns which way to send missing values of its predictor, so there is no iteration.

    Parameters
    ----------
    min_samples_leaf : int, optional
        The minimum number of rows in a leaf. By default 5, or 1 or 2 for a column with ten observed
        rows or fewer, whose trees could not split otherwise.
    max_depth : int, optional
        The maximum depth of a tree. By default no limit.
    """

    min_samples_leaf: int | None = None
    max_depth: int | None = None

    name = "sklearn_tree"
    rounds_binary = True

    def check_parameters(self) -> None:
        if self.min_samples_leaf is not None:
            check_count("min_samples_leaf", self.min_samples_leaf)
        if self.max_depth is not None:
            check_count("max_depth", self.max_depth)

    def fill(self, job: Job, stream: RStream) -> Fill:
        models, table = _ColumnModels(job, self._fit_model, derive_seed(stream)), job.table
        steps = (
            job.wanted.any(axis=0).sum()
            * len(table)
            * self._count_tried_predictors(len(table.columns))
        )
        check_duration(self.name, 7e-7 * steps, "Use fewer trees or columns, or 'em'.")
        stream.uniform()  # So that the next call on this stream gets another seed.
        cells = {
            j: models.predict(j, table.values[table.missing[:, j]])
            for j in get_true_indices(job.wanted.any(axis=0))
        }
        return Fill(cells, model=models)

    def _count_tried_predictors(self, width: int) -> float:
        """Return roughly how many predictors are tried for a row, over all trees of a model."""
        return width

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return _ColumnModels(job, self._fit_model, seed)

    def _get_leaf_size(self, row_count: int) -> int:
        if self.min_samples_leaf is not None:
            return self.min_samples_leaf
        return 5 if row_count > 10 or self.verbatim else max(row_count // 4, 1)

    def _fit_model(self, design: Floats, values: Floats, is_number: bool, seed: int) -> Any:
        model_class = DecisionTreeRegressor if is_number else DecisionTreeClassifier
        return model_class(
            min_samples_leaf=self._get_leaf_size(len(values)),
            max_depth=self.max_depth,
            random_state=seed,
        ).fit(design, values)


@dataclass(kw_only=True, eq=False, repr=False)
class SklearnForest(SklearnTree):
    """One scikit-learn random forest for each incomplete column, grown on the data as given.

    Unlike `MissForest` it makes a single pass, and no imputed value predicts another.

    Parameters
    ----------
    n_estimators : int, default 100
        The number of trees in each forest.
    max_features : "sqrt", "log2", int or float, default "sqrt"
        The number or fraction of predictors tried at a split.
    """

    n_estimators: int = 100
    max_features: str | float = "sqrt"

    name = "sklearn_forest"

    def check_parameters(self) -> None:
        super().check_parameters()
        check_count("n_estimators", self.n_estimators, high=100_000)
        max_features = self.max_features
        if isinstance(max_features, int | np.integer):
            check_count("max_features", max_features)
        elif not (
            0 < max_features <= 1
            if isinstance(max_features, float)
            else max_features in ("sqrt", "log2")
        ):
            raise ParameterError(
                "max_features must be 'sqrt', 'log2', a count or a fraction up to 1; got "
                f"{max_features!r}."
            )

    def _count_tried_predictors(self, width: int) -> float:
        return float(self.n_estimators * width**0.5)

    def _fit_model(self, design: Floats, values: Floats, is_number: bool, seed: int) -> Any:
        model_class = RandomForestRegressor if is_number else RandomForestClassifier
        forest = model_class(
            self.n_estimators,
            max_features=self.max_features,
            min_samples_leaf=self._get_leaf_size(len(values)),
            max_depth=self.max_depth,
            random_state=seed,
            n_jobs=get_thread_count() if len(design) > 1000 else 1,
        )
        # Threads would add up the trees' predictions in any order.
        return forest.fit(design, values).set_params(n_jobs=1)


@dataclass(eq=False)
class _ColumnModels:
    """One model per column, fitted to standardised numbers since the trees round to float32."""

    job: Job
    fit_model: Callable[[Floats, Floats, bool, int], Any]
    seed: int
    _models: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._scaler, self._dummies = (
            Scaler.from_table(self.job.table),
            Dummies.from_table(self.job.table),
        )

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        filled, missing = rows.copy(), np.isnan(rows)
        for j in get_true_indices(missing.any(axis=0)):
            filled[missing[:, j], j] = self.predict(j, rows[missing[:, j]])
        return filled

    def _fit_column(self, target: int) -> Any:
        table = self.job.table
        observed_rows = table.values[~table.missing[:, target]]
        values, is_number = (
            self._scaler.apply(observed_rows)[:, target],
            table.columns[target].is_number,
        )
        return self.fit_model(
            self._build_design(observed_rows, target), values, is_number, self.seed
        )

    def predict(self, target: int, rows: Floats) -> Floats:
        model = self._models[target] if target in self._models else self._fit_column(target)
        if self.job.for_fit:  # Forests are large.
            self._models[target] = model
        scores: Floats = model.predict(self._build_design(rows, target))
        restored: Floats = scores * self._scaler.scale[target] + self._scaler.centre[target]
        return restored

    def _build_design(self, rows: Floats, target: int) -> Floats:
        others = self._dummies.source != target
        design = self._dummies.encode(self._scaler.apply(rows))[:, others].clip(
            -_MAX_Z_SCORE, _MAX_Z_SCORE
        )
        return design if others.any() else np.zeros((len(rows), 1))
