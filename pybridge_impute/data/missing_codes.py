"""Detection of missing-value codes, such as -99, among the observed values."""

import shlex
from collections.abc import Hashable, Mapping

import numpy as np

from ..common.formatting import format_count
from .arrays import Floats, Ints, Mask

_ALL_NINES_CODES = [10**digits - 1 for digits in range(1, 10)] + [
    99.9,
    999.9,
    9999.9,
    99.99,
    999.99,
]
# For "refused", "does not know" and the like. Real values take these more often.
_OTHER_CODES = [
    code
    for nines in (9, 99, 999, 9999, 99999)
    for code in (nines - 1, nines - 2, nines // 9 * 7, nines // 9 * 8)
] + [666, 996, 6666, 9996]
_CODES = np.sort(
    [
        -1,
        -66,
        *_ALL_NINES_CODES,
        *_OTHER_CODES,
        *(-code for code in _ALL_NINES_CODES + _OTHER_CODES),
    ]
)
_MAX_CODES = 6  # At each end of a column.
# Any other integer can be a code if it repeats, and the column is not a small set of levels.
_MIN_REPEATS, _MIN_DISTINCT = 3, 10


def find_suspected_codes(observed: Floats) -> list[float]:
    """Return the lowest and highest values that are separated from the others as codes are."""
    limits = [observed.min(), observed.max()] if len(observed) else []
    if not any(float(limit).is_integer() or limit in _CODES for limit in limits):
        return []  # Avoids sorting a continuous column.
    values, counts = np.unique(observed[np.isfinite(observed)], return_counts=True)
    is_candidate = _is_usual_code(values) | ((counts >= _MIN_REPEATS) & (values == values.round()))
    # Two values must remain to describe the distribution.
    max_low_count = min(_count_leading(is_candidate & (values < 0)), len(values) - 2, _MAX_CODES)
    low_count = next(
        (k for k in range(max_low_count, 0, -1) if _has_low_codes(values, counts, k)), 0
    )
    values, counts, low_codes = values[low_count:], counts[low_count:], values[:low_count]
    # 1 is the maximum of a proportion, or of an indicator that was imputed by regression.
    is_candidate = (is_candidate[low_count:] & (values > 1))[::-1]
    max_high_count = min(_count_leading(is_candidate), len(values) - 2, _MAX_CODES)
    high_count = next(
        (k for k in range(max_high_count, 0, -1) if _has_high_codes(values, counts, k)), 0
    )
    return [*low_codes.tolist(), *values[len(values) - high_count :].tolist()]


def find_codes_outside(values: Floats, low: Floats, high: Floats) -> Mask:
    """Return a mask of the usual codes in `values` that lie far outside `low` to `high`."""
    min_span = np.maximum(high - low, 3)
    negative = (low >= 0) & (values <= -9)
    is_outlier: Mask = (values > high + 2 * min_span) | (values < low - 2 * min_span) | negative
    if is_outlier.any():
        is_outlier &= _is_usual_code(values)
    return is_outlier


def format_findings(codes: Mapping[Hashable, Mapping[float, int]]) -> tuple[str, str]:
    """Return the problem and the remedy, given each column's codes and their counts."""
    codes_by_label = {label: [int(c) if c % 1 == 0 else c for c in codes[label]] for label in codes}
    findings = "; ".join(
        f"{label!r} holds "
        + ", ".join(f"{c} ({format_count(codes[label][c], 'time')})" for c in values)
        for label, values in codes_by_label.items()
    )
    pairs = [
        _format_argument(str(label), c) for label, values in codes_by_label.items() for c in values
    ]
    return (
        f"{findings}: separated from the other values, like the usual codes for a missing value.",
        f"If they mean missing, use data.replace({codes_by_label!r}, numpy.nan). If they are "
        f"real, pass real_values={codes_by_label!r}. On the command line, give --na "
        f"{' --na '.join(pairs)}, or --real-values {' --real-values '.join(pairs)}.",
    )


def has_outlying_zeros(observed: Floats) -> bool:
    """Return whether a minority of zeros lies below Tukey's fence of the other values."""
    if not len(observed) or observed.min() != 0:
        return False
    other_values = observed[observed > 0]
    if not 3 <= len(observed) - len(other_values) < len(other_values):
        return False
    minimum, lower, upper = np.quantile(other_values, [0, 0.25, 0.75])
    is_separated = lower > 1.5 * (upper - lower) and minimum > (upper - lower) / 4
    return bool(is_separated and len(np.unique(other_values)) >= 10 and minimum > 1)


def _format_argument(name: str, code: float) -> str:
    """Return ``name=code`` for a shell, in double quotes where every shell reads them alike."""
    text = f'"{name}"={code}' if "," in name else f"{name}={code}"
    quoted = shlex.quote(text)
    return quoted if quoted == text or set(text) & set('"$`\\!') else f'"{text}"'


def _is_usual_code(values: Floats) -> Mask:
    """Return ``np.isin(values, _CODES)``, without sorting the codes again."""
    is_code: Mask = _CODES.take(np.searchsorted(_CODES, values), mode="clip") == values
    return is_code


def _count_leading(mask: Mask) -> int:
    return int(np.argmin(np.append(mask, False)))


def _needs_no_repeat(size: float, counts: Ints) -> bool:
    """Return whether one such value, far from enough others, is more likely a code than real."""
    return bool(size >= 99 and size % 1 == 0 and size in _ALL_NINES_CODES and counts.sum() >= 20)


def _has_low_codes(values: Floats, counts: Ints, code_count: int) -> bool:
    """Return whether the lowest `code_count` values are codes."""
    codes, other_values = values[:code_count], values[code_count:]
    if other_values[0] < 0:
        return _has_high_codes(-values[::-1], counts[::-1], code_count, is_negated=True)
    # Nothing else is negative, so a short distance suffices. Scores of -1, 0 and 1 are real.
    repeats, distance, steps = (
        counts[:code_count].sum(),
        other_values[0] - codes[-1],
        np.diff(other_values[:4]),
    )
    is_usual = _is_usual_code(codes).all()
    if codes[-1] <= -7:
        is_separated = distance >= 3 * steps.max()
        if not is_usual:
            return bool(
                is_separated and len(other_values) >= _MIN_DISTINCT and repeats >= _MIN_REPEATS
            )
        has_floor = other_values[0] <= 1 or counts[code_count] > 1 or codes[-1] < -9
        return bool(
            (is_separated or has_floor) and (repeats > 1 or _needs_no_repeat(-codes[-1], counts))
        )
    # At this distance, they could be the tail of a column in which 0 happens not to occur, or one
    # side of a bipolar scale.
    expected_between = counts[code_count] * (distance - 1)
    if not is_usual and (
        other_values[0] < 1 or expected_between < 8 or len(other_values) < code_count + 2
    ):
        return False
    return bool(
        repeats >= 5
        and len(other_values) > 2
        and distance >= 2 * np.median(np.diff(other_values[:5]))
    )


def _has_high_codes(
    values: Floats, counts: Ints, code_count: int, *, is_negated: bool = False
) -> bool:
    """Return whether the highest `code_count` values are codes. `is_negated` tests the lowest."""
    codes, other_values = values[-code_count:], values[:-code_count]
    if not is_negated and _has_codes_after_rating_scale(values, counts, code_count):
        return True
    distance, span = codes[0] - other_values[-1], other_values[-1] - other_values[0]
    if _is_usual_code(codes).all():
        span_factor = 0.4 if np.isin(codes, _ALL_NINES_CODES).any() else 3
    elif len(other_values) >= _MIN_DISTINCT:
        span_factor = 1 if is_negated else 3
    else:
        return False
    fractions = np.cumsum(counts[:-code_count]) / counts[:-code_count].sum()
    # A long tail has wide spacings even without codes.
    tail = other_values[-1] - other_values[np.searchsorted(fractions, 0.9)]
    if distance < max(3 * np.diff(other_values[-4:]).max(), 2 * tail, span_factor * span):
        return False
    if distance < 2 * span and codes[-1] >= 10:  # Outliers fall here too, but do not repeat.
        return bool(counts[-code_count:].max() >= _MIN_REPEATS)
    if _needs_no_repeat(codes[-1], counts) and distance >= 5 * span:
        return True
    return bool(counts[-code_count:].sum() >= (_MIN_REPEATS if codes[-1] < 10 else 2))


def _has_codes_after_rating_scale(values: Floats, counts: Ints, code_count: int) -> bool:
    """Return whether a minority of 7, 8 or 9 follows consecutive integers, after a gap."""
    codes, scale = values[-code_count:], values[:-code_count]
    is_scale = scale[0] in (0, 1) and (np.diff(scale) == 1).all()
    if not (is_scale and np.isin(codes, (7, 8, 9)).all() and codes[0] - scale[-1] >= 2):
        return False
    # A count that is capped at 7 or 8, such as days per week, can skip the value before the cap.
    if codes[-1] < 9 and codes[-1] - scale[-1] == 2:
        return False
    is_abrupt = (
        counts[-code_count - 1] >= max(5, counts.sum() / 50) and counts[-code_count:].sum() >= 4
    )
    return bool(is_abrupt and counts[-code_count:].max() < 0.75 * counts[:-code_count].max())
