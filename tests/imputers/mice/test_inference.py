"""The repairs preserve a known coefficient: short runs of benchmarks/repairs.py, and unit tests."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.data.table import Column, Table
from pybridge_impute.errors import DataError
from pybridge_impute.imputers.mice.repairs.selection import ForwardSelection

SIMULATION = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "repairs.py"))
WIDE = mask_cells(make_correlated_table(60, 45), 0.3, columns=["x0"])
NOISE = np.random.default_rng(1).normal(size=60)


def run_mice(data, **parameters):
    with warnings.catch_warnings(action="ignore"):
        defaults = {"m": 1, "maxit": 1, "engine": "python", "random_state": 1}
        return pbi.impute(data, "mice", **defaults | parameters)


def get_predictors(imp, name):
    row = imp.details["predictor_matrix"].loc[name]
    return set(row.index[row != 0])


@pytest.mark.simulation
@pytest.mark.parametrize(
    "name", ["small trial", "three arms beside noise", "wards within clinics", "small units"]
)
def test_repair_preserves_coefficient(name):
    # With 30 runs the bias has a standard error of up to 5%, and the coverage one of 5 points.
    score = SIMULATION["score"](SIMULATION["SCENARIOS"][name], 30)
    assert score.filled == 1
    assert abs(score.bias) < 0.15
    assert score.coverage >= 0.8


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("analysis", ["x0 ~ dose * x1", ["x0", "dose", "x1"]])
def test_analysis_columns_predict_each_other(analysis, engine):
    data = WIDE.assign(dose=pd.Series(NOISE).mask(WIDE.index % 5 == 0))
    imp = run_mice(data, analysis=analysis, engine=engine)
    assert {"dose", "x1"} <= get_predictors(imp, "x0")
    assert {"x0", "x1"} <= get_predictors(imp, "dose")
    assert len(get_predictors(imp, "x0")) < 15


def test_withheld_records_removed_predictors():
    imp = run_mice(WIDE)
    withheld = set(WIDE.columns[list(imp.withheld[0])])
    assert withheld == set(WIDE.columns[1:]) - get_predictors(imp, "x0") != set()
    assert not run_mice(WIDE, verbatim=True).withheld


def test_analysis_includes_sources_of_passive_outcome():
    data = WIDE.assign(dose=NOISE, change=WIDE.x0 - WIDE.x1)
    options = {"method": {"change": "~ x0 - x1"}, "engine": "r"}
    assert 45 in run_mice(data, **options).withheld[46]
    assert 45 not in run_mice(data, analysis="change ~ dose", **options).withheld[46]


def test_quickpred_keeps_analysis_columns():
    data = WIDE.iloc[:, :3].assign(dose=NOISE)
    assert "dose" not in get_predictors(run_mice(data, quickpred={"mincor": 0.4}), "x0")
    assert "dose" in get_predictors(
        run_mice(data, quickpred={"mincor": 0.4}, analysis="x0 ~ dose"), "x0"
    )


def test_selection_uses_partial_correlation():
    data = WIDE.assign(dose=NOISE, x0=(WIDE.x1 + 0.2 * NOISE).mask(WIDE.x0.isna()))
    data["x0"] += 0.05 * np.random.default_rng(2).normal(size=60)
    assert {"x1", "dose"} <= get_predictors(run_mice(data), "x0")


def test_selection_scores_dummies_jointly():
    site = np.arange(60) % 7
    data = WIDE.assign(x0=WIDE.x0 + 4 * (site == 3), site=[f"s{s}" for s in site])
    assert "site" in get_predictors(run_mice(data), "x0")


def test_selection_skips_factor_with_one_level():
    values = np.column_stack([WIDE.x1 + 0.2 * NOISE, np.zeros(60), WIDE.x1, np.zeros(60)])
    columns = [
        Column(j, j, "nominal", ("a",)) if j % 2 else Column(j, j, "numeric") for j in range(4)
    ]
    selection = ForwardSelection(Table(np.asfortranarray(values), tuple(columns)))
    assert selection.select_predictors(0, [], np.arange(1, 4), 10)[0] == 2


def test_mice_rejects_analysis_with_too_many_coefficients():
    with pytest.raises(DataError, match=r"'x0' has \d+ observed values, too few.*analysis"):
        run_mice(WIDE, analysis=list(WIDE.columns))


@pytest.mark.parametrize(
    ("rows", "analysis", "used"),
    [(900, None, True), (9500, None, False), (9500, "x0 ~ school", True)],
)
def test_mice_drops_large_factor_only_if_costly_and_not_analysed(rows, analysis, used):
    data = mask_cells(make_correlated_table(rows, 2), columns=["x0"])
    imp = run_mice(data.assign(school=[f"s{row % 150}" for row in range(rows)]), analysis=analysis)
    assert ("school" in get_predictors(imp, "x0")) == used == (not imp.withheld)
