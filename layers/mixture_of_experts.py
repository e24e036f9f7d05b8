"""The MixtureOfExperts layer: a Switch whose index comes from a trainable router."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.ops.gating import compute_gating
from fusetape.kernels.types import Shapes, TrainingFlag
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.layers.core import masks
from fusetape.layers.core.layer import Layer
from fusetape.layers.dense import validate_positive_integer
from fusetape.layers.introspection.tracking import Module
from fusetape.layers.switch import route_rows, validate_branches

DEFAULT_BALANCE = 0.1


class MixtureOfExperts(Layer):
    """A sparse mixture of experts: `Σ gate · expert(x)` over the `top_k` experts of each token.

    A token is a vector along the last axis. Its gates are `softmax(x · router_kernel + router_bias)`,
    normalized over the selected experts if `top_k` is more than 1. There is no capacity limit, so no token
    is dropped.

    Each call adds the load-balancing penalty `balance · mean(1 / load + log(load) − 1)` to `losses`.
    An expert's load is its token count divided by the mean count, excluding padding.

    Args:
        experts: Layers, modules or functions, with the same restrictions as the branches of a `Switch`.
            They receive the tokens as rows.
        top_k: The number of experts per token.
        balance: The weight of the load-balancing penalty. The default suits a loss of about 1.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If `top_k` is not an integer.
        ValueError: If `experts` is empty, `top_k` is not between 1 and `len(experts)`, or `balance` is
            negative.

    Example:
        >>> from fusetape import layers
        >>> mixture = MixtureOfExperts([layers.Dense(4) for _ in range(3)], top_k=2)
        >>> mixture(tf.ones((2, 5, 8))).shape
        TensorShape([2, 5, 4])
    """

    autocast = False

    def __init__(
        self, experts: Sequence[Any], top_k: int = 2, balance: float = DEFAULT_BALANCE, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.experts = validate_branches(experts, "experts")
        self.top_k, self.balance = validate_mixture_options(len(experts), top_k, balance)

    def build(self, input_shape: Shapes) -> None:
        """Creates `router_kernel` and `router_bias`.

        Args:
            input_shape: The shape `(batch, ..., features)`.

        Raises:
            ValueError: If the rank is less than 2, or `features` is unknown.
        """
        add_router_weights(self, input_shape)

    def call(self, x: tf.Tensor, training: TrainingFlag = False) -> tf.Tensor:
        """Routes each token to its experts, and combines their outputs.

        Args:
            x: A tensor of shape `(batch, ..., features)`.
            training: The training flag for the experts.

        Returns:
            A tensor with the leading axes of `x`, followed by the shape of an expert's output row.
        """
        return call_mixture(self, x, training)


def validate_mixture_options(expert_count: int, top_k: int, balance: float) -> tuple[int, float]:
    """Returns `top_k` as an int and `balance` as a float, if they are valid for `expert_count` experts."""
    top_k = validate_positive_integer(top_k, "top_k")
    if top_k > expert_count:
        raise ValueError(
            f"`top_k` must not exceed the number of experts. Received: top_k={top_k}, {expert_count} experts."
        )
    if not balance >= 0:  # rejects NaN too
        raise ValueError(f"`balance` must be at least 0. Received: {balance}.")
    return top_k, float(balance)


def add_router_weights(layer: Module, input_shape: Shapes, **options: bool) -> None:
    """Creates the router of a fusetape or Keras `MixtureOfExperts`. `options` are passed to `add_weight`."""
    if len(input_shape) < 2 or not isinstance(input_shape[-1], int):
        raise ValueError(
            f"{layer.name} takes one input of shape (batch, ..., features), with a static last axis. "
            f"Received: input_shape={input_shape}."
        )
    expert_count = len(layer.experts)
    layer.router_kernel = layer.add_weight(
        name="router_kernel", shape=(input_shape[-1], expert_count), initializer="glorot_uniform", **options
    )
    layer.router_bias = layer.add_weight(
        name="router_bias", shape=(expert_count,), initializer="zeros", **options
    )


def call_mixture(layer: Module, x: tf.Tensor, training: TrainingFlag) -> tf.Tensor:
    """Runs the forward pass of a layer that `add_router_weights` built."""
    token_rank = x.shape.rank - 1
    # The router uses full precision, because rounding would change the selected experts.
    router_dtype = get_accumulation_dtype(tf.as_dtype(layer.variable_dtype))
    kernel = tf.cast(layer.router_kernel, router_dtype)
    bias = tf.cast(layer.router_bias, router_dtype)
    token_mask = masks.get_mask(x)
    if token_mask is not None:
        token_mask = _expand_to_rank(tf.cast(token_mask, tf.bool), token_rank)
    scores = tf.cast(x, router_dtype) @ kernel + bias
    index, gates, imbalance = compute_gating(scores, layer.top_k, token_mask)
    if layer.balance:
        layer.add_loss(tf.cast(layer.balance * imbalance, layer.variable_dtype))
    repeated_tokens = tf.stack([x] * layer.top_k, -2)
    expert_outputs = route_rows(layer, layer.experts, repeated_tokens, index, training)
    gates = _expand_to_rank(gates, expert_outputs.shape.rank)
    output = tf.reduce_sum(tf.cast(expert_outputs, gates.dtype) * gates, token_rank)
    return masks.propagate_mask(x, tf.cast(output, expert_outputs.dtype))


def _expand_to_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    """Appends axes of size 1 to `tensor` until it has `rank` axes."""
    new_axes = [tf.newaxis] * (rank - tensor.shape.rank)
    return tensor[(..., *new_axes)]
