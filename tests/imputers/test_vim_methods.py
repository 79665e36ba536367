"""VIM's hotdeck and irmi, compared with R."""

import numpy as np
import pandas as pd
import pytest
from support import (
    evaluate_rscript,
    make_correlated_table,
    make_mixed_table,
    mask_cells,
    run_rscript,
    to_cells,
)

import pybridge_impute as pbi
from pybridge_impute.errors import ParameterError, RWarning

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

COST = (make_mixed_table(80, seed=1).weight - 66).clip(lower=0)
FULL = make_mixed_table(80).assign(cost=COST, visits=lambda d: d.visits + 3)
DATA = mask_cells(FULL, 0.1, columns=FULL.columns.drop(["height", "region"]))

CASES = {
    "random": ("vim_hotdeck", {}, "hotdeck(d, imp_var = FALSE)"),
    "sorted": (
        "vim_hotdeck",
        {"ord_var": "height", "domain_var": ["region"]},
        'hotdeck(d, ord_var = "height", domain_var = "region", imp_var = FALSE)',
    ),
    "some": (
        "vim_hotdeck",
        {"variable": ["sex", "weight"], "ord_var": ["stage", "visits"]},
        'hotdeck(d, c("sex", "weight"), c("stage", "visits"), imp_var = FALSE)',
    ),
    "irmi": ("vim_irmi", {"maxit": 3}, "irmi(d, maxit = 3, imp_var = FALSE)"),
    "two parts": (
        "vim_irmi",
        {"maxit": 2, "mixed": ["cost"], "count": ["visits"], "noise": False},
        'irmi(d, maxit = 2, mixed = "cost", count = "visits", noise = FALSE, imp_var = FALSE)',
    ),
}


@pytest.fixture(scope="module")
def r_results():
    calls = ", ".join(f"`{case}` = {{set.seed(4); {code}}}" for case, (*_, code) in CASES.items())
    return evaluate_rscript(
        f"""library(VIM); d$sex <- factor(d$sex)
        result <- list({calls})""",
        d=DATA,
    )


@pytest.mark.parametrize("case", CASES)
def test_vim_methods_match_r(r_results, case):
    method, options, _ = CASES[case]
    assert (
        to_cells(pbi.impute(DATA, method, random_state=4, **options).complete()) == r_results[case]
    )


@pytest.mark.parametrize("case", ["sorted", "irmi"])
def test_exported_script_reproduces_cells(r_results, case, tmp_path):
    method, options, _ = CASES[case]
    run_rscript(pbi.impute(DATA, method, random_state=4, **options).to_r_script(tmp_path))
    path = str(tmp_path / "completed.rds")
    assert evaluate_rscript("result <- readRDS(path)[[1]]", path=path) == r_results[case]


def test_vim_hotdeck_transform_uses_preceding_donor_in_domain():
    train = pd.DataFrame({"site": list("aaabbb"), "x": [1, 3, 5] * 2, "y": [2.0, 3, 4, 12, 13, 14]})
    new = pd.DataFrame({"site": ["b", "a"], "x": [4, 2], "y": np.nan})
    imputer = pbi.VimHotdeck(domain_var="site", random_state=1)
    assert (imputer.fit(train).transform(new).y > 10).tolist() == [True, False]
    assert imputer.set_params(ord_var="x").fit(train).transform(new).y.tolist() == [13, 2]


def test_vim_hotdeck_falls_back_to_all_rows_without_domain_donor():
    data = pd.DataFrame({"site": list("aabbcc"), "y": [2, None, None, None, 3, 4]})
    corrected, uncorrected = (
        pbi.impute(data, "vim_hotdeck", domain_var="site", verbatim=verbatim, random_state=1)
        for verbatim in (False, True)
    )
    assert corrected.complete().y[1] == 2
    assert corrected.complete().y.isin([2, 3, 4]).all()
    assert uncorrected.complete().y.isna().sum() == 2
    with pytest.raises(ParameterError, match="only one"):
        pbi.impute(data, "vim_hotdeck", variable="y", ord_var="y")


def test_irmi_fills_empty_rows_and_uses_a_predictor_with_an_unused_category():
    group = pd.Categorical(list("ab") * 30, list("aub"))
    full = make_correlated_table(60, 2).assign(
        group=group, y=lambda d: 10 * (d.group == "b") + d.x0 / 10
    )
    data = mask_cells(full, 0.2, columns=["y", "group"]).assign(one=pd.Categorical(["k"] * 60))
    data.loc[0, ["x0", "x1", "group", "y"]] = np.nan
    filled = pbi.impute(data, "vim_irmi", random_state=1).complete()
    assert filled.notna().all(axis=None)
    assert set(filled.group) == {"a", "b"}
    assert (filled.y - full.y)[data.group.notna()].abs().max() < 1.5


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.RWarning")
def test_irmi_fills_an_ordered_column_that_polr_cannot_fit():
    grade = pd.cut(np.arange(30), 3, labels=["low", "mid", "high"])
    data = pd.DataFrame({"x": np.arange(30) * 1.5, "grade": grade})
    data.loc[[4, 15, 26], "grade"] = None
    with pytest.warns(RWarning, match="polr failed"):
        filled = pbi.impute(data, "vim_irmi", random_state=1).complete()
    assert filled.grade.tolist() == grade.tolist()


@pytest.mark.parametrize(
    ("method", "options"),
    [("vim_hotdeck", {}), ("vim_knn", {}), ("vim_knn", {"engine": "python"})],
)
def test_vim_imputes_checkboxes_and_identifiers_only_if_named(method, options):
    code = pd.Series([f"S{row}" for row in range(80)]).mask(DATA.weight.isna())
    data = DATA[["weight", "height"]].assign(code=code, seen=np.where(FULL.smoker, "yes", None))
    by_default = pbi.impute(data, method, random_state=1, **options).complete()
    assert by_default[["code", "seen"]].equals(data[["code", "seen"]])
    named = pbi.impute(data, method, variable=["code", "seen"], random_state=1, **options)
    assert named.complete()[["code", "seen"]].notna().all(axis=None)
