"""A grid of simulation designs with known parameters, and the test of an imputer on it."""
