"""Analyzes traced graphs: which ops XLA compiles and in what order they run, an interpreter, and a hash."""
