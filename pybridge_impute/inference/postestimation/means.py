"""Least-squares means: predictions averaged over a grid of the other predictors."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.checks import check_choice
from ...common.formatting import format_suggestion
from ...data.arrays import Floats
from ...data.encode import encode_column, get_content_type
from ...errors import LimitError, ParameterError
from ..estimates import Estimates
from ..models import LINKS
from .designs import Design, check_defined, check_predictor_names, format_value
from .marginal import get_discrete_values
from .statistics import pool_functions

_MAX_GRID_ROW_COUNT = 100_000


class Means(NamedTuple):
    """Linear functions of the coefficients, for each imputation, value of ``by`` and group.

    The last axis of `weights` has the weight of each coefficient, and then the offset.
    """

    weights: Floats
    by_values: pd.Series[Any] | None
    groups: pd.Series[Any]

    def subtract_reference(self, reference: Hashable) -> Means:
        """Return the differences from the group `reference`, or from the first if it is None."""
        groups = self.groups.tolist()
        if reference is not None and reference not in groups:
            raise ParameterError(
                f"reference is {reference!r}, which is not a value of {self.groups.name!r}. "
                + format_suggestion(reference, groups)
            )
        index = 0 if reference is None else groups.index(reference)
        names = [f"{format_value(group)} - {format_value(groups[index])}" for group in groups]
        weights = np.delete(self.weights - self.weights[:, :, [index]], index, axis=2)
        return Means(weights, self.by_values, pd.Series(names, name="contrast").drop(index))

    def pool(
        self, results: Sequence[Estimates], dfcom: pd.Series[float], conf_level: float
    ) -> pd.DataFrame:
        """Return the pooled table, indexed by the values of ``by`` and then by group."""
        weights = self.weights.reshape(len(results), -1, self.weights.shape[-1])
        values = [w @ np.r_[fit.values, 1] for w, fit in zip(weights, results, strict=True)]
        table = pool_functions(values, list(weights[..., :-1]), results, dfcom, conf_level)
        if self.by_values is None:
            return table.set_axis(pd.Index(self.groups.tolist(), name=self.groups.name))
        levels, names = [self.by_values, self.groups], [self.by_values.name, self.groups.name]
        return table.set_axis(pd.MultiIndex.from_product([x.tolist() for x in levels], names=names))


def build_means(
    group: Hashable, by: Hashable, weights: str, design: Design, results: Sequence[Estimates]
) -> Means:
    """Return the least-squares mean of each `group`, at each value of `by` unless it is None."""
    check_choice("weights", weights, ("equal", "proportional"))
    if results[0].link not in LINKS:
        raise ParameterError(
            "Least-squares means are for linear and generalised linear models. Use contrast()."
        )
    if group == by:
        raise ParameterError(f"group and by both name {group!r}. Name two predictors.")
    keys = [group] if by is None else [by, group]
    check_predictor_names(design, keys)
    levels = {label: _get_distinct_values(design, label) for label in keys}
    for label in design.tables[0].columns.difference(keys, sort=False):
        if (values := get_discrete_values(label, design, results[0])) is not None:
            levels[label] = values
    shape = [len(values) for values in levels.values()]
    if (row_count := math.prod(shape)) > _MAX_GRID_ROW_COUNT:
        raise LimitError(
            f"The categories of the predictors have {row_count:,} combinations; the limit is "
            f"{_MAX_GRID_ROW_COUNT:,}. Use contrast() or marginal_effects()."
        )
    indices = np.indices(shape).reshape(len(shape), -1)
    factors = {k: v.iloc[i].array for (k, v), i in zip(levels.items(), indices, strict=True)}
    grids = [
        pd.DataFrame({k: factors[k] if k in factors else _compute_mean(table[k]) for k in table})
        for table in design.tables
    ]
    matrices = design.build_matrices(grids)
    check_defined(matrices, pd.RangeIndex(row_count))
    others = {label: values for label, values in levels.items() if label not in keys}
    averages = []
    for matrix, table, row_weights in zip(matrices, design.tables, design.weights, strict=True):
        frequencies = np.ones(math.prod(shape[len(keys) :]))
        if weights == "proportional" and others:
            codes = [pd.Index(values).get_indexer(table[k]) for k, values in others.items()]
            cells = np.ravel_multi_index(codes, shape[len(keys) :])
            frequencies = np.bincount(cells, row_weights, len(frequencies))
        rows = np.c_[matrix.x, matrix.offset]
        rows = rows.reshape(-1, len(levels[group]), len(frequencies), rows.shape[1])
        averages.append(frequencies @ rows / frequencies.sum())
    return Means(np.array(averages), None if by is None else levels[by], levels[group])


def _get_distinct_values(design: Design, label: Hashable) -> pd.Series[Any]:
    values: pd.Series[Any] = pd.concat([table[label] for table in design.tables]).drop_duplicates()
    return values.iloc[np.argsort(encode_column(values, 0)[0])]


def _compute_mean(values: pd.Series[Any]) -> Any:
    return float(values.mean()) if get_content_type(values) == "integer" else values.mean()
