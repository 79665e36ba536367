"""The trials of a cross-check: runs of both imputers, with their cells in a common encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.notes import Note
from ...core.estimator import Imputer
from ...core.registry import get_method_label, make_imputer
from ...data.arrays import Floats, Ints, Mask
from ...data.encode import encode_column, encode_like, get_content_type
from ...data.frames import get_column_positions
from ...data.scaling import Scaler
from ...data.table import Column
from ...errors import DataError
from ...native.stream import RStream
from ..resampling.sample import clear_estimator_seeds
from ..runner.run import run_tasks


class IncompleteColumn(NamedTuple):
    """A column's missing rows, and its standard deviation (for categories, of their dummies)."""

    column: Column
    rows: Ints
    spread: float

    def find_differences(self, a: Floats, b: Floats, tolerance: float) -> Mask:
        """Return a mask of the values that differ. Two missing values are equal."""
        absolute_tolerance = tolerance * self.spread if self.column.is_number else 0
        # The relative tolerance allows for the rounding error of large numbers.
        return ~np.isclose(
            a, b, rtol=4 * np.finfo(float).eps, atol=absolute_tolerance, equal_nan=True
        )

    def compute_mean(self, values: Floats) -> Floats:
        """Return the filled cells' mean, or each category's fraction. NaN if none is filled."""
        points = values[~np.isnan(values), np.newaxis]
        if not self.column.is_number:
            points = points == np.arange(len(self.column.levels))
        mean: Floats = points.mean(axis=0) if len(points) else np.full(points.shape[1], np.nan)
        return mean


def find_incomplete_columns(frame: pd.DataFrame, categorical: object) -> list[IncompleteColumn]:
    """Return each column that has missing values, and that an imputer could fill."""
    categorical_positions, columns = (
        get_column_positions(frame.columns, categorical, "categorical"),
        [],
    )
    for position, (_, series) in enumerate(frame.items()):
        if get_content_type(series) != "other":
            values, column = encode_column(
                series, position, categorical=position in categorical_positions
            )
            if (is_missing := np.isnan(values)).any():
                spread = _compute_spread(values[np.isfinite(values)], column)
                columns.append(IncompleteColumn(column, np.flatnonzero(is_missing), spread))
    return columns


def _compute_spread(values: Floats, column: Column) -> float:
    if not column.is_number:
        fractions = np.unique(values, return_counts=True)[1] / max(len(values), 1)
        return float(np.sqrt(1 - np.square(fractions).sum())) or 1.0
    scaler = Scaler.from_values(values[:, np.newaxis], ddof=0)
    return float(scaler.scale[0] if scaler.varies[0] else abs(scaler.centre[0]) or 1)


@dataclass(eq=False)
class Side:
    """One of the two imputers, and what its runs have reported."""

    name: str
    label: str
    imputer: Imputer
    notes: dict[str, None] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_method(cls, name: str, method: object) -> Side:
        # With no R, a default that fell back to Python would be checked against itself.
        imputer = make_imputer(method).with_default_engine("r")
        side = cls(name, get_method_label(method), clear_estimator_seeds(imputer))
        if imputer.random_state is not None or side.imputer is not imputer:
            side.notes["Its own seed was replaced by the cross-check's."] = None
        return side


@dataclass(eq=False)
class Trial:
    """Runs two imputers on a table."""

    frame: pd.DataFrame
    columns: list[IncompleteColumn]
    sides: tuple[Side, Side]
    n_jobs: int | None
    progress: bool | None
    means_only: bool = False

    def run(self, seeds_a: Sequence[int], seeds_b: Sequence[int]) -> list[tuple[Floats, Floats]]:
        """Return for each column both imputers' values, of shape (seeds, imputations, cells).

        With `means_only`, the last axis holds `IncompleteColumn.compute_mean` of the cells.
        """
        pairs = zip(seeds_a, seeds_b, strict=True)
        tasks = [task for pair in pairs for task in enumerate(pair)]
        run = run_tasks(
            _impute_cells,
            tasks,
            shared=(
                self.frame,
                self.columns,
                [side.imputer for side in self.sides],
                self.means_only,
            ),
            n_jobs=self.n_jobs,
            progress=self.progress,
            label="Cross-checking",
            batched=False,
        )
        for (index, seed), result in zip(tasks, run.results, strict=True):
            side = self.sides[index]
            if result.failure is not None:
                # Dropping the failed runs would introduce selection bias.
                raise DataError(
                    f"Imputer {side.name}, {side.label}, failed with seed {seed}: {result.failure}"
                )
            _, notes, provenance = result.value
            side.notes |= dict.fromkeys([*notes, *result.warnings])
            side.provenance = side.provenance or provenance
        by_column = zip(*(cells for cells, _, _ in run.values), strict=True)
        return [(np.array(runs[::2]), np.array(runs[1::2])) for runs in by_column]


def _impute_cells(
    shared: tuple[pd.DataFrame, list[IncompleteColumn], list[Imputer], bool], task: tuple[int, int]
) -> tuple[list[Floats], list[Note], dict[str, Any]]:
    (frame, columns, imputers, means_only), (index, seed) = shared, task
    original_state = imputers[index].random_state
    stream = (
        RStream(seed, original_state.sample_kind) if isinstance(original_state, RStream) else seed
    )
    imputation = make_imputer(imputers[index], random_state=stream).impute(frame)
    tables = map(imputation.frame, range(imputation.m))
    draws = [
        [encode_like(table.iloc[:, column.position], column)[rows] for column, rows, _ in columns]
        for table in tables
    ]
    cells = [np.array(column) for column in zip(*draws, strict=True)]
    if means_only:
        pairs = zip(columns, cells, strict=True)
        cells = [np.apply_along_axis(column.compute_mean, 1, values) for column, values in pairs]
    return cells, imputation.notes, imputation.provenance
