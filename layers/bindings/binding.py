"""Combines the mixins with the layer classes of Keras 3 or tf-keras, and swaps them into Keras models."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from fusetape.layers.bindings import containers, drop_ins
from fusetape.layers.core import keras_objects
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import Model, get_keras_module, is_keras_layer
from fusetape.layers.introspection.tracking import Module
from fusetape.layers.saving import model_keys as keys

_DROP_IN_CLASS_NAMES = ("Activation", "Dense", "Dropout")
# Keras adds these to every layer's config.
_BASE_CONFIG_KEYS = frozenset({"name", "trainable", "dtype"})


class Binding(NamedTuple):
    """The public names of `layers.keras` and `layers.tf_keras`."""

    Activation: Any
    Dense: Any
    Dropout: Any
    GatedDense: Any
    MixtureOfExperts: Any
    ModuleLayer: Any
    Switch: Any
    fuse: Callable[[Any], Any]


@functools.cache
def bind_layers(keras_module: ModuleType) -> Binding:
    """Creates the layer classes for `keras` or `tf_keras`, and registers them so that saved models load."""
    if keras_module.__name__ == "keras":
        keras_objects.check_tensorflow_backend()
    register_class = keras_module.saving.register_keras_serializable(keys.KERAS_PACKAGE)

    def create_class(mixin: type, base: type) -> Any:
        members = {
            "keras_module": keras_module,
            "__module__": f"fusetape.layers.{keras_module.__name__}",
            "__doc__": mixin.__doc__,
        }
        # Weight files identify a layer by its class name, so a drop-in has the name of the built-in class.
        return register_class(type(mixin.__name__, (mixin, base), members))

    keras_layers = keras_module.layers
    return Binding(
        Activation=create_class(drop_ins.Activation, keras_layers.Activation),
        Dense=create_class(drop_ins.Dense, keras_layers.Dense),
        Dropout=create_class(drop_ins.Dropout, keras_layers.Dropout),
        GatedDense=create_class(drop_ins.GatedDense, keras_layers.Layer),
        MixtureOfExperts=create_class(containers.MixtureOfExperts, keras_layers.Layer),
        ModuleLayer=create_class(containers.ModuleLayer, keras_layers.Layer),
        Switch=create_class(containers.Switch, keras_layers.Layer),
        fuse=fuse,
    )


def fuse(model: Model) -> Any:
    """Copies a Keras model, replacing its built-in Dense, Activation and Dropout layers with fusetape's.

    Args:
        model: A built Keras 3 or tf-keras model. It is not modified.

    Returns:
        An uncompiled model with the same outputs. Its weights are copies of the original's.

    Raises:
        TypeError: `model` is not a Keras model or layer.
        ValueError: `model` uses a layer that its config does not create, such as a global one.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "gelu")])
        >>> type(fuse(model).layers[0]).__module__
        'fusetape.layers.keras'
    """
    if not is_keras_layer(model):
        raise TypeError(f"`model` must be a Keras model. Received: {type(model).__name__}.")
    keras_module = get_keras_module(model)
    saving = keras_module.saving
    originals = list(tracking.iter_modules(model))
    # Activation functions bypass the config, which could resolve to another function of the same name.
    activations = {id(layer): layer.activation for layer in originals if _has_activation_function(layer)}
    with contextlib.ExitStack() as patches:
        for layer in originals:
            if id(layer) in activations:
                patches.enter_context(
                    tracking.patch_attributes(layer, activation=keras_module.activations.linear)
                )
        config = saving.serialize_keras_object(model)
    config.pop("compile_config", None)
    custom_objects = {}
    for layer in originals:
        custom_objects[saving.get_registered_name(type(layer))] = _make_deserializable(type(layer))
    model_copy = saving.deserialize_keras_object(config, custom_objects=custom_objects, safe_mode=False)
    for original, layer in zip(originals, tracking.iter_modules(model_copy), strict=True):
        if layer is original:
            raise ValueError(
                f"fuse cannot copy {layer.name}, because the model's config does not create it. "
                "Create the layer in the model's constructor."
            )
        if id(original) in activations:
            layer.activation = activations[id(original)]
        layer.__class__ = _get_drop_in_class(layer) or type(layer)
    model_copy.set_weights(model.get_weights())
    return model_copy


@contextlib.contextmanager
def use_drop_in_layers(model: Model) -> Iterator[None]:
    """Switches the built-in Dense and Activation layers of `model` to the drop-in classes inside the context.

    A rewrite rule cannot do the same: by then, Keras's gelu and mish have been differentiated op by op.
    """
    with contextlib.ExitStack() as stack:
        for module in list(tracking.iter_modules(model)):
            if hasattr(module, "activation"):
                stack.enter_context(use_drop_in_layer(module))
        yield


@contextlib.contextmanager
def use_drop_in_layer(layer: object) -> Iterator[None]:
    """Switches `layer` to its drop-in class inside the context, if it has one."""
    drop_in_class = _get_drop_in_class(layer)
    if drop_in_class is None:
        yield
        return
    original_class = type(layer)
    layer.__class__ = drop_in_class
    try:
        yield
    finally:
        layer.__class__ = original_class


def _get_drop_in_class(layer: Module) -> Any:
    """Returns the drop-in for a built-in layer, or None. It adds no state, so `__class__` can be assigned."""
    name = type(layer).__name__
    if name in _DROP_IN_CLASS_NAMES and is_keras_layer(layer):
        keras_module = get_keras_module(layer)
        if type(layer) is getattr(keras_module.layers, name):
            return getattr(bind_layers(keras_module), name)
    return None


def _make_deserializable(cls: Any) -> Any:
    """Returns `cls`, or a subclass whose `from_config` drops the base config keys that it rejects."""
    parameters = inspect.signature(cls.__init__).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return cls

    def from_config(config: dict[str, Any]) -> Any:
        unsupported_keys = (_BASE_CONFIG_KEYS & config.keys()) - parameters.keys()
        dropped_config = {key: config.pop(key) for key in unsupported_keys}
        layer = cls.from_config(config)
        if not dropped_config.get("trainable", True):
            layer.trainable = False
        return layer

    return type(cls.__name__, (cls,), {"from_config": staticmethod(from_config)})


def _has_activation_function(layer: Module) -> bool:
    """Returns whether `layer` is a Keras layer whose activation is a function, as opposed to a sublayer."""
    activation = vars(layer).get("activation")
    return is_keras_layer(layer) and callable(activation) and not tracking.is_module(activation)
