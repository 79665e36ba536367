"""missForest's overall errors."""

import numpy as np
import pytest
from support import evaluate_rscript, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

FULL = make_mixed_table(60).drop(columns="smoker").astype({"sex": "category", "visits": float})
DATA = mask_cells(FULL, columns=["weight", "height", "sex", "region"])


def test_missforest_errors_match_r():
    code = "set.seed(1); result <- missForest::missForest(d, ntree = 10, xtrue = full)[-1]"
    expected = evaluate_rscript(code, d=DATA, full=FULL)
    imp = pbi.impute(DATA, "missforest", ntree=10, xtrue=FULL, random_state=1)
    assert imp.overall_oob_error[["nrmse", "pfc"]].tolist() == pytest.approx(expected["OOBerror"])
    assert imp.true_error[["nrmse", "pfc"]].tolist() == pytest.approx(expected["error"])


def test_missforest_true_error_includes_non_predictors():
    imp = pbi.impute(
        DATA, "missforest", ntree=10, xtrue=FULL, not_predictors="sex", engine="python"
    )
    mismatch_count = (imp.complete() != FULL)[["sex", "region"]].sum().sum()
    assert imp.true_error["pfc"] == mismatch_count / DATA[["sex", "region"]].isna().sum().sum()
    assert list(imp.oob_error.index) == ["weight", "height", "sex", "region"]
    assert np.isfinite(imp.overall_oob_error).all()


@pytest.mark.parametrize(
    ("xtrue", "message"), [(FULL[:5], "shape"), (DATA, "missing values"), (FULL[::-1], "differs")]
)
def test_missforest_rejects_mismatched_xtrue(xtrue, message):
    with pytest.raises((DataError, ParameterError), match=message):
        pbi.impute(DATA, "missforest", xtrue=xtrue, engine="python")
