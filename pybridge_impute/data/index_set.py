"""A set of column indices in one bit for each column."""

from collections.abc import Iterable, Iterator, Set
from numbers import Integral
from typing import Any

import numpy as np

from .arrays import get_true_indices


class IndexSet(Set[int]):
    """An immutable set of small non-negative integers.

    A ``frozenset`` of nearly all columns, for each of 5,000 columns, would take gigabytes. This
    class is for such sets. Its operators return a ``frozenset``, and it is stored as one.
    """

    def __init__(self, indices: Iterable[int] = ()) -> None:
        members = np.array(indices if isinstance(indices, np.ndarray) else list(indices), np.intp)
        self._bits = np.packbits(np.bincount(members) > 0)

    @classmethod
    def _from_iterable[T](cls, items: Iterable[T]) -> frozenset[T]:
        return frozenset(items)

    def __contains__(self, index: object) -> bool:
        if not isinstance(index, Integral):
            return False
        byte, bit = divmod(int(index), 8)
        return 0 <= byte < len(self._bits) and bool(self._bits[byte] & (128 >> bit))

    def __iter__(self) -> Iterator[int]:
        return iter(get_true_indices(np.unpackbits(self._bits)))

    def __len__(self) -> int:
        return int(np.bitwise_count(self._bits).sum())

    def __hash__(self) -> int:
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return frozenset, (list(self),)

    def __repr__(self) -> str:
        return f"IndexSet({list(self)})"
