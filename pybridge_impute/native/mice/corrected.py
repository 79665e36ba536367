"""The draws that replace mice's where those are invalid. r/scripts/mice_corrected.R has the same.

Each is fitted to a bootstrap sample of the donors, so that it carries the uncertainty about both
the parameters and the donors (Rubin and Schenker, 1986).
"""

import numpy as np

from ...data.arrays import Floats
from .. import draws
from ..state import State
from .categorical import draw_classes
from .converged import fit_to_convergence
from .derived import shift_uniforms
from .linear import fit_least_squares
from .matching import count_smaller_keys, match_donors
from .methods import IMPUTERS, Step, draw_bootstrap_weights, draw_from_bootstrap_tree
from .regression import Regression
from .spec import Support
from .workspace import compute_moments

# Predictions are rounded to this fraction of a standard deviation, so that ties are exact.
_TIE_TOLERANCE = 1e-8


def draw_corrected(step: Step, method: str, support: Support, log_odds: Floats | None) -> Floats:
    """Impute the recipients by the corrected form of `method`."""
    if method == "pmm":
        return _draw_local_residuals(step, support)
    if method in ("logreg", "polyreg", "polr"):
        regression, is_ordered = step.regression, method == "polr"
        drawn = draw_categories(
            step.state, regression, step.read_predictors(), is_ordered, log_odds
        )
        return drawn.ravel()
    if method == "cart":
        return draw_from_bootstrap_tree(step)
    return IMPUTERS[method](step)


def draw_categories(
    state: State,
    regression: Regression,
    x: Floats,
    is_ordered: bool,
    log_odds: Floats | None = None,
    count: int = 1,
) -> Floats:
    """Return `count` rows of codes for the cases in `x`, from one bootstrap fit."""
    weights = draw_bootstrap_weights(state, len(regression.donors))
    sample, codes = regression.build_class_sample(case_weights=weights)
    cumulative = fit_to_convergence(sample, is_ordered and len(x) > 0).predict_cumulative(x)
    uniforms = draws.draw_uniforms(state, count * x.shape[1]).reshape(count, -1)
    if log_odds is not None:
        uniforms = shift_uniforms(uniforms, log_odds)
    return codes[draw_classes(cumulative[:, np.newaxis], uniforms)].astype(np.float64)


def _draw_local_residuals(step: Step, support: Support) -> Floats:
    """Match on the predicted mean, and move each donor's value by the remaining distance.

    These are the local residual draws of Schenker and Taylor (1996). A recipient that ties with its
    donor gets the donor's value, and each recipient breaks its ties independently.
    """
    regression, column = step.regression, step.regression.target.column
    target, values = regression.target, regression.responses
    if column.is_number:
        response = apply_power(values, support)
    else:
        variables = regression.space.read(target.variables[target.width :], regression.donors)
        response = regression.compute_response_weights() @ variables
    x = regression.space.read(regression.variables, regression.donors)
    center, sample = x.mean(axis=1, keepdims=True), step.draw_bootstrap()
    x = x - center
    moments = compute_moments(np.vstack([x, response])[:, sample])
    slopes = fit_least_squares(moments, np.arange(len(x)), np.ones(1)).coefficients[1:]
    unit = _TIE_TOLERANCE * (response.std() or 1)
    donor_keys = np.rint(slopes @ x / unit)[sample]
    keys = np.rint(slopes @ (step.read_predictors() - center) / unit)

    pool_size = min(max(int(step.settings.donors), support.pool_size), len(sample))
    matched = donor_keys[
        match_donors(step.state, donor_keys, np.arange(len(sample)), keys, pool_size)
    ]
    order = donor_keys.argsort(kind="stable")
    first, end = (np.searchsorted(donor_keys[order], matched, side) for side in ("left", "right"))
    donors = sample[order[first + (step.draw_uniforms() * (end - first)).astype(np.intp)]]
    if not column.is_number:
        return values[donors]
    moved = response[donors] + (keys - matched) * unit
    adjusted = restrict_to_support(moved, np.unique(values), support)
    return np.where(keys == matched, values[donors], adjusted)


def apply_power(values: Floats, support: Support) -> Floats:
    """Return the values on the scale of the model."""
    if (power := support.power) == 1:
        return values
    values = values + support.shift
    with np.errstate(invalid="ignore", divide="ignore"):
        transformed: Floats = values**power if power else np.log(values)
    return transformed


def restrict_to_support(transformed: Floats, levels: Floats, support: Support) -> Floats:
    """Undo `apply_power`, and round to the nearest of the sorted `levels` within their range."""
    values = transformed
    if support.power != 1:
        values = np.maximum(values, 0) ** (1 / support.power) if support.power else np.exp(values)
        values -= support.shift
    if support.resolution:
        values = np.rint(values / support.resolution) * support.resolution
    values = np.minimum(np.maximum(values, support.low), support.high)
    # Offset from the midpoints, on which multiples of the resolution can fall exactly.
    boundaries = levels[:-1] + 0.500001 * (levels[1:] - levels[:-1])
    nearest = levels[count_smaller_keys(boundaries, values)]
    return np.where((values >= levels[0]) & (values <= levels[-1]), nearest, values)
