"""The `Iterative` estimator."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer

from ..common.checks import check_choice, check_count, check_duration, check_number
from ..compat import exclude_sibling_dummies
from ..core.estimator import Imputer
from ..core.task import Fill, Job, RowModel, extract_missing_cells
from ..data.arrays import Floats, Ints, Keys
from ..data.dummies import Dummies
from ..errors import LimitError
from ..native.stream import RStream, derive_seed

MAX_COLUMNS = 500


@dataclass(kw_only=True, eq=False, repr=False)
class Iterative(Imputer):
    """scikit-learn's ``IterativeImputer`` with Bayesian ridge, and categories one-hot coded.

    Papers often call this MICE. It imputes predictions, once, so unlike `Mice` it understates the
    variance. For its other options, pass your own ``IterativeImputer`` as the method.

    Parameters
    ----------
    max_iter : int, default 10
        The maximum number of rounds over the columns.
    tol : float, default 1e-3
        Stop when the imputed values change by less than this fraction of the largest value.
    initial_strategy : {"mean", "median", "most_frequent"}, default "mean"
        The values that the first round starts from.
    n_nearest_features : int, optional
        The number of predictors of each column, drawn by their correlation with it. By default all.

    Attributes
    ----------
    n_iter_ : int
        The number of rounds that the training table took.
    """

    max_iter: int = 10
    tol: float = 1e-3
    initial_strategy: str = "mean"
    n_nearest_features: int | None = None

    name = "iterative"
    needs_safe_units = True
    keeps_training_values = False

    def check_parameters(self) -> None:
        check_count("max_iter", self.max_iter)
        check_number("tol", self.tol, 0, np.inf)
        check_choice("initial_strategy", self.initial_strategy, ("mean", "median", "most_frequent"))
        if self.n_nearest_features is not None:
            check_count("n_nearest_features", self.n_nearest_features)

    def fit(self, X: Any, y: object = None) -> Self:
        """Impute the training table and keep what `transform` needs. `y` is ignored."""
        self.n_iter_ = int(super().fit(X).imputation_.details.get("rounds", 1))
        return self

    def fill(self, job: Job, stream: RStream) -> Fill:
        # Complete columns need a model only for new rows, or to consume the same random draws.
        skip_complete = self.n_nearest_features is None and not job.for_fit
        model, completed, rounds = self._fit(job, derive_seed(stream), skip_complete)
        if rounds == self.max_iter:
            job.notes.remark(
                f"IterativeImputer ran all its {self.max_iter} rounds; see max_iter.",
                code="max_iter_reached",
            )
        return Fill(extract_missing_cells(job.table, completed), {"rounds": rounds}, model=model)

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return self._fit(job, seed, skip_complete=False)[0]

    def model_state(self, model: _RegressionSequence) -> dict[str, Any]:
        return {"dummies": model.dummies.get_state(), "start": model.start, "steps": model.steps}

    def restore_model(self, job: Job, state: dict[str, Any]) -> RowModel:
        return _RegressionSequence(Dummies(**state["dummies"]), state["start"], state["steps"])

    def _fit(
        self, job: Job, seed: int, skip_complete: bool
    ) -> tuple[_RegressionSequence, Floats, int]:
        """Return the model, the completed table and the number of rounds."""
        dummies = Dummies.from_table(job.table)
        self._check_workload(job, dummies.widths, skip_complete)
        imputer = IterativeImputer(
            max_iter=self.max_iter,
            tol=self.tol,
            initial_strategy=self.initial_strategy,
            n_nearest_features=self.n_nearest_features,
            skip_complete=skip_complete,
            random_state=seed,
        )
        exclude_sibling_dummies(imputer, dummies.source)
        # A user's global setting would also reach the imputer inside this one.
        with (
            config_context(transform_output="default"),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ):
            encoded = imputer.fit_transform(dummies.encode(job.table.values))
        steps = [
            (int(target), predictors, regression.coef_, float(regression.intercept_))
            for target, predictors, regression in imputer.imputation_sequence_
        ]
        model = _RegressionSequence(dummies, imputer.initial_imputer_.statistics_, steps)
        return model, dummies.decode(encoded), imputer.n_iter_

    def _check_workload(self, job: Job, widths: Ints, skip_complete: bool) -> None:
        width = int(widths.sum())
        if width > MAX_COLUMNS and self.n_nearest_features is None:
            raise LimitError(
                f"One-hot encoding gives {width:,} columns, most from "
                f"{job.names([int(np.argmax(widths))])}; the limit for iterative is "
                f"{MAX_COLUMNS}. Set n_nearest_features, or name columns in not_predictors."
            )
        targets = int(widths[job.table.missing_counts > 0].sum()) if skip_complete else width
        steps = targets * len(job.table) * min(width, self.n_nearest_features or width) ** 2
        hint = "Set n_nearest_features, or use 'em'."
        check_duration("iterative", 5e-10 * steps * min(self.max_iter, 10), hint)


@dataclass(frozen=True, eq=False)
class _RegressionSequence:
    """Replays the fitted regressions without a matrix product, whose rounding varies by batch."""

    dummies: Dummies
    start: Floats
    steps: list[tuple[int, Ints, Floats, float]]

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        encoded = self.dummies.encode(rows)
        missing = np.isnan(encoded)
        encoded = np.where(missing, self.start, encoded)
        for target, predictors, coefficients, intercept in self.steps:
            terms = encoded[np.ix_(missing[:, target], predictors)] * coefficients
            encoded[missing[:, target], target] = sum(terms.T) + intercept
        return self.dummies.decode(encoded)
