"""The built-in activations: every activation of Keras 3 and tf-keras, as Keras 3 defines it."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.fusion import fused_op
from fusetape.kernels.logits import attach_logits
from fusetape.kernels.xla.tracing import apply_optimization_barrier, is_in_xla


def _create_recomputing_op(
    forward: Callable[[Tensor], Tensor], derivative: Callable[[Tensor], Tensor]
) -> Any:
    """Returns an op for XLA whose backward pass recomputes from z, instead of storing intermediates."""

    def compute_gradient(upstream: Tensor, z: Tensor) -> Tensor:
        return upstream * derivative(apply_optimization_barrier(z))

    return fused_op(forward, compute_gradient).inline


def _compute_mish(z: Tensor) -> Tensor:
    """Uses tanh(softplus(z)) = n / (n + 2) with n = eᶻ(eᶻ + 2), which rounds to 1 above the clamp."""
    exp_z = tf.exp(tf.minimum(z, 20.0))
    numerator = exp_z * (exp_z + 2)
    return z * (numerator / (numerator + 2))


def _compute_mish_derivative(z: Tensor) -> Tensor:
    """Uses Horner's form, which reuses few enough values that XLA emits a single fusion."""
    z = tf.clip_by_value(z, -1000.0, 20.0)
    exp_z = tf.exp(z)
    linear_term = 4 * z + 4
    numerator = exp_z * (((exp_z + 4) * exp_z + linear_term + 2) * exp_z + linear_term)
    return numerator / tf.square(tf.square(exp_z + 1) + 1)


def _compute_normal_cdf(z: Tensor) -> Tensor:
    # erf is much cheaper than the erfc that tf.nn.gelu uses, and adds an absolute error of one rounding.
    # The lower tail is set to exactly zero, independently of XLA's approximation of erf.
    return tf.where(z < -9, tf.zeros_like(z), 0.5 + 0.5 * tf.math.erf(z * math.sqrt(0.5)))


def _compute_gelu_derivative(z: Tensor) -> Tensor:
    return _compute_normal_cdf(z) + z * tf.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))


def _compute_silu_derivative(z: Tensor) -> Tensor:
    sigmoid = tf.sigmoid(z)
    return sigmoid * (1 + z * (1 - sigmoid))


_fused_mish = _create_recomputing_op(_compute_mish, _compute_mish_derivative)
_fused_gelu = _create_recomputing_op(lambda z: z * _compute_normal_cdf(z), _compute_gelu_derivative)
_fused_silu = _create_recomputing_op(lambda z: z * tf.sigmoid(z), _compute_silu_derivative)
_fused_softplus = _create_recomputing_op(tf.nn.softplus, tf.sigmoid)


def mish(z: Tensor) -> Tensor:
    """Computes z · tanh(softplus(z))."""
    if is_in_xla() and z.dtype != tf.float16:
        return _fused_mish(z)
    # Outside XLA each op is a pass over memory, so the form with the fewest ops is fastest.
    return z * tf.tanh(tf.nn.softplus(z))


def gelu(z: Tensor, approximate: bool = False) -> Tensor:
    """Computes z · Φ(z), where Φ is the standard normal cumulative distribution function."""
    if is_in_xla() and not approximate:
        return _fused_gelu(z)
    return tf.nn.gelu(z, approximate)


def relu(
    z: Tensor, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0
) -> Tensor:
    """Computes clip(z, 0, max_value) above `threshold`, and negative_slope · (z − threshold) below it."""
    if not (negative_slope or threshold) and max_value is None:
        return tf.nn.relu(z)
    clipped = z
    if max_value is not None:
        clipped = tf.clip_by_value(z, 0, max_value)
    return tf.where(z > threshold, clipped, negative_slope * (z - threshold))


def celu(z: Tensor, alpha: float = 1.0) -> Tensor:
    """Computes z above zero, and α(e^(z/α) − 1) below it."""
    return tf.nn.elu(z / alpha) * alpha


def elu(z: Tensor, alpha: float = 1.0) -> Tensor:
    """Computes z above zero, and α(eᶻ − 1) below it."""
    if alpha == 1:
        return tf.nn.elu(z)
    return tf.where(z > 0, z, alpha * tf.nn.elu(z))


def glu(z: Tensor, axis: int = -1) -> Tensor:
    """Multiplies the first half of z along `axis` by the sigmoid of the second half."""
    if z.shape[axis] % 2:
        raise ValueError(f"glu requires an even size along axis {axis}. Received: shape={z.shape}.")
    value, gate = tf.split(z, 2, axis)
    return value * tf.sigmoid(gate)


