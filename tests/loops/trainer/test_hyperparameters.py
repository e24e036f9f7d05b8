import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import schedules

from fusetape import layers, loops
from fusetape.loops.engine import compile_cache
from fusetape.loops.trainer import hyperparameters


def count_compiled_programs():
    return len(compile_cache._compiled_keys)


@pytest.mark.slow
def test_changed_hyperparameters_take_effect_without_recompiling(classification_data):
    def train_model(scale, jit_compile=True):
        model = layers.Sequential(
            [
                layers.Dense(5, kernel_regularizer=keras.regularizers.L2(0.1 * scale)),
                layers.Dropout(0.1 * scale, seed=scale),
                keras.layers.Dense(1, activity_regularizer=keras.regularizers.L1(0.1 * scale)),
            ]
        )
        schedule = schedules.ExponentialDecay(0.01 * scale, scale, 0.9)
        optimizer = keras.optimizers.SGD(schedule, weight_decay=scale)
        trainer = loops.Trainer(model, "mse", optimizer, seed=scale, jit_compile=jit_compile)
        return trainer.fit(
            *classification_data, epochs=2, batch_size=50, validation_data=classification_data, verbose=0
        )

    train_model(1)
    program_count = count_compiled_programs()
    history = train_model(2)
    assert count_compiled_programs() == program_count
    expected = train_model(2, jit_compile=False)
    np.testing.assert_allclose(list(history.values()), list(expected.values()), rtol=1e-5)


@pytest.mark.fast_cases("keras")
def test_changed_keras_dropout_rate_takes_effect_without_recompiling(keras_variant):
    def compute_mean_square(rate):
        dropout = keras_variant.keras.layers.Dropout(rate)
        model = layers.Sequential([layers.Dense(1, kernel_initializer="ones"), dropout])
        trainer = loops.Trainer(model, "mse", "sgd")
        return trainer.fit(np.ones((4000, 1)), np.zeros(4000), batch_size=4000, verbose=0)["loss"][0]

    np.testing.assert_allclose(compute_mean_square(0.2), 1 / 0.8, rtol=0.06)
    program_count = count_compiled_programs()
    np.testing.assert_allclose(compute_mean_square(0.5), 1 / 0.5, rtol=0.06)
    assert count_compiled_programs() == program_count


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.CosineDecay(0.1, 9, 0.2, warmup_target=0.3, warmup_steps=2),
        schedules.CosineDecayRestarts(0.1, 3, 2.0, 0.5, 0.1),
        schedules.CosineDecayRestarts(0.1, 3, 1.0),
        schedules.ExponentialDecay(0.1, 3, 0.5, staircase=True),
        schedules.InverseTimeDecay(0.1, 3, 0.5),
        schedules.PiecewiseConstantDecay([3], [0.1, 0.2]),
        schedules.PolynomialDecay(0.1, 5, 0.01, 2.0, cycle=True),
        schedules.PolynomialDecay(0.1, 5),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_captured_schedule_returns_the_same_learning_rates(schedule):
    optimizer = keras.optimizers.SGD(schedule)

    @tf.function(autograph=False)
    def compute_learning_rate(step):
        with hyperparameters.capture_hyperparameters(tf.Module(), optimizer):
            return schedule(step)

    steps = tf.range(12, dtype=tf.int64)
    actual = [compute_learning_rate(step) for step in steps]
    expected = [schedule(step) for step in steps]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-8)
