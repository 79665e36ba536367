"""The input of a method, `Job`; its output, `Fill`; and the record of its R calls."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from ..common.formatting import format_list
from ..common.notes import Notes
from ..data.arrays import Floats, Keys, Mask, get_true_indices
from ..data.frames import get_column_positions
from ..data.roles import Roles
from ..data.scaling import Units
from ..data.table import Table
from ..native.stream import RStream

Bounds = Mapping[int, tuple[float, float]]


@dataclass(frozen=True, eq=False)
class Job:
    """The input of a method: a numeric table, and the role of each column.

    A method may add to its notes, but must not otherwise modify it. A missing value that is not
    in `wanted` may still be filled inside the model, but is never written to the result.

    Attributes
    ----------
    table : Table
        The modelled columns, in the user's order. ``table.values`` is a float matrix with NaN
        for missing values and codes from 0 for categories; ``table.columns`` describes each.
    labels : tuple
        The names of all the user's columns, including those excluded from the model.
    wanted : ndarray of bool, shaped as the table
        The missing values that the result must fill.
    imputable, predictive : ndarray of bool, one for each column
        Whether the column may be imputed, and whether it may be used to impute others.
    notes : Notes
        Collects messages for the user: ``remark``, ``caution``, ``repair`` and ``refuse``.
    roles : Roles
    bounds : dict
        For a column's position, the minimum and maximum imputed value, in the user's units.
    units : Units
        The rescaling that was applied to `table`.
    for_fit : bool
        Whether `transform` may be called later, so that a fitted model should be kept.
    binary : dict
        For the position of each numeric 0/1 column whose imputed values are rounded, the threshold.
    filters : dict
        For the position of a column with a ``not_applicable`` rule, the positions of the imputable
        columns that the rule reads. Its cells are in `wanted` wherever one of theirs is, and the
        rule is evaluated on each completed table afterwards.
    """

    table: Table
    labels: tuple[Hashable, ...]
    wanted: Mask
    imputable: Mask
    predictive: Mask
    notes: Notes
    roles: Roles = field(default_factory=Roles)
    bounds: Bounds = field(default_factory=dict)
    units: Units = field(default_factory=Units)
    for_fit: bool = False
    binary: Mapping[int, float] = field(default_factory=dict)
    filters: Mapping[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def analysed(self) -> Mask:
        """For each column, whether it is in the model that ``analysis`` names."""
        return np.array([c.position in self.roles.analysis for c in self.table.columns], bool)

    def find(self, names: object, option: str) -> list[int]:
        """Return the table indices of the columns in `names`, skipping unmodelled columns."""
        index_of = {column.position: j for j, column in enumerate(self.table.columns)}
        return [
            index_of[p] for p in get_column_positions(self.labels, names, option) if p in index_of
        ]

    def by_column(self, mapping: Mapping[Any, Any], option: str) -> dict[int, Any]:
        """Convert the keys of `mapping` from column names to table indices."""
        return {j: value for name, value in mapping.items() for j in self.find([name], option)}

    def r_names(self, names: object, option: str) -> list[str] | None:
        """Return the names in R of the columns that an option names, or None if it names none."""
        return [self.table.columns[j].r_name for j in self.find(names, option)] or None

    def names(self, columns: Iterable[int]) -> str:
        """Format the names of the columns at these indices, for a message."""
        return format_list(self.table.labels(columns))

    def leaving(self, columns: Iterable[int]) -> Job:
        """Return the job with the columns at these indices marked as not imputable."""
        imputable = self.imputable.copy()
        imputable[list(columns)] = False
        return replace(self, imputable=imputable, wanted=self.wanted & imputable)

    def take(self, columns: list[int]) -> Job:
        """Return the job restricted to `columns`, all of which are marked as predictors."""
        return replace(
            self,
            table=self.table.take(columns),
            wanted=self.wanted[:, columns],
            imputable=self.imputable[columns],
            predictive=np.ones(len(columns), dtype=bool),
        )


@dataclass(frozen=True, eq=False)
class RCall:
    """The record of an R call, from which a standalone script is generated.

    Attributes
    ----------
    script : str
        The stem of its file in ``r/scripts``.
    table : Table
        The data that was passed.
    arguments : mapping
        Its other arguments, by R's names.
    constants : tuple of int
        The indices of the constant columns that were filled before the call.
    function : str
        The R code of the function, where the script is ``method``.
    """

    script: str
    table: Table
    arguments: Mapping[str, object]
    constants: tuple[int, ...] = ()
    function: str = ""


@dataclass(frozen=True, eq=False)
class Fill:
    """The cells that a method imputed.

    Attributes
    ----------
    cells : dict
        For a column index, an array of shape (n_imputations, n_missing) with a value or NaN for
        each missing value, in row order. It may be one-dimensional for a single imputation.
    details : dict
        Diagnostics for `Imputation.details`.
    r_call : RCall, optional
    left : ndarray of bool, shaped as the table, optional
        Requested cells that the method deliberately leaves missing and explains in the notes. Any
        other requested cell with no value is an error.
    withheld : dict
        For a column index, the columns that a repair removed from its predictors.
    state : dict
        The data for `Imputation.state`, which is needed to continue the run.
    model : RowModel, optional
        The model for new rows, if `fill` has already built it.
    """

    cells: dict[int, Floats]
    details: dict[str, Any] = field(default_factory=dict)
    r_call: RCall | None = None
    model: RowModel | None = None
    left: Mask | None = None
    withheld: Mapping[int, Iterable[int]] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job, *completed: Floats, **details: Any) -> Fill:
        """Return the cells of one or more completed copies of ``job.table.values``."""
        cells_by_imputation = [
            extract_missing_cells(job.table, np.asarray(values, np.float64)) for values in completed
        ]
        return cls(
            {
                j: np.array([cells[j] for cells in cells_by_imputation])
                for j in cells_by_imputation[0]
            },
            details,
        )


class RowModel(Protocol):
    """A model that imputes each new row independently, from training data only."""

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        """Return a filled copy of `rows`. Any randomness comes from `keys`, one for each row."""


def extract_missing_cells(table: Table, completed: Floats) -> dict[int, Floats]:
    """Return the cells of a completed matrix that are missing in the table."""
    return {j: completed[table.missing[:, j], j] for j in get_true_indices(table.missing_counts)}


def find_constant_columns(table: Table) -> list[int]:
    """Return the indices of the columns whose observed values are all equal."""
    return get_true_indices(table.limits[0] == table.limits[1])


def fill_constant_columns(table: Table, columns: Iterable[int]) -> Table:
    """Return a table in which the constant `columns` have their missing values filled."""
    indices = list(columns)
    if not indices:
        return table
    values = table.values.copy(order="F")
    values[:, indices] = np.fmax.reduce(values[:, indices], axis=0)
    return table.with_values(values)


@dataclass(frozen=True, eq=False)
class Recipe:
    """The initial random stream, the units, and each R call with the column positions it imputed.

    A call is None where the method did not run in R.
    """

    stream: RStream
    units: Units
    calls: list[tuple[RCall | None, list[int]]]
    bounds: Bounds = field(default_factory=dict)
