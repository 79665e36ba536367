"""scikit-learn's methods, and user-supplied imputers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells, to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

NUMBERS, NEW = (
    mask_cells(make_correlated_table(60, 4)),
    mask_cells(make_correlated_table(20, 4, seed=1), 0.4, seed=1),
)
MIXED = mask_cells(make_mixed_table(60))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "parameters", "reference"),
    [
        ("mean", {}, SimpleImputer()),
        ("median", {}, SimpleImputer(strategy="median")),
        ("mode", {}, SimpleImputer(strategy="most_frequent")),
        ("knn", {}, KNNImputer()),
        (
            "knn",
            {"n_neighbors": 3, "weights": "distance"},
            KNNImputer(n_neighbors=3, weights="distance"),
        ),
        ("iterative", {}, IterativeImputer()),
    ],
)
def test_named_methods_match_sklearn(name, parameters, reference):
    for actual in (pbi.make_imputer(name, **parameters), pbi.make_imputer(reference)):
        np.testing.assert_allclose(actual.fit_transform(NUMBERS), reference.fit_transform(NUMBERS))
        np.testing.assert_allclose(actual.transform(NEW), reference.transform(NEW))


def test_mean_and_median_impute_categories():
    data = pd.DataFrame(
        {
            "text": ["b", "c", "c", "a", None],
            "grade": pd.Categorical([3, 1, 3, 2, None], ordered=True),
        }
    )
    last = {
        name: pbi.impute(data, name).complete().iloc[-1].tolist() for name in ("mean", "median")
    }
    assert last == {"mean": ["c", 3], "median": ["c", 2]}


def test_wrapped_imputer_receives_one_hot_categories():
    expected = pbi.impute(MIXED, "knn", n_neighbors=3).complete()
    wrapped = pbi.impute(MIXED, KNNImputer(n_neighbors=3, add_indicator=True)).complete()
    pd.testing.assert_frame_equal(wrapped, expected)


def test_wrapped_column_transformer_may_reorder_columns():
    data = MIXED[["sex", "weight"]]
    columns = ColumnTransformer(
        [
            ("a", SimpleImputer(), ["weight"]),
            ("b", SimpleImputer(strategy="most_frequent"), ["sex"]),
        ]
    )
    assert pbi.impute(data, columns).complete().equals(pbi.impute(data, "mean").complete())


def test_wrapped_estimator_inherits_random_state():
    def run(seed):
        return pbi.impute(
            NUMBERS, IterativeImputer(sample_posterior=True, max_iter=1), random_state=seed
        ).complete()

    assert run(1).equals(run(1))
    assert not run(1).equals(run(2))


@pytest.mark.parametrize(
    ("method", "pattern"),
    [
        (make_pipeline(StandardScaler(), KNNImputer()), "changed observed values"),
        (lambda table: table.fillna(0).sort_values("x0"), "changed observed values"),
        (lambda table: table.dropna(), "every row"),
        (lambda table: table, "left missing values"),
        (lambda table: None, "NoneType"),
    ],
)
def test_wrapped_method_rejects_invalid_output(method, pattern):
    with pytest.raises(DataError, match=pattern):
        pbi.impute(NUMBERS, method)


def test_r_imputer_matches_r():
    data = MIXED.assign(visits=make_mixed_table(60).visits)
    expected = evaluate_rscript(
        """d$sex <- factor(d$sex); set.seed(3)
        result <- VIM::hotdeck(d, ord_var = "visits", imp_var = FALSE)""",
        d=data,
    )
    code = "function(data, ...) VIM::hotdeck(data, imp_var = FALSE, ...)"
    imputer = pbi.RImputer(code, r_args={"ord_var": "visits"}, random_state=3)
    assert to_cells(imputer.impute(data).complete()) == expected


def test_r_imputer_accepts_mids_result():
    code = "function(data) mice::mice(data, m = 2, maxit = 1)"
    reference = pbi.impute(NUMBERS, pbi.RImputer(code, m=2), random_state=1)
    assert reference.long().equals(pbi.impute(NUMBERS, "mice", m=2, maxit=1, random_state=1).long())
    with pytest.raises(ParameterError, match="m=2"):
        pbi.impute(NUMBERS, pbi.RImputer(code))


def test_r_imputer_transforms_rows_independently():
    code = "function(d) sapply(d, function(x) replace(x, is.na(x), mean(x, na.rm = TRUE)))"
    filled = pbi.RImputer(code).fit(NUMBERS).transform(NEW[:5] + 100)
    np.testing.assert_allclose(filled, (NEW[:5] + 100).fillna(NUMBERS.mean()))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_wrapped_iterative_imputer_runs_unmodified_on_categories():
    data = MIXED[["weight", "height", "sex"]]
    dummies = pd.get_dummies(data.sex, dtype=float)[data.sex.value_counts().index]
    encoded = data.drop(columns="sex").join(dummies.mask(data.sex.isna(), axis=0))
    reference = IterativeImputer(random_state=0).fit_transform(encoded)
    with pytest.warns(ImputationWarning, match="'iterative' keeps them apart"):
        actual = pbi.impute(data, IterativeImputer(random_state=0)).complete()
    np.testing.assert_allclose(actual[["weight", "height"]], reference[:, :2])
    assert actual.sex.tolist() == dummies.columns[reference[:, 2:].argmax(axis=1)].tolist()
