"""Scaled dot-product attention, computed for one block of queries at a time.

The public function takes tensors of shape (batch, length, heads, depth). Internally they are transposed to
(batch, heads, length, depth), so that each head is one matrix.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native.builtin import attention as native
from fusetape.kernels.native.builtin.attention_task import ZERO_WEIGHTS
from fusetape.kernels.native.builtin.dispatch import can_use_kernel
from fusetape.kernels.op_arguments import convert_inputs
from fusetape.kernels.ops import attention_positions as alignment
from fusetape.kernels.ops.attention_validation import validate_operands
from fusetape.kernels.ops.dropout import (
    apply_dropout,
    compute_threshold_and_scale,
    convert_rate_to_tensor,
    validate_rate,
)
from fusetape.kernels.ops.native_dispatch import FusedOpWithKernel
from fusetape.kernels.runtime_checks import skip_checks
from fusetape.kernels.types import TensorLike
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.kernels.xla.random_bits import generate_bit_streams, generate_random_bits
from fusetape.kernels.xla.tracing import disable_autograph, get_shape_list

_QUERY_BLOCK_SIZE = 128
# With more scores per head than this, the backward pass recomputes them instead of storing them.
_MAX_STORED_SCORES = 2**19
# Causal attention splits the queries into stages. Each stage skips the keys after its last query.
_MAX_CAUSAL_STAGES = 4


@disable_autograph
def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    mask: TensorLike | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: TensorLike | None = None,
    position_offset: alignment.PositionOffset | None = None,
) -> Tensor:
    """Computes scaled dot-product attention, `softmax(scale · query · keyᵀ) · value`.

    Long sequences are processed in blocks of queries, so memory is linear in the sequence length.
    bfloat16 and float16 inputs are accumulated in float32.

    Args:
        query: A float tensor of shape `(batch, query_length, heads, depth)`.
        key: A tensor of shape `(batch, key_length, key_heads, depth)`. If `key_heads` is less than
            `heads`, each key head serves a group of consecutive query heads (grouped-query attention).
        value: A tensor of shape `(batch, key_length, key_heads, value_depth)`.
        mask: A boolean tensor that is True where a query may attend to a key, and that broadcasts to
            `(batch, heads, query_length, key_length)`. For padding, pass `key_mask[:, None, None, :]`.
        is_causal: Whether query i attends only to keys 0 to `position_offset` + i.
        scale: The factor applied to the scores. Defaults to `1 / √depth`.
        dropout: The dropout rate of the attention weights.
        seed: The dropout seed, as in `kernels.dropout`. Required if `dropout` is not 0.
        position_offset: For `is_causal`, the position of the first query among the keys, as an integer or a
            scalar tensor. It is required if `query_length` differs from `key_length`, and otherwise 0.

    Returns:
        A tensor of shape `(batch, query_length, heads, value_depth)`, with the dtype of `query`. It is zero
        for a query whose keys are all masked.

    Raises:
        ValueError: If the shapes are incompatible, `dropout` is outside [0, 1], or a required `seed` or
            `position_offset` is missing.
        TypeError: If `query`, `key` and `value` do not share a float dtype, or `mask` is not boolean.

    Example:
        >>> ones = tf.ones((1, 2, 1, 1))
        >>> values = tf.reshape([2.0, 4.0], (1, 2, 1, 1))
        >>> attention(ones, ones, values, is_causal=True).numpy().ravel()
        array([2., 3.], dtype=float32)
    """
    rate = validate_rate(dropout)
    if rate and seed is None:
        raise ValueError(f"`seed` is required with dropout={dropout}. Pass, for example, seed=[layer, step].")
    offset = None if position_offset is None else alignment.validate_position_offset(position_offset)
    if is_causal:
        query, key, value, mask = convert_inputs([query, key, value, mask])
        validate_operands(query, key, value, mask)
        if offset is None:
            alignment.validate_static_lengths(query, key)
            query = alignment.check_equal_lengths(query, key)
        elif not alignment.is_zero_offset(offset):
            mask = alignment.add_causal_mask(mask, query, key, offset)
            is_causal = False
    return attention_op(query, key, value, mask, seed, is_causal=is_causal, scale=scale, rate=rate)


class _Options(NamedTuple):
    """The static arguments of `attention_op`."""

    is_causal: bool
    scale: float | None
    rate: float


class _QueryBlock(NamedTuple):
    """The per-query inputs of a range of queries. Axis 2 of each tensor is the query axis.

    Attributes:
        query: The queries, already multiplied by the scale.
        position: The index of each query in the sequence.
        mask: The attention mask, or None.
        dropout_state: The initial state of each query's random bit stream, or None without dropout.
        upstream: The gradient of the output, or None in the forward pass.
    """

    query: Tensor
    position: Tensor
    mask: Tensor
    dropout_state: Tensor
    upstream: Tensor

    def select_queries(self, select: Callable[[Tensor], Tensor]) -> "_QueryBlock":
        """Applies `select` to each tensor that is not broadcast along the query axis."""
        return _QueryBlock(*(x if x is None or x.shape[2] == 1 else select(x) for x in self))


# A tensor with one row per query, and the block's partial sums over queries, whose last axis is the key axis.
_BlockResult = tuple[Tensor, list[Tensor]]
_BlockFunction = Callable[[_QueryBlock, Tensor, Tensor, _Options], _BlockResult]


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seed: Tensor | None, **static: Any
) -> Tensor:
    validate_operands(query, key, value, mask)
    options = _Options(**static)
    output, _ = _run_in_stages(_compute_block_output, query, key, value, mask, seed, options)
    return tf.cast(_swap_length_and_heads(output), query.dtype)


def _compute_attention_gradients(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    **static: Any,
) -> list[Tensor | None]:
    options = _Options(**static)
    query_gradient, (key_gradient, value_gradient) = _run_in_stages(
        _compute_block_gradients, query, key, value, mask, seed, options, upstream
    )
    gradients = [
        _swap_length_and_heads(query_gradient) * _get_scale(query, options),
        tf.transpose(key_gradient, [0, 3, 1, 2]),
        tf.transpose(value_gradient, [0, 3, 1, 2]),
    ]
    return [*(tf.cast(gradient, upstream.dtype) for gradient in gradients), None, None]


def _try_kernel(
    reference: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    **static: Any,
) -> Tensor | None:
    options = _Options(**static)
    if tf.is_tensor(options.scale) or not can_use_kernel(query, key, value, mask):
        return None
    validate_operands(query, key, value, mask)
    dropout = None
    if options.rate:
        batch_size, query_length, head_count, _ = query.shape
        starts = generate_random_bits([batch_size, head_count, query_length], seed)
        threshold, scale = compute_threshold_and_scale(convert_rate_to_tensor(options.rate), tf.float32)
        dropout = native.Dropout(starts, starts, threshold, scale)
    softmax = native.Softmax(_get_scale(query, options), options.is_causal, ZERO_WEIGHTS, tf.float32.min)

    def compute_reference(*operands: Tensor) -> Tensor:
        return reference(*operands, mask, seed)

    return native.compute_attention(
        query, key, value, _expand_mask(mask), dropout, softmax, compute_reference
    )


attention_op = FusedOpWithKernel(_try_kernel, _compute_attention, _compute_attention_gradients)


def _compute_weights(block: _QueryBlock, key: Tensor, options: _Options) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the softmax's numerators, the numerators after dropout, and the reciprocal denominators."""
    scores = _grouped_matmul(block.query, key, transpose_b=True)
    key_length = tf.shape(key)[2]
    mask = block.mask
    if options.is_causal:
        causal_mask = tf.range(key_length) <= block.position
        mask = causal_mask if mask is None else causal_mask & mask
    if mask is not None:
        scores = tf.where(mask, scores, scores.dtype.min)
    with skip_checks():  # a NaN that the maximum ignores still propagates through the sum
        max_score = tf.stop_gradient(tf.reduce_max(scores, -1, keepdims=True))
    weights = tf.exp(scores - max_score)
    normalizer = 1 / tf.reduce_sum(weights, -1, keepdims=True)
    if block.mask is not None:  # a fully masked query has a zero output
        normalizer = tf.where(max_score == scores.dtype.min, tf.zeros_like(normalizer), normalizer)
    kept_weights = weights
    if options.rate:
        bits = generate_bit_streams(block.dropout_state, key_length, block.dropout_state)
        kept_weights = apply_dropout(weights, bits, convert_rate_to_tensor(options.rate))
    return weights, kept_weights, normalizer


