"""The native kernel of scaled dot-product attention and of its gradient. `attention.py` emits it.

It processes one block of queries of one head at a time, and reads and writes the heads in place. A block's
scores are stored as (keys, queries), so that each vector lane holds one query and the softmax reduces across
rows. The backward pass computes them again. Both passes are one function, which Numba compiles once.
"""

from typing import NamedTuple

import numpy as np

from fusetape.kernels.native.builtin import attention_task as fields
from fusetape.kernels.native.builtin.launch import VECTOR_LENGTH
from fusetape.kernels.native.builtin.matmul import matmul
from fusetape.kernels.native.builtin.vector_code import (
    BYTE,
    UINT32,
    Array,
    Field,
    Value,
    Variable,
    broadcast,
    exp_nonpositive,
    iterate,
    iterate_vectors,
    load,
    mask_first_lanes,
    run_if,
    select,
    store,
    vector_function,
    view_matrix,
)
from fusetape.kernels.native.builtin.vectors import CACHE_LINE_SIZE, FLOAT_SIZE, get_address
from fusetape.kernels.native.intrinsics import allocate_memory, free_memory
from fusetape.kernels.xla.random_bits import FIRST_MULTIPLIER, GOLDEN_RATIO, SECOND_MULTIPLIER


class _Options(NamedTuple):
    """The values that are the same for all blocks. Strides are in bytes, and flags are 0 or 1."""

    scores: Field  # the address of a block's scores, which become its weights
    gradients: Field  # and that of their gradients
    stride: Field  # of both
    mask_stride: Field  # between two keys
    stream_stride: Field  # between the offsets, keys and thresholds of the dropout hash
    key_length: Field
    mask_mode: Field
    has_mask: Field
    is_causal: Field
    has_dropout: Field
    is_backward: Field
    scale: Field
    masked_score: Field
    dropout_scale: Field


class _Block(NamedTuple):
    """A range of the queries of one head."""

    start: Field
    size: Field
    mask: Field  # the address for the first query and key
    streams: Field  # the address for the first query


