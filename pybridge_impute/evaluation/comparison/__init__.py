"""Comparison of imputation methods on the same masks."""
