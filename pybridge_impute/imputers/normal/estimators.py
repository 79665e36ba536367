"""The `EM`, `MVN`, `Regression` and `StochasticRegression` estimators."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ...common.checks import check_count, check_duration, check_number
from ...core.estimator import Imputer
from ...core.row_models import draw_row_keys, fill_table
from ...core.task import Fill, Job, RowModel, extract_missing_cells
from ...data.arrays import Floats, get_true_indices
from ...data.decode import make_object_index
from ...errors import DataError
from ...native.stream import RStream
from .encoding import Encoding, NormalRowModel
from .model import (
    ROWS_PER_COLUMN,
    Estimate,
    choose_ridge,
    compute_moments,
    draw_posterior,
    estimate_iteration_count,
    estimate_iteration_seconds,
    fit_em,
)

_MAX_ITER, _TOL = 1000, 1e-5


class _NormalImputer(Imputer):
    keeps_training_values = False
    rounds_binary = True
    has_column_models = False

    def model_state(self, model: NormalRowModel) -> dict[str, Any]:
        return model.to_state()

    def restore_model(self, job: Job, state: dict[str, Any]) -> RowModel:
        return NormalRowModel.from_state(state)


@dataclass(kw_only=True, eq=False, repr=False)
class EM(_NormalImputer):
    """Conditional means under the maximum-likelihood multivariate normal, found by EM.

    Categories enter as dummies, and a missing one gets the most probable level. The filled table
    understates the variance; the result's ``mean`` and ``covariance`` do not. They are estimated
    for all the numeric columns together, those in `not_predictors` included.

    Parameters
    ----------
    max_iter : int, default 1000
        The maximum number of EM iterations.
    tol : float from 0 to 1, default 1e-5
        EM stops when no mean or covariance of the standardised columns moves by this much.
    ridge : float, optional
        The weight, in rows, of a prior that shrinks correlations toward 0. By default none, unless
        the rows are too few for the columns.

    Attributes
    ----------
    n_iter_ : int
        The number of iterations that the training table took.
    """

    max_iter: int = _MAX_ITER
    tol: float = _TOL
    ridge: float | None = None

    name = "em"
    remembers_rows = False

    def check_parameters(self) -> None:
        check_count("max_iter", self.max_iter)
        check_number("tol", self.tol, 0, 1)
        if self.ridge is not None:
            check_number("ridge", self.ridge, 0, 1e12)

    def fit(self, X: Any, y: object = None) -> Self:
        """Impute the training table and keep what `transform` needs. `y` is ignored."""
        self.n_iter_ = int(super().fit(X).imputation_.details.get("iterations", 1))
        return self

    def _fit_normal(self, job: Job, encoding: Encoding | None = None) -> tuple[Encoding, Estimate]:
        encoding = encoding or Encoding.from_job(job)
        return encoding, _run_em(
            job, encoding, self.ridge, self.max_iter, self.tol, is_chain_start=self.draws
        )

    def fill(self, job: Job, stream: RStream) -> Fill:
        encoding, estimate = self._fit_normal(job)
        model = NormalRowModel(encoding, estimate.normal, draws=False)
        return Fill(
            fill_table(job.table, model, stream),
            _build_details(job, encoding, estimate),
            model=model,
        )

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        encoding, estimate = self._fit_normal(job)
        return NormalRowModel(encoding, estimate.normal, self.draws)

    def merge_details(self, job: Job, details: list[dict[str, Any]]) -> dict[str, Any]:
        merged = details[0] if details else {}
        is_number = np.array([column.is_number for column in job.table.columns], dtype=bool)
        if not details or job.predictive[is_number].all():
            return merged
        # No single part of the job contains every numeric column.
        full_job = job.take(get_true_indices(job.predictive | is_number))
        return merged | _build_details(full_job, *self._fit_normal(full_job))


@dataclass(kw_only=True, eq=False, repr=False)
class MVN(EM):
    """Multiple imputation under a multivariate normal, as in R's ``norm``.

    Each imputation has its own chain of data augmentation, started at the EM estimates. Categories
    enter as dummies, and are drawn with the dummies' conditional means as probabilities.
    `transform` draws with the EM estimates.

    Parameters
    ----------
    m : int, default 5
        The number of imputations.
    steps : int, optional
        The length of each chain. By default as many steps as EM took, from 10 to 200, since both
        converge at the same rate.
    """

    m: int = 5
    steps: int | None = None

    name = "mvn"
    draws = True
    remembers_rows = True

    def check_parameters(self) -> None:
        super().check_parameters()
        check_count("m", self.m, high=10_000)
        if self.steps is not None:
            check_count("steps", self.steps)

    @property
    def imputations(self) -> int:
        return self.m

    def _choose_steps(self, values: Floats, em_iterations: int) -> int:
        """Return the length of each chain, or raise if the chains would take too long."""
        steps = self.steps or min(max(em_iterations, 10), 200)
        seconds = self.m * steps * estimate_iteration_seconds(values)
        check_duration("mvn", seconds, "Lower m or steps, or impute fewer columns.")
        return steps

    def fill(self, job: Job, stream: RStream) -> Fill:
        table, encoding = job.table, Encoding.from_job(job)
        values, draws = encoding.encode(table.values), []
        # Checked before EM too, which can itself take minutes.
        self._choose_steps(values, min(self.max_iter, estimate_iteration_count(*values.shape)))
        _, estimate = self._fit_normal(job, encoding)
        if not estimate.ridge and len(table) <= len(encoding.source):
            raise DataError(
                f"mvn requires ridge above 0 when there are no more rows ({len(table)}) than "
                f"columns ({len(encoding.source)})."
            )
        steps = self._choose_steps(values, estimate.iterations)
        for _ in range(self.m):
            generator = np.random.default_rng(draw_row_keys(stream, 1))
            drawn = NormalRowModel(
                encoding, draw_posterior(values, estimate, steps, generator), draws=True
            )
            completed = drawn.fill(table.values, draw_row_keys(stream, len(table)))
            draws.append(extract_missing_cells(table, completed))
        cells = {j: np.array([draw[j] for draw in draws]) for j in draws[0]}
        details = _build_details(job, encoding, estimate) | {"steps": steps}
        return Fill(cells, details, model=NormalRowModel(encoding, estimate.normal, draws=True))


class Regression(_NormalImputer):
    """Least-squares predictions from the cells that a row has (Buck 1960).

    Each pattern of missing values has its own regression, fitted on the complete rows. With fewer
    than five of those for each column, the regressions come from the EM estimates, which use every
    row. A category gets the most probable level under a linear model for its dummies.

    Predictions overstate correlations and understate variances.
    """

    name = "regression"
    remembers_rows = False

    def fill(self, job: Job, stream: RStream) -> Fill:
        model = _fit_least_squares(job, self.draws)
        return Fill(fill_table(job.table, model, stream), model=model)

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return _fit_least_squares(job, self.draws)


class StochasticRegression(Regression):
    """The predictions of `Regression`, plus normal noise with the residual covariance.

    This keeps variances and correlations, but treats the coefficients as known, so standard errors
    come out too small; `MVN` does not.
    """

    name = "stochastic_regression"
    draws = True
    remembers_rows = True


def _run_em(
    job: Job,
    encoding: Encoding,
    ridge: float | None,
    max_iter: int,
    tol: float,
    *,
    is_chain_start: bool = False,
) -> Estimate:
    values = encoding.encode(job.table.values)
    if ridge is None:
        ridge = choose_ridge(values)
        if ridge:
            job.notes.caution(
                f"Too few rows are observed to estimate the covariance of {values.shape[1]} "
                "columns.",
                correction="Correlations were shrunk toward 0 by a ridge prior worth "
                f"{ridge:g} rows.",
                code="ridge_prior",
            )
    # A chain's draws depend on the last bits of its start, so a seed repeats only with one method.
    accelerate = not is_chain_start
    iteration_count = min(max_iter, estimate_iteration_count(*values.shape, accelerate=accelerate))
    seconds = iteration_count * estimate_iteration_seconds(values)
    check_duration("EM", seconds, "Impute fewer rows or columns at a time.")
    estimate = fit_em(values, max_iter, tol, ridge, accelerate=accelerate)
    if not estimate.converged:
        job.notes.caution(
            f"EM had not converged after {max_iter:,} iterations. With 'em' or 'mvn', raise "
            "max_iter or set ridge.",
            code="em_not_converged",
        )
    return estimate


def _fit_least_squares(job: Job, draws: bool) -> NormalRowModel:
    encoding = Encoding.from_job(job)
    values = encoding.encode(job.table.values)
    is_observed = ~np.isnan(values)
    complete = values[is_observed.all(axis=1)]
    # A column that is constant in the complete rows, such as a rare category, needs the others.
    has_enough_rows = len(complete) >= max(ROWS_PER_COLUMN * is_observed.shape[1], 1)
    if has_enough_rows and np.ptp(complete, axis=0).all():
        return NormalRowModel(encoding, compute_moments(complete), draws, len(complete))
    job.notes.remark(
        f"The {len(complete):,} complete rows cannot support the regressions.",
        correction="The regressions were derived from the EM estimates instead.",
        code="too_few_complete_rows",
    )
    estimate = _run_em(job, encoding, None, _MAX_ITER, _TOL)
    min_observed_count = int(is_observed.sum(axis=0).min(initial=len(is_observed)))
    return NormalRowModel(
        encoding, estimate.normal, draws, None if estimate.ridge else min_observed_count
    )


def _build_details(job: Job, encoding: Encoding, estimate: Estimate) -> dict[str, Any]:
    """Return the estimates for the numeric columns, in the user's units."""
    table, scaler = job.table, encoding.scaler
    numeric = np.flatnonzero([column.is_number for column in table.columns])
    # A constant column is in no column of the model, and so gets its centre and no variance.
    scaling = (numeric[:, np.newaxis] == encoding.source) * scaler.scale[numeric, np.newaxis]
    names = make_object_index(table.labels(numeric))
    with np.errstate(over="ignore"):
        covariance = scaling @ estimate.normal.covariance @ scaling.T
    return {
        "mean": pd.Series(scaler.centre[numeric] + scaling @ estimate.normal.mean, names),
        "covariance": pd.DataFrame(covariance, names, names),
        "iterations": estimate.iterations,
        "ridge": estimate.ridge,
    }
