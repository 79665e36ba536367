"""The completed tables, prepared for the evaluation of a formula or expression in R."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import pandas as pd

from ...common.formatting import format_suggestion
from ...core.result import Imputation
from ...data.encode import encode_column, get_content_type
from ...data.frames import convert_to_factors
from ...data.labels import format_as_r
from ...errors import ParameterError, RError
from ...formula.parser import Expression
from ...formula.rendering import to_r_string
from ...r.environments import REnvironment
from ...r.session import call_r
from ...r.to_r import to_string_array
from ..validation.rows import check_parsed


@dataclass(frozen=True, eq=False)
class RTables:
    """The columns that an expression uses, under generated names, and its code in those names.

    Categories keep their labels, as data.

    Attributes
    ----------
    tables : list of DataFrame
        One for each imputation.
    labels : dict
        The user's column label for each generated name.
    settings : dict
        The ``model`` argument of ``interpret_formula`` in scripts/formulas.R.
    r_environment : REnvironment or None
        The R that evaluates the expression. None is the default R.
    """

    tables: list[pd.DataFrame]
    labels: dict[str, Hashable]
    settings: dict[str, Any]
    r_environment: REnvironment | None = None

    @classmethod
    def from_expression(cls, imputation: Imputation, expression: Expression) -> Self:
        used = expression.columns
        check_parsed(imputation, list(imputation.data.columns[used]))
        tables = _to_factors(
            [imputation.r_frame(i).iloc[:, used] for i in range(imputation.m)],
            keep_unused=uses_category_codes(expression),
        )
        categories = {
            position: list(dtype.categories)
            for position, dtype in zip(used, tables[0].dtypes, strict=True)
            if isinstance(dtype, pd.CategoricalDtype)
        }
        levels = [
            format_as_r(level) for column_levels in categories.values() for level in column_levels
        ]
        # A prefix that occurs in no label, so that generated names can be found in R's output.
        all_text = " ".join([*expression.texts, *levels])
        prefix = next(prefix for n in count() if (prefix := f"col{n}_") not in all_text)
        names = {position: f"{prefix}{position}_" for position in used}
        code = expression.code(names.__getitem__)
        check_categories(expression, levels)
        numerals = [
            names[position]
            for position, column_levels in categories.items()
            if has_numeric_levels(column_levels, imputation.verbatim)
        ]
        return cls(
            [table.set_axis(list(names.values()), axis=1) for table in tables],
            {name: imputation.data.columns[position] for position, name in names.items()},
            {
                "code": code,
                "mark": prefix,
                "numerals": to_string_array(numerals),
                "functions": to_string_array(expression.functions),
                "handles_ties": True,
                "has_competing_risk": expression.has_competing_risk,
                "verbatim": imputation.verbatim,
            },
        )

    def call(self, function: str, script: str = "models", **arguments: object) -> Any:
        """Call the R function `function` of `script`, with the user's column names in errors."""
        try:
            request = {"tables": self.tables, "model": self.settings} | arguments
            return call_r(script, function, request, r_environment=self.r_environment)
        except RError as error:
            raise type(error)(self.restore_labels(str(error))) from None

    def restore_labels(self, text: str, original_calls: Mapping[str, str] | None = None) -> str:
        """Replace generated names and rewritten calls in `text` by the user's originals."""
        for rewritten, original in (original_calls or {}).items():
            text = text.replace(rewritten, original)
        pattern = "|".join(
            [*self.labels, r"\bsplines::(?=[bn]s\()", rf"{self.settings['mark']}[fg]\d+_"]
        )
        return re.sub(pattern, lambda match: str(self.labels.get(match[0], "")), text)


def _to_factors(tables: list[pd.DataFrame], *, keep_unused: bool) -> list[pd.DataFrame]:
    """Convert text to factors with the same levels in every table."""
    columns = []
    for j in range(tables[0].shape[1]):
        if get_content_type(tables[0].iloc[:, j]) in ("text", "category"):
            stacked = pd.concat([table.iloc[:, j] for table in tables], ignore_index=True)
            if get_content_type(stacked) == "category" and not keep_unused:
                stacked = stacked.cat.remove_unused_categories()
            columns.append(encode_column(stacked, j)[1])
    return [convert_to_factors(table, columns).reset_index(drop=True) for table in tables]


def uses_category_codes(expression: Expression) -> bool:
    """Return whether `expression` may use integer codes, which count the unused categories."""
    return not {"as.numeric", "as.integer"}.isdisjoint(expression.functions)


def has_numeric_levels(levels: Iterable[Hashable], verbatim: bool) -> bool:
    """Return whether categories count as numbers inside a function or comparison."""
    return all(_is_number(level, or_numeral=not verbatim) for level in levels)


def _is_number(level: object, *, or_numeral: bool) -> bool:
    """Return whether `level` is a number. With `or_numeral`, the text "2" is one, but not "02"."""
    if isinstance(level, str):
        return or_numeral and bool(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?", level))
    return pd.api.types.is_number(level) and not pd.api.types.is_bool(level)


def check_categories(expression: Expression, levels: list[str]) -> None:
    """Raise for a string that is not in `levels`, which R would silently match to no row."""
    code, texts = expression.code(str), expression.texts
    if re.search(r"\b(labels|type|sep) =", code):
        return
    if "ifelse" in expression.functions:
        # ifelse() may create categories, so only the compared strings must be existing ones.
        texts = [text for text in texts if f"= {to_r_string(text)}" in code]
    for text in texts:
        if text not in levels and not re.fullmatch(r"[-\d.: ]+|TRUE|FALSE", text):
            raise ParameterError(
                f"The formula has {text!r}, which is not a category of its columns. "
                + (format_suggestion(text, levels) if levels else "Put column names in backticks.")
            )
