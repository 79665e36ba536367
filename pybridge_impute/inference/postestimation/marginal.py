"""Average marginal effects: the mean change in the prediction when a predictor changes."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...data.arrays import Floats
from ...data.encode import encode_column, get_content_type
from ...errors import DataError, ParameterError, warn
from ..estimates import Estimates
from ..models import LINKS
from .contrasts import replace_columns
from .designs import Design, cast_predictors, check_predictor_names, format_value
from .statistics import pool_functions

_RELATIVE_STEP = 1e-5  # The finite-difference step, in standard deviations.
_MAX_CELL_COUNT = 20_000_000  # The total size of the design matrices in memory at one time.
_STEP_FUNCTION_PATTERN = (
    r"[<>]|[=!]=|%in%|\b(cut|qcut|digitize|round|floor|ceil|ceiling|sign|as\.integer)\("
)
_FACTOR_PATTERN = r"\b(factor|ordered|interaction|C)\("


class _Effect(NamedTuple):
    """A predictor's high and low values per imputation, and the divisor of the difference."""

    column: Hashable
    name: str
    high: list[Any]
    low: list[Any]
    distance: list[Any]


def check_model(result: Estimates, analyses: Sequence[Any]) -> None:
    """Raise if the model's coefficients do not determine the outcome's marginal mean."""
    if result.link not in LINKS:
        raise ParameterError(
            "Marginal effects are for linear and generalised linear models, which predict one "
            "mean. Use contrast(), or survival() for a survival model."
        )
    if result.components and result.link != "identity":
        raise ParameterError(
            "This model's effects hold within a cluster, and are not averages over clusters. Use "
            "contrast(), or fit model='geeglm' for marginal effects."
        )
    model = getattr(analyses[0], "model", None) if analyses else None
    if any(getattr(model, name, None) is not None for name in ("offset", "exposure")):
        raise ParameterError(
            "Marginal effects need the offset in the formula. Use model='glm' with offset()."
        )


