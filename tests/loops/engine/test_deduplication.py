import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from fusetape import loops


@pytest.mark.fast_cases("Adam-*", "Adamax-*")
@pytest.mark.parametrize(
    ("name", "options", "is_compiled"),
    [
        ("Adagrad", {}, True),
        ("Adam", {"amsgrad": True}, True),
        ("AdamW", {}, True),
        ("RMSprop", {"momentum": 0.5, "centered": True}, True),
        ("RMSprop", {}, True),
        ("SGD", {"momentum": 0.5, "nesterov": True}, True),
        ("Adamax", {}, False),
    ],
)
def test_sparse_update_with_duplicate_indices_matches_eager(name, options, is_compiled):
    def train_table(wrap_step):
        table = tf.Variable(np.linspace(-1, 1, 120, dtype="float32").reshape(40, 3))
        optimizer = getattr(tf_keras.optimizers, name)(0.1, **options)

        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(tf.gather(table, ids) * tf.range(1.0, 5)[:, None]))
            optimizer.apply_gradients([(tape.gradient(loss, table), table)])

        run_step = wrap_step(step, [table, optimizer])
        for ids in [3, 7, 3, 39], [0, 0, 0, 0], [7, 3, 5, 7]:
            run_step(tf.constant(ids))
        return table, run_step

    actual, run_step = train_table(lambda step, state: loops.Loop(step, state).run_step)
    expected, _ = train_table(lambda step, _: step)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (run_step.__self__.fallback_ops == []) == is_compiled
