"""Detection of test results, which have the same shape as (estimate, variance)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special
lazy from scipy.optimize.elementwise import find_root

from ...data.arrays import Floats
from ...errors import DataError
from ..estimates import Estimates

_TEST_RESULT_HINT = (
    "Rubin's rules need estimates and their variances. Return a fitted model or (estimate, "
    "variance). To pool a test, pass its function to pool_test(imp, function)."
)
_NUMERATOR_DFS = np.arange(1, 51)
_CHI_SQUARED_DFS = np.arange(1, 1001)


def check_result_type(result: object) -> None:
    """Refuse a test result, or a named pair whose second field is not a variance."""
    name = type(result).__name__
    if not hasattr(result, "keys") and {"pvalue", "p_value"}.intersection(dir(result)):
        raise DataError(f"The analysis returned a test result, {name}. {_TEST_RESULT_HINT}")
    fields: Sequence[str] = getattr(result, "_fields", ()) if isinstance(result, tuple) else ()
    if len(fields) == 2 and not any(word in fields[1].lower() for word in ("var", "cov")):
        raise DataError(
            f"The analysis returned {name} with the fields {fields}. {_TEST_RESULT_HINT}"
        )


def check_variances(results: Sequence[Any], fits: Sequence[Estimates]) -> None:
    """Refuse plain pairs whose second item is, in every imputation, the p-value of the first."""
    if not all(
        isinstance(result, tuple) and fit.covariance is not None and fit.terms == fits[0].terms
        for result, fit in zip(results, fits, strict=True)
    ):
        return
    statistics = np.array([fit.values for fit in fits])
    variances = np.array([fit.variances for fit in fits])
    if ((variances >= 0) & (variances <= 1)).all() and any(
        map(infer_numerator_df, statistics.T, variances.T, strict=True)
    ):
        raise DataError(
            "The analysis returned a test result, (statistic, p-value), such as "
            f"({statistics[0, 0]:.4g}, {variances[0, 0]:.4g}). {_TEST_RESULT_HINT}"
        )


def infer_numerator_df(statistics: Floats, values: Floats) -> int | None:
    """Return the parameter count of the test whose `statistics` have the p-values `values`.

    The result is None if no z, t, chi-squared, F or correlation test gives them.
    """
    # Every distribution gives these values at zero or in the limit, so they identify none.
    informative = np.flatnonzero((values > 0) & (values < 1 - 1e-6) & (abs(values - 0.5) > 1e-6))
    if not len(informative):
        return None
    with np.errstate(all="ignore"):
        for p_values in _generate_p_values(statistics, values, informative[0]):
            is_match = np.isclose(p_values, values, rtol=1e-10, atol=0).all(axis=-1)
            if is_match.any():
                return int(is_match.argmax()) + 1
    return None


def _generate_p_values(statistics: Floats, values: Floats, index: int) -> Iterator[Floats]:
    """Yield the p-values of z, t, chi-squared, F and correlation tests.

    Each has the integer denominator degrees of freedom that best reproduce ``values[index]``. A
    matrix has a row for each numerator degrees of freedom, from 1.
    """
    statistic, p_value = statistics[index], values[index]
    for tail_count, scores in ((2, -abs(statistics)), (1, statistics), (1, -statistics)):
        yield tail_count * special.ndtr(scores)
        df = np.round(special.stdtridf(p_value / tail_count, scores[index]))
        yield tail_count * special.stdtr(df, scores)
    yield special.chdtrc(_CHI_SQUARED_DFS[:, None], statistics)
    dfs = np.round(special.fdtridfd(_NUMERATOR_DFS, 1 - p_value, statistic))
    yield special.fdtrc(_NUMERATOR_DFS[:, None], dfs[:, None], statistics)
    df = np.round(2 * special.btdtria(p_value, 0.5, 1 - statistic**2))
    yield special.betainc(df / 2, 0.5, 1 - statistics**2)


def search_f_numerator_df(statistics: Floats, p_values: Floats) -> int | None:
    """Return the numerator df at which each F statistic has its p-value, or None.

    This is slower than `infer_numerator_df`, but allows tiny p-values, several roots, and a
    denominator df that differs between the imputations.
    """

    def compute_error(df2: Floats, df1: Any, statistic: float, p_value: float) -> Any:
        tails = special.fdtrc(df1, df2, statistic)
        return np.log(np.maximum(tails, np.finfo(float).tiny)) - np.log(p_value)

    candidates, grid = _NUMERATOR_DFS, np.geomspace(0.5, 1e8, 400)
    for pair in zip(statistics[p_values > 0][:3], p_values[p_values > 0][:3], strict=True):
        is_above = compute_error(grid, candidates[:, None], *pair) > 0
        rows, cells = np.nonzero(np.diff(is_above))
        df1 = candidates[rows]
        df2 = find_root(compute_error, (grid[cells], grid[cells + 1]), args=(df1, *pair)).x
        candidates = np.unique(df1[abs(compute_error(np.round(df2), df1, *pair)) < 1e-10])
    return int(candidates[0]) if len(candidates) == 1 else None
