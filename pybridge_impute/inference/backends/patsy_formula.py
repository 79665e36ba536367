"""Fitting of a patsy formula by a function such as ``statsmodels.formula.api.ols``."""

import ast
import re
from collections.abc import Callable, Hashable, Sequence
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
lazy import patsy  # type: ignore[import-untyped]  # A dependency of statsmodels.

from ...common.notes import Notes
from ...core.result import Imputation
from ...errors import DataError, ParameterError
from ..estimates import note_common_basis
from ..selection import Selection
from ..terms import get_term_columns
from .gee import check_gee_weights, correct_sandwiches

_SPLINE_PATTERN = r"(?<![\w.])(bs|cr|cc|te)\("
_STATEFUL_PATTERN = rf"{_SPLINE_PATTERN}|(?<![\w.])(center|scale|standardize)\("
_QUOTED_PATTERN = r"""'[^']*'|"[^"]*"|`[^`]*`"""
_WEIGHT_ARGUMENTS = frozendict(WLS="weights", GEE="weights", GLM="var_weights")
# An offset column: zero in the rows of the fitted imputation, and NaN in the other rows.
_OFFSET_COLUMN = "_own_rows"


def fit_formula(
    model: Callable[..., Any],
    formula: str,
    family: Any,
    tables: list[pd.DataFrame],
    imputation: Imputation,
    selection: Selection,
    basis: pd.DataFrame | None,
    notes: Notes,
) -> list[Any]:
    """Fit `formula` to the selected rows of each imputation, and return the fitted models.

    Knots and centres are computed from the table `basis`, unless it is None.
    """
    if isinstance(family, str):
        raise ParameterError(
            f"family={family!r} is for R's model='glm'. A Python model takes an object, such as "
            "statsmodels.api.families.Binomial()."
        )
    _check_column_names(formula, imputation.data.columns)
    class_name = get_statsmodels_class(model)
    if class_name is not None:
        _check_no_backticks(formula)
        check_powers(formula)
    if selection.weights is not None and class_name not in _WEIGHT_ARGUMENTS:
        raise ParameterError(
            "Of Python's models, only statsmodels' wls, glm and gee accept weights=. Use one of "
            "those, or apply the weights in a custom analysis function."
        )
    options = {} if family is None else {"family": family}
    is_stacked, fitted_transforms = False, {}
    if class_name is not None:
        # MixedLM drops incomplete rows before it builds its design.
        can_stack = class_name != "MixedLM"
        fitted_transforms = {} if basis is None else _fit_transforms(formula, basis)
        formula, tables, is_stacked = _rewrite_formula(
            formula, tables, imputation, can_stack, list(fitted_transforms), notes
        )
    fits = []
    for i, table in enumerate(tables):
        if selection.weights is not None:
            weights = (
                selection.weights[selection.kept]
                if is_stacked
                else selection.weights[i, selection.kept[i]]
            )
            options[_WEIGHT_ARGUMENTS[str(class_name)]] = weights
        if class_name is None:
            fitted = _call_with_numpy(model, formula, table, **options)
        else:  # GEE takes its groups before its data.
            values = [info.factor.eval(info.state, table) for info in fitted_transforms.values()]
            fitted = _call_with_numpy(model, formula, data=table, _learnt=values, **options)
            for j, code in enumerate(fitted_transforms):
                fitted.exog_names[:] = [n.replace(f"_learnt[{j}]", code) for n in fitted.exog_names]
        if (
            class_name == "GEE"
            and (structure := type(fitted.cov_struct).__name__) != "Independence"
        ):
            check_gee_weights(fitted.weights, fitted.groups, structure, notes)
        if hasattr(fitted, "exog"):
            fitted = (
                fitted.fit(disp=False)
                if "disp" in signature(fitted.fit).parameters
                else fitted.fit()
            )
        fits.append(fitted)
    # An aliased term has no jackknife estimate, and raises an error later.
    if class_name == "GEE" and all(
        np.linalg.matrix_rank(f.model.exog) == len(f.params) for f in fits
    ):
        correct_sandwiches(fits, notes)
    return fits


def get_statsmodels_class(model: object) -> str | None:
    """Return the class name of a statsmodels formula function (or its partial), or None."""
    owner: Any = getattr(getattr(model, "func", model), "__self__", None)
    return owner.__name__ if getattr(owner, "__module__", "").startswith("statsmodels") else None


