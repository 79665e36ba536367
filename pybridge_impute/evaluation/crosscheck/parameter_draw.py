"""A trial with more missing values, which detects an imputer that omits the parameter draw."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ...data.frames import replace_column_arrays
from ..amputation.cells import hide_rows
from .runs import IncompleteColumn, Trial

OBSERVED_FRACTION = 1 / 3


def create_masked_trial(trial: Trial, columns: Sequence[IncompleteColumn], seed: int) -> Trial:
    """Return a trial of the imputed cells' means, with a third of each of `columns` observed.

    The parameter draw multiplies the variance of that mean by about 1 + missing / observed. With
    few missing values that is within any usable margin. With two thirds missing it is 3, on any
    table.
    """
    row_count = len(trial.frame)
    # One order for all columns keeps the remaining rows as complete as they were.
    order = np.random.default_rng(seed).permutation(row_count)
    arrays, masked_columns = {}, []
    for target in columns:
        series: pd.Series = trial.frame.iloc[:, target.column.position]
        observed = order[~np.isin(order, target.rows)]
        is_hidden = np.arange(len(observed)) >= row_count * OBSERVED_FRACTION
        if not target.column.is_number:  # Every category stays observed.
            is_hidden &= series.iloc[observed].duplicated().to_numpy()
        rows = np.union1d(target.rows, observed[is_hidden])
        arrays[target.column.position] = hide_rows(series, np.isin(np.arange(row_count), rows))
        masked_columns.append(target._replace(rows=rows))
    a, b = (replace(side, notes={}, provenance={}) for side in trial.sides)
    frame = replace_column_arrays(trial.frame, arrays)
    return replace(trial, frame=frame, columns=masked_columns, sides=(a, b), means_only=True)
