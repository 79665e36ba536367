"""The estimates of one fitted model, and the checks that a set of them can be pooled."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..common.formatting import format_list
from ..common.notes import Notes
from ..data.arrays import Floats
from ..errors import DataError
from .mixed import Components

# An estimate is diverging if one more Newton step would move the linear predictor this far.
MAX_DRIFT = 0.1
_MIN_RELIABLE_CLUSTER_COUNT = 20
SURVIVAL_RATIOS = ("hazard_ratio", "subdistribution_hazard_ratio", "time_ratio")


class BinaryOutcome(NamedTuple):
    """A binary outcome, the category whose probability is modelled, and the other category."""

    outcome: str
    category: str
    other: str


@dataclass(frozen=True, eq=False)
class Estimates:
    """The coefficients, variances and metadata of one model on one completed table.

    Attributes
    ----------
    covariance : ndarray or None
        A matrix, or only the variances, or None if the model gave neither.
    dfcom : float
        The degrees of freedom that the model has on complete data.
    term_dfcom : ndarray or None
        Those of each term, in a mixed model.
    clusters : int or None
        The cluster count, if the standard errors are cluster-robust.
    link, ratio : str or None
        The link function, and what an exponentiated coefficient is, where these are known.
    r_squared : tuple of float or None
        Unadjusted and adjusted, for a linear model.
    outcomes, columns : tuple
        The names of the outcome's columns, and the set of those in each term, where known.
    ancillary : tuple
        The terms that are not effects of a predictor, such as thresholds and scales.
    aliased, infinite : tuple
        The terms that are collinear with others, and those with no finite estimate.
    is_bias_corrected : bool
        Whether a cluster-robust `covariance` has a small-sample correction.
    covariance_gradients : ndarray or None
        The derivatives of `covariance` by uncorrelated variance parameters of unit standard error,
        which give Satterthwaite's degrees of freedom for any contrast.
    """

    terms: tuple[Hashable, ...]
    values: Floats
    covariance: Floats | None = None
    dfcom: float = np.inf
    term_dfcom: Floats | None = None
    rows: int | None = None
    clusters: int | None = None
    link: str | None = None
    ratio: str | None = None
    r_squared: tuple[float, float] | None = None
    outcomes: tuple[Hashable, ...] = ()
    columns: tuple[frozenset[Hashable], ...] = ()
    event: BinaryOutcome | None = None
    ancillary: tuple[Hashable, ...] = ()
    components: Components | None = None
    aliased: tuple[Hashable, ...] = ()
    infinite: tuple[Hashable, ...] = ()
    converged: bool = True
    is_bias_corrected: bool = False
    covariance_gradients: Floats | None = None

    @property
    def variances(self) -> Floats:
        """The squared standard errors."""
        if self.covariance is None:
            raise DataError(
                "Rubin's rules need variances, but the analysis gave only estimates. Return a "
                "fitted model or (estimates, variances), or use bootstrap, which needs none."
            )
        return self.covariance if self.covariance.ndim == 1 else np.diag(self.covariance)

    def get_covariance(self, names: Sequence[Hashable]) -> Floats:
        """Return the covariance matrix of the terms `names`."""
        indices = [self.terms.index(term) for term in names]
        if len(indices) == 1:
            return self.variances[indices][None]
        if self.covariance is None or self.covariance.ndim == 1:
            raise DataError(
                "Several terms together need their covariance matrix, but the analysis gave only "
                "variances, as lifelines does for robust errors. Return (estimates, matrix), or "
                "use model='coxph' with cluster()."
            )
        return self.covariance[np.ix_(indices, indices)]


def get_ratio_name(family: str, link: str | None) -> str | None:
    """Return the name of an exponentiated coefficient, such as "odds_ratio", if it has one."""
    if link == "logit":
        return "odds_ratio"
    if link != "log":
        return None
    if "poisson" in family or "negative" in family:
        return "rate_ratio"
    return "risk_ratio" if "binomial" in family else "mean_ratio"


def note_common_basis(calls: Sequence[str], notes: Notes) -> bool:
    """Record that `calls` depend on imputed values, and return whether to use a common basis."""
    if notes.verbatim:
        problem = (
            f"The basis of {format_list(calls)} is computed from imputed values, so its "
            "coefficients mean different things in each imputation."
        )
        return notes.repair(problem, "", code="data_dependent_basis")
    notes.remark(
        f"The basis of {format_list(calls)} was taken once, from all imputations together.",
        code="data_dependent_basis",
    )
    return True


def validate_estimates(results: Sequence[Estimates], notes: Notes) -> list[Estimates]:
    """Validate `results` for pooling, and adjust their degrees of freedom for clusters."""
    _check_terms(results)
    _check_values(results, notes)
    first = results[0]
    if event := first.event:
        text = "The model is for {!r} being {!r} rather than {!r}.".format(*event)
        (notes.caution if event.category == "False" else notes.remark)(
            text, code="modelled_category", columns=[event.outcome]
        )
    if first.clusters is None and first.term_dfcom is None:
        return list(results)
    if first.is_bias_corrected:
        notes.remark(
            f"With {first.clusters} clusters, the robust variances have a small-sample correction.",
            code="few_clusters_corrected",
        )
    elif first.clusters is not None and first.clusters < _MIN_RELIABLE_CLUSTER_COUNT:
        notes.remark(
            f"Robust standard errors from only {first.clusters} clusters tend to be too small.",
            code="few_clusters",
        )
    if notes.verbatim:
        notes.repair(
            "mice counts degrees of freedom from rows or events, not from clusters.",
            "",
            code="cluster_degrees_of_freedom",
        )
        return [replace(result, term_dfcom=None) for result in results]
    return [
        replace(result, dfcom=float(max(min(result.dfcom, result.clusters - 1), 1)))
        if result.clusters
        else result
        for result in results
    ]


def _check_values(results: Sequence[Estimates], notes: Notes) -> None:
    for field_name, problem, remedy in (
        ("aliased", "is determined by the other terms, or constant", "Remove it from the model."),
        (
            "infinite",
            "separates the outcome, so that its estimate is infinite",
            "Merge rare categories, remove the term, or use a penalised model.",
        ),
    ):
        if terms := dict.fromkeys(
            term for result in results for term in getattr(result, field_name)
        ):
            count = sum(bool(getattr(result, field_name)) for result in results)
            notes.refuse(
                f"The term {format_list(terms)} "
                f"{problem}{_format_imputation_count(count, results)}.",
                remedy,
                code=f"{field_name}_term",
            )
    if count := sum(not result.converged for result in results):
        notes.refuse(
            f"The model did not converge{_format_imputation_count(count, results)}.",
            "Rescale or remove terms, or allow it more iterations.",
            code="model_not_converged",
        )
    for result in results:
        unusable = ~np.isfinite(result.values)
        if result.covariance is not None:
            unusable |= ~(np.isfinite(result.variances) & (result.variances >= 0))
        term_names = [result.terms[j] for j in np.flatnonzero(unusable)]
        if invalid_terms := [term for term in term_names if term not in result.aliased]:
            raise DataError(
                f"The estimate or variance of {format_list(invalid_terms)} is missing, infinite or "
                "impossible. A model needs more rows than terms, and no negative variance."
            )


def _check_terms(results: Sequence[Estimates]) -> None:
    terms = list(dict.fromkeys(term for result in results for term in result.terms))
    if not terms:
        raise DataError(
            "The model has no term to estimate. Add a predictor, or use pool_survival for "
            "Kaplan-Meier curves."
        )
    for result in results:
        if len(set(result.terms)) < len(result.terms):
            repeated = dict.fromkeys(term for term in result.terms if result.terms.count(term) > 1)
            raise DataError(f"Several terms are named {format_list(repeated)}. Rename the columns.")
    present = [set(result.terms) for result in results]
    if absent := [term for term in terms if not all(term in term_names for term_names in present)]:
        count = sum(absent[0] in term_names for term_names in present)
        raise DataError(
            f"The term {format_list(absent)} is not in every model: {absent[0]!r} is in {count} of "
            f"{len(results)}. Merge rare categories, pass fixed breaks to cut(), and do not "
            "select terms inside the analysis."
        )


def _format_imputation_count(count: int, results: Sequence[Estimates]) -> str:
    return f", in {count} of {len(results)} imputations" if len(results) > 1 else ""
