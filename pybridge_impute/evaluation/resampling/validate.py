"""Internal validation of a prediction model, with the imputation redone in every resample."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ...common.formatting import format_list
from ...common.notes import Notes
from ...core.estimator import Imputer
from ...core.registry import get_method_label, make_imputer
from ...core.result import Imputation
from ...data.frames import as_frame, get_column_positions
from ...data.identifiers import is_identifier
from ...data.table import Column
from ...errors import DataError, ParameterError
from ...formula.parser import Formula
from ...formula.rendering import quote_label, to_r_string
from ...formula.tokens import TILDE_TOKEN, Token
from ...native.stream import Seed
from ..driver import Driver, TaskSpec
from ..features import find_term_columns
from ..pipeline import PredictionPipeline, check_rule_leakage, needs_dataframe
from ..runner.checkpoint import OutputDirectory
from ..screening import ScreenedImputer, add_roles
from .outcomes import Outcome, build_outcome, select_estimator
from .sample import (
    Sample,
    check_resamples,
    describe_imputer,
    describe_rows,
    describe_run,
    join_labels,
)
from .validated_model import ValidatedModel, score_resample
from .validation import SCORED_ON, Validation, build_calibration_curve, is_memorising

_CORRECTION_DESCRIPTIONS = {
    "optimism": (
        "The {0}, {1}, and {2} were corrected by subtracting "
        "the mean optimism, the difference between each model's performance in its resample and "
        "in the original data (Harrell, Lee and Mark 1996), and were also computed on the rows "
        "left out of each resample. Intervals are from the percentiles of that difference, widened "
        "by the distance between the corrected and the out-of-bag estimate, taken as the "
        "correction's standard error."
    ),
    ".632+": (
        "As the model memorises its rows, the {0} and {1} were corrected by the .632+ "
        "method (Efron and Tibshirani 1997), and the {2} are means "
        "over the rows left out of each resample. Intervals are the percentiles of the scores on "
        "those rows, centred on the estimate."
    ),
}


def validate(
    data: Any,
    outcome: Hashable,
    method: object = "vim_knn",
    classifier: Any = None,
    *,
    predictors: Any = None,
    auxiliary: Any = None,
    positive: Hashable = None,
    regressor: Any = None,
    horizon: float | None = None,
    resamples: int = 500,
    random_state: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    output: OutputDirectory | None = None,
    **params: Any,
) -> Validation:
    """Estimate how well imputing and then predicting will do on new rows.

    The imputer and the model are refitted in each bootstrap resample. The outcome is withheld
    from the imputer, and out-of-bag rows are imputed by the imputer fitted to the resample.

    Parameters
    ----------
    data : DataFrame
        One independent row for each subject.
    outcome : name or formula
        A column with two values or with numbers, or a formula such as ``"y ~ rcs(age) + sex"`` or
        ``"Surv(time, status == 2) ~ ."``. Rows with a missing outcome are excluded.
    method : str, estimator or function, default "vim_knn"
        As for `impute`. With multiple imputation, the predictions of `m` models are averaged.
    classifier : scikit-learn classifier, optional
        By default unpenalised logistic regression. It receives unscaled numbers and 0/1 columns for
        categories, or the table itself if it is a pipeline that starts with a ColumnTransformer.
    predictors : list of names, optional
        By default every usable column but identifiers, `auxiliary` and ``not_predictors``.
    auxiliary : list of names, optional
        Columns that help to impute, but are not in the model. Any other column is ignored.
    positive : optional
        The outcome's value that is the event. By default the second level: 1, True, "yes".
    regressor : scikit-learn regressor, optional
        As `classifier`, for a continuous outcome. By default linear regression.
    horizon : float, optional
        For a survival outcome, which gets a Cox model: the time by which risks are predicted. By
        default the median time of the events.
    resamples : int, default 500
    random_state : int, optional
        The source of each resample's seed. If None, a seed is drawn and recorded.
    n_jobs, progress, output
        The worker count, whether to show a progress bar, and a directory from which an
        interrupted run resumes.
    **params
        The method's parameters, such as ``engine``, ``not_applicable`` or ``real_values``.

    Returns
    -------
    Validation
        Its ``model`` predicts new rows.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality").assign(hot=lambda table: table.pop("Temp") > 80)
    >>> result = pbi.validate(air, "hot", engine="python", resamples=50, random_state=1)
    >>> auc = result.summary().loc["auc"]
    >>> bool(auc.corrected < auc.apparent)
    True
    """
    check_resamples(resamples)
    frame, imputer = as_frame(data), make_imputer(method, **params)
    driver = Driver.from_arguments(
        "validate", frame, imputer, random_state, n_jobs, progress, output
    )
    imputer, notes = driver.imputer, driver.notes
    formula, outcome_positions = _parse_outcome(frame, outcome, predictors)
    response = formula or outcome_positions[0]
    categorical = imputer.resolve_roles(frame).categorical
    target = build_outcome(frame, response, categorical, positive, horizon)
    estimator = select_estimator(target, classifier, regressor)
    if target.kind != "binary":
        _check_outcome_codes(frame, imputer, outcome_positions)
    named, restricted = predictors, imputer
    if formula is not None:
        named, restricted = _select_formula_columns(frame.columns, formula, imputer)
    sample, columns, auxiliary_positions = _build_sample(
        frame, restricted, outcome_positions, named, auxiliary, notes
    )
    pipeline = _build_pipeline(
        frame, imputer, target, outcome_positions, columns, auxiliary_positions, notes
    )
    sample = replace(
        sample,
        rows=pipeline.erase_withheld(sample.rows),
        method=pipeline.restrict_imputer(sample.method),
    )
    y, classes = target.values[sample.row_mask], target.classes[sample.row_mask]
    terms = None if formula is None else _format_right_side(formula, frame.columns, columns)
    model = ValidatedModel(sample, target, y, classes, pipeline, estimator, terms)

    rows, metrics = np.arange(len(y)), list(target.metrics)
    predictions, imputation = model.predict_rows(rows, rows[:0], driver.original_seed)
    driver.record_engine([imputation.provenance["engine"]])
    settings = {"outcome": str(outcome), "method": get_method_label(method), "resamples": resamples}
    settings["classifier"] = target.model_name if estimator is None else get_method_label(estimator)
    inputs = {
        "outcome": outcome,
        "classifier": estimator,
        "predictors": predictors,
        "auxiliary": auxiliary,
        "positive": positive,
        "horizon": horizon,
    }
    original_values = {
        "scores": target.compute_scores(y, predictions),
        "calibration": target.compute_calibration_points(y, predictions),
        "no_information": target.compute_no_information_scores(y, predictions),
    }
    spec = TaskSpec(score_resample, model, settings, inputs, original_values)
    run = driver.run_resamples(spec, resamples)

    successes = {i: value for i, value in enumerate(run.values) if value is not None}
    index = pd.MultiIndex.from_product(
        [list(successes), SCORED_ON], names=["resample", "scored_on"]
    )
    table = pd.DataFrame(np.concatenate([v["scores"] for v in successes.values()]), index, metrics)
    table.attrs["resampled"] = True
    correction = _choose_correction(table, model, notes)
    all_notes = driver.collect_notes(imputation.notes)

    points = np.array([value["calibration"] for value in successes.values()])
    settings |= {"predictors": [str(c.label) for c in columns], **target.settings}
    record = driver.build_provenance(settings, imputation=imputation.provenance)
    paragraph = _format_methods(
        model, imputation, record["parameters"], auxiliary_positions, correction
    )
    return Validation(
        pd.Series(run.whole_data["scores"], metrics),
        table,
        build_calibration_curve(run.whole_data["calibration"], points),
        pd.Series(run.whole_data["no_information"], metrics),
        correction,
        run.failures,
        f"{paragraph} {describe_run(sample, imputation, run, record)}",
        all_notes,
        record,
        partial(model.fit_pooled_model, imputer, driver.original_seed),
    )


def _parse_outcome(
    frame: pd.DataFrame, outcome: Hashable, predictors: Any
) -> tuple[Formula | None, list[int]]:
    """Return the formula, if `outcome` is one, and the positions of the outcome's columns."""
    labels = list(frame.columns)
    if not (isinstance(outcome, str) and "~" in outcome and outcome not in labels):
        return None, get_column_positions(labels, [outcome], "outcome")
    formula = Formula(outcome, labels, range(len(labels)))
    if not formula.response:
        raise ParameterError(f"The formula {outcome!r} has no outcome. Write it left of the ~.")
    if predictors is not None:
        raise ParameterError(
            f"predictors={predictors!r} conflicts with the terms of the formula {outcome!r}. Omit "
            "predictors."
        )
    return formula, formula.response


