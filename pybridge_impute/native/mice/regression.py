"""One column's regression on the current state of the others, and formula expansion."""

from dataclasses import dataclass

import numpy as np

from ...data.arrays import Floats, Ints
from ...data.design import get_contrasts
from ...data.table import Column, Table
from ...errors import DataError
from ..algebra import compute_linear_combination, gather
from .linear import LinearFit, fit_least_squares
from .sample import ClassSample, Grouping
from .scoring import compute_level_scores
from .screening import screen_predictors
from .spec import FitError, Settings, Visit
from .workspace import Moments, Workspace, compute_moments

_MAX_CLASSES = 50
# A limit on the time that a fit takes. R's multinom stops at 1,500.
_MAX_COEFFICIENTS = 5000


def is_factor(column: Column) -> bool:
    """Whether R holds the column as a factor. It computes with logicals as with numbers."""
    return column.kind in ("nominal", "ordered")


def make_column_error(column: Column, error: FitError) -> DataError:
    """Return a DataError that adds the column's label to `error`."""
    return DataError(f"Column {column.label!r} cannot be imputed: {error}.")


class Target:
    """The data of a visit that are constant across iterations.

    Attributes
    ----------
    variables : ndarray
        The workspace's variables for the predictors, and then those for the target.
    width : int
        How many of them are predictors.
    code_weights : ndarray
        The weights that turn the target's variables into its number or code, up to a constant.
    """

    def __init__(self, table: Table, visit: Visit, workspace: Workspace) -> None:
        self.column = table.columns[visit.target]
        self.values = table.values[:, visit.target]
        self.observed = np.flatnonzero(~table.missing[:, visit.target])
        predictors = workspace.get_variables(sorted(set(visit.predictors) - {visit.target}))
        self.variables = np.concatenate([predictors, workspace.get_variables([visit.target])])
        self.width = len(predictors)
        self.code_weights = np.ones(1)
        self._grouping: Grouping | None = None
        if is_factor(self.column):
            self.coding = np.column_stack(
                [np.ones(len(self.column.levels)), get_contrasts(self.column)]
            )
            # Each row turns a number for each level into the weight of one variable.
            self.decoding = np.linalg.inv(self.coding)[1:]
            self.code_weights = self.decoding @ np.arange(len(self.column.levels))

    def get_grouping(self, workspace: Workspace, variables: Ints) -> Grouping:
        """Return the grouping of the kept predictors, which seldom change between visits."""
        last = self._grouping
        if (
            last is None
            or last.space is not workspace
            or not np.array_equal(last.variables, variables)
        ):
            last = self._grouping = Grouping(workspace, variables)
        return last


