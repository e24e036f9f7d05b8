"""A custom layer that saves and reloads without `get_config`, as a `tf.Module` and in a Keras model."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.layers import keras as fused_layers
from fusetape.loops.keras import fit

EPOCHS = 60

x_train = np.random.default_rng(0).normal(size=(512, 8)).astype("float32")
y_train = x_train[:, 0] + x_train[:, 1] > 0


class CustomDense(layers.Layer):
    """Computes `inputs @ kernel + bias`. The base class records the constructor's arguments for saving."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units

    def build(self, input_shape: Any) -> None:
        self.kernel = self.add_weight(shape=(input_shape[-1], self.units), initializer="random_normal")
        self.bias = self.add_weight(shape=(self.units,), initializer="random_normal")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, self.kernel) + self.bias


def train_module() -> layers.Sequential:
    """Trains a `tf.Module` that contains the custom layer."""
    model = layers.Sequential([CustomDense(16), layers.Activation("relu"), layers.Dense(1, "sigmoid")])
    trainer = loops.Trainer(model, "binary_crossentropy", seed=0)
    trainer.fit(x_train, y_train, epochs=EPOCHS)
    return model


def train_keras_model(first_layer: Any, keras: Any = tf.keras, layers_module: Any = fused_layers) -> Any:
    """Trains a Functional model of `keras` (Keras 3 or tf-keras) that starts with `first_layer`."""
    inputs = keras.Input((8,))
    hidden = layers_module.Activation("relu")(first_layer(inputs))
    outputs = layers_module.Dense(1, "sigmoid")(hidden)
    model = keras.Model(inputs, outputs)
    model.compile("adam", "binary_crossentropy")
    fit(model, x_train, y_train, epochs=EPOCHS, verbose=0)
    return model


def create_keras_layer(units: int, keras: Any = tf.keras) -> Any:
    """Returns the alternative to `ModuleLayer`: a `keras.layers.Layer` that calls `kernels.dense`."""

    class KernelDense(keras.layers.Layer):
        def build(self, input_shape: Any) -> None:
            shape = (input_shape[-1], units)
            self.kernel = self.add_weight(name="kernel", shape=shape, initializer="random_normal")

        def call(self, inputs: tf.Tensor) -> tf.Tensor:
            return kernels.dense(inputs, self.kernel)

    return KernelDense()


def compute_accuracy(model: Any) -> float:
    predictions = np.ravel(model(x_train)) > 0.5
    return float(np.mean(predictions == y_train))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        module_path = Path(directory, "model.fusetape")
        layers.save(train_module(), module_path)
        print(f"Reloaded tf.Module: {compute_accuracy(layers.load(module_path)):.1%}")

        # ModuleLayer wraps a tf.Module as a Keras layer.
        keras_path = Path(directory, "model.keras")
        train_keras_model(fused_layers.ModuleLayer(CustomDense(16))).save(keras_path)
        print(f"Reloaded Keras model: {compute_accuracy(tf.keras.models.load_model(keras_path)):.1%}")

    model = train_keras_model(create_keras_layer(16))
    print(f"Keras layer subclass: {compute_accuracy(model):.1%}")


if __name__ == "__main__":
    main()
