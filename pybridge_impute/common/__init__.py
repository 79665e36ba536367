"""Shared helpers: notes, provenance, parameter checks, progress and message formatting."""
