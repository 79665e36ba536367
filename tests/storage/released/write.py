"""Writes the pickles in this folder. Run it with version 0.1.0 and pandas 2.2 installed.

Each file holds objects of that version, and beside them what that version gave for them. The
table is synthetic.
"""

import gzip
import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from pybridge_impute.imputers.names import METHODS
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

import pybridge_impute as pbi

FOLDER = Path(__file__).parent
PARAMETERS = {
    "mice": {"m": 2, "maxit": 2},
    "missforest": {"ntree": 5, "maxiter": 2},
    "mvn": {"m": 2},
    "sklearn_forest": {"n_estimators": 3},
}


def table(rows, seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, 1)) + rng.normal(size=(rows, 5))).round(2)
    frame = pd.DataFrame(
        {
            "a": x[:, 0],
            "b": x[:, 1] + 5,
            "visits": pd.array((3 * x[:, 2] + 20).round(), "Int64"),
            "sex": np.where(x[:, 3] > 0, "male", "female"),
            "stage": pd.cut(x[:, 4], [-9, -0.6, 0.6, 9], labels=["low", "mid", "high"]),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.15)


def case(imputer, train, new):
    fitted = imputer.fit(train)
    imp = fitted.imputation_
    return {
        "imputer": fitted,
        "tables": list(imp),
        "notes": imp.notes,
        "new": new,
        "transformed": fitted.transform(new),
    }


def main():
    assert (pbi.__version__, pd.__version__[:3]) == ("0.1.0", "2.2")
    warnings.simplefilter("ignore")
    train, new = table(40, 0), table(8, 1)
    numbers = ["a", "b", "visits"]
    cases = {
        name: case(pbi.make_imputer(name, random_state=1, **PARAMETERS.get(name, {})), train, new)
        for name in METHODS
    }
    stream = pbi.RStream(3, "rounding")
    stream.uniform(2)
    roles = {"not_predictors": "b", "not_applicable": {"visits": {"sex": "male"}}}
    others = {
        "mice_python": pbi.Mice(m=2, maxit=2, engine="python", random_state=stream),
        "vim_knn_python": pbi.VimKNN(engine="python", add_indicator=True, random_state=1),
        "missforest_python": pbi.MissForest(ntree=5, maxiter=2, engine="python", random_state=1),
        "roles": pbi.make_imputer("regression", never_impute="sex", random_state=1, **roles),
        "estimator": pbi.make_imputer(SimpleImputer(strategy="most_frequent"), random_state=1),
        "r_function": pbi.RImputer("function(d) VIM::hotdeck(d, imp_var = FALSE)", random_state=1),
    }
    cases |= {name: case(imputer, train, new) for name, imputer in others.items()}
    first_complete = pd.concat([train.dropna()[:1], train], ignore_index=True)
    cases["function"] = case(pbi.make_imputer(pd.DataFrame.ffill), first_complete, new)
    arrays = (frame[numbers].astype(float).to_numpy() for frame in (train, new))
    cases["array"] = case(pbi.make_imputer("median"), *arrays)
    rescaled = (frame.assign(a=frame.a * 1e-6) for frame in (train, new))
    cases["rescaled"] = case(pbi.Mice(m=2, maxit=2, random_state=1), *rescaled)
    cases["reconfigured"] = case(pbi.VimKNN(k=2, engine="python", random_state=1), train, new)
    cases["reconfigured"]["imputer"].set_params(k=9)
    (FOLDER / "methods.pkl.gz").write_bytes(gzip.compress(pickle.dumps(cases), mtime=0))

    by_column = ColumnTransformer(
        [
            ("numbers", pbi.make_imputer("regression"), numbers),
            ("categories", pbi.make_imputer("mode"), ["sex", "stage"]),
        ]
    )
    pipeline = Pipeline([("impute", by_column)]).set_output(transform="pandas").fit(train)
    content = {"pipeline": pipeline, "new": new, "transformed": pipeline.transform(new)}
    joblib.dump(content, FOLDER / "pipeline.joblib", compress=3)
    imp = cases["mice"]["imputer"].imputation_
    joblib.dump({"imputation": imp, "unfitted": pbi.Mice(m=3)}, FOLDER / "imputation.joblib")


if __name__ == "__main__":
    main()
