"""Validation of a method's input and output, and the constraints between cells."""
