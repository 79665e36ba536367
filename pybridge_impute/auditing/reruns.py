"""Reruns of the scripts' own R code downstream of substituted imputations.

A rerun keeps the script's number of imputations, which its code may assume. It has one of four
kinds. "original" repeats the script's cells, and must give its estimates. "seed" draws them again.
"repaired" draws them by the valid default. "single" repeats one such table `m` times, which turns
an analysis of one, stacked or averaged tables into one that Rubin's rules can pool across reruns.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np
import pandas as pd

from ..common.progress import report_progress
from .budget import TimeBudget
from .conclusions import (
    REPAIRED_M,
    SEED_BATCH_SIZE,
    SEED_COUNT,
    AuditedModel,
    combine_estimates,
    has_same_estimates,
)
from .process import Session
from .records import RecordedModel, Recording, RunEvent, read_recording
from .replay import AuditedCall
from .substitutes import Substitutes

# More calls of one formula in one statement are a simulation or a resampling method.
_MAX_CALLS_PER_MODEL = 50
_SINGLE_RERUNS_PER_SEED = 2


class Reruns:
    """Finds the models that depend on imputed values, and reruns them for at most `timeout`."""

    def __init__(
        self, session: Session, recording: Recording, calls: list[AuditedCall], timeout: float
    ) -> None:
        self._session, self._recording = session, recording
        self._deadline = time.time() + timeout
        self._kinds = {0: "script"}
        self._fits = dict(recording.fits)
        self._failures: list[RunEvent] = []
        self._substitutes: dict[str, Substitutes] = {}
        repetitions: defaultdict[str | None, Iterator[int]] = defaultdict(count)
        for audited in calls:
            if (call := audited.call).is_source:
                models = [model for model in recording.models if call.id in model.sources]
                repetition = next(repetitions[audited.initial_call.call.data])
                self._substitutes[call.id] = Substitutes(audited, models, repetition)
        self._simulations = set(filter(self._is_simulation, recording.models))

    def check_models(self, budget: float) -> list[AuditedModel]:
        """Return the models with their reruns. `budget` limits those beyond the minimum."""
        time_budget = TimeBudget(budget)
        records = [r for r in self._recording.models if (0, r.number) in self._fits]
        pooled = [record for record in records if record.is_pooled]
        unpooled = [r for r in records if not r.is_pooled and not self._is_pooled_later(r, pooled)]
        checked = [*unpooled, *(pooled if budget else ())]
        original_run = self._rerun("original", (r for r in checked if r not in self._simulations))
        probe_run = self._rerun("single", (r for r in unpooled if r not in self._simulations))
        self._read_results()
        models: list[AuditedModel] = []
        for record in records:
            if record in pooled or record in unpooled:
                for model in self._split_calls(record, probe_run):
                    if not any(_is_duplicate(model, other) for other in models):
                        model.reason = model.reason or self._verify(model, original_run, budget)
                        models.append(model)
        # The sequence of reruns is fixed. The budget can only end it early.
        pending = [model for model in models if not model.reason]
        for round_count in range(1, SEED_COUNT + 1):
            if not pending:
                break
            self._run_round(round_count - 1, pending, time_budget)
            report_progress(round_count, SEED_COUNT, may_stop_early=True)
            if not time_budget.remaining_seconds:
                pending = [model for model in pending if round_count < model.min_seed_count]
            elif round_count % SEED_BATCH_SIZE == 0:
                self._collect_results(pending)
                pending = [model for model in pending if model.needs_reruns]
        self._collect_results(models)
        return models

    def _collect_results(self, models: list[AuditedModel]) -> None:
        self._read_results()
        for model in models:
            self._collect_reruns(model)

    def _can_rerun(self) -> bool:
        return not self._session.exit_message and time.time() < self._deadline

    def _rerun(self, kind: str, records: Iterable[RecordedModel]) -> int:
        """Rerun the statements that lead to `records`, and return the run's number."""
        numbers, run = {record.number for record in records if record.sources}, len(self._kinds)
        self._kinds[run] = kind
        if numbers and self._can_rerun():
            command = {
                "kind": kind,
                "number": run,
                "seed": 100_003 * run,
                "deadline": self._deadline,
            }
            self._session.send_reply({k: [v] for k, v in command.items()} | {"models": numbers})
            self._session.serve_requests(
                lambda id: (
                    self._substitutes[id].build_reply(kind) if id in self._substitutes else {}
                ),
                self._deadline,
            )
        return run

    def _run_round(self, index: int, models: list[AuditedModel], budget: TimeBudget) -> None:
        self._rerun("seed", (model.record for model in models))
        repaired = [
            m for m in models if m.m > 1 and index * m.m < REPAIRED_M and self._has_repairs(m)
        ]
        self._rerun("repaired", (model.record for model in repaired))
        for _ in range(_SINGLE_RERUNS_PER_SEED if budget.remaining_seconds else 1):
            self._rerun("single", (m.record for m in models if self._needs_single_reruns(m)))
        for model in models:
            model.has_all_reruns = index + 1 == SEED_COUNT and self._can_rerun()

    def _get_substitutes(self, record: RecordedModel) -> list[Substitutes]:
        return [self._substitutes[id] for id in record.sources if id in self._substitutes]

    def _has_repairs(self, model: AuditedModel) -> bool:
        return any(substitutes.is_repairable for substitutes in self._get_substitutes(model.record))

    def _needs_single_reruns(self, model: AuditedModel) -> bool:
        """Return whether an unpooled model's "single" reruns differ from its "seed" reruns."""
        calls = [substitutes.audited.call for substitutes in self._get_substitutes(model.record)]
        has_many_tables = any(call.m > 1 and call.name != "Hmisc::aregImpute" for call in calls)
        return model.m == 1 and (has_many_tables or self._has_repairs(model))

    def _read_results(self) -> None:
        if any(self._session.records.glob("rerun-*")):
            results = read_recording(self._session.records, "rerun")
            self._fits |= results.fits
            self._failures = results.events

    def _is_pooled_later(self, record: RecordedModel, pooled: list[RecordedModel]) -> bool:
        """Return whether a pooling function received the fits of `record`."""
        fits = self._fits[0, record.number]
        if len(fits) == 1:
            return False
        means = combine_estimates(fits)["estimate"].to_numpy()
        return any(
            other.label == record.label
            or np.isclose(table[["estimate"]].to_numpy(), means, 1e-9, 0).any()
            for other in pooled
            for table in self._fits[0, other.number]
        )

    def _is_simulation(self, record: RecordedModel) -> bool:
        """Return whether `record` has too many calls, given one for each completed table."""
        table_counts = (s.audited.call.m for s in self._get_substitutes(record))
        m = 1 if record.is_pooled else max(table_counts, default=1)
        return len(self._fits.get((0, record.number), ())) > _MAX_CALLS_PER_MODEL * m

    def _split_calls(self, record: RecordedModel, probe_run: int) -> Iterator[AuditedModel]:
        """Yield the models among the calls of `record` whose data has imputed values."""
        fits, probes = self._fits[0, record.number], self._fits.get((probe_run, record.number), [])
        groups = [[index] for index in range(len(fits))]
        reason = ""
        if not record.is_pooled and len(probes) == len(fits):
            # Fits to different completed tables are equal when those tables are.
            by_estimates: dict[bytes, list[int]] = {}
            for index, probe in enumerate(probes):
                by_estimates.setdefault(probe["estimate"].to_numpy().tobytes(), []).append(index)
            groups = [
                indices if len({fits[i]["estimate"].sum() for i in indices}) > 1 else indices[:1]
                for indices in by_estimates.values()
                if not all(has_same_estimates(fits[i], probes[i]) for i in indices)
            ]
        elif not record.is_pooled:
            groups, reason = groups[:1], self._describe_failure(record)
        if len(groups) > _MAX_CALLS_PER_MODEL or record in self._simulations:
            groups, reason = groups[:1], "It is one of many fits in a loop, as in a simulation."
        for indices in groups:
            script = combine_estimates([fits[index] for index in indices])
            yield AuditedModel(record, indices, script, reason=reason)

    def _get_estimates(self, model: AuditedModel, run: int) -> pd.DataFrame | None:
        """Return the model's estimates in a run that made the same calls as the script."""
        fits = self._fits.get((run, model.record.number), [])
        if len(fits) != len(self._fits[0, model.record.number]):
            return None
        return combine_estimates([fits[index] for index in model.indices])

    def _verify(self, model: AuditedModel, original_run: int, budget: float) -> str:
        """Return why reruns cannot check a model, or ""."""
        if not model.record.sources:
            return "Its imputations were not made by a call that the audit can repeat."
        if not budget:
            return "`budget` (--budget) is 0."
        if (estimates := self._get_estimates(model, original_run)) is None:
            return self._describe_failure(model.record)
        if not has_same_estimates(model.script, estimates):
            return "Its code gives other estimates when it is run again on the same imputations."
        return ""

    def _describe_failure(self, record: RecordedModel) -> str:
        if time.time() >= self._deadline or self._session.exit_message == "timeout":
            return "Its reruns did not finish within `timeout` (--timeout)."
        if self._session.exit_message:
            return f"It was not rerun. {self._session.exit_message}"
        failures = sorted(
            self._failures, key=lambda e: (e.file, e.line) != (record.file, record.line)
        )
        detail = (
            f" Line {failures[0].line} of {failures[0].file}: {failures[0].text}"
            if failures
            else ""
        )
        return f"Its code does not give this model with other imputations.{detail}"

    def _collect_reruns(self, model: AuditedModel) -> None:
        def collect(kind: str) -> list[pd.DataFrame]:
            runs = (run for run, other in self._kinds.items() if other == kind)
            return [t for run in runs if (t := self._get_estimates(model, run)) is not None]

        all_substitutes = self._get_substitutes(model.record)
        for substitutes in all_substitutes:
            model.notes += [note for note in substitutes.notes if note not in model.notes]
        model.seeds = collect("seed")
        if model.m > 1:
            tables = collect("repaired") if self._has_repairs(model) else model.seeds
            model.repaired = tables[: math.ceil(REPAIRED_M / model.m)]
        else:
            model.repaired = collect("single") if self._needs_single_reruns(model) else model.seeds
            imputations = [substitutes.audited for substitutes in all_substitutes]
            row_count = max(
                (len(a.data) for a in imputations if a.data is not None), default=np.inf
            )
            m = imputations[-1].call.m if imputations else 1
            model.is_stacked = m > 1 and model.record.row_count in (
                m * row_count,
                (m + 1) * row_count,
            )
            if model.is_stacked:
                model.repaired = [t.assign(variance=m * t["variance"]) for t in model.repaired]
        if model.reason:
            return
        if min(len(model.seeds), len(model.repaired)) < model.min_seed_count:
            model.reason = self._describe_failure(model.record)
        elif (model.script["lambda"] > 1e-3).any() and all(
            has_same_estimates(model.script, table) for table in model.seeds
        ):
            model.reason = "Its imputations were not made by a call that the audit can repeat."


def _is_duplicate(model: AuditedModel, other: AuditedModel) -> bool:
    """Return whether two models have the same estimates and the same variances."""
    return has_same_estimates(model.script, other.script) and np.allclose(
        model.script["variance"], other.script["variance"], 1e-4, 0, equal_nan=True
    )
