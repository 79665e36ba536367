"""Detection of faults: the warnings of the replayed calls, and errors specific to scripts."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

import pybridge_impute as pbi

from ..common.formatting import find_close_choices, format_list
from ..common.notes import Note, as_note, capture_notes
from ..errors import PybridgeError
from ..imputers.mice.methods import is_point_prediction
from ..inference.postestimation.statistics import estimate_imputation_count
from ..r.install.requirements import split_version
from .arguments import find_ignored_arguments
from .conclusions import AuditedModel, combine_estimates, find_intercepts
from .narrative import shorten_formula
from .records import RecordedModel
from .replay import AuditedCall

# Every pooled mixed model in R has this note. The repaired run shows whether it matters.
_IGNORED_CODE = "cluster_degrees_of_freedom"
# These warnings predict from the data that a call will fail, be slow or mix slowly. The audit has
# the call's result, and reports that instead.
_PREDICTION_CODES = (
    *("nested_columns", "redundant_predictors", "singular_regression"),
    *("huge_factors", "no_predictors", "rescaled_units"),
)
# These give the cause of a "values_stay_missing" warning.
_UNFILLED_CODES = ("collinear_columns", "constant_columns")
# mice's `eps`. A column of less variance predicts no other, and is imputed without predictors.
_MIN_VARIANCE = 1e-4
_KIND_BY_CODE = dict.fromkeys(["predictor_excluded", "predictor_omitted"], "outcome left out")
_MICE_ARGUMENTS = ("m", "maxit", "method", "predictorMatrix", "seed", "donors", "visitSequence")
# Chains have not mixed if their ends correlate this much with their starts, and R-hat agrees.
_MAX_CORRELATION, _MAX_R_HAT = 0.25, 1.1
_PILOT_OPTIONS = {"m": 20, "maxit": 20}
# The limit of a pilot's cells times incomplete columns. Unlike seconds, it is the same everywhere.
_MAX_PILOT_SIZE = 100_000
_MIN_IMPUTATIONS = 5
# The maximum coefficient of variation of a standard error between seeds.
_MAX_STD_ERROR_CV = 0.1
# Below this fraction of missing information, a standard error is within about 5% of the valid one.
_MIN_FRACTION = 0.1
# The faults that mice 3.20.4 and later do not have, and that are thus only remarks of `impute`.
_OLD_MICE_CODES = ("tied_donors", "no_parameter_draw")
_CORRECTED_VERSION = (3, 20, 4)


def find_imputation_faults(
    calls: list[AuditedCall], models: list[RecordedModel], *, runs_pilots: bool
) -> None:
    """Add the faults of the reproduced calls to their `faults`.

    A fault of some columns counts only if a model uses one of them, or if no model is known.
    """
    continued = {audited.source for audited in calls if audited.call.name == "mice.mids"}
    dry_runs: list[AuditedCall] = []
    for audited in calls:
        if not audited.is_reproduced:
            continue
        if audited.call.name in ("with", "pool"):
            if audited.imputation and audited.imputation.is_reproduced:
                # The imputation's own warnings are repeated by each of its models.
                warnings = (
                    n for n in audited.warnings if n.problem not in audited.imputation.faults
                )
                _add_faults(audited, "model", *(n for n in warnings if n.code != _IGNORED_CODE))
        elif not audited.call.is_source:
            dry_runs.append(audited)
        else:
            dependent_models = [model for model in models if audited.call.id in model.sources]
            variables = {name for model in dependent_models for name in model.variables}
            findings = {
                "imputation": [
                    *_select_warnings(audited),
                    *_find_dry_run_warnings(audited, dry_runs),
                ],
                "ignored argument": _find_misspelt_arguments(audited),
                "old mice": _find_old_mice_faults(audited, variables),
                "chains not mixed": ()
                if audited in continued
                and all(model.sources[-1] != audited.call.id for model in dependent_models)
                else _check_convergence(audited, variables, runs_pilot=runs_pilots),
            }
            for kind, texts in findings.items():
                _add_faults(audited, kind, *(t for t in texts if _is_relevant(t, variables)))


def _select_warnings(audited: AuditedCall) -> Iterator[Note]:
    """Yield the translation's warnings, and those for columns that mice should have used."""
    data, warnings = audited.data, audited.warnings
    assert data is not None
    explained = {c for note in warnings if note.code in _UNFILLED_CODES for c in note.columns}
    unused = {c for c in audited.options.get("not_predictors", ()) if data[c].notna().all()}
    for note in warnings:
        is_repeat = note.code == "values_stay_missing" and explained >= set(note.columns)
        is_unused = note.code == "unsuitable_column_used" and unused >= set(note.columns)
        if note.code == "rescaled_units" and audited.method == "mice":
            yield from _check_variances(data[list(note.columns)])
        elif note.code not in _PREDICTION_CODES and not (is_repeat or is_unused):
            yield note
    # A column of distinct strings is an identifier, which mice does well to ignore.
    if columns := [c for c in audited.ignored_columns if data[c].dropna().duplicated().any()]:
        text = f"mice neither imputes the text in {format_list(columns)} nor predicts from it."
        yield Note(text, "character_columns", "warning", columns)


