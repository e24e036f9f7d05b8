"""A small convolutional network for `fusetape train`. Each keyword argument is a flag.

fusetape train --model=examples/cnn.py:build_model --data=mnist.npz --epochs=6 --learning_rate=0.005
"""

import keras


def build_model(
    output_size: int, input_shape: tuple[int, ...], filters: tuple[int, ...] = (16, 32), dropout: float = 0.3
) -> keras.Model:
    """Returns logits for images of shape (height, width) or (height, width, channels)."""
    height, width = input_shape[:2]
    model = keras.Sequential([keras.Input(input_shape), keras.layers.Reshape((height, width, -1))])
    for filter_count in filters:
        model.add(keras.layers.Conv2D(filter_count, 5, padding="same", activation="relu"))
        model.add(keras.layers.MaxPooling2D())
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dropout(dropout))
    model.add(keras.layers.Dense(output_size))
    return model
