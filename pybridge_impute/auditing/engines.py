"""Comparison of the Python engine with the recorded R results."""

import pybridge_impute as pbi

from ..common.notes import capture_notes
from ..core.engines import NeedsR
from ..errors import ParameterError, PybridgeError
from .budget import TimeBudget
from .compare import has_same_cells
from .replay import AuditedCall

_MIN_SEEDS, _MAX_SEEDS = 10, 160
_R_TERMS = {"strings_as_factors=False": "R's character columns"}


def check_engines(calls: list[AuditedCall], budget: TimeBudget) -> None:
    """Set `python_engine` of each reproduced imputation to a verdict, or to why none was run."""
    imputations = [audited for audited in calls if audited.is_reproduced and audited.options]
    for audited in imputations:
        audited.python_engine = audited.python_engine or _compare_from_recorded_state(audited)
    differing = [audited for audited in imputations if not audited.python_engine]
    for index, audited in enumerate(differing):
        audited.python_engine = _compare_over_seeds(audited, budget.split(len(differing) - index))


def _compare_from_recorded_state(audited: AuditedCall) -> str:
    """Return the verdict of one run from the script's random state, or "" if the cells differ."""
    try:
        with capture_notes():
            result = pbi.impute(audited.data, audited.method, **audited.build_python_options())
    except NeedsR as error:
        return f"not run: The Python engine lacks {_R_TERMS.get(error.what, error.what)}."
    except ParameterError as error:
        return f"not run: {error}"
    except PybridgeError as error:
        return f"failed: {error}"
    return "identical" if has_same_cells(result, audited.call) else ""


def _compare_over_seeds(audited: AuditedCall, budget: TimeBudget) -> str:
    seconds = audited.call.seconds + (
        audited.initial_call.call.seconds if audited.initial_call is not audited else 0
    )
    # Each seed runs both engines, and Python's is the faster.
    seed_count = min(int(budget.remaining_seconds / (1.5 * seconds + 0.02)), _MAX_SEEDS)
    if seed_count < _MIN_SEEDS:
        return "inconclusive: The cells differ for this seed, and the budget allows too few others."
    options = audited.options | {"random_state": None}
    a, b = (pbi.make_imputer(audited.method, engine=name, **options) for name in ("r", "python"))
    try:
        with capture_notes():
            result = pbi.cross_check(
                audited.data, a, b, n_seeds=seed_count, random_state=1, progress=False
            )
    except PybridgeError as error:
        return f"failed: {error}"
    return result.verdict
