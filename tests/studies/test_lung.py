import numpy as np
import pytest
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.studies import lung


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(lung, "RATES", [0.5, 1.0])
    monkeypatch.setattr(lung, "FOLDS", 2)


def test_substitute_data_excludes_early_censoring():
    everyone, table = pbi.load_dataset("survival::lung"), lung.load_substitute_data()
    lost = everyone.drop(table.index)
    assert len(lost) == 42 and (lost.status == 1).all() and (lost.time < 365).all()
    assert (everyone.status[table.index[~table.survived]] == 2).all()


def test_puk_kernel_halves_at_half_width():
    assert lung.compute_puk_kernel(np.zeros((1, 2)), np.array([[0, 0], [0.3, 0.4]])).tolist() == [
        [1, 0.5]
    ]


def test_run_completes_on_substitute_data(small):
    report = lung.run(repeats=1, n_jobs=1)
    tables = report.tables
    assert "substitute" in report.caution and "ph.ecog, meal.cal or both" in report.html()
    assert tables["error"]["mean"]["Mean"] < tables["error"]["mean"]["Hot deck"]
    assert " is omitted, " not in report.html()
    assert tables["little"]["tables"].tolist() == [1, 1]
    assert tables["auc"].shape == (6, 8) and tables["auc"].notna().all(axis=None)
    assert tables["external_auc"].shape == (5, 8) and tables["external_auc"].notna().all(axis=None)
    assert tables["logistic_auc"]["paper"].tolist() == [0.62, 0.68, 0.68, 0.65, 0.67]
    matching = tables["matching_share"]
    reached = matching.best_auc >= matching.auc_after_imputing
    assert matching.matching_share.notna().tolist() == reached.tolist()
    assert tables["cross_checks"]["verdict"].tolist() == ["identical"]


def test_run_accepts_mixed_types(small, monkeypatch):
    monkeypatch.setattr(lung, "CLASSIFIERS", {lung.LOGISTIC: lung.CLASSIFIERS[lung.LOGISTIC]})
    table = mask_cells(make_mixed_table(150), 0.25, columns=["weight"]).assign(
        patient_id=range(150)
    )
    report = lung.run(table, outcome="sex", categorical="stage", repeats=1, n_jobs=1)
    assert "stage, weight or both" in report.html() and "patient_id" not in report.html()
    assert report.tables["auc"].min(axis=None) > 0.75
    assert report.tables["claims"]["held"]["Complete data gives an AUC of 0.61 to 0.72"] == "no"


def test_run_survives_naniar_failure(small, monkeypatch, tmp_path):
    monkeypatch.setattr(lung, "CLASSIFIERS", {lung.LOGISTIC: lung.CLASSIFIERS[lung.LOGISTIC]})
    table = lung.load_substitute_data().assign(months=lambda d: 12 * d.age)
    with pytest.warns(UserWarning, match="naniar failed. RError"):
        report = lung.run(table, outcome="survived", repeats=1, n_jobs=1)
    assert "naniar is omitted" in report.save(tmp_path).read_text()
    assert report.tables["cross_checks"]["verdict"].tolist() == ["identical"]


def test_claim_is_undecided_if_its_check_fails(small):
    wide = pbi.compare(make_correlated_table(10, 12), "mean", rate=lung.RATES, by="rows", repeats=1)
    tests, claim = lung._run_little_tests(wide, 1)
    assert tests.empty and claim.held is None
    assert "2 could not be tested" in claim.evidence


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ParameterError, "--outcome.*'smoker', 'sex'"),
        ({"outcome": "stage"}, DataError, "two values"),
        ({"outcome": "sex", "predictors": "weight,height"}, ParameterError, "categorical"),
        ({"outcome": "sex"}, DataError, "incomplete"),
    ],
)
def test_run_rejects_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        lung.run(make_mixed_table(100), **options)
