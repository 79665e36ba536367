import re

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel
from sklearn.naive_bayes import GaussianNB
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.report import exploration
from pybridge_impute.report.comparison import build_findings

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

DATA = make_correlated_table(120, 4, correlation=0.8)
LABELLED = DATA.iloc[:, :3].assign(y=DATA.x3 > 0)


def run_comparison(methods, data=DATA, repeats=4, **options):
    return pbi.compare(data, methods, repeats=repeats, random_state=1, **options)


def get_findings_text(*arguments, **options):
    return " ".join(build_findings(run_comparison(*arguments, **options)))


@pytest.mark.usefixtures("deferred_figures")
def test_findings_report_significant_paired_difference():
    result = run_comparison(["mean", "knn"], repeats=6)
    report, scores = pbi.Report.of(result), result.table().groupby("method")["scaled_error"]
    mean, knn = (scores.get_group(name).to_numpy() for name in ("mean", "knn"))
    low, high = ttest_rel(mean, knn).confidence_interval()
    lead = mean.mean() - knn.mean()
    assert report.finding[0].startswith("knn has the lowest")
    assert (
        f"knn leads mean ({mean.mean():.3f}) by {lead:.3f}, or {lead / mean.mean():.0%} "
        f"(paired 95% interval {low:.3f} to {high:.3f}, p < 0.001). For this table, the "
        "difference exceeds the Monte Carlo error"
    ) in report.finding[0]
    assert "best in 4 of 4 columns" in report.finding[1]
    assert list(report.tables) == [
        "summary",
        "differences",
        "columns",
        "energy_distance_differences",
        "runs",
    ]


def test_findings_report_insignificant_difference():
    decks = {name: pbi.make_imputer("hot_deck", random_state=k) for k, name in enumerate("ab")}
    assert "does not differ significantly" in get_findings_text(decks)
    assert "cannot be tested" in get_findings_text(["mean", "knn"], repeats=1)
    assert "mean and mode share the lowest" in get_findings_text({"mean": "mean", "mode": "mean"})
    assert "Only knn can be ranked" in get_findings_text(["knn"])


def test_findings_exclude_failed_and_incomplete_methods():
    skipping = pbi.Mice(method={"x0": ""}, m=1, verbatim=True, engine="python")
    text = get_findings_text(
        {"mean": "mean", "median": "median", "skip": skipping, "bad": lambda t: 1 / 0}
    )
    assert re.match("Of the methods that completed, (mean|median) has the lowest", text)
    assert "bad failed in 4 of 4 runs. The table of failures gives" in text
    assert "skip left masked cells empty" in text


def test_findings_attribute_failure_to_classifier():
    classifiers = {"sound": GaussianNB(), "broken": GaussianNB(priors=[1])}
    text = get_findings_text(
        ["mean", "median"], LABELLED, 2, outcome="y", folds=2, classifiers=classifiers
    )
    assert "mean, median, complete_cases and unmasked failed with broken in 2 of 2 runs" in text
    assert "No method can be ranked by cross-validated AUC" in text


def test_comparison_report_handles_all_runs_failing():
    report = pbi.Report.of(run_comparison({"bad": lambda table: 1 / 0}), title="Mine")
    assert (report.title, len(report.tables["failures"])) == ("Mine", 4)
    assert report.finding[0].startswith("bad failed in 4 of 4")


def test_findings_name_settings_with_other_winner():
    def impute_well_at_low_rate(table):
        return table.fillna(DATA) if table.isna().to_numpy().mean() < 0.2 else table.fillna(9)

    text = get_findings_text(
        {"mean": "mean", "fragile": impute_well_at_low_rate}, rate=[0.1, 0.4, 0.5], repeats=2
    )
    assert "first in 2 of 3 settings of rate; the other winners are fragile at 10%" in text


def test_comparison_report_shows_both_aucs_at_rate_zero():
    data = mask_cells(LABELLED, columns=["x0", "x1"])
    methods = {"knn": "knn", "far": lambda table: table.fillna(50)}
    result = run_comparison(methods, data, 2, rate=0, outcome="y", folds=2, test=data[:60])
    report, best = pbi.Report.of(result), result.auc().loc["knn"].item()
    assert report.finding[0].startswith(f"knn has the highest cross-validated AUC: {best:.3f}.")
    assert re.search(r"by 0\.\d+", report.finding[0])
    assert "highest AUC on the test table" in report.finding[1]
    assert {"auc", "external_auc", "auc_differences"} <= set(report.tables)


def test_findings_name_undercovering_methods():
    def compute_means(table):
        return table.x0.agg(["mean"]), [table.x0.var() / table.x0.count()]

    options = {"analysis": compute_means, "columns": ["x0"], "rate": 0.5, "resample": True}
    methods = {"shifted": lambda table: table.fillna(2)}
    report = pbi.Report.of(run_comparison(methods, repeats=6, **options))
    assert " 0% for shifted" in report.finding[-1]
    assert report.finding[-1].endswith("clearly below the unmasked data's for shifted.")
    assert report.tables["inference"].loc["shifted", "coverage"].item() == 0


