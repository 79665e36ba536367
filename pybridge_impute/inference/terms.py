"""Selection of a model's coefficients by column, term or nested model."""

import re
from collections.abc import Hashable, Iterable

from ..common.formatting import format_list, format_suggestion
from ..errors import ParameterError
from .estimates import Estimates

_INTERCEPT_PATTERN = r"(.*: )?(\(Intercept\)|Intercept|const)(\[.*\])?"
_LEVEL_PATTERN = r"\[.*?\](?=:|\[|$)"
_STRING_PATTERN = r"""'[^']*'|"[^"]*\""""


def get_term_columns(term: Hashable) -> frozenset[Hashable]:
    """Return the names in a Python model's term: age and sex in ``bs(age)[1]:sex[T.m]``."""
    if not isinstance(term, str):
        return frozenset([term])
    quoted = [name[1:-1] for name in re.findall(rf"\bQ\(({_STRING_PATTERN})\)", term)]
    unquoted = re.sub(_LEVEL_PATTERN, "", re.sub(_STRING_PATTERN, "", term)).rpartition(": ")[2]
    names = {term, *quoted}
    for factor in unquoted.split(":"):
        if re.match(r"[\w.]+\(", factor):
            names.update(re.findall(r"(?<![\w.])[^\W\d]\w*\b(?![(.]|\s*=[^=])", factor))
        else:
            names.add(factor)
    return frozenset(names)


def get_predictor_terms(fit: Estimates) -> list[Hashable]:
    """Return the terms other than intercepts and ancillary parameters, such as thresholds."""
    return [
        t
        for t in fit.terms
        if t not in fit.ancillary and not re.fullmatch(_INTERCEPT_PATTERN, str(t))
    ]


def group_predictor_terms(fit: Estimates) -> dict[tuple[str, ...], list[Hashable]]:
    """Return the coefficients of each term of the formula, keyed by the factors of that term."""
    columns = dict(zip(fit.terms, fit.columns, strict=False))
    groups: dict[tuple[str, ...], list[Hashable]] = {}
    for term in get_predictor_terms(fit):
        # A column's own name may contain brackets and colons, so it is matched as a whole.
        names = [str(name) for name in columns.get(term, ()) if re.search(r"[\[:]", str(name))]
        # A Python model lists the coefficient's own name among its columns.
        names = [name for name in names if name != term or len(columns[term]) == 1]
        atoms = [*map(re.escape, sorted(names, key=len, reverse=True)), r"\([^()]*\)", r"[^:\[]"]
        text = str(term) if names else str(term).partition(": ")[2] or str(term)
        factors = re.findall(rf"((?:{'|'.join(atoms)})+)(?:{_LEVEL_PATTERN})*", text)
        groups.setdefault(tuple(factors), []).append(term)
    return groups


def match_terms(fit: Estimates, names: Iterable[Hashable]) -> list[Hashable]:
    """Return the coefficients that match `names`, which are columns, terms or coefficients."""
    columns = fit.columns or tuple(map(get_term_columns, fit.terms))
    selected: list[Hashable] = []
    for name in names:
        matches = [
            term
            for term, term_columns in zip(fit.terms, columns, strict=True)
            if name in term_columns or name in _get_aliases(term)
        ]
        if not matches:
            raise ParameterError(
                f"The model has no term {name!r}. {format_suggestion(name, fit.terms)}"
            )
        selected += matches
    return list(dict.fromkeys(selected))


def get_extra_terms(fit: Estimates, null: Estimates) -> list[Hashable]:
    """Return the coefficients of `fit` that the nested model `null` does not have."""
    full_terms, null_terms = (
        {_normalize_spline_term(term): term for term in model.terms} for model in (fit, null)
    )
    if extra := [term for key, term in null_terms.items() if key not in full_terms]:
        raise ParameterError(
            f"The null model has {format_list(extra)}, which this one lacks. Call test on the "
            "larger of two nested models."
        )
    return [term for key, term in full_terms.items() if key not in null_terms]


def _get_aliases(term: Hashable) -> set[Hashable]:
    """Return a coefficient's name, with and without its levels and its equation prefix."""
    if not isinstance(term, str):
        return {term}
    names = (term, term.partition(": ")[2] or term)
    return {*names, *(re.sub(_LEVEL_PATTERN, "", name) for name in names)}


def _normalize_spline_term(term: Hashable) -> Hashable:
    """Replace the first column of a restricted cubic spline by its variable, which it equals."""
    if not isinstance(term, str):
        return term
    return re.sub(r"\brcs\(([^,:]+?)(?:, [^:]*)?\)\[1\]", r"\1", term)
