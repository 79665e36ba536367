"""Jobs that exceed the duration or memory limit are rejected before they start."""

import pytest
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import LimitError, ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

SMALL = mask_cells(make_correlated_table(60, 3))


@pytest.mark.parametrize(
    ("shape", "method", "parameters", "hint"),
    [
        ((100_000, 20), "vim_knn", {}, "hours.*python"),
        ((100_000, 20), "missforest", {"backend": "randomForest"}, "hours.*ntree"),
        ((100_000, 20), "mice", {"m": 100, "maxit": 20}, "hours.*maxit"),
        ((100_000, 2), "mice", {"method": "midastouch"}, "GB.*pmm"),
        ((1_000_000, 6), "knn", {}, "hours.*vim_knn"),
        ((20_000, 490), "iterative", {}, "hours.*n_nearest_features"),
    ],
)
def test_impute_rejects_oversized_job_with_hint(shape, method, parameters, hint):
    with pytest.raises(LimitError, match=hint):
        pbi.impute(mask_cells(make_correlated_table(*shape), 0.1), method, **parameters)


@pytest.mark.parametrize("method", ["weighted_knn", "sklearn_tree", "sklearn_forest", "mice"])
def test_duration_limit_is_configurable(method, monkeypatch):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_HOURS", "0")
    with pytest.raises(LimitError, match="PYBRIDGE_IMPUTE_HOURS to inf"):
        pbi.impute(SMALL, method)
    monkeypatch.setenv("PYBRIDGE_IMPUTE_HOURS", "inf")
    assert pbi.impute(SMALL, method).complete().notna().all(axis=None)


def test_timeout_disables_duration_limit(monkeypatch):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_HOURS", "0")
    assert pbi.impute(SMALL, "mice", timeout=600).complete().notna().all(axis=None)


def test_duration_limit_rejects_non_numeric_value(monkeypatch):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_HOURS", "two")
    with pytest.raises(ParameterError, match="'two'"):
        pbi.impute(SMALL, "knn")
