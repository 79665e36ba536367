"""The report on a trial, and the sensitivity analysis of a reference-based imputation."""

import numpy as np
import pandas as pd
import pytest
from synthetic_trials import DESIGN, make_trial

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning, ParameterError
from pybridge_impute.inference.term_names import Measure
from pybridge_impute.plots.figure import defer_rendering
from pybridge_impute.report.formatting import format_effect

TRIAL = make_trial(40)
ANCOVA = {"analysis": "y ~ arm + base", "subset": "week == 12"}
OBSERVED_COUNTS = TRIAL.groupby(["arm", "week"]).size()


def test_report_leads_with_effect_and_states_applied_strategies():
    options = {"strategy": "JR", "inference": "jackknife", "delta": {"drug": 1.5}}
    options["bounds"] = {"y": (-50, 50)}
    fits = pbi.with_(pbi.impute(TRIAL, "reference_based", **options, **DESIGN), **ANCOVA)
    report = pbi.Report.of(fits)
    effect, subjects, assumption = report.finding
    assert effect.startswith("At week 12, the difference in mean y is -")
    assert effect.endswith("for drug - placebo.")
    assert subjects.startswith(f"Of the 40 subjects, {40 - (TRIAL['week'] == 12).sum()} ")
    assert f"jump to reference for {20 - OBSERVED_COUNTS['drug', 12]} subject" in assumption
    assert "shifted by 1.5 in drug" in assumption
    assert "limited by bounds = {'y': [-50, 50]}" in assumption
    assert "frequentist variance" in assumption
    assert "without each of the 40 subjects" in report.html()
    assert "Rubin" not in report.html()


def test_report_states_strategy_of_each_joined_run():
    parts = [
        pbi.impute(TRIAL, "reference_based", strategy=strategy, m=1, random_state=seed, **DESIGN)
        for seed, strategy in enumerate(["JR", "CR"])
    ]
    with pytest.warns(ImputationWarning, match="different methods or settings"):
        joined = pbi.Imputation.concat(parts)
    assumption = pbi.Report.of(pbi.with_(joined, **ANCOVA)).finding[2]
    assert "strategy = JR, reference = placebo; strategy = CR" in assumption


def test_report_on_mmrm_counts_subjects_by_arm_and_visit():
    fits = pbi.with_(TRIAL, "y ~ base + week * arm", "mmrm", cluster="id", waves="week")
    report = pbi.Report.of(fits)
    missing = report.tables["missing"]
    assert missing["observed"].to_dict() == OBSERVED_COUNTS.to_dict()
    assert missing["intermittent"][missing["intermittent"] > 0].to_dict() == {("drug", 4): 1}
    assert report.tables["characteristics"].loc[("Subjects", "n")].tolist()[:3] == [
        "40",
        "20",
        "20",
    ]
    assert "No value was imputed" in report.finding[2]
    assert "averaged over" not in report.html()


def test_report_on_mmrm_keeps_arm_order_and_implies_no_exclusions():
    table = TRIAL.assign(arm=pd.Categorical(TRIAL["arm"], ["placebo", "drug", "unused"]))
    report = pbi.Report.of(
        pbi.with_(table, "y ~ base + week * arm", "mmrm", cluster="id", waves="week")
    )
    assert report.tables["missing"].index.unique(level=0).tolist() == ["placebo", "drug"]
    assert "Difference (95% CI) from the reference arm, placebo" in report.html()
    assert "subset of the" not in report.html()
    assert "pooled coefficient" not in report.html()


@pytest.mark.parametrize(
    ("high", "expected"), [(-0.0003, "-0.0003"), (0.004, "0.004"), (0, "0.00")]
)
def test_format_effect_shows_sign_of_limit_near_zero(high, expected):
    row = pd.Series({"estimate": -0.13, "conf_low": -0.25, "conf_high": high})
    measure = Measure("Difference", "Difference", is_ratio=False)
    assert format_effect(row, measure) == f"-0.13 (-0.25 to {expected})"


def test_report_on_mmrm_orders_text_visits_and_omits_those_without_outcomes():
    empty = [TRIAL.drop_duplicates("id").assign(week=week, y=np.nan) for week in (0, 16)]
    table = pd.concat([TRIAL, *empty]).sample(frac=1, random_state=0)
    table["week"] = ("Week " + table["week"].astype(str)).replace("Week 0", "Baseline")
    fits = pbi.with_(table, "I(base - y) ~ week * arm", "mmrm", cluster="id", waves="week")
    report = pbi.Report.of(fits)
    assert report.finding[0].startswith("At Week 12, the difference in mean I(base - y) is")
    assert report.finding[1].endswith("had no observed y at Week 12.")
    missing = report.tables["missing"]
    assert missing["observed"].tolist() == OBSERVED_COUNTS.tolist()
    assert missing["intermittent"].sum() == 1


