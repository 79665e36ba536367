"""Validation of the user's options and their conversion to the table's column indices."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import pandas as pd

from ...common.checks import check_choice, check_keys, check_number
from ...core.task import Job
from ...data.arrays import (
    Floats,
    Mask,
    SmallInts,
    compute_pairwise_correlation,
    get_true_indices,
)
from ...data.frames import get_column_positions
from ...errors import ParameterError
from .methods import METHODS, get_method, is_applicable, is_extension, is_model, is_passive
from .spec import CLUSTER, MiceSpec

_PREDICTOR_CODES = (CLUSTER, 0, 1, 2, 3, 4)
# Other packages define further codes, such as 5 and 6 in miceadds, and -3 and -4 in micemd.
_EXTENSION_CODES = tuple(range(-9, 10))
_VISIT_ORDERS = ("roman", "arabic", "monotone", "revmonotone")


def get_methods_by_position(
    labels: tuple[Hashable, ...], method: Any, blocks: Any
) -> dict[int, str]:
    """Return the methods that the user set, by the position of their column."""
    is_sequence = isinstance(method, Sequence | np.ndarray)
    if method is None:
        return {}
    if isinstance(method, str):
        if is_passive(method):
            raise ParameterError(
                f"method={method!r} is a passive formula, which applies to one column. "
                'Use a dict such as {"bmi": "~ ..."}.'
            )
        methods = dict.fromkeys(range(len(labels)), method)
    elif isinstance(method, Mapping | pd.Series):
        methods = {
            p: v
            for name, v in method.items()
            for p in get_column_positions(labels, [name], "method")
        }
    elif is_sequence and len(method) == len(labels):
        methods = dict(enumerate(method))
    elif is_sequence and blocks and len(method) == len(blocks):
        pairs = zip(blocks, method, strict=True)
        methods = {
            p: v for names, v in pairs for p in get_column_positions(labels, names, "blocks")
        }
    else:
        raise ParameterError(
            "method must be a name, a dict by column, or a list with a name for each block or for "
            f"each of the {len(labels)} columns; got {method!r}."
        )
    for name in methods.values():
        if not isinstance(name, str):
            check_choice("method", name, METHODS)
    return {position: str(name).strip() for position, name in methods.items()}


def get_user_methods(job: Job, method: object, blocks: object) -> dict[int, str]:
    """Return the methods that the user set, for the table's columns."""
    by_position = get_methods_by_position(job.labels, method, blocks)
    return {
        j: by_position[c.position]
        for j, c in enumerate(job.table.columns)
        if c.position in by_position
    }


def find_cluster_positions(labels: tuple[Hashable, ...], matrix: Any) -> list[int]:
    """Return the positions of the columns that a predictor matrix marks as clusters."""
    if matrix is None:
        return []
    if isinstance(matrix, Mapping):
        rows = [row for row in matrix.values() if isinstance(row, Mapping)]
        names = [name for row in rows for name, code in row.items() if code == CLUSTER]
    elif _is_labelled(matrix):
        names = list(matrix.columns[(matrix == CLUSTER).any().to_numpy()])
    else:
        cells = _to_float_array(matrix, (len(labels),) * 2, "predictor_matrix")
        return get_true_indices((cells == CLUSTER).any(axis=0))
    return get_column_positions(labels, names, "predictor_matrix")


def _is_labelled(matrix: object) -> TypeGuard[pd.DataFrame]:
    return isinstance(matrix, pd.DataFrame) and not isinstance(matrix.columns, pd.RangeIndex)


