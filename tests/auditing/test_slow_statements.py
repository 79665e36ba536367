"""Slow statements are stopped only if they cannot give a conclusion. The data is synthetic."""

import pytest

import pybridge_impute as pbi
from pybridge_impute.auditing import process

CODE = """
library(mice)
wait <- function(seconds) for (i in seq_len(100 * seconds)) Sys.sleep(0.01)
set.seed(1)
d <- data.frame(x = rnorm(40), y = c(rnorm(30), rep(NA, 10)))
doubled <- c(2 * d$x, wait(0.7)) # indirect input
d$x <- doubled
fit_slowly <- function(table) lm(y ~ x, table, subset = !is.numeric(wait(0.7)) | x < Inf)
fit_slowly(d) # user function
plot(c(runif(1), wait(600))) # plot
unused <- try(wait(600)) # caught
print(unused)
imp <- mice(d, m = 2, maxit = 1)
pool(with(imp, lm(y ~ x))) # pooled
longer <- mice.mids(imp, maxit = 1e5, print = FALSE) # diagnostic chains
continued <- mice.mids(imp, maxit = sum(1, wait(0.7))) # analysed chains
with(continued, lm(x ~ y))
for (i in 1:101) t.test(complete(imp)$y + i) # many fits
completed <- complete(imp)
for (i in 1:1e6) try(t.test(sample(completed$y, replace = TRUE))) # bootstrap
{wait(0.7); for (i in 1:3) mice(cars, maxit = 0); lm(y ~ x, d)} # one replicate
for (i in 1:1e6) {mice(cars, maxit = 0); lm(y ~ x, d); wait(0.2)} # replicates
do.call("mice", list(d, m = 1, maxit = 1, post = c(x = "", y = "wait(0.7)"))) # indirect imputation
for (path in list.files("functions", full.names = TRUE)) source(path)
prepared <- c(d$x, wait(0.7)) # input of unknown function
compare_means(prepared) # unknown function
source(list.files("steps", full.names = TRUE))
long_formula <- y ~ LONG_SUM
""".replace("LONG_SUM", " + ".join(["x"] * 2000))
FILES = {
    "functions/a.R": "compare_means <- function(x) c(wait(0.7), t.test(x))",
    "steps/b.R": "shifted <- c(d$x + 1, wait(0.7))\ncor.test(shifted, d$y)",
}


@pytest.fixture(scope="module")
def run(run_audit):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(process, "MIN_STATEMENT_SECONDS", 0.5)
        monkeypatch.setattr(process, "FIRST_CALLS", 2)
        return run_audit(CODE, files=FILES, timeout=120)


@pytest.mark.parametrize(
    ("marker", "is_stopped"),
    [
        ("indirect input", False),
        ("user function", False),
        ("one replicate", False),
        ("indirect imputation", False),
        ("input of unknown function", False),
        ("unknown function", False),
        ("analysed chains", False),
        ("diagnostic chains", True),
        ("bootstrap", True),
        ("plot", True),
        ("caught", True),
        ("replicates", True),
    ],
)
def test_audit_stops_only_slow_statement_without_conclusion(run, marker, is_stopped):
    assert any(note.code == "slow" for note in run.get_notes(marker)) == is_stopped


def test_audit_stops_no_needed_statement_in_file_with_computed_path(run):
    assert not [note for note in run.result.notes if "b.R" in note]


def test_audit_reports_no_estimate_or_call_of_stopped_statement(run):
    assert run.get_rows("bootstrap", "conclusions").empty
    assert run.get_rows("replicates").empty
    assert [note.code for note in run.get_notes("replicates")] == ["slow"]


def test_audit_runs_statement_with_thousands_of_terms(run):
    assert not {"failed", "stopped"} & {note.code for note in run.result.notes}


def test_audit_discards_random_draws_of_stopped_statement(run):
    expected = pbi.run_r("""
        set.seed(1)
        d <- data.frame(x = 2 * rnorm(40), y = c(rnorm(30), rep(NA, 10)))
        mice::pool(with(mice::mice(d, m = 2, maxit = 1, print = FALSE), lm(y ~ x)))$pooled$estimate
    """)
    assert run.get_rows("pooled", "conclusions")["estimate"].tolist() == pytest.approx(expected)


def test_audit_lists_many_fits_of_one_statement_once(run):
    (reason,) = run.get_rows("many fits", "conclusions")["reason"]
    assert "simulation" in reason
