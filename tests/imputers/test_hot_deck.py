import numpy as np
import pandas as pd
import pytest

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning

nan = np.nan


def test_hot_deck_samples_uniformly_within_classes():
    data = pd.DataFrame({"g": list("aaabb") + ["a", "b"] * 3000})
    data["y"] = pd.Series([1, 2, 2, 10, 20])
    filled = pbi.impute(data, "hot_deck", by="g", random_state=1).complete()
    frequencies = filled.groupby("g").y.value_counts(normalize=True).to_dict()
    expected = {("a", 1): 1 / 3, ("a", 2): 2 / 3, ("b", 10): 0.5, ("b", 20): 0.5}
    assert frequencies == pytest.approx(expected, abs=0.03)


def test_hot_deck_drops_last_class_column_without_donors():
    data = pd.DataFrame({"sex": list("fmffm"), "site": [1, 1, 2, 3, 2], "y": [1, 9, nan, nan, nan]})
    with pytest.warns(ImputationWarning, match="wider"):
        filled = pbi.impute(data, "hot_deck", by=["sex", "site"], random_state=1).complete()
    assert filled.y.tolist() == [1, 9, 1, 1, 9]


def test_hot_deck_uses_only_external_donors():
    data = pd.DataFrame({"g": list("abab"), "y": [0, 0, nan, nan], "z": nan})
    donors = pd.DataFrame({"z": [7, 8, 9], "y": [1, 2, 3], "g": list("abc")})
    model = pbi.make_imputer("hot_deck", by="g", donors=donors)
    assert model.fit_transform(data)[["y", "z"]].to_numpy().T.tolist() == [
        [0, 0, 1, 2],
        [7, 8, 7, 8],
    ]
    assert model.transform(pd.DataFrame({"g": ["b"], "y": nan, "z": 0.0})).y.tolist() == [2]


@pytest.mark.parametrize(
    ("donors", "message"),
    [
        ({"y": [1.0]}, "exactly one column 'c'"),
        ({"y": [1.0], "c": ["new"]}, "'new', which the table lacks"),
        ({"y": ["one"], "c": ["a"]}, "is numeric in the data but not in donors"),
        ({"y": [np.inf], "c": ["a"]}, "infinite"),
    ],
)
def test_hot_deck_rejects_incompatible_donors(donors, message):
    data = pd.DataFrame({"y": [1, nan, 2], "c": ["a", "b", None]})
    with pytest.raises(DataError, match=message):
        pbi.impute(data, "hot_deck", donors=pd.DataFrame(donors))
