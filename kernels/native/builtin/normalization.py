"""Emits the native kernel of layer and RMS normalization over the last axis.

XLA makes a pass over memory for each of the six sums in a layer normalization and its gradient.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.batched_calls import call_batched
from fusetape.kernels.native.builtin import launch
from fusetape.kernels.native.builtin.dispatch import BuiltinOp, can_use_kernel

_MIN_WIDTH = launch.VECTOR_LENGTH
# A smaller input stays in the L2 cache between XLA's passes. It is also the least work of one task.
_MIN_ELEMENTS = 2**15
_MAX_TASK_COUNT = 16


def can_normalize(x: Tensor, *parameters: Tensor | None) -> bool:
    """Returns whether the kernel can run on `x` with this scale and offset, and is faster than XLA."""
    if not (can_use_kernel(x, *parameters) and x.dtype == tf.float32 and x.shape.rank):
        return False
    if any(p is not None and (p.dtype != tf.float32 or p.shape != x.shape[-1:]) for p in parameters):
        return False
    return bool(x.shape[-1] >= _MIN_WIDTH and x.shape.num_elements() >= _MIN_ELEMENTS)


def try_normalization(
    reference: Callable[..., Tensor], x: Tensor, *parameters: Tensor | None, epsilon: float, is_centered: bool
) -> Tensor | None:
    """Returns the normalized `x`, or None unless `can_normalize`.

    Args:
        reference: Computes the result from `x` and `parameters` with TensorFlow's ops.
        x: The input.
        *parameters: The scale, and optionally the offset. Each may be None.
        epsilon: The constant that is added to the variance.
        is_centered: Whether to subtract the mean.
    """
    if tf.is_tensor(epsilon) or not can_normalize(x, *parameters):
        return None
    emit_pass = functools.partial(_emit_pass, float(epsilon), is_centered)

    def run_pass(upstream: Tensor | None, x: Tensor, *parameters: Tensor | None) -> list[Tensor]:
        if x.shape.rank == 1:  # whose only axis is no batch axis
            return emit_pass(upstream, x, *parameters)
        return call_batched(emit_pass, [upstream, x], parameters, summed_outputs=(1, 2))

    op = BuiltinOp(
        forward=lambda *operands: (run_pass(None, *operands), None),
        backward=lambda upstream, _, *operands: run_pass(upstream[0], *operands),
        reference=lambda *operands: [reference(*operands)],
    )
    (y,) = op(x, *parameters)
    return y


def _emit_pass(
    epsilon: float,
    is_centered: bool,
    upstream: Tensor | None,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None = None,
) -> list[Tensor]:
    """Returns the output if `upstream` is None, and else the gradient of each operand that is not None."""
    from fusetape.kernels.native.builtin.normalization_kernel import normalize_rows  # imports Numba

    width = x.shape[-1]
    element_count = x.shape.num_elements()
    # The tasks decide the order of the parameters' sums, so they depend on the shape alone.
    task_count = min(max(element_count // _MIN_ELEMENTS, 1), _MAX_TASK_COUNT)
    ranges = launch.split_range(element_count // width, task_count)
    tasks = [(*rows, index, is_centered, upstream is not None) for index, rows in enumerate(ranges)]
    inputs = [
        x,
        x if upstream is None else upstream,
        tf.ones(width) if gamma is None else gamma,
        tf.zeros(width) if beta is None else beta,
        tf.constant([epsilon]),
    ]
    specs = [tf.TensorSpec(x.shape), tf.TensorSpec([len(tasks), 2, width])]
    result, partial_sums = launch.emit_kernel(normalize_rows, np.array(tasks), inputs, specs)
    if upstream is None:
        return [result]
    gradients = zip(tf.unstack(tf.reduce_sum(partial_sums, 0)), (gamma, beta), strict=True)
    return [result, *(gradient for gradient, parameter in gradients if parameter is not None)]
