"""Column roles, and the `not_applicable` rules that exclude cells from imputation."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from ..common.formatting import format_count, format_list
from ..common.notes import Note
from ..errors import DataError, ParameterError
from .arrays import Mask
from .frames import get_column_positions

Columns = Hashable | Iterable[Hashable] | None
NotApplicable = Mapping[Hashable, Any] | pd.DataFrame | None

_RULE_HINT = (
    'Pass a rule such as {"menopause": {"sex": "male"}}, a function of the table for each column, '
    "or True and False on the table's index."
)


@dataclass(frozen=True, eq=False)
class Roles:
    """The roles in one table, by the positions of its columns.

    Attributes
    ----------
    never_impute, not_predictors, categorical : frozenset of int
    not_applicable : dict
        For each column with a rule, the rows to which it does not apply.
    analysis : frozenset of int
        The outcome and terms of the planned model, which always predict each other.
    formulas : tuple of str
        The formulas that `analysis` came from.
    characters : frozenset of int
        The text columns that are sent to R as character vectors, not as factors.
    """

    never_impute: frozenset[int] = frozenset()
    not_predictors: frozenset[int] = frozenset()
    categorical: frozenset[int] = frozenset()
    not_applicable: Mapping[int, Mask] = field(default_factory=dict)
    analysis: frozenset[int] = frozenset()
    characters: frozenset[int] = frozenset()
    formulas: tuple[str, ...] = ()


@dataclass(frozen=True)
class RoleOptions:
    """The role parameters as the user passed them."""

    never_impute: Columns = None
    not_predictors: Columns = None
    categorical: Columns = None
    not_applicable: NotApplicable = None

    def resolve(self, frame: pd.DataFrame) -> Roles:
        """Resolve the column names to positions in `frame`, and the rules to row masks."""
        role_positions = (
            frozenset(get_column_positions(frame.columns, getattr(self, role), role))
            for role in ("never_impute", "not_predictors", "categorical")
        )
        never_impute, not_predictors, categorical = role_positions
        rules = find_inapplicable_rows(frame, self.not_applicable)
        return Roles(never_impute, not_predictors, categorical, rules)


def find_inapplicable_rows(frame: pd.DataFrame, rules: NotApplicable) -> dict[int, Mask]:
    """Return, for each column position that has a rule, the rows to which it does not apply."""
    if rules is None:
        return {}
    if not isinstance(rules, Mapping | pd.DataFrame):
        raise ParameterError(f"not_applicable cannot be {rules!r}. {_RULE_HINT}")
    return {
        get_column_positions(frame.columns, [name], "not_applicable")[0]: _evaluate_rule(
            frame, name, rule
        )
        for name, rule in rules.items()
    }


def _evaluate_rule(frame: pd.DataFrame, name: Hashable, rule: object) -> Mask:
    if isinstance(rule, Mapping):
        rows = np.ones(len(frame), dtype=bool)
        for condition_column, values in rule.items():
            # A row whose sex is missing may be imputed as male, and then has no menopause value.
            rows &= np.logical_or(*_find_matching_and_missing(frame, condition_column, values))
        return rows
    mask = rule(frame) if callable(rule) else rule
    if isinstance(mask, pd.Series):
        if not mask.index.equals(frame.index):
            if not (mask.index.is_unique and frame.index.isin(mask.index).all()):
                raise DataError(
                    f"not_applicable for {name!r} does not cover these rows. {_RULE_HINT}"
                )
            mask = mask.loc[frame.index]
        mask = mask.fillna(False).to_numpy(bool) if mask.dtype.kind == "b" else mask
    mask = np.asarray(mask)
    if mask.dtype != bool or mask.shape != (len(frame),):
        raise ParameterError(
            f"not_applicable for {name!r} is not one boolean for each row. {_RULE_HINT}"
        )
    return mask


def _find_matching_and_missing(
    frame: pd.DataFrame, name: Hashable, values: Any
) -> tuple[Mask, Mask]:
    (position,) = get_column_positions(frame.columns, [name], "not_applicable")
    column = frame.iloc[:, position]
    targets = values if is_list_like(values) else [values]
    return column.isin(targets).to_numpy(bool), column.isna().to_numpy(bool)


def describe_suspect_rules(
    frame: pd.DataFrame, rules: object, imputed: Collection[Hashable] = ()
) -> Iterable[Note]:
    """Yield a warning for each rule that matches no row, or reads a value that stays missing.

    `imputed` has the labels of the columns whose missing values are imputed. The text of these
    notes is part of the digest of a run directory in format 1, so it must not change.
    """
    for name, rule in rules.items() if isinstance(rules, Mapping) else ():
        for condition_column, values in rule.items() if isinstance(rule, Mapping) else ():
            matches, is_condition_missing = _find_matching_and_missing(
                frame, condition_column, values
            )
            if not matches.any():
                observed_values = frame.loc[:, condition_column].dropna().unique().tolist()
                yield Note(
                    f"not_applicable for {name!r} matches no row: {condition_column!r} is never "
                    f"{values!r}. It takes the values {format_list(observed_values)}.",
                    "rule_matches_no_row",
                    "warning",
                    [name],
                )
            is_unfilled = _find_matching_and_missing(frame, name, [])[1] & _evaluate_rule(
                frame, name, rule
            )
            if condition_column not in imputed and (
                unfilled_count := int((is_unfilled & is_condition_missing & ~matches).sum())
            ):
                yield Note(
                    f"{name!r} stays empty in {format_count(unfilled_count, 'row')} where "
                    f"{condition_column!r} is missing, as it may not apply there. To fill those, "
                    "give not_applicable a function.",
                    "rule_reads_missing_value",
                    "warning",
                    [name],
                )
