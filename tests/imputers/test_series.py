import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

nan = np.nan
IN_PANDAS = {
    "locf": lambda series: series.ffill(),
    "nocb": lambda series: series.bfill(),
    "interpolate": lambda series: series.interpolate("index", limit_area="inside"),
}


@pytest.mark.filterwarnings("ignore:.*(stay in|could not be filled)")
@given(
    method=st.sampled_from(list(IN_PANDAS)),
    seed=st.integers(0, 1000),
    clock=st.sampled_from(["rows", "numbers", "dates"]),
    ends=st.sampled_from(["leave", "nearest"]),
)
def test_series_matches_pandas_on_unsorted_groups(method, seed, clock, ends):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "id": rng.choice([f"patient {i}" for i in range(12)], 60),
            "arm": rng.integers(2, size=60),
            "t": rng.choice(1000, 60, replace=False),
            "y": np.where(rng.random(60) < 0.4, nan, rng.normal(size=60)),
        }
    )
    expected = data.y.copy()
    for _, rows in (data if clock == "rows" else data.sort_values("t")).groupby(["id", "arm"]):
        series = rows.y.set_axis(range(len(rows)) if clock == "rows" else rows.t)
        series = IN_PANDAS[method](series)
        expected[rows.index] = (series.ffill().bfill() if ends == "nearest" else series).to_numpy()
    if clock == "dates":
        data["t"] = pd.Timestamp("2020-03-20", tz="Europe/Berlin") + pd.to_timedelta(data.t, "h")
    time = None if clock == "rows" else "t"
    filled = pbi.impute(data, method, group=["id", "arm"], time=time, ends=ends).complete()
    np.testing.assert_allclose(filled.y, expected, atol=1e-12)
    pd.testing.assert_frame_equal(filled.drop(columns="y"), data.drop(columns="y"))


def test_locf_reports_unfillable_values():
    data = pd.DataFrame(
        {
            "id": ["a", "a", "a", "a", None, None],
            "day": pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-03", None] * 2)[:6],
            "y": [nan, 1, nan, nan, 5, nan],
        }
    )
    with pytest.warns(ImputationWarning, match=r"3 missing values in 'y' could not"):
        imp = pbi.impute(data, "locf", group="id", time="day")
    pd.testing.assert_frame_equal(imp.complete(), data.assign(y=[nan, 1, 1, nan, 5, nan]))
    assert imp.where.to_numpy().sum() == 1


def test_interpolate_handles_categories_and_tied_times():
    data = pd.DataFrame(
        {"t": [0, 1, 9, 10, 10], "c": ["a", None, None, None, "b"], "y": [0, nan, nan, nan, 20]}
    )
    filled = pbi.impute(data, "interpolate", time="t").complete()
    assert to_cells(filled[["c", "y"]]) == {"c": list("aabbb"), "y": [0, 2, 18, 20, 20]}


def test_interpolate_transform_uses_only_training_rows():
    train = pd.DataFrame({"id": list("aabb"), "t": [0, 10, 0, 10], "y": [0.0, 10, 100, 200]})
    new = pd.DataFrame({"id": list("abbc"), "t": [2, 4, 5, 5], "y": [nan, -1, nan, nan]})
    model = pbi.make_imputer("interpolate", group="id", time="t").fit(train)
    with pytest.warns(ImputationWarning, match="Missing values stay"):
        assert to_cells(model.transform(new))["y"] == [2, -1, 150, None]
    assert model.transform(new.assign(t=nan, y=1.0)).t.isna().all()


@pytest.mark.filterwarnings("ignore:.*(stay in|could not be filled)")
def test_locf_transform_without_time_appends_only_new_rows():
    train = pd.DataFrame({"x": [1.0, 2, 3], "y": [nan, 5, 6]})
    model = pbi.make_imputer("locf").fit(train)
    assert to_cells(model.transform(pd.DataFrame({"x": [1.0, 9], "y": nan})))["y"] == [None, 6]


def test_locf_rejects_invalid_time_or_group():
    data = pd.DataFrame({"t": ["day 2", "day 10"], "id": [2**60, 2**60 + 1], "y": [1, nan]})
    with pytest.raises(DataError, match="no order"):
        pbi.impute(data, "locf", time="t")
    with pytest.raises(DataError, match="cannot distinguish"):
        pbi.impute(data, "locf", group="id")
    with pytest.raises(ParameterError, match="one column"):
        pbi.impute(data, "locf", time=["t", "id"])
