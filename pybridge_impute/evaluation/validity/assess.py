"""The bias, coverage and standard error of an imputer on one design, and the verdict on them."""

import warnings
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ...core.estimator import Imputer
from ...core.result import Imputation
from ...data.arrays import Floats
from ...errors import DataError, ImputationWarning
from ...inference.rules import apply_rubin_rules
from ..runner.repeat import repeat
from .designs import Design, Sample
from .reference import draw_reference_imputations

MAX_RELATIVE_BIAS = 0.05
MIN_COVERAGE, MAX_COVERAGE = 0.92, 0.98
MAX_STD_ERROR_RATIO = 1.2
# A criterion fails only if it is missed by this many Monte Carlo standard errors.
_MONTE_CARLO_MARGIN = 2
_MIN_REFERENCE_REPEATS = 20


@dataclass(frozen=True)
class Assessment:
    """An imputer's operating characteristics on one design.

    Attributes
    ----------
    design : Design
    repeats : int
    refused : float
        The fraction of tables that gave a `DataError` or a note of severity "error". The other
        statistics are for the remaining tables.
    bias, coverage, std_error_ratio : float
        The mean difference from the complete-data estimate, relative to the true value; the
        coverage of the 95% interval; and the mean standard error over that of the true model.
    failures : tuple of str
        The criteria that are missed by more than Monte Carlo error.
    refusal : str
        The cause of the first refusal, if any.
    """

    design: Design
    repeats: int
    refused: float
    bias: float
    coverage: float
    std_error_ratio: float
    failures: tuple[str, ...]
    refusal: str = ""

    def to_row(self) -> dict[str, Any]:
        """Return the design's factors and the statistics, as a row of the result table."""
        row = asdict(self)
        del row["refusal"]
        factors: dict[str, Any] = row.pop("design")
        return factors | row | {"failures": ", ".join(self.failures)}


def _compute_mean_error(values: pd.Series[float]) -> float:
    """Return the Monte Carlo standard error of the mean of `values`."""
    return float(values.std() / np.sqrt(values.count()))


def assess_design(
    imputer: Imputer, design: Design, repeats: int, seed: int, n_jobs: int | None = None
) -> Assessment:
    """Simulate `repeats` tables of a design, impute each, and pool its analysis."""
    task = partial(_run_repeat, imputer, design)
    results = pd.DataFrame(repeat(task, repeats, random_state=seed, n_jobs=n_jobs, progress=False))
    is_refused = results["refusal"] != ""
    refusal = next(iter(results["refusal"][is_refused]), "")
    refused, results = float(is_refused.mean()), results[~is_refused]
    if len(results) < repeats / 2:
        return Assessment(design, repeats, refused, np.nan, np.nan, np.nan, ("refused",), refusal)

    # A mean standard error is precise long before a coverage is, so it needs fewer tables.
    reference_repeats = max(repeats // 5, _MIN_REFERENCE_REPEATS)
    reference = _simulate_reference(
        design, int(results["m"].max()), reference_repeats, seed, n_jobs
    )
    errors, std_errors = results["error"] / abs(design.true_value), results["std_error"]
    bias, coverage = errors.mean(), results["is_covered"].mean()
    ratio = std_errors.mean() / reference.mean()
    relative_errors = [_compute_mean_error(x) / x.mean() for x in (std_errors, reference)]
    ratio_error = ratio * np.linalg.norm(relative_errors)

    def compute_margin(rate: float) -> float:
        return float(_MONTE_CARLO_MARGIN * np.sqrt(rate * (1 - rate) / len(results)))

    is_met = {
        "refused": refused <= 0.1 + compute_margin(0.1),
        "bias": abs(bias) <= MAX_RELATIVE_BIAS + _MONTE_CARLO_MARGIN * _compute_mean_error(errors),
        "coverage": MIN_COVERAGE - compute_margin(MIN_COVERAGE)
        <= coverage
        <= MAX_COVERAGE + compute_margin(MAX_COVERAGE),
        "std_error": ratio <= MAX_STD_ERROR_RATIO + _MONTE_CARLO_MARGIN * ratio_error,
    }
    failures = tuple(name for name, value in is_met.items() if not value)
    return Assessment(design, repeats, refused, bias, coverage, ratio, failures, refusal)


@cache
def _simulate_reference(
    design: Design, m: int, repeats: int, seed: int, n_jobs: int | None
) -> pd.Series[float]:
    """Return the standard errors of imputation under the true model, for `repeats` tables."""
    task = partial(_run_reference_repeat, design, m)
    return pd.Series(repeat(task, repeats, random_state=seed, n_jobs=n_jobs, progress=False))


def _run_reference_repeat(design: Design, m: int, seed: int) -> float:
    sample = design.simulate(seed)
    completed = islice(draw_reference_imputations(design, sample, seed), m)
    return _pool_estimand(design, sample, [*completed])[1]


def _run_repeat(imputer: Imputer, design: Design, seed: int) -> dict[str, Any]:
    sample = design.simulate(seed)
    try:
        with warnings.catch_warnings(action="ignore", category=ImputationWarning):
            seeded = imputer.with_parameters(analysis=design.formula, random_state=seed)
            imputation = seeded.impute(sample.table)
    except DataError as error:
        return {"refusal": repr(error)}
    completed = _extract_completed_columns(imputation, sample)
    errors = [note for note in imputation.notes if note.severity == "error" and "x" in note.columns]
    if errors and not imputation.verbatim:
        return {"refusal": str(errors[0])}
    if np.isnan(completed).any():
        return {"refusal": "Column 'x' still has missing values."}
    estimate, std_error, df = _pool_estimand(design, sample, [*completed])
    return {
        "refusal": "",
        "m": imputation.m,
        "error": estimate - design.fit_analysis(sample, sample.x).coefficients[-1],
        "std_error": std_error,
        "is_covered": bool(abs(estimate - design.true_value) <= stdtrit(df, 0.975) * std_error),
    }


def _extract_completed_columns(imputation: Imputation, sample: Sample) -> Floats:
    """Return the values or codes of the incomplete column, a row for each imputation."""
    completed = np.tile(np.where(sample.is_missing, np.nan, sample.x), (imputation.m, 1))
    if cells := imputation.cells.get(sample.table.columns.tolist().index("x")):
        completed[:, cells.rows] = cells.values
    return completed


def _pool_estimand(design: Design, sample: Sample, completed: list[Floats]) -> tuple[float, ...]:
    """Return the estimate, its standard error and its degrees of freedom."""
    fits = [design.fit_analysis(sample, x) for x in completed]
    estimates = np.array([fit.coefficients[-1:] for fit in fits])
    variances = np.array([fit.covariance[-1, -1:] for fit in fits])
    if len(fits) == 1:
        return estimates.item(), variances.item() ** 0.5, fits[0].dfcom
    estimate, variance, df = apply_rubin_rules(estimates, variances, fits[0].dfcom)[
        ["estimate", "t", "df"]
    ].to_numpy()[0]
    return float(estimate), float(variance**0.5), float(df)
