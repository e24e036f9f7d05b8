"""Loads MNIST for the examples: from the .npz file at $FUSETAPE_MNIST if that is set, or through Keras."""

import os

import keras
import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def load_data() -> tuple[Split, Split]:
    """Returns `(x_train, y_train), (x_test, y_test)`. The images are uint8, of shape (count, 28, 28)."""
    if "FUSETAPE_MNIST" not in os.environ:
        train_split, test_split = keras.datasets.mnist.load_data()
        return train_split, test_split
    with np.load(os.environ["FUSETAPE_MNIST"]) as data:
        return (data["x_train"], data["y_train"]), (data["x_test"], data["y_test"])
