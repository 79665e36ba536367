"""Imputations from completed tables, and their derived columns, filters and joins."""

import numpy as np
import pandas as pd
import pytest
from data.test_conversion import draw_table
from hypothesis import given
from pandas.testing import assert_frame_equal
from support import evaluate_rscript, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute import Imputation
from pybridge_impute.core.operations.completed_columns import find_differing_rows
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

DATA = mask_cells(make_mixed_table(60), columns=["weight", "visits", "smoker", "sex", "stage"])


def run_mice(data=DATA, seed=1, m=3, **parameters):
    return pbi.impute(data, "mice", m=m, maxit=2, random_state=seed, **parameters)


@pytest.fixture(scope="module")
def imp():
    return run_mice()


def assert_tables(imputation, expected, **options):
    for table, other in zip(imputation, expected, strict=True):
        assert_frame_equal(table, other, **options)


def pool_estimates(imputation, formula="weight ~ height + sex + stage"):
    return pbi.pool(pbi.with_(imputation, formula))[["estimate", "std_error"]].to_numpy()


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@given(draw_table())
def test_from_tables_round_trips_any_dtype(case):
    original = pbi.impute(case[0], "mode")
    rebuilt = Imputation.from_tables(original.data, list(original))
    assert_tables(rebuilt, original, check_exact=True)
    assert_frame_equal(rebuilt.where, original.where)


def test_from_tables_pools_and_plots_like_original(imp):
    shuffled = [table.sample(frac=1, random_state=0).iloc[:, ::-1] for table in imp]
    rebuilt = Imputation.from_tables(DATA, shuffled)
    assert_tables(rebuilt, imp)
    assert rebuilt.notes == []
    np.testing.assert_array_equal(pool_estimates(rebuilt), pool_estimates(imp))
    assert "<svg" in pbi.plots.strip(rebuilt, "weight").render("svg").decode()
    assert (
        "from_tables"
        in pbi.Report("Imported", "It came from elsewhere.").provenance(rebuilt.provenance).html()
    )
    with pytest.raises(ParameterError, match="to_rds"):
        rebuilt.to_r_script("unused")


def test_from_tables_tolerates_reset_index_and_rounding():
    data = pd.DataFrame({"x": [1 / 3, None, 3], "code": pd.Categorical([1, 2, None])}, [2, 0, 1])
    completed = pd.DataFrame({"x": [0.333333333333333, 2, 3], "code": ["1", "2", "1"]})
    assert_frame_equal(
        Imputation.from_tables(data, [completed]).complete(), data.fillna({"x": 2, "code": 1})
    )


def test_from_tables_accepts_dates_and_new_labels():
    days = pd.to_datetime(["2020-01-01", None, "2020-01-09"])
    data = pd.DataFrame({"day": days, "word": ["b", None, "b"]})
    completed = [data.fillna({"day": days[k], "word": w}) for k, w in ((0, "a"), (2, "c"))]
    assert_tables(Imputation.from_tables(data, completed), completed)


@pytest.mark.parametrize(
    ("corrupt", "pattern"),
    [
        (lambda t: t.assign(height=t.height + 1e-9), r"table 2 .* 60 observed values of 'height'"),
        (lambda t: t.iloc[::-1].reset_index(drop=True), "order of the rows"),
        (lambda t: t.iloc[1:], "shape"),
        (lambda t: t.drop(columns="sex"), "lacks 'sex'"),
        (lambda t: t.assign(bmi=1), "'bmi'.*assign"),
        (lambda t: t.assign(weight=DATA.weight), "'weight' has a value in some imputations"),
        (lambda t: t.assign(weight=DATA.weight.fillna(np.inf)), "'weight'.*inf"),
        (lambda t: t.assign(stage=DATA.stage.astype(object).fillna("?")), r"'stage'.*'\?'"),
    ],
)
def test_from_tables_rejects_inconsistent_tables(imp, corrupt, pattern):
    with pytest.raises(DataError, match=pattern):
        Imputation.from_tables(DATA, [imp.complete(0), corrupt(imp.complete(1))])


