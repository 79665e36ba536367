"""The report on a table's missing values."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from .. import diagnostics, plots
from ..common.checks import add_keyword_suggestions
from ..common.formatting import format_count
from ..common.notes import Note, capture_notes, report_omission
from ..common.provenance import build_provenance
from ..data.arrays import Mask
from ..data.encode import get_content_type, to_floats
from ..data.missing_codes import find_suspected_codes, format_findings
from ..diagnostics.little import IterationLimitError, run_mcar_test
from ..diagnostics.patterns import Patterns, find_patterns, get_frame_and_mask
from ..errors import DataError, RPackageError, SetupError
from ..plots.formatting import format_number, format_percent
from ..plots.missingness import NARROW, plot_missingness_map
from ..r.session import get_r_versions
from .builder import Report
from .formatting import ALPHA, format_p_clause, join_items

MAX_LISTED = 1_000
MAX_MCAR_TEST_COST = 2e9  # Little's test takes time proportional to patterns times columns squared.
MAX_MCAR_TEST_SECONDS = 2


@add_keyword_suggestions
def explore(data: object, *, title: str | None = None) -> Report:
    """Report where a table's values are missing, and whether they look completely random.

    Parameters
    ----------
    data : DataFrame or array
    title : str, optional

    Returns
    -------
    Report
        With naniar's plots, tables by column, row and pattern, and Little's test if it can be run.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> report = pbi.explore(pbi.load_dataset("airquality"))
    >>> report.tables["patterns"]["n_cases"].tolist()
    [111, 35, 5, 2]
    """
    frame, missing = get_frame_and_mask(data)
    try:
        r_versions, no_r_note = get_r_versions("naniar", "visdat", "mice"), ""
    except SetupError, RPackageError:
        r_versions = None
        no_r_note = (
            "R's plots are left out, as R is unavailable. `pybridge-impute doctor` gives the cause."
        )
    columns, patterns = diagnostics.miss_var_summary(frame), find_patterns(missing)
    columns.insert(0, "type", _get_column_types(frame, missing))
    finding, test, notes = _run_mcar_test(frame, patterns) if missing.any() else ("", None, [])
    codes = _describe_codes(frame)
    report = Report(
        title or "Missing data",
        [
            *codes,
            *_describe_missingness(missing, columns, patterns, has_codes=bool(codes)),
            finding,
        ],
        subtitle=f"{format_count(len(frame), 'row')} and {format_count(frame.shape[1], 'column')}",
    )
    report.section("Columns")
    if no_r_note:
        _add_figure(report.notes([no_r_note]), plot_missingness_map, frame)
    else:
        if missing.any():
            _add_figure(report, plots.vis_miss, frame, sort_miss=frame.shape[1] > NARROW)
            _add_figure(report, plots.gg_miss_var, frame)
        _add_figure(report, plots.vis_dat, frame)
    report.table("columns", columns, "Missing values in each column")
    if missing.any():
        _add_rows(report, frame, missing, has_r=not no_r_note)
        _add_patterns(report, frame, missing, patterns, has_r=not no_r_note)
    if test is not None:
        report.section(
            "Are values missing completely at random?",
            "Little's test compares means between patterns.",
        )
        report.table("mcar_test", test, "Little's test of missing completely at random")
        report.notes(notes)
    if columns["type"].isin(["numeric", "integer"]).sum() > 1:
        report.section(
            "Correlations",
            "The more strongly a column correlates with others, the better it can be imputed.",
        )
        _add_figure(report, plots.correlations, frame)
    return report.provenance(build_provenance("explore", {}, r_versions=r_versions))


def _add_figure(
    report: Report,
    plot: Callable[..., plots.Figure],
    frame: pd.DataFrame,
    caption: str | None = None,
    **options: bool,
) -> None:
    with report.attempt(f"The plot {plot.__name__}"):
        report.figure(plot(frame, **options), caption)


def _get_column_types(frame: pd.DataFrame, missing: Mask) -> list[str]:
    order = np.argsort(-missing.sum(axis=0), kind="stable")
    return [get_content_type(frame.iloc[:, j]) for j in order]


def _describe_codes(frame: pd.DataFrame) -> list[str]:
    """Return the finding on missing-value codes for which imputers refuse `frame`, if any."""
    findings = {}
    for label, series in frame.items():
        if get_content_type(series) in ("integer", "numeric"):
            values = to_floats(series)
            if codes := find_suspected_codes(values[~np.isnan(values)]):
                findings[label] = {code: int((values == code).sum()) for code in codes}
    if not findings:
        return []
    problem, remedy = format_findings(findings)
    return [f"{problem} This report counts them as observed, and imputers refuse them. {remedy}"]


def _describe_missingness(
    missing: Mask, columns: pd.DataFrame, patterns: Patterns, *, has_codes: bool
) -> list[str]:
    rows, total = len(missing), int(missing.sum())
    if has_codes and not total:
        return ["No other value is missing."]
    if not total:
        return [
            f"Nothing is missing: all {format_count(missing.size, 'cell')} hold a value. If a code "
            "such as 0 or -99 stands for a missing value, name it when the file is read."
        ]
    counts = columns["n_miss"][columns["n_miss"] > 0]
    top_columns = join_items(
        (f"{name} ({format_percent(n, rows)})" for name, n in counts.items()), 5
    )
    complete = int(patterns.counts[~patterns.masks.any(axis=1)].sum())
    empty = counts.index[counts == rows]
    unobserved = f" No value is observed in {join_items(empty)}." if len(empty) else ""
    return [
        f"{format_percent(total, missing.size)} of the cells are missing ({total:,} of "
        f"{missing.size:,}), in {len(counts):,} of {format_count(len(columns), 'column')}: "
        f"{top_columns}.{unobserved}",
        f"{complete:,} of the {rows:,} rows are complete, so dropping the others would lose "
        f"{format_percent(rows - complete, rows)}. The rows fall into "
        f"{format_count(len(patterns.counts), 'missing-data pattern')}.",
    ]


def _run_mcar_test(
    frame: pd.DataFrame, patterns: Patterns
) -> tuple[str, pd.DataFrame | None, list[Note]]:
    """Return the finding of Little's test, its table and its notes."""
    if len(patterns.counts) * frame.shape[1] ** 2 > MAX_MCAR_TEST_COST:
        skipped_message = "Little's test would take long on so many patterns. Run mcar_test for it."
        return skipped_message, None, []
    try:
        with capture_notes() as warning_notes:
            test = run_mcar_test(frame, max_seconds=MAX_MCAR_TEST_SECONDS)
    except IterationLimitError:
        return "Little's test converges slowly on this table. Run mcar_test for it.", None, []
    except DataError as error:  # It states which property of the table rules the test out.
        return f"Little's test could not be run. {error}", None, []
    except Exception as error:
        return report_omission("Little's test", error), None, []
    statistics = (
        f"chi-square {format_number(test.statistic, 1)}, df {test.df:,}, "
        f"{format_p_clause(test.p_value)}"
    )
    if test.reference == "permutation":
        statistics = f"{format_p_clause(test.p_value)} by permutation"
    verdict = (
        f"Values are unlikely to be missing completely at random (Little's test: {statistics}). "
        "The complete rows may not be representative, and an analysis of them alone may be biased."
        if test.p_value < ALPHA
        else "Little's test finds no evidence against values being missing completely at random "
        f"({statistics}). That does not prove that they are."
    )
    row = {k: [getattr(test, k)] for k in ("statistic", "df", "p_value", "patterns", "reference")}
    return " ".join([verdict, *warning_notes]), pd.DataFrame(row), test.notes


