"""Pooled predictions for new rows: means of the outcome, and survival curves."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...core.row_models import repeat_rows
from ...data.arrays import Floats, Ints
from ...data.encode import get_content_type
from ...data.frames import get_column_positions, replace_column_arrays
from ...errors import DataError, ParameterError
from ...imputers.mice.estimator import Mice
from .. import rules
from ..backends.model import Model
from ..backends.python_fits import predict_linear
from ..estimates import Estimates
from ..models import LINKS
from .designs import as_rows, build_design, check_defined, select_predictors
from .statistics import compute_delta_variances

# The minimum number of completions of an incomplete row, over all imputations.
_DRAW_COUNT = 200


def pool_predictions(
    new: Any,
    results: Sequence[Estimates],
    r_model: Model | None,
    analyses: Sequence[Any],
    dfcom: float,
    conf_level: float,
) -> pd.DataFrame:
    """Pool the linear predictors of R's model, or else of Python's fits, and invert the link."""
    if (link := results[0].link) not in LINKS:
        raise ParameterError(
            "predict is for linear and generalised linear models. For others, have with_'s "
            "function return (predictions, variances), and pool those."
        )
    frame = as_rows(new)
    tables, rows = _complete_predictors(frame, results, r_model, analyses)
    if r_model:
        design = build_design(results, r_model, analyses)
        matrices = design.build_matrices([select_predictors(design, table) for table in tables])
        check_defined(matrices, frame.index[rows])
        predictions = [
            (matrix.x @ result.values + matrix.offset, compute_delta_variances(matrix.x, result))
            for matrix, result in zip(matrices, results, strict=True)
        ]
    else:
        predictions = [
            predict_linear(fit, table) for fit, table in zip(analyses, tables, strict=True)
        ]
    means, variances = np.array([_combine_draws(*pair, rows) for pair in predictions]).transpose(
        1, 0, 2
    )
    if (undefined := ~np.isfinite(means).all(axis=0)).any():
        raise DataError(
            f"The model has no value for the new rows {format_list(frame.index[undefined])}. Look "
            "for missing values, the log of a negative number, or a value outside the breaks "
            "of cut()."
        )
    linear = rules.add_intervals(rules.apply_rubin_rules(means, variances, dfcom), conf_level)
    linear_values = linear[["estimate", "conf_low", "conf_high"]].to_numpy().T
    with np.errstate(divide="ignore", over="ignore"):
        mean, *limits = LINKS[link].inverse(linear_values)
        # The mean over a missing predictor is taken on the outcome's scale, as the link is curved.
        draws = LINKS[link].inverse(np.array(predictions)[:, 0]).mean(axis=0)
    counts = np.bincount(rows)
    table = {
        "estimate": np.where(counts > 1, np.bincount(rows, draws) / counts, mean),
        "conf_low": np.minimum(*limits),
        "conf_high": np.maximum(*limits),
        "linear_predictor": linear["estimate"],
        "std_error_of_linear_predictor": linear["std_error"],
        "df": linear["df"],
        "fmi": linear["fmi"],
    }
    return pd.DataFrame(table).set_axis(frame.index)


def _complete_predictors(
    frame: pd.DataFrame,
    results: Sequence[Estimates],
    r_model: Model | None,
    analyses: Sequence[Any],
) -> tuple[list[pd.DataFrame], Ints]:
    """Return a table of new rows for each imputation, and each of their positions in `frame`.

    An incomplete row is repeated, with draws from models of that imputation's predictors alone.
    """
    columns = set[Hashable]().union(*results[0].columns)
    if not frame.loc[:, frame.columns.isin(columns)].isna().any(axis=None):
        return [frame] * len(results), np.arange(len(frame))
    design = build_design(results, r_model, analyses)
    positions = get_column_positions(frame.columns, list(design.tables[0]), "The formula")
    draw_count = max(2, -(-_DRAW_COUNT // len(results)))
    counts = np.where(frame.iloc[:, positions].isna().any(axis=1), draw_count, 1)
    rows, draws = repeat_rows(counts)
    repeated, tables = frame.take(rows).reset_index(drop=True), []
    names = [str(label) for label in design.tables[0]]
    for seed, train in enumerate(design.tables):
        train = train.set_axis(names, axis=1)
        categorical = [name for name in names if get_content_type(train[name]) == "text"]
        imputer = Mice(
            m=1, engine="python", categorical=categorical, real_values=True, random_state=seed
        )
        completed = imputer.fit_lazily(train).transform_with_draws(
            repeated.iloc[:, positions].set_axis(names, axis=1), draws
        )
        arrays = {p: completed[name].array for p, name in zip(positions, names, strict=True)}
        tables.append(replace_column_arrays(repeated, arrays))
    return tables, rows


def _combine_draws(means: Floats, variances: Floats, rows: Ints) -> tuple[Floats, Floats]:
    """Return each row's mean over its draws, and the variance, which includes that of the draws."""
    counts = np.bincount(rows)
    mean = np.bincount(rows, means) / counts
    with np.errstate(invalid="ignore"):
        between = np.bincount(rows, (means - mean[rows]) ** 2) / np.maximum(counts - 1, 1)
    return mean, np.bincount(rows, variances) / counts + between
