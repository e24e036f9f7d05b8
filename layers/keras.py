"""Drop-in Keras layers for the package behind `tf.keras`: Keras 3, or tf-keras if TF_USE_LEGACY_KERAS=1."""

import importlib

import tensorflow as tf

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

_keras_module = importlib.import_module(tf.keras.layers.Layer.__module__.partition(".")[0])
Activation, Dense, Dropout, GatedDense, MixtureOfExperts, ModuleLayer, Switch, fuse = bind_layers(
    _keras_module
)
