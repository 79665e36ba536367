"""The rows and imputer that `bootstrap` and `validate` resample, and their methods paragraph."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from ...common.checks import check_count
from ...common.formatting import format_list
from ...common.notes import Notes
from ...core.estimator import Imputer
from ...core.result import Imputation
from ...data.arrays import Ints, Mask
from ...errors import DataError, ParameterError
from ...inference.fits import Fits
from ..pipeline import get_seed_parameters
from ..runner.run import Run
from ..screening import Rows, ScreenedImputer

MIN_RESAMPLES, MAX_RESAMPLES = 10, 100_000
_ALWAYS_REPORTED_OPTIONS = ("k", "num_fun", "cat_fun", "maxit")


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows to resample and their imputer. `row_mask` is their mask in the input table."""

    rows: Rows
    method: ScreenedImputer
    row_mask: Mask

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, imputer: Imputer, outcomes: Sequence[int], notes: Notes
    ) -> Self:
        """Validate the complete table, and drop the rows in which an outcome is missing."""
        if not frame.columns.is_unique:
            duplicates = frame.columns[frame.columns.duplicated()]
            raise DataError(f"Several columns are named {format_list(duplicates)}. Rename them.")
        if imputer.parameters().get("where") is not None:
            raise ParameterError(
                "where refers to row positions, which resampling changes. Use not_applicable."
            )
        kept = frame.iloc[:, list(outcomes)].notna().all(axis=1).to_numpy()
        if excluded_count := int((~kept).sum()):
            notes.remark(
                f"{excluded_count:,} of {len(kept):,} rows have no "
                f"{format_list(frame.columns[outcomes])} and were left out, as this outcome is "
                "never imputed.",
                code="missing_outcome",
                columns=frame.columns[outcomes],
            )
        if kept.sum() < 2:
            raise DataError(
                f"Only {kept.sum()} rows can be analysed, too few to resample; at least 2 are "
                "needed."
            )
        rows = Rows.from_frame(frame, imputer.not_applicable).take(np.flatnonzero(kept))
        return cls(
            rows, ScreenedImputer.from_frame(frame, clear_estimator_seeds(imputer), notes), kept
        )

    def __len__(self) -> int:
        return len(self.rows.frame)

    def draw_indices(self, seed: int) -> Ints:
        """Return the row indices of one resample, sorted because some methods use row order."""
        # Spawn a child generator, because the imputer may draw from the generator of `seed`.
        (generator,) = np.random.default_rng(seed).spawn(1)
        return np.sort(generator.integers(len(self), size=len(self))).astype(np.intp)


def clear_estimator_seeds(imputer: Imputer) -> Imputer:
    """Clear a wrapped estimator's seeds, which would give the same draws in every run."""
    estimator = imputer.parameters().get("estimator")
    if estimator is None or all(seed is None for seed in get_seed_parameters(estimator).values()):
        return imputer
    unseeded_estimator = clone(estimator).set_params(
        **dict.fromkeys(get_seed_parameters(estimator))
    )
    return imputer.with_parameters(estimator=unseeded_estimator)


def check_resamples(resamples: int) -> None:
    check_count("resamples", resamples, MIN_RESAMPLES, MAX_RESAMPLES)


def check_independent_rows(fits: Fits) -> None:
    """Raise ParameterError if the model treats rows as dependent, so they cannot be resampled."""
    first_fit = fits.results[0]
    if first_fit.clusters or first_fit.term_dfcom is not None:
        raise ParameterError(
            "The model has clusters or random effects, but resampling takes the rows as "
            "independent and would give wrong intervals. Use with_ and pool, without resampling."
        )


def describe_imputer(imputer: Imputer, imputation: Imputation) -> str:
    """Return a method's name, options and software versions, for a methods paragraph."""
    record, methods = imputation.provenance, dict(imputation.details.get("methods", {}))
    omitted_fields = {field.name for field in fields(Imputer)} - {"by"} | {"engine", "timeout", "m"}
    method_phrases = [
        f"{method} for {join_labels(label for label in methods if methods[label] == method)}"
        for method in dict.fromkeys(filter(None, methods.values()))
    ]
    options = [
        f"{field.name}={' '.join(str(record['parameters'][field.name]).split())}"
        for field in fields(imputer)
        if field.name not in omitted_fields
        and not (methods and field.name == "method")
        and (
            field.name in _ALWAYS_REPORTED_OPTIONS
            or _is_non_default(getattr(imputer, field.name), field)
        )
    ]
    versions = list(record["versions"].items())
    r_versions = (
        versions[[name for name, _ in versions].index("R") :] if record["engine"] == "r" else []
    )
    software = ", ".join(f"{name} {version}" for name, version in r_versions) or "in Python"
    details = "; ".join(filter(None, [*method_phrases, ", ".join(options), software]))
    return f"the {record['method']} method ({details})"


def _is_non_default(value: object, field: Any) -> bool:
    return type(value) is not type(field.default) or bool(value != field.default)


def describe_rows(sample: Sample) -> str:
    """Return the numbers of analysed and excluded rows, for a methods paragraph."""
    text = f"{len(sample):,} rows"
    if excluded_count := len(sample.row_mask) - len(sample):
        text += f" ({excluded_count:,} more had no outcome and were excluded)"
    return text


def describe_run(
    sample: Sample, imputation: Imputation, run: Run, record: Mapping[str, Any]
) -> str:
    """Return the methods sentences on exclusions, corrections, failures and the seed."""
    sentences: list[str] = [note for note in imputation.notes if note.correction]
    labels = imputation.data.columns
    if excluded := [label for j, label in enumerate(labels) if imputation.is_excluded(j)]:
        sentences.append(
            f"The imputation did not use {join_labels(excluded)} to predict other variables."
        )
    if inapplicable_labels := [
        sample.method.labels[position] for position in sample.rows.inapplicable
    ]:
        sentences.append(
            f"Cells of {join_labels(inapplicable_labels)} that do not apply were not imputed."
        )
    if run.failures:
        sentences.append(f"{len(run.failures):,} of the resamples failed and were left out.")
    version = record["versions"]["pybridge_impute"]
    sentences.append(f"The analysis used pybridge_impute {version} with seed {record['seed']}.")
    return " ".join(sentences)


def join_labels(labels: Iterable[Hashable]) -> str:
    """Join labels as "a, b and c"."""
    *leading, last = [str(label) for label in labels] or ["nothing"]
    return f"{', '.join(leading)} and {last}" if leading else last