def _add_rows(report: Report, frame: pd.DataFrame, missing: Mask, *, has_r: bool) -> None:
    counts, rows = np.unique(missing.sum(axis=1), return_counts=True)
    table = pd.DataFrame(
        {"n_miss": counts, "n_cases": rows, "pct_cases": 100 * rows / len(missing)}
    )
    report.section("Rows")
    if has_r:
        _add_figure(report, plots.gg_miss_case, frame)
    report.table("rows", table, "Rows by their number of missing values")


def _add_patterns(
    report: Report, frame: pd.DataFrame, missing: Mask, patterns: Patterns, *, has_r: bool
) -> None:
    incomplete = np.flatnonzero(missing.any(axis=0))
    report.section("Patterns")
    if has_r and frame.shape[1] > 1:
        _add_figure(
            report,
            plots.md_pattern,
            frame,
            "Missing-data patterns: blue is observed and red is missing. On the left are the rows "
            "that have a pattern, on the right the columns that it lacks, and beneath each column "
            "its number of missing values",
        )
    if has_r and len(incomplete) > 1:
        _add_figure(report, plots.gg_miss_upset, frame)
    masks, rows = patterns.sort_by_count()
    masks, rows = masks[:MAX_LISTED], rows[:MAX_LISTED]
    missing_columns = [", ".join(map(str, frame.columns[mask])) or "(none)" for mask in masks]
    table = {"n_cases": rows, "pct_cases": 100 * rows / len(missing), "n_miss": masks.sum(axis=1)}
    caption = (
        "The patterns"
        if len(rows) == len(patterns.counts)
        else f"The first {MAX_LISTED:,} patterns"
    )
    table_with_names = pd.DataFrame(table | {"missing_columns": missing_columns})
    report.table("patterns", table_with_names, f"{caption}, most frequent first")
    if 1 < len(incomplete) <= MAX_LISTED:
        pair_counts = diagnostics.md_pairs(frame.iloc[:, incomplete]).mm
        labels = pair_counts.index.to_flat_index().rename("variable")
        pair_counts = pair_counts.set_axis(labels).set_axis(labels, axis=1)
        report.table("pairs", pair_counts, "Rows in which both of two columns are missing")
