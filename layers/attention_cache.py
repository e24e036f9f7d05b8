"""Runs the core of an `Attention` layer on new positions, with a cache of the earlier ones."""

from typing import NamedTuple, Protocol

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.ops.attention_positions import PositionOffset, check_query
from fusetape.kernels.ops.cached_attention import KeyValueCache, append_to_cache, attend_to_cache
from fusetape.kernels.ops.rotary import rotate_from_offset
from fusetape.kernels.types import TrainingFlag


class AttentionOperands(NamedTuple):
    """The arguments of `Attention.call`, with the inputs projected to (batch, length, heads, depth)."""

    query: Tensor
    key: Tensor
    value: Tensor
    key_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    position_offset: PositionOffset | None = None
    training: TrainingFlag = False


class AttentionSettings(Protocol):
    """The attributes of an `Attention` layer that its core reads."""

    name: str
    dropout: float
    is_causal: bool
    rotary: bool
    max_wavelength: float


def attend_with_cache(
    layer: AttentionSettings, operands: AttentionOperands, cache: KeyValueCache
) -> tuple[Tensor, KeyValueCache]:
    """Returns the output of each head, and `cache` extended by the positions of `operands`."""
    obstacle = find_cache_obstacle(layer, operands)
    if obstacle is not None:
        raise ValueError(f"{layer.name} cannot use `cache`, because {obstacle}.")
    query, key, value, key_mask, attention_mask, position_offset, _ = operands
    if position_offset is not None:
        raise ValueError("Pass either `cache` or `position_offset`. With a cache, the offset is its length.")
    _validate_cache(cache, query, key)
    max_length = cache.max_length
    has_space = cache.length + tf.shape(query)[1] <= max_length
    message = f"The cache of {layer.name} is full. Create it with a `max_length` above {max_length}."
    query = check_query(query, has_space, message)
    if layer.rotary:
        query = rotate_from_offset(query, cache.length, layer.max_wavelength, max_length)
        key = rotate_from_offset(key, cache.length, layer.max_wavelength, max_length)
    cache = append_to_cache(cache, key, value, key_mask)
    return attend_to_cache(query, cache, attention_mask), cache


def find_cache_obstacle(layer: AttentionSettings, operands: AttentionOperands) -> str | None:
    """Returns a clause that says why a cache would change the output of this call, or None."""
    if not layer.is_causal:
        return "it has is_causal=False, so a new position changes the outputs of the earlier ones"
    if layer.dropout and (tf.is_tensor(operands.training) or operands.training):
        return "it applies dropout in training"
    return None


def _validate_cache(cache: KeyValueCache, query: Tensor, key: Tensor) -> None:
    if not isinstance(cache, KeyValueCache):
        raise TypeError(f"`cache` must be the result of `create_cache` or of a call. Received: {cache!r}.")
    batch_size, length, key_heads, depth = key.shape
    expected_shape = tf.TensorShape([batch_size, key_heads, None, depth])
    if cache.keys.dtype != key.dtype or not expected_shape.is_compatible_with(cache.keys.shape):
        raise ValueError(
            f"`cache` must have {key.dtype.name} keys of shape {expected_shape}, which is (batch, key_heads, "
            f"max_length, depth). Received: {cache.keys.dtype.name} keys of shape {cache.keys.shape}."
        )
    if not query.shape[1:2].is_compatible_with([length]):
        raise ValueError(
            f"With a `cache`, a context must have the length of `x`. Received: {length} and {query.shape[1]}."
        )