@dataclass(slots=True, eq=False)
class Regression:
    """A target, the cases to learn from, and the predictors that pass mice's screening.

    Attributes
    ----------
    moments : Moments
        Of all the target's `variables`, over the donors.
    kept : ndarray
        Indices into the target's `variables`.
    candidates : int
        As `screen_predictors` returns it.
    """

    target: Target
    space: Workspace
    donors: Ints
    moments: Moments
    kept: Ints
    candidates: int
    settings: Settings

    @classmethod
    def from_screening(
        cls,
        target: Target,
        workspace: Workspace,
        donors: Ints,
        settings: Settings,
        moments: Moments | None = None,
    ) -> Regression:
        """Screen the predictors. The donors' moments are computed if `moments` is None."""
        if len(donors) < (2 if target.width and settings.eps else 1):
            raise FitError("too few rows have both it and its predictors. Use fewer predictors")
        if moments is None:
            with np.errstate(over="ignore", invalid="ignore"):
                moments = compute_moments(workspace.read(target.variables, donors))
            if not np.isfinite(moments.scatter).all():
                raise FitError("it or a predictor has values too large to square. Rescale them")
        kept, candidates = screen_predictors(
            moments.scatter, moments.size, target.code_weights, settings
        )
        return cls(target, workspace, donors, moments, kept, candidates, settings)

    @property
    def responses(self) -> Floats:
        """The donors' values of the target."""
        return self.target.values[self.donors]

    @property
    def variables(self) -> Ints:
        """The workspace's variables for the kept predictors."""
        return self.target.variables[self.kept]

    def predict(self, coefficients: Floats, gathered: Floats | None = None) -> Floats:
        """Predict for all cases, or for those gathered from the target's `variables`."""
        variables, slopes = self.variables, coefficients[1:]
        intercept = coefficients[0] + self.space.origin[variables].dot(slopes)
        if gathered is None:
            return compute_linear_combination(self.space.block, variables, intercept, slopes)
        return compute_linear_combination(gathered, self.kept, intercept, slopes)

    def fit_linear(self) -> LinearFit:
        """Regress the target, or the best scores for its levels, on the kept predictors."""
        return fit_least_squares(self.moments, self.kept, self.compute_response_weights())

    def compute_response_weights(self) -> Floats:
        """Return the weights that turn the target's variables into its number or its score."""
        if not (is_factor(self.target.column) and self.settings.scores_levels):
            return self.target.code_weights
        fit = fit_least_squares(self.moments, self.kept, self.target.code_weights)
        return self._compute_score_weights(self.kept[~fit.aliased[1:]])

    def _compute_score_weights(self, kept: Ints) -> Floats:
        target, (_, means, scatter) = self.target, self.moments
        codes = self.responses.astype(np.intp)
        occurs = np.bincount(codes, minlength=len(target.column.levels)) > 0
        first = self.space.read(target.variables[kept], self.donors[: len(kept) + 1])
        sums = scatter[kept, target.width :] @ target.decoding[:, occurs]
        scores = compute_level_scores(
            first - means[kept, np.newaxis],
            gather(scatter, kept, kept),
            sums,
            (occurs.cumsum() - 1)[codes],
        )
        weights: Floats = target.decoding[:, occurs] @ scores
        return weights

    def build_class_sample(
        self, augment: bool = True, case_weights: Floats | None = None
    ) -> tuple[ClassSample, Ints]:
        """Return the sample for a categorical model, and the level code of each class.

        `case_weights` select the corrected sample. Its classes keep the column's order, and share
        the pseudo-cases' weight by their frequency (Clogg and others, 1991), so that a rare class
        is not inflated. It omits the donors whose weight is 0.
        """
        column, variables = self.target.column, self.variables
        codes = self.responses.astype(np.intp)
        if case_weights is None and not self.settings.augments_single_value:
            augment = augment and self.space.block.shape[1] - len(self.donors) != 1
        augment = augment and len(variables) > 0
        is_sorted = column.kind == "nominal" or (
            column.kind == "ordered" and not self.settings.keeps_level_order
        )
        counts = np.bincount(codes, minlength=len(column.levels))
        order = np.arange(len(counts))
        if case_weights is not None:
            order = order[counts > 0]
        elif augment and is_sorted:
            order = column.spelling_order[counts[column.spelling_order] > 0]
        ranks = np.flatnonzero(counts[order])
        levels = order[ranks]
        if len(levels) > _MAX_CLASSES:
            raise FitError(f"it has more than {_MAX_CLASSES} categories. Use the method 'pmm'")
        if (len(levels) - 1) * len(variables) > _MAX_COEFFICIENTS:
            raise FitError(
                f"its model has more than {_MAX_COEFFICIENTS} coefficients. "
                "Use fewer predictors, or the method 'pmm'"
            )
        class_of = np.zeros(len(counts), np.intp)
        class_of[levels] = np.arange(len(levels))
        grouping = self.target.get_grouping(self.space, variables)
        used = slice(None) if case_weights is None else case_weights > 0
        x = grouping.build_predictors(self.donors[used], len(levels) if augment else 0)
        classes, real_count = class_of[codes[used]], x.numbers.shape[1]
        weights = np.ones(real_count + x.shifts.size)
        if augment:
            classes = np.append(classes, np.arange(len(levels)).repeat(2 * len(variables)))
            weights[real_count:] = (len(variables) + 1) / x.shifts.size
        if case_weights is not None:
            weights[:real_count] = case_weights[used]
            relative_counts = counts[levels] * len(levels) / len(codes)
            weights[real_count:] *= relative_counts[classes[real_count:]]
        return ClassSample(x, classes, weights, ranks, len(order)), levels
