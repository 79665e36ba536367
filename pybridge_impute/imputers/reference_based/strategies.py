"""The distribution of a subject's outcomes after dropout (Carpenter, Roger and Kenward 2013)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...data.arrays import Floats, Ints, Mask
from ...data.visits import find_dropout_indices
from .model import Parameters, Patterns, VisitModel

STRATEGIES = frozendict(
    MAR="missing at random",
    JR="jump to reference",
    CR="copy reference",
    CIR="copy increments in reference",
    LMCF="last mean carried forward",
)
REFERENCE_STRATEGIES = ("JR", "CR", "CIR")


@dataclass(frozen=True, eq=False)
class DropoutModel:
    """Each subject's strategy, applied to the visits after its last observed one.

    Attributes
    ----------
    reference_predictors : ndarray
        The predictors that each subject would have in the reference arm.
    patterns : Patterns
        The visits before dropout, with the covariance class that applies after it.
    """

    model: VisitModel
    strategies: NDArray[Any]
    reference_predictors: Floats
    dropout_indices: Ints
    patterns: Patterns

    @classmethod
    def from_strategies(
        cls, model: VisitModel, strategies: NDArray[Any], reference_predictors: Floats
    ) -> Self:
        """Build the model. The reference arm must have the covariance class 0."""
        dropout_indices = find_dropout_indices(~np.isnan(model.outcomes))
        own_classes = model.patterns.classes[model.patterns.codes]
        patterns = Patterns.from_masks(
            np.where(np.isin(strategies, REFERENCE_STRATEGIES), 0, own_classes),
            np.arange(model.outcomes.shape[1]) < dropout_indices[:, np.newaxis],
        )
        return cls(model, strategies, reference_predictors, dropout_indices, patterns)

    @property
    def is_after_dropout(self) -> Mask:
        """For each subject and visit, whether no outcome is observed at or after it."""
        return ~self.patterns.is_observed[self.patterns.codes]

    def impute_at_random(
        self, parameters: Parameters, rng: np.random.Generator | None = None
    ) -> Floats:
        """Fill all missing outcomes under MAR, with draws, or means if `rng` is None."""
        model, means = self.model, self.model.predictors @ parameters.coefficients.T
        return model.patterns.impute_outcomes(model.outcomes, means, parameters.covariances, rng)

    def impute_outcomes(
        self, parameters: Parameters, rng: np.random.Generator | None = None
    ) -> Floats:
        """Fill the intermittent values under MAR, and then those after dropout by strategy."""
        outcomes, means = self.impute_at_random(parameters, rng), self._compute_means(parameters)
        return self.patterns.impute_outcomes(outcomes, means, parameters.covariances, rng)

    def _compute_means(self, parameters: Parameters) -> Floats:
        own = self.model.predictors @ parameters.coefficients.T
        reference = self.reference_predictors @ parameters.coefficients.T
        is_after, last_indices = self.is_after_dropout, self.dropout_indices[:, np.newaxis] - 1
        # Randomisation makes the arms equal before the first visit.
        last_difference = np.take_along_axis(own - reference, last_indices, 1) * (last_indices >= 0)
        means = {
            "JR": np.where(is_after, reference, own),
            "CR": reference,
            "CIR": np.where(is_after, reference + last_difference, own),
            "LMCF": np.where(is_after, np.take_along_axis(own, last_indices, 1), own),
        }
        conditions = [self.strategies[:, np.newaxis] == name for name in means]
        return np.select(conditions, list(means.values()), own)
