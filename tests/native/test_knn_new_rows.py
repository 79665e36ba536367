import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from synthetic_tables import KINDS, complete_table, make_encoded_table

from pybridge_impute.data.table import Column, Table
from pybridge_impute.native.knn.impute import impute
from pybridge_impute.native.knn.new_rows import NeighbourRows
from pybridge_impute.native.knn.spec import KNNSettings
from pybridge_impute.native.row_random import compute_row_keys
from pybridge_impute.native.stream import RStream


def fit_model(table, **options):
    everything = tuple(range(len(table.columns)))
    settings = KNNSettings(everything, everything, (1.0,) * len(everything), **options)
    return NeighbourRows(
        table, complete_table(table, impute(table, settings, RStream(1))), settings
    )


def fill(model, rows):
    rows = np.array(rows, dtype=float)
    return model.fill(rows, compute_row_keys(rows, 7))


@given(
    st.integers(0, 2**32),
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=6),
    st.fixed_dictionaries(
        {
            "k": st.sampled_from([1, 4, 5, 60]),
            "num_fun": st.sampled_from(["median", "mean", "weighted.mean"]),
            "cat_fun": st.sampled_from(["maxCat", "sampleCat"]),
            "weight_dist": st.booleans(),
            "method_stand": st.sampled_from(["range", "iqr"]),
            "use_imputed_dist": st.booleans(),
        }
    ),
)
def test_neighbour_rows_is_independent_of_batch(seed, kinds, options):
    rng = np.random.default_rng(seed)
    table = make_encoded_table(rng, 70, kinds)
    model, rows = fit_model(table.with_values(table.values[:50]), **options), table.values[50:]
    filled, order = fill(model, rows), rng.permutation(len(rows))
    assert not np.isnan(filled).any()
    np.testing.assert_array_equal(filled[~np.isnan(rows)], rows[~np.isnan(rows)])
    np.testing.assert_array_equal(np.vstack([fill(model, [row]) for row in rows]), filled)
    np.testing.assert_array_equal(
        fill(pickle.loads(pickle.dumps(model)), rows[order]), filled[order]
    )


def test_neighbour_rows_large_batch_matches_small_batches():
    table = make_encoded_table(np.random.default_rng(2), 9000, KINDS)
    model, rows = fit_model(table.with_values(table.values[:3000])), table.values[3000:]
    small = [fill(model, part) for part in np.split(rows, 12)]
    np.testing.assert_array_equal(fill(model, rows), np.vstack(small))


@given(st.integers(0, 2**32), st.booleans(), st.sampled_from(["range", "iqr"]))
def test_neighbour_rows_reproduces_numeric_training_imputations(
    seed, use_imputed_dist, method_stand
):
    table = make_encoded_table(
        np.random.default_rng(seed), 60, ["numeric", "integer", "numeric", "numeric"]
    )
    model = fit_model(table, use_imputed_dist=use_imputed_dist, method_stand=method_stand)
    np.testing.assert_array_equal(fill(model, table.values), model.completed)


def make_linear_table(rows):
    x = np.arange(float(rows))
    return Table(np.c_[x, 10 * x], (Column("x", 0, "numeric"), Column("y", 1, "numeric")))


def test_neighbour_rows_imputes_complete_columns_and_outliers():
    filled = fill(
        fit_model(make_linear_table(100)),
        [[40, np.nan], [np.nan, 700], [1e7, np.nan], [-1e7, np.nan]],
    )
    np.testing.assert_array_equal(filled, [[40, 400], [70, 700], [1e7, 970], [-1e7, 20]])


def test_neighbour_rows_caps_k_at_donor_count():
    assert fill(fit_model(make_linear_table(3), k=5), [[0, np.nan]])[0, 1] == 10


def test_neighbour_rows_breaks_ties_randomly():
    columns = (Column("x", 0, "numeric"), Column("g", 1, "nominal", ("a", "b", "c")))
    model = fit_model(Table(np.array([[0.0, 0], [1, 2]]), columns), k=2)
    votes = fill(model, np.c_[np.linspace(0, 1, 1000), np.full(1000, np.nan)])[:, 1]
    assert set(votes) == {0, 2}
    assert 0.45 < (votes == 0).mean() < 0.55
