import functools
import re

import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels
from fusetape.kernels.ops.cross_entropy import cross_entropy


def add_gradients(loss_function):
    """Returns a function that returns the loss, followed by its gradients for `x`, `kernel` and `bias`."""

    def compute_loss_and_gradients(x, kernel, bias, labels):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel, bias])
            loss = loss_function(x, kernel, bias, labels)
            total = tf.reduce_sum(tf.sin(loss))
        gradients = tape.gradient(total, [x, kernel, bias])
        return loss, *map(tf.convert_to_tensor, gradients)

    return compute_loss_and_gradients


def compute_reference(x, kernel, bias, labels):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ kernel + bias)


def assert_all_close(actual_tensors, expected_tensors, atol=1e-9):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        np.testing.assert_allclose(tf.cast(actual, tf.float64), expected, atol=atol)


@pytest.mark.fast_cases("graph-three_chunks", "xla-one_chunk")
@pytest.mark.parametrize(
    ("batch_shape", "class_count"), [((7,), 3), ((4, 3), 1031)], ids=["one_chunk", "three_chunks"]
)
def test_loss_and_gradients_match_reference(batch_shape, class_count, execution_mode, rng):
    shapes = [(*batch_shape, 5), (5, class_count), (class_count,)]
    operands = [tf.constant(rng.normal(size=shape) * 3) for shape in shapes]
    labels = rng.integers(class_count, size=batch_shape)
    labels.flat[:3] = [0, class_count - 1, class_count * 2 // 3]  # two chunks overlap at the third label
    actual = execution_mode(add_gradients(kernels.dense_cross_entropy))(*operands, tf.constant(labels))
    assert_all_close(actual, add_gradients(compute_reference)(*operands, labels))


def test_logits_are_not_materialized():
    operands = [tf.ones((96, 8)), tf.ones((8, 5000)), tf.ones(5000), tf.zeros(96, tf.int32)]

    def get_max_width(loss_function):
        compiled = tf.function(add_gradients(loss_function), jit_compile=True)
        hlo = compiled.experimental_get_compiler_ir(*operands)()
        return max(map(int, re.findall(r"f32\[96,(\d+)\]", hlo)))

    assert get_max_width(kernels.dense_cross_entropy) <= 512 < get_max_width(compute_reference)


def test_out_of_range_label_raises_eagerly_and_is_nan_in_graph():
    operands = [tf.ones((2, 3)), tf.ones((3, 4)), None, tf.constant([1, 4])]
    with pytest.raises(ValueError, match="label 4 is out of range for 4 classes"):
        kernels.dense_cross_entropy(*operands)
    loss = tf.function(kernels.dense_cross_entropy, jit_compile=True)(*operands)
    assert np.isnan(loss).tolist() == [False, True]


@pytest.mark.fast_cases("eager-3", "xla-*")
@pytest.mark.parametrize("class_count", [3, 33, 500])
def test_cross_entropy_returns_loss_and_first_argmax(class_count, execution_mode, rng):
    logits = rng.integers(-9, 9, size=(6, class_count)).astype("float32")
    labels = rng.integers(1, class_count, size=6)
    logits[:, 0] = -np.inf  # a masked class
    logits[1, -1] = 10
    labels[0] = -100  # an ignored label
    loss, predictions = execution_mode(cross_entropy)(tf.constant(logits), tf.constant(labels))
    log_sum_exp = np.log(np.exp(logits.astype(float)).sum(1))
    expected = log_sum_exp[1:] - logits[np.arange(1, 6), labels[1:]]
    np.testing.assert_allclose(loss[1:], expected, atol=1e-5)
    assert np.isfinite(loss[0])
    assert predictions.numpy().tolist() == logits.argmax(1).tolist()


@pytest.mark.fast_cases("xla-1")
@pytest.mark.parametrize("ignore_class", [-100, 1])
def test_label_smoothing_and_ignore_class_with_tied_kernel(ignore_class, execution_mode, rng):
    ids, labels = rng.integers(1031, size=(2, 3, 4))
    labels[0, :2] = ignore_class
    labels[1, 0] = 687  # two chunks overlap at this class

    def compute_fused(x, embeddings, bias, labels):
        x += tf.gather(embeddings, ids)
        return kernels.dense_cross_entropy(x, tf.transpose(embeddings), bias, labels, ignore_class, 0.2)

    def compute_smoothed_reference(x, embeddings, bias, labels):
        logits = (x + tf.gather(embeddings, ids)) @ tf.transpose(embeddings) + bias
        targets = 0.8 * tf.one_hot(labels, 1031, dtype=x.dtype) + 0.2 / 1031
        return tf.nn.softmax_cross_entropy_with_logits(targets, logits) * (labels != ignore_class)

    operands = [tf.constant(rng.normal(size=shape)) for shape in [(3, 4, 5), (1031, 5), (1031,)]]
    actual = execution_mode(add_gradients(compute_fused))(*operands, labels)
    assert_all_close(actual, add_gradients(compute_smoothed_reference)(*operands, labels))


@pytest.mark.fast_cases("xla")
def test_bfloat16_is_close_to_float64(execution_mode, rng):
    x, kernel, bias = (tf.constant(rng.normal(size=shape)) for shape in [(6, 5), (5, 600), (600,)])
    labels = tf.range(6)
    function = add_gradients(
        functools.partial(kernels.dense_cross_entropy, ignore_class=3, label_smoothing=0.1)
    )
    mixed_operands = [tf.cast(x, tf.bfloat16), tf.cast(kernel, tf.float32), tf.cast(bias, tf.float32)]
    actual = execution_mode(function)(*mixed_operands, labels)
    assert_all_close(actual, function(x, kernel, bias, labels), atol=0.08)
