"""The methods section of an analysis, generated from its provenance record."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from ..common.formatting import format_count
from ..common.notes import DEFAULT_CODE, Note
from ..core.method_names import BUILTIN_METHODS
from ..core.registry import make_imputer
from ..core.result import Imputation
from ..data.arrays import Mask
from ..imputers.mice.methods import METHODS, is_passive
from ..imputers.mice.spec import CLUSTER
from ..inference.analysis import LIBRARIES
from ..inference.description.formatting import format_level
from ..inference.direct_fits import DirectFits
from ..inference.fits import Fits
from ..inference.models import MODELS
from .formatting import join_items
from .trial_text import describe_assumption, describe_trial_run, describe_variance

_MAX_NAMES = 40
_METHOD_NAMES = {
    "pmm": "predictive mean matching",
    "norm": "Bayesian linear regression",
    "logreg": "logistic regression",
    "polyreg": "multinomial logistic regression",
    "polr": "proportional odds regression",
    "cart": "classification and regression trees",
    "rf": "random forests",
    "sample": "random draws from the observed values",
    "mean": "the mean",
    "2l.pan": "a two-level linear model with a common residual variance (2l.pan)",
    "2l.lmer": "a two-level linear model with a common residual variance (2l.lmer)",
    "2l.norm": "a two-level linear model with a residual variance for each cluster (2l.norm)",
    "2l.bin": "a two-level logistic model (2l.bin)",
}
# Parameters that other sentences describe, or that affect no value.
_DESCRIBED_PARAMETERS = {
    "m",
    "maxit",
    "random_state",
    "engine",
    "timeout",
    "verbatim",
    "add_indicator",
    "analysis",
}
_DESCRIBED_MICE_PARAMETERS = {
    "method",
    "default_method",
    "predictor_matrix",
    "quickpred",
    "not_predictors",
}
# Options with a value for each column, and the sentence for one column.
_PER_COLUMN_SENTENCES = {
    "formulas": "The imputation model of {} had the formula {}.",
    "delta": "The draws of {} were shifted by {} (in log odds, if it has two categories).",
    "post": "Each draw of {} was replaced by {}.",
    "bounds": "Imputed values of {} were kept within {}.",
}
_COMPATIBLE_METHOD_NAME = "substantive-model-compatible draws"
_MNAR_METHODS = {"ri", "mnar.norm", "mnar.logreg"}
# Changes after the imputation, smcfcs's model, and notes without fields, which may be corrections.
_REPORTED_NOTE_CODES = {"substantive_model", "derived_column", "filtered_rows", DEFAULT_CODE}

_MAX_LEVELS = 6


def describe_imputation(imputation: Imputation) -> list[str]:
    """Return paragraphs on how the missing values were imputed."""
    changes = " ".join(note for note in imputation.notes if _is_methods_note(note))
    if not imputation.where.to_numpy().any():
        return ["No value in the analysed rows was imputed.", changes]
    runs = imputation.provenance.get("parts", [imputation.provenance])
    sentences = [_describe_run(run, imputation) for run in runs]
    if len(runs) > 1:
        sentences.append(f"These {len(runs)} runs were joined into {imputation.m} imputations.")
    if all(run["method"] == "reference_based" for run in runs):
        sentences += filter(None, [describe_assumption(imputation), describe_variance(imputation)])
        return [" ".join(sentences), changes]
    if _has_zero_iterations(imputation):
        sentences.append("No imputation model ran, so these are mice's starting values.")
    else:
        if _is_at_random(imputation, runs):
            sentences.append("The imputation assumes that values are missing at random.")
        sentences += [
            *_describe_methods(imputation),
            *_describe_clusters(imputation),
            *_describe_predictors(imputation, runs),
        ]
    sentences += _describe_excluded_columns(imputation, runs)
    if imputation.verbatim:
        sentences.append("The package's repairs were turned off.")
    return [" ".join(sentences), changes]


def _is_methods_note(note: Note) -> bool:
    if note.code == "compatible_draws":  # `get_methods_by_column` names these draws.
        return False
    return bool(note.correction) or note.code in _REPORTED_NOTE_CODES


def _describe_excluded_columns(
    imputation: Imputation, runs: Iterable[Mapping[str, Any]]
) -> Iterator[str]:
    """Yield a sentence on the columns that predicted nothing, and one on those left incomplete."""
    labels, positions = imputation.data.columns, imputation.get_input_positions()
    if not any(map(_is_imported, runs)):
        # R may have used a column of a mids that is outside the schema, such as a date.
        matrix = imputation.details.get("predictor_matrix")
        used = set() if matrix is None else set(matrix.columns[(matrix != 0).any()])
        excluded = [labels[p] for p in positions if imputation.is_excluded(p)]
        if names := join_items((label for label in excluded if label not in used), _MAX_NAMES):
            yield f"The imputation did not use {names} to predict other variables."
    unfilled = (imputation.get_input_missing() & ~imputation.where.to_numpy()).any(axis=0)
    if names := join_items((labels[p] for p in positions if unfilled[p]), _MAX_NAMES):
        yield f"Missing values remain in {names}."


def get_model_name(fits: Fits) -> str:
    """Return the kind of model, with its article."""
    if fits.r_model is None:
        return "a model"
    return MODELS[fits.r_model.name].get_description(fits.r_model.options)


def describe_model(fits: Fits, conf_level: float) -> str:
    """Return sentences on the model and its pooling."""
    parameters, versions = fits.provenance["parameters"], fits.provenance["versions"]
    if fits.r_model and fits.provenance["engine"] == "python":
        software = join_items(
            [f"Python {versions['python']}", _format_versions(versions, ["pybridge_impute"])]
        )
        method_phrase = f"({parameters['formula']}), with {fits.r_model.name} in {software}"
    elif fits.r_model:
        packages = MODELS[fits.r_model.name].packages
        software = _format_versions(versions, ["R", *packages])
        method_phrase = f"({parameters['formula']}), with {fits.r_model.name} in {software}"
    else:
        software = join_items(
            [f"Python {versions['python']}", *filter(None, [_format_versions(versions, LIBRARIES)])]
        )
        if "formula" in parameters:
            method_phrase = f"({parameters['formula']}), with {parameters['model']} in {software}"
        else:
            method_phrase = f"with the function {parameters['function']} in {software}"
    described_parameters = ("model", "formula", "function", "weights", "subset", "engine")
    settings = {
        name: value for name, value in parameters.items() if name not in described_parameters
    }
    opening = "We" if isinstance(fits, DirectFits) else "In each completed data set we"
    sentences = [f"{opening} fitted {get_model_name(fits)} {method_phrase}."]
    sentences += _describe_settings("Its settings were", settings)
    if "subset" in fits.arguments:
        sentences.append(f"It was restricted to {describe_subset(fits)}.")
    if (weights := fits.arguments.get("weights")) is not None:
        name = weights if isinstance(weights, str) else getattr(weights, "name", None)
        sentences.append(f"Rows were weighted by {name or 'values computed outside the table'}.")
    degrees = ", with Barnard and Rubin's degrees of freedom" if fits.dfcom < float("inf") else ""
    scale = " on the log scale" if fits.ratio else ""
    pooling = f"The {fits.m} sets of estimates were combined{scale} by Rubin's rules{degrees}"
    if isinstance(fits, DirectFits):
        pooling = (
            "We repeated the imputation and the analysis without each of the "
            f"{fits.replicate_count:,} subjects, and used the jackknife standard errors"
            if fits.replicate_count
            else "We used its standard errors with Satterthwaite's degrees of freedom"
        )
    sentences.append(
        f"{pooling}, to give {100 * conf_level:g}% confidence intervals and two-sided p-values "
        f"(pybridge_impute {versions['pybridge_impute']})."
    )
    return " ".join(sentences)


def get_methods_by_column(imputation: Imputation) -> dict[Hashable, str]:
    """Return the name of each imputed column's method, where that is recorded."""
    methods = (
        {} if _has_zero_iterations(imputation) else dict(imputation.details.get("methods", {}))
    )
    compatible = {
        label
        for note in imputation.notes
        if note.code == "compatible_draws" and note.correction
        for label in note.columns
        if not is_passive(methods.get(label, ""))
    }
    return {
        label: _COMPATIBLE_METHOD_NAME if label in compatible else _get_method_name(methods[label])
        for label in _get_imputed_labels(imputation)
        if methods.get(label)
    }


