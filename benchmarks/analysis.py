"""A whole analysis with default settings: impute with m=5, fit a model to each table, and pool."""

from functools import partial

import pybridge_impute as pbi

from .measure import time_median, time_median_in_r
from .page import format_comparison, format_duration
from .tables import format_label, load_real_table

# The R expression of a table, the model, and its formula.
STUDIES = (
    ("airquality", "lm", "Ozone ~ Temp + Wind + Solar.R"),
    ("survival::lung[-1]", "coxph", "Surv(time, status) ~ age + sex + ph.ecog + wt.loss"),
    ("mice::brandsma[-(1:2)]", "lm", "lpo ~ iqv + iqp + sex + ses + lpr"),
    ("survival::nwtco[-1]", "glm", "rel ~ histol + factor(stage) + age"),
    ("survival::flchain[-11]", "glm", "death ~ age + sex + kappa + creatinine"),
    ("survival::nafld1[c(2:6, 8:9)]", "coxph", "Surv(futime, status) ~ age + male + bmi"),
)


def _fit_and_pool(imputation, model, formula):
    family = "binomial" if model == "glm" else None
    return pbi.pool(pbi.with_(imputation, formula, model, family=family))


def _measure_study(source, model, formula):
    table = load_real_table(source)
    impute = partial(pbi.impute, table, "mice", engine="python", random_state=1)
    imputation = impute()  # may compile
    ours = time_median(lambda: _fit_and_pool(impute(), model, formula))
    fitting = time_median(partial(_fit_and_pool, imputation, model, formula))
    call = f"{model}({formula}{', family = binomial' if model == 'glm' else ''})"
    code = f"summary(mice::pool(with(mice::mice(data, printFlag = FALSE), {call})))"
    pbi.run_r("library(survival); loadNamespace('broom'); NULL")  # not charged to R
    theirs = time_median_in_r(f"library(survival); {code}", table)
    name = {"Table": format_label(table, source.partition("[")[0]), "Model": model}
    return (
        name | format_comparison("R", theirs, ours) | {"Our fit and pool": format_duration(fitting)}
    )


def run():
    return [[_measure_study(*study) for study in STUDIES]]
