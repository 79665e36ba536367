"""The tasks of a comparison, each of which independently rebuilds its masked table from a seed."""

import copy
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._pickles import RenamedFields
from ...common.checks import check_keys
from ...common.notes import Notes
from ...core.estimator import Imputer
from ...core.result import Imputation
from ...core.validation.inputs import RealValues
from ...data.arrays import Floats, Ints, Mask
from ...data.frames import as_frame, get_column_positions
from ...data.roles import Columns, NotApplicable, RoleOptions
from ...errors import DataError
from ..amputation.cells import Candidates, find_candidates
from ..amputation.masking import Masking
from ..features import encode_columns_like
from ..pipeline import ModelInput, PredictionPipeline
from ..runner.run import resolve_run_seed
from ..runner.task import isolate_task
from ..screening import Rows, ScreenedImputer, add_roles, erase_columns, find_formula_columns
from .downstream import AnalysisSpec, Intervals, PredictionSpec

COMPLETE_CASES, UNMASKED = BASELINES = ("complete_cases", "unmasked")


class Seeds(NamedTuple):
    """A repeat's seeds, which all methods, mechanisms and rates share."""

    mask: int
    imputer: int
    rows: int


class Task(NamedTuple):
    """One method on one masked table: `stage` is "cells", "auc", "external_auc" or "analysis"."""

    stage: str
    masking: int
    repeat: int
    method: str


