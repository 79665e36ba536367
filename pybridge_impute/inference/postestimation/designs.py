"""Design matrices of a fitted R or statsmodels model, for new rows."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from ...common.formatting import format_list, format_suggestion
from ...data.arrays import Floats, Ints
from ...data.containers import to_numpy_dtypes
from ...data.decode import make_object_index
from ...data.encode import encode_column, get_content_type
from ...data.frames import as_frame, convert_to_factors, get_column_positions
from ...errors import DataError, ParameterError
from ...formula.tree import get_tree_columns
from ..backends.model import Model
from ..backends.native.model import NativeModel
from ..backends.r import RModel, RNameTranslator
from ..estimates import Estimates


class DesignMatrix(NamedTuple):
    """A design matrix with a column per coefficient, and each row's offset and stratum."""

    x: Floats
    offset: Floats
    stratum: Ints | None = None


class Design(Protocol):
    """The predictors of a model.

    Attributes
    ----------
    tables, weights : list
        For each imputation, the predictors in the rows that the model used, and their weights.
    strata : list
        The predictors that are a survival model's strata.
    """

    tables: list[pd.DataFrame]
    weights: list[Floats]
    strata: list[Hashable]

    def build_matrices(self, tables: Sequence[pd.DataFrame]) -> list[DesignMatrix]:
        """Return a design matrix per imputation. `tables` have the dtypes of ``self.tables``."""

    def is_bounded(self, label: Hashable) -> bool:
        """Return whether the formula rejects values of `label` outside its observed range."""


def build_design(
    results: Sequence[Estimates], model: Model | None, analyses: Sequence[Any]
) -> Design:
    if isinstance(model, NativeModel):
        return NativeDesign(model)
    return RDesign(model, results) if isinstance(model, RModel) else PatsyDesign(analyses, results)


class NativeDesign:
    """The predictors of an R formula that the native backend fitted."""

    def __init__(self, model: NativeModel) -> None:
        self.model = model
        self.tables: list[pd.DataFrame] = []
        self.weights: list[Floats] = []
        frame = model.frame
        for i, (sample, used, *_) in enumerate(model.build_matrices()):
            self.tables.append(model.get_completed_table(i, frame.get_predictor_positions(), used))
            has_trials = sample.y.ndim == 2 and not frame.is_survival
            self.weights.append(sample.weights * (sample.y.sum(axis=1) if has_trials else 1))
        strata = get_tree_columns(*frame.get_special_arguments("strata"))
        self.strata = [frame.evaluator.labels[position] for position in strata]

    def is_bounded(self, label: Hashable) -> bool:
        return False

    def build_matrices(self, tables: Sequence[pd.DataFrame]) -> list[DesignMatrix]:
        matrices = []
        for matrix in self.model.build_matrices(tables):
            new = matrix.new
            is_known = np.isin(new.strata, matrix.sample.strata)
            matrices.append(DesignMatrix(new.x, np.where(is_known, new.offset, np.nan)))
        return matrices


class RDesign:
    """The predictors of an R formula."""

    def __init__(self, model: RModel, results: Sequence[Estimates]) -> None:
        self.model, self.results = model, results
        reply, labels = model.call("get_model_rows", "postestimation"), model.data.labels
        self.names = list(reply["predictors"])
        columns = make_object_index([labels[name] for name in self.names])
        self.tables = [
            table.loc[used, self.names].set_axis(columns, axis=1)
            for table, used in zip(model.data.tables, reply["used"], strict=True)
        ]
        self.weights = list(reply["weights"])
        self.strata = [labels[name] for name in reply["strata"]]

    def is_bounded(self, label: Hashable) -> bool:
        return False

    def build_matrices(self, tables: Sequence[pd.DataFrame]) -> list[DesignMatrix]:
        replies = self.model.call(
            "build_designs", "postestimation", new=list(map(self.model.to_r_names, tables))
        )
        matrices = []
        for reply, table, result in zip(replies, tables, self.results, strict=True):
            terms = list(
                map(RNameTranslator(self.model.data, reply).translate_term, reply["terms"])
            )
            design = pd.DataFrame(reply["design"].reshape(len(terms), len(table)).T, columns=terms)
            matrices.append(
                DesignMatrix(
                    _reorder_by_term(design, result), reply["offset"], reply["stratum"] - 1
                )
            )
        return matrices


