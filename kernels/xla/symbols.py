"""Finds the C and C++ functions that TensorFlow's shared libraries export on Linux."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import tensorflow as tf


@functools.cache
def find_symbol(library_name: str, name: str) -> Any:
    """Returns a ctypes function, or None if the library or the symbol does not exist."""
    try:
        return ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), library_name)))[name]
    except (OSError, AttributeError):
        return None
