"""The R engine: calls ``mice()`` and converts its reply."""

from dataclasses import replace
from importlib.resources import files
from typing import Any

import numpy as np

from ...core.r_imputers import TwoEngineImputer
from ...core.task import Job, RCall
from ...data.arrays import Floats, get_true_indices
from ...native.mice.spec import Start
from ...native.stream import RStream
from ...r.session import restore_user_names
from ...r.to_r import to_string_array
from .diagnostics import LoggedEvent, MiceRun
from .extensions import find_extension_packages, list_dependencies
from .r_arguments import build_mice_arguments, format_final_steps
from .spec import MiceSpec


class REngine:
    """Runs a specification with R's ``mice::mice``."""

    def __init__(self, imputer: TwoEngineImputer, job: Job, spec: MiceSpec, maxit: int) -> None:
        self.imputer, self.job, self.spec, self.maxit = imputer, job, spec, maxit
        self.arguments = {"maxit": maxit, **build_mice_arguments(job, spec), "printFlag": False}
        self.arguments |= imputer.build_text_arguments(
            job, "neither imputes them nor predicts from them"
        )
        self.extensions = find_extension_packages(imputer, spec.methods)

    def _build_call(self, m: int, **extra_arguments: object) -> RCall:
        arguments = {"m": m, **self.arguments, **extra_arguments}
        return RCall("mice", self.spec.table, arguments, tuple(self.spec.constants))

    def run(self, m: int, stream: RStream, start: Start | None) -> MiceRun:
        """Run `m` chains from `stream`, continuing from `start` if it is not None."""
        columns, extra_arguments = self.spec.table.columns, {}
        if start:
            cells = {columns[j].r_name: list(drawn) for j, drawn in start.cells.items()}
            extra_arguments["start"] = {"cells": cells, "iteration": start.iteration}
        origin = {"seed": stream.seed, "is_unused": stream.is_unused}
        options = [self.spec.options, *self.spec.blots.values()]
        dependencies = list_dependencies(self.spec.methods, self.spec.version, options)
        reply = self.imputer.call_r(
            self._build_call(m, **extra_arguments),
            stream,
            stream=origin,
            dependencies=to_string_array(dependencies),
            extensions=to_string_array(self.extensions),
        )
        return _parse_reply(self.job, self.spec, *reply, (len(columns), self.maxit, m), stream)

    def export_call(self, m: int) -> RCall:
        """Return the call, with the R code that an exported script needs to repeat it."""
        spec, scripts = self.spec, files("pybridge_impute.r") / "scripts"
        function, extra_arguments, code = "mice::mice", "", ""
        if "formulas" in self.arguments:
            function, code = "staged_mice", (scripts / "mice_staged.R").read_text()
        if spec.full_rank:
            function, extra_arguments = "repaired_mice", f", run = {function}"
            names = ["class_models.R", "mice_corrected.R"] if spec.corrected else []
            code += "".join((scripts / name).read_text() for name in [*names, "mice_repaired.R"])
        for package in self.extensions:  # Loading a package can advance the random stream.
            code += f"seed <- .Random.seed; library({package}); .Random.seed <<- seed\n"
        final_steps = format_final_steps(self.job, spec)
        if spec.independent_chains:
            chain_call = f"mice::complete({function}(..., m = 1, seed = seed{extra_arguments}))"
            tables = f"lapply(sample.int(.Machine$integer.max, m), function(seed) {chain_call})"
        elif code or final_steps:
            tables = f'mice::complete({function}(..., m = m{extra_arguments}), "all")'
        else:
            return self._build_call(m)
        code += f"lapply({tables}, {final_steps})" if final_steps else tables
        return replace(
            self._build_call(m), script="method", function=f"function(..., m) {{\n{code}\n}}"
        )


def _parse_reply(
    job: Job,
    spec: MiceSpec,
    cells: list[Floats],
    reply: dict[str, Any],
    shape: tuple[int, int, int],
    stream: RStream,
) -> MiceRun:
    """Convert R's reply to a run. `shape` is the number of columns, iterations and imputations."""
    if np.any(reply["unfitted"]):
        lme4_columns = [j for j in spec.modelled() if spec.method(j).uses_lme4]
        job.notes.refuse(
            f"lme4 could not fit the model for {job.names(lme4_columns)}, so mice kept random "
            "values.",
            "Assign a cluster the code -2 in predictor_matrix, and simplify the model. lme4 "
            "also fails on donors, r_args and the repair of collinear columns: put such "
            "options in blots, or use '2l.pan' or '2l.norm'.",
            code="lme4_failed",
            columns=job.table.labels(lme4_columns),
        )
    columns, (*_, m) = spec.table.columns, shape
    methods = {block.name: block.method for block in spec.blocks()}
    events = [
        LoggedEvent(
            iteration,
            imputation,
            restore_user_names(block, columns),
            methods.get(block, method) if iteration else method,
            restore_user_names(out, columns),
        )
        for iteration, imputation, block, method, out in zip(*reply["events"], strict=True)
    ]
    return MiceRun(
        spec.with_methods(dict.fromkeys(get_true_indices(~reply["imputed"]), "")),
        {j: drawn.reshape(m, -1) for j, drawn in enumerate(cells) if len(drawn)},
        reply["mean"].reshape(shape, order="F"),
        reply["variance"].reshape(shape, order="F"),
        events,
        stream.state,
    )
