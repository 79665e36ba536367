"""The order of visit labels."""

import pandas as pd
import pytest

from pybridge_impute.data.visits import encode_visits


@pytest.mark.parametrize(
    "expected",
    [
        ["Screening", "BASELINE", "Week 0", "WEEK 2", "Week 10"],
        ["Day -7", "Day 1", "Day 14"],
        ["V2", "V10"],
    ],
)
def test_encode_visits_orders_text_labels(expected):
    codes, visits, is_ordered = encode_visits(pd.Series(expected[::-1]))
    assert (codes.tolist()[::-1], visits) == (list(range(len(expected))), expected)
    assert is_ordered


@pytest.mark.parametrize(
    "labels", [["Day -7", "Baseline", "Day 14"], ["Day 14", "Week 4"], ["Week 2", "End"]]
)
def test_encode_visits_reports_ambiguous_labels(labels):
    assert not encode_visits(pd.Series(labels))[2]