def run_attention(
    task: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    upstream: np.ndarray,
    mask: np.ndarray,
    streams: np.ndarray,
    factors: np.ndarray,
    result: np.ndarray,
    key_gradient: np.ndarray,
    value_gradient: np.ndarray,
) -> None:
    """Computes the output or the gradients for a range of key heads.

    Args:
        task: The fields in `attention_task.py`.
        query: Of shape (batch, queries, heads, depth).
        key: Of shape (batch, keys, key heads, depth).
        value: Of shape (batch, keys, key heads, value depth).
        upstream: The gradient of the output. The forward pass does not read it.
        mask: Broadcasts to (batch, heads, keys, queries). Its last axis has one block, or all of them.
        streams: Of shape (batch, heads, 3, queries): the offset, key and threshold of the dropout hash.
        factors: The scale of the scores, the masked score, and the scale of the weights that dropout keeps.
        result: The output, or in the backward pass the gradient of `query`.
        key_gradient: Of shape (parts · batch, keys, key heads, depth). Only the backward pass writes it.
        value_gradient: The same for `value`.
    """
    batch_size, query_length, head_count, _ = query.shape
    _, key_length, key_head_count, _ = key.shape
    group_size = head_count // key_head_count
    block_size = task[fields.BLOCK_SIZE]
    is_backward = task[fields.IS_BACKWARD]
    # With an odd number of cache lines per row, a column of vectors uses all sets of the L1 cache.
    stride = (block_size // VECTOR_LENGTH | 1) * CACHE_LINE_SIZE
    memory = allocate_memory(2 * key_length * stride + CACHE_LINE_SIZE)
    if not memory:
        raise MemoryError
    scores = (memory + CACHE_LINE_SIZE) & -CACHE_LINE_SIZE
    options = _Options(
        scores,
        scores + key_length * stride,
        stride,
        mask.strides[2] * (mask.shape[2] > 1),
        streams.strides[2],
        key_length,
        task[fields.MASK_MODE],
        task[fields.HAS_MASK],
        task[fields.IS_CAUSAL],
        task[fields.HAS_DROPOUT],
        is_backward,
        factors[0],
        factors[1],
        factors[2],
    )

    for index in range(task[fields.START], task[fields.STOP]):
        batch = index // key_head_count
        key_head = index - batch * key_head_count
        part_batch = task[fields.PART] * batch_size + batch
        # A weight of zero times an element that is not finite is NaN, so such a key cannot be skipped.
        min_stop = 1
        if options.has_mask or options.is_causal:
            min_stop = _find_nonfinite_stop(_view_head(key, batch, 0, key_length, key_head), min_stop)
            min_stop = _find_nonfinite_stop(_view_head(value, batch, 0, key_length, key_head), min_stop)
        if is_backward:
            _fill_zeros(_view_head(key_gradient, part_batch, 0, key_length, key_head))
            _fill_zeros(_view_head(value_gradient, part_batch, 0, key_length, key_head))

        for head in range(key_head * group_size, (key_head + 1) * group_size):
            start = task[fields.PART] * block_size
            while start < query_length:
                size = min(block_size, query_length - start)
                head_mask = _get_head_address(mask, batch, head) + start % mask.shape[3]
                head_streams = _get_head_address(streams, batch, head) + start * streams.itemsize
                block = _Block(start, size, head_mask, head_streams)
                stop = max(min_stop, _find_key_stop(options, block))
                queries = _view_head(query, batch, start, size, head)
                keys = _view_head(key, batch, 0, stop, key_head)
                values = _view_head(value, batch, 0, stop, key_head)
                results = _view_head(result, batch, start, size, head)
                weights = view_matrix(scores, stop, size, stride)
                matmul(keys, queries.T, weights, False)
                if is_backward:
                    upstream_rows = _view_head(upstream, batch, start, size, head)
                    gradients = view_matrix(options.gradients, stop, size, stride)
                    matmul(values, upstream_rows.T, gradients, False)
                    _apply_softmax(options, block, stop)
                    value_sums = _view_head(value_gradient, part_batch, 0, stop, key_head)
                    matmul(weights, upstream_rows, value_sums, True)
                    key_sums = _view_head(key_gradient, part_batch, 0, stop, key_head)
                    matmul(gradients, queries, key_sums, True)
                    matmul(gradients.T, keys, results, False)
                else:
                    _apply_softmax(options, block, stop)
                    matmul(weights.T, values, results, False)
                start += task[fields.PART_COUNT] * block_size
    free_memory(memory)


def _view_head(x: np.ndarray, batch: int, start: int, row_count: int, head: int) -> np.ndarray:
    """Returns `x[batch, start : start + row_count, head]`, which Numba would take longer to compile."""
    address = get_address(x) + batch * x.strides[0] + start * x.strides[1] + head * x.strides[2]
    return view_matrix(address, row_count, x.shape[3], x.strides[1])


@vector_function
def _get_head_address(x: Array, batch: Value, head: Value) -> Value:
    """Returns the address of `x[batch, head]`, with both axes broadcast."""
    batch_offset = select(x.shape[0] > 1, batch * x.strides[0], 0)
    return x.address + batch_offset + select(x.shape[1] > 1, head * x.strides[1], 0)


@vector_function
def _fill_zeros(matrix: Array) -> None:
    for row in iterate(0, matrix.shape[0]):
        for offset, mask in iterate_vectors(matrix.shape[1]):
            store(matrix.get_row_address(row) + offset, broadcast(0), mask)


@vector_function
def _find_nonfinite_stop(matrix: Array, min_stop: Value) -> Value:
    """Returns the number of rows up to the last one with an infinity or NaN, and at least `min_stop`."""
    stop = Variable(min_stop)
    for row in iterate(min_stop, matrix.shape[0]):
        for offset, mask in iterate_vectors(matrix.shape[1]):
            is_finite = abs(load(matrix.get_row_address(row) + offset, mask)) < np.inf
            stop.value = select((~is_finite).has_true_lane(), row + 1, stop.value)
    return stop.value


@vector_function
def _find_key_stop(options: _Options, block: _Block) -> Value:
    """Returns the number of keys up to the last one to which any query of `block` gives a weight."""
    causal_stop = block.start + block.size
    has_future_keys = (options.is_causal > 0) & (causal_stop < options.key_length)
    limit = select(has_future_keys, causal_stop, options.key_length)
    stop = Variable(limit)
    with run_if(options.has_mask > 0):
        stop.value = limit * 0
        for column in iterate(0, block.size, VECTOR_LENGTH):
            is_query = mask_first_lanes(block.size - column)
            lacks_key = Variable(is_query)
            for row in iterate(0, limit):
                is_allowed = _load_mask(options, block, row, column) & is_query
                lacks_key.value &= ~is_allowed
                stop.value = select(is_allowed.has_true_lane() & (row >= stop.value), row + 1, stop.value)
            needs_all_keys = lacks_key.value.has_true_lane() & ~options.mask_mode.equals(fields.ZERO_WEIGHTS)
            stop.value = select(needs_all_keys, options.key_length, stop.value)
    return stop.value


def _load_mask(options: _Options, block: _Block, row: Value, column: Value) -> Value:
    """Returns which queries of the vector at `column` may attend to the key `row`."""
    is_future = mask_first_lanes((row - block.start - column) * options.is_causal)
    return (load(block.mask + row * options.mask_stride + column, element_type=BYTE) > 0) & ~is_future


@vector_function
def _apply_softmax(options: _Options, block: _Block, key_count: Value) -> None:
    """Turns the scores into weights after dropout, and their gradients into those of the scores.

    The lanes after the block's last query hold arbitrary values, which no matmul reads.
    """
    for column in iterate(0, block.size, VECTOR_LENGTH):
        maximum = _mask_scores(options, block, column, key_count)
        total, weighted_gradient = _exponentiate_scores(options, block, column, key_count, maximum)
        is_masked = maximum.equals(options.masked_score)  # for a query whose keys all are
        has_zero_weights = is_masked & options.mask_mode.equals(fields.ZERO_WEIGHTS)
        normalizer = select(has_zero_weights, broadcast(0), broadcast(1) / total)
        kept_normalizer = normalizer * options.dropout_scale
        mean_gradient = weighted_gradient * kept_normalizer * normalizer
        scale = select(~is_masked | ~options.mask_mode.equals(fields.REPLACE_SCORES), options.scale, 0)
        for row in iterate(0, key_count):
            offset = row * options.stride + column * FLOAT_SIZE
            numerator = load(options.scores + offset)
            weight = select(numerator < 0, broadcast(0), numerator) * kept_normalizer
            store(options.scores + offset, weight)
            with run_if(options.is_backward > 0):
                gradient = weight * load(options.gradients + offset) - abs(numerator) * mean_gradient
                store(options.gradients + offset, gradient * scale)


def _mask_scores(options: _Options, block: _Block, column: Value, key_count: Value) -> Value:
    """Scales and masks the scores, and returns their maximum. It ignores NaN, which the sum propagates."""
    maximum = Variable(broadcast(-np.inf))
    is_additive = options.mask_mode.equals(fields.ADD_TO_SCORES)
    for row in iterate(0, key_count):
        address = options.scores + row * options.stride + column * FLOAT_SIZE
        score = Variable(load(address) * options.scale)
        with run_if((options.has_mask > 0) | ((options.is_causal > 0) & (row > block.start + column))):
            masked_score = select(is_additive, score.value + options.masked_score, options.masked_score)
            score.value = select(_load_mask(options, block, row, column), score.value, masked_score)
        store(address, score.value)
        maximum.value = select(score.value > maximum.value, score.value, maximum.value)
    return maximum.value


def _exponentiate_scores(
    options: _Options, block: _Block, column: Value, key_count: Value, maximum: Value
) -> tuple[Value, Value]:
    """Replaces the scores with the softmax's numerators, and negates those that dropout removes.

    Returns:
        The sum of all numerators and, in the backward pass, that of the kept ones times their gradients.
    """
    total = Variable(broadcast(0))
    weighted_gradient = Variable(broadcast(0))
    for row in iterate(0, key_count):
        offset = row * options.stride + column * FLOAT_SIZE
        numerator = Variable(exp_nonpositive(load(options.scores + offset) - maximum))
        total.value += numerator.value
        with run_if(options.has_dropout > 0):
            is_dropped = _compute_dropout_mask(options, block, row, column)
            numerator.value = select(is_dropped, -numerator.value, numerator.value)
        store(options.scores + offset, numerator.value)
        with run_if(options.is_backward > 0):
            kept_numerator = select(numerator.value < 0, broadcast(0), numerator.value)
            weighted_gradient.value += kept_numerator * load(options.gradients + offset)
    return total.value, weighted_gradient.value


def _compute_dropout_mask(options: _Options, block: _Block, row: Value, column: Value) -> Value:
    """Returns the lanes to drop, by the hash of `random_bits.generate_bit_streams`."""
    address = block.streams + column * FLOAT_SIZE
    offsets, keys, threshold = (
        load(address + options.stream_stride * index, element_type=UINT32) for index in range(3)
    )
    bits = offsets + row.to_uint32() * GOLDEN_RATIO
    bits = ((bits ^ (bits >> 16)) * FIRST_MULTIPLIER) ^ keys
    return (bits ^ (bits >> 15)) * SECOND_MULTIPLIER < threshold
