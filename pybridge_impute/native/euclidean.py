"""Nearest complete rows, by Euclidean distance over each row's observed columns."""

import numpy as np

from ..data.arrays import Floats, Ints, Mask
from .jit import kernel

_DONOR_CHUNK_SIZE = 1024  # Keeps the running sums in the L1 cache.


@kernel
def find_nearest_rows(rows: Floats, donors: Floats, is_number: Mask, k: int) -> tuple[Ints, Floats]:
    """Return each row's `k` nearest donors and their distances. The first donor wins a tie.

    `donors` has a row for each column. Categories are 1 apart if they differ.
    """
    neighbors = np.zeros((len(rows), k), np.intp)
    best = np.full((len(rows), k), np.inf)
    for start in range(0, donors.shape[1], _DONOR_CHUNK_SIZE):
        squares = np.empty(min(_DONOR_CHUNK_SIZE, donors.shape[1] - start))
        for i in range(len(rows)):
            squares[:] = 0
            for j in range(rows.shape[1]):
                value, donor_values = rows[i, j], donors[j][start : start + len(squares)]
                if np.isnan(value):
                    continue
                if is_number[j]:
                    for d in range(len(squares)):
                        squares[d] += (donor_values[d] - value) ** 2
                else:
                    for d in range(len(squares)):
                        squares[d] += donor_values[d] != value
            for d in range(len(squares)):
                if squares[d] < best[i, k - 1]:
                    rank = k - 1
                    while rank and squares[d] < best[i, rank - 1]:
                        best[i, rank], neighbors[i, rank] = (
                            best[i, rank - 1],
                            neighbors[i, rank - 1],
                        )
                        rank -= 1
                    best[i, rank], neighbors[i, rank] = squares[d], start + d
    return neighbors, np.sqrt(best)
