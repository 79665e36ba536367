"""The calls behind these run folders, on synthetic data.

Run with release 0.1.0 on the path, it writes each folder and what that release reported from it.
"""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB

import pybridge_impute as pbi

HERE = Path(__file__).parent
# The digest of format 1 depends on these.
VERSIONS = [list(sys.version_info[:2]), sklearn.__version__, pd.__version__[0]]


def text(values):
    """A column that is the same in pandas 2 and 3."""
    return pd.Series(values, dtype=object)


def patients():
    """Numbers, a category, an outcome, and columns that the imputers treat specially."""
    generator, rows = np.random.RandomState(0), 40
    age, noise, luck = generator.normal(size=(3, rows)).round(2)
    table = pd.DataFrame(
        {
            "id": np.arange(rows),
            "name": text([f"p{k}" for k in range(rows)]),
            "age": age,
            "dose": age + noise,
            "site": text(generator.choice(["a", "b"], rows).tolist()),
            "ticked": text(generator.choice(["yes", None], rows)),
            "ill": age + luck > 0,
        }
    )
    table.loc[::7, "dose"] = np.nan
    return table


def halves(table):
    return table.fillna(0.5)


def mean_dose(table):
    return {"dose": table.dose.mean()}, {"dose": table.dose.var() / len(table)}


def compare_cells(data, output):
    methods = {"mean": "mean", "knn": "knn", "mice": pbi.Mice(m=2, maxit=2)}
    return pbi.compare(data.drop(columns="id"), methods, repeats=2, random_state=1, output=output)


def compare_models(data, output):
    data = data[["id", "age", "dose", "ill"]]
    options = {"outcome": "ill", "folds": 2, "test": data[:20], "analysis": mean_dose}
    methods = [halves, SimpleImputer(strategy="median")]
    return pbi.compare(data, methods, mechanism="mar", repeats=1, **options, output=output)


def bootstrap_formula(data, output):
    data = data.drop(columns=["id", "ticked"])
    return pbi.bootstrap(data, "age ~ dose", "mean", resamples=10, random_state=1, output=output)


def bootstrap_draws(data, output):
    options = {"engine": "python", "resamples": 10, "random_state": 1}
    return pbi.bootstrap(data[["age", "dose"]], mean_dose, **options, output=output)


def validate_default(data, output):
    options = {"engine": "python", "resamples": 10, "random_state": 1}
    return pbi.validate(data[["age", "dose", "ill"]], "ill", **options, output=output)


def validate_classifier(data, output):
    options = {"predictors": ["dose", "site"], "auxiliary": ["age"], "resamples": 10}
    return pbi.validate(data, "ill", "median", GaussianNB(), **options, output=output)


CALLS = [
    compare_cells,
    compare_models,
    bootstrap_formula,
    bootstrap_draws,
    validate_default,
    validate_classifier,
]


def reported(result):
    """The numbers of a result's tables, by table and column."""
    if isinstance(result, pbi.Comparison):
        tables = {"table": result.table(), "by_column": result.by_column(cells="all")}
        tables |= {"aucs": result.aucs, "coefficients": result.coefficients}
    else:
        tables = {"summary": result.summary(), "resamples": result.resamples}
    return {
        f"{name}: {column}": values.tolist()
        for name, table in tables.items()
        for column, values in table.select_dtypes("number").items()
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (HERE / "versions.json").write_text(json.dumps(VERSIONS) + "\n")
    for call in CALLS:
        shutil.rmtree(folder := HERE / call.__name__, ignore_errors=True)
        figures = reported(call(patients(), folder))
        (folder / "run.lock").unlink(missing_ok=True)
        (folder / "reported.json").write_text(json.dumps(figures) + "\n")
