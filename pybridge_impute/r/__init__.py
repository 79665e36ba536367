"""The R runtime and the worker processes that run it."""
