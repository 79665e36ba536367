"""Write results.pkl.gz. Run it with version 0.2.0 installed. The table is synthetic."""

import gzip
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pybridge_impute as pbi


def make_table():
    rng = np.random.default_rng(0)
    z, x = rng.normal(size=(2, 60))
    frame = pd.DataFrame({"y": x + z + rng.normal(size=60), "x": x, "z": z})
    return frame.mask((frame.index % 5 == 0)[:, None] & (frame.columns == "x"))


def build_results(frame):
    complete = frame.dropna()
    classes = frame.assign(y=(frame.y > 0).astype(int))
    options = {"repeats": 3, "random_state": 1}
    imputation = pbi.impute(frame, "mice", m=3, random_state=1)
    return {
        "description": pbi.describe(imputation),
        "mcar_test": pbi.mcar_test(frame),
        "errors": pbi.compare(complete, ["mean", "knn"], rate=[0.1, 0.2], **options),
        "auc": pbi.compare(classes.dropna(), ["mean"], outcome="y", **options),
        "coverage": pbi.compare(complete, ["mice"], analysis="y ~ x", **options),
        "cross_check": pbi.cross_check(frame, "mean", "median", random_state=1),
        "bootstrap": pbi.bootstrap(frame, "y ~ x", maxit=1, resamples=20, random_state=1),
        "validation": pbi.validate(classes, "y", "mean", resamples=10, random_state=1),
        "sensitivity": pbi.sensitivity(frame, "y ~ x", delta={"x": [0, 1]}, m=2, random_state=1),
        "trace": pbi.plots.trace(imputation, ["x"]),
    }


def main():
    assert pbi.__version__ == "0.2.0"
    warnings.simplefilter("ignore")
    results = build_results(make_table())
    content = {
        "results": results,
        "summaries": {k: v.summary() for k, v in results.items() if hasattr(v, "summary")},
        "masked": {k: v.masked(1, rate=0.2) for k, v in results.items() if hasattr(v, "masked")},
        "reports": [pbi.Report.of(results[name]) for name in ("errors", "sensitivity")],
    }
    path = Path(__file__).with_name("results.pkl.gz")
    path.write_bytes(gzip.compress(pickle.dumps(content), mtime=0))


if __name__ == "__main__":
    main()
