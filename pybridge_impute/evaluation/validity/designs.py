"""The designs of the validity grid, and the synthetic tables that they generate."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

from ...common.checks import check_choice, check_count, check_number
from ...data.arrays import Floats, Mask
from ...errors import ParameterError
from ...native.regression import Fit, RiskSets, fit_cox, fit_linear, fit_logistic
from .distributions import DISTRIBUTIONS, Continuous, Discrete

PREDICTORS = ("continuous", "categorical", "uncentred", "derived", "wide")
ANALYSES = ("mean", "slope", "interaction", "logistic", "cox")
MECHANISMS = ("MCAR", "MAR")
MISSING_RATES = (0.1, 0.25, 0.4, 0.6)
ROW_COUNTS = (100, 300, 1000, 5000)

# The coefficients of the outcome, per standard deviation of x, of z1 and z2, and of x times z1.
_X_EFFECT, _Z_EFFECTS, _INTERACTION = 0.4, (0.4, 0.3), 0.25
_WEIBULL_SHAPE = 1.5
_EXTRA_COLUMN_COUNT = 40
_POPULATION_SIZE = 1_000_000


class Sample(NamedTuple):
    """A simulated table, and the complete data behind it.

    `z` holds an intercept and the standardized predictors, `x` the incomplete column's true values
    or codes, and `outcome` nothing, y, or the time and the event indicator.
    """

    table: pd.DataFrame
    z: Floats
    x: Floats
    outcome: tuple[Floats, ...]
    is_missing: Mask


@dataclass(frozen=True)
class Design:
    """One cell of the validity grid: a way to simulate a table with one incomplete column, ``x``.

    Parameters
    ----------
    column : {"normal", "skewed", "count", "binary", "nominal", "ordinal"}
        The distribution of ``x`` given the predictors ``z1`` and ``z2``.
    predictors : {"continuous", "categorical", "uncentred", "derived", "wide"}
        "derived" adds a function of ``x`` that is missing with it, and "wide" 40 noise columns.
    analysis : {"mean", "slope", "interaction", "logistic", "cox"}
        The estimand: the mean of ``x``, or its coefficient in a model of an outcome.
    mechanism : {"MCAR", "MAR"}
        Under MAR the log odds of a missing value rise by 1 per standard deviation of a sum of
        ``z1`` and the outcome (``z2`` if there is none).
    missing_rate : float
    row_count : int
    """

    column: str = "normal"
    predictors: str = "continuous"
    analysis: str = "slope"
    mechanism: str = "MAR"
    missing_rate: float = 0.4
    row_count: int = 300

    def __post_init__(self) -> None:
        check_choice("column", self.column, DISTRIBUTIONS)
        check_choice("predictors", self.predictors, PREDICTORS)
        check_choice("analysis", self.analysis, ANALYSES)
        check_choice("mechanism", self.mechanism, MECHANISMS)
        check_number("missing_rate", self.missing_rate, 0.01, 0.9)
        check_count("row_count", self.row_count, 50, _POPULATION_SIZE)

    @property
    def distribution(self) -> Continuous | Discrete:
        """The model of ``x`` given the predictors."""
        return DISTRIBUTIONS[self.column]

    @property
    def formula(self) -> str:
        """The analysis model, as ``analysis=`` takes it."""
        if self.analysis == "mean":
            return "x ~ 1"
        response = "Surv(time, event)" if self.analysis == "cox" else "y"
        return f"{response} ~ x {'*' if self.analysis == 'interaction' else '+'} z1 + z2"

    @property
    def true_value(self) -> float:
        """The estimand in the population."""
        if self.analysis == "mean":
            return _compute_population_mean(self.column, self.predictors)
        return _INTERACTION if self.analysis == "interaction" else _X_EFFECT

    def simulate(self, seed: int) -> Sample:
        """Draw a synthetic table."""
        rng = np.random.default_rng(abs(seed))
        z, columns = _draw_predictors(self.predictors, self.row_count, rng)
        x = self.distribution.draw_values(z, rng)[:, 0]
        outcome = self._draw_outcome(z, x, rng)
        is_missing = self._draw_mask(outcome[-1] if outcome else z[:, 2], z[:, 1], rng)
        columns["x"] = np.where(is_missing, np.nan, x)
        if labels := self.distribution.labels:
            codes = np.where(is_missing, -1, x).astype(np.intp)
            columns["x"] = pd.Categorical.from_codes(
                codes, pd.Index(labels), self.column == "ordinal"
            )
        if self.predictors == "derived":
            columns["derived"] = np.where(is_missing, np.nan, self._derive_column(x, z))
        if self.predictors == "wide":
            noise = 0.3 * z[:, 1] + rng.normal(size=(_EXTRA_COLUMN_COUNT, self.row_count))
            columns |= {f"w{number}": values for number, values in enumerate(noise, 1)}
        columns |= zip(("time", "event") if self.analysis == "cox" else "y", outcome, strict=False)
        return Sample(pd.DataFrame(columns), z, x, outcome, is_missing)

    def build_regressors(self, z: Floats, x: Floats) -> Floats:
        """Return the analysis model's design matrix. The estimand's regressor comes last.

        `x` has a value for each row of `z`, or a further axis of candidate values.
        """
        encoded = self.distribution.encode_values(x)
        z = np.broadcast_to(z if x.ndim == 1 else z[:, None], (*x.shape, z.shape[1]))
        blocks = [z[..., 1:] if self.analysis == "cox" else z, encoded]
        if self.analysis == "interaction":
            blocks.append(encoded * z[..., 1:2])
        return np.concatenate(blocks, axis=-1)

    def fit_analysis(self, sample: Sample, x: Floats) -> Fit:
        """Fit the analysis model with `x` as the column's values. The estimand comes last."""
        if self.analysis == "mean":
            return fit_linear(sample.z[:, :1], _select_mean_variable(self.distribution, x))
        regressors = self.build_regressors(sample.z, x)
        if self.analysis == "cox":
            return fit_cox(regressors, RiskSets(*sample.outcome))
        fit = fit_logistic if self.analysis == "logistic" else fit_linear
        return fit(regressors, *sample.outcome)

    def _draw_outcome(self, z: Floats, x: Floats, rng: np.random.Generator) -> tuple[Floats, ...]:
        if self.analysis == "mean":
            return ()
        slope = _X_EFFECT + _INTERACTION * z[:, 1] * (self.analysis == "interaction")
        link = slope * self.distribution.encode_values(x).sum(axis=1) + z[:, 1:] @ _Z_EFFECTS
        if self.analysis == "logistic":
            return ((rng.random(len(x)) < expit(link - 0.4)).astype(float),)
        if self.analysis == "cox":
            event_time = rng.exponential(np.exp(-link)) ** (1 / _WEIBULL_SHAPE)
            censoring_time = rng.uniform(0, 2, len(x))
            is_event = event_time <= censoring_time
            return np.minimum(event_time, censoring_time), is_event.astype(float)
        return (link + rng.normal(size=len(x)),)

    def _draw_mask(self, first: Floats, second: Floats, rng: np.random.Generator) -> Mask:
        score = first / first.std() + second
        score = (score - score.mean()) / score.std() * (self.mechanism == "MAR")
        intercept = brentq(lambda a: expit(a + score).mean() - self.missing_rate, -20, 20)
        is_missing: Mask = rng.random(len(score)) < expit(intercept + score)
        return is_missing

    def _derive_column(self, x: Floats, z: Floats) -> Floats:
        """Return a sum, a logarithm, a dichotomy or an indicator, by the kind of column."""
        if self.column == "normal":
            return x + z[:, 2]
        if self.column == "skewed":
            return np.log(x)
        threshold = 3 if self.column == "count" else len(self.distribution.labels) - 1
        return (x >= threshold).astype(float)


