import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture(scope="session")
def embedding_step_factory():
    """A function that returns a step which trains a new table of shape (100, 4) and returns its value."""

    def create_step(optimizer):
        table = tf.Variable(np.linspace(-1, 1, 400, dtype="float32").reshape(100, 4))
        optimizer.build([table])

        def run_step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(tf.gather(table, ids)))
            optimizer.apply([tape.gradient(loss, table)], [table])
            return table.read_value()

        return run_step

    return create_step
