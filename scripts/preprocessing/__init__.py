"""Converts raw cells to a model's inputs, and its outputs to predictions."""
