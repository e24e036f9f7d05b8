"""Emits the native kernel of attention to a key-value cache.

XLA needs static shapes, so it would read the whole cache. The kernel reads only the filled positions.
"""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native.builtin import launch


def compute_attention(
    query: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor, offset: Tensor
) -> Tensor:
    """Returns the attention output, which has no gradient. The caller has checked `can_use_kernel`.

    Args:
        query: Of shape (batch, queries, heads, depth).
        keys: Of shape (batch, key heads, max length, depth).
        values: Of the same shape.
        key_mask: Of shape (batch, max length). It is 0 at padding.
        offset: A scalar. Query i attends to keys 0 to `offset` + i.
    """
    from fusetape.kernels.native.builtin.cached_attention_kernel import attend_to_keys  # imports Numba

    batch_size, key_head_count, max_length, _ = keys.shape
    # On average a query reads half of the keys and half of the values, and the reads limit its speed.
    flop_count = launch.FLOPS_PER_ELEMENT * query.shape.num_elements() * max_length
    tasks = launch.split_range(batch_size * key_head_count, launch.choose_task_count(flop_count))
    inputs = [query, keys, values, key_mask, tf.reshape(offset, [1])]
    (output,) = launch.emit_kernel(attend_to_keys, np.array(tasks), inputs, [tf.TensorSpec(query.shape)])
    return output
