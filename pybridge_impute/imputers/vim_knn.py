"""The `VimKNN` estimator."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from pandas.api.types import is_list_like

from ..common.checks import check_choice, check_count, check_flags, check_number
from ..core.r_imputers import TwoEngineImputer, to_r_argument
from ..core.task import Fill, Job, RCall, RowModel
from ..core.validation.inputs import check_pair_memory, count_donor_pairs
from ..data.arrays import Floats, Mask, get_true_indices
from ..data.frames import get_column_positions
from ..data.roles import Columns
from ..data.table import Column, Table
from ..errors import DataError, ParameterError
from ..formula.rendering import make_constant, to_r_string
from ..native.knn.spec import KNNSettings
from ..native.stream import RStream
from ..r.to_r import to_string_array
lazy from ..native.knn.impute import impute
lazy from ..native.knn.new_rows import NeighbourRows

_OPERATORS: frozendict[str, Callable[[Any, Any], Any]] = frozendict(
    {
        "<": operator.lt,
        "<=": operator.le,
        ">": operator.gt,
        ">=": operator.ge,
        "==": operator.eq,
        "!=": operator.ne,
        "%in%": np.isin,
    }
)


@dataclass(kw_only=True, eq=False, repr=False)
class VimKNN(TwoEngineImputer):
    """Nearest-neighbour imputation on Gower's distance, as R's ``VIM::kNN``.

    Parameters
    ----------
    k : int, default 5
        The number of donors.
    variable : list of names, optional
        The columns to impute, in order. By default all.
    dist_var : list of names or dict, optional
        The columns in the distance, or a list of them for some columns to impute. By default all.
    donorcond : dict, optional
        For some columns, what a value must meet to be donated: ``{"income": (">", 0)}``, or a list
        of such pairs. The operators are R's comparisons and ``"%in%"``.
    weights : list or dict, optional
        A weight for each of `dist_var`, or for some columns by name. ``"auto"`` takes them from a
        random forest.
    num_fun : {"median", "mean", "weighted.mean"}, default "median"
        How the donors' numbers are combined.
    cat_fun : {"maxCat", "sampleCat"}, default "maxCat"
        The donors' most common category, or a random one of theirs.
    weight_dist : bool, default False
        Weight donors by their proximity.
    method_stand : {"range", "iqr"}, default "range"
        The scale of each numeric column. "iqr" is robust to outliers.
    use_imputed_dist : bool, default True
        Use the values imputed so far in the distance.

    Notes
    -----
    VIM counts a missing distance value as above the column's maximum, so a row that lacks many is
    matched to rows with high values or the same pattern. `Mice` and `MissForest` serve such rows
    better. The order of rows and columns matters, as in R.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> pbi.VimKNN(k=1, engine="python").fit_transform([[1, 10], [2, 20], [9, 90], [8, None]])[3]
    array([ 8., 90.])
    """

    k: int = 5
    variable: Columns = None
    dist_var: Columns | Mapping[Hashable, Columns] = None
    donorcond: Mapping[Hashable, Any] | None = None
    weights: Sequence[float] | Mapping[Hashable, float] | str | None = None
    num_fun: str = "median"
    cat_fun: str = "maxCat"
    weight_dist: bool = False
    method_stand: str = "range"
    use_imputed_dist: bool = True

    name = "vim_knn"
    packages = ("VIM",)
    chooses_predictors = True
    has_column_models = False
    known_r_args = ("addRandom", "addRF", "onlyRF", "mixed", "mixed.constant")

    def check_parameters(self) -> None:
        super().check_parameters()
        check_count("k", self.k)
        check_choice("num_fun", self.num_fun, ("median", "mean", "weighted.mean"))
        check_choice("cat_fun", self.cat_fun, ("maxCat", "sampleCat"))
        check_choice("method_stand", self.method_stand, ("range", "iqr"))
        check_flags(weight_dist=self.weight_dist, use_imputed_dist=self.use_imputed_dist)
        if not isinstance(self.donorcond, Mapping | None):
            raise ParameterError(
                'donorcond must be a dict by column, such as {"income": (">", 0)}; '
                f"got {self.donorcond!r}."
            )
        if isinstance(self.dist_var, Mapping) and not isinstance(self.weights, Mapping | None):
            raise ParameterError(
                f"weights must be a dict by name when dist_var is a dict; got {self.weights!r}."
            )
        if isinstance(self.weights, str):
            check_choice("weights", self.weights, ("auto",))
            self.require_r_engine('weights="auto"')

    def named_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        return get_column_positions(labels, self.variable, "variable")

    def prepare(self, job: Job) -> Job:
        return job.leaving(set(range(len(job.table.columns))).difference(self._get_targets(job)))

    def get_used_columns(self, job: Job) -> list[int]:
        if self.r_args:
            return list(range(len(job.table.columns)))
        if isinstance(self.dist_var, Mapping):
            return get_true_indices(job.imputable | job.predictive)
        in_distance = [j for j in self._get_weights(job, self.dist_var) if job.predictive[j]]
        return sorted({*get_true_indices(job.imputable), *in_distance})

    def _get_targets(self, job: Job) -> list[int]:
        if self.variable is None:
            return list(range(len(job.table.columns)))
        return job.find(self.variable, "variable")

    def fill(self, job: Job, stream: RStream) -> Fill:
        settings = self._build_settings(job)
        targets = tuple(j for j in settings.targets if job.wanted[:, j].any())
        if not targets:
            return Fill({})
        settings = replace(settings, targets=targets)
        _check_donors(job, settings)
        self._check_workload(job, settings)
        _report_distance_problems(job, settings)
        table = _convert_integer_targets(job.table, targets) if not self.verbatim else job.table
        if self.engine == "r":
            r_call = RCall("vim_knn", table, self._build_r_arguments(job, settings))
            cells, _ = self.call_r(r_call, stream)
            fill = Fill({j: cells[j] for j in targets}, r_call=r_call)
        else:
            if np.isinf(table.values).any():
                self.require_r_engine("R's handling of infinite values")
            fill = Fill(impute(table, settings, stream))
        _report_integer_truncation(job, settings, fill)
        return fill

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        if self.r_args or isinstance(self.weights, str):
            raise ParameterError('transform does not support r_args or weights="auto". Use impute.')
        settings = self._build_settings(job)
        _check_donors(job, settings)
        return NeighbourRows(
            _convert_integer_targets(job.table, settings.targets), completed, settings
        )

    def _check_workload(self, job: Job, settings: KNNSettings) -> None:
        targets = list(settings.targets)
        if self.engine == "r":
            hint = 'engine="python" gives the same cells in little memory.'
            check_pair_memory(job, targets, 8, "VIM's distance matrix", hint)
        steps = count_donor_pairs(job, targets).sum() * len(settings.distance)
        self.check_estimated_duration(
            job, 4e-8 * steps, 3e-11 * steps, "Impute fewer rows or columns at a time."
        )

    def _build_settings(self, job: Job) -> KNNSettings:
        is_shared = not isinstance(self.dist_var, Mapping)
        all_weights = self._get_weights(job, self.dist_var if is_shared else None)
        weights = {j: w for j, w in all_weights.items() if job.predictive[j]}
        single_level = [
            j
            for j in weights
            if job.table.columns[j].kind == "ordered" and len(job.table.columns[j].levels) == 1
        ]
        if single_level and job.notes.repair(
            f"With one ordered level, {job.names(single_level)} would make VIM's distances "
            "undefined.",
            "They were left out of the distance.",
            code="single_ordered_level",
            columns=job.table.labels(single_level),
        ):
            weights = {j: w for j, w in weights.items() if j not in single_level}
        num_fun = self.num_fun
        if self.weight_dist and self.k > 1 and num_fun != "weighted.mean":
            problem = f"VIM cannot weight a {num_fun} by distance."
            if job.notes.repair(problem, "A weighted mean was used.", code="weighted_mean_used"):
                num_fun = "weighted.mean"
            else:
                self.require_r_engine(f"R's handling of weight_dist with a {num_fun}")
        return KNNSettings(
            targets=tuple(j for j in self._get_targets(job) if job.imputable[j]),
            distance=tuple(weights),
            weights=tuple(weights.values()),
            k=self.k,
            num_fun=num_fun,
            cat_fun=self.cat_fun,
            weight_dist=self.weight_dist,
            method_stand=self.method_stand,
            use_imputed_dist=self.use_imputed_dist,
            own_distance=self._get_target_distances(job, weights),
            donors={j: donors.rows for j, donors in self._find_donors(job).items()},
        )

    def _get_target_distances(
        self, job: Job, usable: Mapping[int, float]
    ) -> dict[int, dict[int, float]]:
        if not isinstance(self.dist_var, Mapping):
            return {}
        distances = {
            target: {j: w for j, w in self._get_weights(job, names).items() if j in usable}
            for target, names in job.by_column(self.dist_var, "dist_var").items()
        }
        if circular := [j for j in distances if j in distances[j]]:
            if job.notes.repair(
                f"VIM would keep {job.names(circular)} in their own distance, and so favour the "
                "donors with the highest values.",
                "They were left out of it.",
                code="target_in_distance",
                columns=job.table.labels(circular),
            ):
                for j in circular:
                    del distances[j][j]
            else:
                self.require_r_engine("R's handling of a column in its own dist_var")
        return distances

    def _find_donors(self, job: Job) -> dict[int, EligibleDonors]:
        conditions = job.by_column(self.donorcond or {}, "donorcond")
        return {j: find_eligible_donors(job, j, pairs) for j, pairs in conditions.items()}

    def _get_weights(self, job: Job, names: object) -> dict[int, float]:
        """Return the distance columns, in order, with their weights."""
        user_weights: Any = self.weights
        distance_positions = (
            list(range(len(job.labels)))
            if names is None
            else get_column_positions(job.labels, names, "dist_var")
        )
        weight_by_position = dict.fromkeys(distance_positions, 1.0)
        if isinstance(user_weights, Mapping):
            named = {
                get_column_positions(job.labels, [name], "weights")[0]: w
                for name, w in user_weights.items()
            }
            weight_by_position = {
                position: named.get(position, 1.0) for position in distance_positions
            }
        elif user_weights is not None and not isinstance(user_weights, str):
            if np.ndim(user_weights) != 1 or len(user_weights) != len(distance_positions):
                raise ParameterError(
                    f"weights needs {len(distance_positions)} numbers, one for each column in "
                    f"dist_var; got {user_weights!r}."
                )
            weight_by_position = dict(zip(distance_positions, user_weights, strict=True))
        for weight in weight_by_position.values():
            check_number("Each of weights", weight, 0, 1e300)
        index_by_position = {column.position: j for j, column in enumerate(job.table.columns)}
        return {
            index_by_position[p]: float(w)
            for p, w in weight_by_position.items()
            if p in index_by_position
        }

    def _build_r_arguments(self, job: Job, settings: KNNSettings) -> dict[str, object]:
        names = to_string_array(column.r_name for column in job.table.columns)
        weighted = any(weight != 1 for weight in settings.weights)
        extra = {name: to_r_argument(value) for name, value in (self.r_args or {}).items()}
        if self.r_args and "mixed" in extra:
            extra["mixed"] = names[job.find(self.r_args["mixed"], "mixed")]
        optional = {
            "weights": self.weights
            if isinstance(self.weights, str)
            else np.array(settings.weights)
            if weighted
            else None,
            "numFun": settings.num_fun if settings.num_fun != "median" else None,
            "catFun": settings.cat_fun if settings.cat_fun != "maxCat" else None,
            "weightDist": True if settings.weight_dist else None,
            "methodStand": "iqr" if settings.method_stand == "iqr" else None,
            "useImputedDist": None if settings.use_imputed_dist else False,
        }
        if donors := self._find_donors(job):
            extra["donorcond"] = [
                to_string_array(donors[j].conditions) if j in donors else None
                for j in settings.targets
            ]
        if settings.own_distance:
            target_weights = [settings.get_weights(j) for j in settings.targets]
            extra["dist_var"] = [names[list(weights)] for weights in target_weights]
            extra["weights"] = [np.array(list(weights.values())) for weights in target_weights]
        return {
            "variable": names[list(settings.targets)],
            "dist_var": names[list(settings.distance)],
            "k": self.k,
            **{name: value for name, value in optional.items() if value is not None},
            **extra,
            **self.build_text_arguments(
                job, "encodes donors and recipients separately, and selects wrong donors"
            ),
            "imp_var": False,
        }


def _convert_integer_targets(table: Table, targets: Sequence[int]) -> Table:
    """Relabel integer targets as numeric, because VIM truncates values in integer columns."""
    columns = list(table.columns)
    for j in targets:
        if columns[j].kind == "integer":
            columns[j] = replace(columns[j], kind="numeric")
    return table.relabel(columns)


def _check_donors(job: Job, settings: KNNSettings) -> None:
    weighted = [k for k, w in zip(settings.distance, settings.weights, strict=True) if w > 0]
    for j in settings.targets:
        own_weights = settings.own_distance.get(j)
        if not (
            any(k != j for k in weighted) if own_weights is None else any(own_weights.values())
        ):
            raise DataError(
                f"No other column is in the distance for {job.names([j])}. Add one to dist_var, or "
                "use 'median'."
            )
    donor_counts = len(job.table) - job.table.missing_counts
    for j, rows in settings.donors.items():
        donor_counts[j] = rows.sum()
    if insufficient := [j for j in settings.targets if donor_counts[j] < settings.k]:
        job.notes.refuse(
            f"k={settings.k} is more than the {donor_counts[insufficient].min()} donors available "
            f"for {job.names(insufficient)}, and VIM would count the first one repeatedly.",
            "Lower k, or name the column in never_impute.",
            code="too_few_donors",
            columns=job.table.labels(insufficient),
        )


def _report_distance_problems(job: Job, settings: KNNSettings) -> None:
    """Report data for which VIM's distance is unsuitable. The distance itself is not changed."""
    table, distance = job.table, list(settings.distance)
    if settings.own_distance:
        used = {k for j in settings.targets for k in (j, *settings.get_weights(j))}
        distance = [j for j in distance if j in used]
    recipients = job.wanted.any(axis=1)
    missing_counts = table.missing[:, distance].sum(axis=1)[recipients]
    advice = (
        "VIM counts a missing value as above the maximum, so mice or missforest imputes them "
        "better."
    )
    if empty_count := int((missing_counts == len(distance)).sum()):
        job.notes.caution(
            f"Rows with no value to find neighbours by: {empty_count:,}. {advice}",
            code="empty_rows",
        )
    if sparse_count := int((missing_counts > 1).sum()):
        mostly_empty = ((missing_counts > 1) & (2 * missing_counts > len(distance))).any()
        note = job.notes.caution if mostly_empty else job.notes.remark
        note(f"Rows with several missing values: {sparse_count:,}. {advice}", code="sparse_rows")
    ranged = [
        j for j in distance if table.columns[j].is_number and settings.method_stand == "range"
    ]
    if outlying := [j for j in ranged if _has_outlier(table.observed(j))]:
        job.notes.caution(
            f"One outlier sets the range of {job.names(outlying)}, so their other values "
            'hardly count in the distance. Check it, or use method_stand="iqr".',
            code="outlier_sets_range",
            columns=job.table.labels(outlying),
        )


