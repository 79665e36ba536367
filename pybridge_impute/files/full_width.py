"""Conversion of values that were typed in full-width characters, as on East Asian keyboards."""

import re
import unicodedata
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from .cells import RawColumn, is_in
from .numbers import CURRENCY_SIGNS

# Not NFKC of a whole cell, which would also turn a superscript exponent into one more digit.
HALF_WIDTH_FORMS = {
    code: unicodedata.normalize("NFKC", chr(code)) for code in (0x3000, *range(0xFF01, 0xFF5F))
}
# In kana mode, the minus and period keys type U+30FC and U+3002.
_VALUE_FORMS = HALF_WIDTH_FORMS | {0x30FC: "-", 0x3002: "."}
# A full-width comma is converted only before three digits. Elsewhere it separates listed answers.
_VALUE = re.compile(
    f"(?:[ -~\u2212{CURRENCY_SIGNS}年月日\u3000\u3002\u30fc\uff01-\uff0b\uff0d-\uff5e]"
    "|\uff0c[0-9\uff10-\uff19]{3})+"
)


def convert_cell_width(text: str) -> str:
    """Return `text` in half-width characters if it may be a number, date or missing-value token."""
    return text if text.isascii() or not _VALUE.fullmatch(text) else text.translate(_VALUE_FORMS)


def convert_column_width(cells: RawColumn, tokens: list[str]) -> RawColumn:
    """Apply `convert_cell_width` to each cell that is not one of the user's `tokens`."""
    if cells.is_ascii():
        return cells
    is_value = cells.match(_VALUE.pattern) & ~is_in(cells.strings, tokens)
    texts = cells.select(is_value).strings.to_pylist()
    converted = pa.array(map(convert_cell_width, texts), cells.strings.type)
    return replace(cells, strings=pc.replace_with_mask(cells.strings, is_value, converted))
