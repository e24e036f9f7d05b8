"""Converts `tf.debugging` assertions and `check_numerics`, which XLA drops, to runtime checks."""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Block
from fusetape.kernels.graph.subgraphs import IF_OPS
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors

OPS = {"Assert", "CheckNumerics"}


def _convert_to_check(context: RewriteContext) -> Tensors:
    if context.op.type == "CheckNumerics":
        (x,) = context.inputs
        context.add_check(tf.math.is_finite(x), [context.get_attr("message"), ": the tensor contains", x])
        return [x]
    is_valid, *data = context.inputs
    # Most assertions end in `reduce_all`, whose input identifies the element that failed.
    if is_valid.op.type == "All":
        is_valid = is_valid.op.inputs[0]
    message_parts = [_convert_to_message_part(x) for x in data]
    context.add_check(is_valid, [part for part in message_parts if part is not None])
    return []


def _convert_to_message_part(x: Tensor) -> str | Tensor | None:
    """Returns a constant string as text and a real tensor unchanged, or None if `x` cannot be reported."""
    if x.dtype.is_complex:
        return None
    if x.dtype != tf.string:
        return x
    strings = tf.get_static_value(x)
    if strings is None:
        return None
    return b" ".join(np.ravel(strings)).decode(errors="replace") or None


def _remove_assert_guard(context: RewriteContext) -> Tensors:
    """Inlines the `if not condition` that `tf.Assert` adds to avoid copying its data from a GPU."""
    passing_branch, failing_branch = context.node.blocks
    if _get_op_types(passing_branch) or _get_op_types(failing_branch) != {"Assert"}:
        return context.apply_next_rule()
    # Each assertion must test the predicate of the conditional, and the branches may return nothing else.
    predicate = context.node.inputs[0]
    conditions = [node.inputs[0] for node in failing_branch.nodes if node.type == "Assert"]
    values = [*conditions, *passing_branch.outputs, *failing_branch.outputs]
    if any(value.outer is not predicate for value in values):
        return context.apply_next_rule()
    return context.rewriter.run_block(failing_branch, context.inputs[1:])


def _get_op_types(block: Block) -> set[str]:
    """Returns the types of the ops in `block` that are not folded to constants."""
    return {node.type for node in block.nodes if not node.is_folded}


RULES = [Rule(IF_OPS, _remove_assert_guard), Rule(OPS, _convert_to_check)]
