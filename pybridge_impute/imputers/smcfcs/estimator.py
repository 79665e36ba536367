"""The `SMCFCS` estimator."""

from dataclasses import dataclass, replace

from ...common.checks import check_choice, check_count
from ...core.estimator import Imputer
from ...core.task import Fill, Job, RowModel
from ...data.arrays import Floats
from ...data.scaling import Units
from ...errors import ParameterError
from ...formula.parser import Formula
from ...native.mice.spec import Family
from ...native.stream import RStream
from ..mice.analysis import find_outcomes
from ..mice.continuation import build_fill
from ..mice.engines import check_workload
from ..mice.estimator import Mice
from ..mice.retries import run_with_retries
from ..mice.units import choose_mice_units
from .model import FAMILIES
from .spec import build_spec

# The likelihood for each value of `model`. That of "glm" is given by `family`.
_MODELS: frozendict[str, Family | None] = frozendict(lm="linear", glm=None, coxph="cox")


@dataclass(kw_only=True, eq=False, repr=False)
class SMCFCS(Imputer):
    """Multiple imputation that is compatible with the analysis model (Bartlett et al. 2015).

    `analysis` is required: one formula, or for competing risks a list with one for each cause. The
    table's other columns are auxiliary, and enter the model as main effects.

    Parameters
    ----------
    m : int, default 5
        The number of imputations.
    maxit : int, default 10
        The number of sweeps over the columns. From 5 up, chains that have not mixed run longer.
    model : {"lm", "glm", "coxph"}, optional
        As in `with_`. By default a Cox model for ``Surv``, a logistic model for an outcome with
        two values, and otherwise a linear model.
    family : {"gaussian", "binomial", "poisson"}, optional
        The family of a generalised linear model, with its canonical link.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> imputer = pbi.SMCFCS(analysis="Temp ~ Ozone * Wind", m=2, random_state=1)
    >>> imputer.impute(air).imputed("Ozone").shape
    (37, 2)
    """

    m: int = 5
    maxit: int = 10
    model: str | None = None
    family: str | None = None

    name = "smcfcs"
    draws = True
    chooses_predictors = True

    def check_parameters(self) -> None:
        check_count("m", self.m, high=10_000)
        check_count("maxit", self.maxit, high=10_000)
        if self.model is not None:
            check_choice("model", self.model, _MODELS)
        if self.family is not None:
            check_choice("family", self.family, FAMILIES)
        if self.model is not None and (self.model == "glm") != (self.family is not None):
            raise ParameterError(
                "family is required by model='glm' and accepted by no other model; got "
                f"model={self.model!r} and family={self.family!r}."
            )

    @property
    def imputations(self) -> int:
        return self.m

    def _get_likelihood(self) -> Family | None:
        """Return the likelihood that `model` and `family` specify, or None to infer it."""
        if self.family is not None:
            return FAMILIES[self.family]
        return None if self.model is None else _MODELS[self.model]

    def _build_mice(self) -> Mice:
        """Return the imputer whose engine runs the chains."""
        return Mice(maxit=self.maxit, engine="python", verbatim=self.verbatim)

    def prepare(self, job: Job) -> Job:
        if not job.roles.formulas:
            raise ParameterError(
                "smcfcs requires the analysis model as a formula, such as analysis='y ~ x * z'; "
                f"got analysis={self.analysis!r}. To impute without one, use 'mice'."
            )
        if (
            "Surv"
            not in Formula(job.roles.formulas[0], job.labels, range(len(job.labels))).functions
        ):
            return job
        outcomes = find_outcomes(job)
        if incomplete := [j for j in outcomes if job.wanted[:, j].any()]:
            job.notes.caution(
                f"Missing values stay in {job.names(incomplete)}, because a Cox model gives no "
                "distribution to draw them from.",
                code="values_stay_missing",
                columns=job.table.labels(incomplete),
                advice="The analysis omits those rows.",
            )
        return job.leaving(outcomes)

    def choose_units(self, job: Job) -> Units:
        return choose_mice_units(job.table, find_outcomes(job) if self.family == "poisson" else ())

    def fill(self, job: Job, stream: RStream) -> Fill:
        mice = self._build_mice()
        spec = build_spec(job, tuple(mice.default_method), self._get_likelihood(), self.maxit)
        check_workload(mice, job, spec, self.m, self.maxit)
        run, iteration_count = run_with_retries(mice, job, spec, self.m, self.maxit, stream)
        stream.state[:] = run.stream_state
        fill = build_fill(job, run, self.m, iteration_count)
        fill.details["methods"].iloc[list(spec.outcome_models)] = self.name
        # mice's state would let `extend` continue the chains without the outcome models.
        return replace(fill, state={})

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        return self._build_mice().row_model(job, completed, seed)
