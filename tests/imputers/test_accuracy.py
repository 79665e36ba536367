"""A method that uses the other columns does better than one that ignores them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import KNNImputer
from support import GENERAL_METHODS, make_correlated_table

import pybridge_impute as pbi

UNIVARIATE_METHODS = {
    "mean",
    "median",
    "mode",
    "hot_deck",
    "vim_hotdeck",
    "locf",
    "nocb",
    "interpolate",
}
FAST_PARAMETERS = {
    "mice": {"m": 1},
    "missforest": {"ntree": 20},
    "sklearn_forest": {"n_estimators": 20},
}
IMPUTERS = {
    **{
        name: (name, FAST_PARAMETERS.get(name, {}))
        for name in GENERAL_METHODS
        if name not in UNIVARIATE_METHODS
    },
    "iterative, few features": ("iterative", {"n_nearest_features": 4}),
    "KNNImputer": (KNNImputer(), {}),
}
X = make_correlated_table(400, 6, correlation=0.97)
TRUTH = X[["x0", "x1", "x2"]].assign(
    binary=np.where(X.x3 > 0, "yes", "no"),
    nominal=pd.qcut(X.x4, [0, 0.4, 0.6, 1], labels=list("abc")).cat.as_unordered(),
    ordered=pd.qcut(X.x5, [0, 0.4, 0.6, 1], labels=["low", "mid", "high"]),
)
TARGETS = ["x0", "binary", "nominal", "ordered"]
HIDDEN = pd.DataFrame({name: np.arange(400) % 5 == k for k, name in enumerate(TARGETS)})
MASKED = TRUTH.mask(HIDDEN.reindex(columns=TRUTH.columns, fill_value=False))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IMPUTERS)
def test_imputer_uses_predictors_for_every_column_type(name):
    method, params = IMPUTERS[name]
    imputer = pbi.make_imputer(method, random_state=1, **params)
    fitted = imputer.fit_transform(MASKED[:240])
    new = pickle.loads(pickle.dumps(imputer)).transform(MASKED[240:])
    for filled in fitted, new:
        truth, is_masked = TRUTH.loc[filled.index], HIDDEN.loc[filled.index]
        assert filled.x0[is_masked.x0].corr(truth.x0) > 0.7
        # The mode is right for a half, or two fifths.
        accuracy = {c: (filled[c] == truth[c])[is_masked[c]].mean() for c in TARGETS[1:]}
        assert min(accuracy.values()) > 0.6, accuracy
