"""Conversion to and from R: mids objects, standalone scripts and `run_r`."""
