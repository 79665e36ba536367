"""Aggregate the results of a comparison's tasks into its tables, notes and provenance."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from joblib import wrap_non_picklable_objects

from ...common.formatting import format_list
from ...common.notes import Note, as_note, issue_warning
from ...common.provenance import build_provenance
from ...core.r_imputers import format_python_engine_note
from ...data.decode import make_object_index
from ...native.stream import RStream
from ..metrics import NamedMetric
from ..runner.run import Run
from ..runner.task import TaskResult
from .plan import UNMASKED, ComparisonPlan, Task
from .result import RUN_KEYS, Comparison
from .scoring import compute_column_scales, get_statistic_names

_NO_INTERVAL = [np.nan] * 3
_COLUMNS = {
    "runs": ["m", "seconds", "energy_distance"],
    "aucs": ["classifier", "stage", "value"],
    "coefficients": ["term", "reference", "estimate", "conf_low", "conf_high"],
    "failures": ["stage", "classifier", "message"],
}


def build_comparison(
    plan: ComparisonPlan,
    tasks: list[Task],
    run: Run,
    targets: dict[str, float],
    custom_metrics: Mapping[str, NamedMetric],
    settings: Mapping[str, Any],
) -> Comparison:
    """Return the result, and warn once if anything failed, warned or was left empty."""
    rows: dict[str, list[tuple[Any, ...]]] = {name: [] for name in _COLUMNS}
    # The unmasked data is the same under every masking, and was run once for all.
    task_results = [
        (task._replace(masking=k), result)
        for task, result in zip(tasks, run.results, strict=True)
        for k in (range(len(plan.maskings)) if task.method == UNMASKED else [task.masking])
    ]
    for task, result in sorted(task_results, key=lambda pair: (pair[0].repeat, pair[0].masking)):
        masking = plan.maskings[task.masking]
        key = (masking.name, float(masking.rate), task.repeat, task.method)
        for name, row in _iter_table_rows(plan, task, result, targets):
            rows[name].append((*key, *row))
    tables = {name: pd.DataFrame(rows[name], columns=[*RUN_KEYS, *_COLUMNS[name]]) for name in rows}
    scored = [(t.method, v) for t, v in zip(tasks, run.values, strict=True) if t.stage == "cells"]
    tallies = _build_tallies(
        plan, [value for _, value in scored], get_statistic_names(custom_metrics)
    )
    warning_notes = [
        *_iter_failure_notes(tasks, run),
        *_iter_unfilled_notes(tables["runs"], tallies),
    ]
    issue_warning(warning_notes)
    return Comparison(
        data=plan.maskable_data.frame,
        methods=list(plan.methods),
        failures=tables["failures"],
        aucs=_pivot_aucs(tables["aucs"]),
        coefficients=tables["coefficients"],
        seeds=pd.DataFrame(plan.seeds).rename_axis("repeat"),
        notes=[
            *(Note(text, "run_origin") for text in run.origin),
            *(
                Note(text, "definition")
                for text in _iter_definitions(plan, tables["runs"], settings)
            ),
            *map(as_note, plan.notes),
            *_build_engine_notes(plan, scored),
            *warning_notes,
        ],
        provenance=_build_provenance(plan, settings, scored),
        _runs=tables["runs"].astype(dict.fromkeys(_COLUMNS["runs"], float)),
        _custom_metrics={
            name: replace(metric, function=None) for name, metric in custom_metrics.items()
        },
        _tallies=tallies,
        # Methods and models may be lambdas, which pickle rejects. The copy drops the caches.
        _plan=wrap_non_picklable_objects(replace(plan)),
    )


def _iter_table_rows(
    plan: ComparisonPlan, task: Task, result: TaskResult, targets: dict[str, float]
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    value = result.value or {}
    if result.failure is not None:
        yield "failures", (task.stage, None, result.failure)
    if task.stage == "cells":
        yield "runs", tuple(map(value.get, _COLUMNS["runs"]))
    elif task.stage == "analysis":
        for term, target in targets.items():
            yield "coefficients", (term, target, *value.get(term, _NO_INTERVAL))
    elif plan.prediction:
        for name in plan.prediction.classifiers:
            if isinstance(auc := value.get(name, np.nan), str):
                yield "failures", (task.stage, name, auc)
            yield "aucs", (name, task.stage, np.nan if isinstance(auc, str) else auc)


def _pivot_aucs(aucs: pd.DataFrame) -> pd.DataFrame:
    keys = [*RUN_KEYS, "classifier"]
    stages = {name: rows.set_index(keys)["value"] for name, rows in aucs.groupby("stage")}
    return pd.DataFrame(stages).reset_index() if stages else aucs[keys]


def _build_tallies(plan: ComparisonPlan, values: list[Any], names: list[str]) -> pd.DataFrame:
    """Return a row for each run and maskable column, with NaN for a run that failed."""
    positions = np.flatnonzero(plan.maskable_data.maskable)
    table = plan.maskable_data.table.take(positions.tolist())
    columns = compute_column_scales(table).assign(
        column=make_object_index(column.label for column in table.columns),
        place=np.arange(len(positions)),
    )
    tallies = columns.iloc[np.tile(np.arange(len(positions)), len(values))].reset_index(drop=True)
    failed = np.full(len(positions), np.nan)
    for name in names:
        tallies[name] = np.ravel([v["columns"][name][positions] if v else failed for v in values])
    return tallies.assign(run=np.repeat(np.arange(len(values)), len(positions)))


def _iter_failure_notes(tasks: list[Task], run: Run) -> Iterator[Note]:
    """Describe each method's failures and warnings, counting the stages of a run as one."""
    results: defaultdict[str, dict[tuple[int, int], TaskResult]] = defaultdict(dict)
    for task, result in zip(tasks, run.results, strict=True):
        if task.stage.endswith("auc") and result.value:
            errors = [f"{k}: {v}" for k, v in result.value.items() if isinstance(v, str)]
            result = result._replace(failure=" ".join(errors) or None)
        method_results, key = results[task.method], (task.masking, task.repeat)
        previous = method_results.get(key, result)
        method_results[key] = result._replace(
            failure=previous.failure or result.failure,
            warnings=(*previous.warnings, *result.warnings),
        )
    for method, method_results in results.items():
        for line in Run([*method_results.values()]).notes(max_messages=3):
            yield Note(f"{method}: {line}", "task_message", "warning")


