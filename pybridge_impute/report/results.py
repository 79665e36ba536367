"""The reports on the results of `impute`, `cross_check`, `validate` and `bootstrap`."""

from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd

from .. import plots
from ..common.formatting import format_count
from ..core.result import Imputation
from ..diagnostics.chains import has_chains
from ..evaluation.crosscheck.check import CrossCheck
from ..evaluation.resampling.bootstrap import Bootstrap
from ..evaluation.resampling.validation import Validation
from ..plots.formatting import choose_decimals, format_number
from ..plots.imputed import find_imputed_numeric_columns
from .builder import Report
from .formatting import format_interval, join_items

# For the first metric of a validation: its name, and its value for an uninformative model.
_MAIN_METRICS = frozendict(
    auc=("an AUC", 0.5), c_index=("a C-index", 0.5), r_squared=("an R-squared", 0)
)
_METRIC_PHRASES = frozendict(
    brier="Brier score",
    rmse="root mean squared error",
    calibration_intercept="intercept, ideally 0,",
    observed_expected_ratio="observed/expected ratio, ideally 1,",
)


def build_cross_check_report(result: CrossCheck, title: str | None) -> Report:
    """Return the verdict, and the evidence column by column."""
    parameters, verdicts = result.provenance["parameters"], result.columns["verdict"].value_counts()
    verdict_counts = join_items(
        f"{verdict} in {columns:,}" for verdict, columns in verdicts.items()
    )
    findings = [result.finding]
    if len(verdicts) > 1:
        findings.append(f"Of {len(result.columns):,} columns, they are {verdict_counts}.")
    report = Report(
        title or f"Cross-check: {result.verdict}",
        findings,
        subtitle=f"a is {parameters['a']}; b "
        f"is {parameters['b']}; seed {result.provenance['seed']}",
    )
    columns = result.columns.dropna(axis=1, how="all").rename_axis("column")
    caption = "Each column's verdict, and how many imputed values differed under a shared seed"
    report.section("Columns").table("columns", columns, caption)
    if len(result.tests):
        report.section("Equivalence tests").figure(plots.agreement(result))
        report.table(
            "tests", result.tests, "Each measure, its bounds and the range that is allowed"
        )
    if len(result.differences):
        caption = "The first cells that differed under a shared seed"
        report.section("Cells").table("differences", result.differences, caption)
    return report.notes(result.notes).provenance(result.provenance)


def build_validation_report(result: Validation, title: str | None) -> Report:
    """Return the report on a model's expected performance on new rows."""
    parameters, summary = result.provenance["parameters"], result.summary()
    report = Report(
        title or f"Validation of a model for {parameters['outcome']}",
        [*_describe_performance(summary), _describe_failures(result)],
        subtitle=_format_subtitle(
            result, f"{parameters['classifier']} after {parameters['method']}"
        ),
    )
    kinds = ("corrected", "apparent", "out_of_bag", "harrell")
    ordered = summary[[kind + side for kind in kinds for side in ("", "_low", "_high")]]
    report.section("Performance").figure(plots.bootstrap(result))
    report.table(
        "summary",
        ordered,
        "Performance with 95% limits. Report the corrected estimates",
        decimals=3,
    )
    report.section("Calibration").figure(plots.calibration(result))
    quantity = "Risk" if "brier" in summary.index else "Mean outcome"
    report.table("calibration", result.calibration, f"{quantity} in each decile of the predictions")
    return _add_closing_sections(report, result)


def build_bootstrap_report(result: Bootstrap, title: str | None) -> Report:
    """Return the report on the coefficients, which names those whose interval excludes zero."""
    parameters, summary = result.provenance["parameters"], result.summary()
    significant = summary[(summary["conf_low"] > 0) | (summary["conf_high"] < 0)]
    terms = [
        f"{term} ({format_number(estimate, decimals)}, {format_interval(low, high, decimals)})"
        for term, estimate, low, high in significant[
            ["estimate", "conf_low", "conf_high"]
        ].itertuples()
        for decimals in [choose_decimals([estimate, high - low])]
    ]
    finding = (
        "With the imputation redone in every resample, the interval excludes zero for "
        f"{len(significant):,} of "
        f"{format_count(len(summary), 'term')}{f': {join_items(terms)}' if terms else ''}."
    )
    report = Report(
        title or "Coefficients by bootstrap-then-impute",
        [finding, _describe_failures(result)],
        subtitle=_format_subtitle(result, f"{parameters['analysis']} after {parameters['method']}"),
    )
    report.section("Coefficients").table("summary", summary, "Estimates with 95% limits")
    return _add_closing_sections(report.figure(plots.bootstrap(result)), result)


