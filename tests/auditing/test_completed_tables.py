"""Models of tables that were completed earlier, or by another imputer. The data is synthetic."""

import pandas as pd
import pytest
from support import make_correlated_table

import pybridge_impute as pbi
from pybridge_impute.auditing import examine
from pybridge_impute.auditing.faults import find_analysis_faults

CODE = """
d <- read.csv("raw.csv", stringsAsFactors = TRUE)
imp <- mice::mice(d, m = 3, maxit = 1, seed = 1)
one <- read.csv("imputed.csv")
lm(y ~ x, one) # one table
glm(group == "b" ~ y, binomial, one) # text column
two <- read.csv("second_imputed.csv")
mice::pool(lapply(list(one, two), function(table) lm(z ~ x + y, table))) # several files
long <- read.csv("long_imp.csv", stringsAsFactors = TRUE)
mice::pool(with(mice::as.mids(long), lm(y ~ x + z))) # stacked tables
truth <- read.csv("complete.csv")
lm(z ~ x, truth) # other name
other <- read.csv("other_imputed.csv")
lm(x ~ y, other) # other values
means <- read.csv("mean_imputed.csv")
lm(x ~ y + z, means) # means
derived <- transform(read.csv("imputed.csv"), w = x^2)
lm(y ~ x + w, derived) # computed column
tables <- lapply(1:2, function(i) VIM::hotdeck(d, "x", imp_var = FALSE))
mice::pool(lapply(tables, function(table) lm(x ~ z + y, table))) # repeated calls
lm(y ~ z, tables[[1]], !is.na(group)) # unfilled column
predicted <- randomForest::na.roughfix(d)
lm(x ~ z, predicted) # deterministic imputer
medians <- read.csv("median_imputed.csv")
lm(z ~ y + x, medians) # medians
"""


@pytest.fixture(scope="module")
def tables():
    truth = make_correlated_table(80, 3).set_axis([*"yxz"], axis=1)
    truth["group"] = [*"ab"] * 40
    raw = truth.assign(x=truth.x.mask(truth.index < 30), group=truth.group.mask(truth.index > 69))
    imputation = pbi.impute(raw, m=3, engine="python", random_state=1)
    frames = [raw, *map(imputation.frame, range(3))]
    return {
        "raw.csv": raw,
        "complete.csv": truth,
        "imputed.csv": frames[1],
        "second_imputed.csv": frames[2],
        "mean_imputed.csv": raw.fillna({"x": raw.x.mean()}),
        "median_imputed.csv": raw.fillna({"x": raw.x.median()}),
        "other_imputed.csv": frames[1].assign(x=frames[1].x + 1),
        "long_imp.csv": pd.concat(frames, keys=range(4), names=[".imp", ".id"]).reset_index(),
    }


@pytest.fixture(scope="module")
def run_models():
    """The models of `run`, with the estimates of each rerun."""
    return []


@pytest.fixture(scope="module", autouse=True)
def run(run_audit, tables, run_models):
    def record_models(calls, models):
        run_models.extend(models)
        find_analysis_faults(calls, models)

    files = {name: table.to_csv(index=False, na_rep="NA") for name, table in tables.items()}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(examine, "find_analysis_faults", record_models)
        return run_audit(CODE, files=files, budget=0.01)


@pytest.mark.parametrize("marker", ["one table", "text column", "several files", "stacked tables"])
def test_audit_replaces_filled_cells_of_shipped_table(run, marker):
    rows = run.result.estimates.query(f"line == {run.get_line(marker)}")
    assert len(rows) > 1
    assert (rows["seeds_low"] < rows["seeds_high"]).all()


def test_audit_reports_estimate_of_shipped_table(run, tables):
    table = tables["imputed.csv"]
    row = run.get_rows("one table", "conclusions").iloc[1]
    assert row["estimate"] == pytest.approx(table.x.cov(table.y) / table.x.var())
    assert sum(note.code == "completed_file" for note in run.result.notes) == 4


@pytest.mark.parametrize(
    "marker", ["other name", "other values", "means", "computed column", "unfilled column"]
)
def test_audit_ignores_model_without_replaceable_cells(run, marker):
    assert run.get_rows(marker, "conclusions").empty


def test_audit_substitutes_distinct_tables(run_models):
    pooled = [model for model in run_models if model.m > 1]
    assert len(pooled) == 3
    for model in pooled:
        assert all(table["lambda"].max() > 1e-4 for table in (*model.seeds, *model.repaired))


def test_audit_checks_shipped_table_with_constant_cells_of_an_imputer(run):
    assert len(run.get_rows("medians", "conclusions")) == 3


def test_audit_repairs_deterministic_imputer_without_translation(run):
    row = run.result.estimates.set_index(["formula", "term"]).loc["x ~ z", "z"]
    assert row["repaired_std_error"] > 1.1 * row["std_error"]
