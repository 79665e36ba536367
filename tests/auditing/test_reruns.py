"""One synthetic repository, whose own R code is rerun downstream of substituted imputations."""

import pandas as pd
import pytest
from support import evaluate_rscript

import pybridge_impute as pbi

DATA = """
set.seed(1)
d <- data.frame(x = rnorm(80), z = rnorm(80))
d$y <- d$x + d$z + rnorm(80)
d$x[1:20] <- NA
"""
IMPUTE = f"""{DATA}
cat("run\\n", file = pipe(paste("cat >>", commandArgs(TRUE))))
imp <- mice::mice(d, m = 3, maxit = 1, seed = 1)
saveRDS(imp, "output/imp.rds")
slow <- mice::mice(d, m = 5, maxit = 200, seed = 2)
"""
ANALYSE = """
library(mice)
imp <- readRDS("output/imp.rds")
summary <- undefined_function()
long <- complete(imp, "long", include = TRUE) %>% mutate(w = 2 * x)
summary(pool(with(as.mids(long), lm(y ~ w))))
mitools::MIcombine(lapply(complete(imp, "all"), function(table) lm(y ~ x + z, table)))
lm(y ~ x, complete(imp, "long"))
lm(y ~ z, complete(imp))
pool.scalar(unlist(slow$imp$x[1, ]), rep(1, 5))
saved <- readRDS("shipped.rds")
pool(with(saved, lm(z ~ x)))
long$w <- undefined_function(long$w)
saveRDS(as.mids(long), "output/imp.rds")
pool(with(readRDS("output/imp.rds"), lm(z ~ x + y)))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("paper")
    (root / "analyse.R").write_text(ANALYSE.lstrip())
    (root / "impute.R").write_text(IMPUTE)
    return root


@pytest.fixture(scope="module")
def expected_slow_estimate(root):
    return evaluate_rscript(f"""{DATA}
        saveRDS(mice::mice(d, m = 2, maxit = 1, seed = 3), "{root / "shipped.rds"}")
        result <- mean(unlist(mice::mice(d, m = 5, maxit = 200, seed = 2)$imp$x[1, ]))
    """)


@pytest.fixture(scope="module")
def result(root, expected_slow_estimate):
    return pbi.audit(root, root / "results", arguments=[str(root / "runs.txt")], budget=0.01)


def test_audit_checks_each_model_of_imputed_values_once(result, root):
    conclusions = pd.read_csv(root / "results/conclusions.csv").dropna(subset="term")
    models = conclusions.drop_duplicates("line").set_index("line")["model"].to_dict()
    assert models == {5: "y ~ w", 6: "y ~ x + z", 7: "y ~ x", 9: "pool.scalar", 11: "z ~ x"}
    assert conclusions.set_index("term").loc["w", "verdict"] == "holds"
    assert ((result.estimates["seeds_low"] - result.estimates["estimate"]).abs() > 1e-6).all()


def test_audit_draws_other_imputations_for_each_seed(result):
    # With these counts of imputations, a model gets at least two seeds.
    rows = result.estimates[result.estimates["formula"] != "pool.scalar"]
    assert (rows["seeds_low"] < rows["seeds_high"]).all()


def test_audit_corrects_standard_error_of_stacked_tables(result):
    row = result.estimates.set_index(["formula", "term"]).loc["y ~ x", "x"]
    assert row["repaired_std_error"] > 1.5 * row["std_error"]


def test_audit_reports_no_result_that_depends_on_failed_statement(result):
    (row,) = result.conclusions[result.conclusions["line"] == 14].itertuples()
    assert row.verdict == "not checked"
    assert "analyse.R:12 failed" in row.reason
    assert " of 7 conclusions were checked" in result.finding[0]
    assert not result.completed


def test_audit_runs_unrelated_statement_once(result, root):
    assert (root / "runs.txt").read_text() == "run\n"


def test_audit_runs_slow_call_on_python_engine_with_same_cells(result, expected_slow_estimate):
    assert "python_engine" in [note.code for note in result.notes]
    estimate = result.conclusions.set_index("model").loc["pool.scalar", "estimate"]
    assert [estimate] == pytest.approx(expected_slow_estimate)
