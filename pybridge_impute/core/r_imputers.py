"""Base classes of the methods that run an R package."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from ..common import progress
from ..common.checks import check_choice, check_duration, check_flags, check_keys
from ..common.formatting import format_list
from ..data.arrays import Floats, get_true_indices
from ..data.encode import get_content_type
from ..data.roles import Roles
from ..errors import ParameterError
from ..native.stream import RStream
from ..r.environments import Packages
from ..r.session import call_r
from ..r.to_r import to_string_array
from .engines import EngineSelector, FallbackEngineSelector, NeedsR
from .estimator import Imputer
from .task import Fill, Job, RCall

_SLOW_IN_R_SECONDS = 10
_PYTHON_ENGINE_HINT = 'engine="python" is far faster'


@dataclass(kw_only=True, eq=False, repr=False)
class PackageImputer(Imputer):
    """An imputer that returns the imputed values of an R package.

    Parameters
    ----------
    timeout : float, optional
        Seconds after which the R process is terminated.
    r_args : dict, optional
        Further arguments, by R's names. An unknown name is an error.
    r_environment : REnvironment or list of str, optional
        The R to run in, from `create_r_environment`. The default is the default R.
    """

    timeout: float | None = None
    r_args: Mapping[str, Any] | None = None
    r_environment: Packages | None = None

    engines: ClassVar[tuple[str, ...]] = ("r",)
    packages: ClassVar[tuple[str, ...]]
    known_r_args: ClassVar[Collection[str]] = ()

    def check_parameters(self) -> None:
        check_keys("r_args", self.r_args, self.get_known_r_args())

    def get_known_r_args(self) -> Collection[str]:
        """Return the names that `r_args` may have."""
        return self.known_r_args

    @property
    def r_packages(self) -> tuple[str, ...] | None:
        return self.packages

    def get_r_environment(self) -> Packages | None:
        return self.r_environment

    def call_r(
        self, r_call: RCall, stream: RStream, /, **extra_inputs: object
    ) -> tuple[list[Floats], dict[str, Any]]:
        """Run `r_call`. Return the imputed values of each column, and the rest of R's reply."""
        arguments, watch = enable_progress_output(r_call)
        reply: dict[str, Any] = call_r(
            r_call.script,
            "impute",
            {"data": r_call.table, "arguments": arguments, **extra_inputs},
            rng=stream.state,
            timeout=self.timeout,
            columns=r_call.table.columns,
            watch=watch,
            r_environment=self.get_r_environment(),
        )
        return np.split(reply.pop("cells"), np.cumsum(reply.pop("counts"))[:-1]), reply


@dataclass(kw_only=True, eq=False, repr=False)
class TwoEngineImputer(PackageImputer):
    """A method of an R package that also has a Python engine.

    Parameters
    ----------
    engine : {"r", "python", "auto"}, optional
        "r" runs the R package. "python" needs no R and is far faster. "auto" uses Python if it
        supports the options, and otherwise R. The default is R, or Python if R is unavailable.
    strings_as_factors : bool, default True
        False passes text columns to R as character vectors, as ``read.csv`` does. The packages
        mishandle those, so it requires ``verbatim=True``. Use it to reproduce an R script.
    """

    engine: str | None = None
    strings_as_factors: bool = True

    engines = ("r", "python")
    python_r_args: ClassVar[Collection[str]] = ()

    def check_parameters(self) -> None:
        super().check_parameters()
        if unsupported := [name for name in self.r_args or () if name not in self.python_r_args]:
            self.require_r_engine(f"r_args {format_list(unsupported)}")
        if self.timeout is not None:
            self.require_r_engine("timeout")
        if self.r_environment is not None:
            self.require_r_engine("r_environment")
        check_flags(strings_as_factors=self.strings_as_factors)
        if not self.strings_as_factors:
            if not self.verbatim:
                raise ParameterError(
                    f"R's {self.name} mishandles text that is not a factor, so "
                    "strings_as_factors=False needs verbatim=True."
                )
            self.require_r_engine("strings_as_factors=False")

    def resolve_roles(self, frame: pd.DataFrame) -> Roles:
        roles = super().resolve_roles(frame)
        if self.strings_as_factors:
            return roles
        text = {
            p for p, (_, series) in enumerate(frame.items()) if get_content_type(series) == "text"
        }
        return replace(roles, characters=frozenset(text) - roles.categorical)

    def build_text_arguments(self, job: Job, consequence: str) -> dict[str, object]:
        """Return the R argument that converts factors back to text, and note `consequence`."""
        columns = job.table.columns
        if not (
            text := get_true_indices(
                [column.position in job.roles.characters for column in columns]
            )
        ):
            return {}
        if job.for_fit:
            raise ParameterError(
                "fit and transform do not support strings_as_factors=False. Use impute."
            )
        job.notes.repair(
            f"Given {job.names(text)} as text, R's {self.name} {consequence}.",
            "",
            code="character_columns",
            columns=job.table.labels(text),
        )
        return {"characters": to_string_array(columns[j].r_name for j in text)}

    @property
    def r_packages(self) -> tuple[str, ...] | None:
        return self.packages if self.engine in (None, "r") else None

    def select_engine(self) -> EngineSelector[Self]:
        if self.engine is not None:
            check_choice("engine", self.engine, (*self.engines, "auto"))
        return FallbackEngineSelector(self, self.name, self.engine)

    def with_default_engine(self, engine: str) -> Self:
        return self.with_parameters(engine=self.engine or engine)

    def check_estimated_duration(
        self, job: Job, r_seconds: float, python_seconds: float, hint: str
    ) -> None:
        """Raise a `LimitError` if the estimated duration is too long and `timeout` is not set."""
        if self.engine == "python":
            check_duration(self.name, python_seconds, hint)
        elif self.timeout is None:
            check_duration(f"{self.name} in R", r_seconds, f'{hint} engine="python" is faster.')
            if r_seconds > _SLOW_IN_R_SECONDS:
                job.notes.remark(f"This job is long in R; {_PYTHON_ENGINE_HINT}.", code="slow_in_r")
                if activity := progress.get_current_activity():
                    activity.hint = _PYTHON_ENGINE_HINT

    def require_r_engine(self, feature: str) -> None:
        """Raise `NeedsR` for the option or method named by `feature`, unless the engine is R."""
        if self.engine != "r":
            raise NeedsR(feature)