def _describe_performance(summary: pd.DataFrame) -> list[str]:
    rows: dict[Any, dict[Any, float]] = summary.to_dict("index")

    def format_corrected(metric: str) -> str:
        row = rows[metric]
        if pd.isna(row["corrected"]):
            return "undefined"
        limits = format_interval(row["corrected_low"], row["corrected_high"])
        return f"{format_number(row['corrected'], 3)} ({limits})"

    main, error, level, _ = summary.index
    name, chance = _MAIN_METRICS[main]
    slope = rows["calibration_slope"]
    chance_remark = (
        ""
        if rows[main]["corrected_low"] > chance
        else f" That is not clearly better than chance, {chance}."
    )
    predictions = "risks" if error == "brier" else "values"
    slope_remark = ""
    if slope["corrected_high"] < 1:
        slope_remark = f" A slope below 1 means that the predicted {predictions} are too extreme."
    elif slope["corrected_low"] > 1:
        slope_remark = f" A slope above 1 means that the predicted {predictions} are too moderate."
    apparent = format_number(rows[main]["apparent"], 3)
    return [
        f"On new rows like these, expect {name} of {format_corrected(main)}.{chance_remark} On "
        f"the rows that it was fitted to, the model scores {apparent}.",
        f"The corrected {_METRIC_PHRASES[error]} is {format_corrected(error)}. The calibration "
        f"slope, ideally 1, is {format_corrected('calibration_slope')}, and the "
        f"{_METRIC_PHRASES[level]} is {format_corrected(level)}.{slope_remark}",
    ]


def _format_subtitle(result: Validation | Bootstrap, procedure: str) -> str:
    resamples = format_count(result.provenance["parameters"]["resamples"], "resample")
    return f"{procedure}; {resamples}; seed {result.provenance['seed']}"


def _describe_failures(result: Validation | Bootstrap) -> str:
    total = result.provenance["parameters"]["resamples"]
    failed = len(result.failures)
    return f"{failed:,} of the {total:,} resamples failed, and are left out." if failed else ""


def _add_closing_sections(report: Report, result: Validation | Bootstrap) -> Report:
    report.section("Methods", result.methods).section("Resamples")
    if result.failures:
        failures = pd.Series(result.failures, name="message").rename_axis("resample")
        report.table("failures", failures, "Resamples that failed")
    if isinstance(result, Bootstrap):
        coefficients = result.resamples.rename_axis(columns="term")
        report.table("resamples", coefficients, "The coefficients of every resample")
    else:
        report.table("resamples", result.resamples, "The scores of every resample", decimals=3)
    return report.notes(result.notes).provenance(result.provenance)


def add_trace_plot(
    report: Report, imputation: Imputation, columns: Sequence[Hashable] | None = None
) -> None:
    """Add the trace plot of the chains, if they have several iterations."""
    if imputation.details["chain_statistics"]["iteration"].nunique() < 2:
        report.text("There is no trace plot of a single iteration.")
        return
    with report.attempt("The trace plot"):
        report.figure(plots.trace(imputation, columns))


def build_imputation_report(imputation: Imputation, title: str | None) -> Report:
    """Return the report on the imputed and observed values, with any chains' trace plot."""
    positions = imputation.get_input_positions()
    frame, missing = (
        imputation.data.iloc[:, positions],
        imputation.get_input_missing()[:, positions],
    )
    imputed = imputation.where.to_numpy()[:, positions] & missing
    counts = {"n_miss": missing, "imputed": imputed, "left_missing": missing & ~imputed}
    table = pd.DataFrame(
        {name: cells.sum(axis=0) for name, cells in counts.items()},
        frame.columns.to_flat_index().rename("variable"),
    )
    report = Report(
        title or "Imputation",
        f"Each of {format_count(imputation.m, 'imputation')} fills "
        f"{format_count(imputed.sum(), 'cell')} in "
        f"{format_count(imputed.any(axis=0).sum(), 'column')}, and leaves "
        f"{table['left_missing'].sum():,} missing.",
        subtitle=f"{format_count(len(frame), 'row')} and {format_count(frame.shape[1], 'column')}",
    )
    report.section("Columns").table("columns", table, "Missing and imputed values by column")
    if find_imputed_numeric_columns(imputation):
        with report.section("Imputed values").attempt("The box plot"):
            report.figure(plots.bwplot(imputation))
    if has_chains(imputation):
        add_trace_plot(report.section("Convergence"), imputation)
    return report.notes(imputation.notes).provenance(imputation.provenance)
