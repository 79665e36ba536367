"""Survival curves, pooled on the scale of the log cumulative hazard (Marshall et al. 2009)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ...common.formatting import format_list
from ...data.arrays import Floats
from ...errors import ParameterError, warn
from .. import rules
from ..backends.model import Model
from ..estimates import Estimates
from .designs import DesignMatrix, as_rows, build_design, check_defined, select_predictors
from .statistics import compute_delta_variances

_MAX_DEFAULT_TIME_COUNT = 500
_MAX_POINT_COUNT = 1_000_000


def pool_survival(
    new: Any,
    times: Any,
    model: Model | None,
    results: Sequence[Estimates],
    dfcom: float,
    conf_level: float,
) -> pd.DataFrame:
    """Pool survival curves on the scale of the log cumulative hazard (Marshall et al. 2009)."""
    if model is None or model.spec.baseline is None:
        raise ParameterError(
            "Survival curves are for R's model='coxph' and 'survreg', which also take weights and "
            "cluster()."
        )
    design, frame = build_design(results, model, ()), as_rows(new)
    rows = select_predictors(design, frame)
    grid = _get_default_times(model) if times is None else validate_times(times)
    if len(rows) * len(grid) > _MAX_POINT_COUNT:
        raise ParameterError(
            f"Curves have at most {_MAX_POINT_COUNT:,} points; got {len(rows) * len(grid):,}. "
            "Pass fewer rows or times."
        )
    matrices = design.build_matrices([rows] * len(results))
    check_defined(matrices, frame.index)
    with np.errstate(all="ignore"):
        if model.spec.baseline == "step":
            curves = model.compute_cox_hazards(rows, grid, results[0].is_bias_corrected)
        else:
            dist = model.options["dist"]
            curves = [
                _compute_parametric_hazards(*pair, grid, dist)
                for pair in zip(matrices, results, strict=True)
            ]
        hazards, errors = np.array(curves).transpose(1, 0, 2)
        table = _pool_hazards(hazards, errors, dfcom, conf_level)
    table.index = pd.MultiIndex.from_product(
        [frame.index.to_flat_index(), grid], names=["row", "time"]
    )
    if times is None:
        return table[table["survival"].notna()]
    if late_times := sorted(set(np.resize(grid, len(table))[table["survival"].isna()].tolist())):
        warn(
            "A Cox model has no curve after follow-up ends, so survival is NaN at "
            f"{format_list(late_times)}."
        )
    return table


def validate_times(times: Any) -> Floats:
    """Return the distinct `times` in ascending order."""
    values = np.atleast_1d(np.asarray(list(times) if pd.api.types.is_list_like(times) else times))
    if (
        values.dtype.kind not in "iuf"
        or values.ndim > 1
        or not (values.size and np.isfinite(values).all())
    ):
        raise ParameterError("times must be finite numbers, in the units of the model's time.")
    return np.unique(values).astype(np.float64)


def _get_default_times(model: Model) -> Floats:
    """Return the times at which a Cox curve steps or ends, or an even grid over follow-up."""
    observed_times: Floats = np.union1d(model.get_survival_times(), 0)
    if model.spec.baseline == "parametric":
        return np.linspace(observed_times[0], observed_times[-1], 101, dtype=np.float64)
    indices = np.linspace(0, len(observed_times) - 1, _MAX_DEFAULT_TIME_COUNT).round().astype(int)
    return np.unique(observed_times.take(indices))


def _compute_parametric_hazards(
    matrix: DesignMatrix, result: Estimates, times: Floats, dist: str
) -> tuple[Floats, Floats]:
    """Return survreg's cumulative hazard and its standard error, by row and then time."""
    assert matrix.stratum is not None
    # The exponential has no scale, and otherwise each stratum has its own.
    scale_terms = np.zeros_like(matrix.x)
    if result.ancillary:
        indices = np.array([result.terms.index(term) for term in result.ancillary])
        scale_terms[np.arange(len(scale_terms)), indices[matrix.stratum]] = 1
    scale = np.exp(scale_terms @ result.values)[:, None]
    response = times if dist in ("gaussian", "logistic") else np.log(np.maximum(times, 0))
    z = (response - (matrix.x @ result.values + matrix.offset)[:, None]) / scale
    if dist in ("weibull", "exponential"):
        hazard = rate = np.exp(z)
    elif dist in ("logistic", "loglogistic"):
        hazard, rate = np.logaddexp(0, z), special.expit(z)
    else:
        hazard = -special.log_ndtr(-z)
        rate = np.exp(hazard - z**2 / 2) / np.sqrt(2 * np.pi)
    slopes = (matrix.x / scale)[:, None] + np.nan_to_num(z, neginf=0)[..., None] * scale_terms[
        :, None
    ]
    errors = np.sqrt(compute_delta_variances(slopes.reshape(z.size, -1), result))
    return hazard.ravel(), rate.ravel() * errors


def _pool_hazards(hazards: Floats, errors: Floats, dfcom: float, conf_level: float) -> pd.DataFrame:
    pooled = rules.apply_rubin_rules(np.log(hazards), (errors / hazards) ** 2, dfcom)
    # Where only some imputations have had an event, the hazard is pooled before its log is taken.
    early = (hazards == 0).any(axis=0)
    untransformed = rules.apply_rubin_rules(hazards, errors**2, dfcom)
    untransformed = untransformed.assign(
        estimate=np.log(untransformed["estimate"]),
        t=untransformed["t"] / untransformed["estimate"] ** 2,
    )
    pooled.loc[early] = untransformed.loc[early]
    return tabulate_survival(pooled, conf_level)


def tabulate_survival(pooled: pd.DataFrame, conf_level: float) -> pd.DataFrame:
    """Convert pooled log cumulative hazards to survival probabilities with intervals."""
    logs = rules.add_intervals(pooled, conf_level)
    table = {
        "survival": np.exp(-np.exp(logs["estimate"])),
        "conf_low": np.exp(-np.exp(logs["conf_high"])),
        "conf_high": np.exp(-np.exp(logs["conf_low"])),
        "std_error_of_cloglog": logs["std_error"],
        "df": logs["df"].where(logs["std_error"].notna()),
        "fmi": logs["fmi"].where(logs["std_error"].notna()),
    }
    return pd.DataFrame(table)
