"""R's text representation and sort order of labels. Seeded results depend on that order."""

import re
import unicodedata

import numpy as np

# Unicode's default collation puts this punctuation, in this order, before digits and letters.
_PUNCTUATION = "\t\n\r _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$"
_PUNCTUATION_RANKS = {ord(character): rank for rank, character in enumerate(_PUNCTUATION)}


def format_as_r(label: object) -> str:
    """Return a label as R's ``as.character`` writes it."""
    if isinstance(label, bool | np.bool_):
        return "TRUE" if label else "FALSE"
    if isinstance(label, float | np.floating):
        return f"{label:.15g}"
    return str(label)


def get_collation_key(label: object) -> tuple[str, str, str]:
    """Sort key for R's order in an English locale: by letter, then accent, then a before A."""
    text = unicodedata.normalize("NFD", format_as_r(label))
    letters = text if text.isascii() else "".join(c for c in text if not unicodedata.combining(c))
    return letters.casefold().translate(_PUNCTUATION_RANKS), text.casefold(), text.swapcase()


def make_syntactic_name(prefix: str, label: object) -> str:
    """Return a syntactic R name made of `prefix` and the alphanumeric parts of `label`."""
    return "_".join([prefix, *re.findall("[A-Za-z0-9]+", format_as_r(label))])[:32]
