"""How often default mice gives the same cells on both engines, over real and random mixed tables.

    python -m benchmarks.agreement [RANDOM_TABLES]

R's BLAS selects its routines by processor, and some draws depend on their last bit. R is
therefore run with three sets of x86 routines, and only the tables on which it agrees with itself
count. Each table gets two imputations of three sweeps.
"""

import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pybridge_impute as pbi
from tests import support

from .measure import run_python
from .page import format_table
from .tables import load_real_table

ROUTINES = ("Haswell", "Sandybridge", "Nehalem")
MAX_ROWS = 500
REAL = (
    "ggplot2::diamonds",
    "ggplot2::mpg[c(3:5, 7:9, 11)]",
    "survival::rotterdam[-1]",
    "survival::veteran",
    "survival::colon[-(1:2)]",
    "survival::pbc[-1]",
    "mice::selfreport",
    "mice::boys",
    "mice::nhanes2",
    "mice::walking",
    "MASS::survey",
    "MASS::Cars93[c(3, 5, 7, 9, 10, 12, 13, 24)]",
    "MASS::Aids2",
    "datasets::iris",
    "datasets::infert",
    "datasets::esoph",
)


def make_random_table(seed):
    """A synthetic table of numbers on many scales and of unbalanced categories."""
    rng = np.random.default_rng(seed)
    rows, columns = int(rng.integers(60, MAX_ROWS)), int(rng.integers(4, 11))
    table = support.make_correlated_table(
        rows, columns, correlation=rng.uniform(0.1, 0.7), seed=seed
    )
    kinds = [
        "nominal",
        "ordered",
        *rng.choice(["nominal", "ordered", *["number"] * 3], columns - 2),
    ]
    for name, kind in zip(table.columns, rng.permutation(kinds), strict=True):
        if kind == "number":
            values = np.exp(table[name]) if rng.random() < 0.3 else table[name] + rng.uniform(0, 8)
            table[name] = values.round(rng.integers(1, 5)) * 10.0 ** rng.integers(0, 4)
        else:
            labels = rng.permutation(list("abcdef"))[: rng.integers(2, 7)].tolist()
            quantiles = rng.dirichlet(np.full(len(labels), 4)).cumsum()[:-1]
            codes = np.searchsorted(table[name].quantile(quantiles), table[name])
            table[name] = pd.Categorical.from_codes(codes, labels, ordered=kind == "ordered")
    return support.mask_cells(table, rng.uniform(0.05, 0.3), seed=seed)


def impute_tables(tables, engine):
    """Return each table's imputations, one under the other."""
    results = {}
    for name, table in tables.items():
        result = pbi.impute(table, "mice", m=2, maxit=3, random_state=1, engine=engine)
        results[name] = pd.concat([result.complete(0), result.complete(1)])
    return results


def impute_in_r(tables, routines):
    # The library reads its setting as it loads, so each needs a process of its own.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "tables.pickle")
        path.write_bytes(pickle.dumps(tables))
        code = f"from {__spec__.name} import impute_file; import sys; impute_file(sys.argv[1])"
        run_python("-c", code, path, OPENBLAS_CORETYPE=routines)
        return pickle.loads(path.read_bytes())


def impute_file(path):
    Path(path).write_bytes(pickle.dumps(impute_tables(pickle.loads(Path(path).read_bytes()), "r")))


def compare_engines(kind, tables):
    first, *others = (impute_in_r(tables, routines) for routines in ROUTINES)
    ours = impute_tables(tables, "python")
    stable = [name for name in tables if all(first[name].equals(run[name]) for run in others)]
    different = [name for name in stable if not ours[name].equals(first[name])]
    return {
        "Tables": f"{len(tables)} {kind}",
        "R agrees with itself": str(len(stable)),
        "Of those, identical": str(len(stable) - len(different)),
        "Different": ", ".join(different),
    }


def main(count=30):
    warnings.simplefilter("ignore")
    real_tables = {source: load_real_table(source, MAX_ROWS) for source in REAL}
    random_tables = {f"seed {seed}": make_random_table(seed) for seed in range(int(count))}
    print(
        format_table(
            [compare_engines("real", real_tables), compare_engines("synthetic", random_tables)]
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
