"""The arguments of R's imputers, as Python calls that give the same cells."""

import pytest

SCRIPT = r"""
library(mice)
set.seed(3)
d <- data.frame(x = rnorm(40), g = factor(sample(c("b", "A", "c"), 40, TRUE), c("c", "b", "A")))
d <- transform(d, y = x + rnorm(40), z = x + rnorm(40), day = as.Date("2020-01-01") + sample(40))
d$y[1:8] <- d$z[6:12] <- d$g[c(3, 20, 30)] <- NA
with_post <- function(command) replace(make.post(d), "y", command)
total <- function(a, b) return(a + b)
shift <- c(-1, -2)
cases <- list(
  methods = list(method = c("", "polyreg", "norm", "~ total(x, y)", "")),
  predictors = list(pred = quickpred(d[1:4]), data = d[1:4], donors = 3, ridge = 0.01),
  visits = list(vis = c("z", "y", "g", "z")),
  blocks = list(blocks = list(c("z", "y"), "g")),
  where = list(where = make.where(d[1:4], "all"), data = d[1:4]),
  blots = list(blots = list(y = list(donors = 1))),
  matrix = list(data = as.matrix(d[c("x", "y")])),
  formulas = list(formulas = list(z + y ~ g + I(x^2), g ~ x)),
  ignore = list(ignore = d$x > 1),
  text = list(data = transform(d, g = as.character(g))),
  bounds = list(post = with_post("imp[[j]][, i] <- squeeze(imp[[j]][, i], c(-9, 9))")),
  tight = list(post = with_post("imp[[j]][, i] <- squeeze(imp[[j]][, i], c(0, 1))")),
  delta = list(post = with_post("imp[[j]][,i] <- imp[[j]][,i] + shift[2]")),
  post = list(post = with_post("imp[[j]][data$x[!r[, j]] < 0, i] <- 0.5")),
  odd = list(post = with_post("imp[[j]][, i] <- imp[[j]][, i] + k"))
)
for (case in cases) {
  if (is.null(case$data)) case$data <- d
  do.call(mice, c(case, m = 2, maxit = 2)) # cases
}
imp <- mice(d, m = 2, maxit = 1)
mice.mids(imp, maxit = 2) # continued
VIM::kNN(d[1:4], variable = c("z", "g"), dist_var = c("x", "y"), k = 3, numFun = mean) # kNN
VIM::kNN(d[1:4], c("y", "z"), 3, list("x", c("x", "y")), donorcond = list("> -1", NULL)) # donors
VIM::kNN(d[1:4], numFun = function(x) x[1]) # own function
missForest::missForest(d[1:4], ntree = 5, maxiter = 2, xtrue = complete(imp)[1:4]) # missForest
VIM::hotdeck(d) # unknown
RNGkind("L'Ecuyer-CMRG")
mice(d, m = 1, maxit = 1) # other generator
"""
CASES = {
    "methods": "method={'y': 'norm', 'z': '~(x + y)'}",
    "predictors": "donors=3",
    "visits": "visit_sequence=['z', 'y', 'g', 'z']",
    "blocks": "blocks=[['z', 'y'], ['g']]",
    "where": "where=np.load(",
    "blots": "blots={'y': {'donors': 1}}",
    "matrix": "m=2",
    "formulas": "'z': 'g + I(x^2) + y'",
    "ignore": "ignore=np.load(",
    "text": "m=2",
    "bounds": "bounds={'y': (-9, 9)}",
    "tight": "post={'y': 'pmin(pmax(`y`, 0), 1)'}",
    "delta": "delta={'y': -2}",
    "post": "post={'y': 'ifelse(x < 0, 0.5, y)'}",
}


@pytest.fixture(scope="module")
def run(run_audit):
    return run_audit(SCRIPT)


@pytest.mark.parametrize("case", CASES)
def test_translation_maps_mice_argument_to_option(run, case):
    row = run.get_rows("cases").iloc[list(CASES).index(case)]
    assert row["same_cells"], row["reason"]
    assert CASES[case] in row["python"]


@pytest.mark.parametrize("marker", ["continued", "kNN", "donors", "missForest"])
def test_translation_reproduces_other_imputers(run, marker):
    assert run.get_call(marker).same_cells, run.get_call(marker).reason


def test_check_engines_reports_verdict_or_reason(run):
    assert (
        run.get_call("kNN").python_engine == run.get_call("continued").python_engine == "identical"
    )
    assert run.get_call("missForest").python_engine.startswith("inconclusive: The cells differ")
    assert (
        run.get_rows("cases").iloc[5]["python_engine"] == "not run: The Python engine lacks blots."
    )


def test_translation_reports_reason_for_unsupported_call(run):
    rows = [run.get_rows("cases").iloc[-1]] + [
        run.get_rows(marker).iloc[0] for marker in ("own function", "unknown", "other generator")
    ]
    reasons = ["no known idiom", "R function", "no translation of VIM::hotdeck", "generator"]
    for row, reason in zip(rows, reasons, strict=True):
        assert reason in row["reason"]
        assert (row["python"], row["same_cells"]) == ("", False)
