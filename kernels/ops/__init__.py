"""The built-in kernels, one per module."""
