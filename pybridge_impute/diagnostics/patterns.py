"""Missing-data patterns, and counts of missing values by variable, case and pair of variables."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.arrays import Floats, Ints, Mask
from ..data.encode import to_floats
from ..data.frames import as_frame
from ..errors import DataError


class Patterns(NamedTuple):
    """The distinct rows of a mask in lexicographic order, their counts, and each row's index."""

    masks: Mask
    counts: Ints
    pattern_indices: Ints

    def sort_by_count(self) -> tuple[Mask, Ints]:
        """Return the masks and counts by descending count. Ties keep their order of occurrence."""
        occurrence_order = pd.unique(self.pattern_indices)
        order = occurrence_order[np.argsort(-self.counts[occurrence_order], kind="stable")]
        return self.masks[order], self.counts[order]

    def compute_means(self, values: Floats) -> Floats:
        """Return the mean of each column in each pattern."""
        sums = np.column_stack([np.bincount(self.pattern_indices, column) for column in values.T])
        means: Floats = sums / self.counts[:, np.newaxis]
        return means


def get_frame_and_mask(data: object) -> tuple[pd.DataFrame, Mask]:
    """Return the user's table and a column-major mask of its missing values."""
    frame = as_frame(data)
    if frame.empty:
        raise DataError(f"The table is empty: {len(frame)} rows and {frame.shape[1]} columns.")
    missing = np.empty(frame.shape, dtype=bool, order="F")
    for position, (_, series) in enumerate(frame.items()):
        # A nullable float column can contain a NaN that isna() does not detect.
        is_float = series.dtype.kind == "f"
        missing[:, position] = np.isnan(to_floats(series)) if is_float else series.isna()
    return frame, missing


def find_patterns(missing: Mask) -> Patterns:
    """Group rows by their set of missing columns."""
    keys = np.zeros(len(missing), dtype=np.intp)
    for number, column in enumerate(np.flatnonzero(missing.any(axis=0)), start=1):
        keys = 2 * keys + missing[:, column]
        if number % 32 == 0:  # Ranks preserve the order, and free 32 more bits.
            keys = pd.factorize(keys, sort=True)[0]
    pattern_indices = pd.factorize(keys, sort=True)[0]
    counts = np.bincount(pattern_indices)
    representative_rows = np.empty(len(counts), dtype=np.intp)
    representative_rows[pattern_indices] = np.arange(len(missing))
    return Patterns(missing[representative_rows], counts, pattern_indices)
