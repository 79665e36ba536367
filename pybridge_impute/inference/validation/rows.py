"""Validation of fitted models: the rows that they used, and the type of result that they return."""

from collections.abc import Collection, Hashable, Sequence

import pandas as pd

from ...common.formatting import format_list
from ...common.notes import Notes
from ...core.result import Imputation
from ...data.encode import get_content_type
from ...errors import DataError
from ..estimates import Estimates
from .omitted import get_trial_options


def check_parsed(imputation: Imputation, used: Collection[Hashable]) -> None:
    """Raise for a column that `read_table` could not parse, which R would treat as categories."""
    data = imputation.data
    for label, problem in data.attrs.get("unparsed", {}).items():
        if label not in used or label not in data:
            continue
        is_categorical = label in data.columns[list(imputation.roles.categorical)]
        if not is_categorical and get_content_type(data[label]) == "text":
            raise DataError(problem)


def count_complete_rows(
    imputation: Imputation,
    tables: Sequence[pd.DataFrame],
    outcomes: Collection[Hashable],
    notes: Notes,
) -> list[int]:
    """Return the number of complete rows in each table, and record or raise for incomplete rows."""
    counts = [len(table.dropna()) for table in tables]
    table, count = max(zip(tables, counts, strict=True), key=lambda pair: len(pair[0]) - pair[1])
    incomplete = [label for label, values in table.items() if values.isna().any()]
    if not incomplete:
        return counts
    problem = (
        f"The model uses {count:,} of {len(table):,} rows, as missing values stay in "
        f"{format_list(incomplete)}."
    )
    if not count:
        raise DataError(f"{problem} Remove those columns from the model.")
    # Unless it runs verbatim, a method leaves a modelled column incomplete only when told to.
    roles, modelled = imputation.roles, () if notes.verbatim else imputation.schema
    intentionally_missing = imputation.data.columns[
        [*modelled, *roles.never_impute, *roles.not_applicable]
    ]
    if not set(incomplete) <= set(intentionally_missing):
        notes.refuse(
            problem,
            "Impute them, remove them from the model, or name them in never_impute.",
            code="incomplete_columns",
            columns=incomplete,
        )
    elif (options := get_trial_options(imputation)) and any(x in outcomes for x in incomplete):
        notes.refuse(
            f"{problem} reference_based imputed only {options['outcome']!r}, so its strategy does "
            "not apply to this outcome.",
            "Compute the column from the imputed one with assign, or impute it as outcome.",
            code="incomplete_columns",
            columns=incomplete,
        )
    elif all(label in outcomes for label in incomplete):
        notes.remark(
            f"{problem} Rows with no outcome carry no information about its coefficients.",
            code="incomplete_outcome",
            columns=incomplete,
        )
    else:
        notes.caution(
            f"{problem} The estimates describe those rows only. To keep the others, impute these "
            "columns, or give 'does not apply' a category of its own.",
            code="incomplete_predictors",
            columns=incomplete,
        )
    return counts


def check_lost_rows(results: Sequence[Estimates], expected: Sequence[int], notes: Notes) -> None:
    """Raise if the formula evaluates to missing in complete rows, which R drops silently."""
    pairs = [(result.rows or 0, count) for result, count in zip(results, expected, strict=True)]
    used, complete = min(pairs, key=lambda pair: pair[0] - pair[1])
    if used < complete:
        notes.refuse(
            f"The model used as few as {used:,} of {complete:,} complete rows: the formula has "
            "no value for the others.",
            "Look for the log or root of a negative number, a value outside the breaks of cut(), "
            "or an event code other than 0/1 or 1/2.",
            code="undefined_formula_values",
        )


def warn_unused_rows(
    results: Sequence[Estimates], tables: Sequence[pd.DataFrame], notes: Notes
) -> None:
    """Warn if a Python model used fewer rows than it was passed."""
    if all(
        result.rows is None or result.rows >= len(t)
        for result, t in zip(results, tables, strict=True)
    ):
        return
    used = sorted({result.rows for result in results if result.rows is not None})
    span = f"{used[0]:,}" if len(used) == 1 else f"{used[0]:,} to {used[-1]:,}"
    cause = "It dropped or selected the others."
    if incomplete := [label for label, values in tables[0].items() if values.isna().any()]:
        cause = f"Missing values stay in {format_list(incomplete)}."
    notes.caution(
        f"The model used {span} of {len(tables[0]):,} rows. {cause}",
        code="unused_rows",
        columns=incomplete,
    )
