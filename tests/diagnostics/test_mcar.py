import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.diagnostics import covariate_test, little
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError

AIR_STATISTIC = 35.1061288689702


@pytest.fixture(scope="module")
def air():
    return pbi.load_dataset("airquality")


def test_mcar_test_matches_published_naniar_result(air):
    result = pbi.mcar_test(air)
    assert result.statistic == pytest.approx(AIR_STATISTIC, rel=1e-12)
    assert result.p_value == pytest.approx(0.00141778113856683, rel=1e-10)
    assert (result.df, result.patterns, result.notes) == (14, 4, [])
    assert json.loads(json.dumps(result.provenance))["engine"] == "python"


def test_mcar_test_matches_naniar():
    blank_row = mask_cells(make_correlated_table(200, 4), 0.3)
    blank_row.iloc[0] = np.nan
    tables = [
        pbi.load_dataset("mice::nhanes"),
        pbi.load_dataset("survival::lung"),
        mask_cells(make_mixed_table(300).drop(columns="region"), 0.1),
        blank_row,
    ]
    expected = evaluate_rscript("result <- lapply(tables, naniar::mcar_test)", tables=tables)
    for data, r in zip(tables, expected, strict=True):
        result = pbi.mcar_test(data)
        assert result.statistic == pytest.approx(r["statistic"][0], rel=1e-8)
        assert [result.df, result.patterns] == r["df"] + r["missing.patterns"]


@pytest.mark.parametrize("columns", [35, 70])
def test_mcar_test_detects_mar_in_wide_tables(columns):
    complete = make_correlated_table(3000, columns)
    random = mask_cells(complete, 0.01)
    assert pbi.mcar_test(random).p_value > 0.01
    assert pbi.mcar_test(random.assign(x1=random.x1.mask(complete.x0 > 0))).p_value < 1e-6


def test_mcar_test_p_values_are_uniform_under_mcar():
    tables = (
        mask_cells(make_correlated_table(400, 4, seed=seed), 0.1, seed=seed) for seed in range(200)
    )
    assert stats.kstest([pbi.mcar_test(data).p_value for data in tables], "uniform").pvalue > 0.01


HEAVY_TAILS = {
    "skewed": lambda rng: rng.lognormal(size=(300, 6)),
    "rare": lambda rng: 1.0 * (rng.random((300, 6)) < 0.05),
}


@pytest.mark.simulation
@pytest.mark.parametrize("kind", HEAVY_TAILS)
def test_mcar_test_keeps_level_with_heavy_tails(kind):
    tests = [
        pbi.mcar_test(mask_cells(pd.DataFrame(HEAVY_TAILS[kind](rng)), 0.1, seed=seed))
        for seed, rng in enumerate(np.random.default_rng(0).spawn(200))
    ]
    # The limits are those of 200 tables at a true 5%.
    assert 0.02 <= np.mean([test.p_value < 0.05 for test in tests]) <= 0.085
    assert np.mean([stats.chi2.sf(test.statistic, test.df) < 0.05 for test in tests]) > 0.12


@pytest.mark.parametrize("kind", HEAVY_TAILS)
def test_permutation_test_has_power_and_is_deterministic(kind):
    complete = pd.DataFrame(HEAVY_TAILS[kind](np.random.default_rng(0)))
    data = mask_cells(complete, 0.1)
    data[1] = data[1].mask(complete[0] > complete[0].quantile(0.8))
    test = pbi.mcar_test(data)
    assert test.reference == "permutation"
    assert test.p_value == pbi.mcar_test(data).p_value < 0.01
    with pytest.warns(ImputationWarning, match="unreliable"):
        verbatim_result = pbi.mcar_test(data, verbatim=True)
    assert verbatim_result.p_value == stats.chi2.sf(test.statistic, test.df)


@given(st.permutations(range(6)), st.integers(-150, 150), st.integers(0, 99))
def test_mcar_test_is_invariant_to_order_and_units(air, order, power, seed):
    data = air.assign(Wind=air.Wind * 10.0**power).iloc[:, order].sample(frac=1, random_state=seed)
    data.columns = ["miss_pattern"] * 6
    assert pbi.mcar_test(data).statistic == pytest.approx(AIR_STATISTIC)


@pytest.mark.parametrize(
    "extra",
    [
        lambda d: np.nan,
        lambda d: 3,
        lambda d: d.Month.map(str),
        lambda d: 2 * d.Temp + 1,
        lambda d: d.Ozone * 1.0,
        lambda d: (d.Wind / 3).round(6),
        lambda d: d.Ozone + d.Wind / 100 - d["Solar.R"],
    ],
)
def test_mcar_test_excludes_redundant_column(air, extra):
    result = pbi.mcar_test(air.assign(extra=extra))
    assert (result.statistic, result.df) == (pytest.approx(AIR_STATISTIC), 14)
    assert "'extra'" in result.notes[0]