def _select_formula_columns(
    labels: pd.Index, formula: Formula, imputer: Imputer
) -> tuple[list[Hashable] | None, Imputer]:
    """Return the predictors, or None for a dot, and an imputer that ignores subtracted columns."""
    others = [p for p in range(len(labels)) if p not in formula.response]
    used = find_term_columns(formula, others)
    if not formula.has_dot or {*used} & {*formula.response}:
        return labels[used].tolist(), imputer
    return None, add_roles(imputer, labels, not_predictors=[p for p in others if p not in used])


def _format_right_side(formula: Formula, labels: pd.Index, dot: list[Column]) -> str:
    """Return the formula from its tilde on, with a dot expanded."""

    def format_token(token: Token) -> str:
        if token.kind == "dot":
            return f"({' + '.join(quote_label(column.label) for column in dot)})"
        if token.kind == "column":
            return quote_label(labels[token.position])
        return to_r_string(token.text) if token.kind == "text" else token.text

    return " ".join(map(format_token, formula.tokens[formula.tokens.index(TILDE_TOKEN) :]))


def _check_outcome_codes(frame: pd.DataFrame, imputer: Imputer, positions: list[int]) -> None:
    """Raise for a missing-value code in the outcome, which the imputer never validates."""
    others = [p for p in range(frame.shape[1]) if p not in positions]
    imputer = add_roles(imputer, frame.columns, never_impute=others, not_predictors=others)
    ScreenedImputer.from_frame(frame, imputer, Notes(imputer.verbatim))