@dataclass(eq=False)
class ComparisonPlan(RenamedFields):
    """The state that all tasks of a comparison share."""

    maskable_data: Candidates
    columns: Columns
    roles: RoleOptions
    outcome: Hashable | None
    methods: dict[str, Imputer]
    maskings: list[Masking]
    seeds: list[Seeds]
    prediction: PredictionSpec | None
    analysis: AnalysisSpec | None
    real_values: RealValues = None
    pipeline: PredictionPipeline | None = field(init=False, default=None)
    notes: list[str] = field(init=False)
    stored_field_names = frozendict(found="maskable_data")

    def __post_init__(self) -> None:
        """Raise for input that would invalidate every task: missing-value codes and leakage."""
        maskable_data, notes = self.maskable_data, Notes()
        if self.prediction:
            # The outcome and the test rows are never masked, so they are not validated yet.
            for table in (maskable_data.frame, self.prediction.test):
                if table is not None:
                    find_candidates(table, None, self.roles, self.real_values)
            imputers = [
                method.with_parameters(not_applicable=self._get_rules(name))
                for name, method in (self.methods or {COMPLETE_CASES: Imputer()}).items()
            ]
            self.pipeline = PredictionPipeline.from_frame(
                maskable_data.frame,
                self._outcome_positions[0],
                self.prediction.classes,
                imputers,
                notes,
                predictors=list(compress(maskable_data.table.columns, maskable_data.informative)),
            )
        self.notes = [*maskable_data.notes, *notes.lines]

    def iter_tasks(self) -> Iterator[Task]:
        """Yield the tasks repeat by repeat, which keeps the progress bar's estimate accurate."""
        stages = ["cells"]
        if self.prediction and self.prediction.folds is not None:
            stages.append("auc")
        if self.prediction and self.prediction.test is not None:
            stages.append("external_auc")
        if self.analysis:
            stages.append("analysis")
        for repeat in range(len(self.seeds)):
            for stage in stages:
                baselines = [] if stage == "cells" else [COMPLETE_CASES]
                for k in range(len(self.maskings)):
                    yield from (Task(stage, k, repeat, m) for m in [*self.methods, *baselines])
                if baselines:
                    yield Task(stage, 0, repeat, UNMASKED)

    def draw_mask(self, task: Task, maskable_data: Candidates | None = None) -> Mask:
        """Return the mask of the cells that a task removes."""
        maskable_data = maskable_data or self.maskable_data
        if task.method == UNMASKED:
            return np.zeros_like(maskable_data.cells)
        return self.maskings[task.masking].draw(maskable_data, self.seeds[task.repeat].mask)

    def get_masked_table(self, task: Task) -> tuple[Mask, pd.DataFrame]:
        """Return a task's mask and its table without the outcome. The last result is cached."""
        key = task.masking, task.repeat, task.method == UNMASKED
        if (masked := self._masked_table_cache.get(key)) is None:
            with isolate_task():  # Do not attribute masking warnings to a method.
                mask = self.draw_mask(task)
            self._masked_table_cache.clear()
            masked = self._masked_table_cache[key] = (
                mask,
                erase_columns(self.maskable_data.hide(mask), self._outcome_positions),
            )
        return masked

    def impute(self, task: Task) -> tuple[Imputation, float]:
        """Impute a task's masked table without its outcome, and return the seconds taken too."""
        rows = self._get_masked_rows(task)
        method = self._get_screened_imputer(task.method).with_roles(
            never_impute=self._outcome_positions, not_predictors=self._outcome_positions
        )
        imputer = method.build_imputer(rows, random_state=self._get_seed(task))
        start = time.perf_counter()
        return imputer.impute(rows.frame), time.perf_counter() - start

    def with_common_basis(self) -> ComparisonPlan:
        """Return the plan with the unmasked data's knots and centres in every task."""
        # `truth` refers to the model as the user would fit it to each simulated table.
        if self.analysis is None or self.analysis.truth is not None:
            return self
        usable = self._select_usable_rows(
            self.analysis, self.maskable_data, self.maskable_data.frame
        )
        return replace(self, analysis=self.analysis.with_basis(*usable))

    def compute_targets(self) -> dict[str, float]:
        """Return the coefficients that the analysis should recover, by term."""
        if self.analysis is None:
            return {}
        unmasked = self._fit_unimputed(self.analysis, self.maskable_data, self.maskable_data.frame)
        if self.analysis.truth is None:
            return {term: interval[0] for term, interval in unmasked.items()}
        truth = {str(term): float(value) for term, value in self.analysis.truth.items()}
        check_keys("truth", truth, unmasked)
        return truth

    @cached_property
    def _masked_table_cache(self) -> dict[object, tuple[Mask, pd.DataFrame]]:
        return {}

    @cached_property
    def _screened_imputer_cache(self) -> dict[str, ScreenedImputer]:
        return {}

    @property
    def _outcome_positions(self) -> list[int]:
        return get_column_positions(
            self.maskable_data.frame.columns, _to_list(self.outcome), "outcome"
        )

    def compute_cross_validated_auc(self, task: Task) -> dict[str, float | str]:
        assert self.prediction is not None
        rows, classes = self._get_masked_rows(task), self.prediction.classes
        folds = [
            self._evaluate_split(
                task, rows.take(train), classes[train], rows.take(held_out), classes[held_out]
            )
            for train, held_out in self.prediction.iter_splits(self.seeds[task.repeat].rows)
        ]
        return _average_folds(folds)

    def compute_external_auc(self, task: Task) -> dict[str, float | str]:
        assert self.prediction is not None
        test, truth = self.prediction.test, self.prediction.test_classes
        assert test is not None and truth is not None
        labelled_rows = np.flatnonzero(~np.isnan(self.prediction.classes))
        train, classes = (
            self._get_masked_rows(task).take(labelled_rows),
            self.prediction.classes[labelled_rows],
        )
        external = Rows.from_frame(test, self._get_rules(task.method))
        return _average_folds([self._evaluate_split(task, train, classes, external, truth)])

    def run_analysis(self, task: Task) -> Intervals:
        assert self.analysis is not None
        maskable_data, seed = self.maskable_data, self.seeds[task.repeat].rows
        if callable(self.analysis.resample):
            simulated = as_frame(self.analysis.resample(seed))
            roles = withhold_outcome(self.roles, self.outcome, simulated)
            maskable_data = find_candidates(simulated, self.columns, roles, real_values=True)
        rows = Rows.from_frame(maskable_data.frame, self._get_rules(task.method))
        if self.analysis.resample and not callable(self.analysis.resample):
            resampled_rows = np.random.default_rng(seed).integers(
                len(maskable_data.frame), size=len(maskable_data.frame)
            )
            rows = rows.take(resampled_rows)
            table = maskable_data.table.with_values(maskable_data.table.values[resampled_rows])
            inapplicable = maskable_data.inapplicable[resampled_rows]
            maskable_data = replace(
                maskable_data, frame=rows.frame, table=table, inapplicable=inapplicable
            )
        rows = rows._replace(frame=maskable_data.hide(self.draw_mask(task, maskable_data)))
        if task.method in BASELINES:
            return self._fit_unimputed(self.analysis, maskable_data, rows.frame)
        # Unlike prediction, inference is biased unless the imputer does see the outcome.
        imputer = self._get_screened_imputer(task.method).build_imputer(
            rows, random_state=self._get_seed(task)
        )
        return self.analysis.compute_intervals(imputer.impute(rows.frame))

    def _fit_unimputed(
        self, analysis: AnalysisSpec, maskable_data: Candidates, frame: pd.DataFrame
    ) -> Intervals:
        return analysis.compute_unimputed_intervals(
            *self._select_usable_rows(analysis, maskable_data, frame)
        )

    def _select_usable_rows(
        self, analysis: AnalysisSpec, maskable_data: Candidates, frame: pd.DataFrame
    ) -> tuple[pd.DataFrame, Columns]:
        """Return the rows that the analysis can use unimputed, and the categorical columns."""
        if callable(analysis.model):  # Which columns it reads cannot be known.
            missing = (
                np.isnan(encode_columns_like(frame, maskable_data.table.columns))
                & ~maskable_data.inapplicable
            )
            is_complete = ~missing.any(axis=1)
            if self.outcome is not None:
                is_complete &= frame[self.outcome].notna().to_numpy()
            frame = frame.iloc[np.flatnonzero(is_complete)]
        factors = [
            column.position for column in maskable_data.table.columns if not column.is_number
        ]
        base_imputer = Imputer(categorical=self.roles.categorical)
        categorical = add_roles(base_imputer, frame.columns, categorical=factors).categorical
        return frame, categorical

    def _evaluate_split(
        self, task: Task, train: Rows, classes: Floats, held_out: Rows, truth: Floats
    ) -> dict[str, float | str] | None:
        """Fit the imputer and the classifiers on some rows, and return their AUC on others."""
        assert self.prediction is not None and self.pipeline is not None
        pipeline = self.pipeline
        if task.method in BASELINES:
            train_rows, test_rows = (
                self._find_complete_rows(train),
                self._find_complete_rows(held_out),
            )
            train, classes = train.take(train_rows), classes[train_rows]
            held_out, truth = held_out.take(test_rows), truth[test_rows]
        if len(np.unique(truth)) < 2:
            return None
        inputs = [ModelInput(pipeline.predictors, train.frame, held_out.frame, {})]
        if task.method not in BASELINES:
            method, seed = (
                pipeline.restrict_imputer(self._get_screened_imputer(task.method)),
                resolve_run_seed(self._get_seed(task)),
            )
            train, held_out = pipeline.erase_withheld(train), pipeline.erase_withheld(held_out)
            inputs, _ = pipeline.impute(method, train, classes, held_out, seed)
        return self.prediction.compute_aucs(inputs, classes, truth, self.seeds[task.repeat].rows)

    def _find_complete_rows(self, rows: Rows) -> Ints:
        missing = rows.frame.isna().to_numpy(copy=True)
        for position, mask in rows.inapplicable.items():
            missing[mask, position] = False
        used = np.array(self.maskable_data.places)[self.maskable_data.informative]
        return np.flatnonzero(~missing[:, used].any(axis=1))

    def _get_masked_rows(self, task: Task) -> Rows:
        all_rows = Rows.from_frame(self.maskable_data.frame, self._get_rules(task.method))
        return all_rows._replace(frame=self.get_masked_table(task)[1])

    def _get_rules(self, name: str) -> NotApplicable:
        """Return a method's ``not_applicable`` rules, overridden by those of the comparison."""
        method_rules = self.methods[name].not_applicable if name in self.methods else None
        rule_sets = (method_rules, self.roles.not_applicable)
        return {k: rule for rules in rule_sets if rules is not None for k, rule in rules.items()}

    def _get_seed(self, task: Task) -> Any:
        method_seed = copy.deepcopy(self.methods[task.method].random_state)
        return self.seeds[task.repeat].imputer if method_seed is None else method_seed

    def _get_screened_imputer(self, name: str) -> ScreenedImputer:
        """Return a method with the comparison's roles and model added to its own."""
        if name not in self._screened_imputer_cache:
            frame = self.maskable_data.frame
            roles = self.roles.resolve(frame)
            imputer = add_roles(
                self.methods[name].with_parameters(real_values=True),
                frame.columns,
                never_impute=sorted(roles.never_impute),
                not_predictors=sorted(roles.not_predictors),
                categorical=sorted(roles.categorical),
            )
            model = self.analysis and self.analysis.model
            modelled = find_formula_columns(model, frame.columns)
            screened = ScreenedImputer.from_frame(frame, imputer, Notes())
            self._screened_imputer_cache[name] = screened.with_analysis(frame, modelled, model)
        return self._screened_imputer_cache[name]


