"""Maps functions over nested inputs and shapes, in which a list of numbers is a leaf."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest, Shapes


def map_arrays(function: Callable[[Any], Any], value: Nest) -> Any:
    """Applies `function` to each array in a structure. A nested list of numbers is one array."""
    if isinstance(value, Mapping):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _is_array_literal(value):
        items = [map_arrays(function, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if value is None:
        return None
    return function(value)


def convert_to_tensors(value: Nest) -> Any:
    """Converts each array in a structure to a tensor. Ragged and sparse tensors are unchanged."""
    return map_arrays(_convert_to_tensor, value)


def get_specs(value: Nest) -> Any:
    """Returns a TensorSpec with an unknown batch size for each array in a structure."""
    return map_arrays(_get_batch_spec, value)


def get_shapes(value: Nest) -> Any:
    """Returns the shape of each array in a structure as a tuple, which is what `Layer.build` receives."""
    return map_arrays(lambda x: tuple(x.shape), value)


def map_shapes(function: Callable[[tuple[Any, ...]], Nest], shapes: Shapes) -> Any:
    """Applies `function` to each shape in a structure of shapes."""
    if isinstance(shapes, Mapping):
        return {key: map_shapes(function, shape) for key, shape in shapes.items()}
    if all(size is None or isinstance(size, int | np.integer) for size in shapes):
        return function(tuple(shapes))
    items = [map_shapes(function, shape) for shape in shapes]
    return items if isinstance(shapes, list) else tuple(items)


def _convert_to_tensor(array: Any) -> Any:
    if isinstance(array, tf.RaggedTensor | tf.SparseTensor):
        return array
    return tf.convert_to_tensor(array)


def _get_batch_spec(array: Any) -> tf.TensorSpec:
    if len(array.shape) == 0:
        return tf.TensorSpec([], array.dtype)
    return tf.TensorSpec([None, *array.shape[1:]], array.dtype)


def _is_array_literal(value: Nest) -> bool:
    """Returns whether `value` is a scalar or nested sequences of scalars, by their first and last items.

    A named tuple, or a tuple of lists such as `(x, y)`, is a structure of several arrays.
    """
    if not isinstance(value, list | tuple):
        return isinstance(value, int | float | str | np.generic)
    if isinstance(value, tuple):
        has_lists = any(isinstance(item, list) for item in value)
        if has_lists or hasattr(value, "_fields"):
            return False
    if len(value) <= 1:
        return all(map(_is_array_literal, value))
    return _is_array_literal(value[0]) and _is_array_literal(value[-1])
