"""Control flow, dtypes, and the number of exchanges."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape.loops.sharding import collectives
from fusetape.loops.sharding.sharded_trace import ShardedTrace

X = np.random.default_rng(0).normal(size=(5, 3, 2)).astype("float32")
KERNEL = X[0, :2]


def with_kernel_gradient(function):
    def compute_gradient(x):
        kernel = tf.constant(KERNEL)
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            loss = tf.reduce_mean(tf.square(function(x, kernel)))
        return loss, tape.gradient(loss, kernel)

    return compute_gradient


def plan_function(function, *inputs, variables=()):
    trace = tf.function(function, autograph=False).get_concrete_function(*map(tf.constant, inputs))
    return ShardedTrace(trace, 2, use_xla=True, variables=variables)


def test_recurrent_loop_and_its_gradient_need_one_exchange(check_sharding):
    def apply_recurrence(x, kernel):
        sequence = tf.transpose(x, [1, 0, 2])
        return tf.scan(lambda state, step: tf.tanh((state + step) @ kernel), sequence, tf.zeros((5, 2)))

    sharded = check_sharding(with_kernel_gradient(apply_recurrence), X)
    assert (sharded.count_exchanges(), sharded.count_gathering_ops()) == (1, {})


@pytest.mark.slow
def test_loop_whose_condition_depends_on_the_whole_batch(check_sharding):
    def shrink_batch(x, kernel):
        def run_body(y):
            return [(y - tf.reduce_mean(y, 0)) @ kernel / 2]

        return tf.while_loop(lambda y: tf.reduce_sum(y * y) > 0.5, run_body, [x], maximum_iterations=6)[0]

    check_sharding(with_kernel_gradient(shrink_batch), X)


@pytest.mark.slow
def test_loop_over_the_examples(check_sharding):
    check_sharding(
        with_kernel_gradient(lambda x, kernel: tf.scan(lambda a, b: tf.tanh(a @ kernel + b), x)), X
    )


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_branches_with_different_layouts(check_sharding, sign):
    def apply_branch(x, kernel):
        return tf.cond(x[4, 0, 0] > 0, lambda: x @ kernel, lambda: tf.cumsum(x, 0) * kernel[0])

    check_sharding(with_kernel_gradient(apply_branch), sign * X)


def test_tensors_of_all_dtypes_share_one_exchange(check_sharding):
    dtypes = tf.bool, tf.uint8, tf.int16, tf.uint32, tf.int64, tf.uint64, tf.bfloat16, tf.float16, tf.float64

    def cast_batch(x):
        sums = [tf.reduce_sum(tf.cast(x, dtype), 0) for dtype in (tf.int32, tf.int64, tf.float16, tf.float64)]
        return [*sums, *(tf.cast(tf.transpose(x), dtype) for dtype in dtypes)]

    assert check_sharding(cast_batch, np.abs(X * 9).round()).count_exchanges() == 1


def test_large_sums_are_all_reduced(check_sharding, monkeypatch):
    monkeypatch.setattr(collectives, "_MIN_ALL_REDUCE_SIZE", 7)
    check_sharding(lambda x: [tf.reduce_sum(x, 0), tf.reduce_mean(x), x], X)


def test_batch_smaller_than_the_group_is_replicated(check_sharding):
    assert check_sharding(with_kernel_gradient(tf.matmul), X[:2]).count_exchanges() == 0


def test_random_values_do_not_depend_on_the_replica_count(check_sharding):
    def sample_points():
        return tf.reduce_sum(tf.square(tf.random.stateless_normal((7, 2), [1, 2]) @ KERNEL), 0)

    assert check_sharding(sample_points).count_exchanges() == 1


def test_sparse_gradient_is_exchanged_as_rows():
    table = tf.Variable(tf.zeros((1000, 2)))

    def update_table(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(tf.gather(table, ids)))
        table.assign_sub(tf.convert_to_tensor(tape.gradient(loss, table)))

    sharded = plan_function(update_table, [1, 2, 2, 7])
    shapes = [value.shape for values, _ in sharded.rounds[sharded.block] for value in values]
    assert sorted(map(tuple, shapes)) == [(4,), (4, 2)]


def test_description_ignores_the_order_of_ops_but_not_their_constants():
    def describe_sums(*factors):
        def compute_sums(x):
            return [tf.reduce_sum(x * factor, 0) for factor in factors]

        return plan_function(compute_sums, X).describe_exchanges()

    assert describe_sums(1.0, 2.0, 3.0) == describe_sums(3.0, 1.0, 2.0)
    assert describe_sums(1.0, 2.0, 3.0) != describe_sums(1.0, 2.0, 4.0)


def test_python_call_with_a_state_is_unrepeatable():
    def call_python(x, is_stateful):
        tf.print(x)
        return tf.numpy_function(np.sin, [x], tf.float32, stateful=is_stateful)

    assert plan_function(lambda x: call_python(x, True), X).unrepeatable_ops == ["PyFunc"]
    assert plan_function(lambda x: call_python(x, False), X).unrepeatable_ops == []
