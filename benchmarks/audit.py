"""How well the audit does: ``python benchmarks/audit.py help | chains | repositories ...``.

help: the share of the calls in the examples of mice, kNN and missForest that are reproduced.
chains: how often chains are flagged, on seeded synthetic tables that mix fast and slowly.
repositories BUDGET TIMEOUT DIRECTORY...: the verdicts and faults of each local repository. This
runs their code, so read it first.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pybridge_impute as pbi
from pybridge_impute.auditing.records import IMPUTERS

EXAMPLES = r"""
pages <- c(tools::Rd_db("mice"), tools::Rd_db("VIM")["kNN.Rd"])
pages <- c(pages, tools::Rd_db("missForest")["missForest.Rd"])
unlist(lapply(pages, function(page) {
  code <- capture.output(tools::Rd2ex(page))
  if (any(grepl("^[^#]*(mice|mice.mids|kNN|missForest)\\(", code))) c("rm(list = ls())", code)
}), use.names = FALSE)
"""
CHAINS = """
set.seed(1)
make <- function(correlation, rate, together) {
  own <- sqrt(1 - correlation) * replicate(4, rnorm(200))
  d <- as.data.frame(sqrt(correlation) * rnorm(200) + own)
  d[matrix(runif(800) < rate, 200)] <- NA
  d[runif(200) < together, 1:2] <- NA
  d
}
for (i in 1:20) mice::mice(make(0.3, 0.1, 0))
for (i in 1:20) mice::mice(make(0.6, 0.3, 0))
for (i in 1:20) mice::mice(make(0.97, 0.05, 0.5)[1:2])
"""


def audit_help_pages(directory):
    # One document, in which an example that fails does not stop the others.
    lines = ["", "```{r, error=TRUE}", "library(missForest); library(VIM); library(mice)"]
    lines += ["set.seed(1)", *pbi.run_r(EXAMPLES), "```"]
    (directory / "help.Rmd").write_text("\n".join(lines))
    result = pbi.audit(directory / "help.Rmd", budget=0)
    calls = result.calls[result.calls["function"].isin(IMPUTERS)]
    print(*result.notes, sep="\n")
    print(f"{calls['same_cells'].sum()} of {len(calls)} imputations were reproduced.")
    for row in result.calls[~result.calls["same_cells"]].itertuples():
        print(f"{row.function}: {lines[row.line - 1].strip()}\n    {row.reason}")


def audit_repositories(_, budget, timeout, *directories):
    verdict_count = 0
    for directory in directories:
        result = pbi.audit(directory, budget=float(budget), timeout=float(timeout))
        verdict_count += (result.conclusions["verdict"] != "not checked").any()
        print(f"# {Path(directory).name}\n{result}\n", flush=True)
    print(f"{verdict_count} of {len(directories)} repositories got a verdict.")


def count_flagged_chains(directory):
    (directory / "chains.R").write_text(CHAINS)
    calls = pbi.audit(directory / "chains.R").calls
    lines = CHAINS.splitlines()
    for line, flagged in calls["faults"].str.contains("not mixed").groupby(calls["line"]):
        print(f"{flagged.sum()} of {len(flagged)} flagged: {lines[line - 1]}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        chosen = {
            "help": audit_help_pages,
            "chains": count_flagged_chains,
            "repositories": audit_repositories,
        }[sys.argv[1]]
        chosen(Path(scratch), *sys.argv[2:])
