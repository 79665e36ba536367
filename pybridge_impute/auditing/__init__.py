"""Audit of an R script: run it, and reproduce and check each of its imputations."""
