"""Conversion between DataFrames and numeric matrices with a schema, and checks of columns."""