class PatsyDesign:
    """The predictors of statsmodels' fits to a formula."""

    def __init__(self, fits: Sequence[Any], results: Sequence[Estimates]) -> None:
        self.results, self.strata = results, list[Hashable]()
        self.tables: list[pd.DataFrame] = []
        self.weights: list[Floats] = []
        self.specs: list[Any] = []
        self.fitted: list[pd.DataFrame] = []
        for fit, result in zip(fits, results, strict=True):
            data = getattr(getattr(fit, "model", None), "data", None)
            # statsmodels 0.15 renamed it.
            spec = getattr(data, "model_spec", None) or getattr(data, "design_info", None)
            if data is None or not hasattr(spec, "factor_infos"):
                raise ParameterError(
                    "This requires a model that was fitted from a formula, in R or statsmodels. "
                    "Fit one, or combine coefficients, as in contrast('a - b')."
                )
            used = np.delete(np.arange(len(data.frame)), getattr(data, "missing_row_idx", []))
            model_columns = set[Hashable]().union(*result.columns)
            self.tables.append(data.frame.iloc[used][[c for c in data.frame if c in model_columns]])
            self.weights.append(_get_prior_weights(fit.model, len(used)))
            self.specs.append(spec)
            x = np.asarray(fit.model.exog)
            self.fitted.append(pd.DataFrame(x, columns=fit.model.exog_names[: x.shape[1]]))

    def is_bounded(self, label: Hashable) -> bool:
        pairs = zip(self.results[0].terms, self.results[0].columns, strict=True)
        return any("bs(" in str(term) and label in columns for term, columns in pairs)

    def build_matrices(self, tables: Sequence[pd.DataFrame]) -> list[DesignMatrix]:
        import patsy  # type: ignore[import-untyped]  # comes with statsmodels

        matrices = []
        for i, (spec, result) in enumerate(zip(self.specs, self.results, strict=True)):
            fitted_rows = self.tables[i]
            rows = pd.concat([fitted_rows, to_numpy_dtypes(tables[i])], ignore_index=True)
            try:
                with np.errstate(all="ignore"):
                    (design,) = patsy.build_design_matrices(
                        [spec], rows, NA_action=patsy.NAAction(NA_types=[])
                    )
            except patsy.PatsyError as error:
                raise DataError(f"The formula cannot take these values: {error.message}") from None
            x = _reorder_by_term(
                pd.DataFrame(np.asarray(design), columns=spec.column_names), result
            )
            if not np.allclose(
                x[: len(fitted_rows)],
                _reorder_by_term(self.fitted[i], result),
                rtol=1e-9,
                atol=1e-12,
            ):
                raise ParameterError(
                    "The formula computes something from whole columns, such as x.mean(), which "
                    "other values would change. Use center() or standardize(), or write the number."
                )
            matrices.append(DesignMatrix(x[len(fitted_rows) :], np.zeros(len(tables[i]))))
        return matrices


def _get_prior_weights(model: Any, row_count: int) -> Floats:
    # A GLM's own `weights` are those of its last iteration.
    if hasattr(model, "var_weights") and "GEE" not in type(model).__name__:
        return np.asarray(model.var_weights * model.freq_weights * model.n_trials, dtype=float)
    weights = getattr(model, "weights", None)
    return np.ones(row_count) * (1 if weights is None else np.asarray(weights))


