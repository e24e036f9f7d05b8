"""A small MNIST classifier with dropout, as a `tf.Module` and as a Keras model."""

from typing import Any

import mnist
import numpy as np
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers import keras as fused_layers
from fusetape.loops.keras import fit

EPOCHS = 20
BATCH_SIZE = 100

(train_images, y_train), (test_images, y_test) = mnist.load_data()
x_train = train_images.reshape(-1, 784) / np.float32(255)
x_test = test_images.reshape(-1, 784) / np.float32(255)


def build_layers(layers_module: Any) -> list[Any]:
    """`layers_module` is `fusetape.layers`, or its Keras binding, which has the same constructors."""
    return [
        layers_module.Dense(20, "relu"),
        layers_module.Dropout(0.2),
        layers_module.Dense(20, "relu"),
        layers_module.Dropout(0.2),
        layers_module.Dense(10, "softmax"),
    ]


def train_module(seed: int = 0) -> float:
    """Trains a `tf.Module` with `loops.Trainer`, and returns its test accuracy."""
    model = layers.Sequential(build_layers(layers))
    trainer = loops.Trainer(model, "sparse_categorical_crossentropy", "adam", ["accuracy"], seed=seed)
    trainer.fit(x_train, y_train, epochs=EPOCHS, batch_size=BATCH_SIZE)
    model.summary()
    return float(trainer.evaluate(x_test, y_test)["accuracy"])


def train_keras_model(keras: Any = tf.keras, layers_module: Any = fused_layers, seed: int = 0) -> float:
    """Trains a model of `keras` (Keras 3 or tf-keras) on one-hot labels, and returns its test accuracy."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((784,)), *build_layers(layers_module)])
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
    one_hot_labels = keras.utils.to_categorical(y_train)
    fit(model, x_train, one_hot_labels, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)
    model.summary()
    return float(np.mean(np.argmax(model(x_test), axis=1) == y_test))


def main() -> None:
    print(f"Test accuracy as a tf.Module: {train_module():.2%}")
    print(f"Test accuracy in Keras: {train_keras_model():.2%}")


if __name__ == "__main__":
    main()
