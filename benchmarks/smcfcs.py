"""smcfcs against the R package, in CPU time, on its examples of 1,000 rows with 5 imputations."""

import time
from functools import partial

import pybridge_impute as pbi
from tests.smcfcs_reference import SmcfcsReference

from .measure import measure_median, scale_count
from .page import format_comparison

_SQUARE = {"x": "norm", "xsq": "x^2"}
# For each example: R's model, the formula, R's methods, and the options of the Python method.
EXAMPLES = {
    "ex_linquad": ("lm", "y ~ z + x + xsq", _SQUARE, {}),
    "ex_logisticquad": ("logistic", "y ~ z + x + xsq", _SQUARE, {}),
    "ex_poisson": ("poisson", "y ~ x + z", {"x": "norm"}, {"family": "poisson"}),
    "ex_coxquad": ("coxph", "Surv(t, d) ~ z + x + xsq", _SQUARE, {}),
    "ex_compet": (
        "compet",
        ["Surv(t, d == 1) ~ x1 + x2", "Surv(t, d == 2) ~ x1 + x2"],
        {"x1": "logreg", "x2": "norm"},
        {},
    ),
}


def _time_cpu(job):
    start = time.process_time()
    job()
    return time.process_time() - start


def run():
    rows = []
    with SmcfcsReference() as reference:
        if not reference.version:
            raise SystemExit("This benchmark needs Debian's r-cran-smcfcs. Install it with apt.")
        for name, (smtype, formula, methods, options) in EXAMPLES.items():
            # By default R ignores the auxiliary column v.
            table = reference.load_example(name).drop(columns="v", errors="ignore")
            table = table[: scale_count(len(table), 200)]
            job = partial(pbi.impute, table, "smcfcs", analysis=formula, random_state=1, **options)
            job()  # may compile
            ours = measure_median(partial(_time_cpu, job))
            reference.impute(table, smtype, formula, methods)
            peer = f"R smcfcs {reference.version}"
            rows.append({"Table": name} | format_comparison(peer, reference.seconds, ours))
    return [rows]
