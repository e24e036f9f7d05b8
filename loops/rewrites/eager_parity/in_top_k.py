"""Restores the False that `tf.math.in_top_k` returns for an out-of-range target or a non-finite row."""

import tensorflow as tf
from tensorflow import Tensor

from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _compute_in_top_k(context: RewriteContext) -> Tensors:
    predictions, targets, k = context.inputs
    classes = tf.range(tf.shape(predictions, targets.dtype)[1])
    is_target: Tensor = targets[:, None] == classes
    target_scores = tf.reduce_sum(tf.where(is_target, predictions, 0), 1, keepdims=True)
    higher_count = tf.reduce_sum(tf.cast(predictions > target_scores, k.dtype), 1)
    is_valid = tf.reduce_any(is_target, 1) & tf.reduce_all(tf.math.is_finite(predictions), 1)
    return [is_valid & (higher_count < k)]


RULE = Rule({"InTopKV2"}, _compute_in_top_k)
