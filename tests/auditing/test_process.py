"""Running non-portable scripts and documents: shims, isolation, timeouts and invalid input."""

import csv
import os
import runpy
import signal
import threading
import time

import psutil
import pytest
from bs4 import BeautifulSoup
from support import evaluate_rscript

import pybridge_impute as pbi
from pybridge_impute.auditing import repository
from pybridge_impute.auditing.source import read_script
from pybridge_impute.cli import main
from pybridge_impute.errors import DataError, LimitError, ParameterError

TABLE = "x,y\n1,2\n2,\n3,5\n4,9\n5,8\n6,\n7,12\n8,11\n"
NONPORTABLE = r"""
rm(list = ls(all.names = TRUE))
setwd(dirname(rstudioapi::getActiveDocumentContext()$path))
setwd("C:\\Users\\someone\\paper")
if (!require(paste0("absent", ".one"), character.only = TRUE)) utils::install.packages("absent.one")
do.call(library, list("absent.two"))
d <- read.csv("D:/study/table.csv")
e <- read.csv(file.path("~/elsewhere", "supplied.csv"))
View(d)
?lm
windows()
plot(nothing)
png("/no/such/folder/figure.png"); plot(1)
write.csv(d, "/no/such/folder/out.csv")
setwd(Sys.getenv("ORIGINAL"))
writeLines("spoilt", "data/table.csv")
writeLines("new", "../beside.txt"); writeLines("spoilt", file.path(Sys.getenv("ORIGINAL"), "a.R"))
if (sys.nframe() == 0) mice::mice(rbind(d, e), m = 1, maxit = 1, seed = 1) # reached
d <- readRDS("private.rds")
mice::mice(d)
"""


def test_audit_runs_nonportable_script_and_leaves_originals_intact(tmp_path, monkeypatch, capsys):
    paper = tmp_path / "paper"
    (paper / "data").mkdir(parents=True)
    for path, text in {
        paper / "a.R": NONPORTABLE.lstrip(),
        paper / "data/table.csv": TABLE,
        tmp_path / "supplied.csv": TABLE,
    }.items():
        path.write_text(text)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setenv("ORIGINAL", str(paper))
    options = ["--data", str(tmp_path / "supplied.csv"), "--budget", "0", "-o", str(tmp_path / "o")]
    assert main(["audit", str(paper / "a.R"), *options]) == 3

    output = " ".join(capsys.readouterr().out.split())
    assert "The failure at a.R:18 caused 1 statement to be skipped." in output
    assert "'private.rds' at a.R:18 is missing" in output
    assert "supply it with --data" in output
    assert "'absent.one' at a.R:4 is not installed" in output
    assert "'absent.two' at a.R:5 is not installed" in output
    with (tmp_path / "o/calls.csv").open() as file:
        assert [(row["line"], row["same_cells"]) for row in csv.DictReader(file)] == [
            ("17", "True")
        ]
    assert (paper / "data/table.csv").read_text() == TABLE
    assert (paper / "a.R").read_text() == NONPORTABLE.lstrip()
    assert [
        p for p in sorted(tmp_path.rglob("*")) if p.relative_to(tmp_path).parts[0] != "o"
    ] == before


DOCUMENT = """
---
params:
  m: 2  # imputations
  label:
    value: "a \\\\ b"
---
Some text with mice(nhanes).

```{r setup, include=FALSE}
knitr::opts_chunk$set(echo = TRUE)
````
```{r, eval = FALSE}
stop("not run")
```
```{r}
#| eval: false
stop("not run")
```
```{r, eval = params$m > 2}
stop("not run")
```
```{python}
not R at all
```
```{r, error=TRUE}
stopifnot(is.factor(read.csv(text = "a\\nb")$a), is.factor(data.frame(a = "b")$a))
```
```{r impute}
set.seed(5)
imp <- mice::mice(mice::nhanes, m = params$m, maxit = 1) # here
stopifnot(identical(imp$imp$chl[[1]], as.double(strsplit(Sys.getenv("CELLS"), " ")[[1]])))
this is not R # syntax
```
"""


