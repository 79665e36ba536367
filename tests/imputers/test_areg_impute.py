"""aregImpute against a live Rscript, and its corrections."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import RError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")


def test_pool_matches_fit_mult_impute():
    data = mask_cells(make_mixed_table(150), 0.1)[["weight", "height", "sex", "region"]]
    options = {"linear": "height", "nk": 4, "match": "kclosest"}
    imputation = pbi.impute(data, "areg_impute", verbatim=True, random_state=1, **options)
    expected = evaluate_rscript(
        """library(Hmisc); data$sex <- factor(data$sex); set.seed(1)
        imputed <- aregImpute(~ weight + I(height) + sex + region, data, nk = 4, match = "kclosest")
        fit <- fit.mult.impute(weight ~ height + sex + region, lm, imputed, data)
        result <- list(cells = imputed$imputed$weight, estimate = unname(coef(fit)),
             variance = unname(diag(fit$var)), r_squared = imputed$rsq[["weight"]])""",
        data=data,
    )
    pooled = pbi.pool(pbi.with_(imputation, "weight ~ height + sex + region"))
    assert_allclose(imputation.imputed("weight"), expected["cells"], rtol=1e-12)
    assert_allclose(pooled.estimate, expected["estimate"], rtol=1e-8)
    assert_allclose(pooled.std_error**2, expected["variance"], rtol=1e-8)
    assert_allclose(imputation.details["r_squared"]["weight"], expected["r_squared"])


def test_areg_impute_keeps_r_cells_where_valid():
    data = mask_cells(make_correlated_table(100, 3), 0.1)
    default, verbatim = (
        pbi.impute(data, "areg_impute", verbatim=verbatim, random_state=1).long()
        for verbatim in (False, True)
    )
    assert default.equals(verbatim)


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.RWarning")
def test_areg_impute_accepts_rare_category():
    data = mask_cells(make_correlated_table(100, 3).assign(site=["c"] + ["a", "b"] * 49 + ["a"]))
    data.loc[0, "site"] = "c"
    with pytest.raises(RError, match="too few unique values"):
        pbi.impute(data, "areg_impute", verbatim=True, random_state=1)
    assert pbi.impute(data, "areg_impute", random_state=1).complete().notna().all(axis=None)


def test_areg_impute_defers_derived_column():
    truth = make_correlated_table(300, 3, correlation=0.8)
    data = mask_cells(truth, 0.18, columns=["x0"]).assign(total=lambda t: t.x0 + t.x1)

    def compute_correlation(**options):
        imputed = pbi.impute(data, "areg_impute", random_state=1, **options).imputed("x0")
        return np.corrcoef(imputed.mean(axis=1), truth.x0[imputed.index])[0, 1]

    assert compute_correlation() > 0.7 > compute_correlation(verbatim=True)
