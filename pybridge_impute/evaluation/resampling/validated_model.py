"""The imputer and model that `validate` refits in each resample."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.estimator import Imputer
from ...core.result import Imputation
from ...data.arrays import Floats, Ints
from ...errors import DataError
from ..pipeline import PredictionPipeline, fit_and_predict, fit_clone, interleave_classes
from ..pooled import PooledModel
from .outcomes import BinaryOutcome, Outcome
from .risk_model import UnpenalisedLogistic
from .sample import Sample


@dataclass(frozen=True, eq=False)
class ValidatedModel:
    """An imputer and an estimator, which is None for the outcome's default model.

    `sample` holds no outcome. `y` and `classes` are those of `outcome` in the sample's rows.
    """

    sample: Sample
    outcome: Outcome
    y: Floats
    classes: Floats
    pipeline: PredictionPipeline
    estimator: Any
    formula: str | None

    def predict_rows(self, train: Ints, test: Ints, seed: int) -> tuple[Floats, Imputation]:
        """Return the predictions of the training rows and then the test rows, and an imputation."""
        rows, y = self.sample.rows, self.y[train]
        inputs, imputation = self.pipeline.impute(
            self.sample.method, rows.take(train), self.classes[train], rows.take(test), seed
        )
        is_binary = isinstance(self.outcome, BinaryOutcome)
        # Standardising would validate a different model from the one that the user will fit.
        standardise = is_binary and self.estimator is None
        inputs = [replace(x, standardise=standardise, formula=self.formula) for x in inputs]
        if is_binary:
            classifier = UnpenalisedLogistic() if standardise else self.estimator
            return fit_and_predict(classifier, inputs, y, seed, slice(None))[:, 1], imputation
        estimator = self._get_estimator()
        features = (model_input.get_features(estimator) for model_input in inputs)
        predictions = [fit_clone(estimator, x[: len(y)], y, seed).predict(x) for x in features]
        if not np.isfinite(predictions).all():
            raise DataError("The model's predictions contain NaN or infinite values.")
        return np.mean(predictions, axis=0), imputation

    def fit_pooled_model(self, imputer: Imputer, seed: int) -> PooledModel:
        """Fit the model to all rows. `imputer` has the user's rules and missing-value codes."""
        order = np.arange(len(self.y))
        if self.pipeline.is_sorted:
            order = interleave_classes(self.classes, seed)
        rows = self.sample.rows.take(order).with_row_rules(imputer.not_applicable)
        model = self.outcome.pooled_class(
            self._get_estimator(),
            imputer=self.sample.method.build_imputer(rows, real_values=imputer.real_values),
            predictors=None if self.formula else [c.label for c in self.pipeline.predictors],
            formula=self.formula,
            random_state=seed,
        )
        y = self.y.astype(np.intp) if isinstance(self.outcome, BinaryOutcome) else self.y
        fitted: PooledModel = model.fit(rows.frame, y[order])
        return fitted

    def _get_estimator(self) -> Any:
        return self.outcome.build_estimator() if self.estimator is None else self.estimator


def score_resample(model: ValidatedModel, seed: int) -> dict[str, Floats]:
    """Fit one resample, and score it on the in-bag rows, all rows and the out-of-bag rows."""
    y, in_bag_rows = model.y, model.sample.draw_indices(seed)
    out_of_bag_rows = np.flatnonzero(np.bincount(in_bag_rows, minlength=len(y)) == 0)
    predictions, _ = model.predict_rows(in_bag_rows, out_of_bag_rows, seed)
    prediction_by_row = np.empty(len(y))
    prediction_by_row[np.concatenate([in_bag_rows, out_of_bag_rows])] = predictions
    in_bag = y[in_bag_rows], predictions[: len(y)]
    out_of_bag = y[out_of_bag_rows], predictions[len(y) :]
    samples = in_bag, (y, prediction_by_row), out_of_bag
    return {
        "scores": np.array([model.outcome.compute_scores(*sample) for sample in samples]),
        "calibration": model.outcome.compute_calibration_points(*out_of_bag),
    }
