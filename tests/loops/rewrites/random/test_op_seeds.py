import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops


@pytest.mark.fast_cases("auto-0")
@pytest.mark.parametrize("global_seed", [None, 0])
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_only_ops_with_equal_op_seeds_return_equal_samples(global_seed, jit_compile):
    tf.random.set_seed(global_seed)
    pretraced_function = tf.function(lambda: tf.random.uniform([9]))
    pretraced_function()

    def run_step():
        unseeded = [tf.random.uniform([9]) for _ in range(2)]
        unseeded += [pretraced_function(), pretraced_function()]
        unseeded.append(tf.function(lambda: tf.random.uniform([9]))())
        seeded = [tf.random.uniform([9], seed=seed) for seed in (1, 1, 2)]
        indices = tf.range(9)
        shuffled = [tf.random.shuffle(x, seed=3) for x in (indices, tf.stack([indices, indices], 1))]
        return unseeded, seeded, shuffled

    loop = loops.Loop(run_step, jit_compile=jit_compile)
    unseeded, (first, same_seed, other_seed), (vector, matrix) = loop.run_step()
    np.testing.assert_array_equal(first, same_seed)
    np.testing.assert_array_equal(vector, matrix[:, 1])
    assert sorted(vector.numpy()) == list(range(9)) != vector.numpy().tolist()
    _, (next_step, _, _), _ = loop.run_step()
    assert len({tuple(x.numpy()) for x in (*unseeded, first, other_seed, next_step)}) == 8
