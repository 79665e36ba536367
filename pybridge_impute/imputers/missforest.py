"""The `MissForest` estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..common.checks import check_choice, check_count, check_flags
from ..core.r_imputers import TwoEngineImputer, to_r_argument
from ..core.task import Fill, Job, RCall, RowModel, find_constant_columns
from ..core.validation.inputs import clip_to_bounds
from ..data.arrays import Floats, get_true_indices
from ..data.decode import make_object_index
from ..data.encode import encode_like
from ..data.frames import as_frame
from ..data.scaling import Scaler
from ..data.table import Column, Table
from ..errors import DataError, ParameterError
from ..native.forest.spec import ForestSettings
from ..native.stream import RStream
from ..r.to_r import to_string_array
lazy from ..native.forest.impute import impute
lazy from ..native.forest.new_rows import ForestRows

_MAX_RANDOM_FOREST_LEVELS = 53
_DEFAULT_NODESIZE = (5, 1)
# R code for an exported script: the two runs of `MissForest.fill` if columns have too few rows.
_REFIT_FUNCTION = """function(data, few, again, ...) {
  data[] <- lapply(data, function(x) if (is.logical(x)) factor(x, c(FALSE, TRUE)) else x)
  completed <- missForest::missForest(data, ...)$ximp
  completed[few] <- data[few]
  do.call(missForest::missForest, c(list(completed), again))$ximp
}"""


@dataclass(kw_only=True, eq=False, repr=False)
class MissForest(TwoEngineImputer):
    """Iterated random-forest imputation, as R's ``missForest::missForest``.

    The result's ``oob_error`` has the out-of-bag error of each imputed column: ``mse`` and
    ``nrmse`` (its root over the column's standard deviation) for numbers, and ``pfc``, the fraction
    misclassified, for categories. ``overall_oob_error`` is missForest's ``OOBerror``, which pools
    all columns in their own units and counts the complete ones as 0.

    Parameters
    ----------
    maxiter : int, default 10
        The maximum number of sweeps over the columns.
    ntree : int, default 100
        The number of trees in each forest.
    mtry : int, optional
        The number of predictors tried at a split. By default the square root of the column count.
    replace : bool, default True
        Draw each tree's rows with replacement.
    decreasing : bool, default False
        Start with the column that has most missing values.
    nodesize : pair of int, optional
        The minimum node sizes for numbers and categories. By default 5 and 1, and then a numeric
        column with too few observed rows for any split is imputed again with a size of 1.
    backend : {"ranger", "randomForest"}, default "ranger"
        The forest package. Papers from before missForest 1.6 used "randomForest".
    xtrue : DataFrame or array, optional
        The complete table, if it is known. The result's ``true_error`` is then missForest's
        ``error``. It does not change the cells.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> imp = pbi.MissForest(random_state=1).impute(pbi.load_dataset("airquality"))
    >>> list(imp.oob_error.index)
    ['Ozone', 'Solar.R']
    """

    maxiter: int = 10
    ntree: int = 100
    mtry: int | None = None
    replace: bool = True
    decreasing: bool = False
    nodesize: Sequence[int] | None = None
    backend: str = "ranger"
    xtrue: Any = None

    name = "missforest"
    known_r_args = ("maxnodes", "num.threads", "sampsize", "classwt", "cutoff", "strata")
    chooses_predictors = False

    @property
    def r_packages(self) -> tuple[str, ...] | None:
        return ("missForest", self.backend) if self.engine in (None, "r") else None

    def check_parameters(self) -> None:
        super().check_parameters()
        check_count("maxiter", self.maxiter, high=1000)
        check_count("ntree", self.ntree, high=100_000)
        check_flags(replace=self.replace, decreasing=self.decreasing)
        check_choice("backend", self.backend, ("ranger", "randomForest"))
        if self.nodesize is not None:
            if np.shape(self.nodesize) != (2,):
                raise ParameterError(
                    "nodesize must be two numbers, for numeric and categorical columns; got "
                    f"{self.nodesize!r}."
                )
            for size in self.nodesize:
                check_count("nodesize", size)

    def _build_settings(self, job: Job) -> ForestSettings:
        if self.mtry is not None:
            check_count("mtry", self.mtry, high=len(job.table.columns) - 1)
        numeric, categorical = _DEFAULT_NODESIZE if self.nodesize is None else self.nodesize
        return ForestSettings(
            maxiter=self.maxiter,
            ntree=self.ntree,
            mtry=self.mtry,
            replace=self.replace,
            decreasing=self.decreasing,
            nodesize=(numeric, categorical),
            backend=self.backend,
        )

    def fill(self, job: Job, stream: RStream) -> Fill:
        table, settings = job.table, self._build_settings(job)
        self._check_workload(job)
        truth = None if self.xtrue is None else encode_xtrue(job, self.xtrue)
        unsplittable = [
            j for j in _find_unsplittable_columns(table, settings) if job.wanted[:, j].any()
        ]
        refit = bool(unsplittable) and self._should_refit(job, unsplittable)
        r_call = self._build_r_call(job) if self.engine == "r" else None
        cells, errors = self._run_forests(table, settings, r_call, stream)
        if refit:
            # A second run, since smaller nodes for all would make the other columns worse.
            partial_table = _fill_cells(
                table, {j: values for j, values in cells.items() if j not in unsplittable}
            )
            refit_settings, second_call = _build_small_node_settings(table, settings), None
            if r_call is not None:
                second_call = RCall(
                    "missforest",
                    partial_table,
                    _build_r_arguments(refit_settings, {"nodesize": (1, 1)}),
                )
                names = to_string_array(table.columns[j].r_name for j in unsplittable)
                arguments = {"few": names, "again": second_call.arguments, **r_call.arguments}
                r_call = RCall("method", table, arguments, function=_REFIT_FUNCTION)
            refitted, new_errors = self._run_forests(
                partial_table, refit_settings, second_call, stream
            )
            cells, errors[unsplittable] = cells | refitted, new_errors[unsplittable]
        if not self.verbatim:
            # The mean of equal numbers can differ from them by rounding.
            for j in set(find_constant_columns(table)).intersection(cells):
                cells[j] = np.full_like(cells[j], table.observed(j)[0])
        return Fill(cells, collect_column_errors(job, errors, cells, truth), r_call)

    def _run_forests(
        self, table: Table, settings: ForestSettings, r_call: RCall | None, stream: RStream
    ) -> tuple[dict[int, Floats], Floats]:
        """Return the imputed cells, and each column's out-of-bag error."""
        if r_call is not None:
            drawn, reply = self.call_r(r_call, stream)
            return {j: drawn[j] for j in get_true_indices(table.missing_counts)}, np.array(
                reply["oob_error"]
            )
        if np.isinf(table.values).any():
            self.require_r_engine("R's handling of infinite values")
        result = impute(table, settings, stream)
        return result.cells, result.oob_error

    def _should_refit(self, job: Job, columns: list[int]) -> bool:
        """Report the columns in `columns`, and return whether to refit them with smaller nodes."""
        problem = (
            f"Too few rows are observed in {job.names(columns)} for the trees to split, so every "
            "missing value would get about the mean."
        )
        if self.nodesize is not None:
            job.notes.caution(
                f"{problem} Lower nodesize, or leave it out.",
                code="too_few_rows_to_split",
                columns=job.table.labels(columns),
            )
            return False
        backend = _build_small_node_settings(job.table, ForestSettings()).backend
        return job.notes.repair(
            problem,
            f"They were imputed by {backend} with a nodesize of 1.",
            code="too_few_rows_to_split",
            columns=job.table.labels(columns),
        )

    def merge_details(self, job: Job, details: list[dict[str, Any]]) -> dict[str, Any]:
        return merge_errors(job, details) if details else {}

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        table, settings = job.table, self._build_settings(job)
        repaired = self.nodesize is None and not self.verbatim
        unsplittable = _find_unsplittable_columns(table, settings) if repaired else []
        overrides = dict.fromkeys(unsplittable, _build_small_node_settings(table, settings))
        return ForestRows(table, completed, settings, seed, overrides)

    def _check_workload(self, job: Job) -> None:
        table = job.table
        rows = (len(table) - table.missing_counts[table.missing_counts > 0]).astype(float)
        trees = self.ntree * min(self.maxiter, 4)  # The stopping rule seldom ends it sooner.
        steps = trees * rows.sum() * (self.mtry or len(table.columns) ** 0.5)
        backend_seconds = 1e-9 * trees * (rows**2).sum() if self.backend == "randomForest" else 0
        self.check_estimated_duration(
            job, 5e-7 * steps + backend_seconds, 3e-7 * steps, "Lower ntree or maxiter."
        )

    def _build_r_call(self, job: Job) -> RCall:
        table = job.table
        if self.backend == "randomForest":
            _check_for_random_forest(job)
        numbers = [j for j, column in enumerate(table.columns) if column.is_number]
        if (
            numbers
            and not any(table.observed(j).any() for j in numbers)
            and job.notes.repair(
                f"missForest fails when all numbers are zero, as in {job.names(numbers)}.",
                "They were treated as categories.",
                code="all_zero_numbers",
                columns=job.table.labels(numbers),
            )
        ):
            table = table.relabel(
                Column(c.label, c.position, "nominal", (0,)) if c.is_number else c
                for c in table.columns
            )
        options = {"nodesize": self.nodesize, **(self.r_args or {})}
        text = self.build_text_arguments(job, "fails")
        return RCall(
            "missforest", table, _build_r_arguments(self._build_settings(job), options) | text
        )


def _find_unsplittable_columns(table: Table, settings: ForestSettings) -> list[int]:
    """Return the numeric columns with too few observed rows for a tree to split."""
    size, _ = settings.nodesize
    # ranger requires `size` rows on each side of a split, and more than five in total.
    max_row_count = max(2 * size, 5) if settings.backend == "ranger" else size
    low, high = table.limits
    is_unsplittable = (len(table) - table.missing_counts <= max_row_count) & (low < high)
    return [j for j in get_true_indices(is_unsplittable) if table.columns[j].is_number]


def _build_small_node_settings(table: Table, settings: ForestSettings) -> ForestSettings:
    backend = "ranger" if _find_large_factors(table) else "randomForest"
    return replace(settings, nodesize=(1, 1), backend=backend)


def _fill_cells(table: Table, cells: Mapping[int, Floats]) -> Table:
    values, columns = table.values.copy(order="F"), list(table.columns)
    for j, imputed in cells.items():
        values[table.missing[:, j], j] = imputed
        if columns[j].is_number:
            columns[j] = replace(columns[j], kind="numeric")
    return Table(values, tuple(columns))


def _build_r_arguments(
    settings: ForestSettings, extra_options: Mapping[str, object]
) -> dict[str, object]:
    options = {"mtry": settings.mtry, **extra_options}
    return {
        "maxiter": settings.maxiter,
        "ntree": settings.ntree,
        "replace": settings.replace,
        "decreasing": settings.decreasing,
        "backend": settings.backend,
        "variablewise": True,
    } | {
        name: _convert_r_option(name, value) for name, value in options.items() if value is not None
    }


def _convert_r_option(name: str, value: object) -> object:
    by_column = name in ("sampsize", "classwt", "cutoff", "strata") and isinstance(
        value, list | tuple
    )
    return [to_r_argument(item) for item in value] if by_column else to_r_argument(value)  # type: ignore[attr-defined]


def _find_large_factors(table: Table) -> list[int]:
    return get_true_indices(
        [c.kind == "nominal" and len(c.levels) > _MAX_RANDOM_FOREST_LEVELS for c in table.columns]
    )


def _check_for_random_forest(job: Job) -> None:
    table, remedy = job.table, 'Use backend="ranger".'
    if large_factors := _find_large_factors(table):
        raise DataError(
            f"randomForest supports at most {_MAX_RANDOM_FOREST_LEVELS} categories, and "
            f"{job.names(large_factors)} has more. {remedy}"
        )
    for j in get_true_indices(table.missing_counts):
        if not table.columns[j].is_number:
            observed_rows = table.values[~table.missing[:, j]]
            varying = np.fmin.reduce(observed_rows, axis=0) < np.fmax.reduce(observed_rows, axis=0)
            if varying[j] and varying.sum() == 1:
                raise DataError(
                    f"No predictor of {job.names([j])} varies, on which randomForest never "
                    f"returns. {remedy}"
                )


def encode_xtrue(job: Job, xtrue: Any) -> Floats:
    """Validate `xtrue` and return it in the encoding of the job's table."""
    table, frame = job.table, as_frame(xtrue)
    if set(frame.columns) == set(job.labels) and frame.columns.is_unique:
        frame = frame[list(job.labels)]
    if frame.shape != (shape := (len(table), len(job.labels))):
        raise ParameterError(f"xtrue has shape {frame.shape}, but the data has {shape}.")
    truth = np.column_stack([encode_like(frame.iloc[:, c.position], c) for c in table.columns])
    if incomplete := get_true_indices(
        (frame.isna().to_numpy()[:, _get_positions(job)] & job.wanted).any(axis=0)
    ):
        raise DataError(
            f"xtrue has missing values in {job.names(incomplete)}. Pass the complete table."
        )
    is_equal = np.isclose(truth, table.values, rtol=1e-6, atol=0) | table.missing
    if differing := get_true_indices(~is_equal.all(axis=0)):
        raise DataError(
            f"xtrue differs from the observed values of {job.names(differing)}. Pass the same "
            "rows and columns, in the same order."
        )
    return truth


def _get_positions(job: Job) -> list[int]:
    return [column.position for column in job.table.columns]


def collect_column_errors(
    job: Job, errors: Floats, cells: Mapping[int, Floats], truth: Floats | None
) -> dict[str, Any]:
    """Return the input of `merge_errors` for one part of a job."""
    table, pairs = job.table, {}
    for j in get_true_indices(job.wanted.any(axis=0)):
        if truth is not None:
            imputed = clip_to_bounds(job.bounds, table.columns[j], cells[j])
            is_requested = job.wanted[:, j]
            pairs[table.columns[j].position] = (
                imputed[is_requested[table.missing[:, j]]],
                truth[is_requested, j],
            )
    by_position = dict(
        zip(_get_positions(job), np.where(table.missing_counts, errors, 0), strict=True)
    )
    return {"errors": by_position, "pairs": pairs}


def merge_errors(job: Job, parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the details of an imputation, given those of its parts."""
    by_position = {p: error for part in parts[::-1] for p, error in part["errors"].items()}
    errors, table = np.array([by_position.get(p, np.nan) for p in _get_positions(job)]), job.table
    is_number = np.array([column.is_number for column in table.columns])
    used, overall = np.isin(_get_positions(job), list(by_position)), {}
    with np.errstate(all="ignore"):
        if (selected := is_number & used).any():
            values = table.values[:, selected][~table.missing[:, selected]]
            overall["nrmse"] = _compute_nrmse(errors[selected].mean(), values)
        if (selected := ~is_number & used).any():
            overall["pfc"] = errors[selected].mean()
        details = {
            "oob_error": _build_oob_table(job, errors),
            "overall_oob_error": pd.Series(overall),
        }
        if pairs := {p: pair for part in parts for p, pair in part["pairs"].items()}:
            return details | {"true_error": _compute_true_error(job, pairs)}
    return details


def _compute_nrmse(mean_square: float, values: Floats) -> float:
    return float(np.sqrt(mean_square / values.var(ddof=1))) if len(values) > 1 else np.nan


def _compute_true_error(job: Job, pairs: Mapping[int, tuple[Floats, Floats]]) -> pd.Series[float]:
    imputed, error = [c for c in job.table.columns if c.position in pairs], {}
    if numbers := [pairs[c.position] for c in imputed if c.is_number]:
        predicted, truth = np.hstack(numbers)
        error["nrmse"] = _compute_nrmse(np.mean((predicted - truth) ** 2), truth)
    if categories := [pairs[c.position] for c in imputed if not c.is_number]:
        predicted, truth = np.hstack(categories)
        error["pfc"] = np.mean(predicted != truth)
    return pd.Series(error)


def _build_oob_table(job: Job, errors: Floats) -> pd.DataFrame:
    """Tabulate the error by column, since large-scale columns dominate missForest's total."""
    imputed = get_true_indices(job.wanted.any(axis=0))
    table, errors = job.table.take(imputed), errors[imputed]
    is_number, scaler = [column.is_number for column in table.columns], Scaler.from_table(table)
    metrics = {
        "mse": np.where(is_number, errors, np.nan),
        "nrmse": np.where(scaler.varies, np.sqrt(errors) / scaler.scale, np.nan),
        "pfc": np.where(is_number, np.nan, errors),
    }
    return pd.DataFrame(metrics, make_object_index(job.table.labels(imputed)))
