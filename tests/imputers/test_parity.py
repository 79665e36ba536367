"""Every imputed cell, compared with the equivalent call in a fresh Rscript."""

import warnings

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, to_cells

import pybridge_impute as pbi

DATASETS = ["airquality", "mice::nhanes2", "mice::boys", "VIM::sleep"]
AIR, NHANES2, BOYS, SLEEP = DATASETS

# id: (data set, R call on `d`, method, parameters)
CASES = {
    **{
        f"mice-{d}": (d, "mice(d, m = 2, maxit = 2)", "mice", {"m": 2, "maxit": 2})
        for d in DATASETS
    },
    **{f"knn-{d}": (d, "kNN(d, imp_var = FALSE)", "vim_knn", {}) for d in DATASETS},
    **{
        f"{backend}-{d}": (
            d,
            f'missForest(d, ntree = 10, maxiter = 3, backend = "{backend}")$ximp',
            "missforest",
            {"ntree": 10, "maxiter": 3, "backend": backend},
        )
        for d in DATASETS
        for backend in ("ranger", "randomForest")
    },
    "mice-defaults": (AIR, "mice(d)", "mice", {}),
    "missforest-defaults": (AIR, "missForest(d)$ximp", "missforest", {}),
    **{
        f"method-{name}": (
            AIR,
            f'mice(d, m = 1, maxit = 1, method = "{name}")',
            "mice",
            {"m": 1, "maxit": 1, "method": name},
        )
        for name in [
            *("norm", "norm.nob", "norm.boot", "norm.predict", "mean", "sample", "midastouch"),
            *("cart", "rf", "ri", "lasso.norm", "lasso.select.norm"),
        ]
    },
    **{
        f"method-{name}": (
            BOYS,
            f'{{d$reg <- factor(d$reg == "west"); mice(d, m = 1, maxit = 1, method = '
            f'c("", "pmm", "pmm", "pmm", "pmm", "pmm", "pmm", "pmm", "{name}"))}}',
            "mice",
            {"m": 1, "maxit": 1, "method": ["", *["pmm"] * 7, name]},
        )
        for name in ("logreg.boot", "lasso.logreg", "lasso.select.logreg", "lda")
    },
    "method-by-column": (
        NHANES2,
        'mice(d, m = 2, method = c("", "norm", "pmm", "pmm"), donors = 3)',
        "mice",
        {"m": 2, "method": {"bmi": "norm", "hyp": "pmm"}, "donors": 3},
    ),
    "predictor-matrix": (
        AIR,
        '{p <- make.predictorMatrix(d); p["Ozone", c("Solar.R", "Month", "Day")] <- 0; '
        "mice(d, m = 2, predictorMatrix = p)}",
        "mice",
        {"m": 2, "predictor_matrix": {"Ozone": ["Wind", "Temp"]}},
    ),
    "quickpred": (
        BOYS,
        "mice(d, m = 1, maxit = 2, "
        'pred = quickpred(d, mincor = 0.3, minpuc = 0.25, include = "reg"))',
        "mice",
        {"m": 1, "maxit": 2, "quickpred": {"mincor": 0.3, "minpuc": 0.25, "include": ["reg"]}},
    ),
    **{
        f"visit-{order}": (
            SLEEP,
            f'mice(d, m = 1, maxit = 1, visitSequence = "{order}")',
            "mice",
            {"m": 1, "maxit": 1, "visit_sequence": order},
        )
        for order in ("arabic", "monotone", "revmonotone")
    },
    "visit-list": (
        AIR,
        'mice(d, m = 2, visitSequence = c("Solar.R", "Ozone", "Solar.R"))',
        "mice",
        {"m": 2, "visit_sequence": ["Solar.R", "Ozone", "Solar.R"]},
    ),
    "passive": (
        BOYS,
        '{me <- make.method(d); me["bmi"] <- "~ I(wgt / (hgt / 100)^2)"; '
        'p <- make.predictorMatrix(d); p[, "bmi"] <- 0; '
        "mice(d, m = 1, maxit = 2, method = me, predictorMatrix = p)}",
        "mice",
        {
            "m": 1,
            "maxit": 2,
            "method": {"bmi": "~ I(wgt / (hgt / 100)^2)"},
            "not_predictors": ["bmi"],
        },
    ),
    "r-args": (
        AIR,
        "mice(d, m = 2, matchtype = 2, ridge = 0.01)",
        "mice",
        {"m": 2, "r_args": {"matchtype": 2, "ridge": 0.01}},
    ),
    "mnar": (
        AIR,
        'mice(d, m = 1, method = c("mnar.norm", "pmm", "", "", "", ""), '
        'blots = list(Ozone = list(ums = "-3+0.5*Wind")))',
        "mice",
        {"m": 1, "method": {"Ozone": "mnar.norm"}, "blots": {"Ozone": {"ums": "-3 + 0.5*Wind"}}},
    ),
    "quadratic": (
        AIR,
        'mice(d, m = 1, maxit = 1, method = c("quadratic", "pmm", "", "", "", ""), '
        'quad.outcome = "Temp")',
        "mice",
        {"m": 1, "maxit": 1, "method": {"Ozone": "quadratic"}, "r_args": {"quad.outcome": "Temp"}},
    ),
    **{
        f"method-{name}": (
            AIR,
            '{p <- make.predictorMatrix(d); p["Ozone", ] <- c(0, 0, 1, 0, -2, 0); '
            f'mice(d, m = 1, maxit = 1, method = c("{name}", "pmm", "", "", "", ""), pred = p)}}',
            "mice",
            {
                "m": 1,
                "maxit": 1,
                "method": {"Ozone": name},
                "predictor_matrix": {"Ozone": {"Wind": 1, "Month": -2}},
            },
        )
        for name in ("2l.norm", "2l.pan", "2l.lmer", "2lonly.mean")
    },
    "blocks": (
        NHANES2,
        'mice(d, m = 1, maxit = 1, blocks = list(both = c("bmi", "chl"), hyp = "hyp"), '
        'method = c("jomoImpute", "logreg"))',
        "mice",
        {"m": 1, "maxit": 1, "blocks": [["bmi", "chl"], ["hyp"]], "method": {"bmi": "jomoImpute"}},
    ),
    "knn-options": (
        SLEEP,
        'kNN(d, variable = c("Span", "Dream"), k = 3, dist_var = c("Gest", "BodyWgt", "Span"), '
        'weights = c(2, 1, 0.5), numFun = mean, methodStand = "iqr", imp_var = FALSE)',
        "vim_knn",
        {
            "variable": ["Span", "Dream"],
            "k": 3,
            "dist_var": ["Gest", "BodyWgt", "Span"],
            "weights": [2, 1, 0.5],
            "num_fun": "mean",
            "method_stand": "iqr",
        },
    ),
    "knn-weighted": (
        NHANES2,
        "kNN(d, weightDist = TRUE, numFun = weighted.mean, catFun = sampleCat, "
        "useImputedDist = FALSE, imp_var = FALSE)",
        "vim_knn",
        {
            "weight_dist": True,
            "num_fun": "weighted.mean",
            "cat_fun": "sampleCat",
            "use_imputed_dist": False,
        },
    ),
    "knn-cut-integers": (
        AIR,
        "kNN(d, k = 2, imp_var = FALSE)",
        "vim_knn",
        {"k": 2, "verbatim": True},
    ),
    "tree": (
        AIR,
        '{e <- d; for (v in c("Ozone", "Solar.R")) e[is.na(d[[v]]), v] <- predict(rpart::rpart('
        'reformulate(".", v), d), d[is.na(d[[v]]), ]); e}',
        "tree",
        {},
    ),
}