def _iter_unfilled_notes(runs: pd.DataFrame, tallies: pd.DataFrame) -> Iterator[Note]:
    unfilled_rows = tallies[tallies["unfilled"] > 0]
    for method, columns in unfilled_rows.groupby(runs["method"].to_numpy()[unfilled_rows["run"]])[
        "column"
    ]:
        yield Note(
            f"{method}: Masked cells stayed empty in {format_list(dict.fromkeys(columns))}. They "
            "are scored as the column's mean or mode, and the method ranks after those that fill "
            "all.",
            "unfilled_cells",
            "warning",
            dict.fromkeys(columns),
        )


def _iter_definitions(
    plan: ComparisonPlan, runs: pd.DataFrame, settings: Mapping[str, Any]
) -> Iterator[str]:
    if any(masking.rate for masking in plan.maskings) and plan.methods:
        yield (
            "scaled_error is each column's error in the masked cells relative to that of its mean "
            "or mode, averaged over the columns that vary: 0 is perfect, about 1 is no better."
        )
        if runs["energy_distance"].notna().any():
            yield (
                "energy_distance compares the distribution of the completed rows with that of the "
                "true ones: about 0 is perfect, and sampling error can make it slightly negative."
            )
        if multiple_imputers := list(
            dict.fromkeys(runs.loc[runs["m"].astype(float) > 1, "method"])
        ):
            yield f"The multiple imputations of {format_list(multiple_imputers)} are scored " + (
                "by their mean or vote, except for variances, correlations and the energy distance."
                if settings["imputations"] == "pooled"
                else "one by one, and the scores averaged. Random draws have larger errors than "
                "point predictions by design; imputations='pooled' scores their mean."
            )
    if any(masking.is_given for masking in plan.maskings):
        yield "Your mask is the same in every repeat, so the intervals ignore variation over masks."
    if mar := next(
        (masking for masking in plan.maskings if masking.name == "mar" and masking.rate), None
    ):
        causes, is_random = mar.resolve_causes(plan.maskable_data)
        cause_names = format_list(plan.maskable_data.table.labels(np.flatnonzero(causes)))
        if is_random:
            cause_names = f"one of {cause_names}, drawn anew in each repeat"
        yield f"Under 'mar', the masking depends on {cause_names}. A cause is not masked."
    if plan.prediction:
        yield (
            f"The outcome {plan.outcome!r} is withheld from the imputers, which are fitted on "
            "training rows only. The baselines train and test on complete rows only: "
            "'complete_cases' after masking, and 'unmasked' before."
        )
    if plan.analysis:
        yield plan.analysis.reference_note
        if plan.prediction:
            yield "For the analysis, unlike for prediction, the imputers do see the outcome."
        yield (
            "A single imputation gets the model's own interval, which ignores imputation "
            "uncertainty."
        )
        if callable(plan.analysis.model):
            yield "For a function, a complete case has a value in every column, used or not."
        if plan.analysis.truth is None and plan.maskable_data.table.missing_counts.any():
            yield "The data has missing values, so that reference comes from complete cases."


def _build_engine_notes(plan: ComparisonPlan, scored: list[tuple[str, Any]]) -> list[Note]:
    engine_by_method = {
        label: value["provenance"]["engine"] for label, value in scored if value is not None
    }
    python_methods = [
        label
        for label, method in plan.methods.items()
        if engine_by_method.get(label) == "python" and method.parameters().get("engine") == "auto"
    ]
    return (
        [Note(format_python_engine_note(python_methods), "python_engine")] if python_methods else []
    )


def _build_provenance(
    plan: ComparisonPlan, settings: Mapping[str, Any], scored: list[tuple[str, Any]]
) -> dict[str, Any]:
    record = build_provenance("compare", settings, RStream(settings["seed"]).record())
    used = {method: value["provenance"] for method, value in scored if value is not None}
    for method_record in used.values():
        record["versions"] |= method_record["versions"]
        if method_record["engine"] == "r":
            record |= {"engine": "r", "blas": method_record["blas"]}
    record["methods"] = {
        label: {"estimator": " ".join(repr(method).split()), **used.get(label, {})}
        for label, method in plan.methods.items()
    }
    return record
