"""The driver of `bootstrap`, `validate` and `sensitivity`.

Each of them fits a model to the original data, refits it in many independent tasks (resamples or
deltas) and summarises the tasks' values. They supply the fit and the summary. `Driver` resolves the
seed and the engine, runs the tasks, applies the failure policy, and builds notes and provenance.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd

from ..common.formatting import format_list
from ..common.notes import Note, Notes
from ..common.provenance import build_provenance
from ..core.estimator import Imputer
from ..core.r_imputers import format_python_engine_note
from ..data.arrays import Floats
from ..errors import DataError
from ..native.stream import Seed
from .runner.checkpoint import OutputDirectory
from .runner.run import Run, generate_task_seeds, resolve_run_seed, run_tasks

# The label of the progress bar, by the name of the public function.
_PROGRESS_LABELS = frozendict(
    bootstrap="Bootstrapping", validate="Validating", sensitivity="Shifting"
)


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """The computation to repeat, and what identifies it in a run directory.

    Attributes
    ----------
    function : callable
        Called as ``function(shared, task)``, where `task` is a seed or a point of the delta grid.
    shared : object
        The state that all tasks read.
    settings, inputs : mapping
        As for `run_tasks`. The driver adds the setting "seed" and the inputs "data" and "method".
    original_values : mapping of ndarray
        The values of the fit to the original data, which are stored with those of the tasks.
    """

    function: Callable[[Any, Any], Any]
    shared: Any
    settings: Mapping[str, object]
    inputs: Mapping[str, object]
    original_values: Mapping[str, Floats]


@dataclass(frozen=True, eq=False)
class Driver:
    """The state of one call of `bootstrap`, `validate` or `sensitivity`, which `name` names."""

    name: str
    frame: pd.DataFrame
    imputer: Imputer
    seed: int
    n_jobs: int | None
    progress: bool | None
    output: OutputDirectory | None
    notes: Notes = field(default_factory=Notes)

    @classmethod
    def from_arguments(
        cls,
        name: str,
        frame: pd.DataFrame,
        imputer: Imputer,
        random_state: Seed,
        n_jobs: int | None,
        progress: bool | None,
        output: OutputDirectory | None,
    ) -> Self:
        """Default the engine to "auto", and resolve the seed.

        The seed comes from `random_state`, else from the imputer's, else from the run stored in
        `output`. If none has one, a new seed is drawn.
        """
        seed = resolve_run_seed(
            imputer.random_state if random_state is None else random_state, output
        )
        return cls(name, frame, imputer.with_default_engine("auto"), seed, n_jobs, progress, output)

    @property
    def original_seed(self) -> int:
        """The seed of the fit to the original data, which no resample uses."""
        return generate_task_seeds(self.seed, 1)[0]

    def record_engine(self, engines: Collection[str]) -> None:
        """Add a note if `engines` includes "python" and the user did not request it."""
        if self.imputer.parameters().get("engine") == "auto" and "python" in engines:
            self.notes.remark(format_python_engine_note([self.imputer.name]), code="python_engine")

    def run_resamples(self, spec: TaskSpec, resample_count: int) -> Run:
        """Run one task for each resample seed. Raise DataError if more than half of them fail."""
        run = self._run_tasks(
            spec, generate_task_seeds(self.seed, resample_count + 1)[1:], batched=True
        )
        failures = run.failures
        summary = f"{len(failures):,} of {resample_count:,} resamples failed"
        if len(failures) > resample_count / 2:
            raise DataError(
                f"{summary}, so the remaining ones are not representative. The first: "
                f"{next(iter(failures.values()))}"
            )
        for message in run.notes("resamples"):
            self.notes.remark(message, code="task_message")
        if failures:
            self.notes.caution(
                f"{summary} and were left out, which can make intervals too narrow. The result's "
                "failures attribute has the error messages.",
                code="failed_resamples",
            )
        return run

    def run_grid(self, spec: TaskSpec, points: Sequence[tuple[float, ...]]) -> Run:
        """Run one task for each point of a delta grid. Raise DataError if all of them fail."""
        run = self._run_tasks(spec, points, batched=False)
        run.check_any_succeeded("deltas")
        for index, message in run.failures.items():
            self.notes.caution(
                f"At delta {format_list(points[index])} there is no result: {message}",
                code="task_message",
            )
        for message in run.origin:
            self.notes.remark(message, code="run_origin")
        for message in dict.fromkeys(text for result in run.results for text in result.warnings):
            if message not in self.notes.lines:
                self.notes.caution(f"At some deltas: {message}", code="task_message")
        return run

    def collect_notes(self, original_notes: Iterable[Note] = ()) -> list[Note]:
        """Issue the call's warnings, and return `original_notes` followed by the call's notes."""
        self.notes.announce()
        return list(dict.fromkeys([*original_notes, *self.notes.lines]))

    def build_provenance(self, parameters: Mapping[str, object], **entries: Any) -> dict[str, Any]:
        """Return the call's provenance record, with its seed and the additional `entries`."""
        return build_provenance(self.name, parameters, {"seed": self.seed}) | entries

    def _run_tasks(self, spec: TaskSpec, tasks: Iterable[Any], *, batched: bool) -> Run:
        return run_tasks(
            spec.function,
            tasks,
            shared=spec.shared,
            n_jobs=self.n_jobs,
            progress=self.progress,
            output=self.output,
            name=self.name,
            settings={**spec.settings, "seed": self.seed},
            inputs={"data": self.frame, "method": self.imputer, **spec.inputs},
            whole_data=spec.original_values,
            label=_PROGRESS_LABELS[self.name],
            batched=batched,
        )