# The cases in which the default corrects R's result, with the code of a note that explains why.
CORRECTED = {
    **dict.fromkeys(
        [f"mice-{BOYS}", "method-cart", "method-lda", "quickpred", "passive"], "no_parameter_draw"
    ),
    **dict.fromkeys(
        [f"mice-{SLEEP}", "visit-arabic", "visit-monotone", "visit-revmonotone"], "derived_columns"
    ),
    **dict.fromkeys(
        ["method-logreg.boot", "method-lasso.logreg", "method-lasso.select.logreg"], "sparse_donors"
    ),
}

PRELUDE = """
suppressMessages({library(mice); library(VIM); library(missForest)})
dataset <- function(name) {
  parts <- rev(c("datasets", strsplit(name, "::")[[1]]))
  get(data(list = parts[1], package = parts[2], envir = environment()))
}
tables <- function(x) unname(if (is.mids(x)) unclass(complete(x, "all")) else list(x))
result <- list()
"""


@pytest.fixture(scope="module")
def r_results():
    lines = [
        f'd <- dataset("{name}"); set.seed(123); result[["{case}"]] <- tables({code})'
        for case, (name, code, _, _) in CASES.items()
    ]
    return evaluate_rscript(PRELUDE + "\n".join(lines))


@pytest.mark.parametrize("case", CASES)
def test_impute_matches_r(case, r_results):
    name, code, method, parameters = CASES[case]
    data = pbi.load_dataset(name)
    if "d$reg <-" in code:
        data["reg"] = data["reg"].map(lambda x: str(x == "west").upper(), na_action="ignore")
    if case in CORRECTED:
        parameters = parameters | {"verbatim": True}
    with warnings.catch_warnings(action="ignore"):
        imp = pbi.impute(data, method, random_state=123, **parameters)
    assert [to_cells(table) for table in imp] == r_results[case]
    if case in CORRECTED:
        assert CORRECTED[case] in {note.code for note in imp.notes}


