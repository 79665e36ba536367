"""Batch parsing of the columns that hold only plain numbers and missing-value tokens.

It returns what `numbers.parse_numbers` would, with a few calls for many columns. A column that
needs any inference, such as one with units, leading zeros or dashes, is left to that function.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..data.arrays import Ints, Mask
from .cells import (
    MISSING_IN_TEXT,
    MISSING_IN_VALUES,
    ZERO_TOKENS,
    concatenate,
    find_character,
    get_bytes_and_offsets,
    is_in,
    match_pattern,
    split_batches,
)

_TOKENS = tuple({*MISSING_IN_TEXT, *MISSING_IN_VALUES}.difference(ZERO_TOKENS))
_MAX_INTEGER_LENGTH = 15  # Longer integers can lose digits in float64.


def parse_plain_columns(columns: Mapping[int, pa.Array], decimal: str) -> dict[int, Any]:
    """Return the values of the plain ones among equally long `columns`, under the same keys."""
    if not columns:
        return {}
    # The first cells exclude most columns of text and dates at little cost.
    first_cells = pa.concat_arrays([strings[:1] for strings in columns.values()])
    is_number = match_pattern(first_cells, f"-?[0-9]*[{decimal}]?[0-9]+(?:[eE][-+]?[0-9]+)?")
    is_candidate = is_number | is_in(first_cells, _TOKENS)
    keys = [key for key, is_kept in zip(columns, is_candidate, strict=True) if is_kept]
    parsed = (
        values
        for batch in split_batches([columns[key] for key in keys])
        for values in _parse_batch(batch, decimal)
    )
    return {key: values for key, values in zip(keys, parsed, strict=True) if values is not None}


def _parse_batch(batch: list[pa.Array], decimal: str) -> Iterator[Any]:
    """Yield each column's values, or None if it is not plain."""
    cells = concatenate(batch)
    is_observed = ~_find_tokens(cells).reshape(len(batch), -1)
    strings = pc.filter(cells, is_observed.ravel())
    counts = is_observed.sum(axis=1)
    is_float, is_integer = _classify_columns(strings, counts, decimal)
    is_plain = is_float | is_integer
    if not is_plain.all():
        strings = pc.filter(strings, is_plain.repeat(counts))
    if decimal == ",":
        strings = pc.replace_substring(strings, ",", ".")
    values = np.full(is_observed.shape, np.nan)
    try:
        values[is_observed & is_plain[:, np.newaxis]] = np.asarray(strings.cast(pa.float64()))
    except pa.ArrowInvalid:  # A cell such as 1-2 or 5%.
        if len(batch) == 1:
            yield None
        else:
            yield from _parse_batch(batch[: len(batch) // 2], decimal)
            yield from _parse_batch(batch[len(batch) // 2 :], decimal)
        return
    for j, column in enumerate(values):
        if not is_integer[j]:
            yield column if is_float[j] else None
        elif counts[j] == len(column):
            yield column.astype(np.int64)
        else:
            integers = np.where(is_observed[j], column, 0).astype(np.int64)
            yield pd.arrays.IntegerArray(integers, ~is_observed[j])


def _find_tokens(cells: pa.Array) -> Mask:
    """Return a mask of the missing-value tokens. None ends in a digit, so few cells are hashed."""
    data, offsets = get_bytes_and_offsets(cells)
    is_token: Mask = offsets[1:] == offsets[:-1]
    if len(data):
        last_bytes = data[offsets[1:] - 1]
        is_word = ((last_bytes < ord("0")) | (last_bytes > ord("9"))) & ~is_token
        is_token[is_word] = is_in(pc.filter(cells, is_word), _TOKENS)
    return is_token


def _classify_columns(strings: pa.Array, counts: Ints, decimal: str) -> tuple[Mask, Mask]:
    """Return which columns hold floats and which integers, provided that Arrow can parse them.

    `strings` has the observed cells of all columns, and `counts` their number in each column.
    """
    bounds = np.append(0, counts.cumsum())
    # Arrow also parses nan and inf, and an integer can have neither an exponent nor a plus sign.
    is_valid = (counts > 0) & ~find_character(strings, bounds, "nN" + ".,".replace(decimal, ""))
    is_float = is_valid & find_character(strings, bounds, decimal)
    if (is_integer := is_valid & ~is_float).any():
        is_integer &= ~find_character(strings, bounds, "eE+")
        data, offsets = get_bytes_and_offsets(strings)
        lengths, first_bytes = np.diff(offsets), data[offsets[:-1]]
        is_lossy = (lengths > _MAX_INTEGER_LENGTH) | ((lengths > 1) & (first_bytes == ord("0")))
        is_integer &= np.diff(np.searchsorted(np.flatnonzero(is_lossy), bounds)) == 0
    return is_float, is_integer
