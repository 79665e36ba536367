"""The `HotDeck` estimator."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..common.formatting import format_list
from ..core.estimator import Imputer
from ..core.row_models import (
    compute_class_keys,
    exclude_structure_columns,
    fill_table,
    get_donor_values,
)
from ..core.task import Fill, Job, RowModel
from ..data.arrays import Floats, Keys
from ..data.encode import encode_like, get_content_type
from ..data.frames import as_frame, get_column_positions
from ..data.roles import Columns
from ..errors import DataError
from ..native.row_random import draw_row_uniforms
from ..native.stream import RStream


@dataclass(kw_only=True, eq=False, repr=False)
class HotDeck(Imputer):
    """Each missing value gets an observed value of its column, drawn at random with replacement.

    Parameters
    ----------
    by : list of names, optional
        Draw among the rows that agree in these columns, which are not imputed themselves. Where a
        class has no donor or is unknown, the columns are dropped one by one from the last.
    donors : DataFrame, optional
        Draw from this table instead, such as an earlier survey: a cold deck. Columns are matched
        by name.
    """

    by: Columns = None
    donors: pd.DataFrame | None = None

    name = "hot_deck"
    uses_predictors = False
    chooses_predictors = True
    keeps_training_values = False  # The row model stores only the donor columns.

    def get_required_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        # A cold deck can fill a column that is wholly empty.
        donor_labels = {
            label
            for label, series in (() if self.donors is None else as_frame(self.donors).items())
            if get_content_type(series) in ("numeric", "integer") and series.notna().any()
        }
        return get_column_positions(labels, self.by, "by") + [
            position for position, label in enumerate(labels) if label in donor_labels
        ]

    def prepare(self, job: Job) -> Job:
        return exclude_structure_columns(job, self.by, "by")

    def fill(self, job: Job, stream: RStream) -> Fill:
        pool = self._build_donor_pool(job)
        cells = fill_table(job.table, pool, stream)
        if widened := [
            j for j, rows in pool.fallback_counts.items() if rows and job.wanted[:, j].any()
        ]:
            job.notes.caution(
                f"Some missing values in {job.names(widened)} have no donor in their class of "
                f"{job.names(pool.by)}, or no known class.",
                correction="Their donors were drawn from a wider class.",
                code="no_donor_in_class",
                columns=job.table.labels(widened),
            )
        return Fill(cells)

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return self._build_donor_pool(job)

    def model_state(self, model: _DonorPool) -> dict[str, Any]:
        return {"values": model.values, "by": model.by}

    def restore_model(self, job: Job, state: dict[str, Any]) -> RowModel:
        return _DonorPool(**state)

    def _build_donor_pool(self, job: Job) -> _DonorPool:
        by = job.find(self.by, "by")
        if self.donors is None:
            return _DonorPool(get_donor_values(job, by), by)
        frame = as_frame(self.donors)
        values = np.full((len(frame), len(job.table.columns)), np.nan)
        for j, column in enumerate(job.table.columns):
            needed = j in by or job.wanted[:, j].any()
            if needed or (job.imputable[j] and column.label in frame.columns):
                values[:, j] = _encode_donor_column(frame, job, j, is_class=j in by)
        return _DonorPool(values, by)


def _encode_donor_column(frame: pd.DataFrame, job: Job, j: int, *, is_class: bool) -> Floats:
    """Return a column of the donor table, encoded as the job's."""
    column = job.table.columns[j]
    indices = [index for index, label in enumerate(frame.columns) if label == column.label]
    if len(indices) != 1 or frame.iloc[:, indices[0]].isna().all():
        raise DataError(
            f"donors must have exactly one column {column.label!r}, with observed values. Add it, "
            "or name it in never_impute and not in by."
        )
    series = frame.iloc[:, indices[0]]
    if column.is_number and get_content_type(series) in ("text", "category", "other"):
        raise DataError(
            f"Column {column.label!r} is numeric in the data but not in donors. Convert it to "
            "numbers."
        )
    values = encode_like(series, column)
    if np.isinf(values).any():
        raise DataError(
            f"Column {column.label!r} of donors has infinite values. Replace them with NaN."
        )
    unknown = series[np.isnan(values) & series.notna().to_numpy(bool)].unique()
    if len(unknown) and not (is_class or column.is_number):
        raise DataError(
            f"Column {column.label!r} of donors has {format_list(unknown)}, which the table lacks. "
            "Make the table's column a categorical that has them, or drop those donors."
        )
    return values


@dataclass(eq=False)
class _DonorPool:
    values: Floats
    by: list[int]
    # For each column, the number of cells in the last batch with no donor in their class.
    fallback_counts: dict[int, int] = field(default_factory=dict)

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        filled = rows.copy()
        for depth in range(len(self.by), -1, -1):
            recipient_keys, has_class = compute_class_keys(rows, self.by[:depth])
            donor_keys, _ = compute_class_keys(self.values, self.by[:depth])
            order = np.argsort(donor_keys, kind="stable")
            for j in np.flatnonzero(np.isnan(filled).any(axis=0)).tolist():
                donors = order[~np.isnan(self.values[order, j])]
                missing = np.flatnonzero(np.isnan(filled[:, j]) & has_class)
                first = np.searchsorted(donor_keys[donors], recipient_keys[missing])
                count = (
                    np.searchsorted(donor_keys[donors], recipient_keys[missing], side="right")
                    - first
                )
                drawn = first + (draw_row_uniforms(keys[missing], j) * count).astype(np.intp)
                filled[missing[count > 0], j] = self.values[donors[drawn[count > 0]], j]
                if depth == len(self.by):
                    self.fallback_counts[j] = int(np.isnan(filled[:, j]).sum())
        return filled