def test_from_tables_warns_of_identical_tables(imp):
    with pytest.warns(ImputationWarning, match="too narrow"):
        Imputation.from_tables(DATA, [imp.complete()] * 2)


def test_from_long_reads_r_table_in_any_order(imp):
    long = pbi.run_r("mice::complete(imp, 'long', include = TRUE)", imp=imp)
    rebuilt = Imputation.from_long(long.sample(frac=1, random_state=0).sort_values(".id"))
    assert_frame_equal(rebuilt.where, imp.where)
    np.testing.assert_allclose(pool_estimates(rebuilt), pool_estimates(imp))
    with pytest.raises(DataError, match=r"observed values of 'heavy'.*assign"):
        Imputation.from_long(long.assign(heavy=long.weight > 70))
    with pytest.raises(DataError, match="same rows"):
        Imputation.from_long(long[:-1])
    with pytest.raises(DataError, match=r"no column '\.imp'"):
        Imputation.from_long(DATA)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx", ".rds"])
def test_load_reads_stacked_files(suffix, tmp_path):
    data = DATA.set_axis(pd.Index([f"p{i}" for i in range(60)], name="patient"))
    imp, path = run_mice(data), tmp_path / f"stacked{suffix}"
    pbi.write_table(imp, path)
    exact, inferred = pbi.load(path, data=data), pbi.load(path)
    assert_tables(exact, imp)
    assert_frame_equal(exact.where, imp.where)
    assert "give the original table" in inferred.notes[0]
    np.testing.assert_allclose(
        *(pool_estimates(x, "weight ~ height + sex") for x in (inferred, imp))
    )


def test_load_detects_format_despite_ambiguous_magic_bytes(imp, tmp_path):
    (tmp_path / "stacked.csv").write_text("x^2,.imp\n1,1\n4,1\n1,2\n9,2\n")
    assert pbi.load(tmp_path / "stacked.csv").imputed("x^2").to_numpy().tolist() == [[4, 9]]
    imp.save(tmp_path / "imp.zip")
    assert_tables(pbi.load(tmp_path / "imp.zip"), imp)


def test_complete_error_suggests_long(imp):
    assert_tables(Imputation.from_long(imp.long(), DATA), imp)
    with pytest.raises(ParameterError, match=r"\.long\(\)"):
        imp.complete("long")


DERIVED = {
    "bmi": lambda d: d.weight / (d.height / 100) ** 2,
    "heavy": lambda d: d.weight >= d.weight.max(),
    "band": lambda d: pd.cut(d.weight, [0, 70, 200]),
    "label": lambda d: np.where(d.weight > 70, "high", "low"),
    "third": lambda d: pd.qcut(d.height, 3, labels=False),
    "centred": lambda d: d.weight - d.weight.mean(),
    "site": "A",
    "height": lambda d: d.height / 100,
}


def test_assign_evaluates_each_table(imp):
    derived = imp.assign(**DERIVED)
    assert_tables(derived, [table.assign(**DERIVED) for table in imp], check_dtype=False)
    # Where the weight is missing, 'heavy' is not observed, even if all imputations agree.
    for name in ("bmi", "heavy", "band", "label"):
        assert derived.data[name].isna().tolist() == DATA.weight.isna().tolist()
    assert derived.where[["third", "site", "height", "centred"]].sum().tolist() == [0, 0, 0, 60]
    assert (derived.state, imp.data.shape) == ({}, DATA.shape)


def test_assign_and_filter_pool_as_in_r(imp):
    changed = imp.assign(**DERIVED).filter(lambda d: d.region != "west")
    expected = evaluate_rscript(
        """fits <- lapply(tables, function(d) {
          d$bmi <- d$weight / (d$height / 100)^2; d$centred <- d$weight - mean(d$weight)
          lm(bmi ~ centred + region, d, region != "west")
        })
        result <- as.matrix(summary(mice::pool(fits))[c("estimate", "std.error")])""",
        tables=list(imp),
    )
    np.testing.assert_allclose(pool_estimates(changed, "bmi ~ centred + region"), expected)


