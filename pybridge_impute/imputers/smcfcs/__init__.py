"""Substantive-model-compatible fully conditional specification."""
