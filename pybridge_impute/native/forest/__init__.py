"""Imputation by random forests, after missForest."""
