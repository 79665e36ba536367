"""A synthetic trial in long format, with no row for a missed visit."""

import numpy as np
import pandas as pd

DESIGN = {
    "outcome": "y",
    "subject": "id",
    "visit": "week",
    "group": "arm",
    "reference": "placebo",
    "covariates": ["base"],
}
WEEKS = [2, 4, 12]


def make_trial(subject_count=60, *, arms=("placebo", "drug"), seed=0):
    """Arm k lowers y by k, 2k and 3k. High values cause dropout, and subject 1 misses week 4."""
    rng = np.random.default_rng(seed)
    ids, visits = np.indices((subject_count, 3))
    codes, base = ids % len(arms), rng.normal(size=(subject_count, 1)).repeat(3, axis=1)
    noise = rng.normal(size=(subject_count, 1)) + rng.normal(size=(subject_count, 3))
    y = base + visits - codes * (visits + 1) + noise
    stays = rng.logistic(size=(subject_count, 2)) > y[:, :2] / 2 - 1.3
    is_observed = np.c_[np.ones(subject_count), stays].cumprod(axis=1) > 0
    is_observed[1] = [True, False, True]
    columns = {
        "id": ids,
        "week": np.array(WEEKS)[visits],
        "arm": np.array(arms)[codes],
        "sex": rng.choice(["f", "m"], (subject_count, 1), p=[0.7, 0.3]).repeat(3, axis=1),
        "base": base,
        "y": y,
    }
    return pd.DataFrame({name: values[is_observed] for name, values in columns.items()})
