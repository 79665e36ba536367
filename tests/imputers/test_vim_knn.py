"""VIM's donor conditions, per-column distances and character columns, compared with R."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_mixed_table, mask_cells, run_rscript, to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")

FULL = make_mixed_table(80).astype({"visits": float})
TEXT = mask_cells(FULL, columns=["weight", "height", "sex", "stage"])
DATA = TEXT.astype({"sex": "category"})
TARGETS = 'variable = c("weight", "height", "sex", "stage")'
DIST_VAR = {"weight": ["stage", "visits", "height"], "sex": ["weight", "region"]}
DIST_VAR_IN_R = """dist_var = list(c("stage", "visits", "height"), setdiff(names(d), "height"),
    c("weight", "region"), setdiff(names(d), "stage"))"""
CASES = {
    "donors": (
        {"donorcond": {"weight": [(">", 62), ("<=", 75.5)], "stage": (">=", "mid")}},
        """donorcond = list(c("> 62", "<= 75.5"), NULL, NULL, '>= "mid"')""",
    ),
    "distances": ({"dist_var": DIST_VAR}, DIST_VAR_IN_R),
    "both": (
        {
            "dist_var": DIST_VAR,
            "weights": {"visits": 3},
            "donorcond": {"height": ("<", 172), "stage": ("%in%", ["low", "top"])},
            "use_imputed_dist": False,
        },
        f"""{DIST_VAR_IN_R}, useImputedDist = FALSE,
        weights = list(c(1, 3, 1), c(1, 3, 1, 1, 1, 1), c(1, 1), c(1, 1, 3, 1, 1, 1)),
        donorcond = list(NULL, "< 172", NULL, '%in% c("low", "top")')""",
    ),
}


@pytest.fixture(scope="module")
def r_results():
    calls = [
        f"{case} = {{set.seed(2); VIM::kNN(d, {TARGETS}, imp_var = FALSE, {arguments})}}"
        for case, (_, arguments) in CASES.items()
    ]
    calls.append("vim_knn = {set.seed(2); VIM::kNN(text, imp_var = FALSE)}")
    calls.append("mice = mice::complete(mice::mice(text, seed = 2, printFlag = FALSE))")
    return evaluate_rscript(f"result <- list({', '.join(calls)})", d=DATA, text=TEXT)


@pytest.mark.parametrize("engine", ["r", "python"])
@pytest.mark.parametrize("case", CASES)
def test_vim_knn_options_match_r(case, engine, r_results):
    imp = pbi.impute(DATA, "vim_knn", engine=engine, random_state=2, **CASES[case][0])
    assert to_cells(imp.complete()) == r_results[case]


def run_exported_script(imp, directory):
    run_rscript(imp.to_r_script(directory))
    return to_cells(pbi.run_r("readRDS(path)[[1]]", path=str(directory / "completed.rds")))


def test_exported_script_includes_donorcond(r_results, tmp_path):
    imp = pbi.impute(DATA, "vim_knn", random_state=2, **CASES["both"][0])
    assert run_exported_script(imp, tmp_path) == r_results["both"]


@pytest.mark.parametrize("method", ["vim_knn", "mice"])
def test_strings_as_factors_false_passes_text_to_r(method, r_results, tmp_path):
    imp = pbi.impute(TEXT, method, random_state=2, verbatim=True, strings_as_factors=False)
    assert to_cells(imp.complete()) == r_results[method] == run_exported_script(imp, tmp_path)
    assert any("Given 'sex' as text" in note for note in imp.notes)
    with pytest.raises(ParameterError, match="needs verbatim=True"):
        pbi.impute(TEXT, method, strings_as_factors=False)


def test_vim_knn_transform_applies_dist_var_and_donorcond():
    imputer = pbi.VimKNN(
        k=1, dist_var={"weight": ["visits"]}, donorcond={"weight": (">", 70)}, engine="python"
    ).fit(DATA)
    new = make_mixed_table(30, seed=3).assign(weight=np.nan)
    donors = DATA[DATA.weight > 70]
    nearest = [(donors.visits - visits).abs().idxmin() for visits in new.visits]
    assert imputer.transform(new).weight.tolist() == donors.weight[nearest].tolist()


def test_vim_knn_excludes_target_from_distance():
    with_target, without = (
        pbi.impute(DATA, "vim_knn", variable="weight", dist_var={"weight": names})
        for names in (["weight", "visits"], ["visits"])
    )
    pd.testing.assert_frame_equal(with_target.complete(), without.complete())


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"donorcond": ["> 3"]}, "dict by column"),
        ({"donorcond": {"weight": "> 3; stop()"}}, "Use a pair"),
        ({"donorcond": {"weight": (">", "3")}}, "needs numbers"),
        ({"donorcond": {"weight": (">", 1000)}}, "No observed value"),
        ({"donorcond": {"weight": (">=", DATA.weight.max())}}, "the 1 donors"),
        ({"donorcond": {"sex": (">", "male")}}, "no order"),
        ({"donorcond": {"sex": ("==", "Male")}}, "not a category"),
        ({"dist_var": DIST_VAR, "weights": [1, 2]}, "dict by name"),
        ({"dist_var": {"weight": []}}, "No other column"),
    ],
)
def test_vim_knn_rejects_invalid_options(parameters, message):
    with pytest.raises((ParameterError, DataError), match=message):
        pbi.impute(DATA, "vim_knn", engine="python", **parameters)