def test_mcar_test_uses_missingness_of_text_columns():
    data = make_mixed_table(300)
    result = pbi.mcar_test(data.assign(region=data.region.mask(data.weight > 75)))
    assert (result.df, result.patterns) == (6, 2)
    assert result.p_value < 1e-10


def test_mcar_test_excludes_only_exactly_collinear_columns(shared_file):
    data = pd.read_csv(shared_file("risk_factors_cervical_cancer.csv"), na_values="?")
    (note,) = [note for note in pbi.mcar_test(data).notes if "determine" in note]
    assert "STDs" in note
    assert "'Dx" not in note


def test_mcar_test_accepts_high_correlations():
    data = mask_cells(make_correlated_table(1000, 12, correlation=0.9995), 0.1)
    assert 0.01 < pbi.mcar_test(data).p_value < 0.99


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_correlated_table(20, 3), "no missing values"),
        (make_correlated_table(20, 3).assign(x0=np.nan), "same columns"),
        (mask_cells(make_correlated_table(20, 1), 0.3), "nothing to test"),
        (mask_cells(make_correlated_table(20, 25)), "cannot estimate"),
        (mask_cells(make_correlated_table(32, 20), 0.2), "cannot estimate"),
        (mask_cells(make_correlated_table(20, 3)).assign(x1=np.inf), "'x1' holds infinity"),
        (mask_cells(make_mixed_table(30)[["region"]]), "needs a column of numbers"),
    ],
)
def test_mcar_test_rejects_untestable_data(data, message):
    with pytest.raises(DataError, match=message):
        pbi.mcar_test(data)


def test_mcar_test_warns_of_zero_power():
    with pytest.warns(ImputationWarning, match="could not reject"):
        pbi.mcar_test(mask_cells(make_correlated_table(600, 35), 0.2))


COVARIATE = """
missing <- is.na(data[c("Ozone", "Solar.R")])
ranks <- apply(missing, 2, function(r) kruskal.test(data$Temp, r)$p.value)
set.seed(1)
result <- list(
  ranks = ranks, holm = p.adjust(ranks, "holm"),
  ozone = chisq.test(missing[, 1], data$Month)[c("statistic", "p.value")],
  solar = chisq.test(missing[, 2], data$Month, simulate.p.value = TRUE, B = 1e5)$p.value
)
"""


def test_covariate_test_matches_r(air):
    r = evaluate_rscript(COVARIATE, data=air)
    by_temp = covariate_test(air, "Temp")
    assert by_temp.index.tolist() == ["Ozone", "Solar.R"]
    np.testing.assert_allclose(by_temp[["p_value", "p_adjusted"]].T, [r["ranks"], r["holm"]])
    by_month = covariate_test(air, air.Month.map(str))
    assert by_month.test.tolist() == ["Pearson", "Pearson, simulated"]
    assert by_month.statistic["Ozone"] == pytest.approx(r["ozone"]["statistic"][0])
    assert by_month.p_value["Ozone"] == pytest.approx(r["ozone"]["p.value"][0])
    assert by_month.p_value["Solar.R"] == pytest.approx(r["solar"][0], abs=0.005)


def test_covariate_test_simulates_p_value_for_rare_values():
    data = pd.DataFrame({"flag": [1] * 15 + [0] * 285, "x": 1.0})
    data.loc[[0, 100, 200], "x"] = np.nan
    test = covariate_test(data, "flag").loc["x"]
    assert stats.chi2.sf(test.statistic, 1) < 0.05
    assert test.p_value == pytest.approx(stats.hypergeom.sf(0, 300, 15, 3), abs=0.01)


def test_covariate_test_drops_rows_with_missing_covariate(air):
    tests = covariate_test(air.assign(twin=air.Ozone, empty=np.nan), "Ozone")
    assert tests.n_miss.to_dict() == {"Solar.R": 5, "twin": 0, "empty": 116}
    assert tests.test.tolist() == ["Kruskal-Wallis", "none", "none"]
    assert tests.p_adjusted["Solar.R"] == tests.p_value["Solar.R"]
    assert covariate_test(air.dropna(), "Temp").empty


def test_covariate_test_rejects_invalid_covariate(air):
    with pytest.raises(ParameterError, match="Did you mean 'Temp'"):
        covariate_test(air, "temp")
    with pytest.raises(DataError, match="index"):
        covariate_test(air, air.Temp[::-1])
    with pytest.raises(DataError, match="does not vary"):
        covariate_test(air.assign(one=1), "one")


def test_run_mcar_test_stops_at_its_iteration_limit(monkeypatch):
    air = pbi.load_dataset("airquality")
    monkeypatch.setattr(little, "_MIN_ITERATION_LIMIT", 2)
    with pytest.raises(little.IterationLimitError, match="after 3 iterations"):
        little.run_mcar_test(air, max_seconds=0)
    assert little.run_mcar_test(air, max_seconds=1).statistic == pbi.mcar_test(air).statistic
