import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_correlated_table, mask_cells

from pybridge_impute.data import arrays
from pybridge_impute.data.index_set import IndexSet

INDICES = st.frozensets(st.integers(0, 40))


@settings(derandomize=True, deadline=None)
@given(INDICES, INDICES)
def test_index_set_behaves_as_frozenset(expected, other):
    actual = IndexSet(expected)
    assert (actual, len(actual), hash(actual)) == (expected, len(expected), hash(expected))
    assert {index for index in range(-9, 50) if index in actual} == expected
    assert (other - actual, actual | other) == (other - expected, expected | other)
    restored = pickle.loads(pickle.dumps(actual))
    assert (type(restored), restored) == (frozenset, expected)


def test_pairwise_correlation_in_blocks_matches_pandas(monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_COLUMN_COUNT", 3)
    table = mask_cells(make_correlated_table(40, 8))
    values, is_observed = table.to_numpy(), table.notna().to_numpy(int)
    correlation, pair_counts = arrays.compute_pairwise_correlation(values, values)
    np.testing.assert_allclose(correlation, table.corr())
    np.testing.assert_array_equal(pair_counts, is_observed.T @ is_observed)
