"""The encoding of a mixed table for a normal model, and the filling of rows from that model."""

from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from ...common.formatting import format_count
from ...core.task import Job
from ...data.arrays import Floats, Ints, Keys, Mask
from ...data.dummies import Dummies
from ...data.scaling import Scaler
from ...errors import LimitError
from ...native.row_random import draw_row_uniforms
from .model import Normal, estimate_iteration_count, estimate_seconds_from_counts

MAX_COLUMNS = 1000


@dataclass(frozen=True, eq=False)
class Encoding:
    """Standardised numbers, and a dummy for each category.

    Attributes
    ----------
    kept : ndarray of bool
        Which of the encoded columns the model has. Constant columns and each column's most common
        category carry no information, and are left out.
    """

    scaler: Scaler
    dummies: Dummies
    kept: Mask

    @classmethod
    def from_job(cls, job: Job) -> Self:
        scaler, dummies = Scaler.from_table(job.table), Dummies.from_table(job.table)
        kept = np.ones(len(dummies.codes), dtype=bool)
        kept[[block.start for block in dummies.blocks]] = scaler.varies
        encoding = cls(scaler, dummies, kept)
        if kept.sum() > MAX_COLUMNS:
            raise _build_width_error(job, encoding.source)
        return encoding

    @property
    def source(self) -> Ints:
        """For each of the model's columns, the table's column that it came from."""
        return self.dummies.source[self.kept]

    def encode(self, rows: Floats) -> Floats:
        expanded = self.dummies.encode(self.scaler.apply(rows))
        return np.ascontiguousarray(expanded[:, self.kept])

    def decode(self, encoded: Floats) -> Floats:
        """Decode rows, choosing the most probable category where the dummies are fractional."""
        expanded = np.zeros((len(encoded), len(self.kept)))
        expanded[:, self.kept] = encoded
        for block in self.dummies.blocks:
            if not np.isnan(self.dummies.codes[block.start]):
                expanded[:, block.start] = 1 - sum(expanded[:, block].T)
        return self.scaler.restore(self.dummies.decode(expanded))

    def to_state(self) -> dict[str, Any]:
        return {
            "scaler": self.scaler.get_state(),
            "dummies": self.dummies.get_state(),
            "kept": self.kept,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(Scaler(**state["scaler"]), Dummies(**state["dummies"]), state["kept"])


def _build_width_error(job: Job, source: Ints) -> LimitError:
    """Return the error for a model whose columns come from the table's columns `source`."""
    widths = np.bincount(source, minlength=len(job.table.columns))
    missing_counts = (job.table.missing @ widths).astype(float)
    seconds = estimate_seconds_from_counts(missing_counts, len(source))
    seconds *= estimate_iteration_count(len(job.table), len(source), accelerate=True)
    dummies = f" including dummies, most from {job.names([int(widths.argmax())])}"
    return LimitError(
        f"The table has {len(source):,} columns{dummies if widths.max() > 1 else ''}; the limit "
        f"for a normal model is {MAX_COLUMNS:,}. EM alone would take roughly "
        f"{format_count(ceil(seconds / 60), 'minute')} of processor time or more. Drop some "
        "columns, or use 'mice'."
    )


@dataclass(frozen=True, eq=False)
class NormalRowModel:
    """Fills missing values with conditional means and the most probable category, or with draws.

    Attributes
    ----------
    draws : bool
        Whether to draw from the conditional distribution.
    training_row_count : int, optional
        The training row count, used to make the draws' residual variances unbiased as in least
        squares.
    """

    encoding: Encoding
    normal: Normal
    draws: bool
    training_row_count: int | None = None

    def fill(self, rows: Floats, keys: Keys) -> Floats:
        encoded = self.encoding.encode(rows)
        if not self.draws:
            return self.encoding.decode(self.normal.filled(encoded))
        self._draw_categories(encoded, keys)
        missing, noise = np.isnan(encoded), np.zeros(encoded.shape)
        for j in range(encoded.shape[1]):
            noise[missing[:, j], j] = ndtri(draw_row_uniforms(keys[missing[:, j]], j))
        if self.training_row_count is not None:
            df = self.training_row_count - 1 - (~missing).sum(axis=1, keepdims=True)
            noise *= np.sqrt(self.training_row_count / np.maximum(df, 1))
        return self.encoding.decode(self.normal.filled(encoded, noise[missing]))

    def _draw_categories(self, encoded: Floats, keys: Keys) -> None:
        """Draw each category in place, with its dummies' conditional means as probabilities.

        Rounding a normal draw would distort the frequencies of rare categories.
        """
        source = self.encoding.source
        for j in np.unique(source[~self.encoding.scaler.varies[source]]):
            dummies = np.flatnonzero(source == j)
            if (missing := np.isnan(encoded[:, dummies[0]])).any():
                means = self.normal.filled(encoded[missing])[:, dummies]
                cumulative = np.column_stack([means, 1 - sum(means.T)]).clip(0).cumsum(axis=1)
                threshold = draw_row_uniforms(keys[missing], int(dummies[0])) * cumulative[:, -1]
                drawn = (cumulative < threshold[:, np.newaxis]).sum(axis=1, keepdims=True)
                encoded[np.ix_(missing, dummies)] = drawn == np.arange(len(dummies))

    def to_state(self) -> dict[str, Any]:
        return {
            "coding": self.encoding.to_state(),
            "mean": self.normal.mean,
            "covariance": self.normal.covariance,
            "draws": self.draws,
            "fitted_on": self.training_row_count,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        # Copies, as the compiled code takes no read-only memory map.
        normal = Normal(np.array(state["mean"]), np.array(state["covariance"]))
        return cls(Encoding.from_state(state["coding"]), normal, state["draws"], state["fitted_on"])
