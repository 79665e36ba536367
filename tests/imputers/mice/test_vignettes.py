"""Four of mice's vignettes, reproduced with the public API and compared with their R code.

The scripts are read from their original location. R makes their plots but does not print them,
since lattice jitters points from the same stream. With PYBRIDGE_IMPUTE_FULL_SIZE set, the two large
ones keep their own m and maxit, and take minutes.
"""

import os

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, to_cells

import pybridge_impute as pbi
from pybridge_impute.r.pool import Pool

pytestmark = pytest.mark.filterwarnings("ignore")

# Records every mids that the script makes. `limits` caps m and maxit.
RUN_SCRIPT = """
imputations <- list()
keep <- function(imp) { imputations[[length(imputations) + 1]] <<- imp; imp }
mice <- function(data, ..., m = 5, maxit = 5) {
  keep(mice::mice(data, ..., m = min(m, limits[1]), maxit = min(maxit, limits[2])))
}
mice.mids <- function(obj, maxit, ...) {
  keep(mice::mice.mids(obj, maxit = min(maxit, limits[2]), ...))
}
load <- function(file) base::load(file.path(dirname(path), file), globalenv())
help <- `?` <- function(...) NULL
pdf(NULL)
for (step in parse(path)) eval(step, globalenv())
result <- lapply(imputations, function(imp) {
  model <- Find(function(text) all.vars(as.formula(text))[1] %in% names(imp$data), models)
  fits <- lapply(complete(imp, "all"), function(table) lm(as.formula(model), table))
  list(
    tables = unname(complete(imp, "all")),
    fitted = if (imp$m > 1) summary(pool(fits))[c("estimate", "std.error", "df")]
  )
})
"""


class Session:
    """Makes imputations one after another on one stream, as a script does."""

    def __init__(self, m=100, maxit=100):
        self.stream, self.imputations, self.limits = pbi.RStream(123), [], (m, maxit)

    def run_mice(self, data, *, m=5, maxit=5, seed=None, **parameters):
        if seed is not None:
            self.stream = pbi.RStream(seed)
        m, maxit = np.minimum((m, maxit), self.limits).tolist()
        parameters |= {"m": m, "maxit": maxit, "random_state": self.stream}
        self.imputations.append(pbi.impute(data, "mice", **parameters))
        return self.imputations[-1]

    def extend(self, imp, maxit):
        self.imputations.append(imp.extend(min(maxit, self.limits[1])))
        self.stream.state[:] = self.imputations[-1].state["last_seed_value"]
        return self.imputations[-1]

    def check(self, script, *models):
        runs = evaluate_rscript(
            RUN_SCRIPT, path=str(script), models=models, limits=np.array(self.limits)
        )
        for number, (imp, run) in enumerate(zip(self.imputations, runs, strict=True)):
            model = next(model for model in models if model.split()[0] in imp.data)
            for actual, expected in zip(imp, run["tables"], strict=True):
                assert to_cells(actual) == expected, (number, imp.notes)
            if imp.m > 1:
                pooled = pbi.pool(pbi.with_(imp, model))
                estimates = pooled[["estimate", "std_error", "df"]]
                np.testing.assert_allclose(estimates, pd.DataFrame(run["fitted"]), rtol=1e-8)


def test_ad_hoc_vignette_matches_r(shared_file):
    script, session = shared_file("../scripts/ad_hoc.R"), Session()
    nhanes = pbi.load_dataset("mice::nhanes")
    for method in ("mean", "norm.predict", "norm.nob"):
        session.run_mice(nhanes, method=method, m=1, maxit=1)
    session.run_mice(nhanes, method="norm.nob", m=1, maxit=1, seed=123)
    assert session.run_mice(nhanes).long().shape == (125, 5)
    session.check(script, "age ~ bmi")


def test_convergence_vignette_matches_r(shared_file):
    script, session = shared_file("../scripts/convergence.R"), Session()
    nhanes, nhanes2 = (pbi.load_dataset(f"mice::{name}") for name in ("nhanes", "nhanes2"))
    session.run_mice(nhanes, m=3)
    start = session.run_mice(nhanes, maxit=0)
    session.run_mice(nhanes, predictor_matrix=start.predictor_matrix.assign(hyp=0))
    session.run_mice(nhanes, quickpred={"mincor": 0.3})
    session.run_mice(nhanes)
    session.run_mice(nhanes, seed=123)
    session.run_mice(nhanes2)
    session.run_mice(nhanes2, maxit=0)
    longer = session.extend(session.run_mice(nhanes2, method={"bmi": "norm"}), 35)
    assert longer.chain_statistics.iteration.max() == 40
    session.check(script, "bmi ~ chl")


