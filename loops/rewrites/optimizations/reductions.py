"""Speeds up large sums over leading axes, such as the gradient of a bias in a sequence model.

XLA runs a large float32 sum with a fast library, unless its input is an elementwise multiply or a reshape.
It fuses those into the reduction, and the fused loop over several axes is three to five times slower.
So a sum with enough columns runs on the matmul microkernel, and any other is separated from its producer.
"""

import math

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native.builtin import launch
from fusetape.kernels.native.builtin.contraction import Axis, Contraction, emit_contractions
from fusetape.kernels.xla import private
from fusetape.kernels.xla.tracing import apply_optimization_barrier
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors, is_static_float

_MIN_ELEMENTS = 2**15  # the smallest input for which XLA uses the library
_MIN_COLUMN_COUNT = 8
_MIN_ROW_COUNT = 512
_FUSED_PRODUCER_OPS = {
    "Mul",
    "Reshape",
    "SigmoidGrad",
    "Square",
    "SquaredDifference",
    "TanhGrad",
    "Transpose",
}


def _sum_columns_natively(context: RewriteContext) -> Tensors:
    """Multiplies a row of ones by the input, as a matrix. A product is summed without being stored."""
    x = context.inputs[0]
    if not (_is_large_float32(x) and launch.is_available()):
        return context.apply_next_rule()
    axis_count = _count_leading_axes(context)
    row_count = math.prod(x.shape[:axis_count])
    column_count = math.prod(x.shape[axis_count:])
    if row_count < _MIN_ROW_COUNT or column_count < _MIN_COLUMN_COUNT:
        return context.apply_next_rule()
    if _is_elementwise_product(x):
        a, b = x.op.inputs
        axes = [Axis(row_count, column_count, column_count, 0), Axis(column_count, 1, 1, 1)]
    else:
        a = tf.ones(1)
        b = x
        axes = [Axis(row_count, 0, column_count, 0), Axis(column_count, 0, 1, 1)]
    kept_axes = [1] * axis_count if context.get_attr("keep_dims") else []
    total = emit_contractions([Contraction(axes)], a, b, [*kept_axes, *x.shape[axis_count:]])
    return [total / row_count if context.op.type == "Mean" else total]


def _prevent_producer_fusion(context: RewriteContext) -> Tensors:
    """Inserts `tf.where(True, x, 0)` before the reduction, so that XLA does not fuse the producer of `x`."""
    x, *other_inputs = context.inputs
    if not (_is_large_float32(x) and _has_fused_producer(x) and _count_leading_axes(context) >= 2):
        return context.apply_next_rule()
    condition = apply_optimization_barrier(tf.constant(True))  # XLA would simplify a constant condition
    return private.copy_op(context.op, [tf.where(condition, x, 0), *other_inputs])


def _is_large_float32(x: Tensor) -> bool:
    return x.dtype == tf.float32 and is_static_float(x) and x.shape.num_elements() >= _MIN_ELEMENTS


def _is_elementwise_product(x: Tensor) -> bool:
    is_product = tf.is_symbolic_tensor(x) and x.op.type == "Mul"
    return is_product and all(factor.shape == x.shape for factor in x.op.inputs)


def _has_fused_producer(x: Tensor) -> bool:
    return tf.is_symbolic_tensor(x) and x.op.type in _FUSED_PRODUCER_OPS


def _count_leading_axes(context: RewriteContext) -> int:
    """Returns the number of axes that the op reduces if they are the leading ones but not all, or else 0."""
    rank: int = context.inputs[0].shape.rank
    if context.op.type == "BiasAddGrad":
        return rank - 1 if context.get_attr("data_format") == "NHWC" else 0
    static_axes = tf.get_static_value(context.inputs[1])
    if static_axes is None:
        return 0
    axes = sorted(np.ravel(static_axes) % rank)
    return len(axes) if len(axes) < rank and axes == list(range(len(axes))) else 0


_OPS = {"BiasAddGrad", "Mean", "Sum"}
RULES = [Rule(_OPS, _sum_columns_natively), Rule(_OPS, _prevent_producer_fusion)]
