"""Preserves the mutated settings and the random state of Keras layers when they are pickled or copied.

Keras recreates a pickled layer from its config, which contains neither.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.fingerprints import compute_fingerprint
from fusetape.layers.introspection.keras_versions import is_keras_layer


class LayerState(NamedTuple):
    """The state of one layer, without its sublayers.

    Attributes:
        class_name: The name of the layer's class.
        settings: The scalar and array attributes, by name.
        variables: The trainable flag and the value of each variable.
    """

    class_name: str
    settings: dict[str, object]
    variables: list[tuple[bool, np.ndarray]]


def get_layer_states(root: object) -> list[LayerState]:
    """Returns the state of each Keras layer in `root`, and of each of their sublayers."""
    states = []
    for layer in _get_keras_layers(root):
        children = object_graph.get_children(layer, settings_only=True)
        settings = {name: value for name, value in children.items() if _is_plain_data(value)}
        variables = [(variable.trainable, variable.numpy()) for variable in _get_direct_variables(layer)]
        states.append(LayerState(type(layer).__name__, settings, variables))
    return states


def set_layer_states(root: object, states: list[LayerState]) -> None:
    """Applies the result of `get_layer_states` to a copy of its `root`."""
    layers = _get_keras_layers(root)
    original_classes = [state.class_name for state in states]
    copied_classes = [type(layer).__name__ for layer in layers]
    if copied_classes != original_classes:
        raise ValueError(
            f"A Keras layer cannot be copied: the model has the layers {original_classes}, but their configs "
            f"create {copied_classes}. Do not replace a sublayer after constructing its parent."
        )
    for layer, state in zip(layers, states, strict=True):
        for name, value in state.settings.items():
            if compute_fingerprint(getattr(layer, name, None)) != compute_fingerprint(value):
                setattr(layer, name, value)
        for variable, (trainable, value) in zip(_get_direct_variables(layer), state.variables, strict=False):
            variable.assign(value)
            if variable.trainable != trainable:
                variable.trainable = trainable


def _get_keras_layers(root: object) -> list[tracking.Module]:
    outermost_layers = list(filter(is_keras_layer, tracking.iter_leaves(root)))
    return list(tracking.iter_modules(outermost_layers))


def _get_direct_variables(layer: tracking.Module) -> list[tracking.Variable]:
    """Returns the variables that `layer` references directly, and the state of its seed generator."""
    seed_generator = getattr(layer, "seed_generator", None)
    candidates = [*tracking.iter_attribute_values(layer), getattr(seed_generator, "state", None)]
    return tracking.deduplicate_variables(filter(tracking.is_variable, candidates))


def _is_plain_data(value: object) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, tf.nest.flatten(value)))
    return type(value) in object_graph.SCALAR_TYPES or isinstance(value, np.ndarray | np.generic)
