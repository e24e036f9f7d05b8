"""Checks the arguments, other than indices, that eager TensorFlow rejects and XLA accepts."""

import tensorflow as tf

from fusetape.kernels.graph.conditions import has_nonzero_divisor
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def _check_divisor(context: RewriteContext) -> None:
    if not has_nonzero_divisor(context.node):
        divisor = context.inputs[1]
        context.add_check(divisor != 0, ["An integer divisor must be nonzero. Received:", divisor])


def _check_sampling_bounds(context: RewriteContext) -> None:
    # The stateful op does not validate its bounds if the output is empty.
    if context.op.type == "RandomUniformInt" and context.op.outputs[0].shape.num_elements() == 0:
        return
    minval, maxval = context.inputs[-2:]
    context.add_check(
        minval < maxval, ["`minval` must be less than `maxval`. Received:", minval, "and", maxval]
    )


def _check_bincount_values(context: RewriteContext) -> None:
    values = context.inputs[0]
    context.add_check(values >= 0, ["The input of bincount must be non-negative. Received:", values])


def _check_sequence_lengths(context: RewriteContext) -> None:
    x, lengths = context.inputs
    size = tf.shape(x, lengths.dtype)[context.get_attr("seq_dim")]
    is_valid = (lengths >= 0) & (lengths <= size)
    context.add_check(
        is_valid, ["`seq_lengths` must be between 0 and", size, "inclusive. Received:", lengths]
    )


def _check_slice_begin(context: RewriteContext) -> None:
    if context.node.inputs[1].is_constant:  # XLA validates a constant `begin` itself
        return
    x, begin, size = context.inputs
    shape = tf.shape(x, begin.dtype)
    is_valid = (begin >= 0) & (begin <= shape - tf.maximum(size, 0))
    context.add_check(is_valid, ["The slice that begins at", begin, "is out of range for a size of", shape])


_CHECKS = {
    "DenseBincount": _check_bincount_values,
    "FloorDiv": _check_divisor,
    "FloorMod": _check_divisor,
    "RandomUniformInt": _check_sampling_bounds,
    "ReverseSequence": _check_sequence_lengths,
    "Slice": _check_slice_begin,
    "StatelessRandomUniformIntV2": _check_sampling_bounds,
}
OPS = set(_CHECKS)


def _check_arguments(context: RewriteContext) -> Tensors:
    if not context.node.skips_checks:
        _CHECKS[context.op.type](context)
    return context.apply_next_rule()


RULE = Rule(OPS, _check_arguments)
