"""The error and coverage of `validate`'s AUC, on synthetic data with a known answer.

Run ``python -m benchmarks.validation_error``. The truth is the AUC, on 5,000 new rows, of the
imputer and classifier that were fitted to all of a table's rows.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import pybridge_impute as pbi

ROWS, PREDICTORS, NEW_ROWS = 100, 10, 5000
MODELS = {
    "logistic regression": None,
    "5 nearest neighbours": make_pipeline(StandardScaler(), KNeighborsClassifier()),
    "unpruned tree": DecisionTreeClassifier(random_state=0),
}


def run_study(classifier, seed, resamples):
    """Return the correction, the AUC row of the summary, and the true AUC."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS + NEW_ROWS, PREDICTORS))
    y = rng.logistic(size=len(x)) < 0.8 * x[:, :3].sum(axis=1)
    x[rng.random(x.shape) < 0.1] = np.nan
    model = LogisticRegression(C=np.inf) if classifier is None else classifier
    fitted = make_pipeline(SimpleImputer(), model).fit(x[:ROWS], y[:ROWS])
    truth = roc_auc_score(y[ROWS:], fitted.predict_proba(x[ROWS:])[:, 1])
    table = pd.DataFrame(x[:ROWS]).add_prefix("x").assign(y=y[:ROWS])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pbi.errors.ImputationWarning)
        result = pbi.validate(
            table, "y", "mean", classifier, resamples=resamples, random_state=seed
        )
    return {"correction": result.correction, "truth": truth, **result.summary().loc["auc"]}


def simulate(classifier, studies, resamples):
    """Return the fraction corrected by .632+, the coverage, and each estimate's bias and RMSE."""
    results = pd.DataFrame(run_study(classifier, seed, resamples) for seed in range(studies))
    errors = results[["corrected", "harrell", "out_of_bag"]].sub(results.truth, axis=0)
    return {
        "share_632": (results.correction == ".632+").mean(),
        "coverage": results.truth.between(results.corrected_low, results.corrected_high).mean(),
        **errors.mean().add_prefix("bias_"),
        **((errors**2).mean() ** 0.5).add_prefix("rmse_"),
    }


if __name__ == "__main__":
    results = {name: simulate(model, studies=60, resamples=40) for name, model in MODELS.items()}
    print(pd.DataFrame(results).round(3))
