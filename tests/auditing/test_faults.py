"""Injected faults are detected, and valid scripts have none. All the data is synthetic."""

import pytest

from pybridge_impute.auditing.faults import group_faults
from pybridge_impute.auditing.records import RecordedCall
from pybridge_impute.auditing.replay import AuditedCall
from pybridge_impute.common.notes import Note

DATA = """
library(mice)
make <- function(n = 200) {
  d <- data.frame(x = rnorm(n), z = rnorm(n))
  d$y <- 0.3 * d$x + d$z + rnorm(n)
  d$x[seq(1, n, 5)] <- NA
  d
}
"""
FAULTY = """
d <- make()
mice(d, m = 1, maxit = 1) # no seed
set.seed(as.integer(Sys.time()))
mice(d, m = 1, maxit = 1) # clock
set.seed(1)
d <- make()
mice(transform(d, twin = 2 * x), m = 1, maxit = 1) # collinear
mice(transform(d, x = x / 1000), m = 1, maxit = 1) # tiny
mice(transform(d, near = ifelse(is.na(x), 0, x) + rnorm(200, 0, 0.1)), m = 1, maxit = 1) # dropped
mice(transform(d, t = c(NA, "a", "b", "b")), m = 1, maxit = 1) # text
mice(transform(d, z = replace(z, 1:9, -99)), m = 1, maxit = 1) # code
mice(d, m = 1, max_iter = 1) # misspelt
twins <- transform(d, twin = 2 * x)
methods <- mice(twins, maxit = 0)$method # dry run
mice(twins, method = methods, m = 1, maxit = 1) # inherited
named <- transform(d, id = factor(paste0("p", 1:200)))
mice(named, pred = quickpred(named, exclude = "id"), m = 1, maxit = 1) # unused identifier
imp <- mice(d, m = 2, maxit = 1) # single
lm(y ~ log(x + 9), subset(complete(imp), z > -1))
imp <- mice(d, m = 1, maxit = 1) # first source
other <- mice(d[1:50, ], m = 1, maxit = 1)
lm(z ~ x, list(complete(imp), other)[[1]])
pool(with(mice(d, m = 2, maxit = 1, seed = 1), lm(x ~ y + z))) # few
imp <- mice(d, m = 2, maxit = 1) # renamed
filled <- transform(complete(imp, 2), w = x / 1000)
lm(filled$y ~ filled$w)
imp <- mice(d, m = 2, maxit = 1) # stacked
glm(y ~ x, data = complete(imp, "long"))
lm(y ~ x, VIM::kNN(d)) # neighbours
imp <- mice(d, m = 2, maxit = 1) # averaged
lm(y ~ x, Reduce(`+`, complete(imp, "all")) / 2)
imp <- mice(d[c("x", "z")], m = 2, maxit = 1) # outcome absent
with(imp, lm(d$y ~ x))
p <- make.predictorMatrix(d)
p["x", "y"] <- 0
with(mice(d, pred = p, m = 2, maxit = 1), lm(y ~ x)) # outcome not in row
"""
VALID = """
set.seed(2)
d <- transform(make(), id = factor(paste0("p", 1:200)), g = factor(c("a", "b")))
d$z[c(5, 50)] <- NA
lm(y ~ x, d)
ini <- mice(d, maxit = 0)
p <- ini$pred
p[, "id"] <- 0
imp <- mice(d, pred = p, method = ini$method, m = 10, verbose = FALSE)
pool(with(imp, lm(y ~ x + z))) # pooled
for (i in 1:10) lm(y ~ x + g, transform(complete(imp, i)))
with(imp, {high <- y > 0; glm(high ~ x, binomial)})
boxplot(x ~ g, complete(imp))
lm(y ~ g, complete(imp))
few <- transform(d[c("y", "z")], s = rnorm(200, sd = 0.015))
p <- make.predictorMatrix(few)
p[, "y"] <- 0
with(mice(few, pred = p, m = 5, maxit = 1), lm(y ~ z + s))
"""
# The effect of x is halved by imputing it without y, which makes it non-significant.
BIASED = """
set.seed(3)
d <- data.frame(x = rnorm(300), z = rnorm(300))
d$y <- 0.5 * d$x + rnorm(300)
d$x[1:240] <- NA
p <- make.predictorMatrix(d)
p[, "y"] <- 0
pool(with(mice(d, pred = p, method = "norm", m = 10, maxit = 1), lm(y ~ x))) # pooled
slow <- data.frame(a = rnorm(200))
slow <- transform(slow, b = a + rnorm(200, 0, 0.2), c = rnorm(200))
slow[1:170, c("a", "b")] <- NA
mice(slow, method = "norm", m = 1) # slow
"""


