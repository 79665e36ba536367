"""Writes trees.joblib. Run it with version 0.2.0 and scikit-learn 1.9 installed."""

import warnings
from pathlib import Path

import joblib
import numpy as np
import sklearn
from sklearn import ensemble
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import pybridge_impute as pbi


def main():
    assert (pbi.__version__, sklearn.__version__[:3]) == ("0.2.0", "1.9")
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 3)) + rng.normal(size=(60, 1))
    outcome = values.sum(axis=1) > 0
    values[rng.random(values.shape) < 0.15] = np.nan
    small = {"n_estimators": 2, "max_depth": 3, "random_state": 1}
    wrapped = IterativeImputer(ensemble.ExtraTreesRegressor(**small), max_iter=1)
    steps = {
        "wrapped": (wrapped, DecisionTreeClassifier(random_state=1)),
        "forest": ("median", ensemble.RandomForestClassifier(**small)),
        "boosting": ("sklearn_tree", ensemble.GradientBoostingClassifier(**small)),
    }
    cases = {}
    for name, (method, classifier) in steps.items():
        pipeline = make_pipeline(pbi.make_imputer(method, random_state=1), classifier)
        pipeline.fit(values[:40], outcome[:40])
        cases[name] = pipeline, pipeline[0].transform(values), pipeline.predict_proba(values)
    content = {"cases": cases, "values": values, "outcome": outcome}
    joblib.dump(content, Path(__file__).with_name("trees.joblib"), compress=3)


if __name__ == "__main__":
    main()