def test_report_on_mmrm_refuses_unknown_visit_order():
    table = TRIAL.assign(week=TRIAL["week"].map({2: "Day 14", 4: "Week 4", 12: "Month 3"}))
    fits = pbi.with_(table, "y ~ week * arm", "mmrm", cluster="id", waves="week")
    with pytest.raises(DataError, match="order of the visits in 'week' is unknown"):
        pbi.Report.of(fits)


def test_report_states_strategy_only_for_imputed_response():
    table = TRIAL.assign(total=TRIAL["y"] + TRIAL["base"], week=TRIAL["week"].astype(float))
    imputation = pbi.impute(table, "reference_based", strategy="JR", m=2, random_state=1, **DESIGN)
    imputation = imputation.assign(derived=lambda table: table["y"] + table["base"])
    derived = pbi.Report.of(pbi.with_(imputation, "derived ~ arm", subset="week == 12"))
    assert derived.finding[0].startswith("At week 12, the difference in mean derived is")
    with pytest.raises(DataError, match=r"stay in 'total'. reference_based imputed only 'y'"):
        pbi.with_(imputation, "total ~ arm", subset="week == 12")
    fits = pbi.with_(imputation, "base ~ arm", subset="week == 12")
    assert "jump to reference" not in " ".join(pbi.Report.of(fits).finding)


def test_report_on_mmrm_finds_arm_if_baseline_has_few_values():
    trial = TRIAL.assign(base=TRIAL["base"].round().clip(-1, 1))
    fits = pbi.with_(trial, "y ~ week * (arm + base)", "mmrm", cluster="id", waves="week")
    assert pbi.Report.of(fits).finding[0].endswith("for placebo - drug.")


def test_include_gives_mmrm_report_the_imputations_reference_arm():
    fits = pbi.with_(TRIAL, "y ~ base + week * arm", "mmrm", cluster="id", waves="week")
    imputation = pbi.impute(TRIAL, "reference_based", strategy="JR", m=2, random_state=1, **DESIGN)
    primary, jump = pbi.Report.of(fits), pbi.Report.of(pbi.with_(imputation, **ANCOVA))
    cover = pbi.Report("Trial", "Results.").include(primary).include(jump)
    assert "placebo - drug" in primary.html()
    combined = primary.text("A remark.").include(jump)
    estimate = fits.compare_means("arm", "week", reference="placebo")["estimate"].iloc[-1]
    assert f"is {estimate:.1f} " in combined.finding[0]
    assert "A remark." in combined.html()
    for report in (cover, combined):
        assert "placebo - drug" not in report.html()
        assert report.html().count("means from the reference arm, placebo") == 2
        assert set(report.tables["effects"].index.get_level_values(1)) == {"drug - placebo"}


def test_report_on_mmrm_without_arm_is_general():
    fits = pbi.with_(TRIAL, "y ~ base + week", "mmrm", cluster="id", waves="week")
    assert "estimates" in pbi.Report.of(fits).tables


def test_sensitivity_shifts_every_visit_after_dropout():
    imputer = pbi.ReferenceBased(m=2, **DESIGN)
    options = {"model": "mmrm", "cluster": "id", "waves": "week", "random_state": 1, "n_jobs": 1}
    delta = {"y": {"arm": {"drug": [10]}}}
    result = pbi.sensitivity(TRIAL, "y ~ week * arm", imputer=imputer, delta=delta, **options)
    assert result.term == "drug - placebo at week 12"
    last_weeks = TRIAL[TRIAL["arm"] == "drug"].groupby("id")["week"].max()
    for week in (4, 12):
        estimates = result.summary(f"drug - placebo at week {week}")["estimate"]
        assert np.diff(estimates) == pytest.approx([10 * (last_weeks < week).mean()])
    assert np.diff(result.imputed_means.iloc[:, 0]) == pytest.approx([10])
    assert "With no shift" in pbi.Report.of(result).finding[-1]


def test_sensitivity_rejects_other_columns_and_imputers():
    with pytest.raises(ParameterError, match="shifts only 'y'"):
        pbi.sensitivity(TRIAL, **ANCOVA, imputer="reference_based", delta={"base": [1]}, **DESIGN)
    with pytest.raises(ParameterError, match="imputer must be 'mice' or 'reference_based'"):
        pbi.sensitivity(TRIAL, **ANCOVA, imputer="mean", delta={"y": [1]})


def test_include_rebuilds_each_nested_copy_of_a_trial_report():
    fits = pbi.with_(TRIAL, "y ~ base + week * arm", "mmrm", cluster="id", waves="week")
    imputation = pbi.impute(TRIAL, "reference_based", m=2, random_state=1, **DESIGN)
    with defer_rendering():
        primary, imputed = pbi.Report.of(fits), pbi.Report.of(pbi.with_(imputation, **ANCOVA))
        chapter = pbi.Report("Chapter", "Two copies.").include(primary).include(primary)
        book = pbi.Report("Book", "Results.").include(chapter).include(imputed)
    for name in ("effects", "effects_2"):
        assert set(book.tables[name].index.get_level_values(1)) == {"drug - placebo"}
        assert set(chapter.tables[name].index.get_level_values(1)) == {"placebo - drug"}
    assert book.finding == ("Results.",)