def format_python_engine_note(labels: Iterable[str]) -> str:
    """Return the note for methods that ran on the Python engine by default."""
    return f'{format_list(labels)} ran on the Python engine; engine="r" runs R.'


def to_r_argument(value: object) -> object:
    """Convert an option for R: a list or tuple of scalars becomes a vector."""
    if isinstance(value, list | tuple) and value and all(np.isscalar(item) for item in value):
        return np.array(value)
    return value


@dataclass(kw_only=True, eq=False, repr=False)
class RMethod(PackageImputer):
    """Base class of a method that calls an R function. Set `function` and `packages`.

    Attributes
    ----------
    function : str
        R code whose value is a function, such as ``"VIM::hotdeck"``. It receives a data frame with
        syntactic column names and with text as factors, and `r_arguments`. It returns the completed
        data frame, with its rows in the same order, or a list of `imputations` such frames.
        A named list in the result's attribute ``details`` is passed to `convert_details`.
    packages : tuple of str
        The R packages that it needs. Their versions are recorded.
    known_r_args : tuple of str
        The arguments that users may pass in `r_args`.
    """

    function: ClassVar[str]

    def r_arguments(self, job: Job) -> Mapping[str, object]:
        """Return the function's other arguments. They are passed to R as values, never as code.

        ``job.r_names`` returns the names of columns in R. An argument that is None is omitted.
        """
        return {}

    def convert_details(self, job: Job, details: dict[str, Any]) -> dict[str, Any]:
        """Convert the diagnostics that the function returned, for `Imputation.details`."""
        return details

    def fill(self, job: Job, stream: RStream) -> Fill:
        options = {**self.r_arguments(job), **(self.r_args or {})}
        arguments = {
            name: to_r_argument(value) for name, value in options.items() if value is not None
        }
        reply = call_r(
            "method",
            "impute",
            {"code": self.function, "data": job.table, "arguments": arguments},
            rng=stream.state,
            timeout=self.timeout,
            columns=job.table.columns,
            user_code=True,
            r_environment=self.get_r_environment(),
        )
        tables = reply["tables"]
        if len(tables) != self.imputations:
            raise ParameterError(
                f"The R function of {self.name} returned {len(tables)} tables, but the method "
                f"declares {self.imputations} imputations. Set its `imputations` to {len(tables)}."
            )
        cells = {
            j: np.array([table[j] for table in tables])
            for j in get_true_indices(job.table.missing_counts)
        }
        details = self.convert_details(job, reply["details"] or {})
        return Fill(cells, details, RCall("method", job.table, arguments, function=self.function))


class _Trace(NamedTuple):
    flag: str  # The argument that enables verbose output. It does not affect the result.
    step_pattern: str  # A regular expression that matches once per completed step.
    count_steps: Callable[[Mapping[str, Any]], int]
    may_stop_early: bool = False


_TRACES = frozendict(
    mice=_Trace("printFlag", r"(?m)^ +\d+ +\d+ .*\n", lambda args: args["m"] * args["maxit"]),
    vim_knn=_Trace("trace", r"items of ?variable", lambda args: len(args["variable"])),
    missforest=_Trace("verbose", r"done!", lambda args: args["maxiter"], may_stop_early=True),
)


def enable_progress_output(
    r_call: RCall,
) -> tuple[Mapping[str, object], Callable[[str], None] | None]:
    """Return a call's arguments and, if progress is displayed, a parser of its console output."""
    activity, trace = progress.get_current_activity(), _TRACES.get(r_call.script)
    if activity is None or trace is None or not (step_count := trace.count_steps(r_call.arguments)):
        return r_call.arguments, None

    def report_progress(output: str) -> None:
        if completed_count := len(re.findall(trace.step_pattern, output)):
            activity.report(
                min(completed_count, step_count), step_count, may_stop_early=trace.may_stop_early
            )

    return {**r_call.arguments, trace.flag: True}, report_progress
