"""The table of mice's methods and their properties."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from ...data.table import Table

# The type of a column's values. "zero_one" is a numeric column that contains only 0 and 1.
type ColumnType = Literal["numbers", "zero_one", "logical", "two_levels", "more_levels"]

_NUMBERS: frozenset[ColumnType] = frozenset({"numbers", "zero_one"})
_BINARY: frozenset[ColumnType] = frozenset({"zero_one", "logical", "two_levels"})
_FACTORS: frozenset[ColumnType] = frozenset({"two_levels", "more_levels"})


@dataclass(frozen=True, kw_only=True)
class Method:
    """The properties of one of mice's methods.

    Attributes
    ----------
    package : str
        The R package that defines it, or "" if that must be looked up among the installed ones.
    dependency : str
        An R package that it calls, and that some versions of mice do not require.
    column_types : set
        The column types that it can impute.
    draws : bool
        False if it returns a point prediction, which is the same in every imputation.
    predictors : {"optional", "needed", "ignored"}
        "needed" if it fails without predictors.
    selects_predictors : bool
        Whether it selects predictors itself, and so accepts more predictors than rows.
    joint : bool
        Whether it imputes the columns of a block together.
    multilevel : bool
        Whether it reads a cluster from the predictor matrix.
    uses_lme4 : bool
    pseudo_cases : bool
        Whether it adds pseudo-cases against separation, which limits it to 50 categories.
    needs_unit_spread : bool
        Whether it caps distances at a fixed limit, beyond which all donors have equal weight.
    in_python : bool
        Whether the Python engine implements it. The R engine has all methods.
    new_rows : str or None
        The model that `transform` fits for this method, if any.
    seconds_per_pair, bytes_per_pair : float
        The cost in R per pair of donor and missing value, if it examines all such pairs.
    python_seconds_per_pair, python_seconds_per_cell : float
        The Python engine's cost for each such pair, and for each cell of the predictors, beyond
        that of a regression.
    """

    package: str = "mice"
    dependency: str = ""
    column_types: frozenset[ColumnType] = _NUMBERS | _BINARY | _FACTORS
    draws: bool = True
    predictors: Literal["optional", "needed", "ignored"] = "optional"
    selects_predictors: bool = False
    joint: bool = False
    multilevel: bool = False
    uses_lme4: bool = False
    pseudo_cases: bool = False
    needs_unit_spread: bool = False
    in_python: bool = False
    new_rows: str | None = None
    seconds_per_pair: float = 0
    bytes_per_pair: int = 0
    python_seconds_per_pair: float = 0
    python_seconds_per_cell: float = 0


_NORMAL = Method(column_types=_NUMBERS, new_rows="norm")
_LOGISTIC = Method(column_types=_BINARY, new_rows="logreg")
_LASSO_NORMAL = replace(_NORMAL, dependency="glmnet", predictors="needed", selects_predictors=True)
_LASSO_LOGISTIC = replace(_LASSO_NORMAL, column_types=_BINARY, new_rows="logreg")

# The methods of miceadds, by the rest of their names after "mice.impute.".
_MICEADDS_METHODS = {
    "2l.binary": Method(column_types=_BINARY, multilevel=True),
    "2l.continuous 2l.contextual.norm": Method(column_types=_NUMBERS, multilevel=True),
    "2l.pmm 2l.contextual.pmm 2lonly.function ml.lmer bygroup": Method(multilevel=True),
    "2l.latentgroupmean.mcmc 2l.latentgroupmean.ml": Method(multilevel=True),
    "2l.groupmean 2l.groupmean.elim": Method(draws=False, multilevel=True),
    "2l.pls2": Method(multilevel=True, selects_predictors=True),
    "pls imputeR.cFun imputeR.lmFun": Method(selects_predictors=True),
    "weighted.pmm tricube.pmm catpmm pmm3 pmm4 pmm5 pmm6 hotDeck": Method(),
    "weighted.norm lm lm_fun lqs rlm": Method(column_types=_NUMBERS),
    "plausible.values simputation smcfcs synthpop": Method(),
    "constant": Method(draws=False, predictors="ignored"),
}

METHODS = frozendict(
    {
        "pmm": Method(in_python=True, new_rows="pmm"),
        # For a factor, it returns codes instead of labels.
        "midastouch": Method(
            column_types=_NUMBERS | {"logical"},
            predictors="needed",
            needs_unit_spread=True,
            in_python=True,
            new_rows="pmm",
            seconds_per_pair=1e-6,
            bytes_per_pair=50,
            python_seconds_per_pair=8e-8,
        ),
        "sample": Method(predictors="ignored", in_python=True, new_rows="sample"),
        "cart": Method(
            selects_predictors=True,
            in_python=True,
            new_rows="cart",
            seconds_per_pair=5e-8,
            python_seconds_per_cell=5e-8,
        ),
        "rf": Method(
            predictors="needed",
            selects_predictors=True,
            in_python=True,
            new_rows="rf",
            seconds_per_pair=3e-8,
            python_seconds_per_cell=1.2e-7,
        ),
        "mean": Method(
            column_types=_NUMBERS,
            draws=False,
            predictors="ignored",
            in_python=True,
            new_rows="mean",
        ),
        "norm": replace(_NORMAL, in_python=True),
        "norm.nob": replace(_NORMAL, in_python=True),
        "norm.predict": Method(
            column_types=_NUMBERS, draws=False, in_python=True, new_rows="norm.predict"
        ),
        "norm.boot": replace(_NORMAL, predictors="needed", in_python=True),
        "lasso.norm": _LASSO_NORMAL,
        "lasso.select.norm": _LASSO_NORMAL,
        "quadratic": Method(column_types=_NUMBERS),
        "ri": Method(column_types=_NUMBERS),
        "mnar.norm": Method(column_types=_NUMBERS),
        "logreg": replace(_LOGISTIC, pseudo_cases=True, in_python=True),
        "logreg.boot": replace(_LOGISTIC, predictors="needed", in_python=True),
        "lasso.logreg": _LASSO_LOGISTIC,
        "lasso.select.logreg": _LASSO_LOGISTIC,
        "mnar.logreg": Method(column_types=_BINARY),
        "polyreg": Method(
            column_types=_FACTORS, pseudo_cases=True, in_python=True, new_rows="polyreg"
        ),
        "polr": Method(
            column_types=_FACTORS,
            predictors="needed",
            pseudo_cases=True,
            in_python=True,
            new_rows="polr",
        ),
        "lda": Method(column_types=_FACTORS, predictors="needed", new_rows="polyreg"),
        "2l.norm": Method(column_types=_NUMBERS, multilevel=True),
        "2l.pan": Method(dependency="pan", column_types=_NUMBERS, multilevel=True),
        "2l.lmer": Method(
            dependency="lme4", column_types=_NUMBERS, multilevel=True, uses_lme4=True
        ),
        "2l.bin": Method(dependency="lme4", column_types=_BINARY, multilevel=True, uses_lme4=True),
        "2lonly.mean": Method(draws=False, multilevel=True),
        "2lonly.norm": Method(column_types=_NUMBERS, multilevel=True),
        "2lonly.pmm": Method(multilevel=True),
        "jomoImpute": Method(dependency="mitml", joint=True, multilevel=True),
        "panImpute": Method(dependency="mitml", joint=True, multilevel=True),
        "mpmm": Method(joint=True),
    }
    | {
        name: replace(method, package="miceadds")
        for names, method in _MICEADDS_METHODS.items()
        for name in names.split()
    }
)


def get_method(name: str, joint_methods: Collection[str] = ()) -> Method:
    """Return a method's record. One outside `METHODS` is multilevel if its prefix says so."""
    return METHODS.get(name) or Method(
        package="", joint=name in joint_methods, multilevel=name.startswith(("2l", "ml."))
    )


