import numpy as np
import pytest
from support import make_correlated_table

import pybridge_impute as pbi
from pybridge_impute.errors import ImputationWarning


def test_tree_predicts_column_with_few_observed_rows():
    truth = make_correlated_table(100, 3, correlation=0.9)
    data = truth.assign(x0=truth["x0"][:15])
    with pytest.warns(ImputationWarning, match="leaves of 3 rows"):
        fitted = pbi.Tree().fit(data)
    for completed in (fitted.imputation_.complete(), fitted.transform(data + 0.01)):
        assert np.corrcoef(completed["x0"][15:], truth["x0"][15:])[0, 1] > 0.7
    with pytest.warns(ImputationWarning, match="Not corrected"):
        uncorrected = pbi.impute(data, "tree", verbatim=True).imputed("x0")
    np.testing.assert_allclose(uncorrected, data["x0"].mean())
