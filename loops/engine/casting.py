"""Casts float64 input arrays to float32, as Keras does, unless the model computes in float64."""

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from fusetape.layers.introspection import tracking
from fusetape.loops.engine.variables import get_state_variables

InputCast = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


def uses_float64(state: object) -> bool:
    """Returns whether `state` has a float64 variable, or an unbuilt layer that will create one."""
    dtypes = [getattr(module, "variable_dtype", None) for module in tracking.iter_modules(state)]
    dtypes += [variable.dtype for variable in get_state_variables(state)]
    return any(dtype == "float64" for dtype in dtypes)


def cast_float64_inputs(inputs: Sequence[tf.Tensor], keeps_dtype: Sequence[bool]) -> list[tf.Tensor]:
    """Casts float64 to float32, except where `keeps_dtype` marks an input that was passed as a tensor."""
    outputs = []
    for tensor, is_kept in itertools.zip_longest(inputs, keeps_dtype):
        if tensor.dtype == tf.float64 and not is_kept:
            tensor = tf.cast(tensor, tf.float32)
        outputs.append(tensor)
    return outputs
