"""Tests the key-value cache, the position offset and the query-by-key mask of Attention."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops


def build_attention(**options):
    layer = layers.Attention(4, 6, **{"num_key_value_heads": 2, "is_causal": True, "rotary": True} | options)
    layer.build((None, None, 8))
    return layer


@pytest.fixture
def x(rng):
    return tf.constant(rng.normal(size=(2, 7, 8)), tf.float32)


@pytest.mark.fast_cases("eager")
def test_cached_chunks_match_the_whole_sequence(execution_mode, x, rng):
    layer = build_attention(activity_regularizer="l2")
    mask = np.arange(7) >= [[0], [2]]
    attention_mask = rng.random((2, 7, 9)) > 0.2

    @execution_mode
    def run_chunks(x):
        cache = layer.create_cache(2, 9)
        outputs = []
        for chunk in (slice(0, 4), slice(4, 5), slice(5, 7)):
            y, cache = layer(
                x[:, chunk], mask=mask[:, chunk], attention_mask=attention_mask[:, chunk], cache=cache
            )
            outputs.append(y)
        return tf.concat(outputs, 1), cache.length

    actual, length = run_chunks(x)
    assert length == 7
    np.testing.assert_allclose(actual, layer(x, mask=mask, attention_mask=attention_mask[..., :7]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [2, 16, 38])
def test_native_kernel_matches_the_whole_sequence(depth, rng):
    attention = layers.Attention(4, depth, num_key_value_heads=2, is_causal=True, rotary=True)
    attention.build((None, None, 8))

    class Decoder(layers.Layer):
        def call(self, x):
            mask = x[..., 0] > -0.5
            first, cache = attention(x[:, :18], mask=mask[:, :18], cache=attention.create_cache(4, 37))
            second, _ = attention(x[:, 18:], mask=mask[:, 18:], cache=cache)
            return tf.concat([first, second], 1)

    x = rng.normal(size=(4, 37, 8)).astype("float32")
    x[0, :3, 0] = -1
    expected = attention(x, mask=x[..., 0] > -0.5)
    np.testing.assert_allclose(loops.Predictor(Decoder())(x), expected, atol=1e-5)


def test_full_cache_raises_or_gives_nan_under_xla(x):
    layer = build_attention()
    _, cache = layer(x, cache=layer.create_cache(2, 7))
    with pytest.raises(loops.CheckError, match="is full"):
        layer(x[:, :1], cache=cache)
    y, _ = tf.function(layer, jit_compile=True, autograph=False)(x[:, :1], cache=cache)
    assert np.isnan(y).all()


def test_invalid_use_of_a_cache_raises(x):
    layer = build_attention(dropout=0.5)
    cache = layer.create_cache(2, 7)
    with pytest.raises(ValueError, match="is_causal=False"):
        build_attention(is_causal=False)(x, cache=cache)
    with pytest.raises(ValueError, match="dropout"):
        layer(x, cache=cache, training=True)
    with pytest.raises(ValueError, match="either `cache` or `position_offset`"):
        layer(x, cache=cache, position_offset=2)
    with pytest.raises(ValueError, match=r"keys of shape \(1, 2, None, 6\)"):
        layer(x[:1], cache=cache)
    with pytest.raises(ValueError, match="context must have the length"):
        layer([x, x[:, :2]], cache=cache)
    with pytest.raises(ValueError, match="must be built"):
        layers.Attention(1).create_cache(1, 1)


@pytest.mark.parametrize("offset", [0, 4, np.int64(5)])
@pytest.mark.parametrize("convert", [lambda offset: offset, tf.constant], ids=["number", "tensor"])
def test_position_offset_aligns_queries_with_the_context(offset, convert, x):
    layer = build_attention()
    actual = layer([x[:, offset : offset + 2], x], position_offset=convert(offset))
    np.testing.assert_allclose(actual, layer(x)[:, offset : offset + 2], atol=1e-5)


def test_causal_attention_of_unequal_lengths_raises_but_loads(x, tmp_path):
    layer = layers.Attention(2, is_causal=True)
    inputs = [x[:, :1], x]
    expected = layer(inputs, position_offset=0)
    for function in (layer, tf.function(layer, autograph=False)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Pass `position_offset`"):
            function(inputs)
    layers.save(layer, tmp_path / "model.fusetape")
    np.testing.assert_array_equal(
        layers.load(tmp_path / "model.fusetape")(inputs, position_offset=0), expected
    )


def test_module_layer_of_unequal_lengths_builds_and_loads(keras_variant, x, tmp_path):
    """`build` calls the layer on zeros, without the `position_offset` of the real call."""
    keras_module = keras_variant.keras
    layer = layers.Attention(2, is_causal=True)
    inputs = [keras_module.Input((2, 8)), keras_module.Input((7, 8))]
    wrapper = keras_variant.fusetape_layers.ModuleLayer(layer)
    outputs = [wrapper(inputs, position_offset=5), wrapper(inputs)]  # earlier releases stored the second
    keras_module.Model(inputs, outputs).save(tmp_path / "model.keras")

    loaded_wrapper = keras_module.models.load_model(tmp_path / "model.keras").layers[-1]
    arguments = [x[:, 5:], x]
    np.testing.assert_allclose(loaded_wrapper(arguments, position_offset=5), layer(x)[:, 5:], atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass `position_offset`"):
        loaded_wrapper.module(arguments)


def test_module_layer_builds_with_one_unknown_length(keras_variant, x):
    """`build` uses size 1 for an unknown length, although the real lengths are equal."""

    class CausalKernel(tf.Module):
        def __call__(self, inputs):
            query, key = (tensor[:, :, None] for tensor in inputs)
            return kernels.attention(query, key, key, is_causal=True)

    wrapper = keras_variant.fusetape_layers.ModuleLayer(CausalKernel())
    wrapper([keras_variant.keras.Input((None, 8)), keras_variant.keras.Input((7, 8))])
    np.testing.assert_allclose(wrapper([x, x]), CausalKernel()([x, x]), atol=1e-6)


def test_attention_mask_matches_keras(x, rng):
    reference = keras.layers.MultiHeadAttention(2, 4)  # as many heads as examples, which could hide a mix-up
    mask = (rng.random((2, 7, 7)) > 0.5) | np.eye(7, dtype=bool)
    expected = reference(x, x, attention_mask=mask, use_causal_mask=True)
    layer = layers.Attention(2, is_causal=True)
    layer(x)
    layer.set_weights(reference.get_weights())
    np.testing.assert_allclose(layer(x, attention_mask=mask), expected, atol=1e-5)
    with pytest.raises(TypeError, match="must be boolean"):
        layer(x, attention_mask=mask.astype("float32"))


def test_module_layer_forwards_the_arguments(keras_variant, x, rng):
    layer = build_attention()
    wrapper = keras_variant.fusetape_layers.ModuleLayer(layer)
    mask = tf.constant(rng.random((2, 7, 7)) > 0.3)
    x._keras_mask = tf.constant(np.arange(7) >= [[0], [2]])
    np.testing.assert_allclose(wrapper(x, attention_mask=mask), layer(x, attention_mask=mask), atol=1e-6)
    y, cache = wrapper(x, cache=layer.create_cache(2, 7))
    np.testing.assert_allclose(y, layer(x), atol=1e-5)
    assert cache.length == 7

    inputs = [keras_variant.keras.Input((7, 8)), keras_variant.keras.Input((7, 7), dtype="bool")]
    model = keras_variant.keras.Model(inputs, wrapper(inputs[0], attention_mask=inputs[1]))
    np.testing.assert_allclose(model([x + 0, mask]), layer(x + 0, attention_mask=mask), atol=1e-6)
