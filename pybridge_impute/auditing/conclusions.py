"""The verdict on each term of a model, from its estimates in the script and in the reruns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtri

from ..common.formatting import format_count
from ..inference import rules
from .records import RecordedModel

SEED_COUNT, REPAIRED_M, ALPHA = 20, 100, 0.05
# The seeds between two checks for undecided terms, and the new imputations that a verdict needs.
SEED_BATCH_SIZE, MIN_RERUN_M = 5, 5
# A conclusion depends on the seed if at least this fraction of the other seeds disagrees with it.
DISAGREEMENT_THRESHOLD = 0.2
# More reruns would not change a result that is this many standard deviations from the threshold.
_DECISIVE_DEVIATIONS = 3
_MAX_Z_SCORE = 6
HOLDS, CHANGES, NOT_CHECKED = "holds", "changes", "not checked"
_INTERCEPT_PATTERN = r"(?:.*\(Intercept\)|Intercept|.+\|.+|y>=.+|Log\(scale\))$"


@dataclass(eq=False)
class AuditedModel:
    """One model that was fitted to imputed data.

    Attributes
    ----------
    indices : list of int
        Its calls among those of `record`. If there are several, each used another completed table.
    script, seeds, repaired
        Its estimates in the script, with other seeds, and with the valid default.
    reason : str
        Why it could not be checked, or "".
    notes : list of str
        What the valid default corrected.
    has_all_reruns : bool
        Whether all `SEED_COUNT` rounds of reruns were made.
    """

    record: RecordedModel
    indices: list[int]
    script: pd.DataFrame
    seeds: list[pd.DataFrame] = field(default_factory=list)
    repaired: list[pd.DataFrame] = field(default_factory=list)
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    is_stacked: bool = False
    has_all_reruns: bool = False

    @property
    def m(self) -> int:
        """The number of imputations in the script's estimates."""
        return int(self.script["m"].max())

    @property
    def min_seed_count(self) -> int:
        """The number of reruns without which the model gets no verdict."""
        return math.ceil(MIN_RERUN_M / self.m)

    @property
    def repaired_m(self) -> int:
        return self.m * len(self.repaired)

    def build_table(self) -> pd.DataFrame:
        """Return a row for each term. `changes` names the reruns that change its conclusion.

        `is_undecided` marks the terms whose verdict could still depend on further reruns.
        """
        script = add_tests(self.script)
        table = script[["estimate", "std_error", "p_value"]].copy()
        names = ["seeds_low", "seeds_high", "seeds_disagree", "repaired", "repaired_std_error"]
        table[[*names, "repaired_p_value"]] = np.nan
        if self.reason:
            return table.assign(changes="", is_undecided=False).rename_axis("term")
        others = [add_tests(other.reindex(script.index)) for other in self.seeds]
        estimates = pd.concat([other["estimate"] for other in others], axis=1)
        table["seeds_low"], table["seeds_high"] = estimates.min(axis=1), estimates.max(axis=1)
        margins = pd.concat([_compute_margins(other, script) for other in others], axis=1)
        table["seeds_disagree"] = (margins < 0).mean(axis=1)
        pooled = combine_estimates(self.repaired).reindex(script.index)
        repaired = add_tests(pooled)
        table["repaired"] = repaired["estimate"]
        table["repaired_std_error"] = repaired["std_error"]
        table["repaired_p_value"] = repaired["p_value"]
        margin = _compute_margins(repaired, script)
        repaired_error = _estimate_margin_error(pooled, self.repaired_m)
        undecided_by = pd.DataFrame(
            {
                "seed": self._find_undecided_by_seeds(margins),
                "repairs": margin.abs().lt(_DECISIVE_DEVIATIONS * repaired_error)
                & (self.repaired_m < REPAIRED_M),
            }
        )
        undecided_by &= not self.has_all_reruns
        causes = ~undecided_by & pd.DataFrame(
            {"seed": table["seeds_disagree"] >= DISAGREEMENT_THRESHOLD, "repairs": margin < 0}
        )
        table["changes"] = [", ".join(causes.columns[row]) for row in causes.to_numpy()]
        table["is_undecided"] = undecided_by.any(axis=1) & ~causes.any(axis=1)
        return table.rename_axis("term")

    def _find_undecided_by_seeds(self, margins: pd.DataFrame) -> pd.Series[bool]:
        """Mark the terms for which the remaining seeds could plausibly decide the verdict."""
        seed_count = len(self.seeds)
        deviation = margins.std(axis=1)
        if seed_count < SEED_BATCH_SIZE:
            pooled = combine_estimates([self.script, *self.seeds])
            deviation = deviation.fillna(0).clip(lower=_estimate_margin_error(pooled, self.m))
        shortfall = DISAGREEMENT_THRESHOLD * SEED_COUNT - (margins < 0).sum(axis=1)
        is_close = margins.mean(axis=1) < _DECISIVE_DEVIATIONS * deviation
        return is_close & (shortfall > 0) & (shortfall <= SEED_COUNT - seed_count)

    @property
    def needs_reruns(self) -> bool:
        """Whether the verdict on any term is still undecided."""
        return bool(self.build_table()["is_undecided"].any())

    def build_verdicts(self) -> pd.DataFrame:
        """Return the rows of conclusions.csv, and whether each term `is_intercept`."""
        table = self.build_table()
        verdicts = pd.DataFrame(
            [self._decide_verdict(row) for _, row in table.iterrows()],
            columns=["verdict", "reason"],
        )
        return verdicts.assign(
            file=self.record.file,
            line=self.record.line,
            model=self.record.label,
            term=table.index,
            estimate=table["estimate"].to_numpy(),
            p_value=table["p_value"].to_numpy(),
            is_intercept=find_intercepts(table.index),
        )

    def _decide_verdict(self, row: pd.Series[float]) -> tuple[str, str]:
        if self.reason:
            return NOT_CHECKED, self.reason
        if np.isnan(row["p_value"]):
            return NOT_CHECKED, "The term has no p-value in the script."
        causes, parts = str(row["changes"]), []
        if "seed" in causes:
            seed_count = round(row["seeds_disagree"] * len(self.seeds))
            parts.append(f"{seed_count} of {len(self.seeds)} other seeds disagree")
        if "repairs" in causes:
            parts.append(
                f"the rerun with {self.repaired_m} imputations gives {row['repaired']:.3g} "
                f"({format_p_value(row['repaired_p_value'])})"
            )
        if parts:
            text = ", and ".join(parts)
            return CHANGES, f"{text[0].upper()}{text[1:]}."
        if row["is_undecided"]:
            return NOT_CHECKED, (
                f"With {format_count(len(self.seeds), 'other seed')}, the Monte Carlo error is too "
                "large for a verdict. A larger `budget` (--budget) or `timeout` (--timeout) allows "
                "more."
            )
        if np.isnan(row["repaired_p_value"]):
            return NOT_CHECKED, "The term has no p-value in the reruns."
        return HOLDS, ""


