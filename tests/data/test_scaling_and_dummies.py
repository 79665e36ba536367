"""Standardization by `Scaler`, and one-hot coding by `Dummies`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pybridge_impute.data.dummies import Dummies
from pybridge_impute.data.scaling import Scaler
from pybridge_impute.data.table import Column, Table

NAN = np.nan
COLUMNS = (Column("x", 0, "numeric"), Column("g", 1, "nominal", ("a", "b", "c")))
TABLE = Table(np.array([[1, 2], [2, 2], [3, 0], [NAN, NAN]]), COLUMNS)


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_scaler_is_invariant_to_units(unit):
    values = unit * np.array([[1, 7, NAN], [2, 7, NAN], [3, NAN, NAN], [NAN, 7, NAN]])
    scaler = Scaler(**Scaler.from_values(values).get_state())
    scores = scaler.apply(values)
    assert_allclose(scores[:, :2].T, [[-1, 0, 1, NAN], [0, 0, NAN, 0]], atol=1e-15)
    assert scaler.varies.tolist() == [True, False, False]
    assert_allclose(scaler.restore(scores), values)


def test_scaler_skips_category_codes():
    assert_array_equal(Scaler.from_table(TABLE).apply(TABLE.values)[:, 1], TABLE.values[:, 1])


def test_dummies_encode_each_observed_category():
    dummies = Dummies(**Dummies.from_table(TABLE).get_state())
    encoded = dummies.encode(TABLE.values)
    assert_array_equal(encoded, [[1, 1, 0], [2, 1, 0], [3, 0, 1], [NAN, NAN, NAN]])
    assert_array_equal(dummies.decode(encoded), TABLE.values)
    assert_array_equal(dummies.encode(np.array([[5.0, 1]])), [[5, 0, 0]])
    assert_array_equal(dummies.decode(np.array([[5, 0.5, 0.5]])), [[5, 2]])
    assert_array_equal(Dummies.from_table(TABLE, by_frequency=False).codes, [NAN, 0, 2])
