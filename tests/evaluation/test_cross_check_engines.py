"""R against the Python engine, through the public API, on generated mixed tables."""

import numpy as np
import pandas as pd
import pytest
from support import make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.testing import assert_equivalent, assert_identical

KINDS = {
    "number": lambda x: np.exp(x) * 100,
    "count": lambda x: (3 * x).round().astype("Int64"),
    "flag": lambda x: (x > 0).astype("boolean"),
    "text": lambda x: pd.Series(np.where(x > 0.2, "yes", "No")),
    "category": lambda x: pd.qcut(x, 3, ["pear", "Apple", "fig"]).cat.as_unordered(),
    "grade": lambda x: pd.qcut(x, 4, ["low", "mid", "high", "top"]),
}


def generate_table(seed):
    """Generate two continuous columns, which prevent tied predictions, and others of any type."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(list(KINDS), rng.integers(2, 6))
    x = make_correlated_table(rng.integers(60, 150), 2 + len(kinds), correlation=0.4, seed=seed)
    other_columns = {f"{kind} {j}": KINDS[kind](x.iloc[:, 2 + j]) for j, kind in enumerate(kinds)}
    table = x.iloc[:, :2].assign(**other_columns).sample(frac=1, axis=1, random_state=seed)
    return mask_cells(table, rng.uniform(0.05, 0.25), seed=seed)


def create_imputer_per_engine(method, **options):
    return [pbi.make_imputer(method, engine=engine, **options) for engine in ("r", "python")]


def test_mice_engines_are_identical_on_airquality():
    result = assert_identical(pbi.load_dataset("airquality"), *create_imputer_per_engine("mice"))
    assert [result.provenance[side]["engine"] for side in "ab"] == ["r", "python"]


@pytest.mark.parametrize("seed", range(8))
def test_engines_are_identical_on_generated_tables(seed):
    table = generate_table(seed)
    assert_identical(table, *create_imputer_per_engine("vim_knn", k=1 + seed), random_state=seed)
    methods = ("norm" if seed % 2 else "pmm", "logreg", "sample", "sample")
    mice = create_imputer_per_engine("mice", m=2, maxit=2, default_method=methods)
    assert_identical(table, *mice, random_state=seed)


@pytest.mark.simulation
def test_missforest_engines_are_equivalent():
    table = mask_cells(make_mixed_table(80), 0.3, columns=["weight", "region"])
    result = assert_equivalent(table, *create_imputer_per_engine("missforest", ntree=10, maxiter=1))
    assert result.verdict == "equivalent"