def find_intercepts(terms: pd.Index[str]) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
    """Mark the intercepts and thresholds. A model's only term is never marked."""
    return np.asarray(terms.str.match(_INTERCEPT_PATTERN) & (len(terms) > 1), bool)


def format_p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def add_tests(table: pd.DataFrame) -> pd.DataFrame:
    """Return the standard errors and p-values of a table of estimates."""
    with np.errstate(invalid="ignore"):
        tests = rules.add_intervals(table.assign(t=table["variance"]), 1 - ALPHA)
    return tests.set_axis(table.index)


def _compute_margins(other: pd.DataFrame, script: pd.DataFrame) -> pd.Series[float]:
    """Return by how much each z-score in `other` keeps the script's conclusion, or else misses it.

    The margin is negative for a term that is significant in only one table, or in both with
    opposite signs.
    """
    z = np.sign(other["estimate"]) * np.minimum(-ndtri(other["p_value"] / 2), _MAX_Z_SCORE)
    threshold = -ndtri(ALPHA / 2)
    margins: pd.Series[float] = (np.sign(script["estimate"]) * z - threshold).where(
        script["p_value"] < ALPHA, threshold - z.abs()
    )
    return margins.where(script["p_value"].notna())


def _estimate_margin_error(pooled: pd.DataFrame, m: int) -> pd.Series[float]:
    """Return the Monte Carlo error of a z-score at the threshold, with `m` imputations.

    Its parts are the errors of the estimate and of its standard error (von Hippel 2020), at the
    upper 90% limit of the between-imputation variance in `pooled`.
    """
    df = pooled["m"] - 1
    between = pooled["lambda"] * df / chdtri(df, 0.9)
    fraction = between / (between + 1 - pooled["lambda"])
    variance = fraction / (m + 1) + (ndtri(ALPHA / 2) * fraction) ** 2 / (2 * (m - 1))
    return variance**0.5  # type: ignore[no-any-return]


def combine_estimates(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Apply Rubin's rules to all the imputations of tables that each pool ``m`` of them.

    A table's ``lambda`` gives its within and between variances, and ``df`` its complete-data part.
    """
    first = tables[0]
    if len(tables) == 1:
        return first
    estimates, variances, dfs, fractions = (
        np.array([table[name].reindex(first.index) for table in tables])
        for name in ("estimate", "variance", "df", "lambda")
    )
    m = first["m"].max()
    fractions, total_m = np.nan_to_num(fractions), m * len(tables)
    within = ((1 - fractions) * variances).mean(axis=0)
    sum_of_squares = ((m - 1) * fractions * variances / (1 + 1 / m)).sum(axis=0)
    sum_of_squares += m * len(tables) * estimates.var(axis=0)
    between = (1 + 1 / total_m) * sum_of_squares / (total_m - 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        fraction = between / (within + between)
        # The observed-data degrees of freedom are proportional to 1 - lambda.
        inverse_dfs = (1 / dfs - fractions**2 / max(m - 1, 1)).clip(0) * (1 - fractions)
        df = 1 / (fraction**2 / (total_m - 1) + inverse_dfs.mean(axis=0) / (1 - fraction))
    columns = {"variance": within + between, "df": df, "lambda": fraction, "m": total_m}
    return pd.DataFrame({"estimate": estimates.mean(axis=0)} | columns, first.index)


def has_same_estimates(a: pd.DataFrame, b: pd.DataFrame) -> bool:
    """Return whether two tables have the same terms, and estimates within a fitter's tolerance."""
    tolerance = 1e-6 * np.sqrt(a["variance"].abs().fillna(0).to_numpy())
    return a.index.equals(b.index) and bool(
        np.isclose(a["estimate"], b["estimate"], 1e-9, tolerance, equal_nan=True).all()
    )
