import functools
import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from fusetape import kernels
from fusetape.kernels.xla import matmul_layouts


def add_gradients(function):
    """Returns a function that returns the output of `function`, followed by the gradient of each input."""

    def compute_output_and_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = function(*inputs)
            loss = tf.reduce_sum(tf.sin(tf.cast(y, tf.float32)))
        return y, *tape.gradient(loss, inputs)

    return compute_output_and_gradients


def assert_all_close(actual_tensors, expected_tensors, atol=1e-4, rtol=1e-7):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        np.testing.assert_allclose(tf.cast(actual, tf.float32), expected, atol=atol, rtol=rtol)


@pytest.mark.slow
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_matches_reference_for_any_rank_and_shape(batch_shape, input_size, units, seed):
    rng = np.random.default_rng(seed)
    shapes = [(*batch_shape, input_size), (input_size, units), (units,)]
    operands = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]

    def compute_reference(x, kernel, bias):
        return tf.tanh(tf.tensordot(x, kernel, 1) + bias)

    actual = add_gradients(functools.partial(kernels.dense, activation="tanh"))(*operands)
    assert_all_close(actual, add_gradients(compute_reference)(*operands))


@pytest.mark.fast_cases("graph-float16", "xla-bfloat16")
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(tf.bfloat16, 0.1), (tf.float16, 0.01)], ids=["bfloat16", "float16"]
)
def test_mixed_precision_is_close_to_float32(dtype, tolerance, execution_mode, rng):
    x, kernel = (tf.constant(rng.normal(size=shape) / 2, tf.float32) for shape in [(7, 9), (9, 5)])
    function = execution_mode(add_gradients(functools.partial(kernels.dense, activation="mish")))
    actual = function(tf.cast(x, dtype), kernel)
    assert [tensor.dtype for tensor in actual] == [dtype, dtype, tf.float32]
    assert_all_close(actual, function(x, kernel), atol=tolerance)


@pytest.mark.parametrize(("has_cpu_support", "operand_dtype"), [(True, "bf16"), (False, "f32")])
def test_bfloat16_matmul_is_upcast_only_without_cpu_support(has_cpu_support, operand_dtype, rng, monkeypatch):
    monkeypatch.setattr(matmul_layouts, "supports_half_matmul", lambda: has_cpu_support)
    x, kernel = (tf.constant(rng.normal(size=shape) / 8, tf.bfloat16) for shape in [(96, 80), (80, 72)])
    compiled = tf.function(add_gradients(kernels.dense), jit_compile=True, autograph=False)
    expected = add_gradients(tf.matmul)(tf.cast(x, tf.float32), tf.cast(kernel, tf.float32))
    assert_all_close(compiled(x, kernel), expected, atol=0.02, rtol=0.02)
    hlo = compiled.experimental_get_compiler_ir(x, kernel)("optimized_hlo")
    dtypes = dict(re.findall(r"%(\S+) = (\w+)\[", hlo))
    left_operand_dtypes = [dtypes[name] for name in re.findall(r" dot\(%(\S+),", hlo)]
    assert left_operand_dtypes == [operand_dtype] * 3


@pytest.mark.parametrize(("batch_size", "input_size", "units"), [(70, 30, 9), (5, 20, 130), (3, 4, 512)])
def test_matches_matmul_for_shapes_with_special_layouts(batch_size, input_size, units, rng):
    shapes = [(batch_size, input_size), (input_size, units)]
    operands = [tf.constant(rng.normal(size=shape) / 4, tf.float32) for shape in shapes]
    assert_all_close(add_gradients(kernels.dense)(*operands), add_gradients(tf.matmul)(*operands))


def test_pre_activation_may_exceed_float16_range(execution_mode):
    function = execution_mode(lambda x: kernels.dense(x, [[1000.0]], activation="softsign"))
    assert function(tf.constant([[1000]], tf.float16)).numpy().item() == 1


def test_softmax_output_carries_logits_for_keras(execution_mode):
    @execution_mode
    def get_logits(x):
        return kernels.dense(x, [[50.0, -50.0]], activation="softmax")._keras_logits

    assert get_logits(tf.ones((1, 1))).numpy().tolist() == [[50, -50]]


@pytest.mark.fast_cases("xla")
def test_gated_dense_matches_reference(execution_mode, rng):
    shapes = [(4, 2, 3), (3, 5), (3, 5), (5,), (5,)]
    operands = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]

    def compute_fused(x, gate_kernel, value_kernel, gate_bias, value_bias):
        return kernels.gated_dense(x, gate_kernel, value_kernel, "silu", gate_bias, value_bias)

    def compute_reference(x, gate_kernel, value_kernel, gate_bias, value_bias):
        return tf.nn.silu(x @ gate_kernel + gate_bias) * (x @ value_kernel + value_bias)

    actual = execution_mode(add_gradients(compute_fused))(*operands)
    assert_all_close(actual, add_gradients(compute_reference)(*operands))


def test_incompatible_shapes_raise():
    with pytest.raises(ValueError, match=r"takes 3 inputs, but x has shape \(2, 4\)"):
        kernels.dense(tf.ones((2, 4)), tf.ones((3, 5)))
    with pytest.raises(ValueError, match="5 units, but the bias"):
        kernels.dense(tf.ones((2, 3)), tf.ones((3, 5)), tf.ones(1))
