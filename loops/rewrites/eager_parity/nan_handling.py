"""Restores TensorFlow's results for NaN and -0 in the ops that compare floats, where XLA's kernels differ."""

import math

import tensorflow as tf

from fusetape.kernels.graph.allowlist import ALLOWLIST
from fusetape.kernels.xla import private
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _needs_correction(context: RewriteContext) -> bool:
    node = context.node
    return not (node.skips_checks or ALLOWLIST[node.type].is_exact(node))


def _propagate_operand_nan(context: RewriteContext) -> Tensors:
    """Propagates a NaN from either operand. XLA propagates it from only one, and may swap the two."""
    (result,) = context.apply_next_rule()
    if not _needs_correction(context):
        return [result]
    for operand in context.inputs:
        result = tf.where(tf.math.is_nan(operand), operand, result)
    return [result]


def _propagate_reduction_nan(context: RewriteContext) -> Tensors:
    (result,) = context.apply_next_rule()
    if not _needs_correction(context):
        return [result]
    x, axes = context.inputs
    has_nan = tf.reduce_any(tf.math.is_nan(x), axes, context.get_attr("keep_dims"))
    return [tf.where(has_nan, tf.constant(math.nan, x.dtype), result)]


def _ignore_nan_in_search(context: RewriteContext) -> Tensors:
    """Matches TensorFlow's search, which starts at index 0 with the dtype's limit and never selects NaN."""
    if not _needs_correction(context):
        return context.apply_next_rule()
    x, axis = context.inputs
    if context.node.type == "ArgMax":
        initial_value = tf.constant(x.dtype.min, x.dtype)
        is_candidate = x > initial_value
    else:
        initial_value = tf.constant(x.dtype.max, x.dtype)
        is_candidate = x < initial_value
    return private.copy_op(context.op, [tf.where(is_candidate, x, initial_value), axis])


def _merge_signed_zeros(context: RewriteContext) -> Tensors:
    """Sorts -0 and 0 as equal, as TensorFlow does. XLA sorts -0 below 0."""
    if not _needs_correction(context):
        return context.apply_next_rule()
    x, k = context.inputs
    sort_keys = tf.where(x == 0, tf.zeros([], x.dtype), x)
    _, indices = private.copy_op(context.op, [sort_keys, k])
    return [tf.gather(x, indices, axis=-1, batch_dims=x.shape.rank - 1), indices]


def _insert_nan_last(context: RewriteContext) -> Tensors:
    (indices,) = context.apply_next_rule()
    if not _needs_correction(context):
        return [indices]
    sorted_rows, values = context.inputs
    row_length = tf.shape(sorted_rows, indices.dtype)[1]
    return [tf.where(tf.math.is_nan(values), row_length, indices)]


RULES = [
    Rule({"TopKV2"}, _merge_signed_zeros),
    Rule({"UpperBound"}, _insert_nan_last),
    Rule({"Maximum", "Minimum"}, _propagate_operand_nan),
    Rule({"Max", "Min"}, _propagate_reduction_nan),
    Rule({"ArgMax", "ArgMin"}, _ignore_nan_in_search),
]
