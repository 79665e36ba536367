"""The columns that mice's options excluded from a column's imputation model."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...core.result import Imputation
from ...data.encode import encode_like
from ...imputers.mice.methods import METHODS, is_passive

# quickpred's default mincor: omitting a column with a weaker correlation causes little bias.
_MIN_CORRELATION = 0.1


def find_omitted_predictors(imputation: Imputation, target: int) -> tuple[set[int], str]:
    """Return the columns that `target` was imputed without, and the remedy.

    Passive columns and those that a repair withheld do not count.
    """
    labels = imputation.data.columns
    label, others = labels[target], set(range(len(labels))) - {target}
    methods = get_methods(imputation, label)
    if any(is_passive(name) or name == "2lonly.mean" for name in methods):
        return set(), ""
    if any(options.get("maxit") == 0 for options in _get_mice_options(imputation)):
        return others, "With maxit=0 no imputation model runs. Increase maxit."
    known = [name for name in methods if name in METHODS]
    if univariate := [name for name in known if METHODS[name].predictors == "ignored"]:
        return others, f"The method {univariate[0]!r} uses no predictors. Use one such as 'pmm'."
    matrix = imputation.details.get("predictor_matrix")
    if matrix is None or not labels.is_unique or label not in matrix.index:
        return set(), ""
    # A joint method imputes the columns of a block from each other, whatever the matrix says.
    joint = {name for name in known if METHODS[name].joint}
    unused = {
        labels.tolist().index(other)
        for other in matrix.columns[matrix.loc[label].to_numpy() == 0]
        if not any(is_passive(name) or name in joint for name in get_methods(imputation, other))
    }
    unused = (others & unused) - imputation.withheld.get(target, frozenset())
    if not _has_explicit_predictors(imputation, label):
        unused = {
            other
            for other in unused
            if _compute_correlation(imputation, target, other) > _MIN_CORRELATION
        }
    return unused, "Add the model's columns to formulas, predictor_matrix or quickpred's include."


def find_source_column(imputation: Imputation, position: int) -> int:
    """Return the source of a column added by `assign`: the only one with the same imputed rows."""
    labels, cells = imputation.data.columns, imputation.cells
    methods = imputation.details.get("methods")
    if methods is None or labels[position] in methods.index or position not in cells:
        return position
    candidates = [
        p
        for p in cells
        if labels[p] in methods.index and np.array_equal(cells[p].rows, cells[position].rows)
    ]
    return candidates[0] if len(candidates) == 1 else position


def get_positions(labels: Iterable[Hashable], names: Iterable[Hashable]) -> list[int]:
    """Return the positions of the `names` that are column labels, sorted if `names` is a set."""
    indices = {str(label): position for position, label in enumerate(labels)}
    positions = [indices[str(name)] for name in names if str(name) in indices]
    return sorted(positions) if isinstance(names, set) else positions


def get_runs(imputation: Imputation) -> list[Mapping[str, Any]]:
    """Return the provenance of each run that `concat` joined, or that of the only run."""
    return list(imputation.provenance.get("parts", [imputation.provenance]))


def get_stratifying_positions(imputation: Imputation) -> set[int]:
    """Return the columns for each of whose values there was a separate imputation model."""
    options = [run["parameters"].get("by") for run in get_runs(imputation)]
    names = [by if isinstance(by, list) else [] if by is None else [by] for by in options]
    labels = imputation.data.columns
    positions = set.intersection(*(set(get_positions(labels, by)) for by in names))
    return positions.union(get_reshaped_positions(imputation, "visit"))


def get_reshaped_positions(imputation: Imputation, role: str) -> list[int]:
    """Return the "subject" or "visit" column in a list, if the imputed table was wide."""
    reshapes = imputation.provenance.get("reshapes", [])
    is_from_wide = bool(reshapes) and reshapes[0]["format"] == "long"
    return get_positions(imputation.data.columns, [reshapes[-1][role]] if is_from_wide else [])


def get_trial_options(imputation: Imputation) -> Mapping[str, Any]:
    """Return the parameters of a reference-based imputation, or none for another method."""
    is_trial = imputation.provenance["method"] == "reference_based"
    return imputation.provenance["parameters"] if is_trial else {}


def get_reference_arm(imputation: Imputation, group: Hashable) -> Hashable:
    """Return the reference arm of a reference-based imputation whose arms are `group`, or None."""
    options = get_trial_options(imputation)
    reference: Hashable = options["reference"] if options and options["group"] == group else None
    return reference


def _get_mice_options(imputation: Imputation) -> list[Mapping[str, Any]]:
    return [run["parameters"] for run in get_runs(imputation) if run["method"] == "mice"]


def get_methods(imputation: Imputation, label: Hashable) -> list[str]:
    """Return a column's method, or those that joined runs name for it."""
    if "methods" in imputation.details:
        names = [imputation.details["methods"].get(label)]
    else:
        method_options = [options.get("method") for options in _get_mice_options(imputation)]
        names = [
            option.get(str(label)) if isinstance(option, Mapping) else option
            for option in method_options
        ]
    return [name for name in names if isinstance(name, str)]


def _has_explicit_predictors(imputation: Imputation, label: Hashable) -> bool:
    """Return whether the user listed the predictors of `label`, rather than quickpred."""
    return any(
        isinstance(options.get(name), Mapping) and str(label) in options[name]
        for options in _get_mice_options(imputation)
        for name in ("formulas", "predictor_matrix")
    )


def _compute_correlation(imputation: Imputation, *positions: int) -> float:
    """Return the absolute correlation of two columns' observed codes, as quickpred computes it."""
    data, schema = imputation.data, imputation.schema
    if not schema.keys() >= set(positions):
        return 0
    pair = pd.DataFrame({p: encode_like(data.iloc[:, p], schema[p]) for p in positions})
    return float(np.nan_to_num(abs(pair.corr().to_numpy()[0, 1])))
