"""Extract estimates from arrays, and from statsmodels or lifelines fits by duck typing."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...data.arrays import Floats
from ...data.containers import to_numpy_dtypes
from ...errors import DataError, ParameterError
from ..estimates import MAX_DRIFT, BinaryOutcome, Estimates, get_ratio_name
from ..mixed import compute_between_within_df
from ..terms import get_term_columns

# Family and link of the statsmodels classes that have no `family`.
_FAMILY_AND_LINK_BY_CLASS = frozendict(
    {
        "Logit": ("binomial", "logit"),
        "MNLogit": ("multinomial", "logit"),
        "ConditionalLogit": ("conditional", "logit"),
        "Probit": ("binomial", "probit"),
        "Poisson": ("poisson", "log"),
        "NegativeBinomial": ("negativebinomial", "log"),
        "NegativeBinomialP": ("negativebinomial", "log"),
        "GeneralizedPoisson": ("poisson", "log"),
        "OLS": ("gaussian", "identity"),
        "WLS": ("gaussian", "identity"),
        "GLS": ("gaussian", "identity"),
    }
)
_R_LINK_NAMES = frozendict(inversepower="inverse", inversesquared="1/mu^2")


def read_fit(fit: Any) -> Estimates:
    """Convert a fitted model, (estimates, variances), or estimates alone to `Estimates`."""
    if isinstance(fit, tuple) and len(fit) == 2:
        return _build_estimates(*fit)
    if hasattr(fit, "variance_matrix_"):
        return _read_lifelines_fit(fit)
    if hasattr(fit, "cov_params"):
        return _read_statsmodels_fit(fit)
    if isinstance(fit, pd.Series | Mapping | np.ndarray | list | float | int | np.number):
        return _build_estimates(fit, None)
    if hasattr(fit, "params"):  # A penalised fit has no variances, but can be bootstrapped.
        return _build_estimates(fit.params, None)
    raise ParameterError(
        f"An analysis cannot be a {type(fit).__name__}. Return a fitted statsmodels or lifelines "
        "model, or the pair (estimates, variances)."
    )


def check_event_codes(fit: Any, table: pd.DataFrame, whole_table: pd.DataFrame) -> None:
    """Refuse a survival model that took censored rows for events, as with codes 1 and 2.

    `table` has the model's rows. Its codes are read from `whole_table`, as a subset may lack one.
    """
    name = getattr(fit, "event_col", None)
    if name is not None and name in getattr(table, "columns", ()):
        all_events = len(fit.event_observed) == len(table) and np.all(fit.event_observed)
        codes = sorted(whole_table[name].dropna().unique().tolist())
        is_miscoded = all_events and len(codes) > 1 and (table[name] == codes[0]).any()
    elif type(getattr(fit, "model", None)).__name__ == "PHReg":
        name, codes = "status", np.unique(fit.model.status).tolist()
        is_miscoded = not set(codes) <= {0, 1}
    else:
        return
    if is_miscoded:
        raise DataError(
            f"{name!r} has the codes {format_list(codes)}, but this model needs 1 for an event and "
            f"0 for censoring. Pass a column such as table[{name!r}] == {codes[-1]!r}."
        )


def predict_linear(fit: Any, new: pd.DataFrame) -> tuple[Floats, Floats]:
    """Return a statsmodels fit's linear predictor for new rows, and its variance."""
    if not hasattr(fit, "get_prediction"):
        raise ParameterError(f"A {type(fit).__name__} gives no predictions with standard errors.")
    if any(getattr(fit.model, name, None) is not None for name in ("offset", "exposure")):
        raise ParameterError(
            "predict cannot know the new rows' offset or exposure. Use model='glm' with offset() "
            "in the formula, or have with_'s function return (predictions, variances)."
        )
    new = to_numpy_dtypes(new)
    if getattr(fit.model, "formula", None) is None and isinstance(fit.params, pd.Series):
        new = _select_design_columns(new, list(fit.params.index))
    if hasattr(fit, "rsquared"):
        prediction = fit.get_prediction(new)
        mean, error = prediction.predicted_mean, prediction.se_mean
    else:
        prediction = fit.get_prediction(new, which="linear")
        mean, error = prediction.predicted, prediction.se
    if len(mean) != len(new):
        raise DataError("The new rows have missing values in the model's columns. Fill them first.")
    return np.asarray(mean, dtype=float), np.asarray(error, dtype=float) ** 2


def _select_design_columns(new: pd.DataFrame, terms: list[Hashable]) -> pd.DataFrame:
    """Select the columns `terms` by name. Without a formula, statsmodels matches by position."""
    new = new if "const" in new else new.assign(const=1.0)
    if absent := [term for term in terms if term not in new]:
        raise DataError(
            f"The new rows lack {format_list(absent)}. Include every column of the model."
        )
    return new[terms].astype(float)


