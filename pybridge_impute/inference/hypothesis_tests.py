"""`pool_test`: any hypothesis test, run on each imputation and pooled."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..common.checks import add_keyword_suggestions, check_count
from ..core.r_conversion.run_r import run_r
from ..core.result import Imputation
from ..errors import DataError, ParameterError
from . import rules
from .analysis import with_
from .validation.columns import check_imputation_type
from .validation.p_values import infer_numerator_df, search_f_numerator_df

# Smaller p-values have lost precision, or are zero.
_MIN_P_VALUE = 1e-300
# The names that SciPy, statsmodels, lifelines and R give to each field of a result.
_FIELD_NAMES = frozendict(
    p_value=("pvalue", "p_value", "p.value", "Pr(>F)", "PR(>F)", "Pr(>Chi)", "Pr(>Chisq)"),
    statistic=("statistic", "test_statistic", "chisq"),
    df=("dof", "df_num", "degrees_of_freedom", "Df", "df"),
)
# SciPy's results of tests of one parameter, whose p-value may be exact or underflow.
_ONE_PARAMETER_RESULTS = (
    *("MannwhitneyuResult", "WilcoxonResult", "BinomTestResult"),
    *("PearsonRResult", "RanksumsResult", "LogRankResult"),
)
_R_TEST_CODE = """
result <- eval(parse(text = code), data, globalenv())
if (inherits(result, "summary.aov")) result <- result[[1]]
if (is.data.frame(result)) data.frame(result, check.names = FALSE) else if (is.list(result)) {
  Filter(is.atomic, unclass(result))
} else result
"""


class PooledTest(NamedTuple):
    """A pooled test. Only a t test has an estimate, and its `statistic` is t rather than F."""

    method: str
    statistic: float
    df1: int
    df2: float
    p_value: float
    riv: float
    estimate: float | None = None
    std_error: float | None = None
    conf_low: float | None = None
    conf_high: float | None = None


@add_keyword_suggestions
def pool_test(
    imputation: Imputation,
    test: str | Callable[[Any], Any],
    *,
    df: int | None = None,
    subset: Any = None,
    conf_level: float = 0.95,
) -> PooledTest:
    """Run a hypothesis test on each imputation, and pool the results.

    A t test is pooled by Rubin's rules. For any other test, each p-value is converted to the
    chi-squared statistic with `df` degrees of freedom, and those are pooled by D2 (Li, Meng,
    Raghunathan and Rubin 1991).

    Parameters
    ----------
    imputation : Imputation
    test : function or str
        A function from a completed table to a result of SciPy, statsmodels or lifelines, a pair
        (statistic, p-value), or a p-value. Or R code in which the columns are variables, such as
        ``"kruskal.test(Ozone ~ Month)"``. It runs as in `run_r`, so pass only code that you trust.
    df : int, optional
        The number of parameters that are tested, such as the number of groups minus 1. It is
        required only if the result does not determine it, as for a bare p-value.
    subset : str, function or array, optional
        The rows to use, as for `with_`.
    conf_level : float, default 0.95
        For the two-sided interval of a t test.

    Returns
    -------
    named tuple
        ``method, statistic, df1, df2, p_value, riv``, and for a t test ``estimate, std_error,
        conf_low, conf_high``.

    Examples
    --------
    >>> import pybridge_impute as pbi
    >>> from scipy import stats
    >>> imp = pbi.impute(pbi.load_dataset("airquality"), "mice", m=20, random_state=1)
    >>> result = pbi.pool_test(imp, lambda d: stats.kruskal(*d.groupby("Month").Ozone.agg(list)))
    >>> result.df1, result.p_value < 0.01
    (4, True)
    """
    check_imputation_type(imputation, "pool_test")
    rules.check_level(conf_level)
    if df is not None:
        check_count("df", df)
    if not (isinstance(test, str) or callable(test)):
        raise ParameterError(
            f"test must be a function of a completed table, or R code; got {type(test).__name__}."
        )
    run_test = partial(_run_r_test, test) if isinstance(test, str) else test
    fits = with_(imputation, lambda table: _read_result(run_test(table)), subset=subset)
    fits.degrees_of_freedom()  # Raises unless the imputations can be pooled.
    results = fits.estimates
    if "std_error" in results:
        return _pool_t_test(results, conf_level)
    df = df or _get_numerator_df(results)
    if "p_value" in results:
        statistics = special.chdtri(df, results["p_value"].to_numpy().clip(min=_MIN_P_VALUE))
    else:
        statistics = results["statistic"].to_numpy()
    if (statistics < 0).any():
        raise DataError(
            "A result with no p-value must have a chi-squared statistic; got "
            f"{statistics.min():g}. Return the p-value too."
        )
    return PooledTest(*rules.pool_chi_squared(statistics, df))


def _run_r_test(code: str, table: Any) -> Any:
    # The fixed seed makes simulated p-values reproducible.
    return run_r(_R_TEST_CODE, {"code": code, "data": pd.DataFrame(table)}, random_state=1)


def _read_result(result: Any) -> dict[str, float]:
    """Return the numbers that describe a test's result. Those that it lacks are omitted."""
    if isinstance(result, Real):
        result = {"p_value": result}
    elif type(result) is tuple:
        result = dict(zip(("statistic", "p_value"), result, strict=False))
    elif isinstance(result, pd.DataFrame):  # An ANOVA table, whose residual row has no p-value.
        result = dict(result.dropna().items()) | {"statistic": None}
    fields = {
        name: value
        for name, aliases in _FIELD_NAMES.items()
        if (value := _get_number(result, aliases)) is not None
    }
    if fields.keys().isdisjoint({"p_value", "statistic"}):
        raise ParameterError(
            f"test returned a {type(result).__name__} with no p-value or statistic. Return a "
            "test's result, or its p-value. For a model, use with_(imp, formula).anova()."
        )
    if not 0 <= fields.get("p_value", 0) <= 1:
        raise DataError(
            f"test returned the p-value {fields['p_value']}, which is not between 0 and 1. Check "
            "for missing values, constant columns and empty groups."
        )
    fields |= _read_r_fields(result) if isinstance(result, Mapping) else _read_scipy_fields(result)
    # An odds ratio is infinite if a cell is empty. Only the p-value is then used.
    return {name: float(np.nan_to_num(value)) for name, value in fields.items()}


