"""Selection of the backend that fits an R formula, and the fallback from one to the other."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pandas as pd

from ...common.notes import Notes
from ...core.engines import FallbackEngineSelector
from ...core.result import Imputation
from ...errors import ParameterError
from ...r.environments import Packages, REnvironment, create_r_environment
from ...r.session import get_r_versions
from ..estimates import Estimates
from ..selection import Selection
from .model import Model
from .native.model import NativeModel
from .native.variables import FittedBasis
from .r import RModel

# The provenance's "method" of the imputations that other software made.
_IMPORTED_METHODS = ("from_tables", "from_long")


@dataclass(frozen=True, eq=False)
class FormulaRequest:
    """The arguments of `with_` for an R formula. `rows` has its ``subset`` and ``weights``."""

    imputation: Imputation
    text: str
    model: object
    options: Mapping[str, Any]
    rows: Mapping[str, Any]
    basis: Any
    engine: str | None
    r_environment: Packages | None

    def with_parameters(self, **changes: Any) -> Self:
        return replace(self, **changes)


class FormulaFit(NamedTuple):
    """A fitted model. The fields after `results` are None for the native backend."""

    model: Model
    results: list[Estimates]
    pooled: pd.DataFrame | None = None
    r_versions: Mapping[str, str] | None = None
    r_environment: REnvironment | None = None


def fit_r_formula(request: FormulaRequest, notes: Notes, pooling: bool) -> FormulaFit:
    """Fit the model on the first engine that can."""
    engine = _resolve_engine(request)
    selector = FallbackEngineSelector(replace(request, engine=engine), "model", engine)
    while True:
        with selector.attempt():
            fit = _fit_on_engine(selector.method, notes, pooling)
            for text in selector.warnings:
                notes.caution(text, code="engine_fallback")
            return fit


def _resolve_engine(request: FormulaRequest) -> str | None:
    """Return the engine as `FallbackEngineSelector` takes it: None is R first, then Python."""
    if request.r_environment is not None:
        if request.engine == "python":
            raise ParameterError("r_environment selects an R, but engine='python'. Omit one.")
        return "r"
    if request.engine is not None:
        return request.engine
    if request.basis is not None:
        return "python" if isinstance(request.basis, FittedBasis) else "r"
    provenance = request.imputation.provenance
    is_imported = provenance.get("method") in _IMPORTED_METHODS
    return "auto" if provenance.get("engine") == "python" and not is_imported else None


def _fit_on_engine(request: FormulaRequest, notes: Notes, pooling: bool) -> FormulaFit:
    imputation, rows = request.imputation, request.rows
    selection = Selection.from_options(
        imputation, rows.get("subset"), rows.get("weights"), notes, str(request.engine)
    )
    arguments = imputation, request.text, request.model, request.options, selection, request.basis
    if request.engine == "python":
        native = NativeModel.from_formula(*arguments)
        return FormulaFit(native, *native.fit(imputation, notes, pooling=pooling))
    packages = request.r_environment
    environment = None if packages is None else create_r_environment(packages)
    model = RModel.from_formula(*arguments, environment)
    results, pooled = model.fit(imputation, notes, pooling=pooling)
    versions = get_r_versions("mice", *model.spec.packages, r_environment=environment)
    return FormulaFit(model, results, pooled, versions, environment)
