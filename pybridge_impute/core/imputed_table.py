"""`ImputedTable`, the data of an `Imputation` without its operations."""

from collections.abc import Mapping, Set
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ..common.notes import Note
from ..data.arrays import Floats, Ints, Mask
from ..data.containers import Container
from ..data.decode import can_store, fill_column
from ..data.frames import convert_to_factors, is_all_float, replace_column_arrays
from ..data.roles import Roles
from ..data.table import Column
from ..errors import ParameterError
from .task import Recipe


class Cells(NamedTuple):
    """The imputed cells of one column: encoded `values` of shape (m, len(rows)).

    A value is NaN where a ``not_applicable`` rule holds in that imputation only.
    """

    column: Column
    rows: Ints
    values: Floats


class Derivation(NamedTuple):
    """The record of a column that `assign` wrote.

    `missing` marks the rows in which it depends on a value that the input lacked. `origin` is the
    former status of a column that it replaced: in the imputation model, or excluded from it.
    `sources` are the positions of the input columns that it was computed from, and `is_external`
    is whether it also depends on data that the imputer did not see.
    """

    missing: Mask
    origin: Literal["added", "model", "excluded"]
    sources: frozenset[int] = frozenset()
    is_external: bool = False


def write_cells(frame: pd.DataFrame, cells: Mapping[int, Cells], draw: int) -> pd.DataFrame:
    """Return a copy of a table with one imputation written over its missing values."""
    if all(entry.column.is_number for entry in cells.values()) and is_all_float(frame):
        matrix = frame.to_numpy(copy=True)
        for position, (_, rows, values) in cells.items():
            matrix[rows, position] = values[draw]
        completed = pd.DataFrame(matrix, frame.index, frame.columns, copy=False)
        completed.attrs = deepcopy(frame.attrs)
        return completed
    arrays = {}
    for position, (column, rows, values) in cells.items():
        series = frame.iloc[:, position]
        widen = not can_store(series, column, values)
        arrays[position] = fill_column(series, column, rows, values[draw], widen=widen)
    return replace_column_arrays(frame, arrays)


@dataclass(frozen=True, eq=False, repr=False)
class ImputedTable:
    """The base of `Imputation`, whose docstring lists the public fields. Keys are positions."""

    data: pd.DataFrame
    m: int
    notes: list[Note]
    provenance: dict[str, Any]
    details: dict[str, Any]
    schema: dict[int, Column]  # The columns that were in the model.
    cells: dict[int, Cells]
    roles: Roles = field(default_factory=Roles)
    verbatim: bool = False
    # For each column, the predictors that a repair removed.
    withheld: dict[int, Set[int]] = field(default_factory=dict)
    container: Container = field(default_factory=Container)
    recipe: Recipe | None = None  # None unless this is the unmodified result of one run.
    state: dict[str, Any] = field(default_factory=dict)
    derived: dict[int, Derivation] = field(default_factory=dict)

    def frame(self, imputation: int = 0) -> pd.DataFrame:
        """Return a completed copy of the data as a DataFrame, whatever the input type."""
        if isinstance(imputation, int | np.integer) and -self.m <= imputation < self.m:
            return write_cells(self.data, self.cells, imputation)
        remedy = _R_ACTIONS.get(str(imputation), f"Use 0 to {self.m - 1}.")
        raise _ImputationIndexError(f"There is no imputation {imputation!r}. {remedy}")

    def r_frame(self, imputation: int | None = None) -> pd.DataFrame:
        """Return the data, or a completed copy, with its categories as factors.

        A categorical keeps its unused categories, on which ``as.numeric`` depends.
        """
        frame = self.data if imputation is None else self.frame(imputation)
        is_factor = [isinstance(dtype, pd.CategoricalDtype) for dtype in frame.dtypes]
        return convert_to_factors(
            frame, (c for c in self.schema.values() if not is_factor[c.position])
        )

    @property
    def where(self) -> pd.DataFrame:
        """True for the cells that were imputed, in at least one table."""
        mask = np.zeros(self.data.shape, dtype=bool)
        for position, cells in self.cells.items():
            mask[cells.rows, position] = True
        return pd.DataFrame(mask, self.data.index, self.data.columns)

    def get_input_missing(self) -> Mask:
        """Mark the applicable cells that the input lacked, or that derive from such a cell.

        `data` has more missing cells: a z-score differs between the imputations in every row.
        """
        missing = self.data.isna().to_numpy(bool).copy()
        for position, derivation in self.derived.items():
            missing[:, position] = derivation.missing
        for position, rows in self.roles.not_applicable.items():
            missing[:, position] &= ~rows
        return missing

    def get_input_positions(self) -> list[int]:
        """Return the positions of the columns that `assign` did not add."""
        added = {position for position, entry in self.derived.items() if entry.origin == "added"}
        return [position for position in range(self.data.shape[1]) if position not in added]

    def is_excluded(self, position: int) -> bool:
        """Return whether a column of the input was kept from predicting any other."""
        if position in self.derived:
            return self.derived[position].origin == "excluded"
        return position not in self.schema or position in self.roles.not_predictors


# The remedy for each `action` string that R's complete() accepts in place of a number.
_R_ACTIONS = frozendict(
    long="For the stacked tables, use .long().",
    stacked="For the stacked tables, use .long().",
    all="For all the tables, use list(imp).",
    broad="For the tables side by side, use pandas.concat(list(imp), axis=1).",
)


class _ImputationIndexError(ParameterError, IndexError):
    pass
