"""Tests of the association between each column's missingness and a covariate."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.stats import chi2

from ..common.checks import add_keyword_suggestions
from ..data.arrays import Floats, Ints, Mask
from ..data.encode import encode_column
from ..data.frames import get_column_positions
from ..errors import DataError
from .patterns import get_frame_and_mask

MAX_GROUPS = 200
_SIMULATION_COUNT = 19_999
_MIN_EXPECTED_COUNT = 5
_HEAVY_TIE_FRACTION = 0.3  # The fraction of rows that have the most frequent value.


class _TestResult(NamedTuple):
    statistic: float
    df: int
    p_value: float
    test: str


_UNTESTABLE = _TestResult(np.nan, 0, np.nan, "none")


@add_keyword_suggestions
def covariate_test(data: object, covariate: Hashable | pd.Series) -> pd.DataFrame:
    """Test, for each incomplete column, whether being missing is related to a covariate.

    A small p-value is evidence that the column is not missing completely at random. Rows that lack
    the covariate are left out.

    Parameters
    ----------
    data : DataFrame or array
    covariate : column name or Series
        Numbers and dates get the Kruskal-Wallis test, and categories Pearson's. The p-value is
        simulated where an expected count is under 5, for numbers if many are tied. For age groups,
        pass a Series with the table's index, such as ``pd.qcut(data["age"], 3)``.

    Returns
    -------
    DataFrame
        Indexed by column: ``n_miss``, the chi-square ``statistic``, ``df``, ``p_value``, Holm's
        ``p_adjusted``, and the ``test`` that was used. That is "none" for a column that is missing
        in all of the rows used, or in none.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> tests = pbi.diagnostics.covariate_test(air, air["Month"].astype("category"))
    >>> tests.index[tests.p_adjusted < 0.001].tolist()
    ['Ozone']
    """
    frame, missing = get_frame_and_mask(data)
    series, is_other_column = resolve_covariate(frame, covariate, "covariate")
    values, column = encode_column(series, 0)
    has_covariate = ~np.isnan(values)
    _, groups, group_sizes = np.unique(
        values[has_covariate], return_inverse=True, return_counts=True
    )
    if len(group_sizes) < 2:
        raise DataError(f"covariate {series.name!r} does not vary. Choose another column.")
    if not column.is_number and len(group_sizes) > MAX_GROUPS:
        raise DataError(
            f"covariate {series.name!r} has {len(group_sizes):,} categories; the limit is "
            f"{MAX_GROUPS}. Merge the rare categories."
        )
    tested_columns = np.flatnonzero(missing.any(axis=0) & is_other_column)
    counts, tests = [], []
    for j in tested_columns:
        is_missing: Mask = missing[:, j][has_covariate]
        missing_counts = np.bincount(groups[is_missing], minlength=len(group_sizes))
        test = _run_kruskal_wallis_test if column.is_number else _run_pearson_test
        counts.append(missing_counts.sum())
        tests.append(
            test(missing_counts, group_sizes) if 0 < counts[-1] < len(is_missing) else _UNTESTABLE
        )
    index = frame.columns.to_flat_index()[tested_columns].rename("variable")
    table = pd.DataFrame(tests, index, list(_TestResult._fields))
    table.insert(0, "n_miss", counts)
    table.insert(4, "p_adjusted", _adjust_holm(table["p_value"].to_numpy(np.float64)))
    return table


def resolve_covariate(
    frame: pd.DataFrame, covariate: object, parameter_name: str
) -> tuple[pd.Series, Mask]:
    """Return a covariate passed by name or as a Series, and a mask of the other columns."""
    is_other_column = np.ones(frame.shape[1], dtype=bool)
    if isinstance(covariate, pd.Series):
        if not covariate.index.equals(frame.index):
            raise DataError(
                f"The index of {parameter_name} differs from the table's. Align the two first."
            )
        return covariate, is_other_column
    (position,) = get_column_positions(frame.columns, [covariate], parameter_name)
    is_other_column[position] = False
    return frame.iloc[:, position], is_other_column


def _run_kruskal_wallis_test(missing: Ints, group_sizes: Ints) -> _TestResult:
    n, k = float(group_sizes.sum()), float(missing.sum())
    centred_ranks = group_sizes.cumsum() - (group_sizes + n) / 2
    variance = k * (n - k) / (n * (n - 1)) * (group_sizes @ centred_ranks**2)
    statistic = float((missing @ centred_ranks) ** 2 / variance)
    # If one value is very frequent, the rank sum is distributed like a count of the other values.
    mode_fraction = group_sizes.max() / n
    if (
        mode_fraction < _HEAVY_TIE_FRACTION
        or min(k, n - k) * (1 - mode_fraction) >= _MIN_EXPECTED_COUNT
    ):
        return _TestResult(statistic, 1, chi2.sf(statistic, 1), "Kruskal-Wallis")
    # Neighbouring ranks are pooled, to keep the simulated tables small.
    starts = np.unique(np.floor(centred_ranks / n * MAX_GROUPS), return_index=True)[1]
    sums, missing, group_sizes = (
        np.add.reduceat(terms, starts)
        for terms in (group_sizes * centred_ranks, missing, group_sizes)
    )
    p_value = _simulate_p_value(
        lambda counts: (counts @ (sums / group_sizes)) ** 2, missing, group_sizes
    )
    return _TestResult(statistic, 1, p_value, "Kruskal-Wallis, simulated")


def _run_pearson_test(missing: Ints, group_sizes: Ints) -> _TestResult:
    rate, df = missing.sum() / group_sizes.sum(), len(group_sizes) - 1

    def compute_chi_square(counts: Ints) -> Any:
        return ((counts - rate * group_sizes) ** 2 / group_sizes).sum(axis=-1) / (rate * (1 - rate))

    statistic = compute_chi_square(missing)
    if min(rate, 1 - rate) * group_sizes.min() >= _MIN_EXPECTED_COUNT:
        return _TestResult(statistic, df, chi2.sf(statistic, df), "Pearson")
    return _TestResult(
        statistic,
        df,
        _simulate_p_value(compute_chi_square, missing, group_sizes),
        "Pearson, simulated",
    )


def _simulate_p_value(statistic: Callable[[Ints], Any], missing: Ints, group_sizes: Ints) -> float:
    """Return a p-value from random tables with the same margins, under a fixed seed."""
    rng = np.random.default_rng(0)
    tables = rng.multivariate_hypergeometric(group_sizes, int(missing.sum()), _SIMULATION_COUNT)
    extreme_count = np.count_nonzero(statistic(tables) >= statistic(missing) * (1 - 1e-12))
    return (int(extreme_count) + 1) / (_SIMULATION_COUNT + 1)


def _adjust_holm(p_values: Floats) -> Floats:
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
