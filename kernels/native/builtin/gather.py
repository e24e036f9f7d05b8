"""Gathers rows with a native kernel.

XLA estimates the cost of a gather from the size of the table, and so splits even a small batch over its
threads. That hand-off can take longer than the rest of a small step.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native import custom_call
from fusetape.kernels.native.builtin import launch


def can_gather(dtype: tf.DType, shape: Sequence[int], indices: Tensor) -> bool:
    """Returns whether `gather_rows` supports a table of this dtype and shape."""
    is_nonempty = math.prod(shape) and indices.shape.num_elements()
    return bool(is_nonempty) and dtype in custom_call.ELEMENT_TYPES and launch.is_available()


def gather_rows(buffer: Tensor, offset: int, shape: Sequence[int], indices: Tensor) -> Tensor:
    """Returns `tf.gather(table, indices)`, for the table of `shape` at element `offset` of `buffer`."""
    from fusetape.kernels.native.builtin.gather_kernel import copy_rows  # which imports Numba

    row_count, *row_shape = shape
    spec = tf.TensorSpec([*indices.shape, *row_shape], buffer.dtype)
    sizes = [offset * buffer.dtype.size, row_count, math.prod(row_shape) * buffer.dtype.size]
    task_count = launch.choose_task_count(launch.FLOPS_PER_ELEMENT * spec.shape.num_elements())
    tasks = [[*rows, *sizes] for rows in launch.split_range(indices.shape.num_elements(), task_count)]
    inputs = [tf.cast(indices, tf.int64), buffer]
    return launch.emit_kernel(copy_rows, np.array(tasks), inputs, [spec], is_shapeless=True)[0]
