"""Screen columns once on the complete table, for use in every fold, resample and masked copy."""

import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..common.notes import Notes
from ..core.estimator import Imputer
from ..core.validation.inputs import build_job
from ..data.arrays import Ints, Mask
from ..data.encode import to_floats
from ..data.frames import get_column_positions, replace_column_arrays
from ..data.roles import NotApplicable, find_inapplicable_rows
from ..data.table import Column
from ..errors import ParameterError
from ..formula.monomials import get_analysis_formulas
from ..formula.parser import Formula


class Rows(NamedTuple):
    """A table with the masks of its not-applicable cells, by column position.

    `row_rules` override the masks of their columns, and are re-evaluated on the imputed values.
    """

    frame: pd.DataFrame
    inapplicable: dict[int, Mask]
    row_rules: Mapping[Hashable, Any] = frozendict()

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, rules: NotApplicable) -> Rows:
        """Evaluate `rules` now, because masking may remove the values that they read."""
        return cls(frame, find_inapplicable_rows(frame, rules))

    def take(self, rows: Ints) -> Rows:
        """Return the rows at the given positions, with a new range index."""
        masks = {position: mask[rows] for position, mask in self.inapplicable.items()}
        frame = self.frame.take(rows)
        frame.index = pd.RangeIndex(len(rows))
        return Rows(frame, masks, self.row_rules)

    def with_row_rules(self, rules: NotApplicable) -> Rows:
        """Keep the dicts and functions among `rules` that depend on a row's own values only."""
        order = np.random.default_rng(0).permutation(len(self.frame))
        shuffled, row_rules = self.take(order), {}
        for name, rule in rules.items() if isinstance(rules, Mapping) else ():
            if isinstance(rule, Mapping) or callable(rule):
                with suppress(Exception):  # A function can rely on the original index.
                    ((position, mask),) = find_inapplicable_rows(
                        shuffled.frame, {name: rule}
                    ).items()
                    if np.array_equal(mask, shuffled.inapplicable[position]):
                        row_rules[name] = rule
        return self._replace(row_rules=row_rules)

    @property
    def rules(self) -> NotApplicable:
        """The ``not_applicable`` of an imputer for these rows."""
        labels: list[Hashable] = [*self.frame.columns]
        masks = {labels[p]: mask for p, mask in self.inapplicable.items()}
        return {**masks, **self.row_rules} or None


@dataclass(frozen=True, eq=False)
class ScreenedImputer:
    """An imputer whose column types and roles were fixed on the complete table.

    In a subset of the rows, a real value can look like a missing-value code, a category like an
    identifier or a checkbox, and an identifier like a category.

    Attributes
    ----------
    columns : tuple of Column
        The columns that the imputer uses, with the levels of the complete table.
    positions_with_ones : tuple of int
        The positions of the numeric columns that contain a 1. In a subset with no other value,
        they would be detected as checkboxes.
    """

    imputer: Imputer
    labels: pd.Index
    columns: tuple[Column, ...]
    positions_with_ones: tuple[int, ...]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, imputer: Imputer, notes: Notes) -> Self:
        """Run the imputer's input validation on the complete table, and fix the column roles."""
        labels = tuple(frame.columns)
        named = imputer.named_columns(labels)
        screening_notes = Notes(imputer.verbatim, notes.lines)
        table = build_job(
            frame,
            imputer.resolve_roles(frame),
            screening_notes,
            real_values=imputer.real_values,
            needed=imputer.get_required_columns(labels),
            named=named,
        ).table
        with_ones = tuple(
            column.position
            for column, contains_1 in zip(
                table.columns, (table.values == 1).any(axis=0), strict=True
            )
            if contains_1 and column.is_number and column.position not in named
        )
        configured = imputer.with_parameters(real_values=True, not_applicable=None)
        unused = sorted(set(range(len(labels))) - {column.position for column in table.columns})
        return cls(configured, frame.columns, table.columns, with_ones).with_roles(
            never_impute=unused,
            not_predictors=unused,
            categorical=[column.position for column in table.columns if not column.is_number],
        )

    def with_roles(self, **added: Iterable[int]) -> Self:
        """Return a copy in which the columns at some positions have further roles."""
        return replace(self, imputer=add_roles(self.imputer, self.labels, **added))

    def with_analysis(self, frame: pd.DataFrame, columns: Iterable[int], model: object) -> Self:
        """Return a copy whose ``analysis`` also has `columns` and the formula `model`."""
        selected = sorted(self.imputer.resolve_roles(frame).analysis.union(columns))
        cleared = replace(self, imputer=self.imputer.with_parameters(analysis=None))
        imputer, configured_analysis = (
            cleared.with_roles(analysis=selected).imputer,
            self.imputer.analysis,
        )
        labels = frame.columns.tolist()
        models = [
            *(
                configured_analysis
                if isinstance(configured_analysis, list | tuple)
                else [configured_analysis]
            ),
            model,
        ]
        formulas = [text for item in models for text in get_analysis_formulas(item, labels)]
        if formulas:
            names = frame.columns[get_column_positions(frame.columns, imputer.analysis, "analysis")]
            imputer = imputer.with_parameters(analysis=[*dict.fromkeys(formulas), *names])
        return replace(self, imputer=imputer)

    def build_imputer(self, rows: Rows, **parameters: Any) -> Imputer:
        """Return the imputer for a subset of the rows, with `parameters` set."""
        imputer = self.imputer.with_parameters(not_applicable=rows.rules, **parameters)
        numbers = {p: to_floats(rows.frame.iloc[:, p]) for p in self.positions_with_ones}
        all_ones_positions = [
            p for p, x in numbers.items() if np.unique(x[~np.isnan(x)]).tolist() == [1]
        ]
        return (
            add_roles(imputer, self.labels, categorical=all_ones_positions)
            if all_ones_positions
            else imputer
        )


def add_roles(imputer: Imputer, labels: pd.Index, **added: Iterable[int]) -> Imputer:
    """Add columns to an imputer's roles by position, except those with duplicate names."""
    names, is_duplicate, roles = labels.tolist(), labels.duplicated(keep=False), {}
    for role, new_positions in added.items():
        selected = dict.fromkeys(
            [*get_column_positions(names, getattr(imputer, role), role), *new_positions]
        )
        roles[role] = [names[p] for p in selected if not is_duplicate[p]] or None
    return imputer.with_parameters(**roles)


def erase_columns(frame: pd.DataFrame, columns: Iterable[int]) -> pd.DataFrame:
    """Return `frame` with `columns` set to NaN, so that options can still refer to them."""
    return replace_column_arrays(
        frame, {position: np.full(len(frame), np.nan) for position in columns}
    )


def find_formula_columns(analysis: object, labels: pd.Index) -> list[int]:
    """Return the positions of the columns in a formula. Those of a function cannot be known."""
    if not isinstance(analysis, str):
        return []
    try:
        formula = Formula(analysis, list(labels), range(len(labels)))
    except ParameterError:  # A Python model's formula, such as "y ~ C(arm) + np.log(dose)".
        return [p for p, label in enumerate(labels) if _contains_name(analysis, str(label))]
    return [*formula.response, *formula.terms]


def _contains_name(text: str, name: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(name)}(?![\w(])", text) is not None
