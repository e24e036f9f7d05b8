"""Strategies with one device. tests/integration/distributed has those with several."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops


@pytest.fixture
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0"])


def test_mirrored_strategy_matches_training_without_a_strategy(strategy, classification_data):
    def create_trainer(**options):
        model = layers.Dense(3, kernel_regularizer="l2")
        return loops.Trainer(model, "sparse_categorical_crossentropy", "sgd", ["accuracy"], seed=0, **options)

    fit_options = {"epochs": 2, "batch_size": 50, "sample_weight": np.linspace(0, 1, 100), "verbose": 0}
    reference = create_trainer(run_eagerly=True)
    expected = reference.fit(*classification_data, **fit_options)
    with strategy.scope():
        trainer = create_trainer()
    history = trainer.fit(*classification_data, **fit_options)
    assert history == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}
    np.testing.assert_allclose(trainer.model.get_weights()[0], reference.model.get_weights()[0], atol=1e-6)


def test_loop_updates_distributed_variables_inside_and_outside_the_scope(strategy):
    with strategy.scope():
        total = tf.Variable(0.0)
        loop = loops.Loop(lambda x: total.assign_add(tf.reduce_sum(x)) + 0, [total])
        loop.run(np.ones(4), verbose=0)
        assert tf.distribute.get_strategy() is strategy
        assert isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)
    loop.run(np.ones(4), verbose=0)
    assert total.numpy() == 8


def test_entry_points_that_cannot_shard_reject_a_strategy(strategy):
    plain_loop = loops.Loop(lambda x: None)
    with strategy.scope():
        model = layers.Dense(1, input_shape=(6,))
        model.get_weights()
        with pytest.raises(ValueError, match="created without a strategy cannot run under MirroredStrategy"):
            plain_loop.run(np.ones(4))
    with pytest.raises(ValueError, match="run_step cannot run under MirroredStrategy"):
        loops.Loop(lambda x: None, [model]).run_step(1.0)
    with pytest.raises(ValueError, match="lbfgs cannot run under MirroredStrategy"):
        loops.lbfgs(lambda: tf.reduce_sum(model.kernel), model, steps=1)


def test_other_strategies_are_rejected():
    with (
        tf.distribute.OneDeviceStrategy("CPU:0").scope(),
        pytest.raises(ValueError, match="OneDeviceStrategy"),
    ):
        loops.Loop(lambda x: None)
