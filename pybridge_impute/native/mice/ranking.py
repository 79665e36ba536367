"""The current state of one chain, kept in the form that trees need."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg.blas import daxpy, ddot, dnrm2

from ...data.arrays import Floats, Ints
from ...data.design import build_design_matrix, get_contrasts
from ...data.table import Column, Table
from ..forest.bins import Bins
from ..forest.splits import Rows
from ..jit import kernel

# Above this many levels, rounding error dominates even the leading digits of R's contr.poly.
_MAX_POLYNOMIAL_LEVELS = 22


class Variables(NamedTuple):
    """Predictors of shape (variable, case), prepared for splitting."""

    values: Floats
    ranks: Rows
    bins: Bins

    @classmethod
    def allocate(cls, *shape: int) -> Variables:
        """Allocate zeroed variables of the given `shape`."""
        bins = Bins(np.zeros(shape, np.uint32), np.ones(shape[0], np.intp))
        return cls(np.zeros(shape), np.zeros(shape, np.uint32), bins)

    @classmethod
    def from_values(cls, values: Floats) -> Variables:
        """Rank and bin `values`."""
        variables = cls.allocate(*values.shape)
        for variable, row in enumerate(values):
            variables.set_values(variable, row, row)
        return variables

    def set_values(self, variable: int, values: Floats, keys: Floats | Rows) -> None:
        """Replace one variable's values. `keys` must sort in the same order as `values`."""
        self.values[variable], order = values, keys.argsort(kind="stable")
        self.bins.counts[variable] = _rank_and_bin(
            self.values[variable], order, self.ranks[variable], self.bins.codes[variable]
        )


@kernel
def _rank_and_bin(values: Floats, order: Ints, ranks: Rows, codes: Rows) -> int:
    # Writes each case's rank and the index of its distinct value. Returns the distinct count.
    count, last = 0, np.nan
    for rank in range(len(order)):
        case = np.uintp(order[rank])
        count, last = count + (values[case] != last), values[case]
        ranks[case], codes[case] = rank, count - 1
    return count


class RankedVariables:
    """A workspace's variables as R holds them, to the last bit, and their ranks.

    A case can lie exactly on a tree's threshold, so the workspace's centred values cannot be used.
    Ranks are computed on demand, and only for the columns that have changed.
    """

    def __init__(self, table: Table, spans: Mapping[int, range]) -> None:
        self._table, self._spans = table, spans
        self._changed: dict[int, tuple[Ints, Floats]] = {}

    def write(self, column: int, cases: Ints, values: Floats) -> None:
        """Record that `column` has the table's values, except for `values` at `cases`."""
        self._changed[column] = cases, values

    @cached_property
    def _variables(self) -> Variables:
        shape = max((span.stop for span in self._spans.values()), default=0), len(self._table)
        return Variables.allocate(*shape)

    def get_current(self) -> Variables:
        """Apply the pending writes and return the variables."""
        variables = self._variables
        while self._changed:
            j, (cases, written) = self._changed.popitem()
            column, span, cells = self._table.columns[j], self._spans[j], self._table.values[:, j]
            cells = cells.copy()
            cells[cases] = written
            if column.kind in ("nominal", "ordered"):
                coding, codes = _get_contrasts(column), np.nan_to_num(cells).astype(np.intp)
                for variable, scores in zip(span, coding.T, strict=True):
                    # numpy sorts small integers by radix.
                    keys = np.searchsorted(np.sort(scores), scores).astype(np.uint16)
                    variables.set_values(variable, scores[codes], keys[codes])
            elif len(span):
                variables.set_values(span.start, cells, cells)
        return variables

    def build_design(self, variables: Ints, cases: Ints) -> Floats:
        """Return `variables` of the original table at `cases`, coded as new rows are."""
        rows = self._table.with_values(self._table.values[cases])
        first = min(span.start for span in self._spans.values())
        return np.ascontiguousarray(build_design_matrix(rows, self._spans).T[variables - first])


def _get_contrasts(column: Column) -> Floats:
    if column.kind == "ordered" and 1 < len(column.levels) <= _MAX_POLYNOMIAL_LEVELS:
        return compute_r_polynomial_contrasts(len(column.levels))
    return get_contrasts(column)


@cache
def compute_r_polynomial_contrasts(count: int) -> Floats:
    """Return ``contr.poly(count)`` with R's rounding errors.

    Levels that should have equal scores differ there in the last bit, and a tree splits between
    them. The errors are those of Householder's QR decomposition in BLAS's vector operations.
    """

    def reflect(vector: Floats, reflector: Floats) -> None:
        tail = vector[-len(reflector) :]
        tail[:] = daxpy(reflector, tail, a=-ddot(reflector, tail) / reflector[0])

    powers = (np.arange(count) - (count - 1) / 2) ** np.arange(count)[:, np.newaxis]
    basis, reflectors = np.zeros((count, count)), list[Floats]()
    for degree, power in enumerate(powers):
        for reflector in reflectors:
            reflect(power, reflector)
        subvector = power[degree:]
        basis[degree, degree] = subvector[0]
        if len(subvector) > 1:
            length = dnrm2(subvector) * (-1 if subvector[0] < 0 else 1)
            reflectors.append(subvector * (1 / length) + (np.arange(len(subvector)) == 0))
            basis[degree, degree] = -length
        for reflector in reversed(reflectors):
            reflect(basis[degree], reflector)
    squares = (basis**2).cumsum(axis=1, dtype=np.longdouble)[:, -1].astype(np.float64)
    polynomials: Floats = (basis.T / np.sqrt(squares))[:, 1:]
    return polynomials
