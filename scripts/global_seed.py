"""Seeds the process-wide random generators for a user's code."""

import keras


def set_global_seed(seed: int) -> None:
    """Seeds Python, NumPy, TensorFlow and Keras, from which a user's code may draw weights or data."""
    keras.utils.set_random_seed(seed % 2**32)  # NumPy's limit
