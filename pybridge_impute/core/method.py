"""`Method`: the parameters, declarations and hooks of an imputation method."""

from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from ..common.checks import SuggestsKeywords
from ..common.docstrings import add_inherited_parameters
from ..data.arrays import Floats
from ..data.frames import get_column_positions
from ..data.roles import Columns, NotApplicable, RoleOptions, Roles
from ..data.scaling import Units, choose_units
from ..errors import ParameterError
from ..formula.parser import Formula
from ..native.stream import RStream, Seed
from ..r.environments import Packages
from ..r.session import get_r_versions
from .engines import EngineSelector
from .row_models import StackedRowModel
from .task import Fill, Job, RowModel
from .validation.inputs import BoundsOption, RealValues


@dataclass(kw_only=True, eq=False, repr=False)
class Method(BaseEstimator, SuggestsKeywords):  # type: ignore[misc]
    """The parameters that all methods share, and the attributes and hooks that each can override.

    Parameters
    ----------
    never_impute : list of names, optional
        Columns that are not imputed, such as an outcome. They are still used as predictors.
    not_predictors : list of names, optional
        Columns that are never used as predictors, such as an identifier.
    categorical : list of names, optional
        Numeric columns to treat as categorical.
    not_applicable : dict, optional
        Cells that stay missing without blocking other columns. For each column, a rule such as
        ``{"menopause": {"sex": "male"}}``, a function of the table, or a boolean Series. A rule
        that reads an imputed column is evaluated on each completed table.
    by : name or list of names, optional
        Impute each group of rows separately, such as each arm of a trial. The columns must be
        complete.
    analysis : str or list, optional
        The model to be fitted afterwards, as a formula, several formulas or a list of columns. Its
        outcome and terms are always kept as predictors of each other.
    bounds : dict, optional
        For a column, the minimum and maximum imputed value, such as ``{"age": (0, None)}``.
    real_values : list, dict or True, optional
        Numbers that look like missing-value codes, such as 999, but are real data: for all
        columns, or by column. True declares all such numbers real.
    verbatim : bool, default False
        Disable the repairs and return the reference implementation's result, even if incomplete.
    add_indicator : bool, default False
        Whether `transform` appends a 0/1 column for each column that was incomplete in training.
    random_state : int or RStream, optional
        An integer is equivalent to R's ``set.seed``. If None, a seed is drawn and recorded.
    """

    never_impute: Columns = None
    not_predictors: Columns = None
    categorical: Columns = None
    not_applicable: NotApplicable = None
    by: Columns = None
    analysis: Columns = None
    bounds: BoundsOption = None
    real_values: RealValues = None
    verbatim: bool = False
    add_indicator: bool = False
    random_state: Seed = None

    name: ClassVar[str] = ""  # Used in provenance and messages. Defaults to the class name.
    engines: ClassVar[tuple[str, ...]] = ("python",)
    # False if the method imputes each column from that column alone.
    uses_predictors: ClassVar[bool] = True
    # True if the method honours `job.predictive`. Otherwise the job is split into column groups.
    chooses_predictors: ClassVar[bool] = False
    # True if the method fails on very small or large numbers, which are then rescaled.
    needs_safe_units: ClassVar[bool] = False
    # True if the method imputes one value for all missing cells of a column.
    fills_constants: ClassVar[bool] = False
    # True if imputed values in a numeric 0/1 column are rounded to 0 or 1.
    rounds_binary: ClassVar[bool] = False
    # False if the row model reproduces the imputed values of training rows without a lookup.
    remembers_rows: ClassVar[bool] = True
    # False if the row model has no state for each column, which `fit` would build in advance.
    has_column_models: ClassVar[bool] = True
    # False if `model_state` replaces the training values in a pickle.
    keeps_training_values: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        parent = next(base for base in cls.__mro__[1:] if issubclass(base, Method) and base.__doc__)
        cls.name = cls.name if "name" in vars(cls) else cls.__name__
        cls.__doc__ = add_inherited_parameters(cls.__doc__, parent.__doc__)

    @property
    def imputations(self) -> int:
        """The number of completed tables that the method returns."""
        return 1

    @property
    def draws(self) -> bool:
        """Whether imputed values are conditional random draws, rather than point predictions."""
        return self.imputations > 1

    @property
    def r_packages(self) -> tuple[str, ...] | None:
        """The R packages that `fill` runs, or None if it runs no R."""
        return None

    def get_r_environment(self) -> Packages | None:
        """Return the R environment in which `fill` runs, or None for the default R."""
        return None

    def get_r_versions(self) -> dict[str, str] | None:
        """Return the versions of R and of `r_packages`, or None if `fill` runs no R."""
        if self.r_packages is None:
            return None
        return get_r_versions(*self.r_packages, r_environment=self.get_r_environment())

    def check_parameters(self) -> None:
        """Raise a `ParameterError` for parameter values that are invalid for any data."""

    def select_engine(self) -> EngineSelector[Self]:
        """Return the selector of the engines to try, in order of preference."""
        return EngineSelector(self)

    def with_default_engine(self, engine: str) -> Self:
        """Return the method with `engine` as its default, if it has more than one engine."""
        return self

    def get_required_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        """Return the positions of the columns that the method requires, even if empty or dates."""
        return []

    def named_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        """Return the positions of columns named in options, which are kept even if identifiers."""
        return []

    def get_expression_columns(self, labels: tuple[Hashable, ...]) -> list[int]:
        """Return the positions of the columns that the user's expressions read or write.

        They keep their unused categories, and the method's own draws for a subject.
        """
        return []

    def prepare(self, job: Job) -> Job:
        """Return the job without the columns and cells that the options leave unimputed."""
        return job

    def has_work(self, job: Job) -> bool:
        """Return whether the job has any cell for `fill` to impute."""
        return bool(job.wanted.any())

    def choose_units(self, job: Job) -> Units:
        """Return the rescaling that the method needs."""
        return choose_units(job.table) if self.needs_safe_units else Units()

    def fill(self, job: Job, stream: RStream) -> Fill:
        """Impute the cells in ``job.wanted``, drawing all random numbers from `stream`."""
        raise NotImplementedError

    def merge_details(self, job: Job, details: list[dict[str, Any]]) -> dict[str, Any]:
        """Merge the `details` of the job's column groups. The first group takes precedence."""
        return {name: value for group in details[::-1] for name, value in group.items()}

    def get_used_columns(self, job: Job) -> list[int]:
        """Return the indices of the columns that `transform` uses. Only these are stored."""
        return list(range(len(job.table.columns)))

    def row_model(self, job: Job, completed: Floats, seed: int) -> RowModel:
        """Return the model for new rows, which may have missing values in any column.

        `completed` is the training table's first imputation. By default each new row is appended
        to the training table and imputed by `fill`, which is valid but slow.
        """
        return StackedRowModel(job, self.fill)

    def model_state(self, model: Any) -> dict[str, Any]:
        """Return a row model in Python's and numpy's types, if not `keeps_training_values`."""
        raise NotImplementedError

    def restore_model(self, job: Job, state: dict[str, Any]) -> RowModel:
        """Return the row model that `model_state` described. The job's table has no rows."""
        raise NotImplementedError

    @classmethod
    @lru_cache
    def _get_param_names(cls) -> list[str]:
        # scikit-learn inspects the signature in every `get_params`, which resampling calls often.
        names: list[str] = super()._get_param_names()
        return names

    def parameters(self) -> dict[str, Any]:
        """Return the parameters, with the inherited ones that a subclass's ``__init__`` omits."""
        inherited = {field.name: getattr(self, field.name) for field in fields(self)}
        return inherited | dict(self.get_params(deep=False))

    def with_parameters(self, **changes: Any) -> Self:
        """Return an unfitted copy with `changes`. Unlike ``clone``, it shares an `RStream`."""
        copy = object.__new__(type(self))
        names = _list_constructor_names(type(self))  # type: ignore[arg-type]
        attributes = {
            k: v for k, v in vars(self).items() if k in names or not _is_fitted_attribute(k)
        }
        copy.__dict__.update(attributes | changes)
        return copy

    def resolve_roles(self, frame: pd.DataFrame) -> Roles:
        """Return the roles that the parameters assign to the columns and cells of `frame`."""
        options = RoleOptions(
            self.never_impute, self.not_predictors, self.categorical, self.not_applicable
        )
        columns, formulas = _parse_analysis(frame, self.analysis)
        return replace(options.resolve(frame), analysis=columns, formulas=formulas)


@lru_cache
def _list_constructor_names(method_class: type[Method]) -> frozenset[str]:
    """Return the names of the constructor's parameters and of the inherited fields."""
    field_names = (field.name for field in fields(method_class))
    return frozenset([*signature(method_class).parameters, *field_names])


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") or name in ("_fitted", "_indicated")


def _parse_analysis(frame: pd.DataFrame, analysis: Any) -> tuple[frozenset[int], tuple[str, ...]]:
    """Return the positions of the columns that `analysis` names, and its formulas."""
    if analysis is None:
        return frozenset(), ()
    if callable(analysis):
        raise ParameterError("analysis takes a formula, such as 'y ~ x', or a list of columns.")
    labels, column_positions, formulas = list(frame.columns), set[int](), []
    for item in [analysis] if np.isscalar(analysis) else analysis:
        if isinstance(item, str) and "~" in item and item not in labels:
            formula = Formula(item, labels, range(len(labels)))
            column_positions.update(formula.response, formula.terms)
            formulas.append(item)
        else:
            column_positions.update(get_column_positions(labels, [item], "analysis"))
    return frozenset(column_positions), tuple(formulas)
