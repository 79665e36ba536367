import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError


@pytest.mark.parametrize("unit", [1, 1e-60, 1e60])
@pytest.mark.parametrize(
    ("method", "options", "reference"),
    [
        ("sklearn_tree", {}, DecisionTreeRegressor()),
        ("sklearn_forest", {"n_estimators": 10}, RandomForestRegressor(10, max_features="sqrt")),
    ],
)
def test_sklearn_trees_match_reference_at_any_scale(method, options, reference, unit):
    data = mask_cells(make_correlated_table(200, 4))
    missing, others = data.x0.isna(), data.drop(columns="x0")
    reference.set_params(min_samples_leaf=5, random_state=3).fit(
        others[~missing], data.x0[~missing]
    )
    imputed = pbi.impute(data * unit, method, random_state=3, **options).imputed("x0")[0]
    # Where two splits divide the training rows alike, the last bit of a sum decides.
    assert np.isclose(imputed / unit, reference.predict(others[missing])).mean() > 0.9


def test_sklearn_tree_handles_categorical_targets_and_predictors():
    full = make_mixed_table(300)
    full["code"] = full.region.map({"west": 5.0, "East": -3.0, "north": 1.0}).astype(float)
    for name in ("region", "code"):
        filled = pbi.impute(mask_cells(full, columns=[name]), "sklearn_tree").complete()
        assert filled[name].tolist() == pytest.approx(full[name].tolist())


@pytest.mark.parametrize("max_features", ["half", 1.5, 0, True])
def test_sklearn_forest_rejects_invalid_max_features(max_features):
    with pytest.raises(ParameterError, match="max_features"):
        pbi.impute(
            mask_cells(make_correlated_table(20, 2)), "sklearn_forest", max_features=max_features
        )
