"""Prevents the simplifications of constants by XLA and Grappler that change more than the last digit.

Both would simplify `1 - p + 1e-8` to `1 - p`. They also replace a division by a constant with a
multiplication by its reciprocal, after which `tf.floor(x / 41.0)` is 0 for x = 41.
"""

import tensorflow as tf

from fusetape.kernels.graph import conditions
from fusetape.kernels.xla import private
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _prevent_reassociation(context: RewriteContext) -> Tensors:
    if conditions.has_one_constant_term(context.node):
        return context.apply_next_rule()
    return _hide_constant(context)


def _prevent_reciprocal(context: RewriteContext) -> Tensors:
    if conditions.tolerates_reciprocal(context.node):
        return context.apply_next_rule()
    return _hide_constant(context)


def _hide_constant(context: RewriteContext) -> Tensors:
    """Makes the constant depend on the other operand, but only where that operand and the result are NaN."""
    operands = list(context.inputs)
    constant_index = int(context.node.inputs[1].is_constant)
    other_operand = operands[1 - constant_index]
    is_nan = tf.math.is_nan(other_operand)
    operands[constant_index] = tf.where(is_nan, other_operand, operands[constant_index])
    return private.copy_op(context.op, operands)


RULES = [
    Rule({"Add", "AddV2", "Sub"}, _prevent_reassociation, xla_only=False),
    Rule({"FloorDiv", "RealDiv"}, _prevent_reciprocal, xla_only=False),
]
