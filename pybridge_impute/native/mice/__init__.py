"""Chained equations that draw as the R package mice draws."""