def test_assign_inherits_source_roles():
    imp = run_mice(not_predictors="height", not_applicable={"visits": {"region": "west"}})
    roles = imp.assign(metres=lambda d: d.height / 100, often=lambda d: d.visits > 5).roles
    assert roles.not_predictors == {1, 7}
    assert roles.not_applicable[8].tolist() == imp.complete().visits.isna().tolist()


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        (lambda d: d.height.where(d.weight > 70), "some imputations and none in others"),
        (lambda d: pd.qcut(d.weight - d.weight.mean(), 3), "labels="),
        ([1, 2], "each of the 60 rows"),
        (pd.Series(1, range(1, 61)), "index"),
    ],
)
def test_assign_rejects_unpoolable_column(imp, value, pattern):
    with pytest.raises(DataError, match=pattern):
        imp.assign(new=value)


def test_filter_selects_rows_of_each_table(imp):
    for condition in (lambda d: d.height > 170, DATA.height > 170, DATA.height.to_numpy() > 170):
        assert_tables(imp.filter(condition), [table[table.height > 170] for table in imp])
    assert len(imp.filter(lambda d: d.weight > 0).data) == 60
    with pytest.raises(DataError, match=r"depends on imputed values.*subset"):
        imp.filter(lambda d: d.weight > 70)
    with pytest.raises(DataError, match="no rows"):
        imp.filter(lambda d: d.height < 0)
    for invalid in ("height > 170", [0, 1] * 30):
        with pytest.raises(ParameterError, match="True or False"):
            imp.filter(invalid)


def test_concat_keeps_all_tables_and_chains(imp):
    other = run_mice(seed=2, m=2)
    joined = Imputation.concat([imp, other])
    assert_tables(joined, [*imp, *other])
    assert (joined.provenance["seed"], joined.state) == ([1, 2], {})
    last = joined.chain_statistics.query("column == 'weight' and iteration == 2")
    assert last["imputation"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(last["mean"], joined.imputed("weight").mean())
    r_result = pbi.run_r("mice::ibind(a, b)", a=imp, b=other)
    assert_frame_equal(joined.chain_statistics, r_result.chain_statistics)
    with pytest.raises(DataError, match="same seed, 2"):
        Imputation.concat([joined, other])


def test_concat_accepts_shared_stream():
    stream = pbi.RStream(1)
    assert Imputation.concat([run_mice(seed=stream, m=1), run_mice(seed=stream, m=1)]).m == 2


def test_concat_rejects_incompatible_imputations(imp):
    for other, pattern in [
        (run_mice(m=2), "same seed, 1"),
        (Imputation.from_tables(DATA, imp), "same values"),
        (run_mice(DATA.assign(height=DATA.height + 1), 2), "different data in 'height'"),
        (run_mice(DATA[1:], 2), "different rows"),
        (run_mice(seed=2, never_impute="sex"), "different cells of 'sex'"),
    ]:
        with pytest.raises(DataError, match=pattern):
            Imputation.concat([imp, other])
    with pytest.warns(ImputationWarning, match="different methods"):
        Imputation.concat([imp, run_mice(seed=2, method="pmm")])


def test_assign_rejects_polars_expression(imp):
    polars = pytest.importorskip("polars")
    with pytest.raises(pbi.errors.ParameterError, match=r"polars expression.*lambda d"):
        imp.assign(double=polars.col("weight") * 2)


def test_filter_counts_rows_with_missing_condition():
    data = pd.DataFrame({"x": [1, None, 3, 4], "y": [1, 2, None, 0]})
    imp = pbi.Imputation.from_tables(data, [data.fillna({"x": x}) for x in (1, 2)])
    for condition in (lambda d: d.y > 0, data.y.astype("Float64") > 0):
        assert "missing value in 1 row" in imp.filter(condition).notes[-1]
    assert "missing" not in imp.filter(lambda d: d.x < 3).notes[-1]


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_find_differing_rows_compares_labels_across_dtypes(dtype):
    left = pd.Series(["a", "b", None, None, "a", "1"], dtype=dtype)
    right = pd.Series(["a", "a", None, "b", None, "1"], dtype="string")
    assert find_differing_rows(left, right).tolist() == [False, True, False, True, True, False]