def run_downstream_task(plan: ComparisonPlan, task: Task) -> Any:
    """Run a task whose stage is "auc", "external_auc" or "analysis"."""
    match task.stage:
        case "auc":
            return plan.compute_cross_validated_auc(task)
        case "external_auc":
            return plan.compute_external_auc(task)
        case _:
            return plan.run_analysis(task)


def withhold_outcome(
    roles: RoleOptions, outcome: Hashable | None, frame: pd.DataFrame
) -> RoleOptions:
    """Return roles under which the outcome is neither masked, imputed nor a predictor."""
    labels = frame.columns
    outcome_positions = get_column_positions(labels, _to_list(outcome), "outcome")
    never_impute, not_predictors = (
        labels[
            [*get_column_positions(labels, getattr(roles, name), name), *outcome_positions]
        ].tolist()
        for name in ("never_impute", "not_predictors")
    )
    return replace(roles, never_impute=never_impute, not_predictors=not_predictors)


def _to_list(name: Hashable | None) -> list[Hashable]:
    return [] if name is None else [name]


def _average_folds(folds: list[dict[str, float | str] | None]) -> dict[str, float | str]:
    """Average the folds' AUCs. Pooling their predictions instead would bias it downward."""
    tested = [fold for fold in folds if fold is not None]
    if not tested:
        raise DataError("No set of held-out rows has two classes among its usable rows.")
    means: dict[str, float | str] = {}
    for name in tested[0]:
        areas = [fold[name] for fold in tested]
        errors = [area for area in areas if isinstance(area, str)]
        means[name] = errors[0] if errors else float(np.array(areas).mean())
    return means
