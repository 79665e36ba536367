"""When knn's default standardises, and what it gains. Run ``python -m benchmarks.knn_units``.

The tables are synthetic: 200 rows of equally correlated normal columns, times the given units,
with 10% of cells hidden. The error is the RMSE in standard deviations, over 20 seeds. The slope is
that of the last column on the one before it, over its value in the full table.
"""

import warnings

import numpy as np
import pandas as pd

import pybridge_impute as pbi

UNITS = {
    "all equal": [1] * 6,
    "1 to 3": [1, 1.4, 1.8, 2.2, 2.6, 3],
    "one x3": [3] + [1] * 5,
    "one x10": [10] + [1] * 5,
    "one x1000": [1000] + [1] * 5,
    "two x1000": [1000] * 2 + [1] * 4,
    "one /1000": [0.001] + [1] * 5,
    "one x1000 of 3": [1000, 1, 1],
    "one x1000 of 30": [1000] + [1] * 29,
}


def score_seed(units: list[float], correlation: float, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    shared, noise = rng.normal(size=(200, 1)), rng.normal(size=(200, len(units)))
    truth = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * noise
    mask = rng.random(truth.shape) < 0.1
    data, scores = np.where(mask, np.nan, truth * units), {}
    for name, verbatim in (("plain", True), ("default", False)):
        imp = pbi.impute(data, "knn", verbatim=verbatim)
        filled = imp.complete() / units
        scores[f"error, {name}"] = np.sqrt(np.mean((filled - truth)[mask] ** 2))
        ours, true = (np.polyfit(x[:, -2], x[:, -1], 1)[0] for x in (filled, truth))
        scores[f"slope, {name}"] = ours / true
    return scores | {"repaired": any(note.correction for note in imp.notes)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = {
        (correlation, name): pd.DataFrame(
            [score_seed(units, correlation, s) for s in range(20)]
        ).mean()
        for correlation in (0.4, 0.8)
        for name, units in UNITS.items()
    }
    print(pd.DataFrame(rows).T.round(2).to_string())
