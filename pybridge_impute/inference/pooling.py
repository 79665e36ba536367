"""Pool the models of all imputations into one table of coefficients."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ..common.checks import add_keyword_suggestions, check_flags
from ..common.notes import Notes
from ..common.provenance import build_provenance
from ..core.result import Imputation
from ..errors import DataError, ParameterError
from . import rules
from .analysis import check_not_resampled
from .backends.python_fits import read_fit
from .estimates import validate_estimates
from .fits import Fits
from .validation.p_values import check_result_type, check_variances


@add_keyword_suggestions
def pool(
    fits: Any,
    variances: Any = None,
    *,
    dfcom: float | None = None,
    conf_level: float = 0.95,
    exponentiate: bool = False,
) -> pd.DataFrame:
    """Combine the models of several imputations by Rubin's rules.

    Parameters
    ----------
    fits : Fits, or a sequence with one item for each imputation
        The result of `with_`, fitted statsmodels or lifelines models, or plain estimates.
    variances : sequence, optional
        The squared standard errors of plain estimates.
    dfcom : float, optional
        The degrees of freedom on complete data. By default the model's own: rows less terms,
        events less terms for a Cox model, fewer if there are clusters, and infinite for plain
        estimates.
    conf_level : float, default 0.95
    exponentiate : bool, default False
        Whether to give ratios. ``estimate`` becomes ``odds_ratio``, ``hazard_ratio`` or the like,
        the limits follow it, and ``std_error`` becomes ``std_error_of_log``.

    Returns
    -------
    DataFrame
        Indexed by term: ``estimate, std_error, statistic, df, p_value, conf_low, conf_high, riv,
        lambda, fmi``. Its ``attrs`` hold ``m, rows, dfcom, term_dfcom, event, conf_level,
        notes, provenance``.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> table = pbi.pool([-1.5457, -1.428], [0.9723**2, 1.041**2], dfcom=23)
    >>> table[["estimate", "df", "fmi"]].round(3).values.tolist()
    [[-1.487, 20.97, 0.093]]
    """
    check_not_resampled(fits)
    check_flags(exponentiate=exponentiate)
    rules.check_level(conf_level)
    if not isinstance(fits, Fits):
        fits = _build_fits(fits, variances)
    elif variances is not None:
        raise ParameterError(
            "variances must be None for a Fits, which has its own variances. Pass other options "
            "by keyword."
        )
    table = rules.add_intervals(fits.rubin(dfcom), conf_level).set_axis(fits.estimates.columns)
    degrees = fits.degrees_of_freedom(dfcom)
    if exponentiate:
        table = rules.exponentiate_table(table, fits.ratio)
    if event := fits.results[0].event:
        table.columns.name = f"{event.outcome} = {event.category}"
    table.attrs = {
        "m": fits.m,
        "rows": fits.rows,
        "dfcom": float(degrees.min()),
        "term_dfcom": degrees.to_dict(),
        "event": fits.event,
        "conf_level": conf_level,
        "notes": list(fits.notes),
        "provenance": fits.provenance,
    }
    return table


def _build_fits(fits: Any, variances: Any) -> Fits:
    check_result_type(fits)
    analyses = _to_list(fits)
    if variances is not None:
        if len(variance_items := _to_list(variances)) != len(analyses):
            raise DataError(
                f"There are estimates for {len(analyses)} imputations, but variances for "
                f"{len(variance_items)}. Pass one item of each for every imputation."
            )
        analyses = list(zip(analyses, variance_items, strict=True))
    rules.check_multiple_imputations(len(analyses))
    notes = Notes()
    check_result_type(analyses[0])
    results = [read_fit(fit) for fit in analyses]
    check_variances(analyses, results)
    results = validate_estimates(results, notes)
    if all(np.array_equal(fit.values, results[0].values) for fit in results):
        notes.remark(
            f"All {len(results)} fits have the same estimates. Unless they use no imputed value, "
            "the imputations are identical and the pooled intervals are too narrow.",
            code="identical_estimates",
        )
    if len(row_counts := {result.rows for result in results} - {None}) > 1:
        text = f"The models used different numbers of rows: {sorted(row_counts)}."  # type: ignore[type-var]
        notes.caution(text, code="unequal_row_counts")
    notes.announce()
    return Fits(analyses, list(notes.lines), build_provenance("pool", {}), results)


def _to_list(sequence: Any) -> list[Any]:
    if isinstance(sequence, pd.DataFrame):
        return [row for _, row in sequence.iterrows()]
    if isinstance(sequence, Imputation | str | dict) or not isinstance(sequence, Iterable):
        raise ParameterError(
            f"pool takes the result of with_, or a list with one model for each imputation, not "
            f"an object of type {type(sequence).__name__}."
        )
    return list(sequence)