def _compute_block_output(block: _QueryBlock, key: Tensor, value: Tensor, options: _Options) -> _BlockResult:
    _, kept_weights, normalizer = _compute_weights(block, key, options)
    return _grouped_matmul(kept_weights, value) * normalizer, []


def _compute_block_gradients(
    block: _QueryBlock, key: Tensor, value: Tensor, options: _Options
) -> _BlockResult:
    """Returns the query gradient, and the block's terms of the transposed key and value gradients."""
    # Outside a while loop, XLA deduplicates the ops that repeat the forward pass.
    weights, kept_weights, normalizer = _compute_weights(block, key, options)
    upstream = block.upstream * normalizer
    output = _grouped_matmul(kept_weights, value) * normalizer
    mean_gradient = tf.reduce_sum(upstream * output, -1, keepdims=True)
    score_gradient = (
        kept_weights * _grouped_matmul(upstream, value, transpose_b=True) - weights * mean_gradient
    )
    key_heads = key.shape[1]
    key_gradient = _contract_query_axis(block.query, score_gradient, key_heads)
    value_gradient = _contract_query_axis(upstream, kept_weights, key_heads)
    return _grouped_matmul(score_gradient, key), [key_gradient, value_gradient]


def _grouped_matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    """Multiplies each query head of `a` by the matrix of its key head in `b`."""
    result = tf.matmul(_regroup_heads(a, b.shape[1]), b, transpose_b=transpose_b)
    return _regroup_heads(result, a.shape[1])


