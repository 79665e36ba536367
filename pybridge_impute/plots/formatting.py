"""Formatting of numbers and metric names for figures and reports."""

import math
from collections.abc import Iterable
from statistics import median

from ..evaluation.metrics import METRICS

SIGNIFICANT_DIGITS = 3
METRIC_NAMES = {name: metric.label for name, metric in METRICS.items()} | {
    "brier": "Brier score",
    "r_squared": "R-squared",
    "c_index": "C-index",
    "observed_expected_ratio": "Observed/expected ratio",
    "calibration_intercept": "Calibration intercept",
    "calibration_slope": "Calibration slope",
}


def format_percent(part: float, total: float) -> str:
    """Format ``part / whole`` as a percentage that is 0% or 100% only if it is exactly so."""
    percentage = 100 * part / total
    if part in (0, total):
        return f"{percentage:.0f}%"
    return "<0.1%" if percentage < 0.1 else ">99.9%" if percentage > 99.9 else f"{percentage:.1f}%"


def format_number(value: float, decimals: int | None = None) -> str:
    """Format `value` to three significant digits, or to `decimals` decimal places."""
    if decimals is None or math.isinf(value):
        if not 1e-4 <= abs(value) < 1e12:
            return f"{value:z.{SIGNIFICANT_DIGITS}g}".replace("inf", "∞")
        decimals = _count_decimals(value)
    return f"{value:z,.{decimals}f}"


def format_p_value(p: float) -> str:
    """Format a p-value with at least two significant digits, down to 0.001."""
    return "<0.001" if p < 0.001 else format_number(p, 4 if p < 0.01 else 3)


def choose_decimals(values: Iterable[float]) -> int | None:
    """Return common decimal places for `values`, or None if their magnitudes differ too much."""
    magnitudes = [abs(float(value)) for value in values if value and math.isfinite(value)]
    # Values that are already rounded, such as published ones, keep their digits.
    for decimals in range(5):
        if all(
            round(magnitude, decimals) == magnitude and magnitude < 1e12 for magnitude in magnitudes
        ):
            return decimals
    # Values around 1 get the decimals of those just below it.
    decimals = _count_decimals(0.8 * median(magnitudes))
    required = max(decimals, _count_decimals(min(magnitudes)) - 1)  # The smallest keeps two digits.
    is_compact = required <= min(decimals + 1, 6) and max(magnitudes) < 10.0 ** (7 - required)
    return required if is_compact else None


def _count_decimals(value: float) -> int:
    return max(
        0, SIGNIFICANT_DIGITS - 1 - int(f"{value:.{SIGNIFICANT_DIGITS - 1}e}".partition("e")[2])
    )


def format_setting(name: str, value: object) -> str:
    """Format a comparison's mechanism, rate or classifier for display."""
    if name == "rate" and isinstance(value, int | float):
        return f"{100 * value:.3g}%"
    is_acronym = name == "mechanism" and value in ("mcar", "mar", "mnar")
    return str(value).upper() if is_acronym else str(value)
