"""Drop-in Keras layers for tf-keras, regardless of the package behind `tf.keras`."""

import tf_keras

from fusetape.layers.bindings.binding import bind_layers

__all__ = [
    "Activation",
    "Dense",
    "Dropout",
    "GatedDense",
    "MixtureOfExperts",
    "ModuleLayer",
    "Switch",
    "fuse",
]

Activation, Dense, Dropout, GatedDense, MixtureOfExperts, ModuleLayer, Switch, fuse = bind_layers(tf_keras)
