"""Every guard of the impute-then-predict step, against both `compare` and `validate`.

The tables are synthetic. In `noise` no measurement predicts the outcome, so any AUC well above a
half is a leak; with 400 rows its standard error is about 0.03.
"""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError
from pybridge_impute.evaluation.pipeline import has_runs, interleave_classes

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
ROWS = 400


def compute_auc_by_compare(data, method, classifier=None, **roles):
    options = {"rate": 0, "folds": 3, "repeats": 1, "random_state": 1}
    result = pbi.compare(
        data, {"it": method}, outcome="y", classifiers=classifier, **options, **roles
    )
    for message in result.failures.query("method == 'it' and stage == 'auc'").message:
        raise DataError(message)
    return result.auc().loc["it"].item()


def compute_auc_by_validate(data, method, classifier=None, **roles):
    result = pbi.validate(data, "y", method, classifier, resamples=10, random_state=1, **roles)
    assert not result.failures
    return result.summary().corrected["auc"]


@pytest.fixture(params=[compute_auc_by_compare, compute_auc_by_validate])
def auc(request):
    return request.param


@pytest.fixture(scope="module")
def noise():
    """Rows sorted by outcome, with half of `a` missing."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, ROWS))
    a[rng.random(ROWS) < 0.5] = np.nan
    return pd.DataFrame({"a": a, "b": b, "y": np.repeat([0, 1], ROWS // 2)})


NUMBERINGS = {
    "from one": np.arange(ROWS) + 1,
    "as floats": np.arange(ROWS) * 1.0,
    "descending": 9000 - 10 * np.arange(ROWS),
    "with holes": np.cumsum(np.random.default_rng(0).integers(1, 500, ROWS)),
    "incomplete": np.where(np.arange(ROWS) % 9, np.arange(ROWS), np.nan),
    "as text": [f"p{row:03}" for row in range(ROWS)],
}


@pytest.mark.parametrize("numbering", NUMBERINGS)
def test_pipeline_withholds_row_numbers(auc, noise, numbering):
    data = noise.assign(record=NUMBERINGS[numbering])
    assert auc(data, "sklearn_tree") == pytest.approx(0.5, abs=0.08)


def test_pipeline_detects_shuffled_row_numbers(auc, noise):
    data = noise.assign(record=range(ROWS)).sample(frac=1, random_state=0)
    assert auc(data, pbi.LOCF(time="record"), DecisionTreeClassifier()) < 0.58


def make_passive_mice(formula):
    return pbi.Mice(m=1, maxit=1, method={"a": formula}, engine="r")


LEAK_PATHS = {
    "locf": pbi.LOCF(),
    "interpolate": pbi.Interpolate(),
    "locf by row number": pbi.LOCF(time="row"),
    "hot deck by outcome": pbi.HotDeck(by="y"),
    "analysis of the outcome": pbi.Mice(m=1, maxit=1, analysis="y ~ a + row", engine="python"),
    "estimator": KNNImputer(n_neighbors=1),
}


@pytest.mark.parametrize("leak_path", LEAK_PATHS)
def test_pipeline_withholds_outcome_despite_method_options(auc, noise, leak_path):
    actual = auc(noise.assign(row=range(ROWS)), LEAK_PATHS[leak_path], DecisionTreeClassifier())
    assert actual == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("formula", ["~ 5 * y", "~ row"])
def test_pipeline_withholds_outcome_from_passive_formula(auc, noise, formula):
    with pytest.raises(DataError, match="which is left out of the model"):
        auc(noise.assign(row=range(ROWS)), make_passive_mice(formula))


def test_pipeline_prevents_leakage_by_row_position(auc, noise):
    class ByPlace(SimpleImputer):
        def transform(self, X):
            return X.assign(a=X.a.fillna(pd.Series(np.linspace(-9, 9, len(X)), X.index)))

    assert auc(noise, ByPlace()) == pytest.approx(0.5, abs=0.08)


def make_leaking_rules(data):
    return {
        "dict": {"y": 1},
        "function": lambda table: table.y == 1,
        "function of more": lambda table: (table.y == 1) & (table.b > 1),
        "function of another table": lambda _: data.y == 1,
        "series": data.y == 1,
        "array": (data.y.eq(0) & data.a.isna()).to_numpy(),
        "row number": lambda table: table.row > 220,
        "index": lambda table: table.index > 220,
    }


@pytest.mark.parametrize("on_the_method", [False, True])
@pytest.mark.parametrize("form", make_leaking_rules(pd.DataFrame(columns=[*"ay"])))
def test_pipeline_rejects_leaking_rule(auc, noise, form, on_the_method):
    rule = {"not_applicable": {"a": make_leaking_rules(noise)[form]}}
    method, roles = (pbi.Mean(**rule), {}) if on_the_method else ("mean", rule)
    with pytest.raises(ParameterError, match=r"rule for 'a' (reads|follows) the outcome"):
        auc(noise.assign(row=range(ROWS)), method, **roles)


def test_pipeline_accepts_rule_on_predictor(auc, noise):
    sex = np.where((noise.y == 0) & (noise.b < 0.5), "male", "female")
    data = noise.assign(sex=sex, a=noise.a.mask(sex == "male"))
    forms = ({"sex": "male"}, lambda table: table.sex == "male", data.sex == "male")
    first, *others = (auc(data, "mean", not_applicable={"a": form}) for form in forms)
    assert others == [first, first]
    assert first > 0.85


def test_pipeline_keeps_measurement_that_sorts_rows(auc, noise):
    data = noise.assign(b=noise.b + 2 * noise.y).sort_values("b")
    assert auc(data, "locf") > 0.88


def test_pipeline_supports_indicators_and_column_transformers(auc, noise):
    data = noise.assign(a=noise.b.mask(noise.y == 1) ** 3)
    by_name = make_column_transformer(("passthrough", ["missingindicator_a"]))
    classifier = make_pipeline(by_name, LogisticRegression())
    assert auc(data, pbi.Mean(add_indicator=True), classifier) == 1


@pytest.mark.parametrize("kind", [pd.Index, np.array, set])
def test_pipeline_accepts_any_collection_as_role(auc, noise, kind):
    data = noise.assign(copy=noise.y * 2.0, twin=noise.y * 3.0)
    actual = auc(data, "mean", not_predictors=kind(["copy", "twin"]), never_impute=kind(["a", "b"]))
    assert actual == auc(noise, "mean", never_impute=["a", "b"])


def test_pipeline_warns_of_requested_row_number(noise):
    with pytest.warns(ImputationWarning, match="'row' looks like a row number"):
        assert (
            compute_auc_by_validate(noise.assign(row=range(ROWS)), "mean", predictors=["b", "row"])
            > 0.99
        )


@given(st.lists(st.integers(0, 3), min_size=1), st.integers(0, 100))
def test_interleave_classes_keeps_order_within_class(classes, seed):
    classes = np.array(classes, float)
    order = interleave_classes(classes, seed)
    for code in np.unique(classes):
        assert order[classes[order] == code].tolist() == np.flatnonzero(classes == code).tolist()


@pytest.mark.parametrize("sizes", [(100, 100), (190, 10), (60, 60, 80)])
def test_has_runs_detects_sorted_rows(sizes):
    classes = np.repeat(np.arange(len(sizes)), sizes) * 1.0
    assert has_runs(classes)
    assert (
        np.mean([has_runs(classes[interleave_classes(classes, seed)]) for seed in range(300)])
        < 0.03
    )
