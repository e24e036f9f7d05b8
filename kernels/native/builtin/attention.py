"""Emits the native attention kernel and its gradient, on tensors of shape (batch, length, heads, depth)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.batched_calls import call_batched
from fusetape.kernels.native.builtin import launch
from fusetape.kernels.native.builtin.dispatch import BuiltinOp

# A block's scores for a few hundred keys fit in the L2 cache.
_MAX_BLOCK_SIZE = 64
_BLOCK_SIZE_MULTIPLE = launch.VECTOR_LENGTH
# With fewer key heads than this in a batch, several tasks share the queries of a long sequence.
_MIN_PARALLEL_UNITS = 8
_MIN_BLOCKS_PER_PART = 4


class Dropout(NamedTuple):
    """Keeps the weight of key `k` if `mix_bits(k · GOLDEN_RATIO + offsets, keys) ≥ threshold`.

    Attributes:
        offsets: A uint32 tensor of shape (batch, heads, queries).
        keys: A uint32 tensor of that shape, or a scalar.
        threshold: A uint32 scalar.
        scale: The float32 factor of the kept weights.
    """

    offsets: Tensor
    keys: Tensor
    threshold: Tensor
    scale: Tensor | float


class Softmax(NamedTuple):
    """How the scores become weights.

    Attributes:
        scale: The factor of the scores.
        is_causal: Whether query i attends only to keys 0 to i.
        mask_mode: One of the modes in `attention_task.py`.
        masked_score: The large negative score of a masked key.
    """

    scale: float
    is_causal: bool
    mask_mode: int
    masked_score: float


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: Dropout | None,
    softmax: Softmax,
    reference: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Returns the attention output. The caller has checked `can_use_kernel`, and that the shapes agree.

    Args:
        query: Of shape (batch, queries, heads, depth).
        key: Of shape (batch, keys, key heads, depth).
        value: Of shape (batch, keys, key heads, value depth).
        mask: A boolean tensor of rank 4 that broadcasts to (batch, heads, queries, keys), or None.
        dropout: The dropout of the weights, or None.
        softmax: The static options.
        reference: Computes the same output from `query`, `key` and `value` with TensorFlow's ops.
    """
    streams = [None] * 4 if dropout is None else list(map(tf.convert_to_tensor, dropout))

    def emit_pass(mask: Tensor | None, *tensors: Tensor) -> list[Tensor]:
        shard_dropout = None if dropout is None else Dropout(*tensors[4:])
        return _emit_pass(mask, shard_dropout, softmax, *tensors[:4])

    def run_pass(upstream: Tensor | None, *operands: Tensor) -> list[Tensor]:
        return call_batched(emit_pass, [mask, upstream, *operands, *streams])

    op = BuiltinOp(
        forward=lambda *operands: (run_pass(None, *operands), None),
        backward=lambda upstream, _, *operands: run_pass(upstream[0], *operands),
        reference=lambda *operands: [reference(*operands)],
    )
    (output,) = op(query, key, value)
    return output


def _emit_pass(
    mask: Tensor | None,
    dropout: Dropout | None,
    softmax: Softmax,
    upstream: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> list[Tensor]:
    """Returns the output if `upstream` is None, and else the gradients of `query`, `key` and `value`."""
    from fusetape.kernels.native.builtin.attention_kernel import run_attention  # imports Numba

    batch_size, query_length, head_count, depth = query.shape
    _, key_length, key_head_count, value_depth = value.shape
    block_count = -(-query_length // _MAX_BLOCK_SIZE)
    block_size = _round_up(-(-query_length // block_count), _BLOCK_SIZE_MULTIPLE)
    unit_count = batch_size * key_head_count
    # The parts decide the order of a sum, so they depend on the shapes alone.
    part_count = max(1, min(_MIN_PARALLEL_UNITS // unit_count, block_count // _MIN_BLOCKS_PER_PART))
    is_backward = upstream is not None

    flop_count = 2 * batch_size * head_count * query_length * key_length * (depth + value_depth)
    ranges = launch.split_range(unit_count, launch.choose_task_count(flop_count))
    flags = (mask is not None, softmax.is_causal, dropout is not None, is_backward)
    options = (part_count, block_size, softmax.mask_mode, *flags)
    tasks = np.array([(*bounds, part, *options) for bounds in ranges for part in range(part_count)])

    padded_length = _round_up(query_length, block_size)
    dropout_scale = 1.0 if dropout is None else dropout.scale
    inputs = [
        query,
        key,
        value,
        query if upstream is None else upstream,
        _transpose_mask(mask, block_size, padded_length),
        _stack_streams(dropout, padded_length),
        tf.stack([float(softmax.scale), float(softmax.masked_score), dropout_scale]),
    ]
    shapes = [(*query.shape[:3], value_depth), (1, 1, 1, 1), (1, 1, 1, 1)]
    if is_backward:
        shapes = [query.shape, *((part_count * batch_size, *x.shape[1:]) for x in (key, value))]
    result, *partial_sums = launch.emit_kernel(run_attention, tasks, inputs, list(map(tf.TensorSpec, shapes)))
    if not is_backward:
        return [result]
    return [result, *(functools.reduce(tf.add, tf.split(x, part_count)) for x in partial_sums)]


def _transpose_mask(mask: Tensor | None, block_size: int, padded_length: int) -> Tensor:
    """Returns `mask` with the queries last: one block of them if it is the same for all, or else all."""
    if mask is None:
        return tf.ones((1, 1, 1, block_size), tf.bool)
    mask = tf.transpose(mask, [0, 1, 3, 2])
    if mask.shape[3] == 1:
        return tf.tile(mask, [1, 1, 1, block_size])
    return _pad_queries(mask, padded_length)


def _stack_streams(dropout: Dropout | None, padded_length: int) -> Tensor:
    if dropout is None:
        return tf.zeros((1, 1, 1, 1), tf.uint32)
    words = [tf.bitcast(x, tf.int32) for x in (dropout.offsets, dropout.keys, dropout.threshold)]
    streams = tf.stack([tf.broadcast_to(x, dropout.offsets.shape) for x in words], 2)
    return tf.bitcast(_pad_queries(streams, padded_length), tf.uint32)


def _pad_queries(x: Tensor, padded_length: int) -> Tensor:
    return tf.pad(x, [[0, 0], [0, 0], [0, 0], [0, padded_length - x.shape[3]]])


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
