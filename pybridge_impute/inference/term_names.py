"""Readable labels for a model's coefficients, as the rows of a table of effects."""

import re
from collections.abc import Hashable, Iterable
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

from ..core.result import Imputation
from ..data.labels import format_as_r
from . import terms
from .description.formatting import format_level
from .fits import Fits

_BASIS_PATTERN = r"(?:ns|bs|rcs|cr|cc|te|poly)\("
_FACTOR_PATTERN = r"(?:factor|as\.factor|ordered|relevel|cut|C)\("
_CONTRASTS = {".L": "linear contrast", ".Q": "quadratic contrast", ".C": "cubic contrast"}
_RATIOS = frozendict(
    {
        "hazard_ratio": ("Hazard ratio", "HR"),
        "subdistribution_hazard_ratio": ("Subdistribution hazard ratio", "SHR"),
        "odds_ratio": ("Odds ratio", "OR"),
        "risk_ratio": ("Risk ratio", "RR"),
        "rate_ratio": ("Rate ratio", "Rate ratio"),
        "mean_ratio": ("Ratio of means", "Ratio of means"),
        "time_ratio": ("Time ratio", "Time ratio"),
    }
)


class Measure(NamedTuple):
    """The name of a model's effects, and whether they are exponentiated coefficients."""

    name: str
    short: str
    is_ratio: bool


class EffectRow(NamedTuple):
    """A table row. It has one term, several for a spline, or none for a reference level."""

    variable: str
    level: str
    terms: tuple[Hashable, ...]

    @property
    def label(self) -> str:
        """The variable and level in one phrase."""
        return f"{self.variable} ({self.level})" if self.level else self.variable


class _Factor(NamedTuple):
    """A part of a term between colons, such as ``factor(stage)`` with the level ``2``."""

    code: str
    level: str | None


def get_measure(fits: Fits, term: Hashable = None) -> Measure:
    """Return the effect measure of a model or `term`. An ancillary term's is "Coefficient"."""
    first_fit = fits.results[0]
    effects = terms.get_predictor_terms(first_fit)
    if effects and (term in effects or term not in first_fit.terms):
        if first_fit.ratio in _RATIOS:
            return Measure(*_RATIOS[first_fit.ratio], True)
        if first_fit.link == "identity":
            return Measure("Difference", "Difference", False)
    return Measure("Coefficient", "Coefficient", False)


def build_effect_rows(fits: Fits, imputation: Imputation) -> list[EffectRow]:
    """Return a row for each effect and reference level, in the model's order."""
    first_fit = fits.results[0]
    labels = {str(label): j for j, label in enumerate(imputation.data.columns)}
    names = terms.get_predictor_terms(first_fit) or list(first_fit.terms)
    parsed = _parse_term_names(fits, names, labels)
    rows = []
    for (equation, codes), members in groupby(
        names, lambda name: (parsed[name][0], [factor.code for factor in parsed[name][1]])
    ):
        by_term = {name: parsed[name][1] for name in members}
        variable = " x ".join(_format_variable(code, labels) for code in codes)
        variable = f"{equation}: {variable}" if equation else variable
        if any(re.match(_BASIS_PATTERN, code) and code not in labels for code in codes):
            shape = "polynomial" if codes[0].startswith("poly(") else "spline"
            rows.append(EffectRow(variable, f"{shape}, {len(by_term)} df", tuple(by_term)))
            continue
        if len(codes) == 1:
            levels = [factor.level for (factor,) in by_term.values() if factor.level is not None]
            values = _get_distinct_values(fits, imputation, _find_column(codes[0], labels), labels)
            if not levels and codes[0] in labels and (step := _format_binary_step(values)):
                rows.append(EffectRow(variable, step, tuple(by_term)))
                continue
            if (reference := _find_reference_level(codes[0], levels, values)) is not None:
                rows.append(EffectRow(variable, reference, ()))
        for name, factors in by_term.items():
            level = " x ".join(_format_level(factor, labels) for factor in factors)
            rows.append(
                EffectRow(
                    variable, level if name in terms.get_predictor_terms(first_fit) else "", (name,)
                )
            )
    return rows


