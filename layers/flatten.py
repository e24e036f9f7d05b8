"""The Flatten layer."""

import tensorflow as tf

from fusetape.layers.core.layer import Layer


class Flatten(Layer):
    """Reshapes each example to a vector.

    Args:
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Example:
        >>> Flatten()(tf.ones((2, 3, 4))).shape
        TensorShape([2, 12])
    """

    autocast = False

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Flattens all axes after the batch axis.

        Args:
            x: A tensor of shape `(batch, ...)`.

        Returns:
            A tensor of shape `(batch, size)`.
        """
        size = x.shape[1:].num_elements()
        if size is None:
            return tf.reshape(x, [tf.shape(x)[0], -1])
        return tf.reshape(x, [-1, size])
