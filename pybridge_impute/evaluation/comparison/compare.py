"""Comparing imputation methods on the same masked tables."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...common.checks import add_keyword_suggestions, check_choice, check_count, check_keys
from ...common.formatting import format_list
from ...core.estimator import Imputer
from ...core.registry import get_method_label, make_imputer
from ...core.validation.inputs import RealValues
from ...data.frames import as_frame, get_column_positions
from ...data.roles import Columns, NotApplicable, RoleOptions
from ...errors import DataError, ParameterError
from ...native.stream import Seed
from ..amputation.cells import Candidates, find_candidates
from ..amputation.masking import Masking, check_options_apply
from ..metrics import parse_custom_metrics
from ..runner.checkpoint import OutputDirectory, is_format_1, read_stored_setting
from ..runner.format1 import find_compared_columns
from ..runner.run import generate_task_seeds, resolve_run_seed, run_tasks
from .aggregation import build_comparison
from .downstream import AnalysisSpec, build_prediction_spec, make_unique_labels
from .plan import BASELINES, ComparisonPlan, Seeds, Task, run_downstream_task, withhold_outcome
from .result import Comparison
from .scoring import Scorer

DEFAULT_METHODS = ("mean", "median", "knn", "iterative", "vim_knn", "mice")
MAX_REPEATS = 100_000


@add_keyword_suggestions
def compare(
    data: Any,
    methods: Any = DEFAULT_METHODS,
    *,
    mechanism: Any = "mcar",
    rate: Any = 0.2,
    repeats: int | None = None,
    columns: Columns = None,
    by: str = "cells",
    ampute_args: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    imputations: str | None = None,
    engine: str | None = None,
    outcome: Hashable | None = None,
    classifiers: Any = None,
    folds: Any = 5,
    test: Any = None,
    analysis: Any = None,
    analysis_args: Mapping[str, Any] | None = None,
    resample: bool | Callable[[int], pd.DataFrame] = False,
    truth: Mapping[Hashable, float] | None = None,
    never_impute: Columns = None,
    not_predictors: Columns = None,
    categorical: Columns = None,
    not_applicable: NotApplicable = None,
    real_values: RealValues = None,
    random_state: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    output: OutputDirectory | None = None,
) -> Comparison:
    """Mask observed cells, impute the same masked tables with each method, and score the results.

    Parameters
    ----------
    data : DataFrame or array of shape (n_rows, n_columns)
        Values that are already missing are imputed too, but not scored.
    methods : list, or dict of label to method
        Anything that `make_imputer` accepts. A method without a seed gets one for each repeat.
    mechanism, rate : one value or a list
        See `ampute`. Every mechanism is run at every rate. ``rate=0`` masks nothing, to compare by
        `outcome` or `analysis` on the data's own missing values.
    repeats : int, optional
        The number of masks for each mechanism and rate. By default 20, falling to 3 as the table
        grows from 25,000 to 125,000 cells.
    columns, by
        See `ampute`.
    ampute_args : dict, optional
        Its `causes`, `strength` and `r_args`.
    metrics : dict, optional
        Additional metrics by name. Each is a ``function(true, imputed)`` of one numeric column's
        masked cells, for which lower is better, or a `Metric`.
    imputations : {"pooled", "each"}, optional
        Whether a multiple imputation's errors are those of its tables' mean or vote, or those of
        each table, averaged. The default is "pooled", or what the run in `output` used.
    engine : {"r", "python", "auto"}, optional
        For methods with two engines and none set. By default Python if it supports the options.
    outcome : name, optional
        A column of classes to predict. It is not masked, and is withheld from the imputers.
    classifiers : scikit-learn classifier, list or dict, optional
        By default logistic regression. They get standardised numbers and one-hot categories.
    folds : int, splitter, list of (train, test) positions, or None, default 5
        Cross-validation, stratified if a number. The imputer is fitted inside each fold.
    test : DataFrame, optional
        An external table, not masked, on which to test classifiers trained on all of `data`.
    analysis : str or function, optional
        A model as for `with_`, whose coefficients are checked for bias and coverage.
    analysis_args : dict, optional
        The `model`, `family` and `link` of `with_`.
    resample : bool or function, default False
        For `analysis`: whether each repeat draws its rows with replacement, or a function from a
        seed to a simulated table with the columns of `data`.
    truth : dict, optional
        The coefficients behind the simulated tables, by term.
    never_impute, not_predictors, categorical, not_applicable, real_values
        See `Imputer`. They apply to the masking and to every method.
    random_state : int or RStream, optional
        If None, a seed is drawn and recorded.
    n_jobs : int, optional
        The worker count, as in joblib. The results do not depend on it.
    progress : bool, optional
        Whether to show a progress bar. By default, only in a terminal or notebook.
    output : path, optional
        A directory from which the same call resumes if it is interrupted.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> iris = pbi.load_dataset("iris")
    >>> pbi.compare(iris, ["mean", "vim_knn"], repeats=3, random_state=1).summary().index.tolist()
    ['vim_knn', 'mean']
    """
    frame = as_frame(data).copy()
    if repeats is None:
        repeats = int(np.clip(500_000 // max(frame.size, 1), 3, 20))
    check_count("repeats", repeats, 1, MAX_REPEATS)
    if imputations is None:
        imputations = read_stored_setting(output, "imputations") or "pooled"
    check_choice("imputations", imputations, ("pooled", "each"))
    custom_metrics = parse_custom_metrics(metrics)
    check_keys("ampute_args", ampute_args, ("causes", "strength", "r_args"))
    _check_dependent_options("outcome", outcome, classifiers=classifiers, test=test)
    _check_dependent_options(
        "analysis", analysis, analysis_args=analysis_args, resample=resample or None, truth=truth
    )
    roles = RoleOptions(never_impute, not_predictors, categorical, not_applicable)
    maskable_data = find_candidates(
        frame, columns, withhold_outcome(roles, outcome, frame), real_values
    )
    inputs = {"data": frame, "columns": columns, "outcome": outcome, **vars(roles)}
    if is_format_1(output):
        maskable_data = replace(maskable_data, **find_compared_columns(inputs)._asdict())
    maskings = _build_maskings(mechanism, rate, by, ampute_args or {}, maskable_data)
    if resample and any(masking.is_given for masking in maskings):
        raise ParameterError(
            "resample cannot be combined with a mask passed as mechanism, because resampling "
            "changes the rows. Pass the name of a mechanism."
        )
    prediction_spec = analysis_spec = None
    if outcome is not None:
        if not maskable_data.informative.any():
            raise DataError(f"No column is left from which to predict {outcome!r}. Add one.")
        (outcome_position,) = get_column_positions(frame.columns, [outcome], "outcome")
        test = None if test is None else as_frame(test)
        prediction_spec = build_prediction_spec(frame, outcome_position, classifiers, folds, test)
    if analysis is not None:
        truth = None if truth is None else dict(truth)
        analysis_spec = AnalysisSpec(analysis, analysis_args or {}, resample, truth)
    seed = resolve_run_seed(random_state, output)
    seeds = generate_task_seeds(seed, 3 * repeats)
    plan = ComparisonPlan(
        maskable_data=maskable_data,
        columns=columns,
        roles=roles,
        outcome=outcome,
        methods=_build_imputers(methods, engine or "auto"),
        maskings=maskings,
        seeds=[Seeds(*seeds[i : i + 3]) for i in range(0, len(seeds), 3)],
        prediction=prediction_spec,
        analysis=analysis_spec,
        real_values=real_values,
    )
    # Mask and analyse once before the tasks, so that invalid input raises and is not recorded as a
    # method's failure.
    masked_cells = np.any(
        [plan.draw_mask(Task("cells", k, 0, "")) for k in range(len(maskings))], axis=0
    )
    if outcome is None and analysis is None and not (masked_cells.any() and plan.methods):
        raise ParameterError(
            "There is nothing to compare. Pass methods and a rate that masks some cells, or an "
            "outcome or an analysis."
        )
    scorer = Scorer(maskable_data, custom_metrics, pooled=imputations == "pooled")
    scorer.check_custom_metrics(masked_cells)
    plan = plan.with_common_basis()
    targets = plan.compute_targets()
    settings = {
        "seed": seed,
        "methods": list(plan.methods),
        "mechanism": list(dict.fromkeys(masking.name for masking in maskings)),
        "rate": list(dict.fromkeys(masking.rate for masking in maskings)),
        "repeats": repeats,
        "columns": [
            str(label)
            for label in maskable_data.table.labels(np.flatnonzero(maskable_data.maskable))
        ],
        "by": by,
        "ampute_args": ampute_args,
        "metrics": list(custom_metrics) or None,
        "imputations": imputations,
        "outcome": outcome,
        "classifiers": prediction_spec and list(prediction_spec.classifiers),
        "folds": prediction_spec and prediction_spec.folds,
        "analysis": analysis,
        "analysis_args": analysis_args,
        "resample": resample,
        "truth": truth,
    } | vars(roles)
    inputs |= {
        "methods": list(plan.methods.values()),
        "masks": [(m.mechanism, m.rate, m.by, m.causes, m.strength, m.r_args) for m in maskings],
        "seeds": list(map(tuple, plan.seeds)),
        "metrics": [(m.function, m.columns) for m in custom_metrics.values()] or None,
        "classifiers": classifiers,
        "test": test,
    } | {
        name: settings[name] for name in ("folds", "analysis", "analysis_args", "resample", "truth")
    }
    tasks = list(plan.iter_tasks())
    run = run_tasks(
        _run_task,
        tasks,
        shared=(plan, scorer),
        n_jobs=n_jobs,
        progress=progress,
        output=output,
        name="compare",
        settings=settings,
        inputs=inputs,
        label="Comparing",
        batched=False,
    )
    return build_comparison(
        plan, tasks, run, targets, custom_metrics, settings | {"real_values": real_values}
    )


def _run_task(shared: tuple[ComparisonPlan, Scorer], task: Task) -> Any:
    plan, scorer = shared
    if task.stage != "cells":
        return run_downstream_task(plan, task)
    mask, _ = plan.get_masked_table(task)
    imputation, seconds = plan.impute(task)
    return scorer.score(mask, imputation) | {
        "seconds": seconds,
        "m": imputation.m,
        "provenance": {key: imputation.provenance[key] for key in ("engine", "versions", "blas")},
    }


def _check_dependent_options(required_name: str, value: object, **options: object) -> None:
    if value is None and (passed_names := [name for name in options if options[name] is not None]):
        raise ParameterError(
            f"{format_list(passed_names)} can only be used together with {required_name}."
        )


def _to_list(value: Any) -> list[Any]:
    is_sequence = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    return list(value) if is_sequence else [value]


def _build_maskings(
    mechanisms: Any, rates: Any, by: str, options: Mapping[str, Any], maskable_data: Candidates
) -> list[Masking]:
    maskings = []
    for mechanism in _to_list(mechanisms):
        if (first := Masking(mechanism, 0, by, **options)).is_given:
            masked_fraction = first.draw(maskable_data, None).sum() / max(
                int(maskable_data.cells.sum()), 1
            )
            maskings.append(Masking(mechanism.copy(), float(masked_fraction), **options))
        else:
            maskings += [Masking(mechanism, rate, by, **options) for rate in _to_list(rates)]
    if not maskings or len({(m.name, m.rate) for m in maskings}) < len(maskings):
        raise ParameterError(
            "mechanism and rate must each have at least one value, and each value only once; got "
            f"{[masking.name for masking in maskings]} at rate={rates!r}."
        )
    check_options_apply(maskings)
    return maskings


def _build_imputers(methods: Any, engine: str) -> dict[str, Imputer]:
    check_choice("engine", engine, ("r", "python", "auto"))
    if isinstance(methods, Mapping):
        labels, method_specs = list(methods), list(methods.values())
    else:
        method_specs = _to_list(methods)
        labels = [get_method_label(method) for method in method_specs]
    if reserved_labels := [label for label in labels if label in BASELINES]:
        raise ParameterError(
            f"The label {format_list(reserved_labels)} in methods is a baseline, which is added "
            "automatically with an outcome or an analysis. Remove or relabel it."
        )
    pairs = zip(make_unique_labels(labels), map(make_imputer, method_specs), strict=True)
    return {label: imputer.with_default_engine(engine) for label, imputer in pairs}
