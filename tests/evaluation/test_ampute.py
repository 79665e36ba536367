import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

LOGISTIC = ["mcar", "mar", "mnar"]


def draw_mask(frame, *args, **options):
    return pbi.ampute(frame, *args, **{"random_state": 1} | options).isna() & frame.notna()


def fit_log_odds(missing, predictors):
    """Return the slopes of a logistic regression of `missing` on `predictors`."""
    return sm.Logit(missing.astype(float), sm.add_constant(predictors)).fit(disp=0).params.iloc[1:]


@given(
    mechanism=st.sampled_from(LOGISTIC),
    rows=st.integers(12, 60),
    rate=st.floats(0, 0.6),
    missing=st.sampled_from([0, 0.2]),
    seed=st.integers(-(2**31) + 1, 2**31 - 1),
)
def test_ampute_meets_rate_and_preserves_other_cells(mechanism, rows, rate, missing, seed):
    frame = mask_cells(make_mixed_table(rows), missing)
    before = frame.copy()
    masked = pbi.ampute(frame, mechanism, rate, random_state=seed)
    assert (masked.isna() & frame.notna()).sum().sum() == round(rate * frame.count().sum())
    pd.testing.assert_frame_equal(masked, frame.mask(masked.isna()))
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("mechanism", LOGISTIC)
def test_ampute_meets_cell_or_row_rate_in_selected_columns(mechanism):
    frame, columns = mask_cells(make_mixed_table(300), 0.1), ["weight", "stage"]
    by_cells = draw_mask(frame, mechanism, 0.3, columns=columns)
    by_rows = draw_mask(frame, mechanism, 0.3, columns=columns, by="rows")
    assert by_cells.sum().sum() == round(0.3 * frame[columns].count().sum())
    assert by_rows.any(axis=1).sum() == round(0.3 * frame[columns].notna().any(axis=1).sum())
    for mask in (by_cells, by_rows):
        assert list(frame.columns[mask.any()]) == columns


def test_ampute_by_rows_draws_patterns_uniformly():
    mask = draw_mask(make_correlated_table(3000, 3), "mcar", 1, columns=["x0", "x1"], by="rows")
    counts = mask.value_counts()
    assert mask.any(axis=1).all()
    assert len(counts) == 3
    assert chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("by", ["cells", "rows"])
@pytest.mark.parametrize(
    ("mechanism", "options", "slopes"),
    [
        ("mcar", {}, [0, 0, 0]),
        ("mar", {"causes": "x1"}, [0, 1, 0]),
        ("mar", {"causes": "x2", "strength": -2}, [0, 0, -2]),
        ("mnar", {}, [1, 0, 0]),
        ("mnar", {"strength": 0.5}, [0.5, 0, 0]),
    ],
)
def test_ampute_log_odds_match_mechanism(mechanism, options, slopes, by):
    frame = make_correlated_table(20_000, 3)
    mask = draw_mask(frame, mechanism, 0.3, columns="x0", by=by, **options)
    np.testing.assert_allclose(fit_log_odds(mask.x0, frame), slopes, atol=0.1)


def test_mar_mask_is_independent_of_masked_values():
    frame = make_correlated_table(200, 4)
    mask = draw_mask(frame, "mar", 0.3)
    assert (~mask.any()).sum() == 1
    pd.testing.assert_frame_equal(draw_mask(frame.mask(mask, frame - 50), "mar", 0.3), mask)


def test_mar_negatively_correlated_causes_do_not_cancel():
    frame = make_correlated_table(5000, 2).assign(opposite=lambda t: -t.x1)
    mask = draw_mask(frame, "mar", 0.3, columns="x0")
    assert fit_log_odds(mask.x0, frame[["x1"]]).item() == pytest.approx(1, abs=0.15)


def test_mar_causes_exclude_not_predictors():
    frame = make_correlated_table(5000, 3)
    mask = draw_mask(frame, "mar", 0.3, columns="x0", not_predictors="x1")
    np.testing.assert_allclose(fit_log_odds(mask.x0, frame), [0, 0, 1], atol=0.15)


@pytest.mark.parametrize("mechanism", LOGISTIC)
def test_ampute_is_invariant_to_monotone_transforms(mechanism):
    frame = make_correlated_table(100, 3)
    pd.testing.assert_frame_equal(
        draw_mask(np.exp(frame) * 1e9, mechanism), draw_mask(frame, mechanism)
    )


def test_mcar_is_independent_of_data_simulated_from_the_same_seed():
    values = pd.DataFrame(np.random.default_rng(1).random((2000, 3)))
    mask = draw_mask(values, "mcar", random_state=1)
    assert values.to_numpy()[mask].mean() == pytest.approx(0.5, abs=0.03)


