"""Blocks, clusters and the ways to name mice's methods, against a fresh Rscript."""

import warnings

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells, to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError
from pybridge_impute.imputers.mice.methods import METHODS

ALL = ["age", "bmi", "hyp", "chl"]

# id: (further arguments of mice(nhanes2), parameters)
BLOCKS = {
    "one": ('list(c("age", "bmi", "hyp", "chl"))', {"blocks": [ALL]}),
    "mixed-types": ('list(c("bmi", "hyp"), "chl")', {"blocks": [["bmi", "hyp"], "chl"]}),
    "order": ('list("hyp", c("chl", "bmi"))', {"blocks": [["hyp"], ["chl", "bmi"]]}),
    "overlap": (
        'list(c("bmi", "chl"), c("chl", "hyp"))',
        {"blocks": [["bmi", "chl"], ["chl", "hyp"]]},
    ),
    "later-method": (
        'list(c("bmi", "chl"), "hyp"), method = c("norm", "logreg")',
        {"blocks": [["bmi", "chl"], ["hyp"]], "method": {"chl": "norm"}},
    ),
    "method-by-block": (
        'list(c("bmi", "chl"), "hyp"), method = c("norm", "pmm")',
        {"blocks": [["bmi", "chl"], ["hyp"]], "method": ["norm", "pmm"]},
    ),
    "later-predictors": (
        'list(B = c("bmi", "chl"), hyp = "hyp"), '
        "pred = rbind(B = c(1, 1, 0, 1), hyp = c(1, 1, 0, 1))",
        {"blocks": [["bmi", "chl"], ["hyp"]], "predictor_matrix": {"chl": ["age"]}},
    ),
    "reversed": (
        'list(c("bmi", "chl"), "hyp"), visitSequence = "arabic"',
        {"blocks": [["bmi", "chl"], ["hyp"]], "visit_sequence": "arabic"},
    ),
    "left-out": ('list(c("bmi", "chl"))', {"blocks": [["bmi", "chl"]], "verbatim": True}),
}

SCHOOL = np.random.default_rng(0).permutation(120) // 8
PUPILS = mask_cells(
    make_correlated_table(120, 3).assign(
        x0=lambda t: t.x0 + SCHOOL % 4, x1=lambda t: t.x1 + SCHOOL % 3
    ),
    columns=["x0", "x1"],
)
NAMED = PUPILS.assign(school=[f"S{number:02}" for number in SCHOOL])
IN_SCHOOLS = {"x0": {"x2": 1, "school": -2}}
MULTILEVEL = ("2l.pan", "2l.norm", "2l.lmer")


def run_mice(data, **parameters):
    with warnings.catch_warnings(action="ignore"):
        return pbi.impute(data, "mice", **{"m": 1, "maxit": 2, "random_state": 3} | parameters)


@pytest.fixture(scope="module")
def r_results():
    lines = [
        f'result[["{case}"]] <- run(mice::nhanes2, blocks = {code})'
        for case, (code, _) in BLOCKS.items()
    ]
    return evaluate_rscript(
        """run <- function(...) mice::complete(mice::mice(..., m = 1, maxit = 2, seed = 3))
        result <- list(methods = grep("^mice.impute.", getNamespaceExports("mice"), value = TRUE))
        d$school <- as.integer(factor(d$school))
        result$joint <- run(d, blocks = list(B = c("school", "x0", "x1")), method = "panImpute",
                            pred = rbind(B = c(x0 = 1, x1 = 1, x2 = 2, school = -2)))
        p <- mice::make.predictorMatrix(d[-2]); p["x0", "school"] <- -2
        for (name in methods) result[[name]] <- run(d[-2], method = name, pred = p)
        """
        + "\n".join(lines),
        d=NAMED,
        methods=np.array(MULTILEVEL),
    )


def test_methods_table_lists_all_mice_methods(r_results):
    assert {name.removeprefix("mice.impute.") for name in r_results["methods"]} == {
        *(name for name in METHODS if METHODS[name].package == "mice"),
        "passive",
    }