def _contract_query_axis(features: Tensor, scores: Tensor, key_heads: int) -> Tensor:
    """Computes featuresᵀ · scores per key head. In this order, XLA transposes only the smaller operand."""
    return tf.matmul(_regroup_heads(features, key_heads), _regroup_heads(scores, key_heads), transpose_a=True)


def _regroup_heads(x: Tensor, head_count: int) -> Tensor:
    """Reshapes `x` to `head_count` heads, by stacking or unstacking the query heads that share a key head."""
    if x.shape[1] == head_count:
        return x
    batch_size, input_heads, row_count, column_count = get_shape_list(x)
    return tf.reshape(x, [batch_size, head_count, input_heads * row_count // head_count, column_count])


def _run_in_stages(
    function: _BlockFunction,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    options: _Options,
    upstream: Tensor | None = None,
) -> _BlockResult:
    """Applies `function` to all queries, split into causal stages and blocks according to the lengths."""
    query = _convert_to_internal_layout(query)
    key = _convert_to_internal_layout(key)
    value = _convert_to_internal_layout(value)
    if upstream is not None:
        upstream = _convert_to_internal_layout(upstream)
    queries = _create_query_block(query, mask, seed, upstream, options)
    query_length = query.shape[2]
    key_length = key.shape[2]
    if query_length is None or key_length is None:
        return _run_in_blocks(function, queries, key, value, options)

    def run_stage(block: _QueryBlock, key: Tensor, value: Tensor) -> _BlockResult:
        if query_length * key_length > _MAX_STORED_SCORES and query_length > _QUERY_BLOCK_SIZE:
            return _run_in_blocks(function, block, key, value, options)
        return function(block, key, value, options)

    block_count = query_length // _QUERY_BLOCK_SIZE
    stage_count = min(_MAX_CAUSAL_STAGES, block_count)
    if not options.is_causal or stage_count < 2:
        return run_stage(queries, key, value)
    starts = [block_count * stage // stage_count * _QUERY_BLOCK_SIZE for stage in range(stage_count)]
    stage_rows = []
    stage_sums = []
    for start, end in itertools.pairwise([*starts, query_length]):
        block = queries.select_queries(lambda x: x[:, :, start:end])  # noqa: B023
        if mask is not None:
            block = block._replace(mask=block.mask[..., :end])
        rows, partial_sums = run_stage(block, key[:, :, :end], value[:, :, :end])
        stage_rows.append(rows)
        paddings = [[0, 0], [0, 0], [0, 0], [0, max(0, key_length - end)]]
        stage_sums.append([tf.pad(partial_sum, paddings) for partial_sum in partial_sums])
    return tf.concat(stage_rows, 2), [tf.add_n(terms) for terms in zip(*stage_sums, strict=True)]


def _run_in_blocks(
    function: _BlockFunction, queries: _QueryBlock, key: Tensor, value: Tensor, options: _Options
) -> _BlockResult:
    """Applies `function` to `_QUERY_BLOCK_SIZE` queries at a time, in a while loop."""
    batch_size, head_count, length, _ = get_shape_list(queries.query)
    block_count = -(-length // _QUERY_BLOCK_SIZE)
    is_backward = queries.upstream is not None

    def run_block(index: Tensor, rows: Tensor, sums: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
        positions = index * _QUERY_BLOCK_SIZE + tf.range(_QUERY_BLOCK_SIZE)

        def gather_queries(x: Tensor) -> Tensor:
            return tf.gather(x, tf.minimum(positions, tf.shape(x)[2] - 1), axis=2)

        with skip_checks():
            block = queries.select_queries(gather_queries)
            if is_backward:  # a partial last block repeats its last query, whose gradient must count once
                block = block._replace(upstream=tf.where(positions[:, None] < length, block.upstream, 0))
            block_rows, partial_sums = function(block, key, value, options)
            rows = tf.tensor_scatter_nd_update(rows, [[index]], block_rows[None])
        return index + 1, rows, list(map(tf.add, sums, partial_sums))

    depth = key.shape[3] if is_backward else value.shape[3]
    rows = tf.zeros([block_count, batch_size, head_count, _QUERY_BLOCK_SIZE, depth], key.dtype)
    sums = []
    if is_backward:
        sums = [tf.zeros_like(tf.linalg.matrix_transpose(x)) for x in (key, value)]
    _, rows, sums = tf.while_loop(
        lambda index, *_: index < block_count,
        run_block,
        (0, rows, sums),
        parallel_iterations=1,
        maximum_iterations=block_count,
    )
    rows = tf.transpose(rows, [1, 2, 0, 3, 4])
    rows = tf.reshape(rows, [batch_size, head_count, block_count * _QUERY_BLOCK_SIZE, depth])
    return rows[:, :, :length], sums


def _create_query_block(
    query: Tensor, mask: Tensor | None, seed: Tensor | None, upstream: Tensor | None, options: _Options
) -> _QueryBlock:
    scaled_query = query * _get_scale(query, options)
    position = tf.range(tf.shape(query)[2])[None, None, :, None]
    dropout_state = None
    if options.rate:
        dropout_state = generate_random_bits(tf.shape(query)[:3], seed)[..., None]
    return _QueryBlock(scaled_query, position, _expand_mask(mask), dropout_state, upstream)


def _expand_mask(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    return mask[(tf.newaxis,) * (4 - mask.shape.rank)]


def _convert_to_internal_layout(x: Tensor) -> Tensor:
    return tf.cast(_swap_length_and_heads(x), get_accumulation_dtype(x.dtype))


def _swap_length_and_heads(x: Tensor) -> Tensor:
    return tf.transpose(x, [0, 2, 1, 3])


def _get_scale(query: Tensor, options: _Options) -> float:
    if options.scale is None:
        return query.shape[-1] ** -0.5
    return options.scale
