import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support import evaluate_rscript
from synthetic_tables import KINDS, complete_table, make_encoded_table

from pybridge_impute.data.table import Column, Table
from pybridge_impute.native.forest.impute import impute
from pybridge_impute.native.forest.model import (
    Forest,
    fit_range_scaler,
    rank_predictors,
    scale_and_transpose,
)
from pybridge_impute.native.forest.new_rows import ForestRows
from pybridge_impute.native.forest.spec import ForestSettings
from pybridge_impute.native.row_random import compute_row_keys
from pybridge_impute.native.stream import RStream

BACKENDS = ["ranger", "randomForest"]
OPTIONS = st.builds(
    ForestSettings,
    maxiter=st.integers(1, 4),
    ntree=st.sampled_from([1, 20]),
    mtry=st.sampled_from([None, 1, 3]),
    replace=st.booleans(),
    decreasing=st.booleans(),
    nodesize=st.sampled_from([(5, 1), (1, 4)]),
    backend=st.sampled_from(BACKENDS),
)
SCHEMAS = st.lists(st.sampled_from(KINDS), min_size=1, max_size=6)

MISSFOREST = """
set.seed(1)
result <- lapply(unname(tables), function(data) {
  data[] <- lapply(data, function(x) if (is.logical(x)) factor(x) else x)
  fit <- suppressWarnings(missForest::missForest(
    data, ntree = 50, backend = backend, variablewise = TRUE, num.threads = 1
  ))
  list(codes = sapply(fit$ximp, function(x) as.numeric(x) - is.factor(x)), oob = fit$OOBerror)
})
"""


def run_forest(table, settings, seed=1):
    return complete_table(table, impute(table, settings, RStream(seed)).cells)


def make_numeric_table(values):
    return Table(values, tuple(Column(j, j, "numeric") for j in range(values.shape[1])))


@pytest.mark.simulation
@pytest.mark.parametrize("backend", BACKENDS)
def test_forest_error_is_within_two_percent_of_missforest(backend):
    # Twenty tables, each with its own seed. A cell is scored against 50 values that its row could
    # equally have had, or luck in borderline cells would move the share of wrong categories by 2%.
    rng = np.random.default_rng(0)
    truths = rng.normal(size=(20, 250, 1)) + 0.7 * rng.normal(size=(50, 20, 250, 6))
    truths[..., 3] = truths[..., 3] > 0
    truths[..., 4] = np.array([2, 0, 3, 1])[np.digitize(truths[..., 4], [-1, 0, 1])]
    truths[..., 5] = np.digitize(truths[..., 5], [-0.5, 0.5])
    columns = (
        *make_numeric_table(truths[0, 0, :, :3]).columns,
        Column(3, 3, "logical", (False, True)),
        Column(4, 4, "nominal", tuple("abcd")),
        Column(5, 5, "ordered", tuple("xyz")),
    )
    hidden = rng.random(truths[0].shape) < 0.25
    tables = [Table(values, columns) for values in np.where(hidden, np.nan, truths[0])]

    def compute_errors(runs):
        misses = (np.array(runs, dtype=float) - truths) * hidden
        return np.array([np.sqrt((misses[..., :3] ** 2).mean()), (misses[..., 3:] != 0).mean()])

    named = {f"t{i}": table for i, table in enumerate(tables)}
    theirs = evaluate_rscript(MISSFOREST, tables=named, backend=backend)
    settings, stream = ForestSettings(ntree=50, backend=backend), RStream(1)
    ours = [impute(table, settings, stream) for table in tables]
    completed = [complete_table(table, r.cells) for table, r in zip(tables, ours, strict=True)]
    np.testing.assert_allclose(
        compute_errors(completed), compute_errors([r["codes"] for r in theirs]), rtol=0.02
    )
    np.testing.assert_allclose(
        np.mean([r.oob_error for r in ours], 0), np.mean([r["oob"] for r in theirs], 0), rtol=0.1
    )