def find_data_dependent_splines(terms: Sequence[Hashable]) -> list[str]:
    """Return the splines among a Python model's terms that take knots or bounds from the data."""
    names = (re.sub(r"\[\d+\]", "", str(term)) for term in terms)
    return [
        factor
        for factor in dict.fromkeys(factor for name in names for factor in name.split(":"))
        if re.search(_SPLINE_PATTERN, factor)
        and not all(word in factor for word in ("knots", "lower_bound", "upper_bound"))
    ]


def check_powers(formula: object) -> None:
    """Reject R's ``^`` in a statsmodels formula, where it is a bitwise XOR."""
    if isinstance(formula, str) and "^" in re.sub(_QUOTED_PATTERN, "", formula):
        raise ParameterError(
            "statsmodels reads ^ as bitwise XOR, not as a power. Write **, as in I(x**2), or != "
            "for the XOR of two conditions."
        )


def check_splines(fit: Any, imputation: Imputation, notes: Notes) -> None:
    """Reject a spline whose knots statsmodels computed separately for each imputation."""
    formula = getattr(getattr(fit, "model", None), "formula", None)
    if not isinstance(formula, str) or _OFFSET_COLUMN in getattr(fit.model.data, "frame", ()):
        return
    imputed = {str(imputation.data.columns[p]) for p, c in imputation.cells.items() if len(c.rows)}
    for spline in find_data_dependent_splines(fit.model.exog_names):
        if "knots" not in spline and get_term_columns(spline) & imputed:
            notes.refuse(
                f"{spline} has other knots in each imputation, so it cannot be pooled.",
                "Specify knots= and bounds, or pass with_ the formula and a function such as "
                "statsmodels.formula.api.ols, which uses one basis for all imputations.",
                code="unequal_knots",
                columns=get_term_columns(spline) & imputed,
            )


def _call_with_numpy(_model: Any, *_arguments: Any, _learnt: Any = None, **_options: Any) -> Any:
    """Call `_model` from a frame that exposes ``np`` and no local that could shadow a column.

    statsmodels resolves a formula's names, including ``_learnt``, in its caller's frame.
    """
    return _model(*_arguments, **_options)


def _check_no_backticks(formula: str) -> None:
    if names := [text[1:-1] for text in re.findall(_QUOTED_PATTERN, formula) if text[0] == "`"]:
        raise ParameterError(
            f"statsmodels does not read backticks. Write Q({names[0]!r}) for `{names[0]}`."
        )


def _check_column_names(formula: str, labels: Sequence[Hashable] | pd.Index) -> None:
    """Reject an unquoted column label that patsy would parse as an expression."""
    unquoted = re.sub(_QUOTED_PATTERN, "", formula)
    for label in map(str, labels):
        has_special_characters = re.search(r"\W", label) and re.search(r"[^\W\d]", label)
        if has_special_characters and re.search(
            rf"(?<![\w.]){re.escape(label)}(?![\w.])", unquoted
        ):
            raise ParameterError(
                f"A Python model would read the column {label!r} as an expression. Write "
                f"Q({label!r}) for the column, or space the expression differently."
            )


def _rewrite_formula(
    formula: str,
    tables: list[pd.DataFrame],
    imputation: Imputation,
    can_stack: bool,
    fitted_transforms: list[str],
    notes: Notes,
) -> tuple[str, list[pd.DataFrame], bool]:
    """Rewrite a formula to have R's semantics.

    Return the formula, its tables, and whether each table is a stack of all imputations.
    """
    parsed = patsy.ModelDesc.from_formula(formula)
    left, right = (
        list(dict.fromkeys(factor.code for term in terms for factor in term.factors))
        for terms in (parsed.lhs_termlist, parsed.rhs_termlist)
    )
    _check_no_random_effects(right)
    tables, replacements = _convert_numeric_categories(tables, imputation, left, right)
    outcome_levels = {}
    for code in left:
        info = _get_factor_info(code, tables[0])
        outcome_levels[code] = info.categories
        # statsmodels would model the probability of False.
        if info.categories == (False, True):
            replacements[code], outcome_levels[code] = f"I(({code}) * 1)", None
    for j, code in enumerate(fitted_transforms):
        replacements[code] = replacements.get(code, code).replace(code, f"_learnt[{j}]")
    unfitted = [code for code in left + right if code not in fitted_transforms]
    data_dependent = [
        c
        for c in unfitted
        if re.search(_STATEFUL_PATTERN, c) and _differs_between_tables(c, tables)
    ]
    if (
        is_stacked := bool(data_dependent)
        and can_stack
        and note_common_basis(data_dependent, notes)
    ):
        # patsy computes knots and centres from every row, and then drops those with no outcome.
        numeric = [code for code in left if outcome_levels[code] is None]
        replacements |= {
            code: f"I({replacements.get(code, code)} + {_OFFSET_COLUMN})" for code in numeric
        }
        masked_columns = {
            name for code in left if code not in numeric for name in get_term_columns(code)
        }
        tables = [_stack_tables(tables, i, masked_columns) for i in range(len(tables))]
    if replacements:
        sides = [
            [
                patsy.Term([patsy.EvalFactor(replacements.get(f.code, f.code)) for f in t.factors])
                for t in terms
            ]
            for terms in (parsed.lhs_termlist, parsed.rhs_termlist)
        ]
        formula = patsy.ModelDesc(*sides).describe()
    return formula, tables, is_stacked


