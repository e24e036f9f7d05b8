"""Native ops: Python functions that Numba compiles, and that XLA calls through its C FFI."""
