"""Each rule, with its gradient, on shards of one and two examples and with the batch on each axis."""

import numpy as np
import pytest
import tensorflow as tf

SIZE = 4  # of every axis, so that a confusion of two axes passes TensorFlow's shape checks
X = np.random.default_rng(0).normal(size=(SIZE,) * 4).astype("float32")
MATRIX = X[0, 0]
KERNEL = X[:2, :2]
IDS = np.array([3, 0, 0, 2], "int32")


def get_ids(x):
    return tf.argmax(x, -1, tf.int32)


# Each function treats the examples on axis 0 independently, or sums over them.
INDEPENDENT_FUNCTIONS = {
    "broadcast": lambda x, w: x * w[0] + tf.maximum(x[:, :1], w[1, 1]) - x[:, 0, :1, :1, None] * X,
    "select": lambda x, w: tf.compat.v1.where(x[:, 0, 0, 0] > 0, x, tf.where(x > 0, x * w, 1.0)),
    "bias_add": lambda x, w: tf.nn.bias_add(tf.ensure_shape(x, [SIZE, None, None, None]), w[0]),
    "bitcast": lambda x, w: x * tf.cast(tf.bitcast(tf.cast(x, tf.float64), tf.int32)[..., 1] % 3, tf.float32),
    "sum": lambda x, w: tf.reduce_sum(x * w, [0, 2]) + tf.nn.l2_loss(x),
    "mean": lambda x, w: x - tf.reduce_mean(x * w, [0, -1], keepdims=True),
    "extrema": lambda x, w: (
        tf.reduce_max(x * w, 1) + tf.reduce_min(x, 2) + tf.one_hot(get_ids(x[:, 0]), SIZE)
    ),
    "scan": lambda x, w: tf.cumsum(tf.reverse(x * w, [1]), 2) + tf.roll(x, 1, 3),
    "softmax": lambda x, w: tf.nn.softmax(x * w) + tf.nn.log_softmax(x, 1),
    "top_k": lambda x, w: tf.stop_gradient(tf.math.top_k(x, 2).values),
    "cross_entropy": lambda x, w: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x), x * w),
    "sparse_cross_entropy": lambda x, w: tf.nn.sparse_softmax_cross_entropy_with_logits(get_ids(x), x * w),
    "matmul": lambda x, w: tf.matmul(x[:, 0, 0] @ w, w, transpose_b=True),
    "batch_matmul": lambda x, w: tf.matmul(x @ w, x[:, :1], adjoint_a=True),
    "einsum": lambda x, w: tf.einsum("...ij,jk->k...i", x, w) + tf.einsum("abcd,abce->dabe", x, x),
    "reshape": lambda x, w: tf.reshape(tf.reshape(x, [-1, SIZE]) @ w, [SIZE, 1, 2, -1]),
    "squeeze": lambda x, w: tf.squeeze(tf.expand_dims(x * w, 0)[:, :, :1]),
    "transpose": lambda x, w: tf.transpose(x * w, [2, 0, 3, 1]),
    "pad": lambda x, w: tf.pad(
        tf.pad(x * w, [[0, 0], [1, 0], [0, 2], [0, 0]]), [[0, 0]] * 3 + [[1, 1]], "REFLECT"
    ),
    "tile": lambda x, w: tf.tile(x * w, [1, 2, 1, 1])[:, 2:6] + tf.broadcast_to(x[:, :1], X.shape),
    "concat": lambda x, w: tf.concat([*tf.split(x * w, [1, 3], 1)[::-1], *tf.split(x, 2, 1), X], 1),
    "stack": lambda x, w: tf.stack(tf.unstack(x * w, axis=2)[::-1], 0),
    "band_part": lambda x, w: tf.linalg.band_part(x * w, -1, 0),
    "slice": lambda x, w: tf.slice(x * w, [0, 1, 0, 0], [-1, 2, 4, -1]),
    "strided_slice": lambda x, w: (x * w)[None, :9, ..., 1, ::-2] + x[None, 0:, 1:2, 0, :2],
    "lookup": lambda x, w: (
        tf.gather(w, get_ids(x)) + tf.stop_gradient(tf.gather_nd(w, get_ids(x)[..., None]))
    ),
    "convolution": lambda x, w: tf.nn.conv2d(
        tf.nn.depthwise_conv2d(x, KERNEL[..., :1] * w[0, 0], [1] * 4, "SAME"), KERNEL * w, 2, "SAME"
    ),
    "pooling": lambda x, w: tf.nn.max_pool2d(x * w, 2, 2, "VALID") + tf.nn.avg_pool2d(x, 2, 2, "VALID"),
    "resize": lambda x, w: tf.image.resize(x * w, (6, 2)) + tf.image.resize(x, (6, 2), "nearest"),
    "depth": lambda x, w: tf.nn.depth_to_space(tf.nn.space_to_depth(x * w, 2) ** 2, 2),
}
MIXING_FUNCTIONS = {
    "batch_max": lambda x, w: x / tf.reduce_max(x * w, 0),
    "batch_scan": lambda x, w: tf.cumsum(x * w, 0) + tf.reverse(x, [0]),
    "batch_slice": lambda x, w: (x * w)[1:] + x[:-1] + x[::-1][:3] + x[-4:][0],
    "batch_concat": lambda x, w: tf.add(*tf.split(tf.tanh(tf.concat([x, x * x], 0) @ w), 2)),
    "batch_gather": lambda x, w: tf.gather(x * w, IDS) + tf.gather(x, get_ids(x[:, 0]), axis=2, batch_dims=2),
    "pairwise": lambda x, w: tf.einsum("aijk,bijk->ab", x * w, x) + x[:, None, 0, 0, 0] - x[None, :, 0, 0, 1],
    "diagonal": lambda x, w: tf.stop_gradient(tf.einsum("aabc->abc", x * w)),
    "merged_axes": lambda x, w: tf.sin(tf.reshape(x * w, [2, -1])) @ tf.reshape(x, [-1, 2]),
    "integer_mean": lambda x, w: x * tf.cast(tf.reduce_mean(get_ids(x), 0), tf.float32),
    "segment_sum": lambda x, w: tf.math.unsorted_segment_sum(x * w, get_ids(x[:, 0, 0]), 9),
    "pooled_batch": lambda x, w: tf.stop_gradient(tf.nn.space_to_batch(x * w, [2, 2], [[0, 0]] * 2)),
    "dynamic_shape": lambda x, w: x * tf.reduce_sum(tf.boolean_mask(x * w, x > 0)),
    "no_rule": lambda x, w: tf.math.polygamma(1.0, tf.abs(x * w) + 1),
}