def build_predictor_matrix(job: Job, user_matrix: object, methods: Iterable[str]) -> SmallInts:
    """Return the user's predictor matrix for the table's columns, with the codes of `methods`."""
    column_count = len(job.table.columns)
    valid_codes = _EXTENSION_CODES if any(map(is_extension, methods)) else _PREDICTOR_CODES
    matrix = np.ones((column_count, column_count), dtype=np.int8)
    if isinstance(user_matrix, Mapping):
        for j, names in job.by_column(user_matrix, "predictor_matrix").items():
            codes = names if isinstance(names, Mapping) else {}
            # A dict of only zeros removes those predictors. Any other entry lists all of them.
            matrix[j] = bool(codes) and all(code == 0 for code in codes.values())
            matrix[j, job.find(names, "predictor_matrix")] = 1
            for k, code in job.by_column(codes, "predictor_matrix").items():
                if code not in valid_codes:
                    raise ParameterError(
                        f"predictor_matrix takes the codes {valid_codes}, not {code!r}."
                    )
                matrix[j, k] = code
    elif user_matrix is not None:
        if _is_labelled(user_matrix):
            job.find(user_matrix.index, "predictor_matrix")
            job.find(user_matrix.columns, "predictor_matrix")
            labels = job.table.labels(range(column_count))
            cells = user_matrix.reindex(index=labels, columns=labels).to_numpy(float)
        else:
            cells = _to_float_array(user_matrix, (len(job.labels),) * 2, "predictor_matrix")
            model_positions = [column.position for column in job.table.columns]
            cells = cells[np.ix_(model_positions, model_positions)]
        if not np.isin(cells, valid_codes).all():
            raise ParameterError(
                "predictor_matrix needs a row and a column for every column of the data, holding 0 "
                "or 1, or mice's multilevel codes -2, 2, 3 and 4."
            )
        matrix = cells.astype(np.int8)
    return matrix


def compute_quickpred(job: Job, spec: MiceSpec, options: object) -> SmallInts:
    """Return mice's ``quickpred`` matrix: predictors of a column's values or missingness."""
    options = {} if options is True else options
    check_keys("quickpred", options, ("mincor", "minpuc", "include", "exclude"))
    assert isinstance(options, Mapping)
    mincor = _get_thresholds(job, "mincor", options, 0.1)
    minpuc = _get_thresholds(job, "minpuc", options, 0)
    table = spec.training
    correlation, _ = (
        spec.pairwise
        if spec.ignore is None
        else compute_pairwise_correlation(table.values, table.values)
    )
    with_missingness, _ = compute_pairwise_correlation(table.missing.astype(float), table.values)
    is_selected = np.fmax(np.abs(correlation), np.abs(with_missingness)) > mincor
    if minpuc.any():
        usable_counts = table.missing.T.astype(float) @ ~table.missing
        is_selected &= usable_counts / np.maximum(table.missing_counts, 1)[:, np.newaxis] >= minpuc
    is_selected[:, job.find(options.get("exclude"), "quickpred's exclude")] = False
    is_selected[:, job.find(options.get("include"), "quickpred's include")] = True
    is_selected[job.table.missing_counts == 0] &= (
        spec.for_new_rows or spec.behavior.predicts_complete_columns
    )
    matrix: SmallInts = is_selected.astype(np.int8)
    return matrix


def _get_thresholds(job: Job, name: str, options: Mapping[str, Any], default: float) -> Floats:
    """Return a threshold of quickpred for each target, or for each target and predictor."""
    value, model_positions = (
        options.get(name, default),
        [column.position for column in job.table.columns],
    )
    if isinstance(value, pd.Series) and isinstance(value.index, pd.RangeIndex):
        value = value.to_numpy()
    if isinstance(value, Mapping | pd.Series):
        by_index = job.by_column(dict(value), name)
        value = np.full(len(job.labels), default, dtype=object)
        value[[model_positions[j] for j in by_index]] = list(by_index.values())
    elif _is_labelled(value):
        value = value.reindex(index=list(job.labels), columns=list(job.labels))
    if np.isscalar(value) or value is None:
        check_number(name, value, 0, 1)
        return np.full((1, 1), value, dtype=float)
    cells = _to_float_array(
        value, (len(job.labels),) * min(np.ndim(np.array(value, object)), 2), name
    )
    thresholds: Floats = (
        cells[np.ix_(model_positions, model_positions)]
        if cells.ndim == 2
        else cells[model_positions, np.newaxis]
    )
    if not ((thresholds >= 0) & (thresholds <= 1)).all():
        raise ParameterError(f"{name} must contain a number from 0 to 1 for each column.")
    return thresholds


def build_ignore_mask(job: Job, user_mask: Any) -> Mask | None:
    """Return the mask of rows excluded from model fitting, or None if there are none."""
    if user_mask is None:
        return None
    cells = _to_float_array(user_mask, (len(job.table),), "ignore")
    if not np.isin(cells, (0, 1)).all():
        raise ParameterError("ignore must contain only True and False, one for each row.")
    ignore: Mask = cells == 1
    is_observed = ~job.table.missing
    if empty := get_true_indices(
        is_observed.any(axis=0) & ~is_observed[~ignore].any(axis=0) & job.imputable
    ):
        raise ParameterError(
            f"ignore leaves no observed value of {job.names(empty)} to fit a model to. Set it to "
            "True only for the rows to exclude from the models."
        )
    return ignore if ignore.any() else None


