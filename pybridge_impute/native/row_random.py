"""Random numbers keyed by a row's contents, and so independent of the batch that contains it."""

from typing import Any

import numpy as np

from ..data.arrays import Floats, Keys

_GOLDEN_GAMMA, _UINT64_MASK = 0x9E3779B97F4A7C15, 2**64 - 1

# A single row is processed as Python integers, which is much faster than arrays of length 1.


def _hash_words(keys: Any) -> Any:
    # The output function of SplitMix64 (Steele, Lea and Flood, 2014).
    keys = (keys ^ (keys >> 30)) * 0xBF58476D1CE4E5B9 & _UINT64_MASK
    keys = (keys ^ (keys >> 27)) * 0x94D049BB133111EB & _UINT64_MASK
    return keys ^ (keys >> 31)


def compute_row_keys(values: Floats, seed: int) -> Keys:
    """Hash each row together with a seed."""
    keys: Any = int(seed) & _UINT64_MASK
    # One bit pattern for every NaN, and one for both zeros.
    bits = np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    for column in bits[0].tolist() if len(values) == 1 else bits.T:
        keys = _hash_words((keys + _GOLDEN_GAMMA & _UINT64_MASK) ^ column)
    return np.full(len(values), keys, dtype=np.uint64)


def draw_row_uniforms(keys: Keys, draw: int) -> Floats:
    """Return each row's uniform number `draw`, strictly between 0 and 1."""
    words: Any = keys.item() if len(keys) == 1 else keys
    bits = _hash_words(words + ((int(draw) + 1) * _GOLDEN_GAMMA & _UINT64_MASK) & _UINT64_MASK)
    return np.array(((bits >> 12) + 0.5) / 2**52, ndmin=1)
