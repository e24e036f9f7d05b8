"""Packs many tensors into few of TensorFlow's collective ops, which are those of `tf.distribute`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.loops.sharding.layouts import PARTIAL, Layout, Sharded

# A ring all-reduce sends fewer bytes than an all-gather, but twice as many messages.
_MIN_ALL_REDUCE_SIZE = 2**17
_WIDE_DTYPES = (tf.float64, tf.int64, tf.uint64)
_INSTANCE_KINDS = (tf.int32, tf.int64, tf.float32)  # the first two are gathered, and the last is reduced


class Group(NamedTuple):
    """The devices that take part in each collective op, in the order in which TensorFlow gathers.

    Each must run the same collective ops in the same order, one at a time.
    """

    key: int
    size: int

    def all_gather(self, words: Tensor) -> Tensor:
        """Returns a matrix with each member's vector of int32 or int64 `words`."""
        gathered = tf.raw_ops.CollectiveGatherV2(input=words, **self._get_arguments(words))
        gathered.set_shape([self.size * words.shape[0]])
        return tf.reshape(gathered, [self.size, words.shape[0]])

    def all_reduce(self, vector: Tensor) -> Tensor:
        """Returns the sum of the members' float32 vectors."""
        arguments = self._get_arguments(vector)
        return tf.raw_ops.CollectiveReduceV2(input=vector, merge_op="Add", final_op="Id", **arguments)

    def _get_arguments(self, vector: Tensor) -> dict[str, object]:
        # TensorFlow fixes an instance's op, dtype and shape at its first use, and never frees an instance.
        instance_key = vector.shape[0] * len(_INSTANCE_KINDS) + _INSTANCE_KINDS.index(vector.dtype)
        return {
            "group_size": self.size,
            "group_key": self.key,
            "instance_key": instance_key % tf.int32.max,
            "ordering_token": [],
        }


def exchange_tensors(group: Group, tensors: Sequence[Tensor], layouts: Sequence[Layout]) -> list[Tensor]:
    """Returns the whole value of each of a replica's `tensors`, whose layouts are sharded or partial."""
    indices = range(len(tensors))
    reduced = [index for index in indices if layouts[index] is PARTIAL and tensors[index].dtype == tf.float32]
    results: dict[int, Tensor] = {}
    if sum(tensors[index].shape.num_elements() for index in reduced) >= _MIN_ALL_REDUCE_SIZE:
        results.update(
            zip(reduced, _reduce_packed(group, [tensors[index] for index in reduced]), strict=True)
        )
    for is_wide in (False, True):
        gathered = [i for i in indices if i not in results and (tensors[i].dtype in _WIDE_DTYPES) == is_wide]
        if gathered:
            stacks = _gather_packed(group, [_pad_shard(tensors[index], layouts[index]) for index in gathered])
            for index, stack in zip(gathered, stacks, strict=True):
                results[index] = _combine_parts(stack, layouts[index], tensors[index].dtype)
    return [results[index] for index in indices]


def _reduce_packed(group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    total = group.all_reduce(tf.concat([tf.reshape(x, [-1]) for x in tensors], 0))
    parts = tf.split(total, [x.shape.num_elements() for x in tensors])
    return [tf.reshape(part, x.shape) for part, x in zip(parts, tensors, strict=True)]


def _gather_packed(group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns each of `tensors` with a leading axis over the replicas, in a dtype of at least 32 bits."""
    tensors = [x if x.dtype.size >= 4 else tf.cast(x, _widen_dtype(x.dtype)) for x in tensors]
    word_dtype = tf.int64 if tensors[0].dtype in _WIDE_DTYPES else tf.int32
    words = group.all_gather(tf.concat([tf.reshape(tf.bitcast(x, word_dtype), [-1]) for x in tensors], 0))
    parts = tf.split(words, [x.shape.num_elements() for x in tensors], axis=1)
    pairs = zip(parts, tensors, strict=True)
    return [tf.reshape(tf.bitcast(part, x.dtype), [group.size, *x.shape]) for part, x in pairs]


def _widen_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype.is_floating else tf.int32


def _pad_shard(tensor: Tensor, layout: Layout) -> Tensor:
    """Pads a shard to the length of the longest, since all members must send one shape."""
    if not isinstance(layout, Sharded):
        return tensor
    padding = max(_get_lengths(layout)) - tensor.shape[layout.axis]
    if tensor.dtype.size < 4:
        tensor = tf.cast(tensor, _widen_dtype(tensor.dtype))
    return tf.pad(tensor, [[0, padding * (axis == layout.axis)] for axis in range(tensor.shape.rank)])


def _combine_parts(stack: Tensor, layout: Layout, dtype: tf.DType) -> Tensor:
    """Adds or concatenates the replicas' parts, in the same order on every replica."""
    parts = tf.unstack(stack)
    if not isinstance(layout, Sharded):
        return tf.cast(tf.add_n(parts), dtype)
    leading_axes = (slice(None),) * layout.axis
    shards = [
        part[(*leading_axes, slice(length))] for part, length in zip(parts, _get_lengths(layout), strict=True)
    ]
    return tf.cast(tf.concat(shards, layout.axis), dtype)


def _get_lengths(layout: Sharded) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(layout.bounds)]