def build_where_mask(job: Job, user_mask: object) -> Mask:
    """Return the mask of cells to draw, for the table's columns."""
    if user_mask is None:
        return job.table.missing.copy(order="F")
    if isinstance(user_mask, pd.DataFrame) and set(user_mask.columns) == set(job.labels):
        user_mask = (
            user_mask if tuple(user_mask.columns) == job.labels else user_mask[list(job.labels)]
        )
    cells = _to_float_array(user_mask, (len(job.table), len(job.labels)), "where")
    if not np.isin(cells, (0, 1)).all():
        raise ParameterError("where must contain only True and False.")
    where: Mask = cells[:, [column.position for column in job.table.columns]].astype(bool)
    return where


def build_visit_order(
    groups: list[list[int]], job: Job, visit_sequence: object, where: Mask
) -> list[int]:
    """Return the columns of `groups` in the order of `visit_sequence`."""
    if isinstance(visit_sequence, str):
        check_choice("visit_sequence", visit_sequence, _VISIT_ORDERS)
        if "monotone" in visit_sequence:
            groups = sorted(groups, key=lambda group: where[:, group].sum())
        if visit_sequence in ("arabic", "revmonotone"):
            groups = groups[::-1]
    elif isinstance(visit_sequence, Sequence | pd.Index | np.ndarray):
        group_by_column = {j: group for group in reversed(groups) for j in group}
        columns = [
            j
            for name in visit_sequence
            for j in job.find([name], "visit_sequence")
            if j in group_by_column
        ]
        groups = []
        for j in columns:
            # Consecutive columns of one block are a single visit.
            if len(group_by_column[j]) == 1 or groups[-1:] != [group_by_column[j]]:
                groups.append(group_by_column[j])
    elif visit_sequence is not None:
        raise ParameterError(
            f"visit_sequence must be a list of columns or one of {_VISIT_ORDERS}; got "
            f"{visit_sequence!r}."
        )
    return [j for group in groups for j in group]


def _to_float_array(value: Any, shape: tuple[int, ...], option: str) -> Floats:
    try:
        cells: Floats = np.asarray(value, dtype=float)
    except TypeError, ValueError:
        raise ParameterError(f"{option} must contain only numbers or booleans.") from None
    if cells.shape != shape:
        raise ParameterError(f"{option} has shape {cells.shape}, but the data requires {shape}.")
    return cells


def propagate_block_predictors(predictors: SmallInts, groups: Iterable[Sequence[int]]) -> SmallInts:
    """Copy a block member's custom predictors to the members that have default predictors."""
    predictors = predictors.copy()
    for group in map(list, groups):
        customized = [j for j in group if (np.delete(predictors[j], j) != 1).any()]
        if len(group) > 1 and customized:
            row = predictors[customized[0]].copy()
            row[group] = np.where(row[group] == 0, 1, row[group])
            predictors[[j for j in group if j == customized[0] or j not in customized]] = row
    return predictors


def resolve_block_methods(job: Job, spec: MiceSpec, user_methods: dict[int, str]) -> dict[int, str]:
    """Return a method for each column in a block: its own, another member's, or the default."""
    methods: dict[int, str] = {}
    for group in spec.groups:
        member_methods = list(
            dict.fromkeys(user_methods[j] for j in group if is_model(user_methods.get(j)))
        )
        if len(member_methods) > 1 and any(
            get_method(name, spec.joint_methods).joint for name in member_methods
        ):
            raise ParameterError(
                f"The block {job.names(group)} has the methods {member_methods}, but a joint "
                "method imputes the whole block. Specify one method, or split the block."
            )
        block_method = member_methods[0] if member_methods else spec.default_method(*group)
        for j in group:
            method = user_methods.get(
                j,
                block_method
                if is_applicable(block_method, job.table, j)
                else spec.default_method(j),
            )
            if methods.setdefault(j, method) != method and spec.where[:, j].any():
                raise ParameterError(
                    f"{job.names([j])} is in two blocks, whose methods are {methods[j]!r} and "
                    f"{method!r}. Choose one in method."
                )
    return methods
