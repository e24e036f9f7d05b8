"""Emits the native kernel that multiplies a few rows by a large matrix, as each step of generation does.

Such a matmul uses each weight only a few times, so memory limits its speed. The microkernel reads the matrix
in narrow columns, which the processor does not prefetch. This kernel reads it in memory order.
"""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native.builtin import launch
from fusetape.kernels.native.builtin.dispatch import can_use_kernel

# With more rows, arithmetic limits the speed, and the microkernel is faster.
_MAX_ROW_COUNT = 8
# A part of the matrix this large is worth a task. A smaller matrix stays in the L2 cache.
_MIN_PART_ELEMENTS = 2**15
_MAX_PART_COUNT = 4


def try_matmul(x: Tensor, matrix: Tensor) -> Tensor | None:
    """Returns `x · matrix`, which has no gradient, or None if the operands do not suit the kernel."""
    if not (can_use_kernel(x, matrix) and matrix.dtype == tf.float32 and matrix.shape.rank == 2):
        return None
    # The parts decide the order of a sum, so they depend on the shapes alone.
    part_count = min(_MAX_PART_COUNT, matrix.shape.num_elements() // _MIN_PART_ELEMENTS)
    depth, width = matrix.shape
    if not part_count or x.shape[-1] != depth or x.shape[:-1].num_elements() > _MAX_ROW_COUNT:
        return None
    from fusetape.kernels.native.builtin.streaming_matmul_kernel import multiply_rows  # imports Numba

    ranges = launch.split_range(depth, part_count)
    row_count = x.shape[:-1].num_elements()
    tasks = np.array([(*bounds, index, row_count, depth, width) for index, bounds in enumerate(ranges)])
    spec = tf.TensorSpec([len(ranges), *x.shape[:-1], width])
    (partial_sums,) = launch.emit_kernel(multiply_rows, tasks, [x, matrix], [spec], is_shapeless=True)
    return tf.add_n(tf.unstack(partial_sums))
