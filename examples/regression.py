"""Fits y = 2·x₁ + 3·x₂ + 1 in three ways: with `Trainer`, with a custom training loop, and in Keras."""

from typing import Any

import numpy as np
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers import keras as fused_layers
from fusetape.loops.keras import fit

EPOCHS = 50
BATCH_SIZE = 32

x_train = np.random.default_rng(0).normal(size=(1000, 2)).astype("float32")
y_train = x_train @ np.array([[2], [3]], "float32") + 1


def train_with_trainer() -> layers.Dense:
    """`loops.Trainer` builds the training step from a loss and an optimizer."""
    model = layers.Dense(1)
    trainer = loops.Trainer(model, "mse", "sgd", seed=0)
    trainer.fit(x_train, y_train, epochs=EPOCHS, batch_size=BATCH_SIZE)
    return model


def train_with_custom_loop() -> layers.Dense:
    """`loops.Loop` compiles a hand-written `GradientTape` step, together with the loop around it."""
    model = layers.Dense(1)
    optimizer = tf.keras.optimizers.SGD()

    def train_step(x: tf.Tensor, y: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return {"loss": loss}

    loop = loops.Loop(train_step, state=[model, optimizer], seed=0)
    loop.run((x_train, y_train), epochs=EPOCHS, batch_size=BATCH_SIZE)
    return model


def train_keras_model(keras: Any = tf.keras, layers_module: Any = fused_layers) -> Any:
    """`loops.keras.fit` replaces `model.fit` for a model of `keras` (Keras 3 or tf-keras)."""
    model = keras.Sequential([keras.Input((2,)), layers_module.Dense(1)])
    model.compile("sgd", "mse")
    fit(model, x_train, y_train, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)
    return model


def main() -> None:
    for model in (train_with_trainer(), train_with_custom_loop(), train_keras_model()):
        kernel, bias = model.get_weights()
        print(f"kernel = {kernel.ravel()}, bias = {bias}")


if __name__ == "__main__":
    main()
