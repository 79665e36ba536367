"""`cross_check`: a sequential test of whether two imputers give the same results."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.checks import add_keyword_suggestions, check_count, check_number
from ...common.formatting import format_list
from ...common.notes import HasNotes, Note, as_note, prefix_note
from ...common.provenance import build_provenance
from ...data.arrays import Floats
from ...data.decode import decode_values, make_object_index
from ...data.frames import as_frame
from ...errors import DataError, LimitError
from ...native.stream import RStream, Seed
from ..runner.run import generate_task_seeds, resolve_run_seed
from .equivalence import (
    CATEGORY_FLOOR,
    MEASURES,
    NUMBER_FLOOR,
    Interval,
    Thresholds,
    Verdict,
    combine_tests,
    compare_parameter_draws,
    run_column_tests,
)
from .parameter_draw import create_masked_trial
from .runs import IncompleteColumn, Side, Trial, find_incomplete_columns

MAX_VALUES = 200_000_000  # Imputed values, or their dummies, that are in memory at once.
_MIN_SHARED_SEEDS, _MIN_STAGE_SEEDS, _MAX_REPORTED_CELLS, _MAX_REPORTED_NOTES = 3, 20, 10, 10
# A few draws of a category can agree by chance, so a table with few missing values gets more seeds.
_MIN_SHARED_CELLS = 100

Draws = list[tuple[Floats, Floats]]


@dataclass(frozen=True, eq=False, repr=False)
class CrossCheck(HasNotes):
    """The result of `cross_check`. It is plain data, and can be pickled.

    Attributes
    ----------
    verdict : {"identical", "equivalent", "different", "inconclusive"}
    finding : str
        The verdict and its evidence, in a paragraph.
    columns : DataFrame
        For each column compared: its verdict, its missing values (``gaps``), how many of them
        differed under a shared seed, and the estimates of the five measures.
    tests : DataFrame
        For each column and measure: the estimate, its confidence bounds and the allowed range.
    differences : DataFrame
        The first cells that differed under a shared seed.
    n_seeds : int
        The number of runs of each imputer on which the verdict is based.
    notes : list of Note
    provenance : dict
        The options, seed and versions, and under ``"a"`` and ``"b"`` those of each imputer.
    """

    verdict: Verdict
    finding: str
    columns: pd.DataFrame
    tests: pd.DataFrame
    differences: pd.DataFrame
    n_seeds: int
    notes: list[Note]
    provenance: dict[str, Any]

    def __repr__(self) -> str:
        summary = self.columns.dropna(axis=1, how="all")
        parts = [
            f"Cross-check: {self.verdict}",
            self.finding,
            summary.to_string(float_format="{:.2f}".format, na_rep="", max_rows=60),
        ]
        if len(self.differences):
            cells = self.differences.head(5).to_string(index=False)
            parts.append(f"First cells that differ under the same seed:\n{cells}")
        if self.notes:
            parts.append("\n".join(f"- {note}" for note in self.notes))
        return "\n\n".join(parts)


class _ColumnVerdict(NamedTuple):
    """The verdict on a column. `cause` explains a verdict that needed no statistical test."""

    verdict: Verdict
    cause: str = ""
    tests: tuple[Interval, ...] = ()


@dataclass
class _Evidence:
    n_seeds: int
    judgements: list[_ColumnVerdict]
    verdict: Verdict
    notes: list[str] = field(default_factory=list)


@add_keyword_suggestions
def cross_check(
    data: Any,
    a: object,
    b: object,
    *,
    random_state: Seed = None,
    n_seeds: int = 160,
    margin: float = 0.25,
    tolerance: float = 1e-8,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> CrossCheck:
    """Test whether imputer `b` reproduces the results of the reference `a` on a table.

    Both first run with a few shared seeds. If every cell agrees they are "identical". If not, they
    run with independent seeds until they are shown to be within the margin in every column
    ("equivalent") or beyond it in one ("different"), or the seeds run out ("inconclusive").

    Parameters
    ----------
    data : DataFrame or array of shape (n_rows, n_columns)
        A table with missing values.
    a, b : str, estimator or function
        Anything that `make_imputer` takes. Their own seeds are replaced.
    random_state : int, optional
        The source of all the seeds. With none, one is drawn and recorded.
    n_seeds : int, default 160
        The maximum runs of each imputer. The test may stop after an eighth, a quarter or half.
    margin : float, default 0.25
        The maximum distance between the imputers' expected values for a cell, in units of the
        reference's seed-to-seed spread. It also sets the margins for the mean and for the spreads.
    tolerance : float, default 1e-8
        Numbers are the same if they differ by at most this many standard deviations of the column.
    n_jobs : int, optional
        Workers, or -1 for every core. The result does not depend on it.
    progress : bool, optional
        Whether to show a bar. By default, only in a terminal or notebook.

    Returns
    -------
    CrossCheck

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> pbi.cross_check(air, pbi.Mice(), pbi.Mice(engine="python"), random_state=1).verdict
    'identical'
    """
    check_count("n_seeds", n_seeds, low=10, high=100_000)
    check_number("margin", margin, 0.001, 10)
    check_number("tolerance", tolerance, 0, 1)
    frame, sides, seed = (
        as_frame(data),
        (Side.from_method("a", a), Side.from_method("b", b)),
        resolve_run_seed(random_state),
    )
    columns = find_incomplete_columns(frame, sides[0].imputer.categorical)
    if not columns:
        raise DataError("The table has no missing values to compare. Use ampute first.")
    trial = Trial(frame, columns, sides, n_jobs, progress)
    seeds = generate_task_seeds(seed, 3 * n_seeds)

    shared_seeds, draws = _run_shared_seeds(trial, seeds[::3], tolerance)
    difference_masks = [
        c.find_differences(*_truncate_to_common_m(*pair), tolerance)
        for c, pair in zip(trial.columns, draws, strict=True)
    ]
    if any(mask.any() for mask in difference_masks):
        evidence = _test_equivalence(trial, seeds[1::3], seeds[2::3], draws, margin, tolerance)
    else:
        evidence = _Evidence(
            len(shared_seeds), [_ColumnVerdict("identical")] * len(draws), "identical"
        )
    if (m := [x.shape[1] for x in draws[0]])[0] != m[1]:
        evidence.notes.append(
            f"a gives {m[0]} imputation(s) and b {m[1]}. Only the first {min(m)} can be compared "
            "cell for cell."
        )
    if unfilled := [
        c.column.label for c in columns if not any(c is other for other in trial.columns)
    ]:
        evidence.notes.append(f"Neither imputer fills {format_list(unfilled)}.")

    options = {"a": sides[0].label, "b": sides[1].label, "n_seeds": n_seeds, "margin": margin}
    record = build_provenance(
        "cross_check", options | {"tolerance": tolerance}, RStream(seed).record()
    )
    return CrossCheck(
        verdict=evidence.verdict,
        finding=_format_finding(trial, evidence, margin, tolerance),
        columns=_build_column_table(trial.columns, evidence.judgements, difference_masks),
        tests=pd.DataFrame(
            [
                (c.column.label, *test)
                for c, judgement in zip(trial.columns, evidence.judgements, strict=True)
                for test in judgement.tests
            ],
            columns=["column", *Interval._fields],
        ),
        differences=_list_first_differences(trial, shared_seeds, draws, difference_masks),
        n_seeds=evidence.n_seeds,
        notes=[as_note(text, "cross_check_scope") for text in evidence.notes]
        + [
            prefix_note(f"{side.name}: ", note)
            for side in sides
            for note in list(side.notes)[:_MAX_REPORTED_NOTES]
        ],
        provenance=record | {side.name: side.provenance for side in sides},
    )


def _run_shared_seeds(trial: Trial, seeds: list[int], tolerance: float) -> tuple[list[int], Draws]:
    """Run both imputers with the same seeds, and drop the columns that neither fills."""
    initial_seeds = seeds[:_MIN_SHARED_SEEDS]
    draws = trial.run(initial_seeds, initial_seeds)
    filled = [~(np.isnan(a).all(axis=(0, 1)) & np.isnan(b).all(axis=(0, 1))) for a, b in draws]
    if not (filled_count := sum(int(mask.sum()) for mask in filled)):
        raise DataError("Neither imputer fills any missing value, so there is nothing to compare.")
    filled_indices = [j for j, mask in enumerate(filled) if mask.any()]
    trial.columns, draws = (
        [trial.columns[j] for j in filled_indices],
        [draws[j] for j in filled_indices],
    )
    pairs = zip(trial.columns, draws, strict=True)
    extra_seeds = seeds[_MIN_SHARED_SEEDS : ceil(_MIN_SHARED_CELLS / filled_count)]
    if not extra_seeds or any(
        c.find_differences(*_truncate_to_common_m(*pair), tolerance).any() for c, pair in pairs
    ):
        return initial_seeds, draws
    return initial_seeds + extra_seeds, _concatenate_draws(
        draws, trial.run(extra_seeds, extra_seeds)
    )


def _truncate_to_common_m(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    return a[:, : b.shape[1]], b[:, : a.shape[1]]


def _concatenate_draws(earlier: Draws, later: Draws) -> Draws:
    pairs = zip(earlier, later, strict=True)
    return [(np.concatenate([a, c]), np.concatenate([b, d])) for (a, b), (c, d) in pairs]


def _test_equivalence(
    trial: Trial,
    seeds_a: list[int],
    seeds_b: list[int],
    sample: Draws,
    margin: float,
    tolerance: float,
) -> _Evidence:
    """Run batches of independent seeds until there is a verdict or the seeds are exhausted."""
    max_seed_count = len(seeds_a)
    planned_seed_counts = sorted(
        {
            max(max_seed_count // divisor, min(_MIN_STAGE_SEEDS, max_seed_count))
            for divisor in (8, 4, 2, 1)
        }
    )
    sizes = [a[0].size + b[0].size for a, b in sample]
    max_dummy_count = max(
        size * len(c.column.levels) for size, c in zip(sizes, trial.columns, strict=True)
    )
    seed_counts = [
        seed_count
        for seed_count in planned_seed_counts
        if seed_count * max(sum(sizes), max_dummy_count) <= MAX_VALUES
    ]
    if not seed_counts:
        raise LimitError(
            "The imputers are not identical, and the table has too many missing values or "
            f"categories for the equivalence test, which holds at most {MAX_VALUES:,} values. Pass "
            "a sample of rows."
        )
    thresholds = Thresholds(margin, len(seed_counts), len(trial.columns))
    draws, completed_count = [(a[:0], b[:0]) for a, b in sample], 0
    for seed_count in seed_counts:
        draws, completed_count = (
            _concatenate_draws(
                draws,
                trial.run(seeds_a[completed_count:seed_count], seeds_b[completed_count:seed_count]),
            ),
            seed_count,
        )
        pairs = zip(trial.columns, draws, strict=True)
        judgements = [_test_column(c, a, b, thresholds, tolerance) for c, (a, b) in pairs]
        if (
            verdict := combine_tests(judgement.verdict for judgement in judgements)
        ) != "inconclusive":
            break
    notes = []
    if verdict == "inconclusive" and completed_count < max_seed_count:
        notes.append("More seeds would not fit in memory. Pass a sample of the rows.")
    if verdict != "different" and (indices := [j for j, x in enumerate(judgements) if x.tests]):
        masked = create_masked_trial(trial, [trial.columns[j] for j in indices], seeds_a[0])
        thresholds = replace(thresholds, looks=len(planned_seed_counts))
        results = _test_parameter_draws(masked, seeds_a, seeds_b, planned_seed_counts, thresholds)
        for j, result in zip(indices, results, strict=True):
            combined = combine_tests(x.verdict for x in (judgements[j], result))
            judgements[j] = _ColumnVerdict(
                combined, result.cause, judgements[j].tests + result.tests
            )
        verdict = combine_tests(judgement.verdict for judgement in judgements)
    return _Evidence(completed_count, judgements, verdict, notes)


def _test_parameter_draws(
    trial: Trial,
    seeds_a: list[int],
    seeds_b: list[int],
    seed_counts: list[int],
    thresholds: Thresholds,
) -> list[_ColumnVerdict]:
    """Run a trial from `create_masked_trial` until there is a verdict on the parameter draw."""
    untested = "the parameter draw could not be tested with two thirds of the values hidden"

    def test_masked_column(target: IncompleteColumn, a: Floats, b: Floats) -> _ColumnVerdict:
        if np.isnan(a).any() or np.isnan(b).any():
            return _ColumnVerdict("inconclusive", f"{untested}, as they were left missing")
        a, b, is_number = a / target.spread, b / target.spread, target.column.is_number
        test = compare_parameter_draws(a, b, len(target.rows), is_number, thresholds)
        return _ColumnVerdict(test.verdict, tests=(test,))

    draws: Draws = []
    for start, stop in pairwise([0, *seed_counts]):
        try:
            batch = trial.run(seeds_a[start:stop], seeds_b[start:stop])
        except DataError as error:
            cause = f"{untested}: {str(error).rstrip('.')}"
            return [_ColumnVerdict("inconclusive", cause)] * len(trial.columns)
        draws = _concatenate_draws(draws, batch) if draws else batch
        judgements = [
            test_masked_column(c, *pair) for c, pair in zip(trial.columns, draws, strict=True)
        ]
        if combine_tests(judgement.verdict for judgement in judgements) != "inconclusive":
            break
    return judgements


def _test_column(
    target: IncompleteColumn, a: Floats, b: Floats, thresholds: Thresholds, tolerance: float
) -> _ColumnVerdict:
    missing_rate_a, missing_rate_b = np.isnan(a).mean(axis=(0, 1)), np.isnan(b).mean(axis=(0, 1))
    if (np.abs(missing_rate_a - missing_rate_b) == 1).any():
        return _ColumnVerdict(
            "different",
            "one imputer fills a cell that the other leaves missing or gives an unknown category",
        )
    if not any(target.find_differences(x, x[0, 0], tolerance).any() for x in (a, b)):
        if count := int(target.find_differences(a[0, 0], b[0, 0], tolerance).sum()):
            cause = f"neither varies with the seed, and {count:,} of {a.shape[2]:,} cells differ"
            return _ColumnVerdict("different", cause)
        return _ColumnVerdict("identical")
    if (missing_rate_a % 1).any() or (missing_rate_b % 1).any():
        return _ColumnVerdict("inconclusive", "some cells are filled in some runs only")
    a, b = a[:, :, missing_rate_a == 0, np.newaxis], b[:, :, missing_rate_a == 0, np.newaxis]
    if target.column.is_number:
        a, b = a / target.spread, b / target.spread
    else:
        used = np.union1d(a, b)
        a, b = (a == used) / target.spread, (b == used) / target.spread
    tests = run_column_tests(a, b, target.column.is_number, thresholds)
    return _ColumnVerdict(combine_tests(test.verdict for test in tests), tests=tuple(tests))


def _format_finding(trial: Trial, evidence: _Evidence, margin: float, tolerance: float) -> str:
    a, b = (side.label for side in trial.sides)
    pair, seeds = f"{b} (b) and the reference {a} (a)", evidence.n_seeds
    if evidence.verdict == "identical":
        return (
            f"{pair} are identical on this table: all {sum(len(c.rows) for c in trial.columns):,} "
            f"cells came out the same under each of {seeds} seeds, to within {tolerance:g} "
            "standard deviations of their column."
        )
    if evidence.verdict == "equivalent":
        return (
            f"{pair} are equivalent on this table. Their cells differ under the same seed, but "
            f"over {seeds} seeds each, with 95% confidence in every column, their typical values "
            f"for a cell are within {margin:g} of the reference's seed-to-seed spread, and the "
            "mean of the imputed cells and all spreads are within their margins. A cell's spread "
            f"includes a floor of {NUMBER_FLOOR:g} standard deviations of its column, or "
            f"{CATEGORY_FLOOR:g} for categories."
        )
    matching_columns = [
        (c.column.label, judgement)
        for c, judgement in zip(trial.columns, evidence.judgements, strict=True)
        if judgement.verdict == evidence.verdict
    ]
    label, first = matching_columns[0]
    cause = first.cause or next(
        _format_interval(t) for t in first.tests if t.verdict == first.verdict
    )
    scope = f"in {format_list(name for name, _ in matching_columns)}, over {seeds} seeds each"
    if evidence.verdict == "different":
        return f"{pair} differ {scope}. In {label!r}, {cause}."
    return (
        f"{pair} could be shown neither to agree nor to differ {scope}. In {label!r}, {cause}. "
        "More seeds or missing values would help, unless the truth is close to the margin."
    )


def _format_interval(test: Interval) -> str:
    unit = "(b over a)" if test.allowed_low else "times the reference's seed-to-seed spread"
    return (
        f"{MEASURES[test.measure]} is {test.estimate:.2f} {unit}, with bounds {test.low:.2f} to "
        f"{test.high:.2f}, where {test.allowed_low:.2g} to {test.allowed_high:.3g} is allowed"
    )


def _build_column_table(
    columns: list[IncompleteColumn], judgements: list[_ColumnVerdict], difference_masks: list[Any]
) -> pd.DataFrame:
    rows = [
        {"verdict": judgement.verdict, "gaps": len(c.rows), "differing": mask.any((0, 1)).sum()}
        | dict.fromkeys(MEASURES, np.nan)
        | {test.measure: test.estimate for test in judgement.tests}
        for c, judgement, mask in zip(columns, judgements, difference_masks, strict=True)
    ]
    return pd.DataFrame(rows, make_object_index(c.column.label for c in columns))


def _list_first_differences(
    trial: Trial, seeds: list[int], draws: Draws, difference_masks: list[Any]
) -> pd.DataFrame:
    cell_indices = [
        (seed, draw, j, cell)
        for j, mask in enumerate(difference_masks)
        for seed, draw, cell in np.argwhere(mask)[:_MAX_REPORTED_CELLS].tolist()
    ]
    rows = []
    for seed, draw, j, cell in sorted(cell_indices)[:_MAX_REPORTED_CELLS]:
        column, missing_rows, _ = trial.columns[j]
        values = decode_values(np.array([x[seed, draw, cell] for x in draws[j]]), column)
        rows.append(
            (seeds[seed], draw, trial.frame.index[missing_rows[cell]], column.label, *values)
        )
    return pd.DataFrame(rows, columns=["seed", "imputation", "row", "column", "a", "b"])