def describe_conditions(fits: Fits, imputation: Imputation) -> dict[Hashable, str]:
    """Return the condition on each conditional effect, such as ``where age is 0``."""
    first_fit, labels = fits.results[0], [str(label) for label in imputation.data.columns]
    parsed = _parse_term_names(fits, terms.get_predictor_terms(first_fit), labels)
    columns = dict(
        zip(
            first_fit.terms,
            first_fit.columns or map(terms.get_term_columns, first_fit.terms),
            strict=True,
        )
    )
    references = {
        row.variable: row.level for row in build_effect_rows(fits, imputation) if not row.terms
    }
    conditions = {}
    for name, (equation, factors) in parsed.items():
        term_codes, term_columns = (
            {factor.code for factor in factors},
            columns[name].intersection(labels),
        )
        fixed, averaged, related = {}, {}, {}
        for other, (other_equation, other_factors) in parsed.items():
            codes = {factor.code for factor in other_factors}
            if other_equation != equation or codes == term_codes:
                continue
            if codes > term_codes:
                for code, level in other_factors:
                    variable = _format_variable(code, labels)
                    if code in term_codes:
                        continue
                    if re.match(_BASIS_PATTERN, code) and code not in labels:
                        fixed[f"the terms of {code} are 0"] = True
                    elif level is None:
                        fixed[f"{code} is 0"] = True
                    elif level in _CONTRASTS or re.match(r"\^\d|S\.", level):
                        averaged[variable] = True
                    else:
                        key = f"{equation}: {variable}" if equation else variable
                        fixed[f"{variable} is {references.get(key, 'at its reference level')}"] = (
                            True
                        )
            elif (
                len(codes) == 1 and term_columns and term_columns <= columns[other]
            ):  # A power or a product.
                related[other_factors[0].code] = True
        clauses = {"where": fixed, "averaged over": averaged, "apart from": related}
        if parts := [
            f"{prefix} {' and '.join(items)}" for prefix, items in clauses.items() if items
        ]:
            conditions[name] = ", ".join(parts)
    return conditions


def format_term_label(fits: Fits, term: Hashable) -> str:
    """Return a readable label for a coefficient, such as ``sex (male vs female)``."""
    if fits.imputation is None:
        return str(term)
    name = get_effect_labels(build_effect_rows(fits, fits.imputation)).get(term, str(term))
    condition = describe_conditions(fits, fits.imputation).get(term)
    return f"{name} {condition}" if condition else name


def get_effect_labels(rows: list[EffectRow]) -> dict[Hashable, str]:
    """Return the label of each single-term row, including its reference level."""
    versus = {row.variable: f" vs {row.level}" for row in rows if not row.terms}
    return {
        row.terms[0]: row._replace(level=row.level + versus.get(row.variable, "")).label
        for row in rows
        if len(row.terms) == 1
    }


def _parse_term_names(
    fits: Fits, names: list[Hashable], labels: Iterable[str]
) -> dict[Hashable, tuple[str, list[_Factor]]]:
    """Return the equation and the factors of each term."""
    has_equations = all(": " in str(name) for name in fits.terms) and not any(
        str(name).startswith(label) for name in names for label in labels if ": " in label
    )
    parsed = {}
    for name in names:
        equation, _, rest = str(name).partition(": ") if has_equations else ("", "", str(name))
        parsed[name] = equation, _split_factors(rest, labels, is_patsy=fits.r_model is None)
    return parsed


def _split_factors(term: str, labels: Iterable[str], *, is_patsy: bool) -> list[_Factor]:
    code = rf"{_build_label_pattern(term, labels)}|[\w.]+\(.*?\)|[^:\[]+"
    matches = list(re.finditer(rf"({code})(?:\[(.*?)\])?(?::|\Z)", term, re.DOTALL))
    if "".join(match[0] for match in matches) != term or not matches:
        return [_Factor(term, None)]
    return [
        _Factor(match[1], match[2].removeprefix("T.") if is_patsy and match[2] else match[2])
        for match in matches
    ]


