"""The pooled test of a Cox model's proportional hazards."""

import pandas as pd

from ...common.checks import check_choice
from ...errors import ParameterError
from .. import rules
from ..backends.model import Model
from .anova import build_test_table


def pool_proportionality_tests(model: Model | None, transform: str) -> pd.DataFrame:
    """Pool the score tests of Grambsch and Therneau (1994) by D2."""
    check_choice("transform", transform, ("km", "rank", "identity", "log"))
    if model is None or model.name != "coxph":
        raise ParameterError("The test of proportional hazards requires model='coxph'.")
    if model.selection.weights is not None or "cluster" in model.formula.functions:
        raise ParameterError(
            "The test of proportional hazards has no robust variance, so it is invalid with "
            "weights or cluster(). Test the same model without them."
        )
    rows = model.compute_proportionality_statistics(transform)
    return build_test_table({name: rules.pool_chi_squared(x, df) for name, x, df in rows})