def test_ampute_is_reproducible_and_advances_stream():
    frame, stream = make_correlated_table(50, 3), pbi.RStream(1)
    assert draw_mask(frame).equals(draw_mask(frame))
    assert not draw_mask(frame).equals(draw_mask(frame, random_state=2))
    assert not draw_mask(frame, random_state=stream).equals(draw_mask(frame, random_state=stream))


def test_ampute_masks_match_r():
    air, iris, x = (
        pbi.load_dataset("airquality"),
        pbi.load_dataset("iris"),
        make_correlated_table(150, 3),
    )
    r_masks = evaluate_rscript(
        """
        by_sample <- function(data, ...) {
          cells <- as.matrix(data)
          cells[sample(length(cells), length(cells) * 0.2, ...)] <- NA
          cells
        }
        seeded <- function(data) { set.seed(123); is.na(data) }
        patterns <- rbind(c(0, 0, 1), c(1, 0, 1))
        result <- list(
          seeded(by_sample(airquality)),
          seeded(by_sample(airquality, replace = TRUE)),
          seeded(missForest::prodNA(iris, 0.13)),
          seeded(mice::ampute(x, 0.2, mech = "MCAR", bycases = FALSE)$amp),
          seeded(mice::ampute(iris, 0.5, mech = "MAR")$amp),
          seeded(mice::ampute(x, 0.4, patterns, c(0.3, 0.7), "MNAR", type = "LEFT")$amp),
          seeded({ by_sample(x); by_sample(x) })
        )
        RNGkind(sample.kind = "Rounding")
        result <- c(result, list(seeded(by_sample(x))))
        """,
        x=x,
    )
    r_args = {"patterns": [[0, 0, 1], [1, 0, 1]], "freq": [0.3, 0.7], "type": "LEFT"}
    stream = pbi.RStream(123)
    pbi.ampute(x, "sample", random_state=stream)
    amputed_tables = [
        pbi.ampute(air, "sample", 0.2, random_state=123),
        pbi.ampute(air, "sample_replace", 0.2, random_state=123),
        pbi.ampute(iris, "prodna", 0.13, random_state=123),
        pbi.ampute(x, "mice_mcar", 0.2, random_state=123),
        pbi.ampute(iris, "mice_mar", 0.5, by="rows", random_state=123),
        pbi.ampute(x, "mice_mnar", 0.4, by="rows", r_args=r_args, random_state=123),
        pbi.ampute(x, "sample", random_state=stream),
        pbi.ampute(x, "sample", random_state=pbi.RStream(123, sample_kind="rounding")),
    ]
    for masked, expected in zip(amputed_tables, r_masks, strict=True):
        assert np.any(expected)
        np.testing.assert_array_equal(masked.isna(), expected)


@pytest.mark.parametrize("mechanism", ["sample", "mice_mcar", "mice_mar", "mice_mnar"])
def test_r_mechanisms_mask_only_selected_columns(mechanism):
    mask = draw_mask(make_correlated_table(400, 4), mechanism, 0.2, columns=["x1", "x3"])
    assert list(mask.columns[mask.any()]) == ["x1", "x3"]
    assert mask[["x1", "x3"]].mean(axis=None) == pytest.approx(0.2, abs=0.05)


def test_ampute_aligns_user_mask_by_position_or_label():
    frame = mask_cells(make_mixed_table(30)).set_axis(range(130, 100, -1))
    mask = mask_cells(make_mixed_table(30), seed=5).set_axis(frame.index).isna()
    expected = frame.mask(mask)
    for form in (mask, mask.to_numpy(), mask.iloc[::-1, ::-1], mask.astype("boolean")):
        pd.testing.assert_frame_equal(pbi.ampute(frame, form), expected)
    part = pbi.ampute(frame, mask[["height"]])
    pd.testing.assert_frame_equal(part, frame.assign(height=expected.height))


def test_ampute_converts_only_non_nullable_dtypes():
    nullable_dtypes = ["float32", "Float64", "Int8", "category", "object", "int64[pyarrow]"]
    frame = pd.DataFrame(
        {dtype: pd.Series([0, 1, 1, 0], dtype=dtype) for dtype in nullable_dtypes}
    ).assign(big=[2**53 + 1, 5, 6, 7], small=np.uint8(3), truth=True, text=list("abab"))
    mask = np.zeros(frame.shape, bool)
    mask[1] = True
    masked = pbi.ampute(frame, mask)
    np.testing.assert_array_equal(masked.isna(), mask)
    nullable = frame.astype({"big": "Int64", "small": "UInt8", "truth": "boolean"})
    pd.testing.assert_frame_equal(masked.drop(index=1), nullable.drop(index=1))


