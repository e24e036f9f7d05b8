"""The Sequential layer."""

from collections.abc import Sequence
from typing import Any

from fusetape.kernels.types import Nest, TrainingFlag
from fusetape.layers.core import calling
from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection.tracking import LayerLike


class Sequential(Layer):
    """Applies a list of layers in order.

    Args:
        layers: Any mix of fusetape layers, layers of Keras 3 or tf-keras, `tf.Module` objects and functions.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If `layers` is not a list of callables.

    Example:
        >>> import tensorflow as tf
        >>> from fusetape import layers
        >>> model = Sequential([layers.Dense(8), tf.nn.relu, layers.Dense(2)])
        >>> model(tf.ones((3, 4))).shape
        TensorShape([3, 2])
    """

    autocast = False
    passes_mask = False  # the layers propagate the mask, and one of them may consume it

    def __init__(self, layers: Sequence[Any] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers: list[Any] = []
        for layer in calling.validate_layers(layers, "layers"):
            self.add(layer)

    def add(self, layer: LayerLike) -> None:
        """Appends a layer.

        Args:
            layer: A layer, module or function.

        Raises:
            TypeError: If `layer` is not callable.
        """
        record = self._record
        if not self.layers and isinstance(layer, Layer) and record.input_spec is None:
            record.input_spec = layer._record.input_spec
        self.layers += calling.validate_layers([layer], "layers")
        self.built = False
        record.output_shape = None

    def call(self, x: Nest, training: TrainingFlag = False) -> Any:
        """Calls each layer on the output of the previous one.

        Args:
            x: The input of the first layer.
            training: The training flag for the layers.

        Returns:
            The output of the last layer.
        """
        for layer in self.layers:
            x = calling.call_layer(layer, x, training)
        return x
