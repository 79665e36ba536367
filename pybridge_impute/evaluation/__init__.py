"""Judging imputation methods and the models built on them."""
