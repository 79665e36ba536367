"""Chained equations by trees on real tables, with one chain of two iterations on every side."""

from functools import partial

import miceforest

import pybridge_impute as pbi
from tests.support import mask_cells

from .measure import scale_count, time_median, time_once, time_once_in_r
from .page import format_comparison
from .tables import format_label

ITERATIONS = 2
METHODS = ("cart", "rf")
# Complete tables lose a tenth of their values at random.
TABLES = {
    "selfreport": 'mice::selfreport[c("src", "age", "sex", "hm", "wm", "hr", "wr", "edu", "web")]',
    "rotterdam": "survival::rotterdam[-1]",
    "diamonds": "as.data.frame(ggplot2::diamonds)[seq(1, 53940, by = 5), ]",
}


def _run_miceforest(table):
    # Its default matching is slower, and fails when a category is predicted with certainty.
    kernel = miceforest.ImputationKernel(table, mean_match_strategy="fast", random_state=1)
    kernel.mice(ITERATIONS, num_threads=1)


def _measure_table(kind, code):
    table = pbi.run_r(code)
    table = table.sample(scale_count(len(table), 300), random_state=0).reset_index(drop=True)
    if not table.isna().any(axis=None):
        table = mask_cells(table, 0.1)
    peer = time_once(partial(_run_miceforest, table))
    for method in METHODS:
        imputer = pbi.Mice(method=method, m=1, maxit=ITERATIONS, engine="python", random_state=1)
        job = partial(pbi.impute, table, imputer)
        job()  # may compile
        ours = time_median(job)
        call = f'mice::mice(data, 1, "{method}", maxit = {ITERATIONS}, printFlag = FALSE)'
        theirs = time_once_in_r(f"options(ranger.num.threads = 1); {call}", table)
        name = {"Table": format_label(table, kind), "Method": method}
        yield name | format_comparison("R mice", theirs, ours)
        yield name | format_comparison("miceforest", peer, ours)


def run():
    pbi.run_r('loadNamespace("rpart"); NULL')
    return [[row for kind, code in TABLES.items() for row in _measure_table(kind, code)]]
