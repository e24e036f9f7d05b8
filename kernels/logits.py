"""Tracks the logits and the matmul operands behind an output, so that a loss can be computed from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from fusetape.kernels import context


class AffineOperands(NamedTuple):
    """The operands of `x · kernel + bias`, and the compute dtype of the matmul."""

    x: tf.Tensor
    kernel: tf.Tensor
    bias: tf.Tensor | None
    dtype: tf.DType


def attach_logits(output: tf.Tensor, logits: tf.Tensor | None) -> Any:
    """Stores `logits` on a softmax or sigmoid `output`, where Keras's losses read them. Returns `output`."""
    if logits is not None:
        output._keras_logits = logits
    return output


def get_logits(output: tf.Tensor) -> tf.Tensor | None:
    """Returns the input of the softmax or sigmoid that computed `output`, or None if neither did."""
    logits = getattr(output, "_keras_logits", None)
    if logits is None and tf.is_symbolic_tensor(output) and output.op.type in ("Softmax", "Sigmoid"):
        return output.op.inputs[0]
    return logits


def record_affine_operands(output: tf.Tensor, operands: AffineOperands | None) -> tf.Tensor:
    """Records for an enclosing `Trainer` that `output` is the affine map of `operands`. Returns `output`."""
    dense_outputs = context.get_context().dense_outputs
    if operands is not None and dense_outputs is not None:
        # The reference to `output` keeps its id from being reused.
        dense_outputs[id(output)] = (output, operands)
    return output


def get_affine_operands(output: tf.Tensor) -> AffineOperands | None:
    """Returns the operands that `record_affine_operands` recorded for `output`, or None."""
    dense_outputs = context.get_context().dense_outputs
    if dense_outputs is None or id(output) not in dense_outputs:
        return None
    _, operands = dense_outputs[id(output)]
    return operands


def cast_output(output: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts `output` to `dtype`, and preserves its affine operands, logits and padding mask."""
    if output.dtype == dtype:
        return output
    return _copy_metadata(output, tf.cast(output, dtype), get_logits(output))


def reshape_output(output: tf.Tensor, reshape: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Applies `reshape` to `output` and its logits, and preserves its affine operands and padding mask."""
    logits = get_logits(output)
    reshaped = reshape(output)
    if logits is not None:
        logits = reshape(logits)
    return _copy_metadata(output, reshaped, logits)


def _copy_metadata(source: tf.Tensor, target: tf.Tensor, logits: tf.Tensor | None) -> tf.Tensor:
    target._keras_mask = getattr(source, "_keras_mask", None)
    attach_logits(target, logits)
    return record_affine_operands(target, get_affine_operands(source))
