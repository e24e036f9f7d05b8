"""Determines whether a model's output for an example is independent of the other examples in its batch."""

from collections.abc import Sequence
from types import FunctionType

import numpy as np

from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.keras_versions import is_keras_builtin

# The Keras layers that are batch-independent in inference. A Functional model is not, since it may call a
# layer with `training=True`.
_INDEPENDENT_KERAS_LAYERS = frozenset(
    """Activation AveragePooling1D AveragePooling2D BatchNormalization Bidirectional Conv1D Conv2D Dense
    Dropout Embedding Flatten GlobalAveragePooling1D GlobalAveragePooling2D GRU GRUCell InputLayer
    LayerNormalization LSTM LSTMCell MaxPooling1D MaxPooling2D ReLU Rescaling
    Sequential""".split()  # noqa: SIM905
)
_KNOWN_PACKAGES = ("fusetape", "keras", "tf_keras")


def is_batch_independent(model: tracking.Module) -> bool:
    """Returns True only if all layers and functions of `model` are known to be so in inference."""
    for module in tracking.iter_modules(model):
        if not (_is_independent_layer(module) or _is_inner_functional_model(module, model)):
            return False
    nodes = object_graph.walk_object_graph({"model": model}, settings_only=True)
    return all(_is_from_known_package(node.value) for node in nodes if callable(node.value))


def _is_independent_layer(layer: tracking.Module) -> bool:
    layer_class = type(layer)
    if getattr(layer, "stateful", False) or _may_include_batch_axis(getattr(layer, "axis", -1)):
        return False
    if is_keras_builtin(layer_class):
        return layer_class.__name__ in _INDEPENDENT_KERAS_LAYERS
    return _is_from_known_package(layer)


def _may_include_batch_axis(axes: int | Sequence[int] | None) -> bool:
    """Returns True also for an axis below -1, which is the batch axis for inputs of some rank."""
    return axes is None or any(axis == 0 or axis < -1 for axis in np.ravel(axes))


def _is_inner_functional_model(module: tracking.Module, model: tracking.Module) -> bool:
    """Returns whether `module` is the Functional model that implements a Keras 3 Sequential in `model`."""
    if module is model:
        return False
    return any(getattr(other, "_functional", None) is module for other in tracking.iter_modules(model))


def _is_from_known_package(value: object) -> bool:
    definition = value if isinstance(value, FunctionType) else type(value)
    return (definition.__module__ or "").partition(".")[0] in _KNOWN_PACKAGES
