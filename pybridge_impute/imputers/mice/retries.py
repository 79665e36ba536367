"""Retries for problems that appear only during a run. Each retry starts from the same seed."""

import math
import re
from collections.abc import Callable

import numpy as np

from ...common import progress
from ...common.notes import Note
from ...core.r_imputers import TwoEngineImputer
from ...core.task import Job
from ...data.arrays import Floats, get_true_indices
from ...data.design import build_design_matrix
from ...errors import DataError, RError
from ...formula.evaluator import Evaluator, describe_unsupported_call
from ...formula.model_matrix import build_term_blocks
from ...native.mice.redundancy import select_independent, select_like_remove_lindep
from ...native.mice.spec import Settings, SingularError
from ...native.stream import RStream
from .adjustments import complete_values
from .diagnostics import MiceRun
from .engines import run_mice
from .formulas import formula_terms
from .repairs.draws import is_default_matching
from .spec import MiceSpec

UNMIXED_CODE = "chains_not_mixed"

# The errors of R's solve() and chol(), which have no class of their own.
_R_SINGULAR = re.compile("singular|not positive")
# The largest acceptable attenuation of a column's associations by the random starting values.
_MAX_ATTENUATION = 0.03
_MIN_Z_SCORE = 4
# A smaller maxit is taken as deliberate.
_MIN_CHECKED_ITERATIONS, _MAX_ITERATIONS = 5, 100


def run_with_retries(
    imputer: TwoEngineImputer, job: Job, spec: MiceSpec, m: int, maxit: int, stream: RStream
) -> tuple[MiceRun, int]:
    """Run mice, and rerun it if its predictor screening fails or the chains have not mixed.

    Returns the final run and its number of iterations.
    """

    def run_spec(spec: MiceSpec, maxit: int = maxit) -> MiceRun:
        return run_mice(imputer, job, spec, m, maxit, stream)

    try:
        spec, run = _run_with_rank_retry(job, spec, run_spec)
    except (DataError, RError) as error:
        if (
            job.notes.verbatim
            or not _is_singular(error)
            or not (columns := _list_matrix_inverting_columns(spec))
        ):
            raise
        spec = spec.with_corrected(dict.fromkeys(columns, 1))
        run = run_spec(spec)
        job.notes.repair(
            "mice would fail on a singular matrix, as it does when predictors are nearly "
            "collinear or separate two categories.",
            f"The draws of {job.names(columns)} were fitted to bootstrap samples, which needs no "
            "inverse of that matrix.",
            code="singular_regression",
            columns=job.table.labels(columns),
            severity="info",
        )
    if not needs_mixing_check(job, spec, maxit):
        return run, maxit
    with progress.mute_progress():
        start = run_spec(spec, 0)
    if dependence := _measure_start_dependence(run, start):
        # The correlation with the starting values decays geometrically.
        factor = max(
            math.log(_MAX_ATTENUATION / 3 / fraction) / math.log(min(correlation, 0.999))
            for correlation, fraction in dependence.values()
        )
        if (required := math.ceil(maxit * factor)) <= _MAX_ITERATIONS:
            job.notes.repair(
                f"After {maxit} iterations the draws of {job.names(dependence)} still depended on "
                "their random starting values.",
                f"The chains ran for {required} iterations.",
                code="more_iterations",
                columns=job.table.labels(dependence),
                severity="info",
            )
            run, maxit = run_spec(spec, required), required
        check_mixing(job, run, start)
    return run, maxit


def needs_mixing_check(job: Job, spec: MiceSpec, maxit: int) -> bool:
    """Return whether enough rows have several missing values for starting values to persist."""
    joint_fraction = (spec.table.missing[:, spec.modelled()].sum(axis=1) > 1).mean()
    is_checked = maxit >= _MIN_CHECKED_ITERATIONS and not job.notes.verbatim
    return is_checked and bool(joint_fraction > _MAX_ATTENUATION)


def check_mixing(job: Job, run: MiceRun, start: MiceRun) -> None:
    """Add a note of severity "error" if the draws of `run` depend on the values in `start`."""
    if dependence := _measure_start_dependence(run, start):
        problem = (
            f"The chains of {job.names(dependence)} have not mixed: their draws still depend on "
            "the random starting values, which biases estimates toward zero. That happens when "
            "columns that nearly determine each other are missing in the same rows."
        )
        remedy = (
            "Drop the redundant column or name it in not_predictors, specify a passive formula "
            "for it in method, or raise maxit."
        )
        labels = job.table.labels(dependence)
        job.notes.add(Note(f"{problem} {remedy}", UNMIXED_CODE, "error", labels, problem=problem))


