"""A custom activation function, Mish, passed to layers as a callable and by a registered name."""

from typing import Any

import mnist
import numpy as np
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.layers import keras as fused_layers
from fusetape.loops.keras import fit

BATCH_SIZE = 32
LOSS = "sparse_categorical_crossentropy"

(x_train, y_train), (x_test, y_test) = mnist.load_data()


def mish(x: tf.Tensor) -> tf.Tensor:
    return x * tf.tanh(tf.nn.softplus(x))


def build_layers(layers_module: Any, activation: Any) -> list[Any]:
    """Uses `activation` in both ways: as a layer, and as an argument of `Dense`."""
    return [
        layers_module.Dense(50),
        layers_module.Activation(activation),
        layers_module.Dense(30, activation),
        layers_module.Dense(10, "softmax"),
    ]


def train_module(activation: Any, images: np.ndarray, seed: int = 0) -> layers.Sequential:
    """Trains a `tf.Module` for one epoch with `loops.Trainer`."""
    model = layers.Sequential([layers.Flatten(), *build_layers(layers, activation)])
    trainer = loops.Trainer(model, LOSS, seed=seed)
    trainer.fit(images, y_train, batch_size=BATCH_SIZE)
    return model


def train_keras_model(
    activation: Any,
    images: np.ndarray,
    seed: int = 0,
    keras: Any = tf.keras,
    layers_module: Any = fused_layers,
) -> Any:
    """Trains a model of `keras` (Keras 3 or tf-keras) for one epoch with `loops.keras.fit`."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((28, 28)), keras.layers.Flatten(), *build_layers(layers_module, activation)]
    )
    model.compile("adam", LOSS)
    fit(model, images, y_train, batch_size=BATCH_SIZE, verbose=0)
    return model


def compute_accuracy(model: Any, test_images: np.ndarray) -> float:
    return float(np.mean(np.argmax(model(test_images), axis=1) == y_test))


def main() -> None:
    model = train_module(mish, x_train)
    print(f"As a callable, on raw pixels: {compute_accuracy(model, x_test):.2%}")

    # The registered function takes precedence over the built-in activation of the same name.
    kernels.register_activation("mish", mish)
    model = train_module("mish", x_train / 255)
    print(f"By name, as a tf.Module: {compute_accuracy(model, x_test / 255):.2%}")
    keras_model = train_keras_model("mish", x_train / 255)
    print(f"By name, in Keras: {compute_accuracy(keras_model, x_test / 255):.2%}")


if __name__ == "__main__":
    main()
