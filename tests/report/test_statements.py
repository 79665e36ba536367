"""A report's counts and methods are true of derived, filtered and repeated data."""

import html
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pybridge_impute as pbi
from pybridge_impute.report.methods_text import describe_imputation

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning"),
]


def impute(data, **options):
    return pbi.impute(data, "mice", m=3, maxit=2, engine="python", random_state=1, **options)


def get_page_text(result):
    page = pbi.Report.of(result).html().partition("</style>")[2]
    return html.unescape(re.sub(r"<[^>]*>", "", page))


def standardize(values):
    return (values - values.mean()) / values.std()


@pytest.fixture(scope="module")
def cohort():
    """100 rows, of which 20 lack x and 10 others lack z."""
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 100))
    treated = (x + rng.normal(size=100) > 0.7).astype(int)
    frame = pd.DataFrame({"y": x + treated + noise, "treated": treated, "x": x, "z": z})
    frame.loc[:19, "x"] = frame.loc[20:29, "z"] = np.nan
    return impute(frame)


@pytest.fixture(scope="module")
def visits():
    """30 patients: 10 women with 6 visits each, and 20 men with 2."""
    rng = np.random.default_rng(1)
    patient = np.repeat(np.arange(30), [6] * 10 + [2] * 20)
    frame = pd.DataFrame(
        {
            "patient_id": patient,
            "sex": np.where(patient < 10, "female", "male"),
            "age": 40.5 + patient,
            "score": rng.normal(size=30)[patient] * 3 + rng.normal(size=100),
        }
    )
    frame.loc[[0, 6], "age"] = frame.loc[::10, "score"] = np.nan
    return frame


@pytest.mark.parametrize("name", ["x", "x_score"])
def test_report_counts_input_missing_after_assign(cohort, name, tmp_path):
    cohort.assign(**{name: lambda d: standardize(d.x)}).save(tmp_path / "imp.pbi")
    imputation = pbi.load(tmp_path / "imp.pbi")
    fits = pbi.with_(imputation, f"y ~ {name}")
    text = get_page_text(fits)
    assert "Of the 100 rows, 30 (30.0%) had a missing value" in text
    assert "100 rows, of which 20 have an imputed value" in text
    assert f"even in complete rows imputed values enter into {name}." in text
    assert pbi.describe(imputation).table.loc[name, "Missing"].tolist() == ["20 (20.0)"]
    assert "fills 30 cells in 2 columns, and leaves 0" in pbi.Report.of(imputation).finding[0]


def test_report_counts_input_missing_after_filter(cohort):
    derived = cohort.assign(a=lambda d: standardize(d.x)).assign(b=lambda d: d.a + d.z)
    text = get_page_text(pbi.with_(derived.filter(np.arange(100) >= 15), "y ~ b"))
    assert "Of the 85 rows, 15 (17.6%) had a missing value" in text
    assert "85 of 100 rows were kept" in text


def test_report_keeps_complete_cases_of_rowwise_derivation(cohort):
    text = get_page_text(pbi.with_(cohort.assign(cube=lambda d: d.x**3), "y ~ cube"))
    assert "fitted to the 80 complete cases" in text


def test_report_drops_imputed_weights_from_complete_cases(cohort):
    text = get_page_text(pbi.with_(cohort, "y ~ x", weights=lambda d: 1 + d.z**2))
    assert "fitted to the 70 complete cases" in text


def get_propensity(table):
    return smf.logit("treated ~ x + z", table).fit(disp=0).predict()


def get_weights(table):
    score = get_propensity(table)
    return np.where(table.treated, 1 / score, 1 / (1 - score))


def match_nearest(table):
    score, is_treated = get_propensity(table), table.treated.to_numpy() == 1
    controls = np.flatnonzero(~is_treated)
    nearest = controls[np.abs(score[is_treated, None] - score[controls]).argmin(axis=1)]
    return is_treated | np.isin(np.arange(len(table)), nearest)


@pytest.mark.parametrize("is_assigned", [True, False])
@pytest.mark.parametrize(
    ("option", "function"), [("weights", get_weights), ("subset", match_nearest)]
)
def test_report_has_no_complete_cases_under_propensity_scores(
    cohort, option, function, is_assigned
):
    imputation, value = (cohort.assign(w=function), "w") if is_assigned else (cohort, function)
    text = get_page_text(pbi.with_(imputation, "y ~ treated", **{option: value}))
    assert "Of the 100 rows, 30 (30.0%) had a missing value" in text
    assert f"imputed values enter into the {option}." in text
    assert "On the complete cases" not in text