def _build_estimates(estimates: Any, variances: Any, **metadata: Any) -> Estimates:
    named = isinstance(estimates, pd.Series | Mapping)
    values = _to_floats(list(estimates.values()) if isinstance(estimates, Mapping) else estimates)
    terms = tuple(estimates.keys()) if named else tuple(range(len(values)))
    if named and isinstance(variances, pd.Series | pd.DataFrame | Mapping):
        variances = _align_variances(variances, terms)
    covariance = None if variances is None else _to_floats(variances)
    k = len(terms)
    if values.ndim > 1 or (covariance is not None and covariance.shape not in ((k,), (k, k))):
        raise DataError(
            "An analysis gives a vector of estimates, with a variance for each or their "
            f"covariance matrix, not shapes {values.shape} and {np.shape(variances)}."
        )
    return Estimates(terms, values, covariance, **metadata)


def _align_variances(variances: Any, terms: tuple[Hashable, ...]) -> Any:
    labelled = pd.Series(variances) if isinstance(variances, Mapping) else variances
    if tuple(labelled.index) == terms:
        return labelled
    if set(labelled.index) != set(terms):
        raise DataError(
            "The variances and the estimates have different names. Use the same term names in both."
        )
    ordered = labelled.reindex(terms)
    return ordered.reindex(columns=terms) if isinstance(ordered, pd.DataFrame) else ordered


