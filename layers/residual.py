"""The Residual layer."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.types import Nest, TrainingFlag
from fusetape.layers.columns import get_widest_float_dtype
from fusetape.layers.introspection.tracking import LayerLike
from fusetape.layers.sequential import Sequential


class Residual(Sequential):
    """A residual connection, `x + layers(x)`.

    Args:
        layers: A layer, module or function, or a list of them that is applied as in `Sequential`.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Example:
        >>> Residual(tf.square)(tf.constant([[3.0]])).numpy()
        array([[12.]], dtype=float32)
    """

    passes_mask = True

    def __init__(self, layers: LayerLike | Sequence[LayerLike], **kwargs: Any) -> None:
        if not isinstance(layers, Sequence):
            layers = [layers]
        super().__init__(layers, **kwargs)

    def call(self, x: Nest, training: TrainingFlag = False) -> tf.Tensor:
        """Adds the output of the layers to their input.

        Args:
            x: A tensor, or a structure of tensors whose first element is added.
            training: The training flag for the layers.

        Returns:
            The sum, in the wider of the two dtypes. A float32 input therefore keeps its precision across
            half-precision layers.

        Raises:
            ValueError: If the output of the layers does not have the shape of the input.
        """
        shortcut = tf.nest.flatten(x)[0]
        residual = super().call(x, training)
        if not shortcut.shape.is_compatible_with(residual.shape):
            raise ValueError(
                f"{self.name} adds the output of its layers to their input, so the shapes must match, but "
                f"the layers map {shortcut.shape} to {residual.shape}."
            )
        dtype = get_widest_float_dtype([residual.dtype, shortcut.dtype])
        return tf.cast(shortcut, dtype) + tf.cast(residual, dtype)
