"""The report on a sensitivity analysis: the pooled model's report with a section on the deltas."""

import math
from functools import partial

import pandas as pd

from .. import plots
from ..common.formatting import format_count
from ..evaluation.deltas import Shift, is_log_odds
from ..evaluation.sensitivity import Sensitivity, compute_interval_signs
from ..inference.term_names import format_term_label, get_measure
from ..inference.validation.omitted import get_trial_options
from ..plots.formatting import format_number
from .builder import Report
from .formatting import format_effect, format_journal_p, join_items
from .trial import create_report_builder


def build_sensitivity_report(result: Sensitivity, title: str | None) -> Report:
    """Return the report on the analysis at delta 0, with the results at the other deltas."""
    builder = create_report_builder(result.fits, result.conf_level)
    return builder.build(
        title, _format_finding(result), _format_methods(result), partial(_add_section, result)
    )


def _format_finding(result: Sensitivity) -> str:
    measure, rows = get_measure(result.fits, result.term), result.summary()
    null, name = 1 if measure.is_ratio else 0, format_term_label(result.fits, result.term)
    at_zero = compute_interval_signs(result.along(result.shifts[0]).loc[[0.0]])[0]
    verb_at_zero, opposite_verb = ("excludes", "includes") if at_zero else ("includes", "excludes")
    condition = (
        "With no shift" if _is_reference_based(result) else "If values are missing at random"
    )
    sentences = [f"{condition}, the interval for {name} {verb_at_zero} {null}."]
    for shift, point in zip(result.shifts, result.tipping_point(), strict=True):
        deltas = result.along(shift).dropna(subset="estimate").index
        if math.isnan(point):
            sentences.append(
                f"It {verb_at_zero} {null} at every delta tried for {shift.name}, from "
                f"{deltas.min():g} to {deltas.max():g}."
            )
        else:
            sentences.append(
                f"It {opposite_verb} {null} once the delta for {shift.name} reaches about "
                f"{format_number(point)}, the nearest tipping point."
            )
    signs = pd.Series(compute_interval_signs(rows))
    if len(result.shifts) > 1:
        changed_count = int((signs.dropna() != at_zero).sum())
        sentences.append(
            f"Those are with the other deltas at 0. Over the whole grid, the conclusion changes at "
            f"{changed_count:,} of {format_count(signs.count(), 'point')}."
        )
    if failed := int(signs.isna().sum()):
        sentences.append(f"The model failed at {format_count(failed, 'point')}; see the notes.")
    return " ".join(sentences)


def _is_reference_based(result: Sensitivity) -> bool:
    return result.fits.imputation is not None and bool(get_trial_options(result.fits.imputation))


def _is_log_odds(result: Sensitivity, shift: Shift) -> bool:
    return result.fits.imputation is not None and is_log_odds(result.fits.imputation, shift)


def _format_methods(result: Sensitivity) -> str:
    shifts = [
        f"{shift.name} by {join_items((f'{delta:g}' for delta in shift.deltas), 30)}"
        f"{' on the log-odds scale' if _is_log_odds(result, shift) else ''}"
        for shift in result.shifts
    ]
    grid = ", in every combination" if len(shifts) > 1 else ""
    scope = (
        "The same shift was added at every visit after dropout. "
        if _is_reference_based(result)
        else "The shift was applied at every iteration. "
    )
    return (
        "To allow for values missing not at random, we repeated the imputation and the analysis "
        f"with the same seed, shifting the imputed values of {'; and of '.join(shifts)}{grid} "
        f"(delta adjustment). {scope}A tipping point is the "
        "delta at which a confidence limit reaches no effect, by linear interpolation."
    )


def _add_section(result: Sensitivity, report: Report) -> None:
    measure, rows = get_measure(result.fits, result.term), result.summary()
    table = {
        f"{'Imputed proportion' if _is_log_odds(result, shift) else 'Imputed mean'}: "
        f"{shift.name}": (result.imputed_means[shift.name].tolist())
        for shift in result.shifts
    }
    header = f"{measure.short} ({100 * result.conf_level:g}% CI)"
    table[header] = [format_effect(row, measure) or "Failed" for _, row in rows.iterrows()]
    table["p"] = [format_journal_p(p) for p in rows["p_value"]]
    index = rows.index.set_names([f"Delta: {shift.name}" for shift in result.shifts])
    caption = f"{measure.name} for {format_term_label(result.fits, result.term)} at each delta"
    report.section("Sensitivity").table("sensitivity", pd.DataFrame(table, index), caption)
    report.notes(line for line in result.notes if line not in result.fits.notes)
    with report.attempt("The plot of the tipping point"):
        report.figure(plots.tipping_point(result))
