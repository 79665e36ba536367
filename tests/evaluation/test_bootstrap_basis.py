"""Every resample uses the spline knots and centres of the original data."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError


@pytest.fixture(scope="module")
def table():
    """Synthetic. y is exactly linear in x0, so only a new basis can change a coefficient."""
    complete = make_correlated_table(80, 3)
    return mask_cells(complete.assign(y=1 + 2 * complete.x0), columns=["x1"])


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("y ~ ns(x0, 3) + bs(x1, df = 4)", None),
        ("y ~ poly(x0, 2) + cut(x2, 2)", None),
        ("scale(y) ~ scale(x0):I(x1 > median(x1))", None),
        ("y ~ bs(x0, df=4) + center(x1)", smf.ols),
        ("scale(y) ~ cr(x0, df=3) - 1", smf.ols),
    ],
)
def test_bootstrap_exact_fit_has_constant_coefficients(table, formula, model):
    result = pbi.bootstrap(table, formula, "mean", model, resamples=10, random_state=0)
    assert not result.failures
    assert_allclose(result.resamples, np.tile(result.original, (10, 1)), atol=1e-8)


def test_bootstrap_uses_knots_of_original_data(table):
    data = table.assign(y=np.sin(2 * table.x0) + table.x2)[["y", "x0", "x1"]]
    knots = ", ".join(map(str, [*np.sort(data.x0)[[4, -5]].tolist(), data.x0.median()]))
    # mice would get the formula's terms, and compute its own knots in each resample.
    options = {"method": "stochastic_regression", "resamples": 10, "random_state": 0}
    free, fixed = (
        pbi.bootstrap(data, f"y ~ rcs(x0, {explicit}) + x1", **options).resamples
        for explicit in ("3", f"c({knots})")
    )
    assert_allclose(free, fixed, rtol=1e-8)


def test_bootstrap_requires_knots_for_nested_spline(table):
    def fit_spline(spline):
        return pbi.bootstrap(
            table, lambda d: smf.ols(f"x2 ~ {spline}", d).fit(), "mean", resamples=10
        )

    with pytest.raises(ParameterError, match="other knots in each sample"):
        fit_spline("bs(x0, df=4)")
    assert not fit_spline("bs(x0, knots=[0], lower_bound=-5, upper_bound=5)").failures


def test_bootstrap_does_not_warn_of_withheld_outcome(table):
    result = pbi.bootstrap(table, "x2 ~ x1", pbi.Mice(method="norm.predict"), resamples=10)
    assert "was excluded" not in " ".join(result.notes)


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize("model", ["lm", smf.ols])
def test_compare_uses_basis_of_unmasked_data(table, model):
    result = pbi.compare(
        table,
        ["mean"],
        columns=["x2"],
        analysis="y ~ scale(x0)",
        analysis_args={"model": model},
        resample=True,
        repeats=3,
        random_state=0,
    )
    rows = result.coefficients.query("term == 'scale(x0)'")
    assert len(rows) == 9
    assert_allclose(rows.estimate, 2 * table.x0.std(ddof=int(model == "lm")))