def _get_number(result: Any, names: tuple[str, ...]) -> float | None:
    for name in names:
        value = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
        if value is not None:
            if np.size(value) != 1:
                raise DataError(
                    f"test returned {np.size(value)} values of {name}, but pool_test pools one "
                    "test. For each term of a model, use with_(imp, formula).anova()."
                )
            return float(np.ravel(value)[0])
    return None


def _read_r_fields(result: Mapping[str, Any]) -> dict[str, float]:
    """Return the further fields of R's class ``htest``."""
    if "stderr" in result:
        error, null = float(np.ravel(result["stderr"])[0]), result["null.value"].item()
        return {
            "estimate": null + result["statistic"].item() * error,
            "std_error": error,
            "null": null,
            "df": result["parameter"].item(),
            "direction": {"less": -1, "two.sided": 0, "greater": 1}[result["alternative"]],
        }
    if np.size(result.get("null.value", ())) == 1:
        return {"df": 1}
    parameter = pd.Series(result.get("parameter", ())).dropna()
    if len(parameter) == 2 or "df" in parameter.index:  # An F test, or a chi-squared test.
        return {"df": parameter.iloc[0]}
    if "chisq" in result and "exp" in result:  # From survdiff, whose groups are the rows of exp.
        expected_counts = np.reshape(result["exp"], (np.size(result["n"]), -1)).sum(axis=1)
        return {"df": int((expected_counts > 0).sum()) - 1}
    return {}


def _read_scipy_fields(result: Any) -> dict[str, float]:
    """Return the further fields that the class of a SciPy result implies."""
    name = type(result).__name__
    if name == "TtestResult":
        # The estimate and its standard error are public only through the confidence limits.
        narrow, wide = (np.ravel(result.confidence_interval(level)) for level in (0.6, 0.9))
        direction = int(np.isinf(wide[1])) - int(np.isinf(wide[0]))
        quantiles = special.stdtrit(result.df, (0.6, 0.9) if direction else (0.8, 0.95))
        side, sign = (1, 1) if direction < 0 else (0, -1)
        error = abs(wide[side] - narrow[side]) / (quantiles[1] - quantiles[0])
        estimate = wide[side] - sign * quantiles[1] * error
        null = estimate - result.statistic * error
        return {"estimate": estimate, "std_error": error, "null": null, "direction": direction}
    if name == "SignificanceResult":
        # For a table larger than 2 x 2, Fisher's statistic is the table's small probability.
        is_probability = 0 < result.statistic <= min(result.pvalue, 0.1)
        return {"is_one_parameter": hasattr(result, "correlation") or not is_probability}
    return {"df": 1} if name in _ONE_PARAMETER_RESULTS else {}


def _get_numerator_df(results: pd.DataFrame) -> int:
    """Return the number of tested parameters."""
    if "df" in results:
        reported = sorted(set(results["df"].tolist()))
        if len(reported) > 1 or reported[0] % 1:
            raise DataError(
                f"The test has the degrees of freedom {reported}, but needs the same integer in "
                "every imputation. Merge rare categories, or pass df=."
            )
        return int(reported[0])
    if "p_value" in results:
        p_values = results["p_value"].to_numpy()
        # Any df then gives the same conclusion.
        if (p_values > 1 - 1e-6).all():
            return 1
        for infer in (infer_numerator_df, search_f_numerator_df) if "statistic" in results else ():
            if inferred := infer(results["statistic"].to_numpy(), p_values):
                return inferred
    if "is_one_parameter" in results and results["is_one_parameter"].any():
        return 1
    raise ParameterError(
        "The test's result does not determine how many parameters it tests. Pass df=1 for two "
        "groups, df=k - 1 for k groups, or df=(r - 1) * (c - 1) for a table of r by c."
    )


def _pool_t_test(results: pd.DataFrame, conf_level: float) -> PooledTest:
    estimates, errors = results[["estimate"]].to_numpy(), results[["std_error"]].to_numpy()
    rubin = rules.apply_rubin_rules(estimates, errors**2, results["df"].mean())
    pooled = rules.add_intervals(rubin, conf_level).iloc[0]
    statistic = (pooled["estimate"] - results["null"].mean()) / pooled["std_error"]
    if direction := results["direction"].iloc[0]:
        p_value = special.stdtr(pooled["df"], -direction * statistic)
    else:
        p_value = 2 * special.stdtr(pooled["df"], -abs(statistic))
    limits = pooled[["estimate", "std_error", "conf_low", "conf_high"]]
    numbers = map(float, (pooled["df"], p_value, pooled["riv"], *limits))
    return PooledTest("Rubin", float(statistic), 1, *numbers)
