"""The arrays of the imputation model, and the checks that the data can estimate it."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...common.formatting import format_count
from ...data.arrays import Floats, Ints, Mask
from ...data.table import Column, Table
from ...data.visits import VisitLayout
from ...errors import DataError
from .model import Parameters, VisitModel

_NO_SOURCE = -1
# The weight of a category's mean effect, relative to that of its variation between visits.
_MEAN_EFFECT_PENALTY = 1e-6
_BASELINE_HINT = (
    "If a subject has no other row, add one with a missing outcome, or it leaves the analysis."
)


@dataclass(frozen=True, eq=False)
class TrialDesign:
    """A trial with a row for each subject and visit, as a model of standardised outcomes.

    Attributes
    ----------
    arms : list
        The values of the group column, with the reference first.
    arm_codes : ndarray of int
        Each subject's index in `arms`.
    predictor_sources : ndarray of int
        Each predictor's covariate as an index in the table, or -1 for the intercept and the arms.
    center, scale : float
        The outcomes are ``center + scale * model.outcomes``.
    """

    layout: VisitLayout
    model: VisitModel
    arms: list[Hashable]
    arm_codes: Ints
    predictor_sources: Ints
    center: float
    scale: float

    @classmethod
    def from_table(
        cls,
        table: Table,
        layout: VisitLayout,
        *,
        outcome: int,
        group: int,
        reference: Hashable,
        covariates: list[int],
        common_covariates: list[int],
        has_common_covariance: bool,
    ) -> Self:
        """Build the design from the columns at these indices of `table`."""
        baseline, levels = table.values[layout.first_rows], table.columns[group].levels
        arms = [levels[int(code)] for code in np.unique(baseline[:, group])]
        arms.sort(key=lambda arm: arm != reference)
        arm_codes = np.array([arms.index(levels[int(code)]) for code in baseline[:, group]])
        indices = [*covariates, *common_covariates]
        blocks = [np.ones((len(baseline), 1)), np.eye(len(arms))[arm_codes, 1:]]
        blocks += [_encode_covariate(table.columns[i], baseline[:, i]) for i in indices]
        predictors = np.hstack(blocks)
        sources = np.repeat([_NO_SOURCE, _NO_SOURCE, *indices], [b.shape[1] for b in blocks])
        common_count = int(np.isin(sources, common_covariates).sum())
        outcomes = table.values[layout.rows, outcome]
        center, scale = float(np.nanmean(outcomes)), float(np.nanstd(outcomes))
        model = VisitModel.from_arrays(
            predictors,
            (outcomes - center) / scale,
            arm_codes * (not has_common_covariance),
            common_count,
        )
        design = cls(layout, model, arms, arm_codes, sources, center, scale)
        design._check_observed_counts(len(sources) - common_count, has_common_covariance)
        _check_full_rank(predictors, sources, table)
        return design

    @property
    def reference_predictors(self) -> Floats:
        """The predictors that each subject would have in the reference arm."""
        predictors = self.model.predictors.copy()
        predictors[:, 1 : len(self.arms)] = 0
        return predictors

    def build_estimable_model(self, omitted: int | None = None) -> VisitModel:
        """Return the model without the subject at index `omitted`, with no aliased coefficient.

        If a category, such as a small site, has no outcome at a visit, its deviation from the
        average subject is the mean of those at its other visits, or 0 if there are none.
        """
        model = self.model if omitted is None else self.model.omit_subject(omitted)
        if not (null_space := model.find_null_space()).size:
            return model
        visit_count = len(self.layout.visits)
        arm_aliases = self._find_aliased_coefficients(null_space)[:, 1 : len(self.arms)]
        for visit, arm in np.argwhere(arm_aliases):
            raise DataError(
                f"The effect of arm {self.arms[arm + 1]!r} at visit {self.layout.visits[visit]!r} "
                f"cannot be estimated{self._format_context(omitted)}: among the observed subjects, "
                "the covariates determine the arm. Merge rare categories, remove a covariate, or "
                "move it to common_covariates."
            )
        is_same_column = np.equal.outer(self.predictor_sources, self.predictor_sources)
        variances = np.cov(model.predictors, rowvar=False) * is_same_column
        centering = (1 + _MEAN_EFFECT_PENALTY) * np.eye(visit_count) - 1 / visit_count
        return model.constrain(null_space, np.asarray(np.kron(centering, variances), np.float64))

    def find_constrained_sources(self) -> set[int]:
        """Return the table indices of the covariates that `build_estimable_model` constrains."""
        is_aliased = self._find_aliased_coefficients(self.model.find_null_space()).any(axis=0)
        return set(self.predictor_sources[is_aliased].tolist()) - {_NO_SOURCE}

    def fit_model(self, omitted: int | None = None, start: Floats | None = None) -> Parameters:
        """Fit by REML from the covariances `start`, without the subject at index `omitted`."""
        with self._convert_singularity_error(omitted):
            return self.build_estimable_model(omitted).fit_reml(start)

    def draw_posterior(self, rng: np.random.Generator) -> Iterator[Parameters]:
        """Return an iterator over posterior draws, from a chain that starts at the REML fit."""
        with self._convert_singularity_error(None):
            model = self.build_estimable_model()
            start = model.fit_reml()
        return model.draw_posterior(start, rng)

    @contextmanager
    def _convert_singularity_error(self, omitted: int | None) -> Iterator[None]:
        try:
            yield
        except np.linalg.LinAlgError:
            raise DataError(
                f"The covariance matrix of the visits is singular{self._format_context(omitted)}: "
                "the covariates and the other visits determine the outcome at some visit. Drop "
                "that visit's rows, such as those of the baseline if it is also a covariate. "
                + _BASELINE_HINT
            ) from None

    def _format_context(self, omitted: int | None) -> str:
        if omitted is None:
            return ""
        return f" when the jackknife omits subject {self.layout.subjects[omitted]!r}"

    def _find_aliased_coefficients(self, null_space: Floats) -> Mask:
        """Return, by visit and predictor, whether a coefficient varies along `null_space`."""
        norms = np.linalg.norm(self.model.expansion @ null_space, axis=1)
        return norms.reshape(len(self.layout.visits), -1) > 1e-5

    def _check_observed_counts(self, coefficient_count: int, has_common_covariance: bool) -> None:
        visits, is_observed = self.layout.visits, ~np.isnan(self.model.outcomes)
        # A visit is regressed on the predictors and on the other visits.
        minimum = coefficient_count + len(visits) + 1
        samples = [
            (f" in arm {arm!r}", self.arm_codes == code, 2 if has_common_covariance else minimum)
            for code, arm in enumerate(self.arms)
        ]
        for scope, rows, required_count in [*samples, ("", self.arm_codes >= 0, minimum)]:
            counts = is_observed[rows].T.astype(int) @ is_observed[rows]
            if (count := counts.diagonal().min()) < required_count:
                raise DataError(
                    f"Visit {visits[counts.diagonal().argmin()]!r} has "
                    f"{format_count(count, 'observed outcome')}{scope}, but the model needs at "
                    f"least {required_count}. Drop that visit's rows, merge it with another, or "
                    f"remove covariates. {_BASELINE_HINT}"
                )
            if required_count == minimum and counts.min() < 3:
                first, second = np.argwhere(counts == counts.min())[0]
                raise DataError(
                    f"Visits {visits[first]!r} and {visits[second]!r} are both observed for "
                    f"{format_count(counts.min(), 'subject')}{scope}, but their covariance needs "
                    "at least 3. Drop the rows of one, or merge them."
                )
        outcomes = self.model.outcomes
        for index in np.flatnonzero(np.nanmin(outcomes, axis=0) == np.nanmax(outcomes, axis=0)):
            raise DataError(
                f"The outcome has a single value at visit {visits[index]!r}, as a change from "
                f"baseline has at baseline. Drop that visit's rows. {_BASELINE_HINT}"
            )


def _encode_covariate(column: Column, values: Floats) -> Floats:
    """Return a standardised number, or the indicators of the categories after the first."""
    if column.is_number:
        return (values[:, np.newaxis] - values.mean()) / (values.std() or 1)
    return np.asarray(values[:, np.newaxis] == np.unique(values)[1:], np.float64)


def _check_full_rank(predictors: Floats, sources: Ints, table: Table) -> None:
    """Raise a `DataError` if a predictor is a linear function of the earlier ones."""
    residual_norms = np.abs(np.linalg.qr(predictors, mode="r").diagonal())
    for index in np.flatnonzero(residual_norms < 1e-5 * np.sqrt(len(predictors))):
        raise DataError(
            f"The effect of {table.columns[sources[index]].label!r} cannot be estimated: it is "
            "constant, or determined by the arm and the other covariates. Remove it from "
            "covariates or common_covariates."
        )
