"""Stateful random ops sample from the seed of the run."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
# Each returns nine samples.
STATEFUL_OPS = {
    "normal": lambda: tf.random.normal([9]),
    "integers": lambda: tf.random.uniform([9], 0, 99, tf.int32),
    "shuffle": lambda: tf.random.shuffle(tf.range(9)),
    "categorical": lambda: tf.random.categorical(tf.zeros((9, 99)), 1),
    "gamma": lambda: tf.random.gamma([3], [1.0, 2.0, 3.0]),
    "poisson": lambda: tf.random.poisson([3], [10.0, 20.0, 30.0]),
}


class Noise(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


@pytest.mark.fast_cases("normal-auto")
@pytest.mark.parametrize("jit_compile", ["auto", False])
@pytest.mark.parametrize("name", STATEFUL_OPS)
def test_stateful_op_follows_seed_and_resumes_from_checkpoint(name, jit_compile, tmp_path):
    def run_step(x):
        samples = tf.cast(tf.reshape(STATEFUL_OPS[name](), [9]), tf.float32)
        return tf.reduce_sum(samples * tf.range(9.0))

    def compute_losses(seed, epochs, checkpoint_dir=None):
        loop = loops.Loop(run_step, seed=seed, jit_compile=jit_compile)
        return loop.run([0.0], epochs, checkpoint_dir=checkpoint_dir, verbose=0)["loss"]

    expected = compute_losses(seed=0, epochs=4)
    assert len(set(expected)) > 2
    compute_losses(seed=0, epochs=2, checkpoint_dir=tmp_path)
    assert compute_losses(seed=0, epochs=4, checkpoint_dir=tmp_path) == expected
    assert compute_losses(seed=1, epochs=4) != expected


@pytest.mark.slow
def test_trainer_seed_determines_keras_random_layers(keras_variant, classification_data):
    x, labels = classification_data
    keras_layers = keras_variant.keras.layers

    def compute_losses(seed):
        keras.utils.set_random_seed(np.random.default_rng().integers(2**31).item())
        model = layers.Sequential(
            [
                keras_layers.GaussianNoise(0.5),
                keras_layers.Dropout(0.2),
                keras_layers.Reshape((3, 2)),
                keras_layers.SimpleRNN(2, recurrent_dropout=0.5),
                layers.Dense(3),
            ]
        )
        trainer = loops.Trainer(model, "sparse_categorical_crossentropy", seed=seed)
        trainer.predict(x[:1])
        model.set_weights([np.full(w.shape, 0.3) + np.arange(w.shape[-1]) / 9 for w in model.get_weights()])
        return trainer.fit(x, labels, batch_size=50, verbose=0)["loss"]

    assert compute_losses(0) == compute_losses(0) != compute_losses(1)


def test_global_seed_determines_loop_samples():
    def sample_with_global_seed(seed):
        tf.random.set_seed(seed)
        return loops.Loop(lambda: tf.random.uniform([3])).run_step().numpy().tolist()

    assert sample_with_global_seed(1) == sample_with_global_seed(1) != sample_with_global_seed(2)


@pytest.mark.slow
def test_global_seed_determines_weights_shuffling_and_noise():
    def train_and_predict(seed):
        tf.random.set_seed(seed)
        trainer = loops.Trainer(layers.Sequential([Noise(), layers.Dense(1)]), "mse")
        history = trainer.fit(X, X[:, :1], batch_size=4, verbose=0)
        return history["loss"], trainer.predict(X).tolist()

    assert train_and_predict(1) == train_and_predict(1) != train_and_predict(2)


def test_predictor_seed_determines_noise():
    def predict_noise(**options):
        return loops.Predictor(Noise(), **options)(X).tolist()

    assert predict_noise(seed=1) == predict_noise(seed=1) != predict_noise(seed=2)
    assert predict_noise() != predict_noise()


@pytest.mark.slow
def test_resumed_run_reproduces_validation_noise(tmp_path):
    def train_model(epochs, directory_name):
        trainer = loops.Trainer(layers.Sequential([Noise(), layers.Dense(1)]), "mse", seed=0)
        data = (X, X[:, :1])
        checkpoint_dir = tmp_path / directory_name
        return trainer.fit(*data, epochs, validation_data=data, checkpoint_dir=checkpoint_dir, verbose=0)

    train_model(2, "resumed")
    assert train_model(4, "resumed") == train_model(4, "uninterrupted")
