import numpy as np
import pandas as pd
import pytest
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_knn_matches_sklearn_with_many_categories(weights, monkeypatch):
    x = make_correlated_table(400, 5)
    table = x[["x0", "x1", "x2"]].assign(
        town=pd.qcut(x["x3"], 60, labels=False).map("t{}".format), tall=x["x4"] > 0
    )
    # Rows with no numeric column in common with a donor would tie, and rounding would break the
    # tie.
    data = mask_cells(table.convert_dtypes(), columns=["x0", "x1", "town", "tall"])
    imputer = pbi.KNN(weights=weights, scale=True)
    actual = imputer.impute(data).complete()
    monkeypatch.setattr("pybridge_impute.imputers.knn._MAX_DUMMIES", np.inf)
    pd.testing.assert_frame_equal(actual, imputer.impute(data).complete(), rtol=1e-6)