@pytest.fixture(scope="module")
def faulty_run(run_audit):
    return run_audit(DATA + FAULTY)


@pytest.mark.parametrize(
    ("marker", "text"),
    [
        ("no seed", "No fixed seed was set"),
        ("clock", "No fixed seed was set"),
        ("collinear", "leave 'twin' empty"),
        ("inherited", "leave 'twin' empty"),
        ("tiny", "The variance of 'x' is under 0.0001"),
        ("dropped", "drop the best predictor of 'x'"),
        ("text", "'t'"),
        ("code", "'z' holds -99 (9 times)"),
        ("misspelt", "no argument 'max_iter', and ignores it. Did you mean 'maxit'?"),
        ("single", "fits y ~ log(x + 9) to one imputation"),
        ("first source", "fits z ~ x to one imputation"),
        ("renamed", "fits filled$y ~ filled$w to one imputation"),
        ("averaged", "or an average of several"),
        ("stacked", "to the stacked imputations"),
        ("neighbours", "to one imputation"),
        ("few", "2 imputations are too few"),
        ("outcome absent", "The outcome 'y'"),
        ("outcome not in row", "'x' was imputed without 'y'"),
    ],
)
def test_audit_reports_injected_fault_at_its_line(faulty_run, marker, text):
    assert text in " ".join(faulty_run.get_rows(marker)["faults"])


def test_audit_reports_no_fault_at_other_lines(faulty_run):
    assert "left missing values" not in faulty_run.get_call("collinear").faults
    assert "left missing values" not in faulty_run.get_call("inherited").faults
    assert faulty_run.get_call("unused identifier").faults == ""
    (note,) = [note for note in faulty_run.result.notes if note.code == "not_pooled"]
    assert f"imputations at 'analysis.R:{faulty_run.get_line('no seed')}'" in note
    assert faulty_run.get_call("dry run").faults == ""
    kinds = faulty_run.result.faults["kind"].value_counts()
    assert (kinds["no seed"], kinds["single imputation"], kinds["outcome left out"]) == (1, 6, 2)


@pytest.mark.parametrize(
    ("kind", "first", "repeat"),
    [("no seed", "no seed", "clock"), ("too few imputations", "few", "outcome not in row")],
)
def test_audit_reports_shared_fault_once(faulty_run, kind, first, repeat):
    faults = faulty_run.get_rows(first, "faults")
    (fault,) = faults.loc[faults["kind"] == kind, "fault"]
    assert f"The same applies at analysis.R:{faulty_run.get_line(repeat)}." in fault
    assert kind not in faulty_run.get_rows(repeat, "faults")["kind"].tolist()


def test_group_faults_joins_warnings_that_differ_in_figures():
    calls = [
        AuditedCall(
            RecordedCall(f"{count}", "kNN", "a.R", 1, count, data=f"table {count}"),
            faults={Note(f"{count} rows", "sparse_rows", columns=columns): "imputation"},
        )
        for count, columns in enumerate([["x"], ["x"], ["y"]], 1)
    ]
    assert [group for _, _, group in group_faults(calls)] == [calls[:2], calls[2:]]


def test_audit_reports_no_fault_or_change_for_valid_script(run_audit):
    result = run_audit(DATA + VALID, budget=0.01).result
    assert result.calls["same_cells"].tolist() == [*[True] * 4, False, True, True]  # `high` is new.
    assert result.faults["fault"].tolist() == []
    assert set(result.conclusions["model"]) == {"y ~ x + z", "y ~ x + g", "high ~ x", "y ~ z + s"}
    assert set(result.conclusions.set_index("term").loc["z", "verdict"]) == {"holds"}


def test_audit_report_starts_with_changed_conclusion(run_audit):
    run = run_audit(DATA + BIASED, budget=600)
    x = run.result.estimates.set_index("term").loc["x"]
    assert x["p_value"] > 0.05 > x["repaired_p_value"]
    assert x["seeds_high"] < 0.3 < x["repaired"] < 0.7
    first, second, *_ = run.result.report.finding
    assert first == "1 of 1 conclusion was checked, and 1 changes."
    assert second.startswith(f"In y ~ x (analysis.R:{run.get_line('pooled')}), x is not signif")
    assert "have not mixed by iteration 5" in run.get_call("slow").faults
