"""The verdicts of cross_check, and the assertions built on it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import IterativeImputer, SimpleImputer
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, LimitError, ParameterError
from pybridge_impute.evaluation.crosscheck import check
from pybridge_impute.evaluation.crosscheck.equivalence import (
    NUMBER_FLOOR,
    Thresholds,
    combine_tests,
    compare_parameter_draws,
    run_column_tests,
)
from pybridge_impute.testing import assert_equivalent, assert_identical

TABLE = mask_cells(make_correlated_table(120, 3), 0.4, columns=["x0"]).rename(
    lambda row: f"case {row}"
)
PMM = pbi.Mice(m=1, maxit=1, engine="python")


def create_pmm_imputer(bug=None):
    """Predictive mean matching as another project might write it."""

    def impute(table, random_state):
        rng, y = np.random.default_rng(random_state), table.x0.to_numpy(copy=True)
        x = np.column_stack([np.ones(len(y)), table.x1, table.x2])
        x, is_observed = x[:, :-1] if bug == "a lost predictor" else x, ~np.isnan(y)
        inverse = np.linalg.inv(x[is_observed].T @ x[is_observed])
        fitted = inverse @ x[is_observed].T @ y[is_observed]
        variance = np.sum((y[is_observed] - x[is_observed] @ fitted) ** 2) / rng.chisquare(
            is_observed.sum() - len(fitted)
        )
        drawn = fitted + np.linalg.cholesky(variance * inverse) @ rng.normal(size=len(fitted))
        predictions = x[~is_observed] @ (fitted if bug == "no posterior draw" else drawn)
        nearest = np.argsort(np.abs(predictions[:, None] - x[is_observed] @ fitted), axis=1)
        donors = nearest[np.arange(len(predictions)), rng.integers(5, size=len(predictions))]
        y[~is_observed] = y[is_observed][donors - (bug == "off by one")]
        return table.assign(x0=y)

    return impute


def test_cross_check_reports_equal_cells_as_identical():
    result = pbi.cross_check(TABLE, "mean", SimpleImputer(), random_state=1)
    assert (result.verdict, result.n_seeds, len(result.differences)) == ("identical", 3, 0)
    assert result.columns.loc["x0", ["gaps", "differing"]].tolist() == [TABLE.x0.isna().sum(), 0]


def test_cross_check_reports_independent_pmm_as_equivalent():
    result = assert_equivalent(TABLE, PMM, create_pmm_imputer(), random_state=1)
    assert result.verdict == "equivalent"
    assert (result.tests.allowed_low <= result.tests.low).all()
    assert (result.tests.high <= result.tests.allowed_high).all()
    assert "within 0.25 of the reference's" in result.finding


@pytest.mark.parametrize("bug", ["a lost predictor", "no posterior draw", "off by one"])
def test_cross_check_detects_injected_pmm_bug(bug):
    assert (
        pbi.cross_check(TABLE, PMM, create_pmm_imputer(bug), random_state=1).verdict == "different"
    )


def test_cross_check_reports_reproducible_differences():
    result = pbi.cross_check(TABLE, PMM, "mean", random_state=1)
    assert (result.verdict, result.columns.verdict["x0"]) == ("different", "different")
    assert result.columns.cell_spread_ratio["x0"] < 0.5
    assert len(result.differences) == 10
    for cell in result.differences.itertuples():
        completed = pbi.impute(TABLE, PMM, random_state=cell.seed).complete(cell.imputation)
        assert completed.loc[cell.row, cell.column] == cell.a
        assert cell.b == pytest.approx(TABLE.x0.mean())
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_cross_check_is_inconclusive_with_too_few_seeds():
    assert (
        pbi.cross_check(TABLE, PMM, create_pmm_imputer(), n_seeds=10, random_state=1).verdict
        == "inconclusive"
    )
    with pytest.raises(AssertionError, match="Cross-check: inconclusive"):
        assert_equivalent(TABLE, PMM, create_pmm_imputer(), n_seeds=10)


def test_assertion_message_names_seed_column_and_cells():
    assert assert_identical(TABLE, "median", lambda t: t.fillna(t.median())).verdict == "identical"
    with pytest.raises(AssertionError, match=r"(?s)random_state=0.*differ in 'x0'.*case \d+"):
        assert_equivalent(TABLE, PMM, create_pmm_imputer("off by one"))
    with pytest.raises(AssertionError, match=r"(?s)to be identical \(.*Cross-check: equivalent"):
        assert_identical(TABLE, PMM, create_pmm_imputer(), margin=1)


def test_cross_check_compares_deterministic_methods_by_tolerance():
    def impute_shifted_mean(table):
        return table.fillna(table.mean() + 1e-6)

    assert (
        "neither varies with the seed"
        in pbi.cross_check(TABLE, "mean", impute_shifted_mean).finding
    )
    assert (
        pbi.cross_check(TABLE, "mean", impute_shifted_mean, tolerance=1e-5).verdict == "identical"
    )


def test_cross_check_reports_unfilled_cells_per_column():
    table = mask_cells(TABLE, columns=["x1"])
    result = pbi.cross_check(table, "mean", pbi.make_imputer("mean", never_impute="x1"))
    assert result.columns.verdict.to_dict() == {"x0": "identical", "x1": "different"}


def test_cross_check_compares_category_frequencies():
    table = mask_cells(make_mixed_table(100)[["sex", "region"]], 0.4, columns=["region"])

    def create_sampler(probabilities):
        def impute(incomplete, random_state):
            levels = incomplete.region.cat.categories
            drawn = np.random.default_rng(random_state).choice(
                levels, len(incomplete), p=probabilities
            )
            return incomplete.assign(region=incomplete.region.fillna(pd.Series(drawn)))

        return impute

    observed = table.region.value_counts(normalize=True, sort=False)
    same = pbi.cross_check(table, "hot_deck", create_sampler(observed), margin=0.4, random_state=1)
    skewed = pbi.cross_check(table, "hot_deck", create_sampler([0.8, 0.1, 0.1]), random_state=1)
    assert (same.verdict, skewed.verdict) == ("equivalent", "different")
    assert set(skewed.differences.a) <= set(observed.index)


def test_cross_check_is_reproducible_and_unit_invariant():
    first = pbi.cross_check(TABLE, create_pmm_imputer(), "hot_deck", n_seeds=10)
    seed = first.provenance["seed"]
    again = pbi.cross_check(
        TABLE * 1000, create_pmm_imputer(), "hot_deck", n_seeds=10, random_state=seed
    )
    pd.testing.assert_frame_equal(again.tests, first.tests, atol=1e-6)


def test_cross_check_overrides_imputer_seed():
    a, b = (IterativeImputer(sample_posterior=True, max_iter=1, random_state=s) for s in (1, 2))
    result = pbi.cross_check(TABLE, a, b, random_state=1)
    assert result.verdict == "identical"
    assert "a: Its own seed was replaced by the cross-check's." in result.notes
    assert a.random_state == 1


@pytest.mark.parametrize("change", ["each cell", "all cells", "spread"])
def test_equivalence_test_has_nominal_error_rates_at_margin(change):
    rng, margin, runs, shape = np.random.default_rng(0), 0.25, 300, (160, 1, 30, 1)
    unit = np.hypot(1, NUMBER_FLOOR)
    shift = {"each cell": margin * unit * np.resize([1, -1], (30, 1)), "spread": 0}
    shift["all cells"] = 2 * margin * np.hypot(30**-0.5, NUMBER_FLOOR / 3)
    scale = np.sqrt((unit * (1 + margin)) ** 2 - NUMBER_FLOOR**2) if change == "spread" else 1
    verdicts = []
    for _ in range(runs):
        a, b = rng.normal(size=shape), rng.normal(shift[change], scale, shape)
        verdicts.append(
            combine_tests(t.verdict for t in run_column_tests(a, b, True, Thresholds(margin, 1, 1)))
        )
    # The stated 5% and 1%, and 2.5 standard errors of this simulation.
    assert verdicts.count("equivalent") / runs < 0.082
    assert verdicts.count("different") / runs < 0.025


def test_cross_check_failure_names_imputer_and_seed():
    def fail(table):
        raise KeyError("oops")

    with pytest.raises(DataError, match=r"Imputer b, fail, failed with seed \d+: KeyError"):
        pbi.cross_check(TABLE, "mean", fail)


def test_cross_check_rejects_invalid_input(monkeypatch):
    with pytest.raises(DataError, match="no missing values"):
        pbi.cross_check(TABLE.dropna(), "mean", "median")
    no_op_imputer = pbi.make_imputer("mean", never_impute="x0")
    with pytest.raises(DataError, match="Neither imputer fills"):
        pbi.cross_check(TABLE, no_op_imputer, no_op_imputer)
    with pytest.raises(ParameterError, match="margin"):
        pbi.cross_check(TABLE, "mean", "median", margin=0)
    monkeypatch.setattr(check, "MAX_VALUES", 1000)
    with pytest.raises(LimitError, match="sample of rows"):
        pbi.cross_check(TABLE, PMM, "mean")


def create_normal_imputer(draws_parameters):
    def impute(table, random_state):
        rng, y = np.random.default_rng(random_state), table.x0.to_numpy(copy=True)
        x, observed = np.column_stack([np.ones(len(y)), table.x1]), ~np.isnan(y)
        coefficients, (squares,), *_ = np.linalg.lstsq(x[observed], y[observed])
        variance = squares / (observed.sum() - 2)
        if draws_parameters:
            variance = squares / rng.chisquare(observed.sum() - 2)
            factor = np.linalg.cholesky(variance * np.linalg.inv(x[observed].T @ x[observed]))
            coefficients += factor @ rng.normal(size=2)
        y[~observed] = rng.normal(x[~observed] @ coefficients, np.sqrt(variance))
        return table.assign(x0=y)

    return impute


@pytest.mark.simulation
@pytest.mark.parametrize(
    ("row_count", "correlation", "rate", "m"),
    [(150, 0.5, 0.2, 5), (2000, 0.999, 0.02, 2), (300, 0.3, 0.05, 1)],
)
def test_cross_check_never_accepts_an_omitted_parameter_draw(row_count, correlation, rate, m):
    table = mask_cells(
        make_correlated_table(row_count, 2, correlation=correlation), rate, columns=["x0"]
    )
    proper, improper = (
        pbi.Mice(method=method, m=m, maxit=1, engine="python") for method in ("norm", "norm.nob")
    )
    result = pbi.cross_check(table, proper, improper, margin=1, random_state=1)
    assert result.verdict != "equivalent"
    assert result.columns.parameter_draw_ratio["x0"] < 0.75


@pytest.mark.simulation
def test_cross_check_accepts_an_independent_parameter_draw():
    table = mask_cells(make_correlated_table(300, 2), 0.1, columns=["x0"])
    norm = pbi.Mice(method="norm", m=1, maxit=1, engine="python")
    assert_equivalent(table, norm, create_normal_imputer(True))
    assert (
        pbi.cross_check(table, norm, create_normal_imputer(False), random_state=0).verdict
        != "equivalent"
    )


def test_parameter_draw_ratio_counts_one_draw_for_all_imputations_as_omitted():
    rng, thresholds = np.random.default_rng(0), Thresholds(0.25, 1, 1)
    proper = rng.normal(0, 3**0.5, (160, 5, 1))
    shared = rng.normal(0, 2**0.5, (160, 1, 1)) + rng.normal(size=(160, 5, 1))
    test = compare_parameter_draws(proper, shared, 100, True, thresholds)
    assert test.estimate == pytest.approx(3**-0.5, rel=0.12) and test.verdict != "equivalent"


def test_cross_check_is_inconclusive_if_an_imputer_fails_on_the_masked_copy():
    def impute_strictly(table, random_state):
        assert table.x0.count() > 50
        return create_pmm_imputer()(table, random_state)

    result = pbi.cross_check(TABLE, PMM, impute_strictly, margin=1, random_state=1)
    assert result.verdict == "inconclusive"
    assert "parameter draw could not be tested" in result.finding
