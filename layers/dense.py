"""The Dense and GatedDense layers."""

import numbers
from typing import Any

import tensorflow as tf

from fusetape.kernels.activations.registry import ActivationLike, get_activation
from fusetape.kernels.ops.dense import dense_op, gated_dense_op
from fusetape.kernels.types import Shapes
from fusetape.layers.core import keras_objects
from fusetape.layers.core.keras_objects import Identifier
from fusetape.layers.core.layer import Layer
from fusetape.layers.core.randomness import seed_initializer
from fusetape.layers.introspection.tracking import Module

_WEIGHT_OPTIONS = frozenset(
    {"kernel_regularizer", "bias_regularizer", "kernel_constraint", "bias_constraint"}
)


class _Affine(Layer):
    """The base of `Dense` and `GatedDense`, which holds the arguments of Keras's `Dense`."""

    def __init__(
        self,
        units: int,
        activation: ActivationLike = None,
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        activity_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.units = validate_positive_integer(units)
        self.activation = get_activation(activation)
        self.use_bias = use_bias
        self.kernel_initializer = keras_objects.resolve_identifier("initializer", kernel_initializer)
        self.bias_initializer = keras_objects.resolve_identifier("initializer", bias_initializer)
        self.kernel_regularizer = kernel_regularizer
        self.bias_regularizer = bias_regularizer
        self.kernel_constraint = kernel_constraint
        self.bias_constraint = bias_constraint

    def __setattr__(self, name: str, value: Identifier) -> None:
        # A new regularizer or constraint applies to existing weights too, as it would after save and load.
        if name in _WEIGHT_OPTIONS:
            weight_name, option = name.split("_")
            value = keras_objects.resolve_identifier(option, value)
            for weight in self._added_weights:
                if weight.path.endswith(weight_name):
                    self._set_weight_option(weight, option, value)
        super().__setattr__(name, value)

    def _set_weight_option(self, weight: tf.Variable, option: str, value: Any) -> None:
        """Replaces the "constraint" or the "regularizer" of `weight`."""
        if option == "constraint":
            weight._constraint = value
            return
        regularized = [pair for pair in self._record.regularized if pair[0] is not weight]
        if value is not None:
            regularized.append((weight, value))
        self._record.regularized = regularized


class Dense(_Affine):
    """A fully connected layer, `activation(x · kernel + bias)`, with the arguments of Keras's `Dense`.

    An initializer, regularizer or constraint is a Keras object, its name, or a callable.

    Args:
        units: The size of the output's last axis.
        activation: A name, a callable, or None for no activation. See `kernels.get_activation`.
        use_bias: Whether the layer has a bias.
        kernel_initializer: The initializer of the kernel.
        bias_initializer: The initializer of the bias.
        kernel_regularizer: A penalty on the kernel, which is added to `losses`.
        bias_regularizer: A penalty on the bias, which is added to `losses`.
        activity_regularizer: A penalty on the output, which is divided by the batch size.
        kernel_constraint: A projection that the optimizer applies to the kernel after each update.
        bias_constraint: A projection that the optimizer applies to the bias after each update.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If `units` is not an integer.
        ValueError: If `units` is less than 1, or `activation` is an unknown name.

    Example:
        >>> layer = Dense(2, "relu", kernel_initializer="ones")
        >>> layer(tf.constant([[1.0, 2.0]])).numpy()
        array([[3., 3.]], dtype=float32)
    """

    def build(self, input_shape: Shapes) -> None:
        """Creates `kernel`, of shape `(input_size, units)`, and `bias`, which is None without `use_bias`.

        Args:
            input_shape: The shape `(batch, ..., input_size)`.

        Raises:
            ValueError: If the rank is less than 2, or `input_size` is unknown.
        """
        self.kernel, self.bias = add_kernel_and_bias(self, input_shape)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Applies the layer to the last axis.

        Args:
            x: A tensor of shape `(batch, ..., input_size)`.

        Returns:
            A tensor of shape `(batch, ..., units)`, in the compute dtype.
        """
        x = tf.cast(x, self.compute_dtype)
        return dense_op.inline(x, self.kernel, self.bias, activation=self.activation)


class GatedDense(_Affine):
    """A gated linear unit, which is SwiGLU by default.

    It computes `activation(x · gate_kernel + gate_bias) * (x · value_kernel + value_bias)`.

    Args:
        units: The size of the output's last axis.
        activation: The activation of the gate. "silu" selects SwiGLU, "gelu" GEGLU, "relu" ReGLU,
            "sigmoid" GLU, and None the bilinear unit.
        *args: The further arguments of `Dense`, which apply to both the gate and the value.
        **kwargs: The further arguments of `Dense`, by name.

    Raises:
        TypeError: If `units` is not an integer.
        ValueError: If `units` is less than 1, or `activation` is an unknown name.

    Example:
        >>> layer = GatedDense(1, "relu", kernel_initializer="ones")
        >>> layer(tf.constant([[1.0, 2.0]])).numpy()
        array([[9.]], dtype=float32)
    """

    def __init__(self, units: int, activation: ActivationLike = "silu", *args: Any, **kwargs: Any) -> None:
        super().__init__(units, activation, *args, **kwargs)

    def build(self, input_shape: Shapes) -> None:
        """Creates `gate_kernel`, `gate_bias`, `value_kernel` and `value_bias`, in that order.

        Args:
            input_shape: The shape `(batch, ..., input_size)`.

        Raises:
            ValueError: If the rank is less than 2, or `input_size` is unknown.
        """
        add_gated_weights(self, input_shape)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Applies the layer to the last axis.

        Args:
            x: A tensor of shape `(batch, ..., input_size)`.

        Returns:
            A tensor of shape `(batch, ..., units)`, in the compute dtype.
        """
        return call_gated_dense(self, x, self.activation)


def validate_positive_integer(value: int, name: str = "units") -> int:
    """Returns `value` as an int if it is an integer of at least 1. `name` is the argument's name."""
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer. Received: {value!r}.")
    if int(value) < 1:
        raise ValueError(f"`{name}` must be at least 1. Received: {value}.")
    return int(value)


def add_kernel_and_bias(layer: Module, input_shape: Shapes, prefix: str = "") -> tuple[Any, Any]:
    """Creates a kernel, and a bias or None, in a fusetape or Keras layer with the attributes of `Dense`."""
    if not len(input_shape) or not isinstance(input_shape[-1], int):
        raise ValueError(
            f"{layer.name} takes one input whose last axis has a static size. "
            f"Received: input_shape={input_shape}."
        )
    if len(input_shape) == 1:
        raise ValueError(
            f"{layer.name} takes an input of shape (batch, ..., features), not a vector of shape "
            f"{input_shape}. For a single feature, pass x[:, None]."
        )
    # An unseeded Keras initializer returns the same values on each call, so a gate would equal its value.
    kernel = layer.add_weight(
        name=f"{prefix}kernel",
        shape=(input_shape[-1], layer.units),
        initializer=seed_initializer(layer.kernel_initializer),
        regularizer=layer.kernel_regularizer,
        constraint=layer.kernel_constraint,
    )
    if not layer.use_bias:
        return kernel, None
    bias = layer.add_weight(
        name=f"{prefix}bias",
        shape=(layer.units,),
        initializer=seed_initializer(layer.bias_initializer),
        regularizer=layer.bias_regularizer,
        constraint=layer.bias_constraint,
    )
    return kernel, bias


def add_gated_weights(layer: Module, input_shape: Shapes) -> None:
    """Creates the gate and value weights of a fusetape or Keras `GatedDense`."""
    layer.gate_kernel, layer.gate_bias = add_kernel_and_bias(layer, input_shape, "gate_")
    layer.value_kernel, layer.value_bias = add_kernel_and_bias(layer, input_shape, "value_")


def call_gated_dense(layer: Module, x: tf.Tensor, activation: ActivationLike) -> tf.Tensor:
    """Runs the forward pass of a layer that `add_gated_weights` built."""
    x = tf.cast(x, layer.compute_dtype)
    return gated_dense_op.inline(
        x, layer.gate_kernel, layer.value_kernel, layer.gate_bias, layer.value_bias, activation=activation
    )
