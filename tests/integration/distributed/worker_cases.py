"""What only several workers can get wrong: they differ in their weights, seeds, steps or data."""

import logging

import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops

X = np.arange(12, dtype="float32").reshape(6, 2)


def create_loop(strategy, factor=1.0, initial_value=0.0, **options):
    total = tf.Variable(initial_value)  # outside the scope, which would broadcast its value
    with strategy.scope():
        return loops.Loop(lambda x: total.assign_add(tf.reduce_sum(factor * x)) + 0, [total], **options)


def test_workers_start_from_the_values_of_the_chief(strategy, worker_index):
    loop = create_loop(strategy, initial_value=100.0 * (worker_index + 1))
    loop.run(X, batch_size=2, verbose=0)
    assert loop.state[0] == 100 + X.sum()


def test_different_seeds_are_rejected(strategy, worker_index):
    with pytest.raises(ValueError, match=r"same seed. Received: seeds=\[0, 1\]"):
        create_loop(strategy, seed=worker_index)


def test_different_steps_are_rejected(strategy, worker_index):
    with pytest.raises(ValueError, match="traced different steps"):
        create_loop(strategy, factor=2.0 + worker_index).run(X, verbose=0)


def test_different_numbers_of_batches_are_rejected(strategy, worker_index):
    with pytest.raises(ValueError, match="differ in shape or number"):
        create_loop(strategy).run(X[2 * worker_index :], batch_size=2, verbose=0)


def test_different_data_is_reported(strategy, worker_index, caplog):
    with caplog.at_level(logging.WARNING):
        create_loop(strategy).run(X + worker_index, verbose=0)
    assert "The workers' batches differ, so the result is not that of one device" in caplog.text