def _check_variances(data: pd.DataFrame) -> Iterator[Note]:
    if columns := [c for c in data if data[c].var() < _MIN_VARIANCE]:
        text = (
            f"The variance of {format_list(columns)} is under {_MIN_VARIANCE}, so mice uses them "
            "as no column's predictor, and imputes them without predictors."
        )
        yield Note(text, "rescaled_units", "warning", columns)


def _is_relevant(text: str, variables: set[str]) -> bool:
    columns = as_note(text).columns
    return not (columns and variables) or not variables.isdisjoint(columns)


def find_analysis_faults(calls: list[AuditedCall], models: list[AuditedModel]) -> None:
    """Add the faults of each imputation that the translation or the reruns reproduced."""
    row_counts = {a.call.id: len(a.data) for a in calls if a.data is not None}
    models_by_source = defaultdict(list)
    for model in models:
        models_by_source[_select_source(model.record, row_counts)].append(model)
    for audited in calls:
        source_models = models_by_source[audited.call.id]
        is_checked = audited.is_reproduced or any(not model.reason for model in source_models)
        if not (audited.call.is_source and is_checked):
            continue
        _add_faults(audited, "no seed", *_check_seed(audited))
        _add_faults(audited, "single imputation", *_check_single_imputation(source_models))
        _add_faults(audited, "outcome left out", *_check_outcome_included(audited, source_models))
        required_counts = {m: _estimate_required_count(m) for m in source_models if m.m > 1}
        if required_counts:
            model = max(required_counts, key=required_counts.__getitem__)
            location = model.record.file, model.record.line, "pool"
            pooling_calls = (
                a for a in calls if (a.call.file, a.call.line, a.call.name) == location
            )
            texts = _check_imputation_count(model, *required_counts[model])
            _add_faults(next(pooling_calls, audited), "too few imputations", *texts)


def _select_source(record: RecordedModel, row_counts: dict[str, int]) -> str | None:
    """Return the id of a model's last imputation, preferring one with as many rows as it has."""
    matching = [id for id in record.sources if row_counts.get(id) == record.row_count]
    return next(reversed(matching or record.sources), None)


def _add_faults(audited: AuditedCall, kind: str, *texts: str) -> None:
    """Record faults without their advice, which names this package's parameters and not R's."""
    for text in texts:
        note = as_note(text, kind.replace(" ", "_"), "warning")
        audited.faults.setdefault(
            Note(note.problem, **vars(note)), _KIND_BY_CODE.get(note.code, kind)
        )


def group_faults(calls: list[AuditedCall]) -> list[tuple[Note, str, list[AuditedCall]]]:
    """Return each distinct fault with its kind and its calls.

    Calls share a fault if they are at one line or impute one table. One seed corrects a file.
    """
    groups: list[tuple[Note, str, list[AuditedCall]]] = []
    calls_by_key: dict[tuple[object, ...], list[AuditedCall]] = {}
    for audited in calls:
        call, imputation = audited.call, audited.imputation or audited
        table = imputation.initial_call.call.data or imputation.call.id
        for fault, kind in audited.faults.items():
            # The text of these kinds has numbers, which differ between the calls that share it.
            has_numbers = kind in ("imputation", "too few imputations")
            identity = kind, (fault.code, fault.columns) if has_numbers else fault
            scopes = (call.file, call.line), call.file if kind == "no seed" else table
            keys = [(identity, scope) for scope in scopes]
            group = next((calls_by_key[key] for key in keys if key in calls_by_key), [])
            if not group:
                groups.append((fault, kind, group))
            group.append(audited)
            calls_by_key |= dict.fromkeys(keys, group)
    return groups


