"""Pooled Kaplan-Meier and cumulative incidence curves."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..common.checks import add_keyword_suggestions
from ..common.formatting import format_count, format_list
from ..common.notes import Notes
from ..core.result import Imputation
from ..data.arrays import Floats
from ..data.encode import encode_column
from ..errors import DataError, ParameterError
from ..formula.parser import Formula
from ..formula.tokens import TILDE_TOKEN
from ..r.session import call_r
from . import rules
from .backends.r_tables import RTables
from .description.columns import MAX_CATEGORIES
from .description.formatting import build_index
from .estimates import Estimates
from .postestimation.survival import tabulate_survival, validate_times
from .selection import Selection
from .validation.columns import check_association, check_imputation_type
from .validation.rows import check_lost_rows, count_complete_rows

_GROUPING_TOKENS = ("1", "+", ",", "strata(", "factor(", ")")


class _Sample(NamedTuple):
    """One imputation's rows: the columns of a ``Surv`` object, group codes and weights."""

    values: Floats
    groups: Floats
    weights: Floats | None


@add_keyword_suggestions
def pool_survival(
    imputation: Imputation,
    formula: str,
    times: Any = None,
    *,
    weights: Any = None,
    subset: Any = None,
    conf_level: float = 0.95,
) -> pd.DataFrame:
    """Pool Kaplan-Meier curves, on the complementary log-log scale (Marshall et al. 2009).

    Parameters
    ----------
    imputation : Imputation
    formula : str
        Such as ``"Surv(time, status) ~ 1"``, or ``"Surv(time, status) ~ stage"`` for a curve in
        each group. The groups may be imputed.
    times : number or list of numbers, optional
        By default, zero and every observed time.
    weights, subset : str, function or array, optional
        As for `with_`. Weights are sampling or inverse-probability weights, with a robust variance.
    conf_level : float, default 0.95

    Returns
    -------
    DataFrame
        Indexed by the groups and time: ``survival, conf_low, conf_high, std_error_of_cloglog, df,
        fmi``, and ``at_risk``, the mean number of rows. A curve is NaN after its follow-up ends.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> imp = pbi.impute(pbi.load_dataset("survival::lung"), "mice", random_state=1)
    >>> pbi.pool_survival(imp, "Surv(time, status) ~ sex", 365).survival.round(2).tolist()
    [0.34, 0.53]
    """
    check_imputation_type(imputation, "pool_survival")
    parsed = _parse_formula(imputation, formula)
    if parsed.has_competing_risk:
        raise ParameterError("Kaplan-Meier curves have no competing=. Use pool_incidence.")
    return _pool_curves(imputation, parsed, times, weights, subset, conf_level)


@add_keyword_suggestions
def pool_incidence(
    imputation: Imputation,
    formula: str,
    times: Any = None,
    *,
    weights: Any = None,
    subset: Any = None,
    conf_level: float = 0.95,
) -> pd.DataFrame:
    """Pool Aalen-Johansen curves of cumulative incidence, on the complementary log-log scale.

    Parameters
    ----------
    imputation : Imputation
    formula : str
        Such as ``"Surv(time, status == 2, competing = status == 1) ~ stage"``. Without
        ``competing``, the incidence is 1 minus the Kaplan-Meier estimate.
    times, weights, subset, conf_level
        As for `pool_survival`.

    Returns
    -------
    DataFrame
        As for `pool_survival`, with ``incidence`` instead of ``survival``.
    """
    check_imputation_type(imputation, "pool_incidence")
    parsed = _parse_formula(imputation, formula)
    table = _pool_curves(imputation, parsed, times, weights, subset, conf_level)
    return table.assign(
        survival=1 - table["survival"],
        conf_low=1 - table["conf_high"],
        conf_high=1 - table["conf_low"],
    ).rename(columns={"survival": "incidence"})


def _parse_formula(imputation: Imputation, text: str) -> Formula:
    formula = Formula(text, list(imputation.data.columns))
    right_side = formula.tokens[formula.tokens.index(TILDE_TOKEN) + 1 :]
    if not formula.tokens[0].is_one_of("Surv(") or not all(
        token.kind == "column" or token.text in _GROUPING_TOKENS for token in right_side
    ):
        raise ParameterError(
            f"formula must have the form Surv(time, event) ~ 1, or ~ a + b for groups; got "
            f"{text!r}. Derive any other grouping with assign."
        )
    return formula


def _pool_curves(
    imputation: Imputation,
    formula: Formula,
    times: Any,
    weights: Any,
    subset: Any,
    conf_level: float,
) -> pd.DataFrame:
    """Return the probability of not having had the event, by group and time."""
    rules.check_level(conf_level)
    notes = Notes(verbatim=imputation.verbatim)
    selection = Selection.from_options(imputation, subset, weights, notes)
    check_association(
        imputation, formula.response, formula.terms, selection.kept, notes, is_survival=True
    )
    codes, keys = _encode_groups(imputation, formula.terms)
    samples = _extract_samples(imputation, formula, selection, codes, notes)
    curves, row_keys = [], []
    for code, key in enumerate(keys):
        members = [
            _Sample(values[rows], groups[rows], None if w is None else w[rows])
            for values, groups, w in samples
            if (rows := groups == code).any()
        ]
        if 0 < len(members) < imputation.m:
            raise DataError(
                f"The group {format_list(key)} has rows in only {len(members)} of {imputation.m} "
                "imputations. Merge it with another group, or leave it out with subset=."
            )
        if members:
            curves.append(curve := _pool_curve(members, times, conf_level))
            row_keys += [key] * len(curve)
    table = pd.concat(curves)
    if formula.terms:
        index = build_index(row_keys, list(imputation.data.columns[formula.terms]))
        time_codes, time_levels = pd.factorize(table.index, sort=True)
        levels: Any = [*index.levels, time_levels]
        level_codes: Any = [*index.codes, time_codes]
        table.index = pd.MultiIndex(levels, level_codes, names=[*index.names, "time"])
    if late_count := int(table["survival"].isna().sum()):
        notes.caution(
            f"The curve is NaN at {format_count(late_count, 'point')} after the end of follow-up.",
            code="after_follow_up",
        )
    notes.announce()
    table.attrs = {"m": imputation.m, "conf_level": conf_level, "notes": list(notes.lines)}
    table.attrs["has_all_times"] = times is None
    return table


