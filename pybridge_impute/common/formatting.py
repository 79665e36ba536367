"""Formatting of counts, lists and suggestions in messages, and of inherited docstrings."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches

# Each group lists the names of one parameter in R, scikit-learn and this package.
_SYNONYMS = (
    ("random_state", "seed", "random_seed", "rng"),
    ("maxit", "maxiter", "max_iter", "iterations", "n_iter"),
    ("m", "n_imputations", "imputations"),
    ("k", "n_neighbors", "neighbors", "neighbours"),
    ("ntree", "n_estimators", "num.trees", "trees"),
    ("n_jobs", "jobs", "workers", "cores"),
    ("resamples", "b", "n_boot", "n_resamples"),
)


def format_count(number: int, noun: str) -> str:
    """Return a count with its noun, in the plural unless it is 1."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_list(
    items: Iterable[object], max_items: int = 8, *, format_item: Callable[[object], str] = repr
) -> str:
    """Return the first `max_items` items, followed by the number of omitted ones."""
    texts = [format_item(item) for item in items]
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def format_suggestion(value: object, choices: Iterable[object]) -> str:
    """Return a sentence that suggests the choice closest to `value`, or else lists all choices."""
    valid_choices = list(choices)
    if matches := find_close_choices(value, valid_choices):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from {format_list(valid_choices, 40)}."


def find_close_choices(value: object, choices: Iterable[object]) -> list[object]:
    """Return the choices of which `value` is a synonym, a misspelling or the unique prefix."""
    text = str(value).casefold()
    by_text = {str(choice).casefold(): choice for choice in choices}
    synonyms = [word for group in _SYNONYMS if text in group for word in group if word in by_text]
    close_matches = synonyms or get_close_matches(text, by_text, n=1, cutoff=0.74)
    # R accepts a prefix of a name, such as `pred` for predictorMatrix.
    prefix_matches = [word for word in by_text if len(text) > 2 and word.startswith(text)]
    matches = close_matches or (prefix_matches if len(prefix_matches) == 1 else [])
    return [by_text[match] for match in matches]
