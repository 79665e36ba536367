"""Validation of an imputation against the analysis model, and of the fitted models."""
