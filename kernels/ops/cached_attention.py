"""Causal attention of new positions to the keys and values that are cached for earlier ones."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native.builtin import cached_attention as native
from fusetape.kernels.native.builtin.dispatch import can_use_kernel
from fusetape.kernels.ops.attention import attention_op
from fusetape.kernels.ops.attention_positions import add_causal_mask
from fusetape.kernels.ops.attention_validation import validate_operands
from fusetape.kernels.xla import private
from fusetape.kernels.xla.tracing import get_shape_list, is_in_xla


class KeyValueCache(NamedTuple):
    """The keys and values of the positions that an `Attention` layer has processed so far.

    `Attention.create_cache` returns an empty one. A call returns a new cache with the same shapes, so a cache
    can be a variable of a `tf.while_loop`, in which XLA updates it in place.

    Attributes:
        keys: The keys after any rotary embedding, of shape `(batch, key_heads, max_length, depth)`.
        values: The values, of the same shape.
        key_mask: A float32 tensor of shape `(batch, max_length)` that is 0 at padding, and 1 at other tokens.
        length: An int32 scalar, the number of cached positions. Later entries are ignored.
    """

    keys: Tensor
    values: Tensor
    key_mask: Tensor
    length: Tensor

    @property
    def max_length(self) -> int:
        """The number of positions that the cache can hold."""
        return int(self.keys.shape[2])


def create_empty_cache(shape: tuple[int, int, int, int], dtype: tf.DType | str) -> KeyValueCache:
    """Returns a cache of length 0, whose keys and values have this `shape` and `dtype`."""
    batch_size, _, max_length, _ = shape
    key_mask = tf.zeros([batch_size, max_length])
    return KeyValueCache(tf.zeros(shape, dtype), tf.zeros(shape, dtype), key_mask, tf.constant(0))


def append_to_cache(cache: KeyValueCache, key: Tensor, value: Tensor, mask: Tensor | None) -> KeyValueCache:
    """Returns `cache` with further positions, which must fit.

    Args:
        cache: The earlier positions.
        key: A tensor of shape `(batch, length, key_heads, depth)`.
        value: A tensor of the same shape.
        mask: A boolean tensor of shape `(batch, length)` that is False at padding, or None.
    """
    batch_size, length, _, _ = get_shape_list(key)
    key_mask = tf.ones([batch_size, length]) if mask is None else tf.cast(mask, tf.float32)
    return KeyValueCache(
        keys=_write_slice(cache.keys, tf.transpose(key, [0, 2, 1, 3]), 2, cache.length),
        values=_write_slice(cache.values, tf.transpose(value, [0, 2, 1, 3]), 2, cache.length),
        key_mask=_write_slice(cache.key_mask, key_mask, 1, cache.length),
        length=cache.length + length,
    )


def attend_to_cache(query: Tensor, cache: KeyValueCache, mask: Tensor | None) -> Tensor:
    """Computes causal attention for the last positions of `cache`.

    Args:
        query: A tensor of shape `(batch, length, heads, depth)`.
        cache: The keys and values, including those at the positions of `query`.
        mask: A boolean tensor that broadcasts to `(batch, heads, length, max_length)`, or None.
    """
    offset = cache.length - tf.shape(query)[1]
    if mask is None and can_use_kernel(query, *cache):
        return native.compute_attention(query, cache.keys, cache.values, cache.key_mask, offset)
    key = tf.transpose(cache.keys, [0, 2, 1, 3])
    value = tf.transpose(cache.values, [0, 2, 1, 3])
    validate_operands(query, key, value, mask)
    is_allowed = add_causal_mask(mask, query, key, offset) & (cache.key_mask[:, None, None, :] > 0)
    return attention_op.inline(query, key, value, is_allowed, None, is_causal=False, scale=None, rate=0.0)


def _write_slice(x: Tensor, update: Tensor, axis: int, start: Tensor) -> Tensor:
    """Returns `x` with `update` from index `start` of `axis`."""
    if is_in_xla():
        starts = start * tf.one_hot(axis, x.shape.rank, dtype=tf.int32)
        return private.dynamic_update_slice(x, update, starts)
    before, _, after = tf.split(x, [start, tf.shape(update)[axis], -1], axis)
    return tf.ensure_shape(tf.concat([before, update, after], axis), x.shape)
