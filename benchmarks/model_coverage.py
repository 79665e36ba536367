"""How often pooled 95% intervals cover the truth, on synthetic data with few clusters.

python benchmarks/model_coverage.py [--repeats N] [study ...]
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import pybridge_impute as pbi

CLUSTERS, SIZE, EFFECT = 6, 20, 0.5


def make_clustered(rng, *, slopes=False, binary=False):
    site = np.arange(CLUSTERS * SIZE) // SIZE
    x, time, arm = rng.normal(size=len(site)), rng.normal(size=len(site)), site % 2
    mean = 0.5 * x + rng.normal(0, 0.5, CLUSTERS)[site]
    mean += (EFFECT + rng.normal(0, 0.5, CLUSTERS)[site]) * time if slopes else EFFECT * arm
    if binary:
        y = (mean + rng.logistic(size=len(site)) > 0).astype(int)
    else:
        y = mean + rng.normal(size=len(site))
    return pd.DataFrame({"y": y, "x": x, "time": time, "arm": arm, "site": site})


def make_independent(rng):
    x, time = rng.normal(size=(2, 200))
    return pd.DataFrame({"y": x + EFFECT * time + rng.normal(size=200), "x": x, "time": time})


# The data, with_'s arguments, and the term whose coefficient is EFFECT.
STUDIES = {
    "trial": (make_clustered, {"analysis": "y ~ arm + x + (1 | site)"}, "arm"),
    "slopes": (
        lambda rng: make_clustered(rng, slopes=True),
        {"analysis": "y ~ time + x + (time | site)"},
        "time",
    ),
    "binary": (
        lambda rng: make_clustered(rng, binary=True),
        {"analysis": "y ~ arm + x + (1 | site)", "family": "binomial"},
        "arm",
    ),
    "subset": (
        make_independent,
        {"analysis": "y ~ time + x", "model": smf.ols, "subset": lambda table: table.x > 0},
        "time",
    ),
}


def run_repeat(study, seed):
    simulate, arguments, term = STUDIES[study]
    rng = np.random.default_rng(seed)
    table = simulate(rng)
    table.loc[rng.random(len(table)) < 0.3, "x"] = np.nan
    imputation = pbi.impute(table, method="norm", m=3, maxit=1, engine="python", random_state=seed)
    fits = pbi.with_(imputation, **arguments)
    by_clusters, by_rows = (
        pbi.pool(fits, dfcom=df).loc[term] for df in (None, fits.results[0].dfcom)
    )
    return {
        "bias": by_clusters.estimate - EFFECT,
        "coverage": by_clusters.conf_low < EFFECT < by_clusters.conf_high,
        "coverage with mice's df": by_rows.conf_low < EFFECT < by_rows.conf_high,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--repeats", type=int, default=300)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for study in options.studies:
        results = pd.DataFrame([run_repeat(study, seed) for seed in range(options.repeats)])
        print(study, results.mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    main()