def is_model(method: object) -> bool:
    """Return whether `method` names a model, as opposed to "", None or a passive formula."""
    return isinstance(method, str) and method != "" and not is_passive(method)


def is_extension(method: object) -> bool:
    """Return whether `method` names a model that is not one of mice's own in `METHODS`."""
    return is_model(method) and get_method(str(method)).package != "mice"


def is_passive(method: object) -> bool:
    """Return whether a method is a formula that computes its column from others."""
    return isinstance(method, str) and method.lstrip().startswith("~")


def is_point_prediction(method: object) -> bool:
    """Return whether a method returns point predictions. False for "" and a passive formula."""
    return isinstance(method, str) and method in METHODS and not METHODS[method].draws


def is_applicable(method: str, table: Table, column: int) -> bool:
    """Return whether a method, "" or a passive formula can impute a column of this type."""
    return method not in METHODS or _get_column_type(table, column) in METHODS[method].column_types


def _get_column_type(table: Table, j: int) -> ColumnType:
    column = table.columns[j]
    if column.is_number:
        values = table.values[:, j]
        is_binary = ((values == 0) | (values == 1) | table.missing[:, j]).all()
        return "zero_one" if is_binary else "numbers"
    if column.kind == "logical":
        return "logical"
    return "more_levels" if len(column.levels) > 2 else "two_levels"