def test_report_omits_exception_text(cohort):
    def fit_model(table):
        if len(table) < 100:
            raise KeyError("internal detail")
        return smf.ols("y ~ x", table).fit()

    with pytest.warns(UserWarning, match="KeyError: 'internal detail'"):
        text = get_page_text(pbi.with_(cohort, fit_model))
    assert "The complete-case analysis is omitted" in text
    assert "internal detail" not in text


@pytest.mark.parametrize("as_text", [False, True])
def test_describe_counts_each_subject_once(visits, as_text):
    frame = visits.assign(patient_id="P" + visits.patient_id.astype(str)) if as_text else visits
    imputation = impute(frame, not_predictors="patient_id")
    description = pbi.describe(imputation, by="sex")
    assert description.table.loc["patient_id"].to_numpy().tolist() == [["30", "10", "20", ""]]
    age = description.numbers.loc["age", "", "Overall"]
    assert age[["n", "mean", "missing"]].tolist() == [30, 55, 0]
    assert description.numbers.loc["score", "", "Overall"]["n"] == 100
    assert pbi.describe(imputation).table.loc[("sex", "female"), "Overall"] == "10 (33.3)"
    by_rows = pbi.describe(imputation, subject=False).table
    assert by_rows.loc[("sex", "female"), "Overall"] == "60 (60.0)"
    assert "patient_id" not in by_rows.index


def test_describe_finds_subjects_in_index(visits):
    table = pbi.describe(impute(visits.set_index("patient_id"))).table
    assert table.loc[("sex", "female"), "Overall"] == "10 (33.3)"


def test_report_takes_subjects_from_random_effects(visits):
    imputation = impute(visits.rename(columns={"patient_id": "unit"}), never_impute="score")
    fits = pbi.with_(imputation, "score ~ age + sex + (1 | unit)")
    table = pbi.Report.of(fits).tables["characteristics"]
    assert table.loc[("sex", "female"), "Overall"] == "10 (33.3)"


def test_report_omits_identifiers_from_characteristics(cohort):
    imputation = impute(cohort.data.assign(record_id=np.arange(100) * 7))
    fits = pbi.with_(imputation, lambda d: (d.x.mean(), d.x.var() / len(d)))
    variables = pbi.Report.of(fits).tables["characteristics"].index.get_level_values(0)
    assert "x" in variables
    assert "record_id" not in variables


def test_methods_state_excluded_columns_and_corrections(cohort):
    frame = cohort.data.assign(
        z=cohort.data.z * 1e-9,
        name=[f"patient {i}" for i in range(100)],
        seen=pd.date_range("2020", periods=100).where(np.arange(100) > 0),
    )
    imputation = impute(frame, not_predictors="treated").assign(seen=lambda d: d.seen.dt.day)
    text = " ".join(describe_imputation(imputation))
    assert "did not use treated, name and seen to predict" in text
    assert "Missing values remain in seen." in text
    corrections = [note for note in imputation.notes if note.correction]
    assert corrections
    assert all(note in text for note in corrections)


def test_bootstrap_methods_state_excluded_columns_and_corrections(cohort):
    frame = cohort.data.assign(z=cohort.data.z * 1e-9, name=[f"patient {i}" for i in range(100)])
    result = pbi.bootstrap(frame, "y ~ x", "mice", smf.ols, resamples=20, random_state=1, n_jobs=1)
    assert "did not use name to predict" in result.methods
    corrections = [note for note in result.notes if note.correction]
    assert corrections
    assert all(note in result.methods for note in corrections)


@pytest.mark.parametrize("verbatim", [False, True])
def test_methods_text_names_compatible_draws_only_if_they_ran(verbatim):
    air = pbi.load_dataset("airquality").dropna(subset="Ozone")
    options = {"analysis": "Ozone ~ Solar.R * Temp", "verbatim": verbatim, "random_state": 1}
    with warnings.catch_warnings(action="ignore"):
        text, _ = describe_imputation(pbi.impute(air, m=2, maxit=1, **options))
    assert ("substantive-model-compatible draws for Solar.R" in text) != verbatim
    assert ("predictive mean matching for Solar.R" in text) == verbatim
