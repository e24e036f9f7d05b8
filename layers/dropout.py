"""The Dropout layer."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.ops.dropout import convert_rate_to_tensor, dropout_op, is_constant_zero, validate_rate
from fusetape.kernels.types import TrainingFlag
from fusetape.layers.core.layer import Layer
from fusetape.layers.core.randomness import SeedStream, get_call_seed


class Dropout(Layer):
    """During training, sets each element to zero with probability `rate` and scales up the others.

    The remaining elements are multiplied by `1 / (1 − rate)`. Each call samples a new mask.

    Args:
        rate: The probability of dropping an element, from 0 to 1.
        noise_shape: The shape of the mask, which is broadcast to the input. A None entry stands for the
            size of that axis in the input.
        seed: The seed of the masks. In a `Loop` or `Trainer`, it is combined with the loop's seed.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        ValueError: If `rate` is outside [0, 1].

    Example:
        >>> y = Dropout(0.5, seed=0)(tf.ones((1, 100)), training=True)
        >>> sorted(set(y[0].numpy().tolist()))
        [0.0, 2.0]
    """

    autocast = False

    def __init__(
        self,
        rate: float,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.rate = validate_rate(rate)
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed = seed
        self._stream = SeedStream(seed)

    def call(self, x: tf.Tensor, training: TrainingFlag = False) -> tf.Tensor:
        """Applies dropout if `training` is true.

        Args:
            x: A tensor. If it is not a float tensor, it is cast to the compute dtype.
            training: A Python bool or a scalar boolean tensor.

        Returns:
            A tensor with the shape of `x`.
        """
        if not x.dtype.is_floating:
            x = tf.cast(x, self.compute_dtype)
        if not (tf.is_tensor(training) or training):
            return x
        # Consume a seed even at a rate of 0, so that the masks of later layers do not depend on the rate.
        seed = get_call_seed(self._stream, self.seed)
        if is_constant_zero(self.rate):
            return x
        y = dropout_op.inline(x, seed, convert_rate_to_tensor(self.rate), noise_shape=self.noise_shape)
        if tf.is_tensor(training):
            return tf.where(training, y, x)
        return y
