"""Complete-case analysis: the same model, fitted to the rows with no imputed value."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..common.notes import Notes, capture_notes
from ..core.result import Imputation
from ..data.arrays import Mask
from ..data.decode import make_object_index
from ..errors import DataError
from ..formula.parser import Expression
from . import rules, terms
from .analysis import fit_analysis
from .estimates import Estimates
from .fits import Fits
from .models import MODELS
from .selection import Selection


class CompleteCases(NamedTuple):
    """A fit, each term's degrees of freedom, the number of rows, and the fit's warnings."""

    fit: Estimates
    df: pd.Series[float]
    rows: int
    warnings: list[str]

    def table(self, conf_level: float) -> pd.DataFrame:
        """Return the estimates with Wald tests and intervals, indexed by term."""
        columns = {"estimate": self.fit.values, "t": self.fit.variances, "df": self.df.to_numpy()}
        return rules.add_intervals(pd.DataFrame(columns), conf_level).set_axis(self.df.index)

    def p_value(self, names: list[Hashable]) -> float:
        """Return the p-value of the Wald test that the coefficients `names` are all zero."""
        indices, covariance = [self.fit.terms.index(name) for name in names], self.fit.covariance
        if covariance is None or covariance.ndim == 1:
            return np.nan
        values = self.fit.values[indices]
        wald = float(values @ np.linalg.solve(covariance[np.ix_(indices, indices)], values))
        return rules.build_f_test(
            "Wald", wald / len(indices), len(indices), self.df.iloc[indices].min(), 0
        ).p_value


def get_model_columns(fits: Fits, imputation: Imputation) -> list[int]:
    """Return the positions of the model's columns, outcome first, or all positions if unknown."""
    if fits.r_model:
        formula = fits.r_model.formula
        return list(dict.fromkeys([*formula.response, *formula.terms]))
    first, labels = fits.results[0], imputation.data.columns
    indices = {str(label): position for position, label in enumerate(labels)}
    by_term = dict(
        zip(first.terms, first.columns or map(terms.get_term_columns, first.terms), strict=True)
    )
    position_groups = [
        sorted(indices[str(name)] for name in names if str(name) in indices)
        for names in (first.outcomes, *(by_term[term] for term in terms.get_predictor_terms(first)))
    ]
    if not all(position_groups):
        return list(range(len(labels)))
    return list(dict.fromkeys(position for group in position_groups for position in group))


def fit_complete_cases(fits: Fits, imputation: Imputation) -> CompleteCases:
    """Fit the model to the rows in which none of its columns was imputed."""
    observed = replace(imputation, m=1, cells={})
    arguments = dict(fits.arguments)
    row_mask = ~_find_imputed_rows(fits, imputation)
    row_mask &= Selection.from_options(observed, arguments.pop("subset", None), None, Notes()).kept[
        0
    ]
    if callable(weights := arguments.get("weights")):
        row_mask &= pd.notna(np.asarray(weights(observed.complete())))
    if not row_mask.any():
        raise DataError("No row is complete in the model's columns.")
    with capture_notes() as notes:
        refitted = fit_analysis(observed, **arguments, subset=row_mask, pooling=False)
    (fit,) = refitted.results
    new_notes: list[str] = [note for note in notes if note not in fits.notes]
    df = pd.Series(
        _get_degrees_of_freedom(refitted), make_object_index(fit.terms).rename("term"), float
    )
    return CompleteCases(fit, df, fit.rows or int(row_mask.sum()), new_notes)


def _find_imputed_rows(fits: Fits, imputation: Imputation) -> Mask:
    labels, used = list(imputation.data.columns), get_model_columns(fits, imputation)
    if isinstance(weights := fits.arguments.get("weights"), str):
        used += (
            [labels.index(weights)] if weights in labels else Expression(weights, labels).columns
        )
    return np.asarray(imputation.where.to_numpy()[:, used].any(axis=1))


def _get_degrees_of_freedom(fits: Fits) -> Any:
    """Return the t test's degrees of freedom, or infinity where R's summary uses a z test."""
    (fit,), model = fits.results, fits.r_model
    if fit.term_dfcom is not None:
        return fit.term_dfcom
    if fit.clusters or fit.r_squared or (model and MODELS[model.name].is_survey):
        return fit.dfcom
    has_dispersion = model and model.options.get("family") not in (None, "binomial", "poisson")
    return fit.dfcom if has_dispersion else np.inf