def _build_label_pattern(code: str, labels: Iterable[str]) -> str:
    """Return a pattern for the column names that some code holds, the longest first."""
    contained_labels = sorted(
        (label for label in labels if label and label in code), key=len, reverse=True
    )
    return "|".join(map(re.escape, contained_labels)) or "(?!)"


def _find_column(code: str, labels: Iterable[str]) -> str | None:
    """Return the column that `code` names, directly or inside a factor or spline call."""
    if code in labels:
        return code
    calls = rf"(?:{_FACTOR_PATTERN}|{_BASIS_PATTERN}|Q\()+"
    match = re.match(rf"""{calls}['"]?({_build_label_pattern(code, labels)})['"]?[,)]""", code)
    return match[1] if match else None


def _parse_variable_and_increment(code: str, labels: Iterable[str]) -> tuple[str, str]:
    """Return a numeric term's variable and the unit of its effect, such as "per SD"."""
    column = _build_label_pattern(code, labels)
    for pattern, step in (
        (rf"I\(({column}) ?/ ?(\d[\d.]*(?:e[-+]?\d+)?)\)", "per {1}"),
        (rf"(?:np\.)?log2\(({column})\)", "per doubling"),
        (rf"(?:np\.)?log10\(({column})\)", "per tenfold increase"),
        (rf"scale\(({column})\)", "per SD"),
        (r"I\((.+)\)", "per unit"),
    ):
        if match := re.fullmatch(pattern, code):
            return match[1], step.format(*match.groups())
    return code, "per unit"


def _format_variable(code: str, labels: Iterable[str]) -> str:
    return _find_column(code, labels) or _parse_variable_and_increment(code, labels)[0]


def _format_level(factor: _Factor, labels: Iterable[str]) -> str:
    if factor.level is None:
        if not re.search(_build_label_pattern(factor.code, labels), factor.code):
            return ""  # A user-defined statistic, which need not be a slope.
        return (
            "per unit"
            if factor.code in labels
            else _parse_variable_and_increment(factor.code, labels)[1]
        )
    if factor.level in ("TRUE", "True"):
        return "yes"
    if factor.level in ("FALSE", "False"):
        return "no"
    if re.fullmatch(r"\^\d+", factor.level):
        return f"contrast of degree {factor.level[1:]}"
    return _CONTRASTS.get(factor.level, factor.level)


def _get_distinct_values(
    fits: Fits, imputation: Imputation, column: str | None, labels: dict[str, int]
) -> list[Hashable]:
    """Return a column's distinct values in the rows of the first fit."""
    if column is None:
        return []
    series = imputation.frame().iloc[:, labels[column]]
    selected = series[fits.selection.kept[0]] if fits.selection else series
    return list(pd.unique(selected.dropna().astype(object)))


def _format_binary_step(values: list[Any]) -> str | None:
    """Return a label such as "1 vs 0" if `values` is two numbers that differ by 1."""
    if len(values) != 2 or not all(map(pd.api.types.is_number, values)):
        return None
    low, high = sorted(values)
    return f"{format_level(high)} vs {format_level(low)}" if high - low == 1 else None


def _find_reference_level(code: str, levels: list[str], values: list[Hashable]) -> str | None:
    """Return the reference level of a factor with coefficients for `levels`, or None."""
    if not levels or levels[0] in _CONTRASTS:
        return None
    if levels in (["TRUE"], ["True"]) and len(values) in (0, 2):
        other_values = [value for value in values if str(value).upper() != "TRUE"]
        return format_level(other_values[0]) if other_values else "no"
    if code.startswith("cut(") and (start := re.match(r"([(\[])([^,]+),", levels[0])):
        return f"up to {start[2]}" if start[1] == "(" else f"under {start[2]}"
    other_values = [value for value in values if not {format_as_r(value), str(value)} & set(levels)]
    if values and not other_values:  # With no intercept, every level has a coefficient.
        return None
    has_one_reference = len(other_values) == 1 and len(values) == len(levels) + 1
    return format_level(other_values[0]) if has_one_reference else "any other"
