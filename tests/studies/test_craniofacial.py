import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.studies import craniofacial, skulls


@pytest.fixture(scope="module")
def report():
    return craniofacial.run(repeats=2, n_jobs=1)


def test_synthetic_table_has_published_moments():
    table = skulls.make_synthetic_table()
    months = table.pop("age_months")
    assert (table.shape, months.min(), months.max()) == ((32, 42), 4, 190)
    np.testing.assert_allclose(table.mean(), skulls.TABLE_2["mean"])
    np.testing.assert_allclose(table.var(), skulls.TABLE_2["variance"])


def test_run_mask_equals_r_script(report):
    in_r = evaluate_rscript(
        """
        set.seed(123)
        truth <- as.matrix(data); masked <- truth
        masked[sample(length(truth), 268, replace = TRUE)] <- NA
        rmse <- function(x) mean(sqrt(colMeans((as.matrix(x) - truth)^2)))
        means <- apply(masked, 2, function(x) replace(x, is.na(x), mean(x, na.rm = TRUE)))
        forest <- missForest::missForest(data.frame(masked), backend = "randomForest")$ximp
        result <- c(rmse(means), rmse(forest))
        """,
        data=skulls.make_synthetic_table().drop(columns="age_months"),
    )
    ours = report.tables["rmse"].loc[["Mean", "Random forest"], "One mask in R"]
    np.testing.assert_allclose(ours, in_r, rtol=1e-10)


def test_report_includes_published_values(report, tmp_path):
    rmse, held = report.tables["rmse"], report.tables["claims"]["held"]
    assert rmse.loc["Random forest", "paper"] == 1.4817
    assert rmse["mean"]["MICE, repaired"] < rmse["mean"]["Mean"] < rmse["mean"]["MICE"]
    assert held["The forest has the lowest RMSE"] == "yes"
    assert held["The paper's errors are over the masked cells"] == "no"
    assert report.tables["wins"]["mean"].sum() == pytest.approx(42, abs=1)
    assert set(report.tables["cross_checks"]["verdict"]) == {"identical"}
    page = report.save(tmp_path).read_text()
    assert " is omitted, " not in page
    assert "add up to 245" in page and "MOR-ZMsR and ZMs-MO keep" in page
    assert "synthetic" in report.title and "synthetic" in (tmp_path / "source.csv").read_text()


@pytest.mark.usefixtures("deferred_figures")
def test_report_survives_a_failed_age_test():
    report = craniofacial.run(make_correlated_table(20, 3).assign(age=np.nan), repeats=1, n_jobs=1)
    assert report.tables["claims"]["held"]["Values are missing completely at random"] == "undecided"
    assert "cross_checks" in report.tables and "mcar_tests" not in report.tables


def test_claims_depend_on_the_data():
    unrelated = mask_cells(make_correlated_table(40, 4, correlation=0), 0.05).assign(
        site="a", id=range(40)
    )
    report = craniofacial.run(unrelated, repeats=3, n_jobs=1)
    assert report.tables["claims"]["held"]["The forest has the lowest RMSE"] == "no"
    assert "not the paper's measurements" in report.caution
    assert "synthetic" not in report.html()


def test_select_measurements_drops_codes_and_zero_codes(shared_file):
    howell = pbi.read_table(shared_file("howell.csv"))
    table, covariate, choices = skulls.select_measurements(howell, None, None, len(howell), 1)
    assert list(table.columns) == list(howell.columns[4:])
    unmeasured = "BRR LAR OSR BAR RFA RPA ROA BSA SBA SLA TBA"
    assert " ".join(table.columns[table.isna().any()]) == unmeasured
    assert (table["GLS"] == 0).sum() == 38
    assert covariate.name == "size" and "PopNum" in choices[0]
    table, _, choices = skulls.select_measurements(howell, None, None, None, 1)
    assert table.shape == (32, 82) and "32 rows were drawn" in choices[0]


def test_select_measurements_aligns_age_with_rows():
    data = make_correlated_table(200, 4).assign(
        Age=lambda table: table.x0 * 2, agent=np.sqrt(range(200))
    )
    table, age, _ = skulls.select_measurements(data, None, None, 50, 1)
    assert list(table.columns) == ["x0", "x1", "x2", "x3", "agent"]
    pd.testing.assert_series_equal(age, 2 * table.x0, check_names=False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": "x0, x1"}, DataError, "3 columns"),
        ({"columns": ["x0", "x11"]}, ParameterError, "Did you mean 'x1'"),
        ({"age": "years"}, ParameterError, "age names 'years'"),
        ({"rows": 31}, ParameterError, "from 10 to 30"),
    ],
)
def test_run_rejects_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        craniofacial.run(make_correlated_table(30, 4), **options)
