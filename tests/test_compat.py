"""The private names of other libraries that compat.py uses still exist."""

import sys

import numba
import numpy as np
import pytest
import statsmodels.api as sm
from joblib.externals.loky import process_executor
from sklearn.impute import IterativeImputer
from support import make_correlated_table, mask_cells

from pybridge_impute.compat import (
    WITHOUT_REFERENCE_COUNTS,
    disable_worker_restarts,
    exclude_sibling_dummies,
    get_statsmodels_results,
)


def test_iterative_imputer_excludes_sibling_dummies():
    imputer = IterativeImputer(max_iter=1, tol=1e9)
    exclude_sibling_dummies(imputer, np.array([0, 0, 1]))
    imputer.fit(mask_cells(make_correlated_table(30, 3)))
    predictors_by_target = {
        target: list(predictors) for target, predictors, _ in imputer.imputation_sequence_
    }
    assert predictors_by_target == {0: [2], 1: [2], 2: [0, 1]}


def test_numba_can_compile_without_reference_counts():
    compiled = numba.njit(**WITHOUT_REFERENCE_COUNTS)
    assert compiled(lambda x: x[0])(np.ones(1)) == 1
    with pytest.raises(numba.core.errors.NumbaError, match=r"NRT|Only accept returning"):
        compiled(lambda x: x.copy())(np.ones(1))


def test_loky_memory_limit_can_be_disabled(monkeypatch):
    # setattr fails if the name is removed.
    monkeypatch.setattr(process_executor, "_MAX_MEMORY_LEAK_SIZE", 1)
    disable_worker_restarts()
    assert sys.maxsize == process_executor._MAX_MEMORY_LEAK_SIZE


def test_statsmodels_wrapper_forwards_to_its_results():
    fit = sm.OLS([1.0, 2.0, 4.0], np.ones(3)).fit()
    get_statsmodels_results(fit).cov_params_default = np.array([[9.0]])
    assert fit.cov_params()[0, 0] == 9