def _has_outlier(values: Floats) -> bool:
    if len(values) < 10:
        return False
    low, second, penultimate, high = np.sort(values)[[0, 1, -2, -1]].tolist()
    return bool(0 < 20 * (penultimate - second) < high - low < np.inf)


def _report_integer_truncation(job: Job, settings: KNNSettings, fill: Fill) -> None:
    integers = [j for j in settings.targets if job.table.columns[j].kind == "integer"]
    problem = "VIM truncates the imputed values in the integer columns"
    if job.notes.verbatim:
        if integers and (settings.num_fun != "median" or settings.k % 2 == 0):
            job.notes.repair(
                f"{problem} {job.names(integers)}.",
                "",
                code="integer_truncation",
                columns=job.table.labels(integers),
            )
    elif fractional := [j for j in integers if (fill.cells[j] % 1 > 0).any()]:
        job.notes.repair(
            f"{problem} {job.names(fractional)}.",
            "They were returned as floats.",
            code="integer_truncation",
            columns=job.table.labels(fractional),
        )


class EligibleDonors(NamedTuple):
    """The mask of a column's eligible donor rows, and the conditions in VIM's syntax."""

    rows: Mask
    conditions: list[str]


def find_eligible_donors(job: Job, j: int, condition: Any) -> EligibleDonors:
    """Apply a pair such as ``(">", 0)``, or a list of pairs that must all hold, to a column."""
    column, values = job.table.columns[j], job.table.values[:, j]
    is_pair = (
        isinstance(condition, list | tuple) and bool(condition) and isinstance(condition[0], str)
    )
    pairs = (
        [condition]
        if is_pair or not isinstance(condition, list | tuple) or not condition
        else condition
    )
    rows, conditions = ~np.isnan(values), []
    for pair in pairs:
        name, operands = _parse_condition(column, pair)
        rows &= _OPERATORS[name](values, operands)
        conditions.append(f"{name} c({', '.join(make_constant(limit).code for limit in operands)})")
    if not rows.any():
        raise ParameterError(
            f"No observed value of {column.label!r} meets donorcond={condition!r}. Relax the "
            "condition."
        )
    if not column.is_number:
        literals = (
            ["FALSE", "TRUE"] if column.kind == "logical" else [*map(to_r_string, column.r_levels)]
        )
        conditions = [
            f"%in% c({', '.join(literals[int(code)] for code in np.unique(values[rows]))})"
        ]
    return EligibleDonors(rows, conditions)


def _parse_condition(column: Column, pair: Any) -> tuple[str, list[float]]:
    """Validate a condition, and return its operator and its numbers or category codes."""
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and str(pair[0]) in _OPERATORS):
        raise ParameterError(
            f"donorcond for {column.label!r} cannot be {pair!r}. Use a pair such as ('>', 0), or "
            f"a list of pairs, with one of {', '.join(_OPERATORS)}."
        )
    name, operand = pair
    operands = list(operand) if name == "%in%" and is_list_like(operand) else [operand]
    if column.is_number:
        if not all(isinstance(limit, Real) and limit == limit for limit in operands):
            raise ParameterError(f"donorcond for {column.label!r} needs numbers, not {operand!r}.")
        return name, operands
    if name[0] in "<>" and column.kind != "ordered":
        raise ParameterError(f"{column.label!r} has no order, so donorcond takes ==, != or %in%.")
    if unknown := [limit for limit in operands if limit not in column.levels]:
        raise ParameterError(f"donorcond names {unknown[0]!r}, not a category of {column.label!r}.")
    return name, [column.levels.index(limit) for limit in operands]
