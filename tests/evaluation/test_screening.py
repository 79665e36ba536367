"""Columns are screened once on the complete table, never on a subset. Synthetic data."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
FAST_OPTIONS = {"resamples": 20, "random_state": 1}
CALLS = {
    "ampute": lambda data, **more: pbi.ampute(data, random_state=1, **more),
    "bootstrap": lambda data, **more: pbi.bootstrap(
        data, pd.DataFrame.mean, "mean", **FAST_OPTIONS, **more
    ),
    "validate": lambda data, **more: pbi.validate(data, "y", "mean", **FAST_OPTIONS, **more),
    "compare": lambda data, **more: pbi.compare(
        data, "mean", outcome="y", analysis=compute_x1_mean, repeats=3, random_state=1, **more
    ),
}


def compute_x1_mean(table):
    return table.x1.mean(), table.x1.sem() ** 2


@pytest.fixture(scope="module")
def table():
    return mask_cells(make_correlated_table(120, 2), 0.1).assign(y=[0, 1, 1, 0] * 30)


def has_failures(result):
    return not isinstance(result, pd.DataFrame) and len(result.failures) > 0


@pytest.mark.parametrize("call", CALLS)
def test_screening_rejects_missing_code_unless_declared_real(table, call):
    coded = table.assign(item=np.resize([1, 2, 3, 4, 5, 3, -99], 120))
    with pytest.raises(DataError, match=r"pass real_values=\{'item': \[-99\]\}"):
        CALLS[call](coded)
    assert not has_failures(CALLS[call](coded, real_values={"item": [-99]}))


@pytest.mark.parametrize("call", ["bootstrap", "validate", "compare"])
def test_screening_keeps_real_value_in_subset(table, call):
    # Without the one 120, the 99s are the highest values, far above the rest.
    data = table.assign(days=[120, *[99] * 9, *np.resize([1, 2, 3, 4, 5], 110)])
    with pytest.raises(DataError, match="usual code"):
        pbi.impute(data[1:], "mean")
    assert not has_failures(CALLS[call](data))


def test_compare_rejects_missing_codes_in_test_table(table):
    test = table.assign(x0=table.x0.mask(table.index < 5, -999))
    with pytest.raises(DataError, match="'x0' holds -999"):
        pbi.compare(table, "mean", outcome="y", test=test)


@pytest.mark.parametrize(
    "method", ["mean", pbi.Mice(m=2, maxit=1, engine="python")], ids=["mean", "mice"]
)
@pytest.mark.parametrize(("usual", "rare"), [(1, 0), (True, False), ("yes", "no")])
def test_screening_does_not_detect_checkbox_in_subset(table, method, usual, rare):
    data = table.assign(consent=[rare, *[None] * 9, *[usual] * 110])

    def count_missing(completed):
        return completed.isna().sum()

    result = pbi.bootstrap(data, count_missing, method, **FAST_OPTIONS)
    assert not result.failures
    assert not result.resamples.any(axis=None)


def test_screening_keeps_masked_categories(table):
    data = table.assign(ward=[f"w{k}" for k in range(40)] * 3)
    result = pbi.compare(data, "mode", rate=0.6, repeats=2, random_state=1)
    assert result.summary().unfilled.item() == 0


@pytest.mark.parametrize(
    ("formula", "model"), [("y ~ x1", None), ("y ~ np.exp(x1)", smf.ols)], ids=["R", "Python"]
)
def test_screening_passes_model_as_imputer_analysis(table, formula, model):
    seen = set()

    @dataclass(kw_only=True, eq=False, repr=False)
    class Spy(pbi.Mice):
        def fill(self, job, stream):
            seen.add(tuple(job.table.labels(np.flatnonzero(job.analysed))))
            return super().fill(job, stream)

    spy = Spy(m=2, maxit=1, engine="python")
    pbi.bootstrap(table, formula, spy, model, resamples=10, random_state=1)
    assert seen == {("x1", "y")}
    seen.clear()
    pbi.compare(table, spy, analysis=formula, analysis_args={"model": model}, repeats=1)
    assert seen == {("x1", "y")}
