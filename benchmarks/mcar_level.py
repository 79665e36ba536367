"""How often mcar_test rejects at the 5% level, on seeded synthetic tables.

Run ``python benchmarks/mcar_level.py [TABLES]``. Under MAR, the second column is also missing in
half of the rows in which the first is above its 70th percentile.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.stats import chi2

import pybridge_impute as pbi


def make_correlated(rng, rows, columns):
    return (rng.normal(size=(rows, 1)) + rng.normal(size=(rows, columns))) / np.sqrt(2)


TABLES = {
    "normal, 300 x 6": lambda rng: make_correlated(rng, 300, 6),
    "log-normal, 300 x 6": lambda rng: rng.lognormal(size=(300, 6)),
    "correlated log-normal, 300 x 6": lambda rng: np.exp(make_correlated(rng, 300, 6)),
    "log-normal, 2000 x 4": lambda rng: rng.lognormal(size=(2000, 4)),
    "5% binary, 300 x 6": lambda rng: 1.0 * (rng.random((300, 6)) < 0.05),
    "normal and 6% binary, 100 x 5": lambda rng: np.column_stack(
        [make_correlated(rng, 100, 3), rng.random((100, 2)) < 0.06]
    ),
}


def count_rejections(make, tables, mar):
    """Return the percentages that mcar_test and the chi-square p-value reject."""
    p_values = []
    for seed in range(tables):
        rng = np.random.default_rng(seed)
        values = make(rng)
        mask = rng.random(values.shape) < 0.1
        if mar:
            high = values[:, 0] > np.quantile(values[:, 0], 0.7)
            mask[:, 1] |= high & (rng.random(len(values)) < 0.5)
        test = pbi.mcar_test(pd.DataFrame(values).mask(mask))
        p_values.append([test.p_value, chi2.sf(test.statistic, test.df)])
    return 100 * np.mean(np.less(p_values, 0.05), axis=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pbi.errors.ImputationWarning)
    tables = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    rows = {
        name: [*count_rejections(make, tables, False), *count_rejections(make, tables // 10, True)]
        for name, make in TABLES.items()
    }
    columns = ["MCAR", "MCAR, chi-square", "MAR", "MAR, chi-square"]
    print(pd.DataFrame(rows, columns).T.round(1).to_string())