def _build_pipeline(
    frame: pd.DataFrame,
    imputer: Imputer,
    outcome: Outcome,
    outcome_positions: list[int],
    columns: list[Column],
    auxiliary: list[int],
    notes: Notes,
) -> PredictionPipeline:
    """Return the pipeline, which withholds each of the outcome's columns from the imputer."""
    first, *others = outcome_positions
    classes, used = outcome.classes, [*auxiliary, *(column.position for column in columns)]
    pipeline = PredictionPipeline.from_frame(
        frame, first, classes, [imputer], notes, predictors=columns, auxiliary=auxiliary
    )
    for position in others:
        check_rule_leakage(
            frame, imputer.not_applicable, position, classes, used, pipeline.identifiers
        )
    return replace(pipeline, withheld=(*pipeline.withheld, *others))


def _build_sample(
    frame: pd.DataFrame,
    imputer: Imputer,
    outcome_positions: list[int],
    predictors: Any,
    auxiliary: Any,
    notes: Notes,
) -> tuple[Sample, list[Column], list[int]]:
    """Return the sample, the predictor columns and the positions of the auxiliary columns.

    The sample's imputer ignores every other column.
    """
    labels, non_predictors = frame.columns, imputer.resolve_roles(frame).not_predictors
    auxiliary_positions = get_column_positions(labels, auxiliary, "auxiliary")
    selected = get_column_positions(labels, predictors, "predictors")
    outcome_names = format_list(labels[outcome_positions])
    if {*outcome_positions} & {*selected, *auxiliary_positions}:
        raise ParameterError(
            f"The outcome {outcome_names} cannot predict itself. Remove it from "
            "predictors and auxiliary."
        )
    if predictors is None:
        selected = [
            p
            for p in range(len(labels))
            if p not in (*outcome_positions, *non_predictors, *auxiliary_positions)
        ]
    ignored = sorted(set(range(len(labels))).difference(selected, auxiliary_positions))
    restricted_imputer = add_roles(imputer, labels, never_impute=ignored, not_predictors=ignored)
    sample = Sample.from_frame(frame, restricted_imputer, outcome_positions, notes)
    usable = {column.position: column for column in sample.method.columns}
    if predictors is None:
        numeric_positions = [p for p in selected if p in usable and usable[p].is_number]
        if identifiers := [p for p in numeric_positions if is_identifier(frame.iloc[:, p])]:
            notes.remark(
                "Excluded from the model as row numbers or identifiers: "
                f"{format_list(labels[identifiers])}. If they are measurements, list them in "
                "predictors.",
                code="excluded_identifiers",
                columns=labels[identifiers],
            )
        selected = [p for p in selected if p in usable and p not in identifiers]
    if unusable := [labels[position] for position in selected if position not in usable]:
        raise DataError(
            f"predictors {format_list(unusable)} cannot be modelled: they are empty, dates, "
            "checkboxes, identifiers or free text. Convert them to numbers, or list them in "
            "`categorical`."
        )
    if not selected:
        raise DataError(
            f"There is no column to predict the outcome {outcome_names} from. Pass "
            "at least one usable column in predictors."
        )
    rules = {p: mask for p, mask in sample.rows.inapplicable.items() if p not in ignored}
    sample = replace(sample, rows=sample.rows._replace(inapplicable=rules))
    return sample, [usable[position] for position in selected], auxiliary_positions


