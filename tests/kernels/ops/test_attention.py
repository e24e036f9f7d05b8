import functools
import math
import re

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from fusetape import kernels
from fusetape.kernels.ops import attention as attention_module


@pytest.fixture(scope="module", autouse=True)
def _small_blocks():
    """Lowers the limits, so that causal stages start at a length of 8 and the block loop at 12."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_module, "_QUERY_BLOCK_SIZE", 4)
        patch.setattr(attention_module, "_MAX_STORED_SCORES", 128)
        patch.setattr(attention_module, "_MAX_CAUSAL_STAGES", 2)
        yield


def compute_reference(query, key, value, mask=None, is_causal=False):
    group_size = query.shape[2] // key.shape[2]
    key = tf.repeat(key, group_size, 2)
    value = tf.repeat(value, group_size, 2)
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])
    is_allowed = np.tri(*scores.shape[2:], dtype=bool) | (not is_causal)
    if mask is not None:
        is_allowed = is_allowed & mask
    weights = tf.exp(scores) * is_allowed
    weights = tf.math.divide_no_nan(weights, tf.reduce_sum(weights, -1, keepdims=True))
    return tf.einsum("bhqk,bkhd->bqhd", weights, value)


def add_gradients(function):
    """Returns a function that returns the output of `function`, followed by the gradient of each input."""

    def compute_output_and_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = function(*inputs)
            loss = tf.reduce_sum(tf.sin(y))
        return y, *tape.gradient(loss, inputs)

    return compute_output_and_gradients


def create_operands(query_length, key_length, heads=4, key_heads=2):
    rng = np.random.default_rng(query_length)
    shapes = [(2, query_length, heads, 3), (2, key_length, key_heads, 3), (2, key_length, key_heads, 5)]
    return [tf.constant(rng.normal(size=shape)) for shape in shapes]


def assert_all_close(actual_tensors, expected_tensors, atol=1e-9):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        np.testing.assert_allclose(tf.cast(actual, tf.float64), expected, atol=atol, equal_nan=False)


@pytest.mark.fast_cases("graph-5-7", "xla-19-17")
@pytest.mark.parametrize(("query_length", "key_length"), [(5, 7), (19, 17)])
def test_matches_reference_and_is_zero_for_fully_masked_query(query_length, key_length, execution_mode, rng):
    inputs = create_operands(query_length, key_length)
    mask = rng.random((2, 1, query_length, key_length)) > 0.3
    mask[0, :, 2] = False
    fused = functools.partial(kernels.attention, mask=mask, is_causal=True, position_offset=0)
    reference = functools.partial(compute_reference, mask=mask, is_causal=True)
    actual = execution_mode(add_gradients(fused))(*inputs)
    assert_all_close(actual, add_gradients(reference)(*inputs))
    assert not np.any(actual[0][0, 2])


@pytest.mark.slow
@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.integers(1, 22), st.integers(1, 22), st.sampled_from([1, 2, 4]), st.booleans(), st.integers(0, 16)
)
def test_matches_reference_for_any_lengths_and_broadcast_mask(
    query_length, key_length, key_heads, is_causal, mask_axis_bits
):
    inputs = create_operands(query_length, key_length, key_heads=key_heads)
    # Bit i gives axis i of the mask its full size instead of 1. The value 16 stands for no mask.
    mask = None
    if mask_axis_bits < 16:
        full_shape = (2, 4, query_length, key_length)
        shape = [size if mask_axis_bits >> axis & 1 else 1 for axis, size in enumerate(full_shape)]
        mask = np.random.default_rng(key_length).random(shape) > 0.4

    def compute_fused(*inputs):
        return attention_module.attention_op.inline(
            *inputs, mask, None, is_causal=is_causal, scale=None, rate=0.0
        )

    reference = functools.partial(compute_reference, mask=mask, is_causal=is_causal)
    assert_all_close(add_gradients(compute_fused)(*inputs), add_gradients(reference)(*inputs))


def test_matches_keras_dot_product_attention(rng):
    query, key, _ = (tf.cast(x, tf.float32) for x in create_operands(6, 5))
    mask = rng.random((6, 5)) > 0.3
    mask[:, 0] = True
    options = {"mask": mask, "is_causal": True, "scale": 0.3}
    repeated_key = tf.repeat(key, 2, 2)
    expected = keras.ops.dot_product_attention(query, repeated_key, repeated_key, **options)
    actual = kernels.attention(query, key, key, position_offset=0, **options)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.fast_cases("eager")
def test_position_offset_selects_rows_of_causal_attention(execution_mode):
    query, key, value = create_operands(7, 7)
    expected = compute_reference(query, key, value, is_causal=True)[:, 4:6]
    attend = execution_mode(functools.partial(kernels.attention, is_causal=True))
    for offset in (4, tf.constant(4)):
        np.testing.assert_allclose(attend(query[:, 4:6], key, value, position_offset=offset), expected)


def test_causal_attention_of_unequal_lengths_requires_position_offset():
    inputs = create_operands(1, 5)
    attend = functools.partial(kernels.attention, is_causal=True)
    with pytest.raises(ValueError, match=r"Pass `position_offset`.*query_length=1, key_length=5"):
        attend(*inputs)
    specs = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in inputs]
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass `position_offset`"):
        tf.function(attend, input_signature=specs, autograph=False)(*inputs)
    with pytest.raises(ValueError, match="must not be negative"):
        attend(*inputs, position_offset=-1)
    with pytest.raises(TypeError, match="must be an integer"):
        attend(*inputs, position_offset=1.0)


@pytest.mark.fast_cases("xla")
def test_bfloat16_is_close_to_float64(execution_mode):
    inputs = [tf.cast(x, tf.bfloat16) for x in create_operands(7, 7)]
    actual = execution_mode(add_gradients(kernels.attention))(*inputs)
    assert {y.dtype for y in actual} == {tf.bfloat16}
    expected = add_gradients(compute_reference)(*(tf.cast(x, tf.float64) for x in inputs))
    assert_all_close(actual, expected, atol=0.06)


def test_unknown_lengths_match_static_lengths():
    inputs = create_operands(9, 6)
    specs = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in inputs]
    attend = functools.partial(kernels.attention, is_causal=True, dropout=0.3, seed=1, position_offset=0)
    function = add_gradients(attend)
    traced = tf.function(function, input_signature=specs, autograph=False)
    assert_all_close(traced(*inputs), function(*inputs))


@pytest.mark.fast_cases("5")
@pytest.mark.parametrize("length", [5, 14])
def test_second_derivatives_match_reference(length):
    inputs = create_operands(length, length)

    def differentiate_key_gradient(function):
        return add_gradients(lambda *inputs: add_gradients(function)(*inputs)[2])

    actual = tf.function(differentiate_key_gradient(kernels.attention), autograph=False)(*inputs)
    assert_all_close(actual, differentiate_key_gradient(compute_reference)(*inputs))


def test_dropout_mask_is_independent_along_every_axis():
    ones = tf.ones((8, 30, 2, 1))
    # With identity values, the output is the matrix of attention weights.
    value = tf.transpose(tf.eye(30, batch_shape=[8, 2]), [0, 2, 1, 3])
    weights = [kernels.attention(ones, ones, value, dropout=0.25, seed=seed).numpy() for seed in (0, 1)]
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 30 / 0.75], rtol=1e-5)
    is_kept = np.array(weights) > 0
    for axis in range(5):  # seed, batch, query, head and key
        assert np.mean(is_kept & np.roll(is_kept, 1, axis)) == pytest.approx(0.75**2, abs=0.015)


@pytest.mark.fast_cases("3")
@pytest.mark.parametrize("length", [3, 13])
def test_backward_pass_uses_forward_dropout_mask(length):
    inputs = create_operands(length, length, heads=2, key_heads=1)
    kernels.check_gradients(kernels.attention, *inputs, is_causal=True, dropout=0.5, seed=3)


def test_long_sequence_does_not_materialize_all_scores():
    inputs = create_operands(101, 101)
    compiled = tf.function(add_gradients(kernels.attention), jit_compile=True, autograph=False)
    hlo = compiled.experimental_get_compiler_ir(*inputs)()
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"f64\[([\d,]+)\]", hlo)]
    assert 1000 < max(sizes) < 2 * 4 * 101 * 10


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"mask": np.ones((2, 6), bool)}, ValueError, "For padding, pass"),
        ({"mask": np.zeros((5, 6))}, TypeError, "must be boolean"),
        (
            {"query": np.ones((2, 5, 3, 3))},
            ValueError,
            r"multiple of the number of key heads.*\(2, 5, 3, 3\)",
        ),
        ({"query": np.ones((1, 5, 4, 3))}, ValueError, "batch size and depth of `query`"),
        ({"query": np.ones((2, 5, 3))}, ValueError, r"shape \(batch, length, heads, depth\)"),
        ({"dropout": 0.1}, ValueError, "`seed` is required"),
    ],
    ids=["mask_shape", "mask_dtype", "head_count", "batch_size", "rank", "missing_seed"],
)
def test_invalid_arguments_raise(overrides, error_type, message):
    query, key, value = create_operands(5, 6)
    arguments = {"query": query, "key": key, "value": value} | overrides
    with pytest.raises(error_type, match=message):
        kernels.attention(**arguments)
