"""Merging of text values that differ only in letter case, whitespace or character width."""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ..common.formatting import format_list
from ..errors import warn
from .cells import RawColumn, is_in
from .full_width import HALF_WIDTH_FORMS
from .options import format_option

_MAX_CATEGORIES = 1000
# Genotypes such as AA, Aa and aa are case-sensitive.
_GENOTYPE = re.compile(r"(?:([a-z])/?\1)+")
# Text with a full-width hyphen, digit or letter.
_FULL_WIDTH_TEXT = "(?s).*[\uff0d\uff10-\uff19\uff21-\uff3a\uff41-\uff5a].*"


def merge_variants(cells: RawColumn) -> RawColumn:
    """Return the cells with one spelling for each value, and warn of each change."""
    return _merge_case_variants(cells if cells.is_ascii() else _merge_width_variants(cells))


def _merge_width_variants(cells: RawColumn) -> RawColumn:
    """Replace the values that differ from another only in width by their half-width form."""
    texts = cells.select(cells.match(_FULL_WIDTH_TEXT)).strings.unique().to_pylist()
    forms = {text: text.translate(HALF_WIDTH_FORMS) for text in texts}
    counts = Counter(forms.values())
    counts.update(cells.select(is_in(cells.strings, list(counts))).strings.unique().to_pylist())
    return _replace_variants(
        cells, {text: form for text, form in forms.items() if counts[form] > 1}
    )


def _merge_case_variants(cells: RawColumn) -> RawColumn:
    """Replace case and whitespace variants of each category by the most frequent variant."""
    value_counts = pc.value_counts(cells.strings)
    if len(value_counts) > min(_MAX_CATEGORIES, len(cells) / 2):
        return cells
    variants = defaultdict(list)
    for entry in sorted(value_counts.to_pylist(), key=lambda entry: -entry["counts"]):
        folded = unicodedata.normalize("NFKC", entry["values"]).casefold().removesuffix(".")
        variants[" ".join(folded.split())].append(entry["values"])
    replacements: dict[str, str] = {}
    ambiguous = []
    for word, (first, *others) in variants.items():
        if not others or _GENOTYPE.fullmatch(word):
            continue
        if len(word) > 2 or word == "no":
            replacements |= dict.fromkeys(others, first)
        else:  # A code or a unit: Co is not CO.
            ambiguous += [first, *others]
    if ambiguous:
        warn(
            f"In column {cells.name!r}, {format_list(ambiguous)} differ only in letter case or "
            "form, and were read as different categories. Correct the file if that is a typo, or "
            f"name the column in {format_option('text')}.",
            UserWarning,
        )
    return _replace_variants(cells, replacements)


def _replace_variants(cells: RawColumn, replacements: dict[str, str]) -> RawColumn:
    if not replacements:
        return cells
    warn(
        f"Column {cells.name!r} has {format_list(replacements)}, read as "
        f"{format_list(dict.fromkeys(replacements.values()))}. To read such variants as different "
        f"categories, name the column in {format_option('text')}.",
        UserWarning,
    )
    indices = pc.index_in(cells.strings, pa.array(replacements.keys(), cells.strings.type))
    replaced = pa.array(replacements.values(), cells.strings.type).take(indices)
    return replace(cells, strings=pc.coalesce(replaced, cells.strings))
