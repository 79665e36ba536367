"""`ReferenceBased`, the method ``reference_based``."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...common.checks import check_choice, check_count, check_duration, check_number
from ...common.formatting import format_list, format_suggestion
from ...common.notes import Notes
from ...core.estimator import Imputer
from ...core.operations.jackknife import collapse_replicates
from ...core.result import Imputation
from ...core.task import Fill, Job
from ...data.arrays import Floats
from ...data.containers import Container
from ...data.decode import decode_values, to_user_frame
from ...data.encode import get_content_type
from ...data.frames import as_frame, get_column_positions
from ...data.roles import Columns, Roles
from ...data.visits import VisitLayout, find_dropout_indices
from ...errors import DataError, ParameterError
from ...native.stream import MAX_SEED, RStream
from .design import TrialDesign
from .long_data import add_missed_visits, copy_baseline_values
from .strategies import REFERENCE_STRATEGIES, STRATEGIES, DropoutModel

_KEY_OPTIONS = ("outcome", "subject", "visit", "group")


@dataclass(kw_only=True, eq=False, repr=False)
class ReferenceBased(Imputer):
    """Impute a trial's continuous outcome after dropout, under a stated assumption.

    The data is long, with at most one row for each subject and visit. The rows of missed visits
    are appended. The visits follow a multivariate normal model with a mean for each arm and visit,
    and an unstructured covariance matrix (Carpenter, Roger and Kenward 2013). A subject drops out
    after its last observed outcome, and earlier missing values are imputed as missing at random.

    Parameters
    ----------
    outcome, subject, visit, group : column name
        The outcome, the subject's identifier, the visit and the randomised arm. The last three are
        categories in R's models.
    reference : value of `group`, optional
        The control arm. "JR", "CR" and "CIR" require it.
    covariates : list of names, optional
        Baseline columns, with a separate effect at each visit.
    common_covariates : list of names, optional
        Baseline columns with the same effect at every visit, such as the site.
    strategy : {"MAR", "JR", "CR", "CIR", "LMCF"} or column name, default "MAR"
        Missing at random, jump to reference, copy reference, copy increments in reference, or last
        mean carried forward. A column gives each subject's own.
    covariance : {"common", "by_group"}, default "common"
        Whether the arms share one covariance matrix.
    inference : {"rubin", "jackknife", "anchored_jackknife"}, default "rubin"
        "rubin" draws `m` imputations, whose pooled variance is information-anchored. The others
        impute conditional means, with no random numbers, and `with_` omits each subject in turn.
        "jackknife" estimates the frequentist variance (Wolbers et al. 2022), and
        "anchored_jackknife" the information-anchored one.
    m : int, default 100
        The number of imputations for "rubin".
    delta : number or dict, optional
        A shift of the values after dropout, the same at every visit. A dict has one for each arm.
    """

    outcome: Hashable = None
    subject: Hashable = None
    visit: Hashable = None
    group: Hashable = None
    reference: Hashable = None
    covariates: Columns = None
    common_covariates: Columns = None
    strategy: Hashable = "MAR"
    covariance: str = "common"
    inference: str = "rubin"
    m: int = 100
    delta: float | Mapping[Hashable, float] | None = None

    name = "reference_based"
    chooses_predictors = True

    @property
    def imputations(self) -> int:
        return self.m if self.draws else 1

    @property
    def draws(self) -> bool:
        return self.inference == "rubin"

    def check_parameters(self) -> None:
        for option in _KEY_OPTIONS:
            if (label := getattr(self, option)) is None or not isinstance(label, Hashable):
                raise ParameterError(
                    f"reference_based needs {option}=, the name of a column; got {label!r}."
                )
        check_count("m", self.m, high=10_000)
        check_choice("covariance", self.covariance, ("common", "by_group"))
        check_choice("inference", self.inference, ("rubin", "jackknife", "anchored_jackknife"))
        for delta in self.delta.values() if isinstance(self.delta, Mapping) else [self.delta or 0]:
            check_number("delta", delta, -1e300, 1e300)
        if self.by is not None and not self.draws:
            raise ParameterError(f"by requires inference='rubin'; got {self.inference!r}.")

    def impute(self, X: Any) -> Imputation:
        """Append the rows of missed visits to a long table, and impute its outcome.

        Parameters
        ----------
        X : DataFrame

        Returns
        -------
        Imputation
        """
        self.check_parameters()
        frame, notes = as_frame(X), Notes()
        options = self._get_baseline_options(frame)
        layout = VisitLayout.from_frame(frame, self.subject, self.visit)
        self._check_outcome(frame, layout)
        frame = copy_baseline_values(frame, layout, options, notes)
        self._check_arms(frame[self.group].drop_duplicates().tolist())
        keys = dict.fromkeys([self.subject, *options], layout.subject_codes)
        keys[self.visit] = layout.visit_codes
        result = super().impute(add_missed_visits(frame, layout, self.outcome, keys, notes))
        result = replace(
            result, notes=[*notes.lines, *result.notes], container=Container.from_data(X)
        )
        return result if self.draws else collapse_replicates(result, self.subject, layout.subjects)

    def fit_lazily(self, X: Any) -> Self:
        """Raise a `ParameterError`, as the method has no model for new rows."""
        raise ParameterError(
            "reference_based adds rows and imputes whole subjects, so it cannot fit or transform. "
            "Use impute."
        )

    def resolve_roles(self, frame: pd.DataFrame) -> Roles:
        roles = super().resolve_roles(frame)
        outcome, *keys = get_column_positions(frame.columns, self._get_key_labels(), "outcome")
        baseline = get_column_positions(
            frame.columns, [*self._get_baseline_options(frame)], "group"
        )
        positions = frozenset(range(frame.shape[1]))
        return replace(
            roles,
            never_impute=roles.never_impute | positions - {outcome},
            not_predictors=positions - {outcome, *keys, *baseline},
            categorical=roles.categorical - {outcome} | set(keys),
        )

    def get_required_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        return [] if self._has_one_strategy else [labels.index(self.strategy)]

    def named_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        return list(range(len(labels)))

    def fill(self, job: Job, stream: RStream) -> Fill:
        outcome, subject, visit, group = job.find(self._get_key_labels(), "outcome")
        frame = to_user_frame(job.table.take([subject, visit]))
        layout = VisitLayout.from_frame(frame, self.subject, self.visit)
        design = TrialDesign.from_table(
            job.table,
            layout,
            outcome=outcome,
            group=group,
            reference=self.reference,
            covariates=self._find_covariates(job, "covariates"),
            common_covariates=self._find_covariates(job, "common_covariates"),
            has_common_covariance=self.covariance == "common",
        )
        strategies = self._get_strategies(job, design)
        dropout = DropoutModel.from_strategies(
            design.model, strategies, design.reference_predictors
        )
        deltas = self.delta if isinstance(self.delta, Mapping) else {}
        default_delta = 0 if isinstance(self.delta, Mapping) else self.delta or 0
        arm_deltas = np.array([deltas.get(arm, default_delta) for arm in design.arms])
        shifts = arm_deltas[design.arm_codes, np.newaxis] * dropout.is_after_dropout
        rows = job.table.missing[:, outcome]
        cells = (layout.subject_codes[rows], layout.visit_codes[rows])
        if self.draws:
            values = self._draw_cells(design, dropout, cells, stream)
        else:
            values = self._compute_jackknife_cells(design, dropout, cells)
        for label in (
            job.table.columns[i].label for i in sorted(design.find_constrained_sources())
        ):
            job.notes.remark(
                f"A category of {label!r} has too few observed outcomes to estimate its effect at "
                "some visit. Its mean effect at the other visits was used, or else the average "
                "subject's.",
                code="sparse_covariate_category",
                columns=[label],
            )
        # In the reference arm, every reference-based strategy is MAR.
        is_at_random = (design.arm_codes == 0) & np.isin(strategies, REFERENCE_STRATEGIES)
        applied = np.where(is_at_random, "MAR", strategies)[dropout.is_after_dropout[:, -1]]
        details = {"strategy_counts": dict(Counter(applied.tolist()))}
        return Fill({outcome: design.center + design.scale * values + shifts[cells]}, details)

    def _draw_cells(
        self, design: TrialDesign, dropout: DropoutModel, cells: Any, stream: RStream
    ) -> Floats:
        rng = np.random.default_rng(stream.sample(MAX_SEED, 4, replace=True))
        draws = islice(design.draw_posterior(rng), self.m)
        try:
            return np.array([dropout.impute_outcomes(draw, rng)[cells] for draw in draws])
        except np.linalg.LinAlgError:
            raise DataError(
                f"The sampler drew a singular covariance matrix for {self.outcome!r}, as too few "
                "subjects are observed at all visits. Drop or merge the sparsest visits."
            ) from None

    def _compute_jackknife_cells(
        self, design: TrialDesign, dropout: DropoutModel, cells: Any
    ) -> Floats:
        """Return the conditional means from all subjects, and then without each in turn."""
        subject_count, visit_count = design.layout.rows.shape
        seconds = 1e-8 * subject_count**2 * visit_count**2
        check_duration("The jackknife", seconds, "Use inference='rubin'.")
        full_fit = design.fit_model()
        means = dropout.impute_outcomes(full_fit)[cells]
        fits = (design.fit_model(index, full_fit.covariances) for index in range(subject_count))
        if self.inference == "jackknife":
            return np.array([means, *(dropout.impute_outcomes(fit)[cells] for fit in fits)])
        # The departure from MAR is held fixed, so it adds no information.
        departures = means - dropout.impute_at_random(full_fit)[cells]
        return np.array([means, *(dropout.impute_at_random(f)[cells] + departures for f in fits)])

    @property
    def _has_one_strategy(self) -> bool:
        return isinstance(self.strategy, str) and self.strategy in STRATEGIES

    def _get_key_labels(self) -> list[Hashable]:
        return [getattr(self, option) for option in _KEY_OPTIONS]

    def _get_baseline_options(self, frame: pd.DataFrame) -> dict[Hashable, str]:
        """Return the parameter that names each column with one value for each subject."""
        selections: dict[str, Any] = {option: [getattr(self, option)] for option in _KEY_OPTIONS}
        selections |= {"covariates": self.covariates, "common_covariates": self.common_covariates}
        if not self._has_one_strategy:
            if not isinstance(self.strategy, Hashable) or self.strategy not in frame.columns:
                raise ParameterError(
                    f"strategy must be a strategy or a column; got {self.strategy!r}. "
                    + format_suggestion(self.strategy, STRATEGIES)
                )
            selections["strategy"] = [self.strategy]
        options: dict[Hashable, str] = {}
        for option, selection in selections.items():
            for label in frame.columns[get_column_positions(frame.columns, selection, option)]:
                if options.setdefault(label, option) != option:
                    raise ParameterError(
                        f"{options[label]} and {option} both name {label!r}. Remove it from one."
                    )
        for label in frame.columns[get_column_positions(frame.columns, self.by, "by")]:
            if label in options:
                raise ParameterError(
                    f"by and {options[label]} both name {label!r}. For a covariance matrix in each "
                    "arm, use covariance='by_group'."
                )
        return {k: v for k, v in options.items() if v not in ("outcome", "subject", "visit")}

    def _find_covariates(self, job: Job, option: str) -> list[int]:
        positions = get_column_positions(job.labels, getattr(self, option), option)
        if unusable := set(positions) - {column.position for column in job.table.columns}:
            raise DataError(
                f"{option} names {format_list(job.labels[p] for p in sorted(unusable))}, which has "
                "neither numbers nor categories. Convert it to numbers."
            )
        return job.find(getattr(self, option), option)

    def _check_outcome(self, frame: pd.DataFrame, layout: VisitLayout) -> None:
        outcome = frame[self.outcome]
        if get_content_type(outcome) not in ("numeric", "integer") or outcome.nunique() < 3:
            raise DataError(
                f"outcome must be continuous, but {self.outcome!r} has dtype {outcome.dtype} and "
                f"{outcome.nunique()} distinct values. Convert it to numbers, or use mice with by=."
            )
        layout.check_order(self.visit)

    def _check_arms(self, arms: list[Hashable]) -> None:
        named_arms = (
            [("delta", arm) for arm in self.delta] if isinstance(self.delta, Mapping) else []
        )
        named_arms += [] if self.reference is None else [("reference", self.reference)]
        for option, arm in named_arms:
            if arm not in arms:
                raise ParameterError(
                    f"{option} names the arm {arm!r}, which is not a value of {self.group!r}. "
                    + format_suggestion(arm, arms)
                )

    def _get_strategies(self, job: Job, design: TrialDesign) -> NDArray[Any]:
        """Return each subject's strategy, which is MAR for one that completed the trial."""
        layout = design.layout
        dropout_indices = find_dropout_indices(~np.isnan(design.model.outcomes))
        names: Any = self.strategy
        if not self._has_one_strategy:
            (index,) = job.find([self.strategy], "strategy")
            names = decode_values(
                job.table.values[layout.first_rows, index], job.table.columns[index]
            ).astype(object)
        strategies = np.where(dropout_indices < len(layout.visits), names, "MAR")
        for subject, name, index in zip(layout.subjects, strategies, dropout_indices, strict=True):
            if name not in STRATEGIES:
                raise DataError(
                    f"Subject {subject!r} dropped out, but its {self.strategy!r} is {name!r}. "
                    + format_suggestion(name, STRATEGIES)
                )
            if name == "LMCF" and index == 0:
                raise DataError(
                    f"Subject {subject!r} has no observed {self.outcome!r}, so LMCF has no mean to "
                    "carry forward. Give it another strategy, in a column that strategy names."
                )
            if name in REFERENCE_STRATEGIES and self.reference not in design.arms:
                raise ParameterError(
                    f"The strategy {str(name)!r} needs reference=, one of "
                    f"{format_list(design.arms)}; got {self.reference!r}."
                )
        return strategies
