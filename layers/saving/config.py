"""Encodes a layer's class and constructor arguments as JSON, and recreates the layer from them.

Decoding only looks up names that the program has already defined. It imports nothing but Keras.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Json
from fusetape.layers.core.layer import BUILT_IN_MODULE_KEY, Layer
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import (
    KERAS_MODULE_NAMES,
    get_keras_module,
    get_keras_module_name,
    is_keras_layer,
)
from fusetape.layers.introspection.object_graph import ObjectPath
from fusetape.layers.introspection.tracking import Module
from fusetape.layers.saving import activation_config
from fusetape.layers.saving import model_keys as keys

# Keras classes whose deserialization would run stored code, or read another file.
_UNSAFE_CLASS_NAMES = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")


class _FunctionConfig(dict[str, Any]):
    """A function's config, which also references the function until it is written as JSON."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(activation_config.serialize_activation(function))
        self.function = function


class Encoder:
    """Converts values to JSON. A layer that occurs twice is encoded once, so that it stays shared.

    Args:
        known_paths: By object id, the path of each object that the decoder can look up instead.
    """

    def __init__(self, known_paths: Mapping[int, ObjectPath] | None = None) -> None:
        self._layer_indices: dict[int, int] = {}
        self._known_paths = known_paths or {}

    def encode(self, value: Any) -> Any:
        """Returns `value` as JSON, or raises TypeError if the format does not support its type."""
        if isinstance(value, np.number | np.bool):
            return {keys.TAG_NUMPY_SCALAR: [value.item(), value.dtype.name]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in self._layer_indices:
            return {keys.TAG_LAYER_REFERENCE: self._layer_indices[id(value)]}
        if id(value) in self._known_paths:
            return {keys.TAG_PATH_REFERENCE: self._known_paths[id(value)]}
        if isinstance(value, set):
            return {keys.TAG_SET: [self.encode(item) for item in value]}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple | tf.TensorShape):
            return {keys.TAG_TUPLE: [self.encode(item) for item in value]}
        if isinstance(value, Mapping):
            return {keys.TAG_DICT: [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, tf.DType | np.dtype):
            return {keys.TAG_DTYPE: value.name}
        if isinstance(value, tf.TensorSpec):
            return {keys.TAG_TENSOR_SPEC: [value.shape.as_list(), value.dtype.name]}
        if isinstance(value, tf.Tensor):
            return {keys.TAG_TENSOR: self.encode(np.asarray(value))}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufUV":
            dtype = "str" if value.dtype.kind == "U" else value.dtype.name
            return {keys.TAG_ARRAY: [value.tolist(), dtype]}
        if isinstance(value, Layer) or is_keras_layer(value):
            return self._encode_layer(value)
        if tracking.is_dtype_policy(value):
            return {keys.TAG_DTYPE_POLICY: [get_keras_module_name(value), value.name]}
        if issubclass(type(value), _get_keras_base_classes(get_keras_module(value))):
            config = self.encode(value.get_config())
            return {keys.TAG_KERAS_OBJECT: [get_keras_module_name(value), type(value).__name__, config]}
        if callable(value) and not (isinstance(value, tf.Module | type) or hasattr(value, "get_config")):
            return {keys.TAG_FUNCTION: _FunctionConfig(value)}
        raise TypeError(
            "A saved layer can store numbers, strings, arrays, containers, activations, layers, and Keras "
            f"initializers, regularizers and constraints. Received: {value!r:.200}."
        )

    def _encode_layer(self, layer: Module) -> dict[str, Any]:
        encoded: dict[str, Any]
        if isinstance(layer, Layer):
            args, kwargs = _get_constructor_arguments(layer)
            encoded = {keys.TAG_LAYER: [layer.class_key(), self.encode(args), self.encode(kwargs)]}
        else:
            config = get_keras_module(layer).saving.serialize_keras_object(layer)
            config.pop("compile_config", None)
            _check_safe_config(config)
            encoded = {keys.TAG_KERAS_LAYER: [get_keras_module_name(layer), config]}
        # Layers are indexed after their arguments, which is the order in which the decoder creates them.
        self._layer_indices[id(layer)] = len(self._layer_indices)
        return encoded


class Decoder:
    """The inverse of `Encoder`.

    Args:
        resolve_path: Returns the object at one of the encoder's `known_paths`.
    """

    def __init__(self, resolve_path: Callable[[ObjectPath], Any] | None = None) -> None:
        self._layers: list[Any] = []
        self._resolve_path = resolve_path

    def decode(self, config: Json) -> Any:
        """Returns the value that `config` encodes, or raises ValueError if it is malformed or unsafe."""
        if isinstance(config, list):
            return [self.decode(item) for item in config]
        if not isinstance(config, Mapping):
            return config
        match dict(config):
            case {keys.TAG_LAYER_REFERENCE: index}:
                return self._layers[index]
            case {keys.TAG_PATH_REFERENCE: path} if self._resolve_path:
                return self._resolve_path(tuple(path))
            case {keys.TAG_NUMPY_SCALAR: [value, dtype]}:
                return np.dtype(dtype).type(value)
            case {keys.TAG_TENSOR: array}:
                return tf.constant(self.decode(array))
            case {keys.TAG_SET: items}:
                return set(self.decode(list(items)))
            case {keys.TAG_TUPLE: items}:
                return tuple(self.decode(list(items)))
            case {keys.TAG_DICT: pairs}:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case {keys.TAG_DTYPE: name}:
                return tf.as_dtype(name)
            case {keys.TAG_TENSOR_SPEC: [shape, dtype]}:
                return tf.TensorSpec(shape, dtype)
            case {keys.TAG_ARRAY: [values, dtype]}:
                return np.array(values, dtype)
            case {keys.TAG_FUNCTION: _FunctionConfig() as function_config}:
                return function_config.function
            case {keys.TAG_FUNCTION: function_config}:
                return activation_config.deserialize_activation(function_config)
            case {keys.TAG_DTYPE_POLICY: [keras_name, name]}:
                return _import_keras(keras_name).mixed_precision.Policy(name)
            case {keys.TAG_KERAS_OBJECT: [keras_name, name, arguments]}:
                keras_class = _find_keras_class(_import_keras(keras_name), name)
                return keras_class.from_config(self.decode(arguments))
            case {keys.TAG_LAYER: [class_key, args, kwargs]}:
                layer_class = _find_layer_class(class_key)
                layer = layer_class(*self.decode(args), **self.decode(kwargs))
            case {keys.TAG_KERAS_LAYER: [keras_name, layer_config]}:
                saving = _import_keras(keras_name).saving
                _check_safe_config(layer_config)
                layer = saving.deserialize_keras_object(layer_config, safe_mode=True)
            case _:
                raise ValueError(f"This is not part of a fusetape model: {str(config)[:80]}")
        self._layers.append(layer)
        return layer


def _get_constructor_arguments(layer: Layer) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments that recreate `layer`: as recorded, or for a built-in layer its attributes."""
    if not _is_built_in(type(layer)):
        kwargs = dict(layer._record.kwargs)
        if hasattr(kwargs.get("dtype"), "compute_dtype"):
            kwargs["dtype"] = kwargs["dtype"].name
        return list(layer._record.args), kwargs
    parameter_names: set[str] = set()
    for base in type(layer).__mro__:
        if issubclass(base, Layer) and "__init__" in vars(base):
            parameter_names.update(inspect.signature(base.__init__).parameters)
    kwargs = {name: getattr(layer, name) for name in sorted(parameter_names) if hasattr(layer, name)}
    kwargs["dtype"] = layer.dtype_policy
    return [], kwargs


def _is_built_in(layer_class: type[Layer]) -> bool:
    return layer_class.class_key().startswith(f"{BUILT_IN_MODULE_KEY}:")


def _find_layer_class(class_key: str) -> type[Layer]:
    if class_key in Layer.subclasses:
        return Layer.subclasses[class_key]
    # A script's classes are in __main__ while it runs, and in a module of its own name once it is imported.
    module_name, _, class_name = class_key.partition(":")
    candidates = []
    for cls in Layer.subclasses.values():
        involves_script = "__main__" in (module_name, cls.__module__)
        if cls.__qualname__ == class_name and involves_script and not _is_built_in(cls):
            candidates.append(cls)
    if len(candidates) != 1:
        raise ValueError(
            f"This model uses the layer {class_name} from the module {module_name}. Import it before loading."
        )
    return candidates[0]


def _import_keras(module_name: str) -> Any:
    if module_name not in KERAS_MODULE_NAMES:
        raise ValueError(f"The Keras package must be one of {KERAS_MODULE_NAMES}. Received: {module_name!r}.")
    return importlib.import_module(module_name)


def _get_keras_base_classes(keras_module: ModuleType) -> tuple[Any, ...]:
    return (
        keras_module.initializers.Initializer,
        keras_module.regularizers.Regularizer,
        keras_module.constraints.Constraint,
    )


def _find_keras_class(keras_module: ModuleType, name: str) -> Any:
    """Returns a built-in initializer, regularizer or constraint class, or else a user-defined subclass."""
    classes = list(_get_keras_base_classes(keras_module))
    for cls in classes:  # the list grows, so this visits all descendants
        classes.extend(cls.__subclasses__())
    modules = (keras_module.initializers, keras_module.regularizers, keras_module.constraints)
    built_in_candidates: list[Any] = [getattr(module, name, None) for module in modules]
    for cls in (*built_in_candidates, *reversed(classes)):
        if cls in classes and cls.__name__ == name:
            return cls
    raise ValueError(f"This model uses the class {name}. Import it before loading.")


def _check_safe_config(config: Json) -> None:
    """Raises ValueError if deserializing a Keras config would run stored code or import a module."""
    if isinstance(config, Mapping):
        if "class_name" in config:
            _check_safe_class(config["class_name"], config.get("module"))
        config = list(config.values())
    if isinstance(config, list | tuple):
        for item in config:
            _check_safe_config(item)


def _check_safe_class(class_name: object, module_name: object) -> None:
    if class_name in _UNSAFE_CLASS_NAMES:
        raise ValueError(f"A Keras {class_name} would run code from the file. Write it as a layers.Layer.")
    if not isinstance(module_name, str) or module_name in sys.modules:
        return
    if module_name.partition(".")[0] not in KERAS_MODULE_NAMES:
        raise ValueError(
            f"This model uses {class_name} from the module {module_name}. Import it before loading."
        )
