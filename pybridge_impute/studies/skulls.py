"""Data for the craniofacial study: a synthetic table, or the measurements in a user's table."""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import zscore

import pybridge_impute as pbi
from pybridge_impute.common.checks import check_count
from pybridge_impute.common.formatting import format_list
from pybridge_impute.errors import DataError
from pybridge_impute.studies import common
from pybridge_impute.studies.common import Names, joined

CHILD_COUNT, MAX_ROWS = 32, 100
LOADING = 0.9  # The correlation of each synthetic measurement with growth. The paper gives none.
TABLE_2 = common.published("craniofacial_table2", "variable")


def make_synthetic_table(seed: int = 0) -> pd.DataFrame:
    """Return 32 synthetic children, with exactly the means and variances of Table 2."""
    rng = np.random.default_rng(seed)
    months = np.linspace(4, 190, CHILD_COUNT).round()
    growth = zscore(np.sqrt(months), ddof=1)[:, np.newaxis]
    noise = rng.normal(size=(CHILD_COUNT, len(TABLE_2)))
    values = pd.DataFrame(LOADING * growth + np.sqrt(1 - LOADING**2) * noise, columns=TABLE_2.index)
    table: pd.DataFrame = (
        values.apply(zscore, ddof=1) * TABLE_2["variance"] ** 0.5 + TABLE_2["mean"]
    )
    return table.rename_axis(columns=None).assign(age_months=months)


def select_measurements(
    data: pd.DataFrame, columns: Names, age: str | None, rows: int | None, seed: int
) -> tuple[pd.DataFrame, pd.Series[float], list[str]]:
    """Return the measurements to mask, each row's age or else size, and a description."""
    numbers = data.select_dtypes("number").astype(float)
    ages = [c for c in numbers.columns if re.match(r"(?i)age(?![a-z])", str(c))]
    ages = common.columns_of(numbers, age, "age") or ages[:1]
    selected = common.columns_of(numbers, columns, "columns")
    table = numbers[
        selected or [c for c in numbers.columns if c not in ages and not _is_code(data, c)]
    ]
    if table.shape[1] < 3 or len(table) < 10:
        raise DataError(
            "The study needs at least 10 rows and 3 columns of measurements, but there are "
            f"{len(table)} and {table.shape[1]}. Name the measurements in columns."
        )
    descriptions = [f"The table has {len(table):,} rows and {table.shape[1]} measurements."]
    if others := [c for c in data if c not in table and c not in ages]:
        descriptions.append(f"Left out as not measurements: {format_list(others, 20)}.")
    nonzero = table.mask(table == 0)
    has_outlying_zero = (
        (table == 0).any() & (table.min() == 0) & (nonzero.mean() > 4 * nonzero.std())
    )
    if zero_coded := list(table.columns[has_outlying_zero & (nonzero.nunique() > 2)]):
        table = table.mask((table == 0) & table.columns.isin(zero_coded))
        descriptions.append(
            f"A 0 was read as “not measured” in {joined(zero_coded)}, where it lies over four "
            "standard deviations below the other values. Such cells are imputed but never scored."
        )
    if rows is None:
        rows = len(table) if len(table) <= MAX_ROWS else CHILD_COUNT
    check_count("rows", rows, 10, len(table))
    selected_rows = np.sort(pbi.RStream(seed).sample(len(table), rows))
    if rows < len(table):
        descriptions.append(
            f"As the paper is about small tables, {rows} rows were drawn at random. The option "
            "rows changes that."
        )
    table = table.iloc[selected_rows].reset_index(drop=True)
    if ages:
        return (
            table,
            numbers[ages[0]].iloc[selected_rows].reset_index(drop=True),
            [" ".join(descriptions)],
        )
    descriptions.append(
        "There is no age column, so size, the mean standardised measurement, is used."
    )
    size = table.apply(zscore, ddof=1, nan_policy="omit").mean(axis=1)
    return table, size.rename("size"), [" ".join(descriptions)]


def _is_code(data: pd.DataFrame, name: Any) -> bool:
    """Return whether a numeric column is a flag, an identifier, or a recoding of a text column."""
    distinct_count = data[name].nunique()
    if distinct_count <= 2 or pbi.diagnostics.is_identifier(data[name]):
        return True
    return distinct_count <= data[name].count() / 2 and any(
        data[text].nunique() == distinct_count == len(data[[name, text]].dropna().drop_duplicates())
        for text in data.select_dtypes(exclude="number")
    )
