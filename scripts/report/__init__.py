"""Evaluates a trained model, and reports the results as text, JSON and plots."""