def hard_sigmoid(z: Tensor) -> Tensor:
    """Computes clip(z/6 + 1/2, 0, 1), as Keras 3 does. tf-keras uses a slope of 0.2."""
    return tf.nn.relu6(z + 3) / 6


def softplus(z: Tensor) -> Tensor:
    """Computes log(1 + eᶻ)."""
    if is_in_xla():
        return _fused_softplus(z)
    # TFLite evaluates the formula literally, and would overflow without the clamp.
    return tf.maximum(z, tf.nn.softplus(tf.minimum(z, 40)))


def sparse_plus(z: Tensor) -> Tensor:
    """Computes 0 below −1, z above 1, and (z + 1)² / 4 between them."""
    return tf.where(z >= 1, z, tf.square(tf.clip_by_value(z, -1, 1) + 1) / 4)


def squareplus(z: Tensor, b: float = 4.0) -> Tensor:
    """Computes (z + √(z² + b)) / 2, without overflow or catastrophic cancellation."""
    half_magnitude = tf.where(z < 0, -z, z) / 2
    scale = tf.stop_gradient(tf.maximum(half_magnitude, 1))
    root = scale * tf.sqrt(tf.square(half_magnitude / scale) + b / 4 / scale / scale)
    # squareplus(z) · squareplus(−z) = b / 4, so the value at |z| determines both signs.
    value_at_magnitude = half_magnitude + root
    return tf.where(z < 0, b / 4 / value_at_magnitude, value_at_magnitude)


def sparsemax(z: Tensor, axis: int = -1) -> Tensor:
    """Computes the Euclidean projection of z onto the probability simplex along `axis`."""
    z = tf.experimental.numpy.swapaxes(z, axis, -1)
    z -= tf.stop_gradient(tf.reduce_max(z, -1, keepdims=True))
    descending = tf.math.top_k(tf.stop_gradient(z), z.shape[-1]).values
    candidate_thresholds = (tf.cumsum(descending, -1) - 1) / tf.range(1, z.shape[-1] + 1, dtype=z.dtype)
    is_in_support = z > tf.reduce_max(candidate_thresholds, -1, keepdims=True)
    support_sum = tf.reduce_sum(tf.where(is_in_support, z, 0), -1, keepdims=True)
    threshold = (support_sum - 1) / tf.reduce_sum(tf.cast(is_in_support, z.dtype), -1, keepdims=True)
    return tf.experimental.numpy.swapaxes(tf.where(is_in_support, z - threshold, 0), axis, -1)


BUILT_IN_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "celu": celu,
    "elu": elu,
    "exponential": tf.exp,
    "gelu": gelu,
    "glu": glu,
    "hard_shrink": lambda z, threshold=0.5: tf.where(tf.abs(z) > threshold, z, 0),
    "hard_sigmoid": hard_sigmoid,
    "hard_silu": lambda z: z * hard_sigmoid(z),
    "hard_tanh": lambda z: tf.clip_by_value(z, -1, 1),
    "leaky_relu": lambda z, negative_slope=0.2: tf.nn.leaky_relu(z, negative_slope),
    "linear": lambda z: z,
    "log_sigmoid": lambda z: -softplus(-z),
    "log_softmax": lambda z, axis=-1: tf.nn.log_softmax(z, axis),
    "mish": mish,
    "relu": relu,
    "relu6": tf.nn.relu6,
    "selu": tf.nn.selu,
    "sigmoid": lambda z: attach_logits(tf.sigmoid(z), z),
    "silu": lambda z: _fused_silu(z) if is_in_xla() else z * tf.sigmoid(z),
    "soft_shrink": lambda z, threshold=0.5: z - tf.clip_by_value(z, -threshold, threshold),
    "softmax": lambda z, axis=-1: attach_logits(tf.nn.softmax(z, axis), z),
    "softplus": softplus,
    "softsign": lambda z: z / (1 + tf.abs(z)),
    "sparse_plus": sparse_plus,
    "sparse_sigmoid": lambda z: (tf.clip_by_value(z, -1, 1) + 1) / 2,
    "sparsemax": sparsemax,
    "squareplus": squareplus,
    "tanh": tf.tanh,
    "tanh_shrink": lambda z: z - tf.tanh(z),
    "threshold": lambda z, threshold, default_value: tf.where(z > threshold, z, default_value),
}
ALIASES = {"swish": "silu", "hard_swish": "hard_silu"}
