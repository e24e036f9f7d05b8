"""The Layer base class: building, weights, regularization, the training flag and padding masks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers

PADDED_IDS = np.array([[3, 4, 0, 0, 0]])
UNPADDED_IDS = np.array([[3, 4]])

# Keras 3 warns about any recurrent layer that returns only its last output.
IGNORE_DISCARDED_MASK = pytest.mark.filterwarnings("ignore:Layer '(gru|lstm).*does not support masking")


class Scale(layers.Layer):
    def build(self, input_shape):
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.factor = self.add_weight(shape=input_shape[-1:], initializer="ones", regularizer="l1")
        super().build(input_shape)

    def call(self, x):
        return x * self.factor


class MaskedSum(layers.Layer):
    def call(self, x, mask=None):
        return tf.reduce_sum(x * tf.cast(mask, x.dtype)[..., None], 1)


def test_dense_and_layer_norm_match_keras_with_all_three_regularizers(rng):
    options = {
        "kernel_regularizer": "l2",
        "bias_regularizer": "l1",
        "activity_regularizer": keras.regularizers.L1L2(0.1, 0.2),
    }
    model = layers.Sequential([layers.Dense(4, "tanh", **options), layers.LayerNorm(), layers.Flatten()])
    reference = keras.Sequential(
        [keras.layers.Dense(4, "tanh", **options), keras.layers.LayerNormalization(), keras.layers.Flatten()]
    )
    x = rng.normal(size=(5, 2, 3))
    model(x)
    reference(x)
    reference.set_weights([rng.normal(size=weight.shape) for weight in reference.weights])
    model.set_weights(reference.get_weights())
    np.testing.assert_allclose(model(x), reference(x), atol=1e-5)
    actual_losses = sorted(map(float, model.losses))
    expected_losses = sorted(map(float, reference.losses))
    np.testing.assert_allclose(actual_losses, expected_losses, rtol=1e-5)


def test_custom_layer_follows_keras_conventions():
    layer = Scale(input_shape=(3,))
    assert [weight.shape for weight in layer.get_weights()] == [(3,), ()]
    assert len(layer.trainable_variables) == len(layer.non_trainable_variables) == 1
    assert float(sum(layer.losses)) == pytest.approx(0.03)
    assert layer([[1.0, 2.0, 3.0]]).shape == (1, 3)
    assert Scale(dtype="mixed_bfloat16")(np.ones((1, 3))).dtype == tf.bfloat16


def test_call_after_explicit_build_reuses_the_weights():
    layer = Scale()
    layer.build((None, 3))
    factor = layer.factor
    layer(tf.ones((1, 3)))
    assert layer.factor is factor
    assert len(layer.variables) == 2


def test_reading_unbuilt_weights_raises_with_the_remedy():
    model = layers.Sequential([layers.Dense(2)])
    with pytest.raises(ValueError, match=r"no weights yet.*model.build"):
        model.get_weights()
    model.build((None, 3))
    assert model.count_params() == 8


def test_weights_of_nested_modules_and_keras_layers_are_tracked_and_frozen(keras_variant):
    class PlainModule(tf.Module):
        def __init__(self):
            self.nested = {"a": [[keras_variant.keras.layers.Dense(2)]]}
            self.shift = tf.Variable(1.0)

        def __call__(self, x):
            return self.nested["a"][0][0](x) + self.shift

    model = layers.Sequential([layers.Dense(3), layers.Sequential([PlainModule()])])
    model(tf.ones((1, 4)))
    assert [tuple(weight.shape) for weight in model.trainable_variables] == [(4, 3), (3,), (), (3, 2), (2,)]
    model.trainable = False
    model.layers[0].trainable = True
    assert len(model.trainable_variables) == 2
    assert len(model.variables) == 5


def test_training_flag_propagates_to_sublayers_and_each_call_resamples(execution_mode):
    class OmitsTrainingFlag(layers.Layer):
        def __init__(self):
            super().__init__()
            self.dropout = layers.Dropout(0.5)

        def call(self, x):
            return self.dropout(x)

    model = layers.Sequential([OmitsTrainingFlag()])
    x = tf.ones((1, 100))
    call_model = execution_mode(lambda training: model(x, training=training))
    assert (call_model(False).numpy() == 1).all()
    assert not np.array_equal(call_model(True), call_model(True))


def test_separate_activation_layer_adds_no_xla_fusion():
    def count_fusions(*sublayers):
        model = layers.Sequential(sublayers)
        compiled = tf.function(lambda x: model(x), jit_compile=True)
        hlo = compiled.experimental_get_compiler_ir(tf.ones((8, 8)))("optimized_hlo")
        return hlo.count(" fusion(")

    expected_count = count_fusions(layers.Dense(8, "mish"))
    assert count_fusions(layers.Dense(8), layers.Activation("mish")) == expected_count > 0


def test_set_weights_updates_the_statistics_of_a_nested_normalization():
    model = layers.Sequential([keras.layers.Normalization()])
    x = np.array([[5.0]], "float32")
    model(x)
    model.set_weights([[1.0], [4.0], 0])
    np.testing.assert_allclose(model(x), [[2.0]])


def test_set_weights_is_atomic():
    layer = layers.Dense(2, input_shape=(3,))
    initial_weights = layer.get_weights()
    with pytest.raises(ValueError, match=r"bias has shape \(2,\), but got \(3,\)"):
        layer.set_weights([np.ones((3, 2)), np.ones(3)])
    np.testing.assert_equal(layer.get_weights(), initial_weights)


def test_summary_prints_output_shapes_and_parameter_counts(capsys):
    layers.Sequential([layers.Dense(20, input_shape=(784,)), layers.Dense(10, trainable=False)]).summary()
    text = capsys.readouterr().out
    assert "(None, 20)" in text
    assert "15,910 (15,700 trainable)" in text


@pytest.mark.parametrize(
    ("create_layer", "error_type", "message"),
    [
        (lambda: layers.Dense(0), ValueError, "at least 1"),
        (lambda: layers.Dense(2.5), TypeError, "integer"),
        (lambda: layers.Dense(2, kernel_initializer="glorot"), ValueError, "valid names.*glorot_uniform"),
        (lambda: layers.Dropout(2), ValueError, "between 0 and 1"),
        (lambda: layers.Sequential([layers.Flatten]), TypeError, "must be a layer"),
    ],
    ids=["zero_units", "float_units", "unknown_initializer", "rate_out_of_range", "class_as_layer"],
)
def test_constructor_rejects_invalid_argument(create_layer, error_type, message):
    with pytest.raises(error_type, match=message):
        create_layer()


@IGNORE_DISCARDED_MASK
@pytest.mark.fast_cases("keras-xla-lstm", "*-eager-*", "keras-*-custom")
@pytest.mark.parametrize("mask_consumer", ["lstm", "custom"])
def test_padding_mask_propagates_through_layers(keras_variant, execution_mode, mask_consumer):
    keras_layers = keras_variant.keras.layers
    model = layers.Sequential(
        [
            keras_layers.Embedding(9, 4, mask_zero=True),
            layers.Dense(4, "tanh", dtype="float64"),
            layers.GatedDense(4),
            layers.Dropout(0.5),
            Scale(),
            tf.nn.tanh,
            layers.Sequential([layers.LayerNorm(), layers.Activation("relu")]),
            keras_layers.LSTM(3) if mask_consumer == "lstm" else MaskedSum(),
        ]
    )
    expected = model(UNPADDED_IDS)
    np.testing.assert_allclose(execution_mode(lambda x: model(x))(PADDED_IDS), expected, atol=1e-6)


@IGNORE_DISCARDED_MASK
@pytest.mark.fast_cases("*-eager-*")
@pytest.mark.parametrize("switch_type", ["module", "keras_layer"])
def test_padding_mask_propagates_through_containers_and_into_branches(
    keras_variant, execution_mode, switch_type
):
    keras_layers = keras_variant.keras.layers
    switch_class = layers.Switch if switch_type == "module" else keras_variant.fusetape_layers.Switch
    embedding = keras_layers.Embedding(9, 4, mask_zero=True)
    normalization = keras_variant.fusetape_layers.ModuleLayer(layers.LayerNorm())
    dense_switch = switch_class([layers.Dense(4), layers.Dense(4)])
    recurrent_switch = switch_class([keras_layers.GRU(2), keras_layers.GRU(2)])

    def call_model(ids):
        index = tf.constant([1])
        x = normalization(embedding(ids))
        x = dense_switch([x, index])
        return recurrent_switch([x, index])

    expected = call_model(UNPADDED_IDS)
    np.testing.assert_allclose(execution_mode(call_model)(PADDED_IDS), expected, atol=1e-6)
