"""Generates tokens from a language model, in one compiled loop with key-value caches."""
