"""Builds and trains the model that the flags describe, on preprocessed data."""
