"""Backends that fit analysis models and extract their estimates: R, statsmodels and lifelines."""
