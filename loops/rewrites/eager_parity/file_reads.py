"""Makes `tf.io.read_file` run in every step. Grappler would constant-fold the read of a constant path."""

import tensorflow as tf

from fusetape.kernels.xla import private
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _hide_path(context: RewriteContext) -> Tensors:
    """Passes the path through a stateful identity function, which Grappler cannot fold."""
    path = tf.numpy_function(lambda path: path, context.inputs, tf.string)
    return private.copy_op(context.op, [path])


RULE = Rule({"ReadFile"}, _hide_path, xla_only=False)
