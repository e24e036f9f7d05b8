"""Tests the layers of a transformer: Embedding, TiedOutput, Attention, RMSNorm and Residual."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops

LOSS = "sparse_categorical_crossentropy"

# The Keras layers of the reference models emit this warning.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


def create_padded_ids(rng, batch_size, max_length=6):
    ids = rng.integers(1, 9, (batch_size, max_length))
    lengths = rng.integers(1, max_length + 1, (batch_size, 1))
    return np.where(np.arange(max_length) < lengths, ids, 0)


def build_language_model(**attention_options):
    embedding = layers.Embedding(9, 8, "random_normal", mask_zero=True)
    attention = layers.Residual([layers.RMSNorm(), layers.Attention(2, **attention_options)])
    feed_forward = layers.Residual(layers.Dense(8, "gelu"))
    return layers.Sequential([embedding, attention, feed_forward, layers.TiedOutput(embedding)])


def build_keras_language_model():
    """Returns the Keras equivalent of `build_language_model(is_causal=True)`."""
    embedding = keras.layers.ReversibleEmbedding(9, 8, mask_zero=True)
    ids = keras.Input((6,), dtype="int32")
    hidden = embedding(ids)
    normalized = keras.layers.RMSNormalization()(hidden)
    mask = keras.ops.not_equal(ids, 0)
    attention = keras.layers.MultiHeadAttention(2, 4)
    hidden = hidden + attention(
        normalized, normalized, query_mask=mask, value_mask=mask, use_causal_mask=True
    )
    hidden = hidden + keras.layers.Dense(8, "gelu")(hidden)
    return keras.Model(ids, embedding(hidden, reverse=True))


@pytest.mark.slow
def test_training_padded_transformer_matches_keras(rng):
    x = create_padded_ids(rng, 16)
    y = rng.integers(9, size=(16, 6))
    reference = build_keras_language_model()
    model = build_language_model(is_causal=True)
    model(x)
    model.set_weights(reference.get_weights())
    optimizer = keras.optimizers.Adam(0.01)
    loss_function = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function(autograph=False)
    def run_reference_step():
        with tf.GradientTape() as tape:
            loss = loss_function(y[x > 0], reference(x)[x > 0])
        optimizer.apply(tape.gradient(loss, reference.trainable_weights), reference.trainable_weights)
        return loss

    trainer = loops.Trainer(model, LOSS, keras.optimizers.Adam(0.01))
    history = trainer.fit(x, y, epochs=30, batch_size=16, verbose=0)
    np.testing.assert_allclose(history["loss"], [run_reference_step() for _ in range(30)], atol=1e-4)
    assert trainer.jit_compiled
    assert history["loss"][-1] < 0.9 * history["loss"][0]


def test_padded_transformer_output_matches_keras(rng):
    x = create_padded_ids(rng, 4)
    reference = build_keras_language_model()
    model = build_language_model(is_causal=True)
    model(x)
    model.set_weights(reference.get_weights())
    np.testing.assert_allclose(model(x)[x > 0], reference(x)[x > 0], atol=1e-5)


def test_grouped_query_cross_attention_matches_keras(rng):
    x, context = (tf.constant(rng.normal(size=shape), tf.float32) for shape in [(2, 3, 8), (2, 5, 6)])
    context._keras_mask = tf.sequence_mask([5, 2])
    reference = keras.layers.GroupQueryAttention(3, 4, 2, bias_initializer="random_normal")
    expected = reference(x, context)
    layer = layers.Attention(4, 3, num_key_value_heads=2)
    layer([x, context])
    layer.set_weights(reference.get_weights())
    np.testing.assert_allclose(layer(x, context), expected, atol=1e-5)


def test_rotary_attention_depends_only_on_relative_positions(rng):
    model = build_language_model(rotary=True)
    ids = rng.integers(1, 9, 4)
    model.layers[0].embeddings_initializer = keras.initializers.RandomNormal(stddev=1)
    left_aligned, right_aligned = model(np.array([[*ids, 0, 0, 0], [0, 0, 0, *ids]]))
    np.testing.assert_allclose(left_aligned[:4], right_aligned[3:], atol=1e-4)

    separated = model(np.array([[*ids[:2], 0, 0, 0, *ids[2:]]]))[0]
    assert np.abs(separated[:2] - left_aligned[:2]).max() > 0.01

    unknown_length_model = tf.function(model, input_signature=[tf.TensorSpec([1, None], tf.int64)])
    np.testing.assert_allclose(unknown_length_model(ids[None])[0], left_aligned[:4], atol=1e-4)


def test_attention_dropout_applies_only_in_training(rng):
    layer = layers.Attention(2, dropout=0.5)
    x = rng.normal(size=(2, 5, 4))
    training_output = layer(x, training=True)
    inference_output = layer(x)
    assert not np.allclose(training_output, layer(x, training=True))
    assert not np.allclose(training_output, inference_output)
    np.testing.assert_array_equal(layer(x, training=tf.constant(False)), inference_output)


def test_save_and_load_preserve_weight_tying_and_mask(tmp_path, rng):
    model = build_language_model()
    x = create_padded_ids(rng, 3)
    expected = model(x)
    layers.save(model, tmp_path / "model.fusetape")
    loaded = layers.load(tmp_path / "model.fusetape")
    assert loaded.layers[-1].embedding is loaded.layers[0]
    actual = loaded(x)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(actual._keras_mask, x > 0)


@pytest.mark.fast_cases("-1")
@pytest.mark.parametrize("invalid_id", [9, -1, 1.5])
def test_out_of_range_id_raises_or_is_nan(invalid_id):
    layer = layers.Embedding(9, 2)
    ids = np.array([[1], [invalid_id]], "float32")
    message = f"id {invalid_id} is out of range: embedding takes integers from 0 to 8"
    with pytest.raises(ValueError, match=message):
        layer(ids)
    with pytest.raises(ValueError, match=message):
        loops.Trainer(layer, "mse").fit(ids, np.zeros((2, 1, 2)), verbose=0)
    y = tf.function(layer, jit_compile=True)(ids)
    assert np.isnan(y).any((1, 2)).tolist() == [False, True]


def test_mixed_precision_does_not_round_ids_or_residual_input():
    # bfloat16 rounds 257 to 256.
    embedding = layers.Embedding(300, 2, dtype="mixed_bfloat16")
    np.testing.assert_array_equal(embedding(np.array([257.0])), embedding(np.array([257])))
    residual = layers.Residual(layers.Dense(1, kernel_initializer="zeros", dtype="mixed_bfloat16"))
    assert residual(np.array([[257.0]], "float32")).numpy().item() == 257


def test_residual_raises_instead_of_broadcasting():
    with pytest.raises(ValueError, match=r"map \(2, 3\) to \(2, 1\)"):
        layers.Residual(layers.Dense(1))(tf.ones((2, 3)))


def test_attention_accepts_explicit_mask(rng):
    layer = layers.Attention(2)
    x = rng.normal(size=(1, 4, 4))
    np.testing.assert_allclose(layer(x, mask=np.array([[1, 1, 0, 0]]))[:, :2], layer(x[:, :2]), atol=1e-6)


@pytest.mark.fast_cases("keras")
def test_tied_weights_must_be_in_one_module_layer(keras_variant, tmp_path):
    embedding = layers.Embedding(9, 4)
    ids = np.ones((2, 3), "int32")

    def build_model(*modules):
        module_layers = [keras_variant.fusetape_layers.ModuleLayer(module) for module in modules]
        model = keras_variant.keras.Sequential(
            [keras_variant.keras.Input((3,), dtype="int32"), *module_layers]
        )
        model.compile("sgd", LOSS)
        return model

    def fit_model(model):
        model.fit(ids, ids, verbose=0)

    def save_model(model):
        model.save(tmp_path / "model.keras")

    for use_model in fit_model, save_model:
        with pytest.raises(ValueError, match="shares .*embedding/embeddings with another ModuleLayer"):
            use_model(build_model(embedding, layers.TiedOutput(embedding)))
        use_model(build_model(layers.Sequential([embedding, layers.TiedOutput(embedding)])))
