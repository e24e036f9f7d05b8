"""Neither tracing a model nor padding a batch changes a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers.introspection.batch_independence import is_batch_independent
from fusetape.loops.engine.compiler import Compiler

X = np.random.default_rng(0).normal(size=(60, 3, 2)).astype("float32")


def create_stateful_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(batch_shape=(6, 3, 2)), keras.layers.LSTM(1, stateful=True)])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_stateful_lstm_predicts_as_in_keras(run_eagerly):
    expected = create_stateful_model().predict(X[:18], batch_size=6, verbose=0)
    predictor = loops.Predictor(create_stateful_model(), run_eagerly=run_eagerly)
    np.testing.assert_allclose(predictor(X[:18], batch_size=6), expected, atol=1e-5)


@pytest.mark.slow
def test_a_stateful_lstm_trains_and_validates_as_in_keras():
    data = X[:18], X[:18, 0, :1]
    options = {"batch_size": 6, "shuffle": False, "validation_data": data, "verbose": 0}
    model = create_stateful_model()
    model.compile("sgd", "mse")
    expected = model.fit(*data, **options).history
    actual = loops.Trainer(create_stateful_model(), "mse", "sgd").fit(*data, **options)
    assert actual == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}


def center_rows(x):
    return x - tf.reduce_mean(x, 0)


def test_batch_statistics_see_no_padding_and_many_sizes_share_a_trace(monkeypatch):
    xla_flags = []
    trace_function = Compiler.trace_function

    def record_trace(compiler, *args):
        xla_flags.append(compiler.uses_xla)
        return trace_function(compiler, *args)

    monkeypatch.setattr(Compiler, "trace_function", record_trace)
    predictor = loops.Predictor(layers.Sequential([center_rows]))
    for example_count in range(2, 14):
        np.testing.assert_allclose(predictor(X[:example_count]), center_rows(X[:example_count]), atol=1e-6)
    assert xla_flags == [True] * 8 + [False]
    expected = np.concatenate([center_rows(X[:40]), center_rows(X[40:])])
    np.testing.assert_allclose(predictor(X, batch_size=40), expected, atol=1e-6)
    np.testing.assert_allclose(
        predictor(tf.data.Dataset.from_tensor_slices(X).batch(40)), expected, atol=1e-6
    )


def test_only_known_layers_are_batch_independent(keras_variant):
    keras_layers = keras_variant.keras.layers
    inputs = keras_variant.keras.Input((4,))
    independent = [
        layers.Sequential([layers.Dense(2, "mish"), layers.Dropout(0.1), keras_layers.BatchNormalization()]),
        keras_variant.keras.Sequential(
            [inputs, keras_layers.Dense(2, "relu"), keras_variant.fusetape_layers.Dense(2, "softmax")]
        ),
    ]
    dependent = [
        keras_variant.keras.Model(inputs, keras_layers.BatchNormalization()(inputs, training=True)),
        layers.Sequential([keras_layers.Lambda(center_rows)]),
        layers.Dense(2, center_rows),
        layers.Sequential([tf.cumsum]),
        keras_layers.GRU(2, stateful=True),
        keras_layers.LayerNormalization([0, 1]),
    ]
    assert list(map(is_batch_independent, independent + dependent)) == [True] * 2 + [False] * 6


def test_outputs_of_another_width_in_a_later_batch_are_rejected():
    predictor = loops.Predictor(layers.Sequential([lambda x: x[:, : tf.cast(x[0, 0], tf.int32)]]))
    with pytest.raises(ValueError, match=r"\(2,\) in the first batch, and \(1,\)"):
        predictor(np.array([[2.0, 5], [1, 7]]), batch_size=1)


def test_float64_tensors_keep_their_precision_and_arrays_become_float32():
    times = np.array([[1.7e9, 1.7e9 + 30]])

    def subtract_columns(x):
        return x[:, 1] - x[:, 0]

    class Difference(tf.Module):
        def __call__(self, x):
            return subtract_columns(x)

    loop = loops.Loop(subtract_columns)
    predictor = loops.Predictor(Difference())
    for data, expected in (tf.constant(times), 30), (times, 0):
        assert loop.run_step(data)[0] == expected
        assert loop.run(data, verbose=0)["loss"] == [expected]
        assert predictor(data)[0] == expected


@pytest.mark.slow
def test_predictor_runs_plain_function_without_padding():
    scale = tf.Variable(2.0, dtype=tf.float64)

    def center_rows(x, training=True):
        assert not training
        return scale * (x - tf.reduce_mean(x, 0))

    x = np.arange(6.0).reshape(3, 2) / 7
    predictor = loops.Predictor(center_rows)
    np.testing.assert_allclose(predictor(x), 2 * (x - x.mean(0)), atol=1e-15)
    scale.assign(3.0)
    np.testing.assert_allclose(predictor(x), 3 * (x - x.mean(0)), atol=1e-15)
    with pytest.raises(TypeError, match="must be a layer, a callable module or a function"):
        loops.Predictor(layers.Dense)


@pytest.mark.slow
def test_predictor_builds_layer_that_function_references():
    layer = layers.Dense(3)
    x = np.ones((5, 2), "float32")
    np.testing.assert_allclose(loops.Predictor(lambda x: 2 * layer(x))(x), 2 * layer(x), rtol=1e-6)