def pool_marginal_effects(
    predictors: Any,
    design: Design,
    results: Sequence[Estimates],
    dfcom: pd.Series[float],
    conf_level: float,
) -> pd.DataFrame:
    effects = list(_iter_effects(predictors, design, results[0]))
    if not effects:
        raise ParameterError(
            "There is no predictor to compute an effect for. Name one in predictors."
        )
    cell_count = 2 * sum(map(len, design.tables)) * len(results[0].terms)
    batch_size = max(1, _MAX_CELL_COUNT // cell_count)
    averages = np.concatenate(
        [
            _compute_average_effects(effects[j : j + batch_size], design, results)
            for j in range(0, len(effects), batch_size)
        ],
        axis=1,
    )
    table = pool_functions(
        list(averages[..., 0]), list(averages[..., 1:]), results, dfcom, conf_level
    )
    names = [(effect.column, effect.name) for effect in effects]
    return table.set_axis(pd.MultiIndex.from_tuples(names, names=["predictor", "change"]))


def _iter_effects(predictors: Any, design: Design, result: Estimates) -> Iterator[_Effect]:
    if isinstance(predictors, Mapping):
        values_by_label = dict(predictors)
    elif predictors is None:
        in_terms = set[Hashable]().union(*result.columns)
        values_by_label = dict.fromkeys(label for label in design.tables[0] if label in in_terms)
    else:
        values_by_label = dict.fromkeys(
            predictors if pd.api.types.is_list_like(predictors) else [predictors]
        )
    check_predictor_names(design, list(values_by_label))
    for label, user_values in values_by_label.items():
        values = (
            get_discrete_values(label, design, result)
            if user_values is None
            else _validate_values(label, user_values, design)
        )
        if values is not None:
            yield from _iter_differences(label, values, design)
        elif _has_slope(label, design, result):
            yield _build_slope_effect(label, design)
        else:
            problem = (
                f"{label!r} is a time, or enters the model in steps, so it has no slope. Pass two "
                f"values, as in marginal_effects({{{label!r}: [low, high]}})."
            )
            if predictors is not None:
                raise ParameterError(problem)
            warn(problem)


def _validate_values(label: Hashable, values: Any, design: Design) -> pd.Series[Any]:
    if not pd.api.types.is_list_like(values) or len(values) < 2:
        raise ParameterError(
            f"{label!r} needs a list of two or more values, the reference first; got {values!r}."
        )
    return cast_predictors(design, pd.DataFrame({label: list(values)}))[label]


def get_discrete_values(
    label: Hashable, design: Design, result: Estimates
) -> pd.Series[Any] | None:
    """Return the predictor's sorted distinct values, or None if it is continuous."""
    values: pd.Series[Any] = (
        pd.concat([table[label] for table in design.tables]).dropna().drop_duplicates()
    )
    is_factor = _is_used_in(_FACTOR_PATTERN, label, design, result) and not _is_used_in(
        _STEP_FUNCTION_PATTERN, label, design, result
    )
    if get_content_type(values) in ("category", "text") or len(values) <= 2 or is_factor:
        return values.iloc[np.argsort(encode_column(values, 0)[0])]
    return None


def _has_slope(label: Hashable, design: Design, result: Estimates) -> bool:
    is_number = get_content_type(design.tables[0][label]) in ("numeric", "integer")
    return is_number and not _is_used_in(_STEP_FUNCTION_PATTERN, label, design, result)


def _is_used_in(pattern: str, label: Hashable, design: Design, result: Estimates) -> bool:
    """Return whether the predictor `label` occurs in a factor of a term that matches `pattern`."""
    # Names may contain brackets and operators, so each is replaced by a placeholder.
    names = sorted(map(str, design.tables[0].columns), key=len, reverse=True)
    any_name = rf"(?<![\w.])(?:{'|'.join(map(re.escape, names))})(?![\w.(])"
    for term, columns in zip(result.terms, result.columns, strict=True):
        if label not in columns:
            continue
        text = re.sub(any_name, lambda m: "THIS" if m[0] == str(label) else "other", str(term))
        parts = re.sub(r"\[.*?\](?=:|$)", "", text).split(":")
        if any("THIS" in p and re.search(pattern, p) for p in parts):
            return True
    return False


def _iter_differences(label: Hashable, values: pd.Series[Any], design: Design) -> Iterator[_Effect]:
    def repeat_value(j: int) -> list[Any]:
        return [values.iloc[np.full(len(table), j)].array for table in design.tables]

    for j in range(1, len(values)):
        name = f"{format_value(values.iloc[j])} vs {format_value(values.iloc[0])}"
        yield _Effect(label, name, repeat_value(j), repeat_value(0), [1.0] * len(design.tables))


def _build_slope_effect(label: Hashable, design: Design) -> _Effect:
    """Return a central difference, which keeps a positive predictor positive."""
    highs, lows, distances = [], [], []
    for table in design.tables:
        x = table[label].to_numpy(float, na_value=np.nan)
        step = np.full(len(x), _RELATIVE_STEP * np.nanstd(x))
        if np.nanmin(x) > 0:
            step = np.clip(_RELATIVE_STEP * x, step * 1e-6, step)
        high, low = x + step, x - step
        if design.is_bounded(label):
            high, low = np.minimum(high, np.nanmax(x)), np.maximum(low, np.nanmin(x))
        highs.append(high)
        lows.append(low)
        distances.append(high - low)
    return _Effect(label, "per unit", highs, lows, distances)


def _compute_average_effects(
    effects: list[_Effect], design: Design, results: Sequence[Estimates]
) -> Floats:
    """Return, by imputation and effect, the effect followed by its gradient."""
    tables = [
        pd.concat(
            [
                replace_columns(table, {e.column: end[i]})
                for e in effects
                for end in (e.high, e.low)
            ],
            ignore_index=True,
        )
        for i, table in enumerate(design.tables)
    ]
    link = LINKS[results[0].link]
    averages = np.empty((len(results), len(effects), 1 + len(results[0].terms)))
    for i, (matrix, result) in enumerate(zip(design.build_matrices(tables), results, strict=True)):
        row_weights, row_count = design.weights[i] / design.weights[i].sum(), len(design.weights[i])
        with np.errstate(all="ignore"):
            eta = matrix.x @ result.values + matrix.offset
            means, slopes = link.inverse(eta), link.derivative(eta)
            # One effect at a time, so that the temporary arrays stay in the cache.
            for j, effect in enumerate(effects):
                high, low = (slice(k * row_count, (k + 1) * row_count) for k in (2 * j, 2 * j + 1))
                weights = row_weights / effect.distance[i]
                averages[i, j, 0] = weights @ (means[high] - means[low])
                averages[i, j, 1:] = weights @ (
                    slopes[high, None] * matrix.x[high] - slopes[low, None] * matrix.x[low]
                )
    if undefined := [effects[j].column for j in np.flatnonzero(~np.isfinite(averages).all((0, 2)))]:
        raise DataError(
            f"The effect of {format_list(dict.fromkeys(undefined))} is undefined in some rows, as "
            "the slope of a root is at zero. Pass values in the model's domain, as in "
            f"marginal_effects({{{undefined[0]!r}: [low, high]}})."
        )
    return averages