def differentiate(function, batch_axis):
    """Returns a function of the batch, which it moves to `batch_axis`, to the output and the gradients."""
    permutation = np.insert([1, 2, 3], batch_axis, 0)

    def compute_gradients(batch):
        w = tf.constant(MATRIX)
        with tf.GradientTape() as tape:
            tape.watch([batch, w])
            y = function(tf.transpose(batch, permutation), w)
            loss = tf.reduce_mean(tf.sin(y))
        gradients = tape.gradient(loss, [batch, w], unconnected_gradients="zero")
        return y, *map(tf.convert_to_tensor, gradients)

    return compute_gradients


@pytest.mark.fast_cases("matmul", "mean", "reshape", "strided_slice")
@pytest.mark.parametrize("name", INDEPENDENT_FUNCTIONS)
def test_independent_examples_are_not_gathered(name, check_sharding):
    sharded = check_sharding(differentiate(INDEPENDENT_FUNCTIONS[name], 0), X)
    assert sharded.count_gathering_ops() == {}


@pytest.mark.fast_cases("batch_slice", "pairwise")
@pytest.mark.parametrize("name", MIXING_FUNCTIONS)
def test_op_that_mixes_examples_is_gathered(name, check_sharding):
    assert check_sharding(differentiate(MIXING_FUNCTIONS[name], 0), X).count_gathering_ops()


@pytest.mark.slow
@pytest.mark.parametrize("name", INDEPENDENT_FUNCTIONS | MIXING_FUNCTIONS)
def test_batch_on_other_axes(name, check_sharding):
    function = (INDEPENDENT_FUNCTIONS | MIXING_FUNCTIONS)[name]
    functions = [differentiate(function, batch_axis) for batch_axis in (1, 2, 3)]
    check_sharding(lambda batch: [compute(batch) for compute in functions], X, replica_count=2)
