"""A vectorized step gives each member the results that it would get alone."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape.loops.population.vectorizing import StackedTensor, VectorizationError, run_vectorized

SIZE = 4
MEMBER_COUNT = 3


def run_for_members(function, *arrays, variables=None):
    """Runs `function` under XLA on `arrays`, whose first axis is that of the members."""
    specs = [tf.TensorSpec(array.shape[1:], array.dtype) for array in arrays]
    trace = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*specs)

    @tf.function(jit_compile=True, autograph=False)
    def run_members(*tensors):
        inputs = [StackedTensor.from_standard_layout(tensor) for tensor in tensors]
        return run_vectorized(trace, inputs, variables or {}, MEMBER_COUNT)

    return run_members(*arrays)


def apply_indexed_ops(x, ids):
    coordinates = ids[:, None]
    return [
        tf.gather(x, ids),
        tf.gather(x, ids, batch_dims=1),
        tf.gather(tf.range(4.0), ids),
        tf.gather_nd(x, coordinates),
        tf.scatter_nd(coordinates, x, [SIZE, SIZE]),
        tf.tensor_scatter_nd_add(x, coordinates, x),
        tf.tensor_scatter_nd_max(x, coordinates, 2 * x),
        tf.tensor_scatter_nd_update(x, tf.cast(coordinates, tf.int32), x),  # only int32 vectorizes
        tf.math.unsorted_segment_sum(x, ids, SIZE),
        tf.math.unsorted_segment_prod(x, ids, SIZE),
        tf.math.unsorted_segment_min(x, ids, SIZE),
        tf.math.unsorted_segment_max(x, ids, SIZE),
        tf.nn.sparse_softmax_cross_entropy_with_logits(ids, x),
    ]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_invalid_indices_and_nans_of_one_member_do_not_affect_the_others(dtype, rng):
    x = rng.normal(size=(MEMBER_COUNT, SIZE, SIZE)).astype("float32")
    x[1, 0] = np.nan
    ids = np.array([[0, 1, 2, 3], [SIZE + 1, SIZE, -1, np.iinfo(dtype).max], [3, 2, 1, 0]], dtype)
    results = run_for_members(apply_indexed_ops, x, ids)
    for member in (0, 2):
        for actual, expected in zip(results, apply_indexed_ops(x[member], ids[member]), strict=True):
            np.testing.assert_allclose(actual[member], expected, rtol=1e-5)


def apply_layout_ops(x):
    shared = tf.reshape(tf.range(10.0), [2, 5])
    return [
        tf.matmul(shared, x, transpose_a=True),
        tf.matmul(x, x, transpose_b=True),
        tf.nn.bias_add(x, x[0]),
        tf.add_n([x, tf.ones([2, SIZE])]) * tf.range(4.0),
        tf.reshape(x, [SIZE, 2]),
        tf.concat([x, shared], 1),
        tf.gather(x, [3, 0], axis=1),
        tf.reduce_max(x, 0),
        tf.zeros_like(x, tf.int32),
        tf.function(lambda y: tf.stop_gradient(tf.sin(y)), autograph=False)(x),
    ]


def test_ops_in_stacked_layout_match_eager(rng):
    x = rng.normal(size=(MEMBER_COUNT, 2, SIZE)).astype("float32")
    results = run_for_members(apply_layout_ops, x)
    for member in range(MEMBER_COUNT):
        for actual, expected in zip(results, apply_layout_ops(x[member]), strict=True):
            np.testing.assert_allclose(actual[member], expected, atol=1e-5, strict=True)


def test_members_take_different_branches_with_their_variable_writes():
    total = tf.Variable(0.0)
    member_totals = tf.Variable([10.0, 20.0, 30.0])

    def add_if_positive(x):
        return tf.cond(x > 0, lambda: total.assign_add(x) * 2, lambda: -x)

    x = np.array([1, -2, 3], "float32")
    (outputs,) = run_for_members(add_if_positive, x, variables={id(total.handle): member_totals})
    np.testing.assert_array_equal(outputs, [22, 2, 66])
    np.testing.assert_array_equal(member_totals, [11, 20, 33])


@pytest.mark.parametrize(
    ("function", "op_type"),
    [
        (lambda x: x + tf.random.uniform([]), "RandomUniform"),
        (lambda x: tf.while_loop(lambda y: y[0] < 9, lambda y: [y + 1], [x]), "StatelessWhile"),
        (lambda x: tf.raw_ops.SegmentSumV2(data=x, segment_ids=[0, 1], num_segments=2), "SegmentSumV2"),
    ],
    ids=["stateful", "loop", "sorted-segments"],
)
def test_unsupported_op_raises_vectorization_error(function, op_type):
    with pytest.raises(VectorizationError, match=f"{op_type} op cannot be vectorized"):
        run_for_members(function, np.ones((MEMBER_COUNT, 2), "float32"))