def _has_zero_iterations(imputation: Imputation) -> bool:
    record = imputation.provenance
    return bool(record["method"] == "mice" and record["parameters"]["maxit"] == 0)


def _get_method_name(method: str) -> str:
    if is_passive(method):
        return f"passive imputation ({method.strip()})"
    return _METHOD_NAMES.get(method, f"mice's method {method}")


def _get_imputed_labels(imputation: Imputation) -> list[Hashable]:
    labels = imputation.data.columns
    return [labels[j] for j, cells in sorted(imputation.cells.items()) if len(cells.rows)]


def _describe_run(run: Mapping[str, Any], imputation: Imputation) -> str:
    parameters, method = run["parameters"], run["method"]
    m = parameters.get("m", imputation.m)
    if _is_imported(run):
        return (
            f"We analysed {format_count(m, 'completed data set')} made by other software, whose "
            "imputation method, predictors and seed are not recorded here."
        )
    method_phrase = f"the method {method}"
    if method == "mice":
        method_phrase = f"chained equations, with {format_count(parameters['maxit'], 'iteration')}"
    elif method == "smcfcs":
        method_phrase = (
            "substantive-model-compatible fully conditional specification (Bartlett et al. 2015), "
            f"with {format_count(parameters['maxit'], 'iteration')}"
        )
    if run["engine"] == "r":
        packages = list(run["versions"])
        r_packages = packages[packages.index("R") :] if "R" in packages else packages
        software = _format_versions(run["versions"], r_packages)
    else:
        software = f"the Python engine of {_format_versions(run['versions'], ['pybridge_impute'])}"
    seed = "no seed is recorded" if run["seed"] is None else f"seed {run['seed']}"
    if run.get("stream_state") is not None:
        seed = "a random stream continued from earlier draws"
    if method == "reference_based":
        return describe_trial_run(run, software, seed)
    text = (
        f"Missing values were imputed {format_count(m, 'time')} by {method_phrase}, using "
        f"{software} ({seed})."
    )
    defaults = make_imputer(method).parameters() if method in BUILTIN_METHODS else {}
    is_recorded = {"methods", "predictor_matrix"} <= imputation.details.keys()
    described_parameters = (
        _DESCRIBED_PARAMETERS | _DESCRIBED_MICE_PARAMETERS if is_recorded else _DESCRIBED_PARAMETERS
    )
    changed = {
        name: value
        for name, value in parameters.items()
        if name not in described_parameters
        and str(value).strip("[]") != str(defaults.get(name)).strip("()")
        and (name != "delta" or _has_shift(value))
    }
    adjustments = [
        sentence.format(column, _format_setting(value))
        for name, sentence in _PER_COLUMN_SENTENCES.items()
        if isinstance(changed.get(name), Mapping)
        for column, value in changed.pop(name).items()
    ]
    others = _describe_settings("Settings other than the defaults were", changed)
    return " ".join([text, *adjustments, *others])


