"""Restores TensorFlow's results at zero and NaN for the gradient ops of activations and roots."""

import tensorflow as tf

from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors

_SELU_SCALE = 1.0507009873554805
_SELU_SCALED_ALPHA = 1.7580993408473768


def _preserve_zero_upstream(context: RewriteContext) -> Tensors:
    """Returns 0 for an upstream gradient of 0. XLA returns NaN if the derivative is infinite, as for √0."""
    (gradient,) = context.apply_next_rule()
    upstream = context.inputs[1]
    return [tf.where(upstream == 0, upstream, gradient)]


def _multiply_by_mask(context: RewriteContext) -> Tensors:
    """Multiplies by 0 where XLA selects 0, so a non-finite upstream gradient yields NaN as in TensorFlow."""
    upstream, features = context.inputs
    is_active = features > 0
    if context.node.type == "Relu6Grad":
        is_active &= features < 6
    return [tf.where(is_active, upstream, upstream * 0)]


def _select_elu_slope(context: RewriteContext) -> Tensors:
    """Uses the slope of the positive side at 0 and NaN, as TensorFlow does. XLA uses the negative side."""
    upstream, outputs = context.inputs
    if context.node.type == "EluGrad":
        return [tf.where(outputs < 0, upstream * (outputs + 1), upstream)]
    return [tf.where(outputs < 0, upstream * (outputs + _SELU_SCALED_ALPHA), upstream * _SELU_SCALE)]


RULES = [
    Rule({"ReciprocalGrad", "RsqrtGrad", "SqrtGrad"}, _preserve_zero_upstream),
    Rule({"ReluGrad", "Relu6Grad"}, _multiply_by_mask),
    Rule({"EluGrad", "SeluGrad"}, _select_elu_slope),
]