def test_ampute_skips_identifiers_dates_and_excluded_columns():
    frame = make_mixed_table(60).assign(
        row=range(60),
        patient_id=range(1000, 1180, 3),
        name=[f"person {i}" for i in range(60)],
        seen=pd.date_range("2020", periods=60),
    )
    roles = {"never_impute": "sex", "not_predictors": "region"}
    mask = draw_mask(frame, "mcar", 1, not_applicable={"stage": {"sex": "male"}}, **roles)
    assert list(mask.columns[mask.all()]) == ["weight", "height", "visits", "smoker"]
    assert mask.stage.equals(frame.sex == "female")
    assert mask.any().sum() == 5
    assert draw_mask(frame, columns="row").row.sum() == 12


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mechanism": "MCAR"}, ParameterError, "Did you mean 'mcar'"),
        ({"rate": 20}, ParameterError, "from 0 to 1"),
        ({"by": "columns"}, ParameterError, "by cannot be"),
        ({"columns": ["x9"]}, ParameterError, "not a column"),
        ({"columns": []}, DataError, "nothing to mask"),
        ({"columns": "x0", "never_impute": "x0"}, DataError, "is never imputed"),
        ({"columns": "seen"}, DataError, "dates"),
        ({"causes": "x0"}, ParameterError, "causes has no effect on 'mcar'"),
        ({"mechanism": "mice_mar", "strength": 2}, ParameterError, "strength has no effect"),
        ({"r_args": {"type": "LEFT"}}, ParameterError, "r_args has no effect"),
        ({"mechanism": "mar", "rate": 0.9}, DataError, "keeps its causes observed"),
        ({"mechanism": "sample", "by": "rows"}, ParameterError, "draws cells"),
        ({"mechanism": "mice_mar"}, DataError, "needs complete data.*'x1'"),
        ({"mechanism": "mice_mar", "rate": 0.6, "not_predictors": "x1"}, ParameterError, "50.0%"),
        ({"mechanism": np.ones((20, 4))}, DataError, "True and False"),
        ({"mechanism": np.ones((19, 4), bool)}, DataError, "shape"),
        ({"mechanism": np.ones((20, 4), bool)}, DataError, "hides cells of 'seen'"),
        ({"mechanism": pd.DataFrame({"x9": [True]})}, DataError, "that the data lacks"),
    ],
)
def test_ampute_rejects_invalid_options(options, error, message):
    frame = mask_cells(make_correlated_table(20, 3), columns=["x1"]).assign(
        seen=pd.Timestamp("2020")
    )
    with pytest.raises(error, match=message):
        pbi.ampute(frame, **options)


@pytest.mark.parametrize("mechanism", ["mice_mcar", "mice_mar", "mice_mnar"])
@pytest.mark.parametrize(
    ("r_args", "columns"),
    [
        ({"patterns": [[0, 1, 1, 1], [0, 0, 0, 1]]}, None),
        ({"patterns": [0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1], "freq": [5, 3, 2]}, None),
        ({"patterns": [[0, 1, 0, 1], [0, 0, 1, 1]], "freq": [0.8, 0.2]}, ["x0", "x1"]),
    ],
)
def test_ampute_meets_the_cell_rate_with_patterns_of_unequal_size(mechanism, r_args, columns):
    mask = draw_mask(
        make_correlated_table(10_000, 4), mechanism, 0.2, r_args=r_args, columns=columns
    )
    assert mask[columns or mask.columns].mean(axis=None) == pytest.approx(0.2, abs=0.012)


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({}, {"type": ["MID", "LEFT", "RIGHT"]}),
        ({"cont": False}, {"odds": [[1, 1, 1, 1], [4, 3, 2, 1], [1, 2, 3, 4]]}),
    ],
)
def test_ampute_keeps_arguments_aligned_after_a_pattern_of_ones(options, values):
    table, values = (
        make_correlated_table(500, 3),
        values | {"patterns": [[1, 1, 1], [0, 1, 1], [1, 0, 1]]},
    )
    actual, expected = (
        draw_mask(table, "mice_mnar", 0.4, by="rows", r_args=options | r_args)
        for r_args in (values, {name: rows[1:] for name, rows in values.items()})
    )
    pd.testing.assert_frame_equal(actual, expected)
    assert table.x0[actual.x0].mean() < table.x0.mean()
    assert table.x1[actual.x1].mean() > table.x1.mean()


@pytest.mark.parametrize(
    ("r_args", "message"),
    [
        ({"freq": [1, 1, 1, 1]}, "'freq'.*each of the 3 patterns; got 4"),
        ({"freq": [0, 0, 0]}, "'freq'.*positive"),
        ({"type": ["LEFT", "MID"]}, "'type'.*got 2"),
        ({"patterns": [[0, 1]]}, "rows of 3 numbers"),
        ({"patterns": [[1, 1, 1]]}, "with a 0"),
        ({"patterns": [[0, 1, 1], [0, 0, 1]]}, "at most 50.0%"),
    ],
)
def test_ampute_refuses_inconsistent_patterns(r_args, message):
    with pytest.raises(ParameterError, match=message):
        pbi.ampute(make_correlated_table(20, 3), "mice_mar", 0.6, r_args=r_args)
