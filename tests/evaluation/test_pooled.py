"""Prediction models that average over imputations. All tables are synthetic."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

TRUTH = make_correlated_table(1000, 3)
IS_CASE = np.random.default_rng(1).logistic(size=1000) < 0.5 * TRUTH.x0 + 1.5 * TRUTH.x1
X = mask_cells(TRUTH, 0.2, columns=["x1"])
# Steps of 0.02 standard deviations, which is about 0.1 in BMI.
PATIENTS = pd.DataFrame({"x0": np.arange(20) * 0.02, "x1": np.nan, "x2": 0.0})


@pytest.fixture(scope="module")
def model():
    return pbi.PooledClassifier(random_state=1).fit(X, IS_CASE)


def test_predict_proba_gives_similar_patients_similar_risks(model):
    single = make_pipeline(pbi.Mice(m=1, engine="python", random_state=1), LogisticRegression())
    single_steps = np.diff(single.fit(X, IS_CASE).predict_proba(PATIENTS)[:, 1])
    steps = np.diff(model.predict_proba(PATIENTS)[:, 1])
    assert np.abs(steps).max() < 0.02 < 0.2 < np.abs(single_steps).max()


def test_predict_proba_integrates_over_missing_value(model):
    # x1 given the others has the mean 0.375 * (x0 + x2) and the variance 0.55.
    x0 = np.array([[-1.5], [0], [1.5]])
    x1 = 0.375 * x0 + 0.55**0.5 * np.random.default_rng(0).normal(size=100_000)
    actual = model.predict_proba(PATIENTS[:3].assign(x0=x0))[:, 1]
    assert_allclose(actual, expit(0.5 * x0 + 1.5 * x1).mean(axis=1), atol=0.06)


def test_predict_proba_is_independent_of_batch(model):
    rows = pd.concat([PATIENTS[:2], X[:4]])
    assert_allclose(model.predict_proba(rows[::-2]), model.predict_proba(rows)[::-2], rtol=1e-12)


def test_predict_proba_averages_estimators(model):
    each = [estimator.predict_proba(TRUTH[:5].to_numpy()) for estimator in model.estimators_]
    assert_allclose(model.predict_proba(TRUTH[:5]), np.mean(each, axis=0))
    assert np.ptp(each, axis=0).all()


def test_pooled_classifier_unpickles_and_fits_without_r(tmp_path):
    model = pbi.PooledClassifier(imputer=pbi.Mice(m=2), formula="~ rcs(x0, 3) + ns(x1, 2)")
    model.set_params(random_state=1).fit(X, IS_CASE)
    (tmp_path / "model").write_bytes(pickle.dumps((model, PATIENTS, X, IS_CASE)))
    code = (
        "import pickle; model, new, X, y = pickle.load(open('model', 'rb'));"
        "print([model.predict_proba(new).tolist(), model.fit(X, y).predict_proba(new).tolist()])"
    )
    environment = os.environ | {"PYBRIDGE_IMPUTE_R": str(tmp_path / "no R here")}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert json.loads(printed) == [model.predict_proba(PATIENTS).tolist()] * 2


@pytest.mark.parametrize("pooled_class", [pbi.PooledClassifier, pbi.PooledRegressor])
def test_pooled_model_passes_sklearn_checks(pooled_class):
    results = check_estimator(pooled_class(imputer=pbi.Mice(m=2)), on_fail=None, on_skip=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


def test_pooled_regressor_formula_matches_least_squares():
    data = make_mixed_table(100)
    formula = "~ sex * height + region + I(height^2)"
    model = pbi.PooledRegressor(imputer="mean", formula=formula)
    expected = smf.ols("weight" + formula.replace("^", "**"), data).fit().fittedvalues
    predictors = data.drop(columns="weight")
    assert_allclose(model.fit(predictors, data.weight).predict(predictors), expected)


def test_pooled_regressor_honours_groups_rules_and_column_transformer():
    truth = make_mixed_table(200)
    data = mask_cells(truth.drop(columns="weight"), columns=["height", "region"])
    encode = make_column_transformer((OneHotEncoder(), ["region"]), ("passthrough", ["height"]))
    imputer = pbi.Mice(m=2, by="sex", not_applicable={"visits": {"smoker": True}})
    model = pbi.PooledRegressor(make_pipeline(encode, LinearRegression()), imputer=imputer)
    assert model.set_params(random_state=1).fit(data, truth.weight).score(data, truth.weight) > 0.3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"estimator": LinearSVC()}, ParameterError, "predict_proba"),
        ({"draws": 0}, ParameterError, "draws must be"),
        ({"formula": "x0 ~ x1"}, ParameterError, "must start with ~"),
        ({"formula": "~ x1", "predictors": "x0"}, ParameterError, "not both"),
        ({"formula": "~ log(x1)"}, DataError, "'x1' is not finite"),
        ({"formula": "~ x0 + strata(x1)"}, ParameterError, r"strata\(\)"),
    ],
)
def test_fit_rejects_invalid_parameters(options, error, message):
    with pytest.raises(error, match=message):
        pbi.PooledClassifier(imputer="mean", **options).fit(X, IS_CASE)
