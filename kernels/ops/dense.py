"""Fused matmul, bias and activation, with a gated variant."""

import tensorflow as tf

from fusetape.kernels import logits
from fusetape.kernels.activations.registry import ActivationFunction, get_activation
from fusetape.kernels.fusion import fused_op
from fusetape.kernels.ops.matmul import mixed_precision_matmul
from fusetape.kernels.types import TensorLike
from fusetape.kernels.xla.matmul_layouts import HALF_DTYPES, get_accumulation_dtype
from fusetape.kernels.xla.tracing import disable_autograph


@disable_autograph
def dense(
    x: TensorLike,
    kernel: TensorLike,
    bias: TensorLike | None = None,
    activation: str | ActivationFunction | None = None,
) -> tf.Tensor:
    """Computes `activation(x · kernel + bias)` over the last axis of `x`.

    In bfloat16 and float16, the sums and the activation are computed in float32 and only the result is
    rounded. Keras rounds the pre-activation instead, which can overflow.

    Args:
        x: A tensor of shape `(..., input_size)`.
        kernel: A float matrix of shape `(input_size, units)`.
        bias: A vector of shape `(units,)`, or None.
        activation: A name or callable, as for `get_activation`. None applies no activation.

    Returns:
        A tensor of shape `(..., units)`. It has the dtype of `x` if that is bfloat16 or float16, and
        otherwise the dtype of `kernel`.

    Raises:
        ValueError: If `kernel` is not a float matrix, the shapes are incompatible, or `activation` is an
            unknown name.

    Example:
        >>> dense([[1.0, 2.0]], [[1.0, -1.0], [1.0, -1.0]], [0.5, 0.5], "relu").numpy()
        array([[3.5, 0. ]], dtype=float32)
    """
    return dense_op(x, kernel, bias, activation=get_activation(activation))


@disable_autograph
def gated_dense(
    x: TensorLike,
    gate_kernel: TensorLike,
    value_kernel: TensorLike,
    activation: str | ActivationFunction | None = "silu",
    gate_bias: TensorLike | None = None,
    value_bias: TensorLike | None = None,
) -> tf.Tensor:
    """Computes a gated linear unit, such as SwiGLU, over the last axis of `x`.

    The result is `activation(x · gate_kernel + gate_bias) * (x · value_kernel + value_bias)`.

    Args:
        x: A tensor of shape `(..., input_size)`.
        gate_kernel: A float matrix of shape `(input_size, units)`.
        value_kernel: A float matrix with the shape of `gate_kernel`.
        activation: A name or callable. "silu" selects SwiGLU, "gelu" GEGLU, "relu" ReGLU, "sigmoid" GLU,
            and None the bilinear unit.
        gate_bias: A vector of shape `(units,)`, or None.
        value_bias: A vector of shape `(units,)`, or None.

    Returns:
        A tensor of shape `(..., units)`, whose dtype is chosen as in `dense`.

    Raises:
        ValueError: If a kernel is not a float matrix, the shapes are incompatible, or `activation` is an
            unknown name.

    Example:
        >>> gated_dense([[2.0]], [[1.0, -1.0]], [[3.0, 3.0]], "relu").numpy()
        array([[12.,  0.]], dtype=float32)
    """
    activation = get_activation(activation)
    return gated_dense_op(x, gate_kernel, value_kernel, gate_bias, value_bias, activation=activation)


@fused_op
def dense_op(
    x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, *, activation: ActivationFunction
) -> tf.Tensor:
    """The fused op behind `dense`."""
    operands = create_affine_operands(x, kernel, bias)
    return _apply_activation_and_cast(compute_affine(operands), activation, operands.dtype)


@fused_op
def gated_dense_op(
    x: tf.Tensor,
    gate_kernel: tf.Tensor,
    value_kernel: tf.Tensor,
    gate_bias: tf.Tensor | None,
    value_bias: tf.Tensor | None,
    *,
    activation: ActivationFunction,
) -> tf.Tensor:
    """The fused op behind `gated_dense`."""
    if gate_kernel.shape != value_kernel.shape:
        raise ValueError(
            "`gate_kernel` and `value_kernel` must have the same shape. "
            f"Received: gate_kernel.shape={gate_kernel.shape}, value_kernel.shape={value_kernel.shape}."
        )
    gate_operands = create_affine_operands(x, gate_kernel, gate_bias)
    value_operands = create_affine_operands(x, value_kernel, value_bias)
    gate = apply_activation(compute_affine(gate_operands), activation)
    return tf.cast(gate * compute_affine(value_operands), gate_operands.dtype)


def apply_activation(x: tf.Tensor, activation: ActivationFunction) -> tf.Tensor:
    """Applies `activation` in the accumulation dtype, as `dense` does, and returns the dtype of `x`."""
    return _apply_activation_and_cast(x, activation, x.dtype)


def _apply_activation_and_cast(z: tf.Tensor, activation: ActivationFunction, dtype: tf.DType) -> tf.Tensor:
    z = logits.cast_output(z, get_accumulation_dtype(z.dtype))
    return logits.cast_output(activation(z), dtype)


def create_affine_operands(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None) -> logits.AffineOperands:
    """Validates the operands of `x · kernel + bias`, and selects the compute dtype of the matmul."""
    if kernel.shape.rank != 2 or not kernel.dtype.is_floating:
        raise ValueError(
            "`kernel` must be a float matrix of shape (input_size, units). "
            f"Received: dtype={kernel.dtype.name}, shape={kernel.shape}."
        )
    if not x.shape.rank or not x.shape[-1:].is_compatible_with(kernel.shape[:1]):
        raise ValueError(f"`kernel` takes {kernel.shape[0]} inputs, but x has shape {x.shape}.")
    if bias is not None and not bias.shape.is_compatible_with(kernel.shape[1:]):
        raise ValueError(f"`kernel` has {kernel.shape[1]} units, but the bias has shape {bias.shape}.")
    compute_dtype = x.dtype if x.dtype in HALF_DTYPES else kernel.dtype
    return logits.AffineOperands(x, kernel, bias, compute_dtype)


def compute_affine(operands: logits.AffineOperands) -> tf.Tensor:
    """Computes `x · kernel + bias` in the accumulation dtype, for `x` of any rank."""
    x, kernel, bias, dtype = operands
    if not x.dtype.is_floating:
        x = tf.cast(x, dtype)
    matrix = x
    if x.shape.rank != 2:
        matrix = tf.reshape(x, [-1, kernel.shape[0]])
    z = mixed_precision_matmul(matrix, kernel, dtype)
    if bias is not None:
        z = tf.nn.bias_add(z, tf.cast(bias, z.dtype))
    if x.shape.rank != 2:
        z = tf.reshape(z, tf.concat([tf.shape(x)[:-1], kernel.shape[1:]], 0))
        z.set_shape(x.shape[:-1] + kernel.shape[1:])
    return logits.record_affine_operands(z, operands)
