"""Internal validation with the imputation inside each resample."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.evaluation.resampling.risk_model import compute_scores
from pybridge_impute.evaluation.resampling.validation import compute_632_plus

FAST_OPTIONS = {"resamples": 10, "random_state": 1}
ALLOW_NOTES = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


def simulate_study(rows, columns=3, strength=1.5, seed=0, rate=0.2):
    x = make_correlated_table(rows, columns, seed=seed)
    y = np.random.default_rng(seed + 1).logistic(size=rows) < strength * x.x0
    return mask_cells(x, rate, seed=seed, columns=["x0", "x1"]).assign(y=y * 1)


@pytest.fixture(scope="module")
def table():
    return simulate_study(300)


@pytest.fixture(scope="module")
def result(table):
    return pbi.validate(table, "y", "mean", **FAST_OPTIONS)


def compute_reference_scores(y, risk):
    binomial = sm.families.Binomial()
    intercept = sm.GLM(y, np.ones(len(y)), binomial, offset=logit(risk)).fit().params[0]
    slope = sm.GLM(y, sm.add_constant(logit(risk)), binomial).fit().params[1]
    return [roc_auc_score(y, risk), brier_score_loss(y, risk), intercept, slope]


@given(st.integers(0, 1000), st.integers(0, 3))
def test_compute_scores_matches_sklearn_and_statsmodels(seed, digits):
    rng = np.random.default_rng(seed)
    risk = expit(rng.normal(size=100).round(digits))
    y = (rng.random(100) < risk**2) * 1.0
    assert_allclose(compute_scores(y, risk), compute_reference_scores(y, risk), atol=1e-7)


def test_validate_matches_reference_loop(table, result):
    # The rows of each resample are learnt from an imputer that sees a column of row numbers.
    drawn = []

    class Spy(KNNImputer):
        def fit(self, X, y=None):
            drawn.append(X["row"].to_numpy(int))
            return super().fit(X)

    pbi.validate(table.assign(row=range(300)), "y", Spy(), auxiliary="row", **FAST_OPTIONS)
    everything, *resamples = (np.array(rows) for rows in dict.fromkeys(map(tuple, drawn)))
    x, y = table.drop(columns="y"), table.y.to_numpy()

    def score_rows(train, *sets):
        design = sm.add_constant(x.fillna(x.iloc[train].mean())).to_numpy()
        risk = sm.Logit(y[train], design[train]).fit(disp=False).predict(design)
        return np.array([compute_reference_scores(y[rows], risk[rows]) for rows in sets])

    (apparent,) = score_rows(everything, everything)
    each = np.array([score_rows(r, r, everything, np.setdiff1d(everything, r)) for r in resamples])
    summary = result.summary()
    assert_allclose(result.resamples, each.reshape(30, 4), atol=1e-7)
    assert_allclose(summary.apparent, apparent, atol=1e-7)
    assert_allclose(summary.out_of_bag, each[:, 2].mean(axis=0), atol=1e-7)
    assert_allclose(summary.corrected, apparent - (each[:, 0] - each[:, 1]).mean(axis=0), atol=1e-7)


def test_summary_intervals_contain_estimates_and_widen_with_level(result):
    narrow, wide = result.summary(conf_level=0.8), result.summary()
    for name in ("out_of_bag", "corrected"):
        limits = [wide[f"{name}_low"], narrow[f"{name}_low"], wide[name]]
        limits += [narrow[f"{name}_high"], wide[f"{name}_high"]]
        assert (np.diff(limits, axis=0) > 0).all()
    curve = result.calibration
    assert curve.predicted.is_monotonic_increasing
    assert_allclose(curve.observed, curve.predicted, atol=0.2)


def test_summary_interval_includes_correction_uncertainty(result):
    alike = result.resamples * 0 + np.tile([0.85, 0.8, 0.72], 10)[:, None]
    auc = replace(result, apparent=result.apparent * 0 + 0.8, resamples=alike).summary().loc["auc"]
    assert_allclose([auc.corrected, auc.corrected_high], [0.75, 0.75 + 1.96 * 0.03], atol=1e-5)


@pytest.mark.parametrize(
    ("out_of_bag", "expected"),
    [
        # Overfitting rates of 0.4 for the AUC and 0.3 for the Brier score.
        ([0.8, 0.15], [1 - 0.2 * 0.632 / (1 - 0.368 * 0.4), 0.15 * 0.632 / (1 - 0.368 * 0.3)]),
        ([0.45, 0.6], [0.5, 0.5]),
        ([1, 0], [1, 0]),
    ],
)
def test_compute_632_plus_matches_definition(out_of_bag, expected):
    chance = np.array([0.5, 0.5, np.nan, np.nan])
    actual = compute_632_plus(
        np.array([1, 0, 0, np.nan]), np.array([*out_of_bag, 0.1, 0.7]), chance
    )
    assert_allclose(actual, [*expected, 0.1, 0.7])


@pytest.fixture(scope="module")
def noise():
    return simulate_study(600, 4, strength=0, rate=0.4)


@ALLOW_NOTES
@pytest.mark.parametrize(
    "method",
    [
        "mean",
        "hot_deck",
        "locf",
        "knn",
        "weighted_knn",
        "em",
        "stochastic_regression",
        "tree",
        "sklearn_tree",
        pbi.make_imputer("mvn", m=2),
        pbi.VimKNN(engine="python"),
        pbi.Mice(m=2, engine="python"),
        pbi.MissForest(ntree=10, engine="python"),
        KNNImputer(),
    ],
    ids=lambda method: str(method).partition("(")[0],
)
def test_validate_auc_is_near_half_for_random_labels(noise, method):
    auc = pbi.validate(noise, "y", method, **FAST_OPTIONS).summary().loc["auc"]
    # The standard error of an AUC on 600 rows is 0.024.
    assert auc.corrected == pytest.approx(0.5, abs=0.05)
    assert auc.corrected < auc.apparent


@ALLOW_NOTES
@pytest.mark.parametrize("classifier", [DecisionTreeClassifier(), KNeighborsClassifier()], ids=str)
def test_validate_uses_632_plus_for_memorising_model(noise, classifier):
    result = pbi.validate(noise, "y", "mean", classifier, **FAST_OPTIONS)
    auc = result.summary().loc["auc"]
    assert result.correction == ".632+"
    assert auc.corrected == pytest.approx(0.5, abs=0.05)
    assert auc.harrell > 0.55
    assert ".632+ method" in result.methods


def test_validate_passes_only_predictors_and_new_seeds(table):
    seen = []

    class Spy(BaseEstimator):
        def __init__(self, random_state=0):
            self.random_state = random_state

        def fit_transform(self, X):
            seen.append((self.random_state, tuple(X.columns)))
            return self.transform(X)

        def transform(self, X):
            return X.fillna(0)

    later = table.assign(days_to_death=table.y * 10.0)
    result = pbi.validate(
        later, "y", Spy(), predictors=["x0", "x1"], auxiliary="x2", **FAST_OPTIONS
    )
    seeds, columns = map(set, zip(*seen, strict=True))
    assert (len(seeds), columns) == (11, {("x0", "x1", "x2")})
    assert "The imputation also used x2." in result.methods


def test_validate_ignores_missingness_of_other_columns(table):
    later = table.assign(days_to_death=np.where(table.y, 10.0, np.nan))
    options = {"predictors": ["x0", "x1", "x2"], "add_indicator": True} | FAST_OPTIONS
    result = pbi.validate(later, "y", "mean", **options)
    x = table.drop(columns="y")
    design = sm.add_constant(np.column_stack([x.fillna(x.mean()), x[["x0", "x1"]].isna()]))
    risk = sm.Logit(table.y, design).fit(disp=False).predict()
    assert result.apparent.auc == pytest.approx(roc_auc_score(table.y, risk))
    assert "an indicator of each predictor's missing values" in result.methods


def test_validate_passes_unscaled_features_to_classifier(table):
    data = table.assign(x2=table.x2 / 50, arm=[*"abc"] * 100)
    result = pbi.validate(data, "y", "mean", LogisticRegression(), **FAST_OPTIONS)
    x = pd.get_dummies(data.drop(columns="y").fillna(table.mean()), drop_first=True)
    risk = LogisticRegression().fit(x, data.y).predict_proba(x)[:, 1]
    assert result.apparent.brier == pytest.approx(brier_score_loss(data.y, risk))


def test_validate_accepts_positive_label(table, result):
    text_outcome = table.assign(y=table.y.map({0: "well", 1: "ill"}))
    ill = pbi.validate(text_outcome, "y", "mean", positive="ill", **FAST_OPTIONS)
    assert ill.resamples.equals(result.resamples)
    assert "y = well" in pbi.validate(text_outcome, "y", "mean", **FAST_OPTIONS).methods


@ALLOW_NOTES
def test_validate_is_independent_of_engine_and_n_jobs(table):
    in_r = pbi.validate(table, "y", engine="r", **FAST_OPTIONS)
    in_python = pbi.validate(table, "y", engine="python", n_jobs=2, **FAST_OPTIONS)
    assert_allclose(in_python.resamples, in_r.resamples, atol=1e-10)
    assert "VIM 7" in in_r.methods
    assert "VIM" not in in_python.methods


@pytest.fixture(scope="module")
def clinic():
    full = make_mixed_table(300)
    y = np.random.default_rng(1).logistic(size=300) < (full.weight - 70) / 5
    table = mask_cells(full, 0.1, columns=["weight", "region"])
    menopause = pd.Series(np.where(full.height > 168, "yes", "no")).mask(full.sex == "male")
    ids = [f"p{i}" for i in range(300)]
    return table.assign(menopause=menopause, y=y.mask(y.index < 4).astype("boolean"), id=ids)


@ALLOW_NOTES
def test_validate_methods_describe_procedure(clinic):
    rule = {"menopause": {"sex": "male"}}
    result = pbi.validate(
        clinic, "y", "mice", m=2, engine="python", not_applicable=rule, **FAST_OPTIONS
    )
    assert not result.failures
    for phrase in (
        "an unpenalised logistic regression for y = True on weight, height, visits, smoker, sex, "
        "region, stage and menopause,",
        f"296 rows (4 more had no outcome and were excluded) with {clinic.y.sum()} events",
        "each of 10 bootstrap resamples",
        "the mice method (pmm for weight; polyreg for region",
        "done 2 times",
        "neither imputed nor used for imputation",
        "Cells of menopause that do not apply were not imputed",
        "seed 1.",
    ):
        assert phrase in result.methods


def test_validate_accepts_column_transformer(clinic):
    columns = make_column_transformer((OneHotEncoder(), ["region"]), ("passthrough", ["weight"]))
    pipeline = make_pipeline(columns, LogisticRegression(max_iter=1000))
    result = pbi.validate(
        clinic, "y", "mean", pipeline, predictors=["weight", "region"], **FAST_OPTIONS
    )
    assert not result.failures
    assert result.summary().corrected.auc > 0.75


@ALLOW_NOTES
def test_validate_accepts_multiple_imputation_r_function():
    code = "function(data) replicate(2, replace(data, is.na(data), rnorm(1)), simplify = FALSE)"
    result = pbi.validate(
        simulate_study(40, rate=0.05), "y", pbi.RImputer(code, m=2), **FAST_OPTIONS
    )
    assert not result.failures


def test_validation_is_picklable_but_not_poolable(result):
    copy = pickle.loads(pickle.dumps(result))
    assert copy.summary().equals(result.summary())
    with pytest.raises(ParameterError, match="cannot be pooled by Rubin's rules"):
        pbi.pool(copy)


@pytest.mark.parametrize(
    ("outcome", "options", "error", "message"),
    [
        ("region", {}, DataError, "must have two values"),
        ("why", {}, ParameterError, "not a column"),
        ("y", {"positive": "yes"}, ParameterError, "'yes' is not a value"),
        ("y", {"predictors": ["weight", "y"]}, ParameterError, "predict itself"),
        ("y", {"predictors": ["id"]}, DataError, "'id' cannot be modelled"),
        ("y", {"classifier": LinearSVC()}, ParameterError, "predict_proba"),
        ("y", {"not_applicable": {"weight": {"y": True}}}, ParameterError, "reads the outcome"),
    ],
)
def test_validate_rejects_invalid_arguments(clinic, outcome, options, error, message):
    with pytest.raises(error, match=message):
        pbi.validate(clinic, outcome, "mean", **options, **FAST_OPTIONS)
