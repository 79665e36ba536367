"""Assertions about imputers, for other projects' tests."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from .common.checks import check_count
from .common.progress import report_progress, show_progress
from .contract import check_method
from .core.registry import make_imputer
from .errors import ParameterError
from .evaluation.crosscheck.check import CrossCheck, cross_check
from .evaluation.validity.assess import assess_design
from .evaluation.validity.designs import Design, list_designs
from .native.stream import Seed

__all__ = [
    "Design",
    "assert_equivalent",
    "assert_identical",
    "assert_valid",
    "check_method",
    "list_designs",
]

# The fraction of designs that may miss a criterion, which Monte Carlo error alone can cause.
_MAX_INVALID_FRACTION = 0.05


def assert_equivalent(
    data: Any, reference: object, candidate: object, *, random_state: Seed = 0, **options: Any
) -> CrossCheck:
    """Fail unless two imputers are shown to be identical or equivalent on a table.

    An inconclusive check also fails.

    Parameters
    ----------
    data : DataFrame or array of shape (n_rows, n_columns)
        A table with missing values.
    reference, candidate : str, estimator or function
        Anything that `make_imputer` takes.
    random_state : int, default 0
        Fixed, so that a test gives the same answer each time.
    **options
        The other options of `cross_check`.

    Returns
    -------
    CrossCheck

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> air = pbi.load_dataset("airquality")
    >>> assert_equivalent(air, "mean", lambda table: table.fillna(table.mean())).verdict
    'identical'
    """
    __tracebackhide__ = True
    result = cross_check(data, reference, candidate, random_state=random_state, **options)
    return _require_verdict(result, "identical", "equivalent")


def assert_identical(
    data: Any, reference: object, candidate: object, *, random_state: Seed = 0, **options: Any
) -> CrossCheck:
    """Fail unless two imputers return the same imputed values for the same seed.

    The parameters are those of `assert_equivalent`.
    """
    __tracebackhide__ = True
    result = cross_check(data, reference, candidate, random_state=random_state, **options)
    return _require_verdict(result, "identical")


def assert_valid(
    imputer: object,
    designs: Iterable[Design] | None = None,
    *,
    repeats: int = 100,
    random_state: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Fail unless an imputer gives valid inference on synthetic tables with known parameters.

    On each design, the relative bias must be under 5%, the coverage of the 95% interval from 92% to
    98%, and the standard error at most 1.2 times that of imputation under the true model. A
    criterion counts as missed beyond two Monte Carlo standard errors. The assertion fails as soon
    as more than 5% of the designs have missed one.

    Parameters
    ----------
    imputer : str, estimator or function
        Anything that `make_imputer` takes. It gets each table's seed, and the design's formula as
        ``analysis``. A single imputation is analysed as if it were complete data.
    designs : list of Design, optional
        By default all 150 of `list_designs`, which take `repeats` imputations each.
    repeats : int, default 100
        The number of tables for each design.
    random_state : int, default 0
        Fixed, so that a test gives the same answer each time.
    n_jobs : int, optional
        The number of worker processes.

    Returns
    -------
    DataFrame
        A row for each design: its factors, ``refused``, ``bias``, ``coverage``,
        ``std_error_ratio`` and ``failures``.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> result = assert_valid(pbi.Mice(engine="python"), [Design("normal", analysis="slope")])
    >>> result["failures"].tolist()
    ['']
    """
    __tracebackhide__ = True
    check_count("repeats", repeats, 20, 100_000)
    check_count("random_state", random_state, 0, 10**9)
    selected = list_designs() if designs is None else designs
    selected = list(selected) if isinstance(selected, Iterable) else [selected]
    if not selected or not all(isinstance(design, Design) for design in selected):
        raise ParameterError(
            f"designs must be a non-empty list of Design, as list_designs returns; got {designs!r}."
        )
    estimator, rows = make_imputer(imputer), list[dict[str, Any]]()
    with show_progress("Simulating"):
        # Each design has its own seed, so that their Monte Carlo errors are independent.
        for index, design in sorted(enumerate(selected), key=lambda pair: pair[1].row_count):
            report_progress(len(rows), len(selected))
            assessment = assess_design(estimator, design, repeats, random_state + index, n_jobs)
            rows.append(assessment.to_row())
            invalid = [row for row in rows if row["failures"]]
            if len(invalid) > _MAX_INVALID_FRACTION * len(selected):
                raise AssertionError(
                    f"The imputer is invalid on {len(invalid)} of the first {len(rows)} of "
                    f"{len(selected)} designs (random_state={random_state}).\n\n"
                    f"{pd.DataFrame(invalid).round(3).to_string(index=False)}"
                    + (assessment.refusal and f"\n\nA table was refused: {assessment.refusal}")
                )
    return pd.DataFrame(rows)


def _require_verdict(result: CrossCheck, *accepted: str) -> CrossCheck:
    __tracebackhide__ = True
    if result.verdict not in accepted:
        raise AssertionError(
            f"Expected the imputers to be {' or '.join(accepted)} "
            f"(random_state={result.provenance['seed']}).\n\n{result!r}"
        )
    return result