@pytest.mark.parametrize("rows", [300, 9000])
@pytest.mark.parametrize("classes", [0, 4])
def test_tree_matches_scikit_learn(rows, classes):
    rng = np.random.default_rng(3)
    x = rng.permuted(np.tile(np.arange(float(rows)), (3, 1)), axis=1).T
    y = x.sum(axis=1) / rows + rng.normal(size=rows) / 4
    target = Column("y", 3, "nominal", tuple("abcd")) if classes else Column("y", 3, "numeric")
    y = np.digitize(y, [1, 1.5, 2]) if classes else y
    table = Table(np.c_[x, y], (*make_numeric_table(x).columns, target))
    scaled = scale_and_transpose(fit_range_scaler(table), table.values)
    settings = ForestSettings(ntree=1, mtry=3, replace=False, nodesize=(30, rows // 20))
    forest = Forest(table, 3, scaled, rank_predictors(scaled), settings, seed=1)
    seen = np.isnan(forest.predict_out_of_bag())
    assert seen.sum() == np.ceil(0.632 * rows)

    tree = DecisionTreeClassifier if classes else DecisionTreeRegressor
    reference = tree(min_samples_leaf=settings.nodesize[classes > 0], random_state=0)
    reference.fit(x[seen], scaled[3, seen])
    predicted = forest.fit().predict(scaled[:, seen])
    if classes:  # the label of a leaf with tied classes is arbitrary
        probabilities = reference.predict_proba(x[seen])
        np.testing.assert_array_equal(
            probabilities[range(len(predicted)), predicted.astype(int)], probabilities.max(1)
        )
    else:
        np.testing.assert_allclose(predicted, reference.predict(x[seen]), atol=1e-12)


@given(st.integers(0, 2**32), st.sampled_from([1, 2, 12, 80]), SCHEMAS, OPTIONS)
def test_forest_imputes_valid_values_reproducibly(seed, rows, kinds, settings):
    table = make_encoded_table(np.random.default_rng(seed), rows, kinds)
    result = impute(table, settings, RStream(1))
    assert set(result.cells) == set(np.flatnonzero(table.missing_counts))
    assert np.isnan(result.oob_error[table.missing_counts == 0]).all()
    for j, cells in result.cells.items():
        observed = table.observed(j)
        assert ((observed.min() <= cells) & (cells <= observed.max())).all()
        assert table.columns[j].is_number or np.isin(cells, observed).all()
    np.testing.assert_equal(impute(table, settings, RStream(1)).cells, result.cells)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("factor", "offset"), [(1e-150, 0), (2.54, 0), (1.8, 32), (1e100, 0)])
def test_forest_is_invariant_to_units(backend, factor, offset):
    table = make_encoded_table(np.random.default_rng(5), 120, ["integer", *KINDS])
    factors, offsets = np.r_[factor, np.ones(5)], np.r_[offset, np.zeros(5)]
    settings = ForestSettings(ntree=30, backend=backend)
    converted = run_forest(table.with_values(table.values * factors + offsets), settings)
    np.testing.assert_allclose(
        (converted - offsets) / factors, run_forest(table, settings), atol=1e-9
    )


def test_forest_reverts_diverging_iteration():
    table = make_encoded_table(np.random.default_rng(6), 80, ["numeric"] * 4)
    settings = ForestSettings(ntree=20, maxiter=50)
    stopped = impute(table, settings, RStream(1))
    assert 2 < stopped.iterations < 50
    shorter = impute(table, replace(settings, maxiter=stopped.iterations - 1), RStream(1))
    np.testing.assert_equal(stopped.cells, shorter.cells)
    np.testing.assert_array_equal(stopped.oob_error, shorter.oob_error)


@pytest.mark.parametrize("backend", BACKENDS)
def test_forest_handles_thousand_levels(backend):
    rng = np.random.default_rng(7)
    codes = rng.integers(1000, size=8000)
    truth = np.c_[codes, rng.permutation(1000)[codes]].astype(float)
    columns = tuple(Column(j, j, "nominal", tuple(range(1000))) for j in range(2))
    hidden = np.zeros(truth.shape, bool)
    hidden[:300, 1] = True
    filled = run_forest(
        Table(np.where(hidden, np.nan, truth), columns), ForestSettings(1, 10, backend=backend)
    )
    assert (filled == truth)[hidden].mean() > 0.95


def test_forest_is_independent_of_thread_count(monkeypatch):
    table, runs = make_encoded_table(np.random.default_rng(8), 3000, KINDS), []
    for threads in (1, 3):
        monkeypatch.setattr("pybridge_impute.native.threads.get_thread_count", lambda n=threads: n)
        runs.append(run_forest(table, ForestSettings(maxiter=1, ntree=40)))
    np.testing.assert_array_equal(*runs)


def fill(model, rows):
    return model.fill(rows, compute_row_keys(rows, 7))


@given(st.integers(0, 2**32), SCHEMAS, OPTIONS)
def test_forest_rows_is_independent_of_batch(seed, kinds, settings):
    rng = np.random.default_rng(seed)
    table = make_encoded_table(rng, 62, kinds, rate=0.3)
    training, rows = table.with_values(table.values[:50]), table.values[50:]
    model = ForestRows(training, run_forest(training, settings), settings, seed=-3)
    filled, order = fill(model, rows), rng.permutation(len(rows))
    assert not np.isnan(filled).any()
    np.testing.assert_array_equal(filled[~np.isnan(rows)], rows[~np.isnan(rows)])
    np.testing.assert_array_equal(fill(model, rows[order]), filled[order])
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(np.vstack([fill(copy, row[None]) for row in rows]), filled)


def test_forest_rows_imputes_columns_complete_in_training():
    rng = np.random.default_rng(9)
    truth = rng.normal(size=(900, 1)) + 0.2 * rng.normal(size=(900, 5))
    model = ForestRows(make_numeric_table(truth[:600]), truth[:600], ForestSettings(), seed=1)
    hidden = rng.random((300, 5)) < 0.25
    filled = fill(model, np.where(hidden, np.nan, truth[600:]))
    assert np.sqrt(((filled - truth[600:])[hidden] ** 2).mean()) < 0.35
