"""Write the files in this directory. Run it with version 0.2.0 installed.

Each pickle holds objects of that version, with the values that it reported for them. The table is
synthetic.
"""

import gzip
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from pybridge_impute.core.names import BUILT_IN

import pybridge_impute as pbi

DIRECTORY = Path(__file__).parent
PARAMETERS = {
    "mice": {"m": 2, "maxit": 2},
    "missforest": {"ntree": 5, "maxiter": 2},
    "mvn": {"m": 2},
    "sklearn_forest": {"n_estimators": 3},
}


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(row_count, 1)) + rng.normal(size=(row_count, 5))).round(2)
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


def write_pickle(name, content):
    (DIRECTORY / name).write_bytes(gzip.compress(pickle.dumps(content), mtime=0))


def describe_imputation(imputation):
    return {
        "tables": list(imputation),
        "notes": imputation.notes,
        "provenance": imputation.provenance,
        "chain_statistics": imputation.chain_statistics,
    }


def write_archives(train):
    """Write mice's results, with options and repairs that fill each part of the chain state."""
    options = {
        "method": {"b": "norm", "ab": "~ a * b"},
        "formulas": {"visits": "a + I(b^2) + sex"},
        "delta": {"a": 0.5},
        "post": {"b": "ifelse(b < 3, 3, b)"},
        "bounds": {"a": (-6, 6)},
        "ignore": np.arange(len(train)) < 3,
        "donors": 3,
    }
    degenerate = train.assign(
        a=train.a * 1e-6,
        double_b=2 * train.b,
        constant=np.where(train.a.isna(), np.nan, 1),
        site=["rare", None, *np.resize(["north", "south"], len(train) - 2)],
    )
    calls = {
        "default": (train, {}),
        "verbatim": (degenerate, {"verbatim": True, "engine": "r"}),
        "repaired": (degenerate, {}),
        "options": (train.assign(ab=train.a * train.b), options),
        "overimputed": (
            train,
            {"where": train.isna() | (train.index < 2)[:, None], "independent_chains": True},
        ),
        "blocks": (
            train,
            {"blocks": [["a", "b"], ["visits"], ["sex"], ["stage"]], "blots": {"a": {"donors": 2}}},
        ),
    }
    expected = {}
    for name, (data, parameters) in calls.items():
        imputation = pbi.impute(data, "mice", m=2, maxit=2, random_state=1, **parameters)
        imputation.save(DIRECTORY / f"{name}.pbi")
        expected[name] = describe_imputation(imputation) | {"extended": list(imputation.extend(2))}
    write_pickle("archives.pkl.gz", expected)


def write_imputers(train, new):
    imputers = {
        name: pbi.make_imputer(name, random_state=1, **PARAMETERS.get(name, {}))
        for name in BUILT_IN
    }
    imputers["mice_verbatim"] = pbi.Mice(m=2, maxit=2, verbatim=True, random_state=1)
    cases = {
        name: {"imputer": imputer.fit(train), "transformed": imputer.transform(new)}
        for name, imputer in imputers.items()
    }
    write_pickle("imputers.pkl.gz", {"new": new, "cases": cases})


def write_results(train):
    labelled = train.assign(name=[f"patient {i}" for i in range(len(train))])
    imputation = pbi.impute(labelled, "mice", m=3, maxit=2, random_state=1)
    write_pickle("imputation.pkl.gz", {"imputation": imputation} | describe_imputation(imputation))
    fits = {
        "lm": pbi.with_(imputation, "a ~ b + stage"),
        "glm": pbi.with_(imputation, "sex ~ a", family="binomial"),
    }
    cases = {
        name: {"fits": fit, "notes": fit.notes, "pooled": pbi.pool(fit)}
        for name, fit in fits.items()
    }
    write_pickle("fits.pkl.gz", cases)


def main():
    assert pbi.__version__ == "0.2.0"
    warnings.simplefilter("ignore")
    train = make_table(60, 0)
    write_archives(train)
    write_imputers(train, make_table(8, 1))
    write_results(train)


if __name__ == "__main__":
    main()
