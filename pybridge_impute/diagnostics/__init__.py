"""Summaries and tests of missing values, and of an imputation's chains. None needs R."""

from ..data.identifiers import is_identifier
from .chains import convergence
from .covariate import covariate_test
from .hazard import nelson_aalen
from .summaries import flux, md_pairs, md_pattern, miss_case_summary, miss_var_summary

__all__ = [
    "convergence",
    "covariate_test",
    "flux",
    "is_identifier",
    "md_pairs",
    "md_pattern",
    "miss_case_summary",
    "miss_var_summary",
    "nelson_aalen",
]