def get_unimputed_columns(audited: AuditedCall) -> list[str]:
    """Return the columns that have missing values but an empty method in the script."""
    methods = audited.options.get("method")
    return [c for c, name in methods.items() if not name] if isinstance(methods, dict) else []


def _find_dry_run_warnings(audited: AuditedCall, dry_runs: list[AuditedCall]) -> Iterator[Note]:
    """Yield a dry run's warnings about disabled columns, if the script reused its methods."""
    for earlier in dry_runs:
        if earlier.call.data == audited.initial_call.call.data:
            for note in _select_warnings(earlier):
                if note.columns and set(note.columns) <= set(get_unimputed_columns(audited)):
                    yield note


def _check_seed(audited: AuditedCall) -> Iterator[str]:
    call, methods = audited.call, getattr(audited.result, "details", {}).get("methods")
    # Starting values are drawn, but mean imputation never uses them.
    if call.used_rng and not call.seeded and (methods is None or set(methods) - {"", "mean"}):
        yield "No fixed seed was set, so each run of the script gives other imputations."


def _find_misspelt_arguments(audited: AuditedCall) -> Iterator[str]:
    for name in find_ignored_arguments(audited.call) if audited.call.name == "mice" else ():
        if matches := find_close_choices(name, _MICE_ARGUMENTS):
            yield f"mice has no argument {name!r}, and ignores it. Did you mean {matches[0]!r}?"


def _check_convergence(
    audited: AuditedCall, variables: set[str], *, runs_pilot: bool
) -> Iterator[str]:
    """Yield a fault if the chains' autocorrelation is too high for the script's `maxit`.

    A few short chains cannot estimate it, so more and longer ones are run for a small table.
    """
    # A table without missing values has no chains.
    if audited.method != "mice" or not len(audited.result.details.get("chain_statistics", ())):
        return
    if any(map(is_point_prediction, set(audited.result.methods) - {"2lonly.mean"})):
        return  # Deterministic imputation is a worse fault, which more iterations do not fix.
    chains, maxit = audited.result, audited.options.get("maxit", pbi.Mice.maxit)
    assert audited.data is not None
    size = audited.data.size * audited.data.isna().any().sum() * audited.call.number
    is_short = chains.m * maxit < _PILOT_OPTIONS["m"] * _PILOT_OPTIONS["maxit"]
    if runs_pilot and is_short and size <= _MAX_PILOT_SIZE:
        options = audited.build_python_options() | _PILOT_OPTIONS | {"random_state": 1}
        with suppress(PybridgeError), capture_notes():
            chains = pbi.impute(audited.data, "mice", **options)
    if chains.m < 5 or chains.chain_statistics["iteration"].max() < 5:
        return
    last = pbi.diagnostics.convergence(chains).groupby("column", sort=False).last()
    slow = last[
        (last["autocorrelation"].clip(0) ** maxit > _MAX_CORRELATION) & (last["r_hat"] > _MAX_R_HAT)
    ]
    slow = slow[slow.index.isin(variables)] if variables else slow
    if len(slow):
        worst = slow.loc[slow["autocorrelation"].idxmax()]
        yield (
            f"The chains of {format_list(slow.index)} have not mixed by iteration {maxit}: one "
            f"iteration correlates {worst['autocorrelation']:.2f} with the next, and R-hat is "
            f"{worst['r_hat']:.2f}. The imputations still depend on their random start."
        )


