"""Compares optimizers that differ from Keras 3's usual interface with `Model.fit`."""

import pickle

import keras
import numpy as np
import pytest
import tf_keras

from fusetape import layers, loops

FIT_OPTIONS = {"batch_size": 50, "shuffle": False, "verbose": 0}


def build_model(keras_module):
    dense = keras_module.layers.Dense(1, kernel_initializer="ones")
    return keras_module.Sequential([keras_module.Input((6,)), dense])


def train_reference(keras_module, optimizer, data, epochs=2):
    model = build_model(keras_module)
    model.compile(optimizer, "mse")
    model.fit(*data, epochs=epochs, **FIT_OPTIONS)
    return model


def assert_weights_close(model, expected_model):
    for actual, expected in zip(model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.fast_cases("optimizer_map")
@pytest.mark.parametrize("uses_function", [False, True], ids=["optimizer_map", "function"])
def test_multi_optimizer_assigns_the_moving_average_of_an_inner_optimizer(uses_function, classification_data):
    def build_optimizer():
        ema_optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8)
        mapping = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), {".*kernel": ema_optimizer})
        return keras.optimizers.MultiOptimizer(mapping.__call__ if uses_function else mapping)

    trainer = loops.Trainer(build_model(keras), "mse", build_optimizer(), jit_compile=False)
    trainer.fit(*classification_data, epochs=2, **FIT_OPTIONS)
    assert_weights_close(trainer.model, train_reference(keras, build_optimizer(), classification_data))


def test_optimizer_v2_applies_the_gradient():
    model = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    trainer = loops.Trainer(model, "mae", tf_keras.optimizers.legacy.SGD(0.5), run_eagerly=True)
    trainer.fit([[1.0]], [1.0], verbose=0)
    np.testing.assert_allclose(model.kernel, [[0.5]])


@pytest.mark.slow
def test_optimizer_v2_trains_pickles_and_resumes(classification_data, tmp_path):
    def build_optimizer():
        return tf_keras.optimizers.legacy.Adam(tf_keras.optimizers.schedules.CosineDecay(0.1, 20))

    for epochs in (1, 2):
        trainer = loops.Trainer(build_model(tf_keras), "mse", build_optimizer())
        trainer.fit(*classification_data, epochs=epochs, checkpoint_dir=tmp_path, **FIT_OPTIONS)
    trainer = pickle.loads(pickle.dumps(trainer))
    trainer.fit(*classification_data, epochs=2, **FIT_OPTIONS)
    expected_model = train_reference(tf_keras, build_optimizer(), classification_data, epochs=4)
    assert_weights_close(trainer.model, expected_model)


@pytest.mark.fast_cases("keras")
def test_pickle_keeps_the_slots_of_an_optimizer_that_keras_built(keras_variant, classification_data):
    optimizer = keras_variant.keras.optimizers.Adam(0.1)
    model = train_reference(keras_variant.keras, optimizer, classification_data)
    trainer = pickle.loads(pickle.dumps(loops.Trainer(model, "mse", model.optimizer, jit_compile=False)))
    trainer.fit(*classification_data, epochs=2, **FIT_OPTIONS)
    model.fit(*classification_data, epochs=2, **FIT_OPTIONS)
    assert_weights_close(trainer.model, model)
