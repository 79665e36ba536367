"""The table of type II Wald tests of a model's terms."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from ...errors import ParameterError
from .. import rules, terms
from ..estimates import Estimates
from .joint_tests import run_wald_test


def build_anova_table(
    method: str, results: Sequence[Estimates], dfcom: pd.Series[float]
) -> pd.DataFrame:
    """Test each term after all others, except the interactions that contain it."""
    groups = terms.group_predictor_terms(results[0])
    if not groups:
        raise ParameterError("The model has no term to test. Add a predictor.")
    tests = {}
    for factors, tested in groups.items():
        relatives = [t for other in groups if set(factors) < set(other) for t in groups[other]]
        constrained = [_constrain_to_zero(result, tested, relatives) for result in results]
        term_dfcom = dfcom[dfcom.index.isin(tested)].min()
        tests[":".join(factors)] = run_wald_test(method, tested, constrained, term_dfcom)
    return build_test_table(tests)


def build_test_table(tests: dict[str, rules.Test]) -> pd.DataFrame:
    """Return a row for each test, indexed by term."""
    table = pd.DataFrame(list(tests.values()), pd.Index(list(tests), name="term"))
    return table.drop(columns="method")


def _constrain_to_zero(
    result: Estimates, tested: list[Hashable], relatives: list[Hashable]
) -> Estimates:
    """Return the estimates of `tested` if `relatives` are zero. It is exact for a linear model."""
    if not relatives:
        return result
    names, k = [*tested, *relatives], len(tested)
    values = result.values[list(map(result.terms.index, names))]
    covariance = result.get_covariance(names)
    slopes = np.linalg.solve(covariance[k:, k:], covariance[k:, :k]).T
    return Estimates(
        tuple(tested),
        values[:k] - slopes @ values[k:],
        covariance[:k, :k] - slopes @ covariance[k:, :k],
    )
