"""The engines' data representation: a float matrix, a schema, and the names and order used in R."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from .arrays import Floats, Ints, Mask
from .labels import get_collation_key, make_syntactic_name

Kind = Literal["numeric", "integer", "logical", "nominal", "ordered"]


@dataclass(frozen=True)
class Column:
    """The schema of one encoded column.

    Attributes
    ----------
    label : hashable
        The user's name for the column.
    position : int
        Its index in the user's table, which distinguishes columns with the same name.
    kind : {"numeric", "integer", "logical", "nominal", "ordered"}
        R's type: double, integer, logical, factor or ordered factor.
    levels : tuple
        The categories, used or not, for the codes 0, 1, and so on. Empty for numbers, and
        ``(False, True)`` for a logical column.
    """

    label: Hashable
    position: int
    kind: Kind
    levels: tuple[Hashable, ...] = ()

    @property
    def is_number(self) -> bool:
        """Whether the values are quantities rather than codes."""
        return self.kind in ("numeric", "integer")

    @cached_property
    def codes(self) -> dict[Hashable, float]:
        """The code of each level."""
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def spelling_order(self) -> Ints:
        """The codes, sorted as R sorts their labels.

        mice and VIM sometimes convert factors to text and back, so their draws follow this order
        rather than the order of the levels.
        """
        codes = sorted(
            range(len(self.levels)), key=lambda code: get_collation_key(self.levels[code])
        )
        return np.array(codes, dtype=np.intp)

    @cached_property
    def r_name(self) -> str:
        """The name that the column has inside R."""
        return make_syntactic_name(f"v{self.position + 1}", self.label)

    @cached_property
    def r_levels(self) -> list[str]:
        """The names that the levels have inside R. They sort as the user's labels do."""
        width = len(str(len(self.levels)))
        ranks = np.argsort(self.spelling_order)
        return [
            make_syntactic_name(f"L{rank:0{width}}", level)
            for rank, level in zip(ranks, self.levels, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Table:
    """Encoded columns. Treat `values` as read-only.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_columns)
        Column-major float64. NaN marks a missing value; categories are codes from 0.
    columns : tuple of Column
    """

    values: Floats
    columns: tuple[Column, ...]

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def missing(self) -> Mask:
        """The mask of missing values."""
        return np.isnan(self.values)

    @cached_property
    def missing_counts(self) -> Ints:
        """The number of missing values in each column."""
        counts: Ints = self.missing.sum(axis=0)
        return counts

    @cached_property
    def limits(self) -> Floats:
        """The lowest and the highest value of each column, as two rows. NaN if it has none."""
        reducers = (np.fmin, np.fmax)
        return np.array(
            [reducer.reduce(self.values, axis=0, initial=np.nan) for reducer in reducers]
        )

    def observed(self, column: int) -> Floats:
        """Return the values of one column without its missing values."""
        values: Floats = self.values[:, column][~self.missing[:, column]]
        return values

    def take(self, columns: Iterable[int]) -> Table:
        """Return a table of the given columns."""
        indices = list(columns)
        if indices == list(range(len(self.columns))):
            return self
        return Table(self.values.T[indices].T, tuple(self.columns[j] for j in indices))

    def with_values(self, values: Floats) -> Table:
        """Return other rows or values under the same schema."""
        return Table(np.asfortranarray(values), self.columns)

    def relabel(self, columns: Iterable[Column]) -> Table:
        """Return the same values under another schema."""
        return Table(self.values, tuple(columns))

    def labels(self, columns: Iterable[int]) -> list[Hashable]:
        """Return the user's names for the given columns."""
        return [self.columns[j].label for j in columns]
