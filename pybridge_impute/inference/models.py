"""The table of analysis models and their link functions.

To add a model, add a row to `MODELS`, a fitter to ``MODELS`` in r/scripts/models.R, and its name to
the choices in cli/parser.py, which cannot import this module without slowing ``--help``.
A model with `has_python_fitter` also needs a fitter in backends/native/model.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from ..common.checks import check_choice, check_flags
from ..common.formatting import format_list
from ..errors import ParameterError
from ..formula.parser import Formula
from .estimates import get_ratio_name

_BINOMIAL_LINKS = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
_POISSON_LINKS = ("log", "identity", "sqrt")
# The links of each family, with the default first.
FAMILY_LINKS = frozendict(
    {
        "gaussian": ("identity", "log", "inverse"),
        "binomial": _BINOMIAL_LINKS,
        "quasibinomial": _BINOMIAL_LINKS,
        "poisson": _POISSON_LINKS,
        "quasipoisson": _POISSON_LINKS,
        "Gamma": ("inverse", "identity", "log"),
        "inverse.gaussian": ("1/mu^2", "inverse", "identity", "log"),
    }
)
COLUMN_OPTIONS = ("cluster", "strata", "fpc", "waves")
_SURVIVAL_FUNCTIONS = ("Surv", "strata", "cluster")
_LOG_TIME_DISTRIBUTIONS = ("weibull", "exponential", "lognormal", "loglogistic")
_SURVEY_OPTIONS = ("cluster", "strata", "fpc")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The options, requirements and capabilities of one analysis model.

    Attributes
    ----------
    description : str
        The model's name in a report, with its article.
    family_descriptions : mapping
        Replaces `description` for a (family, link) pair that has a name of its own.
    packages : tuple of str
        The R packages that fit the model.
    outcome : {"number", "survival", "ordinal", "nominal"}
        The outcome type. "number" includes a binary outcome with a binomial family.
    families : tuple of str
        The accepted values of ``family``. Empty if the model has no such option.
    default_family : str or None
        The family to use if the caller passes none, or the model's only family.
    unsupported_links : tuple of str
        The links of those families that the R package does not implement.
    choices : mapping
        The accepted values of each enumerated option, with the default first.
    column_options, required_options : tuple of str
        The options whose value is a column name, and those of them that are mandatory.
    special_functions : tuple of str
        Which of ``Surv``, ``strata`` and ``cluster`` the formula may call.
    link_argument : str or None
        The R function's argument that selects the link, if it takes no family object.
    weight_type : {"precision", "frequency", "sampling"}
        How the standard errors interpret ``weights``.
    is_robust_with_fractional_weights : bool
        Whether R switches to robust standard errors when a weight is not an integer.
    ratio : str or None
        The name of an exponentiated coefficient, if the family does not determine it.
    baseline : {"step", "parametric"} or None
        The form of the baseline survival curve. None if `Fits.survival` is not supported.
    is_mixed, is_survey : bool
        Whether the model has random effects, or a survey design.
    supports_mice_pool : bool
        Whether mice's ``pool()`` computes the pooled table.
    has_python_fitter : bool
        Whether backends/native fits the model too.
    supports_d3 : bool
        Whether the pooled likelihood ratio test is implemented.
    """

    description: str
    family_descriptions: Mapping[tuple[Any, Any], str] = frozendict()
    packages: tuple[str, ...] = ()
    outcome: Literal["number", "survival", "ordinal", "nominal"] = "number"
    families: tuple[str, ...] = ()
    default_family: str | None = None
    unsupported_links: tuple[str, ...] = ()
    choices: Mapping[str, tuple[Any, ...]] = frozendict()
    column_options: tuple[str, ...] = ()
    required_options: tuple[str, ...] = ()
    special_functions: tuple[str, ...] = ()
    link_argument: str | None = None
    weight_type: Literal["precision", "frequency", "sampling"] = "precision"
    is_robust_with_fractional_weights: bool = False
    ratio: str | None = None
    baseline: Literal["step", "parametric"] | None = None
    is_mixed: bool = False
    is_survey: bool = False
    supports_mice_pool: bool = False
    has_python_fitter: bool = False
    supports_d3: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        """The names of the model's options, other than ``weights`` and ``subset``."""
        return (*(("family", "link") if self.families else ()), *self.choices, *self.column_options)

    def get_description(self, options: Mapping[str, Any]) -> str:
        """Return the model's name in a report, for the family and link in `options`."""
        key = (options.get("family"), options.get("link"))
        return self.family_descriptions.get(key, self.description)


