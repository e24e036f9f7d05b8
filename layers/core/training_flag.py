"""Propagates the training flag to Keras layers that a module calls without passing it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fusetape.kernels.types import TrainingFlag
from fusetape.kernels.xla.tracing import disable_autograph
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import get_keras_module_name, is_keras_layer


def call_with_training_flag(module: object, training: TrainingFlag, function: Callable[[], Any]) -> Any:
    """Returns `function()`, during which the Keras layers of `module` default to `training`.

    Keras propagates the flag only from an enclosing Keras layer, so `function` runs inside a temporary one.
    """
    if training is False or training is None:
        return function()
    layers_by_package: dict[str, list[Any]] = {}
    for layer in filter(is_keras_layer, tracking.iter_modules(module, into_keras=False)):
        layers_by_package.setdefault(get_keras_module_name(layer), []).append(layer)
    for package_name, layers in layers_by_package.items():
        function = functools.partial(_call_inside_keras_layer, package_name, layers, training, function)
    return function()


def _call_inside_keras_layer(
    package_name: str, sublayers: list[Any], training: TrainingFlag, function: Callable[[], Any]
) -> Any:
    results = []

    @disable_autograph
    def call_function(_: object, placeholder: tf.Tensor, training: TrainingFlag = None) -> tf.Tensor:
        results.append(function())
        return placeholder

    base_class = sys.modules[package_name].layers.Layer
    wrapper_class = type("Module", (base_class,), {"call": call_function})
    wrapper = wrapper_class(name="module")
    wrapper.sublayers = sublayers  # the outermost Keras layer clears the losses of the layers that it tracks
    wrapper(tf.zeros(1), training=training)
    return results[-1]
