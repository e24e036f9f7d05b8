"""The built-in activation functions, and the registry that looks them up by name."""