def _reorder_by_term(design: pd.DataFrame, result: Estimates) -> Floats:
    """Order the columns of `design` by coefficient, with zeros for thresholds and scales."""
    if any(term not in design and term not in result.ancillary for term in result.terms):
        raise ParameterError(
            "This model has no single linear predictor. Combine its coefficients by name, as in "
            f"contrast({f'2 * {result.terms[-1]}'!r})."
        )
    return design.reindex(columns=list(result.terms), fill_value=0).to_numpy(float)


def as_rows(data: Any) -> pd.DataFrame:
    """Convert a table, or a dict of scalars and lists, to a DataFrame. Scalars are broadcast."""
    if not isinstance(data, Mapping):
        frame = as_frame(data)
    else:
        lists = {k: list(v) if pd.api.types.is_list_like(v) else [v] for k, v in data.items()}
        row_count = max(map(len, lists.values()), default=1)
        if mismatched := [
            label for label, values in lists.items() if len(values) not in (1, row_count)
        ]:
            raise ParameterError(
                f"{format_list(mismatched)} needs one value, or {row_count} like the others."
            )
        frame = pd.DataFrame(
            {k: v if len(v) == row_count else v * row_count for k, v in lists.items()}
        )
    if not len(frame):
        raise DataError("No values were given. Pass at least one row.")
    return frame


def check_predictor_names(design: Design, labels: Sequence[Hashable]) -> None:
    known = list(design.tables[0].columns)
    for label in labels:
        if label not in known:
            raise ParameterError(
                f"The model has no predictor {label!r}. {format_suggestion(label, known)}"
            )


def select_predictors(design: Design, new: pd.DataFrame) -> pd.DataFrame:
    """Return the model's predictor columns of `new`, with the model's dtypes."""
    predictors = list(design.tables[0].columns)
    return cast_predictors(
        design, new.iloc[:, get_column_positions(new.columns, predictors, "The formula")]
    )


def cast_predictors(design: Design, new: pd.DataFrame) -> pd.DataFrame:
    """Cast `new` to the dtypes of the model's predictors, and raise for invalid values."""
    fitted_rows = design.tables[0]
    kinds = {label: get_content_type(fitted_rows[label]) for label in new}
    categories = [
        encode_column(fitted_rows[label], j)[1]
        for j, label in enumerate(new)
        if kinds[label] in ("category", "text")
    ]
    coded = convert_to_factors(new.reset_index(drop=True), categories)
    if unusable := [label for label in coded if coded[label].isna().any()]:
        raise DataError(
            "The new rows have missing values, or categories that the model never saw, in "
            f"{format_list(unusable)}. Fill or correct them first."
        )
    for label, kind in kinds.items():
        values = coded[label]
        if kind == "logical":
            if not values.isin([0, 1, False, True]).all():
                raise DataError(f"{label!r} is a boolean in the model. Pass True or False.")
            coded[label] = values.astype(bool)
        elif kind in ("numeric", "integer"):
            if isinstance(values.dtype, pd.CategoricalDtype):
                values = values.astype(values.cat.categories.dtype)
            if get_content_type(values) not in ("numeric", "integer", "logical"):
                raise DataError(
                    f"{label!r} is a number in the model, but has dtype {values.dtype}. Pass "
                    "numbers."
                )
            coded[label] = values.astype(float)
    return coded


def check_defined(matrices: Sequence[DesignMatrix], names: pd.Index[Any]) -> None:
    """Raise if a row of a design matrix, or its offset, is not finite."""
    defined = np.all(
        [np.isfinite(matrix.x).all(1) & np.isfinite(matrix.offset) for matrix in matrices], 0
    )
    if not defined.all():
        raise DataError(
            f"The model has no value for the new rows {format_list(names[~defined])}. Look for "
            "missing values, the log of a negative number, a value outside the breaks of cut(), "
            "or a category or stratum that is absent from the fitted rows."
        )


def format_predictor_values(values: Mapping[Hashable, Any]) -> str:
    """Return predictors' values as a label, such as ``age=60, sex=f``."""
    return ", ".join(f"{label}={format_value(value)}" for label, value in values.items())


def format_value(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)
