"""Forest values for rows that were not in the training data."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...data.arrays import Floats, Keys
from ...data.scaling import Scaler
from ...data.table import Table
from ..jit import allow_interrupts
from .model import (
    Forest,
    compute_initial_values,
    fit_range_scaler,
    get_visit_order,
    rank_predictors,
    scale_and_transpose,
    unscale_column,
)
from .spec import ForestSettings
from .trees import Predictors


@dataclass(frozen=True, eq=False)
class ForestRows:
    """Imputes new rows from forests fitted to the training rows only.

    A column's forest is grown when a row first needs it.

    Attributes
    ----------
    table : Table
        The training data, with its missing values.
    completed : ndarray
        The training values after imputation.
    settings : ForestSettings
    seed : int
    exceptions : dict
        Settings that override `settings`, by column index.
    """

    table: Table
    completed: Floats
    settings: ForestSettings
    seed: int
    exceptions: dict[int, ForestSettings] = field(default_factory=dict)

    @allow_interrupts()
    def fill(self, rows: Floats, keys: Keys) -> Floats:
        """Return an imputed copy of `rows`. The result is deterministic, so `keys` is unused.

        A row starts from the training means and modes. Its missing values are then predicted in
        turn until they stop changing, or for `maxiter` passes.
        """
        scaler, _, _, initial_values = self._training
        missing, order = np.isnan(rows).T, get_visit_order(self.table, self.settings)
        scaled = np.where(missing, initial_values[:, None], scale_and_transpose(scaler, rows))
        # A row with one missing value is done after one pass.
        is_active, has_multiple_missing = missing.any(axis=0), missing.sum(axis=0) > 1
        for _ in range(self.settings.maxiter):
            changed = np.zeros_like(is_active)
            for target in order:
                if len(pending := (missing[target] & is_active).nonzero()[0]):
                    predictions = self._get_forest(target).predict(scaled[:, pending])
                    changed[pending] |= predictions != scaled[target, pending]
                    scaled[target, pending] = predictions
            is_active = changed & has_multiple_missing
            if not is_active.any():
                break
        filled = np.array(rows, dtype=np.float64, order="F")
        for target in order:
            filled[missing[target], target] = unscale_column(
                scaler, self.table, target, scaled[target, missing[target]]
            )
        return filled

    @cached_property
    def _training(self) -> tuple[Scaler, Floats, Predictors, Floats]:
        scaler = fit_range_scaler(self.table)
        scaled = scale_and_transpose(scaler, self.completed)
        initial_values = compute_initial_values(self.table, scaled, np.zeros(len(scaled)))
        scaled = np.where(np.isnan(scaled), initial_values[:, None], scaled)
        return scaler, scaled, rank_predictors(scaled), initial_values

    @cached_property
    def _forests(self) -> dict[int, Forest]:
        return {}

    def _get_forest(self, target: int) -> Forest:
        if target not in self._forests:
            _, scaled, predictors, _ = self._training
            seed = (int(self.seed) % 2**64) << 32 | target
            settings = self.exceptions.get(target, self.settings)
            forest = Forest(self.table, target, scaled, predictors, settings, seed)
            self._forests[target] = forest.fit()
        return self._forests[target]
