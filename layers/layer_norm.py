"""The LayerNorm layer."""

from typing import Any

import tensorflow as tf

from fusetape.kernels.ops.layer_norm import layer_norm_op
from fusetape.layers.core.layer import Layer


class LayerNorm(Layer):
    """Layer normalization over the last axis: `gamma · (x − mean) / √(variance + epsilon) + beta`.

    It matches Keras's `LayerNormalization` with its default axis.

    Args:
        epsilon: A constant that is added to the variance to avoid division by zero.
        center: Whether to add the trainable offset `beta`.
        scale: Whether to multiply by the trainable scale `gamma`.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Example:
        >>> LayerNorm(epsilon=0.0)(tf.constant([[1.0, 3.0]])).numpy().round(3)
        array([[-1.,  1.]], dtype=float32)
    """

    def __init__(self, epsilon: float = 1e-3, center: bool = True, scale: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.center = center
        self.scale = scale

    def build(self, input_shape: tf.TensorShape) -> None:
        """Creates `gamma` and `beta`. Each is None if it is disabled.

        Args:
            input_shape: The shape `(..., features)`.
        """
        self.gamma = self.add_weight("gamma", input_shape[-1:], "ones") if self.scale else None
        self.beta = self.add_weight("beta", input_shape[-1:], "zeros") if self.center else None

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Normalizes the last axis.

        Args:
            x: A tensor of shape `(..., features)`.

        Returns:
            A tensor with the shape of `x`, in the compute dtype.
        """
        x = tf.cast(x, self.compute_dtype)
        return layer_norm_op.inline(x, self.gamma, self.beta, epsilon=self.epsilon)
