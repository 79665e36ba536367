"""The numerical routines of the mice engine, against numpy and statsmodels."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import softmax
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel
from support import make_mixed_table

from pybridge_impute.data.encode import encode_column
from pybridge_impute.data.table import Table
from pybridge_impute.native.algebra import (
    compute_cholesky,
    compute_gram,
    compute_linear_combination,
)
from pybridge_impute.native.mice import bfgs
from pybridge_impute.native.mice.categorical import fit_multinomial, fit_proportional_odds
from pybridge_impute.native.mice.converged import fit_to_convergence
from pybridge_impute.native.mice.matching import find_neighbours_by_rank, sort_with_tags
from pybridge_impute.native.mice.outcome import _compute_glm_log_likelihood
from pybridge_impute.native.mice.regression import Regression, Target
from pybridge_impute.native.mice.sample import compute_weighted_moments, write_scores
from pybridge_impute.native.mice.spec import Settings, Visit
from pybridge_impute.native.mice.workspace import Workspace
from pybridge_impute.r.session import call_r

SEEDS = st.integers(0, 2**32)


def assert_sorts_stably(keys):
    ordered, tags = keys.copy(), np.arange(len(keys))
    sort_with_tags(ordered, tags, np.empty((2, len(keys))))
    np.testing.assert_array_equal(tags, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(ordered, keys[tags])


@given(arrays(float, st.integers(1, 300), elements=st.floats(allow_nan=False)))
def test_sort_with_tags_is_stable(keys):
    assert_sorts_stably(keys)


@pytest.mark.parametrize("shape", [np.round, lambda x: np.exp(40 * x), lambda x: 1 / x])
def test_sort_with_tags_is_stable_for_tied_or_skewed_keys(shape):
    assert_sorts_stably(shape(np.random.default_rng(0).normal(size=100_000)))


@given(SEEDS, st.integers(1, 40))
def test_find_neighbours_by_rank_matches_sorted_distances(seed, count):
    rng = np.random.default_rng(seed)
    keys, queries = np.sort(rng.integers(0, 9, count)).astype(float), rng.uniform(-2, 11, 20)
    ranks = rng.integers(0, count, 20)
    expected = np.sort(np.abs(keys - queries[:, np.newaxis]))[np.arange(20), ranks]
    np.testing.assert_array_equal(
        np.abs(keys[find_neighbours_by_rank(keys, queries, ranks)] - queries), expected
    )
    assert find_neighbours_by_rank.signatures  # `Mice.transform` calls it from Python.


@pytest.mark.parametrize("is_logistic", [True, False])
def test_glm_log_likelihood_is_finite_only_for_finite_link(is_logistic):
    # The sampler rejects a candidate, such as 1 in log(1 - x), only if the result is not finite.
    y, exposure = np.array([0.0, 1.0, 0.0, 1.0]), np.array([0.0, 0.0, 2.0, 2.0])
    link = np.repeat([[-20.0], [0.5], [20.0], [np.inf], [-np.inf], [np.nan]], 4, axis=1)
    actual, finite = _compute_glm_log_likelihood(link, y, exposure, is_logistic), link[:3]
    cumulant = np.logaddexp(0, finite) if is_logistic else exposure * np.exp(finite)
    np.testing.assert_allclose(actual[:3], y * finite - cumulant, atol=1e-12)
    assert not np.isfinite(actual[3:]).any()


@given(SEEDS, st.integers(1, 11), st.integers(1, 2500))
def test_linear_combination_is_identical_for_identical_cases(seed, variables, cases):
    rng = np.random.default_rng(seed)
    case, slopes = rng.normal(size=(variables, 1)), rng.normal(size=variables)
    predictions = compute_linear_combination(
        np.repeat(case, cases, axis=1), np.arange(variables), 0.3, slopes
    )
    assert np.ptp(predictions) == 0
    assert predictions[0] == pytest.approx(0.3 + slopes @ case[:, 0])


@given(SEEDS, st.integers(1, 11), st.integers(0, 2500))
def test_compute_gram_matches_numpy(seed, variables, cases):
    block = np.random.default_rng(seed).normal(size=(variables, cases))
    np.testing.assert_allclose(compute_gram(block), block @ block.T, atol=1e-9)


@given(SEEDS, st.integers(1, 40))
def test_compute_cholesky_returns_upper_factor(seed, size):
    matrix = compute_gram(np.random.default_rng(seed).normal(size=(size, 50)))
    np.testing.assert_allclose(compute_cholesky(matrix), np.linalg.cholesky(matrix).T, atol=1e-9)


def build_first_column_regression(frame):
    encoded = [encode_column(frame[name], j) for j, name in enumerate(frame)]
    values, columns = zip(*encoded, strict=True)
    table, others = Table(np.array(values).T, columns), range(1, len(columns))
    space = Workspace(table, [0, *others])
    target = Target(table, Visit(0, "polyreg", tuple(others)), space)
    return Regression.from_screening(target, space, target.observed, Settings(eps=0))


def build_unaugmented_sample(y, x):
    frame = pd.DataFrame({"y": pd.Categorical(y)}).join(pd.DataFrame(x))
    return build_first_column_regression(frame).build_class_sample(augment=False)[0]


@pytest.mark.parametrize("rows", [20, 150, 1500])
def test_coded_predictors_match_dense_design(rows):
    frame = (
        make_mixed_table(rows).iloc[:, ::-1].join(make_mixed_table(rows, seed=1).add_suffix("2"))
    )
    regression, rng = build_first_column_regression(frame), np.random.default_rng(0)
    real = regression.space.read(regression.variables, regression.donors).T
    steps = np.diag(real.std(axis=0, ddof=1) / 2)
    pseudo = np.clip(real.mean(axis=0) + np.vstack([steps, -steps] * 4), real.min(0), real.max(0))
    dense, x = np.vstack([real, pseudo]), regression.build_class_sample()[0].x

    coefficients, scores = rng.normal(size=dense.shape[1] + 1), np.empty((1, len(dense)))
    write_scores(x, coefficients, scores)
    np.testing.assert_allclose(scores[0], coefficients[0] + dense @ coefficients[1:], atol=1e-9)

    weights, response = rng.random((2, len(dense)))
    size, means, scatter = compute_weighted_moments(x, weights, response)
    joint = np.column_stack([dense, response])
    np.testing.assert_allclose(means, np.average(joint, 0, weights), atol=1e-9)
    np.testing.assert_allclose(scatter / size, np.cov(joint.T, aweights=weights, ddof=0), atol=1e-9)


@pytest.mark.parametrize(
    ("is_ordered", "reference"),
    [
        (False, lambda y, x: MNLogit(y, np.column_stack([np.ones(len(y)), x]))),
        (True, lambda y, x: OrderedModel(y, x, distr="logit")),
    ],
)
def test_categorical_fit_converges_on_any_scale(is_ordered, reference):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 3))
    y = np.digitize(x @ [2, -1, 0] + rng.logistic(size=300), [-3, 0, 1])
    expected = reference(y, x).fit(method="newton", disp=False).predict().cumsum(axis=1)[:, :-1]
    rescaled = np.ascontiguousarray((x * [1e4, 1e-3, 1] + [0, 0, 5000]).T)
    sample = build_unaugmented_sample(y, rescaled.T)
    cumulative = fit_to_convergence(sample, is_ordered).predict_cumulative(rescaled)
    np.testing.assert_allclose(cumulative.T, expected, atol=1e-5)


@given(SEEDS, st.integers(2, 6), st.floats(0.01, 2))
def test_fit_to_convergence_solves_score_equations_near_separation(seed, class_count, noise):
    rng = np.random.default_rng(seed)
    site, x = rng.integers(0, 8, 150), rng.normal(size=150)
    y = pd.cut(site + x / 4 + noise * rng.normal(size=150), class_count)
    regression = build_first_column_regression(
        pd.DataFrame({"y": y.codes.astype(str), "site": site.astype(str), "x": x})
    )
    sample, _ = regression.build_class_sample(case_weights=rng.poisson(1, 150).astype(float))
    width = len(sample.x.centre) + 1
    design = np.empty((width, len(sample.classes)))
    write_scores(sample.x, np.eye(width).ravel(), design)
    probabilities = softmax(fit_to_convergence(sample, False).compute_scores(design[1:]), axis=0)
    indicators = sample.classes == np.arange(len(probabilities))[:, np.newaxis]
    np.testing.assert_allclose(
        (indicators - probabilities) * sample.weights @ design.T, 0, atol=1e-3
    )


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize(("class_count", "noise"), [(2, 0), (5, 0), (5, 2), (20, 0.05)])
def test_converged_probabilities_agree_between_engines(is_ordered, class_count, noise):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(2000, 4)), rng.exponential(size=2000)
    y = pd.qcut(x[:, :2].sum(axis=1) + noise * rng.logistic(size=2000), class_count, labels=False)
    # One case of each class has a small weight, and prevents separation. Without noise, it lies
    # far into a tail.
    x[:class_count], y[:class_count], weights[:class_count] = 0, range(class_count), 0.1
    sample = build_unaugmented_sample(y, x)
    fit = fit_to_convergence(sample._replace(weights=weights), is_ordered)
    inputs = {"classes": y + 1, "x": x, "weights": weights, "new_x": x, "is_ordered": is_ordered}
    expected = call_r("class_models", "fit_cumulative", inputs)
    np.testing.assert_allclose(fit.predict_cumulative(x.T.copy()).T, expected[:, :-1], atol=1e-5)


def test_multinomial_fit_separates_many_bins_of_a_predictor():
    x = np.random.default_rng(0).normal(size=(1000, 3))
    y = pd.qcut(x[:, 0], 20, labels=False)
    sample = build_unaugmented_sample(y, x)
    scores = fit_to_convergence(sample, False).compute_scores(x.T.copy())
    assert softmax(scores, axis=0)[y, range(1000)].min() > 0.99


def test_ordinal_fit_is_symmetric_far_into_the_tails():
    x = np.append(np.linspace(-3, 3, 3000), 0)
    y = np.append(np.digitize(x[:-1], [-2, 0, 2]), 3)

    def fit_slope(classes):
        sample = build_unaugmented_sample(classes, x)
        weights = np.append(np.ones(3000), 0.1)
        return fit_to_convergence(sample._replace(weights=weights), True).slopes[0]

    assert fit_slope(y) == pytest.approx(-fit_slope(3 - y), rel=1e-4)
    assert fit_slope(y) > 50


@pytest.mark.parametrize(
    "fit",
    [
        fit_multinomial,
        fit_proportional_odds,
        partial(fit_to_convergence, is_ordered=False),
        partial(fit_to_convergence, is_ordered=True),
    ],
)
def test_bfgs_is_independent_of_pause_interval(fit, monkeypatch):
    regression = build_first_column_regression(make_mixed_table(200).iloc[:, ::-1])
    sample, _ = regression.build_class_sample()
    x = regression.space.read(regression.variables, regression.donors)
    uninterrupted = fit(sample).predict_cumulative(x)
    monkeypatch.setattr(bfgs, "_SCORES_PER_CALL", 0)
    np.testing.assert_array_equal(fit(sample).predict_cumulative(x), uninterrupted)
