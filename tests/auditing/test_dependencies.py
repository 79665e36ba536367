"""Which files, seeds and calls a result is attributed to. All the data is synthetic."""

import pytest

from pybridge_impute.auditing import faults

CODE = """
library(mice)
set.seed(1)
d <- data.frame(x = rnorm(80), z = rnorm(80))
d$y <- d$x + rnorm(80)
d$y[1:30] <- NA
outside <- "OUTSIDE"
connection <- file(file.path(outside, "raw/table.csv"))
writeLines(c(readLines(connection), "3"), connection)
write.csv(d, gzfile(file.path(outside, "new.csv.gz")))
write.csv(d, file.path(outside, "clean/other.csv"))
stopifnot(nrow(read.csv(file.path(outside, "raw/other.csv"))) == 2) # existing
stopifnot(nrow(read.csv(file.path(outside, "raw/table.csv"))) == 3) # copied
write.csv(d, "C:/paper/clean/shipped.csv")
stopifnot(nrow(read.csv("C:/paper/raw/shipped.csv")) == 2) # shipped
stopifnot(nrow(read.csv("clean/shipped.csv")) == 80) # written
original <- file.path(outside, "raw/other.csv")
stopifnot(file.copy("clean/shipped.csv", original, overwrite = TRUE))
stopifnot(file.rename(file.path(outside, "raw/table.csv"), "moved.csv"))
stopifnot(file.create(original), file.remove(original))
unlink(outside, recursive = TRUE) # deleted

imp <- mice(d, m = 2, maxit = 1)
pool(with(imp, lm(y ~ x))) # pooled
lm(y ~ x, complete(imp, "long")) # stacked

path <- "imp.rds"
saveRDS(imp, path)
saveRDS(undefined_function(imp), path)
pool(with(readRDS(path), lm(y ~ z))) # stale file
names(imp$data)[1:2] <- c("z" "x")
pool(with(imp, lm(y ~ x + z))) # stale variable

start <- mice(d, m = 5, maxit = 5) # continued
pool(with(mice.mids(start, maxit = 1), lm(y ~ x))) # continuation

set.seed(NULL)
set.seed(undefined_function())
mice(d, m = 1, maxit = 1) # unknown seed
set.seed(NULL)
pool(with(futuremice(d, m = 2, maxit = 1, n.core = 1, parallelseed = 1), lm(y ~ x))) # own seed
"""
TABLE = "a\n1\n2\n"


@pytest.fixture(scope="module")
def outside_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outside")
    (directory / "raw").mkdir()
    for name in ("table.csv", "other.csv"):
        (directory / "raw" / name).write_text(TABLE)
    return directory


@pytest.fixture(scope="module")
def run(run_audit, outside_directory):
    code = CODE.replace("OUTSIDE", outside_directory.as_posix())
    with pytest.MonkeyPatch.context() as monkeypatch:
        # Every chain whose convergence is checked then has a fault.
        monkeypatch.setattr(faults, "_MAX_CORRELATION", -1)
        monkeypatch.setattr(faults, "_MAX_R_HAT", 0)
        return run_audit(code, files={"raw/shipped.csv": TABLE}, budget=0.01)


@pytest.mark.usefixtures("run")
def test_audit_redirects_write_to_unopened_connection(outside_directory):
    assert (outside_directory / "raw/table.csv").read_text() == TABLE
    assert [path.name for path in outside_directory.iterdir()] == ["raw"]


def test_audit_confines_file_operations(run, outside_directory):
    assert (outside_directory / "raw/other.csv").read_text() == TABLE
    locations = [f"analysis.R:{run.get_line('deleted') - offset} " for offset in range(4)]
    codes = {n.code for n in run.result.notes if any(location in n for location in locations)}
    assert codes <= {"redirected_file", "found_file"}


@pytest.mark.parametrize("marker", ["existing", "copied", "shipped", "written"])
def test_audit_distinguishes_files_of_same_name(run, marker):
    assert [n.code for n in run.get_notes(marker)] in ([], ["found_file"])


def test_audit_keeps_models_that_differ_only_in_variance(run):
    pooled, stacked = (run.get_rows(marker, "conclusions") for marker in ("pooled", "stacked"))
    assert len(pooled) == 2
    assert stacked["estimate"].tolist() == pytest.approx(pooled["estimate"].tolist())


@pytest.mark.parametrize("marker", ["stale file", "stale variable"])
def test_audit_skips_model_of_stale_input(run, marker):
    assert run.get_rows(marker, "conclusions")["verdict"].tolist() == ["not checked"]


def test_audit_checks_convergence_only_after_continuation(run):
    assert "chains not mixed" in run.get_rows("continuation", "faults")["kind"].tolist()
    assert "chains not mixed" not in run.get_rows("continued", "faults")["kind"].tolist()


def test_audit_reports_no_missing_seed_if_script_sets_one(run):
    assert run.get_call("unknown seed").same_cells
    rows = run.result.estimates.set_index("line").loc[run.get_line("own seed")]
    assert (rows["seeds_low"] < rows["seeds_high"]).all()
    assert "no seed" not in run.result.faults["kind"].tolist()