def list_designs(**levels: Any) -> list[Design]:
    """Return the 150 designs of the validity grid, or those with the given levels.

    Every column meets every kind of predictors and every analysis, and every pair of levels of any
    two factors occurs.

    Parameters
    ----------
    **levels
        For a parameter of `Design`, the value or list of values to keep.

    Returns
    -------
    list of Design

    Examples
    --------
    >>> len(list_designs(column=["normal", "count"], analysis="slope"))
    10
    """
    designs = [
        Design(
            column,
            predictors,
            analysis,
            MECHANISMS[(i + j + k + (i + 2 * j) // 4) % 2],
            MISSING_RATES[(i + j + k) % 4],
            ROW_COUNTS[(i + 2 * j + 3 * k + k // 2 + i // 2) % 4],
        )
        for (i, column), (j, predictors), (k, analysis) in product(
            *map(enumerate, (DISTRIBUTIONS, PREDICTORS, ANALYSES))
        )
    ]
    for factor, selection in levels.items():
        check_choice("factor", factor, vars(Design()))
        selected = selection if isinstance(selection, list | tuple) else [selection]
        known = list(dict.fromkeys(getattr(design, factor) for design in list_designs()))
        if unknown := [level for level in selected if level not in known]:
            raise ParameterError(f"{factor} must be among {known}; got {unknown[0]!r}.")
        designs = [design for design in designs if getattr(design, factor) in selected]
    return designs


def _draw_predictors(
    kind: str, row_count: int, rng: np.random.Generator
) -> tuple[Floats, dict[str, Any]]:
    """Return the intercept and two standardized predictors, and the table's columns for them."""
    z1, z2 = rng.normal(size=(2, row_count))
    z2 = 0.3 * z1 + 0.95 * z2
    columns: dict[str, Any] = {"z1": z1, "z2": z2}
    if kind == "categorical":
        arm, site = (z1 > 0).astype(np.intp), np.digitize(z2, (-0.43, 0.43))
        z1, z2 = 2.0 * arm - 1, 1.2 * (site - 1)
        columns["z1"] = pd.Categorical.from_codes(arm, pd.Index(["control", "treated"]))
        columns["z2"] = pd.Categorical.from_codes(site, pd.Index(["a", "b", "c"]))
    elif kind == "uncentred":
        columns = {"z1": np.rint(2010 + 5 * z1), "z2": 50_000 + 10_000 * z2}
        z1 = (columns["z1"] - 2010) / 5
    return np.column_stack([np.ones(row_count), z1, z2]), columns


def _select_mean_variable(distribution: Continuous | Discrete, x: Floats) -> Floats:
    """Return `x`, or for categories the indicator of the last one."""
    return (x == len(distribution.labels) - 1) * 1.0 if distribution.labels else x


@cache
def _compute_population_mean(column: str, predictors: str) -> float:
    """Integrate by simulation. The error is 7% of the standard error at 5,000 rows."""
    rng, distribution = np.random.default_rng(0), DISTRIBUTIONS[column]
    samples = (_draw_predictors(predictors, _POPULATION_SIZE // 20, rng)[0] for _ in range(20))
    values = np.concatenate([distribution.draw_values(z, rng) for z in samples])
    return float(_select_mean_variable(distribution, values).mean())