def _find_old_mice_faults(audited: AuditedCall, variables: set[str]) -> Iterator[str]:
    """Yield the faults of mice before 3.20.4 in analysed columns with many missing values."""
    version, data = audited.call.version, audited.data
    if audited.method != "mice" or data is None or split_version(version) >= _CORRECTED_VERSION:
        return
    columns = [c for c in data if c in variables and data[c].isna().mean() >= _MIN_FRACTION]
    for note in audited.result.notes:
        if note.code in _OLD_MICE_CODES and set(note.columns) & set(columns):
            yield note
    for name in columns:
        method, dtype = audited.result.methods.get(name), data[name].dtype
        if method == "polr" and isinstance(dtype, pd.CategoricalDtype) and not dtype.ordered:
            levels = list(dtype.categories)
            if levels != sorted(levels):
                yield (
                    f"{name!r} is an unordered factor, so polr in mice {version} models its "
                    f"levels in the alphabetical order {format_list(sorted(levels))}."
                )
        if method == "2l.lmer" and audited.call.is_singular:
            yield (
                f"A fit of 2l.lmer was singular, after which mice {version} gives {name!r} too "
                "little variance between clusters."
            )


def _get_missing_fraction(tables: list[pd.DataFrame]) -> float:
    """Return the largest mean fraction of a term's variance that is due to the missing values."""
    fractions = pd.concat([table["lambda"] for table in tables], axis=1).mean(axis=1)
    return float(np.clip(fractions[~find_intercepts(fractions.index)].fillna(0).max(), 0, 1))


def _check_single_imputation(source_models: list[AuditedModel]) -> Iterator[str]:
    """Yield one fault for all the unpooled models of an imputation.

    A model whose outcome is also pooled is taken for a diagnostic. One whose formula is fitted
    to several tables may be pooled by the script's own arithmetic.
    """
    pooled_outcomes = {tuple(model.record.outcomes) for model in source_models if model.m > 1}
    labels = [model.record.label for model in source_models]
    affected = [
        model
        for model in source_models
        if model.m == 1 and model.repaired and labels.count(model.record.label) == 1
        if tuple(model.record.outcomes) not in pooled_outcomes
        if model.is_stacked
        or model.reason
        or _get_missing_fraction([combine_estimates(model.repaired)]) >= _MIN_FRACTION
    ]
    if affected:
        record = affected[0].record
        data = (
            "the stacked imputations as if they"
            if affected[0].is_stacked
            else "one imputation, or an average of several, as if it"
        )
        others = f" So do {len(affected) - 1} other fits." if affected[2:] else ""
        yield (
            f"Line {record.line} of {record.file} fits {shorten_formula(record.label)} to {data} "
            f"were data. Its standard errors ignore the uncertainty of the imputed values.{others}"
        )


def _check_outcome_included(audited: AuditedCall, models: list[AuditedModel]) -> Iterator[str]:
    data, omitted = audited.data, set(audited.initial_call.call.omitted_variables)
    if data is None:
        return
    incomplete = set(data.columns[data.isna().mean() >= _MIN_FRACTION / 2])
    for record in (model.record for model in models):
        if record.outcomes and set(record.outcomes) <= omitted and incomplete & {*record.variables}:
            yield (
                f"The outcome {format_list(record.outcomes)} of line {record.line} was not in the "
                "data that was imputed, which biases the coefficients toward zero."
            )
            return


def _estimate_required_count(model: AuditedModel) -> tuple[int, float]:
    """Return the number of imputations for reproducible standard errors, and its basis.

    The model's results for all seeds are the pilot sample. The count is for the lower 95% limit of
    the fraction, since the largest of several noisy fractions overstates it.
    """
    tables = [model.script, *model.seeds]
    fraction = _get_missing_fraction(tables)
    pilot_m = model.m * len(tables)
    required_m = estimate_imputation_count(fraction, pilot_m, _MAX_STD_ERROR_CV, quantile=0.025)
    return max(_MIN_IMPUTATIONS, required_m), fraction


def _check_imputation_count(model: AuditedModel, required_m: int, fraction: float) -> Iterator[str]:
    if fraction >= _MIN_FRACTION and (2 * model.m <= required_m or model.m < _MIN_IMPUTATIONS):
        yield (
            f"{model.m} imputations are too few. Up to {fraction:.0%} of an estimate's variance is "
            f"due to the missing values, and at least {required_m} are needed to keep its standard "
            f"error within about {_MAX_STD_ERROR_CV:.0%} from seed to seed."
        )
