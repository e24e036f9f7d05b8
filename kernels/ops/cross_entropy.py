"""Softmax cross-entropy, computed from logits or, in chunks of classes, from a dense layer's operands."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.fusion import fused_op
from fusetape.kernels.logits import AffineOperands
from fusetape.kernels.ops.dense import create_affine_operands
from fusetape.kernels.runtime_checks import assert_all_valid, is_valid_index, skip_checks
from fusetape.kernels.types import TensorLike
from fusetape.kernels.xla.matmul_layouts import compute_matmul, get_accumulation_dtype
from fusetape.kernels.xla.private import dynamic_update_slice
from fusetape.kernels.xla.tracing import disable_autograph, is_in_xla

MAX_CLASSES_PER_CHUNK = 512
# XLA materializes the input of a reduction over more elements than this.
_MAX_FUSED_REDUCTION_LENGTH = 32
_MAX_REDUCTION_SLICES = 12


@disable_autograph
def dense_cross_entropy(
    x: TensorLike,
    kernel: TensorLike,
    bias: TensorLike | None,
    labels: TensorLike,
    ignore_class: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Computes `−log softmax(x · kernel + bias)[label]` per example, without materializing the logits.

    The logits are computed for at most 512 classes at a time, and are recomputed in the backward pass.
    Only first derivatives are supported.

    Args:
        x: A tensor of shape `(..., input_size)`.
        kernel: A float matrix of shape `(input_size, classes)`. For weights that are tied to an embedding,
            pass `tf.transpose(embeddings)`.
        bias: A vector of shape `(classes,)`, or None.
        labels: Class indices, of shape `x.shape[:-1]` or with an extra last axis of size 1.
        ignore_class: A label, such as the padding label, whose examples have a loss of zero.
        label_smoothing: The fraction of the target distribution that is uniform over all classes.

    Returns:
        The unreduced losses, shaped like `x` without its last axis. In a graph outside a `Loop`, where
        XLA cannot raise, the loss of an out-of-range label is NaN.

    Raises:
        ValueError: If the shapes are incompatible, or `label_smoothing` is outside [0, 1].
        CheckError: If a label is out of range, in eager code or in a `Loop`.

    Example:
        >>> loss = dense_cross_entropy([[1.0], [1.0]], [[0.0, 0.0]], None, [1, -1], ignore_class=-1)
        >>> loss.numpy().round(4)
        array([0.6931, 0.    ], dtype=float32)
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"`label_smoothing` must be between 0 and 1. Received: {label_smoothing}.")
    labels = tf.convert_to_tensor(labels)
    kernel = tf.convert_to_tensor(kernel)
    loss = _dense_cross_entropy_op(
        x, kernel, bias, labels, ignore_class=ignore_class, smoothing=float(label_smoothing)
    )
    labels, _ = _replace_ignored_labels(labels, ignore_class)
    class_count = kernel.shape[-1]
    assert_all_valid(
        is_valid_index(labels, class_count),
        ["The label", labels, f"is out of range for {class_count} classes."],
    )
    return loss


@fused_op
def _dense_cross_entropy_op(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    ignore_class: int | None,
    smoothing: float,
) -> Tensor:
    batch_shape = x.shape[:-1]
    if not any(labels.shape.is_compatible_with(shape) for shape in (batch_shape, [*batch_shape, 1])):
        raise ValueError(
            "`labels` must have one label for each row of `x`. "
            f"Received: x.shape={x.shape}, labels.shape={labels.shape}."
        )
    labels, is_counted = _replace_ignored_labels(labels, ignore_class)
    loss, _ = chunked_cross_entropy(create_affine_operands(x, kernel, bias), labels, smoothing)
    return tf.where(tf.reshape(is_counted, tf.shape(loss)), loss, 0)


def _replace_ignored_labels(labels: Tensor, ignore_class: int | None) -> tuple[Tensor, Tensor]:
    """Returns `labels` with 0 instead of `ignore_class`, and a mask of the labels that are not ignored."""
    ignored_value = np.nan if ignore_class is None else ignore_class  # no label equals NaN
    is_counted = tf.cast(labels, tf.float64) != ignored_value
    return tf.where(is_counted, labels, tf.zeros_like(labels)), is_counted


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the loss and the predicted class of each row. An out-of-range label matches no class."""
    class_ids = tf.range(logits.shape[-1])
    labels = tf.cast(labels, tf.int32)
    max_logit = tf.stop_gradient(_compute_row_max(logits)[..., None])

    @tf.custom_gradient
    def compute_loss(shifted_logits: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        exponentials = tf.exp(shifted_logits)
        is_label = labels[..., None] == class_ids
        exp_sum = tf.reduce_sum(exponentials, -1)

        def compute_gradient(upstream: Tensor) -> Tensor:
            softmax_term = exponentials * (upstream / exp_sum)[..., None]
            return softmax_term - tf.where(is_label, upstream[..., None], 0)

        clipped_labels = tf.clip_by_value(labels, 0, logits.shape[-1] - 1)
        with skip_checks():
            label_logit = tf.gather(shifted_logits, clipped_labels, batch_dims=labels.shape.rank)
        loss = tf.math.log(exp_sum) - tf.where(clipped_labels == labels, label_logit, 0)
        return loss, compute_gradient

    return compute_loss(logits - max_logit), _find_argmax(logits, max_logit, class_ids)


def chunked_cross_entropy(
    operands: AffineOperands, labels: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Computes `cross_entropy` of `x · kernel + bias`, for one chunk of classes at a time.

    Returns:
        The loss and the predicted class of each row. The loss of an out-of-range label is NaN.
    """
    x, kernel, bias, dtype = operands
    input_size, class_count = kernel.shape
    batch_shape = tf.shape(x)[:-1]
    is_valid = is_valid_index(tf.reshape(labels, [-1]), class_count)
    labels = tf.where(is_valid, tf.cast(tf.reshape(labels, [-1]), tf.int32), 0)

    @tf.custom_gradient
    def compute_loss(
        x: Tensor, kernel: Tensor, bias: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Callable[..., Any]]:
        logits = _ChunkedLogits(x, kernel, bias, dtype)
        log_sum_exp, predictions = logits.compute_log_sum_exp_and_argmax(labels)
        loss = log_sum_exp - logits.compute_target_logit(labels, smoothing)

        def compute_gradients(upstream: Tensor, _: object) -> tuple[Tensor, Tensor, Tensor]:
            return logits.compute_gradients(upstream, log_sum_exp, labels, smoothing)

        return (loss, predictions), compute_gradients

    if bias is None:
        bias = tf.zeros(class_count, get_accumulation_dtype(dtype))
    else:
        bias = tf.cast(bias, get_accumulation_dtype(dtype))
    loss, predictions = compute_loss(tf.reshape(tf.cast(x, dtype), [-1, input_size]), kernel, bias)
    loss *= tf.where(is_valid, tf.ones_like(loss), float("nan"))
    return tf.reshape(loss, batch_shape), tf.reshape(predictions, batch_shape)


class _ChunkedLogits:
    """The logits `x · kernel + bias`, of which only one chunk of classes is materialized at a time.

    Args:
        x: A matrix of shape `(batch_size, input_size)`.
        kernel: A matrix of shape `(input_size, class_count)`.
        bias: A vector of shape `(class_count,)`, in the accumulation dtype.
        dtype: The compute dtype of the matmuls.
    """

    def __init__(self, x: Tensor, kernel: Tensor, bias: Tensor, dtype: tf.DType) -> None:
        self._x = x
        self._kernel = kernel
        self._bias = bias
        self._dtype = dtype
        self._class_count = kernel.shape[1]
        self._chunk_count = -(-self._class_count // MAX_CLASSES_PER_CHUNK)
        self._chunk_size = -(-self._class_count // self._chunk_count)

    def compute_log_sum_exp_and_argmax(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Reduces each row with an online softmax. `labels` supplies only the shape of the results."""

        def accumulate_chunk(
            index: Tensor, row_max: Tensor, exp_sum: Tensor, argmax: Tensor
        ) -> tuple[Tensor, ...]:
            class_ids, _, logits = self._compute_chunk(index)
            chunk_max = _compute_row_max(logits)
            new_max = tf.maximum(row_max, chunk_max)
            exp_sum *= tf.exp(row_max - new_max)
            exp_sum += tf.reduce_sum(tf.exp(logits - new_max[:, None]), 1)
            argmax = tf.where(
                chunk_max > row_max, _find_argmax(logits, chunk_max[:, None], class_ids), argmax
            )
            return new_max, exp_sum, argmax

        zeros = tf.zeros_like(labels, self._bias.dtype)
        initial_max = zeros + self._bias.dtype.min
        row_max, exp_sum, argmax = self._fold_chunks(
            accumulate_chunk, initial_max, zeros, tf.zeros_like(labels)
        )
        return row_max + tf.math.log(exp_sum), argmax

    def compute_target_logit(self, labels: Tensor, smoothing: float) -> Tensor:
        """Returns the mean logit under the target distribution, which takes one dot product per row."""
        with skip_checks():
            columns = self._round_operand(tf.gather(self._kernel, labels, axis=1))
            biases = tf.gather(self._bias, labels)
        if smoothing:
            mean_column = tf.reduce_mean(self._round_operand(self._kernel), 1, keepdims=True)
            columns += smoothing * (mean_column - columns)
            biases += smoothing * (tf.reduce_mean(self._bias) - biases)
        return tf.reduce_sum(self._round_operand(self._x) * tf.transpose(columns), 1) + biases

    def compute_gradients(
        self, upstream: Tensor, log_sum_exp: Tensor, labels: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of the cross-entropy with respect to `x`, `kernel` and `bias`."""
        x_transposed = tf.transpose(self._x)

        def accumulate_chunk(
            index: Tensor, x_gradient: Tensor, kernel_gradient: Tensor, bias_gradient: Tensor
        ) -> tuple[Tensor, ...]:
            class_ids, columns, logits = self._compute_chunk(index)
            one_hot = tf.cast(labels[:, None] == class_ids, logits.dtype)
            targets = one_hot * (1 - smoothing) + smoothing / self._class_count
            probabilities = tf.exp(logits - log_sum_exp[:, None])
            targets = tf.where(class_ids >= index * self._chunk_size, targets, 0)  # mask the overlap
            logit_gradient = (probabilities - targets) * upstream[:, None]
            return (
                x_gradient + compute_matmul(logit_gradient, columns, self._dtype, transpose_b=True),
                _add_columns(
                    kernel_gradient, class_ids[0], compute_matmul(x_transposed, logit_gradient, self._dtype)
                ),
                _add_columns(bias_gradient, class_ids[0], tf.reduce_sum(logit_gradient, 0, keepdims=True)),
            )

        zeros = [
            tf.zeros_like(operand, self._bias.dtype) for operand in (self._x, self._kernel, self._bias[None])
        ]
        x_gradient, kernel_gradient, bias_gradient = self._fold_chunks(accumulate_chunk, *zeros)
        return (
            tf.cast(x_gradient, self._x.dtype),
            tf.cast(kernel_gradient, self._kernel.dtype),
            bias_gradient[0],
        )

    def _compute_chunk(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the class ids, kernel columns and logits of a chunk.

        All chunks have the same size, so the last may overlap the previous one. The overlap is masked.
        """
        size = self._chunk_size
        start = tf.minimum(index * size, self._class_count - size)
        class_ids = start + tf.range(size)
        columns = tf.slice(self._kernel, [0, start], [self._kernel.shape[0], size])
        biases = tf.where(
            class_ids < index * size, self._bias.dtype.min, tf.slice(self._bias, [start], [size])
        )
        return class_ids, columns, compute_matmul(self._x, columns, self._dtype) + biases

    def _fold_chunks(self, body: Callable[..., tuple[Tensor, ...]], *state: Tensor) -> Any:
        """Runs `state = body(index, *state)` for each chunk in a while loop, and returns the final state."""

        def run_iteration(index: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
            return index + 1, *body(index, *state)

        _, *final_state = tf.while_loop(
            lambda index, *_: index < self._chunk_count, run_iteration, (0, *state), parallel_iterations=1
        )
        return final_state

    def _round_operand(self, operand: Tensor) -> Tensor:
        """Rounds `operand` as the matmul does, and returns it in the accumulation dtype."""
        return tf.cast(tf.cast(operand, self._dtype), self._bias.dtype)


def _compute_row_max(logits: Tensor) -> Tensor:
    """Returns the maximum of each row. It may ignore a NaN, which still reaches the sum of exponentials."""
    with skip_checks():
        return tf.reduce_max(_reduce_partially(tf.maximum, logits), -1)


def _find_argmax(logits: Tensor, max_logit: Tensor, class_ids: Tensor) -> Tensor:
    """Returns the first class whose logit equals `max_logit`. XLA runs this faster than its own argmax."""
    candidates = tf.where(logits == max_logit, class_ids, tf.int32.max)
    return tf.reduce_min(_reduce_partially(tf.minimum, candidates), -1)


def _reduce_partially(extremum: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Shortens the last axis by combining slices with `extremum`, which is `tf.maximum` or `tf.minimum`.

    XLA fuses these elementwise ops with the producer of `x`, but would materialize `x` for a long reduction.
    """
    length = x.shape[-1]
    if length <= _MAX_FUSED_REDUCTION_LENGTH or not is_in_xla():
        return x
    # The width is a multiple of the SIMD vector length. The last slice may overlap the previous one.
    width = _MAX_FUSED_REDUCTION_LENGTH * -(-length // (_MAX_FUSED_REDUCTION_LENGTH * _MAX_REDUCTION_SLICES))
    starts = [*range(0, length - width, width), length - width]
    return functools.reduce(extremum, [x[..., start : start + width] for start in starts])


def _add_columns(matrix: Tensor, start: Tensor, block: Tensor) -> Tensor:
    """Returns `matrix` with `block` added to the columns from `start` on. XLA updates it in place."""
    begin = tf.stack([0, start])
    block += tf.slice(matrix, begin, block.shape)
    if is_in_xla():
        return dynamic_update_slice(matrix, block, begin)
    end = begin + block.shape
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=matrix, begin=begin, end=end, strides=[1, 1], value=block
    )
