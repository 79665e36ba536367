"""Comparisons by a downstream model: a classifier's AUC, and an analysis model's coefficients."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from support import (
    GENERAL_METHODS,
    make_correlated_table,
    make_mixed_table,
    make_quick_imputer,
    mask_cells,
)

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

X = ["x0", "x1", "x2"]
FOLDS = KFold(3, shuffle=True, random_state=0)


def make_labelled_table(rows, *, classes=2, seed=0):
    """Return a synthetic table whose outcome y is associated with its other columns."""
    frame = make_correlated_table(rows, 4, seed=seed)
    return frame[X].assign(y=pd.qcut(frame.x3, classes, labels=False))


def compute_sklearn_auc(classifier):
    return make_pipeline(SimpleImputer(), StandardScaler(), classifier)


@pytest.mark.parametrize(
    ("classes", "classifier", "scoring"),
    [
        (2, LogisticRegression(), "roc_auc"),
        (2, LinearSVC(), "roc_auc"),
        (2, KNeighborsClassifier(), "roc_auc"),
        (3, GaussianNB(), "roc_auc_ovr"),
    ],
)
def test_cross_validated_auc_matches_sklearn(classes, classifier, scoring):
    data = make_labelled_table(150, classes=classes)
    options = {"classifiers": classifier, "folds": FOLDS, "repeats": 1, "random_state": 1}
    result = pbi.compare(data, "mean", outcome="y", **options)
    masked, actual = result.masked(), result.auc().iloc[:, 0]
    assert masked.y.equals(data.y)
    for name, frame in (("mean", masked), ("unmasked", data)):
        pipeline = compute_sklearn_auc(classifier)
        areas = cross_val_score(pipeline, frame[X], frame.y, cv=FOLDS, scoring=scoring)
        assert actual[name] == pytest.approx(areas.mean())


def test_complete_cases_baseline_uses_complete_rows():
    options = {"classifiers": GaussianNB(), "folds": FOLDS, "repeats": 1, "random_state": 1}
    result = pbi.compare(make_labelled_table(200), [], outcome="y", **options)
    masked, areas = result.masked(), []
    for rows in FOLDS.split(masked):
        train, held_out = (masked.iloc[part].dropna() for part in rows)
        model = GaussianNB().fit(train[X], train.y)
        areas.append(roc_auc_score(held_out.y, model.predict_proba(held_out[X])[:, 1]))
    assert result.auc().loc["complete_cases"].item() == pytest.approx(np.mean(areas))
    assert "complete_cases" in repr(result)
    assert result.wins().empty


def test_baselines_are_computed_per_rate():
    options = {"rate": [0, 0.2], "folds": 2, "repeats": 1, "random_state": 1}
    result = pbi.compare(make_labelled_table(90), "mean", outcome="y", **options)
    areas = result.auc(by="rate").iloc[:, 0]
    names = ["mean", "complete_cases", "unmasked"]
    assert list(areas.index) == [(rate, name) for rate in (0, 0.2) for name in names]
    assert areas[0.0].tolist() == [areas[0.2, "unmasked"]] * 3


def test_external_auc_matches_sklearn():
    data, test = (
        make_labelled_table(120, seed=seed).replace({"y": {0: "no", 1: "yes"}}) for seed in (0, 1)
    )
    data, test = mask_cells(data, 0.1), mask_cells(test, 0.1, seed=1)
    result = pbi.compare(data, "mean", outcome="y", test=test.iloc[:, ::-1], folds=None, rate=0)
    data, test = data.dropna(subset="y"), test.dropna(subset="y")
    for name, train, held_out in (
        ("mean", data, test),
        ("complete_cases", data.dropna(), test.dropna()),
    ):
        model = compute_sklearn_auc(LogisticRegression()).fit(train[X], train.y)
        expected = roc_auc_score(held_out.y, model.predict_proba(held_out[X])[:, 1])
        assert result.auc().loc[name].item() == pytest.approx(expected)


def test_auc_averages_predictions_over_imputations():
    data, test = mask_cells(make_labelled_table(80), columns=X), make_labelled_table(200, seed=1)
    mice = pbi.Mice(m=3, engine="python", random_state=1)
    options = {"classifiers": GaussianNB(), "folds": None, "rate": 0, "repeats": 1}
    result = pbi.compare(data, {"mice": mice}, outcome="y", test=test, **options)
    each = [GaussianNB().fit(t, data.y).predict_proba(test[X]) for t in mice.impute(data[X])]
    expected = roc_auc_score(test.y, np.mean(each, axis=0)[:, 1])
    assert result.summary().external_auc.item() == pytest.approx(expected)


def test_imputer_is_fitted_on_training_rows_without_outcome():
    data, fitted = make_labelled_table(60), []

    class Spy(SimpleImputer):
        def fit(self, table, y=None):
            fitted.append((y, list(table), set(table.x0)))
            return super().fit(table)

    pbi.compare(data, Spy(), columns="x1", outcome="y", folds=FOLDS, repeats=1, random_state=1)
    assert all(y is None and names == X for y, names, _ in fitted)
    expected = [data.x0, *(data.x0[train] for train, _ in FOLDS.split(data))]
    assert {frozenset(rows) for *_, rows in fitted} == set(map(frozenset, expected))


@pytest.fixture(scope="module")
def noise():
    """Labels independent of the other columns, with the rows sorted by label and numbered."""
    return make_correlated_table(400, 3, correlation=0.2).assign(
        y=np.repeat([0, 1], 200), row=range(400)
    )


# With half of the cells imputed, a forest finds any trace of the label in them.
LEAK_DETECTION_OPTIONS = {
    "classifiers": ExtraTreesClassifier(15),
    "outcome": "y",
    "rate": 0.5,
    "folds": 2,
    "repeats": 1,
    "random_state": 1,
}


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
def test_auc_is_near_half_for_random_labels(noise):
    methods = {name: make_quick_imputer(name, random_state=None) for name in GENERAL_METHODS}
    for name in ("mice", "vim_knn", "missforest"):
        methods[f"{name} in Python"] = pbi.make_imputer(methods[name], engine="python")
    methods["KNNImputer"] = KNNImputer()
    result = pbi.compare(noise, methods, **LEAK_DETECTION_OPTIONS)
    areas = result.summary().auc
    assert result.failures.empty
    assert len(areas) == len(methods)
    # One such AUC has a standard deviation of about 0.03.
    assert areas.between(0.4, 0.6).all(), areas
    assert areas.mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize("secret", ["y", "row"])
def test_auc_detects_injected_leakage(noise, secret):
    incomplete = pbi.ampute(noise, rate=0.5, columns=X, random_state=1)
    leaky = incomplete.assign(**pbi.impute(incomplete[[*X, secret]], "sklearn_tree").complete()[X])
    assert (
        pbi.compare(leaky, "mean", **LEAK_DETECTION_OPTIONS | {"rate": 0}).summary().auc.item()
        > 0.6
    )


def test_classifier_receives_categories_and_inapplicable_cells():
    data = make_mixed_table(200)
    data["stage"] = data.stage.mask(data.sex == "male")
    data["y"] = data.stage.isin(["low", "top"])
    result = pbi.compare(
        data,
        "mode",
        outcome="y",
        columns="weight",
        not_applicable={"stage": {"sex": "male"}},
        repeats=1,
        random_state=1,
    )
    assert list(result.auc().index) == ["mode", "complete_cases", "unmasked"]
    assert (result.auc() > 0.99).all(axis=None)


def test_classifier_failure_affects_only_its_auc():
    classifiers = {"counts": MultinomialNB(), "normal": GaussianNB()}
    with pytest.warns(ImputationWarning, match="counts: ValueError"):
        result = pbi.compare(
            make_labelled_table(90),
            "mean",
            outcome="y",
            classifiers=classifiers,
            repeats=1,
            random_state=1,
        )
    assert result.auc().isna().mean().to_dict() == {"counts": 1, "normal": 0}
    assert set(result.failures.classifier) == {"counts"}


def test_summary_ranks_by_auc_at_rate_zero():
    data = mask_cells(make_labelled_table(200), 0.3, columns=X)
    methods = {"wild": pbi.make_imputer(SimpleImputer(strategy="constant", fill_value=50))}
    result = pbi.compare(
        data, methods | {"mean": "mean"}, outcome="y", rate=0, repeats=3, random_state=1
    )
    assert list(result.summary().index) == ["mean", "wild"]
    assert result.differences().conf_high["wild"] < 0
    assert len(result.intervals(by="classifier")) == 4


def test_folds_accept_boolean_masks():
    data, late = make_labelled_table(90), np.arange(90) >= 50
    areas = [
        pbi.compare(data, "mean", outcome="y", folds=[split], repeats=1, random_state=1).auc()
        for split in ((~late, late), (range(50), range(50, 90)))
    ]
    pd.testing.assert_frame_equal(*areas)


def test_complete_cases_baseline_fails_on_masked_cervical_data(shared_file):
    data = pbi.read_table(shared_file("risk_factors_cervical_cancer.csv"))
    with pytest.warns(ImputationWarning, match="complete_cases: Failed"):
        result = pbi.compare(data, "median", outcome="Biopsy", repeats=1, random_state=1)
    assert result.summary().failed.item() == 0
    assert result.auc().loc["median"].item() > 0.8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"outcome": "x0"}, DataError, "2 to 20 classes"),
        ({"folds": 30}, DataError, "rarest class"),
        ({"folds": None}, ParameterError, "external table"),
        ({"folds": GroupKFold()}, ParameterError, "for groups"),
        ({"not_predictors": X}, DataError, "No column is left"),
        ({"folds": []}, ParameterError, "no split"),
        ({"folds": [([0, 1], [1, 2])]}, ParameterError, "among its training rows"),
        ({"folds": [([0, 1], [40])]}, ParameterError, "positions below 40"),
        ({"classifiers": LinearRegression()}, ParameterError, "predict_proba"),
        ({"classifiers": GaussianNB}, ParameterError, "such as GaussianNB()"),
        ({"columns": "y"}, DataError, "it is the outcome"),
        ({"test": make_labelled_table(20).drop(columns="x1")}, DataError, "test lacks 'x1'"),
        ({"test": make_labelled_table(20, classes=3)}, DataError, "and no other"),
        ({"analysis": "y ~ x9"}, ValueError, "x9"),
        ({"analysis": "y ~ x0", "truth": {"x0": 1}}, ParameterError, "needs both"),
        ({"analysis": "y ~ x0", "analysis_args": {"famly": 1}}, ParameterError, "'family'"),
    ],
)
def test_compare_rejects_invalid_downstream_options(options, error, message):
    with pytest.raises(error, match=message):
        pbi.compare(make_labelled_table(40), "mean", **{"outcome": "y"} | options)


def test_coefficients_match_direct_fits():
    data, formula = make_correlated_table(80, 4), "x0 ~ x1 + x2"
    mice = pbi.Mice(m=3, maxit=2, engine="python")
    methods = {"mean": "mean", "mice": mice}
    result = pbi.compare(data, methods, analysis=formula, repeats=4, random_state=1)
    reference = smf.ols(formula, data).fit().params["x1"]

    def fit_ols(frame):
        fit = smf.ols(formula, frame).fit()
        return [fit.params["x1"], *fit.conf_int().loc["x1"]]

    def pool_by_rubin(imputation):
        pooled = pbi.pool(pbi.with_(imputation, formula, smf.ols))
        return pooled.loc["x1", ["estimate", "conf_low", "conf_high"]].tolist()

    for method, intervals in {
        "mean": [fit_ols(result.imputed("mean", k).complete()) for k in range(4)],
        "mice": [pool_by_rubin(result.imputed("mice", k)) for k in range(4)],
        "complete_cases": [fit_ols(result.masked(k)) for k in range(4)],
        "unmasked": [fit_ols(data)] * 4,
    }.items():
        estimates, low, high = np.array(intervals).T
        expected = {
            "bias": estimates.mean() - reference,
            "bias_std_error": estimates.std(ddof=1) / 2,
            "coverage": np.mean((low <= reference) & (reference <= high)),
            "width": np.mean(high - low),
            "rmse": np.sqrt(np.mean((estimates - reference) ** 2)),
        }
        actual = result.inference().loc[(method, "x1"), list(expected)]
        assert actual.to_dict() == pytest.approx(expected, abs=1e-9)


def simulate_table(seed):
    x, noise = np.random.default_rng(seed).normal(size=(2, 150))
    return pd.DataFrame({"x": x, "y": x + noise})


def compute_slope(table):
    (estimate, _), covariance = np.polyfit(table.x, table.y, 1, cov=True)
    return {"x": estimate}, {"x": covariance[0, 0]}


@pytest.mark.simulation
def test_coverage_requires_multiple_imputation_under_outcome_dependence():
    methods = {
        "mice": pbi.Mice(method="norm", m=5, maxit=1, engine="python"),
        "regression": "regression",
    }
    result = pbi.compare(
        simulate_table(0),
        methods,
        mechanism="mar",
        rate=0.4,
        columns="x",
        ampute_args={"strength": 3},
        analysis=compute_slope,
        resample=simulate_table,
        truth={"x": 1},
        repeats=120,
        random_state=1,
    )
    actual = result.inference().droplevel("term")
    assert actual.coverage[["mice", "unmasked"]].between(0.89, 0.995).all(), actual
    assert (actual.coverage[["regression", "complete_cases"]] < 0.6).all(), actual
    assert actual.bias[["mice", "unmasked"]].abs().max() < 0.04
    assert actual.bias["complete_cases"] < -0.2 < 0.2 < actual.bias["regression"]
    assert actual.width["mice"] > actual.width["unmasked"]


def test_analysis_imputer_receives_outcome_and_resampled_rows():
    data, seen = make_labelled_table(60), []

    def record_table(table):
        seen.append(table)
        return table.fillna(0)

    def compute_x0_mean(table):
        return table.x0.mean(), table.x0.sem() ** 2

    options = {"analysis": compute_x0_mean, "resample": True, "repeats": 2, "random_state": 1}
    result = pbi.compare(data, record_table, outcome="y", columns="x1", folds=2, **options)
    resamples = [table for table in seen if "y" in table]
    assert [len(table) for table in resamples] == [60, 60]
    assert all(table.x0.duplicated().any() for table in resamples)
    unmasked = result.coefficients.query("method == 'unmasked'")
    assert unmasked.estimate.tolist() == pytest.approx([table.x0.mean() for table in resamples])
    assert unmasked.reference.tolist() == pytest.approx([data.x0.mean()] * 2)


def test_inference_counts_and_excludes_failed_runs():
    def fail_conditionally(table):
        if len(table) < 150:
            raise ValueError("too few rows")
        return compute_slope(table)

    with pytest.warns(ImputationWarning, match="complete_cases: Failed in 2 of 2"):
        result = pbi.compare(
            simulate_table(0), "mean", analysis=fail_conditionally, repeats=2, random_state=1
        )
    actual = result.inference().droplevel("term")
    assert actual.failed.to_dict() == {"mean": 0, "complete_cases": 2, "unmasked": 0}
    assert np.isnan(actual.coverage["complete_cases"])


def test_failure_note_counts_stages_as_one_run():
    data = make_correlated_table(60, 3).assign(y=[0, 1] * 30)
    with pytest.warns(ImputationWarning, match="bad: Failed in 3 of 3 runs"):
        pbi.compare(data, {"bad": lambda table: 1 / 0}, outcome="y", repeats=3, random_state=1)
