"""Learns AND and OR in one model: `layers.Switch` routes each example to the branch that its flag selects.

Form "A" reads the flag from the third column of its only input. Form "B" takes the flag as a second input,
and applies a shared layer before the branches. Each form is trained as a `tf.Module` and as a Keras model.
"""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers import keras as fused_layers
from fusetape.loops.keras import fit

EPOCHS = 20_000
BATCH_SIZE = 4
LOSS = "sparse_categorical_crossentropy"

truth_table = np.array(list(itertools.product([0, 1], repeat=3)), "float32")
operands = truth_table[:, :2]
flag = truth_table[:, 2:]  # 0 selects AND, and 1 selects OR
labels = np.where(flag[:, 0], operands.max(axis=1), operands.min(axis=1)).astype(int)


def get_inputs(form: str) -> Any:
    """Returns the eight examples in the input structure of `form`."""
    return truth_table if form == "A" else [operands, flag]


def build_branches(form: str, layers_module: Any, sequential_class: Any) -> list[Any]:
    """Returns the AND branch and the OR branch."""
    deep_branch = sequential_class([layers_module.Dense(16, "relu"), layers_module.Dense(32, "relu")])
    if form == "A":
        return [layers_module.Dense(32, "relu"), deep_branch]
    return [deep_branch, layers_module.Dense(32, "sigmoid")]


class AndOr(layers.Layer):
    """The model of either form, as a `tf.Module`."""

    def __init__(self, form: str) -> None:
        super().__init__()
        self.shared = layers.Dense(4, "relu") if form == "B" else None
        self.switch = layers.Switch(build_branches(form, layers, layers.Sequential))
        self.classifier = layers.Dense(2, "softmax")

    def call(self, inputs: Any) -> tf.Tensor:
        if self.shared is None:
            features = inputs[:, :2]
            branch_index = inputs[:, 2]
        else:
            features = self.shared(inputs[0])
            branch_index = inputs[1]
        return self.classifier(self.switch([features, branch_index]))


def train_module(form: str) -> AndOr:
    """Trains the `tf.Module` with `loops.Trainer`."""
    model = AndOr(form)
    trainer = loops.Trainer(model, LOSS, "adam", seed=0)
    trainer.fit(get_inputs(form), labels, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)
    return model


def build_keras_model(form: str, keras: Any = tf.keras, layers_module: Any = fused_layers) -> Any:
    """Returns the same architecture as a compiled Functional model of `keras` (Keras 3 or tf-keras)."""
    keras.utils.set_random_seed(0)
    if form == "A":
        inputs = keras.Input((3,))
        features = inputs[:, :2]
        branch_index = inputs[:, 2]
    else:
        inputs = [keras.Input((2,)), keras.Input((1,))]
        features = layers_module.Dense(4, "relu")(inputs[0])
        branch_index = inputs[1]
    classifier = layers_module.Dense(2, "softmax")
    switch = layers_module.Switch(build_branches(form, layers_module, keras.Sequential))
    model = keras.Model(inputs, classifier(switch([features, branch_index])))
    model.compile("adam", LOSS)
    return model


def train_keras_model(form: str, keras: Any = tf.keras, layers_module: Any = fused_layers) -> Any:
    """Trains the Keras model with `loops.keras.fit`, which replaces `model.fit`."""
    model = build_keras_model(form, keras, layers_module)
    fit(model, get_inputs(form), labels, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)
    return model


def main() -> None:
    for form in "AB":
        models = {"tf.Module": train_module(form), "Keras": train_keras_model(form)}
        for name, model in models.items():
            predictions = np.argmax(model(get_inputs(form)), axis=1)
            print(f"{name}, form {form}: {np.sum(predictions == labels)} of 8 correct")


if __name__ == "__main__":
    main()
