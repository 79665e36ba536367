"""A 0/1 column for each observed category, for models that take only numbers."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..errors import LimitError
from .arrays import Floats, Ints
from .table import Table

MAX_CELLS = 1_000_000_000


@dataclass(frozen=True, eq=False)
class Dummies:
    """One-hot coding of a table's categories. ``Dummies(**dummies.get_state())`` is a copy.

    Attributes
    ----------
    widths : ndarray of int
        For each of the table's columns, its number of encoded columns.
    codes : ndarray
        For each encoded column, the category code that it indicates, or NaN if it is numeric.
    """

    widths: Ints
    codes: Floats

    @classmethod
    def from_table(cls, table: Table, *, by_frequency: bool = True) -> Self:
        """Find the observed categories, in order of descending frequency or else of code."""
        blocks = []
        for j, column in enumerate(table.columns):
            observed = np.array([np.nan]) if column.is_number else table.observed(j)
            codes, counts = np.unique(observed, return_counts=True)
            blocks.append(codes[np.argsort(-counts, kind="stable")] if by_frequency else codes)
        codes = np.concatenate([np.empty(0), *blocks])
        if len(table) * len(codes) > MAX_CELLS:
            raise LimitError(
                f"One-hot coding would need {len(table):,} x {len(codes):,} cells; the limit is "
                f"{MAX_CELLS:,}. List the columns with many categories in not_predictors."
            )
        return cls(np.array([len(block) for block in blocks], dtype=np.intp), codes)

    @property
    def source(self) -> Ints:
        """For each encoded column, the table's column that it came from."""
        return np.repeat(np.arange(len(self.widths)), self.widths)

    @property
    def blocks(self) -> list[slice]:
        """For each of the table's columns, its encoded columns."""
        return [slice(*bounds) for bounds in pairwise([0, *np.cumsum(self.widths).tolist()])]

    def encode(self, values: Floats) -> Floats:
        """Return rows with dummies for categories: all NaN if missing, all 0 if never observed."""
        encoded = values.take(self.source, axis=1)
        is_dummy = ~np.isnan(self.codes)
        if is_dummy.any():
            np.copyto(encoded, encoded == self.codes, where=is_dummy & ~np.isnan(encoded))
        return encoded

    def decode(self, encoded: Floats) -> Floats:
        """Return rows of the table. The largest dummy gives the category, the first in a tie."""
        values = np.full((len(encoded), len(self.widths)), np.nan)
        for j, block in enumerate(self.blocks):
            codes, scores = self.codes[block], encoded[:, block]
            if np.isnan(codes).any():
                values[:, j] = scores[:, 0]
            elif len(codes):
                is_observed = ~np.isnan(scores).any(axis=1)
                values[is_observed, j] = codes[scores.argmax(axis=1)[is_observed]]
        return values

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))
