"""Replaces the ops that only XLA has kernels for with TensorFlow equivalents, in fallback stages."""

import tensorflow as tf

from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _remove_barrier(context: RewriteContext) -> Tensors:
    if context.rewriter.is_in_xla:
        return context.apply_next_rule()
    return context.inputs


def _update_slice(context: RewriteContext) -> Tensors:
    if context.rewriter.is_in_xla:
        return context.apply_next_rule()
    x, update, start = context.inputs
    max_start = tf.shape(x, start.dtype) - tf.shape(update, start.dtype)
    start = tf.clip_by_value(start, 0, max_start)
    paddings = tf.stack([start, max_start - start], 1)
    is_updated = tf.pad(tf.ones_like(update, tf.bool), paddings)
    return [tf.where(is_updated, tf.pad(update, paddings), x)]


def _upcast_operands(context: RewriteContext) -> Tensors:
    """Computes a matmul of half-precision operands with a float32 result by casting the operands first."""
    if context.rewriter.is_in_xla or not context.inputs[0].dtype.is_floating:
        return context.apply_next_rule()
    dtype = context.op.outputs[0].dtype
    a, b = (tf.cast(x, dtype) for x in context.inputs)
    return [tf.matmul(a, b, adjoint_a=context.get_attr("adj_x"), adjoint_b=context.get_attr("adj_y"))]


RULES = [
    Rule({"XlaOptimizationBarrier"}, _remove_barrier, xla_only=False),
    Rule({"XlaDynamicUpdateSlice"}, _update_slice, xla_only=False),
    Rule({"BatchMatMulV3"}, _upcast_operands, xla_only=False),
]
