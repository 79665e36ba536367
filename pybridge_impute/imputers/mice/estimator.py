"""The `Mice` estimator."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from ...common.checks import check_choice, check_count, check_flags, check_keys, check_number
from ...common.notes import Notes, as_note
from ...core.imputed_table import ImputedTable
from ...core.r_imputers import TwoEngineImputer
from ...core.task import Fill, Job, RowModel
from ...data.arrays import Floats, Mask, SmallInts, get_true_indices
from ...data.frames import get_column_positions
from ...data.scaling import Units
from ...errors import ParameterError
from ...native.stream import RStream
from ...r.environments import Packages
from . import extensions, options, versions
from .adjustments import (
    check_adjustments,
    check_column_option,
    resolve_column_option,
    select_logreg_for_deltas,
)
from .continuation import build_fill, extend_chains, restore_job
from .engines import check_workload
from .expression_columns import find_expression_columns
from .foreign import parameters_of
from .formulas import apply_formulas
from .methods import METHODS, is_applicable, is_model, is_passive, is_point_prediction
from .options import propagate_block_predictors, resolve_block_methods
from .python_engine import SETTING_NAMES, build_new_row_visits, build_settings
from .r_arguments import R_ARGS
from .repairs import apply_repairs
from .repairs.passive import get_analysis_mask
from .retries import run_with_retries
from .spec import CLUSTER, MiceSpec
from .state import restore_spec
from .units import choose_mice_units, scale_to_unit_variance
lazy from ...native.mice.new_rows import RowModel as ChainedRowModel


@dataclass(kw_only=True, eq=False, repr=False)
class Mice(TwoEngineImputer):
    """Multiple imputation by chained equations, as R's ``mice::mice``.

    Parameters
    ----------
    m : int, default 5
        The number of imputations.
    method : str, dict or list, optional
        A method for all columns, or for each column or block: the name of any ``mice.impute.*``
        function of mice or another R package. ``""`` leaves a column unimputed, and a formula such
        as ``"~ weight / height^2"`` computes it passively.
    maxit : int, default 5
        The number of sweeps over the columns. From 5 up, chains that have not mixed run longer.
    predictor_matrix : DataFrame, array or dict, optional
        mice's square matrix, or for some columns the list of their predictors (or a dict of
        predictors and their multilevel codes).
    quickpred : bool or dict, default False
        Choose predictors as ``quickpred`` does. A dict gives its ``mincor``, ``minpuc``,
        ``include`` and ``exclude``. A threshold may be a list or dict with one for each column.
    where : DataFrame or array of bool, optional
        The cells to draw. Draws for observed cells are in ``details["overimputed"]`` and never
        replace them.
    visit_sequence : list of names or {"roman", "arabic", "monotone", "revmonotone"}, optional
        The order of the columns in a sweep.
    default_method : tuple of four str
        For numbers, two categories, more categories, and more ordered ones.
    donors : int, default 5
        The number of candidates in predictive mean matching.
    use_matcher : bool, default False
        Match as mice did before 3.12, for reproducing older papers.
    blocks : list of lists of names, optional
        Groups of columns, visited in this order. A method or predictors for one column apply to
        its block. As in R, a column in no block is not imputed, unless `method` names it.
    blots : dict, optional
        For some columns, arguments of their method by R's names.
    formulas : dict, optional
        For some columns, the terms of their model, such as ``{"chl": "age * hyp + ns(bmi, 3)"}``.
    delta : dict, optional
        For some columns, a number or an expression to add to each draw, such as
        ``{"y": "-2 * (arm == 'B')"}``. For two categories, or 0 and 1, it is added to the log odds
        of the second.
    post : dict, optional
        For some columns, an expression that replaces each draw, after `delta` and before `bounds`,
        such as ``{"tv": "ifelse(age < 8, 1, tv)"}``.
    ignore : array of bool, optional
        True for the rows that are imputed but excluded from model fitting.
    independent_chains : bool, default False
        Use a separate random stream for each chain, and run them on all cores. The cells differ
        from those of one stream, but not with the number of cores.
    mice_version : str, optional
        The release of mice to run or reproduce, from ``"3.8"`` to ``"3.20.4"``. Its invalid draws
        are corrected unless `verbatim` is set. The default is the version in the default R.

    Notes
    -----
    As in R, the cells depend on `m` and on the order of the columns, not on the seed alone.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> pbi.Mice(m=2, random_state=1).impute(air).imputed("Ozone").shape
    (37, 2)
    """

    m: int = 5
    method: str | Mapping[Any, str] | Sequence[str] | None = None
    maxit: int = 5
    predictor_matrix: Any = None
    quickpred: bool | Mapping[str, Any] = False
    where: Any = None
    visit_sequence: str | Sequence[Hashable] | None = None
    default_method: Sequence[str] = ("pmm", "logreg", "polyreg", "polr")
    donors: int = 5
    use_matcher: bool = False
    blocks: Sequence[Sequence[Hashable]] | None = None
    blots: Mapping[Any, Mapping[str, Any]] | None = None
    formulas: Mapping[Any, str] | None = None
    delta: Mapping[Any, float | str] | None = None
    post: Mapping[Any, str] | None = None
    ignore: Any = None
    independent_chains: bool = False
    mice_version: str | None = None

    name = "mice"
    chooses_predictors = True
    packages = ("mice",)
    known_r_args = R_ARGS
    python_r_args: ClassVar = (
        *SETTING_NAMES,
        "bootstrap",
        "ignore",
        "remove.collinear",
        "remove.constant",
        "threshold",
    )

    def check_parameters(self) -> None:
        versions.check_release(self.mice_version)
        super().check_parameters()
        check_count("m", self.m, high=10_000)
        check_count("maxit", self.maxit, low=0, high=10_000)
        check_count("donors", self.donors)
        check_flags(use_matcher=self.use_matcher, independent_chains=self.independent_chains)
        for name in ("formulas", "delta", "post"):
            check_column_option(name, getattr(self, name))
        if np.shape(self.default_method) != (4,):
            raise ParameterError(
                f"default_method must be four methods, as in R; got {self.default_method!r}."
            )
        for name in self.default_method:
            if not is_model(name):
                check_choice("default_method", name, METHODS)
        if self.quickpred and self.predictor_matrix is not None:
            raise ParameterError(
                "quickpred and predictor_matrix are mutually exclusive. Pass only one of them."
            )
        for name in ("ridge", "eps", "maxcor", "threshold"):
            check_number(name, (self.r_args or {}).get(name, 0), 0, np.inf)
        check_count("matchtype", (self.r_args or {}).get("matchtype", 1), low=0, high=2)
        if not isinstance(self.blocks or (), list | tuple):
            raise ParameterError(
                'blocks must be a list of lists of names, such as [["a", "b"]]; '
                f"got {self.blocks!r}."
            )
        blots = self.blots or {}
        if not (isinstance(blots, Mapping) and all(isinstance(b, Mapping) for b in blots.values())):
            raise ParameterError(
                'blots must be a dict for each column, such as {"a": {"donors": 3}}; '
                f"got {blots!r}."
            )
        if self.blots:
            self._check_argument_names("blots", blots.values())
            self.require_r_engine("blots")

    def _check_argument_names(self, option: str, groups: Iterable[Mapping[str, Any]]) -> None:
        known_names = [*R_ARGS, "donors", *extensions.list_arguments(self, self._list_methods())]
        for group in groups:
            check_keys(option, group, known_names)

    def get_known_r_args(self) -> Collection[str]:
        names = extensions.list_arguments(self, self._list_methods())
        return [*R_ARGS, *(name for name in names if name not in extensions.RESERVED_ARGUMENTS)]

    def _list_methods(self) -> list[Any]:
        """Return the methods that the parameters can select."""
        if isinstance(self.method, str):
            return [self.method]
        defaults = list(self.default_method) if np.iterable(self.default_method) else []
        if isinstance(self.method, Mapping | pd.Series):
            return [*dict(self.method).values(), *defaults]
        return list(self.method) if np.iterable(self.method) else defaults

    def _list_arguments(self) -> list[Mapping[str, Any]]:
        """Return `r_args` and each column's `blots`."""
        blots = self.blots.values() if isinstance(self.blots, Mapping) else ()
        return [group for group in (self.r_args, *blots) if isinstance(group, Mapping)]

    @property
    def r_packages(self) -> tuple[str, ...] | None:
        if super().r_packages is None:
            return None
        return "mice", *extensions.find_extension_packages(self, self._list_methods())

    def get_r_environment(self) -> Packages | None:
        if self.mice_version is None:
            return self.r_environment
        version, methods = versions.parse_version(self.mice_version), self._list_methods()
        packages = extensions.list_dependencies(methods, version, self._list_arguments())
        return versions.select_environment(version, packages, self.r_environment)

    def _get_version(self) -> versions.Version:
        """Return the version of mice that the engine runs or reproduces."""
        if self.mice_version is not None:
            return versions.parse_version(self.mice_version)
        if self.engine == "r":
            return versions.query_version(self.r_environment)
        return versions.find_default_version()

    @property
    def imputations(self) -> int:
        return self.m

    @property
    def draws(self) -> bool:
        return not any(map(is_point_prediction, self._list_methods()))

    def _get_passive_formulas(self, labels: tuple[Hashable, ...]) -> dict[int, str]:
        """Return the passive formulas by the position of their column."""
        user_methods = options.get_methods_by_position(labels, self.method, self.blocks)
        return {position: method for position, method in user_methods.items() if is_passive(method)}

    def _get_method_columns(self) -> list[Hashable]:
        """Return the column names that have a non-empty entry in a `method` dict."""
        by_name = dict(self.method) if isinstance(self.method, Mapping | pd.Series) else {}
        return [name for name, method in by_name.items() if method]

    def get_required_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        return list(self._get_passive_formulas(labels))

    def get_expression_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        return find_expression_columns(
            labels,
            self._get_passive_formulas(labels),
            delta=self.delta or {},
            post=self.post or {},
            formulas=self.formulas or {},
        )

    def named_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        clusters = options.find_cluster_positions(labels, self.predictor_matrix)
        named = get_column_positions(labels, self._get_method_columns(), "method")
        return [
            *named,
            *clusters,
            *extensions.find_argument_columns(labels, self._list_arguments()),
        ]

    def _build_groups(self, job: Job) -> list[list[int]]:
        """Return the user's blocks, and one for each other column that `method` names."""
        if not self.blocks:
            return []
        groups = [columns for names in self.blocks if (columns := job.find(names, "blocks"))]
        grouped = {j for group in groups for j in group}
        return groups + [
            [j] for j in job.find(self._get_method_columns(), "method") if j not in grouped
        ]

    def _build_visit_order(
        self, job: Job, user_methods: Mapping[int, str], where: Mask, *, passive_last: bool = True
    ) -> list[int]:
        columns = list(range(len(job.table.columns)))
        if self.visit_sequence is None and passive_last:
            columns.sort(key=lambda j: is_passive(user_methods.get(j)))
        groups = self._build_groups(job) if self.blocks else [[j] for j in columns]
        return options.build_visit_order(groups, job, self.visit_sequence, where)

    def prepare(self, job: Job) -> Job:
        user_methods = options.get_user_methods(job, self.method, self.blocks)
        where = options.build_where_mask(job, self.where)
        order = set(self._build_visit_order(job, user_methods, where))
        unimputed = [
            j for j in range(len(job.table.columns)) if user_methods.get(j) == "" or j not in order
        ]
        if self.blocks and (
            outside := [j for j in unimputed if j not in order and job.wanted[:, j].any()]
        ):
            job.notes.caution(
                f"Missing values stay in {job.names(outside)}, in no visited block.",
                code="outside_blocks",
                columns=job.table.labels(outside),
            )
        return replace(job, wanted=job.wanted & where).leaving(unimputed)

    def has_work(self, job: Job) -> bool:
        return self.where is not None or bool(self.delta or self.post) or super().has_work(job)

    def choose_units(self, job: Job) -> Units:
        # Offsets, excluded values and other packages' arguments are in the user's units.
        names = {name for group in self._list_arguments() for name in group}
        if names & {"ums", "exclude"} or names.difference(R_ARGS, ["donors"]):
            return Units()
        # mice truncates cluster numbers to integers, so rescaling would merge clusters.
        cluster_positions = options.find_cluster_positions(job.labels, self.predictor_matrix)
        clusters = get_true_indices([c.position in cluster_positions for c in job.table.columns])
        user_methods = options.get_user_methods(job, self.method, self.blocks)
        methods = {
            j: METHODS.get(user_methods.get(j, self.default_method[0]))
            for j in get_true_indices(job.table.missing_counts > 0)
            if j not in clusters
        }
        sensitive = [j for j, method in methods.items() if method and method.needs_unit_spread]
        return scale_to_unit_variance(choose_mice_units(job.table, clusters), job.table, sensitive)

    def _build_spec(self, job: Job, *, for_new_rows: bool = False) -> MiceSpec:
        user_methods = options.get_user_methods(job, self.method, self.blocks)
        where = options.build_where_mask(job, self.where)
        r_args = dict(self.r_args or {})
        ignore = r_args.pop("ignore", self.ignore)
        # transform has its own models, which do not depend on the version.
        version = versions.PINNED_VERSION if for_new_rows else self._get_version()
        behavior = versions.get_behavior(version)
        if not for_new_rows:
            given = [*self._list_arguments(), {"ignore": self.ignore}]
            versions.check_arguments(version, given)
            if self.mice_version is None and self.engine == "python":
                versions.report_followed_version(job.notes, version)
        order = self._build_visit_order(
            job, user_methods, where, passive_last=behavior.visits_passive_last
        )
        spec = MiceSpec(
            table=job.table,
            methods=(),
            chosen=frozenset(user_methods),
            defaults=tuple(self.default_method),
            predictors=options.build_predictor_matrix(
                job, self.predictor_matrix, self._list_methods()
            ),
            order=tuple(order),
            where=where,
            options=frozendict(r_args),
            groups=tuple(map(tuple, self._build_groups(job))),
            delta=resolve_column_option(job, "delta", self.delta),
            post=resolve_column_option(job, "post", self.post),
            formulas=resolve_column_option(job, "formulas", self.formulas),
            blots=frozendict(
                {j: frozendict(b) for j, b in job.by_column(self.blots or {}, "blots").items()}
            ),
            ignore=options.build_ignore_mask(job, ignore),
            donors=self.donors,
            use_matcher=self.use_matcher,
            independent_chains=self.independent_chains,
            for_new_rows=for_new_rows,
            version=version,
            samples_by_rounding=versions.is_built_for_old_r(version)
            and self.mice_version is not None
            and self.r_environment is None,
            joint_methods=extensions.find_joint_methods(self, self._list_methods()),
        )
        if isinstance(self.method, str):
            # A single method applies only to the columns that are to be imputed.
            for j in get_true_indices(~(where.any(axis=0) & job.imputable)):
                if not is_applicable(user_methods[j], job.table, j):
                    del user_methods[j]
        user_methods |= resolve_block_methods(job, spec, user_methods)
        # A column that must stay empty is drawn only if it predicts others.
        needed = where.any(axis=0) & (job.imputable | job.predictive) | for_new_rows
        if self.blocks:
            needed &= np.isin(range(len(needed)), spec.order)
        methods = [
            user_methods.get(j, spec.default_method(j)) if is_needed else ""
            for j, is_needed in enumerate(needed)
        ]
        spec = select_logreg_for_deltas(job, spec.with_changes(methods=methods))
        spec = spec.with_changes(predictors=self._choose_predictors(job, spec))
        spec = apply_repairs(job, apply_formulas(job, spec))
        check_adjustments(job, spec)
        return spec

    def _choose_predictors(self, job: Job, spec: MiceSpec) -> SmallInts:
        predictors = propagate_block_predictors(spec.predictors, spec.groups)
        if self.quickpred:
            analysed = get_analysis_mask(job, spec) & (not self.verbatim)
            predictors = options.compute_quickpred(job, spec, self.quickpred)
            predictors |= np.outer(analysed, analysed)
        monotone = isinstance(self.visit_sequence, str) and self.visit_sequence == "monotone"
        if monotone and self.maxit == 1 and spec.behavior.limits_monotone_predictors:
            for step, j in enumerate(spec.order):
                predictors[j, list(spec.order[step:])] = 0
        np.fill_diagonal(predictors, 0)
        predictors *= job.predictive | (predictors == CLUSTER)
        return predictors

    def fill(self, job: Job, stream: RStream) -> Fill:
        spec = self._build_spec(job)
        check_workload(self, job, spec, self.m, self.maxit)
        run, iteration_count = run_with_retries(self, job, spec, self.m, self.maxit, stream)
        stream.state[1:] = run.stream_state[1:]  # The stream keeps its sample_kind.
        return build_fill(job, run, self.m, iteration_count)

    def resume[T: ImputedTable](self, imputation: T) -> T:
        """Return an imputation after `maxit` more sweeps on `engine`, as ``Imputation.extend``.

        Parameters
        ----------
        imputation : Imputation
            A result of mice. Its stored options apply, not this imputer's.
        """
        job = restore_job(imputation)
        engine = self.select_engine()
        while True:
            with engine.attempt():
                imputer = engine.method
                if "chains" in imputation.state:
                    spec = restore_spec(imputation, job.table)
                    imputer = imputer._adopt_stored_spec(spec, imputation.provenance)
                else:
                    imputer = imputer.with_parameters(**parameters_of(imputation))
                    imputer.check_parameters()
                    spec = imputer._build_spec(replace(job, notes=Notes(verbatim=True)))
                for warning in engine.warnings:
                    job.notes.add(as_note(warning, severity="warning"))
                return extend_chains(imputer, imputation, job, spec, self.maxit)

    def _adopt_stored_spec(self, spec: MiceSpec, provenance: Mapping[str, Any]) -> Self:
        """Return a copy that runs in the R of a stored specification. Validate its names."""
        packages = provenance.get("r_environment") if self.engine == "r" else None
        version = None if packages else versions.format_version(spec.version)
        imputer = self.with_parameters(
            method=spec.methods, mice_version=version, r_environment=packages
        )
        # The state may come from an untrusted file, and these names are passed to R.
        check_keys("r_args", spec.options, [*imputer.get_known_r_args(), "donors"])
        imputer._check_argument_names("blots", spec.blots.values())
        return imputer

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        spec = self._build_spec(job, for_new_rows=True)
        # Any column may be missing in new rows, so the training run cannot reveal rank problems.
        if not self.verbatim:
            spec = spec.with_full_rank()
        visits, settings = build_new_row_visits(job, spec), build_settings(spec)
        if spec.ignore is not None:
            completed = completed[~spec.ignore]
        return ChainedRowModel(spec.training, completed, visits, settings, max(self.maxit, 1), seed)
