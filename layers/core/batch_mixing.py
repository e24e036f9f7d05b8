"""Finds ops that combine the examples of a batch, in a trace where only the batch size is unknown."""

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest

# For each op type that operates along some axes of its first input, the index of the input with those axes.
_AXIS_INPUT_INDICES = {
    **dict.fromkeys(("Cumprod", "Cumsum", "Max", "Mean", "Min", "Prod", "ReverseV2", "Sum"), 1),
    "Roll": 2,
}


def find_batch_mixing_op(inputs: Nest, outputs: Nest) -> tf.Operation | None:
    """Returns an op between `inputs` and `outputs` that reduces, scans or permutes the batch axis.

    Returns None if there is none, for eager tensors, and if the batch size is not the only unknown dimension.
    """
    symbolic_inputs = [x for x in tf.nest.flatten(inputs) if tf.is_symbolic_tensor(x)]
    if not symbolic_inputs:
        return None
    if not all(_has_unknown_batch_size(x) and x.shape[1:].is_fully_defined() for x in symbolic_inputs):
        return None
    pending = [y for y in tf.nest.flatten(outputs) if tf.is_symbolic_tensor(y)]
    visited = {x.op for x in symbolic_inputs}
    while pending:
        tensor = pending.pop()
        # Integer and boolean reductions compute shapes and runtime checks.
        if tensor.op in visited or not tensor.dtype.is_floating:
            continue
        visited.add(tensor.op)
        if _mixes_examples(tensor.op):
            return tensor.op
        pending.extend(tensor.op.inputs)
    return None


def _mixes_examples(op: tf.Operation) -> bool:
    if op.type == "MatMul":
        return _has_unknown_batch_size(op.inputs[1]) and not op.get_attr("transpose_b")
    if op.type not in _AXIS_INPUT_INDICES or not _has_unknown_batch_size(op.inputs[0]):
        return False
    axes = tf.get_static_value(op.inputs[_AXIS_INPUT_INDICES[op.type]])
    return axes is not None and 0 in np.ravel(axes) % op.inputs[0].shape.rank


def _has_unknown_batch_size(x: tf.Tensor) -> bool:
    return bool(x.shape.rank) and x.shape[0] is None
