"""Compiles a step into a multi-step program, and runs that program over a feed."""
