"""Imputation under a multivariate normal: EM, multiple imputation and regression."""

from .estimators import EM, MVN, Regression, StochasticRegression

__all__ = ["EM", "MVN", "Regression", "StochasticRegression"]
