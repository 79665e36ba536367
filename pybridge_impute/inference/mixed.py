"""Variance components and degrees of freedom of mixed models."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..data.arrays import Floats, Ints
from ..errors import ParameterError

# The variance of the error on the latent scale of a binary outcome.
LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}
# A term is cluster-level if the clusters explain this fraction of its variation.
_MIN_BETWEEN_FRACTION = 0.9


class RandomEffect(NamedTuple):
    """One term such as ``(1 + time | id)``: its clusters, its columns and their covariance."""

    group: str
    codes: Ints
    terms: list[str]
    design: Floats
    covariance: Floats


@dataclass(frozen=True, eq=False)
class Components:
    """The variance components of one fit.

    Attributes
    ----------
    covariances : list of tuple
        For each random effect, its group and the covariance matrix of its terms.
    by_group : Series
        The variance that each group adds to a row, on average over the rows (Johnson 2014).
    residual : float or None
        For a linear model.
    """

    covariances: list[tuple[str, pd.DataFrame]]
    by_group: pd.Series[float]
    residual: float | None

    @classmethod
    def from_effects(cls, effects: Sequence[RandomEffect], residual: float | None) -> Self:
        added = [((e.design @ e.covariance) * e.design).sum(axis=1).mean() for e in effects]
        return cls(
            [(e.group, pd.DataFrame(e.covariance, e.terms, e.terms)) for e in effects],
            pd.Series(added).groupby([e.group for e in effects], sort=False).sum(),
            residual,
        )


def pool_components(all_components: Sequence[Components]) -> pd.DataFrame:
    """Average the variances and covariances, and return them in lme4's layout."""
    rows = {}
    # lme4 sorts the effects by their number of clusters, which can differ between imputations.
    matrices = defaultdict[tuple[str, tuple[str, ...]], list[pd.DataFrame]](list)
    for components in all_components:
        for group, covariance in components.covariances:
            matrices[group, tuple(covariance.index)].append(covariance)
    for (group, terms), covariances in matrices.items():
        mean = np.mean(covariances, axis=0)
        deviations = np.sqrt(np.diag(mean))
        with np.errstate(invalid="ignore"):
            correlations = mean / np.outer(deviations, deviations)
        for j, term in enumerate(terms):
            earlier = {f"correlation with {terms[i]}": correlations[i, j] for i in range(j)}
            rows[group, term] = {"variance": mean[j, j], "std_dev": deviations[j]} | earlier
    if residuals := [fit.residual for fit in all_components if fit.residual is not None]:
        variance = np.mean(residuals)
        rows["Residual", ""] = {"variance": variance, "std_dev": np.sqrt(variance)}
    index = pd.MultiIndex.from_tuples(list(rows), names=["group", "term"])
    return pd.DataFrame(list(rows.values()), index)


def compute_between_within_df(
    design: Floats, effects: Iterable[tuple[Ints, Floats]], residual: float
) -> Floats:
    """Return each fixed term's degrees of freedom by the between-within rule.

    `effects` has the clusters and the columns of each random effect. The terms that are a random
    column times a property of the cluster are estimated from clusters, not rows, and so get the
    number of clusters less the number of such terms. The others get `residual`.
    """
    df = np.full(design.shape[1], float(residual))
    for clusters, columns in effects:
        codes = pd.factorize(clusters)[0]
        for column in columns.T:
            overall = _compute_residual_squares(design, column, np.zeros_like(codes))
            tolerance = 1e-12 * (design**2).sum(axis=0)
            between = (
                _compute_residual_squares(design, column, codes)
                <= (1 - _MIN_BETWEEN_FRACTION) * overall + tolerance
            )
            df[between] = np.minimum(df[between], codes.max() + 1 - between.sum())
    return df.clip(min=1)


def _compute_residual_squares(design: Floats, column: Floats, codes: Ints) -> Floats:
    """Return the residual sums of squares of `design` regressed on `column` within clusters."""
    sizes = np.bincount(codes, column**2)
    products = np.column_stack([np.bincount(codes, column * x) for x in design.T])
    slopes = products / np.where(sizes > 0, sizes, 1)[:, None]
    squares: Floats = ((design - column[:, None] * slopes[codes]) ** 2).sum(axis=0)
    return squares


def pool_icc(all_components: Sequence[Components], link: str | None) -> pd.Series[float]:
    """Return each group's mean fraction of the variance unexplained by the fixed terms."""
    fractions = []
    for components in all_components:
        residual = components.residual or LATENT_VARIANCES.get(str(link))
        if residual is None:
            raise ParameterError(
                "The ICC is for linear models, and for the links logit, probit and cloglog. "
                "Use variance_components()."
            )
        fractions.append(components.by_group / (components.by_group.sum() + residual))
    return pd.DataFrame(fractions).mean().rename("icc").rename_axis("group")
