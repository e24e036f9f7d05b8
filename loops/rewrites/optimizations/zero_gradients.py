"""Removes the matmuls and other linear ops of a gradient that is known to be zero.

The second derivative of relu is traced as a tensor of zeros, which a gradient penalty then backpropagates
through every layer. Such a matmul is NaN only if its other operand is, in a step that has already diverged.
"""

import tensorflow as tf
from tensorflow import Tensor

from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors, is_static_float

# The output of each op is zero if any of this many leading inputs is zero.
_LINEAR_INPUT_COUNTS = {"BiasAddGrad": 1, "LeakyReluGrad": 1, "MatMul": 2, "ReluGrad": 1}


def _propagate_zeros(context: RewriteContext) -> Tensors:
    op_type = context.op.type
    if op_type == "AddN":
        return _remove_zero_terms(context)
    if op_type == "MatMul" and not (context.get_attr("transpose_a") or context.get_attr("transpose_b")):
        return context.apply_next_rule()  # a matmul in a gradient has a transposed operand
    output = context.op.outputs[0]
    linear_inputs = context.inputs[: _LINEAR_INPUT_COUNTS[op_type]]
    if is_static_float(output) and any(map(_is_zero, linear_inputs)):
        return [tf.zeros(output.shape, output.dtype)]
    return context.apply_next_rule()


def _remove_zero_terms(context: RewriteContext) -> Tensors:
    nonzero_terms = [x for x in context.inputs if not _is_zero(x)]
    if len(nonzero_terms) == len(context.inputs):
        return context.apply_next_rule()
    return [tf.add_n(nonzero_terms or context.inputs[:1])]


def _is_zero(x: Tensor) -> bool:
    if not (tf.is_symbolic_tensor(x) and is_static_float(x)):
        return False
    if x.op.type == "Const":
        value = tf.get_static_value(x)
    elif x.op.type == "Fill":
        value = tf.get_static_value(x.op.inputs[1])
    else:
        return x.op.type == "ZerosLike"
    return value is not None and not value.any()


RULE = Rule({"AddN", *_LINEAR_INPUT_COUNTS}, _propagate_zeros)
