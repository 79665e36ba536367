from importlib import import_module
from inspect import signature

import numpy as np
import pytest
from support import evaluate_rscript, make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError
from pybridge_impute.studies import STUDIES, lecture


def test_run_reproduces_the_airquality_model():
    report = lecture.run(repeats=2, n_jobs=1)
    pooled = evaluate_rscript(
        """
        set.seed(1)
        imp <- mice::mice(airquality, method = "pmm", m = 10, printFlag = FALSE)
        result <- summary(mice::pool(with(imp, lm(Ozone ~ Temp + Wind))))$estimate
        """
    )
    np.testing.assert_allclose(report.tables["pooled"]["estimate"], pooled, rtol=1e-10)
    assert " is omitted, " not in report.html()
    methods = report.tables["methods"]
    assert len(methods) == 12 and methods["rows"].iloc[:3].tolist() == [111, 116, 153]
    assert report.tables["claims"]["held"].tolist() == ["yes"] * 5
    assert report.tables["cross_checks"]["verdict"].tolist() == ["identical"] * 2


def test_run_reproduces_oly12_pattern_counts(shared_file):
    oly12 = pbi.read_table(shared_file("oly12.csv"))
    assert lecture._count_oly12_patterns(oly12)["here"].tolist() == [8, 3648, 5390, 289]
    assert lecture._count_oly12_patterns(oly12.head(5000))["here"].iloc[1] < 3648


def test_run_quotes_unusual_column_names():
    names = ["weight (kg)", "if", "a`b\\c", "Größe", "x.1"]
    table = mask_cells(make_correlated_table(40, 5)).set_axis(names, axis=1)
    formula = lecture._format_formula(names[0], names[1:])
    fits = pbi.with_(pbi.impute(table, "mice", engine="python", m=2, random_state=1), formula)
    assert len(pbi.pool(fits)) == 5


def test_run_rejects_complete_data():
    with pytest.raises(DataError, match="ampute"):
        lecture.run(make_correlated_table(20, 3))


@pytest.mark.parametrize("name", STUDIES)
def test_studies_share_their_parameters(name):
    run = import_module(f"pybridge_impute.studies.{name.replace('-', '_')}").run
    options = list(signature(run).parameters)
    assert options[:5] == ["data", "random_state", "repeats", "n_jobs", "progress"]
