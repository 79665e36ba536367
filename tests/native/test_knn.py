from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import evaluate_rscript
from synthetic_tables import KINDS, complete_table, make_encoded_table

from pybridge_impute.data.table import Column, Table
from pybridge_impute.native.knn.impute import impute
from pybridge_impute.native.knn.space import GowerSpace
from pybridge_impute.native.knn.spec import KNNSettings
from pybridge_impute.native.stream import RStream

VIM = """
result <- lapply(cases, function(case) {
  data <- case$data
  suppressWarnings(set.seed(case$seed, sample.kind = case$sampler))
  filled <- suppressWarnings(VIM::kNN(
    data, variable = names(data)[case$targets + 1], dist_var = names(data)[case$distance + 1],
    weights = case$weights, k = case$k, numFun = get(case$num_fun),
    catFun = getExportedValue("VIM", case$cat_fun), weightDist = case$weight_dist,
    methodStand = case$method_stand, useImputedDist = case$use_imputed_dist, imp_var = FALSE
  ))
  list(codes = sapply(filled, function(x) as.numeric(x) - is.factor(x)), following = runif(1))
})
"""


def make_settings(table, **options):
    everything = tuple(range(len(table.columns)))
    return KNNSettings(everything, everything, (1.0,) * len(everything), **options)


def make_random_case(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.integers(3, 8))
    table = make_encoded_table(rng, rng.choice([6, 25, 90]), rng.choice(KINDS, width).tolist())
    weight_dist = bool(rng.random() < 0.25 and len(table) > 6)
    settings = make_settings(
        table,
        k=int(rng.choice([1, 2, 4, 5, 5, 8])),
        num_fun="weighted.mean"
        if weight_dist
        else str(rng.choice(["median", "mean", "weighted.mean"])),
        cat_fun=str(rng.choice(["maxCat", "sampleCat"])),
        weight_dist=weight_dist,
        method_stand="iqr" if rng.random() < 0.3 and not weight_dist else "range",
        use_imputed_dist=bool(rng.random() < 0.7),
    )
    if rng.random() < 0.5:
        distance = rng.permutation(width)[: rng.integers(3, width + 1)].tolist()
        settings = replace(
            settings,
            targets=tuple(rng.permutation(width)[: rng.integers(1, width + 1)].tolist()),
            distance=tuple(distance),
            weights=tuple(rng.choice([0.1, 0.3, 1, 2], len(distance)).tolist()),
        )
    return table, settings


def make_edge_cases():
    rng = np.random.default_rng(0)
    ratings = make_encoded_table(rng, 2600, ["ordered", "logical", "nominal"], rate=0.25)
    resample = make_encoded_table(rng, 400, KINDS)
    resample = resample.with_values(resample.values[rng.integers(400, size=400)])
    baseline = make_encoded_table(rng, 30, ["numeric", "numeric", "integer"])
    single_level = Table(
        np.c_[baseline.values, np.zeros(30)], (*baseline.columns, Column("o", 3, "ordered", ("a",)))
    )
    constant = baseline.with_values(baseline.values * [1, 0, 1])
    many = Table(
        np.c_[baseline.values[:, :2], np.where(baseline.missing[:, 2], np.nan, np.arange(30) * 5)],
        (*baseline.columns[:2], Column("many", 2, "nominal", tuple(range(150)))),
    )
    return {
        "thousands of ties": (ratings, replace(make_settings(ratings), targets=(0,))),
        "duplicate rows": (resample, make_settings(resample)),
        "large k": (resample, make_settings(resample, k=70)),
        "more neighbours than donors": (baseline, make_settings(baseline, k=41)),
        "one level": (single_level, make_settings(single_level)),
        "constant": (constant, make_settings(constant)),
        "zero weights": (baseline, replace(make_settings(baseline), weights=(1.0, 0.0, 0.0))),
        "many levels": (many, make_settings(many, num_fun="weighted.mean", weight_dist=True)),
    }


CASES = {f"random {seed}": make_random_case(seed) for seed in range(90)} | make_edge_cases()
SAMPLERS = ["rejection", "rejection", "rounding"]


@pytest.fixture(scope="module")
def vim():
    cases = [
        {key: np.array(v) if isinstance(v, tuple) else v for key, v in vars(settings).items()}
        | {"data": table, "seed": seed, "sampler": SAMPLERS[seed % 3].title()}
        for seed, (table, settings) in enumerate(CASES.values())
    ]
    return evaluate_rscript(VIM, cases=cases)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
def test_knn_matches_vim_values_and_stream(vim, seed, name):
    table, settings = CASES[name]
    stream = RStream(seed, SAMPLERS[seed % 3])
    filled = complete_table(table, impute(table, settings, stream))
    np.testing.assert_array_equal(filled, np.array(vim[seed]["codes"], dtype=float))
    assert stream.uniform()[0] == vim[seed]["following"]


def compute_all_distances(table, target):
    """Return Gower's distance between all rows, by a naive reference implementation."""
    total = np.zeros((len(table), len(table)))
    others = [c for c in table.columns if c.position != target]
    for column in sorted(others, key=lambda c: (c.kind == "ordered", not c.is_number)):
        x = table.values[:, column.position]
        if column.is_number:
            x = x / (np.nanmax(x) - np.nanmin(x) or 1)
        x = np.where(np.isnan(x), np.nanmax(x) + 1, x)
        length = np.abs(x[:, None] - x)
        if column.kind == "ordered":
            length = length / (len(column.levels) - 1)
        total += (length if column.is_number or column.kind == "ordered" else length > 0) / len(
            others
        )
    return total


@given(
    st.integers(0, 2**32),
    st.sampled_from([3, 70, 700, 2600]),
    st.lists(st.sampled_from(KINDS), min_size=2, max_size=9),
    st.sampled_from([1, 5, 64, 130]),
)
def test_quantized_search_finds_exact_neighbours(seed, rows, kinds, k):
    table = make_encoded_table(np.random.default_rng(seed), rows, kinds, rate=0.3)
    missing, donors = np.flatnonzero(table.missing[:, 0]), np.flatnonzero(~table.missing[:, 0])
    k, space = min(k, len(donors)), GowerSpace(table, make_settings(table))
    neighbours, distances = space.find_nearest(0, donors, space.points, missing, k)
    expected = compute_all_distances(table, 0)[np.ix_(missing, donors)]
    np.testing.assert_array_equal(neighbours, donors[expected.argsort(kind="stable")[:, :k]])
    np.testing.assert_array_equal(distances, np.sort(expected)[:, :k])


def test_knn_is_independent_of_thread_count(monkeypatch):
    table, runs = make_encoded_table(np.random.default_rng(1), 12_000, KINDS), []
    for threads in (1, 3):
        monkeypatch.setattr("pybridge_impute.native.threads.get_thread_count", lambda n=threads: n)
        runs.append(impute(table, make_settings(table), RStream(1)))
    np.testing.assert_equal(*runs)
