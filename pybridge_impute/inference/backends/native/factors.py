"""Typed values of a formula's variables, and R's functions that compare or create categories."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ....common.formatting import format_list
from ....data.arrays import Floats
from ....data.table import Kind
from ....errors import DataError
from ....formula.bases import find_intervals
from ....formula.deparse import deparse_number


class Vector(NamedTuple):
    """A value of an expression. `numbers` may be a scalar, or a matrix with a row for each row.

    Categories and text are codes from 0 into `levels`. NaN is NA.
    """

    numbers: Floats
    kind: Kind | Literal["text"] = "numeric"
    levels: tuple[str, ...] = ()

    @property
    def has_levels(self) -> bool:
        return self.kind in ("nominal", "ordered", "text")

    def lookup(self, table: Sequence[float] | Floats) -> Floats:
        """Return the item of `table` for each code."""
        codes = np.fmax(self.numbers, -1).astype(np.intp)
        values: Floats = np.append(table, np.nan)[codes]
        return values

    def recode(self, levels: Sequence[str]) -> Floats:
        """Return the index of each category in `levels`, or NaN if it is absent."""
        codes = {level: code for code, level in enumerate(levels)}
        return self.lookup([codes.get(level, np.nan) for level in self.levels])

    def parse_numbers(self) -> Floats:
        """Return the numbers that the labels spell. Raise `ValueError` for any other label."""
        return self.lookup(list(map(float, self.levels))) if self.has_levels else self.numbers


def unify_types(vectors: Sequence[Vector]) -> list[Vector]:
    """Convert `vectors` to one type: text if all have levels, else logical or numeric."""
    if all(vector.has_levels for vector in vectors):
        labels = {level for vector in vectors for level in vector.levels}
        levels = tuple(sorted(labels))  # By code point, as the R workers have LC_COLLATE=C.
        return [Vector(vector.recode(levels), "text", levels) for vector in vectors]
    if any(vector.has_levels for vector in vectors):
        raise TypeError("Categories and numbers have no common type.")
    is_logical = all(vector.kind == "logical" for vector in vectors)
    return [Vector(v.numbers, "logical" if is_logical else "numeric") for v in vectors]


def encode_operands(operator: str, left: Vector, right: Vector) -> list[Floats]:
    """Return numbers whose comparison by `operator` is that of `left` and `right`."""
    if operator in ("==", "!=", "%in%"):
        if left.has_levels != right.has_levels:
            return [left.parse_numbers(), right.parse_numbers()]
        return [vector.numbers for vector in unify_types([left, right])]
    if not (left.has_levels or right.has_levels):
        return [left.numbers, right.numbers]
    levels = (left if left.kind == "ordered" else right).levels
    is_comparable = "ordered" in (left.kind, right.kind) and all(
        vector.kind == "text" or vector.levels == levels for vector in (left, right)
    )
    if not is_comparable:
        raise TypeError(f"{operator} needs ordered categories with the same levels.")
    return [left.recode(levels), right.recode(levels)]


def to_factor(x: Vector) -> Vector:
    """Return `x` with its distinct values as levels, in R's order and spelling."""
    if x.has_levels:
        return x._replace(kind="nominal") if x.kind == "text" else x
    distinct = np.unique(x.numbers[~np.isnan(x.numbers)])
    if x.kind == "logical":
        labels = [("FALSE", "TRUE")[int(number)] for number in distinct]
    else:
        labels = [f"{n:z.0f}" if x.kind == "integer" else deparse_number(n) for n in distinct]
    codes = np.where(np.isnan(x.numbers), np.nan, np.searchsorted(distinct, x.numbers))
    return _relabel(Vector(codes, "nominal"), labels)


def _relabel(factor: Vector, labels: Sequence[str]) -> Vector:
    """Give each code of `factor` a label. Codes with the same label are merged."""
    levels = tuple(dict.fromkeys(labels))
    return Vector(factor._replace(levels=tuple(labels)).recode(levels), factor.kind, levels)


def _get_labels(constants: Vector) -> list[str]:
    factor = to_factor(constants._replace(numbers=np.atleast_1d(constants.numbers)))
    return [factor.levels[int(code)] for code in factor.numbers]


def _label_levels(factor: Vector, labels: Vector | None) -> Vector:
    if labels is None:
        return factor
    if len(names := _get_labels(labels)) != len(factor.levels):
        raise TypeError(f"labels has {len(names)} items, for {len(factor.levels)} levels.")
    return _relabel(factor, names)


def build_factor(
    x: Vector,
    /,
    levels: Vector | None = None,
    labels: Vector | None = None,
    *,
    ordered: Vector | None = None,
) -> Vector:
    """Return R's ``factor(x, levels, labels, ordered = )``."""
    factor = to_factor(x)
    if levels is not None:
        names = _get_labels(levels)
    else:
        names = [factor.levels[int(code)] for code in np.unique(factor.numbers) if code >= 0]
    is_ordered = x.kind == "ordered" if ordered is None else bool(ordered.numbers)
    kind: Kind = "ordered" if is_ordered else "nominal"
    return _label_levels(Vector(factor.recode(names), kind, tuple(names)), labels)


def build_ordered_factor(
    x: Vector, /, levels: Vector | None = None, labels: Vector | None = None
) -> Vector:
    return build_factor(x, levels, labels)._replace(kind="ordered")


def set_reference_level(x: Vector, /, ref: Vector) -> Vector:
    """Return R's ``relevel(x, ref)``. `ref` is a label, or an index from 1."""
    if x.kind != "nominal":
        raise TypeError("relevel() needs unordered categories.")
    (first,) = _get_labels(ref) if ref.has_levels else [x.levels[int(ref.numbers) - 1]]
    if first not in x.levels:
        raise DataError(
            f"relevel() has ref = {first!r}, which is not a category. Choose from "
            f"{format_list(x.levels)}."
        )
    levels = tuple(dict.fromkeys([first, *x.levels]))
    return Vector(x.recode(levels), "nominal", levels)


def cut_values(
    breaks: Floats, labels: Vector | None, right: bool, include_lowest: bool, x: Floats
) -> Vector:
    """Return R's ``cut()`` of `x`, for sorted `breaks`."""
    codes = find_intervals(breaks, right, include_lowest, x)
    if labels is not None and labels.kind == "logical" and not labels.numbers.any():
        return Vector(codes, "integer")
    for digit_count in range(3, 13):
        limits = [f"{limit:z.{digit_count}g}".replace("inf", "Inf") for limit in breaks]
        if len(set(limits)) == len(limits):
            break
    else:
        raise TypeError("The breaks of cut() are not distinct.")
    if (limits[0], limits[-1]) == ("-Inf", "Inf"):
        limits[-1] = " Inf"  # R pads the infinite limits to one width.
    levels = []
    for k in range(len(limits) - 1):
        opening = "[" if not right or (include_lowest and k == 0) else "("
        closing = "]" if right or (include_lowest and k == len(limits) - 2) else ")"
        levels.append(f"{opening}{limits[k]},{limits[k + 1]}{closing}")
    return _label_levels(Vector(codes - 1, "nominal", tuple(levels)), labels)


FACTOR_FUNCTIONS = frozendict(
    {
        "factor": build_factor,
        "as.factor": to_factor,
        "ordered": build_ordered_factor,
        "relevel": set_reference_level,
    }
)