@pytest.mark.parametrize(
    ("parameters", "draws"),
    [
        ({}, True),
        ({"method": "norm.predict"}, False),
        ({"method": {"x": "norm.predict"}}, False),
        ({"method": pd.Series({"x": "2lonly.mean"})}, False),
        ({"method": np.array(["", "mean"])}, False),
        ({"method": ("pmm", "~ x + 1")}, True),
        ({"default_method": ("mean", "logreg", "polyreg", "polr")}, False),
        ({"default_method": ("mean", "logreg", "polyreg", "polr"), "method": "pmm"}, True),
    ],
)
def test_draws_supports_every_method_format(parameters, draws):
    assert pbi.Mice(**parameters).draws is draws


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("case", BLOCKS)
def test_blocks_match_r(case, engine, r_results):
    imp = run_mice(pbi.load_dataset("mice::nhanes2"), engine=engine, **BLOCKS[case][1])
    actual, expected = pd.DataFrame(to_cells(imp.complete())), pd.DataFrame(r_results[case])
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-9)


def test_blocks_leave_only_unlisted_column_missing():
    data = pbi.load_dataset("mice::nhanes2")
    imp = run_mice(data, blocks=[["bmi", "chl"]], engine="python")
    assert imp.complete().isna().sum().tolist() == [0, 0, data.hyp.isna().sum(), 0]
    assert "'hyp', in no visited block" in " ".join(imp.notes)


def test_blocks_reject_joint_method_with_other_method():
    with pytest.raises(ParameterError, match="joint method"):
        run_mice(PUPILS, blocks=[["x0", "x1"]], method={"x0": "norm", "x1": "panImpute"})


@pytest.mark.parametrize("data", [NAMED, PUPILS.assign(school=SCHOOL + 1)], ids=["text", "numbers"])
def test_joint_block_uses_its_cluster(data, r_results):
    imp = run_mice(
        data,
        blocks=[["school", "x0", "x1"]],
        method="panImpute",
        predictor_matrix={"x0": {"x2": 2, "school": -2}},
    )
    assert imp.complete().x0.tolist() == r_results["joint"]["x0"]


@pytest.mark.parametrize("method", MULTILEVEL)
def test_text_cluster_matches_integer_cluster(method, r_results):
    imp = run_mice(NAMED.drop(columns="x1"), method=method, predictor_matrix=IN_SCHOOLS)
    assert imp.complete().x0.tolist() == r_results[method]["x0"]
    assert imp.complete().school.equals(NAMED.school)


def test_text_cluster_is_categorical_predictor():
    truth = NAMED.assign(x1=10.0 * (SCHOOL % 2) + PUPILS.x2)
    data = truth.mask(NAMED.isna())
    imp = run_mice(data, method={"x0": "2l.pan"}, predictor_matrix=IN_SCHOOLS)
    assert (imp.complete().x1 - truth.x1).abs().max() < 3


def test_mice_uses_high_cardinality_cluster():
    data = PUPILS.assign(school=[f"F{row * 2 // 3}" for row in range(120)])
    imp = run_mice(data, method={"x0": "2l.pan"}, predictor_matrix=IN_SCHOOLS)
    assert imp.complete().notna().all(axis=None)
    assert imp.details["predictor_matrix"].loc["x0", "school"] == -2


def test_mice_rejects_missing_cluster():
    data = NAMED.assign(school=NAMED.school.shift())
    with pytest.raises(DataError, match="cluster 'school' has missing values"):
        run_mice(data, method={"x0": "2l.pan"}, predictor_matrix=IN_SCHOOLS)


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("method", ["polyreg", "polr"])
@pytest.mark.parametrize("levels", [["a", "c"], ["a", "b", "c"]], ids=["two", "one-unused"])
def test_mice_fills_single_missing_binary_value(levels, method, engine):
    x = np.linspace(-1, 1, 60)
    group = pd.Categorical(np.where(x + np.resize([-0.2, 0.2], 60) > 0, "c", "a"), levels)
    group[-1] = np.nan
    imp = run_mice(pd.DataFrame({"x": x, "group": group}), method=method, engine=engine)
    assert imp.complete().group.iloc[-1] == "c"


@pytest.mark.parametrize("method", [{"region": "norm"}, {"region": "logreg"}, {"weight": "polr"}])
def test_verbatim_inapplicable_method_requires_r_engine(method):
    with pytest.raises(ParameterError, match=f"'{next(iter(method))}'.*engine=\"r\""):
        run_mice(mask_cells(make_mixed_table(60)), method=method, engine="python", verbatim=True)