def test_cross_check_report_starts_with_verdict():
    check = pbi.cross_check(mask_cells(DATA), "mean", "mean", random_state=1)
    report = pbi.Report.of(check)
    assert (report.title, report.finding) == ("Cross-check: identical", (check.finding,))


def test_validation_report_flags_auc_at_chance():
    noise = mask_cells(DATA).assign(y=np.arange(len(DATA)) % 2)
    result = pbi.validate(noise, "y", "mean", resamples=40, random_state=1)
    report, auc = pbi.Report.of(result), result.summary().loc["auc"]
    assert f"AUC of {auc.corrected:.3f} (95% interval {auc.corrected_low:.3f}" in report.finding[0]
    assert "not clearly better than chance" in report.finding[0]
    assert "We validated" in report.html()


@pytest.mark.usefixtures("deferred_figures")
def test_bootstrap_report_names_nonzero_terms():
    data = mask_cells(DATA[["x0", "x1"]] - DATA[["x0", "x1"]].mean() + [0, 5])
    result = pbi.bootstrap(data, pd.DataFrame.mean, "mean", resamples=40, random_state=1)
    assert "1 of 2 terms: x1 (" in pbi.Report.of(result).finding[0]


@pytest.mark.usefixtures("deferred_figures")
def test_explore_matches_lecture_values_for_oly12(shared_file):
    report = pbi.explore(pbi.read_table(shared_file("oly12.csv")))
    assert "3,648 of the 10,384 rows are complete" in report.finding[1]
    assert "8 missing-data patterns" in report.finding[1]
    rows = report.tables["patterns"].set_index("missing_columns")["n_cases"]
    assert rows[["DOB", "Height, Weight, DOB"]].tolist() == [5390, 289]
    types = report.tables["columns"]["type"]
    assert types[["Height", "Name"]].tolist() == ["numeric", "text"]
    assert "DOB (59.6%), Weight (12.3%) and Height (5.4%)" in report.finding[0]
    assert "unlikely to be missing completely at random" in report.finding[2]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (DATA[:3], "Nothing is missing"),
        (pd.DataFrame({"a": ["x", None, "y", "z"]}), "could not be run"),
        (np.full((1, 2), np.nan), "No value is observed in 0 and 1"),
    ],
)
@pytest.mark.usefixtures("deferred_figures")
def test_explore_accepts_untestable_tables(data, expected):
    report = pbi.explore(data)
    assert expected in " ".join(report.finding)
    assert "mcar_test" not in report.tables


@pytest.mark.usefixtures("deferred_figures")
def test_explore_skips_expensive_mcar_test(monkeypatch):
    monkeypatch.setattr(exploration, "MAX_MCAR_TEST_COST", 1)
    assert "Run mcar_test" in pbi.explore(mask_cells(DATA[["x0"]])).finding[-1]


@pytest.mark.usefixtures("deferred_figures")
def test_explore_skips_slowly_converging_mcar_test(monkeypatch):
    monkeypatch.setattr(exploration, "MAX_MCAR_TEST_SECONDS", 0)
    monkeypatch.setattr("pybridge_impute.diagnostics.little._MIN_ITERATION_LIMIT", 1)
    assert "converges slowly" in pbi.explore(mask_cells(DATA)).finding[-1]


def test_explore_continues_after_plot_and_test_errors(monkeypatch, tmp_path):
    def raise_error(data, **options):
        raise np.linalg.LinAlgError("singular")

    monkeypatch.setattr(exploration, "run_mcar_test", raise_error)
    monkeypatch.setattr(pbi.plots, "gg_miss_case", raise_error)
    with pytest.warns(UserWarning, match="failed. LinAlgError: singular"):
        report = pbi.explore(mask_cells(DATA[["x0"]]))
    assert report.finding[-1] == "Little's test is omitted, because it could not be produced."
    page = report.save(tmp_path).read_text()
    assert "The plot raise_error is omitted" in page
    assert "singular" not in page
    assert list(report.tables) == ["columns", "rows", "patterns"]


@pytest.mark.parametrize(("method", "pictures"), [("mice", 2), ("mean", 1)])
def test_imputation_report_works_with_and_without_chains(method, pictures):
    air = pbi.load_dataset("airquality")
    report = pbi.Report.of(
        pbi.impute(air, method, never_impute="Solar.R", not_predictors="Solar.R")
    )
    assert report.finding[0].endswith("fills 37 cells in 1 column, and leaves 7 missing.")
    assert report.html().count("<img") == pictures
