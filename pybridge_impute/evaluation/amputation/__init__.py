"""Amputation: masking of observed cells."""