def _to_floats(values: Any) -> Floats:
    try:
        return np.atleast_1d(np.asarray(values, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise DataError(f"Estimates and variances must be numbers: {error}.") from None


def _read_lifelines_fit(fit: Any) -> Estimates:
    names = [": ".join(map(str, n)) if isinstance(n, tuple) else n for n in fit.params_.index]
    is_cox = type(fit).__name__.startswith(("Cox", "SemiParametricPH"))
    # The variance matrix is the model-based one even when the errors are robust.
    errors, covariance = _to_floats(fit.standard_errors_), _to_floats(fit.variance_matrix_)
    robust = not np.allclose(errors**2, np.diag(covariance), rtol=1e-9, atol=0)
    events = np.sum(fit.event_observed)
    outcomes = [getattr(fit, name, None) for name in ("duration_col", "event_col")]
    clusters = getattr(fit, "_clusters", None) if getattr(fit, "cluster_col", None) else None
    return _build_estimates(
        pd.Series(_to_floats(fit.params_), names),
        errors**2 if robust else covariance,
        dfcom=float(max((events if is_cox else len(fit.event_observed)) - len(names), 1)),
        rows=len(fit.event_observed),
        clusters=None if clusters is None else len(set(clusters)),
        outcomes=tuple(name for name in outcomes if name is not None),
        columns=tuple(map(get_term_columns, names)),
        ratio="hazard_ratio" if is_cox else None,
        infinite=tuple(names[j] for j in _find_separated_terms(fit, covariance, events))
        if is_cox
        else (),
    )


def _find_separated_terms(fit: Any, covariance: Floats, events: float) -> list[int]:
    """Return the indices of a lifelines Cox model's terms along which the likelihood is flat.

    At a finite maximum, each event contributes information of about the column's variance.
    """
    spread = _to_floats(getattr(fit, "_norm_std", ()))
    if len(spread) != len(covariance):
        return []
    information = np.diag(np.linalg.pinv(covariance * np.outer(spread, spread), hermitian=True))
    return [int(j) for j in np.flatnonzero(information < 1e-5 * events)]


def _read_statsmodels_fit(fit: Any) -> Estimates:
    model, kind = fit.model, type(fit.model).__name__
    family, link = _get_family_and_link(model)
    design = np.asarray(model.exog, dtype=np.float64)
    # The terms of a model for excess zeros come first.
    start = design.shape[1] if kind == "HurdleCountModel" else getattr(model, "k_inflate", 0)
    columns = list(model.exog_names)[start : start + design.shape[1]]
    estimates, covariance = _get_coefficients(fit), _to_floats(fit.cov_params())
    # Variance components and dispersions are too skewed for Rubin's rules, and are no ratios.
    if np.ndim(fit.params) == 1 and (family or hasattr(fit, "fe_params")):
        k = len(columns)
        estimates, covariance = estimates.iloc[:k], covariance[:k, :k]
    is_cox = kind == "PHReg"
    can_separate = is_cox or (family in ("binomial", "poisson") and "GEE" not in kind)
    infinite = _find_divergent_columns(fit, design) if can_separate else []
    effects = [
        name
        for name, values in zip(columns, design.T, strict=True)
        if np.ptp(values) > 0 and not (kind == "OrdinalGEE" and str(name).startswith("I(y>"))
    ]
    dfcom = float(max(_get_dfcom(fit), 1))
    return _build_estimates(
        estimates,
        covariance,
        dfcom=dfcom,
        term_dfcom=_compute_mixed_dfcom(model, dfcom) if kind == "MixedLM" else None,
        rows=len(getattr(model, "endog_orig", design)),
        clusters=len(set(model.groups)) if is_cox and model.groups is not None else None,
        outcomes=_get_outcomes(model),
        columns=tuple(map(get_term_columns, estimates.index)),
        event=_get_event(model) if family == "binomial" else None,
        ancillary=tuple(t for t in estimates.index if t not in effects)
        if np.ndim(fit.params) == 1
        else (),
        link=None if family in ("multinomial", "ordinal") else link,
        ratio="hazard_ratio" if is_cox else get_ratio_name(family, link),
        r_squared=(fit.rsquared, fit.rsquared_adj) if family and hasattr(fit, "rsquared") else None,
        aliased=tuple(columns[j] for j in _find_aliased_columns(design)),
        infinite=tuple(columns[j] for j in infinite),
        converged=bool(getattr(fit, "converged", True))
        and bool((getattr(fit, "mle_retvals", None) or {}).get("converged", True)),
    )


def _get_outcomes(model: Any) -> tuple[Hashable, ...]:
    if isinstance(formula := getattr(model, "formula", None), str):
        return tuple(get_term_columns(f"I({formula.partition('~')[0]})"))
    return tuple(
        name for term in np.ravel(model.endog_names).tolist() for name in get_term_columns(term)
    )


def _get_event(model: Any) -> BinaryOutcome | None:
    """Return the event of an outcome with two categories. statsmodels takes the first."""
    names = [re.fullmatch(r"(.*?)\[(.*)\]", str(name)) for name in np.ravel(model.endog_names)]
    matches = [name for name in names if name]
    return BinaryOutcome(matches[0][1], matches[0][2], matches[1][2]) if len(matches) == 2 else None


def _compute_mixed_dfcom(model: Any, residual: float) -> Floats:
    columns = np.ones((len(model.exog), 1)) if model.exog_re is None else model.exog_re
    return compute_between_within_df(
        np.asarray(model.exog), [(np.asarray(model.groups), columns)], residual
    )


def _get_family_and_link(model: Any) -> tuple[str, str | None]:
    kind = type(model).__name__
    if kind == "OrderedModel":
        return "ordinal", "logit" if model.distr.name == "logistic" else None
    if not hasattr(model, "family"):
        return _FAMILY_AND_LINK_BY_CLASS.get(kind, ("", None))
    link = type(model.family.link).__name__.lower()
    return type(model.family).__name__.lower(), _R_LINK_NAMES.get(link, link)


def _get_coefficients(fit: Any) -> pd.Series[float]:
    params, values = fit.params, _to_floats(fit.params).ravel(order="F")
    names = list(params.index if hasattr(params, "index") else fit.model.exog_names)
    if np.ndim(params) == 2:  # One column for each outcome but the first.
        outcomes = getattr(fit.model, "_ynames_map", {})
        names = [f"{outcomes.get(j + 1, j)}: {n}" for j in range(params.shape[1]) for n in names]
    return pd.Series(values, [*names, *range(len(names), len(values))][: len(values)])


def _get_dfcom(fit: Any) -> Any:
    model = fit.model
    if type(model).__name__ == "PHReg":
        return np.sum(model.status) - len(fit.params)
    # Cluster-robust standard errors take their degrees of freedom from the cluster count.
    if "GEE" in type(model).__name__:
        return model.num_group - 1
    return getattr(fit, "df_resid_inference", getattr(fit, "df_resid", np.inf))


def _find_aliased_columns(design: Floats) -> list[int]:
    """Return the indices of columns collinear with earlier ones. statsmodels accepts them."""
    basis = np.empty((min(design.shape), 0))
    aliased = []
    for j, column in enumerate(np.asarray(np.linalg.qr(design, mode="r")).T):
        residual = column - basis @ (basis.T @ column)
        if (size := np.linalg.norm(residual)) <= 1e-7 * np.linalg.norm(column):
            aliased.append(j)
        else:
            basis = np.column_stack([basis, residual / size])
    return aliased


def _find_divergent_columns(fit: Any, design: Floats) -> list[int]:
    """Return the indices of columns along which the likelihood is flat but still increasing."""
    model, values, spread = fit.model, _to_floats(fit.params), np.ptp(design, axis=0)
    if not hasattr(model, "hessian") or len(values) != design.shape[1]:
        return []
    with np.errstate(all="ignore"):
        try:
            inverse = np.linalg.inv(-model.hessian(values))
        except np.linalg.LinAlgError:
            inverse = np.full((len(values), len(values)), np.nan)
        # For very large estimates the fitted means round to 0 or 1, and the derivatives vanish.
        rising = ~(np.abs(inverse @ model.score(values)) * spread <= MAX_DRIFT)
        variances = np.fmax(np.abs(np.diag(inverse)), np.diag(_to_floats(fit.cov_params())))
        flat = ~(variances * spread**2 <= 1e4) & (spread > 0)
    return [int(j) for j in np.flatnonzero(rising & flat)]
