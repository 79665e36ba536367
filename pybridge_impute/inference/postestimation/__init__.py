"""Quantities derived from fitted models: tests, contrasts, marginal effects and predictions."""
