"""Delta adjustment over a grid, against plain R and against a known truth."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, LimitError, ParameterError

FAST_OPTIONS = {"m": 4, "maxit": 2, "random_state": 5}
ACTIVE = "y (treat = 1)"


def simulate_trial(rows, seed=0, shift=0.0):
    """A synthetic trial with an effect of 1, and of 1 + `shift` in those who drop out."""
    rng = np.random.default_rng(seed)
    base, treat, failed = rng.normal(size=rows), np.arange(rows) % 2, rng.random(rows) < 0.3
    y = base + treat + shift * failed * treat + rng.normal(size=rows)
    return pd.DataFrame({"base": base, "treat": treat, "y": np.where(failed, np.nan, y)})


def make_arm_delta(*deltas):
    return {"y": {"treat": {1: list(deltas)}}}


def compute_arm_difference(table):
    """The difference between the arms, with its variance: a model that needs no R."""
    arms = table.groupby("treat").y
    return arms.mean().diff().iloc[1], (arms.var() / arms.size()).sum()


@pytest.fixture(scope="module")
def result():
    return pbi.sensitivity(
        simulate_trial(200), "y ~ base + treat", delta=make_arm_delta(-1, -2, -4), **FAST_OPTIONS
    )


def test_sensitivity_matches_r_post_processing(result):
    expected = evaluate_rscript(
        """
        result <- lapply(c(0, -1, -2, -4), function(delta) {
          post <- mice::make.post(d)
          post["y"] <- paste("imp[[j]][, i] <- imp[[j]][, i] + data$treat[where[, j]] *", delta)
          imp <- mice::mice(d, m = 4, maxit = 2, post = post, seed = 5, printFlag = FALSE)
          pooled <- summary(mice::pool(with(imp, lm(y ~ base + treat))), conf.int = TRUE)
          unlist(pooled[3, c("estimate", "2.5 %", "97.5 %", "p.value")])
        })
        """,
        d=simulate_trial(200),
    )
    actual = result.summary()[["estimate", "conf_low", "conf_high", "p_value"]]
    np.testing.assert_allclose(actual, expected, rtol=1e-8)
    assert result.term == "treat"
    assert result.provenance["engine"] == "python"
    np.testing.assert_allclose(result.imputed_means[ACTIVE].diff().iloc[1:], [-1, -1, -2])


def test_tipping_point_puts_limit_at_null(result):
    (point,) = result.tipping_point()
    resumed = pbi.sensitivity(
        simulate_trial(200), "y ~ base + treat", delta=make_arm_delta(point), **FAST_OPTIONS
    )
    assert resumed.summary()["conf_low"].tolist() == pytest.approx(
        [result.summary()["conf_low"].iloc[0], 0], abs=0.01
    )
    assert result.tipping_point("base").isna().all()


@pytest.mark.simulation
def test_sensitivity_true_delta_removes_bias():
    truth, rows = 1 - 0.3 * 2, []
    for seed in range(60):
        options = {"m": 5, "maxit": 1, "method": "norm", "random_state": seed}
        actual = pbi.sensitivity(
            simulate_trial(300, seed, -2),
            compute_arm_difference,
            delta=make_arm_delta(-2),
            engine="python",
            **options,
        )
        rows.append(actual.summary())
    at = pd.concat(rows).assign(covers=lambda d: (d.conf_low < truth) & (truth < d.conf_high))
    means = at.groupby(level=0).mean()
    assert means["estimate"].to_dict() == pytest.approx({-2: truth, 0: 1}, abs=0.08)
    assert means.loc[-2, "covers"] > 0.87
    assert means.loc[0, "covers"] < 0.3


def test_sensitivity_shifts_binary_column_in_log_odds():
    data = simulate_trial(4000).assign(y=lambda d: (d.y > 0.5).astype("boolean").mask(d.y.isna()))
    data["base"] = np.random.default_rng(1).normal(size=len(data))
    options = {"delta": make_arm_delta(-1, 1), "family": "binomial"}
    actual = pbi.sensitivity(data, "y ~ treat", **options, **FAST_OPTIONS)
    proportions = actual.imputed_means[ACTIVE].to_numpy()
    assert np.diff(np.log(proportions / (1 - proportions))) == pytest.approx([1, 1], abs=0.15)
    assert "odds_ratio" in actual.summary(exponentiate=True)
    assert "on the log-odds scale" in pbi.Report.of(actual).html()


@pytest.mark.parametrize(
    ("arms", "arm"),
    [
        (["x", 'a"); q(); (\\'], 'a"); q(); (\\'),
        ([False, True], True),
        ([0.1, -0.25], -0.25),
        (pd.Categorical([2, 10]), 10),
    ],
)
def test_sensitivity_accepts_any_arm_value(arms, arm):
    name, data = "the `arm`\\", simulate_trial(60)
    data[name] = pd.Series(arms).take(data.pop("treat")).array
    mean = lambda d: (d.y.mean(), 1.0)  # noqa: E731
    actual = pbi.sensitivity(data, mean, delta={"y": {name: {arm: [6]}}}, **FAST_OPTIONS)
    proportion = (data.y.isna() & (data[name] == arm)).mean()
    assert actual.summary()["estimate"].diff().iloc[1] == pytest.approx(6 * proportion)


def test_sensitivity_resumes_and_plots(tmp_path):
    delta = {"y": {"treat": {1: [-2, -4], 0: [2]}}}
    call = {"delta": delta, "m": 3, "maxit": 1, "output": tmp_path}
    first = pbi.sensitivity(simulate_trial(200), compute_arm_difference, **call, random_state=3)
    pd.testing.assert_frame_equal(
        pbi.sensitivity(simulate_trial(200), compute_arm_difference, **call).table, first.table
    )
    estimates, failed = (
        first.summary()["estimate"],
        simulate_trial(200).y.isna().groupby(simulate_trial(200).treat).mean(),
    )
    assert len(estimates) == 6
    assert estimates[-4, 2] - estimates[0, 0] == pytest.approx(-4 * failed[1] - 2 * failed[0])
    assert "framed cell" in pbi.plots.tipping_point(first).notes[0]
    with pytest.raises(pbi.errors.PybridgeError, match="delta"):
        pbi.sensitivity(
            simulate_trial(200), compute_arm_difference, **call | {"delta": make_arm_delta(-3)}
        )


def test_sensitivity_report_states_tipping_point(result):
    report = pbi.Report.of(result)
    assert f"{ACTIVE} reaches about {result.tipping_point()[ACTIVE]:.2f}" in report.finding[-1]
    assert len(report.tables["sensitivity"]) == 4
    assert "failed" not in report.html()
    assert "The shift was applied at every iteration." in report.html()


def test_sensitivity_gives_nan_for_failed_delta():
    data = simulate_trial(100).assign(y=lambda d: d.y + 10)
    with pytest.warns(ImputationWarning, match="At delta -50.0 there is no result"):
        actual = pbi.sensitivity(data, "log(y) ~ treat", delta={"y": [-1, -50]}, **FAST_OPTIONS)
    assert actual.summary()["estimate"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("delta", "error", "message"),
    [
        ([1, 2], ParameterError, "delta must be a non-empty dict"),
        ({"yy": [1]}, ParameterError, "not a column"),
        ({"y": [0]}, ParameterError, "not all 0"),
        ({"y": [1, np.nan]}, ParameterError, "finite numbers"),
        ({"y": {"treat": [1]}}, ParameterError, "names no arm"),
        ({"y": {"treat": {7: [1]}}}, ParameterError, "7, which is not a value of"),
        ({"base": [1]}, DataError, "No value is imputed in 'base'"),
        ({"y": range(200), "base": range(200)}, LimitError, "40,000 points"),
    ],
)
def test_sensitivity_rejects_invalid_delta(delta, error, message):
    with pytest.raises(error, match=message):
        pbi.sensitivity(simulate_trial(40), compute_arm_difference, delta=delta, **FAST_OPTIONS)


def test_sensitivity_reports_new_category():
    race = np.where(np.arange(90) % 4, np.arange(90) % 3 + 1, np.nan)
    data = simulate_trial(90).assign(race=race)
    with pytest.raises(DataError, match="new category of 'race', 4"):
        pbi.sensitivity(data, "y ~ factor(race)", delta={"race": [1]}, n_jobs=1, **FAST_OPTIONS)


def test_sensitivity_notes_default_python_engine(result):
    assert """'mice' ran on the Python engine; engine="r" runs R.""" in result.notes
