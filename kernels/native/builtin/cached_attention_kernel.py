"""The native kernel of attention to a key-value cache. `cached_attention.py` emits it.

It processes one query of one head at a time, and reads that head's keys and values in memory order.
"""

import numpy as np

from fusetape.kernels.native.builtin.launch import VECTOR_LENGTH
from fusetape.kernels.native.builtin.streaming_matmul_kernel import (
    BLOCK_SIZE,
    get_block_addresses,
    multiply_in_order,
)
from fusetape.kernels.native.builtin.vector_code import (
    Value,
    Variable,
    broadcast,
    exp_nonpositive,
    iterate,
    iterate_vectors,
    load,
    select,
    store,
    vector_function,
)
from fusetape.kernels.native.builtin.vectors import FLOAT_SIZE, get_address, get_floats
from fusetape.kernels.native.intrinsics import allocate_memory, free_memory

_MASKED_SCORE = np.finfo(np.float32).min


def attend_to_keys(
    task: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    key_mask: np.ndarray,
    offset: np.ndarray,
    output: np.ndarray,
) -> None:
    """Computes the output for a range of key heads.

    Args:
        task: The range of flat indices into (batch, key heads).
        query: Of shape (batch, queries, heads, depth).
        keys: Of shape (batch, key heads, max length, depth).
        values: Of the same shape.
        key_mask: Of shape (batch, max length). It is 0 at padding.
        offset: A vector with the position of the first query.
        output: Of the shape of `query`.
    """
    _, query_length, head_count, depth = query.shape
    _, key_head_count, max_length, _ = keys.shape
    group_size = head_count // key_head_count
    scale = np.float32(1 / np.sqrt(depth))
    scores = allocate_memory((max_length + BLOCK_SIZE + VECTOR_LENGTH) * FLOAT_SIZE)
    if not scores:
        raise MemoryError
    for index in range(task[0], task[1]):
        batch = index // key_head_count
        first_head = (index - batch * key_head_count) * group_size
        head_offset = index * max_length * depth * FLOAT_SIZE
        mask = get_address(key_mask) + batch * max_length * FLOAT_SIZE
        for row in range(query_length):
            # XLA runs the kernel even after the check of the cache's length has failed.
            key_count = max(1, min(max_length, offset[0] + row + 1))
            for head in range(first_head, first_head + group_size):
                row_offset = ((batch * query_length + row) * head_count + head) * depth * FLOAT_SIZE
                query_row = get_address(query) + row_offset
                _compute_scores(query_row, get_address(keys) + head_offset, key_count, depth, scores)
                _apply_softmax(scores, mask, key_count, scale, _find_maximum(scores, mask, key_count))
                output_row = get_address(output) + row_offset
                multiply_in_order(
                    scores, 0, get_address(values) + head_offset, output_row, (1, key_count, depth)
                )
    free_memory(scores)


@vector_function
def _compute_scores(query: Value, keys: Value, key_count: Value, depth: Value, scores: Value) -> None:
    """Writes the dot products. It may overwrite a block and a vector of floats after them."""
    for start in iterate(0, key_count, BLOCK_SIZE):
        rows = get_block_addresses(keys, start, key_count, depth)
        sums = [Variable(broadcast(0)) for _ in rows]
        for offset, mask in iterate_vectors(depth):
            features = load(query + offset, mask)
            for total, row in zip(sums, rows, strict=True):
                total.value += features * load(row + offset, mask)
        for index, total in enumerate(sums):  # each store replaces all but the first lane of the previous one
            store(scores + (start + index) * FLOAT_SIZE, broadcast(total.value.sum_lanes()))


def _find_maximum(scores: int, key_mask: int, key_count: int) -> np.float32:
    """Returns the highest score that is not masked. It ignores NaN, which the sum propagates."""
    maximum = _MASKED_SCORE
    for index in range(key_count):
        if get_floats(scores)[index] > maximum and get_floats(key_mask)[index] > 0:
            maximum = get_floats(scores)[index]
    return maximum


@vector_function
def _apply_softmax(scores: Value, key_mask: Value, key_count: Value, scale: Value, maximum: Value) -> None:
    """Replaces the scores with weights, which are zero if all keys are masked."""
    sums = Variable(broadcast(0))
    for offset, mask in iterate_vectors(key_count):
        numerators = exp_nonpositive((load(scores + offset, mask) - maximum) * scale)
        numerators = select(load(key_mask + offset, mask) > 0, numerators, 0)
        store(scores + offset, numerators)
        sums.value += numerators
    total = broadcast(sums.value.sum_lanes())
    normalizer = select(total.equals(0), broadcast(0), broadcast(1) / total)
    for offset, _ in iterate_vectors(key_count):
        store(scores + offset, load(scores + offset) * normalizer)
