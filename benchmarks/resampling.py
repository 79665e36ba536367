"""Whole studies: a bootstrap validation, and a comparison on two workers."""

from functools import partial

import numpy as np

import pybridge_impute as pbi
from tests.support import make_correlated_table, mask_cells

from .measure import scale_count, time_once, time_once_in_r
from .page import format_comparison
from .tables import format_label

RESAMPLES, RESAMPLES_IN_R = 500, 10

# Less work than `validate` does: the rows outside the resample are neither filled nor scored.
R_LOOP = """
predictors <- data[names(data) != "y"]
for (resample in seq_len(%d)) {
  rows <- sample(nrow(data), replace = TRUE)
  filled <- VIM::kNN(predictors[rows, ], k = 5, imp_var = FALSE)
  y <- data$y[rows]
  risk <- fitted(glm(y ~ ., binomial, filled))
  auc <- (mean(rank(risk)[y == 1]) - (sum(y) + 1) / 2) / sum(y == 0)
}
"""


def _measure_validation():
    complete = make_correlated_table(scale_count(1000, 200), 15)
    noise = np.random.default_rng(1).logistic(size=len(complete))
    table = mask_cells(complete).assign(y=(complete.mean(axis=1) + noise > 0).astype(int))
    resamples, in_r = scale_count(RESAMPLES, 20), scale_count(RESAMPLES_IN_R, 1)
    validate = partial(pbi.validate, table, "y", engine="python", random_state=1, progress=False)
    validate(resamples=20)
    ours = time_once(partial(validate, resamples=resamples, n_jobs=1))
    time_once_in_r(R_LOOP % 1, table)
    theirs = time_once_in_r(R_LOOP % in_r, table) * resamples / in_r
    job = f"`validate`, {resamples} resamples of {format_label(complete)}"
    return {"Job": job} | format_comparison(
        f"R loop, scaled up from {in_r} resamples", theirs, ours
    )


def _measure_comparison():
    table, repeats = make_correlated_table(scale_count(300, 60), 8), scale_count(20, 2)
    methods = ["mice", "vim_knn", "missforest"]
    compare = partial(pbi.compare, table, methods, engine="r", random_state=1, progress=False)
    timed = []
    for workers in (1, 2):
        compare(repeats=4, n_jobs=workers)  # starts the workers and their R
        timed.append(time_once(partial(compare, repeats=repeats, n_jobs=workers)))
    job = f"`compare` in R on two workers, {repeats} repeats of {format_label(table)}"
    return {"Job": job} | format_comparison("one worker", *timed)


def run():
    return [[_measure_validation(), _measure_comparison()]]
