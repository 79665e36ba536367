"""The missForest algorithm (Stekhoven and Bühlmann, 2012)."""

import numpy as np

from ...common import progress
from ...data.arrays import Floats, Mask
from ...data.table import Table
from ..jit import allow_interrupts
from ..stream import RStream
from .model import (
    Forest,
    compute_initial_values,
    fit_range_scaler,
    get_visit_order,
    rank_predictors,
    replace_column,
    scale_and_transpose,
    unscale_column,
)
from .spec import ForestResult, ForestSettings


@allow_interrupts()
def impute(table: Table, settings: ForestSettings, stream: RStream) -> ForestResult:
    """Impute each column from a forest on the others, until the changes stop decreasing.

    The result agrees with missForest's in distribution, not cell by cell. A column with no
    observed value stays empty.
    """
    scaler = fit_range_scaler(table)
    scaled, missing = (
        scale_and_transpose(scaler, table.values),
        np.ascontiguousarray(table.missing.T),
    )
    initial_values = compute_initial_values(table, scaled, stream.uniform(len(scaled)))
    scaled = np.where(missing, initial_values[:, None], scaled)
    predictors = rank_predictors(scaled)
    targets = [j for j in get_visit_order(table, settings) if table.missing_counts[j]]
    is_numeric = np.array([column.is_number for column in table.columns])
    deviations = np.sqrt(
        scaled.var(axis=1) * len(table) / np.maximum(len(table) - table.missing_counts, 1)
    )

    errors, changes, iterations = np.full(len(scaled), np.nan), np.full(2, np.inf), 0
    while targets and iterations < settings.maxiter:
        before, errors_before, changes_before = scaled.copy(), errors.copy(), changes
        seeds, total = stream.uniform(len(targets)) * 2**32, settings.maxiter * len(targets)
        for step, (target, seed) in enumerate(zip(targets, seeds, strict=True)):
            progress.report_progress(iterations * len(targets) + step, total, may_stop_early=True)
            forest = Forest(table, target, scaled, predictors, settings, int(seed))
            predictions, is_missing = forest.predict_out_of_bag(), missing[target]
            errors[target] = _compute_oob_error(
                predictions[~is_missing], scaled[target, ~is_missing], is_numeric[target]
            )
            scaled[target, is_missing] = predictions[is_missing]
            replace_column(predictors, target, scaled[target])
        iterations += 1
        changes = _compute_changes(before, scaled, is_numeric, deviations)
        if iterations < settings.maxiter and not (changes < changes_before).any():
            scaled, errors = before, errors_before
            break

    cells = {
        j: unscale_column(scaler, table, j, scaled[j, missing[j]])
        for j in table.missing_counts.nonzero()[0].tolist()
    }
    return ForestResult(cells, errors * scaler.scale**2, iterations)


def _compute_oob_error(predictions: Floats, truth: Floats, is_number: bool) -> float:
    residuals = (predictions - truth)[~np.isnan(predictions)]
    if not len(residuals):
        return np.nan
    return float((residuals**2 if is_number else residuals != 0).sum() / len(residuals))


def _compute_changes(before: Floats, after: Floats, is_numeric: Mask, deviations: Floats) -> Floats:
    # missForest's two measures: the relative squared change in the numbers, and the count of
    # changed categories. Numbers are standardised, or the column in the smallest unit would decide.
    varying = is_numeric & (deviations > 0)
    old, new = (values[varying] / deviations[varying, None] for values in (before, after))
    squares = ((new - new.mean(axis=1, keepdims=True)) ** 2).sum()
    return np.array(
        [((new - old) ** 2).sum() / (squares or 1.0), (before != after)[~is_numeric].sum()]
    )
