"""Restores TensorFlow's results for float-to-integer casts of NaN and out-of-range values.

XLA saturates, and casts NaN to 0, which is a valid index. TensorFlow returns the result of the processor's
conversion instruction.
"""

import math

import tensorflow as tf

from fusetape.kernels.graph.allowlist import ALLOWLIST
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _cast_to_integer(context: RewriteContext) -> Tensors:
    if context.node.skips_checks or ALLOWLIST["Cast"].is_exact(context.node):
        return context.apply_next_rule()
    dtype = context.op.outputs[0].dtype
    (x,) = context.inputs
    x = tf.cast(x, get_accumulation_dtype(x.dtype))
    with tf.init_scope():
        probes = tf.constant([math.nan, 1e30, -1e30], x.dtype)
        nan_result, overflow_result, underflow_result = tf.cast(probes, dtype).numpy()
    limit = -float(dtype.min)
    result = tf.where(x < -limit, underflow_result, tf.cast(x, dtype))
    result = tf.where(x >= limit, overflow_result, result)
    return [tf.where(tf.math.is_nan(x), nan_result, result)]


RULE = Rule({"Cast"}, _cast_to_integer)