def _get_factor_info(code: str, table: pd.DataFrame) -> Any:
    (info,) = _call_with_numpy(
        patsy.dmatrix, f"0 + {code}", table
    ).design_info.factor_infos.values()
    return info


def _fit_transforms(formula: str, table: pd.DataFrame) -> dict[str, Any]:
    """Return patsy's ``FactorInfo`` for each stateful transform, fitted to `table`."""
    parsed = patsy.ModelDesc.from_formula(formula)
    codes = [f.code for term in parsed.lhs_termlist + parsed.rhs_termlist for f in term.factors]
    return {c: _get_factor_info(c, table) for c in codes if re.search(_STATEFUL_PATTERN, c)}


def _check_no_random_effects(factors: list[str]) -> None:
    for code in factors:
        if "|" in code and not re.search(r"[<>=]", code):
            try:
                is_bar = isinstance(ast.parse(code, mode="eval").body, ast.BinOp)
            except SyntaxError:
                is_bar = True
            if is_bar:
                raise ParameterError(
                    "A bar, as in (1 | id), specifies a mixed model, but statsmodels would read it "
                    "as OR. Use model='lmer' or 'glmer', or write I(a | b) for a logical OR."
                )


def _convert_numeric_categories(
    tables: list[pd.DataFrame], imputation: Imputation, left: list[str], right: list[str]
) -> tuple[list[pd.DataFrame], dict[str, str]]:
    """Treat numeric categories as factors in bare terms, and as numbers inside expressions."""
    replacements: dict[str, str] = {}
    for position, (label, series) in enumerate(imputation.data.items()):
        bare_terms = [code for code in right if code in (label, f"Q({label!r})", f'Q("{label}")')]
        if isinstance(series.dtype, pd.CategoricalDtype):
            levels = series.cat.categories
            expressions = [c for c in left + right if re.match(r"(?![CQ]\()[\w.]+\(", c)]
            if levels.dtype.kind in "iuf" and any(
                label in get_term_columns(c) for c in expressions
            ):
                tables = [table.astype({label: float}) for table in tables]
                order = "" if levels.is_monotonic_increasing else f", levels={levels.tolist()}"
                replacements |= {code: f"C({code}{order})" for code in bare_terms}
        elif position in imputation.roles.categorical and series.dtype.kind in "iuf":
            replacements |= {code: f"C({code})" for code in bare_terms}
    return tables, replacements


def _differs_between_tables(code: str, tables: list[pd.DataFrame]) -> bool:
    columns = [label for label in tables[0].columns if label in get_term_columns(code)]
    return any(not table[columns].equals(tables[0][columns]) for table in tables[1:])


def _stack_tables(
    tables: list[pd.DataFrame], index: int, masked_columns: set[Hashable]
) -> pd.DataFrame:
    """Concatenate `tables`, with the outcome missing in all but the table at `index`."""
    stacked = pd.concat(tables, ignore_index=True)
    if _OFFSET_COLUMN in stacked:
        raise DataError(
            f"The column name {_OFFSET_COLUMN!r} is reserved by with_. Rename the column."
        )
    is_selected = np.repeat(np.arange(len(tables)) == index, [len(table) for table in tables])
    for label in masked_columns.intersection(stacked.columns):
        stacked[label] = stacked[label].where(is_selected)
    return stacked.assign(**{_OFFSET_COLUMN: np.where(is_selected, 0, np.nan)})
