"""Turns an exception in a native kernel into a runtime check, so that the step is rolled back."""

import tensorflow as tf

from fusetape.kernels.native import calling_convention, custom_call
from fusetape.loops.rewrites.check_registry import FormattedValue, may_continue
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _check_native_call(context: RewriteContext) -> Tensors:
    """After a failed check the kernel is skipped, since eager execution would not have reached it."""
    if context.node.skips_checks or custom_call.get_target(context.op) is None:
        return context.apply_next_rule()
    mode = tf.where(
        may_continue(context.rewriter.check_status),
        tf.constant(calling_convention.REPORT_MODE, tf.int64),
        tf.constant(calling_convention.SKIP_MODE, tf.int64),
    )
    outputs = context.rewriter.copy_node(context.node, [*context.inputs[:-1], mode])
    error_code = outputs[-1]
    context.add_check(error_code == 0, [FormattedValue(error_code, calling_convention.decode_error)])
    return outputs


RULE = Rule({custom_call.OP_TYPE}, _check_native_call)
