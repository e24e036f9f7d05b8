"""Inspects the Python objects behind a model: their references, weights, code and settings."""
