"""Runs a copy of a model without values."""
