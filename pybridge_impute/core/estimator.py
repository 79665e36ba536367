"""`Imputer`, the scikit-learn transformer interface of a method."""

from typing import Any, Self, SupportsIndex

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from .._pickles import new_imputer
from ..common.formatting import format_list
from ..common.progress import show_progress
from ..compat import get_output_container
from ..data.arrays import Ints, get_true_indices
from ..data.containers import Container
from ..data.frames import as_frame
from ..errors import DataError
from .fitted_state import FittedState
from .method import Method
from .result import Imputation
from .row_groups import GroupedFittedState, execute_by_group

_STATE_FORMAT = 1


class Imputer(OneToOneFeatureMixin, TransformerMixin, Method):  # type: ignore[misc]
    """Base class of the imputers. A new method needs only `fill`; see `register`.

    Attributes
    ----------
    imputation_ : Imputation
        The imputation of the training table. Pickles omit it, because it holds the whole table.

    Notes
    -----
    `transform` uses training data only, and a row's result does not depend on the other rows in
    the batch, except that a subject's rows share the columns that are constant within subjects.
    A row equal to a training row gets that row's first imputation. A category unseen in training
    is returned unchanged, and the model treats it as unknown.
    """

    def impute(self, X: Any) -> Imputation:
        """Impute a table without keeping a fitted state.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)

        Returns
        -------
        Imputation
        """
        return execute_by_group(self, X).imputation

    def fit(self, X: Any, y: object = None) -> Self:
        """Impute the training table and keep what `transform` needs. `y` is ignored."""
        with show_progress(self.name):
            self.fit_lazily(X)._fitted.build_models()
        return self

    def fit_lazily(self, X: Any) -> Self:
        """Fit, but defer building each column's model until `transform` needs it."""
        execution = execute_by_group(self, self._validate_input(X, reset=True), for_fit=True)
        # The names `_fitted` and `_indicated` are keys in pickles. Do not rename them.
        self.imputation_, self._fitted = execution.imputation, execution.build_fitted_state()
        data = execution.imputation.data
        self._indicated = get_true_indices(data.isna().any()) if self.add_indicator else []
        return self

    def fit_transform(self, X: Any, y: object = None) -> Any:
        """Fit, and return the training table's first imputation. `y` is ignored."""
        imputation = self.fit(X).imputation_
        return self._build_output(X, imputation.data, imputation.frame())

    def transform(self, X: Any) -> Any:
        """Impute new rows. The result is the same kind of table or array as `X`."""
        check_is_fitted(self, "_fitted")
        frame = as_frame(self._validate_input(X, reset=False))
        with show_progress(self.name):
            return self._build_output(
                X, frame, self._fitted.impute_rows(frame, self.not_applicable)
            )

    def transform_with_draws(self, frame: pd.DataFrame, draws: Ints) -> pd.DataFrame:
        """Impute new rows with common random numbers: rows with equal `draws` share theirs.

        `frame` has the training table's columns, and `draws` an integer for each row.
        """
        check_is_fitted(self, "_fitted")
        return self._fitted.impute_rows(frame, self.not_applicable, draws)

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the column names of the output of `transform`."""
        names = super().get_feature_names_out(input_features)
        return np.append(names, [f"missingindicator_{names[j]}" for j in self._indicated])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")  # The default test is true for a parameter like lambda_.

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Built-in methods are pickled by name, so that moving a module cannot break a pickle.
        if type(self).__module__.startswith("pybridge_impute."):
            return new_imputer, (type(self).name,), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(super().__getstate__())
        state.pop("imputation_", None)
        if fitted := state.get("_fitted"):
            fitted_state = {"format": _STATE_FORMAT, "parameters": vars(fitted.method)}
            state["_fitted"] = fitted_state | fitted.to_state()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if fitted_state := state.get("_fitted"):
            if fitted_state["format"] > _STATE_FORMAT:
                raise DataError(
                    f"This imputer was pickled in format {fitted_state['format']} by a later "
                    f"pybridge_impute; this one reads up to format {_STATE_FORMAT}. Upgrade: "
                    "pip install -U pybridge-impute"
                )
            method = self.with_parameters(**fitted_state["parameters"])
            state_class = GroupedFittedState if "groups" in fitted_state else FittedState
            self._fitted = state_class.from_state(method, fitted_state).build_models()

    def _validate_input(self, X: Any, *, reset: bool) -> Any:
        has_feature_names = (
            not reset and isinstance(X, pd.DataFrame) and hasattr(self, "feature_names_in_")
        )
        if has_feature_names and X.columns.tolist() == self.feature_names_in_.tolist():
            return X  # scikit-learn's check takes as long as imputing a row.
        if Container.from_data(X).library == "numpy" and not np.ma.isMaskedArray(X):
            X = as_frame(X).to_numpy() if isinstance(X, list) else X
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        if isinstance(X, pd.DataFrame):
            _check_feature_names(X.columns)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _build_output(self, X: Any, frame: pd.DataFrame, completed: pd.DataFrame) -> Any:
        for j in self._indicated:
            name, is_missing = f"missingindicator_{frame.columns[j]}", frame.iloc[:, j].isna()
            completed.insert(
                completed.shape[1], name, is_missing.to_numpy(float), allow_duplicates=True
            )
        container = Container.from_data(X)
        # scikit-learn's set_output can convert a pandas table, but not an Arrow table.
        if container.library == "pyarrow" and get_output_container(self) != "default":
            return completed
        return container.wrap(completed)


def _check_feature_names(labels: pd.Index) -> None:
    """Raise a `DataError` for column labels that scikit-learn rejects as feature names."""
    if not labels.is_unique:
        raise DataError(
            "fit and transform require unique column labels; got duplicates of "
            f"{format_list(labels[labels.duplicated()].unique().tolist())}. Rename the columns, or "
            "use impute."
        )
    other_labels = [label for label in labels if type(label) is not str]
    if 0 < len(other_labels) < len(labels):
        raise DataError(
            "fit and transform require that all column labels are str, or none; got "
            f"{format_list(other_labels)} among str labels. Use X.rename(columns=str), or use "
            "impute."
        )
