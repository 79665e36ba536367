"""mice's tree, bootstrap and midastouch methods, against live R."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_rscript, make_correlated_table, make_mixed_table, mask_cells

import pybridge_impute as pbi
from pybridge_impute.native.mice.leaves import fit_forest_leaves
from pybridge_impute.native.mice.ranking import Variables, compute_r_polynomial_contrasts
from pybridge_impute.native.mice.weighted import select_weighted_indices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REFERENCE_MICE = """
result <- lapply(cases, function(case) {
  data <- case$data
  blocks <- if (is.null(case$blocks)) mice::make.blocks(data) else
    mice::name.blocks(lapply(case$blocks, function(block) names(data)[unlist(block)]))
  imp <- suppressWarnings(mice::mice(
    data, m = 2, maxit = 1, method = unlist(case$method), blocks = blocks, seed = 7,
    printFlag = FALSE
  ))
  sapply(mice::complete(imp, "long")[names(data)], function(x) as.numeric(x) - is.factor(x))
})
"""
REAL = {
    "boys": "mice::boys",
    "pbc": "survival::pbc[-1]",
    "rotterdam": "survival::rotterdam[seq(1, 2982, by = 4), -1]",
    "diamonds": "as.data.frame(ggplot2::diamonds)[seq(1, 53940, by = 90), ]",
}


def make_ratings(seed):
    """Return synthetic ratings with few distinct values, so that many splits tie."""
    rng = np.random.default_rng(seed)
    x = make_correlated_table(int(rng.integers(60, 400)), 8, seed=seed)
    for j, name in enumerate(x):
        # No level goes unobserved, or rounding would decide which predictor mice drops.
        codes = pd.qcut(x[name], int(rng.integers(2, 8)), labels=False)
        x[name] = codes * 0.1 if j % 3 == 0 else pd.Categorical(codes, ordered=j % 3 == 1)
    return mask_cells(x, rng.uniform(0.05, 0.3), seed=seed)


MIXED = mask_cells(make_mixed_table(200).astype({"sex": "category"}))
SYNTHETIC = {
    **{f"cart on ratings {seed}": (make_ratings(seed), "cart", None) for seed in range(8)},
    "cart on mixed": (MIXED, "cart", None),
    "cart on too few rows to split": (MIXED[:14], "cart", None),
    "cart that cp prunes": (
        mask_cells(np.exp(2 * make_correlated_table(4000, 3, correlation=0.9)), 0.03),
        "cart",
        None,
    ),
    "cart with an unused level": (
        MIXED.assign(region=MIXED.region.cat.set_categories(["west", "none", "East", "north"])),
        "cart",
        None,
    ),
    "midastouch": (mask_cells(make_correlated_table(150, 4)), "midastouch", None),
    "midastouch on large numbers": (
        mask_cells(make_correlated_table(90, 3) * 500),
        "midastouch",
        None,
    ),
    "bootstrap": (MIXED, ["norm.boot"] * 2 + ["pmm"] + ["logreg.boot"] * 2 + ["cart"] * 2, None),
    "blocks": (MIXED, ["norm.boot", "cart", "logreg", "pmm"], [[1, 0], [6, 5], [3, 4], [2]]),
}


def encode_frame(frame):
    return np.column_stack(
        [
            column.astype(float) if column.dtype.kind in "bif" else pd.Categorical(column).codes
            for _, column in frame.items()
        ]
    )


@pytest.fixture(scope="module")
def cases():
    real = {name: pbi.run_r(code).reset_index(drop=True) for name, code in REAL.items()}
    return SYNTHETIC | {
        name: (table if table.isna().any(axis=None) else mask_cells(table, 0.1), "cart", None)
        for name, table in real.items()
    }


@pytest.fixture(scope="module")
def from_r(cases):
    def to_r_arguments(data, method, blocks):
        return {"data": data, "method": method, "blocks": blocks and [np.add(b, 1) for b in blocks]}

    return evaluate_rscript(
        REFERENCE_MICE, cases={name: to_r_arguments(*case) for name, case in cases.items()}
    )


@pytest.mark.parametrize("name", [*SYNTHETIC, *REAL])
def test_tree_methods_match_r(cases, from_r, name):
    data, method, blocks = cases[name]
    options = {"method": method, "blocks": blocks and [list(data.columns[b]) for b in blocks]}
    imputed = pbi.impute(
        data, "mice", m=2, maxit=1, engine="python", verbatim=True, random_state=7, **options
    )
    ours = np.vstack([encode_frame(table) for table in imputed])
    np.testing.assert_allclose(ours, np.array(from_r[name], float), rtol=1e-9)


def test_weighted_draws_and_polynomial_contrasts_match_r():
    weights = np.random.default_rng(0).integers(4, size=(300, 9)) + np.eye(9)[0]
    theirs = evaluate_rscript(
        """
        set.seed(1); u <- runif(nrow(weights))
        set.seed(1); drawn <- apply(weights, 1, function(p) sample(9, 1, prob = p))
        result <- list(u = u, drawn = drawn, contrasts = lapply(2:12, contr.poly))
        """,
        weights=weights,
    )
    assert (select_weighted_indices(weights, np.array(theirs["u"])) + 1).tolist() == theirs["drawn"]
    for count, expected in enumerate(theirs["contrasts"], start=2):
        np.testing.assert_allclose(compute_r_polynomial_contrasts(count), expected, atol=1e-14)


@pytest.mark.simulation
@pytest.mark.parametrize("classes", [False, True])
def test_rf_donor_distribution_matches_ranger(classes):
    # With a thousand trees, the donor distribution has little Monte Carlo error.
    x = make_correlated_table(160, 6).to_numpy()
    y = np.digitize(x[:120, 0], [-0.5, 0.5]).astype(float) if classes else x[:120, 0]
    x = np.ascontiguousarray(np.vstack([x.T[1:4], x.T[4:] > 0]))
    theirs = evaluate_rscript(
        """
        set.seed(1); colnames(x) <- letters[1:5]
        donors <- mice:::.ranger.donors(
          x[1:120, ], x[121:160, ], if (classes) factor(y) else y, 1000, num.threads = 1
        )
        result <- t(apply(donors, 1, function(leaves) {
          values <- as.numeric(unlist(leaves)) - classes
          c(length(values), sum(values), sum(values^2))
        }))
        """,
        x=x.T,
        y=y,
        classes=classes,
    )
    predictors, ours = Variables.from_values(x), np.zeros((40, 3))
    for seed in range(100):
        leaves = fit_forest_leaves(predictors, np.arange(5), np.arange(120), y, classes, seed)
        reached = leaves.find_leaves(x, np.arange(120, 160))
        for case, size in enumerate(leaves.count_donors(reached)):
            values = leaves.get_donor_values(reached[:, [case] * size], np.arange(size))
            ours[case] += size, values.sum(), values @ values
    (count, *sums), (their_count, *their_sums) = ours.T, np.transpose(theirs)
    assert count.sum() == pytest.approx(their_count.sum(), rel=0.05)
    assert np.sqrt(np.mean((sums / count - their_sums / their_count) ** 2, axis=1)).max() < 0.05


@pytest.mark.parametrize("engine", ["python", "r"])
def test_midastouch_finds_near_donors_in_any_units(engine):
    truth = make_correlated_table(200, 3, correlation=0.9) * 1e4
    table = mask_cells(truth, 0.3, columns=["x0"])
    imputer = pbi.Mice(method="midastouch", m=1, maxit=1, engine=engine, random_state=1)
    filled = pbi.impute(table, imputer).complete().x0[table.x0.isna()]
    assert filled.corr(truth.x0) > 0.75
    assert filled.isin(table.x0).all()
