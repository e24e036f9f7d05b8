"""Runs a layer in float64 on copies of its variables, and restores it afterwards.

A copy of the layer would not do: closures and bound methods would keep using the original's variables.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

# The attributes in which fusetape, Keras 3 and tf-keras store the dtype of a layer, a variable or an input.
_DTYPE_ATTRIBUTES = frozenset(
    {
        "_compute_dtype_object",
        "_dtype",
        "_dtype_policy",
        "_type_spec",
        "compute_dtype",
        "dtype",
        "dtype_policy",
        "variable_dtype",
    }
)
_FLOAT_POLICIES = frozenset({"bfloat16", "float16", "float32", "mixed_bfloat16", "mixed_float16"})
# Keras's classes that hold a dtype or a variable, and that TensorFlow does not track.
_KERAS_CLASS_NAMES = frozenset({"KerasTensor", "SeedGenerator"})


def is_layer(value: object) -> bool:
    """Returns whether `value` is a tf.Module or a Keras layer, which are all trackable."""
    return isinstance(value, tf.__internal__.tracking.AutoTrackable)


def is_built(layer: object) -> bool:
    """Returns whether `layer` has its variables. A tf.Module without any may create them when called."""
    return bool(getattr(layer, "built", True) and _find_variables(layer))


@contextlib.contextmanager
def promote_to_float64(layer: object) -> Iterator[list[tuple[str, tf.Variable]]]:
    """Makes `layer` compute in float64 inside the context, and yields each variable with its name.

    The variables keep their identity, but have new storage. Every attribute is restored on exit.
    """
    objects = _find_objects(layer)
    variables = _find_variables(layer)
    paths = {id(vars(x).get("_value", x)): x.path for x in objects if _has_weight_path(x)}
    names = [paths.get(id(variable), variable.name.removesuffix(":0")) for variable in variables]
    with contextlib.ExitStack() as stack:
        if any(map(_has_tf_function, objects)):  # its traces would capture the other storage
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
        for target in objects:
            stack.callback(_restore_attributes, target, dict(vars(target)))
            if _is_plain_variable(target):
                replacement = tf.Variable(_promote_tensor(target.read_value()), trainable=target.trainable)
                vars(target).update(vars(replacement))
            else:
                vars(target).update({name: _promote_attribute(name, x) for name, x in vars(target).items()})
        yield list(zip(names, variables, strict=True))


def _find_objects(layer: object) -> list[Any]:
    """Returns `layer` and the layers, variables and Keras inputs that it references."""
    objects = []
    visited: dict[int, object] = {}
    pending: list[Any] = [layer]
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        is_trackable = isinstance(value, tf.__internal__.tracking.Trackable)
        if isinstance(value, Mapping):
            pending += reversed(list(value.values()))
        elif isinstance(value, list | tuple):
            pending += reversed(value)
        elif is_trackable or type(value).__name__ in _KERAS_CLASS_NAMES:
            objects.append(value)
            pending += reversed(vars(value).values())
    return objects


def _find_variables(layer: object) -> list[tf.Variable]:
    return list(filter(_is_plain_variable, _find_objects(layer)))


def _is_plain_variable(value: object) -> bool:
    """Returns False for Keras's wrappers, whose attributes hold the plain variable."""
    return isinstance(value, tf.Variable) and "_handle" in vars(value)


def _has_weight_path(value: object) -> bool:
    return hasattr(value, "assign") and isinstance(getattr(value, "path", None), str)


def _has_tf_function(value: object) -> bool:
    namespaces = [vars(value), *map(vars, type(value).__mro__)]
    function_type = tf.types.experimental.PolymorphicFunction
    return any(isinstance(member, function_type) for members in namespaces for member in members.values())


def _promote_attribute(name: str, value: Any) -> Any:
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        return _promote_tensor(value)
    if dataclasses.is_dataclass(value):  # such as a fusetape layer's record of its calls
        return copy.copy(value)
    if name not in _DTYPE_ATTRIBUTES:
        return value
    if isinstance(value, str) and value in _FLOAT_POLICIES:
        return "float64"
    if isinstance(value, tf.DType) and value.is_floating:
        return tf.float64
    if isinstance(value, tf.TensorSpec) and value.dtype.is_floating:
        return tf.TensorSpec(value.shape, tf.float64, value.name)
    if hasattr(value, "compute_dtype") and value.name in _FLOAT_POLICIES:
        return type(value)("float64")
    return value


def _promote_tensor(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor


def _restore_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).clear()
    vars(target).update(attributes)
