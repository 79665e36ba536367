"""Counts of missing values by variable, by case, by pattern and by pair of variables."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data.arrays import Ints
from .patterns import find_patterns, get_frame_and_mask

_CHUNK_ROW_COUNT = 50_000


class Pairs(NamedTuple):
    """Counts of rows for each pair of columns, under mice's names.

    The first letter is for the column named on the left, the second for the one named on top:
    ``r`` where it is observed and ``m`` where it is missing.
    """

    rr: pd.DataFrame
    rm: pd.DataFrame
    mr: pd.DataFrame
    mm: pd.DataFrame


def miss_var_summary(data: object) -> pd.DataFrame:
    """Count the missing values in each column, as ``naniar::miss_var_summary`` does.

    Returns
    -------
    DataFrame
        ``n_miss`` and ``pct_miss``, indexed by column, with the most incomplete first.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> int(pbi.diagnostics.miss_var_summary(pbi.load_dataset("airquality")).n_miss["Ozone"])
    37
    """
    frame, missing = get_frame_and_mask(data)
    return _build_sorted_summary(
        missing.sum(axis=0), len(frame), frame.columns.to_flat_index().rename("variable")
    )


def miss_case_summary(data: object) -> pd.DataFrame:
    """Count the missing values in each row, as ``naniar::miss_case_summary`` does.

    Returns
    -------
    DataFrame
        ``n_miss`` and ``pct_miss`` under the table's own index, with the most incomplete first.
    """
    frame, missing = get_frame_and_mask(data)
    return _build_sorted_summary(missing.sum(axis=1), frame.shape[1], frame.index)


def _build_sorted_summary(counts: Ints, total: int, index: pd.Index[Any]) -> pd.DataFrame:
    summary = pd.DataFrame({"n_miss": counts, "pct_miss": 100 * counts / total}, index)
    return summary.take(np.argsort(-counts, kind="stable"))


def md_pattern(data: object) -> pd.DataFrame:
    """List the missing-data patterns, in the order of ``mice::md.pattern``.

    Returns
    -------
    DataFrame
        A row for each pattern, with 1 for observed and 0 for missing, and the most complete column
        first. The index holds ``n_cases``, the rows that have the pattern, and ``n_miss``, the
        columns that it lacks.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> pbi.diagnostics.md_pattern(pbi.load_dataset("airquality")).index.tolist()
    [(111, 0), (35, 1), (5, 1), (2, 2)]
    """
    frame, missing = get_frame_and_mask(data)
    order = np.argsort(missing.sum(axis=0), kind="stable")
    masks, counts, _ = find_patterns(missing[:, order])
    index = pd.MultiIndex.from_arrays([counts, masks.sum(axis=1)], names=["n_cases", "n_miss"])
    return pd.DataFrame((~masks).view(np.int8), index, frame.columns[order])


def md_pairs(data: object) -> Pairs:
    """Count the rows in which each pair of columns is observed or missing, as ``mice::md.pairs``.

    Returns
    -------
    Pairs
        Four square DataFrames: ``rr``, ``rm``, ``mr`` and ``mm``.
    """
    frame, missing = get_frame_and_mask(data)
    both_missing = np.zeros((frame.shape[1],) * 2, dtype=np.int64)
    for start in range(0, len(missing), _CHUNK_ROW_COUNT):
        block = missing[start : start + _CHUNK_ROW_COUNT].astype(np.float32)  # Exact up to 2**24.
        both_missing += (block.T @ block).astype(np.int64)
    second_missing = both_missing.diagonal() - both_missing
    both_observed = len(missing) - both_missing - second_missing - second_missing.T
    counts = (both_observed, second_missing, second_missing.T, both_missing)
    return Pairs(*(pd.DataFrame(count, frame.columns, frame.columns) for count in counts))


def flux(data: object) -> pd.DataFrame:
    """Measure how each column's missing values connect to the other columns, as ``mice::flux``.

    Returns
    -------
    DataFrame
        Indexed by column. ``pobs`` is the fraction observed. ``influx`` is high where the column is
        missing and others are observed, and ``outflux`` where it is observed and others are
        missing, which makes it a useful predictor. ``ainb`` and ``aout`` are the mean inbound and
        outbound statistics, and ``fico`` is the fraction of its observed rows that are incomplete.
    """
    frame, missing = get_frame_and_mask(data)
    rr, rm, mr, mm = (counts.to_numpy() for counts in md_pairs(frame))
    observed, other_column_count = rr.diagonal(), frame.shape[1] - 1
    with np.errstate(divide="ignore", invalid="ignore"):
        measures = {
            "pobs": observed / len(frame),
            "influx": mr.sum(axis=1) / (mr + rr).sum(axis=1),
            "outflux": rm.sum(axis=1) / (rm + mm).sum(axis=1),
            "ainb": np.nansum(mr / (mr + mm), axis=1) / other_column_count,
            "aout": np.nansum(rm / (rm + rr), axis=1) / other_column_count,
            "fico": 1 - np.count_nonzero(~missing.any(axis=1)) / observed,
        }
    return pd.DataFrame(measures, frame.columns.to_flat_index().rename("variable"))