@pytest.mark.parametrize("engine", ["r", "python"])
def test_chain_statistics_and_logged_events_match_r(engine):
    air = pbi.load_dataset(AIR).assign(flat=1.0, Total=lambda t: t.Temp * 2)
    expected = evaluate_rscript(
        """imp <- mice::mice(air, m = 2, maxit = 3, seed = 4)
        result <- list(mean = t(imp$chainMean["Ozone", , ]), events = imp$loggedEvents,
                       variance = t(imp$chainVar["Ozone", , ]))""",
        air=air,
    )
    imp = pbi.impute(air, "mice", m=2, maxit=3, random_state=4, engine=engine, verbatim=True)
    ozone = imp.chain_statistics.query("column == 'Ozone'")
    for name in ("mean", "variance"):
        table = ozone.pivot(index="imputation", columns="iteration", values=name)
        np.testing.assert_allclose(table, expected[name], rtol=1e-12)
    assert len(imp.logged_events) == 2
    assert list(to_cells(imp.logged_events).values()) == list(expected["events"].values())


def test_where_draws_only_selected_cells_and_keeps_observed_values():
    air = pbi.load_dataset(AIR)
    where = air.isna()
    where.loc[0, "Temp"] = True
    where.loc[9, "Ozone"] = False
    expected = evaluate_rscript(
        "result <- mice::complete(mice::mice(air, m = 1, seed = 2, where = as.matrix(where)))",
        air=air,
        where=where,
    )
    imp = pbi.impute(air, "mice", m=1, random_state=2, where=where)
    assert imp.overimputed["Temp"].loc[0, 0] == expected["Temp"][0]
    expected["Temp"][0] = air.loc[0, "Temp"]
    assert to_cells(imp.complete()) == expected
    assert pd.isna(imp.complete().loc[9, "Ozone"])


def test_text_column_matches_r_factor():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "g": rng.choice(["b", "A", "a", "B"], 60)})
    data = data.mask(rng.random(data.shape) < 0.2)
    expected = evaluate_rscript(
        """icuSetCollate(locale = "en_US"); d$g <- factor(d$g)
        result <- mice::complete(mice::mice(d, m = 1, seed = 1))""",
        d=data,
    )
    imp = pbi.impute(data, "mice", m=1, random_state=1, verbatim=True)
    assert to_cells(imp.complete()) == expected


@pytest.mark.parametrize("engine", ["r", "python"])
def test_stream_continues_across_calls_as_in_r(engine):
    air = pbi.load_dataset(AIR)
    expected = evaluate_rscript(
        """set.seed(7, sample.kind = "Rounding"); rows <- sample(153, 3)
        tables <- lapply(1:2, function(i) mice::complete(mice::mice(airquality, m = 1)))
        result <- list(rows = rows, tables = tables, last = runif(1))"""
    )
    stream = pbi.RStream(7, sample_kind="rounding")
    assert pbi.run_r("sample(153, 3)", random_state=stream).tolist() == expected["rows"]
    imputer = pbi.Mice(m=1, random_state=stream, engine=engine)
    assert [to_cells(pbi.impute(air, imputer).complete()) for _ in range(2)] == expected["tables"]
    assert stream.uniform().tolist() == expected["last"]


@pytest.mark.parametrize("engine", ["r", "python"])
def test_vim_knn_matches_published_sleep_output(engine, shared_file):
    printed = pd.read_csv(shared_file("vim_knn_sleep_printed.csv"))
    completed = pbi.impute(pbi.load_dataset(SLEEP), "vim_knn", engine=engine).complete()
    np.testing.assert_allclose(completed.to_numpy(float), printed)
