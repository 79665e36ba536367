"""Passive and multilevel imputation, where unmodified mice can impute noise."""

import numpy as np
import pandas as pd
import pytest
from support import make_mixed_table, mask_cells, run_rscript

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

TRUTH = make_mixed_table(300)[["weight", "height"]].assign(
    waist=lambda t: t.weight + 3 * np.sin(t.index)
)
DATA = TRUTH.assign(weight=TRUTH.weight.mask(TRUTH.index % 3 == 0))
MISSING = DATA.weight.isna()
BMI = {"bmi": "~ weight / (height / 100)^2"}


def run_mice(data, **parameters):
    return pbi.impute(data, "mice", **{"m": 1, "maxit": 2, "random_state": 1} | parameters)


def compute_bmi(table):
    return table.weight / (table.height / 100) ** 2


def test_passive_column_does_not_predict_its_source():
    data = DATA.assign(bmi=compute_bmi, log_bmi=lambda t: np.log(t.bmi))
    method = BMI | {"log_bmi": "~ log(bmi)"}
    repaired, uncorrected = (
        run_mice(data, method=method, verbatim=verbatim).imputed("weight")[0].corr(TRUTH.weight)
        for verbatim in (False, True)
    )
    assert repaired > 0.9  # waist gives weight to within 3 kg
    assert uncorrected < repaired - 0.1


@pytest.mark.parametrize("order", [None, "monotone", ["log_bmi", "bmi", "weight"]])
def test_passive_columns_match_formulas_in_any_order(order):
    data = DATA.assign(bmi=compute_bmi, log_bmi=lambda t: np.log(t.bmi)).iloc[:, ::-1]
    table = run_mice(data, method=BMI | {"log_bmi": "~ log(bmi)"}, visit_sequence=order).complete()
    np.testing.assert_allclose(table.bmi, compute_bmi(table))
    np.testing.assert_allclose(table.log_bmi, np.log(table.bmi))


@pytest.mark.parametrize("test", ["arm == 20", 'arm == "20"', "arm %in% c(20)"])
def test_passive_formula_reads_numeric_category_labels(test, tmp_path):
    data = DATA.assign(arm=[10, 20] * 150)
    data["dose"] = data.weight * (data.arm == 20)
    data["band"] = (5 + 2.0 * (data.weight > 70)).mask(MISSING)
    method = {"dose": f"~ weight * ({test})", "band": "~ ifelse(weight > 70, 7, 5)"}
    imp = run_mice(data, method=method, categorical=["arm", "band"])
    table = imp.complete()
    assert table.dose.tolist() == (table.weight * (table.arm == 20)).tolist()
    assert table.band.tolist() == np.where(table.weight > 70, 7, 5).tolist()
    if "%in%" in test:
        run_rscript(imp.to_r_script(tmp_path))
        np.testing.assert_allclose(pd.read_csv(tmp_path / "completed.csv")[list(table)], table)


SITE = (7 * TRUTH.index) % 10
LEVELS = DATA[["weight", "height"]].assign(weight=DATA.weight + 6 * SITE, site=SITE)
TWO_LEVEL = {"method": {"weight": "2l.lmer"}, "maxit": 1}
NESTED = TWO_LEVEL | {"predictor_matrix": {"weight": {"site": -2, "height": 1}}}


def test_cluster_is_invariant_to_roles_and_offset():
    expected = run_mice(LEVELS, **NESTED).imputed("weight")
    assert expected[0].corr(TRUTH.weight + 6 * SITE) > 0.6
    dated = LEVELS.assign(site=SITE + 20_240_000)
    assert run_mice(dated, not_predictors=["site"], **NESTED).imputed("weight").equals(expected)


@pytest.mark.parametrize("parameters", [TWO_LEVEL, NESTED | {"donors": 3}])
def test_mice_reports_lme4_failure(parameters):
    with pytest.raises(DataError, match="lme4 could not fit the model for 'weight'"):
        run_mice(LEVELS, **parameters)
    assert any("lme4" in note for note in run_mice(LEVELS, verbatim=True, **parameters).notes)


MIXED = mask_cells(make_mixed_table(60))


@pytest.mark.parametrize(
    ("column", "method"), [("stage", "polr"), ("region", "lda"), ("weight", "rf")]
)
def test_mice_samples_observed_values_without_predictors(column, method):
    imp = run_mice(MIXED, method={column: method}, predictor_matrix={column: []}, maxit=1)
    assert imp.complete()[column].isin(MIXED[column].dropna()).all()


@pytest.mark.parametrize(("column", "method"), [("sex", "midastouch"), ("smoker", "polyreg")])
def test_mice_rejects_inapplicable_method(column, method):
    with pytest.raises(DataError, match=f"does not suit '{column}'.*'logreg'"):
        run_mice(MIXED, method={column: method})


@pytest.mark.parametrize(
    "parameters",
    [
        {"default_method": 3},
        {"blocks": 3},
        {"blots": {"sex": 3}},
        {"predictor_matrix": {"sex": {"weight": "x"}}},
    ],
)
def test_mice_rejects_malformed_options(parameters):
    with pytest.raises(ParameterError, match=next(iter(parameters))):
        run_mice(MIXED, **parameters)


def test_pan_is_independent_of_previous_calls():
    # These sizes leave pan with a spare normal deviate after each call.
    options = NESTED | {"method": {"weight": "2l.pan"}, "m": 1, "maxit": 1}
    for iterations in (3, 4):
        first, second = (
            run_mice(LEVELS, **options, r_args={"paniter": iterations}).imputed("weight")
            for _ in "ab"
        )
        assert first.equals(second)