def test_audit_runs_document_chunks_with_old_r(run_audit, monkeypatch):
    cells = evaluate_rscript("""
        suppressWarnings(set.seed(5, sample.kind = "Rounding"))
        result <- mice::mice(mice::nhanes, m = 2, maxit = 1, use.matcher = TRUE)$imp$chl[[1]]
    """)
    monkeypatch.setenv("CELLS", " ".join(map(str, cells)))
    run = run_audit(DOCUMENT, "paper.qmd", old_r=True)
    assert run.get_call("here").same_cells
    assert run.get_call("here").python.endswith(
        "use_matcher=True, verbatim=True, random_state=pbi.RStream(5, sample_kind='rounding'))"
    )
    (failure,) = [note for note in run.result.notes if note.code == "failed"]
    assert f"paper.qmd:{run.get_line('syntax')} failed" in failure


def test_read_script_decodes_cp1252(tmp_path):
    (tmp_path / "a.R").write_bytes("x <- 'é'\r\ny".encode("cp1252"))
    assert read_script(tmp_path / "a.R").text == "x <- 'é'\ny"


@pytest.mark.filterwarnings("ignore")
def test_audit_escapes_script_text_in_outputs(run_audit, tmp_path):
    code = r"""
        d <- data.frame(c(1, NA, 3, 4, 5, 7), c(2, 1, NA, 9, 3, 4), 1:6)
        names(d) <- c("<b>'\")+1/0#", "=1+1", "x")
        fails <- function() mice::mice(d, method = "<script>\n1/0\n")
        try(fails())
        names(d)[1] <- "<b>'\")"
        mice::mice(d[c(1, 3)], m = 1, maxit = 1, method = c("norm", ""), seed = 1) # odd name
        stop("<script>alert(1)</script>")
    """
    run = run_audit(code, "=a\n1 0.R")
    run.result.save(tmp_path)
    assert run.result.calls["same_cells"].tolist() == [False, True]
    assert list(runpy.run_path(str(tmp_path / "translation.py"))["imp_2"].data) == ["<b>'\")", "x"]
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert not page.select("script, b")
    assert "<script>alert(1)</script>" in page.text
    with (tmp_path / "calls.csv").open() as file:
        assert next(csv.DictReader(file))["file"].startswith("'=a")


INFINITE_LOOP = """
system(sprintf("sleep 600 & echo $! > %s.part; mv %1$s.part %1$s", Sys.getenv("CHILD")))
repeat Sys.sleep(0.1) # loop
"""


@pytest.fixture
def child_pid_file(tmp_path, monkeypatch):
    """The file in which a script leaves the id of a process that it starts."""
    monkeypatch.setenv("CHILD", str(tmp_path / "child"))
    return tmp_path / "child"


def has_ended(file):
    try:
        child_process = psutil.Process(int(file.read_text()))
        psutil.wait_procs([child_process], timeout=0.5)
        return child_process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_audit_stops_script_at_timeout(run_audit):
    run = run_audit("repeat Sys.sleep(0.1)", timeout=0.5)
    assert not run.result.completed
    assert run.result.finding[0].startswith("No conclusion was checked.")
    assert "exceeded `timeout`" in run.result.finding[1]


@pytest.mark.usefixtures("no_garbage_collection")
def test_audit_interrupt_terminates_child_processes(run_audit, child_pid_file):
    def interrupt():
        for _ in range(1200):
            if child_pid_file.exists():
                break
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run_audit(INFINITE_LOOP)
    assert has_ended(child_pid_file)


def test_audit_rejects_invalid_input_before_running(tmp_path, monkeypatch):
    (script := tmp_path / "a.R").write_text("1")
    (tmp_path / "translation.py").write_text("mine")
    with pytest.raises(DataError, match="There is no file"):
        pbi.audit(tmp_path / "b.R")
    with pytest.raises(DataError, match="There is no file"):
        pbi.audit(script, data=tmp_path / "b.csv")
    with pytest.raises(DataError, match=r"would overwrite translation\.py"):
        pbi.audit(script, tmp_path)
    with pytest.raises(ParameterError, match="arguments must be a list of strings"):
        pbi.audit(script, arguments="5")
    with pytest.raises(ParameterError, match="root must be a directory that contains"):
        pbi.audit(script, root=tmp_path / "other")
    monkeypatch.setattr(repository, "MAX_COPY_BYTES", 3)
    with pytest.raises(LimitError, match="a separate directory"):
        pbi.audit(script)
