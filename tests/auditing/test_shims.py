"""Code that works only in its author's session, and failed settings. The data is synthetic."""

import numpy as np
import pytest
from support import evaluate_rscript

import pybridge_impute as pbi

CODE = """
library(mice)
library(dplyr)
library(MASS)
library(here)
set.seed(1)
d <- data.frame(x = rnorm(80), g = gl(2, 40), id = paste0("P", 1:80))
d$y <- 3 * d$x + rnorm(80)
d$y[1:10] <- NA
d$high <- d$x > 0
d$high[11:15] <- d$g[16:18] <- NA
stopifnot(identical(read.csv(file.choose())$town, "Z\\u00fcrich")) # dialog
stopifnot(file.exists(here("data", "towns.csv"), here::here("analysis.R"))) # here
marked <- read.csv("data/marked.txt")
marked$id <- marked$ï..id
marked$ï..id <- NULL
stopifnot(identical(marked$id, 7L)) # byte order mark
stopifnot(ncol(d %>% select(x, y)) == 2) # select
stopifnot(nrow(shipped) == 50) # variable
stopifnot(nrow(renamed) == 15) # renamed file
stale # workspace
stale + 1 # same error
read.csv("C:/study/towns.csv") # moved file
label(d$x) <- "Exposure"
dir.create("OUTSIDE/results")
fit <- caret::train(y ~ x, na.omit(d), method = "lm") # tuning

imp <- mice(d, m = 3, maxit = 1, defaultMethod = c("norm", "logreg")) # imputation
ggplot2::qplot(x, y, data = complete(imp)) + ggplot2::geom_smooth(method = "lm") # plot
pool(with(imp, lm(y ~ high)))
pool(with(imp, rlm(y ~ x))) # no df
lm(y ~ x + I(id < "P4"), complete(imp))
cor.test(~ x + y, complete(imp)) # cor.test
cor.test(~ x + y, complete(imp), method = "spearman") # ranks
t.test(y ~ g, complete(imp), alternative = "less") # one-sided
aov(y ~ x + g, complete(imp)) # sequential tests
glmmPQL(y ~ x, ~ 1 | g, gaussian, complete(imp)) # glmmPQL
nls(y ~ b * x, complete(imp), list(b = 1)) # nls
mice(cars, m = 2) # complete
covariates <- data.frame(w = d$x + rnorm(80, sd = 0.1))
attach(covariates)
options(contrasts = c("contr.sum", "contr.poly"))
pool(with(imp, lm(y ~ w + g))) # attached
attach(undefined_function())
pool(with(imp, lm(y ~ w))) # failed attach
attach(data.frame(w = d$x))
pool(with(imp, lm(y ~ w))) # attached again
options(contrasts = undefined_function())
pool(with(imp, lm(y ~ x + g))) # failed option
options(contrasts = c("contr.treatment", "contr.poly"))

for (name in c("imp_1.rds", "other_1.rds")) saveRDS(imp, name)
for (i in 1) saveRDS(undefined_function(imp[, ]), paste0("imp_", i, ".rds"))
pool(with(readRDS("imp_1.rds"), lm(y ~ x))) # failed write
pool(with(readRDS("other_1.rds"), lm(y ~ I(2 * x)))) # other file
"""


@pytest.fixture(scope="module")
def outside_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture(scope="module")
def run(run_audit, outside_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    evaluate_rscript(
        f"""shipped <- cars; renamed <- women; stale <- 1; result <- 1
        save(shipped, file = "{directory.as_posix()}/shipped.rda")
        save(renamed, file = "{directory.as_posix()}/copy (1).RData")
        save(stale, result, file = "{directory.as_posix()}/workspace.RData")"""
    )
    files = {
        "data/towns.csv": "town\nZürich\n".encode("latin1"),
        "data/marked.txt": "id,x\n7,1\n".encode("utf-8-sig"),
        **{f"data/{path.name}": path.read_bytes() for path in directory.iterdir()},
    }
    code = CODE.replace("OUTSIDE", outside_directory.as_posix())
    return run_audit(code, files=files, budget=0.01)


@pytest.mark.parametrize(
    ("marker", "call"),
    [
        ("cor.test", "cor.test(~ x + y, table)$p.value"),
        ("glmmPQL", "summary(MASS::glmmPQL(y ~ x, ~ 1 | g, gaussian, table))$tTable[2, 5]"),
        ("nls", "coef(summary(nls(y ~ b * x, table, list(b = 1))))[1, 4]"),
    ],
)
def test_audit_records_p_value_of_fitter(run, marker, call):
    imputation = 'mice::mice(d, m = 3, maxit = 1, defaultMethod = c("norm", "logreg"), print = F)'
    data = CODE[CODE.index("set.seed") : CODE.index("stopifnot")]
    expected = pbi.run_r(
        f"{data}table <- mice::complete(suppressWarnings({imputation})); log({call})"
    )
    assert np.log(run.get_rows(marker, "conclusions")["p_value"].iloc[-1]) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("marker", ["ranks", "one-sided", "sequential tests"])
def test_audit_gives_no_verdict_on_other_test_than_two_sided_wald(run, marker):
    assert run.get_rows(marker, "conclusions").empty


@pytest.mark.parametrize("marker", ["dialog", "here", "byte order mark", "select", "variable"])
def test_audit_runs_session_dependent_statement(run, marker):
    codes = {note.code for note in run.get_notes(marker)}
    assert codes <= {"chosen_file", "loaded_variable"}


@pytest.mark.parametrize(
    ("marker", "path"), [("renamed file", "data/copy (1).RData"), ("moved file", "data/towns.csv")]
)
def test_audit_names_substituted_file(run, marker, path):
    (note,) = run.get_notes(marker)
    assert repr(path) in note


def test_audit_reports_repeated_error_once_and_loads_no_workspace(run):
    (note,) = [note for note in run.result.notes if "object 'stale' not found" in note]
    assert f"analysis.R:{run.get_line('workspace')} failed" in note
    assert note.endswith(f"The same applies at analysis.R:{run.get_line('same error')}.")


def test_audit_creates_no_outside_directory(run, outside_directory):
    assert list(outside_directory.iterdir()) == []


def test_audit_skips_tuning_with_note(run):
    assert [note.code for note in run.get_notes("tuning")] == ["tuning"]


def test_audit_reports_no_fault_for_table_without_missing_values(run):
    assert run.get_call("complete").same_cells
    assert run.get_call("complete").faults == ""


def test_audit_counts_no_model_in_plot(run):
    assert run.get_rows("plot", "conclusions").empty


def test_python_engine_reproduces_call_with_text_column_and_short_default_method(run):
    assert run.get_call("imputation").python_engine == "identical"
    assert "too many predictors" not in run.get_call("imputation").faults
    assert "'id'" not in run.get_call("imputation").faults


def test_audit_keeps_term_of_imputed_logical_column(run):
    row = run.result.estimates.set_index("term").loc["high"]
    assert row["seeds_low"] < row["seeds_high"]


@pytest.mark.parametrize("marker", ["no df", "attached", "attached again", "other file"])
def test_audit_reruns_model_with_settings_of_its_statement(run, marker):
    assert "holds" in run.get_rows(marker, "conclusions")["verdict"].tolist()


@pytest.mark.parametrize("marker", ["failed attach", "failed option", "failed write"])
def test_audit_skips_model_after_failed_setting(run, marker):
    (reason,) = run.get_rows(marker, "conclusions")["reason"]
    assert "undefined_function" in reason