def test_passive_and_post_vignette_matches_r(shared_file):
    script, session = (
        shared_file("../scripts/passive_and_post.R"),
        Session(**get_size_limits(m=1, maxit=2)),
    )
    sleep = pbi.load_dataset("mice::mammalsleep").drop(columns="species")
    boys, bmi = pbi.load_dataset("mice::boys"), {"bmi": "~ wgt / (hgt / 100)^2"}
    session.run_mice(sleep, maxit=0, verbatim=True)
    session.run_mice(sleep, method={"ts": "~ sws + ps"}, maxit=10, seed=123)
    # The default corrects the draws of polr and polyreg, so R's cells of boys need verbatim.
    start = session.run_mice(boys, maxit=0, verbatim=True)
    session.run_mice(boys, method={"tv": "norm"}, bounds={"tv": (1, 25)}, verbatim=True)
    session.run_mice(boys, verbatim=True)
    # The vignette shows the feedback loop, and then removes it in the predictor matrix.
    session.run_mice(boys, method=bmi, verbatim=True)
    predictors = start.predictor_matrix.copy()
    predictors.loc[["hgt", "wgt"], "bmi"] = 0
    session.run_mice(boys, method=bmi, predictor_matrix=predictors, verbatim=True)
    session.run_mice(boys, maxit=0, verbatim=True)
    circular_formulas = bmi | {"wgt": "~ bmi * (hgt / 100)^2", "hgt": "~ sqrt(wgt / bmi) * 100"}
    session.run_mice(boys, method=circular_formulas, seed=123, verbatim=True)
    session.check(script, "ts ~ sws + bw", "bmi ~ age + tv")


def get_size_limits(**limits):
    return {} if os.environ.get("PYBRIDGE_IMPUTE_FULL_SIZE") else limits


@pytest.fixture
def new_worker_pool(monkeypatch):
    """The script gets a fresh R, and pan remembers earlier calls from the same seed."""
    monkeypatch.setattr("pybridge_impute.r.session.POOL", pool := Pool())
    yield
    pool.close()


def test_multilevel_vignette_matches_r(shared_file, new_worker_pool):
    script, session = (
        shared_file("../scripts/multilevel.R"),
        Session(**get_size_limits(m=1, maxit=1)),
    )
    workspace = script.with_name("popular.RData")
    # The file holds a stream too, which replaces the script's own seed as it is loaded.
    session.stream.state[:] = evaluate_rscript(
        "load(path); result <- .Random.seed", path=str(workspace)
    )
    first, second, third = (
        pbi.read_table(workspace, sheet=f"popNCR{end}") for end in ("", "2", "3")
    )
    normal = dict.fromkeys(["extrav", "texp", "popular", "popteach"], "norm")
    verbatim = {"verbatim": True}
    session.run_mice(first, maxit=0, **verbatim)
    session.run_mice(first, method=normal, not_predictors=["class", "pupil"], **verbatim)
    by_class = session.run_mice(first, method=normal, not_predictors="pupil", **verbatim)
    session.extend(session.extend(by_class, 10), 20)
    session.run_mice(first, **verbatim)

    slopes = {"class": -2, "extrav": 2, "sex": 2, "texp": 2, "popteach": 2}
    session.run_mice(second, maxit=0, **verbatim)
    unequal = session.run_mice(
        second, method={"popular": "2l.norm"}, predictor_matrix={"popular": slopes}, **verbatim
    )
    session.extend(unequal, 10)
    session.run_mice(second, maxit=0, **verbatim)
    slopes["texp"] = 1
    session.run_mice(
        second, method={"popular": "2l.pan"}, predictor_matrix={"popular": slopes}, **verbatim
    )
    session.extend(unequal, 10)

    others = ["class", "extrav", "sex", "texp", "popular", "popteach"]
    models = {
        "extrav": ("2l.norm", dict.fromkeys(others, 2) | {"class": -2}),
        "sex": ("logreg", others),
        "texp": ("2lonly.mean", dict.fromkeys(others, 1) | {"class": -2}),
        "popular": ("2l.pan", slopes),
        "popteach": ("2l.pan", slopes | {"popular": 2}),
    }
    session.run_mice(third, maxit=0, **verbatim)
    session.run_mice(
        third,
        method={name: method for name, (method, _) in models.items()},
        predictor_matrix={name: row for name, (_, row) in models.items()},
        **verbatim,
    )
    classes = third["class"].astype("category").cat.rename_categories(str)
    session.run_mice(third.assign(**{"class": classes}), **verbatim)
    session.check(script, "popular ~ extrav + texp")
