"""Imputing new rows from models of the training data.

A row's result depends only on its values and its key, and not on the rest of the batch. Models use
their fitted coefficients; the randomness is in the residual or the choice of donor.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from ...data.arrays import Floats, Ints, Keys
from ...data.design import build_design_matrix, expand_column, get_design_width
from ...data.table import Table
from ...errors import ParameterError
from ...formula.evaluator import Evaluator, describe_unsupported_call
from ...formula.model_matrix import build_term_blocks
from ...formula.tree import get_tree_columns
from ..jit import allow_interrupts
from ..row_random import draw_row_uniforms
from .derived import expand_formula, get_logit_sign, shift_uniforms
from .fitted import FITTERS, MatchingModel, Model, Resampling, fit_model, to_indices
from .regression import Regression, Target, make_column_error
from .spec import PASSIVE, FitError, Settings, Visit
from .workspace import Workspace


@dataclass(frozen=True, eq=False)
class _ColumnModel:
    """`visit` has only the predictors and terms that the training data could fit."""

    visit: Visit
    kept: Ints
    model: Model
    logit_sign: int = 0


class RowModel:
    """A model for each column, fitted to the training data when a new row first needs it.

    Parameters
    ----------
    table : Table
        The training data, with its missing values.
    completed : ndarray
        The same values after imputation. A column that is still incomplete predicts nothing.
    visits : sequence of Visit
        One for each column that may need filling.
    settings : Settings
    maxit : int
        The number of sweeps over a row's missing values.
    seed : int
        The seed for growing trees.
    """

    def __init__(
        self,
        table: Table,
        completed: Floats,
        visits: Sequence[Visit],
        settings: Settings,
        maxit: int,
        seed: int,
    ) -> None:
        self.table, self.completed = table, table.with_values(completed)
        self.visits, self.settings, self.maxit, self.seed = tuple(visits), settings, maxit, seed
        # Threads that race to fill an entry compute the same thing, so it needs no lock.
        self._fitted: dict[Visit, _ColumnModel] = {}
        self._evaluate = Evaluator(self.completed.values)
        self._is_smooth = False

    def with_smooth_draws(self) -> RowModel:
        """Return a copy, with the same fitted models, that matches by `draw_smoothly`."""
        model = copy(self)
        model._is_smooth = True
        return model

    @allow_interrupts()
    def fill(self, rows: Floats, keys: Keys) -> Floats:
        """Return a copy of `rows` with the visited columns filled."""
        missing, count = np.isnan(rows), len(self.table.columns)
        filled = np.array(rows, dtype=np.float64, order="F")
        for column in map(int, np.flatnonzero(missing.any(axis=0))):
            # A passive column may have no observed value.
            is_empty = self.table.missing_counts[column] == len(self.table)
            if len(observed := (self.completed if is_empty else self.table).observed(column)):
                cases = missing[:, column]
                filled[cases, column] = observed[
                    to_indices(draw_row_uniforms(keys[cases], column), len(observed))
                ]
        needed = [
            (np.flatnonzero(missing[:, visit.target]), self._get_model(visit))
            for visit in self.visits
            if missing[:, visit.target].any()
        ]
        # Each predictor is expanded once, and then only where it is drawn again.
        used = sorted({j for _, fitted in needed for j in fitted.visit.predictors})
        design = build_design_matrix(self.table.with_values(filled), used).T.copy()
        ends = list(accumulate((get_design_width(self.table.columns[j]) for j in used), initial=0))
        spans = dict(zip(used, map(range, ends, ends[1:], strict=False), strict=True))
        variables = [
            np.array([k for j in fitted.visit.predictors for k in spans[j]], np.intp)[:, np.newaxis]
            for _, fitted in needed
        ]
        # A row with one missing value has constant predictors, so only the last sweep is needed.
        has_multiple_missing = missing.sum(axis=1) > 1
        for sweep in range(self.maxit):
            for (rows_of_column, fitted), predictor_rows in zip(needed, variables, strict=True):
                cases, column = rows_of_column, fitted.visit.target
                if fitted.visit.is_initial and sweep:
                    continue
                if sweep < self.maxit - 1 and not len(cases := cases[has_multiple_missing[cases]]):
                    continue
                if fitted.visit.method != PASSIVE:
                    draw = (2 * sweep + 1) * count + column
                    first, second = (
                        draw_row_uniforms(keys[cases], k) for k in (draw, draw + count)
                    )
                    x = design[predictor_rows, cases]
                    filled[cases, column] = self._draw(fitted, filled[cases], x, first, second)
                for expression in fitted.visit.post:
                    filled[cases, column] = self._evaluate(expression, filled[cases])
                if span := spans.get(column):
                    redrawn = expand_column(filled[cases, column], self.table.columns[column])
                    design[span.start : span.stop, cases] = redrawn.T
        # A missing value in any other column had a starting value only to serve as a predictor.
        missing[:, [visit.target for visit in self.visits]] = False
        filled[missing] = np.nan
        return filled

    def _draw(
        self,
        fitted: _ColumnModel,
        rows: Floats,
        x: Floats,
        first: Floats,
        second: Floats,
    ) -> Floats:
        visit = fitted.visit
        if visit.terms is not None:
            blocks = build_term_blocks(visit.terms, self.table.columns, self._evaluate, rows)
            x = np.hstack([np.empty((len(rows), 0)), *blocks]).T
        x = np.ascontiguousarray(x[fitted.kept])
        if visit.log_odds is not None:
            first = shift_uniforms(first, fitted.logit_sign * self._evaluate(visit.log_odds, rows))
        if visit.evaluates and not (np.isfinite(x).all() and np.isfinite(first).all()):
            problem = "its formula or delta is not finite in a new row. Check that row's values"
            raise make_column_error(self.table.columns[visit.target], FitError(problem))
        if self._is_smooth and isinstance(fitted.model, MatchingModel):
            return fitted.model.draw_smoothly(x, first)
        return fitted.model.draw(x, first, second)

    def _get_model(self, visit: Visit) -> _ColumnModel:
        if visit not in self._fitted:
            try:
                self._fitted[visit] = self._fit(visit)
            except FitError as error:
                raise make_column_error(self.table.columns[visit.target], error) from None
        return self._fitted[visit]

    def _fit(self, visit: Visit) -> _ColumnModel:
        expressions = [*visit.post, *(part for term in visit.terms or () for part in term)]
        if unsupported_names := describe_unsupported_call(
            *expressions, *filter(None, [visit.log_odds])
        ):
            raise ParameterError(
                f"New rows have missing values in {self.table.columns[visit.target].label!r}, and "
                f"only R can evaluate {unsupported_names} for it. Remove that from its expression."
            )
        no_variables = np.empty(0, np.intp)
        if visit.method == PASSIVE:
            return _ColumnModel(visit, no_variables, Resampling(np.empty(0)))
        if visit.method not in FITTERS:
            raise ParameterError(
                f"New rows have missing values in {self.table.columns[visit.target].label!r}, but "
                f"its method {visit.method!r} has no model for them. Choose another, such as 'pmm'."
            )
        observed = self.table.observed(visit.target)
        if not len(observed):
            raise FitError("it had no observed value in training. Leave it out")
        if np.ptp(observed) == 0:
            constant = replace(visit, predictors=(), terms=None)
            return _ColumnModel(constant, no_variables, Resampling(observed[:1]))
        complete = {j for j in visit.predictors if not self.completed.missing_counts[j]}
        visit = replace(visit, predictors=tuple(sorted(complete - {visit.target})))
        table, completed, expanded_visit = self.table, self.completed, visit
        if visit.terms is not None:
            terms = tuple(
                term for term in visit.terms if complete.issuperset(get_tree_columns(*term))
            )
            visit = replace(visit, terms=terms)
            table, expanded_visit, _ = expand_formula(table, visit, self._evaluate)
            completed = table
        workspace = Workspace(completed, [expanded_visit.target, *expanded_visit.predictors])
        target = Target(table, expanded_visit, workspace)
        usable = workspace.find_complete_cases(target.variables)[target.observed]
        regression = Regression.from_screening(
            target, workspace, target.observed[usable], self.settings
        )
        seed = np.random.SeedSequence([self.seed % 2**64, visit.target]).generate_state(1)[0]
        kept, model = fit_model(regression, expanded_visit, self.settings, int(seed))
        sign = get_logit_sign(regression) if visit.log_odds and visit.support is None else 1
        return _ColumnModel(visit, kept, model, sign)