def _encode_groups(imputation: Imputation, positions: list[int]) -> tuple[Floats, list[Any]]:
    """Return each imputation's group codes, and the levels of the columns for each code."""
    tables = [imputation.frame(i).iloc[:, positions] for i in range(imputation.m)]
    codes, keys = np.zeros(imputation.m * len(imputation.data)), list[Any]([()])
    for _, series in pd.concat(tables, ignore_index=True).items():
        values, column = encode_column(series, 0, categorical=True)
        if len(keys) * len(column.levels) > MAX_CATEGORIES:
            raise DataError(
                f"{series.name!r} has {len(column.levels):,} distinct values, which gives more "
                f"than {MAX_CATEGORIES} curves. Merge them with assign, or fit a Cox model."
            )
        codes = codes * len(column.levels) + values
        keys = [(*key, level) for key in keys for level in column.levels]
    return codes.reshape(imputation.m, -1), keys


def _extract_samples(
    imputation: Imputation, formula: Formula, selection: Selection, codes: Floats, notes: Notes
) -> list[_Sample]:
    """Evaluate the outcome in R, and validate it."""
    labels = imputation.data.columns
    tables = [
        imputation.frame(i).iloc[rows, formula.columns] for i, rows in enumerate(selection.kept)
    ]
    expected = count_complete_rows(imputation, tables, list(labels[formula.response]), notes)
    data = RTables.from_expression(imputation, formula)
    settings = data.settings | {"mixed": False}
    replies = data.call("get_outcomes", "time_to_event", kept=list(selection.kept), model=settings)
    accepted_types = ("right", "mright", *(("counting",) if selection.weights is None else ()))
    if (outcome_type := replies[0]["type"][0]) not in accepted_types:
        raise DataError(
            f"The outcome has the type {outcome_type!r}. Write Surv(time, status == 2), with "
            "competing = status == 1 for a competing event, or Surv(start, stop, event) without "
            "weights."
        )
    fits = [Estimates((), np.empty(0), rows=len(reply["values"])) for reply in replies]
    check_lost_rows(fits, expected, notes)
    return [
        _Sample(
            reply["values"],
            codes[i, reply["used"]],
            None if selection.weights is None else selection.weights[i, reply["used"]],
        )
        for i, reply in enumerate(replies)
    ]


def _pool_curve(samples: list[_Sample], times: Any, conf_level: float) -> pd.DataFrame:
    """Pool the curves of one group, given its rows in each imputation."""
    exits = [np.sort(sample.values[:, -2]) for sample in samples]
    grid = np.union1d(np.concatenate(exits), 0) if times is None else validate_times(times)
    request = {"samples": [sample._asdict() for sample in samples], "times": grid}
    replies = call_r("time_to_event", "estimate_risks", request)
    risks, errors = np.array(replies).transpose(1, 0, 2)
    survival, errors = np.where(risks < 1 - 1e-12, 1 - risks, 0), np.nan_to_num(errors)
    at_risk = np.array([_count_at_risk(sample.values, grid) for sample in samples])
    # Follow-up ends when it has ended in most imputations. The others carry their last value on.
    has_ended = np.array([grid > sample_exits[-1] for sample_exits in exits]) & (survival > 0)
    with np.errstate(all="ignore"):
        hazards = -np.log(survival)
        pooled = rules.apply_rubin_rules(
            np.log(hazards), (errors / survival / hazards) ** 2, np.inf
        )
        # The transformation is infinite at 0 and 1, so there the probability is pooled first.
        plain = rules.apply_rubin_rules(survival, errors**2, np.inf)
        hazard = -np.log(plain["estimate"])
        plain = plain.assign(
            estimate=np.log(hazard), t=plain["t"] / (plain["estimate"] * hazard) ** 2
        )
        at_boundary = np.isin(survival, (0, 1)).any(axis=0)
        pooled.loc[at_boundary] = plain.loc[at_boundary]
        table = tabulate_survival(pooled, conf_level)
    table.loc[has_ended.mean(axis=0) > 0.5] = np.nan
    table = table.assign(at_risk=at_risk.mean(axis=0)).set_axis(pd.Index(grid, name="time"))
    return table.dropna(subset="survival") if times is None else table


def _count_at_risk(values: Floats, times: Floats) -> Any:
    """Return the number of rows of a ``Surv`` matrix that are under observation at each time."""
    has_entry = values.shape[1] == 3
    entered = np.searchsorted(np.sort(values[:, 0]), times) if has_entry else len(values)
    return entered - np.searchsorted(np.sort(values[:, -2]), times)