def _is_imported(run: Mapping[str, Any]) -> bool:
    return bool(run["method"].startswith("from_") or run["method"] == "load")


def _has_shift(delta: object) -> bool:
    if isinstance(delta, Mapping):
        return any(map(_has_shift, delta.values()))
    return bool(delta)


def _is_at_random(imputation: Imputation, runs: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether mice ran, with nothing that shifts its draws."""
    methods = set(dict(imputation.details.get("methods", {})).values())
    shifted = any(
        _has_shift(run["parameters"].get(name)) for run in runs for name in ("delta", "post")
    )
    if "chains" not in imputation.state:  # A mids object from R, with arbitrary post code.
        shifted = shifted or _has_shift(imputation.state.get("post"))
    return bool(methods) and not shifted and not methods & _MNAR_METHODS


def _describe_methods(imputation: Imputation) -> Iterator[str]:
    columns: dict[str, list[Hashable]] = {}
    for label, method in get_methods_by_column(imputation).items():
        columns.setdefault(method, []).append(label)
    if columns:
        parts = [
            f"{method} for {join_items(labels, _MAX_NAMES)}" for method, labels in columns.items()
        ]
        yield f"We used {'; '.join(parts)}."


def _get_multilevel_rows(imputation: Imputation) -> dict[Hashable, pd.Series[int]]:
    """Return the row of the predictor matrix for each column that a multilevel method imputed."""
    matrix, methods = imputation.details.get("predictor_matrix"), imputation.details.get("methods")
    if matrix is None or methods is None or not matrix.columns.is_unique:
        return {}
    return {
        label: matrix.loc[label]
        for label in _get_imputed_labels(imputation)
        if methods.get(label) in METHODS
        and METHODS[methods[label]].multilevel
        and (matrix.loc[label] == CLUSTER).any()
    }


def _describe_clusters(imputation: Imputation) -> Iterator[str]:
    for label, row in _get_multilevel_rows(imputation).items():
        method = imputation.details["methods"][label]

        def join_coded(*codes: int, row: pd.Series[int] = row) -> str:
            return join_items(row.index[row.isin(codes)], _MAX_NAMES)

        if method == "2lonly.mean":
            effects = {}
        elif method.startswith("2lonly"):
            effects = {"the cluster means of": join_coded(1, 2)}
        elif method.startswith("2l.") and METHODS[method].package == "mice":
            effects = {
                "a random intercept for each": "cluster",
                "random slopes for": join_coded(2, 4) if method == "2l.pan" else join_coded(2),
                # 2l.norm reads only the predictors that have a random slope.
                "fixed effects of": join_coded(2)
                if method == "2l.norm"
                else join_coded(1, 2, 3, 4),
                "the cluster means of": join_coded(3, 4) if method == "2l.pan" else "",
            }
        else:
            effects = {"the predictors": join_coded(1, 2, 3, 4)}
        parts = "; ".join(f"{prefix} {names}" for prefix, names in effects.items() if names)
        model = f"The model for {label} took {join_coded(CLUSTER)} as the cluster"
        yield f"{model}, and had {parts}." if parts else f"{model}."


def _describe_predictors(
    imputation: Imputation, runs: Iterable[Mapping[str, Any]]
) -> Iterator[str]:
    matrix: pd.DataFrame | None = imputation.details.get("predictor_matrix")
    if matrix is None or not matrix.columns.is_unique:
        return
    methods = dict(imputation.details.get("methods", {}))
    custom_models = {name for run in runs for name in run["parameters"].get("formulas") or ()}
    custom_models |= set(map(str, _get_multilevel_rows(imputation)))
    rows = {label: row != 0 for label, row in matrix.iterrows()}
    sets = {
        label: [other for other in matrix.columns[rows[label]] if other != label]
        for label in _get_imputed_labels(imputation)
        if methods.get(label) in METHODS
        and METHODS[methods[label]].predictors != "ignored"
        and str(label) not in custom_models
    }
    union = [label for label in matrix.columns if any(label in used for used in sets.values())]
    if not union:
        return
    subject = "Each other regression" if custom_models else "Each variable's imputation model"
    names = join_items(union, _MAX_NAMES)
    if all({label, *used} >= set(union) for label, used in sets.items()):
        self_exclusion = ", other than the variable itself" if sets.keys() & union else ""
        yield f"{subject} had as predictors {names}{self_exclusion}."
    else:
        sizes = sorted(map(len, sets.values()))
        span = f"{sizes[0]} to {sizes[-1]}" if sizes[0] < sizes[-1] else sizes[0]
        yield f"{subject} had {span} of these predictors: {names}."
    if len(imputation.details.get("logged_events", ())):
        yield "mice dropped or adjusted some predictors as it ran, and logged each such event."


def _describe_settings(prefix: str, settings: Mapping[str, Any]) -> list[str]:
    parts = [
        f"{name} = {_format_setting(value)}"
        for name, value in settings.items()
        if value is not None
    ]
    return [f"{prefix} {'; '.join(parts)}."] if parts else []


def _format_setting(value: object) -> str:
    if isinstance(value, Mapping):
        return f"({', '.join(f'{key}: {_format_setting(item)}' for key, item in value.items())})"
    return f"({', '.join(map(_format_setting, value))})" if isinstance(value, list) else str(value)


def _format_versions(versions: Mapping[str, str], names: Iterable[str]) -> str:
    return join_items(
        (f"{name} {versions[name]}" for name in names if name in versions), _MAX_NAMES
    )


def describe_subset(fits: Fits) -> str:
    """Describe the rows that `subset` selected, by its expression or by a column's values."""
    subset = fits.arguments["subset"]
    if isinstance(subset, str):
        return f"the rows where {subset}"
    assert fits.selection is not None
    assert fits.imputation is not None
    kept = fits.selection.kept
    size = f"{kept.sum(axis=1).mean():,.0f} of the {kept.shape[1]:,} rows"
    if (kept != kept[0]).any():
        return f"{size} on average, chosen by a condition on imputed values"
    rules = (
        _infer_condition(label, values, kept[0]) for label, values in fits.imputation.data.items()
    )
    if len(conditions := list(filter(None, rules))) == 1:
        return f"{size}, those where {conditions[0]}"
    return f"{size}, chosen by a condition that is not recorded here"


def _infer_condition(label: Hashable, values: pd.Series[Any], kept: Mask) -> str:
    """Return a condition on this column that selects exactly the `kept` rows, or ""."""
    selected = values[kept]
    if selected.isna().any():
        return ""
    if pd.api.types.is_any_real_numeric_dtype(values) and selected.nunique() > 1:
        low, high = selected.min(), selected.max()
        is_matched, text = values.between(low, high), f"{format_level(low)} to {format_level(high)}"
    elif len(levels := selected.astype(str).unique()) <= _MAX_LEVELS:
        is_matched, text = values.astype(str).isin(levels), " or ".join(sorted(levels))
    else:
        return ""
    return "" if is_matched[~kept].any() else f"{label} is {text}"
