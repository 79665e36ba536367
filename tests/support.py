"""Plain R and synthetic tables, for tests to compare against."""

import atexit
import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from pybridge_impute.core.method_names import BUILTIN_METHODS
from pybridge_impute.core.registry import make_imputer
from pybridge_impute.r.environments import list_environments, resolve_runtime
from pybridge_impute.r.session import call_r

# The built-in methods that have no required option. The others run these checks in their own tests.
GENERAL_METHODS = [name for name in BUILTIN_METHODS if name not in {"reference_based", "smcfcs"}]

# For tests of behaviour that does not depend on the number of trees, iterations or imputations.
QUICK_PARAMETERS = {
    "amelia": {"m": 2},
    "areg_impute": {"m": 2, "burnin": 0},
    "iterative": {"max_iter": 2},
    "mice": {"m": 2, "maxit": 2},
    "missforest": {"ntree": 10, "maxiter": 2},
    "sklearn_forest": {"n_estimators": 5},
    "vim_irmi": {"maxit": 2},
}

# Seventeen digits, so that every double comes back bit for bit.
WRITE_RESULT = """
plain <- function(x) {
  if (is.factor(x)) return(as.character(x))
  if (is.list(x)) return(lapply(x, plain))
  if (is.matrix(x)) unname(unclass(x)) else as.vector(x)
}
jsonlite::write_json(plain(result), "result.json", digits = I(17), na = "null", null = "null")
"""


def make_quick_imputer(name, **options):
    """Return a seeded built-in imputer with `QUICK_PARAMETERS`."""
    return make_imputer(name, **{"random_state": 1} | QUICK_PARAMETERS.get(name, {}) | options)


def evaluate_rscript(code, **inputs):
    """Run code with `run_rscript` and return its `result`, without the package's worker.

    Vectors come back as lists with None for NA, factors as their labels, matrices as lists of
    rows, and named lists and data frames as dicts. `inputs` become R variables.
    """
    with tempfile.TemporaryDirectory() as directory:
        if inputs:
            saving = {"code": "saveRDS(inputs, 'inputs.rds')", "variables": {"inputs": inputs}}
            call_r("user", "run", saving | {"directory": directory}, user_code=True)
            code = f"invisible(list2env(readRDS('inputs.rds'), globalenv()))\n{code}"
        Path(directory, "script.R").write_text(code + "\n" + WRITE_RESULT)
        run_rscript(Path(directory, "script.R"))
        return json.loads(Path(directory, "result.json").read_text())


def run_rscript(script, r_environment=None, *, fresh=False):
    """Run a script in its directory, in plain R with an empty workspace.

    Loading mice, VIM or Hmisc takes seconds, so a script that needs them runs in a fork of an
    Rscript that has loaded them, unless `fresh` is set.
    """
    package = select_preloaded_package(script.read_text("utf-8"))
    if package and not fresh and r_environment is None and sys.platform == "linux":
        run_in_fork(script, package)
        return
    r = resolve_runtime(r_environment)
    process = subprocess.run(
        [r.rscript, "--vanilla", script.name],
        cwd=script.parent,
        env=r.environment(),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


def select_preloaded_package(code):
    """Return the package whose namespace includes the slow imports of `code`, or None."""
    if match := re.search(r"\b(VIM|Hmisc)::|library\((VIM|Hmisc)", code):
        return match[1] or match[2]
    pattern = r"\b(mice|miceadds|missForest|mitml|lme4|survival|survey)\b"
    return "mice" if re.search(pattern, code) else None


@cache
def start_fork_server(package):
    r = resolve_runtime(None)
    server = subprocess.Popen(
        [r.rscript, "--vanilla", Path(__file__).with_name("fork_server.R"), package, "jsonlite"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=tempfile.gettempdir(),
        env=r.environment(),
        encoding="utf-8",
    )
    atexit.register(server.kill)
    return server


def run_in_fork(script, package):
    server = start_fork_server(package)
    try:
        print(script.absolute(), file=server.stdin, flush=True)
        reply = server.stdout.readline()
    except BaseException:
        start_fork_server.cache_clear()  # The unread reply would be taken for the next script's.
        raise
    assert reply == "\n", reply or f"The fork server for {package} exited."


def restrict_doctor(monkeypatch, *directories):
    """Make `doctor` list only these environments. It measures every file of each that it lists."""
    monkeypatch.setattr(
        "pybridge_impute.r.doctor.list_environments",
        lambda: {path: text for path, text in list_environments().items() if path in directories},
    )


def to_cells(frame):
    """A table in the form in which `rscript` returns a data frame."""
    return {
        str(name): [None if pd.isna(value) else value for value in column.tolist()]
        for name, column in frame.items()
    }


def make_correlated_table(rows, columns, *, correlation=0.6, seed=0):
    """A complete synthetic table whose columns x0, x1, ... share one factor."""
    rng = np.random.default_rng(seed)
    shared, noise = rng.normal(size=(rows, 1)), rng.normal(size=(rows, columns))
    values = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * noise
    return pd.DataFrame(values, columns=[f"x{j}" for j in range(columns)])


def make_mixed_table(rows, *, seed=0):
    """A complete synthetic table with a column of each kind."""
    x = make_correlated_table(rows, 7, seed=seed)
    return pd.DataFrame(
        {
            "weight": 70 + 10 * x.x0,
            "height": 170 + 8 * x.x1,
            "visits": (5 + 2 * x.x2).round().astype("Int64"),
            "smoker": (x.x3 > 0.3).astype("boolean"),
            "sex": np.where(x.x4 > 0, "male", "female"),
            "region": pd.qcut(
                x.x5, 3, labels=["west", "East", "north"], precision=0
            ).cat.as_unordered(),
            "stage": pd.qcut(x.x6, 4, labels=["low", "mid", "high", "top"]),
        }
    )


def mask_cells(frame, rate=0.15, *, seed=0, columns=None):
    """A copy with cells hidden at random."""
    hidden = np.random.default_rng(seed + 1000).random(frame.shape) < rate
    if columns is not None:
        hidden &= frame.columns.isin(columns)
    return frame.mask(hidden)