def _choose_correction(resamples: pd.DataFrame, model: ValidatedModel, notes: Notes) -> str:
    """Choose the correction, and note the metrics that some resamples left undefined."""
    undefined = resamples.isna().groupby(level="resample").any()
    for metric, count in undefined.sum().items():
        if count:
            (notes.caution if count > len(undefined) / 10 else notes.remark)(
                f"{metric} was undefined on some rows of {count:,} resamples, which had one "
                "outcome only, constant risks or perfect separation. It is averaged over the rest.",
                code="undefined_metric",
            )
    if not is_memorising(resamples, model.estimator):
        return "optimism"
    notes.remark(
        "The model memorises its rows, which Harrell's correction understates. The corrected "
        f"{' and '.join(model.outcome.main_metric_names)} are the .632+ estimates, and the "
        "corrected calibration is out of bag.",
        code="memorising_model",
    )
    return ".632+"


def _format_methods(
    model: ValidatedModel,
    imputation: Imputation,
    settings: dict[str, Any],
    auxiliary: list[int],
    correction: str,
) -> str:
    outcome, name = model.outcome, settings["classifier"]
    estimator = (
        "an unpenalised" if model.estimator is None else f"the {outcome.estimator_parameter}"
    )
    subject = settings["outcome"]
    if model.formula is None:
        subject += f" = {settings['positive']}" if "positive" in settings else ""
        subject += f" on {join_labels(settings['predictors'])}"
    elif "positive" in settings:
        subject += f", where the event is {settings['positive']}"
    rows = describe_rows(model.sample)
    if outcome.kind != "continuous":
        rows += f" with {int(model.y.reshape(len(model.y), -1)[:, -1].sum()):,} events"
    imputer, labels = model.sample.method.imputer, model.sample.method.labels
    sentences = [
        f"We validated {estimator} {name} for {subject}, in {rows}.",
        f"In each of {settings['resamples']:,} bootstrap resamples, missing predictors were "
        f"imputed by {describe_imputer(imputer, imputation)}, fitted to that resample alone, and "
        "the model was refitted.",
    ]
    if (m := imputer.imputations) > 1:
        values = "values" if outcome.kind == "continuous" else "risks"
        sentences.append(
            f"This was done {m} times in each resample, and the predicted {values} were averaged."
        )
    if "horizon" in settings:
        sentences.append(
            f"Risks are those of an event by time {settings['horizon']:g}, with Breslow's method "
            "for ties, and the Brier score has inverse probability of censoring weights."
        )
    sentences.append("The outcome was neither imputed nor used for imputation.")
    if auxiliary_positions := [
        labels[p] for p in auxiliary if p not in imputation.roles.not_predictors
    ]:
        sentences.append(f"The imputation also used {join_labels(auxiliary_positions)}.")
    if imputer.add_indicator:
        sentences.append("The model also had an indicator of each predictor's missing values.")
    incomplete = imputation.frame().isna().any()
    still_missing = [c.label for c in model.pipeline.predictors if incomplete.iloc[c.position]]
    if still_missing and not needs_dataframe(model.estimator):
        sentences.append(
            f"Values that stayed missing in {join_labels(still_missing)} got an indicator."
        )
    names = *outcome.main_metric_names, outcome.calibration_names
    return " ".join([*sentences, _CORRECTION_DESCRIPTIONS[correction].format(*names)])
