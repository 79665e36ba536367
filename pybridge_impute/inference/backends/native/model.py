"""`NativeModel`: an R formula fitted to each imputation without R."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from ....common.notes import Notes
from ....core.engines import NeedsR
from ....core.result import Imputation
from ....data.arrays import Floats, Mask
from ....data.decode import make_object_index, to_user_frame
from ....data.encode import encode_like
from ....data.table import Table
from ....errors import DataError, ParameterError
from ....formula.tree import get_tree_columns
from ... import rules
from ...estimates import MAX_DRIFT, BinaryOutcome, Estimates, note_common_basis
from ...models import get_model_ratio_name
from ...selection import Selection
from ...validation.rows import check_lost_rows
from ..gee import MAX_CLUSTER_COUNT, is_sandwich_too_small
from ..model import Model, build_problem_error, note_category_codes, note_knots, resolve_model
from .cox import CoxFitter, CoxModel
from .frame import ModelFrame, ModelMatrix, Sample
from .glm import compute_log_likelihood, compute_means, fit_glm
from .hazards import compute_cumulative_hazards
from .linear import Fit, fit_linear_model
from .proportionality import compute_score_statistics
from .rows import CompletedRows, Rows
from .variables import FittedBasis, VariableEvaluator

_MIN_CLUSTER_COUNT = 3
# Builds the fitter for each row of MODELS that has `has_python_fitter`.
_FITTER_FACTORIES: Mapping[str, Callable[[NativeModel], Callable[[Sample], Fit]]] = frozendict(
    lm=lambda model: partial(fit_linear_model, has_intercept=model.frame.has_intercept),
    glm=lambda model: partial(fit_glm, family=model.options["family"], link=model.options["link"]),
    coxph=lambda _: CoxFitter(),
)


@dataclass(frozen=True, eq=False)
class NativeModel(Model):
    """A model that numpy fits, with its formula's columns in every imputation."""

    frame: ModelFrame

    @classmethod
    def from_formula(
        cls,
        imputation: Imputation,
        text: str,
        name: object,
        options: Mapping[str, Any],
        selection: Selection,
        basis: FittedBasis | None = None,
    ) -> Self:
        """Validate the formula `text` and `options`, and encode the columns that they use."""
        model = resolve_model(imputation, text, name, options, selection)
        if not model.spec.has_python_fitter:
            raise NeedsR(f"model={model.name!r}")
        data, labels = (
            CompletedRows.from_expression(imputation, model.formula),
            imputation.data.columns,
        )
        evaluator = VariableEvaluator(data, list(labels), selection.kept, basis or FittedBasis())
        frame = ModelFrame.from_formula(model.formula, evaluator)
        return cls(**vars(model), frame=frame)

    def fit(
        self, imputation: Imputation, notes: Notes, *, pooling: bool
    ) -> tuple[list[Estimates], pd.DataFrame | None]:
        expected = self.count_expected_rows(imputation, self._iterate_tables_if_incomplete(), notes)
        fits, matrices, evaluator = [], [], self.frame.evaluator
        fit_sample = self._build_fitter()
        for matrix in self.build_matrices():
            if notes.verbatim and evaluator.unequal:
                raise NeedsR("a basis for each imputation, as verbatim=True requires")
            self._check_outcome(matrix)
            fits.append(fit_sample(matrix.sample))
            # Only one design matrix is in memory at a time.
            matrices.append(matrix._replace(sample=matrix.sample._replace(x=np.empty(0))))
        cluster_counts = [_count_clusters(matrix.sample) for matrix in matrices]
        corrected = self._correct_sandwiches(fits, matrices, cluster_counts, notes)
        results = [
            self._build_estimates(*parts, is_bias_corrected=corrected is not None)
            for parts in zip(corrected or fits, matrices, cluster_counts, strict=True)
        ]
        check_lost_rows(results, expected, notes)
        for text in (text for fit in fits for text in fit.warnings):
            notes.caution(text, code="fit_warning", columns=self.outcomes)
        if evaluator.unequal:
            note_common_basis(evaluator.unequal, notes)
        for call, knots in evaluator.knots.items():
            columns = [evaluator.labels[position] for position in get_tree_columns(call)]
            note_knots(self.frame.format_node(call), knots, columns, notes)
        for label, levels in evaluator.numbered.items():
            note_category_codes(label, levels, notes)
        self.note_weight_type(notes)
        return results, None

    def build_matrices(self, new: Sequence[pd.DataFrame] = ()) -> Iterator[ModelMatrix]:
        """Yield each imputation's matrix. `new` has a table of new predictors for each."""
        return self.frame.build_matrices(self.selection.weights, list(map(self._encode_rows, new)))

    def get_completed_table(self, index: int, positions: Sequence[int], rows: Mask) -> pd.DataFrame:
        """Return some columns and rows of the completed table `index`."""
        data = self.frame.evaluator.data
        if not positions:
            return pd.DataFrame(index=np.flatnonzero(rows), columns=make_object_index([]))
        values = np.column_stack([data.values[p][data.indices[index, rows]] for p in positions])
        table = to_user_frame(Table(values, tuple(data.columns[p] for p in positions)))
        return table.set_axis(np.flatnonzero(rows))

    def get_basis(self) -> FittedBasis | None:
        basis = self.frame.evaluator.basis
        return basis if basis.transforms else None

    def compute_deviances(self, columns: Mask) -> Floats:
        link, samples = self.options["link"], self._select_columns(columns)
        fits = list(map(self._build_fitter(), samples))
        sizes = np.array([len(sample.y) for sample in samples])
        variances = np.array([fit.deviance for fit in fits]) / sizes
        pooled = np.mean([fit.coefficients for fit in fits], axis=0)
        squares = np.array(
            [s.weights @ (s.y - compute_means(link, s.x @ pooled + s.offset)) ** 2 for s in samples]
        )
        variance = variances.mean()
        return np.array(
            [sizes * (np.log(variances) + 1), sizes * np.log(variance) + squares / variance]
        )

    def run_mice_d3(self, null: Mask) -> rules.Test:
        def compute_log_likelihoods(fits: list[Fit], samples: list[Sample]) -> list[float]:
            return [
                compute_log_likelihood(fit.deviance, len(sample.y), self.options["family"])
                for fit, sample in zip(fits, samples, strict=True)
            ]

        likelihoods, fit_sample = [], self._build_fitter()
        for columns in (np.ones_like(null), null):
            samples = self._select_columns(columns)
            fits = [fit_sample(sample) for sample in samples]
            pooled = np.mean([fit.coefficients for fit in fits], axis=0)
            refits = [
                fit_sample(sample._replace(x=sample.x[:, :1], offset=sample.x @ pooled))
                for sample in samples
            ]
            likelihoods.append([compute_log_likelihoods(f, samples) for f in (fits, refits)])
        separate, at_pooled = 2 * (np.array(likelihoods[0]) - likelihoods[1])
        return rules.compute_d3(separate, at_pooled, int((~null).sum()))

    def get_survival_times(self) -> Floats:
        times = []
        for matrix in self.build_matrices():
            _, exit_times, events = matrix.sample.y.T
            ends = pd.Series(exit_times).groupby(matrix.sample.strata).max()
            times += [exit_times[events == 1], ends.to_numpy()]
        return np.unique(np.concatenate(times))

    def compute_cox_hazards(
        self, new: pd.DataFrame, times: Floats, is_jackknifed: bool
    ) -> list[tuple[Floats, Floats]]:
        return [
            compute_cumulative_hazards(CoxModel(matrix.sample), matrix.new, times, is_jackknifed)
            for matrix in self.build_matrices([new] * len(self.selection.kept))
        ]

    def compute_proportionality_statistics(self, transform: str) -> list[tuple[str, Floats, int]]:
        statistics = []
        for matrix in self.build_matrices():
            groups = [np.equal(matrix.term_indices, k) for k in range(len(self.frame.terms))]
            groups.append(np.ones(len(matrix.terms), dtype=bool))
            statistics.append(compute_score_statistics(CoxModel(matrix.sample), transform, groups))
        names = [*(":".join(map(self.frame.format_node, t)) for t in self.frame.terms), "GLOBAL"]
        sizes = [int(group.sum()) for group in groups]
        return list(zip(names, np.transpose(statistics), sizes, strict=True))

    def _build_fitter(self) -> Callable[[Sample], Fit]:
        fitter = _FITTER_FACTORIES[self.name](self)

        def fit_sample(sample: Sample) -> Fit:
            try:
                with np.errstate(all="ignore"):
                    return fitter(sample)
            except np.linalg.LinAlgError:
                raise DataError(
                    "The model did not converge: its information matrix became singular, as when "
                    "a term separates the outcome. Merge rare categories, or remove terms."
                ) from None

        return fit_sample

    def _select_columns(self, columns: Mask) -> list[Sample]:
        return [m.sample._replace(x=m.sample.x[:, columns]) for m in self.build_matrices()]

    def _encode_rows(self, table: pd.DataFrame) -> Rows:
        columns = self.frame.evaluator.data.columns
        predictors = {
            position: encode_like(table[columns[position].label], columns[position])
            for position in self.frame.get_predictor_positions()
        }
        # A formula with no predictor still needs the number of rows.
        return predictors or {next(iter(columns)): np.full(len(table), np.nan)}

    def _iterate_tables_if_incomplete(self) -> Iterator[pd.DataFrame]:
        values = self.frame.evaluator.data.values
        if any(np.isnan(column).any() for column in values.values()):
            for index, rows in enumerate(self.selection.kept):
                yield self.get_completed_table(index, list(values), rows)

    def _check_outcome(self, matrix: ModelMatrix) -> None:
        y, is_binomial = matrix.sample.y, "binomial" in self.options.get("family", "")
        if self.frame.is_survival:
            if not y[:, 2].any():
                raise build_problem_error("no_events", self.frame.format_node(self.frame.response))
        elif matrix.categories is not None and not (is_binomial and len(matrix.categories) == 2):
            raise self.build_category_error(matrix.categories)
        elif y.ndim == 2 and not (is_binomial and y.shape[1] == 2):
            raise ParameterError("The model has several outcomes. Fit one model for each.")

    def _correct_sandwiches(
        self,
        fits: list[Fit],
        matrices: list[ModelMatrix],
        cluster_counts: list[int | None],
        notes: Notes,
    ) -> list[Fit] | None:
        """Validate cluster-robust fits. Return them with the jackknife's covariance, if needed."""
        for fit, matrix, count in zip(fits, matrices, cluster_counts, strict=True):
            if count is None or fit.model_based is None:
                return None
            ratios = fit.covariance.diagonal() / fit.model_based.diagonal()
            if len(saturated := np.flatnonzero((ratios < 1e-6) | (count < _MIN_CLUSTER_COUNT))):
                columns = frozenset().union(*(matrix.columns[j] for j in saturated))
                self.refuse_saturated([matrix.terms[j] for j in saturated], count, columns, notes)
        is_estimable = all(len(f.coefficients) and np.isfinite(f.coefficients).all() for f in fits)
        if (
            notes.verbatim
            or not is_estimable
            or max(filter(None, cluster_counts)) > MAX_CLUSTER_COUNT
        ):
            return None
        with np.errstate(all="ignore"):
            covariances = [
                CoxModel(matrix.sample).compute_jackknife_covariance()
                for matrix in self.build_matrices()
            ]
        pairs = list(zip(fits, covariances, strict=True))
        if not any(is_sandwich_too_small(fit.covariance, jackknife) for fit, jackknife in pairs):
            return None
        return [fit._replace(covariance=jackknife) for fit, jackknife in pairs]

    def _build_estimates(
        self, fit: Fit, matrix: ModelMatrix, cluster_count: int | None, *, is_bias_corrected: bool
    ) -> Estimates:
        terms, drift = matrix.terms, () if fit.drift is None else fit.drift
        event = None
        if matrix.categories is not None:
            outcome = self.frame.format_node(self.frame.response)
            event = BinaryOutcome(outcome, *matrix.categories[::-1])
        return Estimates(
            terms,
            fit.coefficients,
            fit.covariance,
            dfcom=float(max(fit.dfcom, 1)),
            rows=len(matrix.sample.y),
            clusters=cluster_count,
            is_bias_corrected=is_bias_corrected,
            link=self.options.get("link"),
            ratio=get_model_ratio_name(self.name, self.options),
            r_squared=fit.r_squared,
            outcomes=self.outcomes,
            columns=matrix.columns,
            event=event,
            aliased=tuple(terms[j] for j in np.flatnonzero(np.isnan(fit.coefficients))),
            infinite=tuple(terms[j] for j in np.flatnonzero(np.greater(drift, MAX_DRIFT))),
            converged=fit.converged,
        )


def _count_clusters(sample: Sample) -> int | None:
    return None if sample.clusters is None else len(np.unique(sample.clusters))