def _measure_start_dependence(run: MiceRun, start: MiceRun) -> dict[int, tuple[float, float]]:
    """Find the columns whose draws correlate with the starting values in the same rows.

    Starting values are independent of the data, so any such correlation is a failure to mix.
    Returns each column's correlation, and the fraction of rows on which it was measured.
    """
    spec = run.spec
    columns = [j for j in spec.modelled() if j in run.cells and j in start.cells]
    is_drawn = spec.where & spec.table.missing
    is_drawn &= (is_drawn[:, columns].sum(axis=1) > 1)[:, np.newaxis]

    def compute_correlation(j: int, k: int) -> tuple[float, float] | None:
        rows = is_drawn[:, j] & is_drawn[:, k]
        if (fraction := float(rows.mean())) <= _MAX_ATTENUATION:
            return None
        final = run.cells[j][:, rows[spec.where[:, j]]].ravel()
        initial = start.cells[k][:, rows[spec.where[:, k]]].ravel()
        if not (np.ptp(final) > 0 and np.ptp(initial) > 0):
            return None
        correlation = abs(float(np.corrcoef(final, initial)[0, 1]))
        is_significant = correlation * math.sqrt(final.size) > _MIN_Z_SCORE
        is_large = correlation * fraction > _MAX_ATTENUATION
        return (correlation, fraction) if is_significant and is_large else None

    dependence = {k: result for k in columns if (result := compute_correlation(k, k))}
    sources = list(dependence)
    for j in columns:
        if j not in dependence and (
            result := next(filter(None, (compute_correlation(j, k) for k in sources)), None)
        ):
            dependence[j] = result
    return dict(sorted(dependence.items()))


def _is_singular(error: DataError | RError) -> bool:
    """Return whether an engine failed on a singular matrix."""
    return isinstance(error.__context__, SingularError) or (
        isinstance(error, RError) and bool(_R_SINGULAR.search(str(error)))
    )


def _list_matrix_inverting_columns(spec: MiceSpec) -> list[int]:
    """Return the columns whose draws invert a matrix, and have a corrected form that does not."""
    columns = [j for j in spec.modelled() if j not in spec.corrected]
    return [j for j in columns if spec.methods[j] == "logreg" or is_default_matching(spec, j)]


def _run_with_rank_retry(
    job: Job, spec: MiceSpec, run: Callable[[MiceSpec], MiceRun]
) -> tuple[MiceSpec, MiceRun]:
    """Run mice, and rerun with `full_rank` if its screening of redundant predictors failed."""
    if spec.full_rank:
        return spec, run(spec)

    def record_repair() -> bool:
        return job.notes.repair(
            "Several predictors are determined by others, as nested categories are, and mice "
            "would drop the wrong ones or fail on a singular matrix.",
            "Only the redundant ones were dropped.",
            code="redundant_predictors",
            severity="warning" if job.notes.verbatim else "info",
        )

    repaired = spec.with_full_rank()
    try:
        first_run = run(spec)
    except (DataError, RError) as error:
        if job.notes.verbatim or not _is_singular(error):
            raise
        record_repair()
        return repaired, run(repaired)
    is_wrong = _has_screening_error(job, first_run.spec, first_run)
    if not (is_wrong or first_run.ridge_columns):
        return spec, first_run
    # A ridge penalty that persists with `full_rank` is not caused by the screening.
    if job.notes.verbatim:
        record_repair()
    elif (second_run := run(repaired)).ridge_columns < first_run.ridge_columns or is_wrong:
        record_repair()
        return repaired, second_run
    return spec, first_run


def _has_screening_error(job: Job, spec: MiceSpec, result: MiceRun) -> bool:
    """Return whether mice's screening loses information, judged on the first imputation."""
    table, eps = spec.table, spec.options.get("eps", Settings.eps)
    logged = {event.column for event in result.events}
    targets = [j for j in spec.modelled() if str(table.columns[j].label) in logged]
    if not targets or not eps:
        return False
    values = complete_values(spec, result.cells, 0)
    for j in targets:
        x = _build_design(job, spec, j, values)
        x = x[~table.missing[:, j] & np.isfinite(x).all(axis=1)]
        if len(x) > 1 and (varies := x.var(axis=0, ddof=1) > eps).sum() > 2:
            correlation = np.atleast_2d(np.corrcoef(x[:, varies].T))
            if _is_screening_lossy(correlation, eps, spec.behavior.revised_screening):
                return True
    return False


def _build_design(job: Job, spec: MiceSpec, target: int, values: Floats) -> Floats:
    predictors = get_true_indices(spec.predictors[target])
    if target in spec.formulas:
        terms = formula_terms(job, spec, target, predictors)
        if terms and not describe_unsupported_call(*(part for term in terms for part in term)):
            return np.hstack(
                build_term_blocks(terms, spec.table.columns, Evaluator(values), values)
            )
    return build_design_matrix(spec.table.with_values(values), predictors)


def _is_screening_lossy(correlation: Floats, eps: float, is_revised: bool) -> bool:
    kept = select_like_remove_lindep(correlation, eps, is_revised)
    order = np.concatenate([kept, np.setdiff1d(range(len(correlation)), kept)])
    return bool(select_independent(correlation[np.ix_(order, order)], 0.01).max() >= len(kept))
