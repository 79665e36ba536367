"""Conversion between an imputation and R's mids object."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support import evaluate_rscript, make_mixed_table, mask_cells, to_cells

import pybridge_impute as pbi
from pybridge_impute.errors import DataError, ImputationWarning

DATA = mask_cells(make_mixed_table(60)).drop(columns="smoker").set_axis(range(100, 160))
CONTINUE = "mice::mice.mids(imp, maxit = 2, printFlag = FALSE)"

MADE_IN_R = """
library(mice)
data <- transform(nhanes2, ratio = chl / bmi)
post <- make.post(data); post["bmi"] <- "imp[[j]][, i] <- squeeze(imp[[j]][, i], c(22, 30))"
method <- make.method(data); method["ratio"] <- "~ I(vapply(chl / bmi, identity, 0))"
predictors <- make.predictorMatrix(data); predictors[, "ratio"] <- 0
made <- list(
  full = mice(data, 2, method, predictors, post = post, blots = list(chl = list(donors = 2)),
    ignore = seq_len(25) == 2, visitSequence = c("chl", "hyp", "bmi", "ratio"), maxit = 2,
    seed = 4, printFlag = FALSE),
  formulas = mice(nhanes, 2, formulas = list(chl ~ log(bmi) + age, bmi + hyp ~ age), maxit = 1,
    printFlag = FALSE),
  events = suppressWarnings(mice(cbind(nhanes, flat = 1), 2, maxit = 1, printFlag = FALSE)),
  unrun = mice(nhanes2, 2, maxit = 0)
)
result <- lapply(stats::setNames(nm = names(made)), function(name) {
  saveRDS(made[[name]], file.path(folder, paste0(name, ".rds")))
  further <- mice.mids(made[[name]], maxit = 2, printFlag = FALSE)
  list(tables = unname(complete(made[[name]], "all")), further = unname(complete(further, "all")))
})
"""


@pytest.fixture(scope="module")
def made_in_r(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mids")
    return directory, evaluate_rscript(MADE_IN_R, folder=str(directory))


@pytest.mark.parametrize("name", ["full", "formulas", "events", "unrun"])
def test_load_mids_matches_r_and_continues_identically(made_in_r, name):
    directory, expected = made_in_r
    pbi.load(directory / f"{name}.rds").save(directory / "imp.pbi")
    imp = pbi.load(directory / "imp.pbi")
    assert [to_cells(table) for table in imp] == expected[name]["tables"]
    assert [to_cells(table) for table in pbi.run_r(CONTINUE, imp=imp)] == expected[name]["further"]


def test_load_mids_keeps_specification(made_in_r):
    imp = pbi.load(made_in_r[0] / "full.rds")
    assert imp.methods[["age", "hyp", "chl"]].tolist() == ["", "logreg", "pmm"]
    assert imp.predictor_matrix.loc["chl"].tolist() == [1, 1, 1, 0, 0]
    assert (imp.provenance["seed"], imp.state["iteration"]) == (4, 2)
    assert imp.state["visit_sequence"] == ["chl", "hyp", "bmi", "ratio"]
    assert imp.state["blots"]["chl"] == {"donors": 2}
    assert (imp.state["where"] == imp.where).all(axis=None)
    last = imp.chain_statistics.query("column == 'chl' and iteration == 2")
    np.testing.assert_allclose(last["mean"], imp.imputed("chl").mean())
    assert "<svg" in pbi.plots.trace(imp).render("svg").decode()
    events = pbi.load(made_in_r[0] / "events.rds").logged_events
    assert events[["method", "out"]].to_numpy().tolist() == [["constant", "flat"]]


def test_mice_mids_continues_exported_run_identically():
    imp = pbi.impute(DATA, "mice", m=2, maxit=1, random_state=1, verbatim=True)
    continued = pbi.run_r(CONTINUE, imp=imp)
    expected = evaluate_rscript(
        f"""imp <- mice::mice(data, m = 2, maxit = 1, seed = 1, printFlag = FALSE)
        result <- unname(mice::complete({CONTINUE}, "all"))""",
        data=imp.r_frame(),
    )
    assert [to_cells(table) for table in continued] == expected
    assert_frame_equal(continued.data, DATA)
    assert continued.complete().dtypes.equals(DATA.dtypes)
    assert continued.chain_statistics["iteration"].max() == 3


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["weight", "region"], {}, "does not hold the corrected draws"),
        (["weight", "height"], {"delta": {"weight": 2}}, "does not hold the exclusion of delta"),
    ],
)
def test_mice_mids_warns_of_lost_corrections(columns, options, message):
    imp = pbi.impute(DATA[columns], "mice", m=2, maxit=1, random_state=1, **options)
    with pytest.warns(ImputationWarning, match=message):
        pbi.run_r(CONTINUE, imp=imp)


def test_run_r_converts_nested_imputations_without_drawing():
    imp = pbi.impute(DATA, "hot_deck", random_state=1)
    result = pbi.run_r("list(u = runif(1), back = given[[1]])", given=[imp], random_state=5)
    assert result["u"] == pbi.RStream(5).uniform()[0]
    assert_frame_equal(result["back"].complete(), imp.complete())
    assert result["back"].provenance == imp.provenance


def test_mice_mids_warns_of_lost_options():
    imp = pbi.impute(DATA, "mice", m=2, maxit=1, random_state=1, donors=2)
    with pytest.warns(ImputationWarning, match="does not hold donors"):
        pbi.run_r(CONTINUE, imp=imp)
    with pytest.warns(ImputationWarning, match="no method for 'double'"):
        pbi.run_r(CONTINUE, imp=imp.assign(double=lambda d: 2 * d.weight))


def test_from_mids_keeps_overimputed_observed_values():
    code = """d <- mice::nhanes; where <- is.na(d); where[, "bmi"] <- TRUE
        mice::mice(d, 2, "norm", where = where, maxit = 1, seed = 1, printFlag = FALSE)"""
    with pytest.warns(ImputationWarning, match="observed cells of 'bmi'"):
        imp = pbi.run_r(code)
    observed = imp.data["bmi"].dropna()
    assert imp.complete()["bmi"][observed.index].equals(observed)
    assert imp.overimputed["bmi"].shape == (16, 2)
    assert imp.filter(np.arange(25) < 5).overimputed["bmi"].index.tolist() == [1, 4]


def test_load_rejects_rds_without_imputation(tmp_path):
    pbi.write_table(pd.DataFrame({"x": [1]}), tmp_path / "table.rds")
    with pytest.raises(DataError, match=r"no column '\.imp'"):
        pbi.load(tmp_path / "table.rds")
    (tmp_path / "table.rds").write_text("not R's")
    with pytest.raises(DataError, match="damaged"):
        pbi.load(tmp_path / "table.rds")
