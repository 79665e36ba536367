"""Data on which the unmodified R packages leave missing values, impute noise, crash or hang."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells, to_cells

import pybridge_impute as pbi
from pybridge_impute.data.table import Column, Table
from pybridge_impute.errors import DataError, ImputationWarning, LimitError, ParameterError
from pybridge_impute.imputers.mice.repairs.collinear import _find_constant_columns

BASE = make_correlated_table(200, 3, correlation=0.9).set_axis(["y", "a", "b"], axis=1)
NOISE = make_correlated_table(200, 3, correlation=0, seed=1).set_axis(["y", "a", "b"], axis=1)
WIDE = make_correlated_table(32, 42, correlation=0.96)
ROW = np.arange(200)


def mask_columns(truth, *columns):
    return truth, mask_cells(truth, 0.2, columns=columns or None)


def make_correlated_pair(correlation):
    return NOISE.assign(a=correlation * NOISE.y + np.sqrt(1 - correlation**2) * NOISE.a)


def mask_jointly(truth):
    return truth, truth.mask(np.outer(ROW % 5 == 0, truth.columns.isin(["y", "a"])))


def make_factor_table(count, rows=600):
    x = np.random.default_rng(0).normal(size=rows)
    return pd.DataFrame({"y": pd.qcut(x, count, labels=False).astype(str), "x": x})


def run_impute(data, method, /, **parameters):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        imp = pbi.impute(data, method, random_state=1, **parameters)
    assert [w.category for w in caught] in ([], [ImputationWarning])
    return imp


GROUPS = pd.DataFrame({"g": np.repeat(list("abc"), 20), "y": np.repeat([1.0, 2, 100], 20)})
DATES = pd.date_range("2020-01-01", periods=200)
LABELS = np.where(BASE.a > 0, "high", "low")

# On BASE a random draw correlates about 0.8 with the truth and a prediction 0.9; noise, under 0.4.
DRAW, PREDICTION = 0.55, 0.8

# id: (truth and data, method, parameters, minimum correlation of y with the truth, word in notes)
ACCURACY_CASES = {
    "mice-text": (mask_columns(BASE[["y"]].assign(g=LABELS)), "mice", {}, 0.3, ""),
    "mice-tiny": (mask_columns(BASE * 1e-8, "y"), "mice", {}, DRAW, "rescaled"),
    "mice-collinear": (
        mask_columns(NOISE.assign(a=2 * NOISE.y + 1), "y"),
        "mice",
        {},
        0.95,
        "collinear",
    ),
    "mice-negative": (mask_columns(NOISE.assign(a=-NOISE.y), "y"), "mice", {}, 0.95, "collinear"),
    "mice-together": (
        mask_jointly(BASE.assign(a=2 * BASE.y)),
        "mice",
        {},
        DRAW,
        "'a' from 'y'",
    ),
    "mice-twin": (
        mask_columns(NOISE.assign(a=2 * NOISE.y + 1), "y"),
        "mice",
        {"r_args": {"remove.collinear": False}},
        0.95,
        "best predictor",
    ),
    "mice-small-target": (
        mask_columns(BASE.assign(y=BASE.y * 0.005), "y"),
        "mice",
        {},
        DRAW,
        "rescaled",
    ),
    "mice-small-predictor": (
        mask_columns(BASE * [1, 1e-3, 1e-3], "y"),
        "mice",
        {},
        DRAW,
        "rescaled",
    ),
    "mice-near-perfect": (
        mask_columns(make_correlated_pair(0.995), "y"),
        "mice",
        {},
        0.95,
        "best predictor",
    ),
    "mice-dummy": (mask_columns(GROUPS, "y"), "mice", {}, 0.999, "best predictor"),
    "mice-large": (mask_columns(BASE * [1, 1e9, 1], "y"), "mice", {}, DRAW, "rescaled"),
    "mice-timestamps": (
        mask_columns(BASE * [1, 1e3, 0] + [0, 1.7e9, 0], "y"),
        "mice",
        {},
        DRAW,
        "rescaled",
    ),
    "mice-blocked": (mask_columns(BASE), "mice", {"method": {"a": ""}}, DRAW, "inside the model"),
    "mice-dates": (mask_columns(BASE.assign(d=DATES), "y", "d"), "mice", {}, DRAW, "dates"),
    "mice-identifier": (
        mask_columns(BASE.assign(id=pd.Categorical(ROW.astype(str))), "y"),
        "mice",
        {},
        DRAW,
        "identifiers",
    ),
    "mice-names": (mask_columns(BASE.set_axis(["y", "`", "."], axis=1), "y"), "mice", {}, DRAW, ""),
    "knn-text": (mask_columns(GROUPS, "y"), "vim_knn", {}, 0.999, ""),
    "knn-one-level": (
        mask_columns(BASE.assign(o=pd.Categorical(["x"] * 200, ordered=True)), "y"),
        "vim_knn",
        {},
        PREDICTION,
        "one ordered level",
    ),
    "knn-dates": (mask_columns(BASE.assign(d=DATES), "y", "d"), "vim_knn", {}, PREDICTION, "dates"),
    "knn-outlier": (
        mask_columns(make_correlated_pair(0.995).assign(a=lambda t: t.a.mask(ROW == 0, 8765)), "y"),
        "vim_knn",
        {"method_stand": "iqr"},
        PREDICTION,
        "",
    ),
    "knn-empty": (mask_columns(BASE.assign(e=np.nan), "y"), "vim_knn", {}, PREDICTION, "empty"),
    "knn-names": (
        mask_columns(BASE.assign(j=BASE.a, variable=BASE.a, data=BASE.b, y_imp=BASE.b), "y"),
        "vim_knn",
        {},
        PREDICTION,
        "",
    ),
    "knn-weights": (
        mask_columns(BASE, "y"),
        "vim_knn",
        {"weight_dist": True},
        PREDICTION,
        "weighted mean",
    ),
    "knn-ordered": (
        mask_columns(BASE.assign(o=pd.cut(BASE.a, [-9, 0, 8, 9])), "y"),
        "vim_knn",
        {},
        PREDICTION,
        "",
    ),
    "forest-empty": (
        mask_columns(BASE.assign(e=np.nan), "y"),
        "missforest",
        {},
        PREDICTION,
        "empty",
    ),
    "forest-types": (
        mask_columns(BASE.assign(t=LABELS, f=pd.array(BASE.b > 0, "boolean"), d=DATES)),
        "missforest",
        {},
        PREDICTION,
        "dates",
    ),
    **{
        f"forest-{backend}-units": (
            mask_columns(BASE * [1e-9, 1e-12, 1e12], "y"),
            "missforest",
            {"backend": backend},
            PREDICTION,
            "",
        )
        for backend in ("ranger", "randomForest")
    },
    "forest-NAs-level": (
        mask_columns(BASE.assign(g=np.where(BASE.a > 1, "x", "NA's")), "y", "g"),
        "missforest",
        {"ntree": 20},
        PREDICTION,
        "",
    ),
    "forest-empty-level": (
        mask_columns(BASE.assign(g=np.where(BASE.a > 0, "x", "")), "y", "g"),
        "missforest",
        {"ntree": 20, "backend": "randomForest"},
        PREDICTION,
        "",
    ),
}


@cache
def impute_accuracy_case(case, engine):
    (_, data), method, parameters, _, _ = ACCURACY_CASES[case]
    return run_impute(data, method, engine=engine, **parameters)


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("case", ACCURACY_CASES)
def test_impute_is_accurate_after_repair(case, engine):
    (truth, data), _, _, min_correlation, word = ACCURACY_CASES[case]
    imp = impute_accuracy_case(case, engine)
    is_masked = data["y"].isna()
    for table in imp:
        assert np.corrcoef(table["y"][is_masked], truth["y"][is_masked])[0, 1] > min_correlation
        pd.testing.assert_frame_equal(table.mask(data.isna()), data)
    assert word in " ".join(imp.notes)


@pytest.mark.parametrize("case", [case for case in ACCURACY_CASES if not case.startswith("forest")])
def test_engines_report_same_repairs(case):
    r, python = (impute_accuracy_case(case, engine) for engine in ("r", "python"))
    assert [n for n in r.notes if "logged" not in n] == [
        n for n in python.notes if "logged" not in n
    ]


SINGLE_OBSERVATION = pd.Series([7.0] + [np.nan] * 199)
TWO_OBSERVATIONS = BASE.y.mask(ROW > 1)

# id: (data, method, parameters, word in notes)
COMPLETENESS_CASES = {
    "mice-constant": (mask_cells(BASE.assign(c=0.1)), "mice", {}, "one value"),
    "mice-one-value": (mask_cells(BASE).assign(c=SINGLE_OBSERVATION), "mice", {}, "one value"),
    "mice-all-constant": (mask_cells(BASE * 0), "mice", {}, "one value"),
    "mice-one-category": (
        mask_cells(BASE.assign(g="x")),
        "mice",
        {"categorical": ["g"]},
        "one value",
    ),
    "mice-two-values": (BASE.assign(y=TWO_OBSERVATIONS), "mice", {}, "collinear"),
    "mice-wide": (
        mask_cells(make_correlated_table(32, 42, correlation=0.998), 0.2),
        "mice",
        {},
        "collinear",
    ),
    "mice-logical": (mask_cells(make_mixed_table(80)[["weight", "smoker"]]), "mice", {}, ""),
    "mice-levels": (mask_cells(make_factor_table(60), columns=["y"]), "mice", {"m": 1}, "pmm"),
    "mice-weights": (
        mask_cells(
            make_factor_table(40).assign(g=(np.arange(600) % 45).astype(str)), columns=["y"]
        ),
        "mice",
        {"m": 1, "maxit": 1},
        "pmm",
    ),
    "knn-empty-row": (BASE.mask(np.outer(ROW == 0, [1, 1, 1]) > 0), "vim_knn", {}, "no value"),
    "knn-outlier": (
        mask_cells(BASE.assign(a=(BASE.a > 0).mask(ROW == 0, 8765).astype(float)), columns=["y"]),
        "vim_knn",
        {},
        "outlier",
    ),
    "forest-zeros": (mask_cells(pd.DataFrame({"z": 0.0, "g": LABELS})), "missforest", {}, ""),
    "forest-few-rows": (BASE.assign(y=BASE.y.mask(ROW > 6)), "missforest", {}, "randomForest"),
    "forest-constant": (mask_cells(BASE.assign(c=0.1)), "missforest", {"ntree": 10}, ""),
}


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("case", COMPLETENESS_CASES)
def test_impute_leaves_no_missing_value(case, engine):
    data, method, parameters, word = COMPLETENESS_CASES[case]
    imp = run_impute(data, method, engine=engine, **parameters)
    for table in imp:
        assert table.notna().all(axis=None)
        assert (table.nunique()[data.nunique() == 1] == 1).all()
        pd.testing.assert_frame_equal(table.mask(data.isna()), data)
    assert word in " ".join(imp.notes)


INCOMPLETE = mask_cells(BASE)
INFINITE = INCOMPLETE.assign(a=BASE.a.mask(ROW == 0, np.inf))
RANDOM_FOREST = {"backend": "randomForest"}

# id: (data, method, parameters, error, pattern)
ERROR_CASES = {
    **{
        f"inf-{m}": (INFINITE, m, {}, DataError, "Infinite.*'a'")
        for m in ("mice", "vim_knn", "missforest")
    },
    "mice-chosen": (
        mask_cells(make_factor_table(60)),
        "mice",
        {"method": {"y": "polyreg"}},
        DataError,
        "'y'.*pmm",
    ),
    "mice-misspelt": (INCOMPLETE, "mice", {"max_iter": 50}, ParameterError, "mean 'maxit'"),
    "mice-r-args": (INCOMPLETE, "mice", {"r_args": {"rigde": 1}}, ParameterError, "mean 'ridge'"),
    "mice-method": (INCOMPLETE, "mice", {"method": "pmmm"}, ParameterError, "mean 'pmm'"),
    "mice-column": (INCOMPLETE, "mice", {"method": {"Y": "pmm"}}, ParameterError, "mean 'y'"),
    "mice-large-seed": (INCOMPLETE, "mice", {"random_state": 2**31}, ParameterError, "seed"),
    "mice-fraction": (INCOMPLETE, "mice", {"random_state": 1.9}, ParameterError, "seed"),
    "knn-one-column": (INCOMPLETE[["y"]], "vim_knn", {}, DataError, "'y' is the only"),
    "mice-wrong-type": (
        mask_cells(GROUPS),
        "mice",
        {"method": "norm"},
        DataError,
        "'g'.*polyreg",
    ),
    "mice-code": (
        INCOMPLETE,
        "mice",
        {"method": {"y": "~ system('ls')"}},
        ParameterError,
        "system",
    ),
    "mice-python-lacks": (
        INCOMPLETE,
        "mice",
        {"method": "ri", "engine": "python"},
        ParameterError,
        'engine="r"',
    ),
    "knn-zero": (INCOMPLETE, "vim_knn", {"k": 0}, ParameterError, "k must"),
    "knn-donors": (
        BASE.assign(y=TWO_OBSERVATIONS),
        "vim_knn",
        {},
        DataError,
        "2 donors.*'y'.*Lower k",
    ),
    "knn-memory": (
        mask_cells(make_correlated_table(100_000, 2), 0.2),
        "vim_knn",
        {},
        LimitError,
        r'12\.\d GB.*engine="python"',
    ),
    "forest-hang": (
        mask_cells(GROUPS.assign(y=1.0), columns=["g"]),
        "missforest",
        RANDOM_FOREST,
        DataError,
        "'g'.*ranger",
    ),
    "forest-levels": (
        mask_cells(make_factor_table(60)),
        "missforest",
        RANDOM_FOREST,
        DataError,
        "53.*'y'.*ranger",
    ),
    "forest-mtry": (INCOMPLETE, "missforest", {"mtry": 3}, ParameterError, "mtry.*1 to 2"),
    "forest-maxiter": (INCOMPLETE, "missforest", {"maxiter": 0}, ParameterError, "maxiter"),
    "numbers-as-text": (
        INCOMPLETE.round(1).astype(object).fillna("?").astype(str),
        "mean",
        {},
        DataError,
        "'y'.*read_table",
    ),
    "too-many-columns": (np.zeros((1, 10_001)), "mean", {}, LimitError, "10,000 columns"),
}


@pytest.mark.parametrize("case", ERROR_CASES)
def test_impute_error_names_cause(case):
    data, method, parameters, error, pattern = ERROR_CASES[case]
    with pytest.raises(error, match=pattern):
        pbi.impute(data, method, **parameters)


@pytest.mark.parametrize("rows", [0, 1], ids=["none", "one"])
def test_mice_returns_too_short_table_unchanged(rows):
    data = BASE.assign(y=np.nan).head(rows)
    pd.testing.assert_frame_equal(run_impute(data, "mice").complete(), data)


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("seed", range(3))
def test_mice_beats_mean_on_wide_data(engine, seed):
    truth = make_correlated_table(32, 42, correlation=0.96, seed=seed)
    data = mask_cells(truth, 0.2, seed=seed)
    mice, mean = run_impute(data, "mice", m=1, engine=engine), run_impute(data, "mean")
    error = [((imp.complete() - truth) ** 2).sum().sum() for imp in (mice, mean)]
    assert error[0] < error[1] / 2
    assert "too many predictors" in " ".join(mice.notes)


def test_mice_is_scale_invariant():
    expected = run_impute(INCOMPLETE, "mice").complete()
    for factors in ([2.0**-20, 1, 1], [1, 2.0**40, 2.0**-30]):
        pd.testing.assert_frame_equal(
            run_impute(INCOMPLETE * factors, "mice").complete(), expected * factors
        )


@pytest.mark.parametrize("engine", ["r", "python"])
def test_impute_is_reproducible_and_depends_on_column_order(engine):
    data = mask_cells(make_mixed_table(60))
    for method in (pbi.Mice(m=1, engine=engine), pbi.VimKNN(engine=engine)):
        first, second = (run_impute(data, method).complete() for _ in range(2))
        reversed_columns = run_impute(data.iloc[:, ::-1], method).complete()
        assert first.equals(second)
        assert not first.equals(reversed_columns[data.columns])


def test_r_round_trip_is_exact_and_provenance_records_blas():
    values = np.nextafter(BASE.to_numpy(), np.inf)
    assert pbi.run_r("x", x=values).tobytes() == values.tobytes()
    assert "blas" in run_impute(INCOMPLETE, "mice", m=1).provenance["blas"].lower()


@pytest.mark.parametrize("engine", ["r", "python"])
def test_impute_keeps_fractions_in_integer_column(engine):
    data = pd.DataFrame({"x": [1.0, 2, 3, 9], "y": pd.array([1, 2, None, 9], "Int64")})
    repaired = run_impute(data, "vim_knn", k=2, engine=engine)
    assert repaired.complete()["y"].tolist() == [1, 2, 1.5, 9]
    assert "returned as floats" in repaired.notes[0]
    assert run_impute(data, "vim_knn", k=2, engine=engine, verbatim=True).complete()["y"][2] == 1
    assert run_impute(data, "missforest", engine=engine).complete()["y"].dtype == float


@pytest.mark.parametrize("engine", ["r", "python"])
def test_missforest_records_oob_error_and_backend(engine):
    data = mask_cells(BASE.assign(g=LABELS), columns=["y", "g"]).assign(big=10_000 + NOISE.a)
    imp = run_impute(data, "missforest", engine=engine, ntree=30)
    assert list(imp.oob_error.index) == ["y", "g"]
    assert 0.25 < imp.oob_error.loc["y", "nrmse"] < 0.6
    assert imp.oob_error.loc["g", "pfc"] < 0.1
    assert imp.provenance["parameters"]["backend"] == "ranger"


VERBATIM = ["mice-tiny", "mice-collinear", "mice-small-target", "mice-near-perfect", "mice-blocked"]


@pytest.fixture(scope="module")
def r_results():
    return evaluate_rscript(
        """result <- Map(function(d, case) {
          method <- mice::make.method(d)
          if (case == "mice-blocked") method["a"] <- ""
          d$keep <- seq_len(nrow(d)) %% 7
          mice::complete(mice::mice(d, m = 1, seed = 1, method = c(method, keep = "")))
        }, tables, names(tables))""",
        tables={case: ACCURACY_CASES[case][0][1] for case in VERBATIM},
    )


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("case", VERBATIM)
def test_verbatim_matches_r_and_reports_problems(case, engine, r_results):
    (_, data), _, parameters, _, _ = ACCURACY_CASES[case]
    data = data.assign(keep=(ROW + 1) % 7)
    imp = run_impute(data, "mice", m=1, verbatim=True, engine=engine, **parameters)
    assert to_cells(imp.complete()) == r_results[case]
    assert "verbatim=True" in " ".join(imp.notes)


def test_mice_does_not_extrapolate_along_record_number():
    rng = np.random.default_rng(0)
    ids = np.arange(400)
    table = pd.DataFrame({"id": ids, "z": rng.normal(size=400)})
    table["x"] = 10 + table.z + rng.normal(size=400) + 2.0 * (ids < 100)
    table["x"] = table.x.mask(ids >= 300)
    options = {"engine": "python", "random_state": 1}
    imputation = pbi.impute(table, "mice", **options)
    assert "record_number" in [note.code for note in imputation.notes]
    assert imputation.imputed("x").mean(axis=None) == pytest.approx(table.x.mean(), abs=0.3)
    requested = pbi.impute(table, "mice", analysis="x ~ z + id", **options)
    assert requested.predictor_matrix.loc["x", "id"] == 1


@given(st.integers(2, 400), st.floats(-9, -3), st.sampled_from([0, 1, 1e6]), st.booleans())
def test_find_constant_columns_follows_variance(row_count, exponent, offset, has_one_outlier):
    rng = np.random.default_rng(row_count)
    deviations = np.eye(row_count, 1) if has_one_outlier else rng.normal(size=(row_count, 1))
    frame = pd.DataFrame(offset + deviations * 10**exponent * np.geomspace(0.1, 10, 9))
    frame = frame.mask(rng.random(frame.shape) < 0.2)
    table = Table(frame.to_numpy(), tuple(Column(j, j, "numeric") for j in frame))
    expected = ~(frame.var() >= 1000 * np.finfo(float).eps)
    assert _find_constant_columns(table) == frame.columns[expected].tolist()
