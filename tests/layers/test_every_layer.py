"""Tests every layer in each execution mode, and through saving, export and Keras's ModuleLayer."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers
from fusetape.kernels import get_activation
from fusetape.kernels.activations.formulas import BUILT_IN_FUNCTIONS

FEATURES = np.random.default_rng(0).normal(size=(50, 4))
DAYS = layers.Dates.columns(np.arange("2020", "2022", 50, dtype="datetime64[h]"))
LAYER_FACTORIES = {
    "Activation": lambda: layers.Activation("gelu"),
    "Attention": lambda: layers.Attention(2, num_key_value_heads=1, dropout=0.5, is_causal=True, rotary=True),
    "CategoryEmbedding": lambda: layers.Sequential([tf.round, layers.CategoryEmbedding([2, 3, 1], 2)]),
    "Columns": lambda: layers.Columns([layers.Dense(2), layers.Activation("relu")], [[3, 0], range(4)]),
    "Dates": lambda: layers.Dates(4, local_bins=8).adapt(DAYS),
    "Dense": lambda: layers.Dense(3, "mish", kernel_regularizer="l2", bias_initializer="random_normal"),
    "Dropout": lambda: layers.Dropout(0.5),
    "Embedding": lambda: layers.Embedding(5, 3, embeddings_regularizer="l2", mask_zero=True),
    "Ensemble": lambda: layers.Ensemble([layers.Dense(2, "softmax") for _ in range(2)]),
    "Flatten": layers.Flatten,
    "GatedDense": lambda: layers.GatedDense(3, kernel_constraint="non_neg"),
    "LayerNorm": lambda: layers.LayerNorm(center=False),
    "MixtureOfExperts": lambda: layers.MixtureOfExperts([layers.Dense(2, "relu") for _ in range(3)]),
    "OneHot": lambda: layers.Sequential([tf.nn.relu, layers.OneHot([2, 3])]),
    "PiecewiseLinear": lambda: layers.PiecewiseLinear(4).adapt(np.where(FEATURES > 1, np.nan, FEATURES / 3)),
    "RMSNorm": layers.RMSNorm,
    "Residual": lambda: layers.Residual([layers.Dense(3), layers.Dense(4)]),
    "Sequential": lambda: layers.Sequential(
        [layers.Dense(4, dtype="mixed_bfloat16"), layers.Dense(2, "softmax")]
    ),
    "Switch": lambda: layers.Switch([layers.Dense(2), layers.GatedDense(2), layers.Dense(2, "relu")]),
    "TiedOutput": lambda: layers.TiedOutput(layers.Embedding(5, 4)),
}


def create_inputs(layer_name, batch_size):
    x = np.random.default_rng(batch_size).normal(size=(batch_size, 2, 4)).astype("float32")
    if layer_name == "Dates":
        return np.where(x[:, 0, :1] > 1, np.nan, DAYS[::50][:batch_size])
    if layer_name == "PiecewiseLinear":
        return np.where(x > 1, np.nan, x)
    if layer_name == "Embedding":
        return np.arange(batch_size * 2, dtype="int32").reshape(batch_size, 2) % 5
    if layer_name == "Switch":
        return [x, np.arange(batch_size, dtype="int32") % 3]
    return x


@pytest.fixture(params=LAYER_FACTORIES)
def layer_case(request):
    """Each layer, with an input and its eager output."""
    layer = LAYER_FACTORIES[request.param]()
    x = create_inputs(request.param, 5)
    return layer, x, layer(x)


def run_tflite(path, x):
    with pytest.warns(UserWarning, match="LiteRT|deprecated"):
        runner = tf.lite.Interpreter(str(path)).get_signature_runner()
    inputs = dict(zip(sorted(runner.get_input_details()), tf.nest.flatten(x), strict=True))
    (y,) = runner(**inputs).values()
    return y


def test_every_exported_layer_has_a_factory():
    assert set(LAYER_FACTORIES) == {name for name in layers.__all__ if name[0].isupper()} - {"Layer"}


@pytest.mark.fast_cases("*-xla")
def test_output_matches_eager(layer_case, execution_mode):
    layer, x, expected = layer_case
    np.testing.assert_allclose(execution_mode(lambda x: layer(x))(x), expected, atol=1e-5)


def test_save_and_load_preserve_class_output_and_losses(layer_case, tmp_path):
    layer, x, expected = layer_case
    layers.save(layer, tmp_path / "model.fusetape")
    loaded = layers.load(tmp_path / "model.fusetape")
    assert type(loaded) is type(layer)
    np.testing.assert_array_equal(loaded(x), expected)
    np.testing.assert_allclose(loaded.losses, layer.losses)


@pytest.mark.fast_cases("Dense")
def test_exported_model_accepts_any_batch_size(layer_case, tmp_path):
    layer, _, _ = layer_case
    layers.export(layer, tmp_path / "saved_model")
    layers.export(layer, tmp_path / "model.tflite")
    graph_bytes = (tmp_path / "saved_model/saved_model.pb").read_bytes()
    disabled_compile_attribute = b"_XlaMustCompile\x12\x02(\x00"
    assert b"Xla" not in graph_bytes.replace(disabled_compile_attribute, b"")
    saved_model = tf.saved_model.load(tmp_path / "saved_model")
    for batch_size in (1, 7):
        x = create_inputs(type(layer).__name__, batch_size)
        np.testing.assert_allclose(saved_model(x), layer(x), atol=1e-5)
        np.testing.assert_allclose(run_tflite(tmp_path / "model.tflite", x), layer(x), atol=1e-5)


@pytest.mark.slow
def test_every_activation_converts_to_tflite(tmp_path):
    names = [name for name in BUILT_IN_FUNCTIONS if name not in ("threshold", "exponential")]

    class AllActivations(layers.Layer):
        def call(self, x):
            return tf.concat([get_activation(name)(x) for name in names], 1)

    model = AllActivations()
    x = np.array([[-200, -3, -0.7, 0.2, 4, 200]], "float32")
    expected = model(x)
    layers.export(model, tmp_path / "model.tflite")
    np.testing.assert_allclose(run_tflite(tmp_path / "model.tflite", x), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.fast_cases("Dense-*")
def test_module_layer_tracks_weights_and_reloads(layer_case, keras_variant, tmp_path):
    layer, x, expected = layer_case
    keras = keras_variant.keras
    inputs = tf.nest.map_structure(lambda array: keras.Input(array.shape[1:], dtype=array.dtype.name), x)
    model = keras.Model(inputs, keras_variant.fusetape_layers.ModuleLayer(layer)(inputs))
    assert len(model.trainable_weights) == len(layer.variables)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(x), expected, atol=1e-6)


@pytest.mark.slow
def test_blockwise_attention_converts_to_tflite(tmp_path, rng):
    layer = layers.Attention(1, is_causal=True)
    x = rng.normal(size=(2, 750, 2)).astype("float32")
    expected = layer(x)
    layers.export(layer, tmp_path / "model.tflite")
    np.testing.assert_allclose(run_tflite(tmp_path / "model.tflite", x), expected, atol=1e-5)
