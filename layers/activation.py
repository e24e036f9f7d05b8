"""The Activation layer."""

from typing import Any

import tensorflow as tf

from fusetape.kernels.activations.registry import ActivationLike, get_activation
from fusetape.kernels.ops.dense import apply_activation
from fusetape.layers.core.layer import Layer


class Activation(Layer):
    """Applies an activation function. XLA fuses it with a preceding `Dense` layer.

    Args:
        activation: A name, a callable, or None for the identity. See `kernels.get_activation`.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        ValueError: If `activation` is an unknown name.

    Example:
        >>> Activation("relu")(tf.constant([[-1.0, 2.0]])).numpy()
        array([[0., 2.]], dtype=float32)
    """

    autocast = False

    def __init__(self, activation: ActivationLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = get_activation(activation)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Applies the activation.

        Args:
            x: A tensor. If it is not a float tensor, it is cast to the compute dtype.

        Returns:
            `activation(x)`.
        """
        if not x.dtype.is_floating:
            x = tf.cast(x, self.compute_dtype)
        return apply_activation(x, self.activation)
