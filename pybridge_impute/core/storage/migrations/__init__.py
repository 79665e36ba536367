"""Readers that migrate the stored data of earlier versions."""
