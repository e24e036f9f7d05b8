"""Calls fusetape layers, Keras layers, tf.Modules and functions through one interface."""

import inspect
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.types import Nest, TrainingFlag
from fusetape.kernels.xla.tracing import convert_with_autograph
from fusetape.layers.core import masks
from fusetape.layers.core.call_arguments import get_context_arguments
from fusetape.layers.core.layer import Layer
from fusetape.layers.core.training_flag import call_with_training_flag
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_layer
from fusetape.layers.introspection.tracking import LayerLike


def call_layer(layer: LayerLike, x: Nest, training: TrainingFlag) -> Any:
    """Calls a layer, module or function on `x`, with `training` and `mask` if its signature has them."""
    if isinstance(layer, Layer) or is_keras_layer(layer):
        return layer(x, training=training)
    function = layer.__call__ if isinstance(layer, tf.Module) else layer
    # Signatures are cached by function, and a bound method in the cache would keep its module alive.
    unbound_function = getattr(function, "__func__", function)
    kwargs = get_context_arguments(unbound_function, training, x)
    output = call_with_training_flag(layer, training, lambda: convert_with_autograph(function)(x, **kwargs))
    return masks.propagate_mask(x, output)


def validate_model(model: object) -> None:
    """Raises TypeError unless `model` is a callable tf.Module or a Keras layer."""
    if not (tracking.is_module(model) and callable(model)):
        raise TypeError(f"`model` must be a callable tf.Module or a Keras layer. Received: {model!r}.")


def validate_layers(layers: Sequence[LayerLike], role: str) -> list[Any]:
    """Returns `layers` as a list, or raises TypeError if `call_layer` does not accept one of them."""
    if not isinstance(layers, list | tuple):
        raise TypeError(f"`{role}` must be a list or tuple. Received: {layers!r}.")
    for layer in layers:
        if inspect.isclass(layer) or not callable(layer):
            raise TypeError(
                f"Each item of `{role}` must be a layer, module or function. Received: {layer!r}."
            )
    return list(layers)
