"""missForest's repair for few observed rows. Run ``python -m benchmarks.forest_few_rows``.

The tables are synthetic: 50 rows of four equally correlated normal columns, the first observed in
only a few rows. Over 30 seeds, it gives the RMSE of that column's imputed cells, and the slope of
that column on the second, whose true value is the correlation.
"""

import warnings

import numpy as np
import pandas as pd

import pybridge_impute as pbi


def score_seed(correlation: float, rows: int, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    shared, noise = rng.normal(size=(50, 1)), rng.normal(size=(50, 4))
    truth = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * noise
    data, scores = truth.copy(), {}
    data[rows:, 0] = np.nan
    for name, verbatim in (("plain", True), ("default", False)):
        imputer = pbi.MissForest(engine="python", verbatim=verbatim, random_state=seed)
        filled = imputer.impute(data).complete()
        scores[f"error, {name}"] = np.sqrt(np.mean((filled - truth)[rows:, 0] ** 2))
        scores[f"slope, {name}"] = np.polyfit(filled[:, 1], filled[:, 0], 1)[0]
    return scores


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    means = {
        (correlation, rows): pd.DataFrame(
            [score_seed(correlation, rows, s) for s in range(30)]
        ).mean()
        for correlation in (0, 0.5, 0.9)
        for rows in (4, 7, 10)
    }
    print(pd.DataFrame(means).T.round(2).to_string())
