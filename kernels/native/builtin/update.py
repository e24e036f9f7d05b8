"""Emits the native kernel that updates several variables of one shape in place, in one pass over memory."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native.builtin import launch
from fusetape.kernels.native.builtin.update_program import SPARSE_ROWS, Program


def emit_update(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the outputs of `program`, which overwrite the first `inputs`."""
    from fusetape.kernels.native.builtin.update_kernel import create_kernel  # which imports Numba

    shape = inputs[0].shape
    element_count = math.prod(shape)
    task_count = launch.choose_task_count(launch.FLOPS_PER_ELEMENT * element_count)
    if any(instruction.opcode == SPARSE_ROWS for instruction in program.instructions):
        tasks = [(0, *rows, element_count // shape[0]) for rows in launch.split_range(shape[0], task_count)]
    else:  # each task has a single row
        ranges = launch.split_range(element_count, task_count, launch.VECTOR_LENGTH)
        tasks = [(start * tf.float32.size, 0, 1, stop - start) for start, stop in ranges]
    specs = [tf.TensorSpec(shape)] * len(program.results)
    kernel = create_kernel(program)
    return launch.emit_kernel(
        kernel, np.array(tasks), inputs, specs, is_shapeless=True, aliased_inputs=range(len(specs))
    )