MODELS = frozendict(
    lm=ModelSpec(
        description="a linear regression model",
        default_family="gaussian",
        supports_mice_pool=True,
        has_python_fitter=True,
        supports_d3=True,
    ),
    glm=ModelSpec(
        description="a generalised linear model",
        family_descriptions=frozendict({("binomial", "logit"): "a logistic regression model"}),
        families=tuple(FAMILY_LINKS),
        supports_mice_pool=True,
        has_python_fitter=True,
        supports_d3=True,
    ),
    coxph=ModelSpec(
        description="a Cox proportional hazards model",
        packages=("survival",),
        outcome="survival",
        special_functions=_SURVIVAL_FUNCTIONS,
        weight_type="frequency",
        is_robust_with_fractional_weights=True,
        ratio="hazard_ratio",
        baseline="step",
        supports_mice_pool=True,
        has_python_fitter=True,
    ),
    finegray=ModelSpec(
        description="a Fine-Gray model of the subdistribution hazard",
        packages=("survival",),
        outcome="survival",
        special_functions=("Surv",),
        weight_type="sampling",
        ratio="subdistribution_hazard_ratio",
    ),
    survreg=ModelSpec(
        description="a parametric survival model",
        packages=("survival",),
        outcome="survival",
        choices=frozendict(dist=(*_LOG_TIME_DISTRIBUTIONS, "gaussian", "logistic")),
        special_functions=_SURVIVAL_FUNCTIONS,
        weight_type="frequency",
        baseline="parametric",
    ),
    lmer=ModelSpec(
        description="a linear mixed model",
        packages=("lme4",),
        default_family="gaussian",
        choices=frozendict(reml=(True, False)),
        is_mixed=True,
        supports_d3=True,
    ),
    glmer=ModelSpec(
        description="a generalised linear mixed model",
        packages=("lme4",),
        families=("binomial", "poisson"),
        is_mixed=True,
    ),
    mmrm=ModelSpec(
        description="a mixed model for repeated measures, with an unstructured covariance matrix",
        packages=("mmrm",),
        default_family="gaussian",
        choices=frozendict(reml=(True, False)),
        column_options=("cluster", "waves"),
        required_options=("cluster", "waves"),
    ),
    polr=ModelSpec(
        description="a cumulative link model",
        packages=("MASS",),
        outcome="ordinal",
        choices=frozendict(link=("logit", "probit", "cloglog")),
        link_argument="method",
        weight_type="frequency",
    ),
    multinom=ModelSpec(
        description="a multinomial logistic regression model",
        packages=("nnet",),
        outcome="nominal",
        weight_type="frequency",
        ratio="odds_ratio",
    ),
    geeglm=ModelSpec(
        description="a marginal model by generalised estimating equations",
        packages=("geepack",),
        families=("gaussian", "binomial", "poisson", "Gamma"),
        default_family="gaussian",
        unsupported_links=("sqrt", "cauchit"),
        choices=frozendict(corstr=("independence", "exchangeable", "ar1")),
        column_options=("cluster", "waves"),
        required_options=("cluster",),
        weight_type="sampling",
    ),
    svyglm=ModelSpec(
        description="a generalised linear model for a survey design",
        packages=("survey",),
        families=tuple(FAMILY_LINKS),
        default_family="gaussian",
        column_options=_SURVEY_OPTIONS,
        weight_type="sampling",
        is_survey=True,
    ),
    svycoxph=ModelSpec(
        description="a Cox proportional hazards model for a survey design",
        packages=("survey", "survival"),
        outcome="survival",
        column_options=_SURVEY_OPTIONS,
        special_functions=("Surv", "strata"),
        weight_type="sampling",
        ratio="hazard_ratio",
        is_survey=True,
    ),
)


