"""`transform` on realistic new rows, and not_applicable rules on missing values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import KNNImputer
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

TRAIN = mask_cells(make_mixed_table(80), columns=["weight"])


@pytest.mark.parametrize("roles", [{}, {"never_impute": ["sex"]}])
def test_transform_uses_default_method_for_categories(roles):
    train = mask_cells(TRAIN, columns=roles.get("never_impute", []))
    imputer = pbi.Mice(method="norm", engine="python", random_state=1, **roles).fit(train)
    filled = imputer.transform(mask_cells(make_mixed_table(20, seed=3), 0.3))
    assert filled.drop(columns=roles.get("never_impute", [])).notna().all(axis=None)


@pytest.mark.parametrize("dtype", [object, float, "string", "category", "datetime64[ns]"])
def test_transform_accepts_empty_column_of_any_dtype(dtype):
    train = TRAIN.assign(code=[1, 2, 2, 2] * 20)
    empty = pd.Series([None], dtype=dtype)
    row = train[:1].assign(height=empty, sex=empty, code=empty)
    filled = pbi.make_imputer("mode", categorical=["code"]).fit(train).transform(row)
    assert filled.loc[0, ["height", "sex", "code"]].tolist() == [
        train.height.min(),
        train.sex.mode()[0],
        2,
    ]


def test_transform_restores_absent_ordered_level():
    train = pd.DataFrame({"o": pd.Categorical(list("lmmh"), list("lmh"), ordered=True)})
    new = pd.DataFrame({"o": pd.Categorical(["h", None, "l"], list("lh"), ordered=True)})
    filled = pbi.make_imputer("mode").fit(train).transform(new).o
    assert filled.tolist() == list("hml")
    assert filled.dtype == train.o.dtype


def test_not_applicable_uses_filter_only_if_imputed():
    data = pd.DataFrame({"sex": ["m", "m", "f", "f", None] * 4, "age": range(20)})
    data["menopause"] = [None, None, 50, None, None] * 4
    imputer = pbi.make_imputer("mode", not_applicable={"menopause": {"sex": np.array(["m"])}})
    for table in imputer.fit_transform(data), imputer.transform(data):
        assert table.menopause.notna().tolist() == (table.sex == "f").tolist()
    imputer.set_params(never_impute="sex")
    for table in imputer.fit_transform(data), imputer.transform(data):
        assert table.menopause.notna().tolist() == (data.sex == "f").tolist()
    assert "4 rows where 'sex' is missing" in imputer.imputation_.notes[0]


def test_transform_reuses_fitted_model():
    fits = []

    class Counting(KNNImputer):
        def fit(self, X, y=None):
            fits.append(len(X))
            return super().fit(X)

    train, new = (
        mask_cells(make_correlated_table(50, 3)),
        mask_cells(make_correlated_table(9, 3, seed=1), 0.3),
    )
    filled = pbi.make_imputer(Counting()).fit(train).transform(new)
    assert fits == [50]
    np.testing.assert_allclose(filled, KNNImputer().fit(train).transform(new))
    np.testing.assert_allclose(filled, pbi.make_imputer("knn").fit(train).transform(new))
