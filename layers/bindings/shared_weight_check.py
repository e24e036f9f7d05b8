"""Detects two ModuleLayers in one Keras model that share a weight.

Keras does not track their modules, so it would update and penalize the weight twice, and load it as two.
"""

import weakref
from typing import NoReturn

import tensorflow as tf

from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import get_keras_module, is_keras_layer
from fusetape.layers.introspection.tracking import Module, Variable


class WeightOwnership:
    """Records which ModuleLayer last used a weight. All ModuleLayers with that weight share one instance."""

    def __init__(self, weight: Variable) -> None:
        self._weight = weight
        self._last_saver_id = 0
        self._last_caller_id = 0
        self._last_graph: weakref.ref[tf.Graph] | None = None

    def record_call(self, wrapper: Module) -> None:
        """Raises ValueError if another ModuleLayer has used the weight in the current graph."""
        if tf.executing_eagerly():
            return
        graph = tf.compat.v1.get_default_graph()
        is_same_graph = self._last_graph is not None and self._last_graph() is graph
        if is_same_graph and self._last_caller_id != id(wrapper):
            self._raise_shared_weight_error(wrapper)
        self._last_graph = weakref.ref(graph)
        self._last_caller_id = id(wrapper)

    def record_save(self, wrapper: Module) -> None:
        """Raises ValueError if another ModuleLayer has serialized the weight for the model being saved."""
        # Keras adds "shared_object_id" when it serializes one object twice for one model.
        config = get_keras_module(wrapper).saving.serialize_keras_object(self)
        if "shared_object_id" in config and self._last_saver_id != id(wrapper):
            self._raise_shared_weight_error(wrapper)
        self._last_saver_id = id(wrapper)

    def get_config(self) -> dict[str, object]:
        """Makes this object serializable by Keras."""
        return {}

    def _raise_shared_weight_error(self, wrapper: Module) -> NoReturn:
        raise ValueError(
            f"{wrapper.name} shares {tracking.get_variable_name(self._weight)} with another ModuleLayer, so "
            "Keras would treat it as two weights. Call one ModuleLayer twice, or wrap all layers that share "
            "the weight in one ModuleLayer: a layers.Sequential can contain Keras layers too."
        )


_ownerships_by_weight_id: "weakref.WeakValueDictionary[int, WeightOwnership]" = weakref.WeakValueDictionary()


def get_weight_ownerships(module: tf.Module) -> list[WeightOwnership]:
    """Returns the ownership record of each trainable weight of `module` that no Keras layer tracks."""
    ownerships = []
    for submodule in tracking.iter_modules(module, into_keras=False):
        if is_keras_layer(submodule):
            continue
        for weight in tracking.get_direct_weights(submodule):
            if weight.trainable:
                ownerships.append(_ownerships_by_weight_id.setdefault(id(weight), WeightOwnership(weight)))
    return ownerships