def choose_model(name: object, formula: Formula, has_family: bool) -> str:
    """Return `name` after checking it against `formula`, or the default model if it is None."""
    mixed_model = "glmer" if has_family else "lmer"
    if name is None:
        if "Surv" in formula.functions:
            name = "finegray" if formula.has_competing_risk else "coxph"
        elif formula.groups:
            name = mixed_model
        else:
            name = "glm" if has_family else "lm"
    check_choice("model", name, MODELS)
    spec = MODELS[str(name)]
    if formula.groups and not spec.is_mixed:
        is_survival = spec.outcome == "survival"
        remedy = "cluster(id) for robust errors" if is_survival else f"model={mixed_model!r}"
        raise ParameterError(
            f"A bar, as in (1 | id), specifies a mixed model, but model={name!r} has no random "
            f"effects. Use {remedy}, or write I(a | b) for a logical OR."
        )
    if spec.is_mixed and not formula.groups:
        raise ParameterError(f"model={name!r} needs a random effect, such as + (1 | id).")
    if spec.outcome == "survival" and not formula.code(str).startswith("Surv("):
        raise ParameterError(
            f"For model={name!r}, the formula must start with Surv(time, event) ~."
        )
    if formula.has_competing_risk != (name == "finegray"):
        raise ParameterError(
            "model='finegray', and no other, takes an outcome such as Surv(time, status == 2, "
            f"competing = status == 1); got model={name!r} with"
            f"{'' if formula.has_competing_risk else 'out'} competing =."
        )
    for function in _SURVIVAL_FUNCTIONS:
        if function in formula.functions and function not in spec.special_functions:
            supported_models = [
                other for other in MODELS if function in MODELS[other].special_functions
            ]
            hint = f" Pass {function}= instead." if function in spec.column_options else ""
            raise ParameterError(
                f"{function}() is for model={format_list(supported_models)}, not {name!r}.{hint}"
            )
    if spec.outcome == "nominal" and "offset" in formula.functions:
        raise ParameterError(
            f"model={name!r} does not support offset(). Remove it from the formula."
        )
    return str(name)


def resolve_options(name: str, user_options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `user_options` for the model `name`, and return them with the defaults added."""
    spec = MODELS[name]
    for option in user_options:
        if option not in spec.options:
            supported_models = [other for other in MODELS if option in MODELS[other].options]
            hint = f" Put {option}() in the formula." if option in spec.special_functions else ""
            raise ParameterError(
                f"{option} is for model={format_list(supported_models)}, not {name!r}.{hint}"
            )
    for option in spec.required_options:
        if option not in user_options:
            raise ParameterError(f"model={name!r} needs {option}=, the name of a column.")
    options, choices = dict(user_options), dict(spec.choices)
    if spec.families or spec.default_family:
        if (family := options.setdefault("family", spec.default_family)) is None:
            raise ParameterError(
                f"model={name!r} needs a family. Choose from {format_list(spec.families)}."
            )
        check_choice("family", family, spec.families or FAMILY_LINKS)
        choices["link"] = tuple(k for k in FAMILY_LINKS[family] if k not in spec.unsupported_links)
        if options.get("link") in spec.unsupported_links:
            raise ParameterError(
                f"model={name!r} does not implement link={options['link']!r}. Choose from "
                f"{format_list(choices['link'])}, or use model='svyglm' with cluster=."
            )
    for option, values in choices.items():
        value = options.setdefault(option, values[0])
        if isinstance(values[0], bool):
            check_flags(**{option: value})
        else:
            check_choice(option, value, values)
    return options


def get_model_ratio_name(name: str, options: Mapping[str, Any]) -> str | None:
    """Return the name of the model's exponentiated coefficient, such as "odds_ratio"."""
    if options.get("dist") in _LOG_TIME_DISTRIBUTIONS:
        return "time_ratio"
    return MODELS[name].ratio or get_ratio_name(options.get("family", ""), options.get("link"))


class Link(NamedTuple):
    """A link function's inverse, and the derivative of the inverse."""

    inverse: Callable[[Any], Any]
    derivative: Callable[[Any], Any]


LINKS: Mapping[str | None, Link] = frozendict(
    {
        "identity": Link(np.positive, np.ones_like),
        "log": Link(np.exp, np.exp),
        "logit": Link(special.expit, lambda eta: special.expit(eta) * special.expit(-eta)),
        "probit": Link(special.ndtr, lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)),
        "cloglog": Link(lambda eta: -np.expm1(-np.exp(eta)), lambda eta: np.exp(eta - np.exp(eta))),
        "cauchit": Link(
            lambda eta: np.arctan(eta) / np.pi + 0.5, lambda eta: 1 / np.pi / (1 + eta**2)
        ),
        "sqrt": Link(lambda eta: np.maximum(eta, 0) ** 2, lambda eta: 2 * np.maximum(eta, 0)),
        "inverse": Link(lambda eta: 1 / np.maximum(eta, 0), lambda eta: -1 / eta**2),
        "1/mu^2": Link(lambda eta: np.maximum(eta, 0) ** -0.5, lambda eta: -(eta**-1.5) / 2),
    }
)
