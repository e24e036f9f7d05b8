import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops

STATELESS_OPS = {
    "keras_integer_seed": lambda seed: keras.random.normal([9], seed=3),
    "truncated_normal": lambda seed: tf.random.stateless_truncated_normal([9], seed),
    "categorical": lambda seed: tf.random.stateless_categorical(tf.zeros([9, 99]), 1, seed),
    "split_seed": lambda seed: tf.random.stateless_uniform([9], tf.random.split(seed)[1]),
    "dropout": lambda seed: tf.nn.experimental.stateless_dropout(tf.ones(19), 0.5, seed),
}


@pytest.mark.fast_cases("keras_integer_seed", "split_seed")
@pytest.mark.parametrize("name", STATELESS_OPS)
def test_stateless_op_matches_eager_for_step_seed(name):
    random_op = STATELESS_OPS[name]
    seed, actual = loops.Loop(lambda seed: (seed, random_op(seed))).run_step()
    np.testing.assert_allclose(actual, random_op(seed), atol=1e-5)


def test_generator_matches_eager():
    generator = tf.random.Generator.from_seed(5)
    eager_generator = tf.random.Generator.from_seed(5)
    loop = loops.Loop(lambda: generator.normal([7]))
    for _ in range(2):
        np.testing.assert_allclose(loop.run_step(), eager_generator.normal([7]), atol=1e-5)
