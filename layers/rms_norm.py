"""The RMSNorm layer."""

from typing import Any

import tensorflow as tf

from fusetape.kernels.ops.rms_norm import rms_norm_op
from fusetape.layers.core.layer import Layer


class RMSNorm(Layer):
    """Root-mean-square normalization over the last axis: `scale · x / √(mean(x²) + epsilon)`.

    It matches Keras's `RMSNormalization` with its default axis.

    Args:
        epsilon: A constant that is added to the mean square to avoid division by zero.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Example:
        >>> RMSNorm(epsilon=0.0)(tf.constant([[1.0, 7.0]])).numpy().round(3)
        array([[0.2, 1.4]], dtype=float32)
    """

    def __init__(self, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, input_shape: tf.TensorShape) -> None:
        """Creates `scale`.

        Args:
            input_shape: The shape `(..., features)`.
        """
        self.scale = self.add_weight("scale", input_shape[-1:], "ones")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Normalizes the last axis.

        Args:
            x: A tensor of shape `(..., features)`.

        Returns:
            A tensor with the shape of `x`, in the compute dtype.
        """
        return rms_norm_op.inline(tf.cast(x, self.compute_dtype), self.scale, epsilon=self.epsilon)
