"""Each metric of a comparison against a direct calculation on the tables that it scored."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import ImputationWarning, ParameterError
from pybridge_impute.evaluation.comparison import scoring
from pybridge_impute.evaluation.metrics import Metric

NUMBERS = ["weight", "height", "visits"]
MICE = pbi.Mice(m=3, maxit=2, engine="python")


def compute_expected_scores(truth, masked, completed, cells):
    """The metrics of one completed table, with a row for each column."""
    completed = completed.mask(truth.isna())
    true_numbers, numbers = truth[NUMBERS].astype(float), completed[NUMBERS].astype(float)
    change = (numbers.corr() - true_numbers.corr()).abs()
    rows = {}
    for name, true in truth.items():
        scored = true.notna() & (masked[name].isna() | (cells == "all"))
        row = rows[name] = {"cells": scored.sum()}
        if name in NUMBERS:
            errors = (numbers[name] - true_numbers[name])[scored]
            row["mse"], row["mae"] = (errors**2).mean(), errors.abs().mean()
            row["sd"], row["range"] = true.std(), true.max() - true.min()
            row["variance_ratio"] = numbers[name].var() / true.var()
            row["correlation_error"] = change[name].drop(name).mean()
        else:
            row["pfc"] = (completed[name][scored] != true[scored]).mean()
            row["mode_error"] = 1 - true.value_counts(normalize=True).max()
    return pd.DataFrame(rows).T


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("cells", ["masked", "all"])
def test_metrics_match_direct_calculation(cells, missing):
    truth = mask_cells(make_mixed_table(80), missing)
    result = pbi.compare(
        truth,
        {"knn": pbi.KNN(scale=True), "mice": MICE},
        repeats=2,
        imputations="each",
        random_state=1,
    )
    for method in result.methods:
        masked, completed = result.masked(1), result.imputed(method, 1)
        each = [compute_expected_scores(truth, masked, table, cells) for table in completed]
        expected = sum(each) / len(each)
        expected["rmse"] = np.sqrt(expected.mse)
        expected["nrmse"], expected["nmae"] = (
            expected.rmse / expected.sd,
            expected.mae / expected["range"],
        )
        expected["scaled_error"] = expected.nrmse.fillna(
            np.sqrt(expected.pfc / expected.mode_error)
        )
        metrics = expected.columns.drop(["cells", "sd", "range", "mode_error"])
        run = f"method == '{method}' and repeat == 1"

        np.testing.assert_allclose(
            result.column_table(cells=cells).query(run)[metrics], expected[metrics]
        )
        averaged = result.table(cells=cells, average="columns").query(run)
        np.testing.assert_allclose(averaged[metrics].iloc[0], expected[metrics].mean())

        pooled = expected[metrics].mean()
        for name in ("mse", "mae", "pfc"):
            scored = expected.dropna(subset=name)
            pooled[name] = np.average(scored[name], weights=scored.cells)
        pooled["rmse"] = np.sqrt(pooled.mse)
        np.testing.assert_allclose(result.table(cells=cells).query(run)[metrics].iloc[0], pooled)


def test_pooled_scoring_uses_mean_or_vote_and_per_table_variance():
    truth = make_mixed_table(120)
    each, pooled = (
        pbi.compare(truth, {"mice": MICE}, repeats=1, imputations=how, random_state=1)
        for how in ("each", None)
    )
    imputation = pooled.imputed("mice")
    means = imputation.imputed("weight").mean(axis=1)
    votes = imputation.imputed("sex").mode(axis=1)[0]
    mse, pfc = (pooled.by_column(metric)["mice"] for metric in ("mse", "pfc"))
    assert mse["weight"] == pytest.approx(((means - truth.weight[means.index]) ** 2).mean())
    assert pfc["sex"] == pytest.approx((votes != truth.sex[votes.index]).mean())
    assert pooled.summary().rmse.item() < each.summary().rmse.item()
    assert pooled.summary().variance_ratio.item() == each.summary().variance_ratio.item()
    assert any("'mice' are scored one by one" in note for note in each.notes)
    assert any("'mice' are scored by their mean or vote" in note for note in pooled.notes)


def test_scaled_error_is_zero_for_truth_and_one_for_mean():
    truth = make_mixed_table(500)
    methods = {"mean": "mean", "oracle": lambda table: truth}
    summary = pbi.compare(truth, methods, repeats=5, random_state=1).summary()
    assert summary.loc["oracle", "scaled_error":"pfc"].eq(0).all()
    assert summary.variance_ratio.tolist() == pytest.approx([1, 0.8], abs=0.02)
    assert summary.correlation_error["oracle"] == pytest.approx(0, abs=1e-12)
    assert summary.scaled_error["mean"] == pytest.approx(1, abs=0.05)


def test_scaled_error_ranking_is_unit_invariant():
    truth = make_correlated_table(100, 3)

    def rank_methods(units):
        table = truth * units
        methods = {
            "knows one": lambda t: t.fillna(table[["x0"]]).fillna(t.mean()),
            "knows two": lambda t: t.fillna(table[["x1", "x2"]]).fillna(t.mean()),
            "regression": "regression",
        }
        return pbi.compare(table, methods, repeats=3, random_state=1)

    expected, rescaled = rank_methods([1, 1, 1]), rank_methods([1000, 1, 0.01])
    free = ["scaled_error", "nrmse", "nmae", "variance_ratio", "correlation_error"]
    pd.testing.assert_frame_equal(expected.summary()[free], rescaled.summary()[free], rtol=1e-4)
    assert expected.summary(rank_by="rmse").index[0] == "knows two"
    assert rescaled.summary(rank_by="rmse").index[0] == "knows one"


def test_pfc_matches_by_label_when_level_is_masked():
    truth = pd.DataFrame({"group": list("abbbbccc"), "dose": [1, 2, 2, 2, 2, 4, 4, 4]})
    mask = np.zeros(truth.shape, bool)
    mask[:2] = True
    methods = {"mode": pbi.make_imputer("mode", categorical="dose")}
    truth.loc[8], mask = truth.loc[1], np.vstack([mask, [False, False]])
    scores = pbi.compare(truth, methods, mechanism=mask, repeats=1).column_table()
    assert scores.pfc[0] == 0.5
    assert scores.mae[1] == 0.5


def test_unfilled_cells_score_as_mean_or_mode():
    truth = make_correlated_table(100, 3)
    methods = {"lazy": pbi.make_imputer("regression", never_impute="x0"), "mean": "mean"}
    with pytest.warns(ImputationWarning, match="lazy: Masked cells stayed empty in 'x0'"):
        result = pbi.compare(truth, methods, repeats=2, random_state=1)
    errors, summary = result.by_column("rmse"), result.summary()
    assert errors.loc["x0", "lazy"] == pytest.approx(errors.loc["x0", "mean"])
    assert list(summary.index) == ["mean", "lazy"]
    assert summary.unfilled["lazy"] == pytest.approx(1 / 3, abs=0.1)
    assert result.wins().to_dict() == {"lazy": 2, "mean": 1}


def test_scaled_error_ignores_constant_column():
    result = pbi.compare(
        make_correlated_table(50, 2).assign(same=3.0), "mean", repeats=1, random_state=1
    )
    errors = result.by_column()["mean"]
    assert np.isnan(errors["same"])
    assert result.summary().scaled_error.item() == pytest.approx(errors.mean())


@pytest.mark.parametrize("missing", [0, 0.1])
def test_correlation_error_samples_columns_of_wide_table(missing):
    truth = mask_cells(make_correlated_table(40, 210), missing)
    result = pbi.compare(truth, "mean", repeats=1, random_state=1)
    completed = result.imputed("mean").complete().mask(truth.isna())
    change = (completed.corr() - truth.corr()).abs().mask(np.eye(210, dtype=bool))
    np.testing.assert_allclose(
        result.by_column("correlation_error")["mean"], change.iloc[::2].mean()
    )


@pytest.fixture(scope="module")
def grid():
    methods = {"mean": "mean", "again": "mean", "median": "median", "regression": "regression"}
    return pbi.compare(
        make_correlated_table(60, 3), methods, rate=[0.1, 0.3], repeats=6, random_state=1
    )


def test_intervals_are_t_intervals_over_repeats(grid):
    for by, rows in (("rate", grid.table().query("rate == 0.3")), (None, grid.table())):
        # The rates of one repeat share a seed, and so are one observation.
        values = rows.query("method == 'median'").groupby("repeat").mae.mean()
        actual = grid.intervals("mae", by, conf_level=0.9).loc[(0.3, "median") if by else "median"]
        limits = stats.ttest_1samp(values, 0).confidence_interval(0.9)
        assert actual.tolist() == pytest.approx([values.mean(), stats.sem(values), *limits, 6])


def test_differences_are_paired_t_tests_against_best(grid):
    table = grid.table().query("rate == 0.1")
    scores = table.pivot(index="repeat", columns="method", values="scaled_error")
    test = stats.ttest_rel(scores["mean"], scores["regression"])
    actual = grid.differences(by="rate").loc[(0.1, "mean")]
    assert actual.reference == "regression"
    assert actual.difference == pytest.approx((scores["mean"] - scores["regression"]).mean())
    assert [actual.conf_low, actual.conf_high] == pytest.approx(list(test.confidence_interval()))
    assert actual.p_value == pytest.approx(test.pvalue)
    duplicate = grid.differences(reference="mean").loc["again"]
    assert (duplicate.difference, duplicate.p_value) == (0, 1)


def test_differences_have_no_p_value_for_fixed_mask():
    truth = make_correlated_table(60, 3)
    result = pbi.compare(truth, ["mean", "median"], mechanism=mask_cells(truth).isna(), repeats=7)
    assert result.differences().p_value.isna().all()
    assert any("same in every repeat" in note for note in result.notes)


def test_wins_are_split_between_tied_methods(grid):
    assert grid.wins().sum() == 3
    duplicates = pbi.compare(grid.data, ["mean", "mean"], repeats=1)
    assert duplicates.wins().to_dict() == {"mean": 1.5, "mean (2)": 1.5}


def test_variance_ratio_ranks_by_distance_from_one():
    methods = {"wild": lambda t: t.fillna(9), "mean": "mean", "hot_deck": "hot_deck"}
    result = pbi.compare(make_correlated_table(200, 3), methods, repeats=2, random_state=1)
    assert list(result.summary(rank_by="variance_ratio").index) == ["hot_deck", "mean", "wild"]


def compute_expected_energy_distance(truth, completed):
    def encode_rows(table):
        table = table.mask(truth.isna())
        true = truth[NUMBERS].astype(float)
        numbers = ((table[NUMBERS].astype(float) - true.mean()) / true.std()).fillna(0)
        labels = table.drop(columns=NUMBERS).astype(object)
        return np.hstack([numbers, pd.get_dummies(labels, dummy_na=True)]).astype(float)

    x, y = encode_rows(truth), encode_rows(completed)
    other_rows = ~np.eye(len(x), dtype=bool)
    return (2 * cdist(x, y) - cdist(x, x) - cdist(y, y))[other_rows].mean()


@pytest.mark.parametrize("missing", [0, 0.1])
def test_energy_distance_matches_direct_calculation(missing):
    truth = mask_cells(make_mixed_table(80), missing)
    result = pbi.compare(truth, {"mice": MICE}, repeats=1, random_state=1)
    each = [compute_expected_energy_distance(truth, table) for table in result.imputed("mice")]
    assert result.summary().energy_distance.item() == pytest.approx(np.mean(each), abs=1e-8)


def test_energy_distance_samples_large_table(monkeypatch):
    def measure_distance():
        truth = make_correlated_table(900, 3).sort_values("x0")
        result = pbi.compare(truth, "mean", rate=0.4, repeats=4, random_state=1)
        return result.summary().energy_distance.item()

    monkeypatch.setattr(scoring, "BLOCK_ROWS", 1000)
    exact = measure_distance()
    monkeypatch.setattr(scoring, "BLOCK_ROWS", 64)
    assert (
        list(map(len, scoring.split_row_blocks(np.ones(10**6, bool)))) == [64] * scoring.MAX_BLOCKS
    )
    assert exact != measure_distance() == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize("rows", [60, 300])
def test_energy_distance_prefers_draws_to_point_predictions(rows):
    """Synthetic: given x, y is normal and `ill` is Bernoulli, so the true model is known."""

    def draw_values(x, seed):
        generator = np.random.default_rng(seed)
        ill = generator.random(len(x)) < stats.norm.cdf(x)
        return pd.DataFrame({"x": x, "y": x + generator.normal(size=len(x)), "ill": ill})

    methods = {
        "mean": "mean",
        "guess": lambda t: t.fillna(pd.DataFrame({"y": t.x, "ill": t.x > 0})),
        "draw": lambda t, random_state: t.fillna(draw_values(t.x, random_state)),
    }
    tables = []
    for seed in range(8):
        truth = draw_values(np.random.default_rng([seed, 1]).normal(size=rows), seed)
        options = {"columns": ["y", "ill"], "rate": 0.3, "repeats": 2, "random_state": seed}
        tables.append(pbi.compare(truth, methods, **options).summary())
    means = sum(tables) / len(tables)
    assert means.energy_distance.sort_values().index.tolist() == ["draw", "guess", "mean"]
    assert abs(means.energy_distance["draw"]) < means.energy_distance["guess"] / 2
    assert means.scaled_error.idxmin() == "guess"


def test_comparison_reports_both_winners():
    truth = make_correlated_table(300, 3, correlation=0.4)
    result = pbi.compare(truth, ["regression", "stochastic_regression"], repeats=3, random_state=1)
    assert "Closest values: regression (" in repr(result)
    assert "Closest distribution: stochastic_regression (" in repr(result)
    finding = " ".join(pbi.Report.of(result).finding)
    assert "regression is best at predicting single values, and stochastic_regression at" in finding


@pytest.mark.usefixtures("deferred_figures")
def test_custom_metrics_receive_masked_cells_and_rank_methods():
    truth = make_mixed_table(80).set_axis(range(100, 180))
    metrics = {
        "own_mae": lambda true, imputed: (truth[true.name][true.index] - imputed).abs().mean(),
        "right": Metric(lambda true, imputed: (true == imputed).mean(), "categories", "highest"),
    }
    methods = {"mean": "mean", "mice": MICE, "oracle": lambda t: truth.set_axis(t.index)}
    result = pbi.compare(truth, methods, metrics=metrics, repeats=2, random_state=1)
    result = pickle.loads(pickle.dumps(result))
    columns, summary = result.column_table(), result.summary(average="columns", rank_by="right")
    np.testing.assert_allclose(columns.own_mae, columns.mae)
    np.testing.assert_allclose(summary.right, 1 - summary.pfc)
    assert summary.index[0] == result.wins("right").index[0] == "oracle"
    assert set(result.differences("right").reference) == {"oracle"}
    assert pbi.plots.errors(result, "right").title == "right by method"
    assert pbi.plots.column_errors(result, "own_mae").title == "own_mae by column and method"
    report = pbi.Report.of(result)
    assert any(text.startswith("oracle has the highest right: 1.000.") for text in report.finding)
    assert {"own_mae", "right"} <= set(report.tables["summary"])


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (["rmse"], "must be a dict"),
        ({"rmse": np.dot}, "cannot be named 'rmse'"),
        ({"mine": "rmse"}, "must be a function"),
        ({"mine": np.subtract}, "'mine' failed on 'x0'.* return one number"),
        ({"mine": Metric(np.dot, "categories")}, "scores categories, but none are masked"),
    ],
)
def test_compare_rejects_invalid_metric_before_running(metrics, message):
    with pytest.raises(ParameterError, match=message):
        pbi.compare(
            make_correlated_table(30, 2), lambda table: pytest.fail("It ran."), metrics=metrics
        )
